"""What `reference` does for a sample, done for the stretches of a forest that sees time."""

from dataclasses import replace

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.pooling import Stretches
from gpu_iforest.jobs.fit.reference import without_one_off_levels
from gpu_iforest.jobs.health.findings import LONG_RUN


def with_one_off_levels_hidden(stretches: Stretches) -> Stretches:
    """For `detect`: with gaps in place of the rows at a far level that is visited once."""
    count, features = stretches.rows.shape
    kept = without_one_off_levels(np.column_stack([stretches.rows, np.arange(count)]), features)[:, -1]
    return stretches._replace(rows=np.where(np.isin(np.arange(count), kept)[:, None], stretches.rows, np.nan))


def with_own_alerts(
    detector: Detector, stretches: Stretches, sample: np.ndarray, seen: int, backend: str
) -> Detector:
    """The detector, with the share of alerts that its reference has and a bound on their longest run.

    A `sample` of all `seen` rows shows both. Otherwise the stretches stand for the rows between them.
    """
    whole = len(stretches.rows) < seen == len(sample)
    rows, starts = (sample, None) if whole else (stretches.healthy, stretches.starts)
    scores = detector.evaluate(rows, "score", backend, starts=starts)
    alerts = scores > detector.threshold
    if detector.limits:  # a spell of sentinels is a fault
        alerts[alerts] = ~detector.limits.gross.outside(rows[alerts]).any(axis=1)
    longest = int(np.diff(np.flatnonzero(np.r_[True, ~alerts, True])).max()) - 1
    run = (longest + detector.history) * max(seen // len(rows), 1) if longest > LONG_RUN // 2 else 0
    own = detector.calibration
    flagged = float(alerts.sum() / max(np.count_nonzero(~np.isnan(scores)), 1))
    return replace(detector, calibration=replace(own, flagged=flagged, run=max(own.run, run)))
