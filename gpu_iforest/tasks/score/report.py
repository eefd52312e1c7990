"""What a job puts in its report and its plots. The rows around each trouble are read a second time."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpu_iforest import __version__
from gpu_iforest.errors import InputError
from gpu_iforest.health.events import EVENT_SENSORS
from gpu_iforest.health.incidents import ANOMALY, Page
from gpu_iforest.health.timeline import POINTS, binned, point_type, thinned
from gpu_iforest.pipeline.pace import DAY
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.report import charts
from gpu_iforest.review.readings import NOTABLE_SHARE
from gpu_iforest.review.severity import expectations
from gpu_iforest.tables import STANDARD_STREAM, to_arrow, to_numpy
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.wording import counted

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Run
    from gpu_iforest.tasks.score.summary import Summary

LISTED, LONGEST = 20, 2  # events with the highest peaks, and with the most alerts
DRAWN = 6  # pages or, where there are none, events
TABLE_ROWS = 25  # incidents, groups, inputs or sensors
MARGIN_ROWS, CARD_POINTS = 100, 600
PANELS = 8  # machines in a plot


@dataclass
class Excerpt:
    """Some `features` of one group from `start` to `end`, and a margin on each side.

    Its `points` have those features, the score and the alerts. The samples are what was expected.
    """

    group: int
    features: list[int]
    start: int
    end: int
    margin: int
    title: str = ""
    most: int = CARD_POINTS
    points: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.points = np.empty(0, point_type(len(self.features) + 2, len(self.features)))

    def meets(self, first: Any, last: Any) -> Any:
        return (first <= self.end + self.margin) & (last >= self.start - self.margin)


def _read(run: "Run", excerpts: list[Excerpt]) -> None:
    for block, offset in (
        run.replay(lambda first, last: any(each.meets(first, last) for each in excerpts)) if excerpts else ()
    ):
        spans = dict(block.runs.slices())
        for each in (each for each in excerpts if each.group in spans):
            span, detector = spans[each.group], run.scorer.detectors[each.group]
            at = span.start + np.flatnonzero(
                each.meets(block.times[span] + offset, block.times[span] + offset)
            )
            series = np.vstack([block.measured.T[each.features][:, at], block.scores[at], block.alerts[at]])
            points = binned(
                block.times[at] + offset, series, np.tile(at[:, None], len(each.features)), each.most
            )
            if len(shown := points["sample"][:, 0].astype(np.intp)):
                features = block.features[shown + block.shifts[block.runs.run_at(shown)]].astype(np.float64)
                with np.errstate(all="ignore"):
                    expected = expectations(detector, features)
                expected = (
                    detector.context.readings(block.measured[shown], expected)
                    if detector.context
                    else expected
                )
                points["sample"] = np.where(
                    np.isnan(block.scores[shown, None]), np.nan, expected[:, each.features]
                )
            each.points = thinned(np.concatenate([each.points, points]), each.most)


def _axis(run: "Run") -> charts.TimeAxis:
    clock, scorer = run.watch.clock or Clock.NONE, run.scorer
    return charts.TimeAxis(clock, scorer.row_time, int(scorer.paces.dropout.max()))


def _usual(run: "Run", excerpt: Excerpt) -> np.ndarray:
    detector = run.scorer.detectors[excerpt.group]
    return (detector.context or detector).usual[::2, excerpt.features]


def sensor_plot(run: "Run", sensor: str, group: str | None, axes: Any) -> Any:
    scorer, model = run.scorer, run.scorer.model
    name = Names(scorer.schema.sensors).find(sensor, "plot")
    heard = [each for each, rows in zip(model.detectors, run.watch.tally.total["rows"], strict=True) if rows]
    if group is not None and group not in model.detectors:
        raise InputError(
            f"the model has no {model.by or 'group'} {group!r}; it has {listing(list(model.detectors))}"
        )
    if len(groups := heard if group is None else [group]) > (1 if axes else PANELS):
        raise InputError(f"name one {model.by} to plot, such as group={groups[0]!r}")
    whole = [scorer.schema.sensors.index(name)], -(1 << 61), 1 << 61, 0
    excerpts = [
        Excerpt(scorer.groups.numbers[each], *whole, f"{model.by} {each}" * bool(model.by), POINTS)
        for each in groups
    ]
    _read(run, excerpts)
    panels = [(each.title, _in_period(run, each.points), _usual(run, each)[:, 0]) for each in excerpts]
    return charts.sensor_figure(_axis(run), name + ", a row" * (name in scorer.schema.steps), panels, axes)


def _in_period(run: "Run", points: np.ndarray) -> np.ndarray:
    """Without the few whose clock is wrong, which would squeeze the rest into a line."""
    first, last = run.watch.sight.period
    inside = (points["time"] >= first) & (points["time"] <= last)
    return points[inside] if inside.any() else points


def report_page(run: "Run", summary: "Summary") -> str:
    from gpu_iforest.report.page import filled_page

    watch, scorer, axis = run.watch, run.scorer, _axis(run)
    incidents, events, timeline = (
        watch.incidents.listed(),
        _notable_events(run),
        _in_period(run, watch.timeline),
    )
    period = watch.sight.period if len(timeline) else (0, 0)
    recent = [
        each
        for each in incidents
        if each.is_open
        or each.end >= period[0]
        or any(page.incident is each for page in watch.incidents.pages)
    ]
    excerpts = _excerpts(run, recent, events)
    _read(run, excerpts)
    lanes: dict[str, list[Any]] = {}
    pages: dict[int, list[int]] = {}
    for page in watch.incidents.pages:
        pages.setdefault(id(page.incident), []).append(page.time)
    worst = sorted(recent, key=lambda each: (not each.is_open, -each.severity))
    for each in sorted(worst[: 4 * TABLE_ROWS], key=lambda each: (each.group, not each.sensor, each.sensor)):
        label = f"{each.group}: " * bool(scorer.model.by) + (each.sensor or each.trouble)
        if label in lanes or len(lanes) < TABLE_ROWS:
            lanes.setdefault(label, []).append(
                (each.start, each.end, each.kind == ANOMALY, pages.get(id(each), []))
            )
    with charts.styled():
        overview = (
            charts.overview(axis, period, timeline, scorer.thresholds, list(lanes.values()))
            if len(timeline)
            else None
        )
        cards = [
            {
                "title": each.title,
                "sensors": [scorer.schema.features[feature] for feature in each.features],
                "chart": charts.card(
                    axis,
                    each.points,
                    (each.start, each.end),
                    _usual(run, each),
                    scorer.thresholds[each.group],
                ),
            }
            for each in excerpts
            if len(each.points)
        ]
    listed = [
        {
            "line": watch.wording.line(each),
            "status": "open" if each.is_open else "closed",
            "blind": each.kind != ANOMALY,
            "pages": each.pages,
            "severity": each.severity,
        }
        for each in worst[:TABLE_ROWS]
    ]
    words = {
        "incidents": listed,
        "incident_count": len(recent),
        "open_count": sum(each.is_open for each in recent),
        "lanes": list(lanes),
    }
    return filled_page(
        words
        | {"overview": overview, "cards": cards, "events": events}
        | _heading(run, summary, period)
        | _tables(run, summary)
    )


def _notable_events(run: "Run") -> list[dict[str, Any]]:
    """Those with the highest peaks, and the longest, highest first."""
    events, best = run.watch.events, list[pa.Table]()
    for table in (*events.tables(), events.still_open()):
        table = pa.concat_tables([*best, table])
        peaks, alerts = to_numpy(table["peak_score"]), to_numpy(table["alerts"])
        chosen = np.union1d(
            np.argsort(-peaks, kind="stable")[:LISTED], np.lexsort((-peaks, -alerts))[:LONGEST]
        )
        best = [table.take(to_arrow(chosen[np.argsort(-peaks[chosen], kind="stable")]))]
    found = best[0].to_pylist()
    for event in found:
        named = [
            (event.get(f"span_sensor_{rank}"), event.get(f"span_share_{rank}"))
            for rank in range(1, EVENT_SENSORS + 1)
        ]
        event["causes"] = [
            (name, share)
            for rank, (name, share) in enumerate(named)
            if name and (not rank or share >= NOTABLE_SHARE)
        ]
    return found


def _excerpts(run: "Run", incidents: list[Any], events: list[dict[str, Any]]) -> list[Excerpt]:
    """One for each of the most severe pages or, where there is none, for each of the highest events."""
    scorer, wording, found = run.scorer, run.watch.wording, []

    def add(group: str, sensors: list[str], start: int, end: int, title: str) -> None:
        features = [scorer.schema.features.index(name) for name in sensors if name in scorer.schema.features]
        if features and (number := scorer.groups.numbers.get(group)) is not None:
            margin = max(MARGIN_ROWS * int(scorer.paces.step[number]), (end - start) // 2)
            found.append(Excerpt(number, features[:EVENT_SENSORS], start, end, margin, title))

    pages = wording.together(Page(each.last_page, each, True) for each in incidents if each.sensor)
    for page in sorted(pages, key=lambda page: -max(each.incident.worst for each in page))[:DRAWN]:
        ranked = sorted((each.incident for each in page), key=lambda each: -each.worst)
        add(
            ranked[0].group,
            [each.sensor for each in ranked],
            ranked[0].since,
            ranked[0].last_sign,
            wording.line(ranked[0]),
        )
    for rank, event in enumerate([] if found else events[: DRAWN // 2], 1):
        group, start = event.get("group", ""), event["time"]
        end = start + event["alerts"] * int(scorer.paces.step[scorer.groups.numbers[group]])
        add(
            group,
            [name for name, _ in event["causes"]],
            start,
            end,
            f"Event {rank}, at {wording.moment(start)}",
        )
    return found


def _heading(run: "Run", summary: "Summary", period: tuple[int, int]) -> dict[str, Any]:
    scorer, files, dated = run.scorer, summary.files, run.watch.clock and run.watch.clock.dated and period[1]
    model, method = scorer.model, scorer.detectors[0].settings.method
    forests = f"a {method} forest for each {model.by}" if model.by else f"{method} forest"
    forests += ", fitted on these same rows" * bool(summary.fitted)
    first = next(
        (
            "standard input" if each["input"] == STANDARD_STREAM else Path(each["input"]).name
            for each in files
        ),
        "",
    )
    remarks = [f"Not scored: {file['error']}" for file in summary.with_status("failed")][:TABLE_ROWS]
    remarks += [line for line in summary.gap_lines() if line != "Missing: none."]
    if skipped := len(summary.with_status("skipped")):
        remarks.append(
            f"The counts include {counted(skipped, 'input')} scored earlier; the chart of the score doesn't."
        )
    return {
        "subject": first if len(files) == 1 else counted(len(files), "input"),
        "period": " to ".join(dict.fromkeys(str(np.datetime64(end // DAY, "D")) for end in period))
        if dated
        else "",
        "model": f"{counted(len(scorer.schema.sensors), 'sensor')} · {forests}",
        "threshold": " to ".join(
            dict.fromkeys(f"{edge:.3f}" for edge in np.sort(scorer.thresholds)[[0, -1]])
        ),
        "facts": summary.to_dict(),
        "remarks": remarks,
        "by": model.by,
        "several": len(files) > 1,
        "version": __version__,
    }


def _tables(run: "Run", summary: "Summary") -> dict[str, Any]:
    def worst_first(rows: Any) -> list[tuple[str, int, int]]:
        return sorted(rows, key=lambda row: -row[2] / max(row[1], 1))

    watch, done = run.watch, [file for file in summary.files if file["status"] != "failed"]
    groups = zip(
        run.scorer.model.detectors,
        *(watch.tally.total[name].tolist() for name in ("scored", "alerts")),
        strict=True,
    )
    inputs = ((file["input"], file["rows"], file["alerts"]) for file in done)
    sensors = watch.tally.sensors(watch.events.led)
    alert, missing, outside = (
        np.nan_to_num(to_numpy(sensors[f"{name}_share"])) for name in ("alert", "missing", "outside")
    )
    first = np.lexsort((-alert, -np.maximum(outside, missing).round(2)))[:TABLE_ROWS]
    tables = {"sensors": sensors.take(to_arrow(first)).to_pylist(), "more_sensors": len(sensors) - len(first)}
    return tables | {"groups": worst_first(groups), "inputs": worst_first(inputs), "listed": TABLE_ROWS}
