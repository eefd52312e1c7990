"""What every format's reader offers: a sample of its rows, and all of them in batches."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.arrays import rows_at, with_room
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.pieces import run_ahead
from gpu_iforest.tables.cells.arrays import as_text, flat, is_numeric, is_quantity, texts, to_arrow, to_numpy
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.cells.times import Times
from gpu_iforest.tables.names import Names, fold

if TYPE_CHECKING:
    from gpu_iforest.tables.source import Source


CHUNK_CELLS = 1 << 21
_BY_ROW = ("rows", "left_out", "early", "parsed_times", "unheard", "stale")


def warn(message: str) -> None:
    """Tell the user of something in the data."""
    warnings.warn(message, DataWarning, stacklevel=3)


def chunk_rows(width: int) -> int:
    """The rows in a batch of a table with `width` columns."""
    return max(min(CHUNK_CELLS // max(width, 1), 1 << 19), 64)


@dataclass
class Batch:
    """Consecutive rows. There may be none, as when --since skips a whole block.

    table         every column; from a `Source`, only those that are no sensors, unless it is to keep them
    features      (rows, features), column-major, NaN where missing. float32 if every column is, else float64
    bad_cells     by column, the cells that --bad-cells missing let through
    rows          int64 (rows,): each row's number among the input's rows of readings, from 1
    lines         the lines of text that they took
    ends_open     whether the last of those has no line end
    progress      the share of the input that has been read, where its size is known
    unheard       bool (rows, columns), with --every: the cells before their tag's first reading, if any
    stale         the same, for the cells that have no reading in their own interval

    A `source` adds these, and cuts `unheard` down to the features and then its `tested` columns:

    parsed_times  each row's time, if the input has a clock
    left_out      bool (rows,): those that are neither learnt nor scored, if a flag such as --where is given
    early         bool (rows,): those before --since, where they were asked for
    """

    table: pa.Table
    features: np.ndarray
    bad_cells: dict[str, int]
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    lines: int = 0
    ends_open: bool = False
    progress: float | None = None
    unheard: np.ndarray | None = None
    stale: np.ndarray | None = None
    source: "Source" = None  # type: ignore[assignment]
    parsed_times: Times | None = None
    left_out: np.ndarray | None = None
    early: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray) -> "Batch":
        """The rows at some places, from 0."""
        by_row = {key: getattr(self, key) for key in _BY_ROW}
        taken: Any = {name: values[places] for name, values in by_row.items() if values is not None}
        table = self.table.take(to_arrow(places)) if self.table.num_columns else self.table
        return replace(self, features=rows_at(self.features, places), table=table, **taken)

    def without_early(self) -> "Batch":
        return self if self.early is None else replace(self.take(np.flatnonzero(~self.early)), early=None)

    def holding(self, earlier: np.ndarray, tags: Sequence[np.ndarray] = ()) -> "Batch":
        """The batch with its `unheard` cells filled in, and --where applied to them.

        They come from `earlier` features, and from each row's text for the source's other `tags`.
        """
        if self.unheard is None:
            return self
        unheard, table = self.unheard[:, : (width := self.features.shape[1])], self.table
        for name, words in zip(self.source.tags, tags, strict=False):
            empty = self.unheard[:, width + self.source.tested.index(name)] & (words != "")
            distinct, places = np.unique(words[empty], return_inverse=True)
            column, cells = flat(table[name]), texts(distinct).take(to_arrow(places))
            try:
                cells = cells.cast(column.type)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                column = as_text(column)
            column = pc.replace_with_mask(column, to_arrow(empty), cells)
            table = table.set_column(table.column_names.index(name), name, column)
        features = np.asfortranarray(np.where(unheard, earlier, self.features), self.features.dtype)
        held = replace(self, features=features, table=table)
        held.left_out = None if self.left_out is None else np.logical_or.reduce(self.source.failing(held))
        return held

    def heard_tags(self, row: int) -> dict[str, str]:
        """A row's cells in the source's `tags`, as text and by folded name, unless `unheard`."""
        tested, width = self.source.tested, self.features.shape[1]
        return {
            fold(name): as_text(self.table[name][row : row + 1])[0].as_py() or ""
            for name in self.source.tags
            if self.unheard is None or not self.unheard[row, width + tested.index(name)]
        }

    def written_times(self) -> pa.Array:
        """Each row's time as the input has it. The source must have `time_columns`."""
        assert self.source.clock
        return self.source.clock.written(self.table)


class RowError(Exception):
    """A fault in one row of a batch. The reader knows where in the file that is."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(position, message)
        self.position, self.message = position, message


class Reader(ABC):
    """A table in some format. Its columns have unique names."""

    names: list[str]
    header: Sequence[str] = ()
    """The names as written, where the input has any."""
    aside: Sequence[str] = ()
    """The columns that hold settings beside the readings."""
    numbers: NumberFormat
    """How the first rows write their numbers."""
    head: pa.Table
    """The first rows, as written."""
    complete: bool = False
    """Whether `head` is the whole table."""
    rereadable: bool = True
    n_rows: int | None = None
    """How many rows there are, or roughly for text, where that is known."""
    group_rows: Sequence[int] = ()
    """The rows in each row group of a Parquet file."""
    partitions: Mapping[str, str | None] = {}
    """The columns that come from the names of folders, and their values."""
    has_unfinished_line: bool = False
    """Whether a last line was left unread, as it is still being written."""
    _first_row = 1
    _first_line: int | None = None

    def add_partitions(self, values: Mapping[str, str | None]) -> None:
        """Give every row some more cells."""
        self.partitions, self.names = values, [*self.names, *values]
        self.head = self._extended(self.head)

    def _extended(self, table: pa.Table) -> pa.Table:
        for key, value in self.partitions.items():
            cell = (pa.nulls(1, pa.string()) if value is None else texts([value]))[0]
            table = table.append_column(key, pa.repeat(cell, len(table)))
        return table

    def sample(self) -> pa.Table:
        """Runs of consecutive rows from all through the table, in order."""
        runs = [] if self.complete else list(map(self._extended, self._runs()))
        return pa.concat_tables(runs) if runs else self.head

    def _runs(self) -> Iterable[pa.Table]:
        """Those of the `sample`, if the reader can look beyond the `head`."""
        return ()

    @abstractmethod
    def _pieces(self) -> Iterator[Any]:
        """The whole table in order, in one or more pieces that any thread can turn into a batch."""

    @abstractmethod
    def _batch(self, piece: Any, features: Sequence[str], numbers: NumberFormat) -> Batch: ...

    def _loaded(self, load: Callable[[Any], Batch]) -> Generator[Batch, None, None]:
        return run_ahead(load, self._pieces(), may_block=not self.rereadable)

    def batches(
        self, features: Sequence[str], numbers: NumberFormat, finish: Callable[[Batch], Batch] = lambda b: b
    ) -> Generator[Batch, None, None]:
        """All the rows in order, with their `features` read as `numbers` says.

        `finish` is more work on each batch, for the thread that parsed it.
        """
        row, line = self._first_row, self._first_line
        with closing(self._loaded(lambda piece: finish(self._batch(piece, features, numbers)))) as batches:
            try:
                for batch in batches:
                    batch.rows = batch.rows if len(batch) else np.arange(row, row + len(batch.table))
                    row, line = row + len(batch), line and line + batch.lines
                    if batch.progress is None and self.n_rows:
                        batch.progress = (row - self._first_row) / self.n_rows
                    yield batch
            except RowError as error:
                place = f"line {line + error.position}" if line else f"row {row + error.position}"
                raise InputError(f"{place}, {error.message}") from None

    def _parsed(self, table: pa.Table, features: Sequence[str], numbers: NumberFormat) -> Batch:
        """Gather the `features` of a table into a matrix, parsing those that are text."""
        table = self._extended(table)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        written = [name for name in features if not is_numeric(columns[name].type)]
        numbers = numbers.settled_by([columns[name] for name in written])
        bad_cells, errors = {}, []
        for name in written:
            cells = flat(columns[name])
            if pa.types.is_decimal(cells.type):  # Arrow's direct cast doesn't always give the nearest float.
                cells = cells.cast(pa.string()).cast(pa.float64())
            if is_quantity(cells.type):
                columns[name] = cells.cast(pa.int8()) if cells.type == pa.bool_() else cells
                continue
            if cells.type != pa.string():
                raise InputError(
                    f"column {name!r} holds {cells.type}, not numbers; choose others with --columns"
                )
            columns[name], bad = numbers.parse(cells, unit := numbers.units.get(name, ""))
            if len(bad):
                bad_cells[name] = len(bad)
            if error := numbers.first_error(cells, bad, unit):
                errors.append(RowError(error[0], f"column {name!r}: {error[1]}"))
        if errors:
            raise min(errors, key=lambda error: error.position)
        narrow = all(columns[name].type == pa.float32() for name in features)
        matrix = with_room(len(table), len(features), np.float32 if narrow else np.float64)
        for values, name in zip(matrix.T, features, strict=True):
            numbers.blank_sentinels(to_numpy(columns[name], out=values), columns[name].type)
        return Batch(pa.table(columns) if written else table, matrix, bad_cells)


_BARE = re.compile(r" *[-+]?[0.,]*[1-9][\d.,]* *")
"""A number with no unit after it. Zero is often written so in any column."""
Opener = Callable[[], AbstractContextManager["Sample"]]
"""Opens another of a job's inputs."""


class Sample:
    """An input's first rows, its `head`; and, read only when asked for, a `table` spread through it."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.head, self.names = reader, reader.head, Names(reader.names)
        self.named = any(reader.header)
        self._values: dict[tuple[str, bool], np.ndarray] = {}

    @cached_property
    def table(self) -> pa.Table:
        return self.reader.sample()

    @cached_property
    def numbers(self) -> NumberFormat:
        """How the `table` writes its numbers."""
        return self.reader.numbers.settled_by(self.table.columns)

    def values(self, name: str, first: bool = False) -> np.ndarray:
        """A column of the `table`, or its `first` rows, as float64: NaN where a cell is no plain number."""
        if (name, first) not in self._values:
            numbers = self.reader.numbers if first else self.numbers
            self._values[name, first] = numbers.sampled(self.head[name][:200] if first else self.table[name])
        return self._values[name, first]

    def holds(self, name: str, low: int, high: int, whole: bool = True) -> bool:
        """Whether a column has numbers in a range, but for a garbled few. The first rows give a quick no."""
        for first in (True, False):
            values = (values := self.values(name, first))[np.isfinite(values)]
            if ((values >= low) & (values <= high) & ~(whole & (values % 1 > 0))).sum() <= 0.98 * len(values):
                return False
        return True

    def all_rows(self) -> Iterator[pa.Table]:
        """Every row as it is written; of a stream, only the `table`."""
        if self.reader.complete or not self.reader.rereadable:
            yield self.table
            return
        with closing(self.reader.batches((), self.reader.numbers)) as batches:
            yield from (batch.table for batch in batches)

    def units(self, sensors: Sequence[str], known: Sequence[str] = ()) -> dict[str, str]:
        """Each sensor's unit, if it has one: that which is `known` from a model, or that of its own cells."""
        numbers, units = self.reader.numbers, dict(zip(sensors, known, strict=False))
        for name in sensors if len(self.head) else ():
            # Patterns are slow, so a column whose first cell is a bare number is skipped.
            cells = self.head[name]
            if not (units.get(name) or _BARE.fullmatch(str(cells[0]))) and flat(cells).type == pa.string():
                found = numbers.unit_of(cells)
                units[name] = (numbers.unit_of(self.table[name]) if found is None else found) or ""
        return {name: unit for name, unit in units.items() if unit}
