"""An estimator's rows by way of the pipeline, so that it answers as the commands do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.backends import on_device
from gpu_iforest.detectors import Model
from gpu_iforest.detectors.labels import as_labels
from gpu_iforest.detectors.pooling import stretch_rows
from gpu_iforest.features.context import Context
from gpu_iforest.features.steps import Steps
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pipeline.frames import as_table
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Readings
from gpu_iforest.pipeline.scorer import Scorer, schema_of
from gpu_iforest.review.metrics import Evaluation, Goals
from gpu_iforest.tables import Schema
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columns.labels import Labels
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.reader import warn
from gpu_iforest.tables.timing import AS_GIVEN, GLANCE, Pace, gaps, steps_of, time_order
from gpu_iforest.tasks.fit.stretches import StretchSample

Compute = Callable[[Any, Any], np.ndarray]


def prepared(rows: Any, schema: Schema, context: Context | None) -> Any:
    """Consecutive rows with no clock, as a loaded model's forest takes them."""
    failed: Any = False
    if (codes := NumberFormat(missing=schema.missing).sentinels) or schema.where:
        rows = rows if on_device(rows) else dense(rows)
        rows = rows.astype(np.result_type(rows.dtype, np.float32))
        for code in codes:
            rows[rows == rows.dtype.type(code)] = np.nan
        for each in map(Condition.of, schema.where):
            if (name := Names(schema.sensors).get(each.column)) and name not in schema.states:
                failed |= ~each.met_by_readings(rows[:, schema.sensors.index(name)])
                rows[failed] = np.nan
            else:
                _warn_of_unchecked(each.column)
    if not (schema.steps or schema.context):
        return rows
    rows = np.asarray(dense(rows), np.result_type(rows.dtype, np.float32))
    if schema.clock_place is not None and rows.shape[1] < len(schema.features):
        rows = np.insert(rows, schema.clock_place, np.nan, axis=1)
    readings = replace(Readings.of_array(rows), failed=np.zeros(len(rows), bool) | failed)
    return (
        Preparer(schema.stepped_features, contexts={0: context} if context else None)
        .prepare(readings)
        .features
    )


def _warn_of_unchecked(column: str) -> None:
    """The caller may have left those rows out already, so this is no error."""
    warn(f"the model leaves out rows by {column!r}, but here all are scored: pass a frame with that column")


def _job(estimator: Any, X: Any) -> tuple[Scorer, Inputs]:
    model: Model = estimator._current_model()
    schema, timed = schema_of(model), bool(estimator._clocks(X))
    table = as_table(X, tuple(schema.left_out))[0]
    where = tuple(text for text in schema.where if Names(table.column_names).get(Condition.of(text).column))
    for text in sorted({*schema.where} - {*where}):
        _warn_of_unchecked(Condition.of(text).column)
    settle = schema.settle if where and timed else None
    schema = replace(schema, where=where, settle=settle, pivot=None, every=None)
    references = model.references if timed else [replace(model.references[0], pace=None)]
    model = replace(model, reading={"schema": schema.to_dict()}, references=references)
    scorer = Scorer(model, None, estimator.backend, threads=estimator._threads())
    return scorer, Inputs([table], ReadOptions(), scorer.schema)


def _ordered(times: np.ndarray) -> tuple[slice, np.ndarray]:
    """The `time_order` of rows with these times, and then their times in that order, in microseconds."""
    ticks = np.asarray(times, f"{times.dtype.kind}8[us]").view(np.int64)
    order = time_order(map(steps_of, (ticks[:GLANCE], ticks)))
    return order, ticks[order]


def order_by(clocks: list[np.ndarray]) -> slice:
    """The `time_order` of a frame's rows."""
    return next((_ordered(each)[0] for each in clocks if each.dtype.kind in "Mm"), AS_GIVEN)


def over_series(estimator: Any, X: Any, clocks: list[np.ndarray], compute: Compute) -> np.ndarray:
    """`compute(rows, starts)` for a frame, by its `clocks`. The results are in the frame's own order."""
    if estimator._coding or len(clocks) != 1 or clocks[0].dtype.kind not in "Mm" or not clocks[0].size:
        return _as_a_job(estimator, X, compute)
    rows, (order, ticks) = estimator._rows(X), _ordered(clocks[0])
    pace = estimator.model_.references[0].pace if estimator.detector_.views else None
    starts = gaps(steps_of(ticks), None if pace is None else Pace(*pace))[1:].nonzero()[0] + 1
    return compute(rows if order == AS_GIVEN else dense(rows)[order], starts if len(starts) else None)[order]


def _as_a_job(estimator: Any, X: Any, compute: Compute) -> np.ndarray:
    """The same for a frame that must be read as a file is."""
    (scorer, inputs), found = _job(estimator, X), None
    for readings in scorer.series(inputs).blocks():
        for run in scorer.preparer.prepare(readings).series(estimator.detector_.history):
            own = compute(run.rows, run.starts)[run.first :]
            found = np.empty((len(X), *own.shape[1:])) if found is None else found
            found[readings.gathered(lambda batch: batch.rows) - 1] = own
    return compute(np.empty((0, estimator.detector_.features)), None) if found is None else found


def in_time(rows: Any, clocks: list[np.ndarray], how: dict[str, Any], stretched: bool) -> tuple[Any, Any]:
    """For a fit: a frame's `rows` oldest first, and their pace. `how` gets any breaks in time."""
    order, ticks = _ordered(next((each for each in clocks if each[0] != each[-1]), clocks[0]))
    rows, width, labels = dense(rows)[order], rows.shape[1], np.zeros(len(ticks), np.int8)
    if how.get("labels") is not None:
        how["labels"] = labels = as_labels(how["labels"], len(rows))[order]
    block = Preparer(Steps()).prepare(replace(Readings.of_array(rows[:, :1]), ticks=ticks))
    sample = StretchSample(width, stretch_rows(width), needed=True)
    sample.add(block, rows, labels)
    stretches, pace, *_ = sample.of(0)
    if pace and len(starts := np.flatnonzero(gaps(block.steps[1:], pace)) + 1):
        how |= {"stretches": stretches} if stretched else {"starts": starts}
    return rows, pace and np.array(pace)


def backtest(estimator: Any, X: Any, labels: Labels, goals: Goals) -> Evaluation:
    from gpu_iforest.tasks.evaluate import Judge

    judge = Judge(*_job(estimator, X), ScoreOptions(), lambda batch: labels.truth[batch.rows - 1])
    return judge.verdict((labels.anomalies, labels.normals), goals)
