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
    values = {key.strip(): value for key, value in pairs if Names(reader.names).get(key) is None}
    return _PartitionReader(reader, values) if values else reader


class _PartitionReader(Reader):
    def __init__(self, reader: Reader, values: dict[str, str]) -> None:
        vars(self).update({name: fact for name, fact in vars(reader).items() if not name.startswith("_")})
        self._reader, self._values = reader, values
        self.partitions, self.names, self.head = (
            (*values,),
            [*reader.names, *values],
            self._extended(reader.head),
        )

    def _extended(self, table: pa.Table) -> pa.Table:
        for key, value in self._values.items():
            cell = (pa.nulls(1, pa.string()) if value == _NO_VALUE else texts([value]))[0]
            table = table.append_column(key, pa.repeat(cell, len(table)))
        return table

    def sample(self) -> pa.Table:
        return self._extended(self._reader.sample())

    def chunks(
        self, features: Sequence[str], numbers: NumberFormat, finish: Finish = unchanged
    ) -> Generator[Chunk, None, None]:
        own = [name for name in features if name not in self._values]

        def extend(chunk: Chunk) -> Chunk:
            chunk.table = self._extended(chunk.table)
            try:
                whole = chunk if len(own) == len(features) else make_chunk(chunk.table, features, numbers)
            except RowError as error:
                raise InputError(f"its folder's {error.message}") from None
            return finish(
                replace(whole, bad_cells=chunk.bad_cells | whole.bad_cells, progress=chunk.progress)
            )

        yield from self._reader.chunks(own, numbers, extend)
        self.has_unfinished_line = self._reader.has_unfinished_line
