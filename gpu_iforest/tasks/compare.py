"""Comparing methods on files. This needs scikit-learn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_iforest.detectors import METHODS
from gpu_iforest.errors import InputError
from gpu_iforest.options import ReadOptions
from gpu_iforest.pipeline.inputs import Progress
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Groups, Series, settling_time
from gpu_iforest.review.stability import Comparison, Trials, compare_rows
from gpu_iforest.tables.columns.labels import LabelReader, Labels
from gpu_iforest.tasks.fit.sample import Sample
from gpu_iforest.tasks.last import opened


def compare_files(
    names: Sequence[str], reading: ReadOptions, trials: Trials, progress: Progress
) -> Comparison:
    """Compare methods on the inputs' rows, or on an even sample if they are more than a fit would take."""
    if reading.by:
        raise InputError("compare fits single forests: leave out --by, and give it one group's rows")
    column, count, sample = LabelReader.of(reading), 0, None
    with opened(names, reading, None, progress) as inputs:
        for readings in Series(inputs, Groups([""]), "Reading").blocks():
            if sample is None:
                schema = readings.batches[0][1].source.schema
                sample = Sample(len(schema.features) + 1, trials.seed)
                preparer = Preparer(schema.stepped_features, 0, settling_time(reading.settle))
            # As a last column, a label is sampled with its row. It is never NaN, so empty rows stay in place.
            block, numbers = preparer.prepare(readings), np.nan_to_num(readings.gathered(column.read), nan=-1)
            sample.add(block, np.column_stack([block.measured, numbers]))
            count += len(readings)
    if sample is None or not count:
        raise InputError("there is no row to compare the methods on")
    _, rows = next(sample.take())
    if len(rows) < count and (ordered := [name for name in trials.methods if METHODS[name].consecutive]):
        raise InputError(
            f"--method {ordered[0]} needs consecutive rows, and only a sample of {len(rows):,} fits: "
            "choose a shorter period with --since and --until"
        )
    truth = np.where(rows[:, -1] < 0, np.nan, rows[:, -1])
    labels = Labels(truth, *column.finish()) if reading.label else None
    return replace(compare_rows(rows[:, :-1], labels, trials, schema.features), input_rows=count)
