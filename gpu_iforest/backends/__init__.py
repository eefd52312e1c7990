"""Three ways to score a forest, with the same bits. This is the one place where they part.

A backend is a module with a class such as `CpuScorer(forest)`, whose instances are called as
`scorer(rows, output, threads)`, from any number of threads at once. Its `CpuSeriesScorer` or the like
is for a temporal forest, and also takes `starts`. So does `CpuWindowsScorer(forest, column_map)`, in
the module `cpu.windows`, and its like for each other backend and kind of column map.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gpu_iforest.backends.choice import BACKENDS, choose, distrust, require, started
from gpu_iforest.backends.cpu.threads import serial_blas, share
from gpu_iforest.backends.devices import cores, describe, gpus, on_device, unusable
from gpu_iforest.backends.proof import WrongCardError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import TemporalForest
from gpu_iforest.forest.views import HISTORY, overlapping

__all__ = [
    "BACKENDS",
    "Output",
    "WrongCardError",
    "choose",
    "cores",
    "describe",
    "distrust",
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
MEANWHILE_THREADS = 4  # more would mostly wait for the interpreter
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
    name = choose(backend, forest, len(rows), on_device(rows))
    if name == "cpu" and output == "trees":
        name = "numpy"
    found = _scored(name, (forest,), 0, rows, output, threads)
    return score_rows(forest, rows, output, backend, threads) if found is None else found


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
    name = choose(backend, forest.level, TEMPORAL_EFFORT * len(rows), on_device(rows))
    found = _scored(name, (forest,), HISTORY, rows, output, threads, starts)
    return score_series(forest, rows, starts, output, backend, threads) if found is None else found


def score_mapped(
    forest: Forest,
    column_map: ColumnMap,
    output: Output,
    backend: str,
    threads: int | None,
    rows: Any,
    starts: np.ndarray | None = None,
) -> Any:
    """The results of float rows through a map and its forest, on a backend that `choose` gave.

    None if "auto" chose a card that has failed its self-check.
    """
    return _scored(backend, (forest, column_map), column_map.history, rows, output, threads, starts)


def placed_like(rows: Any, results: np.ndarray) -> Any:
    """Results from the host, on the device that the rows are on, if they are on one."""
    if not on_device(rows):
        return results
    with rows.device:
        return import_module("cupy").asarray(results)


def _require_rows(rows: Any, forest: Forest) -> None:
    if rows.ndim != 2 or rows.shape[1] != forest.features or rows.dtype not in ("float32", "float64"):
        raise ValueError(f"expected float rows of {forest.features} features, got {rows.dtype} {rows.shape}")


def _scorer_class(name: str, forest: Forest | TemporalForest, column_map: ColumnMap | None = None) -> Any:
    place, kind = name, ""
    if column_map is not None:
        kind = "Mapped" if name == "numpy" else type(column_map).__name__
        place = {"numpy": "mapped", "cpu": "cpu.mapped", "cuda": f"cuda.{kind.lower()}"}[name]
    elif isinstance(forest, TemporalForest):
        place, kind = name if name == "numpy" else f"{name}.temporal", "Series"
    return getattr(import_module(f"{__name__}.{place}"), f"{name.title()}{kind}Scorer")


def _scored(name: str, parts: tuple[Any, ...], history: int, rows: Any, *arguments: Any) -> Any:
    """The results of a forest and any column map, where the rows are. `arguments` are the scorer's others.

    None if "auto" chose a card that has failed its self-check.
    """
    if on_device(rows) and name != "cuda":
        return placed_like(rows, _scored(name, parts, history, rows.get(), *arguments))
    scorers, key = parts[0].cache, (name, *parts[1:]) if parts[1:] else name
    if key not in scorers:
        if (scorer := started(name, _scorer_class(name, *parts), *parts)) is None:
            return _scored_meanwhile(name, parts, history, rows, *arguments)
        scorers[key] = scorer
    try:
        return scorers[key](rows, *arguments)
    except WrongCardError as error:
        distrust(name, error)
        return None


def _scored_meanwhile(
    name: str, parts: tuple[Any, ...], history: int, rows: np.ndarray, output: str, threads: Any, *starts: Any
) -> np.ndarray:
    """Score with NumPy while kernels are compiled, asking for them again before each chunk."""
    step = max(16 * history, MEANWHILE_CELLS // rows.shape[1], 1)
    if len(rows) <= step + history:
        return _scored("numpy", parts, history, rows, output, threads, *starts)
    results = np.empty(len(rows))

    def work(firsts: Iterator[int]) -> None:
        for first in firsts:
            span, within = overlapping(first, step, history, starts[0] if starts else None)
            found = _scored(name, parts, history, rows[span], output, 1, *[within] * len(starts))
            results[first : first + step] = found[first - span.start :]

    with serial_blas():
        share(work, range(0, len(rows), step), min(threads or cores(), cores(), MEANWHILE_THREADS))
    return results
