"""Long projections, estimated from rows rounded to 16 bits: half the loads, and half the multiplications.

An estimate sends a row the way that its exact projection would, unless the cut lies within DOUBT grains
of it. The walk checks for that, and then takes the step exactly, so results never depend on an estimate.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from gpu_iforest.backends.cpu.calls import Call, sizes, some_rows
from gpu_iforest.backends.cpu.packing import PackedForest
from gpu_iforest.backends.cpu.prepare import prepare_oblique, read_tile
from gpu_iforest.backends.cpu.target import LANES, TABLE, TILE, VNNI
from gpu_iforest.backends.cpu.vectors import (
    Vector,
    after,
    any_true,
    by_register,
    call_llvm,
    convert,
    full,
    instruction,
    jit,
    load,
    lookup,
    pointer,
    shuffle,
    store,
)
from gpu_iforest.backends.cpu.walk import WIDE, advance, finish, oblique_step, walks
from gpu_iforest.forest.columns import MAX_VALUE, NORMAL_L1

GRAINS = 32_000  # in a row's largest value
DOUBT = NORMAL_L1 / 2 + 2  # half a grain for each unit of weight; float32's roundings add less than one
# A sure step earns a credit. Tiles with many in doubt, as from a wild reading, soon stop estimating.
FIRST_CREDIT, PENALTY = 32, 3
PAIRS = TILE // 2  # a coarse column, in int32
SIZES = sizes(0, 2 * TILE)  # the coarse tile

_PACK = "llvm.x86.avx512.packssdw.512"
_DOT = "llvm.x86.avx512.pmaddw.d.512"  # LLVM joins this and the sum into one instruction
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
# Interleaving the low or the high half of each 128 bits of two registers, which undoes _PACK's order.
_UNPACK = np.arange(4 * LANES).reshape(2, -1, 2, 4).transpose(2, 1, 3, 0).reshape(2, -1).tolist()


@instruction(lambda values: Vector(values.dtype, values.length // 2))
def _packed(builder: Any, result: Vector, values: Any) -> Any:
    """Int32 values as int16, two to a lane."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return [builder.bitcast(call_llvm(builder, _PACK, _SHORTS, *pair), result.register) for pair in pairs]


@instruction(lambda first, second, weights: Vector(first.dtype, 2 * first.length))
def _pair_products(builder: Any, result: Vector, first: Any, second: Any, weights: Any) -> Any:
    """Two `_packed` columns, each times its half of `weights`, and added."""
    sums = []
    for parts in zip(first, second, weights, strict=True):
        a, b, both = (builder.bitcast(part, _SHORTS) for part in parts)
        for picks in _UNPACK:
            sums.append(call_llvm(builder, _DOT, result.register, shuffle(builder, a, b, picks), both))
    return sums


@jit
def _coarse(forest: Any, work: Any) -> Any:
    """The (features, TILE) int16 that follow the tile."""
    return after(pointer(work.tile, np.int32), TILE * (forest.features + 1))


@jit
def _coarsen(forest: Any, work: Any, peak: Any) -> None:
    """Round a snapped tile to whole grains."""
    work.credit[0], grain, scale = FIRST_CREDIT, peak / GRAINS, GRAINS / peak
    store(work.grains, 0, grain)
    store(work.grains, TILE, grain * DOUBT)
    for feature in range(forest.features):
        grains = convert(np.rint(load(work.tile, feature * TILE, TILE) * scale), np.int32)
        store(_coarse(forest, work), feature * PAIRS, _packed(grains))


@jit
def _estimate(forest: Any, step: int, work: Any) -> Any:
    """(TILE,) float32: the step's projections, each within its row's slack."""
    total, coarse = full(TILE, 0, np.int32), _coarse(forest, work)
    for pair in range(forest.step_terms[step] >> 1, forest.step_terms[step + 1] >> 1):
        first = load(coarse, forest.term_features[2 * pair] * PAIRS, PAIRS)
        second = load(coarse, forest.term_features[2 * pair + 1] * PAIRS, PAIRS)
        total += _pair_products(first, second, full(PAIRS, forest.pair_weights[pair], np.int32))
    return convert(total, np.float32) * load(work.grains, 0, TILE)


@jit
def _close(nodes: Any, values: Any, slack: Any, first: int, stop: int, cuts: Any) -> Any:
    return (nodes < stop) & (abs(values - lookup(cuts, nodes - first)) < slack)


@jit
def _estimated_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, work: Any) -> Any:
    """`oblique_step` from estimates, unless they leave some row's way in doubt."""
    first, last = forest.step_nodes[step], forest.step_nodes[step + 1]
    if work.credit[0] > 0 and last - first <= WIDE:
        values, doubt = _estimate(forest, step, work), False
        slack = load(work.grains, TILE, TILE)
        for start in range(first, last, TABLE):
            table = (start, min(start + TABLE, last), load(forest.cuts, start, TABLE))
            doubt |= any_true(by_register(_close, (nodes, values, slack), table))
        work.credit[0] += -PENALTY if doubt else 1
        if not doubt:
            return advance(forest, step, nodes, values, False)
    return oblique_step(forest, step, nodes, tile, has_gaps, work)


_walk = walks(_estimated_step if VNNI else oblique_step, oblique_step)


def oblique(forest: PackedForest, call: Call) -> None:
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, MAX_VALUE, call.work.tile)
        peak = prepare_oblique(forest, call.work)
        if VNNI:
            _coarsen(forest, call.work, peak)
        _walk(forest, call.work, rows.length, False)
        finish(forest, call.work, call.scores, rows.length, after(call.results, first))
