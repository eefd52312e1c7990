"""Integer normals and rounded rows, whose products are exact in float32 in any order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gpu_iforest.forest.record import Array, Record

ROW_BITS = 17  # a snapped row is integers of at most 2**17, times a power of two
NORMAL_L1 = 127  # so every partial sum of a projection fits float32's 24 bits
MIN_PEAK = np.float32(2.0**-40)  # keeps every projection clear of the subnormals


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
