"""For chosen rows: each sensor's share in the score, its severity, its reading and what was expected."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.severity import departures, expectations, forecast_errors, has_forecast
from gpu_iforest.review.shares import CHUNK_CELLS
from gpu_iforest.tables import texts, to_arrow

SEVERITY = "severity"
FIGURES = ("share", "view", SEVERITY, "reading", "expected")
DIGITS = 7  # of an expected reading


def evidence(
    scorer: Scorer, block: Scored, at: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """For some sorted places: their groups, their features, and their forecasts' errors if there are any."""
    run = block.runs.run_at(at)
    features = block.features[at + block.shifts[run]].astype(np.float64)
    errors = (
        scorer.of_pasts(block, at, features.shape[1], forecast_errors)
        if has_forecast(scorer.detectors[0])
        else None
    )
    return block.runs.groups[run], features, errors


def severities(scorer: Scorer, block: Scored, at: np.ndarray) -> np.ndarray:
    """That of the worst reading of each of some sorted places. NaN for one that has no score."""
    groups, features, errors = evidence(scorer, block, at)
    found = np.empty(len(at))
    for group, span in _chunks(scorer, groups):
        found[span] = _departures(
            scorer, group, features[span], None if errors is None else errors[span]
        ).max(axis=1)
    return np.where(np.isnan(block.scores[at]), np.nan, found.round(2))


def attributed(
    scorer: Scorer,
    groups: np.ndarray,
    features: np.ndarray,
    errors: np.ndarray | None,
    measured: np.ndarray,
    standalone: np.ndarray,
) -> np.ndarray:
    """(rows, FIGURES, sensors), from rows' `evidence`, their readings and their stand-alone form."""
    sensors = len(scorer.schema.sensors)
    found = np.empty((len(groups), len(FIGURES), sensors))
    found[:, 0], found[:, 1] = scorer.shares(groups, standalone)
    for group, span in _chunks(scorer, groups):
        detector, own = scorer.detectors[group], None if errors is None else errors[span]
        found[span, 2] = _departures(scorer, group, features[span], own)
        expected = expectations(detector, features[span], own)
        expected = detector.context.readings(measured[span], expected) if detector.context else expected
        found[span, 3], found[span, 4] = measured[span, :sensors], _significant(expected[:, :sensors])
    found[:, 3:, list(scorer.schema.state_features.known)] = np.nan
    return found


def _chunks(scorer: Scorer, groups: np.ndarray) -> Iterator[tuple[int, slice]]:
    step = max(1, CHUNK_CELLS // scorer.model.features)
    for group, span in Runs.of(groups).slices():
        yield from (
            (group, slice(start, min(start + step, span.stop)))
            for start in range(span.start, span.stop, step)
        )


def _departures(scorer: Scorer, group: int, features: np.ndarray, errors: np.ndarray | None) -> np.ndarray:
    """(rows, sensors). States are no distance apart, so a column of them counts for nothing."""
    found = departures(scorer.detectors[group], features, errors)[:, : len(scorer.schema.sensors)]
    found[:, list(scorer.schema.state_features.known)] = 0
    return found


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
