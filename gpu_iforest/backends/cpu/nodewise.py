"""The kernel for oblique forests whose nodes have normals of their own.

`walk` would project every row on every normal. Here a row meets only the normals on its own path:
a register holds part of one row, and not one feature of many rows.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import kernels
from gpu_iforest.backends.cpu.calls import Call, some_rows
from gpu_iforest.backends.cpu.kernels import DIVISORS, TOTALS
from gpu_iforest.backends.cpu.memory import address, after, gather, load, pointer, store
from gpu_iforest.backends.cpu.models import CACHE_LINE, PackedNodewise
from gpu_iforest.backends.cpu.prepare import read_tile
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    I32,
    Vector,
    convert,
    full,
    intrinsic,
    jit,
    multiply_add,
    pack,
    shuffle,
    unpack,
    where,
)
from gpu_iforest.forest.scaling import MAX_VALUE

SQUARE = LANES * LANES  # a register for each of a register of rows
STRIDE = CACHE_LINE // 4  # normals are whole cache lines, and the first needs no loop
BATCH = 128  # rows, in whole tiles, that go down a tree while its normals are in the cache
SIZES = kernels.sizes(BATCH * (8 + 4 + 4 * STRIDE), 4 * BATCH)  # totals, nodes and padding; the batch by rows


@intrinsic
def _normals_at(_: Any, normals: Any, places: Any, nodes: Any, row: Any) -> Any:
    """For each of a register of rows from `row`, a register from normals[places[nodes[row]]] on."""
    result = Vector(normals.dtype, SQUARE)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        own, parts = builder.gep(values[2], [values[3]]), []
        for lane in range(LANES):
            place = builder.load(builder.gep(values[1], [builder.load(builder.gep(own, [I32(lane)]))]))
            start = builder.bitcast(builder.gep(values[0], [place]), result.register.as_pointer())
            parts.append(builder.load(start, align=1))
        return pack(builder, parts)

    return result(normals, places, nodes, row), emit


@intrinsic
def _register_sums(_: Any, square: Any) -> Any:
    """One register, of the sums of each of LANES. Projections are exact, so any order will do."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        parts, bit = unpack(builder, values[0]), 1
        while len(parts) > 1:
            own = [lane + LANES * bool(lane & bit) for lane in range(LANES)]
            if bit == 1:  # Pair lanes two apart, or LLVM would choose the slow horizontal additions.
                own = [place & ~3 | place >> 1 & 1 for place in own]
            others = [place ^ max(bit, 2) for place in own]
            parts = [
                builder.fadd(shuffle(builder, a, b, own), shuffle(builder, a, b, others))
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
            bit *= 2
        return pack(builder, parts)

    return Vector(square.dtype, LANES)(square), emit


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
def _added(sums: Any, first: int, rows: Any, normals: Any, places: Any, nodes: Any, row: int) -> Any:
    """`sums` with the terms of a register of features from `first`."""
    weights = _normals_at(after(normals, first), places, nodes, row)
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
                own = after(rows, row * model.width), model.normals, places, nodes, row
                sums, node = full(SQUARE, -0.0, np.float32), load(nodes, row, LANES)
                for first in range(0, STRIDE, LANES):
                    sums = _added(sums, first, *own)
                for first in range(STRIDE, model.width, LANES):
                    sums = _added(sums, first, *own)
                right = _register_sums(sums) > gather(cuts, node, 4)
                store(nodes, row, where(right, node + node + 1, node + node))
        for row in range(0, used, LANES):
            leaves = convert(gather(places, load(nodes, row, LANES), 4), np.float64)
            store(totals, row, load(totals, row, LANES) + leaves)


def oblique(model: PackedNodewise, call: Call) -> None:
    forest, work, tile, found = model.forest, call.work, kernels.tile_of(call.work), call.results
    divisors, spare = pointer(work + DIVISORS, np.float64), address(after(tile, TILE * (forest.features + 1)))
    totals, nodes = pointer(spare, np.float64), pointer(spare + 8 * BATCH, np.int32)
    by_rows = pointer(spare + 12 * BATCH, np.float32)
    for batch in range(0, call.rows.length, BATCH):
        end = min(batch + BATCH, call.rows.length)
        for first in range(batch, end, TILE):
            rows = some_rows(call.rows, first, TILE)
            read_tile(forest, rows, MAX_VALUE, tile)
            kernels.prepare_oblique(forest, work)
            _turn(tile, forest.features, rows.length, model.width, by_rows, first - batch)
            for row in range(rows.length):
                found[first + row] = divisors[row]  # which wait there for the walk
        _walk(model, by_rows, end - batch, nodes, totals)
        for first in range(batch, end, TILE):
            used = min(TILE, end - first)
            store(pointer(work + TOTALS, np.float64), 0, load(totals, first - batch, TILE))
            for row in range(used):
                divisors[row] = found[first + row]
            kernels.finish(forest, work, call.scores, used, after(found, first))
