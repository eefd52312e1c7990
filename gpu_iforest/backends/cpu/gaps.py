"""`Relations.filled` for a tile. Rows with the same number of gaps in a block are solved side by side."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.memory import gather, load, pointer, store
from gpu_iforest.backends.cpu.prepare import narrowed
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import any_true, arange, convert, count_bits, full, jit, where
from gpu_iforest.forest.relations import MAX_BLOCK
from gpu_iforest.forest.scaling import MAX_VALUE

# Where each array starts in the work area, in bytes.
KNOWN = 0  # (size, TILE) float64: the block's values, with 0.0 for the gaps
RIGHTS = KNOWN + MAX_BLOCK * TILE * 8  # (size, TILE) float64: each member's right-hand side
MASKS = RIGHTS + MAX_BLOCK * TILE * 8  # (2, TILE) int32: a bit for each missing member, and their number
QUEUES = MASKS + 2 * TILE * 4  # (size + 1, TILE) int32: the rows that have each number of gaps
LENGTHS = QUEUES + (MAX_BLOCK + 1) * TILE * 4  # (size + 1,) int32: of the queues
PLACES = LENGTHS + 2 * MAX_BLOCK * 4  # (gaps, LANES) int32: the missing members
SOLUTION = PLACES + MAX_BLOCK * LANES * 4  # (gaps, LANES) float32
SYSTEM = SOLUTION + MAX_BLOCK * LANES * 4  # (gaps, gaps + 1, LANES) float64: matrix and right-hand side
WORK_BYTES = SYSTEM + MAX_BLOCK * (MAX_BLOCK + 1) * LANES * 8


@jit
def fill_gaps(forest: Any, tile: Any, work: int) -> None:
    masks, queues = pointer(work + MASKS, np.int32), pointer(work + QUEUES, np.int32)
    lengths = pointer(work + LENGTHS, np.int32)
    for block in range(forest.blocks):
        first = block * forest.size
        if not _right_sides(forest, first, tile, work):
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
                _fill_batch(forest, first, gaps, gaps * TILE + start, count, tile, work)


@jit
def _right_sides(forest: Any, first: int, tile: Any, work: int) -> bool:
    """Write MASKS and RIGHTS for the block whose first slot is `first`, unless it has no gaps."""
    known, rights = pointer(work + KNOWN, np.float64), pointer(work + RIGHTS, np.float64)
    size, masks = forest.size, full(TILE, 0, np.int32)
    for member in range(size):
        values = load(tile, forest.members[first + member] * TILE, TILE)
        masks = where(np.isnan(values), masks | (1 << member), masks)
        store(known, member * TILE, convert(where(np.isnan(values), 0, values), np.float64))
    if not any_true(count_bits(masks) > 0):
        return False
    store(pointer(work + MASKS, np.int32), 0, masks)
    store(pointer(work + MASKS, np.int32), TILE, count_bits(masks))
    for slot in range(first, first + size):
        if any_true(np.isnan(load(tile, forest.members[slot] * TILE, TILE))):
            right = full(TILE, forest.target[slot], np.float64)
            for member in range(size):
                right -= load(known, member * TILE, TILE) * forest.precision[slot * size + member]
            store(rights, (slot - first) * TILE, right)
    return True


@jit
def _fill_batch(forest: Any, first: int, gaps: int, start: int, count: int, tile: Any, work: int) -> None:
    """Fill the `count` rows listed from QUEUES[start] on, each of which has `gaps` gaps in this block."""
    queues, places = pointer(work + QUEUES, np.int32), pointer(work + PLACES, np.int32)
    system, solution = pointer(work + SYSTEM, np.float64), pointer(work + SOLUTION, np.float32)
    rows = where(arange(LANES) < count, load(queues, start, LANES), queues[start])
    masks, width = gather(pointer(work + MASKS, np.int32), rows, 4), (gaps + 1) * LANES
    for i in range(gaps):
        place = count_bits((masks & -masks) - 1)
        masks &= masks - 1
        store(places, i * LANES, place)
        right = gather(pointer(work + RIGHTS, np.float64), place * TILE + rows, 8)
        store(system, i * width + gaps * LANES, right)
        for j in range(i + 1):
            cells = (place + first) * forest.size + load(places, j * LANES, LANES)
            store(system, j * width + i * LANES, gather(forest.precision, cells, 8))
    _solve(system, gaps)
    for i in range(gaps):
        store(solution, i * LANES, narrowed(load(system, i * width + gaps * LANES, LANES), MAX_VALUE))
        for lane in range(count):
            feature = forest.members[first + places[i * LANES + lane]]
            tile[feature * TILE + queues[start + lane]] = solution[i * LANES + lane]


@jit
def _solve(system: Any, gaps: int) -> None:
    """As `forest.relations._solved`, with the right-hand side as the last column."""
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
