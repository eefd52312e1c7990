"""Bringing a state of format 1 up to date. It has no incidents, and of its rows only the last times."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from gpu_iforest.health.attribution import attributed
from gpu_iforest.health.blindness import past_span
from gpu_iforest.health.events import GOLDEN, alert_type
from gpu_iforest.health.silence import SPAN, SPELL
from gpu_iforest.pipeline.prepare import Past
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables.timing import steps_of
from gpu_iforest.tasks.score.state.file import Arrays
from gpu_iforest.tasks.score.state.seen import CLOCK_SET, owner_of
from gpu_iforest.tasks.score.state.trackers import forests_of, layout_of, packed, unpacked
from gpu_iforest.ticks import DAY, NO_TIME, SECOND


def upgraded(
    facts: dict[str, Any], parts: dict[str, Arrays], scorer: Scorer
) -> tuple[dict[str, Any], dict[str, Arrays]]:
    last, names = parts["groups"]["last"], facts["model"]["groups"]
    # A wrong clock could carry a group's last time years ahead, and all its later rows were then left out.
    if facts["fed"] and np.fmin.reduce(last) < facts["fed"] * SECOND + DAY:
        last = np.where(last > facts["fed"] * SECOND + DAY, np.fmin.reduce(last), last)
    timed = np.flatnonzero(~np.isnan(last)).tolist()
    clocks = np.full(len(last), NO_TIME)
    clocks[timed] = last[timed]
    spans = np.array([past_span(group, clocks[group])[0] for group in timed], SPAN)
    scored = np.array([(0, owner_of(names[at]), CLOCK_SET, clocks[at], 0, 0) for at in timed], SPAN)
    digest, step = hashlib.sha256(scorer.thresholds.tobytes()), int(np.median(scorer.paces.step))
    for detector in scorer.detectors:
        digest.update(detector.usual.tobytes() + detector.settings.method.encode())
    events, alike = parts["events"], facts["model"] == layout_of(scorer) | {"digest": digest.hexdigest()}
    alerts, files = _alerts(events, scorer, alike)
    past = _past(parts.get("history", {}), parts["groups"]["streak"], len(facts["model"]["features"]), step)
    passed = events["latest" if events["timed"] else "passed"]
    return facts | {
        "forests": alike and forests_of(scorer),
        "clock": "local" if len(timed) else None,
        "rows_before": 0,
        "incidents": [],
        "event_files": files,
        "timed_events": bool(events["timed"]),
    }, {
        "past": packed(past),
        "groups": {"clocks": clocks, "scored": clocks, "passed": passed},
        "tables": {"spans": spans, "spells": _spells(parts["silences"], clocks, step), "alerts": alerts},
        "seen": {"stretches": scored},
    }


def _past(history: Arrays, streaks: np.ndarray, features: int, step: int) -> Past:
    """Its tails were of several lengths, and some kinds of forest had none."""
    rows, ticks, gaps, holes = (unpacked(history, kind) for kind in ("readings", "ticks", "gaps", "holes"))
    past: Past = defaultdict(dict)
    for group in rows.keys() | ticks.keys():
        own, times = rows.get(group, np.empty((0, features))), ticks.get(group, np.empty(0, np.int64))
        length, left_out = max(len(own), len(times)), gaps.get(group, np.empty(0, bool))
        past["features"][group] = _padded(own, length, np.nan)
        past["ticks"][group] = _padded(times, length, NO_TIME)
        past["skipped"][group] = _padded(_padded(left_out, len(own), False), length, True)
    for group, own in unpacked(history, "levels").items():
        steps = _padded(steps_of(ticks.get(group, np.empty(0, np.int64))), len(own), NO_TIME)
        after_hole = _padded(holes.get(group, np.empty(0, bool)), len(own), False)
        past["meters"][group] = np.c_[own, np.where(steps == NO_TIME, np.nan, steps / step), after_hole]
    return past | {"failed": unpacked(history, "settle"), "streak": dict(enumerate(streaks[:, None]))}


def _padded(values: np.ndarray, length: int, fill: Any) -> np.ndarray:
    """The last `length` rows, with `fill` in front if there are fewer."""
    front = np.full((max(length - len(values), 0), *values.shape[1:]), fill, values.dtype)
    return np.concatenate([front, values[max(len(values) - length, 0) :]])


def _spells(silences: Arrays, clocks: np.ndarray, step: int) -> np.ndarray:
    group, feature = np.nonzero(silences["current"] * (clocks != NO_TIME)[:, None])
    found, readings = np.zeros(len(group), SPELL), silences["last"][group, feature]
    found["group"], found["channel"] = group, feature + silences["last"].shape[1] * ~np.isnan(readings)
    found["start"] = -step * silences["current"][group, feature]
    found["opened"], found["reading"] = NO_TIME, readings
    found["since"], found["until"] = clocks[group] + found["start"], clocks[group]
    return found


def _alerts(saved: Arrays, scorer: Scorer, alike: bool) -> tuple[np.ndarray, list[str]]:
    """Each open event as its first alert, those that it had kept, its highest and its last; and its file."""
    events, kept, evidence = saved["events"], saved["kept"], saved["evidence"]
    words = saved["words"] if len(saved["words"]) else np.full((4, len(events)), "")
    detector, dtype, found = scorer.detectors[0], alert_type(len(scorer.schema.sensors)), []
    if alike and len(kept):
        # Each row had its features, its forecast's errors, its readings and its stand-alone form.
        width, size = detector.standalone_width, detector.features
        measured = evidence[:, -width - size : -width] if detector.context else evidence[:, :size]
        rows = evidence[:, : 2 * size if detector.views else size]
        figures = attributed(scorer, events["group"][kept["event"]], rows, measured, evidence[:, -width:])
    for number, event in enumerate(events):
        own = np.flatnonzero(kept["event"] == number) if alike else np.arange(0)
        alerts, marks = np.zeros(len(own) + 3, dtype), [0, -1, -2]
        alerts["input"], alerts["group"], alerts["place"] = number, event["group"], event["last"]
        alerts["joined"][1:], alerts["alerts"][0], alerts["key"] = True, event["alerts"], 1
        alerts["score"][-2], alerts["severity"][-2] = event["score"], event["severity"]
        alerts["row"][marks] = event["start"], event["end"], event["peak"]
        alerts["written"][marks] = words[:3, number]
        if len(own):
            nearest = np.abs(kept["alert"][own, None] - [0, event["alerts"], event["peak_alert"]]).argmin(0)
            alerts["figures"][marks], alerts["figures"][1:-2] = figures[own[nearest]], figures[own]
            alerts["key"][1:-2] = kept["alert"][own] * GOLDEN % 1
            alerts["severity"] = alerts["figures"][:, 2].max(axis=1).round(2)
        found.append(alerts)
    return np.concatenate([np.empty(0, dtype), *found]), words[3].tolist()
