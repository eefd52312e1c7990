"""The robust forest's envelope: how far outside the training data a row lies."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from gpu_iforest.forest.record import Array, Record, Within
from gpu_iforest.forest.relations import Relations, by_feature

MAX_FACTOR = 2.0**30  # with bounded rows, keeps every product finite in float32
_NUMBERS = Within(-np.inf, np.inf)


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
