"""Forests over a column map on the CPU: the maps' tensors as the kernels in `maps` read them."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import ARGUMENTS, CpuScorer, loading
from gpu_iforest.backends.cpu.packing import Packed, heaps
from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.devices import cores
from gpu_iforest.forest import Forest
from gpu_iforest.forest.atoms import Atoms
from gpu_iforest.forest.maps import chunks_of
from gpu_iforest.forest.networks import MAX_UNITS, Networks
from gpu_iforest.forest.windows import Windows

BLOCK = 4  # products summed at once: enough to keep the multipliers busy, and few enough not to spill
CHUNK_TERMS = 1 << 24  # of the products in one chunk of rows, which is about a millisecond
CHUNK_CELLS = 1 << 16  # so that a chunk's window columns stay in the second-level cache
CHUNK_ROWS = 256  # of windows, at least

_ARRAY, _NUMBER = ctypes.py_object, ctypes.c_ssize_t


def _blocks(*parts: np.ndarray) -> np.ndarray:
    """(..., units, terms) arrays side by side, as (..., blocks x terms x BLOCK), padded with units of 0."""
    table = np.concatenate(parts, axis=-1, dtype=np.float64)
    *leading, units, terms = table.shape
    table = np.pad(table, [*[(0, 0)] * len(leading), (0, -units % BLOCK), (0, 0)])
    return table.reshape(*leading, -1, BLOCK, terms).swapaxes(-1, -2).reshape(*leading, -1)


class _FusedScorer:
    """One kernel takes a tile of rows through the map and the trees."""

    def __init__(self, name: str, forest: Forest, column_map: Atoms | Networks, *tensors: np.ndarray) -> None:
        self.tensors = [np.stack([column_map.scaling.center, column_map.scaling.scale]), *tensors]
        self.kernel = loading.kernel(name, *ARGUMENTS, *[_ARRAY] * len(self.tensors))
        self.packed, sizes = ctypes.byref(Packed(forest)), self.kernel.sizes
        tile = sizes["tile_rows"]
        doubles = tile * column_map.features + 2 * sizes["lanes"] * MAX_UNITS
        self.work_bytes = sizes["work_bytes"] + 4 * tile * forest.features + 8 * doubles
        self.step = (
            CHUNK_TERMS // (tensors[0].size + 8 * forest.trees.depth * len(forest.trees)) // tile + 1
        ) * tile

    def __call__(self, rows: np.ndarray, output: str, threads: int | None, runs: Any) -> np.ndarray:
        rows, results = np.asarray(rows), np.empty(len(rows))

        def score(starts: Iterator[int]) -> None:
            given = self.packed, rows, results, np.empty(self.work_bytes, np.uint8), rows.itemsize
            for start in starts:
                self.kernel.run(*given, start, self.step, output == "score", *self.tensors)

        share(score, range(0, len(rows), self.step), min(threads or cores(), cores()))
        return results


class CpuAtomsScorer(_FusedScorer):
    def __init__(self, forest: Forest, atoms: Atoms) -> None:
        left_out = [atoms.alpha == 0, atoms.alpha == 1]  # and so of size 0
        blocks = _blocks(*atoms.terms[0], *atoms.terms[1])
        super().__init__("maps.atoms", forest, atoms, blocks, np.where(left_out, np.inf, atoms.usual_sizes))


class CpuNetworksScorer(_FusedScorer):
    def __init__(self, forest: Forest, networks: Networks) -> None:
        blocks = np.hstack([_blocks(layer.weights, layer.gain, layer.offset) for layer in networks.layers])
        units = np.array([layer.gain.shape[1] for layer in networks.layers], np.int64)
        super().__init__(
            "maps.networks", forest, networks, np.ascontiguousarray(blocks), units, heaps(forest.trees)
        )


class CpuWindowsScorer:
    """A thread writes a chunk's columns, and the forest's own kernel reads them."""

    def __init__(self, forest: Forest, windows: Windows) -> None:
        self.windows, self.walk = windows, forest.cache.setdefault("cpu", CpuScorer(forest))
        self.kernel = loading.kernel("maps.windows", _ARRAY, _NUMBER, _NUMBER, _ARRAY, _ARRAY)

    def __call__(self, rows: np.ndarray, output: str, threads: int | None, runs: Any) -> np.ndarray:
        rows, results, windows, tile = (
            np.asarray(rows),
            np.empty(len(rows)),
            self.windows,
            self.walk.tile_rows,
        )
        step = -(-max(CHUNK_ROWS, 4 * windows.history, CHUNK_CELLS // windows.columns) // tile) * tile
        chunks = chunks_of(len(rows), step, windows.history, runs)
        # An odd number of cache lines, since columns a power of two apart would evict one another.
        pitch = (min(step + windows.history, len(rows)) // 8 + self.kernel.sizes["lanes"] // 4 + 1 | 1) * 8

        def score(numbers: Iterator[int]) -> None:
            columns, lines = np.empty((windows.columns, pitch)), np.zeros((5, pitch))
            for past, start, stop in map(chunks.__getitem__, numbers):
                self.kernel.run(rows[past:stop], rows.itemsize, windows.length, columns, lines)
                own = columns[:, start - past : stop - past].T
                self.walk.write(own, output, results[start:stop], (0,), stop - start)

        share(score, range(len(chunks)), min(threads or cores(), cores()))
        return results
