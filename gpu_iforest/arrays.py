"""Helpers for (rows, features) arrays that may be dense, CSR or on a GPU."""

from typing import Any

import numpy as np

CHUNK_CELLS = 1 << 22  # of input that must be converted before it is read
ROOM = 256  # rows, which is more than the default forest looks back on


def dense(rows: Any) -> np.ndarray:
    """A NumPy array, from one that may be sparse or on a GPU."""
    if isinstance(rows, np.ndarray):
        return rows
    return rows.toarray() if hasattr(rows, "toarray") else rows.get()


def is_sparse(rows: Any) -> bool:
    return hasattr(rows, "indptr")


def spaced(rows: Any, limit: int) -> Any:
    """At most `limit` of the rows, evenly spread and in order."""
    count = rows.shape[0]
    return rows if count <= limit else rows[np.arange(limit) * count // limit]


class _Roomy(np.ndarray):
    """Memory for some rows, and for `ROOM` more above them while it `is_free`."""

    is_free = True


def with_room(rows: int, width: int, dtype: Any) -> np.ndarray:
    """Unfilled column-major rows. If they are many, `below` can put earlier ones above them with no copy."""
    if rows < 16 * ROOM or rows * width < 1 << 18:  # Small batches are joined, which copies them anyway.
        return np.empty((rows, width), dtype, order="F")
    return np.asarray(_Roomy((ROOM + rows, width), dtype, order="F"))[ROOM:]


def below(earlier: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """`rows` below some `earlier` ones, if they are from `with_room` and those fit there."""
    memory = getattr(rows.base, "base", None)
    if not (isinstance(memory, _Roomy) and memory.is_free and len(earlier) <= ROOM):
        return None
    if (rows.shape, rows.strides, earlier.dtype) != (memory[ROOM:].shape, memory.strides, memory.dtype):
        return None
    memory.is_free, joined = False, np.asarray(memory)[ROOM - len(earlier) :]
    joined[: len(earlier)] = earlier
    return joined


def rows_at(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`values[places]`, quickly and column-major, for (rows,) or column-major (rows, features) values."""
    if values.ndim == 1 or values.flags.f_contiguous:
        return values.T.take(places, axis=-1, mode="wrap").T
    found = np.empty((len(places), values.shape[1]), values.dtype, order="F")
    for column, taken in zip(values.T, found.T, strict=True):  # NumPy would first copy all the rows.
        column.take(places, out=taken, mode="wrap")
    return found


def empty_rows(rows: Any) -> np.ndarray:
    """(rows,) bool: where every value is missing."""
    if is_sparse(rows):
        return np.asarray((rows != rows).sum(axis=1)).ravel() == rows.shape[1]
    if not isinstance(rows, np.ndarray):  # a frame, or on a GPU: never copied whole
        step = max(1, CHUNK_CELLS // rows.shape[1])
        return np.concatenate([empty_rows(dense(rows[at : at + step])) for at in range(0, len(rows), step)])
    empty = np.isnan(rows[:, 0])
    suspects = np.flatnonzero(empty)
    for column in rows.T[1:] if len(suspects) else ():
        suspects = suspects[np.isnan(column[suspects])]
    empty[:] = False
    empty[suspects] = True
    return empty
