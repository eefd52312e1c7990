"""Evaluating a model on labelled files, and comparing methods on files. These need scikit-learn."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

import numpy as np

from gpu_iforest.detectors import METHODS, Model
from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.fit.sample import Sample
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.history import grouped
from gpu_iforest.jobs.inputs import SILENT, Inputs, Monitor, PathName
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.review.metrics import Evaluation, Goals, measure
from gpu_iforest.review.stability import Comparison, Trials, compare_rows
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tables.columns.labels import LabelReader, Labels
from gpu_iforest.tables.names import Names


def evaluate_files(
    model: PathName,
    names: Iterable[PathName],
    reading: ReadOptions,
    goals: Goals,
    threshold: float | None = None,
    backend: str = "auto",
    monitor: Monitor = SILENT,
) -> Evaluation:
    """Score every row of the inputs, and judge the scores by the column `reading.label`."""
    loaded = Model.load(model)
    schema, scorer = schema_of(loaded, reading), BatchScorer(loaded, backend, threshold)
    if not reading.label:
        raise InputError("name the column of known anomalies with --label")
    if schema.named and Names(schema.features).get(reading.label):
        raise InputError(
            f"the model was fitted with {reading.label!r} as a sensor, so it has seen the answers: "
            "fit it again with the same --label"
        )
    column, parts = LabelReader.of(reading), []
    with Inputs(names, reading, monitor) as inputs:
        for path in inputs.paths:
            with inputs.read("Scoring", path, schema) as (source, batches):
                scorer.choose_backend(inputs.estimated_rows(path, source))
                for scored in map(scorer.score, scorer.history().through(scorer.joined(batches))):
                    parts.append((scored.scores, scored.alerts, column.read(scored.batch)))
    scores, alerts, truth = map(np.concatenate, zip(*parts, strict=True))
    shared = None if loaded.by and threshold is None else float(scorer.thresholds[0])
    return measure(scores, alerts, Labels(truth, *column.finish()), shared, goals)


def compare_files(
    names: Iterable[PathName], reading: ReadOptions, trials: Trials, monitor: Monitor = SILENT
) -> Comparison:
    """Compare methods on the inputs' rows, or on an even sample if they are more than a fit would take."""
    if reading.by:
        raise InputError("compare fits single forests: leave out --by, and give it one group's rows")
    column, count, sample = LabelReader.of(reading), 0, None
    with Inputs(names, reading, monitor) as inputs, closing(inputs.all_batches("Reading", None)) as batches:
        for batch in (rows.batch for rows in grouped(batches, Groups())):
            sample = sample or Sample(batch.features.shape[1] + 1, trials.seed)
            # As a last column, a label is sampled with its row. It is never NaN, so empty rows stay in place.
            numbers = np.nan_to_num(column.read(batch), nan=-1)
            sample.add(np.column_stack([batch.features, numbers]), np.zeros(len(batch), np.int16))
            count, sensors = count + len(batch), batch.source.schema.features
    if sample is None or not count:
        raise InputError("there is no row to compare the methods on")
    _, rows = next(sample.take())
    if len(rows) < count and (ordered := [name for name in trials.methods if METHODS[name].consecutive]):
        raise InputError(
            f"--method {ordered[0]} needs consecutive rows, and only a sample of {len(rows):,} fits: "
            "choose a shorter period with --since and --until"
        )
    labels = (
        Labels(np.where(rows[:, -1] < 0, np.nan, rows[:, -1]), *column.finish()) if reading.label else None
    )
    return replace(compare_rows(rows[:, :-1], labels, trials, sensors), input_rows=count)
