"""Scoring copies of a few rows, each with one reading changed. The copies are made where they are scored."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gpu_iforest.backends.choice import choose, distrust
from gpu_iforest.backends.devices import cuda_started
from gpu_iforest.backends.proof import WrongCardError, probe_rows, prove
from gpu_iforest.forest import Forest

HOST_CELLS, DEVICE_CELLS = 1 << 20, 1 << 24  # of the copies scored at once


def score_altered(
    score: Callable[[Any, str], Any],
    backend: str,
    forest: Forest | None,
    rows: np.ndarray,
    changes: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> np.ndarray:
    """For each row, feature and value in `changes`, the score of that row once the feature reads the value.

    `score(rows, backend)` scores rows with `forest`, and leaves the results where the rows are.
    With no `forest`, as for an ensemble, the rows stay on the host.
    """
    count = len(changes[0])
    results = np.empty(count)

    def in_chunks(xp: ModuleType, chosen: str, step: int) -> None:
        source = xp.asarray(rows)
        for start in range(0, count, step):
            at = slice(start, start + step)
            row, feature, values = (each[at] for each in changes)
            found = score(_altered(xp, row, feature, values, source), chosen)
            results[at] = found if xp is np else found.get()

    may_use_gpu = count and (backend == "cuda" or (backend == "auto" and cuda_started()))
    if forest and may_use_gpu and (chosen := choose(backend, forest, count)) == "cuda" and _trusted(chosen):
        shrinking = import_module("gpu_iforest.backends.cuda.memory").shrinking
        shrinking(partial(in_chunks, import_module("cupy"), chosen), max(1, DEVICE_CELLS // rows.shape[1]))
    else:
        in_chunks(np, backend, max(1, HOST_CELLS // rows.shape[1]))
    return results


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
