"""The oracle: plain NumPy, a bounded chunk of rows at a time."""

from typing import Any

import numpy as np

from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.forest import Forest
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import TemporalForest
from gpu_iforest.forest.views import HISTORY, Past, ages_of, overlapping

CHUNK_CELLS = 1 << 20  # small enough that a chunk's temporaries stay in the cache


class NumpyScorer:
    def __init__(self, forest: Forest) -> None:
        self.forest, self.walk = forest, MatmulWalk(forest)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None) -> np.ndarray:
        results = np.empty((len(rows), self.walk.trees) if output == "trees" else len(rows))
        step = max(16, CHUNK_CELLS // self.walk.cells_a_row)
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            columns = np.asfortranarray(rows[chunk])  # NumPy is quickest along a long axis
            results[chunk] = self.walk.results(*self.forest.prepare(columns), output)
        return results


class NumpySeriesScorer:
    def __init__(self, forest: TemporalForest) -> None:
        self.forest, self.walks = forest, [NumpyScorer(each) for each in forest.forests]

    def __call__(self, rows: np.ndarray, output: str, threads: int | None, starts: Any) -> np.ndarray:
        forest, results = self.forest, np.empty(len(rows))
        step = max(16 * HISTORY, CHUNK_CELLS // 8 // rows.shape[1])
        for start in range(0, len(rows), step):
            chunk, within = overlapping(start, step, HISTORY, starts)
            past = Past(ages_of(len(rows[chunk]), within))
            views = forest.views(past, rows[chunk])
            seen = rows[chunk], *(view.T for view in views)
            signs = [walk(view, "path") for walk, view in zip(self.walks, seen, strict=True)]
            paths = forest.pooling.paths(past, signs + forest.charts.signs(past, *views))
            found = half_power(paths) if output == "score" else paths * forest.level.normaliser
            results[start : start + step] = np.where(np.isnan(signs[0]), np.nan, found)[start - chunk.start :]
        return results
