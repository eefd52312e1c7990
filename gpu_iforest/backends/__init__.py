"""Three ways to score a forest, with the same bits. This is the one place where they part.

A backend is a module with a class such as `CpuScorer(forest)`, whose instances are called as
`scorer(rows, output, threads)`, from any number of threads at once.
"""

from importlib import import_module
from typing import Any, Literal

from gpu_iforest.backends.choice import BACKENDS, choose, distrust, require
from gpu_iforest.backends.devices import cores, describe, gpus, on_device, unusable
from gpu_iforest.backends.proof import WrongCardError
from gpu_iforest.forest import Forest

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
    "require",
    "score_rows",
    "unusable",
]

Output = Literal["score", "path", "trees"]


def score_rows(
    forest: Forest, rows: Any, output: Output = "score", backend: str = "auto", threads: int | None = None
) -> Any:
    """Score a float32 or float64 (rows, features) array of any strides, from NumPy or CuPy.

    Returns float64 where the rows were: (rows,) anomaly scores or mean path lengths, or for
    "trees" the (rows, trees) path lengths without the envelope. A row with every value missing
    gives NaN. `threads` limits the CPU threads; None is every core.
    """
    if rows.ndim != 2 or rows.shape[1] != forest.features or rows.dtype not in ("float32", "float64"):
        raise ValueError(f"expected float rows of {forest.features} features, got {rows.dtype} {rows.shape}")
    name = choose(backend, forest, len(rows), on_device(rows))
    if name == "cpu" and output == "trees":
        name = "numpy"
    if name not in forest.cache:
        forest.cache[name] = getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Scorer")(forest)
    if on_device(rows) and name != "cuda":
        with rows.device:
            return import_module("cupy").asarray(forest.cache[name](rows.get(), output, threads))
    try:
        return forest.cache[name](rows, output, threads)
    except WrongCardError as error:
        distrust(name, error)
        return score_rows(forest, rows, output, backend, threads)
