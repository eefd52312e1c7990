"""Which rows each tree is grown on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense, is_sparse


class Sampler:
    """Draws row numbers, evenly or by weight. A draw's time does not grow with the rows."""

    def __init__(self, rows: int, weights: np.ndarray | None = None) -> None:
        self.rows, self.weights = rows, weights
        self.available = rows if weights is None else int(np.count_nonzero(weights))
        self.cumulative = None if weights is None else np.cumsum(weights)

    def draw(self, count: int, rng: np.random.Generator, replace: bool = False) -> np.ndarray:
        if self.weights is None or self.cumulative is None:
            return rng.choice(self.rows, count, replace=replace, shuffle=False)
        total = self.cumulative[-1]
        drawn = self.cumulative.searchsorted(rng.random(count if replace else 2 * count) * total, "right")
        if replace:
            return drawn
        first = np.sort(np.unique(drawn, return_index=True)[1])
        if len(first) >= count:
            return drawn[first[:count]]
        return rng.choice(self.rows, count, replace=False, p=self.weights / total)


@dataclass(frozen=True)
class Labelled:
    """The labelled rows, each (rows, features) and dense. Either may have no rows."""

    normal: np.ndarray
    anomalies: np.ndarray


@dataclass(frozen=True)
class Subsamples:
    """The rows that a forest is grown on.

    rows   (pool, features), dense or CSR: every row that some tree took, in the input's order
    index  (pool,): their row numbers in the input
    picks  (trees, samples): each tree's rows, as places in the pool
    """

    rows: Any
    index: np.ndarray
    picks: np.ndarray

    @staticmethod
    def of(rows: Any, drawn: np.ndarray) -> "Subsamples":
        """Read the (trees, samples) row numbers `drawn` from `rows`."""
        if rows.shape[0] > 16 * drawn.size:
            index, picks = np.unique(drawn, return_inverse=True)
        else:  # quicker than sorting, while there are few rows
            taken = np.zeros(rows.shape[0], bool)
            taken[drawn] = True
            index, picks = np.flatnonzero(taken), (np.cumsum(taken) - 1)[drawn]
        return Subsamples(float_rows(rows, index), index, picks.reshape(drawn.shape))


def float_rows(rows: Any, index: np.ndarray) -> Any:
    """The rows at some ascending numbers, as floats on the host: dense, or CSR if they were."""
    contiguous = isinstance(rows, np.ndarray) and rows.flags.c_contiguous
    found = rows.take(index, axis=0) if contiguous else rows[index]
    found = found if is_sparse(found) else dense(found)
    return found if found.dtype in (np.float32, np.float64) else found.astype(np.float64)
