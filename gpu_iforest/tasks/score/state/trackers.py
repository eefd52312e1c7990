"""A series' past and its trackers, as a state holds them. Groups and sensors go by name, so a new model keeps
what still applies."""

import hashlib
from typing import Any

import numpy as np

from gpu_iforest.health.blindness import channels_of
from gpu_iforest.health.incidents import Incident
from gpu_iforest.health.watch import Watch
from gpu_iforest.pipeline.prepare import Past
from gpu_iforest.pipeline.readings import LATE, Clock
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tasks.score.state.file import Arrays


def layout_of(scorer: Scorer) -> dict[str, Any]:
    """A feature that is watched by its steps is not the feature that was watched by its level."""
    schema = scorer.schema
    return {
        "by": schema.by,
        "groups": list(scorer.model.detectors),
        "features": [f"{'step' if name in schema.steps else 'level'} {name}" for name in schema.features],
        "context": list(schema.context),
        "steps": list(schema.steps),
    }


def forests_of(scorer: Scorer) -> str:
    """What tells a new fit from the same model with another --threshold."""
    fits = (each.usual.tobytes() + each.calibration.scores.tobytes() for each in scorer.detectors)
    return hashlib.sha256(b"".join(fits)).hexdigest()


def packed(past: Past) -> Arrays:
    """Each kind's tails as one array, since a fleet has thousands."""
    arrays = {}
    for kind, tails in past.items():
        if tails:
            arrays[kind] = np.concatenate(list(tails.values()))
            arrays[f"{kind}.sizes"] = np.array([list(tails), [len(tail) for tail in tails.values()]])
    return arrays


def unpacked(arrays: Arrays, kind: str) -> dict[int, np.ndarray]:
    groups, sizes = arrays.get(f"{kind}.sizes", np.empty((2, 0), np.int64))
    return dict(zip(groups.tolist(), np.split(arrays.get(kind, np.empty(0)), np.cumsum(sizes)), strict=False))


def saved_trackers(watch: Watch) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """The facts and the arrays for a state, once the watch has finished a run."""
    sight, events = watch.sight, watch.events
    alerts = events.open.copy()
    numbers, alerts["input"] = np.unique(alerts["input"], return_inverse=True)
    facts = {
        "model": layout_of(watch.scorer),
        "forests": forests_of(watch.scorer),
        "clock": watch.clock,
        "rows_before": watch.rows_before,
        "incidents": list(map(vars, watch.incidents.kept())),
        "event_files": [events.files[number] for number in numbers.tolist()],
        "timed_events": events.timed,
    }
    by_group = {"clocks": sight.clocks, "scored": sight.scored, "passed": events.passed}
    tables = {"spans": sight.rows.spans, "spells": sight.spells, "alerts": alerts}
    return facts, {"past": packed(watch.scorer.preparer.past), "groups": by_group, "tables": tables}


def restore_trackers(watch: Watch, facts: dict[str, Any], arrays: dict[str, Arrays]) -> None:
    """The inverse of `saved_trackers`, for whatever model the watch has."""
    scorer, sight, events = watch.scorer, watch.sight, watch.events
    before, now = facts["model"], layout_of(scorer)
    numbers = _places(before["groups"], now["groups"] if before["by"] == now["by"] else [])
    old, new = ([name.partition(" ")[2] for name in each["features"]] for each in (before, now))
    columns, refitted = _places(new, old), facts["forests"] != forests_of(scorer)
    features = _places(now["features"], before["features"])
    if refitted and (before["context"] or now["context"]):
        features[:] = -1  # What one model's curves left over means nothing to another.
    meters = np.r_[_places(now["steps"], before["steps"]), len(before["steps"]) + np.arange(2)]
    wanted = {"features": features, "values": columns, "held": columns, "meters": meters}
    _restore_past(scorer.preparer.past, arrays.get("past", {}), numbers, wanted)
    for own, name in ((sight.clocks, "clocks"), (sight.scored, "scored"), (events.passed, "passed")):
        own[numbers[numbers >= 0]] = arrays["groups"][name][numbers >= 0]
    tables = {name: _renumbered(table, "group", numbers) for name, table in arrays["tables"].items()}
    channels = _places(channels_of(old), channels_of(new))
    sight.rows.spans, sight.spells = tables["spans"], _renumbered(tables["spells"], "channel", channels)
    events.open = np.zeros(len(alerts := tables["alerts"]), events.open.dtype)
    for name in {*(alerts.dtype.names or ())} & {*(events.open.dtype.names or ())}:
        sensors = columns[: len(scorer.schema.sensors)]
        events.open[name] = _columns(alerts[name], sensors, 0) if name == "figures" else alerts[name]
    events.open["input"] -= len(facts["event_files"])
    events.files |= dict(enumerate(facts["event_files"], -len(facts["event_files"])))
    if facts["timed_events"] != events.timed:  # Rows and times can't be compared, so these events are over.
        events.open["place"] = -(1 << 61)
    watch.clock, watch.rows_before = facts["clock"] and Clock(facts["clock"]), facts["rows_before"]
    incidents = [Incident(**each) for each in facts["incidents"]]
    watch.incidents.adopt(incidents, sight.clocks, refitted, watch.files[0] if watch.files else "")


def _restore_past(past: Past, arrays: Arrays, numbers: np.ndarray, wanted: Arrays) -> None:
    """The groups have new `numbers`, and some kinds of tail the `wanted` columns."""
    for kind in (name for name in arrays if "." not in name):
        for key, tail in unpacked(arrays, kind).items():
            if key >= 0 and numbers[group := key % LATE] >= 0:
                own = _columns(tail, wanted[kind], np.nan) if kind in wanted else tail
                past[kind][key - group + int(numbers[group])] = own
    if (wanted["features"] < 0).all():
        past["skipped"] = {group: np.ones_like(tail) for group, tail in past["skipped"].items()}


def _places(names: list[Any], among: list[Any]) -> np.ndarray:
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, -1) for name in names], np.intp)


def _columns(values: np.ndarray, places: np.ndarray, otherwise: float) -> np.ndarray:
    """The last axis rearranged, with `otherwise` for a place that is -1 or beyond it."""
    known = (places >= 0) & (places < values.shape[-1])
    return np.where(known, values[..., places * known], otherwise)


def _renumbered(table: np.ndarray, field: str, numbers: np.ndarray) -> np.ndarray:
    """A copy of a table, by new numbers in a field, and without the records whose number is -1."""
    table = table[numbers[table[field]] >= 0]
    table[field] = numbers[table[field]]
    return table[np.argsort(table[field], kind="stable")]
