"""The CPU backend: Numba kernels, vectorised across rows, on every core.

`packing` lays a forest out for `kernels`, which take a tile of rows through `prepare`, `gaps`,
`envelope`, `estimates` and `walk`. Those are written with `vectors` and `memory`, and imported, along
with Numba, only when `loading` finds no compiled kernel on disk. `nodewise` is
another walk, which is quicker for some forests.
"""

import ctypes
from collections.abc import Iterable
from functools import partial

import numpy as np

from gpu_iforest.backends.cpu import loading
from gpu_iforest.backends.cpu.packing import Packed, heaps
from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.devices import cores
from gpu_iforest.forest import Forest

__all__ = ["CpuScorer", "startup_seconds"]

LEAST_WORK = 1 << 20  # rows x (nodes met + 8 x features + terms / 8) that repay waking a thread
MOST_WORK = 64 * LEAST_WORK  # in one chunk, so that Ctrl-C is prompt
PACK_SECONDS = 50e-9  # for each padded leaf
MOST_DENSE = 1 << 24  # cells of the normals that `nodewise` keeps dense
ARGUMENTS = [ctypes.c_void_p, *[ctypes.py_object] * 3, *[ctypes.c_ssize_t] * 4]  # as `kernels` lists them


def _kernel_name(forest: Forest) -> str:
    if forest.normals is None:
        return "kernels.axis"
    if forest.level_shared or forest.columns * forest.features > MOST_DENSE:
        return "kernels.oblique"
    # Roughly the cycles of a register of rows, through the normals on their paths or through them all.
    on_paths = len(forest.trees) * forest.trees.depth * (2 * forest.features + 16)
    return (
        "nodewise.oblique" if on_paths < forest.columns * (forest.extension_level + 5) else "kernels.oblique"
    )


def _aligned(table: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line."""
    room = np.empty(table.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: table.nbytes].view(table.dtype).reshape(table.shape)
    copy[:] = table
    return copy


def startup_seconds(forest: Forest) -> float:
    """Roughly what the first call for this forest will spend on packing it and loading its kernel."""
    return loading.seconds_to_load() + PACK_SECONDS * forest.trees.cuts.size


class CpuScorer:
    def __init__(self, forest: Forest) -> None:
        name = _kernel_name(forest)
        packed = Packed(forest)
        terms, self.tensors = packed.step_terms[packed.tree_steps[packed.trees]], []
        extra = [ctypes.py_object] * 2 * (name == "nodewise.oblique")
        self.kernel, self.packed = loading.kernel(name, *ARGUMENTS, *extra), ctypes.byref(packed)
        if extra and forest.normals is not None:
            width = forest.features + -forest.features % self.kernel.sizes["stride"]
            self.tensors = [heaps(forest.trees, width), _aligned(forest.normals.dense(width))]
        self.row_work = len(forest.trees) * forest.trees.depth + 8 * forest.features + terms // 8
        sizes = self.kernel.sizes
        self.tile_rows = sizes["tile_rows"]
        self.work_bytes = sizes["work_bytes"] + sizes["feature_bytes"] * (forest.features + 1)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None = None) -> np.ndarray:
        """(rows,) float64 "score" or "path", for (rows, features) float32 or float64 of any strides."""
        rows, count = np.asarray(rows), len(rows)  # The kernel reads the array object itself.
        results = np.empty(count)
        if count * self.row_work < 2 * LEAST_WORK:
            self.write(rows, output, results, (0,), count)
            return results
        workers = min(count * self.row_work // LEAST_WORK, cores(), threads or count)
        # A few chunks for each thread, in case some cores are slower or busy.
        step = min(max(count * self.row_work // (4 * workers), LEAST_WORK), MOST_WORK) // self.row_work
        step += self.tile_rows - step % self.tile_rows
        share(partial(self.write, rows, output, results, step=step), range(0, count, step), workers)
        return results

    def write(
        self, rows: np.ndarray, output: str, results: np.ndarray, starts: Iterable[int], step: int
    ) -> None:
        """Write the results of up to `step` rows from each of `starts`."""
        work, scores = np.empty(self.work_bytes, np.uint8), output == "score"
        for start in starts:
            self.kernel.run(
                self.packed, rows, results, work, rows.itemsize, start, step, scores, *self.tensors
            )
