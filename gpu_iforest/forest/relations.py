"""How sensors predict one another, and the filling of missing readings from that."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.record import Array, Record, Within
from gpu_iforest.forest.scaling import bounded, flushed

MAX_BLOCK = 32  # bounds the work per reading, whatever the width of a row
MAX_CONDITION = 1e13


@dataclass(frozen=True, eq=False)
class Relations(Record):
    """A Gaussian over standardised rows, as independent blocks of related features.

    members    every feature once; -1 pads a block, and reads as 0.0. A lone block lists the features in order
    precision  each block's inverse covariance
    target     precision times mean
    """

    members: Annotated[np.ndarray, Array(np.int32, "blocks", "size")]
    precision: Annotated[np.ndarray, Array(np.float64, "blocks", "size", "size"), Within(-1e30, 1e30)]
    target: Annotated[np.ndarray, Array(np.float64, "blocks", "size"), Within(-1e30, 1e30)]

    def __post_init__(self) -> None:
        super().__post_init__()
        blocks, size = self.members.shape
        self.require(size <= MAX_BLOCK, f"a block has 1 to {MAX_BLOCK} members")
        listed = self.members[self.members != -1]
        self.require(np.array_equal(np.sort(listed), np.arange(len(listed))), "each feature is in one block")
        self.require(blocks > 1 or np.array_equal(listed, np.arange(size)), "a lone block is in order")
        self.require(np.array_equal(self.precision, self.precision.swapaxes(1, 2)), "precision is symmetric")
        diagonal = np.einsum("bii->bi", self.precision)
        self.require(diagonal.min() > 1e-30, "precision is positive definite")
        unit = self.precision / np.sqrt(diagonal[:, :, None] * diagonal[:, None])
        self.require(np.linalg.eigvalsh(unit).min() > 1 / MAX_CONDITION, "precision is positive definite")

    @property
    def features(self) -> int:
        return int(self.members.max()) + 1

    def by_block(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) rearranged to (blocks, size, rows)."""
        return np.concatenate([rows.T, np.zeros_like(rows.T[:1])])[self.members]

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Bounded float32 rows, each NaN replaced by its mean given the rest of its block.

        Every backend does these float64 operations in this order, and fuses none.
        """
        if not np.isnan(rows).any():
            return rows
        known = self.by_block(rows).swapaxes(1, 2)
        gaps = np.isnan(known)
        known, counts, rows = np.where(gaps, np.float32(0), known), gaps.sum(axis=2), rows.copy()
        for count in np.unique(counts[counts > 0]):
            block, row = np.nonzero(counts == count)
            at = np.nonzero(gaps[block, row])[1].reshape(-1, count).T
            right = self.target[block, at]
            for member, values in enumerate(known[block, row].T):
                right -= self.precision[block, at, member] * values
            solution = _solved(self.precision[block, at[:, None], at], right)
            rows[row, self.members[block, at]] = flushed(bounded(solution).astype(np.float32))
        return rows


def by_feature(members: np.ndarray, blocks: Any) -> Any:
    """(blocks, size, ...) rearranged to (features, the rest)."""
    return blocks.reshape(members.size, -1)[np.argsort(members, axis=None)[np.count_nonzero(members < 0) :]]


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve symmetric (n, n, systems) by elimination in place. Only the upper triangle counts."""
    for pivot in range(len(right) - 1):
        below = slice(pivot + 1, None)
        factor = matrix[pivot, below] / matrix[pivot, pivot]
        matrix[below, below] -= factor[:, None] * matrix[pivot, below]
        right[below] -= factor * right[pivot]
    for pivot in reversed(range(len(right))):
        right[pivot] /= matrix[pivot, pivot]
        right[:pivot] -= matrix[:pivot, pivot] * right[pivot]
    return right
