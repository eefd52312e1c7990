"""What every format's reader offers: chunks of rows, parsed ahead on all cores."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import flat, is_numeric, to_numpy
from gpu_iforest.tables.cells.dates import Times
from gpu_iforest.tables.cells.numbers import NumberFormat

CHUNK_CELLS = 1 << 21


def chunk_rows(width: int) -> int:
    """The rows in a chunk of a table with `width` columns."""
    return max(min(CHUNK_CELLS // max(width, 1), 1 << 19), 64)


@dataclass
class Chunk:
    """Consecutive rows."""

    table: pa.Table
    """Every column; the features are numeric."""
    features: np.ndarray
    """(rows, features), column-major."""
    bad_cells: dict[str, int] = field(default_factory=dict)
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    progress: float | None = None
    times: Times | None = None
    unheard: dict[str, np.ndarray] = field(default_factory=dict)
    """With --every, by tag, a mask of the rows before its first reading."""


Finish = Callable[[Chunk], Chunk]
"""More work on a chunk, for the thread that parsed it. Its rows are not numbered yet."""


def unchanged(chunk: Chunk) -> Chunk:
    return chunk


class RowError(Exception):
    """A fault in one row of a chunk. The reader knows where in the file that is."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(position, message)
        self.position, self.message = position, message

    def at(self, place: str) -> InputError:
        """The error for the user, given the line or row."""
        return InputError(f"{place}, {self.message}")


class Reader(ABC):
    """A table in some format. Its columns have unique names."""

    names: list[str]
    named: bool = True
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
    partitions: tuple[str, ...] = ()
    """The columns that come from the names of folders."""
    has_unfinished_line: bool = False
    """Whether a last line was left unread, as it is still being written."""

    def estimated_rows(self) -> int:
        """The number of rows. A table of unknown length counts as long."""
        return len(self.head) if self.complete else self.n_rows or 1_000_000

    @abstractmethod
    def sample(self) -> pa.Table:
        """`head`, then runs of consecutive rows from further on, in order."""

    @abstractmethod
    def chunks(
        self, features: Sequence[str], numbers: NumberFormat, finish: Finish = unchanged
    ) -> Generator[Chunk, None, None]:
        """All the rows in order, in at least one chunk, with their `features` read as `numbers` says."""


def make_chunk(table: pa.Table, features: Sequence[str], numbers: NumberFormat) -> Chunk:
    """Gather the `features` of a table into a matrix, parsing those that are text."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    written = [name for name in features if not is_numeric(columns[name].type)]
    numbers = numbers.settled_by([columns[name] for name in written])
    bad_cells, errors = {}, []
    for name in written:
        cells = flat(columns[name])
        if cells.type != pa.string():
            columns[name] = _as_number(name, cells)
            continue
        columns[name], bad = numbers.parse(cells, unit := numbers.units.get(name, ""))
        if len(bad):
            bad_cells[name] = len(bad)
        if error := numbers.first_error(cells, bad, unit):
            errors.append(RowError(error[0], f"column {name!r}: {error[1]}"))
    if errors:
        raise min(errors, key=lambda error: error.position)
    narrow = all(columns[name].type == pa.float32() for name in features)
    matrix = np.empty((len(table), len(features)), np.float32 if narrow else np.float64, order="F")
    for values, name in zip(matrix.T, features, strict=True):
        numbers.blank_sentinels(to_numpy(columns[name], out=values), columns[name].type)
    return Chunk(pa.table(columns) if written else table, matrix, bad_cells)


def _as_number(name: str, cells: pa.Array) -> pa.Array:
    if is_numeric(cells.type):
        return cells
    if pa.types.is_decimal(cells.type):  # Arrow's direct cast doesn't always give the nearest float.
        return cells.cast(pa.string()).cast(pa.float64())
    if pa.types.is_boolean(cells.type):
        return cells.cast(pa.int8())
    raise InputError(f"column {name!r} holds {cells.type}, not numbers; choose others with --columns")


T = TypeVar("T")

_MAX_WORKERS = 16  # Each holds a block or two, and more would outrun memory bandwidth anyway.


def worker_count() -> int:
    """Threads to parse or format with."""
    return min(pa.cpu_count(), _MAX_WORKERS)


def run_ahead(tasks: Iterator[Callable[[], T]], may_block: bool = False) -> Generator[T, None, None]:
    """Yield the tasks' results in order, while later tasks are drawn and run in the background.

    If drawing a task `may_block` for ever, as on a pipe, it happens in the caller's thread, which
    Ctrl-C can interrupt.
    """
    first = list(islice(tasks, 2))
    if len(first) < 2:  # Threads would cost more than a small file does.
        yield from (task() for task in first)
        return
    tasks = chain((first.pop(0) for _ in range(2)), tasks)
    drawer, workers = ThreadPoolExecutor(1), ThreadPoolExecutor(worker_count())

    def start() -> Future[T] | None:
        task = next(tasks, None)
        return None if task is None else workers.submit(task)

    def draw() -> Callable[[], Future[T] | None]:
        if not may_block:
            return drawer.submit(start).result
        started = start()
        return lambda: started

    try:
        window = deque(draw() for _ in range(worker_count() + 1))
        while running := window.popleft()():
            window.append(draw())
            yield running.result()
    finally:
        drawer.shutdown(cancel_futures=True)
        workers.shutdown(cancel_futures=True)
