"""From readings to standardised float32 rows."""

from dataclasses import dataclass

import numpy as np

from gpu_iforest.forest.record import Record

MAX_VALUE = np.float32(2.0**60)  # oblique forests clip to this, so that no sum overflows


def flushed(values: np.ndarray) -> np.ndarray:
    """Float32 values with subnormals and -0.0 made 0.0, so that a GPU's flushing changes nothing."""
    values = values.copy("K")
    values[np.abs(values) < np.finfo(np.float32).tiny] = 0
    return values


def bounded(values: np.ndarray) -> np.ndarray:
    """Values clipped to +-MAX_VALUE. NaN stays NaN."""
    return np.clip(values, -MAX_VALUE, MAX_VALUE)


@dataclass(frozen=True, eq=False)
class Scaling(Record):
    """center and scale: (features,) float64."""

    center: np.ndarray
    scale: np.ndarray

    def __post_init__(self) -> None:
        (features,) = self.require_array("center", np.float64, None)
        self.require(features > 0, "there must be a feature")
        self.require_array("scale", np.float64, features)
        limits = np.finfo(np.float64)
        self.require_within("center", limits.min, limits.max)
        self.require_within("scale", limits.tiny, limits.max)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) float32. The arithmetic is float64, or a large offset would swallow the signal."""
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = np.subtract(rows, self.center, dtype=np.float64)
            shifted *= self.scale
            return flushed(shifted.astype(np.float32))

    def by_sensor(self, rows: np.ndarray) -> np.ndarray:
        """`apply`, as (features, rows)."""
        return np.ascontiguousarray(self.apply(rows).T)
