"""Dask arrays and frames: scored a block at a time, when their results are asked for."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.estimators.frames import Rows, frame_rows
from gpu_iforest.features.states import States


def is_lazy(X: Any) -> bool:
    return "dask" in sys.modules and hasattr(X, "__dask_graph__") and hasattr(X, "ndim")


def lazy_rows(X: Any, states: States) -> Rows:
    """For fitting, which computes only the blocks that it draws rows from and keeps only those rows."""
    if hasattr(X, "map_partitions"):
        meta = np.empty((0, states.width if states else len(X.columns)))
        X = X.map_partitions(_partition_rows, states, meta=meta)
    if np.isnan(X.shape[0]):
        X = X.copy().compute_chunk_sizes()
    return Rows(X.shape, X.dtype, lambda at: dense(X[at].compute()))


def lazily(score: Callable[[Any], Any], none: np.ndarray, X: Any) -> Any:
    """Each block's `score`, or `none` for an empty one: a Dask array, or a series on a frame's index."""
    # One key in the graph, so that each worker is sent the model once.
    scorer = import_module("dask").delayed([score, none], traverse=False)
    if hasattr(X, "map_partitions"):
        return X.map_partitions(_score_partition, scorer, meta=_labelled(none, X._meta))
    shape = {"drop_axis": 1} if none.ndim == 1 else {"chunks": (X.chunks[0], none.shape[1])}
    return X.map_blocks(_score_block, scorer, meta=none, **shape)


def _partition_rows(partition: Any, states: States) -> np.ndarray:
    return dense(frame_rows(nw.from_native(partition, eager_only=True), states)).astype(float, copy=False)


def _score_block(block: Any, scorer: Any) -> Any:
    score, none = scorer
    return score(block) if block.shape[0] else none


def _score_partition(partition: Any, scorer: Any) -> Any:
    return _labelled(_score_block(partition, scorer), partition)


def _labelled(results: np.ndarray, partition: Any) -> Any:
    library = sys.modules[type(partition).__module__.partition(".")[0]]
    return (library.Series if results.ndim == 1 else library.DataFrame)(results, index=partition.index)
