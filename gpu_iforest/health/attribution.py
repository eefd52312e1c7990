"""For chosen rows: each sensor's share in the score, what was expected of it, and its severity.

Severity is how far a reading lies from what was expected, in standard deviations of healthy readings.
A score saturates, and this does not: a fault twice as large is about twice as severe.

A standard deviation is that of the same difference in the reference; from the median, it is the usual range
over 4.65. It is never under the sensor's last digit, and a sensor that never moved counts in its own units.
A standard, deep, functional or window forest expects the median.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.detectors import Detector
from gpu_iforest.forest.columns import by_feature
from gpu_iforest.forest.temporal import Past, ages_of
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.shares import CHUNK_CELLS, expected
from gpu_iforest.tables import texts, to_arrow

SEVERITY = "severity"
FIGURES = ("share", "view", SEVERITY, "reading", "expected")
USUAL_WIDTH = 4.6527  # standard deviations from a Gaussian's 1st percentile to its 99th
ODD = 4  # standard deviations
MOST = 1e9  # an infinite reading has this severity, so that a trend can still be drawn
DIGITS = 7  # of an expected reading


def severities(scorer: Scorer, block: Scored, at: np.ndarray) -> np.ndarray:
    """That of the worst reading of each of some sorted places. NaN for one that has no score."""
    found = by_sensor(scorer, *evidence(scorer, block, at)).max(axis=1)
    return np.where(np.isnan(block.scores[at]), np.nan, found.round(2))


def evidence(scorer: Scorer, block: Scored, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For some sorted places: their groups; and their features, then their forecasts' errors if any."""
    run = block.runs.run_at(at)
    rows = block.features[at + block.shifts[run]].astype(np.float64)
    if scorer.detectors[0].views:
        rows = np.hstack([rows, scorer.of_pasts(block, at, rows.shape[1], _forecast_errors)])
    return block.runs.groups[run], rows


def attributed(
    scorer: Scorer, groups: np.ndarray, rows: np.ndarray, measured: np.ndarray, standalone: np.ndarray
) -> np.ndarray:
    """(rows, FIGURES, sensors), from rows' `evidence`, their readings and their stand-alone form."""
    sensors = len(scorer.schema.sensors)
    found = np.empty((len(groups), len(FIGURES), sensors))
    found[:, 0], found[:, 1] = scorer.shares(groups, standalone)
    found[:, 2], found[:, 3] = by_sensor(scorer, groups, rows), measured[:, :sensors]
    for group, span in Runs.of(groups).slices():
        foreseen = expectations(scorer.detectors[group], rows[span], measured[span])
        found[span, 4] = _significant(foreseen[:, :sensors])
    found[:, 3:, list(scorer.schema.state_features.known)] = np.nan
    return found


@np.errstate(all="ignore")
def expectations(detector: Detector, rows: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """(rows, features), as `measured`: what the other sensors predict or, if none is related, the median.

    A reading outside the reference's range predicts no other. Where the `rows` of `evidence` have errors,
    one that is odd only beside its own past has its forecast.
    """
    features, errors = np.hsplit(rows, [detector.features])
    found = np.broadcast_to(detector.usual[1], features.shape)
    if relates(detector):
        low, high = reference_range(detector)
        found = expected(detector.forest, np.where((features < low) | (features > high), np.nan, features))
    if errors.size:
        in_row, in_time = _departures(detector, rows)
        found = np.where((in_row < ODD) & (in_time > in_row), features - errors, found)
    return detector.context.readings(measured, found) if detector.context else found


def by_sensor(scorer: Scorer, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows, sensors): each reading's severity, 0 where it is missing. States are no distance apart."""
    found, step = np.empty((len(rows), scorer.model.features)), max(1, CHUNK_CELLS // scorer.model.features)
    for group, span in Runs.of(groups).slices():
        for start in range(span.start, span.stop, step):
            part = slice(start, min(start + step, span.stop))
            found[part] = np.maximum(*_departures(scorer.detectors[group], rows[part])).clip(max=MOST)
    found[:, list(scorer.schema.state_features.known)] = 0
    return found[:, : len(scorer.schema.sensors)]


@np.errstate(all="ignore")
def _departures(detector: Detector, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """From the median or from what the rest of the row predicts, whichever is more; and from the forecast."""
    (features, errors), (level, miss) = np.hsplit(rows, [detector.features]), deviations(detector)
    now = np.abs(features - detector.usual[1])
    in_row = np.fmax(now / level, 0)
    if relates(detector):
        in_row = np.fmax(in_row, np.abs(features - expected(detector.forest, features)) / miss)
    if not errors.size:
        return in_row, 0.0
    foreseen = np.abs(features - errors - detector.usual[1])
    errors = np.where(foreseen > np.maximum(now, ODD * level), 0, errors)  # A recovery is not severe.
    return in_row, np.fmax(np.abs(errors) / _units(detector, _forecast_deviations(detector)), 0)


def _forecast_errors(detector: Any, rows: np.ndarray, at: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """(len(at), features), in the sensors' units, for some consecutive `rows`. NaN where there is none."""
    surprises, _ = detector.temporal.views(Past(ages_of(len(rows), starts)), np.asarray(rows, np.float64))
    return surprises[:, at].T * _forecast_deviations(detector)


def _forecast_deviations(detector: Any) -> np.ndarray:
    reach = detector.forecast.reach.astype(np.float64)
    return 1 / np.where(reach > 0, reach, np.nan) / detector.forest.scaling.scale


def reference_range(detector: Detector) -> np.ndarray:
    """(2, features): the lowest and highest reading, or the usual range where those are not known."""
    return detector.usual[::2] if detector.limits is None else detector.limits.extremes


def measured_range(detector: Detector) -> np.ndarray:
    """The same in the sensors' own units, where the forest takes what a context leaves over."""
    return detector.context.extremes if detector.context else reference_range(detector)


def relates(detector: Detector) -> bool:
    return detector.splits_readings and detector.forest.relations is not None


def deviations(detector: Detector) -> np.ndarray:
    """(2, features): the standard deviation from the median, and from what the other sensors predict."""
    low, _, high = detector.usual
    found = np.tile((high - low) / USUAL_WIDTH, (2, 1))
    if relates(detector) and (relations := detector.forest.relations):
        precision = by_feature(relations.members, np.einsum("bii->bi", relations.precision))[:, 0]
        found[1] = precision**-0.5 / detector.forest.scaling.scale
    return _units(detector, found)


def _units(detector: Detector, deviations: np.ndarray) -> np.ndarray:
    """No deviation is finer than the sensor's last digit. One that never moved counts in its own units."""
    low, high = reference_range(detector)
    units = np.fmax(deviations, 0 if detector.limits is None else detector.limits.resolution)
    return np.where((high > low) & (units > 0), units, 1)


def _significant(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(DIGITS - 1 - np.floor(np.log10(np.abs(values))), 0, 22)
        return np.rint(values * scale) / scale


def sensor_columns(
    scorer: Scorer, role: str, rank: int, sensors: np.ndarray, shares: np.ndarray, views: np.ndarray
) -> dict[str, pa.Array]:
    """Such as top_sensor_1, top_share_1 and top_view_1. Their cells are null for a share of 0."""
    shares = shares.round(4)
    columns = {
        "sensor": texts(scorer.schema.sensors).take(to_arrow(sensors, shares == 0)),
        "share": to_arrow(shares, shares == 0),
    }
    if known := scorer.detectors[0].views:
        columns["view"] = texts(known).take(to_arrow(views, shares == 0))
    return {f"{role}_{name}_{rank}": column for name, column in columns.items()}
