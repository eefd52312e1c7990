"""How far readings lie from what was expected of them, in standard deviations of healthy readings.

A score saturates, and this does not: a fault twice as large is about twice as severe.

A standard deviation is that of the same difference in the reference; from the median, it is the usual range
over 4.65. It is never under the sensor's last digit, and a sensor that never moved counts in its own units.
A standard, deep, functional or window forest expects the median.
"""

from typing import Any, cast

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.kinds.temporal import TemporalDetector
from gpu_iforest.forest import Forest, Relations
from gpu_iforest.forest.scaling import bounded
from gpu_iforest.forest.views import Past, ages_of

USUAL_WIDTH = 4.6527  # standard deviations from a Gaussian's 1st percentile to its 99th
ODD = 4  # standard deviations
MOST = 1e9  # an infinite reading has this severity, so that a trend can still be drawn


def has_forecast(detector: Detector) -> bool:
    return isinstance(detector, TemporalDetector)


def forecast_errors(detector: Detector, rows: np.ndarray, at: np.ndarray, starts: Any = None) -> np.ndarray:
    """(len(at), features), in the sensors' units, for some consecutive `rows`. NaN where there is none."""
    assert isinstance(detector, TemporalDetector)
    surprises, _ = detector.temporal.views(Past(ages_of(len(rows), starts)), np.asarray(rows, np.float64))
    return surprises[:, at].T * _forecast_deviations(detector)


def departures(detector: Detector, rows: np.ndarray, errors: np.ndarray | None = None) -> np.ndarray:
    """(rows, features): each reading's severity, 0 where it is missing. `errors` are `forecast_errors`."""
    return np.maximum(*_departures(detector, rows, errors)).clip(max=MOST)


def expectations(detector: Detector, rows: np.ndarray, errors: np.ndarray | None = None) -> np.ndarray:
    """(rows, features): what the other sensors predict or, for a forest that relates none, the median.

    A reading outside the reference's range predicts no other. One that is odd only beside its own past
    has its forecast.
    """
    found = np.broadcast_to(detector.usual[1], rows.shape)
    if relates(detector):
        low, high = reference_range(detector)
        found = expected(detector.forest, np.where((rows < low) | (rows > high), np.nan, rows))
    if errors is None:
        return found
    in_row, in_time = _departures(detector, rows, errors)
    with np.errstate(invalid="ignore"):
        return np.where((in_row < ODD) & (in_time > in_row), rows - errors, found)


def expected(forest: Forest, rows: np.ndarray) -> np.ndarray:
    """(rows, features): each reading as the rest of its row predicts it, by an oblique forest's relations."""
    scaling, relations = forest.scaling, cast(Relations, forest.relations)
    known = relations.by_block(relations.filled(bounded(scaling.apply(rows))))
    pull = np.repeat(relations.target[..., None], len(rows), axis=2)
    for member in range(known.shape[1]):  # not BLAS, whose sums vary with the batch
        pull -= relations.precision[:, :, member, None] * known[:, None, member]
    values = np.empty((forest.features + 1, len(rows)))
    values[relations.members] = known + pull / np.einsum("bii->bi", relations.precision)[..., None]
    return values[:-1].T / scaling.scale + scaling.center


def reference_range(detector: Detector) -> np.ndarray:
    """(2, features): the lowest and highest reading, or the usual range where those are not known."""
    return detector.usual[::2] if detector.limits is None else detector.limits.extremes


def relates(detector: Detector) -> bool:
    return detector.splits_readings and detector.forest.relations is not None


def deviations(detector: Detector) -> np.ndarray:
    """(2, features): the standard deviation from the median, and from what the other sensors predict."""
    low, _, high = detector.usual
    found = np.tile((high - low) / USUAL_WIDTH, (2, 1))
    if relates(detector) and (relations := detector.forest.relations):
        by_member = np.empty(detector.features + 1)  # The last takes the blocks' padding.
        by_member[relations.members] = np.einsum("bii->bi", relations.precision) ** -0.5
        found[1] = by_member[:-1] / detector.forest.scaling.scale
    return _units(detector, found)


def _units(detector: Detector, deviations: np.ndarray) -> np.ndarray:
    """No deviation is finer than the sensor's last digit. One that never moved counts in its own units."""
    low, high = reference_range(detector)
    units = np.fmax(deviations, 0 if detector.limits is None else detector.limits.resolution)
    return np.where((high > low) & (units > 0), units, 1)


def _departures(
    detector: Detector, rows: np.ndarray, errors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | float]:
    """From the median or from what the rest of the row predicts, whichever is more; and from the forecast."""
    with np.errstate(all="ignore"):
        level, miss = deviations(detector)
        in_row = np.fmax(np.abs(rows - detector.usual[1]) / level, 0)
        if relates(detector):
            in_row = np.fmax(in_row, np.abs(rows - expected(detector.forest, rows)) / miss)
        if errors is None:
            return in_row, 0.0
        foreseen, now = np.abs(rows - errors - detector.usual[1]), np.abs(rows - detector.usual[1])
        errors = np.where(foreseen > np.maximum(now, ODD * level), 0, errors)  # A recovery is not severe.
        return in_row, np.fmax(np.abs(errors) / _units(detector, _forecast_deviations(detector)), 0)


def _forecast_deviations(detector: Detector) -> np.ndarray:
    assert isinstance(detector, TemporalDetector)
    reach = detector.forecast.reach.astype(np.float64)
    return 1 / np.where(reach > 0, reach, np.nan) / detector.forest.scaling.scale
