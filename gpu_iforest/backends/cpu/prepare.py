"""From the caller's rows to a tile: (features, TILE) float32, as `Forest.prepare` makes them."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import some_rows
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    any_true,
    arange,
    convert,
    full,
    gather,
    jit,
    load,
    pointer,
    prefetch,
    store,
    view,
)
from gpu_iforest.forest.columns import MAX_BLOCK, MAX_VALUE, MIN_PEAK, ROW_BITS

TINY, UNBOUNDED = np.finfo(np.float32).tiny, np.float32(np.inf)
MAGIC = 1.5 * 2 ** (24 - ROW_BITS)


@jit
def clipped(values: Any, limit: Any) -> Any:
    """NaN stays NaN."""
    return max(min(values, limit), -limit)


@jit
def narrowed(values: Any, limit: Any) -> Any:
    """Float64 values as float32, flushed, and clipped to a power of two or infinity."""
    small = clipped(convert(values, np.float32), limit)
    return np.where(abs(small) < TINY, 0, small)


@jit
def readings(rows: Any, feature: int) -> Any:
    """One feature of at most LANES `Rows`, as float64. After the last row, the first is repeated."""
    cell = rows.address + feature * rows.column_stride
    adjacent = rows.row_stride == rows.item_size and rows.length == LANES
    places = np.where(arange(LANES) < rows.length, arange(LANES), 0)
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
def find_gaps(forest: Any, work: Any) -> bool:
    """Whether the tile has NaN. Starts each row's divisor at 1, or at NaN if it has nothing else."""
    gaps = full(TILE, 0, np.int32)
    for feature in range(forest.features):
        gaps = np.where(np.isnan(load(work.tile, feature * TILE, TILE)), gaps + 1, gaps)
    store(work.divisors, 0, np.where(gaps < forest.features, full(TILE, 1, np.float64), np.nan))
    return any_true(gaps > 0)


@jit
def _snap(forest: Any, tile: Any) -> Any:
    """As `forest.columns.snapped`. Returns each row's largest magnitude."""
    peak = full(TILE, MIN_PEAK, np.float32)
    for feature in range(forest.features):
        peak = max(peak, abs(load(tile, feature * TILE, TILE)))
    magic = view(view(peak, np.int32) & 0x7F800000, np.float32) * MAGIC
    for feature in range(forest.features):
        store(tile, feature * TILE, (load(tile, feature * TILE, TILE) + magic) - magic)
    return peak


@jit
def _judge(forest: Any, axis: int, along: Any, marks: Any) -> None:
    distance = abs(along - forest.middle[axis]) * forest.reach[axis]
    store(marks, 0, max(load(marks, 0, TILE), distance))
    breached = (along < forest.low[axis]) | (along > forest.high[axis])
    if any_true(breached):
        store(marks, TILE, np.where(breached, 1, load(marks, TILE, TILE)))


@jit
def _judge_readings(forest: Any, tile: Any, marks: Any) -> None:
    """Start the marks of `Envelope.divisors` from the readings, while the gaps are still NaN."""
    store(marks, 0, full(TILE, 0.5, np.float32))
    store(marks, TILE, full(TILE, 0, np.float32))
    for feature in range(forest.features):
        values = load(tile, feature * TILE, TILE)
        _judge(forest, feature, values, marks)
        for gap in range(forest.voids):
            edge = 2 * gap * forest.features + feature
            above, below = forest.void[edge], forest.void[edge + forest.features]
            if above < below:
                store(marks, TILE, np.where((values > above) & (values < below), 1, load(marks, TILE, TILE)))


@jit
def _judge_residuals(forest: Any, tile: Any, marks: Any, divisors: Any) -> None:
    """Add the residuals of the filled tile to the marks, and multiply the divisors by the verdict."""
    size = forest.size
    for block in range(forest.blocks):
        for slot in range(block * size, (block + 1) * size):
            if forest.members[slot] == forest.features:
                continue
            total = full(TILE, 0, np.float32)
            for member in range(size):
                values = load(tile, forest.members[block * size + member] * TILE, TILE)
                total += values * forest.weights[slot * size + member]
            _judge(forest, forest.features + forest.members[slot], total, marks)
    stretch = 1 + forest.weight * convert(load(marks, 0, TILE) - 0.5, np.float64)
    stretch = np.where(load(marks, TILE, TILE) > 0, stretch * forest.breach, stretch)
    store(divisors, 0, load(divisors, 0, TILE) * stretch)


@jit
def _fill_gaps(forest: Any, work: Any) -> None:
    """As `Relations.filled`. Rows with the same number of gaps in a block are solved side by side."""
    masks, queues, lengths = work.masks, work.queues, work.lengths
    for block in range(forest.blocks):
        first = block * forest.size
        if not _right_sides(forest, first, work):
            continue
        store(lengths, 1, full(MAX_BLOCK, 0, np.int32))
        lengths[0] = 0
        for row in range(TILE):
            gaps = masks[TILE + row]
            queues[gaps * TILE + lengths[gaps]] = row
            lengths[gaps] += 1
        for gaps in range(1, forest.size + 1):
            for start in range(0, lengths[gaps], LANES):
                count = min(LANES, lengths[gaps] - start)
                _fill_batch(forest, first, gaps, gaps * TILE + start, count, work)


@jit
def _right_sides(forest: Any, first: int, work: Any) -> bool:
    """Write the masks and rights for the block whose first slot is `first`, unless it has no gaps."""
    tile, size, masks = work.tile, forest.size, full(TILE, 0, np.int32)
    for member in range(size):
        values = load(tile, forest.members[first + member] * TILE, TILE)
        masks = np.where(np.isnan(values), masks | (1 << member), masks)
        store(work.known, member * TILE, convert(np.where(np.isnan(values), 0, values), np.float64))
    if not any_true(np.bitwise_count(masks) > 0):
        return False
    store(work.masks, 0, masks)
    store(work.masks, TILE, np.bitwise_count(masks))
    for slot in range(first, first + size):
        if any_true(np.isnan(load(tile, forest.members[slot] * TILE, TILE))):
            right = full(TILE, forest.target[slot], np.float64)
            for member in range(size):
                right -= load(work.known, member * TILE, TILE) * forest.precision[slot * size + member]
            store(work.rights, (slot - first) * TILE, right)
    return True


@jit
def _fill_batch(forest: Any, first: int, gaps: int, start: int, count: int, work: Any) -> None:
    """Fill the `count` rows listed from queues[start] on, each of which has `gaps` gaps in this block."""
    queues, places, system, solution = work.queues, work.places, work.system, work.solution
    rows = np.where(arange(LANES) < count, load(queues, start, LANES), queues[start])
    masks, width = gather(work.masks, rows, 4), (gaps + 1) * LANES
    for i in range(gaps):
        place = np.bitwise_count((masks & -masks) - 1)
        masks &= masks - 1
        store(places, i * LANES, place)
        right = gather(work.rights, place * TILE + rows, 8)
        store(system, i * width + gaps * LANES, right)
        for j in range(i + 1):
            cells = (place + first) * forest.size + load(places, j * LANES, LANES)
            store(system, j * width + i * LANES, gather(forest.precision, cells, 8))
    _solve(system, gaps)
    for i in range(gaps):
        store(solution, i * LANES, narrowed(load(system, i * width + gaps * LANES, LANES), MAX_VALUE))
        for lane in range(count):
            feature = forest.members[first + places[i * LANES + lane]]
            work.tile[feature * TILE + queues[start + lane]] = solution[i * LANES + lane]


@jit
def _solve(system: Any, gaps: int) -> None:
    """As `forest.columns._solved`, with the right-hand side as the last column."""
    width, last = (gaps + 1) * LANES, gaps * LANES
    for pivot in range(gaps - 1):
        diagonal = load(system, pivot * (width + LANES), LANES)
        for i in range(pivot + 1, gaps):
            factor = load(system, pivot * width + i * LANES, LANES) / diagonal
            for j in range(i * LANES, width, LANES):
                change = factor * load(system, pivot * width + j, LANES)
                store(system, i * width + j, load(system, i * width + j, LANES) - change)
    for pivot in range(gaps - 1, -1, -1):
        value = load(system, pivot * width + last, LANES) / load(system, pivot * (width + LANES), LANES)
        store(system, pivot * width + last, value)
        for i in range(pivot):
            change = load(system, i * width + pivot * LANES, LANES) * value
            store(system, i * width + last, load(system, i * width + last, LANES) - change)


@jit
def prepare_oblique(forest: Any, work: Any) -> Any:
    """The rest of `Forest.prepare`, for a tile that has been read. Returns each row's largest magnitude."""
    has_gaps, has_envelope = find_gaps(forest, work), forest.voids > 0
    if has_envelope:
        _judge_readings(forest, work.tile, work.marks)
    if has_gaps:
        _fill_gaps(forest, work)
    if has_envelope:
        _judge_residuals(forest, work.tile, work.marks, work.divisors)
    return _snap(forest, work.tile)
