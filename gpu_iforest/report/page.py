"""Filling the report's template with a job's words, charts and events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from gpu_iforest.atomic import replacing
from gpu_iforest.detectors import Detector
from gpu_iforest.report import charts
from gpu_iforest.report.timeline import Event, Timeline, score_counts
from gpu_iforest.review.readings import Reading, predicted
from gpu_iforest.wording import percent

TEXT_LIMIT = 400  # characters of any one name or message


@dataclass(frozen=True)
class Entry:
    """An event as the page words it."""

    cells: dict[str, Any]
    causes: list[tuple[str, float]]
    readings: list[Reading]
    chart: str | None
    predictions: bool
    at_peak: bool

    def when(self, mark: str) -> str:
        time = re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", self.cells[f"{mark}_time"] or "")  # Parquet's empty digits
        return time or f"row {self.cells[f'{mark}_row']:,}"

    def reading(self, rank: int) -> str:
        """That of the sensor of some rank, from 1, and what was expected in its place."""
        reading, expected = self.readings[rank - 1], self.cells[f"span_expected_{rank}"]
        if self.at_peak or expected is None:
            return f"{reading.shown} at the peak"
        return f"{reading.shown} at its worst, expected {replace(reading, value=expected).shown}"

    @property
    def headline(self) -> str:
        wording = {"in range": "in range, but unusual beside the others"}
        verdicts: dict[str, list[str]] = {}
        for reading in self.readings:
            verdicts.setdefault(wording.get(reading.verdict, reading.verdict), []).append(reading.sensor)
        return "; ".join(f"{' and '.join(names)} {verdict}" for verdict, names in verdicts.items())


def write_page(
    path: str,
    words: dict[str, Any],
    timeline: Timeline,
    events: Sequence[Event],
    marked: int,
    detectors: Sequence[Detector],
    scored: np.ndarray,
) -> None:
    """The first `marked` events are numbered on the timeline. `scored` counts each detector's rows."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_shortened
    )
    environment.filters |= {"count": "{:,}".format, "percent": percent, "whole": "{:.0%}".format}
    environment.filters["range"] = _range
    template = resources.files("gpu_iforest.report").joinpath("template.html").read_text("utf-8")
    with charts.styled():
        entries = [_entry(event, detectors[event.group]) for event in events]
        overview = _overview(timeline, events[:marked], detectors, scored)
    page = environment.from_string(template).render(
        words | overview,
        events=entries,
        cards=any(entry.chart for entry in entries),
        predictions=any(entry.predictions for entry in entries),
        width=timeline.width,
        lane=100 * charts.LANE_INCHES,
        axis=100 * charts.AXIS_INCHES,
    )
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", "backslashreplace")


def _range(ends: tuple[float | None, float | None]) -> str:
    low, high = ends
    return "-" if low is None or high is None else Reading("", low, 0, low, high).usual


def _shortened(value: Any) -> Any:
    """The page's size must not depend on what an input holds. Charts and markup are not text."""
    long = type(value) is str and len(value) > TEXT_LIMIT
    return value[:TEXT_LIMIT] + "…" if long else value


def _overview(
    timeline: Timeline, marked: Sequence[Event], detectors: Sequence[Detector], scored: np.ndarray
) -> dict[str, str | None]:
    if not len(timeline.points):
        return {"scores": None, "distribution": None}
    thresholds = np.array([detector.threshold for detector in detectors])[scored > 0]
    marks = [
        (rank, event.place, event.cells["peak_score"])
        for rank, event in enumerate(marked, 1)
        if event.place is not None
    ]
    reference = scored @ np.array([score_counts(each.calibration.scores) for each in detectors])
    return {
        "scores": charts.score_chart(timeline, thresholds, marks),
        "distribution": charts.distribution_chart(timeline.counts, reference, thresholds),
    }


def _entry(event: Event, detector: Detector) -> Entry:
    chart, expected, cells = None, None, event.cells
    if event.excerpt is not None and event.readings:
        samples, context = event.excerpt.samples, detector.context
        if context:
            expected = context.readings(samples, detector.usual[1])[:, event.sensors]
        else:
            expected = predicted(detector, samples, event.sensors)
        span, usual = (cells["start_row"], cells["end_row"]), (context or detector).usual[::2, event.sensors]
        chart = charts.event_chart(event.excerpt, span, usual, expected, detector.threshold)
    return Entry(cells, event.causes, event.readings, chart, expected is not None, bool(detector.context))
