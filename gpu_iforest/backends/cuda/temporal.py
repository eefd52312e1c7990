"""The temporal forest on a GPU: one launch for the views, one for each forest's walk, and one to pool."""

from functools import partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, forest_engine
from gpu_iforest.backends.cuda.packing import padded, pairs
from gpu_iforest.backends.cuda.plans import Plan, two_fit
from gpu_iforest.backends.devices import Gpu, current_gpu
from gpu_iforest.backends.numpy import SeriesScorer as Oracle
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.forest import temporal
from gpu_iforest.forest.temporal import CHART, HISTORY, LONG_CHART, MAX_BLOCK, TERMS, TemporalForest

THREADS = 256
PROBE_STARTS = np.array([50])


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_literal, value))
    return str(value) if isinstance(value, int) else float(value).hex() + "f" * isinstance(value, np.float32)


_NAMES = (
    "RECENT QUORUM CHART LONG_CHART HISTORY TERMS MAX_DOUBT SMALLEST LARGEST "
    "GRID SOFTNESS CHART_CLIP CHART_LEAD CHART_MOST POOLING STEEPNESS DEADBAND HELD SHORTEST_PATH"
)
CONSTANTS = {name: _literal(getattr(temporal, name)) for name in _NAMES.split()}
POOL = Plan("pool", THREADS, 4 * THREADS - LONG_CHART - CHART, 3 * 8 * 4 * THREADS, CONSTANTS)


def views_plan(forest: TemporalForest, gpu: Gpu) -> Plan:
    """The most rows that leave room for a second thread block."""
    members = max(min(forest.level.features, MAX_BLOCK), forest.forecast.members.shape[1])
    for rows in (128, 64, 32):
        shared = 4 * (members * (16 + (1 + TERMS) * rows) + THREADS)
        if two_fit(shared, gpu):
            break
    return Plan("views", THREADS, rows, shared, CONSTANTS | {"MEMBERS": members})


class Temporal(Engine):
    name, workers, history = "the kernel views or pool", 12, HISTORY

    def __init__(self, forest: TemporalForest) -> None:
        forecast, charts, used = forest.forecast, forest.charts, forest.forecast.used
        members, plan = forecast.members, views_plan(forest, current_gpu())
        terms = pairs(used.places * 4 * plan.rows, used.weights)
        facts = np.stack([*forecast.trusted[:, members], forecast.offset, forecast.reach[members]], axis=-1)
        uploads = members, facts, terms, padded(used.doubts, 2)
        super().__init__(forest.level, plan, list(map(_uploaded, uploads)))
        self.sizes = list(map(np.int32, terms.shape[:3]))
        sensors = padded(np.vstack([charts.scatter, charts.middle, charts.reach]).T, 4)
        rules = np.concatenate(list(forest.pooling.contents().values()))
        self.pool = Engine(forest.level, POOL, [_uploaded(sensors), _uploaded(rules)])
        self.walks = list(map(forest_engine, forest.forests))
        self.cells_a_row = forest.level.features + 4 + max(walk.cells_a_row for walk in self.walks)
        if not (self.kernel.proved and self.pool.kernel.proved):
            ours = partial(self, output="score", starts=PROBE_STARTS)
            oracle = partial(Oracle(forest), output="score", starts=PROBE_STARTS)
            prove(self.name, ours, oracle, np.tile(probe_rows(len(sensors), forest.level.scaling), (2, 1)))
            self.kernel.proved = self.pool.kernel.proved = True

    def blocks(self, rows: Any) -> int:
        return -(-len(rows) // THREADS)

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        (count, sensors), room = rows.shape, self.blocks(rows) * THREADS
        seen, ages = cupy.empty((2 * sensors, room), np.float32), cupy.empty(room, np.int32)
        self.launch(rows, *self.runs(starts), *self.sizes, *self.tensors, ages, seen)
        seen = seen.T[:count]
        each = rows, seen[:, :sensors], seen[:, sensors:]
        paths = [walk(view, "path") for walk, view in zip(self.walks, each, strict=True)]
        last = np.int32(output == "score"), np.int64(count - len(results)), results
        self.pool.launch(seen, ages, *self.pool.tensors, *paths, *last)


def _uploaded(array: np.ndarray) -> Any:
    return cupy.asarray(np.ascontiguousarray(array))
