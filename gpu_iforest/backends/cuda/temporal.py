"""The temporal forest on a GPU: one launch for the views, one for each forest's walk, and one to pool."""

from functools import partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda import CudaScorer
from gpu_iforest.backends.cuda.engines import Engine
from gpu_iforest.backends.cuda.plans import Plan
from gpu_iforest.backends.numpy import NumpySeriesScorer as Oracle
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.forest import Record, temporal, views
from gpu_iforest.forest.temporal import TemporalForest
from gpu_iforest.forest.views import CHART, HISTORY, LONG_CHART, RECENT

VIEW_ROWS, POOL_THREADS = 128, 512
PROBE_STARTS = np.array([50])
CONSTANTS = {
    views: "RECENT QUORUM CHART LONG_CHART HISTORY TERMS MAX_DOUBT SMALLEST LARGEST",
    temporal: "GRID SOFTNESS CHART_CLIP CHART_LEAD CHART_MOST POOLING STEEPNESS DEADBAND HELD SHORTEST_PATH",
}


def plans(forest: TemporalForest) -> tuple[Plan, Plan]:
    """The kernel before the walks, and the one after them."""
    blocks, size = forest.forecast.members.shape
    defines = {
        name: _literal(getattr(module, name)) for module, names in CONSTANTS.items() for name in names.split()
    }
    defines |= {"FORECASTS": str(blocks), "MEMBERS": str(size)}
    return (
        Plan("views", VIEW_ROWS, VIEW_ROWS, 4 * size * (VIEW_ROWS + RECENT + 1), defines),
        Plan("pool", POOL_THREADS, POOL_THREADS - LONG_CHART - CHART, (4 * 4 + 8) * POOL_THREADS, defines),
    )


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_literal, value))
    return str(value) if isinstance(value, int) else float(value).hex() + "f" * isinstance(value, np.float32)


def _uploaded(*records: Record) -> list[Any]:
    return [cupy.asarray(array) for record in records for array in record.contents().values()]


class Temporal(Engine):
    name, workers, history = "the kernel views or pool", 12, HISTORY

    def __init__(self, forest: TemporalForest) -> None:
        before, after = plans(forest)
        super().__init__(forest.level, before, _uploaded(forest.forecast))
        self.pool = Engine(forest.level, after, _uploaded(forest.charts, forest.pooling))
        self.walks = [
            each.cache.setdefault("cuda", CudaScorer(each)).engine(False) for each in forest.forests
        ]
        self.cells_a_row = forest.level.features + 4 + max(walk.cells_a_row for walk in self.walks)
        ours = partial(self, output="score", starts=PROBE_STARTS)
        oracle = partial(Oracle(forest), output="score", threads=1, starts=PROBE_STARTS)
        prove(
            self.name, ours, oracle, np.tile(probe_rows(forest.level.features, forest.level.scaling), (2, 1))
        )

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        count, sensors = rows.shape
        seen, ages = cupy.empty((2 * sensors, count), np.float32), cupy.empty(count, np.int32)
        self.launch(rows, *self.runs(starts), *self.tensors, ages, seen)
        each = rows, seen[:sensors].T, seen[sensors:].T
        paths = [walk(view, "path") for walk, view in zip(self.walks, each, strict=True)]
        last = np.int32(output == "score"), np.int64(count - len(results)), results
        self.pool.launch(seen.T, ages, *self.pool.tensors, *paths, *last)


class CudaSeriesScorer(CudaScorer):
    def _built(self, device: int, per_tree: bool) -> Engine:
        return Temporal(self.forest)
