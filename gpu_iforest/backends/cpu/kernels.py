"""The kernels for an axis-parallel and an oblique forest, and the stages that the others share with them."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import gaps
from gpu_iforest.backends.cpu.calls import Call, some_rows
from gpu_iforest.backends.cpu.envelope import judge_readings, judge_residuals
from gpu_iforest.backends.cpu.memory import after, load, pointer, store
from gpu_iforest.backends.cpu.models import CACHE_LINE
from gpu_iforest.backends.cpu.packing import PackedForest
from gpu_iforest.backends.cpu.prepare import find_gaps, read_tile, snap
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import jit, where
from gpu_iforest.backends.cpu.walk import walk_axis, walk_oblique
from gpu_iforest.forest.scaling import MAX_VALUE
from gpu_iforest.forest.score import half_power

# Where each array starts in the work area, in bytes. A kernel that needs more puts it after the tile.
TOTALS, DIVISORS, MARKS, SPILL, GAPS = range(0, 5 * TILE * 8, TILE * 8)
TILE_START = (GAPS + gaps.WORK_BYTES + CACHE_LINE) & -CACHE_LINE
UNBOUNDED = np.float32(np.inf)

jit(half_power)


def sizes(more_bytes: int = 0, more_a_feature: int = 0) -> dict[str, int]:
    """The SIZES of a module whose kernels need so much after the tile."""
    work_bytes = CACHE_LINE + TILE_START + more_bytes
    return {"tile_rows": TILE, "work_bytes": work_bytes, "feature_bytes": 4 * TILE + more_a_feature}


SIZES = sizes()


@jit
def tile_of(work: int) -> Any:
    return pointer(work + TILE_START, np.float32)


@jit
def finish(forest: Any, work: int, scores: int, count: int, results: Any) -> None:
    """Write `count` results, from the TOTALS and DIVISORS."""
    totals, divisors = pointer(work + TOTALS, np.float64), pointer(work + DIVISORS, np.float64)
    for first in range(0, count, LANES):
        paths = load(totals, first, LANES) / forest.unit / load(divisors, first, LANES)
        if scores:
            empty = np.isnan(paths)
            paths = where(empty, np.nan, half_power(where(empty, 0, paths) / forest.normaliser))
        store(totals, first, paths)
    for row in range(count):
        results[row] = totals[row]


@jit
def prepare_oblique(forest: Any, work: int) -> Any:
    """The rest of `Forest.prepare`, for a tile that has been read. Returns each row's largest magnitude."""
    tile, divisors, marks = (
        tile_of(work),
        pointer(work + DIVISORS, np.float64),
        pointer(work + MARKS, np.float32),
    )
    has_gaps, has_envelope = find_gaps(forest, tile, divisors), forest.voids > 0
    if has_envelope:
        judge_readings(forest, tile, marks)
    if has_gaps:
        gaps.fill_gaps(forest, tile, work + GAPS)
    if has_envelope:
        judge_residuals(forest, tile, marks, divisors)
    return snap(forest, tile)


def axis(forest: PackedForest, call: Call) -> None:
    work, tile = call.work, tile_of(call.work)
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, UNBOUNDED, tile)
        has_gaps = find_gaps(forest, tile, pointer(work + DIVISORS, np.float64))
        walk_axis(forest, tile, rows.length, has_gaps, work + SPILL, work + TOTALS)
        finish(forest, work, call.scores, rows.length, after(call.results, first))


def oblique(forest: PackedForest, call: Call) -> None:
    work, tile = call.work, tile_of(call.work)
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, MAX_VALUE, tile)
        prepare_oblique(forest, work)
        walk_oblique(forest, tile, rows.length, False, work + SPILL, work + TOTALS)
        finish(forest, work, call.scores, rows.length, after(call.results, first))
