"""Scoring on NVIDIA GPUs, through CuPy. Import this only once `unusable("cuda")` has returned None.

One launch takes readings of any strides to scores: `axis_walk.cu` for axis-parallel trees,
`project_walk.cu` on tensor cores (compute capability 8.0 and up, narrow rows) or `sparse_walk.cu` for
oblique ones. These keep 32 rows in shared memory, which holds about 500 features on a T4 and 1,800 on an
H100. Wider rows, trees deeper than 20 and per-tree paths take `prepare` and `gather_walk`. The other
forests take two to five launches a chunk, or more for such rows. Every matmul is float64, since cuBLAS may
round float32 operands. Block shapes come from counting shared-memory look-ups, and the GPU report times the
alternatives.

With no GPU, tests/backends/cuda compiles every kernel with NVRTC, and runs its source through g++ behind a
stand-in for CuPy. That can't vouch for the PTX in `ptx.cuh`, for CuPy itself or for speed.
"""

import threading
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, forest_engine
from gpu_iforest.backends.cuda.maps import map_engine
from gpu_iforest.backends.cuda.memory import DeviceFullError
from gpu_iforest.backends.cuda.plans import fused_walk
from gpu_iforest.backends.cuda.temporal import Temporal
from gpu_iforest.backends.cuda.transfer import score_from_host
from gpu_iforest.backends.devices import current_gpu, on_device
from gpu_iforest.backends.proof import on_trial
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import TemporalForest


def scorer(forest: Forest | TemporalForest, column_map: ColumnMap | None = None) -> "Scorer":
    if isinstance(forest, TemporalForest):
        forest.level.cache["cuda"] = True
        return Scorer(lambda per_tree: Temporal(forest))
    forest.cache["cuda"] = True  # which tells "auto" that there is nothing more to start
    if column_map is not None:
        return Scorer(lambda per_tree: map_engine(forest, column_map))
    return Scorer(lambda per_tree: forest_engine(forest, per_tree))


def is_fused(forest: Forest) -> bool:
    """Whether one kernel covers this forest on the current device. Any other way is many times slower."""
    return fused_walk(forest, current_gpu()) is not None


class Scorer:
    """Host rows are scored on the calling thread's current device, and device rows where they are.

    `build(per_tree)` makes an engine on the current device, and proves it.
    """

    def __init__(self, build: Callable[[bool], Engine]) -> None:
        self._build, self._building = build, threading.Lock()
        self._engines: dict[tuple[int, bool], Engine] = {}

    def __call__(self, rows: Any, output: str, threads: int | None = None, starts: Any = None) -> Any:
        try:
            with rows.device if on_device(rows) else cupy.cuda.Device():
                engine = self._engine(per_tree=output == "trees")
                if len(rows) == 0:
                    return (cupy if on_device(rows) else np).empty(engine.shape(0, output), np.float64)
                if on_device(rows):
                    return engine(rows, output, starts)
                return score_from_host(engine, rows, output, threads, starts)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceFullError from error

    def _engine(self, per_tree: bool) -> Engine:
        with self._building:
            if (key := (cupy.cuda.runtime.getDevice(), per_tree)) not in self._engines:
                with on_trial():
                    self._engines[key] = self._build(per_tree)
            return self._engines[key]
