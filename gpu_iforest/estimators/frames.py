"""pandas, polars and Arrow tables as rows of floats, converted only as they are asked for."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.growing.sampling import CHUNK_CELLS

UNTYPED = (nw.Object, nw.Categorical, nw.Unknown)  # these may hold numbers: only converting tells


@dataclass(frozen=True)
class Rows:
    """Rows that are not one array. A slice or ascending row numbers give a NumPy array of them."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]
    ndim = 2

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, at: Any) -> np.ndarray:
        return self.read(at)

    def toarray(self) -> np.ndarray:
        return self.read(slice(0, len(self)))


def as_frame(X: Any) -> nw.DataFrame | None:
    """X through narwhals, or None if it is no table."""
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(X, arrow.RecordBatch):
        X = arrow.Table.from_batches([X])
    if nw.dependencies.is_polars_lazyframe(X):
        raise InputError("a LazyFrame has no rows yet: call collect() on it")
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return None
    if frame.implementation.is_pandas_like():
        return frame
    # A filtered pandas frame takes its index along into Arrow and Parquet, as a column.
    index = [name for name in frame.columns if name.startswith("__index_level_")]
    return frame.drop(index) if index else frame


def frame_rows(frame: nw.DataFrame) -> Rows | np.ndarray:
    """Float rows in which nulls are NaN: an array if the frame is small."""
    rows = Rows(frame.shape, dtype := float_type(frame), partial(_read, frame, dtype))
    return rows if frame.shape[0] * frame.shape[1] > CHUNK_CELLS else _matrix(frame, dtype)


def float_type(frame: nw.DataFrame) -> np.dtype:
    """The float that holds every column. Columns of text, dates and the like are refused."""
    schema = dict(frame.schema)
    if frame.implementation.is_pandas():  # narwhals takes a column of None for text
        schema |= {name: nw.Object() for name, kind in frame.to_native().dtypes.items() if kind == "object"}
    wrong = [
        f"{name!r} ({kind.base_type().__name__})"
        for name, kind in schema.items()
        if not (kind.is_numeric() or isinstance(kind, (nw.Boolean, *UNTYPED)))
    ]
    if wrong:
        more = f" and {len(wrong) - 5} more" if len(wrong) > 5 else ""
        raise _not_numbers(", ".join(wrong[:5]) + more)
    return np.dtype(
        np.float32 if all(isinstance(kind, nw.Float32) for kind in schema.values()) else np.float64
    )


def _not_numbers(columns: str) -> InputError:
    return InputError(f"these columns are not numbers: {columns}. Drop them, or convert them to numbers")


def _read(frame: nw.DataFrame, dtype: np.dtype, at: Any) -> np.ndarray:
    if isinstance(at, slice):
        return _matrix(frame[at], dtype)
    # Taking rows from the whole table would have Arrow and polars join its chunks first.
    step, parts = max(1, CHUNK_CELLS // frame.shape[1]), []
    for numbers in np.split(at, np.flatnonzero(np.diff(at // step)) + 1):
        first = int(numbers[0])
        parts.append(_matrix(frame[first : int(numbers[-1]) + 1][numbers - first], dtype))
    return np.concatenate(parts)


def _matrix(frame: nw.DataFrame, dtype: np.dtype) -> np.ndarray:
    """A view where pandas holds one block of floats. Otherwise a column-major copy, the quickest to make."""
    if frame.implementation.is_pandas():
        native = frame.to_native()
        if all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in native.dtypes):
            return native.to_numpy(dtype)
    matrix = np.empty(frame.shape, dtype, order="F")
    for place, column in enumerate(frame.iter_columns()):
        try:
            matrix[:, place] = _values(column, dtype)
        except (TypeError, ValueError):
            raise _not_numbers(repr(column.name)) from None
    return matrix


def _values(column: nw.Series, dtype: np.dtype) -> np.ndarray:
    if column.implementation.is_pandas_like():
        values = column.to_native()
        # A categorical of integers can't hold NaN until it is converted.
        return (values.astype(dtype) if column.dtype == nw.Categorical else values).to_numpy(
            dtype, na_value=np.nan
        )
    return (column.cast(nw.Float64) if column.dtype in (nw.Boolean, nw.Decimal) else column).to_numpy()
