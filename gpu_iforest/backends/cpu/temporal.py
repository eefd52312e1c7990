"""The temporal forest's kernel: each tile's views, its three walks, `Charts.signs` and `Pooling.paths`.

Nothing from before a row's run counts, so the first tile needs no past. Sums over recent rows are differences
of running totals, which start afresh with each run. The totals are whole numbers, so the differences are
exact even where they wrap round. They are kept in rings of RING rows.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.calls import BEFORE, Call, Rows, sizes, some_rows
from gpu_iforest.backends.cpu.packing import PackedSeries
from gpu_iforest.backends.cpu.prepare import clipped, prepare_oblique, read_tile
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import (
    address,
    after,
    any_true,
    arange,
    convert,
    full,
    jit,
    load,
    pointer,
    rolled,
    store,
)
from gpu_iforest.backends.cpu.walk import finish, walk_oblique
from gpu_iforest.forest import temporal as rules
from gpu_iforest.forest.columns import MAX_VALUE
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import (
    CHART,
    GRID,
    HISTORY,
    LARGEST,
    LONG_CHART,
    MAX_DOUBT,
    POOLING,
    QUORUM,
    RECENT,
    SMALLEST,
    STEEPNESS,
    TERMS,
)

RING = LONG_CHART + CHART  # a power of two
LINE = BEFORE + TILE  # a sensor's usable readings in a tile, after those before it
SIZES = sizes(0, 4 * (2 * TILE + 2 * RING + LINE))  # two views, two rings and a line


@jit
def _filled(values: Any) -> Any:
    return np.where(np.isnan(values), 0, values)


@jit
def _eight(line: Any, step: int) -> Any:
    """The sum of the tiles at `line` and at seven steps on from it, in the order of `recent_mean`."""
    near = (
        load(line, 0, TILE)
        + load(line, step, TILE)
        + (load(line, 2 * step, TILE) + load(line, 3 * step, TILE))
    )
    far = load(line, 4 * step, TILE) + load(line, 5 * step, TILE)
    return near + (far + (load(line, 6 * step, TILE) + load(line, 7 * step, TILE)))


@jit
def _recent_mean(line: Any, work: Any, young: bool) -> Any:
    """`recent_mean` of values that each need the row before their own."""
    total = _eight(line, -1)
    if not (young or any_true(np.isnan(total))):
        return total * (1 / RECENT)
    count = full(TILE, 0, np.float32)
    for lag in range(RECENT):
        values = np.where(load(work.ages, 0, TILE) > lag, load(line, -lag, TILE), np.nan)
        count = np.where(np.isnan(values), count, count + 1)
        store(work.lagged, lag * TILE, _filled(values))
    return _eight(work.lagged, TILE) / np.where(count < QUORUM, np.nan, count)


@jit
def _tame(column: Any, low: Any, high: Any, ages: Any, line: Any, readings: Any) -> None:
    """Write a sensor's `readings`, and move its line on by them, as `tamed` has it."""
    values, last = clipped(load(column, 0, TILE), LARGEST), line[-BEFORE]  # No mean looks so far back.
    values = np.where(abs(values) < SMALLEST, 0, values)
    store(readings, 0, values)
    store(line, -BEFORE, load(line, TILE - BEFORE, BEFORE))
    store(line, 0, values)
    line[-BEFORE] = readings[TILE - 1]
    wild = (values < low) | (values > high)
    if any_true(wild):
        line[-1], last = last, line[-1]
        before = np.where(load(ages, 0, TILE) > 0, load(line, -1, TILE), np.nan)
        line[-1] = last
        store(line, 0, np.where((before < low) | (before > high), values, np.where(wild, np.nan, values)))


@jit
def _look_back(line: Any, work: Any, young: bool, terms: Any, movements: Any) -> None:
    """Write a sensor's forecast terms and its movements, from its line."""
    steps = after(work.steps, BEFORE)
    store(steps, -RECENT, abs(load(line, -RECENT, RECENT) - load(line, -RECENT - 1, RECENT)))
    store(steps, 0, abs(load(line, 0, TILE) - load(line, -1, TILE)))
    mean = _recent_mean(after(line, -1), work, young)
    store(terms, 0, mean)
    store(terms, TILE, load(line, -1, TILE) - mean)
    store(terms, 2 * TILE, load(line, -2, TILE) - mean)
    store(movements, 0, np.sqrt(_recent_mean(steps, work, young)))


@jit
def _forecast(series: Any, slot: int, terms: Any, has_gaps: bool) -> Any:
    total, doubt = full(TILE, series.offset[slot], np.float32), full(TILE, 0, np.float32)
    if not has_gaps:
        for used in range(slot * series.terms, (slot + 1) * series.terms):
            total = load(terms, series.places[used] * TILE, TILE) * series.weights[used] + total
        return total
    for used in range(slot * series.terms, (slot + 1) * series.terms):
        term = load(terms, series.places[used] * TILE, TILE)
        total = _filled(term) * series.weights[used] + total
        doubt = np.where(np.isnan(term), doubt + series.doubts[used], doubt)
    return np.where(doubt > MAX_DOUBT, np.nan, total)


@jit
def _write_views(series: Any, work: Any, views: Any, lines: Any) -> None:
    """`Forecast.views` of the tile, as (2 * sensors, TILE): the surprises, then the movements."""
    sensors, ages, young = series.level.features, work.ages, any_true(load(work.ages, 0, TILE) < RECENT)
    for sensor in range(sensors):
        low, high = series.trusted[sensor], series.trusted[sensors + sensor]
        line = after(lines, sensor * LINE)
        _tame(after(work.tile, sensor * TILE), low, high, ages, line, after(views, sensor * TILE))
    for first in range(0, series.blocks * series.size, series.size):
        sums = full(TILE, 0, np.float32)  # NaN where a term is missing
        for member in range(series.size):
            sensor = series.members[first + member]
            if sensor >= 0:
                line, terms = after(lines, sensor * LINE), after(work.terms, member * TERMS * TILE)
                _look_back(line, work, young, terms, after(views, (sensors + sensor) * TILE))
                sums += load(terms, TILE, TILE) + load(terms, 2 * TILE, TILE)
        has_gaps = any_true(np.isnan(np.where(load(ages, 0, TILE) < RECENT, 0, sums)))
        for slot in range(first, first + series.size):
            sensor = series.members[slot]
            if sensor >= 0:
                error = load(views, sensor * TILE, TILE) - _forecast(series, slot, work.terms, has_gaps)
                surprise = np.where(load(ages, 0, TILE) < RECENT, np.nan, error * series.reach[sensor])
                store(views, sensor * TILE, surprise)


@jit
def _ring_places(row: int, columns: int) -> Any:
    """Where the totals from `row` lie in the rings, then those 1, CHART and LONG_CHART rows back.

    The rings are (RING / LANES, columns, LANES) int32.
    """
    last = ((row - LANES) % RING) * columns + LANES - 1
    return row % RING * columns, last, (row - CHART) % RING * columns, (row - LONG_CHART) % RING * columns


@jit
def _recent_sums(terms: Any, age: Any, ring: Any, places: Any) -> Any:
    """Add a register of int32 `terms` to a ring. Returns the sums of the last CHART, and of LONG_CHART."""
    reach = min(arange(LANES), age)  # the rows of its own run before each, within the register
    terms += np.where(reach > 0, rolled(terms, 1), 0)
    terms += np.where(reach > 1, rolled(terms, 2), 0)
    if LANES > 4:
        terms += np.where(reach > 3, rolled(terms, 4), 0)
    if LANES > 8:
        terms += np.where(reach > 7, rolled(terms, 8), 0)
    totals = terms + np.where(age > reach, full(LANES, ring[places[1]], np.int32), 0)
    store(ring, places[0], totals)
    short = totals - np.where(age < CHART, 0, load(ring, places[2], LANES))
    return short, totals - np.where(age < LONG_CHART, 0, load(ring, places[3], LANES))


@jit
def _deviation(values: Any, age: Any, ring: Any, places: Any, reach: Any, long_reach: Any) -> Any:
    terms = convert(np.rint(clipped(_filled(values), rules.CHART_CLIP) * GRID), np.int32)
    short, long = _recent_sums(terms, age, ring, places)
    recent, lasting = abs(convert(short, np.float32)) * reach, abs(convert(long, np.float32)) * long_reach
    return max(min(recent * rules.CHART_LEAD, lasting), recent)


@jit
def _chart_signs(series: Any, seen: Any, age: Any, rings: Any, places: Any) -> Any:
    """The scatter and the chart of a register of rows, whose views start at `seen`."""
    sensors, scatter, chart = series.level.features, full(LANES, 0, np.float32), full(LANES, 0, np.float32)
    for sensor in range(sensors):
        surprise, reach = load(seen, sensor * TILE, LANES), after(series.chart_reach, sensor)
        moved = (load(seen, (sensors + sensor) * TILE, LANES) - series.middle[sensor]) * reach[0]
        square, ring = surprise * surprise, after(rings, 2 * sensor * LANES)
        scatter += _filled(np.rint(square / (square + rules.SOFTNESS) * GRID) - series.scatter[sensor])
        surprised = _deviation(surprise, age, ring, places, reach[sensors], reach[2 * sensors])
        moving = _deviation(moved, age, after(ring, LANES), places, reach[3 * sensors], reach[4 * sensors])
        chart = max(chart, max(moving, surprised))
    return convert(scatter, np.float64), convert(chart, np.float64)


@jit
def _counted(series: Any, at: int, sign: Any) -> Any:
    return _filled((sign - series.usual[at]) * series.unit[at])


@jit
def _evidence(series: Any, paths: Any, scatter: Any, chart: Any, age: Any, sums: Any) -> Any:
    """A register of rows' evidence before any alert is held, and their lasting evidence."""
    path, limits = load(paths, 0, LANES), series.limits
    surprising = _counted(series, 1, load(paths, TILE, LANES))
    now = _counted(series, 0, path) + surprising + _counted(series, 2, load(paths, 2 * TILE, LANES))
    now += _counted(series, 3, scatter)
    store(sums, 0, now)
    pooled, drifted = now * POOLING[0], _counted(series, 4, chart)
    for lag in range(1, RECENT):
        pooled += load(sums, -lag, LANES) * POOLING[lag]
    lasting = (pooled + drifted / (abs(drifted) / rules.CHART_MOST + 1)) / limits[0]
    lasting = np.where(age < RECENT, -np.inf, lasting)
    level = limits[2] / (_filled(path) + rules.SHORTEST_PATH)
    alone = np.where(age < RECENT, level, max(max(surprising / limits[3], now / limits[1]), level))
    alone = np.where(alone > 1, np.sqrt(np.sqrt(alone)), alone * STEEPNESS - (STEEPNESS - 1))
    return np.where(np.isnan(path), 0, max(alone, lasting)), lasting


@jit
def _pool(series: Any, first: int, used: int, scores: int, work: Any, seen: Any, rings: Any) -> None:
    """Put the tile's results in the place of its level paths."""
    paths, sums, alerts = work.paths, after(work.sums, RECENT), 2 * series.level.features
    store(sums, -RECENT, load(sums, TILE - RECENT, RECENT))
    for row in range(0, used, LANES):
        age, places = load(work.ages, row, LANES), _ring_places(first + row, alerts + 1)
        scatter, chart = _chart_signs(series, after(seen, row), age, rings, places)
        evidence, lasting = _evidence(series, after(paths, row), scatter, chart, age, after(sums, row))
        alerting = np.where(evidence > 1, 1, full(LANES, 0, np.int32))
        lately = _recent_sums(alerting, age, after(rings, alerts * LANES), places)[0]
        held = (lately > 0) & (lasting > rules.DEADBAND)
        evidence = np.where(evidence > 1, evidence, np.where(held, lasting * rules.HELD + 1, evidence))
        relative = 1 - evidence / (abs(evidence) + 1)
        relative = half_power(relative) if scores else relative * series.level.normaliser
        store(paths, row, np.where(np.isnan(load(paths, row, LANES)), np.nan, relative))


def series(series: PackedSeries, call: Call) -> None:
    sensors, work = series.level.features, call.work
    seen = after(work.tile, (sensors + 1) * TILE)
    rings = after(seen, 2 * sensors * TILE)
    began = run = 0
    for first in range(0, call.rows.length, TILE):
        for row in range(first, first + TILE):
            while run < call.runs and call.starts[run] <= row:
                began, run = row, run + 1
            work.ages[row - first] = min(row - began, HISTORY)
        rows = some_rows(call.rows, first, TILE)
        for view, forest in enumerate((series.level, series.surprise, series.movement)):
            read_tile(forest, rows, MAX_VALUE, work.tile)
            if view == 0:
                _write_views(series, work, seen, after(rings, (2 * sensors + 1) * RING + BEFORE))
            prepare_oblique(forest, work)
            walk_oblique(forest, work, rows.length, False)
            finish(forest, work, 0, rows.length, after(work.paths, view * TILE))
            rows = Rows(address(after(seen, view * sensors * TILE)), rows.length, 4, 4 * TILE, 4)
        _pool(series, first, rows.length, call.scores, work, seen, pointer(rings, np.int32))
        for row in range(rows.length):
            call.results[first + row] = work.paths[row]
