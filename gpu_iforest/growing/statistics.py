"""What each feature's training readings look like: centre, spread, sentinels and limits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.forest import Limits, Scaling
from gpu_iforest.growing.levels import MODE_ROWS, find_levels, ranked

USUAL = (0.01, 0.5, 0.99)  # the quantiles that are shown as a feature's usual range
SENTINEL_SHARE = 0.05  # a far value that fills more rows than this is a mode of operation
SENTINEL_RANGES = 30  # how far from the rest any value must lie to be a sentinel
REPEAT_RANGES = 2  # and a value that repeats exactly, in a continuous signal
NO_DATA = (999, 9999, 99999, 999999, 32767, 32768, 65535)  # and, in any signal, these of either sign
NO_DATA_FROM = 9.9e29  # or anything beyond this
FEWEST_READINGS = 3  # a sensor with fewer, and gaps elsewhere, gets no limits
CHUNK_CELLS = 1 << 21


@dataclass(frozen=True)
class Statistics:
    """Per feature, in float64, from the readings that are neither missing nor sentinels.

    usual    (3, features): the USUAL quantiles; NaN for a feature with no reading
    spread   (features,): mean distance from the median
    limits   its resolution, levels and margins
    has_sentinels  whether any of the measured rows holds one
    """

    usual: np.ndarray
    spread: np.ndarray
    limits: Limits
    has_sentinels: bool = True

    @staticmethod
    def of(rows: Any, levels: bool = False, tail: float = SENTINEL_SHARE) -> "Statistics":
        """Of dense or CSR rows, a bounded number of columns at a time.

        `levels` tells those apart, and `tail` is the share at each end that may be sentinels.
        """
        count, features = rows.shape
        usual, spread = np.zeros((3, features)), np.zeros(features)
        trusted = np.outer([-1, 1], np.full(features, np.finfo(np.float64).max))
        stored = np.arange(features) if isinstance(rows, np.ndarray) else np.unique(rows.indices)
        resolution, extremes = np.zeros(features), np.zeros((2, features))
        parts = [np.outer([1, 0, 0, 0, 0], np.setdiff1d(np.arange(features), stored, assume_unique=True))]
        step, sentinels = max(1, CHUNK_CELLS // count), 0
        for start in range(0, len(stored), step):
            chunk = stored[start : start + step]
            columns = np.array(dense(rows if len(chunk) == features else rows[:, chunk]).T, order="C")
            if (endless := np.isinf(columns)).any():
                columns[endless] = np.nan
            columns.sort()  # before widening, as float32 sorts twice as fast
            columns = columns.astype(np.float64, copy=False)
            present = count - np.count_nonzero(np.isnan(columns), axis=1)
            with np.errstate(over="ignore", invalid="ignore"):
                usual[:, chunk], spread[chunk], trusted[:, chunk] = _column_statistics(columns, present, tail)
                counts = _without_sentinels(columns, present.copy(), trusted[:, chunk])
                resolution[chunk], found = find_levels(columns, counts, levels)
            sentinels += endless.any() + (present - counts).sum()
            read = counts >= min(FEWEST_READINGS, count)
            extremes[:, chunk] = np.where(read, ranked(columns, np.stack([0 * counts, counts - 1])), np.nan)
            found[0] = chunk[found[0].astype(np.intp)]
            parts.append(found)
        found = np.hstack(parts, dtype=np.float64)
        found = found[:, np.argsort(found[0], kind="stable")]
        limits = Limits(
            resolution, extremes, trusted, found[0].astype(np.int32), found[1:3], found[3:], count
        )
        return Statistics(usual, spread, limits, bool(sentinels))

    @property
    def trusted(self) -> np.ndarray:
        """(2, features): a training reading outside these bounds is a sentinel."""
        return self.limits.trusted

    def sentinels(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) bool."""
        return (rows < self.trusted[0]) | (rows > self.trusted[1])

    def scaling(self) -> Scaling:
        """Centre on the median, and divide by the spread or, for a constant, by its magnitude."""
        center = np.nan_to_num(self.usual[1])
        unit = np.where(self.spread > 0, self.spread, np.where(center != 0, np.abs(center), 1))
        return Scaling(center, 1 / np.clip(unit, 1e-307, 1e307))


def _without_sentinels(ordered: np.ndarray, counts: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Make gaps of the sentinels in sorted columns, which stay sorted. Returns the readings left in each."""
    for at in np.flatnonzero((ordered[:, 0] < trusted[0]) | (ranked(ordered, counts - 1) > trusted[1])):
        kept = ordered[at, (ordered[at] >= trusted[0, at]) & (ordered[at] <= trusted[1, at])]
        ordered[at], counts[at] = np.nan, len(kept)
        ordered[at, : len(kept)] = kept
    return counts


def _column_statistics(columns: np.ndarray, counts: np.ndarray, tail: float) -> tuple[np.ndarray, ...]:
    """The usual values, spread and trusted bounds of sorted columns that have `counts` readings."""
    tails = np.where(counts >= 10, np.maximum(tail > 0, counts * tail), 0).astype(int)
    places = np.minimum(np.arange(tails.max() + 2)[:, None], tails)
    bottom, top = ranked(columns, places), ranked(columns, counts - 1 - places)
    continuous = (columns[:, 1:] > columns[:, :-1]).sum(axis=1) >= MODE_ROWS
    below, low = _far_tail(-bottom, -top[-1], continuous)
    above, high = _far_tail(top, bottom[-1], continuous)
    trusted = np.clip([-low, high], np.finfo(np.float64).min, np.finfo(np.float64).max)

    kept = counts - below - above
    usual = ranked(columns, below + np.rint(np.outer(USUAL, kept - 1)))
    inside = (columns >= trusted[0, :, None]) & (columns <= trusted[1, :, None])
    spread = np.abs(columns - usual[1, :, None]).sum(axis=1, where=inside) / np.maximum(kept, 1)
    return usual, spread, trusted


def _far_tail(tail: np.ndarray, base: np.ndarray, continuous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many of each feature's highest values are sentinels, and the bound that parts them from the rest.

    `tail` is (values, features), descending from the highest; `base` is where the bulk starts.
    """
    gaps, rest = tail[:-1] - tail[1:], tail - base
    # A constant or a flag has no range of its own to measure by.
    ranges = np.where(tail[-1] > base, rest, SENTINEL_RANGES * np.maximum(rest, np.abs(base)))
    ranges = np.where(ranges > 0, ranges, np.inf)
    repeats = np.zeros(gaps.shape, bool)
    repeats[1:] = continuous & (tail[1:-1] == tail[:-2]) & (tail[1:-1] != 0)
    few = np.arange(1, len(tail))[:, None] < MODE_ROWS
    codes = (np.cumsum(gaps > 0, axis=0) <= 8) & (tail[:-1] != 0)  # zero is "off", not a code
    far = gaps > np.where(repeats, REPEAT_RANGES, SENTINEL_RANGES) * ranges[1:]
    size = np.abs(tail[:-1])
    far |= (np.isin(size, NO_DATA) | (size > NO_DATA_FROM)) & (gaps > REPEAT_RANGES * rest[1:])
    far &= few | codes
    count = (far * np.arange(1, len(tail))[:, None]).max(axis=0)
    last, reach = ranked(tail.T, count), SENTINEL_RANGES * ranked(ranges.T, count)
    reach = np.where(count > 0, np.minimum(reach, ranked(gaps.T, count - 1) / 2), reach)
    return count, np.nan_to_num(last + reach, nan=np.inf)
