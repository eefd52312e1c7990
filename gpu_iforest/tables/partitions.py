"""Partition folders, such as machine=7/, as Spark, Hive and pyarrow write them."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import texts
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.inputs import partition_folders
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.reader import Chunk, Finish, Reader, RowError, make_chunk, unchanged

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(reader: Reader, path: str) -> Reader:
    """The reader with a column for each partition folder in `path` that the file has no column for."""
    pairs = (map(unquote, folder.split("=")) for folder in partition_folders(path))
    own = Names(reader.names)
    values = {key.strip(): value for key, value in pairs if own.get(key) is None}
    return _PartitionReader(reader, values) if values else reader


class _PartitionReader(Reader):
    def __init__(self, reader: Reader, values: dict[str, str]) -> None:
        self._reader = reader
        self._cells = {
            key: (pa.nulls(1, pa.string()) if value == _NO_VALUE else texts([value]))[0]
            for key, value in values.items()
        }
        self.partitions, self.names = tuple(values), [*reader.names, *values]
        self.named, self.header, self.head = reader.named, reader.header, self._extended(reader.head)
        self.complete, self.rereadable = reader.complete, reader.rereadable
        self.n_rows, self.group_rows, self.aside = reader.n_rows, reader.group_rows, reader.aside

    @property
    def numbers(self) -> NumberFormat:
        return self._reader.numbers

    @numbers.setter
    def numbers(self, numbers: NumberFormat) -> None:
        self._reader.numbers = numbers

    def _extended(self, table: pa.Table) -> pa.Table:
        for key, cell in self._cells.items():
            table = table.append_column(key, pa.repeat(cell, len(table)))
        return table

    def estimated_rows(self) -> int:
        return self._reader.estimated_rows()

    def sample(self) -> pa.Table:
        return self._extended(self._reader.sample())

    def chunks(self, features: Sequence[str], finish: Finish = unchanged) -> Generator[Chunk, None, None]:
        own = [name for name in features if name not in self._cells]

        def extend(chunk: Chunk) -> Chunk:
            chunk.table = self._extended(chunk.table)
            return finish(chunk if len(own) == len(features) else self._gathered(chunk, features))

        yield from self._reader.chunks(own, extend)
        self.has_unfinished_line = self._reader.has_unfinished_line

    def _gathered(self, chunk: Chunk, features: Sequence[str]) -> Chunk:
        try:
            whole = make_chunk(chunk.table, features, self.numbers)
        except RowError as error:
            raise InputError(f"its folder's {error.message}") from None
        bad_cells = chunk.bad_cells | whole.bad_cells
        return replace(chunk, table=whole.table, features=whole.features, bad_cells=bad_cells)
