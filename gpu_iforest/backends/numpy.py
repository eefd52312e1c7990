"""The oracle: plain NumPy, a bounded chunk of rows at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.forest import Forest
from gpu_iforest.forest.atoms import Atoms, oversize
from gpu_iforest.forest.maps import LEAST_ROWS, ColumnMap
from gpu_iforest.forest.networks import ONE, Networks
from gpu_iforest.forest.temporal import HISTORY, Past, TemporalForest, ages_of
from gpu_iforest.pieces import in_chunks, overlapping

CHUNK_CELLS = 1 << 20  # small enough that a chunk's temporaries stay in the cache

_limiting = threading.Lock()


def scorer(forest: Forest | TemporalForest, column_map: ColumnMap | None = None) -> Any:
    if isinstance(forest, TemporalForest):
        return SeriesScorer(forest)
    return ForestScorer(forest) if column_map is None else MappedScorer(forest, column_map)


class ForestScorer:
    def __init__(self, forest: Forest) -> None:
        self.forest, self.walk = forest, MatmulWalk(forest)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None, starts: Any = None) -> Any:
        def score(chunk: np.ndarray, _: None) -> np.ndarray:
            columns = np.asfortranarray(chunk)  # NumPy is quickest along a long axis
            return self.walk.results(*self.forest.prepare(columns), output)

        step = max(LEAST_ROWS, CHUNK_CELLS // self.walk.cells_a_row)
        return in_chunks(score, rows, None, 0, step, shape=(self.walk.trees,) * (output == "trees"))


class SeriesScorer:
    def __init__(self, forest: TemporalForest) -> None:
        self.forest, self.walks = forest, list(map(ForestScorer, forest.forests))

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None, starts: Any = None) -> Any:
        def score(chunk: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
            return self.forest.results(Past(ages_of(len(chunk), starts)), chunk, self.walks, output)

        return in_chunks(score, rows, starts, HISTORY, max(16 * HISTORY, CHUNK_CELLS // 8 // rows.shape[1]))


class MappedScorer:
    def __init__(self, forest: Forest, column_map: ColumnMap) -> None:
        self.column_map, self.trees = column_map, ForestScorer(forest)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None, starts: Any = None) -> Any:
        column_map = self.column_map
        results = np.empty((len(rows), self.trees.walk.trees) if output == "trees" else len(rows))
        cells = column_map.features + column_map.columns
        step = max(LEAST_ROWS, 4 * column_map.history, CHUNK_CELLS // 4 // cells)
        for start in range(0, len(rows), step):  # Unlike `in_chunks`, this walks no row of a chunk's past.
            span, within = overlapping(start, step, column_map.history, starts)
            with np.errstate(over="ignore", invalid="ignore"):
                columns = column_map(rows[span].astype(np.float64), within)[start - span.start :]
                results[start : start + step] = self._results(columns, output)
        return results

    def _results(self, columns: np.ndarray, output: str) -> np.ndarray:
        if isinstance(self.column_map, Networks):
            return _by_distance(self.trees.walk, columns.astype(np.float32), output)
        if isinstance(self.column_map, Atoms):
            # Trees can't tell a large curve from a huge one: k times the usual size divides the path by k.
            values, divisors = self.trees.forest.prepare(columns)
            return self.trees.walk.results(values, divisors * oversize(columns), output)
        return self.trees(columns, output)


def _by_distance(walk: MatmulWalk, columns: np.ndarray, output: str) -> np.ndarray:
    """The usual score times the mean distance from the cuts met, as a share of the outputs' whole range."""
    divisors = np.where(np.isnan(columns[:, 0]), np.nan, 1.0)
    if output != "score":
        return walk.results(columns, divisors, output)
    distance, splits = np.zeros((2, walk.trees, len(columns)), np.float32)
    for values, cuts, node in walk.steps(columns):  # noqa: B007
        live = cuts < np.inf
        distance += np.abs(values - np.minimum(cuts, np.float32(ONE))) * live
        splits += live
    # Whole numbers sum alike in any order.
    distances = np.rint(distance / np.maximum(splits, np.float32(1))).sum(axis=0, dtype=np.float64)
    totals = walk.leaf_values.take(node).sum(axis=0, dtype=np.int64)
    return walk.forest.results(totals, divisors, output) * (distances / (2 * ONE * walk.trees))


@cache
def _libraries() -> Any:
    """Finding them takes milliseconds, and NumPy's BLAS is loaded from the start."""
    return import_module("threadpoolctl").ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS's own threads from competing with ours.

    The limit is the whole process's, so of several callers at once only the first sets and restores it.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _libraries().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()
