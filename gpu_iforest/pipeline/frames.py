"""pandas, polars and Arrow frames as the tables that the pipeline reads, and its results as such frames."""

from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables import to_arrow


def is_frame(data: Any) -> bool:
    return isinstance(data, pa.RecordBatch) or isinstance(
        nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame
    )


def as_table(frame: Any, wanted: tuple[str, ...] = ()) -> tuple[pa.Table, list[str]]:
    """A frame's columns, with no needless copy, and the names of those that were a pandas index.

    A level of an index is a column if it holds times or names, or is `wanted`.
    """
    if isinstance(frame, pa.RecordBatch):
        return pa.Table.from_batches([frame]), []
    if nw.dependencies.is_polars_lazyframe(frame):
        raise InputError("a LazyFrame has no rows yet: call collect() on it")
    if not nw.dependencies.is_pandas_dataframe(frame):
        return nw.from_native(frame, eager_only=True).to_arrow(), []
    columns, levels = [(str(name), frame.iloc[:, at]) for at, name in enumerate(frame.columns)], []
    taken = {name for name, _ in columns}
    for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
        level = level.to_timestamp() if hasattr(level, "to_timestamp") else level
        if level.dtype.kind in "Mm" or (level.name and (level.dtype.kind == "O" or level.name in wanted)):
            name = str(level.name or "time")
            levels.append((f"{name} index" if name in taken else name, level))
    names, arrays = zip(*levels, *columns, strict=True) if levels or columns else ((), ())
    return pa.Table.from_arrays(list(map(_array, arrays)), list(names)), [name for name, _ in levels]


def _array(column: Any) -> pa.Array:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        return to_arrow(column.to_numpy())  # NaN is a missing reading as it is.
    try:
        return pa.Array.from_pandas(column)
    except (pa.ArrowException, OverflowError):
        # Numbers among words, as from a spreadsheet, are read as text is.
        return pa.Array.from_pandas(column.astype("string"))


def like(frame: Any, table: pa.Table) -> Any:
    """A table as the same kind of frame as another. For None, that is pandas if it is installed."""
    if frame is not None and not isinstance(frame, pa.RecordBatch):
        return nw.from_arrow(table, backend=nw.get_native_namespace(nw.from_native(frame))).to_native()
    try:
        return table.to_pandas() if frame is None else table
    except ImportError:
        return table
