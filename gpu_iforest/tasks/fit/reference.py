"""What `fit` learns from the reference as a whole, beyond the sample that its trees are grown on."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors import METHODS, Detector
from gpu_iforest.detectors.pooling import Stretches
from gpu_iforest.detectors.threshold import FALSE_ALARMS
from gpu_iforest.errors import DataWarning
from gpu_iforest.forest.limits import GROSS
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.levels import find_levels
from gpu_iforest.tables.names import listing

PERIODS, PERIOD_ROWS = 5, 512  # at most
DRIFT = 0.1  # of a sensor's range
RARE = 0.2  # A one-off level holds less than this share of a sensor's readings.
FEWEST = 8  # rows in a visit. Fewer alert anyway, or are readings in transit between two levels.
ONE_VISIT = 0.9  # A level is visited once if it holds this share of the rows from its first to its last.


def completed(
    detector: Detector,
    rows: np.ndarray,
    extremes: np.ndarray,
    seen: int,
    stretches: Stretches | None,
    names: Sequence[str],
    backend: str,
) -> Detector:
    """The detector of some sampled `rows`, widened so that none of the `seen` rows is a gross reading.

    If it sees time, it also gets the share of its `stretches` that it flags.
    """
    readings = rows[:, : detector.features]
    _warn_if_short(detector)
    _warn_of_drift(detector, readings, names)
    limits = detector.limits and detector.limits.including(readings, extremes)
    detector = replace(detector, limits=limits and replace(limits, rows=seen))
    if stretches is None:
        return detector
    scores = detector.evaluate(stretches.healthy, "score", backend, starts=stretches.starts)
    flagged = (scores > detector.threshold).sum() / max(int((~np.isnan(scores)).sum()), 1)
    return replace(detector, calibration=replace(detector.calibration, flagged=float(flagged)))


def _warn_if_short(detector: Detector) -> None:
    needed, what = METHODS[detector.settings.method].enough_rows(detector)
    if detector.settings.contamination == "auto" and detector.limits and detector.limits.rows < needed:
        message = (
            f"the reference is too short for {what}: with under {needed:,} rows, "
            f"false alarms may be far from {FALSE_ALARMS:.1%}"
        )
        warnings.warn(message, DataWarning, stacklevel=4)


def _warn_of_drift(detector: Detector, readings: np.ndarray, names: Sequence[str]) -> None:
    if detector.limits is None:
        return
    probes, (low, high) = spaced(readings, PERIODS * PERIOD_ROWS), detector.limits.trusted
    still = drifting(np.where((probes < low) | (probes > high), np.nan, probes))
    if still.any():
        message = (
            f"{listing(list(compress(names, still)), 5)} {'was' if still.sum() == 1 else 'were'} still "
            "drifting when the reference ended, and will raise alerts if that goes on: "
            "fit on a settled or a longer period"
        )
        warnings.warn(message, DataWarning, stacklevel=4)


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
