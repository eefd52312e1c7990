"""The temporal forest's two kernels, which come before and after the walks of its three forests.

`look` is `Forecast.views`, and `pool` is `Charts.signs` and `Pooling.paths`. Arguments are the level forest's
`Packed`, then NumPy arrays. Those with a value for each row run on to a whole number of tiles.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.compiler import jit
from gpu_iforest.backends.cpu.memory import address, array_layout, load, pointer, store, unpacked
from gpu_iforest.backends.cpu.prepare import read_tile
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import any_true, convert, full, larger, where
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import (
    CHART_CLIP,
    CHART_LEAD,
    CHART_MOST,
    DEADBAND,
    GRID,
    HELD,
    POOLING,
    SHORTEST_PATH,
    SOFTNESS,
    STEEPNESS,
)
from gpu_iforest.forest.views import (
    CHART,
    LARGEST,
    LONG_CHART,
    MAX_BLOCK,
    MAX_DOUBT,
    QUORUM,
    RECENT,
    SMALLEST,
    TERMS,
)

LINE = CHART + TILE  # a sensor's readings in a tile, after those before it
BLOCK_FLOATS = MAX_BLOCK * TERMS * TILE
# A work area is float32. For `look`: a block's terms and which are missing, a tile, and each sensor's line.
# For `pool`: a chart's terms and partial sums, the scatter, the chart, and the float64 sum of the signs.
SIZES = {
    "tile_rows": TILE,
    "floats": 2 * BLOCK_FLOATS + TILE + 6 * LONG_CHART,
    "a_sensor": TILE + LINE,
    "a_row": 6,
}

_half_power = jit(half_power)


@jit
def _cells(array: int, dtype: Any) -> Any:
    return pointer(array_layout(array)[0], dtype)


@jit
def _after(floats: Any, count: int) -> Any:
    return pointer(address(floats) + 4 * count, np.float32)


@jit
def _filled(values: Any) -> Any:
    return where(np.isnan(values), 0, values)


@jit
def _four(line: Any, at: int, step: int) -> Any:
    pair = load(line, at, LANES) + load(line, at - step, LANES)
    return pair + (load(line, at - 2 * step, LANES) + load(line, at - 3 * step, LANES))


@jit
def _eight(line: Any, at: int, step: int) -> Any:
    """The sum of RECENT registers that end at `at` and lie `step` apart, in the order of `recent_mean`."""
    return _four(line, at, step) + _four(line, at - 4 * step, step)


@jit
def _recent_mean(line: Any, at: int, ages: Any, spare: Any) -> Any:
    """`recent_mean` for a register of rows that have `ages` values before their own."""
    total = _eight(line, at, 1)
    if not any_true(np.isnan(total) | (ages < RECENT)):
        return total * (1 / RECENT)
    count = full(LANES, 0, np.float32)
    for lag in range(RECENT):
        values = where(ages < lag, np.nan, load(line, at - lag, LANES))
        count = where(np.isnan(values), count, count + 1)
        store(spare, (RECENT - lag) * LANES, _filled(values))
    return _eight(spare, RECENT * LANES, LANES) / where(count < QUORUM, np.nan, count)


@jit
def _tame(features: int, trusted: Any, ages: Any, tile: Any, lines: Any) -> None:
    """Move each sensor's line on by the tile, as `tamed` has it. Its first place keeps the last reading."""
    for feature in range(features):
        low, high, start = trusted[feature], trusted[features + feature], feature * LINE
        values, last = load(tile, feature * TILE, TILE), lines[start]
        values = where(abs(values) < SMALLEST, 0, values)
        store(tile, feature * TILE, values)
        store(lines, start, load(lines, start + TILE, CHART))
        lines[start] = tile[feature * TILE + TILE - 1]
        wild = (values < low) | (values > high)
        if any_true(wild):
            kept = lines[start + CHART - 1]
            lines[start + CHART - 1] = last
            store(lines, start + CHART, values)
            before = where(ages < 1, np.nan, load(lines, start + CHART - 1, TILE))
            lines[start + CHART - 1] = kept
            values = where((before < low) | (before > high), values, where(wild, np.nan, values))
        store(lines, start + CHART, values)


@jit
def _look_back(line: Any, ages: Any, movements: Any, terms: Any, spare: Any) -> None:
    """Write a tile of one sensor's movements, and of each of its forecast terms, from its line."""
    steps = _after(spare, (RECENT + 1) * LANES + CHART)
    for row in range(-max(RECENT, LANES), TILE, LANES):
        store(steps, row, abs(load(line, row, LANES) - load(line, row - 1, LANES)))
    for row in range(0, TILE, LANES):
        before = load(ages, row, LANES) - 1
        mean = _recent_mean(line, row - 1, before, spare)
        store(terms, row, mean)
        store(terms, TILE + row, load(line, row - 1, LANES) - mean)
        store(terms, 2 * TILE + row, load(line, row - 2, LANES) - mean)
    for row in range(0, TILE, LANES):
        store(movements, row, np.sqrt(_recent_mean(steps, row, load(ages, row, LANES) - 1, spare)))


@jit
def _fill_terms(terms: Any, count: int, missing: Any) -> bool:
    """Whether any term is missing. If so, it becomes 0 and is marked with 1 in `missing`."""
    total = full(TILE, 0, np.float32)
    for at in range(0, count * TILE, TILE):
        total += load(terms, at, TILE)
    if not any_true(np.isnan(total)):
        return False
    for at in range(0, count * TILE, LANES):
        store(missing, at, where(np.isnan(load(terms, at, LANES)), 1, full(LANES, 0, np.float32)))
        store(terms, at, _filled(load(terms, at, LANES)))
    return True


@jit
def _weighed(total: Any, terms: Any, count: int, weights: Any, first: int, step: int) -> Any:
    for term in range(count):
        total = load(terms, term * TILE, TILE) * weights[first + term * step] + total
    return total


def look(
    packed: int,
    rows: int,
    item_size: int,
    row_ages: int,
    trusted: int,
    blocks: int,
    weights: int,
    doubts: int,
    offset: int,
    reach: int,
    views: int,
    work: int,
) -> None:
    """Write `views`, which is (2 * sensors, rows)."""
    forest, ages, members = unpacked(packed), _cells(row_ages, np.int32), _cells(blocks, np.int32)
    start, shape, strides = array_layout(rows)
    features, found, pitch = forest.features, _cells(views, np.float32), array_layout(views)[1][1]
    size, area = array_layout(blocks)[1][1], array_layout(work)[0]
    terms, missing = pointer(area, np.float32), pointer(area + 4 * BLOCK_FLOATS, np.float32)
    tile = pointer(area + 8 * BLOCK_FLOATS, np.float32)
    lines = pointer(area + 8 * BLOCK_FLOATS + 4 * TILE * (features + 1), np.float32)
    for first in range(0, shape[0], TILE):
        cells = (start + first * strides[0], strides[0], strides[1], item_size)
        read_tile(forest, cells, min(TILE, shape[0] - first), LARGEST, tile)
        _tame(features, _cells(trusted, np.float32), load(ages, first, TILE), tile, lines)
        for block in range(0, array_layout(blocks)[1][0] * size, size):
            for member in range(size):  # Until the terms are written, `missing` is spare.
                feature = max(members[block + member], 0)
                line, moves = (
                    _after(lines, feature * LINE + CHART),
                    _after(found, (features + feature) * pitch + first),
                )
                _look_back(
                    line,
                    pointer(address(ages) + 4 * first, np.int32),
                    moves,
                    _after(terms, member * TERMS * TILE),
                    missing,
                )
            gaps = _fill_terms(terms, TERMS * size, missing)
            for slot in range(block, block + size):
                feature = members[slot]
                if feature < 0:
                    continue
                place, total = block * TERMS * size + slot - block, _cells(offset, np.float32)[slot]
                forecast = full(TILE, total, np.float32)
                forecast = _weighed(forecast, terms, TERMS * size, _cells(weights, np.float32), place, size)
                if gaps:
                    doubt = full(TILE, 0, np.float32)
                    doubt = _weighed(doubt, missing, TERMS * size, _cells(doubts, np.float32), place, size)
                    forecast = where(doubt > MAX_DOUBT, np.nan, forecast)
                forecast = where(load(ages, first, TILE) < RECENT, np.nan, forecast)
                surprise = (load(tile, feature * TILE, TILE) - forecast) * _cells(reach, np.float32)[feature]
                store(found, feature * pitch + first, surprise)


@jit
def _chart_term(values: Any) -> Any:
    values = larger(_filled(values), full(LANES, -CHART_CLIP, np.float32))
    return np.rint(-larger(-values, full(LANES, -CHART_CLIP, np.float32)) * GRID)


@jit
def _sum_back(line: Any, at: int, stop: int, step: int, ages: Any) -> Any:
    """The sum of the values at every `step`th lag under `stop`, as far back as a row's age allows."""
    total = full(LANES, 0, np.float32)
    for lag in range(0, stop, step):
        total += where(ages < lag, 0, load(line, at - lag, LANES))
    return total


@jit
def _window_sums(terms: Any, ages: Any, count: int, spare: Any) -> None:
    """In place of `terms`, the sum of the last CHART of them. Only young rows need their ages."""
    for row in range(0, count, LANES):
        age = load(ages, row, LANES)
        young = any_true(age < RECENT)
        store(spare, row, _sum_back(terms, row, RECENT, 1, age) if young else _eight(terms, row, 1))
    for row in range(0, count, LANES):
        age = load(ages, row, LANES)
        young = any_true(age < CHART)
        store(terms, row, _sum_back(spare, row, CHART, RECENT, age) if young else _four(spare, row, RECENT))


@jit
def _chart(terms: Any, sums: Any, ages: Any, count: int, reach: Any, long_reach: Any, chart: Any) -> None:
    """Raise `chart` to the deviations of one column's `terms`."""
    _window_sums(terms, ages, count, sums)
    for row in range(0, count, LANES):
        age, short = load(ages, row, LANES), load(terms, row, LANES)
        long = short + load(terms, row - CHART, LANES) + load(terms, row - 2 * CHART, LANES)
        if any_true(age < LONG_CHART):
            long = _sum_back(terms, row, LONG_CHART, CHART, age)
        short = abs(short) * reach
        long = -larger(abs(long) * -long_reach, short * -CHART_LEAD)
        store(chart, row, larger(larger(short, long), load(chart, row, LANES)))


@jit
def _counted(sign: Any, at: int, usual: int, unit: int) -> Any:
    return _filled((sign - _cells(usual, np.float64)[at]) * _cells(unit, np.float64)[at])


def pool(
    packed: int,
    views: int,
    count: int,
    row_ages: int,
    usual_scatter: int,
    middle: int,
    spreads: int,
    usual: int,
    unit: int,
    rule_limits: int,
    paths: int,
    scores: int,
    work: int,
) -> None:
    """`paths` is (3, rows), from the three forests. The results take the place of the first."""
    forest, ages, reach = unpacked(packed), _cells(row_ages, np.int32), _cells(spreads, np.float32)
    features, found, pitch = forest.features, _cells(views, np.float32), array_layout(views)[1][1]
    area, line = array_layout(work)[0] + 4 * LONG_CHART, 4 * (LONG_CHART + pitch)
    terms, sums = pointer(area, np.float32), pointer(area + line, np.float32)
    scatter, chart = pointer(area + 2 * line, np.float32), pointer(area + 3 * line, np.float32)
    for row in range(0, count, LANES):
        store(scatter, row, full(LANES, 0, np.float32))
        store(chart, row, full(LANES, 0, np.float32))
    for feature in range(features):
        for row in range(0, count, LANES):
            surprise = load(found, feature * pitch + row, LANES)
            part = np.rint(surprise * surprise / (surprise * surprise + SOFTNESS) * GRID)
            part = _filled(part - _cells(usual_scatter, np.float32)[feature])
            store(scatter, row, load(scatter, row, LANES) + part)
            store(terms, row, _chart_term(surprise))
        _chart(terms, sums, ages, count, reach[features + feature], reach[2 * features + feature], chart)
        for row in range(0, count, LANES):
            moved = (
                load(found, (features + feature) * pitch + row, LANES) - _cells(middle, np.float32)[feature]
            )
            store(terms, row, _chart_term(moved * reach[feature]))
        _chart(terms, sums, ages, count, reach[3 * features + feature], reach[4 * features + feature], chart)

    nows, results = pointer(area + 4 * line + 4 * CHART, np.float64), _cells(paths, np.float64)
    limits = _cells(rule_limits, np.float64)
    for row in range(0, count, LANES):
        path, age = load(results, row, LANES), load(ages, row, LANES)
        surprising = _counted(load(results, pitch + row, LANES), 1, usual, unit)
        now = _counted(path, 0, usual, unit) + surprising
        now += _counted(load(results, 2 * pitch + row, LANES), 2, usual, unit)
        now += _counted(convert(load(scatter, row, LANES), np.float64), 3, usual, unit)
        store(nows, row, now)
        pooled = now * POOLING[0]
        for lag in range(1, RECENT):
            pooled += load(nows, row - lag, LANES) * POOLING[lag]  # a row too young for this is not pooled
        drifted = _counted(convert(load(chart, row, LANES), np.float64), 4, usual, unit)
        lasting = where(
            age < RECENT, -np.inf, (pooled + drifted / (abs(drifted) / CHART_MOST + 1)) / limits[0]
        )
        level = limits[2] / (_filled(path) + SHORTEST_PATH)
        alone = where(age < RECENT, level, larger(level, larger(now / limits[1], surprising / limits[3])))
        alone = where(alone > 1, np.sqrt(np.sqrt(alone)), alone * STEEPNESS - (STEEPNESS - 1))
        evidence = where(np.isnan(path), 0, larger(lasting, alone))
        store(results, pitch + row, evidence)
        store(results, 2 * pitch + row, lasting)
        store(terms, row, where(evidence > 1, 1, full(LANES, 0, np.float32)))
    _window_sums(terms, ages, count, sums)
    for row in range(0, count, LANES):
        evidence, lasting = load(results, pitch + row, LANES), load(results, 2 * pitch + row, LANES)
        held = (load(terms, row, LANES) > 0) & (lasting > DEADBAND)
        evidence = where(evidence > 1, evidence, where(held, lasting * HELD + 1, evidence))
        relative = 1 - evidence / (abs(evidence) + 1)
        relative = _half_power(relative) if scores else relative * forest.normaliser
        store(results, row, where(np.isnan(load(results, row, LANES)), np.nan, relative))
