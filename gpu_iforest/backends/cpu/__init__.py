"""The CPU backend: Numba kernels, vectorised across rows, on every core.

`packing` lays a model out for a kernel, which takes a tile of rows through every stage within the cache.
The kernels are in `walk`, `estimates`, `nodewise`, `temporal` and `maps`. They are written with `vectors`,
and imported, along with Numba, only when `storage` finds none compiled on disk.
"""

from functools import partial
from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import storage
from gpu_iforest.backends.cpu.packing import Packed, PackedMap, PackedNodewise, PackedSeries, packed
from gpu_iforest.backends.devices import cores
from gpu_iforest.forest import Forest
from gpu_iforest.forest.atoms import Atoms
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.temporal import HISTORY, TemporalForest
from gpu_iforest.forest.windows import Windows
from gpu_iforest.pieces import in_chunks

LEAST_WORK = 1 << 20  # rows x `row_work` that repay waking a thread
MOST_WORK = 64 * LEAST_WORK  # in one chunk, so that Ctrl-C is prompt
WINDOW_CELLS = 1 << 16  # in one chunk, so that its window columns stay in the second-level cache
PACK_SECONDS = 20e-9  # for each padded leaf
LOAD_SECONDS = 0.06  # for the first kernel: nearly all of it for importing LLVM
MOST_DENSE = 1 << 24  # cells of the normals that `nodewise` keeps dense
WINDOW_LINES = 6  # of float64, as long as a column, in the work area of `maps.windows`
ONE_RUN = np.zeros(0, np.int64)


def scorer(
    forest: Forest | TemporalForest, column_map: ColumnMap | None = None, wait: bool = True
) -> "Scorer":
    """Without `wait`, raises `storage.NotReadyError` while another process compiles a kernel for it."""
    kernel = partial(storage.kernel, wait=wait)
    if isinstance(forest, TemporalForest):
        return Scorer(kernel("temporal.series"), PackedSeries(forest), forest.level.features, HISTORY)
    if isinstance(column_map, Windows):
        return WindowsScorer(scorer(forest, None, wait), kernel("maps.windows"), forest, column_map)
    if column_map is not None:
        mapping = kernel("maps.atoms" if isinstance(column_map, Atoms) else "maps.networks")
        return Scorer(mapping, PackedMap(forest, column_map), max(forest.features, column_map.features))
    if forest.normals is not None and follows_own_paths(forest):
        return Scorer(kernel("nodewise.oblique"), PackedNodewise(forest, forest.normals), forest.features)
    model = packed(forest)
    oblique = "estimates.oblique" if "pair_weights" in model.given else "walk.oblique"
    return Scorer(kernel("walk.axis" if forest.normals is None else oblique), model, forest.features)


def follows_own_paths(forest: Forest) -> bool:
    """Whether a register of rows takes fewer cycles through the normals on their paths than through all."""
    if forest.level_shared or forest.columns * forest.features > MOST_DENSE:
        return False
    on_paths = len(forest.trees) * forest.trees.depth * (2 * forest.features + 16)
    return on_paths < forest.columns * (forest.extension_level + 5)


def startup_seconds(forest: Forest) -> float:
    """Roughly what the first call for this forest will spend on packing it and loading its kernel."""
    return (0 if storage.loaded else LOAD_SECONDS) + PACK_SECONDS * forest.trees.cuts.size


class Scorer:
    """A kernel and the model that it reads, whose rows or columns are at most `width` wide."""

    def __init__(self, kernel: storage.Kernel, model: Packed, width: int, history: int = 0) -> None:
        self.kernel, self.model, self.history = kernel, model, history
        self.work_bytes = kernel.sizes["work_bytes"] + kernel.sizes["feature_bytes"] * (width + 1)
        self.least_rows = max(LEAST_WORK // model.row_work, 8 * history, 1)
        self.most_rows = max(MOST_WORK // model.row_work, self.least_rows)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None, starts: Any = None) -> Any:
        rows, count = np.asarray(rows), len(rows)  # The kernel reads the array object itself.
        if count < 2 * self.least_rows:
            return self.chunk(output, rows, starts)
        workers = min(count // self.least_rows, cores(), threads or count)
        # A few chunks for each thread, in case some cores are slower or busy. Each is whole tiles.
        step = min(max(count // (4 * workers), self.least_rows), self.most_rows)
        step += -(step + self.history) % self.kernel.sizes["tile_rows"]
        return in_chunks(partial(self.chunk, output), rows, starts, self.history, step, workers)

    def chunk(self, output: str, rows: np.ndarray, starts: Any) -> np.ndarray:
        results = np.empty(len(rows))
        self.run(rows, starts, output, results, np.empty(self.work_bytes, np.uint8))
        return results

    def run(self, rows: np.ndarray, starts: Any, output: str, results: np.ndarray, work: np.ndarray) -> None:
        starts = ONE_RUN if starts is None else np.ascontiguousarray(starts, np.int64)
        self.kernel.run(self.model.address, rows, rows.itemsize, starts, output == "score", results, work)


class WindowsScorer(Scorer):
    """One kernel writes a chunk's columns, and the forest's own reads them."""

    def __init__(self, walk: Scorer, kernel: storage.Kernel, forest: Forest, windows: Windows) -> None:
        self.walk, self.columns = walk, windows.columns
        super().__init__(kernel, PackedMap(forest, windows), 0, windows.history)
        self.least_rows = self.most_rows = max(4 * windows.history, WINDOW_CELLS // windows.columns, 256)

    def chunk(self, output: str, rows: np.ndarray, starts: Any) -> np.ndarray:
        # An odd number of cache lines, since columns a power of two apart would evict one another.
        pitch = ((len(rows) + self.kernel.sizes["tile_rows"]) // 8 | 1) * 8
        columns = np.empty((self.columns, pitch))
        self.run(rows, starts, output, columns, np.zeros((WINDOW_LINES, pitch)))
        return self.walk.chunk(output, columns[:, : len(rows)].T, None)
