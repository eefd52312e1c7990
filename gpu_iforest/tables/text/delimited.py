"""Reading delimited text: its start to find the table, then all of it in parallel blocks."""

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.inputs import NOT_A_TABLE, Input, NoRows
from gpu_iforest.tables.options import ReadOptions
from gpu_iforest.tables.reader import Chunk, Reader, RowError, make_chunk
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.footers import warn_left_out, without_footer
from gpu_iforest.tables.text.layout import Layout, find_layout
from gpu_iforest.tables.text.lines import lines_of
from gpu_iforest.tables.text.records import count_lines, line_offset, whole_lines
from gpu_iforest.tables.text.splitting import Splitter

_HEAD_BYTES = 1 << 18
_GLANCE_BYTES, _GLANCE_LINES = 1 << 13, 40
_STREAM_SAMPLE_BYTES = 16 << 20
_USUAL_COMPRESSION = 4
_RUNS, _RUN_BYTES = 24, 1 << 16


Block = tuple[memoryview, bool, float | None]
"""Whole records; whether the text so far ends with them; and the share of the file read by then."""


class TextReader(Reader):
    """Delimited text, whose pieces are each a `Block`."""

    _keeps_cells = False
    """Whether its chunks' tables hold even the features as they were written."""

    def _begin(self, layout: Layout, first: bytes) -> None:
        self._layout, self._splitter, self._first_line = layout, Splitter(layout), layout.data_line
        self.head = self._splitter.first_rows(first)
        self.names, self.header = self.head.column_names, layout.header or ()
        self.aside = self.names[: layout.aside]

    def _chunk(self, piece: Block, features: Sequence[str], numbers: NumberFormat) -> Chunk:
        """The position of a `RowError` is the number of lines before the faulty one."""
        (block, is_last, progress), cut = piece, Counter[str]()
        own, lines = [name for name in features if name not in self.partitions], count_lines(block)
        if is_last:
            self._refuse_stray_quote(block)
        table = None if self._keeps_cells else self._splitter.quick_rows(block, own, numbers)
        if table is None:
            table = self._splitter.written_rows(bytes(block), own, numbers.strict, cut)
        if not is_last and lines > len(table):
            self._refuse_stray_quote(block)
        try:
            chunk = make_chunk(self._extended(table), features, numbers)
        except RowError as error:
            raise RowError(self._splitter.lines_before(bytes(block), error.position), error.message) from None
        cut.update(chunk.bad_cells)
        table = table if self._keeps_cells else chunk.table
        return Chunk(table, chunk.features, dict(cut), lines=lines, progress=progress)

    def _refuse_stray_quote(self, block: memoryview) -> None:
        start = records.stray_quote(bytes(block), self._layout.separator, self._layout.width, ended=True)
        if start is not None:
            raise RowError(count_lines(block[:start]), records.STRAY_QUOTE)

    def _closed(self, rows: bytes) -> memoryview:
        """The table's last rows without any closing lines, of which the user is told."""
        rows, closing = without_footer(rows, self._layout.grouped)
        if closing:
            warn_left_out(closing[0])
        return memoryview(rows)


class DelimitedReader(TextReader):
    """CSV and its relatives, plain or compressed, from a file or a stream."""

    def __init__(
        self,
        source: Input,
        text: records.Utf8Stream,
        options: ReadOptions,
        numbers: NumberFormat,
        known: Sequence[str],
    ) -> None:
        self._input, self._stream, self.rereadable = source, text, source.path is not None
        self._start, self._spent = b"", False
        self._read_lines(64 + (options.data_line or options.header_line or 0))
        self._is_held = text.ended
        self._layout = layout = self._find_layout(options, known)
        if text.ended:
            self._start += self._last_line(self._start, text)
        self._skipped = line_offset(self._start, layout.data_line)
        body = first = self._start[self._skipped :]
        # Where the columns are known and each has a name, a few rows show all that is left to find.
        if known and layout.header and all(layout.header) and len(layout.header) >= layout.width:
            first = body[: max(_GLANCE_BYTES, line_offset(body, _GLANCE_LINES))]
        self.complete = text.ended and len(first) == len(body)
        end = len(body) if self.complete else records.records_end(first, layout.separator) or len(body)
        self._begin(layout, without_footer(body[:end], layout.grouped)[0] if text.ended else body[:end])
        self._head_end, self._first_rows = self._skipped + end, self.head
        self.numbers = numbers.settled_by(self.head[: 20_000 // len(self.names) + 2].columns)
        if source.path:
            size = source.path.stat().st_size * (1 if source.format == "text" else _USUAL_COMPRESSION)
            self.n_rows = (len(body) if text.ended else size) * len(self.head) // max(end, 1)

    def _read_lines(self, count: int) -> None:
        """Read the start of the text, and refuse it if it is none."""
        self._read_start(size := _HEAD_BYTES)
        while not self._stream.ended and size <= _STREAM_SAMPLE_BYTES and count_lines(self._start) < count:
            if len(self._start) - len(whole_lines(self._start)) > records.MAX_LINE_BYTES:
                raise InputError(records.TOO_LONG)
            self._read_start(size := 2 * size)
        if self._start[257:262] == b"ustar" and b"\0" in self._start[:257]:
            raise InputError("this is a tar archive; unpack it and give the folder")
        if b"\0" in self._start[:8]:
            raise InputError(f"{NOT_A_TABLE}; if it is text, give --encoding")

    def _find_layout(self, options: ReadOptions, known: Sequence[str]) -> Layout:
        lines = self._start if self._stream.ended else whole_lines(self._start)
        try:
            return find_layout(lines, self._stream.ended, options, known)
        except NoRows as error:
            unfinished = self._stream.unfinished
            if self._stream.growing == "stopped":  # The only row may be the one with no line end.
                with suppress(InputError):
                    layout = find_layout(self._start + unfinished, True, options, known)
                    if layout.width >= len(layout.header or ()) and (layout.header or not self._start):
                        return layout
            raise NoRows(str(error), bool(unfinished.strip())) from None

    def _last_line(self, before: bytes, ended: records.Utf8Stream) -> bytes:
        """What follows the last line end of a growing text, if that is to be read."""
        line, ended.unfinished, separator = ended.unfinished, b"", self._layout.separator
        above = before.rsplit(b"\n", _GLANCE_LINES)[-_GLANCE_LINES:] if line.strip() else []
        if rows := lines_of(b"\n".join([*above, line]), separator):
            *earlier, size = [(len(row.cells), len(row.cells[-1])) for row in rows]
            usual = (min if ended.growing == "still" else max)(earlier, default=(len(line), 0))
            # It must have all its cells, with a number or a time wherever the line above has one.
            is_cut = {("N", "X"), ("T", "X")} & {*zip(rows[-2:][0].kinds, rows[-1].kinds, strict=False)}
            is_short = size[0] < self._layout.width or (size < usual and ended.growing != "stopped")
            if is_cut or is_short or len(records.field_quotes(line, separator)) % 2:
                self.has_unfinished_line, line = True, b""
        return line

    def _read_start(self, size: int) -> None:
        while not self._stream.ended and len(self._start) < size:
            self._start += self._stream.read(size - len(self._start))

    def _runs(self) -> Iterator[pa.Table]:
        if self._is_held:
            rows = without_footer(self._start[self._skipped :], self._layout.grouped)[0]
            yield self._splitter.loose_rows(rows)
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
            run = whole_lines(text.read(length)).decode(errors="replace").encode()
            yield self._splitter.loose_rows(without_footer(run[line_offset(run, 2) :])[0])

    def _pieces(self) -> Iterator[Block]:
        if self._spent:
            raise InputError("a stream can be read only once; save it to a file")
        self._spent = not self.rereadable
        with ExitStack() as stack:
            start, stream, size = self._start, self._stream, 0
            if self._input.path and not self._is_held:
                raw = stack.enter_context(self._input.path.open("rb"))
                decoding = stream.encoding, stream.usual, stream.strict, stream.growing
                start, stream = b"", records.Utf8Stream(self._input.unpacked(raw), *decoding)
                size = os.fstat(raw.fileno()).st_size
            while len(start) <= self._skipped and (more := stream.read(records.BLOCK_BYTES)):
                start += more
            for block, last in records.blocks(start[self._skipped :], stream, self._layout.separator):
                if last:
                    block = self._closed((data := bytes(block)) + self._last_line(data, stream))
                yield block, last, None if self._spent else 1.0 if last else min(raw.tell() / size, 0.99)
