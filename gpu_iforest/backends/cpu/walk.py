"""Walking a tile of rows down the trees, one step of `PackedForest` at a time.

Each row holds the number of the node where it waits, or a link to its leaf. A step moves the rows
that wait at its nodes, whose cuts and links it looks up by permuting registers.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.memory import after, gather, load, lookup, pointer, store
from gpu_iforest.backends.cpu.packing import LEAF
from gpu_iforest.backends.cpu.target import AVX2, LANES, TABLE, TILE
from gpu_iforest.backends.cpu.vectors import arange, by_register, convert, full, jit, multiply_add, where

GROUP = 32  # trees whose leaves sum within an int32
WIDE = 16 * TABLE if AVX2 else 4  # a step of more nodes is quicker row by row than table by table
SHORT = min(TABLE, LANES)  # a table in one register is a little quicker than one in two
FEW = TILE // 4  # so few rows are quicker a register at a time than as a tile


@jit
def _fork(nodes: Any, values: Any, stop: int, cut: Any, left: Any, right: Any) -> Any:
    return where(nodes < stop, where(values > cut, full(nodes, right, np.int32), left), nodes)


@jit
def _follow(nodes: Any, values: Any, stop: int, cuts: Any, left: Any, right: Any) -> Any:
    """The tables end at node `stop`, so that one subtraction says both whether a row waits here and where."""
    places = nodes - stop
    moved = where(values > lookup(cuts, places), lookup(right, places), lookup(left, places))
    return where(places < 0, moved, nodes)


@jit
def _follow_gaps(nodes: Any, values: Any, stop: int, missing: Any) -> Any:
    return where((nodes < stop) & np.isnan(values), lookup(missing, nodes - stop), nodes)


@jit
def _select(nodes: Any, values: Any, column: Any, before: int) -> Any:
    return where(nodes > before, column, values)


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
def _advance_wide(forest: Any, step: int, spilled: Any, table: Any, by_column: bool, rows: int) -> None:
    """The same for nodes in memory, with loads for each row. `table` is the tile, or the step's values."""
    stop, count = forest.step_nodes[step + 1], forest.nodes
    for row in range(0, rows, LANES):
        nodes = load(spilled, row, LANES)
        places = where(nodes < stop, nodes, stop)
        if by_column:
            values = gather(table, gather(forest.columns, places, 4) * TILE + (arange(LANES) + row), 4)
        else:
            values = load(table, row, LANES)
        sides = where(values > gather(forest.cuts, places, 4), places + count, places)
        links = gather(forest.links, where(np.isnan(values), places + 2 * count, sides), 4)
        store(spilled, row, where(nodes < stop, links, nodes))


@jit
def _axis_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, spill: int) -> Any:
    first, stop = forest.step_terms[step], forest.step_terms[step + 1]
    # Choosing among four columns costs about a table, and loading each row's own doubles the loads.
    if forest.step_nodes[step + 1] - forest.step_nodes[step] + (stop - first) * TABLE // 4 > WIDE:
        spilled = pointer(spill, np.int32)
        store(spilled, 0, nodes)
        _advance_wide(forest, step, spilled, tile, True, len(nodes))
        return load(spilled, 0, nodes)
    values = load(tile, forest.term_features[first] * TILE, nodes)
    for term in range(first + 1, stop):
        column = load(tile, forest.term_features[term] * TILE, nodes)
        values = by_register(_select, (nodes, values, column), (forest.term_nodes[term] - 1,))
    return advance(forest, step, nodes, values, has_gaps)


@jit
def oblique_step(forest: Any, step: int, nodes: Any, tile: Any, has_gaps: bool, spill: int) -> Any:
    values = full(nodes, 0, np.float32)
    for term in range(forest.step_terms[step], forest.step_terms[step + 1]):
        column = load(tile, forest.term_features[term] * TILE, nodes)
        values = multiply_add(column, forest.term_weights[term], values)
    if forest.step_nodes[step + 1] - forest.step_nodes[step] > WIDE:
        spilled, projections = pointer(spill, np.int32), pointer(spill + TILE * 4, np.float32)
        store(spilled, 0, nodes)
        store(projections, 0, values)
        _advance_wide(forest, step, spilled, projections, False, len(nodes))
        return load(spilled, 0, nodes)
    return advance(forest, step, nodes, values, False)


def _walker(take_step: Any, rows: int) -> Any:
    def walk(forest: Any, tile: Any, has_gaps: bool, spill: int, totals: Any) -> None:
        """Write each row's sum of leaves to `totals`: (rows,) float64, in which it is exact."""
        store(totals, 0, full(rows, 0, np.float64))
        for group in range(0, forest.trees, GROUP):
            leaves = full(rows, 0, np.int32)
            for tree in range(group, min(group + GROUP, forest.trees)):
                nodes = full(rows, forest.roots[tree], np.int32)
                for step in range(forest.tree_steps[tree], forest.tree_steps[tree + 1]):
                    nodes = take_step(forest, step, nodes, tile, has_gaps, spill)
                leaves += nodes - LEAF
            store(totals, 0, load(totals, 0, rows) + convert(leaves, np.float64))

    return jit(walk)


def walks(tile_step: Any, register_step: Any) -> Any:
    whole, part = _walker(tile_step, TILE), _walker(register_step, LANES)

    def walk(forest: Any, tile: Any, used: int, has_gaps: bool, spill: int, totals: int) -> None:
        """Walk at least the first `used` rows. `totals` is an address."""
        if used > FEW:
            whole(forest, tile, has_gaps, spill, pointer(totals, np.float64))
            return
        for row in range(0, used, LANES):
            part(forest, after(tile, row), has_gaps, spill, pointer(totals + 8 * row, np.float64))

    return jit(walk)


walk_axis = walks(_axis_step, _axis_step)
walk_oblique = walks(oblique_step, oblique_step)
