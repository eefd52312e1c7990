"""Long projections, estimated from rows rounded to 16 bits: half the loads, and half the multiplications.

An estimate sends a row the way that its exact projection would, unless the cut lies within DOUBT grains
of it. The walk checks for that, and then takes the step exactly, so results never depend on an estimate.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from gpu_iforest.backends.cpu import kernels
from gpu_iforest.backends.cpu.calls import Call, some_rows
from gpu_iforest.backends.cpu.memory import after, load, lookup, recast, store
from gpu_iforest.backends.cpu.packing import PackedForest
from gpu_iforest.backends.cpu.prepare import read_tile
from gpu_iforest.backends.cpu.target import LANES, TABLE, TILE, VNNI
from gpu_iforest.backends.cpu.vectors import (
    Vector,
    any_true,
    by_register,
    call_llvm,
    convert,
    full,
    intrinsic,
    jit,
    pack,
    shuffle,
    unpack,
)
from gpu_iforest.backends.cpu.walk import WIDE, advance, oblique_step, walks
from gpu_iforest.forest.normals import NORMAL_L1
from gpu_iforest.forest.scaling import MAX_VALUE

GRAINS = 32_000  # in a row's largest value
DOUBT = NORMAL_L1 / 2 + 2  # half a grain for each unit of weight; float32's roundings add less than one
# A sure step earns a credit. Tiles with many in doubt, as from a wild reading, soon stop estimating.
FIRST_CREDIT, PENALTY = 32, 3
PAIRS = TILE // 2  # a coarse column, in int32

# Where each array starts after the tile, in 32-bit words.
GRAIN, SLACK = 0, TILE  # (TILE,) float32 each: a row's grain, and DOUBT of them
CREDIT = 2 * TILE  # int32: the tile's steps are estimated while this is above 0
COARSE = 3 * TILE  # (features, TILE) int16
SIZES = kernels.sizes(4 * COARSE, 2 * TILE)

_PACK = "llvm.x86.avx512.packssdw.512"
_DOT = "llvm.x86.avx512.pmaddw.d.512"  # LLVM joins this and the sum into one instruction
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
# Interleaving the low or the high half of each 128 bits of two registers, which undoes _PACK's order.
_UNPACK = np.arange(4 * LANES).reshape(2, -1, 2, 4).transpose(2, 1, 3, 0).reshape(2, -1).tolist()


@intrinsic
def _packed(_: Any, values: Any) -> Any:
    """Int32 values as int16, two to a lane."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        parts = unpack(builder, arguments[0])
        shorts = [
            call_llvm(builder, _PACK, _SHORTS, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
        return pack(builder, [builder.bitcast(part, parts[0].type) for part in shorts])

    return Vector(values.dtype, values.length // 2)(values), emit


@intrinsic
def _pair_products(_: Any, first: Any, second: Any, weights: Any) -> Any:
    """Two `_packed` columns, each times its half of `weights`, and added."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        sums = []
        for parts in zip(*(unpack(builder, vector) for vector in arguments), strict=True):
            a, b, both = (builder.bitcast(part, _SHORTS) for part in parts)
            sums += [
                call_llvm(builder, _DOT, parts[0].type, shuffle(builder, a, b, picks), both)
                for picks in _UNPACK
            ]
        return pack(builder, sums)

    return Vector(first.dtype, 2 * first.length)(first, second, weights), emit


@jit
def _area(forest: Any, tile: Any) -> tuple[Any, Any]:
    """What follows the tile, as float32 and as int32."""
    floats = after(tile, TILE * (forest.features + 1))
    return floats, recast(floats, np.int32)


@jit
def _coarsen(forest: Any, tile: Any, peak: Any) -> None:
    """Round a snapped tile to whole grains."""
    floats, words = _area(forest, tile)
    words[CREDIT], grain, scale = FIRST_CREDIT, peak / GRAINS, GRAINS / peak
    store(floats, GRAIN, grain)
    store(floats, SLACK, grain * DOUBT)
    for feature in range(forest.features):
        grains = convert(np.rint(load(tile, feature * TILE, TILE) * scale), np.int32)
        store(words, COARSE + feature * PAIRS, _packed(grains))


@jit
def _estimate(forest: Any, step: int, floats: Any, words: Any) -> Any:
    """(TILE,) float32: the step's projections, each within its row's slack."""
    total = full(TILE, 0, np.int32)
    for pair in range(forest.step_terms[step] >> 1, forest.step_terms[step + 1] >> 1):
        first = load(words, COARSE + forest.term_features[2 * pair] * PAIRS, PAIRS)
        second = load(words, COARSE + forest.term_features[2 * pair + 1] * PAIRS, PAIRS)
        total += _pair_products(first, second, full(PAIRS, forest.pair_weights[pair], np.int32))
    return convert(total, np.float32) * load(floats, GRAIN, TILE)


@jit
def _close(nodes: Any, values: Any, slack: Any, first: int, stop: int, cuts: Any) -> Any:
    return (nodes < stop) & (abs(values - lookup(cuts, nodes - first)) < slack)


@jit
def _estimated_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, spill: int) -> Any:
    """`oblique_step` from estimates, unless they leave some row's way in doubt."""
    floats, words = _area(forest, tile)
    first, last = forest.step_nodes[step], forest.step_nodes[step + 1]
    if words[CREDIT] > 0 and last - first <= WIDE:
        values, doubt = _estimate(forest, step, floats, words), False
        slack = load(floats, SLACK, TILE)
        for start in range(first, last, TABLE):
            table = (start, min(start + TABLE, last), load(forest.cuts, start, TABLE))
            doubt |= any_true(by_register(_close, (nodes, values, slack), table))
        words[CREDIT] += -PENALTY if doubt else 1
        if not doubt:
            return advance(forest, step, nodes, values, False)
    return oblique_step(forest, step, nodes, tile, has_gaps, spill)


_walk = walks(_estimated_step if VNNI else oblique_step, oblique_step)


def oblique(forest: PackedForest, call: Call) -> None:
    work, tile = call.work, kernels.tile_of(call.work)
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, MAX_VALUE, tile)
        peak = kernels.prepare_oblique(forest, work)
        if VNNI:
            _coarsen(forest, tile, peak)
        _walk(forest, tile, rows.length, False, work + kernels.SPILL, work + kernels.TOTALS)
        kernels.finish(forest, work, call.scores, rows.length, after(call.results, first))
