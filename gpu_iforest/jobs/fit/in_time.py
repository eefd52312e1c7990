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
    longest = _longest(alerts)
    run = (longest + detector.history) * max(seen // len(rows), 1) if longest > LONG_RUN // 2 else 0
    if len(rows) < seen:
        run = max(run, _odd_spell(detector, sample, seen))
    own = detector.calibration
    flagged = float(alerts.sum() / max(np.count_nonzero(~np.isnan(scores)), 1))
    return replace(detector, calibration=replace(own, flagged=flagged, run=max(own.run, run)))


def _odd_spell(detector: Detector, sample: np.ndarray, seen: int) -> int:
    """The most rows on end in which a sensor is outside its usual range, by an even sample.

    Such a spell adds up to a run of alerts, and the stretches may all have missed it.
    """
    probes = sample[:: max(1, LONG_RUN // 4 * len(sample) // seen)]
    odd = (probes < detector.usual[0]) | (probes > detector.usual[2])
    if detector.limits:
        odd &= ~detector.limits.gross.outside(probes)
    longest = max(map(_longest, odd.T))
    return (longest + 1) * seen // len(probes) if longest >= 4 else 0


def _longest(mask: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(np.r_[True, ~mask, True])).max()) - 1
