"""Scoring on NVIDIA GPUs, through CuPy. Import this only once `unusable("cuda")` has returned None.

One launch takes readings of any strides to scores: `axis_walk.cu` for axis-parallel trees,
`project_walk.cu` on tensor cores (compute capability 8.0 and up, narrow rows) or `sparse_walk.cu` for
oblique ones. These keep 32 to 512 rows in shared memory, where 32 rows may have about 500 features on a T4
and 1,800 on an H100. Wider rows, trees deeper than 20 and per-tree paths take `prepare` and `gather_walk`,
with a matmul between those where each node has a normal. The temporal forest takes five launches a chunk:
`views.cu`, three walks and `pool.cu`. The mapped forests take two or four. Every matmul is float64, since
cuBLAS may round float32 operands. Block shapes come from counting instructions and shared-memory look-ups,
and the GPU report times the walks' alternatives.

Forests of one shape share a compiled kernel. The one-launch walks, `views.cu` and `pool.cu` are proved once
on a device, so a fleet repeats no self-check. The other engines are proved for each forest.

With no GPU, tests/backends/cuda compiles every kernel with NVRTC, and runs its source through g++ behind a
stand-in for CuPy. That can't vouch for the PTX in `ptx.cuh`, for CuPy itself or for speed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, forest_engine
from gpu_iforest.backends.cuda.maps import map_engine
from gpu_iforest.backends.cuda.memory import DeviceFullError
from gpu_iforest.backends.cuda.temporal import Temporal
from gpu_iforest.backends.cuda.transfer import score_from_host
from gpu_iforest.backends.devices import on_device
from gpu_iforest.backends.proof import on_trial
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import TemporalForest


def scorer(forest: Forest | TemporalForest, column_map: ColumnMap | None = None) -> Callable[..., Any]:
    """Host rows are scored on the calling thread's current device, and device rows where they are."""
    getattr(forest, "level", forest).cache["cuda"] = True  # which tells "auto" that there is no more to start

    def engine_for(output: str) -> Engine:
        key = "cuda engine", cupy.cuda.runtime.getDevice(), column_map
        with on_trial():
            if isinstance(forest, TemporalForest):
                return forest.cached(key, Temporal)
            if column_map is not None:
                return forest.cached(key, partial(map_engine, column_map=column_map))
            return forest_engine(forest, per_tree=output == "trees")

    def score(rows: Any, output: str, threads: int | None = None, starts: Any = None) -> Any:
        try:
            with rows.device if on_device(rows) else cupy.cuda.Device():
                engine = engine_for(output)
                if len(rows) == 0:
                    return (cupy if on_device(rows) else np).empty(engine.shape(0, output), np.float64)
                if on_device(rows):
                    return engine(rows, output, starts)
                return score_from_host(engine, rows, output, threads, starts)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceFullError from error

    return score
