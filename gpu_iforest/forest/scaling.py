"""From readings to standardised float32 rows."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.record import Array, Record, Within

MAX_VALUE = np.float32(2.0**60)  # oblique forests clip to this, so that no sum overflows
_FLOATS = np.finfo(np.float64)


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
