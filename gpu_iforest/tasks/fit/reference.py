"""What `fit` learns from the reference as a whole, beyond the sample that its trees are grown on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors import METHODS, Detector
from gpu_iforest.detectors.pooling import Stretches
from gpu_iforest.detectors.threshold import FALSE_ALARMS
from gpu_iforest.forest.limits import GROSS
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.levels import find_levels
from gpu_iforest.tables.names import listing

PERIODS, PERIOD_ROWS = 5, 512  # at most
DRIFT = 0.1  # of a sensor's range
RARE = 0.2  # A one-off level holds less than this share of a sensor's readings.
FEWEST = 8  # rows in a visit. Fewer alert anyway, or are readings in transit between two levels.
ONE_VISIT = 0.9  # A level is visited once if it holds this share of the rows from its first to its last.


def widened(detector: Detector, readings: np.ndarray, extremes: np.ndarray, seen: int) -> Detector:
    """The detector of some sampled `readings`, so that none of the `seen` rows is a gross reading."""
    limits = detector.limits and detector.limits.including(readings, extremes)
    return replace(detector, limits=limits and replace(limits, rows=seen))


def with_flagged(detector: Detector, stretches: Stretches, backend: str) -> Detector:
    """A detector that sees time, with the share of its `stretches` that it flags."""
    scores = detector.evaluate(stretches.healthy, "score", backend, starts=stretches.starts)
    flagged = (scores > detector.threshold).sum() / max(int((~np.isnan(scores)).sum()), 1)
    return replace(detector, calibration=replace(detector.calibration, flagged=float(flagged)))


def doubts(detector: Detector, readings: np.ndarray, names: Sequence[str]) -> Iterator[str]:
    """Whether the reference is short, or drifting."""
    if detector.limits is None:
        return
    needed, what = METHODS[detector.settings.method].enough_rows(detector)
    if detector.settings.contamination == "auto" and detector.limits.rows < needed:
        yield (
            f"the reference is too short for {what}: with under {needed:,} rows, "
            f"false alarms may be far from {FALSE_ALARMS:.1%}"
        )
    probes, (low, high) = spaced(readings, PERIODS * PERIOD_ROWS), detector.limits.trusted
    if still := list(compress(names, drifting(np.where((probes < low) | (probes > high), np.nan, probes)))):
        yield (
            f"{listing(still, 5)} {'were' if still[1:] else 'was'} still drifting when the reference ended, "
            "and will raise alerts if that goes on: fit on a settled or a longer period"
        )


def drifting(readings: np.ndarray) -> np.ndarray:
    """(features,) bool: whether the last period's mean lies beyond all earlier ones', and not by chance."""
    length = len(readings) // PERIODS
    if length < 2:
        return np.zeros(readings.shape[1], bool)
    periods = readings[-length * PERIODS :].reshape(PERIODS, length, -1)
    with np.errstate(all="ignore"):
        counts = np.count_nonzero(~np.isnan(periods), axis=1)
        means = np.nansum(periods, axis=1) / counts
        noise = np.sqrt(np.nansum((periods - means[:, None]) ** 2, axis=1) / (counts * (counts - 1)))
        beyond = np.fmax(means[-1] - np.fmax.reduce(means[:-1]), np.fmin.reduce(means[:-1]) - means[-1])
        span = np.fmax.reduce(readings) - np.fmin.reduce(readings)
        return (beyond > DRIFT * span) & (beyond > 4 * np.fmax.reduce(noise))


def one_off_rows(readings: np.ndarray) -> np.ndarray:
    """For `detect`: the rows, in time order, at a far level that is visited once: a fault and no mode."""
    ordered = np.array(spaced(readings, thorough_rows(readings.shape[1])).T, np.float64, order="C")
    ordered[np.isinf(ordered)] = np.nan
    ordered.sort()
    with np.errstate(all="ignore"):
        sensors, *levels = find_levels(ordered, np.count_nonzero(~np.isnan(ordered), axis=1), strict=False)[1]
    one_off = np.zeros(len(readings), bool)
    for sensor in np.flatnonzero(np.bincount(sensors.astype(np.intp)) > 1):
        low, high, below, above = (each[sensors == sensor] for each in levels)
        far = high[:-1] + GROSS * above[:-1] < low[1:] - GROSS * below[1:]
        read = np.flatnonzero(~np.isnan(readings[:, sensor]))
        level = np.searchsorted((high[:-1] / 2 + low[1:] / 2)[far], readings[read, sensor])
        more = one_off.copy()
        more[read] |= _single_visits(level)
        if 2 * more.sum() < len(more):  # If most rows would go, they are the normal state.
            one_off = more
    return one_off


def _single_visits(level: np.ndarray) -> np.ndarray:
    """From one sensor's level in each row."""
    counts, once = np.bincount(level), np.zeros(len(level), bool)
    for rare in np.flatnonzero((counts >= FEWEST) & (counts < RARE * len(level))):
        rows = np.flatnonzero(level == rare)
        if len(rows) >= ONE_VISIT * (rows[-1] + 1 - rows[0]):
            once[rows] = True
    return once
