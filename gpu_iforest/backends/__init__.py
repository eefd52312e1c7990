"""Three ways to score a forest, with the same bits. This is the one place where they part.

A backend is a module with a function `scorer(forest, column_map=None)`. What that returns is called as
`(rows, output, threads, starts)`, from any number of threads at once.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gpu_iforest.backends import cpu, numpy
from gpu_iforest.backends.choice import BACKENDS, choose, distrust, require, started
from gpu_iforest.backends.cpu.storage import MEANWHILE_THREADS
from gpu_iforest.backends.devices import cores, describe, gpus, on_device, unusable
from gpu_iforest.backends.proof import WrongCardError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import HISTORY, TemporalForest
from gpu_iforest.pieces import in_chunks

__all__ = [
    "BACKENDS",
    "Output",
    "WrongCardError",
    "choose",
    "cores",
    "describe",
    "gpus",
    "on_device",
    "placed_like",
    "require",
    "score_mapped",
    "score_rows",
    "score_series",
    "unusable",
]

Output = Literal["score", "path", "trees"]
MEANWHILE_CELLS = 1 << 18  # in a chunk that NumPy scores while kernels are compiled
TEMPORAL_EFFORT = 5  # the work of a row, in rows of its level forest alone


def score_rows(
    forest: Forest, rows: Any, output: Output = "score", backend: str = "auto", threads: int | None = None
) -> Any:
    """Score a float32 or float64 (rows, features) array of any strides, from NumPy or CuPy.

    Returns float64 where the rows were: (rows,) anomaly scores or mean path lengths, or for
    "trees" the (rows, trees) path lengths without the envelope. A row with every value missing
    gives NaN. `threads` limits the CPU threads; None is every core.
    """
    _require_rows(rows, forest)
    return _results(forest, None, len(rows), backend, rows, output, threads, None)


def score_series(
    forest: TemporalForest,
    rows: Any,
    starts: np.ndarray | None = None,
    output: Output = "score",
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Scores or paths for consecutive rows, whose past begins afresh at row 0 and at the sorted `starts`."""
    _require_rows(rows, forest.level)
    return _results(forest, None, TEMPORAL_EFFORT * len(rows), backend, rows, output, threads, starts)


def score_mapped(
    forest: Forest,
    column_map: ColumnMap,
    output: Output,
    backend: str,
    threads: int | None,
    rows: Any,
    starts: Any,
) -> Any:
    """The results of float rows through a map and its forest, on a backend that `choose` gave."""
    starts = None if starts is None else np.asarray(starts, np.int64)
    return _results(forest, column_map, 0, backend, rows, output, threads, starts)


def placed_like(rows: Any, results: np.ndarray) -> Any:
    """Results from the host, on the device that the rows are on, if they are on one."""
    if not on_device(rows):
        return results
    with rows.device:
        return import_module("cupy").asarray(results)


def _require_rows(rows: Any, forest: Forest) -> None:
    if rows.ndim != 2 or rows.shape[1] != forest.features or rows.dtype not in ("float32", "float64"):
        raise ValueError(f"expected float rows of {forest.features} features, got {rows.dtype} {rows.shape}")


def _maker(name: str) -> Callable[..., Any]:
    if name == "cuda":
        from gpu_iforest.backends.cuda import scorer  # which imports CuPy

        return scorer
    return cpu.scorer if name == "cpu" else numpy.scorer


def _results(
    forest: Any, column_map: ColumnMap | None, effort: int, backend: str, rows: Any, *how: Any
) -> Any:
    """`effort` is the rows to choose a backend for, and `how` the scorer's other arguments."""
    name = choose(backend, getattr(forest, "level", forest), effort, on_device(rows))
    if how[0] == "trees" and (name == "cpu" or column_map is not None):
        name = "numpy"
    if on_device(rows) and name != "cuda":
        return placed_like(rows, _scored(name, forest, column_map, rows.get(), *how))
    try:
        return _scored(name, forest, column_map, rows, *how)
    except WrongCardError as error:
        distrust(name, error)
        return _results(forest, column_map, effort, backend, rows, *how)


def _scored(name: str, forest: Any, column_map: ColumnMap | None, rows: Any, *how: Any) -> Any:
    if (key := (name, column_map)) not in forest.cache:
        if (scorer := started(name, _maker(name), forest, column_map)) is None:
            return _scored_meanwhile(name, forest, column_map, rows, *how)
        forest.cache[key] = scorer
    return forest.cache[key](rows, *how)


def _scored_meanwhile(
    name: str, forest: Any, column_map: Any, rows: np.ndarray, output: str, threads: int | None, starts: Any
) -> np.ndarray:
    """Score with NumPy while kernels are compiled, asking for them again before each chunk."""
    history = HISTORY if isinstance(forest, TemporalForest) else column_map.history if column_map else 0
    step = max(16 * history, MEANWHILE_CELLS // rows.shape[1], 1)
    if len(rows) <= step + history:
        return _scored("numpy", forest, column_map, rows, output, threads, starts)

    def score(chunk: np.ndarray, within: Any) -> np.ndarray:
        return _scored(name, forest, column_map, chunk, output, 1, within)

    with numpy.serial_blas():
        return in_chunks(
            score, rows, starts, history, step, min(threads or cores(), cores(), MEANWHILE_THREADS)
        )
