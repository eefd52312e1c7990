"""pandas, polars and Arrow tables as rows of floats, converted only as they are asked for."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

import narwhals as nw
import numpy as np
import sklearn

from gpu_iforest.arrays import CHUNK_CELLS
from gpu_iforest.errors import InputError
from gpu_iforest.features.states import States

TIMES = (nw.Datetime, nw.Date)
CATEGORICAL = (nw.Categorical, nw.Enum)
UNTYPED = (nw.Object, nw.Unknown, *CATEGORICAL)  # these may hold numbers: only converting tells
NO_STATES, NONE_LEFT_OUT = States((), {}), MappingProxyType[str, str]({})
_READS_ANY_FRAME = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)

is_pandas = nw.dependencies.is_pandas_dataframe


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
    return frame if isinstance(frame, nw.DataFrame) else None


def sensors_of(frame: nw.DataFrame, left_out: Mapping[str, str]) -> nw.DataFrame:
    """Without its times, the columns that are `left_out`, or an index that pandas took along into Arrow."""
    others = [
        name
        for name, kind in frame.schema.items()
        if isinstance(kind, TIMES) or name in left_out or str(name).startswith("__index_level_")
    ]
    return frame.drop(others) if others else frame


def with_readable_names(frame: nw.DataFrame) -> Any:
    """Before 1.9, scikit-learn finds a table's names through `__dataframe__`, which polars 2 lacks."""
    if frame.implementation.is_pandas() or _READS_ANY_FRAME:
        return frame.to_native()
    outline = SimpleNamespace(column_names=lambda: frame.columns)
    return SimpleNamespace(shape=frame.shape, __dataframe__=lambda: outline)


def index_clocks(X: Any, left_out: Mapping[str, str]) -> Iterator[np.ndarray]:
    """A pandas index's times: datetime64 or timedelta64, unless a loaded model knows a level as its time."""
    for level in map(X.index.get_level_values, range(X.index.nlevels)):
        level = level.to_timestamp() if hasattr(level, "to_timestamp") else level
        if level.dtype.kind == "O" and len(level) and re.match(r"\d{4}-\d\d-\d\d", str(level[0])):
            level = sys.modules["pandas"].to_datetime(level, "coerce", utc=True, format="ISO8601")
        if (typed := level.dtype.kind in "Mm") or left_out.get(level.name) == "time":
            yield level.to_numpy(f"{level.dtype.kind}8[us]" if typed else None)


def column_clocks(frame: nw.DataFrame, left_out: Mapping[str, str]) -> Iterator[np.ndarray]:
    """The same for any frame's columns."""
    for name, kind in frame.schema.items():
        if left_out.get(name, "time" if isinstance(kind, TIMES) else None) == "time":
            yield (frame[name].cast(nw.Datetime()) if kind == nw.Date else frame[name]).to_numpy()


def categorical(frame: nw.DataFrame) -> list[int]:
    """The places of the categorical columns."""
    return [place for place, kind in enumerate(frame.schema.values()) if isinstance(kind, CATEGORICAL)]


def factorized(column: nw.Series) -> tuple[np.ndarray, list[Any]]:
    """Each cell's index among the values that the column holds, and those values."""
    if column.implementation.is_pandas():
        indices, values = column.to_native().factorize()
        return indices, [*values, None]  # A missing cell has the index -1.
    from gpu_iforest.tables.cells.arrays import codes, selectable

    return codes(selectable(column.to_frame().to_arrow().column(0)))


def frame_rows(frame: nw.DataFrame, states: States) -> Rows | np.ndarray:
    """Float rows in which nulls are NaN: an array if the frame is small."""
    dtype, shape = float_type(frame, states), (len(frame), states.width if states else frame.shape[1])
    convert = partial(_matrix, dtype=dtype, states=states)
    large = shape[0] * shape[1] > CHUNK_CELLS
    return Rows(shape, dtype, partial(_read, frame, convert)) if large else convert(frame)


def float_type(frame: nw.DataFrame, states: States) -> np.dtype:
    """The float that holds every column. Text, dates and the like are refused, unless they are `states`."""
    schema = dict(frame.schema)
    if frame.implementation.is_pandas():  # narwhals takes a column of None for text
        schema |= {name: nw.Object() for name, kind in frame.to_native().dtypes.items() if kind == "object"}
    schema |= {frame.columns[place]: nw.Float32() for place in states.known}
    wrong = [
        f"{name!r} ({kind.base_type().__name__})"
        for name, kind in schema.items()
        if not (kind.is_numeric() or isinstance(kind, (nw.Boolean, *UNTYPED)))
    ]
    if wrong:
        raise _not_numbers(", ".join(wrong[:5]) + (f" and {len(wrong) - 5} more" if wrong[5:] else ""))
    single = all(isinstance(kind, nw.Float32) for kind in schema.values())
    return np.dtype(np.float32 if single else np.float64)


def _not_numbers(columns: str) -> InputError:
    return InputError(
        f"these columns are not numbers: {columns}. Drop them, or convert them to numbers; "
        "or, before fitting, make a column of states categorical"
    )


def _read(frame: nw.DataFrame, convert: Callable[[nw.DataFrame], np.ndarray], at: Any) -> np.ndarray:
    if isinstance(at, slice):
        return convert(frame[at])
    # Taking rows from the whole table would have Arrow and polars join its chunks first.
    step, parts = max(1, CHUNK_CELLS // frame.shape[1]), []
    for numbers in np.split(at, np.flatnonzero(np.diff(at // step)) + 1):
        first = int(numbers[0])
        parts.append(convert(frame[first : int(numbers[-1]) + 1][numbers - first]))
    return np.concatenate(parts)


def _matrix(frame: nw.DataFrame, dtype: np.dtype, states: States) -> np.ndarray:
    """A view where pandas holds one block of floats. Otherwise a column-major copy, the quickest to make."""
    if frame.implementation.is_pandas() and not states:
        native = frame.to_native()
        if all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in native.dtypes):
            return native.to_numpy(dtype)
    matrix = np.empty(frame.shape, dtype, order="F")
    for place, column in enumerate(frame.iter_columns()):
        if place in states.known:
            indices, values = factorized(column)
            matrix[:, place] = states.numbers(place, values)[indices]
            continue
        try:
            matrix[:, place] = _values(column, dtype)
        except (TypeError, ValueError):
            raise _not_numbers(repr(column.name)) from None
    return states.widened(matrix)


def _values(column: nw.Series, dtype: np.dtype) -> np.ndarray:
    if column.implementation.is_pandas_like():
        values = column.to_native()
        # A categorical of integers can't hold NaN until it is converted.
        return (values.astype(dtype) if isinstance(column.dtype, CATEGORICAL) else values).to_numpy(
            dtype, na_value=np.nan
        )
    return (column.cast(nw.Float64) if column.dtype in (nw.Boolean, nw.Decimal) else column).to_numpy()
