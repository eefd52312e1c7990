"""Turning one block of delimited text into columns.

A block takes the quickest of three paths that it can: Arrow parses the numbers itself; or Arrow splits
the cells, which are then cleaned column by column; or, if rows differ in length, Python evens them first.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from gpu_iforest.tables.cells.arrays import first_bytes, mask, matches, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.names import unguarded, unique_names
from gpu_iforest.tables.reader import Chunk, RowError, make_chunk
from gpu_iforest.tables.text import records
from gpu_iforest.tables.text.footers import STATISTIC, start_with_times, warn_left_out
from gpu_iforest.tables.text.layout import Layout

_FILLER = " \t,;"
"""What a spreadsheet leaves in cells and rows that hold nothing."""
_SUBTOTAL = f" *(?:{STATISTIC}):? *"


class Splitter:
    """Splits blocks of whole records that have one layout. Call `first_rows` first."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._mark = records.delimiter(layout.separator)
        header = [cell.strip() for cell in layout.header or ()]
        self._header = [cell if cell.strip(_FILLER) else "" for cell in header]
        self._header += [""] * (layout.width - len(header))
        self._fields = unique_names([unguarded(name) for name in self._header])
        self._names = self._fields
        self._dated = False
        self._flags: list[str] = []

    def first_rows(self, block: bytes) -> pa.Table:
        """The first block as text. It settles which cells are only trailing separators."""
        table = self.loose_rows(block)
        count = len(self._fields)
        while count > 1 and not self._header[count - 1] and _blank(table.column(count - 1)).all():
            count -= 1
        self._names = self._fields[:count]
        self._dated = start_with_times(table.column(0)[:50].to_pylist())
        table = table.filter(to_arrow(~self._labelled(table))).select(self._names)
        firsts = {
            name: str(column[0])
            for name, column in zip(self._names, table.columns, strict=True)
            if len(column)
        }
        self._flags = [name for name, cell in firsts.items() if cell.lower() in ("true", "false")]
        return table

    def loose_rows(self, block: bytes) -> pa.Table:
        """A block as text, for a sample: rows that don't fit are dropped."""
        data = self._plain(block)
        try:
            table = self._read(data, self._layout.width)
        except pa.ArrowInvalid:
            rows = [
                row for _, row in self._rows(data) if self._layout.width - 1 <= len(row) and self._fits(row)
            ]
            table = self._evened(rows)
        return self._real_rows(table).select(self._names)

    def chunk(self, block: memoryview, features: Sequence[str], numbers: NumberFormat) -> Chunk:
        """A block's rows. The position of a `RowError` is the number of lines before the faulty one."""
        aligned = self._layout.separator in records.ALIGNED
        with suppress(pa.ArrowInvalid):
            table = self._read(
                self._plain(bytes(block)) if aligned else block, self._layout.width, features, numbers
            )
            if self._is_clean(table, features):
                return make_chunk(table.select(self._names), features, numbers)
        data = self._plain(bytes(block))
        cut: Counter[str] = Counter()
        try:
            table = self._read(data, self._layout.width)
        except pa.ArrowInvalid:
            table = None
        if table is None or not self._has_no_extras(table):
            table = self._evened(list(self._checked_rows(data, features, numbers.strict, cut)))
        try:
            chunk = make_chunk(self._real_rows(table).select(self._names), features, numbers)
        except RowError as error:
            raise RowError([line for line, _ in self._rows(data)][error.position], error.message) from None
        chunk.bad_cells = dict(cut + Counter(chunk.bad_cells))
        return chunk

    def _plain(self, block: bytes) -> bytes:
        """The block, which must be UTF-8, with one character between cells."""
        try:
            block.decode()
        except UnicodeDecodeError:
            raise records.not_all("utf-8") from None
        separator = self._layout.separator
        return records.tabbed(block, separator) if separator in records.ALIGNED else block

    def _read(
        self,
        data: bytes | memoryview,
        width: int,
        features: Sequence[str] = (),
        numbers: NumberFormat | None = None,
    ) -> pa.Table:
        """Every field, from rows of `width` cells: the `features` as float64 and the others as text."""
        types = dict.fromkeys(self._fields, pa.string()) | dict.fromkeys(features, pa.float64())
        flags = [name for name in self._flags if types[name] == pa.float64()]
        types |= dict.fromkeys(flags, pa.bool_())  # or one such column would slow the whole table
        # Arrow builds a look-up table of the spellings for each column, too much memory for thousands.
        missing = (
            [] if not numbers else numbers.spellings if len(features) <= 256 else ["", "NA", "NaN", "nan"]
        )
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data or b"\n")),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(data) + 16, column_names=self._fields[:width]
            ),
            arrow_csv.ParseOptions(delimiter=self._mark, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=types,
                null_values=missing,
                decimal_point=(numbers and numbers.decimal) or ".",
            ),
        )
        for name in flags:
            table = table.set_column(self._fields.index(name), name, table[name].cast(pa.float64()))
        for name in self._fields[width:]:
            table = table.append_column(name, pa.repeat(texts([""])[0], len(table)))
        return table

    def _is_clean(self, table: pa.Table, features: Sequence[str]) -> bool:
        """Whether no row could be empty, a repeated header or too long."""
        if not features or not self._has_no_extras(table) or self._labelled(table).any():
            return False
        if any(not table[name].null_count for name in features):
            return True
        # "NA,NA" is a row and "," is none, but both have been parsed to nulls.
        empty = np.ones(len(table), bool)
        for name in self._names:
            empty &= _blank(table[name]) if table[name].type == pa.string() else mask(table[name].is_null())
            if not empty.any():
                return True
        return False

    def _labelled(self, table: pa.Table) -> np.ndarray:
        """The rows that start like a line of the header block, or with "Total" in the place of a time."""
        firsts, found = table.column(0), np.zeros(len(table), bool)
        if firsts.type != pa.string():
            return found
        if self._layout.labels:
            found |= mask(pc.is_in(firsts, texts(self._layout.labels)))
        if self._dated and any((first_bytes(cells) >= ord("A")).any() for cells in firsts.chunks):
            subtotals = matches(firsts, _SUBTOTAL) & ~found
            for place in np.flatnonzero(subtotals)[:1].tolist():
                warn_left_out(firsts[place].as_py())
            found |= subtotals
        return found

    def _has_no_extras(self, table: pa.Table) -> bool:
        return all(_blank(table[name]).all() for name in self._fields[len(self._names) :])

    def _real_rows(self, table: pa.Table) -> pa.Table:
        """A table of text without its empty rows and repeats of the header."""
        if (labelled := self._labelled(table)).any():
            table = table.filter(to_arrow(~labelled))
        empty = np.ones(len(table), bool)
        repeat = np.full(len(table), any(self._header))
        for column, name in zip(table.columns, self._header, strict=True):
            if not (empty.any() or repeat.any()):
                return table
            cells = pc.utf8_trim(column, _FILLER + "\ufeff")
            empty &= _blank(cells)
            repeat &= mask(pc.equal(cells, texts([name])[0]))
        return table.filter(to_arrow(~(empty | repeat)))

    def _rows(self, data: bytes) -> Iterator[tuple[int, list[str]]]:
        """The records that are rows of the table, each with the number of lines before it."""
        header = [name for name in self._header if name]
        for line, row in records.split_rows(data, self._mark):
            if not "".join(row).strip(_FILLER) or (row[0].startswith("#") and len(row) != self._layout.width):
                continue
            if row[0] in self._layout.labels:
                continue
            if self._dated and re.fullmatch(_SUBTOTAL, row[0], re.IGNORECASE):
                warn_left_out(row[0])
                continue
            might_repeat = header and header[0] in "".join(row[:2])
            if not might_repeat or [c for cell in row if (c := cell.strip(_FILLER + "\ufeff"))] != header:
                yield line, row

    def _fits(self, row: list[str]) -> bool:
        return not "".join(row[len(self._names) :]).strip(_FILLER)

    def _checked_rows(
        self, data: bytes, features: Sequence[str], strict: bool, cut: Counter[str]
    ) -> Iterator[list[str]]:
        """The rows. In one with too many or too few cells nothing says which is which, so none is used."""
        places = {name: i for i, name in enumerate(self._names)}
        used = {places[name] for name in features}
        needed = max(used, default=-1) + 1
        for line, row in self._rows(data):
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

    def _evened(self, rows: list[list[str]]) -> pa.Table:
        width = len(self._fields)
        text = io.StringIO()
        csv.writer(text, delimiter=self._mark).writerows(
            row[:width] + [""] * (width - len(row)) for row in rows
        )
        return self._read(text.getvalue().encode(), width)


def _blank(column: pa.ChunkedArray) -> np.ndarray:
    return ~mask(pc.binary_length(pc.ascii_trim(column, _FILLER)).cast(pa.bool_()))
