"""Helpers for (rows, features) arrays that may be dense, CSR or on a GPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np

CHUNK_CELLS = 1 << 22  # of input that must be converted before it is read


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


def runs_backwards(openings: Iterable[np.ndarray]) -> bool:
    """Whether times run newest first, from ever longer `openings` of them: the first may all be equal."""
    for times in openings:
        falls, rises = np.count_nonzero(times[1:] < times[:-1]), np.count_nonzero(times[1:] > times[:-1])
        if falls + rises > 11 or (rises > 1 and not falls):
            break
    return bool(falls > 10 * rises)
