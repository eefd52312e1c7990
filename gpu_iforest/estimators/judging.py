"""`evaluate` and `compare`, for the arrays and frames that estimators take."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense, is_sparse
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.frames import as_frame
from gpu_iforest.estimators.inputs import Reader
from gpu_iforest.estimators.loading import load
from gpu_iforest.estimators.tensors import on_host
from gpu_iforest.review.metrics import Evaluation, Goals, measure
from gpu_iforest.review.stability import DEFAULT_METHODS, Comparison, Trials, compare_rows
from gpu_iforest.tables.columns.labels import read_labels


def evaluate(
    model: Any,
    X: Any,
    labels: Any,
    *,
    k: int | None = None,
    miss_cost: float | None = None,
    false_alarm_cost: float | None = None,
    anomaly_label: Any = None,
    normal_label: Any = None,
) -> Evaluation:
    """Judge a fitted estimator of this package, or a model file, against labels.

    Of a frame X, only the model's columns are scored, and the result has all that `evaluate --json` prints.
    `labels` has one for each row, or names the column of the frame X that does. 1 or True marks an
    anomaly; for other conventions, such as -1 and 1, give `anomaly_label` or `normal_label`.
    `k` is how many top rows to judge, by default as many as there are anomalies. With a cost for
    a miss or a false alarm, the result also has the cheapest threshold.
    """
    goals = Goals(k, miss_cost, false_alarm_cost)
    model = load(model) if isinstance(model, str | os.PathLike) else model
    if not hasattr(model, "anomaly_score"):
        raise InputError(
            "model must be one gpu_iforest estimator, or its file: pick one group of a fleet, "
            f"or convert scikit-learn's forest with from_sklearn; got {type(model).__name__}"
        )
    X, labels, column = _parted(X, labels)
    count = X.shape[0] if hasattr(X, "shape") else len(X)
    known = read_labels(labels, count, anomaly_label, normal_label)
    names, frame = list(getattr(model, "feature_names_in_", ())), as_frame(X)
    if column in names:
        raise InputError(f"the model was fitted with the label {column!r} as a feature: fit it again without")
    if frame is not None and isinstance(model, BaseForest):
        from gpu_iforest.estimators.timed import backtest

        return backtest(model, X, known, goals)
    if names and frame is not None and {*names} <= {*frame.columns}:
        X = frame[names].to_native()
    scores = np.asarray(on_host(model.anomaly_score(X)))
    return measure(scores, scores > model.threshold_, known, float(model.threshold_), goals)


def compare(
    X: Any,
    labels: Any = None,
    *,
    methods: str | Sequence[str] = DEFAULT_METHODS,
    max_samples: Any = "auto",
    n_estimators: int = 100,
    runs: int = 5,
    k: int | None = None,
    anomaly_label: Any = None,
    normal_label: Any = None,
    random_state: int = 0,
    backend: str = "auto",
) -> Comparison:
    """Fit each method with `runs` seeds and to `runs` halves of X, and see how its top `k` rows agree.

    `max_samples` may list several values. `labels`, as in `evaluate`, add each method's metrics.
    """
    methods = [methods] if isinstance(methods, str) else methods
    sizes = [max_samples] if np.ndim(max_samples) == 0 else list(max_samples)
    trials = Trials(methods, sizes, n_estimators, runs, k, random_state, backend)
    X, labels, _ = _parted(X, labels)
    rows = (reader := Reader())._rows(X, reset=True)
    known = None if labels is None else read_labels(labels, rows.shape[0], anomaly_label, normal_label)
    return compare_rows(rows if is_sparse(rows) else dense(rows), known, trials, reader._names)


def _parted(X: Any, labels: Any) -> tuple[Any, Any, Any]:
    """X without its column of labels, the labels, and that column's name if it has one."""
    frame = as_frame(X)
    columns = [] if frame is None else frame.columns
    if isinstance(labels, str) and labels not in columns:
        raise InputError(f"labels names the column {labels!r}, which X does not have")
    column = labels if isinstance(labels, str) else getattr(labels, "name", None)
    if frame is None or column not in columns:
        return X, on_host(labels), column
    labels = frame.get_column(column).to_native() if isinstance(labels, str) else labels
    return frame.drop([column]).to_native(), on_host(labels), column
