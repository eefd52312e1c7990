"""From the caller's rows to a tile: (features, TILE) float32, as `Forest.prepare` makes them."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.compiler import jit
from gpu_iforest.backends.cpu.memory import gather, load, pointer, prefetch, store
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import any_true, arange, convert, full, larger, view, where
from gpu_iforest.forest.normals import MIN_PEAK, ROW_BITS

TINY = np.finfo(np.float32).tiny
MAGIC = 1.5 * 2 ** (24 - ROW_BITS)


@jit
def narrowed(values: Any, limit: Any) -> Any:
    """Float64 values as float32, flushed, and clipped to a power of two or infinity."""
    small = convert(values, np.float32)
    small = where(small > limit, limit, where(small < -limit, -limit, small))
    return where(abs(small) < TINY, 0, small)


@jit
def read_tile(forest: Any, rows: Any, count: int, limit: Any, tile: Any) -> None:
    """Standardise `count` rows, given as (address, row stride, column stride, item size), into the tile.

    The rest of the tile is 0.0, and so is a feature after the last, which pads blocks.
    """
    address, row_stride, column_stride, item_size = rows
    for feature in range(0 if count < TILE else forest.features, forest.features + 1):
        store(tile, feature * TILE, full(TILE, 0, np.float32))
    by_column = row_stride == item_size
    for first in range(0, count, LANES):
        places = where(arange(LANES) < count - first, arange(LANES), 0)
        adjacent = by_column and count - first >= LANES
        start = address + first * row_stride
        for feature in range(forest.features):
            cell = start + feature * column_stride
            # As much of the next tile as is read of this one, so that it arrives during the walk.
            ahead = (cell if by_column else start + feature * LANES * item_size) + TILE * row_stride
            prefetch(ahead)
            if item_size == 8:
                prefetch(ahead + LANES * 4)
                doubles = pointer(cell, np.float64)
                values = load(doubles, 0, LANES) if adjacent else gather(doubles, places, row_stride)
            else:
                floats = pointer(cell, np.float32)
                singles = load(floats, 0, LANES) if adjacent else gather(floats, places, row_stride)
                values = convert(singles, np.float64)
            values = (values - forest.center[feature]) * forest.scale[feature]
            store(tile, feature * TILE + first, narrowed(values, limit))


@jit
def find_gaps(forest: Any, tile: Any, divisors: Any) -> bool:
    """Whether the tile has NaN. Starts each row's divisor at 1, or at NaN if it has nothing else."""
    gaps = full(TILE, 0, np.int32)
    for feature in range(forest.features):
        gaps = where(np.isnan(load(tile, feature * TILE, TILE)), gaps + 1, gaps)
    store(divisors, 0, where(gaps < forest.features, full(TILE, 1, np.float64), np.nan))
    return any_true(gaps > 0)


@jit
def snap(forest: Any, tile: Any) -> Any:
    """As `forest.normals.snapped`. Returns each row's largest magnitude."""
    peak = full(TILE, MIN_PEAK, np.float32)
    for feature in range(forest.features):
        peak = larger(abs(load(tile, feature * TILE, TILE)), peak)
    magic = view(view(peak, np.int32) & 0x7F800000, np.float32) * MAGIC
    for feature in range(forest.features):
        store(tile, feature * TILE, (load(tile, feature * TILE, TILE) + magic) - magic)
    return peak
