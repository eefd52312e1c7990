"""Three ways to score a forest, with the same bits. This is the one place where they part.

A backend is a module with a class such as `CpuScorer(forest)`, whose instances are called as
`scorer(rows, output, threads)`, from any number of threads at once. Its `CpuSeriesScorer` or the like
is for a temporal forest, and also takes `starts`. So does `CpuWindowsScorer(forest, column_map)`, in
the module `cpu.windows`, and its like for each other backend and kind of column map.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from gpu_iforest.backends.choice import BACKENDS, choose, distrust, require
from gpu_iforest.backends.devices import cores, describe, gpus, on_device, unusable
from gpu_iforest.backends.proof import WrongCardError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import TemporalForest

__all__ = [
    "BACKENDS",
    "Output",
    "WrongCardError",
    "choose",
    "cores",
    "describe",
    "distrust",
    "gpus",
    "has_kernels",
    "on_device",
    "placed_like",
    "require",
    "score_mapped",
    "score_rows",
    "score_series",
    "unusable",
]

Output = Literal["score", "path", "trees"]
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
    if name not in forest.cache:
        forest.cache[name] = getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Scorer")(forest)
    found = _scored(name, forest.cache[name], rows, output, threads)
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
    if name not in forest.cache:
        module = import_module(f"{__name__}.numpy" if name == "numpy" else f"{__name__}.{name}.temporal")
        forest.cache[name] = getattr(module, f"{name.title()}SeriesScorer")(forest)
    found = _scored(name, forest.cache[name], rows, output, threads, starts)
    return score_series(forest, rows, starts, output, backend, threads) if found is None else found


def has_kernels(backend: str, column_map: ColumnMap) -> bool:
    """Whether a backend that `choose` gave runs this kind of map its own way."""
    return backend != "cuda" or _exists(f"{__name__}.{backend}.{type(column_map).__name__.lower()}")


@cache
def _exists(module: str) -> bool:
    return find_spec(module) is not None


def score_mapped(
    forest: Forest,
    column_map: ColumnMap,
    output: Output,
    backend: str,
    threads: int | None,
    rows: Any,
    starts: np.ndarray | None = None,
) -> Any:
    """Scores or paths of float rows through a map and its forest, on a backend that `has_kernels` for it.

    None if "auto" chose a card that has failed its self-check.
    """
    kind = type(column_map).__name__
    if (backend, column_map) not in forest.cache:
        place = {"numpy": "mapped", "cpu": "cpu.mapped", "cuda": f"cuda.{kind.lower()}"}[backend]
        name = "NumpyMappedScorer" if backend == "numpy" else f"{backend.title()}{kind}Scorer"
        forest.cache[backend, column_map] = getattr(import_module(f"{__name__}.{place}"), name)(
            forest, column_map
        )
    return _scored(backend, forest.cache[backend, column_map], rows, output, threads, starts)


def placed_like(rows: Any, results: np.ndarray) -> Any:
    """Results from the host, on the device that the rows are on, if they are on one."""
    if not on_device(rows):
        return results
    with rows.device:
        return import_module("cupy").asarray(results)


def _require_rows(rows: Any, forest: Forest) -> None:
    if rows.ndim != 2 or rows.shape[1] != forest.features or rows.dtype not in ("float32", "float64"):
        raise ValueError(f"expected float rows of {forest.features} features, got {rows.dtype} {rows.shape}")


def _scored(name: str, scorer: Any, rows: Any, *arguments: Any) -> Any:
    """The results, where the rows are. None if "auto" chose a card that has failed its self-check."""
    if on_device(rows) and name != "cuda":
        return placed_like(rows, scorer(rows.get(), *arguments))
    try:
        return scorer(rows, *arguments)
    except WrongCardError as error:
        distrust(name, error)
        return None
