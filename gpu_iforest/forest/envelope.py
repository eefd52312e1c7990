"""The robust forest's envelope: how far outside the training data a row lies."""

from dataclasses import dataclass

import numpy as np

from gpu_iforest.forest.record import Record
from gpu_iforest.forest.relations import Relations

MAX_FACTOR = 2.0**30  # with bounded rows, keeps every product finite in float32


def residuals(weights: np.ndarray, relations: Relations, filled: np.ndarray) -> np.ndarray:
    """(rows, features) float32: what is left of each feature once its block has predicted it.

    Every backend sums these float32 products in member order, and fuses none.
    """
    values = relations.by_block(filled)
    total = weights[:, :, 0, None] * values[:, None, 0]
    for member in range(1, values.shape[1]):
        total += weights[:, :, member, None] * values[:, None, member]
    slots = np.argsort(relations.members, axis=None)[-filled.shape[1] :]
    return total.reshape(relations.members.size, len(filled))[slots].T


@dataclass(frozen=True, eq=False)
class Envelope(Record):
    """Ranges along two axes per feature: [0] its reading, and [1] its residual.

    weights        (blocks, size, size) float32: row i gives member i's residual, in the blocks of `Relations`
    middle, reach  (2, features) float32: the middle of the usual range, and one over its width
    low, high      (2, features) float32: fences that no healthy row crosses
    void           (2 * gaps, features) float32: readings strictly between [0] and [1], [2] and [3] and so
                   on are outside the fences too, as between a sensor's off and on. Empty for most features
    weight         a row lying e usual ranges outside has its path divided by 1 + weight * e
    breach         and by this as well, if it is outside a fence
    """

    weights: np.ndarray
    middle: np.ndarray
    reach: np.ndarray
    low: np.ndarray
    high: np.ndarray
    void: np.ndarray
    weight: float
    breach: float

    def __post_init__(self) -> None:
        self.require_array("weights", np.float32, None, None, None)
        self.require_within("weights", -MAX_FACTOR, MAX_FACTOR)
        shape = self.require_array("middle", np.float32, 2, None)
        self.require_within("middle", -(2.0**96), 2.0**96)
        edges, _ = self.require_array("void", np.float32, None, shape[1])
        self.require(edges > 0 and edges % 2 == 0, "each void has two edges")
        self.require_within("void", -np.inf, np.inf)
        for name in ("reach", "low", "high"):
            self.require_array(name, np.float32, *shape)
            self.require_within(name, -np.inf, np.inf)
        self.require_within("reach", 0, MAX_FACTOR)
        for name, least in (("weight", 0), ("breach", 1)):
            self.require_kind(name, float)
            self.require_within(name, least, MAX_FACTOR)

    @property
    def gaps(self) -> np.ndarray:
        """`void` as (gaps, 2, features)."""
        return self.void.reshape(-1, 2, self.void.shape[1])

    def divisors(self, relations: Relations, rows: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """(rows,) float64: what each row's path is divided by.

        `rows` are bounded and keep their NaN: a filled reading is not judged along its own axis.
        """
        along = np.stack([rows, residuals(self.weights, relations, filled)])
        distance = np.abs(along - self.middle[:, None]) * self.reach[:, None]
        breached = (along < self.low[:, None]) | (along > self.high[:, None])
        for start, end in self.gaps:
            breached[0] |= (rows > start) & (rows < end)
        excess = np.fmax.reduce(distance, axis=(0, 2), initial=0.5) - np.float32(0.5)
        stretch = 1 + self.weight * excess.astype(np.float64)
        return np.where(breached.any(axis=(0, 2)), stretch * self.breach, stretch)
