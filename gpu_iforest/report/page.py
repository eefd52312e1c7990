"""What a job puts in its report and its plots. The rows around each trouble are read a second time."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pyarrow as pa

from gpu_iforest import __version__
from gpu_iforest.errors import InputError
from gpu_iforest.health.attribution import expectations
from gpu_iforest.health.events import EVENT_SENSORS
from gpu_iforest.health.incidents import ANOMALY, Incident, Page
from gpu_iforest.health.timeline import POINTS, binned, point_type, thinned
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored
from gpu_iforest.report import charts
from gpu_iforest.review.readings import NOTABLE_SHARE, Reading
from gpu_iforest.tables import STANDARD_STREAM, to_arrow, to_numpy
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.ticks import DAY
from gpu_iforest.wording import counted, percent

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.result import Summary
    from gpu_iforest.tasks.score.run import Job

LISTED, LONGEST = 20, 2  # events with the highest peaks, and with the most alerts
DRAWN = 6  # pages or, where there are none, events
TABLE_ROWS = 25  # incidents, groups, inputs or sensors
MARGIN_ROWS, CARD_POINTS = 100, 600
PANELS = 8  # machines in a plot
TEXT_LIMIT = 400  # characters of any one name or message


@dataclass
class Excerpt:
    """Some `sensors` of one group from `start` to `end`, and a margin on each side.

    Its `points` have those sensors, the score and the alerts. The samples are what was expected.
    """

    job: "Job"
    group: str
    sensors: list[str]
    title: str
    start: int = -(1 << 60)
    end: int = 1 << 60
    most: int = CARD_POINTS

    def __post_init__(self) -> None:
        scorer = self.job.scorer
        self._number = scorer.groups.numbers[self.group]
        self._features = [scorer.schema.features.index(name) for name in self.sensors]
        self._margin = max(MARGIN_ROWS * int(scorer.paces.step[self._number]), (self.end - self.start) // 2)
        self.detector = scorer.detectors[self._number]
        self.usual = (self.detector.context or self.detector).usual[::2, self._features]
        self.points = np.empty(0, point_type(len(self.sensors) + 2, len(self.sensors)))

    def meets(self, first: Any, last: Any) -> Any:
        return (first <= self.end + self._margin) & (last >= self.start - self._margin)

    def add(self, block: Scored, times: np.ndarray) -> None:
        span = dict(block.runs.slices()).get(self._number, slice(0, 0))
        if not len(at := span.start + np.flatnonzero(self.meets(times[span], times[span]))):
            return
        series = np.vstack([block.measured.T[self._features][:, at], block.scores[at], block.alerts[at]])
        points = binned(times[at], series, np.tile(at[:, None], len(self.sensors)), self.most)
        shown = points["sample"][:, 0].astype(np.intp)
        features = block.features[shown + block.shifts[block.runs.run_at(shown)]].astype(np.float64)
        expected = expectations(self.detector, features, block.measured[shown])
        points["sample"] = np.where(np.isnan(block.scores[shown, None]), np.nan, expected[:, self._features])
        self.points = thinned(np.concatenate([self.points, points]), self.most)

    def chart(self) -> str:
        span = self.start, self.end
        return charts.card(_axis(self.job), self.points, span, self.usual, self.detector.threshold)


def _read(job: "Job", excerpts: list[Excerpt]) -> None:
    if excerpts:
        for block, offset in job.replay(lambda *span: any(each.meets(*span) for each in excerpts)):
            for each in excerpts:
                each.add(block, block.times + offset)


def _axis(job: "Job") -> charts.TimeAxis:
    clock, scorer = job.watch.clock or Clock.NONE, job.scorer
    return charts.TimeAxis(clock, scorer.row_time, int(scorer.paces.dropout.max()))


def _in_period(job: "Job", points: np.ndarray) -> np.ndarray:
    """Without the few whose clock is wrong, which would squeeze the rest into a line."""
    first, last = job.watch.sight.period
    inside = (points["time"] >= first) & (points["time"] <= last)
    return points[inside] if inside.any() else points


def sensor_plot(job: "Job", sensor: str, group: str | None, axes: Any) -> Any:
    schema, by, known = job.scorer.schema, job.model.by or "group", list(job.model.detectors)
    name = Names(schema.sensors).find(sensor, "plot")
    if group is not None and group not in known:
        raise InputError(f"the model has no {by} {group!r}; it has {listing(known)}")
    heard = [each for each, rows in zip(known, job.watch.tally.total["rows"], strict=True) if rows]
    if len(groups := heard if group is None else [group]) > (1 if axes else PANELS):
        raise InputError(f"name one {by} to plot, such as group={groups[0]!r}")
    excerpts = [Excerpt(job, each, [name], each and f"{by} {each}", most=POINTS) for each in groups]
    _read(job, excerpts)
    panels = [(each.title, _in_period(job, each.points), each.usual[:, 0]) for each in excerpts]
    return charts.sensor_figure(_axis(job), name + ", a row" * (name in schema.steps), panels, axes)


def report_page(job: "Job", summary: "Summary") -> str:
    watch, events, timeline = job.watch, _notable_events(job), _in_period(job, job.watch.timeline)
    period, pages = watch.sight.period if len(timeline) else (0, 0), defaultdict[int, list[int]](list)
    for page in watch.incidents.pages:
        pages[id(page.incident)].append(page.time)
    listed = watch.incidents.listed()
    recent = [each for each in listed if each.is_open or each.end >= period[0] or id(each) in pages]
    _read(job, excerpts := _excerpts(job, recent, events))
    recent.sort(key=lambda each: (not each.is_open, -each.severity))
    lanes: dict[str, list[Any]] = {}
    for each in sorted(recent[: 4 * TABLE_ROWS], key=lambda each: (each.group, not each.sensor, each.sensor)):
        label = f"{each.group}: " * bool(job.model.by) + (each.sensor or each.trouble)
        if label in lanes or len(lanes) < TABLE_ROWS:
            lanes.setdefault(label, []).append((each.start, each.end, each.kind == ANOMALY, pages[id(each)]))
    words = _heading(job, summary, period) | _tables(job, summary)
    words |= {"incidents": recent, "events": events, "lanes": lanes, "line_of": watch.wording.line}
    words |= {name: 100 * getattr(charts, f"{name.upper()}_INCHES") for name in ("bar", "lane", "axis")}
    with charts.styled():
        chart = len(timeline) and charts.overview(_axis(job), period, timeline, job.scorer.thresholds, lanes)
        return _template().render(words, overview=chart, cards=[one for one in excerpts if len(one.points)])


def _notable_events(job: "Job") -> list[dict[str, Any]]:
    """Those with the highest peaks, and the longest, highest first. Each has its notable `causes`."""
    events, best = job.watch.events, list[pa.Table]()
    for table in (*events.tables(), events.still_open()):
        table = pa.concat_tables([*best, table])
        peaks, alerts = to_numpy(table["peak_score"]), to_numpy(table["alerts"])
        chosen = np.union1d(np.lexsort([-peaks])[:LISTED], np.lexsort([-peaks, -alerts])[:LONGEST])
        best = [table.take(to_arrow(chosen[np.lexsort([-peaks[chosen]])]))]
    for event in (found := best[0].to_pylist()):
        ranks = [rank for rank in range(1, EVENT_SENSORS + 1) if event.get(f"span_sensor_{rank}")]
        named = [(event[f"span_sensor_{rank}"], event[f"span_share_{rank}"]) for rank in ranks]
        event["causes"] = dict(named[:1] + [pair for pair in named[1:] if pair[1] >= NOTABLE_SHARE])
    return found


def _excerpts(job: "Job", incidents: list[Incident], events: list[dict[str, Any]]) -> list[Excerpt]:
    """One for each of the most severe pages or, where there is none, for each of the highest events."""
    scorer, wording, found = job.scorer, job.watch.wording, []

    def add(group: str, sensors: Any, *title_and_span: Any) -> None:
        drawn = [name for name in sensors if name in scorer.schema.features][:EVENT_SENSORS]
        if drawn and group in scorer.groups.numbers:
            found.append(Excerpt(job, group, drawn, *title_and_span))

    pages = wording.together(Page(each.last_page, each, True) for each in incidents if each.sensor)
    ranked = [sorted((each.incident for each in page), key=lambda each: -each.worst) for page in pages]
    for page in sorted(ranked, key=lambda page: -page[0].worst)[:DRAWN]:
        worst = page[0]
        add(worst.group, [each.sensor for each in page], wording.line(worst), worst.since, worst.last_sign)
    for rank, event in enumerate([] if found else events[: DRAWN // 2], 1):
        group, start = event.get("group", ""), event["time"]
        end = start + event["alerts"] * int(scorer.paces.step[scorer.groups.numbers[group]])
        add(group, event["causes"], f"Event {rank}, at {wording.moment(start)}", start, end)
    return found


def _heading(job: "Job", summary: "Summary", period: tuple[int, int]) -> dict[str, Any]:
    scorer, by, files = job.scorer, job.model.by, [file["input"] for file in summary.files]
    method = scorer.detectors[0].settings.method
    forests = f"a {method} forest for each {by}" if by else f"{method} forest"
    forests += ", fitted on these same rows" * bool(summary.fitted)
    subject = Path(files[0]).name if len(files) == 1 else counted(len(files), "input")
    days = [str(np.datetime64(end // DAY, "D")) for end in period if _axis(job).clock.dated and period[1]]
    edges = f"{scorer.thresholds.min():.3f}", f"{scorer.thresholds.max():.3f}"
    remarks = [f"Not scored: {file['error']}" for file in summary.with_status("failed")][:TABLE_ROWS]
    remarks += [line for line in summary.gap_lines() if line != "Missing: none."]
    if skipped := len(summary.with_status("skipped")):
        earlier = counted(skipped, "input")
        remarks.append(f"The counts include {earlier} scored earlier; the chart of the score doesn't.")
    return {
        "subject": "standard input" if files == [STANDARD_STREAM] else subject,
        "period": " to ".join(dict.fromkeys(days)),
        "model": f"{counted(len(scorer.schema.sensors), 'sensor')} · {forests}",
        "threshold": " to ".join(dict.fromkeys(edges)),
        "facts": summary.to_dict(),
        "remarks": remarks,
        "by": by,
    }


def _tables(job: "Job", summary: "Summary") -> dict[str, Any]:
    def worst_first(rows: Any) -> list[tuple[str, int, int]]:
        return sorted(rows, key=lambda row: -row[2] / max(row[1], 1))

    (sensors,), total = job.tables("sensors"), job.watch.tally.total
    groups = zip(job.model.detectors, total["scored"].tolist(), total["alerts"].tolist(), strict=True)
    inputs = ((file["input"], file["rows"], file["alerts"]) for file in summary.files if "rows" in file)
    shares = (np.nan_to_num(to_numpy(sensors[f"{name}_share"])) for name in ("alert", "missing", "outside"))
    alert, missing, outside = shares
    first = np.lexsort((-alert, -np.maximum(outside, missing).round(2)))[:TABLE_ROWS]
    tables = {"sensors": sensors.take(to_arrow(first)).to_pylist(), "more_sensors": len(sensors) - len(first)}
    return tables | {"groups": worst_first(groups), "inputs": worst_first(inputs)}


def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("gpu_iforest", "report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_cut
    )
    environment.filters |= {"count": "{:,}".format, "percent": percent, "range": _range, "when": _when}
    return environment.get_template("template.html", globals={"version": __version__, "listed": TABLE_ROWS})


def _when(event: dict[str, Any], mark: str) -> str:
    time = re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", event[f"{mark}_time"] or "")  # Parquet's empty digits
    return time or f"row {event[f'{mark}_row']:,}"


def _range(ends: tuple[float | None, float | None]) -> str:
    low, high = ends
    return "-" if low is None or high is None else Reading("", low, 0, low, high).usual


def _cut(value: Any) -> Any:
    """The page's size must not depend on what an input holds. Charts and markup are not text."""
    long = type(value) is str and len(value) > TEXT_LIMIT
    return value[:TEXT_LIMIT] + "…" if long else value
