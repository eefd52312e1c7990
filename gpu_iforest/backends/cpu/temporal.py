"""The temporal forest on the CPU: a thread takes a chunk through its views, three walks and the pooling."""

import ctypes
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import CpuScorer, loading
from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.devices import cores
from gpu_iforest.forest.temporal import TemporalForest
from gpu_iforest.forest.views import HISTORY, ages_of, overlapping

CHUNK_CELLS = 1 << 16  # so that a chunk's views stay in the second-level cache
CHUNK_ROWS = (1024, 8192)

_ARRAY, _NUMBER = ctypes.py_object, ctypes.c_ssize_t
_LOOK = [ctypes.c_void_p, _ARRAY, _NUMBER, *[_ARRAY] * 9]
_POOL = [ctypes.c_void_p, _ARRAY, _NUMBER, *[_ARRAY] * 8, _NUMBER, _ARRAY]


class CpuSeriesScorer:
    def __init__(self, forest: TemporalForest) -> None:
        self.walks = [each.cache.setdefault("cpu", CpuScorer(each)) for each in forest.forests]
        self.look, self.pool = loading.kernel("views.look", *_LOOK), loading.kernel("views.pool", *_POOL)
        self.sensors = forest.level.features
        self.forecast = list(forest.forecast.contents().values())
        self.pooling = [*forest.charts.contents().values(), *forest.pooling.contents().values()]

    def __call__(self, rows: np.ndarray, output: str, threads: int | None, runs: Any) -> np.ndarray:
        rows, results = np.asarray(rows), np.empty(len(rows))
        step = min(max(CHUNK_CELLS // self.sensors, CHUNK_ROWS[0]), CHUNK_ROWS[1]) - HISTORY
        work = partial(self._score, rows, runs, output == "score", results, step)
        share(work, range(0, len(rows), step), min(threads or cores(), cores()))
        return results

    def _score(
        self, rows: np.ndarray, runs: Any, scores: bool, results: np.ndarray, step: int, starts: Iterator[int]
    ) -> None:
        sizes, sensors, packed = self.look.sizes, self.sensors, self.walks[0].packed
        # A little over whole tiles, since columns a power of two apart would evict one another.
        pitch = -(-min(step + HISTORY, len(rows)) // sizes["tile_rows"]) * sizes["tile_rows"] + 16
        work = np.empty(sizes["floats"] + sizes["a_sensor"] * sensors + sizes["a_row"] * pitch, np.float32)
        views, paths = np.empty((2 * sensors, pitch), np.float32), np.zeros((3, pitch))
        ages = np.zeros(pitch, np.int32)
        for start in starts:
            span, within = overlapping(start, step, HISTORY, runs)
            chunk = rows[span]
            count = len(chunk)
            ages[:count] = ages_of(count, within)
            self.look.run(packed, chunk, chunk.itemsize, ages, *self.forecast, views, work)
            seen = chunk, views[:sensors, :count].T, views[sensors:, :count].T
            for walk, view, found in zip(self.walks, seen, paths, strict=True):
                walk.write(view, "path", found, (0,), count)
            self.pool.run(packed, views, count, ages, *self.pooling, paths, scores, work)
            results[start : start + step] = paths[0, start - span.start : count]
