"""What a job puts in its report: gathered while it scores, and completed by a second read."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest import __version__, extras
from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.events import notable
from gpu_iforest.jobs.health.findings import SensorFinding
from gpu_iforest.jobs.health.sensors import sensor_table
from gpu_iforest.jobs.health.top_sensors import EVENT_SENSORS
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.schema import described
from gpu_iforest.jobs.score.summary import SHOWN_FINDINGS, Summary
from gpu_iforest.report.timeline import Event, Excerpt, Timeline
from gpu_iforest.review.readings import NOTABLE_SHARE
from gpu_iforest.tables import STANDARD_STREAM, to_arrow, to_numpy
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted

LISTED, DRAWN = 20, 8  # events with the highest peaks; the longest ones are added to these
STALE_SHARE = 0.1  # flagged beyond what was expected, from which the reference is in doubt
STALE_ALERTS = 10
TABLE_ROWS = 25  # groups, inputs or sensors
CONTEXT_ROWS = 100  # of an event's own group, at least, on each side


def require_report(path: str) -> None:
    """Refuse now what would fail after the work."""
    for module in ("matplotlib", "jinja2"):
        extras.require(module, "report")
    if path == STANDARD_STREAM or not path.lower().endswith((".html", ".htm")):
        raise InputError(f"--report names the page to write, such as report.html; got {path}")


class InputTimeline:
    """One input's scores over time, and the rows between which each group lies."""

    def __init__(self, groups: int) -> None:
        self.scores = Timeline()
        self._first, self._last, self._rows = np.zeros((3, groups), np.int64)
        self._name = ""

    def add(self, scored: ScoredBatch) -> None:
        self.scores.add(scored.batch, scored.scores, scored.alerts)
        runs, self._name = scored.runs, scored.batch.source.name
        rows, at = runs.gathered(scored.batch.rows), runs.groups
        self._first[at] = np.where(self._rows[at], self._first[at], rows[runs.bounds[:-1]])
        self._last[at] = rows[runs.bounds[1:] - 1]
        self._rows[at] += runs.sizes

    def extend(self, later: "InputTimeline") -> None:
        """Add the part of the input that comes next."""
        self.scores.extend(later.scores)
        self._first = np.where(self._rows, self._first, later._first)
        self._last = np.where(later._rows, later._last, self._last)
        self._rows, self._name = self._rows + later._rows, later._name or self._name

    def holds(self, group: int, event: dict[str, Any]) -> bool:
        """Whether a row of the events table lies in this input, and didn't begin in an earlier one."""
        rows = [
            self._first[group],
            event["start_row"],
            event["peak_row"],
            event["end_row"],
            self._last[group],
        ]
        return event["file"] == self._name and rows == sorted(rows) and len(self.scores.points) > 0

    def around(self, group: int, start: int, end: int) -> tuple[int, int]:
        """The first and last row to draw for an event. A fleet's groups may take turns, row by row."""
        first, last = int(self._first[group]), int(self._last[group])
        margin = max(CONTEXT_ROWS * (last - first + 1) // int(self._rows[group]), end - start)
        return max(first, start - margin), min(last, end + margin)


class Report:
    """Takes each scored input, and keeps a bounded amount of them all."""

    def __init__(self, scorer: BatchScorer) -> None:
        self.scorer, self.schema = scorer, scorer.schema
        self.timeline, self.inputs = Timeline(), 0
        self.events: list[Event] = []

    def add(self, path: str, timeline: InputTimeline, tables: Iterable[pa.Table]) -> None:
        """An input's `tables` of events. One that began in an earlier input is listed, but not drawn."""
        for events in tables:
            kept = notable(to_numpy(events["peak_score"]), to_numpy(events["alerts"]), LISTED)
            for cells in events.filter(to_arrow(kept)).to_pylist():
                group = self.scorer.groups.numbers[cells.get("group", "")]
                event = Event(path, cells, _causes(cells), group)
                if timeline.holds(group, cells):
                    event.span = timeline.around(group, cells["start_row"], cells["end_row"])
                    event.place = self.timeline.rows + timeline.scores.place(cells["peak_row"])
                self.events.append(event)
            self.events = self._notable(LISTED)
        self.timeline.extend(timeline.scores)
        self.inputs += 1

    def _notable(self, count: int) -> list[Event]:
        events = sorted(self.events, key=lambda event: -event.cells["peak_score"])
        peaks, alerts = (np.array([each.cells[name] for each in events]) for name in ("peak_score", "alerts"))
        return [events[at] for at in np.flatnonzero(notable(peaks, alerts, count))]

    def read_excerpts(self, inputs: Inputs) -> None:
        """Read the rows around the leading events. Only now is it known which those are."""
        drawn = [(event, event.span) for event in self._notable(DRAWN) if event.span and event.causes]
        for path in dict.fromkeys(event.path for event, _ in drawn):
            events = [(event, span) for event, span in drawn if event.path == path]
            for event, span in events:
                event.excerpt = Excerpt(*span, len(event.causes) + 1, self.scorer.model.features)
            with inputs.read("Reporting", path, self.schema) as (_, batches):
                for rows in self.scorer.history().through(batches):
                    first, last = rows.batch.rows[[0, -1]] if len(rows.batch) else (0, 0)
                    if met := [event for event, span in events if span[0] <= last and first <= span[1]]:
                        scored = self.scorer.score(rows)
                        for event in met:
                            self._copy(scored, event)
                    if last >= max(span[1] for _, span in events):
                        break

    def _copy(self, scored: ScoredBatch, event: Event) -> None:
        assert event.excerpt is not None
        start, stop = np.searchsorted(scored.batch.rows, [event.excerpt.first, event.excerpt.last + 1])
        places = start + np.flatnonzero(scored.groups[start:stop] == event.group)
        if not len(places):
            return
        batch = replace(scored.batch, features=scored.measured).take(places)
        detector = self.scorer.detectors[event.group]
        sensors = event.sensors = [self.schema.features.index(name) for name, _ in event.causes]
        event.excerpt.add(batch, np.column_stack([batch.features[:, sensors], scored.scores[places]]))
        for row in batch.features[batch.rows == event.cells["peak_row"]].astype(np.float64):
            shares = np.zeros(len(self.schema.sensors))
            shares[sensors] = [share for _, share in event.causes]
            for rank, sensor in enumerate(sensors, 1):
                # A state has no worst reading, and a context is known for the peak alone.
                if (worst := event.cells[f"span_reading_{rank}"]) is not None and not detector.context:
                    row[sensor] = worst
            every = described(self.schema, detector, row, shares)
            event.readings = [
                replace(every[sensor], view=event.cells.get(f"span_view_{rank}"))
                for rank, sensor in enumerate(sensors, 1)
            ]

    def write(self, path: str, summary: Summary) -> None:
        from gpu_iforest.report.page import write_page  # needs the `report` extra

        words = _heading(self, summary) | _verdicts(self, summary) | _tables(summary)
        write_page(
            path, words, self.timeline, self.events, DRAWN, self.scorer.detectors, summary.total.scored
        )


def _causes(cells: dict[str, Any]) -> list[tuple[str, float]]:
    """The sensor that leads an event's whole span, and the others that have a notable share."""
    named = [
        (cells.get(f"span_sensor_{at}"), cells.get(f"span_share_{at}")) for at in range(1, EVENT_SENSORS + 1)
    ]
    found = [(name, share) for name, share in named if name is not None and share is not None]
    return found[:1] + [(name, share) for name, share in found[1:] if share >= NOTABLE_SHARE]


def _heading(report: Report, summary: Summary) -> dict[str, Any]:
    scorer, files, times = report.scorer, summary.files, report.timeline.points["time"]
    model, settings = scorer.model, scorer.detectors[0].settings
    forests = f"a {settings.method} forest for each {model.by}" if model.by else f"{settings.method} forest"
    fitted = ", fitted on these same rows" if summary.fitted else ""
    first = "standard input" if files[0]["input"] == STANDARD_STREAM else Path(files[0]["input"]).name
    days = np.unique(times[~np.isnat(times)].astype("datetime64[D]")).astype(str).tolist()
    return {
        "subject": first if len(files) == 1 else counted(len(files), "input"),
        "period": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        "model": f"{counted(model.features, 'sensor')} · {forests}{fitted}",
        "threshold": " to ".join(
            dict.fromkeys(f"{edge:.3f}" for edge in np.sort(scorer.thresholds)[[0, -1]])
        ),
        "facts": summary.to_dict(),
        "by": model.by,
        "several": len(files) > 1,
        "version": __version__,
    }


def _verdicts(report: Report, summary: Summary) -> dict[str, Any]:
    total, model, several = summary.total, report.scorer.model, len(summary.files) > 1
    stale = (total.alerts >= STALE_ALERTS) & (
        total.alerts > (summary.rules.expected + STALE_SHARE) * total.scored
    )
    names = [name for name, doubtful in zip(model.detectors, stale, strict=True) if doubtful]
    findings = [f"Not scored: {file['error']}" for file in summary.with_status("failed")]
    findings += [
        f"{each.file}: {each.message}." if several else f"{each.message[0].upper()}{each.message[1:]}."
        for each in summary.findings
    ]
    if len(findings) > SHOWN_FINDINGS:
        findings[SHOWN_FINDINGS:] = [f"And {len(findings) - SHOWN_FINDINGS:,} more."]
    remarks = [line for line in summary.gap_lines() if line != "Missing: none."]
    if undrawn := len(summary.files) - len(summary.with_status("failed")) - report.inputs:
        remarks.append(
            f"The counts include {counted(undrawn, 'input')} scored earlier; the charts and events don't."
        )
    where = f" in {model.by} {listing(names, 5)}" if model.by else ""
    led = [each for each in summary.findings if isinstance(each, SensorFinding)]
    rounded = listing(list(dict.fromkeys(each.sensor for each in led if each.rounding)), 5)
    stale_note = {"stale": bool(names), "stale_where": where, "rounded": rounded}
    return stale_note | {"findings": findings, "remarks": remarks}


def _tables(summary: Summary) -> dict[str, Any]:
    def worst_first(rows: Any) -> list[tuple[str, int, int]]:
        return sorted(rows, key=lambda row: -row[2] / max(row[1], 1))

    total, done = summary.total, [file for file in summary.files if file["status"] != "failed"]
    groups = zip(summary.scorer.model.detectors, total.scored.tolist(), total.alerts.tolist(), strict=True)
    inputs = ((file["input"], file["rows"], file["alerts"]) for file in done)
    sensors = sensor_table(total, summary.scorer)
    alert, missing, outside = (
        np.nan_to_num(to_numpy(sensors[f"{name}_share"])) for name in ("alert", "missing", "outside")
    )
    first = np.lexsort((-alert, -np.maximum(outside, missing).round(2)))[:TABLE_ROWS]
    tables = {"sensors": sensors.take(to_arrow(first)).to_pylist(), "more_sensors": len(sensors) - len(first)}
    return tables | {"groups": worst_first(groups), "inputs": worst_first(inputs), "listed": TABLE_ROWS}
