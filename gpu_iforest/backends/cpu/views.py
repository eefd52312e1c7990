"""The temporal forest's two kernels, which come before and after the walks of its three forests.

`look` is `Forecast.views`, and `pool` is `Charts.signs` and `Pooling.paths`. Arguments are the level forest's
`Packed`, then NumPy arrays. Those with a value for each row run on to a whole number of tiles.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.compiler import jit
from gpu_iforest.backends.cpu.memory import array_layout, load, pointer, store, unpacked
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
def _filled(values: Any) -> Any:
    return where(np.isnan(values), 0, values)


@jit
def _earlier(line: Any, at: int, lag: int, ages: Any, otherwise: float) -> Any:
    return where(ages < lag, otherwise, load(line, at - lag, LANES))


@jit
def _recent_mean(v: Any) -> Any:
    """Of a tuple of RECENT vectors, latest first, added up as `recent_mean` does."""
    count = full(LANES, 0, np.float32)
    for values in v:
        count = where(np.isnan(values), count, count + 1)
    total = (_filled(v[0]) + _filled(v[1])) + (_filled(v[2]) + _filled(v[3]))
    total += (_filled(v[4]) + _filled(v[5])) + (_filled(v[6]) + _filled(v[7]))
    return total / where(count < QUORUM, np.nan, count)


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
def _look_back(line: Any, at: int, ages: Any) -> Any:
    """A register of one sensor's movements, and of its forecast terms."""
    a, b, c = load(line, at, LANES), _earlier(line, at, 1, ages, np.nan), _earlier(line, at, 2, ages, np.nan)
    d, e = _earlier(line, at, 3, ages, np.nan), _earlier(line, at, 4, ages, np.nan)
    f, g = _earlier(line, at, 5, ages, np.nan), _earlier(line, at, 6, ages, np.nan)
    h, i = _earlier(line, at, 7, ages, np.nan), _earlier(line, at, 8, ages, np.nan)
    steps = abs(a - b), abs(b - c), abs(c - d), abs(d - e), abs(e - f), abs(f - g), abs(g - h), abs(h - i)
    mean = _recent_mean((b, c, d, e, f, g, h, i))
    return np.sqrt(_recent_mean(steps)), (mean, b - mean, c - mean)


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
    address, shape, strides = array_layout(rows)
    features, found, pitch = forest.features, _cells(views, np.float32), array_layout(views)[1][1]
    size, area = array_layout(blocks)[1][1], array_layout(work)[0]
    terms, missing = pointer(area, np.float32), pointer(area + 4 * BLOCK_FLOATS, np.float32)
    tile = pointer(area + 8 * BLOCK_FLOATS, np.float32)
    lines = pointer(area + 8 * BLOCK_FLOATS + 4 * TILE * (features + 1), np.float32)
    for first in range(0, shape[0], TILE):
        cells = (address + first * strides[0], strides[0], strides[1], item_size)
        read_tile(forest, cells, min(TILE, shape[0] - first), LARGEST, tile)
        _tame(features, _cells(trusted, np.float32), load(ages, first, TILE), tile, lines)
        for block in range(0, array_layout(blocks)[1][0] * size, size):
            gaps = full(LANES, 0, np.float32)
            for member in range(size):
                feature = max(members[block + member], 0)
                for row in range(0, TILE, LANES):
                    age = load(ages, first + row, LANES)
                    moving, each = _look_back(lines, feature * LINE + CHART + row, age)
                    store(found, (features + feature) * pitch + first + row, moving)
                    at = member * TERMS * TILE + row
                    for term in each:
                        absent = where(np.isnan(term), 1, full(LANES, 0, np.float32))
                        gaps += absent
                        store(terms, at, _filled(term))
                        store(missing, at, absent)
                        at += TILE
            for slot in range(block, block + size):
                feature = members[slot]
                if feature < 0:
                    continue
                start, total = block * TERMS * size + slot - block, _cells(offset, np.float32)[slot]
                forecast = full(TILE, total, np.float32)
                forecast = _weighed(forecast, terms, TERMS * size, _cells(weights, np.float32), start, size)
                if any_true(gaps > 0):
                    doubt = full(TILE, 0, np.float32)
                    doubt = _weighed(doubt, missing, TERMS * size, _cells(doubts, np.float32), start, size)
                    forecast = where(doubt > MAX_DOUBT, np.nan, forecast)
                forecast = where(load(ages, first, TILE) < RECENT, np.nan, forecast)
                surprise = (load(tile, feature * TILE, TILE) - forecast) * _cells(reach, np.float32)[feature]
                store(found, feature * pitch + first, surprise)


@jit
def _chart_term(values: Any) -> Any:
    values = where(values > CHART_CLIP, CHART_CLIP, where(values < -CHART_CLIP, -CHART_CLIP, _filled(values)))
    return np.rint(values * GRID)


@jit
def _sum_back(line: Any, at: int, stop: int, step: int, ages: Any) -> Any:
    """The sum of the values at every `step`th lag under `stop`, as far back as a row's age allows."""
    total = full(LANES, 0, np.float32)
    for lag in range(0, stop, step):
        total += _earlier(line, at, lag, ages, 0.0)
    return total


@jit
def _recent_sums(terms: Any, ages: Any, count: int, sums: Any) -> None:
    for row in range(0, count, LANES):
        store(sums, row, _sum_back(terms, row, RECENT, 1, load(ages, row, LANES)))


@jit
def _chart(terms: Any, sums: Any, ages: Any, count: int, reach: Any, long_reach: Any, chart: Any) -> None:
    """Raise `chart` to the deviations of one column's `terms`."""
    _recent_sums(terms, ages, count, sums)
    for row in range(0, count, LANES):
        store(terms, row, _sum_back(sums, row, CHART, RECENT, load(ages, row, LANES)))
    for row in range(0, count, LANES):
        short = abs(load(terms, row, LANES)) * reach
        long = abs(_sum_back(terms, row, LONG_CHART, CHART, load(ages, row, LANES))) * long_reach
        long = where(long < short * CHART_LEAD, long, short * CHART_LEAD)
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
    _recent_sums(terms, ages, count, sums)
    for row in range(0, count, LANES):
        evidence, lasting = load(results, pitch + row, LANES), load(results, 2 * pitch + row, LANES)
        held = (_sum_back(sums, row, CHART, RECENT, load(ages, row, LANES)) > 0) & (lasting > DEADBAND)
        evidence = where(evidence > 1, evidence, where(held, lasting * HELD + 1, evidence))
        relative = 1 - evidence / (abs(evidence) + 1)
        relative = _half_power(relative) if scores else relative * forest.normaliser
        store(results, row, where(np.isnan(load(results, row, LANES)), np.nan, relative))
