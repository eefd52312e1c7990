"""What each feature's training readings look like: centre, spread, sentinels and limits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.forest import Limits, Scaling
from gpu_iforest.growing.levels import find_levels, ranked, separate_readings
from gpu_iforest.growing.sentinels import WIDEST, drop_sentinels

USUAL = (0.01, 0.5, 0.99)  # the quantiles that are shown as a feature's usual range
FEWEST_READINGS = 3  # a sensor with fewer, and gaps elsewhere, gets no limits
CHUNK_CELLS = 1 << 21


@dataclass(frozen=True)
class Statistics:
    """Per feature, in float64, from the readings that are neither missing nor sentinels.

    usual    (3, features): the USUAL quantiles; NaN for a feature with no reading
    spread   (features,): mean distance from the median
    limits   its resolution, levels and margins
    """

    usual: np.ndarray
    spread: np.ndarray
    limits: Limits

    @staticmethod
    def of(rows: Any, levels: bool = False, sentinels: bool = True) -> "Statistics":
        """Of dense or CSR rows, a bounded number of columns at a time.

        `levels` tells those apart. Without `sentinels`, every finite reading is trusted.
        """
        count, features = rows.shape
        usual, spread = np.zeros((3, features)), np.zeros(features)
        trusted = np.repeat(WIDEST, features, axis=1)
        stored = np.arange(features) if isinstance(rows, np.ndarray) else np.unique(rows.indices)
        resolution, extremes = np.zeros(features), np.zeros((2, features))
        parts = [np.outer([1, 0, 0, 0, 0], np.setdiff1d(np.arange(features), stored, assume_unique=True))]
        step = max(1, CHUNK_CELLS // count)
        for start in range(0, len(stored), step):
            chunk = stored[start : start + step]
            columns = np.array(dense(rows if len(chunk) == features else rows[:, chunk]).T, order="C")
            columns[np.isinf(columns)] = np.nan
            ordered = np.sort(columns).astype(np.float64, copy=False)  # float32 sorts twice as fast
            counts = count - np.count_nonzero(np.isnan(ordered), axis=1)
            with np.errstate(over="ignore", invalid="ignore"):
                if sentinels:
                    trusted[:, chunk] = drop_sentinels(ordered, counts)
                usual[:, chunk] = ranked(ordered, np.rint(np.outer(USUAL, counts - 1)))
                distances = np.abs(ordered - usual[1, chunk, None])
                spread[chunk] = distances.sum(axis=1, where=~np.isnan(ordered)) / np.maximum(counts, 1)
                shown, each = separate_readings(columns, ordered, counts) if levels else (ordered, counts)
                resolution[chunk], found = find_levels(shown, each, levels)
            read = counts >= min(FEWEST_READINGS, count)
            extremes[:, chunk] = np.where(read, ranked(ordered, np.stack([0 * counts, counts - 1])), np.nan)
            found[0] = chunk[found[0].astype(np.intp)]
            parts.append(found)
        found = np.hstack(parts, dtype=np.float64)
        found = found[:, np.argsort(found[0], kind="stable")]
        limits = Limits(
            resolution, extremes, trusted, found[0].astype(np.int32), found[1:3], found[3:], count
        )
        return Statistics(usual, spread, limits)

    def sentinels(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) bool."""
        return (rows < self.limits.trusted[0]) | (rows > self.limits.trusted[1])

    def scaling(self) -> Scaling:
        """Centre on the median, and divide by the spread or, for a constant, by its magnitude."""
        center = np.nan_to_num(self.usual[1])
        unit = np.where(self.spread > 0, self.spread, np.where(center != 0, np.abs(center), 1))
        return Scaling(center, 1 / np.clip(unit, 1e-307, 1e307))
