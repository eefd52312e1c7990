"""pandas, polars and Arrow frames as the tables that the pipeline reads, and its results as such frames."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables import to_arrow

is_pandas = nw.dependencies.is_pandas_dataframe


def is_frame(data: Any) -> bool:
    if isinstance(data, pa.RecordBatch) or is_pandas(data):
        return True
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


def as_table(frame: Any, wanted: tuple[str, ...] = ()) -> tuple[pa.Table, list[str]]:
    """A frame's columns, with no needless copy, and the names of those that were a pandas index.

    A level of an index is a column if it holds times or text, or is `wanted`.
    """
    if isinstance(frame, pa.RecordBatch):
        return pa.Table.from_batches([frame]), []
    if nw.dependencies.is_polars_lazyframe(frame):
        raise InputError("a LazyFrame has no rows yet: call collect() on it")
    if not is_pandas(frame):
        return nw.from_native(frame, eager_only=True).to_arrow(), []
    columns, levels = [(str(name), frame.iloc[:, at]) for at, name in enumerate(frame.columns)], []
    taken = {name for name, _ in columns}
    for at, level in enumerate(map(frame.index.get_level_values, range(frame.index.nlevels))):
        if level.dtype.kind in "MmO" or level.name in wanted:
            name = str(level.name or (f"__index_level_{at}__" if level.dtype.kind == "O" else "time"))
            levels.append((f"{name} index" if name in taken else name, level))
    names, arrays = zip(*levels, *columns, strict=True) if levels or columns else ((), ())
    return pa.Table.from_arrays(list(map(_array, arrays)), list(names)), [name for name, _ in levels]


def _array(column: Any) -> pa.Array:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        return to_arrow(column.to_numpy())  # NaN is a missing reading as it is.
    if hasattr(column.array, "to_timestamp"):  # A period is the time at which it starts.
        return pa.Array.from_pandas(column.array.to_timestamp())
    with suppress(pa.ArrowException, OverflowError):
        found = pa.Array.from_pandas(column)
        if not isinstance(getattr(found.type, "value_type", found.type), pa.ExtensionType):
            return found
    # Numbers among words, as from a spreadsheet, are read as text is. So are pandas' own types.
    return pa.Array.from_pandas(column.astype("string"))


def like(frame: Any, table: pa.Table) -> Any:
    """A table as the same kind of frame as another. For None, that is pandas if it is installed."""
    if frame is None or is_pandas(frame):
        with suppress(ImportError):
            return _as_pandas(table)
    if frame is None or isinstance(frame, pa.RecordBatch):
        return table
    return nw.from_arrow(table, backend=nw.get_native_namespace(nw.from_native(frame))).to_native()


def _as_pandas(table: pa.Table) -> Any:
    """Whole numbers with gaps stay whole, as floats would change a long serial number."""
    found = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):
            nullable = import_module("pandas").array(np.empty(0, column.type.to_pandas_dtype())).dtype
            found[name] = column.to_pandas(types_mapper={column.type: nullable}.get)
    return found
