"""The oblique kernel for AVX2, where the nodes of a level share a normal and a tree has up to 256 leaves.

A row's place in a tree is one byte, so one register holds a whole tile's, and one byte shuffle looks
all of them up in a table of `planes`. AVX2's permutes look up eight rows in eight entries.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpu_iforest.backends.cpu.compiler import intrinsic, jit
from gpu_iforest.backends.cpu.kernels import SIZES as SIZES
from gpu_iforest.backends.cpu.kernels import TILE_START, TOTALS, _finish, _opened, prepare_oblique
from gpu_iforest.backends.cpu.memory import load, pointer, store, unpacked
from gpu_iforest.backends.cpu.planes import ENTRIES, LEFT, PLANES, RIGHT
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import Vector, call, convert, full, pack, shuffle, unpack, view
from gpu_iforest.backends.cpu.walk import GROUP, projected

# A register of bytes travels as one of int32.
_REGISTER, _WORDS = Vector(types.int32, LANES), Vector(types.int32, TILE)
_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)


def _on_bytes(result: Vector, kinds: Any, work: Callable[..., list[Any]]) -> Any:
    """An intrinsic of `work(builder, *values)`, which takes lone registers as bytes and returns registers."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        pairs = zip(values, kinds, strict=True)
        given = [
            builder.bitcast(*unpack(builder, v), _BYTES) if kind == _REGISTER else v for v, kind in pairs
        ]
        return pack(builder, [builder.bitcast(part, result.register) for part in work(builder, *given)])

    return result(*kinds), emit


@intrinsic
def _entries(_: Any, places: Any, first: Any) -> Any:
    """Each place's entry in the table that starts at `first`. One outside it gets the top bit."""

    def work(builder: Any, places: Any, first: Any) -> list[Any]:
        lone = builder.insert_element(_BYTES(None), builder.trunc(first, _BYTES.element), first.type(0))
        within = builder.sub(places, shuffle(builder, lone, lone, [0] * 32))
        return [call(builder, "llvm.uadd.sat.v32i8", _BYTES, within, _BYTES([128 - ENTRIES] * 32))]

    return _on_bytes(_REGISTER, (places, types.intp), work)


@intrinsic
def _looked_up(_: Any, planes: Any, plane: Any, entries: Any) -> Any:
    """The bytes of a plane at `entries`, or 0 for those with the top bit."""

    def work(builder: Any, planes: Any, plane: Any, entries: Any) -> list[Any]:
        start = builder.gep(planes, [builder.mul(plane, plane.type(ENTRIES // 4))])
        half = builder.load(builder.bitcast(start, ir.VectorType(_BYTES.element, 16).as_pointer()), align=1)
        table = shuffle(builder, half, half, [*range(ENTRIES)] * 2)
        return [call(builder, "llvm.x86.avx2.pshuf.b", _BYTES, table, entries)]

    return _on_bytes(_REGISTER, (planes, types.intp, entries), work)


def _interleaved(builder: Any, first: Any, second: Any) -> list[Any]:
    """The low halves, then the high halves, of each 128 bits of two registers. Packing undoes this."""
    picks = np.arange(2 * first.type.count).reshape(2, 2, 2, -1).transpose(2, 1, 3, 0).reshape(2, -1)
    return [shuffle(builder, first, second, half) for half in picks.tolist()]


@intrinsic
def _words(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A tile of 32-bit values from their four bytes, the lowest first."""

    def work(builder: Any, *planes: Any) -> list[Any]:
        low, high = (
            [builder.bitcast(part, _SHORTS) for part in _interleaved(builder, *pair)]
            for pair in (planes[:2], planes[2:])
        )
        return [part for pair in zip(low, high, strict=True) for part in _interleaved(builder, *pair)]

    return _on_bytes(_WORDS, (a, b, c, d), work)


@intrinsic
def _moved(_: Any, places: Any, above: Any, left: Any, right: Any) -> Any:
    """Each place plus its byte of `right` where the tile's mask `above` holds, or else of `left`."""

    def work(builder: Any, places: Any, above: Any, left: Any, right: Any) -> list[Any]:
        masks = [builder.sext(part, _WORDS.register) for part in unpack(builder, above)]
        shorts = [call(builder, "llvm.x86.avx2.packssdw", _SHORTS, *masks[at : at + 2]) for at in (0, 2)]
        mask = call(builder, "llvm.x86.avx2.packsswb", _BYTES, *shorts)
        return [
            builder.add(places, builder.select(builder.icmp_signed("<", mask, _BYTES(None)), right, left))
        ]

    return _on_bytes(_REGISTER, (places, above, left, right), work)


@jit
def _read(planes: Any, first: int, stop: int, places: Any) -> Any:
    """From the tables `first` to `stop`: each place's word, and its moves to the left and the right."""
    a = b = c = d = left = right = full(LANES, 0, np.int32)
    table = first
    while True:
        entries, at = _entries(places, ENTRIES * (table - first)), PLANES * table
        a |= _looked_up(planes, at, entries)
        b |= _looked_up(planes, at + 1, entries)
        c |= _looked_up(planes, at + 2, entries)
        d |= _looked_up(planes, at + 3, entries)
        left |= _looked_up(planes, at + LEFT, entries)
        right |= _looked_up(planes, at + RIGHT, entries)
        table += 1
        if table == stop:
            return _words(a, b, c, d), left, right


@jit
def _walk(forest: Any, tile: Any, totals: Any) -> None:
    store(totals, 0, full(TILE, 0, np.float64))
    tables = forest.step_nodes
    for group in range(0, forest.trees, GROUP):
        leaves = full(TILE, 0, np.int32)
        for tree in range(group, min(group + GROUP, forest.trees)):
            first, last = forest.tree_steps[tree], forest.tree_steps[tree + 1] - 1
            places = full(LANES, 0 if first < last else -1, np.int32)
            for step in range(first, last):
                values = projected(forest, step, tile, leaves)
                cuts, left, right = _read(forest.links, np.intp(tables[step]), tables[step + 1], places)
                places = _moved(places, values > view(cuts, np.float32), left, right)
            leaves += _read(forest.links, np.intp(tables[last]), tables[last + 1], -1 - places)[0]
        store(totals, 0, load(totals, 0, TILE) + convert(leaves, np.float64))


def oblique(
    packed: int, rows: int, results: int, area: int, item_size: int, start: int, most: int, scores: int
) -> None:
    """As `kernels.oblique`, for a forest that was packed with `planes.fields`."""
    forest = unpacked(packed)
    address, count, row_stride, column_stride, target, work = _opened(rows, results, area)
    stop = min(start + most, count)
    for first in range(start, stop, TILE):
        used = min(TILE, stop - first)
        prepare_oblique(
            forest, (address + first * row_stride, row_stride, column_stride, item_size), used, work
        )
        _walk(forest, pointer(work + TILE_START, np.float32), pointer(work + TOTALS, np.float64))
        _finish(forest, work, scores, used, pointer(target + 8 * first, np.float64))
