"""Reading the formats that know their own types: Parquet, Arrow IPC, .npy and tables in memory."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import selectable, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import check_width, unique_names
from gpu_iforest.tables.reader import (
    Chunk,
    Finish,
    Reader,
    RowError,
    chunk_rows,
    make_chunk,
    run_ahead,
    unchanged,
)

Piece = Callable[[], pa.Table]
"""Loads consecutive rows, in any thread."""

PIECE_BYTES = 8 << 20
_SAMPLED_PIECES = 8
_PROBED_GROUPS = 3
_SAMPLE_CELLS = 1 << 18


class TypedReader(Reader):
    """A table that comes in pieces."""

    _first_row = 1

    def _begin(self, head: pa.Table, numbers: NumberFormat) -> None:
        if not len(head) or not head.num_columns:
            raise NoRows("the table has no rows")
        head = flattened(head)
        self.header, self.names = head.column_names, unique_names(head.column_names)
        self.head = self._tidied(head)
        self.complete = len(head) == self.n_rows
        self.numbers = numbers.settled_by(self.head[:1000].columns)

    def _tidied(self, table: pa.Table) -> pa.Table:
        return pa.Table.from_arrays([selectable(column) for column in flattened(table).columns], self.names)

    @abstractmethod
    def _pieces(self) -> Iterator[Piece]:
        """The whole table in order."""

    def _sampled_pieces(self) -> Iterable[Piece]:
        return islice(self._pieces(), _SAMPLED_PIECES)

    def sample(self) -> pa.Table:
        if self.complete:
            return self.head
        runs = []
        for piece in self._sampled_pieces():
            table = self._tidied(piece())
            row_bytes = (table.nbytes + sum(map(_repeated_bytes, table.to_batches()))) // max(len(table), 1)
            length = max(min(_SAMPLE_CELLS // len(self.names), PIECE_BYTES // max(row_bytes, 1)) // 32, 8)
            starts = np.linspace(0, max(len(table) - length, 0), 4, dtype=np.int64)
            chosen = np.unique(starts[:, None] + np.arange(min(length, len(table))))
            runs.append(table.take(to_arrow(chosen if len(table) > 32 * length else np.arange(len(table)))))
        return pa.concat_tables(runs) if runs else self.head

    def chunks(
        self, features: Sequence[str], numbers: NumberFormat, finish: Finish = unchanged
    ) -> Generator[Chunk, None, None]:
        def load(piece: Piece) -> Chunk:
            return finish(make_chunk(self._tidied(piece()), features, numbers))

        done = 0
        with closing(run_ahead(partial(load, piece) for piece in self._pieces())) as results:
            try:
                for chunk in results:
                    chunk.rows = np.arange(self._first_row + done, self._first_row + done + len(chunk.table))
                    done += len(chunk.table)
                    chunk.progress = done / self.n_rows if self.n_rows else None
                    yield chunk
            except RowError as error:
                raise error.at(f"row {self._first_row + done + error.position}") from None
        if not done:
            yield finish(make_chunk(self.head[:0], features, numbers))


def flattened(table: pa.Table) -> pa.Table:
    """The table with a column for each field of a struct, such as payload.temp."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _repeated_bytes(batch: pa.RecordBatch) -> int:
    """The further memory that rows take once each has its own copy of a dictionary's text."""
    size = 0
    for column in batch.columns:
        if pa.types.is_dictionary(column.type) and (lengths := _text_lengths(column)) is not None:
            size += pc.sum(lengths.take(column.indices)).as_py() or 0
    return size


def _text_lengths(column: pa.DictionaryArray) -> pa.Array | None:
    kinds = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return pc.binary_length(column.dictionary) if column.type.value_type in kinds else None


def head_rows(width: int) -> int:
    return max(_SAMPLE_CELLS // max(width, 1) // 2, 64)


def _ready(table: pa.Table) -> Piece:
    return lambda: table


class ParquetReader(TypedReader):
    """A Parquet file, or a range of its row groups."""

    def __init__(self, path: Path, numbers: NumberFormat, row_groups: range | None) -> None:
        import pyarrow.parquet as pq

        self._metadata = pq.read_metadata(path)
        check_width(self._metadata.num_columns)
        # Without a buffer a whole column of a row group is read at once; pre-buffering keeps all of them.
        self._open = partial(
            pq.ParquetFile, path, metadata=self._metadata, pre_buffer=False, buffer_size=1 << 16
        )
        self.group_rows = [self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)]
        self._groups = range(len(self.group_rows)) if row_groups is None else row_groups
        if self._groups.step != 1 or self._groups.start < 0 or self._groups.stop > len(self.group_rows):
            raise InputError(f"{row_groups} is not a run of the file's {len(self.group_rows)} row groups")
        self._first_row = sum(self.group_rows[: self._groups.start]) + 1
        self.n_rows = sum(self.group_rows[group] for group in self._groups)
        self._limit = chunk_rows(self._metadata.num_columns)
        self._step = min(self._limit, max(PIECE_BYTES // max(self._longest_row(), 1), 1))
        with self._open() as file:
            count = min(head_rows(self._metadata.num_columns), self._step)
            first = next(file.iter_batches(count), None) if self.group_rows else None
            self._begin(pa.Table.from_batches([first] if first else [], file.schema_arrow), numbers)
        self.complete &= row_groups is None

    def _longest_row(self) -> int:
        """About how many bytes of text a row may hold.

        Repeated text is stored once, so the file's size doesn't say. The dictionaries of the first
        row group and of the heaviest do, and reading one row brings them.
        """
        schema = self._metadata.schema
        places = [i for i in range(len(schema)) if schema.column(i).physical_type == "BYTE_ARRAY"]
        groups = [group for group, rows in enumerate(self.group_rows) if rows]
        if not places or not groups:
            return 0
        stored = {
            group: sum(self._metadata.row_group(group).column(i).total_uncompressed_size for i in places)
            / self.group_rows[group]
            for group in groups
        }
        longest, paths = int(max(stored.values())), [schema.column(i).path for i in places]
        with self._open(read_dictionary=paths) as file:
            for group in {groups[0], *sorted(stored, key=stored.__getitem__)[-_PROBED_GROUPS:]}:
                row = flattened(pa.Table.from_batches([next(file.iter_batches(1, [group], paths))]))
                columns = [column.chunk(0) for column in row.columns if pa.types.is_dictionary(column.type)]
                lengths = [found for column in columns if (found := _text_lengths(column)) is not None]
                longest = max(longest, sum(pc.max(found).as_py() or 0 for found in lengths))
        return longest

    def _pieces(self, groups: Iterable[int] | None = None) -> Iterator[Piece]:
        """Small row groups are read side by side; a large one in order, with its columns side by side."""
        small: list[int] = []
        rows = 0
        for group in self._groups if groups is None else groups:
            if small and rows + self.group_rows[group] > self._step:
                yield partial(self._read, small)
                small, rows = [], 0
            if self.group_rows[group] <= self._step:
                small.append(group)
                rows += self.group_rows[group]
            else:
                yield from map(_ready, self._in_order(group))
        if small:
            yield partial(self._read, small)

    def _in_order(self, group: int) -> Iterator[pa.Table]:
        """A row group in pieces. It is read in small batches in case of long text, which are then joined."""
        held: list[pa.RecordBatch] = []
        rows = size = 0
        with self._open() as file:
            for batch in file.iter_batches(self._step, [group]):
                held.append(batch)
                rows, size = rows + len(batch), size + batch.get_total_buffer_size() + _repeated_bytes(batch)
                if rows + self._step > self._limit or size >= PIECE_BYTES // 2:
                    yield pa.Table.from_batches(held)
                    held, rows, size = [], 0, 0
        if held:
            yield pa.Table.from_batches(held)

    def _read(self, groups: list[int]) -> pa.Table:
        with self._open() as file:
            return file.read_row_groups(groups, use_threads=False)

    def _sampled_pieces(self) -> Iterator[Piece]:
        count = len(self.group_rows)
        if self._metadata.num_rows <= _SAMPLED_PIECES * self._step:
            yield from self._pieces(range(count))
            return
        groups = np.unique(np.linspace(0, count - 1, _SAMPLED_PIECES, dtype=int)).tolist()
        for group in groups:
            yield from islice(self._pieces([group]), _SAMPLED_PIECES // len(groups))


class ArrowReader(TypedReader):
    """Arrow IPC, as a file (Feather) or a stream."""

    def __init__(self, path: Path, numbers: NumberFormat) -> None:
        self._path = path
        first = next(self._pieces())()
        self._begin(first[: head_rows(first.num_columns)], numbers)

    def _pieces(self) -> Iterator[Piece]:
        with pa.OSFile(str(self._path)) as file:
            is_file = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
            check_width(len(reader.schema))
            limit = chunk_rows(len(reader.schema))
            held: list[pa.RecordBatch] = []
            rows = 0
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                # The format's reader trusts offsets that a damaged file gets wrong.
                batch.validate(full=True)
                for start in range(0, len(batch), limit):
                    held.append(batch[start : start + limit])
                    rows += len(held[-1])
                    if rows >= limit // 2:
                        yield _ready(pa.Table.from_batches(held))
                        held, rows = [], 0
            yield _ready(pa.Table.from_batches(held, reader.schema))


class SlicedReader(TypedReader):
    """A table of which any rows can be had at once."""

    n_rows: int

    @abstractmethod
    def _read(self, start: int, count: int) -> pa.Table: ...

    def _pieces(self) -> Iterator[Piece]:
        step = chunk_rows(len(self.names))
        return (partial(self._read, start, step) for start in range(0, self.n_rows, step))

    def _sampled_pieces(self) -> Iterable[Piece]:
        count = max(-(-self.n_rows // _SAMPLED_PIECES), head_rows(len(self.names)))
        length = min(count, chunk_rows(len(self.names)))
        return (partial(self._read, start, length) for start in range(0, self.n_rows, count))


class TableReader(SlicedReader):
    """An Arrow table in memory."""

    def __init__(self, table: pa.Table, numbers: NumberFormat) -> None:
        self._table, self.n_rows = table, len(table)
        self._begin(table[: head_rows(table.num_columns)], numbers)

    def _read(self, start: int, count: int) -> pa.Table:
        return self._table.slice(start, count)


class NpyReader(SlicedReader):
    """A NumPy array of shape (rows,) or (rows, columns), or a structured one."""

    def __init__(self, path: Path, numbers: NumberFormat) -> None:
        self._path = path
        array = self._mapped()
        self.named = array.dtype.names is not None
        if array.ndim not in ((1,) if self.named else (1, 2)):
            raise InputError(f"the array has shape {array.shape}; it must be (rows, columns)")
        self.n_rows = len(array)
        width = len(array.dtype.names or ()) or (array.shape[1] if array.ndim == 2 else 1)
        check_width(width)
        self._begin(self._read(0, head_rows(width)), numbers)

    def _mapped(self) -> np.ndarray:
        try:
            return np.load(self._path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            raise InputError(f"not a whole .npy array of numbers ({error})") from None

    def _read(self, start: int, count: int) -> pa.Table:
        # Mapping the file anew for each piece lets go of the pages that were read.
        part = self._mapped()[start : start + count]
        if part.dtype.names:
            return pa.Table.from_arrays(
                [_column(part[name]) for name in part.dtype.names], list(part.dtype.names)
            )
        columns = [_column(values) for values in (part.T if part.ndim == 2 else [part])]
        return pa.Table.from_arrays(columns, [""] * len(columns))


def _column(values: np.ndarray) -> pa.Array:
    kind = values.dtype.kind
    if values.ndim != 1 or kind not in "biufMSU":
        raise InputError(f"the array holds {values.dtype}, not real numbers")
    if kind in "SU":
        return texts(value.decode(errors="replace") if kind == "S" else value for value in values.tolist())
    if kind == "M":
        return to_arrow(values.astype("M8[us]"), np.isnat(values))
    odd_float = kind == "f" and values.itemsize not in (4, 8)
    return to_arrow(np.array(values, np.float64 if odd_float else values.dtype.newbyteorder("=")))
