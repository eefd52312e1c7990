"""The functional forest's column map: a curve's projections on the atoms of a dictionary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.columns import Scaling
from gpu_iforest.forest.maps import MAX_INPUTS, ColumnMap, squared_shares, standardised
from gpu_iforest.forest.record import Array, Within

GRID = 2.0**14  # steps to a point's spread
LIMIT = 2.0**13  # in spreads
MAX_WEIGHT = 255  # so a product of MAX_INPUTS slopes stays a whole number within 2**53
SIZE_COPIES = 8  # of each size among the columns, which sets how often nodes test it


@dataclass(frozen=True, eq=False)
class Atoms(ColumnMap):
    """An atom's column mixes its product with the curve, by `alpha`, and that of their slopes.

    Each product is over the sizes of its factors, and so sees shape alone. The size of the curve and
    that of its slope follow as columns of their own, as multiples of `usual_sizes`.
    """

    scaling: Scaling
    weights: Annotated[np.ndarray, Array(np.int16, "atoms", "points"), Within(-MAX_WEIGHT, MAX_WEIGHT)]
    alpha: Annotated[float, Within(0, 1)]
    usual_sizes: Annotated[np.ndarray, Array(np.float64, 2), Within(1, 2.0**53)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.features <= MAX_INPUTS, f"a curve has at most {MAX_INPUTS:,} points")
        self.require_array("weights", np.int16, None, self.features)

    @property
    def features(self) -> int:
        return len(self.scaling.center)

    @property
    def columns(self) -> int:
        return len(self.weights) + 2 * SIZE_COPIES

    @cached_property
    def terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For values and then slopes: the atoms, and the (atoms, 1) factor of each one's product."""
        values = self.weights.astype(np.float64)
        return [
            (atoms, share / np.sqrt(np.maximum(np.square(atoms).sum(axis=1, keepdims=True), 1)))
            for atoms, share in ((values, self.alpha), (np.diff(values), 1 - self.alpha))
        ]

    def __call__(self, rows: np.ndarray, starts: Any = None) -> np.ndarray:
        count = len(self.weights)
        values = np.rint(bridged(standardised(self.scaling, LIMIT, rows)) * GRID)
        columns = np.zeros((self.columns, len(rows)))
        for at, curves in enumerate((values, values[:, 1:] - values[:, :-1])):
            (atoms, factor), sizes = self.terms[at], np.abs(curves).sum(axis=1)
            if self.alpha != at and curves.shape[1]:  # alpha 0 leaves out values, and 1 slopes
                products = atoms @ curves.T
                products *= factor
                products /= np.maximum(sizes, 1.0)
                columns[:count] += products
                columns[count + at :: 2] = sizes / float(self.usual_sizes[at])
        columns += 0 * values[:, 0]  # NaN for a curve with no point
        return columns.T

    def names(self, features: list[str]) -> list[str]:
        return [f"atom {at}" for at in range(len(self.weights))] + ["size", "slope size"] * SIZE_COPIES

    def credited(self, shares: np.ndarray) -> np.ndarray:
        return shares @ squared_shares(np.vstack([self.weights, np.ones((2 * SIZE_COPIES, self.features))]))


def bridged(curves: Any) -> Any:
    """Gaps filled by a straight line between their neighbours, and held level at a curve's ends."""
    gaps = np.isnan(curves)
    if not gaps.any() or gaps.all():
        return curves
    points, values, gaps = curves.shape[1], curves.flatten(), gaps.flatten()
    known, missing = np.flatnonzero(~gaps), np.flatnonzero(gaps)
    following = np.searchsorted(known, missing)
    before, after = (known[np.clip(at, 0, len(known) - 1)] for at in (following - 1, following))
    curve = missing // points
    before = np.where(before // points == curve, before, after)
    after = np.where(after // points == curve, after, before)
    along = (missing - before) / np.maximum(after - before, 1)
    line = values[before] + (values[after] - values[before]) * along
    values[missing] = np.where(before // points == curve, line, np.nan)
    return values.reshape(curves.shape)


def oversize(columns: Any) -> Any:
    """(rows,): how many times the largest usual size each curve is, and at least 1."""
    return np.maximum(np.maximum(columns[:, -1], columns[:, -2]), 1.0)
