"""Writing a report's page. This is the one module of the jobs that needs the `report` extra."""

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from gpu_iforest import __version__
from gpu_iforest.atomic import replacing
from gpu_iforest.jobs.health.findings import SensorFinding
from gpu_iforest.jobs.score.report import DRAWN, Event, Report
from gpu_iforest.jobs.score.summary import SHOWN_FINDINGS, Summary
from gpu_iforest.report import charts
from gpu_iforest.report.timeline import score_counts
from gpu_iforest.review.readings import Reading, predicted
from gpu_iforest.tables import STANDARD_STREAM
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted, percent

STALE_SHARE = 0.1  # flagged beyond what was expected, from which the reference is in doubt
STALE_ALERTS = 10
LISTED = 25  # groups or inputs
TEXT_LIMIT = 400  # characters of any one name or message


@dataclass(frozen=True)
class Entry:
    """An event as the page words it."""

    cells: dict[str, Any]
    causes: list[tuple[str, float]]
    readings: list[Reading]
    chart: str | None
    predictions: bool

    def when(self, mark: str) -> str:
        time = re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", self.cells[f"{mark}_time"] or "")  # Parquet's empty digits
        return time or f"row {self.cells[f'{mark}_row']:,}"

    @property
    def headline(self) -> str:
        wording = {"in range": "in range, but unusual beside the others"}
        verdicts: dict[str, list[str]] = {}
        for reading in self.readings:
            verdicts.setdefault(wording.get(reading.verdict, reading.verdict), []).append(reading.sensor)
        return "; ".join(f"{' and '.join(names)} {verdict}" for verdict, names in verdicts.items())


def write_page(path: str, report: Report, summary: Summary) -> None:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_shortened
    )
    environment.filters |= {"count": "{:,}".format, "percent": percent, "whole": "{:.0%}".format}
    template = resources.files("gpu_iforest.report").joinpath("template.html").read_text("utf-8")
    with charts.styled():
        contents = _heading(report, summary) | _verdicts(report, summary) | _tables(summary)
        page = environment.from_string(template).render(contents | _charts(report, summary))
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", "backslashreplace")


def _shortened(value: Any) -> Any:
    """The page's size must not depend on what an input holds. Charts and markup are not text."""
    long = type(value) is str and len(value) > TEXT_LIMIT
    return value[:TEXT_LIMIT] + "…" if long else value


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
        total.alerts > (summary.judge.expected + STALE_SHARE) * total.scored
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
    return {"groups": worst_first(groups), "inputs": worst_first(inputs), "listed": LISTED}


def _charts(report: Report, summary: Summary) -> dict[str, Any]:
    scorer, timeline, scored = report.scorer, report.timeline, summary.total.scored
    entries = [_entry(report, event) for event in report.events]
    contents: dict[str, Any] = {
        "events": entries,
        "cards": any(entry.chart for entry in entries),
        "predictions": any(entry.predictions for entry in entries),
        "width": timeline.width,
        "lane": 100 * charts.LANE_INCHES,
        "axis": 100 * charts.AXIS_INCHES,
        "scores": None,
        "distribution": None,
    }
    if len(timeline.points):
        thresholds, ranked = scorer.thresholds[scored > 0], enumerate(report.events[:DRAWN], 1)
        marks = [(rank, event.place, event.cells["peak_score"]) for rank, event in ranked]
        reference = scored @ np.array([score_counts(each.calibration.scores) for each in scorer.detectors])
        contents["scores"] = charts.score_chart(timeline, thresholds, marks)
        contents["distribution"] = charts.distribution_chart(timeline.counts, reference, thresholds)
    return contents


def _entry(report: Report, event: Event) -> Entry:
    chart, expected, cells = None, None, event.cells
    if event.excerpt is not None and event.readings:
        detector, sensors = report.scorer.detectors[event.number], report.sensors(event)
        expected = predicted(detector, event.excerpt.samples, sensors)
        span, usual = (cells["start_row"], cells["end_row"]), detector.usual[::2, sensors]
        chart = charts.event_chart(event.excerpt, span, usual, expected, detector.threshold)
    return Entry(cells, event.causes, event.readings, chart, expected is not None)
