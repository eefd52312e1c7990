"""The kernels for an axis-parallel and an oblique forest, which walk a tile of rows down the trees.

Each row holds the number of the node where it waits, or a link to its leaf. A step of `PackedForest` moves
the rows that wait at its nodes, whose cuts and links it looks up by permuting registers.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import Call, sizes, some_rows
from gpu_iforest.backends.cpu.packing import LEAF, PackedForest
from gpu_iforest.backends.cpu.prepare import UNBOUNDED, find_gaps, prepare_oblique, read_tile
from gpu_iforest.backends.cpu.target import AVX2, LANES, TABLE, TILE
from gpu_iforest.backends.cpu.vectors import (
    after,
    arange,
    by_register,
    convert,
    full,
    gather,
    jit,
    load,
    lookup,
    multiply_add,
    store,
)
from gpu_iforest.forest.columns import MAX_VALUE
from gpu_iforest.forest.score import half_power

GROUP = 32  # trees whose leaves sum within an int32
WIDE = 16 * TABLE if AVX2 else 4  # a step of more nodes is quicker row by row than table by table
SHORT = min(TABLE, LANES)  # a table in one register is a little quicker than one in two
FEW = TILE // 4  # so few rows are quicker a register at a time than as a tile
SIZES = sizes()

jit(half_power)


@jit
def _fork(nodes: Any, values: Any, stop: int, cut: Any, left: Any, right: Any) -> Any:
    return np.where(nodes < stop, np.where(values > cut, full(nodes, right, np.int32), left), nodes)


@jit
def _follow(nodes: Any, values: Any, stop: int, cuts: Any, left: Any, right: Any) -> Any:
    """The tables end at node `stop`, so that one subtraction says both whether a row waits here and where."""
    places = nodes - stop
    moved = np.where(values > lookup(cuts, places), lookup(right, places), lookup(left, places))
    return np.where(places < 0, moved, nodes)


@jit
def _follow_gaps(nodes: Any, values: Any, stop: int, missing: Any) -> Any:
    return np.where((nodes < stop) & np.isnan(values), lookup(missing, nodes - stop), nodes)


@jit
def _select(nodes: Any, values: Any, column: Any, before: int) -> Any:
    return np.where(nodes > before, column, values)


@jit
def _by_table(forest: Any, stop: int, nodes: Any, values: Any, size: Any) -> Any:
    """Move the rows that wait at nodes before `stop`, through tables as long as the vector `size`."""
    first = stop - len(size)
    cuts, left = load(forest.cuts, first, size), load(forest.links, first, size)
    right = load(forest.links, forest.nodes + first, size)
    return by_register(_follow, (nodes, values), (stop, cuts, left, right))


@jit
def advance(forest: Any, step: int, nodes: Any, values: Any, has_gaps: bool) -> Any:
    """Move the rows that wait at this step's nodes. Those of earlier steps have all moved on."""
    # As wide as `stop`, so that each callee is compiled once.
    first, last = np.intp(forest.step_nodes[step]), np.intp(forest.step_nodes[step + 1])
    if last - first == 1 and not has_gaps:
        node = last, forest.cuts[first], forest.links[first], forest.links[forest.nodes + first]
        return by_register(_fork, (nodes, values), node)
    if last - first <= SHORT and not has_gaps:
        return _by_table(forest, last, nodes, values, arange(SHORT))
    while True:
        stop = min(first + TABLE, last)
        if has_gaps:
            missing = load(forest.links, 2 * forest.nodes + stop - TABLE, TABLE)
            nodes = by_register(_follow_gaps, (nodes, values), (stop, missing))
        nodes = _by_table(forest, stop, nodes, values, arange(TABLE))
        if stop == last:
            return nodes
        first = stop


@jit
def _advance_wide(forest: Any, step: int, waiting: Any, table: Any, by_column: bool, spilled: Any) -> Any:
    """The same through memory, with loads for each row. `table` is the tile, or the step's values."""
    stop, count = forest.step_nodes[step + 1], forest.nodes
    store(spilled, 0, waiting)
    for row in range(0, len(waiting), LANES):
        nodes = load(spilled, row, LANES)
        places = np.where(nodes < stop, nodes, stop)
        if by_column:
            values = gather(table, gather(forest.columns, places, 4) * TILE + (arange(LANES) + row), 4)
        else:
            values = load(table, row, LANES)
        sides = np.where(values > gather(forest.cuts, places, 4), places + count, places)
        links = gather(forest.links, np.where(np.isnan(values), places + 2 * count, sides), 4)
        store(spilled, row, np.where(nodes < stop, links, nodes))
    return load(spilled, 0, waiting)


@jit
def _axis_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, work: Any) -> Any:
    first, stop = forest.step_terms[step], forest.step_terms[step + 1]
    # Choosing among four columns costs about a table, and loading each row's own doubles the loads.
    if forest.step_nodes[step + 1] - forest.step_nodes[step] + (stop - first) * TABLE // 4 > WIDE:
        return _advance_wide(forest, step, nodes, tile, True, work.nodes)
    values = load(tile, forest.term_features[first] * TILE, nodes)
    for term in range(first + 1, stop):
        column = load(tile, forest.term_features[term] * TILE, nodes)
        values = by_register(_select, (nodes, values, column), (forest.term_nodes[term] - 1,))
    return advance(forest, step, nodes, values, has_gaps)


@jit
def oblique_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, work: Any) -> Any:
    values = full(nodes, 0, np.float32)
    for term in range(forest.step_terms[step], forest.step_terms[step + 1]):
        column = load(tile, forest.term_features[term] * TILE, nodes)
        values = multiply_add(column, forest.term_weights[term], values)
    if forest.step_nodes[step + 1] - forest.step_nodes[step] > WIDE:
        store(work.projections, 0, values)
        return _advance_wide(forest, step, nodes, work.projections, False, work.nodes)
    return advance(forest, step, nodes, values, False)


def _walker(take_step: Any, rows: int) -> Any:
    def walk(forest: Any, tile: Any, has_gaps: bool, work: Any, totals: Any) -> None:
        """Write each row's sum of leaves to `totals`: (rows,) float64, in which it is exact."""
        store(totals, 0, full(rows, 0, np.float64))
        for group in range(0, forest.trees, GROUP):
            leaves = full(rows, 0, np.int32)
            for tree in range(group, min(group + GROUP, forest.trees)):
                nodes = full(rows, forest.roots[tree], np.int32)
                for step in range(forest.tree_steps[tree], forest.tree_steps[tree + 1]):
                    nodes = take_step(forest, step, nodes, tile, has_gaps, work)
                leaves += nodes - LEAF
            store(totals, 0, load(totals, 0, rows) + convert(leaves, np.float64))

    return jit(walk)


def walks(tile_step: Any, register_step: Any) -> Any:
    whole, part = _walker(tile_step, TILE), _walker(register_step, LANES)

    def walk(forest: Any, work: Any, used: int, has_gaps: bool) -> None:
        """Write the totals of at least the tile's first `used` rows."""
        if used > FEW:
            whole(forest, work.tile, has_gaps, work, work.totals)
            return
        for row in range(0, used, LANES):
            part(forest, after(work.tile, row), has_gaps, work, after(work.totals, row))

    return jit(walk)


walk_axis = walks(_axis_step, _axis_step)
walk_oblique = walks(oblique_step, oblique_step)


@jit
def finish(forest: Any, work: Any, scores: int, count: int, results: Any) -> None:
    """Write `count` results, from the totals and divisors."""
    for first in range(0, count, LANES):
        paths = load(work.totals, first, LANES) / forest.unit / load(work.divisors, first, LANES)
        if scores:
            empty = np.isnan(paths)
            paths = np.where(empty, np.nan, half_power(np.where(empty, 0, paths) / forest.normaliser))
        store(work.totals, first, paths)
    for row in range(count):
        results[row] = work.totals[row]


def axis(forest: PackedForest, call: Call) -> None:
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, UNBOUNDED, call.work.tile)
        walk_axis(forest, call.work, rows.length, find_gaps(forest, call.work))
        finish(forest, call.work, call.scores, rows.length, after(call.results, first))


def oblique(forest: PackedForest, call: Call) -> None:
    for first in range(0, call.rows.length, TILE):
        rows = some_rows(call.rows, first, TILE)
        read_tile(forest, rows, MAX_VALUE, call.work.tile)
        prepare_oblique(forest, call.work)
        walk_oblique(forest, call.work, rows.length, False)
        finish(forest, call.work, call.scores, rows.length, after(call.results, first))
