"""What a job puts in its report: gathered while it scores, and completed by a second read."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest import __version__, extras
from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.events import notable
from gpu_iforest.jobs.health.findings import SensorFinding
from gpu_iforest.jobs.health.top_sensors import EVENT_SENSORS, SENSOR, SHARE
from gpu_iforest.jobs.history import GroupedBatch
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
TABLE_ROWS = 25  # groups or inputs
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

    def add(self, scored: ScoredBatch) -> None:
        self.scores.add(scored.batch, scored.scores, scored.alerts)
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


class Report:
    """Takes each scored input, and keeps a bounded amount of them all."""

    def __init__(self, scorer: BatchScorer) -> None:
        self.scorer, self.schema = scorer, scorer.schema
        self.timeline, self.inputs = Timeline(), 0
        self.events: list[Event] = []

    def add(self, path: str, timeline: InputTimeline, events: pa.Table) -> None:
        kept = notable(to_numpy(events["peak_score"]), to_numpy(events["alerts"]), LISTED)
        for cells in events.filter(to_arrow(kept)).to_pylist():
            group = self.scorer.groups.numbers[cells.get("group", "")]
            span = timeline.around(group, cells["start_row"], cells["end_row"])
            place = self.timeline.rows + timeline.scores.place(cells["peak_row"])
            self.events.append(Event(path, cells, _causes(cells), group, place, span))
        self.events = self._notable(LISTED)
        self.timeline.extend(timeline.scores)
        self.inputs += 1

    def _notable(self, count: int) -> list[Event]:
        events = sorted(self.events, key=lambda event: -event.cells["peak_score"])
        peaks, alerts = (np.array([each.cells[name] for each in events]) for name in ("peak_score", "alerts"))
        return [events[at] for at in np.flatnonzero(notable(peaks, alerts, count))]

    def read_excerpts(self, inputs: Inputs) -> None:
        """Read the rows around the leading events. Only now is it known which those are."""
        drawn = self._notable(DRAWN)
        for path in dict.fromkeys(event.path for event in drawn):
            events = [event for event in drawn if event.path == path]
            for event in events:
                event.excerpt = Excerpt(*event.span, len(event.causes) + 1, self.scorer.model.features)
            with inputs.read("Reporting", path, self.schema) as (_, batches):
                for rows in map(self.scorer.history().advance, batches):
                    for event in events:
                        self._copy(rows, event)
                    if len(rows.batch) and rows.batch.rows[-1] >= max(event.span[1] for event in events):
                        break

    def _copy(self, rows: GroupedBatch, event: Event) -> None:
        start, stop = np.searchsorted(rows.batch.rows, [event.span[0], event.span[1] + 1])
        places = start + np.flatnonzero(rows.groups[start:stop] == event.group)
        if not len(places) or event.excerpt is None:
            return
        batch, detector = rows.batch.take(places), self.scorer.detectors[event.group]
        sensors = event.sensors = [self.schema.features.index(name) for name, _ in event.causes]
        scores = detector.alone.evaluate(rows.standalone(places), "score", self.scorer.backend)
        event.excerpt.add(batch, np.column_stack([batch.features[:, sensors], scores]))
        for peak in batch.features[batch.rows == event.cells["peak_row"]]:
            shares = np.zeros(len(self.schema.sensors))
            shares[sensors] = [share for _, share in event.causes]
            every = described(self.schema, detector, peak, shares)
            event.readings = [every[sensor] for sensor in sensors]

    def write(self, path: str, summary: Summary) -> None:
        from gpu_iforest.report.page import write_page  # needs the `report` extra

        words = _heading(self, summary) | _verdicts(self, summary) | _tables(summary)
        write_page(
            path, words, self.timeline, self.events, DRAWN, self.scorer.detectors, summary.total.scored
        )


def _causes(cells: dict[str, Any]) -> list[tuple[str, float]]:
    """An event's top sensor, and the others that have a notable share."""
    named = [
        (cells.get(SENSOR.format(at)), cells.get(SHARE.format(at))) for at in range(1, EVENT_SENSORS + 1)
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
    return {"groups": worst_first(groups), "inputs": worst_first(inputs), "listed": TABLE_ROWS}
