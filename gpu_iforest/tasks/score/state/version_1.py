"""Bringing a state of format 1 up to date. It has no incidents, and of its rows only the last times."""

from typing import Any

import numpy as np

from gpu_iforest.health.attribution import attributed
from gpu_iforest.health.events import GOLDEN, alert_type
from gpu_iforest.health.silence import SPAN, SPELL
from gpu_iforest.health.watch import Watch
from gpu_iforest.pipeline.pace import DAY, NO_TIME, SECOND, YEAR, steps_of
from gpu_iforest.review.severity import has_forecast
from gpu_iforest.tasks.score.state.file import Arrays
from gpu_iforest.tasks.score.state.seen import CLOCK_SET, owner_of
from gpu_iforest.tasks.score.state.trackers import layout_of, packed, unpacked


def upgraded(
    facts: dict[str, Any], parts: dict[str, Arrays], watch: Watch
) -> tuple[dict[str, Any], dict[str, Arrays]]:
    last, names = parts["groups"]["last"], facts["model"]["groups"]
    # A wrong clock could carry a group's last time years ahead, and all its later rows were then left out.
    if facts["fed"] and np.fmin.reduce(last) < facts["fed"] * SECOND + DAY:
        last = np.where(last > facts["fed"] * SECOND + DAY, np.fmin.reduce(last), last)
    timed = np.flatnonzero(~np.isnan(last))
    clocks = np.full(len(last), NO_TIME)
    clocks[timed] = last[timed]
    spans = np.array([(0, group, clocks[group] - YEAR, clocks[group], 1 << 40, 0) for group in timed], SPAN)
    scored = np.array([(0, owner_of(names[at]), CLOCK_SET, clocks[at], 0, 0) for at in timed], SPAN)
    step, events = int(np.median(watch.scorer.paces.step)), parts["events"]
    alerts, files = _alerts(events, watch, facts["model"] == layout_of(watch.scorer))
    passed = events["latest" if events["timed"] else "passed"]
    return facts | {
        "clock": "local" if len(timed) else None,
        "rows_before": 0,
        "incidents": [],
        "event_files": files,
        "timed_events": bool(events["timed"]),
    }, {
        "past": packed(
            _past(parts.get("history", {}), parts["groups"]["streak"], len(facts["model"]["features"]), step)
        ),
        "groups": {"clocks": clocks, "scored": clocks, "passed": passed},
        "tables": {"spans": spans, "spells": _spells(parts["silences"], clocks, step), "alerts": alerts},
        "seen": {"stretches": scored},
    }


def _past(history: Arrays, streaks: np.ndarray, features: int, step: int) -> dict[str, dict[int, np.ndarray]]:
    """Its tails were of several lengths, and some kinds of forest had none."""
    rows, ticks, gaps, levels, holes = (
        unpacked(history, kind) for kind in ("readings", "ticks", "gaps", "levels", "holes")
    )
    past: dict[str, dict[int, np.ndarray]] = {
        kind: {} for kind in ("features", "ticks", "skipped", "meters", "values")
    }
    for group in rows.keys() | ticks.keys():
        own, times = rows.get(group, np.empty((0, features))), ticks.get(group, np.empty(0, np.int64))
        length = max(len(own), len(times))
        past["features"][group], past["ticks"][group] = (
            _padded(own, length, np.nan),
            _padded(times, length, NO_TIME),
        )
        past["skipped"][group] = _padded(
            _padded(gaps.get(group, np.empty(0, bool)), len(own), False), length, True
        )
    for group, own in levels.items():
        steps = _padded(steps_of(ticks.get(group, np.empty(0, np.int64))), len(own), NO_TIME)
        after_hole = _padded(holes.get(group, np.empty(0, bool)), len(own), False)
        past["meters"][group] = np.column_stack(
            [own, np.where(steps == NO_TIME, np.nan, steps / step), after_hole]
        )
    return past | {"failed": unpacked(history, "settle"), "streak": dict(enumerate(streaks[:, None]))}


def _padded(values: np.ndarray, length: int, fill: Any) -> np.ndarray:
    """The last `length` rows, with `fill` in front if there are fewer."""
    front = np.full((max(length - len(values), 0), *values.shape[1:]), fill, values.dtype)
    return np.concatenate([front, values[max(len(values) - length, 0) :]])


def _spells(silences: Arrays, clocks: np.ndarray, step: int) -> np.ndarray:
    group, feature = np.nonzero(silences["current"] * (clocks != NO_TIME)[:, None])
    found, readings = np.zeros(len(group), SPELL), silences["last"][group, feature]
    found["group"], found["channel"] = group, feature + silences["last"].shape[1] * ~np.isnan(readings)
    found["start"], found["opened"], found["reading"] = (
        -step * silences["current"][group, feature],
        NO_TIME,
        readings,
    )
    found["since"], found["until"] = clocks[group] + found["start"], clocks[group]
    return found


def _alerts(saved: Arrays, watch: Watch, alike: bool) -> tuple[np.ndarray, list[str]]:
    """Each open event as its first alert, those that it had kept, its highest and its last; and its file."""
    events, kept, evidence, scorer = saved["events"], saved["kept"], saved["evidence"], watch.scorer
    words = saved["words"] if len(saved["words"]) else np.full((4, len(events)), "")
    detector, found = scorer.detectors[0], []
    if alike and len(
        kept
    ):  # Each row had its features, its forecast's errors, its readings and its stand-alone form.
        width, size = detector.standalone_width, detector.features
        errors = evidence[:, size : 2 * size] if has_forecast(detector) else None
        measured = evidence[:, -width - size : -width] if detector.context else evidence[:, :size]
        figures = attributed(
            scorer, events["group"][kept["event"]], evidence[:, :size], errors, measured, evidence[:, -width:]
        )
    for number, event in enumerate(events):
        own = np.flatnonzero(kept["event"] == number) if alike else np.arange(0)
        alerts = np.zeros(len(own) + 3, alert_type(len(scorer.schema.sensors)))
        alerts["input"], alerts["group"], alerts["place"], alerts["joined"][1:] = (
            number,
            event["group"],
            event["last"],
            True,
        )
        alerts["alerts"][0], alerts["score"][-2], alerts["severity"][-2], alerts["key"] = (
            event["alerts"],
            event["score"],
            event["severity"],
            1,
        )
        alerts["row"][[0, -1, -2]], alerts["written"][[0, -1, -2]] = (
            [event[mark] for mark in ("start", "end", "peak")],
            words[:3, number],
        )
        if len(own):
            marks = [
                own[np.abs(kept["alert"][own] - alert).argmin()]
                for alert in (0, event["peak_alert"], event["alerts"])
            ]
            alerts["figures"], alerts["key"][1:-2] = (
                figures[[marks[0], *own, *marks[1:]]],
                kept["alert"][own] * GOLDEN % 1,
            )
            alerts["severity"] = alerts["figures"][:, 2].max(axis=1).round(2)
        found.append(alerts)
    return np.concatenate([np.empty(0, alert_type(len(scorer.schema.sensors))), *found]), words[3].tolist()
