"""The window forest's column map.

Projections of a window can't show a stuck sensor: a flat line lies in the very middle of them all.
So a sensor's columns are its reading, its mean, and how far it moves in 1, 2, 4... rows.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.maps import MAX_INPUTS, ColumnMap
from gpu_iforest.forest.record import Within

SHORTEST, LONGEST = 4, 1 << 16
LARGEST = 1e300  # readings are clipped to this, so that no sum overflows
PRESENT = 0.5  # with less than this share of its readings, a window's columns are NaN


@dataclass(frozen=True, eq=False)
class Windows(ColumnMap):
    """Each row ends a window of `length` rows. Columns go by kind, and within a kind by sensor.

    The first `length - 1` rows of a run have only their own readings: their other columns are NaN.
    """

    sensors: Annotated[int, Within(1, MAX_INPUTS)]
    length: Annotated[int, Within(SHORTEST, LONGEST)]

    @property
    def features(self) -> int:
        return self.sensors

    @property
    def lags(self) -> list[int]:
        return [1 << power for power in range(self.length.bit_length() - 1)]

    @property
    def columns(self) -> int:
        return self.sensors * (2 + len(self.lags))

    @property
    def history(self) -> int:
        return self.length - 1

    def __call__(self, rows: np.ndarray, starts: Any = None) -> np.ndarray:
        kinds = np.full((2 + len(self.lags), self.sensors, len(rows)), np.nan)
        kinds[0] = rows.T
        if len(rows) >= self.length:
            series, whole = np.clip(kinds[0], -LARGEST, LARGEST), kinds[:, :, self.history :]
            whole[1] = _means(series, self.length)
            for kind, lag in enumerate(self.lags, 2):
                moves = _means(np.abs(series[:, lag:] - series[:, :-lag]), self.length - lag)
                whole[kind] = np.sqrt(moves)  # the root widens the gap between stuck and quiet
        if starts is not None:
            for start in starts:
                kinds[1:, :, start : start + self.history] = np.nan
        if (empty := np.isnan(kinds[0]).all(axis=0)).any():
            kinds = np.where(empty, np.nan, kinds)
        return kinds.reshape(self.columns, len(rows)).T

    def names(self, features: list[str]) -> list[str]:
        kinds = ["{}", "mean({})", *(f"move{lag}({{}})" for lag in self.lags)]
        return [kind.format(name) for kind in kinds for name in features]

    def credited(self, shares: np.ndarray) -> np.ndarray:
        return shares.reshape(*shares.shape[:-1], 2 + len(self.lags), self.sensors).sum(axis=-2)


def _means(series: Any, length: int) -> Any:
    """The mean of the readings in each run of `length` along (sensors, time)."""
    gaps = np.isnan(series)
    if not gaps.any():
        return _sums(series, length) / length
    counts = _sums((~gaps).astype(np.float64), length)
    totals = _sums(np.where(gaps, 0.0, series), length)
    return np.where(counts >= PRESENT * length, totals / np.maximum(counts, 1), np.nan)


def _sums(series: Any, length: int) -> Any:
    """Sums by doubling. A running total would be quicker, but its bits would depend on where it began."""
    total, size = series, 1
    for bit in f"{length:b}"[1:]:
        total, size = total[:, :-size] + total[:, size:], 2 * size
        if bit == "1":
            total, size = total[:, :-1] + series[:, size:], size + 1
    return total
