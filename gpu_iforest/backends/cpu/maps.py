"""A kernel for each kind of column map. Their arithmetic is that of the maps in `forest`, in float64."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import Call, sizes, some_rows
from gpu_iforest.backends.cpu.packing import BLOCK, PackedMap
from gpu_iforest.backends.cpu.prepare import UNBOUNDED, clipped, narrowed, readings
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    after,
    any_true,
    arange,
    convert,
    full,
    gather,
    jit,
    load,
    multiply_add,
    pointer,
    store,
)
from gpu_iforest.backends.cpu.walk import finish, walk_axis
from gpu_iforest.forest.atoms import GRID, SIZE_COPIES
from gpu_iforest.forest.atoms import LIMIT as CURVE_LIMIT
from gpu_iforest.forest.networks import LIMIT as INPUT_LIMIT
from gpu_iforest.forest.networks import MAX_UNITS, ONE
from gpu_iforest.forest.windows import LARGEST, PRESENT

SIZES = sizes(8 * 2 * LANES * MAX_UNITS, 8 * TILE)  # two layers' outputs; the inputs


@jit
def _standardise(model: Any, rows: Any, limit: float, values: Any) -> Any:
    """Write a register of rows as (inputs, LANES) `values`. Returns each row's gaps."""
    gaps = full(LANES, 0, np.int32)
    for feature in range(model.inputs):
        found = clipped((readings(rows, feature) - model.center[feature]) * model.scale[feature], limit)
        store(values, feature * LANES, found)
        gaps = np.where(np.isnan(found), gaps + 1, gaps)
    return gaps


@jit
def _products(weights: Any, inputs: Any, count: int) -> Any:
    """A tuple of BLOCK products, of (count, BLOCK) weights with (count, LANES) inputs. All are whole."""
    a = b = c = d = full(LANES, 0, np.float64)
    for at in range(count):
        values = load(inputs, at * LANES, LANES)
        a, b = multiply_add(values, weights[BLOCK * at], a), multiply_add(values, weights[BLOCK * at + 1], b)
        c = multiply_add(values, weights[BLOCK * at + 2], c)
        d = multiply_add(values, weights[BLOCK * at + 3], d)
    return a, b, c, d


@jit
def _bridge(curve: Any, points: int) -> None:
    """As `bridged`, for one curve whose points lie LANES apart."""
    before = -1
    for end in range(points + 1):
        if end == points or not np.isnan(curve[end * LANES]):
            left = curve[(min(end, points - 1) if before < 0 else before) * LANES]
            right = left if end == points else curve[end * LANES]
            for at in range(before + 1, end):
                curve[at * LANES] = left + (right - left) * ((at - before) / (end - before))
            before = end


@jit
def _put(forest: Any, tile: Any, column: int, row: int, values: Any) -> None:
    standardised = (values - forest.center[column]) * forest.scale[column]
    store(tile, column * TILE + row, narrowed(standardised, UNBOUNDED))


@jit
def _project(model: Any, values: Any, tile: Any, row: int) -> Any:
    """Put the columns of a register of bridged curves in the tile. Returns their `oversize`."""
    forest, blocks, usual, points = model.forest, model.blocks, model.usual_sizes, model.inputs
    slopes, last = after(values, points * LANES), np.rint(load(values, 0, LANES) * GRID)
    size, slope_size = abs(last), last * 0
    store(values, 0, last)
    for at in range(1, points):
        point = np.rint(load(values, at * LANES, LANES) * GRID)
        store(values, at * LANES, point)
        store(slopes, (at - 1) * LANES, point - last)
        size, slope_size, last = size + abs(point), slope_size + abs(point - last), point
    count, divisor, slope_divisor = forest.features - 2 * SIZE_COPIES, max(1, size), max(1, slope_size)
    for first in range(0, count, BLOCK):
        second = after(blocks, (points + 1) * BLOCK)
        of_values, of_slopes = _products(blocks, values, points), _products(second, slopes, points - 1)
        for at in range(BLOCK):  # A last block's padding lands on the sizes' columns, which come next.
            part = of_values[at] * blocks[points * BLOCK + at] / divisor
            part += of_slopes[at] * second[(points - 1) * BLOCK + at] / slope_divisor
            _put(forest, tile, first + at, row, part)
        blocks = after(second, points * BLOCK)
    size, slope_size = size / usual[0], slope_size / usual[1]
    for column in range(count, forest.features):
        _put(forest, tile, column, row, slope_size if (column - count) & 1 else size)
    return max(1, max(slope_size, size)) + size * 0  # NaN for a curve with no point


def atoms(model: PackedMap, call: Call) -> None:
    forest, work, tile = model.forest, call.work, call.work.tile
    values = pointer(after(tile, TILE * forest.features), np.float64)
    for first in range(0, call.rows.length, TILE):
        used = min(TILE, call.rows.length - first)
        for row in range(0, used, LANES):
            gaps = _standardise(model, some_rows(call.rows, first + row, LANES), CURVE_LIMIT, values)
            if any_true(gaps > 0):
                for lane in range(LANES):
                    _bridge(after(values, lane), model.inputs)
            store(work.divisors, row, _project(model, values, tile, row))
        walk_axis(forest, work, used, False)
        finish(forest, work, call.scores, used, after(call.results, first))


@jit
def _layer(blocks: Any, inputs: Any, count: int, units: int, outputs: Any) -> Any:
    """Write a layer's (units, LANES) outputs. Returns the blocks after its own."""
    for first in range(0, units, BLOCK):
        sums = _products(blocks, inputs, count)
        for at in range(BLOCK):
            unit = sums[at] * blocks[count * BLOCK + at] + blocks[(count + 1) * BLOCK + at]
            store(outputs, (first + at) * LANES, np.rint(unit / (abs(unit) + 1) * ONE))
        blocks = after(blocks, (count + 2) * BLOCK)
    return blocks


@jit
def _through(model: Any, inputs: Any, used: int, tile: Any) -> None:
    """Write every network's outputs to the tile. Two layers' outputs are kept after the inputs."""
    blocks, units, layers, features = model.blocks, model.units, model.layers, model.inputs
    outputs, following = units[layers - 1], blocks
    for first in range(0, model.forest.features, outputs):
        for row in range(0, used, LANES):
            following, values, count = blocks, after(inputs, row * features), features
            for layer in range(layers):
                found = after(inputs, TILE * features + (layer & 1) * MAX_UNITS * LANES)
                following = _layer(following, values, count, units[layer], found)
                values, count = found, units[layer]
            for at in range(outputs):
                store(tile, (first + at) * TILE + row, convert(load(values, at * LANES, LANES), np.float32))
        blocks = following


@jit
def _walk_distances(model: Any, work: Any, used: int, distances: Any) -> None:
    """Sum each row's leaves, and its rounded mean distances from the cuts."""
    tile, totals, nodes, apart, splits = work.tile, work.totals, work.nodes, work.projections, work.marks
    store(totals, 0, full(TILE, 0, np.float64))
    store(distances, 0, full(TILE, 0, np.float64))
    for tree in range(model.forest.trees):
        cuts, columns = after(model.cuts, tree * model.slots), after(model.heaps, 2 * tree * model.slots)
        store(nodes, 0, full(TILE, 1, np.int32))
        store(apart, 0, full(TILE, 0, np.float32))
        store(splits, 0, full(TILE, 0, np.float32))
        while nodes[0] < model.slots:
            for row in range(0, used, LANES):
                node = load(nodes, row, LANES)
                values = gather(tile, gather(columns, node, 4) * TILE + (arange(LANES) + row), 4)
                cut, one = gather(cuts, node, 4), full(LANES, 1, np.float32)
                store(nodes, row, np.where(values > cut, node + node + 1, node + node))
                store(apart, row, load(apart, row, LANES) + np.where(cut < np.inf, abs(values - cut), 0))
                store(splits, row, load(splits, row, LANES) + np.where(cut < np.inf, one, 0))
        for row in range(0, used, LANES):
            leaves = gather(columns, load(nodes, row, LANES), 4)
            store(totals, row, load(totals, row, LANES) + convert(leaves, np.float64))
            mean = np.rint(load(apart, row, LANES) / max(1, load(splits, row, LANES)))
            store(distances, row, load(distances, row, LANES) + convert(mean, np.float64))


def networks(model: PackedMap, call: Call) -> None:
    forest, work, tile, features = model.forest, call.work, call.work.tile, model.inputs
    inputs = pointer(after(tile, TILE * forest.features), np.float64)
    for first in range(0, call.rows.length, TILE):
        used, found = min(TILE, call.rows.length - first), after(call.results, first)
        for row in range(0, used, LANES):
            values = after(inputs, row * features)
            gaps = _standardise(model, some_rows(call.rows, first + row, LANES), INPUT_LIMIT, values)
            divisors = np.where(gaps < features, full(LANES, 1, np.float64), np.nan)
            store(work.divisors, row, divisors)
            for at in range(0, features * LANES, LANES):
                reading = load(values, at, LANES)
                store(values, at, np.where(np.isnan(reading), 0, np.rint(reading * ONE)))
        _through(model, inputs, used, tile)
        _walk_distances(model, work, used, work.held)
        finish(forest, work, call.scores, used, found)
        for row in range(used if call.scores else 0):
            found[row] *= work.held[row] / (2 * ONE * forest.trees)


@jit
def _sums(series: Any, count: int, length: int, totals: Any) -> None:
    """The sums of each run of `length` among `count` values, by doubling, as the map adds them."""
    bit, size, source = 1, 1, series
    while 2 * bit <= length:
        bit *= 2
    while bit > 1:
        bit //= 2
        for at in range(0, count - 2 * size + 1, LANES):
            total = load(source, at, LANES) + load(source, at + size, LANES)
            store(totals, at, total + load(series, at + 2 * size, LANES) if length & bit else total)
        size, source = length // bit, totals


@jit
def _means(series: Any, count: int, length: int, has_gaps: bool, counts: Any, means: Any) -> None:
    """The mean of the readings in each run of `length`. The gaps in `series` become 0."""
    if has_gaps:
        present = 0
        for at in range(count):  # Counts are whole, so a running total will do. `means` marks the readings.
            means[at] = known = not np.isnan(series[at])
            series[at] = series[at] if known else 0.0
            present += known - (int(means[at - length]) if at >= length else 0)
            counts[max(at - length + 1, 0)] = np.nan if present < PRESENT * length else present
    _sums(series, count, length, means)
    for at in range(0, count - length + 1, LANES):
        divisors = load(counts, at, LANES) if has_gaps else full(LANES, length, np.float64)
        store(means, at, load(means, at, LANES) / divisors)


def windows(model: PackedMap, call: Call) -> None:
    """The results are the (columns, pitch) columns. The pitch has LANES to spare."""
    count, pitch, found, series = call.rows.length, call.pitch, call.results, pointer(call.work, np.float64)
    sensors, length = model.inputs, model.length
    terms, counts, means = after(series, pitch), after(series, 2 * pitch), after(series, 3 * pitch)
    gaps = after(series, 4 * pitch)
    for row in range(0, count, LANES):
        store(gaps, row, full(LANES, 0, np.float64))
    for sensor in range(sensors):
        has_gaps = False
        for row in range(0, count, LANES):
            values = readings(some_rows(call.rows, row, LANES), sensor)
            store(found, sensor * pitch + row, values)
            store(series, row, clipped(values, LARGEST))
            store(gaps, row, np.where(np.isnan(values), load(gaps, row, LANES) + 1, 0))
            has_gaps |= any_true(np.isnan(values))
        lag, column = 0, after(found, (sensors + sensor) * pitch)
        while 2 * lag <= length:  # Lag 0 stands for the readings themselves.
            for row in range(0, count - lag, LANES):
                values = load(series, row, LANES)
                store(terms, row, abs(load(series, row + lag, LANES) - values) if lag else values)
            _means(terms, count - lag, length - lag, has_gaps, counts, means)
            for row in range(0, count - length + 1, LANES):
                values = load(means, row, LANES)
                store(column, length - 1 + row, np.sqrt(values) if lag else values)
            for run in range(-1, call.runs):  # No window is whole at the start of a run.
                start = 0 if run < 0 else max(call.starts[run], 0)
                for row in range(start, min(start + length - 1, count)):
                    column[row] = np.nan
            lag, column = max(1, 2 * lag), after(column, sensors * pitch)
    for row in range(count):
        for at in range(model.forest.features if gaps[row] == sensors else 0):
            found[at * pitch + row] = np.nan
