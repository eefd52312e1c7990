"""The two kernels. Each takes its rows a tile at a time through every stage, within the cache.

Arguments: the `Packed` forest; three NumPy arrays, which are the rows, their results and a work area; the
rows' item size; the first row to score, and how many at most; and whether scores or paths are wanted.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import estimates, gaps
from gpu_iforest.backends.cpu.compiler import jit
from gpu_iforest.backends.cpu.envelope import judge_readings, judge_residuals
from gpu_iforest.backends.cpu.memory import array_layout, load, pointer, store, unpacked
from gpu_iforest.backends.cpu.prepare import find_gaps, read_tile, snap
from gpu_iforest.backends.cpu.target import LANES, TILE, VNNI
from gpu_iforest.backends.cpu.vectors import where
from gpu_iforest.backends.cpu.walk import walk_axis, walk_oblique
from gpu_iforest.forest.scaling import MAX_VALUE
from gpu_iforest.forest.score import half_power

# Where each array starts in the work area, in bytes.
TOTALS, DIVISORS, MARKS, SPILL, GAPS = range(0, 5 * TILE * 8, TILE * 8)
CACHE_LINE = 64
TILE_START = (GAPS + gaps.WORK_BYTES + CACHE_LINE) & -CACHE_LINE
SIZES = {
    "tile_rows": TILE,
    "work_bytes": CACHE_LINE + TILE_START + estimates.WORK_BYTES,
    "feature_bytes": TILE * (4 + 2),  # more of the work area: the tile, and its coarse copy
}

UNBOUNDED = np.float32(np.inf)

_half_power = jit(half_power)


@jit
def _finish(forest: Any, work: int, scores: int, count: int, results: Any) -> None:
    totals, divisors = pointer(work + TOTALS, np.float64), pointer(work + DIVISORS, np.float64)
    for first in range(0, count, LANES):
        paths = load(totals, first, LANES) / forest.unit / load(divisors, first, LANES)
        if scores:
            empty = np.isnan(paths)
            paths = where(empty, np.nan, _half_power(where(empty, 0, paths) / forest.normaliser))
        store(totals, first, paths)
    for row in range(count):
        results[row] = totals[row]


@jit
def _opened(rows: int, results: int, area: int) -> tuple[int, int, int, int, int, int]:
    """The rows' address, number and two strides; the results' address; the work area's, on a cache line."""
    address, shape, strides = array_layout(rows)
    work = (array_layout(area)[0] + CACHE_LINE - 1) & -CACHE_LINE
    return address, shape[0], strides[0], strides[1], array_layout(results)[0], work


def axis(
    packed: int, rows: int, results: int, area: int, item_size: int, start: int, most: int, scores: int
) -> None:
    forest = unpacked(packed)
    address, count, row_stride, column_stride, target, work = _opened(rows, results, area)
    tile, stop = pointer(work + TILE_START, np.float32), min(start + most, count)
    for first in range(start, stop, TILE):
        cells = (address + first * row_stride, row_stride, column_stride, item_size)
        used = min(TILE, stop - first)
        read_tile(forest, cells, used, UNBOUNDED, tile)
        has_gaps = find_gaps(forest, tile, pointer(work + DIVISORS, np.float64))
        walk_axis(forest, tile, used, has_gaps, work + SPILL, work + TOTALS)
        _finish(forest, work, scores, used, pointer(target + 8 * first, np.float64))


@jit
def prepare_oblique(forest: Any, cells: Any, used: int, work: int) -> Any:
    """Fill the tile and the divisors, as `Forest.prepare` does. Returns each row's largest magnitude."""
    tile = pointer(work + TILE_START, np.float32)
    divisors, marks = pointer(work + DIVISORS, np.float64), pointer(work + MARKS, np.float32)
    read_tile(forest, cells, used, MAX_VALUE, tile)
    has_gaps = find_gaps(forest, tile, divisors)
    if forest.has_envelope:
        judge_readings(forest, tile, marks)
    if has_gaps:
        gaps.fill_gaps(forest, tile, work + GAPS)
    if forest.has_envelope:
        judge_residuals(forest, tile, marks, divisors)
    return snap(forest, tile)


def oblique(
    packed: int, rows: int, results: int, area: int, item_size: int, start: int, most: int, scores: int
) -> None:
    forest = unpacked(packed)
    address, count, row_stride, column_stride, target, work = _opened(rows, results, area)
    tile, stop = pointer(work + TILE_START, np.float32), min(start + most, count)
    for first in range(start, stop, TILE):
        cells = (address + first * row_stride, row_stride, column_stride, item_size)
        used = min(TILE, stop - first)
        peak = prepare_oblique(forest, cells, used, work)
        if VNNI:
            estimates.coarsen(forest, tile, peak)
        walk_oblique(forest, tile, used, False, work + SPILL, work + TOTALS)
        _finish(forest, work, scores, used, pointer(target + 8 * first, np.float64))
