"""Describing a model file, and this machine."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpu_iforest import __version__, backends
from gpu_iforest.detectors import Detector, Model
from gpu_iforest.jobs.fitting import chosen_level
from gpu_iforest.jobs.inputs import PathName
from gpu_iforest.jobs.reading import column_facts, schema_of

_REMEMBERED = ("missing", "bad_cells", "by", "time", "pivot", "every", "decimal", "date_order")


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
    }
    if model.by is None:
        return facts | _detector_facts(first)
    return facts | {"groups": {name: _detector_facts(each) for name, each in model.detectors.items()}}


def _detector_facts(detector: Detector) -> dict[str, Any]:
    level = chosen_level(detector)
    return {
        **({} if level is None else {"chosen_extension_level": level}),
        "samples": detector.forest.samples,
        "threshold": detector.threshold,
        "threshold_rows": detector.calibration.rows,
        "flagged_share": detector.calibration.flagged,
        "expected_share": detector.calibration.expected,
    }


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    """A line for each fact, with those of a mapping indented below its name."""
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from [f"{name.replace('_', ' ')}:"] if value else []
            yield from (f"  {key}: {_shown(item)}" for key, item in value.items())
        elif value not in (None, []):
            yield f"{name.replace('_', ' ')}: {_shown(value)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_shown(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
