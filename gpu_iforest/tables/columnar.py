"""Reading the formats that know their own types: Parquet, Arrow IPC, .npy and tables in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.pieces import gathered
from gpu_iforest.tables.cells.arrays import flattened, selectable, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import check_width, unique_names
from gpu_iforest.tables.reader import Batch, Reader, chunk_rows

Piece = Callable[[], pa.Table]
"""Loads consecutive rows, in any thread."""

PIECE_BYTES = 8 << 20
_SAMPLED_PIECES = 8
_PROBED_GROUPS = 3
_SAMPLE_CELLS = 1 << 18


class TypedReader(Reader):
    """A table whose pieces are each a `Piece`."""

    def _begin(self, first: pa.Table, numbers: NumberFormat) -> None:
        if not len(first) or not first.num_columns:
            raise NoRows("the table has no rows")
        head = flattened(first[: _head_rows(first.num_columns)])
        self.header = head.column_names
        self.names = self._own_names = unique_names(self.header)
        self.head, self.complete = self._tidied(head), len(head) == self.n_rows
        self.numbers = numbers.settled_by(self.head[:1000].columns)

    def _tidied(self, table: pa.Table) -> pa.Table:
        return pa.Table.from_arrays(list(map(selectable, flattened(table).columns)), self._own_names)

    def _batch(self, piece: Piece, features: Sequence[str], numbers: NumberFormat) -> Batch:
        return self._parsed(self._tidied(piece()), features, numbers)

    def _sampled_pieces(self) -> Iterable[Piece]:
        return islice(self._pieces(), _SAMPLED_PIECES)

    def _runs(self) -> Iterator[pa.Table]:
        length = max(_SAMPLE_CELLS // len(self.names) // 32, 8)
        for piece in self._sampled_pieces():
            if len(table := self._tidied(piece())) > 32 * length:
                starts = np.linspace(0, len(table) - length, 4, dtype=np.int64)
                table = table.take(to_arrow((starts[:, None] + np.arange(length)).ravel()))
            yield table


def _head_rows(width: int) -> int:
    return max(_SAMPLE_CELLS // max(width, 1) // 2, 64)


def _longest_repeats(table: pa.Table) -> int:
    """The bytes that a row may take once it has its own copy of each dictionary's text."""
    kinds = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    coded = [column for column in table.columns if getattr(column.type, "index_type", None) and len(column)]
    found = (column.chunk(0).dictionary for column in coded if column.type.value_type in kinds)
    return sum(pc.max(pc.binary_length(words)).as_py() or 0 for words in found)


def _joined(batches: Iterable[pa.RecordBatch], limit: int) -> Iterator[Piece]:
    """Batches of up to `limit` rows as pieces that are not needlessly small."""

    def share(table: pa.Table) -> float:
        # In pyarrow 22, `nbytes` fails on polars' views.
        size = table.get_total_buffer_size() + len(table) * _longest_repeats(table)
        return 2 * max(len(table) / limit, size / PIECE_BYTES)

    tables = (pa.Table.from_batches([batch]) for batch in batches)
    return (partial(pa.concat_tables, run) for run in gathered(tables, share))


class ParquetReader(TypedReader):
    """A Parquet file, or a range of its row groups."""

    def __init__(self, path: Path, numbers: NumberFormat, row_groups: range | None) -> None:
        import pyarrow.parquet as pq

        self._metadata = pq.read_metadata(path)
        check_width(width := self._metadata.num_columns)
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
        self._step = min(chunk_rows(width), max(PIECE_BYTES // max(self._longest_row(), 1), 1))
        with self._open() as file:
            first = file.iter_batches(min(_head_rows(width), self._step)) if self.group_rows else ()
            self._begin(pa.Table.from_batches(islice(first, 1), file.schema_arrow), numbers)
        self.complete &= row_groups is None

    def _longest_row(self) -> int:
        """About how many bytes of text a row may hold.

        Repeated text is stored once, so the file's size doesn't say. The dictionaries of the first
        row group and of the heaviest do, and reading one row brings them.
        """
        paths = {i: c.path for i, c in enumerate(self._metadata.schema) if c.physical_type == "BYTE_ARRAY"}
        groups = {i: self._metadata.row_group(i) for i, rows in enumerate(self.group_rows) if rows and paths}
        stored = {
            at: sum(group.column(i).total_uncompressed_size for i in paths) // group.num_rows
            for at, group in groups.items()
        }
        if not stored:
            return 0
        probed = {min(stored), *sorted(stored, key=stored.__getitem__)[-_PROBED_GROUPS:]}
        with self._open(read_dictionary=paths.values()) as file:
            firsts = (islice(file.iter_batches(1, [group], list(paths.values())), 1) for group in probed)
            repeats = [_longest_repeats(flattened(pa.Table.from_batches(row))) for row in firsts]
        return max(*stored.values(), *repeats)

    def _pieces(self, groups: Iterable[int] | None = None) -> Iterator[Piece]:
        """Small row groups are read side by side; large ones in order, with their columns side by side."""
        filled = [group for group in groups or self._groups if self.group_rows[group]]
        for is_small, run in groupby(filled, lambda group: self.group_rows[group] <= self._step):
            if is_small:
                runs = gathered(run, lambda group: 2 * self.group_rows[group] / self._step)
                yield from (partial(self._read, small) for small in runs)
            else:
                with self._open() as file:
                    batches = (batch for group in run for batch in file.iter_batches(self._step, [group]))
                    yield from _joined(batches, chunk_rows(len(self.names)))
        if not filled:
            yield partial(self._read, [])

    def _read(self, groups: list[int]) -> pa.Table:
        with self._open() as file:
            return file.read_row_groups(groups, use_threads=False)

    def _sampled_pieces(self) -> Iterator[Piece]:
        parts = np.array_split(range(len(self.group_rows)), min(len(self.group_rows), _SAMPLED_PIECES))
        for groups in parts:
            yield from islice(self._pieces(groups.tolist()), _SAMPLED_PIECES // len(parts))


class ArrowReader(TypedReader):
    """Arrow IPC, as a file (Feather) or a stream."""

    def __init__(self, path: Path, numbers: NumberFormat) -> None:
        self._path = path
        self._begin(next(self._pieces(), lambda: pa.table({}))(), numbers)

    def _pieces(self) -> Iterator[Piece]:
        with pa.OSFile(str(self._path)) as file:
            is_file = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
            check_width(len(reader.schema))
            limit = chunk_rows(len(reader.schema))
            batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            yield from _joined((part for batch in batches for part in _checked(batch, limit)), limit)


def _checked(batch: pa.RecordBatch, limit: int) -> Iterator[pa.RecordBatch]:
    """A batch in parts. The format's reader trusts offsets that a damaged file gets wrong."""
    batch.validate(full=True)
    return (batch[start : start + limit] for start in range(0, len(batch), limit))


class TableReader(TypedReader):
    """An Arrow table in memory, of which any rows can be had at once."""

    n_rows: int

    def __init__(self, table: pa.Table, numbers: NumberFormat) -> None:
        self._table, self.n_rows = table, len(table)
        self._begin(table, numbers)

    def _read(self, start: int, count: int) -> pa.Table:
        return self._table.slice(start, count)

    def _pieces(self, stride: int = 0) -> Iterator[Piece]:
        length = min(stride or self.n_rows, chunk_rows(len(self.names)))
        return (partial(self._read, start, length) for start in range(0, self.n_rows, stride or length))

    def _sampled_pieces(self) -> Iterable[Piece]:
        return self._pieces(max(-(-self.n_rows // _SAMPLED_PIECES), _head_rows(len(self.names))))


class NpyReader(TableReader):
    """A NumPy array of shape (rows,) or (rows, columns), or a structured one."""

    def __init__(self, path: Path, numbers: NumberFormat) -> None:
        self._path = path
        array = self._mapped()
        if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
            raise InputError(f"the array has shape {array.shape}; it must be (rows, columns)")
        self.n_rows = len(array)
        width = len(array.dtype.names or ()) or (array.shape[1] if array.ndim == 2 else 1)
        check_width(width)
        self._begin(self._read(0, _head_rows(width)), numbers)

    def _mapped(self) -> np.ndarray:
        try:
            return np.load(self._path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            raise InputError(f"not a whole .npy array of numbers ({error})") from None

    def _read(self, start: int, count: int) -> pa.Table:
        # Mapping the file anew for each piece lets go of the pages that were read.
        part = self._mapped()[start : start + count]
        columns = [part[name] for name in part.dtype.names or ()] or np.atleast_2d(part.T)
        return pa.Table.from_arrays(list(map(_column, columns)), part.dtype.names or [""] * len(columns))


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
