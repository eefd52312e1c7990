"""Dask arrays and frames: scored a block at a time, when their results are asked for."""

import copy
import sys
from functools import partial
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils.validation import validate_data

from gpu_iforest.arrays import dense
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.coding import coding, learn_states, states_of
from gpu_iforest.estimators.frames import Rows, categorical, float_type, frame_rows
from gpu_iforest.features.states import States


def is_lazy(X: Any) -> bool:
    return "dask" in sys.modules and hasattr(X, "__dask_graph__") and hasattr(X, "ndim")


def checked(estimator: Any, X: Any, reset: bool) -> Any:
    """X, with whole rows in each block. What can be checked without computing anything is."""
    if X.ndim != 2:
        raise InputError(f"expected a 2-D array of rows by features; got {X.ndim} dimensions")
    if (schema := coding(estimator)) and schema.steps:
        raise InputError("steps would break at the edges of a Dask collection's parts: compute() it first")
    if schema and schema.context:
        raise InputError("a model with context takes no Dask collection: compute() it first")
    if _is_frame(X):
        empty = nw.from_native(X._meta, eager_only=True)
        validate_data(estimator, X._meta, reset=reset, skip_check_array=True)
        if reset:
            held = {at: list(X.iloc[:, at].dropna().unique().compute()) for at in categorical(empty)}
            learn_states(estimator, held)
        float_type(empty, states_of(estimator))
        return X
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return X.rechunk({1: -1})


def lazy_rows(X: Any, states: States | None) -> Rows:
    """For fitting, which computes only the blocks that it draws rows from and keeps only those rows."""
    if _is_frame(X):
        width, arrays = states.width if states else len(X.columns), import_module("dask.array")
        blocks = [import_module("dask").delayed(_partition_rows)(part, states) for part in X.to_delayed()]
        lengths = X.map_partitions(len).compute()
        shaped = zip(blocks, lengths, strict=True)
        X = arrays.concatenate([arrays.from_delayed(block, (rows, width), float) for block, rows in shaped])
    elif np.isnan(X.shape[0]):
        X = X.copy().compute_chunk_sizes()
    return Rows(X.shape, X.dtype, lambda at: dense(X[at].compute()))


def lazily(estimator: Any, X: Any, output: str, finish: Any) -> Any:
    """What `estimator._evaluate` gives for each block: a Dask array, or for a frame a series on its index."""
    X = checked(estimator, X, reset=False)
    none = np.empty((0, estimator.detector_.tree_count) if output == "trees" else 0)
    none = none if finish is None else finish(none)
    # One key in the graph, so that each worker is sent the model once. A later fit leaves the copy alone.
    score = partial(copy.copy(estimator)._evaluate, output=output, finish=finish)
    scorer = import_module("dask").delayed([score, none], traverse=False)
    if _is_frame(X):
        return X.map_partitions(_score_partition, scorer, meta=_labelled(none, X._meta))
    shape = {"drop_axis": 1} if none.ndim == 1 else {"chunks": (X.chunks[0], none.shape[1])}
    return X.map_blocks(_score_block, scorer, meta=none, **shape)


def _is_frame(X: Any) -> bool:
    return hasattr(X, "map_partitions")


def _partition_rows(partition: Any, states: States | None) -> np.ndarray:
    return dense(frame_rows(nw.from_native(partition, eager_only=True), states)).astype(float, copy=False)


def _score_block(block: Any, scorer: Any) -> Any:
    score, none = scorer
    return score(block) if block.shape[0] else none


def _score_partition(partition: Any, scorer: Any) -> Any:
    return _labelled(_score_block(partition, scorer), partition)


def _labelled(results: np.ndarray, partition: Any) -> Any:
    library = sys.modules[type(partition).__module__.partition(".")[0]]
    return (library.Series if results.ndim == 1 else library.DataFrame)(results, index=partition.index)
