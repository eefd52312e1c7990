"""Describing a model file, and this machine."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from gpu_iforest import __version__, backends
from gpu_iforest.detectors import Detector, Model, Reference
from gpu_iforest.pipeline.inputs import PathName
from gpu_iforest.pipeline.scorer import schema_of
from gpu_iforest.review.ranges import reference_facts, sensor_limits
from gpu_iforest.tables import ReadOptions, Schema
from gpu_iforest.tables.options import column_facts
from gpu_iforest.tasks.fit.training import chosen_level
from gpu_iforest.wording import counted

_REMEMBERED = [each.name for each in fields(Schema) if each.name in vars(ReadOptions()).keys() - {"context"}]


def machine_facts() -> dict[str, Any]:
    return {"version": __version__, "backends": backends.describe()}


def model_facts(path: PathName) -> dict[str, Any]:
    model = Model.load(path)
    schema, first = schema_of(model), next(iter(model.detectors.values()))
    facts = {
        "method": first.settings.method,
        "trees": first.tree_count,
        "seed": first.settings.random_state,
        "contamination": first.settings.contamination,
        **first.settings.options,
        "features": len(schema.sensors),
        "columns": schema.sensors if model.names else None,
        **column_facts(schema),
        "reading": {name: getattr(schema, name) for name in _REMEMBERED if getattr(schema, name)},
        "limits": model.limits,
    }
    pairs = zip(model.detectors.items(), model.references, strict=True)
    each = {name: _detector_facts(detector, reference, schema) for (name, detector), reference in pairs}
    return facts | (each[""] if model.by is None else {"groups": each})


def _detector_facts(detector: Detector, reference: Reference, schema: Schema) -> dict[str, Any]:
    """A column of states has no range, and the figures of a counter are those of its steps."""
    level, sensors = chosen_level(detector), sensor_limits(detector, schema.sensors)
    ranged = [name for name in sensors if name not in schema.states]
    return {
        **({} if level is None else {"chosen_extension_level": level}),
        "samples": detector.forest.samples,
        "threshold": detector.threshold,
        "threshold_rows": detector.calibration.rows,
        "flagged_share": detector.calibration.flagged,
        "expected_share": detector.calibration.expected,
        "reference": reference_facts(detector, reference),
        "sensors": {name: sensors[name] | {"steps": name in schema.steps} for name in ranged},
    }


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    """A line for each fact, with those of a mapping indented below its name."""
    for name, value in facts.items():
        if name == "sensors":
            yield "sensors:"
            yield from (f"  {sensor}: {_sensor_line(each)}" for sensor, each in value.items())
        elif name == "reference":
            yield from _reference_lines(**value)
        elif name == "groups":
            yield "groups:"
            for group, each in value.items():
                yield from [f"  {group}:", *(f"    {line}" for line in fact_lines(each))]
        elif isinstance(value, dict):
            yield from [f"{name.replace('_', ' ')}:"] if value else []
            yield from (f"  {key}: {_shown(item)}" for key, item in value.items())
        elif value not in (None, []):
            yield f"{name.replace('_', ' ')}: {_shown(value)}"


def _reference_lines(rows: int | None, period: list[str] | None, fitted: str | None) -> Iterator[str]:
    if rows:
        yield f"reference: {counted(rows, 'row')}" + (" from {} to {}".format(*period) if period else "")
        yield f"fitted: {fitted}"


def _sensor_line(sensor: dict[str, Any]) -> str:
    if sensor["usual"] is None:
        return "never read"
    # Enough digits to tell the limits apart, however far from zero they lie.
    low, high = sensor["alert_limits"] or sensor["usual"]
    digits = 4 + int(math.log10(max(abs(low), abs(high)) / (high - low))) if high > low else 6

    def shown(pair: list[float]) -> str:
        ends = dict.fromkeys(f"{float(f'{end:.{min(digits + 1, 15)}g}'):.15g}" for end in pair)
        return " to ".join(ends)

    parts = [f"usual {'step ' * sensor['steps']}{shown(sensor['usual'])}"]
    if sensor["alert_limits"]:
        parts.append(f"alerts outside {shown(sensor['alert_limits'])}")
    if sensor["alert_between"]:
        parts.append("and inside " + ", ".join(map(shown, sensor["alert_between"])))
    if len(sensor["levels"] or ()) > 1:
        parts.append("levels " + ", ".join(map(shown, sensor["levels"])))
    if sensor.get("context"):
        parts.append("context, which never alerts")
    for column, curve in sensor.get("expected", {}).items():
        last, points = len(curve["at"]) - 1, []
        for at in dict.fromkeys(last * quarter // 4 for quarter in range(5)):
            value, spread = curve["reading"][at], curve["spread"][at]
            point = f"{shown([value])} at {curve['at'][at]:.4g}"
            if spreads := sensor["alert_spreads"]:
                point += f" (alerts outside {shown([value + count * spread for count in spreads])})"
            points.append(point)
        parts.append(f"expected by {column}: {', '.join(points)}")
    return "; ".join(parts)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_shown(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
