"""The kernel for oblique forests whose nodes have normals of their own.

`walk` would project every row on every normal. Here a row meets only the normals on its own path:
a register holds part of one row, and not one feature of many rows.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import BATCH, Call, sizes, some_rows
from gpu_iforest.backends.cpu.packing import CACHE_LINE, PackedNodewise
from gpu_iforest.backends.cpu.prepare import prepare_oblique, read_tile
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    I32,
    Vector,
    after,
    convert,
    full,
    gather,
    instruction,
    jit,
    load,
    multiply_add,
    shuffle,
    store,
)
from gpu_iforest.backends.cpu.walk import finish
from gpu_iforest.forest.columns import MAX_VALUE

SQUARE = LANES * LANES  # a register for each of a register of rows
STRIDE = CACHE_LINE // 4  # normals are whole cache lines, and the first needs no loop
SIZES = sizes(4 * BATCH * STRIDE, 4 * BATCH)  # the batch by rows, and its padding


@instruction(lambda normals, places, nodes: Vector(normals.dtype, SQUARE))
def _normals_at(builder: Any, result: Vector, normals: Any, places: Any, nodes: Any) -> Any:
    """For each of the first LANES `nodes`, a register from normals[places[node]] on."""
    parts = []
    for lane in range(LANES):
        place = builder.load(builder.gep(places, [builder.load(builder.gep(nodes, [I32(lane)]))]))
        start = builder.bitcast(builder.gep(normals, [place]), result.register.as_pointer())
        parts.append(builder.load(start, align=1))
    return parts


@instruction(lambda square: Vector(square.dtype, LANES))
def _register_sums(builder: Any, result: Vector, parts: Any) -> Any:
    """One register, of the sums of each of LANES. Projections are exact, so any order will do."""
    bit = 1
    while len(parts) > 1:
        own = [lane + LANES * bool(lane & bit) for lane in range(LANES)]
        if bit == 1:  # Pair lanes two apart, or LLVM would choose the slow horizontal additions.
            own = [place & ~3 | place >> 1 & 1 for place in own]
        others = [place ^ max(bit, 2) for place in own]
        pairs, bit = zip(parts[::2], parts[1::2], strict=True), 2 * bit
        parts = [builder.fadd(shuffle(builder, a, b, own), shuffle(builder, a, b, others)) for a, b in pairs]
    return parts


@jit
def _turn(tile: Any, features: int, used: int, width: int, by_rows: Any, first: int) -> None:
    """Copy the tile to the batch from row `first`, in squares of LANES rows by LANES features."""
    for feature in range(width):
        column = min(feature, features) * TILE  # The feature after the last is 0.0.
        for row in range(0, used, LANES):
            place = (first + row) * width + (feature & -LANES) * LANES + (feature & (LANES - 1))
            for lane in range(LANES):
                by_rows[place + lane * LANES] = tile[column + row + lane]


@jit
def _added(sums: Any, first: int, rows: Any, normals: Any, places: Any, nodes: Any) -> Any:
    """`sums` with the terms of a register of features from `first`."""
    weights = _normals_at(after(normals, first), places, nodes)
    return multiply_add(load(rows, first * LANES, SQUARE), weights, sums)


@jit
def _walk(model: Any, rows: Any, used: int, nodes: Any, totals: Any) -> None:
    """Write each row's sum of leaves to `totals`."""
    for row in range(0, used, LANES):
        store(totals, row, full(LANES, 0, np.float64))
    for tree in range(model.forest.trees):
        cuts, places = after(model.cuts, tree * model.slots), after(model.heaps, 2 * tree * model.slots)
        store(nodes, 0, full(BATCH, 1, np.int32))
        while nodes[0] < model.slots:
            for row in range(0, used, LANES):
                own = after(rows, row * model.width), model.normals, places, after(nodes, row)
                sums, node = full(SQUARE, -0.0, np.float32), load(nodes, row, LANES)
                for first in range(0, STRIDE, LANES):
                    sums = _added(sums, first, *own)
                for first in range(STRIDE, model.width, LANES):
                    sums = _added(sums, first, *own)
                right = _register_sums(sums) > gather(cuts, node, 4)
                store(nodes, row, np.where(right, node + node + 1, node + node))
        for row in range(0, used, LANES):
            leaves = convert(gather(places, load(nodes, row, LANES), 4), np.float64)
            store(totals, row, load(totals, row, LANES) + leaves)


def oblique(model: PackedNodewise, call: Call) -> None:
    forest, work = model.forest, call.work
    by_rows = after(work.tile, TILE * (forest.features + 1))
    for start in range(0, call.rows.length, BATCH):
        batch = some_rows(call.rows, start, BATCH)
        for first in range(0, batch.length, TILE):
            rows = some_rows(batch, first, TILE)
            read_tile(forest, rows, MAX_VALUE, work.tile)
            prepare_oblique(forest, work)
            _turn(work.tile, forest.features, rows.length, model.width, by_rows, first)
            store(work.held, first, load(work.divisors, 0, TILE))
        for first in range(0, batch.length, TILE):
            store(work.divisors, first, load(work.held, first, TILE))
        _walk(model, by_rows, batch.length, work.nodes, work.totals)
        finish(forest, work, call.scores, batch.length, after(call.results, start))
