"""What chance doesn't explain. Some healthy rows are alerts by design, so an alert alone is no finding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_iforest.detectors import Detector, Model
from gpu_iforest.jobs import reading
from gpu_iforest.jobs.gross import far_sensors
from gpu_iforest.jobs.monitor import counted, percent
from gpu_iforest.jobs.tally import Tally
from gpu_iforest.tables.names import listing

ODDS = 1e4  # against a healthy job having a finding of too many alerts
MOST_LEEWAY, ESTIMATE_LEEWAY = 0.05, 0.15
LONG_RUN = 120  # Healthy readings wander, so their alerts come in runs far longer than dice would give.
STUCK_READINGS = 60
SILENT_SHARE, SILENT_ROWS = 0.05, 10_000  # A gap in the readings that is less than both is a dropout.
SILENT_TIMES = 5  # as long as the longest in training

ANOMALY, BLIND = "anomaly", "blind"


@dataclass(frozen=True)
class Finding:
    """`kind` is ANOMALY, or BLIND where the readings can't show that all is well."""

    kind: str
    file: str
    message: str


class Judge:
    """Holds tallies against what a model saw in training. `inputs` is how many it will be shown."""

    def __init__(self, model: Model, inputs: int = 1) -> None:
        self._model, self._detectors = model, list(model.detectors.values())
        self._groups, self._sensors = list(model.detectors), reading.schema_of(model).features
        self._surprise = np.log(ODDS * (inputs + 1) * (len(self._groups) + 1))
        self._present, self._lively, self._silence = reading.habits(model)
        self.expected = np.array([detector.calibration.expected for detector in self._detectors])
        self._plausible = self.expected + np.array([_leeway(detector) for detector in self._detectors])

    def findings(self, tally: Tally, file: str) -> list[Finding]:
        """Everything that is wrong with one input."""
        anomalies = [*self._gross(tally), *self.too_many(tally), *self._lasting(tally)]
        found = [Finding(ANOMALY, file, message) for message in anomalies]
        return found + [Finding(BLIND, file, message) for message in self._blind(tally)]

    def _where(self, groups: np.ndarray) -> str:
        """The groups of a boolean mask, for a message."""
        names = [self._groups[group] for group in np.flatnonzero(groups)]
        return f" in {self._model.by} {listing(names, 5)}" if self._model.by else ""

    def _which(self, cells: np.ndarray) -> str:
        """The sensors and groups of a (groups, features) mask."""
        names = [self._sensors[sensor] for sensor in np.flatnonzero(cells.any(axis=0))]
        return listing(names, 5) + self._where(cells.max(axis=1))

    def too_many(self, tally: Tally) -> Iterator[str]:
        """More alerts than the highest plausible false-alarm rate gives, in a group or overall."""
        means = self._plausible * tally.scored
        over = self._unlikely(tally.alerts, means)
        if over.any() or self._unlikely(tally.alerts.sum(), means.sum()):
            at = over if over.any() else tally.scored > 0
            flagged = tally.alerts[at].sum() / tally.scored[at].sum()
            due = np.average(self.expected[at], weights=tally.scored[at])
            yield f"{percent(flagged)} of rows are alerts{self._where(at)}, where {percent(due)} should be"

    def _unlikely(self, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
        """By Chernoff's bound on a Poisson count."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return (counts > means) & (counts * np.log(counts / means) - counts + means > self._surprise)

    def _lasting(self, tally: Tally) -> Iterator[str]:
        own = [detector.calibration.run for detector in self._detectors]
        if (lasting := tally.longest >= np.maximum(LONG_RUN, own)).any():
            yield f"{tally.longest[lasting].max():,} rows in a row are alerts{self._where(lasting)}"

    def _gross(self, tally: Tally) -> Iterator[str]:
        breached, far = ~np.isnan(tally.gross), np.zeros(tally.low.shape, bool)
        for group in np.flatnonzero(breached):
            far[group] = far_sensors(self._detectors[group], np.stack([tally.low[group], tally.high[group]]))
        if far.any():
            yield f"a reading of {self._which(far)} is far outside its usual range"
        if (others := breached & ~far.any(axis=1)).any():
            score = tally.gross[others].max()
            yield f"a row{self._where(others)} scores {score:.3f}, far outside the training readings"

    def _blind(self, tally: Tally) -> Iterator[str]:
        scored = int(tally.scored.sum())
        if not scored:
            yield "no row could be scored" if tally.rows else "there is no row to score"
            return
        if (lost := tally.rows - int(tally.grouped.sum())) > tally.rows / 2:
            yield f"the model has no forest for {counted(lost, 'row')} of {tally.rows:,}"
        readings, usual = tally.grouped[:, None] - tally.missing, tally.grouped[:, None] * self._present
        if (dead := (readings <= usual / 2) & (usual > 0) & ((usual >= 20) | (self._present > 0.95))).any():
            yield f"at least half the readings of {self._which(dead)} are missing"
        if (stuck := self._lively & (tally.low == tally.high) & (readings >= STUCK_READINGS)).any():
            yield f"the reading of {self._which(stuck)} never changes"
        least = np.clip(SILENT_SHARE * tally.grouped[:, None], STUCK_READINGS, SILENT_ROWS)
        silent = self._lively & (tally.silence > np.maximum(least, SILENT_TIMES * self._silence))
        if (silent := silent & ~dead & ~stuck).any():
            yield f"{self._which(silent)} had no new reading for a long time"


def _leeway(detector: Detector) -> float:
    """How far a healthy share of alerts may lie above the expected one."""
    expected, rows = detector.calibration.expected, detector.calibration.rows
    if not rows:  # imported: its share is estimated from its trees, unless a contamination set it
        return ESTIMATE_LEEWAY if detector.settings.contamination == "auto" else MOST_LEEWAY
    # A threshold set where k reference rows lie beyond it is only as sure as a count of k.
    return min((5 * np.sqrt(expected * rows) + 6) / rows, MOST_LEEWAY)
