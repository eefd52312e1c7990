"""The kernel for oblique forests whose nodes have normals of their own.

`walk` would project every row on every normal. Here a row meets only the normals on its own path:
a register holds part of one row, and not one feature of many rows.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import kernels
from gpu_iforest.backends.cpu.compiler import intrinsic, jit
from gpu_iforest.backends.cpu.kernels import SPILL, TILE_START, TOTALS
from gpu_iforest.backends.cpu.memory import array_layout, gather, load, pointer, store, unpacked
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    I32,
    Vector,
    convert,
    full,
    multiply_add,
    pack,
    shuffle,
    unpack,
    where,
)

SQUARE = LANES * LANES  # a register for each of a register of rows
SIZES = kernels.SIZES | {
    "lanes": LANES,
    "work_bytes": kernels.SIZES["work_bytes"] + 4 * TILE * LANES,
    "feature_bytes": 2 * 4 * TILE,  # the tile, and its copy by rows
}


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
            others = [place ^ bit for place in own]
            parts = [
                builder.fadd(shuffle(builder, a, b, own), shuffle(builder, a, b, others))
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
            bit *= 2
        return pack(builder, parts)

    return Vector(square.dtype, LANES)(square), emit


@jit
def _walk(heaps: int, normals: int, width: int, rows: Any, used: int, nodes: Any, totals: Any) -> None:
    """Write each row's sum of leaves to `totals`. `heaps` is as `packing.heaps` makes it."""
    start, shape, strides = array_layout(heaps)
    store(totals, 0, full(TILE, 0, np.float64))
    for tree in range(start, start + shape[0] * strides[0], strides[0]):
        cuts, places = pointer(tree, np.float32), pointer(tree + strides[1], np.int32)
        store(nodes, 0, full(TILE, 1, np.int32))
        while nodes[0] < shape[2]:
            for row in range(0, used, LANES):
                sums = load(rows, row * width, SQUARE) * _normals_at(
                    pointer(normals, np.float32), places, nodes, row
                )
                for first in range(LANES, width, LANES):
                    weights = _normals_at(pointer(normals + 4 * first, np.float32), places, nodes, row)
                    sums = multiply_add(load(rows, row * width + first * LANES, SQUARE), weights, sums)
                node = load(nodes, row, LANES)
                store(
                    nodes,
                    row,
                    where(_register_sums(sums) > gather(cuts, node, 4), node + node + 1, node + node),
                )
        for row in range(0, used, LANES):
            leaves = convert(gather(places, load(nodes, row, LANES), 4), np.float64)
            store(totals, row, load(totals, row, LANES) + leaves)


def oblique(
    packed: int,
    rows: int,
    results: int,
    area: int,
    item_size: int,
    start: int,
    most: int,
    scores: int,
    heaps: int,
    normals: int,
) -> None:
    """As `kernels.oblique`. `normals` is dense, and padded to whole registers."""
    forest, (weights, shape, _) = unpacked(packed), array_layout(normals)
    address, count, row_stride, column_stride, target, work = kernels._opened(rows, results, area)
    tile, stop, width = pointer(work + TILE_START, np.float32), min(start + most, count), shape[1]
    by_rows = pointer(work + TILE_START + 4 * TILE * (forest.features + 1), np.float32)
    for first in range(start, stop, TILE):
        used = min(TILE, stop - first)
        kernels.prepare_oblique(
            forest, (address + first * row_stride, row_stride, column_stride, item_size), used, work
        )
        for feature in range(width):
            column = min(feature, forest.features) * TILE  # The feature after the last is 0.0.
            for row in range((used + LANES - 1) & -LANES):
                square = (row & -LANES) * width + (feature & -LANES) * LANES
                by_rows[square + (row & (LANES - 1)) * LANES + (feature & (LANES - 1))] = tile[column + row]
        _walk(
            heaps,
            weights,
            width,
            by_rows,
            used,
            pointer(work + SPILL, np.int32),
            pointer(work + TOTALS, np.float64),
        )
        kernels._finish(forest, work, scores, used, pointer(target + 8 * first, np.float64))
