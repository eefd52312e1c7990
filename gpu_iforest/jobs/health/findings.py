"""What chance doesn't explain. Some healthy rows are alerts by design, so an alert alone is no finding.

Alerts are too many above the highest false-alarm rate that the threshold plausibly has: about 0.35% when
8,192 rows set a robust forest's, and more when fewer did. A sensor dies partway if it is missing or frozen
for over 60 rows on end, 5% of the input (or 10,000 rows), and five times its longest spell in the
reference. The hour that clocks skip for summer time is no hole. The leading sensor is judged on up to 128
alerts, on fewer over 512 columns, and on none over 5,792.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_iforest.detectors import Detector, Model
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.holes import FIRST, FROM, LAST, TO, Rhythm, lags, length_of, moment
from gpu_iforest.jobs.health.silence import usual_activity
from gpu_iforest.jobs.health.top_sensors import LeadingSensors
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.tables.names import fold, listing
from gpu_iforest.wording import counted, percent

ODDS = 1e4  # to 1 against a healthy job having a finding of too many alerts
MOST_LEEWAY, ESTIMATE_LEEWAY = 0.05, 0.15
LONG_RUN = 120  # alerts in a row. Healthy readings drift slowly, so their false alarms come in long runs.
CLUMP = 8  # A forest that pools evidence over rows raises its false alerts about this many at a time.
STUCK_READINGS = 60
SILENT_SHARE, SILENT_ROWS = 0.05, 10_000  # A gap in the readings that is less than both is a dropout.
SILENT_TIMES = 5  # as long as the longest in training
HANDFUL = 10  # rows of unseen groups

ANOMALY, BLIND = "anomaly", "blind"


@dataclass(frozen=True)
class Finding:
    """`kind` is ANOMALY, or BLIND where the readings can't show that all is well."""

    kind: str
    file: str
    message: str


class GrossFinding(Finding):
    """Of a single row or reading. The input's other alerts may all be chance ones."""


class FindingRules:
    """Compares an input's counts with what a model saw in training. `inputs` is how many it will be shown."""

    def __init__(self, model: Model, inputs: int = 1) -> None:
        self._model, self._detectors = model, list(model.detectors.values())
        self._groups, self._sensors = list(model.detectors), schema_of(model).features
        self._surprise = np.log(ODDS * (inputs + 1) * (len(self._groups) + 1))
        self._present, self._lively, self._silence = usual_activity(model)
        self.rhythm = Rhythm(model)
        # Some loggers write nothing for a machine that stands still.
        self._blank_at_rest = np.isin(np.arange(model.features), model.reading.get("blank_at_rest", ()))
        self.expected = np.array([detector.calibration.expected for detector in self._detectors])
        self.plausible = self.expected + np.array([_leeway(detector) for detector in self._detectors])

    def findings(self, counts: Counts, file: str) -> list[Finding]:
        """Everything that is wrong with one input."""
        found: list[Finding] = [GrossFinding(ANOMALY, file, each) for each in self._out_of_range(counts)]
        found += [Finding(ANOMALY, file, each) for each in (*self.too_many(counts), *self._lasting(counts))]
        return found + [Finding(BLIND, file, message) for message in self._blind(counts)]

    def _where(self, groups: np.ndarray) -> str:
        """The groups of a boolean mask, for a message."""
        names = [self._groups[group] for group in np.flatnonzero(groups)]
        return f" in {self._model.by} {listing(names, 5)}" if self._model.by else ""

    def _which(self, cells: np.ndarray) -> str:
        """The sensors and groups of a (groups, features) mask."""
        names = [self._sensors[sensor] for sensor in np.flatnonzero(cells.any(axis=0))]
        return listing(names, 5) + self._where(cells.max(axis=1))

    def too_many(self, counts: Counts) -> Iterator[str]:
        """More alerts than the highest plausible false-alarm rate gives, in a group or overall."""
        means = self.plausible * counts.scored
        over = self._unlikely(counts.alerts, means)
        if over.any() or self._unlikely(counts.alerts.sum(), means.sum()):
            at = over if over.any() else counts.scored > 0
            flagged = counts.alerts[at].sum() / counts.scored[at].sum()
            due = np.average(self.expected[at], weights=counts.scored[at])
            yield f"{percent(flagged)} of rows are alerts{self._where(at)}, where {percent(due)} should be"

    def _unlikely(self, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
        """By Chernoff's bound on a Poisson count, of alerts or of their clumps."""
        counts, means = counts / (clump := _clump(self._detectors[0])), means / clump
        with np.errstate(divide="ignore", invalid="ignore"):
            return (counts > means) & (counts * np.log(counts / means) - counts + means > self._surprise)

    def _lasting(self, counts: Counts) -> Iterator[str]:
        own = [detector.calibration.run for detector in self._detectors]
        if (lasting := counts.longest >= np.maximum(LONG_RUN, own)).any():
            yield f"{counts.longest[lasting].max():,} rows in a row are alerts{self._where(lasting)}"

    def _out_of_range(self, counts: Counts) -> Iterator[str]:
        breached, far = ~np.isnan(counts.out_of_range), counts.far
        if far.any():
            yield f"a reading of {self._which(far)} is far outside its usual range"
        if (others := breached & ~far.any(axis=1)).any():
            score = counts.out_of_range[others].max()
            yield f"a row{self._where(others)} scores {score:.3f}, far outside the training readings"

    def _blind(self, counts: Counts) -> Iterator[str]:
        watched = counts.watched[:, None]
        if not counts.scored.any() and (watched.any() or not counts.left_out.any()):
            yield (
                f"no row could be scored{self._misspelt(counts)}"
                if counts.rows
                else "there is no row to score"
            )
            return
        if (lost := counts.rows - int(counts.grouped.sum())) > min(HANDFUL, counts.rows / 2):
            names = listing([name or "(blank)" for name in counts.unseen], 5)
            yield (
                f"the model has no forest for {counted(lost, 'row')} of {counts.rows:,}, "
                f"in {self._model.by} {names}{self._misspelt(counts)}"
            )
        if (holed := self.rhythm.holes(counts.unplanned)).any():
            start, end = max(counts.spans[holed][:, [FROM, TO]], key=lambda hole: hole[1] - hole[0])
            yield (
                f"there is no row{self._where(holed)} for {'up to ' * (int(holed.sum()) > 1)}"
                f"{length_of(end - start)}, from {moment(start)} to {moment(end, counts.zoned)}"
            )
        undecided = counts.undecided > np.maximum(counts.grouped[:, None] / 2, HANDFUL)
        if (undecided := undecided & ~self._blank_at_rest).any():
            yield f"most readings of {self._which(undecided)} are missing, so --where leaves their rows out"
        readings, usual = watched - counts.missing, watched * self._present
        if (dead := (readings <= usual / 2) & (usual > 0) & ((usual >= 20) | (self._present > 0.95))).any():
            yield f"at least half the readings of {self._which(dead)} are missing"
        if (stuck := self._lively & (counts.low == counts.high) & (readings >= STUCK_READINGS)).any():
            yield f"the reading of {self._which(stuck)} never changes"
        least = np.clip(SILENT_SHARE * watched, STUCK_READINGS, SILENT_ROWS)
        silent = self._lively & (counts.silence > np.maximum(least, SILENT_TIMES * self._silence))
        if (silent := silent & ~dead & ~stuck).any():
            yield f"{self._which(silent)} had no new reading for a long time"

    def _misspelt(self, counts: Counts) -> str:
        """Names an unseen group that differs from one of the model's only in case, spacing or punctuation."""
        known = {_bare(name): name for name in self._groups} if counts.unseen else {}
        for name in counts.unseen:
            if _bare(name) and (meant := known.get(_bare(name))):
                return f"; the likely cause is that {meant!r} is written as {name!r}"
        return ""

    def quiet_groups(self, total: Counts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Masks of the groups that have no row, that start long after the others, and that end long before.

        Each machine may have a file of its own, so this takes the counts of all inputs.
        """
        first, last = total.spans[:, FIRST], total.spans[:, LAST]
        start, end = np.fmin.reduce(first), np.fmax.reduce(last)
        since = np.where(np.isnan(last), start, last)
        planned = np.stack([total.planned(start, first), total.planned(since, end)])
        # With a state, a group that has no row now may have had its own in a run before.
        least = np.maximum(self.rhythm.idle, (end - start) / 2)
        least = np.where(np.isnan(last), least, np.fmax(least, self.rhythm.lag))
        absent = (total.grouped == 0) & total.grouped.any() & ~(end - since - planned[1] < least)
        late, early = (lags(total.spans) - planned > self.rhythm.lag) & (total.grouped > 0)
        return absent, late, early

    def of_fleet(self, total: Counts, file: str) -> Iterator[Finding]:
        """The findings for `quiet_groups`."""
        absent, late, early = self.quiet_groups(total)
        if absent.any():
            yield Finding(BLIND, file, f"there is no row{self._where(absent)}")
        if late.any():
            start = moment(total.spans[late, FIRST].min(), total.zoned)
            yield Finding(BLIND, file, f"there is no row{self._where(late)} before {start}")
        if early.any():
            end = moment(total.spans[early, LAST].max(), total.zoned)
            yield Finding(BLIND, file, f"there is no row{self._where(early)} after {end}")


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, fold(name)))


def _clump(detector: Detector) -> int:
    return CLUMP if detector.views else 1


def _leeway(detector: Detector) -> float:
    """How far a healthy share of alerts may lie above the expected one."""
    expected, rows = detector.calibration.expected, detector.calibration.rows / _clump(detector)
    if not rows:  # imported: its share is estimated from its trees, unless a contamination set it
        return ESTIMATE_LEEWAY if detector.settings.contamination == "auto" else MOST_LEEWAY
    # A threshold set where k reference rows lie beyond it is only as sure as a count of k.
    leeway = min((5 * np.sqrt(expected * rows) + 6) / rows, MOST_LEEWAY)
    # Such a forest's threshold is no quantile of its reference, which may have more alerts than expected.
    return leeway + max(detector.calibration.flagged - expected, 0) * bool(detector.views)


@dataclass(frozen=True)
class SensorFinding(Finding):
    """`sensor` leads `lead_share` of the alerts. `rounding` is its step, if that is why, or else None."""

    sensor: str
    lead_share: float
    rounding: float | None


def with_leading_sensor(findings: list[Finding], counts: Counts, scorer: BatchScorer) -> list[Finding]:
    """The `findings` of some counts, with the sensor added to the last anomaly among them."""
    anomalies = [finding for finding in findings if finding.kind == ANOMALY]
    if not (anomalies and len(counts.sample)):
        return findings
    leads = LeadingSensors.of(scorer, counts.sample)
    sensor, share = int(leads.shares.argmax()), float(leads.shares.max())
    if share <= 0.5:
        return findings
    last, name, step = anomalies[-1], scorer.schema.sensors[sensor], leads.rounding(sensor)
    if isinstance(last, GrossFinding) and not counts.far[:, sensor].any():
        return findings
    message = f"{last.message}; {name} leads {share:.0%} of the alerts"
    if step is not None:
        message += (
            f", because it is rounded to {np.format_float_positional(step, trim='-')}, more coarsely than in "
            "the reference: export more decimals, or fit to readings that are rounded alike"
        )
    led = SensorFinding(last.kind, last.file, message, name, share, step)
    return [led if finding is last else finding for finding in findings]
