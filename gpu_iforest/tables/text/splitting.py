"""Turning one block of delimited text into columns.

A block takes the quickest of three paths that it can: Arrow parses the numbers itself; or Arrow splits
the cells, which are then cleaned column by column; or, if rows differ in length, Python evens them first.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import as_text, first_bytes, flat, mask, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat, spellings
from gpu_iforest.tables.names import unguarded, unique_names
from gpu_iforest.tables.reader import RowError
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.footers import STATISTIC, warn_left_out
from gpu_iforest.tables.text.layout import Layout
from gpu_iforest.tables.text.lines import kinds_of

_FILLER = " \t,;"
"""What a spreadsheet leaves in cells and rows that hold nothing."""
_SUBTOTAL = re.compile(f" *(?:{STATISTIC}):? *", re.IGNORECASE)


class Splitter:
    """Splits blocks of whole records that have one layout. Call `first_rows` first."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._mark = records.ALIGNED.get(layout.separator, layout.separator)
        header = [cell.strip() for cell in layout.header or ()]
        self._header = [cell if cell.strip(_FILLER) else "" for cell in header]
        self._header += [""] * (layout.width - len(header))
        self._fields = unique_names([unguarded(name) for name in self._header])
        self._names = self._fields  # without those that only trailing separators make
        self._first: list[str] = []  # the first row
        self._time: int | None = None  # the place of a column of times
        self._needs_all_words = False

    def first_rows(self, block: bytes) -> pa.Table:
        """The first block as text. It settles which cells are only trailing separators."""
        first = self._plain(block[: records.line_offset(block, 2)])
        self._first = next(records.split_rows(first, self._mark), (0, []))[1][: len(self._fields)]
        place = kinds_of(self._first[:3]).find("T")
        self._time = place if place >= 0 and self._first[place].strip()[:1].isdigit() else None
        table, count = self.loose_rows(block), len(self._fields)
        while count > 1 and not self._header[count - 1] and _blank(table.column(count - 1)).all():
            count -= 1
        self._names = self._fields[:count]
        return table.select(self._names)

    def loose_rows(self, block: bytes) -> pa.Table:
        """A block as text, for a sample: rows that don't fit are dropped."""
        data = self._plain(block)
        with suppress(pa.ArrowInvalid):
            return self._real_rows(self._read(data))
        least = self._layout.width - 1
        return self._evened(row for _, row in self._rows(data) if len(row) >= least and self._fits(row))

    def quick_rows(self, block: memoryview, features: list[str], numbers: NumberFormat) -> pa.Table | None:
        """A block's rows with their `features` as numbers, if Arrow alone can read them."""
        plain = self._plain(bytes(block)) if self._layout.separator in records.ALIGNED else block
        # Each spelling of a gap slows Arrow down, so the rare ones are tried only once they are needed.
        for all_words in (False, True)[self._needs_all_words :] if features else ():
            with suppress(pa.ArrowInvalid):
                gaps = spellings(numbers.missing, all_words and len(features) <= 256)
                table, self._needs_all_words = self._read(plain, features, numbers.decimal, gaps), all_words
                return table.select(self._names) if self._is_clean(table, features) else None
        return None

    def written_rows(self, block: bytes, features: list[str], strict: bool, cut: Counter[str]) -> pa.Table:
        """A block's rows as text. `cut` counts the `features` that are lost in rows of the wrong length."""
        data = self._plain(block)
        with suppress(pa.ArrowInvalid):
            if self._has_no_extras(table := self._read(data)):
                return self._real_rows(table)
        return self._evened(self._checked_rows(data, features, strict, cut))

    def lines_before(self, block: bytes, row: int) -> int:
        """How many lines of a block come before one of its rows."""
        return [line for line, _ in self._rows(self._plain(block))][row]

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
        return all(_blank(table[name]).all() for name in self._fields[len(self._names) :])

    def _real_rows(self, table: pa.Table) -> pa.Table:
        """A table of text without the lines that are no rows."""
        key = next((i for i, cell in enumerate(self._first) if cell.strip()), 0)
        cells = pc.utf8_trim(table.column(key), _FILLER + "\ufeff")
        dropped = self._suspects(table) | mask(pc.is_in(cells, texts(["", self._header[key]])))
        if dropped.any():
            suspects = (column.to_pylist() for column in table.filter(to_arrow(dropped)).columns)
            dropped[dropped] = [not self._is_row(list(row)) for row in zip(*suspects, strict=True)]
            table = table.filter(to_arrow(~dropped))
        return table.select(self._names)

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
            warn_left_out(self._mark.join(row))
            return False
        return True

    def _fits(self, row: list[str]) -> bool:
        return not "".join(row[len(self._names) :]).strip(_FILLER)

    def _checked_rows(
        self, data: bytes, features: Sequence[str], strict: bool, cut: Counter[str]
    ) -> Iterator[list[str]]:
        """The rows. In one with too many or too few cells nothing says which is which, so none is used."""
        places = {name: i for i, name in enumerate(self._names)}
        used = {places[name] for name in features}
        # Only a remark may be left off a row's end.
        needed = max([*(i + 1 for i in used), len(kinds_of(self._first).rstrip("XE"))])
        spare = self._layout.width - max(needed, len(kinds_of(self._first).rstrip("E")))
        for line, row in self._rows(data):
            for _ in range(spare if len(row) < self._layout.width else 0):
                row = row if row[-1].strip() else row[:-1]  # That was only a separator at its end.
            if len(row) >= needed and self._fits(row):
                yield row
            elif strict:
                raise RowError(
                    line,
                    f"which starts {self._mark.join(row)[:40]!r}, has {len(row)} cells where the table has "
                    f"{len(self._names)}. Mend it, or leave such rows unscored with --bad-cells missing",
                )
            else:
                cut.update(features)
                last = len(self._names) - 1
                cells = [*row[:last], self._mark.join(row[last:])]
                yield ["" if i in used else cell for i, cell in enumerate(cells)]

    def _evened(self, rows: Iterable[list[str]]) -> pa.Table:
        text, width = io.StringIO(), len(self._fields)
        csv.writer(text, delimiter=self._mark).writerows((row + [""] * width)[:width] for row in rows)
        return self._read(text.getvalue().encode(), width=width).select(self._names)


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    return ~mask(pc.binary_length(pc.ascii_trim(column, _FILLER)).cast(pa.bool_()))
