"""For `detect`: a level far from the rest that is visited once is a fault. One that recurs is a mode."""

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.forest.limits import GROSS
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.levels import find_levels

MOST = 0.2  # of a sensor's readings
FEWEST = 8  # rows. Fewer are no visit: they are odd enough as they are, or caught between two levels
ONE_VISIT = 0.9  # of the readings from a level's first to its last lie in it


def without_strays(rows: np.ndarray, features: int) -> np.ndarray:
    """The rows, which are in time order and start with `features` readings, less those of such a visit."""
    strays = _stray_rows(rows[:, :features])
    # Where most rows are some sensor's stray, there is no rest for them to be far from.
    return rows[~strays] if 0 < strays.mean() < 0.5 else rows


def _stray_rows(readings: np.ndarray) -> np.ndarray:
    ordered = np.array(spaced(readings, thorough_rows(readings.shape[1])).T, np.float64, order="C")
    ordered[np.isinf(ordered)] = np.nan
    ordered.sort()
    with np.errstate(all="ignore"):
        sensors, *levels = find_levels(ordered, np.count_nonzero(~np.isnan(ordered), axis=1), strict=False)[1]
    strays = np.zeros(len(readings), bool)
    for sensor in np.flatnonzero(np.bincount(sensors.astype(np.intp)) > 1):
        low, high, below, above = (each[sensors == sensor] for each in levels)
        far = high[:-1] + GROSS * above[:-1] < low[1:] - GROSS * below[1:]
        read = np.flatnonzero(~np.isnan(readings[:, sensor]))
        level = np.searchsorted((high[:-1] / 2 + low[1:] / 2)[far], readings[read, sensor])
        strays[read] |= _single_visits(level)
    return strays


def _single_visits(level: np.ndarray) -> np.ndarray:
    """From one sensor's level in each row."""
    counts, once = np.bincount(level), np.zeros(len(level), bool)
    for rare in np.flatnonzero((counts >= FEWEST) & (counts < MOST * len(level))):
        rows = np.flatnonzero(level == rare)
        if len(rows) >= ONE_VISIT * (rows[-1] + 1 - rows[0]):
            once[rows] = True
    if not 0 < once.mean() < MOST:
        return np.zeros(len(level), bool)
    return once | (counts < FEWEST)[level]  # with the readings on the way there and back
