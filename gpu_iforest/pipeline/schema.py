"""Which columns of a file a model reads. A model fitted from Python has only their names."""

from dataclasses import replace
from typing import Any

from gpu_iforest.detectors import Model
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.pipeline.pace import SECOND
from gpu_iforest.tables import ReadOptions, Schema
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.tables.source import muted_places


def schema_of(model: Model, options: ReadOptions | None = None) -> Schema:
    """How to find the model's features in a file. `options` that contradict it are refused."""
    if "schema" in model.reading:
        schema = Schema.from_dict(model.reading["schema"])
    else:
        names = Schema.unnamed(model.features).features if model.names is None else tuple(model.names)
        schema = Schema(names, named=model.names is not None, by=model.by)
    if model.by is None:  # one machine of a fleet
        schema = replace(schema, by=None)
    if schema.step is None and (pace := model.references[0].pace) is not None:
        schema = replace(schema, step=int(pace[2]) / SECOND)
    if len(schema.features) != model.features or schema.by != model.by:
        raise ModelFileError("the model's record of its columns doesn't match its forests; fit it again")
    if any(bool(each.context) != bool(schema.context) for each in model.detectors.values()):
        raise ModelFileError("the model's record of its context doesn't match its forests; fit it again")
    if options is not None:
        _refuse_contradiction(schema, options)
        if unknown := sorted(muted_places(options, schema).keys() - {"", *model.detectors}):
            known = listing(list(model.detectors))
            raise InputError(f"--mute names {model.by} {unknown[0]!r}, but the model has only {known}")
        if options.mute and next(iter(model.detectors.values())).settings.method == "deep":
            raise InputError(
                "the deep forest reads a gap as the median, so --mute would raise alerts in the other "
                "sensors; fit again with --exclude"
            )
    return schema


def _refuse_contradiction(schema: Schema, options: ReadOptions) -> None:
    if options.by and not schema.by:
        raise InputError("the model is a single forest; give --by to fit for one forest a group")
    if options.context:
        raise InputError("a model keeps the context that it was fitted with; give --context to fit")
    if not schema.named:
        return
    sensors = Names(schema.sensors)
    excluded, chosen, included = (
        {*map(sensors.get, sensors.split(each))}
        for each in (options.exclude, options.columns, options.include)
    )
    if excluded - {None} or None in included or (chosen and chosen | included != {*schema.sensors}):
        raise InputError(
            "a model scores the columns that it was fitted on; give --columns, --include or --exclude to fit"
        )


def column_facts(schema: Schema) -> dict[str, Any]:
    """Which columns are watched by their steps or states, which are context, and why others were left out."""
    return {
        "steps": list(schema.steps),
        "states": dict(schema.states),
        "context": list(schema.context),
        "left_out": dict(schema.left_out),
    }
