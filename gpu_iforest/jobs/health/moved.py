"""Sensors that have moved for good: their alerts lie on one side, have lasted, and have not ended."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.events import Events
from gpu_iforest.jobs.health.findings import ANOMALY, LONG_RUN, SensorFinding
from gpu_iforest.jobs.health.holes import FIRST, LAST
from gpu_iforest.jobs.health.silence import usual_activity
from gpu_iforest.jobs.health.top_sensors import LeadingSensors
from gpu_iforest.review.severity import expectations

PAUSE = 50  # rows without an alert that don't end a spell
LATEST = 10  # A spell with an alert among so many of the newest rows is still going on.
DENSE = 0.25  # of a spell's rows are alerts, beyond those expected
LEADING, ONE_SIDED, FEWEST = 1 / 3, 0.9, 5  # of a group's sampled alerts; of those that a sensor leads
DAY = 86_400_000_000  # microseconds


class Spells(Events):
    """Runs of alerts with short pauses, whatever --merge-gap is."""

    def __init__(self, groups: int) -> None:
        super().__init__(groups, PAUSE)
        self._ongoing = np.zeros((2, groups), np.int64)

    def _close(self, chosen: np.ndarray) -> None:
        if self._newest_first:
            self._note(self._open.events[self._open.events["first"] < LATEST])
        super()._close(chosen)

    def _note(self, spells: np.ndarray) -> None:
        self._ongoing[:, spells["group"]] = spells["last"] - spells["first"] + 1, spells["alerts"]

    def ongoing(self) -> np.ndarray:
        """(2, groups): the rows and the alerts of the spell that reaches each group's newest rows, or 0."""
        if not self._newest_first:
            spells = self._open.events
            self._note(spells[self._passed[spells["group"]] - spells["last"] <= LATEST])
        return self._ongoing


@dataclass(frozen=True)
class MovedFinding(SensorFinding):
    """`sensor` reads about `offset` more than expected. `group` is "" unless the model is a fleet's."""

    group: str
    offset: float


def moved_sensors(counts: Counts, scorer: BatchScorer, file: str) -> list[MovedFinding]:
    """A spell must have LONG_RUN rows, and fill half of the input or a day."""
    rows, alerts = counts.spell
    days = np.nan_to_num((counts.spans[:, LAST] - counts.spans[:, FIRST]) / DAY)
    expected = np.array([detector.calibration.expected for detector in scorer.detectors])
    lasting = rows >= np.maximum(LONG_RUN, counts.watched / np.maximum(days, 2))
    lasting &= alerts >= (expected + DENSE) * rows
    detector = scorer.detectors[0]
    if not (lasting.any() and len(counts.sample)) or (detector.history and not detector.splits_readings):
        return []
    if not len(sample := counts.sample[lasting[counts.sample[:, 1].astype(np.intp)]]):
        return []
    leads = LeadingSensors.of(scorer, sample)
    stuck = usual_activity(scorer.model)[1] & (counts.silence >= np.maximum(rows, LONG_RUN)[:, None] / 2)
    return [
        finding
        for group in np.unique(leads.groups).tolist()
        for finding in _of_group(leads, group, int(rows[group]), file)
        if not stuck[group, scorer.schema.sensors.index(finding.sensor)]  # A new fit would not mend it.
    ]


def _of_group(leads: LeadingSensors, group: int, rows: int, file: str) -> Iterator[MovedFinding]:
    scorer, own = leads.scorer, leads.groups == group
    readings, sensors = leads.columns[own, : scorer.model.features], leads.sensors[own]
    with np.errstate(invalid="ignore"):
        misses = readings - expectations(scorer.detectors[group], readings)
    group_name = list(scorer.model.detectors)[group]
    for sensor in np.flatnonzero(np.bincount(sensors) >= max(FEWEST, LEADING * len(sensors))).tolist():
        led = misses[sensors == sensor, sensor]
        if sensor in scorer.schema.state_features.known or not np.isfinite(led).all():
            continue
        offset, name = float(np.median(led)), scorer.schema.sensors[sensor]
        if np.mean(led * offset > 0) < ONE_SIDED or leads.rounding(sensor) is not None:
            continue
        if (context := scorer.detectors[group].context) and sensor in context.followers:
            spreads = context.expectation(context.usual[1:2]).spread  # where the context is at its median
            offset *= float(spreads[context.followers == sensor][0, 0])
        message = (
            f"{name} has moved for good{f' in {scorer.model.by} {group_name}' if scorer.model.by else ''}: "
            f"for the last {rows:,} rows it has read about {float(f'{abs(offset):.2g}'):g} "
            f"{'more' if offset > 0 else 'less'} than expected. If the equipment is healthy, fit again; "
            "if the sensor is broken, --mute it"
        )
        yield MovedFinding(ANOMALY, file, message, name, len(led) / len(sensors), None, group_name, offset)


def unexplained(counts: Counts, moved: list[MovedFinding], scorer: BatchScorer) -> Counts:
    """The counts without the alerts that `moved` accounts for. Other sensors' wild readings stay."""
    if not moved:
        return counts
    names = ("alerts", "longest", "out_of_range", "far")
    left = replace(counts, **{name: getattr(counts, name).copy() for name in names})
    for finding in moved:
        group, sensor = scorer.groups.numbers[finding.group], scorer.schema.sensors.index(finding.sensor)
        left.alerts[group] = left.longest[group] = 0
        left.far[group, sensor] = False
        if not left.far[group].any():
            left.out_of_range[group] = np.nan
        left.sample = left.sample[left.sample[:, 1] != group]
    return left
