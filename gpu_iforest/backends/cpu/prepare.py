"""From the caller's rows to a tile: (features, TILE) float32, as `Forest.prepare` makes them."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import some_rows
from gpu_iforest.backends.cpu.memory import gather, load, pointer, prefetch, store
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    any_true,
    arange,
    convert,
    full,
    jit,
    larger,
    smaller,
    view,
    where,
)
from gpu_iforest.forest.normals import MIN_PEAK, ROW_BITS

TINY = np.finfo(np.float32).tiny
MAGIC = 1.5 * 2 ** (24 - ROW_BITS)


@jit
def clipped(values: Any, limit: Any) -> Any:
    """NaN stays NaN."""
    return larger(-limit, smaller(limit, values))


@jit
def narrowed(values: Any, limit: Any) -> Any:
    """Float64 values as float32, flushed, and clipped to a power of two or infinity."""
    small = clipped(convert(values, np.float32), limit)
    return where(abs(small) < TINY, 0, small)


@jit
def readings(rows: Any, feature: int) -> Any:
    """One feature of at most LANES `Rows`, as float64. After the last row, the first is repeated."""
    cell = rows.address + feature * rows.column_stride
    adjacent = rows.row_stride == rows.item_size and rows.length == LANES
    places = where(arange(LANES) < rows.length, arange(LANES), 0)
    if rows.item_size == 8:
        doubles = pointer(cell, np.float64)
        return load(doubles, 0, LANES) if adjacent else gather(doubles, places, rows.row_stride)
    floats = pointer(cell, np.float32)
    return convert(
        load(floats, 0, LANES) if adjacent else gather(floats, places, rows.row_stride), np.float64
    )


@jit
def read_tile(forest: Any, rows: Any, limit: Any, tile: Any) -> None:
    """Standardise at most TILE `Rows` into the tile.

    The rest of the tile is 0.0, and so is a feature after the last, which pads blocks.
    """
    for feature in range(0 if rows.length < TILE else forest.features, forest.features + 1):
        store(tile, feature * TILE, full(TILE, 0, np.float32))
    step = rows.column_stride if rows.row_stride == rows.item_size else LANES * rows.item_size
    for first in range(0, rows.length, LANES):
        some = some_rows(rows, first, LANES)
        for feature in range(forest.features):
            # As much of the next tile as is read of this one, so that it arrives during the walk.
            ahead = some.address + feature * step + TILE * rows.row_stride
            prefetch(ahead)
            if rows.item_size == 8:
                prefetch(ahead + LANES * 4)
            values = (readings(some, feature) - forest.center[feature]) * forest.scale[feature]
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
