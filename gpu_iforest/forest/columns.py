"""From readings to the columns that trees test, in the order of `Forest.prepare`.

`Scaling` standardises a row to float32, which is all that an axis-parallel forest needs. For an oblique one,
`Relations` fill its gaps, an `Envelope` says how far outside the training data it lies, and it is `snapped`,
so that its products with the integer `Normals` are exact in float32 in any order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.record import Array, Record, Within

MAX_VALUE = np.float32(2.0**60)  # oblique forests clip to this, so that no sum overflows
_FLOATS = np.finfo(np.float64)

MAX_BLOCK = 32  # bounds the work per reading, whatever the width of a row
MAX_CONDITION = 1e13
MAX_FACTOR = 2.0**30  # with bounded rows, keeps every product finite in float32
ROW_BITS = 17  # a snapped row is integers of at most 2**17, times a power of two
NORMAL_L1 = 127  # so every partial sum of a projection fits float32's 24 bits
MIN_PEAK = np.float32(2.0**-40)  # keeps every projection clear of the subnormals
_NUMBERS = Within(-np.inf, np.inf)


def where(mask: Any, chosen: Any, otherwise: Any) -> Any:
    """As np.where, which takes four times as long if few are chosen. `otherwise` has the result's shape."""
    if not isinstance(otherwise, np.ndarray):
        return np.where(mask, chosen, otherwise)
    found = otherwise.copy("K")
    np.copyto(found, chosen, where=mask)
    return found


def filled(values: Any) -> Any:
    """With 0 for NaN."""
    return where(np.isnan(values), 0, values)


def flushed(values: np.ndarray) -> np.ndarray:
    """Float32 values with subnormals and -0.0 made 0.0, so that a GPU's flushing changes nothing."""
    return where(np.abs(values) < np.finfo(np.float32).tiny, 0, values)


def bounded(values: np.ndarray) -> np.ndarray:
    """Values clipped to +-MAX_VALUE. NaN stays NaN."""
    return np.clip(values, -MAX_VALUE, MAX_VALUE)


@dataclass(frozen=True, eq=False)
class Scaling(Record):
    """A standardised reading is (reading - center) * scale."""

    center: Annotated[np.ndarray, Array(np.float64, "features"), Within(_FLOATS.min, _FLOATS.max)]
    scale: Annotated[np.ndarray, Array(np.float64, "features"), Within(_FLOATS.tiny, _FLOATS.max)]

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) float32. The arithmetic is float64, or a large offset would swallow the signal."""
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = np.subtract(rows, self.center, dtype=np.float64)
            shifted *= self.scale
            return flushed(shifted.astype(np.float32))

    def by_sensor(self, rows: np.ndarray) -> np.ndarray:
        """`apply`, as (features, rows)."""
        return self.apply(rows).T.astype(np.float32, "C", copy=False)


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


def residuals(weights: np.ndarray, relations: Relations, filled: np.ndarray) -> np.ndarray:
    """(rows, features) float32: what is left of each feature once its block has predicted it.

    Every backend sums these float32 products in member order, and fuses none.
    """
    values = relations.by_block(filled)
    total = weights[:, :, 0, None] * values[:, None, 0]
    for member in range(1, weights.shape[1]):
        total += weights[:, :, member, None] * values[:, None, member]
    return by_feature(relations.members, total).T


@dataclass(frozen=True, eq=False)
class Envelope(Record):
    """Ranges along two axes per feature: [0] its reading, and [1] its residual.

    weights        row i gives member i's residual, in the blocks of `Relations`
    middle, reach  the middle of the usual range, and one over its width
    low, high      fences that no healthy row crosses
    void           readings strictly between [0] and [1], [2] and [3] and so on are outside the fences too,
                   as between a sensor's off and on. Empty for most features
    weight         a row lying e usual ranges outside has its path divided by 1 + weight * e
    breach         and by this as well, if it is outside a fence
    """

    weights: Annotated[
        np.ndarray, Array(np.float32, "blocks", "members", "terms"), Within(-MAX_FACTOR, MAX_FACTOR)
    ]
    middle: Annotated[np.ndarray, Array(np.float32, 2, "features"), Within(-(2.0**96), 2.0**96)]
    reach: Annotated[np.ndarray, Array(np.float32, 2, "features"), Within(0, MAX_FACTOR)]
    low: Annotated[np.ndarray, Array(np.float32, 2, "features"), _NUMBERS]
    high: Annotated[np.ndarray, Array(np.float32, 2, "features"), _NUMBERS]
    void: Annotated[np.ndarray, Array(np.float32, "edges", "features"), _NUMBERS]
    weight: Annotated[float, Within(0, MAX_FACTOR)]
    breach: Annotated[float, Within(1, MAX_FACTOR)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.void) % 2 == 0, "each void has two edges")

    @property
    def gaps(self) -> np.ndarray:
        """`void` as (gaps, 2, features)."""
        return self.void.reshape(-1, 2, self.void.shape[1])

    def divisors(self, relations: Relations, rows: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """(rows,) float64: what each row's path is divided by.

        `rows` are bounded and keep their NaN: a filled reading is not judged along its own axis.
        """
        readings, axes = rows.T, (self.middle, self.reach, self.low, self.high)
        along = np.concatenate([readings, residuals(self.weights, relations, filled).T])
        middle, reach, low, high = (each.reshape(-1, 1) for each in axes)
        breached = ((along < low) | (along > high)).any(axis=0)
        for start, end in self.gaps[..., None]:
            breached |= ((readings > start) & (readings < end)).any(axis=0)
        excess = np.fmax.reduce(np.abs(along - middle) * reach, axis=0, initial=0.5) - 0.5
        stretch = 1 + self.weight * excess.astype(np.float64)
        return np.where(breached, stretch * self.breach, stretch)


def snapped(rows: np.ndarray) -> np.ndarray:
    """Round each bounded, gap-free float32 row to ROW_BITS bits of its own largest value."""
    peak = np.abs(rows).max(axis=-1, keepdims=True, initial=MIN_PEAK)
    magic = np.spacing(peak) * np.float32(1.5 * 2 ** (47 - ROW_BITS))  # whose own last bit is the grid's
    return (rows + magic) - magic


@dataclass(frozen=True, eq=False)
class Normals(Record):
    """One sparse normal for each column that the trees test. Unused terms weigh 0, and repeats add up."""

    features: Annotated[np.ndarray, Array(np.int32, "columns", "terms")]
    weights: Annotated[np.ndarray, Array(np.int8, "columns", "terms")]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.weights.shape[1] <= NORMAL_L1, f"a normal has 1 to {NORMAL_L1} terms")
        norms = np.abs(self.weights.astype(np.int16)).sum(axis=1)
        self.require(norms.max() <= NORMAL_L1, f"a normal's magnitudes must sum to at most {NORMAL_L1}")

    def __len__(self) -> int:
        return len(self.weights)

    def dense(self, features: int) -> np.ndarray:
        """(columns, features) float32."""
        matrix = np.zeros(len(self) * features, np.float32)
        cells = np.arange(len(self))[:, None] * features + self.features
        np.add.at(matrix, cells.ravel(), self.weights.astype(np.float32).ravel())
        return matrix.reshape(len(self), features)

    def taken(self, columns: np.ndarray) -> "Normals":
        return Normals(self.features[columns], self.weights[columns])

    @staticmethod
    def joined(parts: Sequence["Normals"]) -> "Normals":
        terms = max(part.weights.shape[1] for part in parts)

        def stacked(arrays: list[np.ndarray]) -> np.ndarray:
            short = ((array, terms - array.shape[1]) for array in arrays)
            return np.concatenate([np.pad(array, ((0, 0), (0, by))) if by else array for array, by in short])

        return Normals(stacked([part.features for part in parts]), stacked([part.weights for part in parts]))
