"""Writing results as CSV or Parquet, in the background and whole or not at all."""

import bz2
import gzip
import lzma
import os
import re
import sys
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import InputError
from gpu_iforest.pieces import worker_count
from gpu_iforest.tables.cells import arrays
from gpu_iforest.tables.cells.arrays import Column, common_type, flat, string_bytes, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NUMBER
from gpu_iforest.tables.formats import DAMAGE, PARQUET_SUFFIXES, STANDARD_STREAM, check_result_name
from gpu_iforest.tables.names import Names, fold, listing
from gpu_iforest.tables.reader import warn

_CSV_BLOCK_CELLS = 1 << 18
_ROW_GROUP_ROWS, _ROW_GROUP_CELLS, _ROW_GROUP_BYTES = 1 << 17, 1 << 21, 32 << 20
_COMPRESSORS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 3, file, mtime=0),
    ".bz2": partial(bz2.open, mode="wb"),
    ".xz": partial(lzma.open, mode="wb", preset=1),
    ".zst": partial(pa.CompressedOutputStream, compression="zstd"),
    ".lz4": partial(pa.CompressedOutputStream, compression="lz4"),
}


def with_columns(table: pa.Table, columns: Mapping[str, Column]) -> pa.Table:
    """The table with `columns` at its end. One of its own with such a name becomes input_NAME."""
    added = {fold(name) for name in columns}
    names = table.column_names
    for i, name in enumerate(names):
        if fold(name) in added:
            while fold(names[i]) in added or names.count(names[i]) > 1:
                names[i] = f"input_{names[i]}"
            warn(f"The input's own column {name!r} is written as {names[i]!r}")
    return pa.Table.from_arrays([*table.columns, *columns.values()], [*names, *columns])


class TableWriter(ABC):
    """Takes tables in order. The first sets the columns, even if it has no rows."""

    def __init__(self, file: Any, stack: ExitStack, inputs: Sequence[str]) -> None:
        self._file, self._stack, self._inputs = file, stack, inputs
        self._schema: pa.Schema | None = None
        self._pending: deque[Future[Any]] = deque()

    def write(self, table: pa.Table) -> None:
        """Queue a table, whose memory must not change afterwards. Columns that it lacks are left empty."""
        if self._schema is None:
            self._schema = table.schema.remove_metadata()
            self._start(self._schema)
            self._writer = ThreadPoolExecutor(1)
            self._stack.callback(self._writer.shutdown, cancel_futures=True)
        if len(table := _aligned(table, self._schema)):
            self._add(table)

    def _queue(self, *call: Any) -> None:
        self._pending.append(self._writer.submit(*call))
        while self._pending and (self._pending[0].done() or len(self._pending) > worker_count() + 2):
            self._pending.popleft().result()

    def finish(self) -> None:
        """Wait until everything is written."""
        while self._pending:
            self._pending.popleft().result()

    @abstractmethod
    def _start(self, schema: pa.Schema) -> None: ...

    @abstractmethod
    def _add(self, table: pa.Table) -> None: ...


def _unlike(problem: str) -> InputError:
    return InputError(f"{problem}, so the inputs can't share one output; end -o in a slash for one each")


def _aligned(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.column_names == schema.names:
        return table
    names = Names(schema.names)
    if extra := [name for name in table.column_names if names.get(name) is None]:
        raise _unlike(f"the first input has no column {listing(extra)}")
    columns = {names.get(name): table[name] for name in table.column_names}
    return pa.table({f.name: columns.get(f.name, pa.nulls(len(table), f.type)) for f in schema})


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables as one, with the first one's columns. A column whose types have no common one becomes text."""
    tables = [_aligned(table, tables[0].schema) for table in tables]
    kinds = map(common_type, zip(*(table.schema.types for table in tables), strict=True))
    schema = pa.schema(zip(tables[0].column_names, kinds, strict=True))
    return pa.concat_tables([_conformed(table, schema) for table in tables])


class _CsvWriter(TableWriter):
    def _start(self, schema: pa.Schema) -> None:
        self._formatters = self._stack.enter_context(ThreadPoolExecutor(worker_count()))
        self._on_terminal = self._file.isatty()
        self._put(_lines(pa.Table.from_arrays([texts([name]) for name in schema.names], schema.names)))

    def _put(self, text: pa.Buffer) -> None:
        if self._on_terminal:  # Control characters are spelled out, so that a cell can't command it.
            text = _CONTROL.sub(lambda char: ascii(char[0].decode())[1:-1].encode(), text.to_pybytes())
        self._file.write(text)

    def _add(self, table: pa.Table) -> None:
        step = max(_CSV_BLOCK_CELLS // table.num_columns, 64)
        for start in range(0, len(table), step):
            text = self._formatters.submit(_lines, table[start : start + step])
            self._queue(lambda text: self._put(text.result()), text)


class _ParquetWriter(TableWriter):
    def _start(self, schema: pa.Schema) -> None:
        import pyarrow.parquet as pq

        # Scores and readings hardly compress, and trying takes several times as long as writing them.
        packed = {field.name: "snappy" for field in schema if not pa.types.is_floating(field.type)}
        stored = _stored_types(self._inputs if len(self._inputs) > 1 else ())
        kinds = [common_type(stored[f.name]) if len(stored[f.name]) > 1 else f.type for f in schema]
        # A column with no value yet has no type, and text can hold whatever comes later.
        kinds = [pa.string() if kind == pa.null() else kind for kind in kinds]
        self._target = pa.schema(zip(schema.names, kinds, strict=True))
        self._parquet = self._stack.enter_context(
            pq.ParquetWriter(self._file, self._target, use_dictionary=False, compression=packed or "none")
        )
        self._held: list[pa.Table] = []
        self._rows = self._bytes = 0
        self._group_rows = min(_ROW_GROUP_ROWS, max(_ROW_GROUP_CELLS // max(len(schema), 1), 64))

    def _add(self, table: pa.Table) -> None:
        self._held.append(_conformed(table, self._target))
        self._rows, self._bytes = self._rows + len(table), self._bytes + table.nbytes
        # Row groups of a fixed length make the same file however the rows were batched.
        if self._rows >= self._group_rows:
            self._flush(self._rows - self._rows % self._group_rows)
        if self._bytes >= _ROW_GROUP_BYTES:  # Long text, of which no more may queue up.
            self._flush(self._rows)
            super().finish()

    def _flush(self, rows: int) -> None:
        if rows:
            table = pa.concat_tables(self._held)
            self._queue(lambda: self._parquet.write_table(table[:rows].combine_chunks(), self._group_rows))
            rest = table[rows:]
            self._held, self._rows, self._bytes = [rest], len(rest), rest.nbytes

    def finish(self) -> None:
        if self._schema is None:
            self.write(pa.table({}))
        self._flush(self._rows)
        super().finish()


def _stored_types(paths: Iterable[str]) -> defaultdict[str, set[pa.DataType]]:
    """The types that each column has in the Parquet files among `paths`."""
    import pyarrow.parquet as pq

    seen = defaultdict[str, set[pa.DataType]](set)
    for path in (p for p in map(Path, paths) if p.suffix.lower() in PARQUET_SUFFIXES and p.is_file()):
        with suppress(*DAMAGE):  # Reading the file will say what is wrong with it.
            for field in arrays.flattened(pa.Table.from_batches([], pq.read_schema(path))).schema:
                seen[field.name].add(field.type)
    return seen


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays(list(map(_converted, table.columns, schema)), schema=schema)


def _converted(column: pa.ChunkedArray, field: pa.Field) -> Column:
    """The column in the output's type, if nothing is lost on the way."""
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    with suppress(pa.ArrowException):
        converted = flat(column).cast(field.type)
        exact = field.type == pa.string() or (column.type == pa.string() and pa.types.is_temporal(field.type))
        exact |= pa.types.is_floating(column.type) and field.type == pa.float64()
        if exact or converted.cast(flat(column).type).equals(flat(column)):
            return converted
    raise _unlike(f"column {field.name!r} holds {field.type} in the first input and {column.type} in another")


@contextmanager
def open_writer(
    path: str | os.PathLike[str], inputs: Sequence[str] = (), instead: Callable[[], str] | None = None
) -> Iterator[TableWriter]:
    """Write Parquet if the name says so, and otherwise CSV (compressed for .gz and the like).

    "-" is standard output. A file appears only if the block ends without an error, at `path` or else
    where `instead()` then says. Parquet gets types that suit all the `inputs` whose rows it will hold.
    """
    suffix = Path(path).suffix.lower()
    check_result_name(path)
    with ExitStack() as stack:
        file: Any
        if os.fspath(path) == STANDARD_STREAM:
            file = sys.stdout.buffer
            stack.callback(file.flush)
        else:
            file = stack.enter_context(stack.enter_context(replacing(path, instead)).open("wb"))
        if suffix in _COMPRESSORS:
            file = stack.enter_context(_COMPRESSORS[suffix](file))
        writer = (_ParquetWriter if suffix in PARQUET_SUFFIXES else _CsvWriter)(file, stack, inputs)
        yield writer
        writer.finish()


_FORMULA = r"(?:[\t\r]|\s*[-=+@＝＋－＠])(?s:.*)"
_MAY_START_FORMULA = np.isin(np.arange(256), list(b"-=+@ \t\r\n\f\xef"))
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")


def _lines(table: pa.Table) -> pa.Buffer:
    """The lines of a table. Nulls are empty, and only cells that need quotes get them."""
    nothing, comma, newline = texts(["", ",", "\n"])
    cells = [_cells(column) for column in table.columns]
    options = pc.JoinOptions(null_handling="replace")
    cells[-1] = pc.binary_join_element_wise(cells[-1], nothing, newline, options=options)
    return string_bytes(pc.binary_join_element_wise(*cells, comma, options=options))[1]


def _cells(column: Column) -> pa.Array:
    if pa.types.is_primitive(kind := (values := flat(column)).type) or pa.types.is_decimal(kind):
        return values.cast(pa.string())
    if kind != pa.string():  # Lists, structs and bytes have no form of their own in CSV.
        values = texts("" if value is None else str(value) for value in values.to_pylist())
    raw = string_bytes(values)[1].to_pybytes()
    if _MAY_START_FORMULA[arrays.first_bytes(values)].any():
        formula = arrays.matches(values, _FORMULA) & ~arrays.matches(values, rf" *(?:{NUMBER}) *")
        values = pc.if_else(to_arrow(formula), _wrapped("'", values, ""), values)
    # Where a spreadsheet splits at semicolons or tabs, quotes keep what follows one from starting a cell.
    if any(special in raw for special in b'",\r\n;\t'):
        quoted = _wrapped('"', pc.replace_substring(values, '"', '""'), '"')
        values = pc.if_else(pc.match_substring_regex(values, '[",\r\n;\t]'), quoted, values)
    return values


def _wrapped(before: str, cells: pa.Array, after: str) -> pa.Array:
    return pc.binary_join_element_wise(*texts([before, after]), cells)  # The cell joins the two.
