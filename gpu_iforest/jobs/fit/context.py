"""With --context, the reference is read twice: first for each group's curves, and then for its forest."""

from typing import Any, NamedTuple

from gpu_iforest.features.context import Context
from gpu_iforest.features.curves import fit_context
from gpu_iforest.features.states import indicator_names
from gpu_iforest.jobs.fit.sample import Sample
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.health.silence import activity_of
from gpu_iforest.jobs.history import History
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.spool import oldest_first
from gpu_iforest.tables import Schema
from gpu_iforest.tables.columns.labels import LabelReader


class Learnt(NamedTuple):
    """By group. The `activity` is that of the readings themselves, not of their residuals."""

    contexts: dict[int, Context]
    activity: dict[int, dict[str, list[Any]]]


def learn_contexts(inputs: Inputs, groups: Groups, seed: int | None) -> Learnt:
    learnt, labels = Learnt({}, {}), LabelReader.of(inputs.options)
    schema: Schema | None = None
    sample: Sample | None = None
    for path in inputs.paths if inputs.options.context else ():
        with inputs.read("Reading the context", path, schema) as (source, batches):
            schema = source.schema
            sample = sample or Sample(len(schema.features), seed, schema.by is not None)
            history = History(groups, schema.stepped_features, in_order=True)
            for batch in oldest_first(batches):
                rows = history.advance(batch, labels.read(batch) == 1 if source.label else None)
                sample.add(rows.measured, rows.groups)
    if schema is None or sample is None:
        return learnt
    of_context = indicator_names(
        {name: each for name, each in schema.states.items() if name in schema.context}
    )
    columns, hidden, as_read = (
        [schema.features.index(name) for name in names]
        for names in (
            schema.context,
            [*schema.context, *of_context],
            [*schema.states, *indicator_names(schema.states)],
        )
    )
    for group, readings in sample.take():
        learnt.contexts[group] = fit_context(readings, columns, hidden, as_read)
        learnt.activity[group] = activity_of(readings, int(sample.seen[group]))
    return learnt
