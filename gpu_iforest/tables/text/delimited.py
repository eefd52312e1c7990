"""Reading delimited text: its start to find the table, then all of it in parallel blocks.

A block takes the quickest of three paths that it can: Arrow parses the numbers itself; or Arrow splits
the cells, which are then cleaned column by column; or, if rows differ in length, Python evens them first.
"""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import as_text, first_bytes, flat, mask, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat, spellings
from gpu_iforest.tables.formats import NOT_A_TABLE, Input, NoRows
from gpu_iforest.tables.names import unguarded, unique_names
from gpu_iforest.tables.options import ReadOptions
from gpu_iforest.tables.reader import Batch, Reader, RowError, warn
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.layout import STATISTIC, TAIL_BYTES, Layout, closing_bytes, find_layout
from gpu_iforest.tables.text.records import Utf8Stream, count_lines, kinds_of, line_offset

_HEAD_BYTES = 1 << 18
_GLANCE_BYTES, _GLANCE_LINES = 1 << 13, 40
_STREAM_SAMPLE_BYTES = 16 << 20
_USUAL_COMPRESSION = 4
_RUNS, _RUN_BYTES = 24, 1 << 16
_FILLER = " \t,;"
"""What a spreadsheet leaves in cells and rows that hold nothing."""
_SUBTOTAL = re.compile(f" *(?:{STATISTIC}):? *", re.IGNORECASE)

Block = tuple[memoryview, bool, float | None]
"""Whole records; whether the text ends with them; and the share of the file read by then."""


class TextReader(Reader):
    """Delimited text, whose pieces are each a `Block`."""

    _keeps_cells = False
    """Whether its batches' tables hold even the features as they were written."""
    _layout: Layout

    def _begin(self, block: bytes) -> None:
        """The first block settles which cells are only trailing separators, and where the times are."""
        layout, self._needs_all_words = self._layout, False
        self.header, self._first_line = layout.header or (), layout.data_line
        self._mark = records.ALIGNED.get(layout.separator, layout.separator)
        self._header = [cell.strip() if cell.strip().strip(_FILLER) else "" for cell in self.header]
        self._header += [""] * (layout.width - len(self.header))
        self._own_names = self._fields = unique_names([unguarded(name) for name in self._header])
        first = self._plain(block[: line_offset(block, 2)])
        self._first = next(records.split_rows(first, self._mark), (0, []))[1][: len(self._fields)]
        place = kinds_of(self._first[:3]).find("T")
        self._time = place if place >= 0 and self._first[place].strip()[:1].isdigit() else None
        table, count = self._as_text(block), len(self._fields)
        while count > 1 and not self._header[count - 1] and _blank(table.column(count - 1)).all():
            count -= 1
        self.names = self._own_names = self._fields[:count]
        self.head, self.aside = table.select(self.names), self.names[: layout.aside]

    def _blocks(self, data: bytes, text: Utf8Stream) -> Iterator[tuple[memoryview, bool]]:
        """`data` and the rest of a text, each block as soon as it has been read.

        What looks like a closing line waits: it is one only if the text ends before another row.
        """
        layout, before = self._layout, b"\n"
        while not text.ended:
            end = records.records_end(data, layout.separator)
            if records.stray_quote(data[end:], layout.separator, layout.width, ended=False) is not None:
                yield memoryview(data), True  # Its parser names the line.
            if len(data) - end > records.MAX_LINE_BYTES:
                raise InputError(records.TOO_LONG)
            if end := self._rows_end(data, end, before):
                yield memoryview(data)[:end], False
                before = (before + data[max(end - TAIL_BYTES, 0) : end])[-TAIL_BYTES:]
            data = data[end:] + text.read(records.BLOCK_BYTES)
        data += self._last_line(before + data, text)
        end = self._rows_end(data, len(data), before)
        if closing := data[end:].strip().splitlines():
            _warn_left_out(closing[0].decode(errors="replace"))
        if end or before == b"\n":
            yield memoryview(data)[:end], True

    def _rows_end(self, data: bytes, stop: int, before: bytes = b"\n") -> int:
        """The length of the records `data[:stop]`, which follow `before`, without their closing lines."""
        layout, tail = self._layout, before + data[max(stop - TAIL_BYTES, 0) : stop]
        spaced = layout.width > 1 and layout.separator in (records.SPACES, records.SPACES_AROUND_TIMES)
        if (end := max(stop - closing_bytes(tail, layout.grouped, spaced), 0)) < stop:
            quotes = np.append(records.field_quotes(data[:stop], layout.separator), stop)
            while end < stop and (inside := quotes.searchsorted(end)) % 2:  # A quoted cell's lines go on.
                end = int(quotes[inside]) + line_offset(data[quotes[inside] : stop], 2)
        return end

    def _last_line(self, before: bytes, ended: Utf8Stream) -> bytes:
        """What follows the last line end of a growing text, if that is to be read."""
        line, ended.unfinished, separator = ended.unfinished, b"", self._layout.separator
        above = before.splitlines()[1:][-_GLANCE_LINES:] if line.strip() else []
        if rows := records.lines_of(b"\n".join([*above, line]), separator):
            *earlier, size = [(len(row.cells), len(row.cells[-1])) for row in rows]
            usual = (min if ended.growing == "still" else max)(earlier, default=(len(line), 0))
            # It must have all its cells, with a number or a time wherever the line above has one.
            is_cut = {("N", "X"), ("T", "X")} & {*zip(rows[-2:][0].kinds, rows[-1].kinds, strict=False)}
            is_short = size[0] < self._layout.width or (size < usual and ended.growing != "stopped")
            if is_cut or is_short or len(records.field_quotes(line, separator)) % 2:
                self.has_unfinished_line, line = True, b""
        return line

    def _batch(self, piece: Block, features: Sequence[str], numbers: NumberFormat) -> Batch:
        """The position of a `RowError` is the number of lines before the faulty one."""
        (block, is_last, progress), cut = piece, Counter[str]()
        own, lines = [name for name in features if name not in self.partitions], count_lines(block)

        def misfit(line: int, row: list[str]) -> list[str]:
            """In a row with too many or too few cells nothing says which is which, so none is used."""
            if numbers.strict:
                self._refuse_stray_quote(block)
                raise RowError(
                    line,
                    f"which starts {self._mark.join(row)[:40]!r}, has {len(row)} cells where the table has "
                    f"{len(self._own_names)}. Mend it, or leave such rows unscored with --bad-cells missing",
                )
            cut.update(own)
            last = len(self._own_names) - 1
            cells = zip(self._own_names, [*row[:last], self._mark.join(row[last:])], strict=False)
            return ["" if name in cut else cell for name, cell in cells]

        table = None if self._keeps_cells else self._as_numbers(block, own, numbers)
        table = self._as_text(bytes(block), own, misfit) if table is None else table
        if is_last or lines > len(table):
            self._refuse_stray_quote(block)
        try:
            batch = self._parsed(table, features, numbers)
        except RowError as error:
            before = [line for line, _ in self._rows(self._plain(bytes(block)))]
            raise RowError(before[error.position], error.message) from None
        batch.table = table if self._keeps_cells else batch.table
        batch.ends_open = block[-1:] not in (b"\n", b"\r")
        batch.bad_cells, batch.lines, batch.progress = dict(cut + Counter(batch.bad_cells)), lines, progress
        return batch

    def _refuse_stray_quote(self, block: memoryview) -> None:
        start = records.stray_quote(bytes(block), self._layout.separator, self._layout.width, ended=True)
        if start is not None:
            problem = "a quote opens and does not close in its row; delete it, or close it"
            raise RowError(count_lines(block[:start]), problem)

    def _as_numbers(self, block: memoryview, features: list[str], numbers: NumberFormat) -> pa.Table | None:
        """A block's rows with their `features` as numbers, if Arrow alone can read them."""
        plain = self._plain(bytes(block)) if self._layout.separator in records.ALIGNED else block
        # Each spelling of a gap slows Arrow down, so the rare ones are tried only once they are needed.
        for all_words in (False, True)[self._needs_all_words :] if features else ():
            with suppress(pa.ArrowInvalid):
                gaps = spellings(numbers.missing, all_words and len(features) <= 256)
                table, self._needs_all_words = self._read(plain, features, numbers.decimal, gaps), all_words
                return table.select(self._own_names) if self._is_clean(table, features) else None
        return None

    def _as_text(
        self, block: bytes, features: Sequence[str] = (), misfit: Callable[..., list[str]] = lambda *_: []
    ) -> pa.Table:
        """A block's rows as text. `misfit` gives what stands for a row of the wrong length, if anything."""
        data = self._plain(block)
        with suppress(pa.ArrowInvalid):
            if self._has_no_extras(table := self._read(data)):
                return self._real_rows(table)
        # Only a remark may be left off a row's end.
        kinds, used, text, width = kinds_of(self._first), {*features}, io.StringIO(), len(self._fields)
        needed = max(
            [len(kinds.rstrip("XE")), *(at for at, name in enumerate(self._fields, 1) if name in used)]
        )
        spare = self._layout.width - max(needed, len(kinds.rstrip("E")))
        writer = csv.writer(text, delimiter=self._mark)
        for line, row in self._rows(data):
            for _ in range(spare if len(row) < self._layout.width else 0):
                row = row if row[-1].strip() else row[:-1]  # That was only a separator at its end.
            fits = len(row) >= needed and not "".join(row[len(self._own_names) :]).strip(_FILLER)
            if row := row if fits else misfit(line, row):
                writer.writerow((row + [""] * width)[:width])
        return self._read(text.getvalue().encode(), width=width).select(self._own_names)

    def _plain(self, block: bytes) -> bytes:
        """The block, which must be UTF-8, with one character between cells."""
        try:
            block.decode()
        except UnicodeDecodeError:
            raise InputError(records.NOT_ALL.format("utf-8")) from None
        return records.tabbed(block, self._layout.separator)

    def _read(
        self,
        data: bytes | memoryview,
        features: Sequence[str] = (),
        decimal: str | None = None,
        missing: Sequence[str] = (),
        width: int = 0,
    ) -> pa.Table:
        """Every field, from rows of the usual `width`: the `features` as float64 and the others as text."""
        present, types = self._fields[: width or self._layout.width], dict.fromkeys(self._fields, pa.string())
        # A column of true and false would otherwise slow the whole table.
        first = zip(self._fields, self._first, strict=False)
        flags = {name for name, cell in first if cell.lower() in ("true", "false")} & {*features}
        types |= dict.fromkeys(features, pa.float64()) | dict.fromkeys(flags, pa.bool_())
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data or b"\n")),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 16, column_names=present),
            arrow_csv.ParseOptions(delimiter=self._mark, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=types, null_values=missing, decimal_point=decimal or "."),
        )
        for name in flags:
            table = table.set_column(self._fields.index(name), name, table[name].cast(pa.float64()))
        for name in self._fields[len(present) :]:
            table = table.append_column(name, pa.repeat(texts([""])[0], len(table)))
        return table

    def _is_clean(self, table: pa.Table, features: Sequence[str]) -> bool:
        """Whether no row could be empty, a repeated header or too long."""
        if not self._has_no_extras(table) or self._suspects(table).any():
            return False
        # "NA,NA" is a row and "," is none, but both have been parsed to nulls.
        if self._time is not None or not all(table[name].null_count for name in features):
            return True
        empty = np.all([mask(table[name].is_null()) for name in features], axis=0)
        return not _blank(as_text(table.column(0).filter(to_arrow(empty))).fill_null(texts([""])[0])).any()

    def _suspects(self, table: pa.Table) -> np.ndarray:
        """The rows that start like a line of the header block, or have a word or nothing for their time."""
        found = np.zeros(len(table), bool)
        if self._layout.labels and table.column(0).type == pa.string():
            found |= mask(pc.is_in(table.column(0), texts(self._layout.labels)))
        if self._time is not None and table.column(self._time).type == pa.string():
            starts = first_bytes(flat(table.column(self._time)))
            found |= (starts > ord("9")) | ((starts < ord("0")) & (starts != ord(" ")))
        return found

    def _has_no_extras(self, table: pa.Table) -> bool:
        return all(_blank(table[name]).all() for name in self._fields[len(self._own_names) :])

    def _real_rows(self, table: pa.Table) -> pa.Table:
        """A table of text without the lines that are no rows."""
        key = next((i for i, cell in enumerate(self._first) if cell.strip()), 0)
        cells = pc.utf8_trim(table.column(key), _FILLER + "\ufeff")
        dropped = self._suspects(table) | mask(pc.is_in(cells, texts(["", self._header[key]])))
        if dropped.any():
            suspects = (column.to_pylist() for column in table.filter(to_arrow(dropped)).columns)
            dropped[dropped] = [not self._is_row(list(row)) for row in zip(*suspects, strict=True)]
            table = table.filter(to_arrow(~dropped))
        return table.select(self._own_names)

    def _rows(self, data: bytes) -> Iterator[tuple[int, list[str]]]:
        """The records that are rows of the table, each with the number of lines before it."""
        for line, row in records.split_rows(data, self._mark):
            if self._is_row(row) and not (row[0].startswith("#") and len(row) != self._layout.width):
                yield line, row

    def _is_row(self, row: list[str]) -> bool:
        """Not if it is empty or repeats the header block; nor, among timed rows, a total or only words."""
        first = next(filter(None, filled := (cell.strip(_FILLER + "\ufeff") for cell in row)), "")
        if not first or row[0] in self._layout.labels:
            return False
        if first in self._header and [first, *filter(None, filled)] == [*filter(None, self._header)]:
            return False
        if self._time is None or "".join(row[self._time : self._time + 1]).strip()[:1].isdigit():
            return True
        if _SUBTOTAL.fullmatch(row[0]) or not (kinds_of(row).strip("XE") or first.startswith("#")):
            _warn_left_out(self._mark.join(row))
            return False
        return True


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    return ~mask(pc.binary_length(pc.ascii_trim(column, _FILLER)).cast(pa.bool_()))


def _warn_left_out(line: str) -> None:
    warn(f"Left out a closing line: {line[:60]!r}")


class DelimitedReader(TextReader):
    """CSV and its relatives, plain or compressed, from a file or a stream."""

    def __init__(
        self,
        source: Input,
        text: Utf8Stream,
        options: ReadOptions,
        numbers: NumberFormat,
        known: Sequence[str],
    ) -> None:
        self._input, self._stream, self.rereadable = source, text, source.path is not None
        self._start, self._spent = b"", False
        self._read_start(_HEAD_BYTES, 64 + (options.data_line or options.header_line or 0))
        if self._start[257:262] == b"ustar" and b"\0" in self._start[:257]:
            raise InputError("this is a tar archive; unpack it and give the folder")
        if b"\0" in self._start[:8]:
            raise InputError(f"{NOT_A_TABLE}; if it is text, give --encoding")
        self._is_held = text.ended
        self._layout = layout = self._find_layout(options, known)
        if text.ended:
            self._start += self._last_line(b"\n" + self._start, text)
        self._skipped = line_offset(self._start, layout.data_line)
        body = first = self._start[self._skipped :]
        # Where the columns are known and each has a name, a few rows show all that is left to find.
        if known and layout.header and all(layout.header) and len(layout.header) >= layout.width:
            first = body[: max(_GLANCE_BYTES, line_offset(body, _GLANCE_LINES))]
        self.complete = text.ended and len(first) == len(body)
        end = len(body) if self.complete else records.records_end(first, layout.separator) or len(body)
        self._begin(self._without_closing(body[:end]))
        self._head_end, self._first_rows = self._skipped + end, self.head
        self.numbers = numbers.settled_by(self.head[: 20_000 // len(self.names) + 2].columns)
        if source.path:
            size = source.path.stat().st_size * (1 if source.format == "text" else _USUAL_COMPRESSION)
            self.n_rows = (len(body) if text.ended else size) * len(self.head) // max(end, 1)

    def _read_start(self, size: int, lines: int = 0) -> None:
        """Read so many bytes, and within reason so many `lines`."""
        while not self._stream.ended and len(self._start) < _STREAM_SAMPLE_BYTES:
            if len(self._start) >= size and count_lines(self._start) >= lines:
                break
            self._start += self._stream.read(max(size - len(self._start), len(self._start) // 4))

    def _find_layout(self, options: ReadOptions, known: Sequence[str]) -> Layout:
        try:
            return find_layout(self._start, self._stream.ended, options, known)
        except NoRows as error:
            unfinished = self._stream.unfinished
            if self._stream.growing == "stopped":  # The only row may be the one with no line end.
                with suppress(InputError):
                    layout = find_layout(self._start + unfinished, True, options, known)
                    if layout.width >= len(layout.header or ()) and (layout.header or not self._start):
                        return layout
            raise NoRows(str(error), bool(unfinished.strip())) from None

    def _without_closing(self, rows: bytes) -> bytes:
        return rows[: self._rows_end(rows, len(rows))]

    def _runs(self) -> Iterator[pa.Table]:
        if self._is_held:
            yield self._as_text(self._without_closing(self._start[self._skipped :]))
            return
        if self.rereadable and self._input.format == "text" and self._stream.encoding in (None, "utf-8"):
            text = self._input.file
        else:
            if not self._spent:  # Once the rows are being read, what is left of the stream is theirs.
                self._read_start(_STREAM_SAMPLE_BYTES)
            text = io.BytesIO(self._start)
        size = text.seek(0, os.SEEK_END)
        length = max(_RUN_BYTES, 4 * self._head_end // max(len(self.head), 1))
        step = max((size - self._head_end - length) // (_RUNS - 1), length)
        yield self._first_rows
        for start in range(self._head_end, size, step)[:_RUNS]:
            text.seek(start)
            run = text.read(length).decode(errors="replace").encode()
            yield self._as_text(self._without_closing(records.whole_records(run, self._layout.separator)))

    def _pieces(self) -> Iterator[Block]:
        if self._spent:
            raise InputError("a stream can be read only once; save it to a file")
        self._spent = not self.rereadable
        with ExitStack() as stack:
            start, stream, size = self._start, self._stream, 0
            if self._input.path and not self._is_held:
                raw = stack.enter_context(self._input.path.open("rb"))
                decoding = stream.encoding, stream.usual, stream.strict, stream.growing
                start, stream = b"", Utf8Stream(self._input.unpacked(raw), *decoding)
                size = os.fstat(raw.fileno()).st_size
            while len(start) <= self._skipped and (more := stream.read(records.BLOCK_BYTES)):
                start += more
            for block, is_last in self._blocks(start[self._skipped :], stream):
                share = min(raw.tell() / size, 1) if size else 1
                yield block, is_last, None if self._spent else share
