"""The window forest on a GPU: one launch for the columns, and then the forest's own walk."""

from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda import CudaScorer
from gpu_iforest.backends.cuda.engines import Engine
from gpu_iforest.backends.cuda.mapped import CudaMappedScorer
from gpu_iforest.backends.cuda.plans import Plan
from gpu_iforest.backends.proof import ORDINARY_ROWS, probe_rows
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.forest.windows import LARGEST, PRESENT, Windows

THREADS, LEAST_TILE = 256, 1024  # a thread block's rows must outnumber the history that it rereads
SCRATCH_CELLS = 8  # a reading: two sums of two numbers, for it and for at most one row of history


class Windowed(Engine):
    name = "the map of the rows (the kernel windows)"

    def __init__(self, forest: Forest, windows: Windows) -> None:
        self.tile = max(LEAST_TILE, windows.length)
        shape = {"TILE": self.tile, "SENSORS": windows.sensors, "LENGTH": windows.length}
        plan = Plan("windows", THREADS, THREADS, 0, shape | {"LARGEST": LARGEST, "PRESENT": PRESENT})
        super().__init__(forest, plan, None)
        self.walk = forest.cache.setdefault("cuda", CudaScorer(forest)).engine(per_tree=False)
        self.workers, self.history, self.columns = self.walk.workers, windows.history, windows.columns
        self.cells_a_row = windows.columns + SCRATCH_CELLS * windows.sensors + self.walk.cells_a_row

    def blocks(self, rows: Any) -> int:
        return -(-len(rows) // self.tile) * rows.shape[1]

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        scratch = cupy.empty((self.blocks(rows), 2, self.tile + self.history, 2), np.float64)
        columns = cupy.empty((self.columns, len(rows)), np.float64)
        self.launch(rows, *self.runs(starts), scratch, columns)
        self.walk.write(columns.T[len(rows) - len(results) :], output, results)


class CudaWindowsScorer(CudaMappedScorer):
    engine_for = Windowed

    def probe(self) -> tuple[np.ndarray, np.ndarray | None]:
        """A short run, then one with a whole window before its gaps and extremes."""
        sensors, scaling = self.column_map.features, self.forest.scaling
        rows = probe_rows(sensors, Scaling(scaling.center[:sensors], scaling.scale[:sensors]))
        past = np.resize(rows[:ORDINARY_ROWS], (self.column_map.history, sensors))
        return np.vstack([past, rows]), np.array([2])
