"""The oracle: plain NumPy, a bounded chunk of rows at a time."""

import numpy as np

from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.forest import Forest

CHUNK_CELLS = 1 << 19  # small enough that a chunk's temporaries stay in the cache


class NumpyScorer:
    def __init__(self, forest: Forest) -> None:
        self.forest, self.walk = forest, MatmulWalk(forest)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None) -> np.ndarray:
        results = np.empty((len(rows), self.walk.trees) if output == "trees" else len(rows))
        step = max(16, CHUNK_CELLS // self.walk.cells_a_row)
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            results[chunk] = self.walk.results(*self.forest.prepare(rows[chunk]), output)
        return results
