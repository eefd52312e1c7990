"""Gathering a report while a job scores, and reading the rows around its events afterwards."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.events import notable
from gpu_iforest.jobs.health.top_sensors import EVENT_SENSORS, SENSOR, SHARE
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.schema import described
from gpu_iforest.report.timeline import Excerpt, Timeline
from gpu_iforest.review.readings import NOTABLE_SHARE, Reading
from gpu_iforest.tables import STANDARD_STREAM, Batch, Schema, to_arrow, to_numpy

LISTED, DRAWN = 20, 8  # events with the highest peaks; the longest come on top
CONTEXT_ROWS = 100  # of an event's own group, at least, on each side


def require_report(path: str) -> None:
    """Refuse now what would fail after the work."""
    for module in ("matplotlib", "jinja2"):
        extras.require(module, "report")
    if path == STANDARD_STREAM or not path.lower().endswith((".html", ".htm")):
        raise InputError(f"--report names the page to write, such as report.html; got {path}")


class InputTimeline:
    """A sink for one input: its timeline, and the rows between which each group lies."""

    def __init__(self, groups: int) -> None:
        self.timeline = Timeline()
        self._first, self._last, self._rows = np.zeros((3, groups), np.int64)

    def add(self, scored: ScoredBatch) -> None:
        self.timeline.add(scored.batch, scored.scores, scored.alerts)
        runs = scored.runs
        rows, at = runs.gathered(scored.batch.rows), runs.groups
        self._first[at] = np.where(self._rows[at], self._first[at], rows[runs.bounds[:-1]])
        self._last[at] = rows[runs.bounds[1:] - 1]
        self._rows[at] += runs.sizes

    def around(self, group: int, start: int, end: int) -> tuple[int, int]:
        """The first and last row to draw for an event. A fleet's groups may take turns, row by row."""
        first, last = int(self._first[group]), int(self._last[group])
        margin = max(CONTEXT_ROWS * (last - first + 1) // int(self._rows[group]), end - start)
        return max(first, start - margin), min(last, end + margin)


@dataclass
class Event:
    """A row of the events table as `cells`, and what the page shows of it.

    number   its group's among the model's detectors
    place    its peak's in the job's timeline
    window   the first and last row to draw
    """

    path: str
    cells: dict[str, Any]
    number: int
    place: int
    window: tuple[int, int]
    excerpt: Excerpt | None = None
    readings: list[Reading] = field(default_factory=list)

    @property
    def causes(self) -> list[tuple[str, float]]:
        """The top sensor, and the others that have a notable share."""
        ranks = range(1, EVENT_SENSORS + 1)
        named = [(self.cells.get(SENSOR.format(at)), self.cells.get(SHARE.format(at))) for at in ranks]
        found = [(name, share) for name, share in named if name is not None and share is not None]
        return found[:1] + [(name, share) for name, share in found[1:] if share >= NOTABLE_SHARE]


class Report:
    """Takes each scored input, and keeps a bounded amount of them all."""

    def __init__(self, scorer: BatchScorer, schema: Schema) -> None:
        self.scorer, self.schema = scorer, schema
        self.timeline, self.inputs = Timeline(), 0
        self.events: list[Event] = []

    def add(self, path: str, timeline: InputTimeline, events: pa.Table) -> None:
        kept = notable(to_numpy(events["peak_score"]), to_numpy(events["alerts"]), LISTED)
        for cells in events.filter(to_arrow(kept)).to_pylist():
            number = self.scorer.groups.numbers[cells.get("group", "")]
            window = timeline.around(number, cells["start_row"], cells["end_row"])
            place = self.timeline.rows + timeline.timeline.place(cells["peak_row"])
            self.events.append(Event(path, cells, number, place, window))
        self.events = self._notable(LISTED)
        self.timeline.extend(timeline.timeline)
        self.inputs += 1

    def _notable(self, count: int) -> list[Event]:
        events = sorted(self.events, key=lambda event: -event.cells["peak_score"])
        peaks, alerts = (np.array([each.cells[name] for each in events]) for name in ("peak_score", "alerts"))
        return [events[at] for at in np.flatnonzero(notable(peaks, alerts, count))]

    def sensors(self, event: Event) -> list[int]:
        return [self.schema.features.index(name) for name, _ in event.causes]

    def revisit(self, inputs: Inputs) -> None:
        """Read the rows around the leading events. Only now is it known which those are."""
        drawn = self._notable(DRAWN)
        for path in dict.fromkeys(event.path for event in drawn):
            events = [event for event in drawn if event.path == path]
            for event in events:
                event.excerpt = Excerpt(*event.window, len(event.causes) + 1, self.scorer.model.features)
            with (
                inputs.open(path, self.schema) as source,
                closing(inputs.batches("Reporting", path, source)) as batches,
            ):
                history = self.scorer.history()
                for batch in batches:
                    groups = self.scorer.groups.of(batch)[0]
                    watched, columns = history.advance(batch, groups)
                    for event in events:
                        self._copy(watched, groups, columns, event)
                    if len(batch) and batch.rows[-1] >= max(event.window[1] for event in events):
                        break

    def _copy(self, batch: Batch, groups: np.ndarray, columns: np.ndarray, event: Event) -> None:
        start, stop = np.searchsorted(batch.rows, [event.window[0], event.window[1] + 1])
        places = start + np.flatnonzero(groups[start:stop] == event.number)
        if not len(places) or event.excerpt is None:
            return
        batch = batch.take(places)
        detector, sensors = self.scorer.detectors[event.number], self.sensors(event)
        scores = self.scorer.standalone[event.number].evaluate(columns[places], "score", self.scorer.backend)
        event.excerpt.add(batch, np.column_stack([batch.features[:, sensors], scores]))
        for peak in batch.features[batch.rows == event.cells["peak_row"]]:
            shares = np.zeros(len(self.schema.sensors))
            shares[sensors] = [share for _, share in event.causes]
            every = described(self.schema, detector, peak, shares)
            event.readings = [every[sensor] for sensor in sensors]
