"""Three ways to score a forest, with the same bits. This is the one place where they part.

A backend is a module with a function `scorer(forest, column_map=None)`. What that returns is called as
`(rows, output, threads, starts)`, from any number of threads at once.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import numpy as np

from gpu_iforest.backends import cpu, numpy
from gpu_iforest.backends.choice import BACKENDS, choose, distrust, require, started
from gpu_iforest.backends.cpu.storage import MEANWHILE_THREADS
from gpu_iforest.backends.devices import cores, cuda_started, describe, gpus, on_device, unusable
from gpu_iforest.backends.proof import WrongCardError, probe_rows, prove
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
    "score_altered",
    "score_rows",
    "unusable",
]

Output = Literal["score", "path", "trees"]
MEANWHILE_CELLS = 1 << 18  # in a chunk that NumPy scores while kernels are compiled
TEMPORAL_EFFORT = 5  # the work of a row, in rows of its level forest alone

HOST_CELLS, DEVICE_CELLS = 1 << 20, 1 << 24  # of the altered copies that are scored at once


def score_rows(
    forest: Forest | TemporalForest,
    rows: Any,
    output: Output = "score",
    backend: str = "auto",
    threads: int | None = None,
    starts: np.ndarray | None = None,
    column_map: ColumnMap | None = None,
) -> Any:
    """Score a float32 or float64 (rows, features) array of any strides, from NumPy or CuPy.

    Returns float64 where the rows were: (rows,) anomaly scores or mean path lengths, or for
    "trees" the (rows, trees) path lengths without the envelope. A row with every value missing
    gives NaN. `threads` limits the CPU threads; None is every core.

    With a `column_map`, the forest splits its columns. Where a row's result depends on earlier ones,
    the past begins afresh at row 0 and at the sorted int64 `starts`.
    """
    level, effort = (forest, 1) if isinstance(forest, Forest) else (forest.level, TEMPORAL_EFFORT)
    width, effort = (column_map.features, column_map.effort) if column_map else (level.features, effort)
    if rows.ndim != 2 or rows.shape[1] != width or rows.dtype not in ("float32", "float64"):
        raise ValueError(f"expected float rows of {width} features, got {rows.dtype} {rows.shape}")
    name, how = choose(backend, level, effort * len(rows), on_device(rows)), (output, threads, starts)
    if output == "trees" and (name == "cpu" or column_map):
        name = "numpy"
    if on_device(rows) and name != "cuda":
        return placed_like(rows, _scored(name, forest, column_map, rows.get(), *how))
    try:
        return _scored(name, forest, column_map, rows, *how)
    except WrongCardError as error:
        distrust(name, error)
        return score_rows(forest, rows, output, backend, threads, starts, column_map)


def score_altered(
    score: Callable[[Any, str], Any],
    backend: str,
    forest: Forest | None,
    rows: np.ndarray,
    changes: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> np.ndarray:
    """For each row, feature and value in `changes`, the score of that row once the feature reads the value.

    `score(rows, backend)` scores rows with `forest`, and leaves the results where the rows are.
    The altered copies are made where they are scored: with no `forest`, as for an ensemble, on the host.
    """
    count = len(changes[0])
    results = np.empty(count)

    def score_all(xp: ModuleType, chosen: str, step: int) -> None:
        source = xp.asarray(rows)
        for start in range(0, count, step):
            at = slice(start, start + step)
            row, feature, values = (each[at] for each in changes)
            found = score(_altered(xp, row, feature, values, source), chosen)
            results[at] = found if xp is np else found.get()

    may_use_gpu = count and (backend == "cuda" or (backend == "auto" and cuda_started()))
    if forest and may_use_gpu and (chosen := choose(backend, forest, count)) == "cuda" and _trusted(chosen):
        shrinking = import_module("gpu_iforest.backends.cuda.memory").shrinking
        shrinking(partial(score_all, import_module("cupy"), chosen), max(1, DEVICE_CELLS // rows.shape[1]))
    else:
        score_all(np, backend, max(1, HOST_CELLS // rows.shape[1]))
    return results


def placed_like(rows: Any, results: np.ndarray) -> Any:
    """Results from the host, on the device that the rows are on, if they are on one."""
    if not on_device(rows):
        return results
    with rows.device:
        return import_module("cupy").asarray(results)


def _maker(name: str) -> Callable[..., Any]:
    if name == "cuda":
        from gpu_iforest.backends.cuda import scorer  # which imports CuPy

        return scorer
    return cpu.scorer if name == "cpu" else numpy.scorer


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


def _altered(xp: ModuleType, row: np.ndarray, feature: np.ndarray, values: np.ndarray, rows: Any) -> Any:
    """`rows` and the result are in `xp`. On a GPU this takes two launches."""
    copies = rows.take(xp.asarray(row), axis=0)
    copies.put(xp.asarray(np.arange(len(row)) * rows.shape[1] + feature), xp.asarray(values))
    return copies


def _trusted(chosen: str) -> bool:
    """Whether the current device alters rows rightly. A wrong one is an error unless "auto" chose it."""
    try:
        _prove_once(import_module("cupy").cuda.runtime.getDevice())
    except WrongCardError as error:
        distrust(chosen, error)
        return False
    return True


@cache
def _prove_once(device: int) -> None:
    rows = probe_rows(3)
    changes = np.arange(len(rows))[::-1], np.arange(len(rows)) % 3, np.arange(len(rows)) / 4
    on_card, oracle = (partial(_altered, xp, *changes) for xp in (import_module("cupy"), np))
    prove("the copying of rows for an explanation", on_card, oracle, rows)
