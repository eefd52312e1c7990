"""Column maps: what some forests split in place of the readings.

A map gives the same bits on every backend and in any batch: every matrix product is of
whole numbers, so it is exact in any order, and the rest are single operations that IEEE 754 fixes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.forest.columns import Scaling
from gpu_iforest.forest.record import Record
from gpu_iforest.pieces import overlapping

LEAST_ROWS = 16
CHUNK_CELLS = 1 << 17  # of the readings mapped at once for a fit or an explanation
MAX_INPUTS = 1 << 16


@dataclass(frozen=True, eq=False)
class ColumnMap(Record):
    """From rows of `features` readings to rows of `columns` values."""

    effort: ClassVar[int] = 2  # the work of scoring a row, in rows of its forest alone

    @property
    def features(self) -> int:
        raise NotImplementedError

    @property
    def columns(self) -> int:
        raise NotImplementedError

    @property
    def history(self) -> int:
        """How many rows before its own a row's columns depend on."""
        return 0

    def __call__(self, rows: np.ndarray, starts: Any = None) -> np.ndarray:
        """The columns of float64 rows, whose past begins afresh at `starts`. An empty row becomes all NaN."""
        raise NotImplementedError

    def of(self, rows: Any, at: Any = None, starts: Any = None) -> np.ndarray:
        """The columns, on the host, of the rows that `Detector.standalone` would pick."""
        at = np.arange(rows.shape[0]) if at is None else np.asarray(at)
        columns = np.empty((len(at), self.columns), order="F")
        step = max(LEAST_ROWS, 4 * self.history, CHUNK_CELLS // self.features)
        for start in range(0, rows.shape[0], step):
            places = slice(*at.searchsorted([start, start + step]))
            if len(wanted := at[places]):
                span, within = overlapping(wanted[0], wanted[-1] + 1 - wanted[0], self.history, starts)
                found = _mapped_chunk(self, rows[span], within)[wanted[0] - span.start :]
                columns[places] = found if len(found) == len(wanted) else found[wanted - wanted[0]]
        return columns

    def names(self, features: list[str]) -> list[str]:
        """The columns' names, given the features'."""
        raise NotImplementedError

    def credited(self, shares: np.ndarray) -> np.ndarray:
        """(..., columns) shares handed on to the features that make each column: (..., features)."""
        raise NotImplementedError


def standardised(scaling: Scaling, limit: float, rows: np.ndarray) -> np.ndarray:
    """Centres and scales float64 rows, and clips them to +-limit. NaN stays NaN."""
    return np.clip((rows - scaling.center) * scaling.scale, -limit, limit)


def squared_shares(weights: np.ndarray) -> np.ndarray:
    """Each weight's share of the sum of squares along the last axis."""
    squares = np.square(weights, dtype=np.float64)
    return squares / np.maximum(squares.sum(axis=-1, keepdims=True), 1)


def _mapped_chunk(mapper: Callable[..., Any], rows: Any, *starts: Any) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return mapper(dense(rows).astype(np.float64), *starts)


def mapped(mapper: Callable[[Any], Any], rows: Any) -> np.ndarray:
    """All the columns of host rows that need no history."""
    step = max(LEAST_ROWS, CHUNK_CELLS // rows.shape[1])
    return np.concatenate(
        [_mapped_chunk(mapper, rows[at : at + step]) for at in range(0, rows.shape[0], step)]
    )
