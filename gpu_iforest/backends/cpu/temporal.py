"""The temporal forest's kernel: each tile's views, its three walks, `Charts.signs` and `Pooling.paths`.

Sums over recent rows are differences of running totals, which start afresh with each run. The totals are
whole numbers, so the differences are exact even where they wrap round. They are kept in rings of RING rows.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu import kernels, views
from gpu_iforest.backends.cpu.calls import Call, Rows, some_rows
from gpu_iforest.backends.cpu.memory import address, after, load, recast, store
from gpu_iforest.backends.cpu.models import PackedSeries
from gpu_iforest.backends.cpu.prepare import clipped, read_tile
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import arange, convert, full, jit, larger, rolled, smaller, where
from gpu_iforest.backends.cpu.views import filled
from gpu_iforest.backends.cpu.walk import walk_oblique
from gpu_iforest.forest import temporal as rules
from gpu_iforest.forest.scaling import MAX_VALUE
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import GRID, POOLING, STEEPNESS
from gpu_iforest.forest.views import CHART, HISTORY, LONG_CHART, RECENT

RING = LONG_CHART + CHART  # a power of two
# Where each array starts after the tile, in 32-bit words.
AGES = 0  # (TILE,) int32
PATHS = AGES + TILE  # (3, TILE) float64
SUMS = PATHS + 6 * TILE + 2 * RECENT  # (TILE,) float64, after RECENT more: of each row's first four signs
VIEWS = SUMS + 2 * TILE  # (2 * sensors, TILE) float32; then the rings, and the work area of `views`
SIZES = kernels.sizes(4 * (VIEWS + views.LINES), 4 * (2 * TILE + 2 * RING + views.LINE))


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
    reach = smaller(age, arange(LANES))  # the rows of its own run before each, within the register
    terms += where(reach > 0, rolled(terms, 1), 0)
    terms += where(reach > 1, rolled(terms, 2), 0)
    if LANES > 4:
        terms += where(reach > 3, rolled(terms, 4), 0)
    if LANES > 8:
        terms += where(reach > 7, rolled(terms, 8), 0)
    totals = terms + where(age > reach, full(LANES, ring[places[1]], np.int32), 0)
    store(ring, places[0], totals)
    short = totals - where(age < CHART, 0, load(ring, places[2], LANES))
    return short, totals - where(age < LONG_CHART, 0, load(ring, places[3], LANES))


@jit
def _deviation(values: Any, age: Any, ring: Any, places: Any, reach: Any, long_reach: Any) -> Any:
    terms = convert(np.rint(clipped(filled(values), rules.CHART_CLIP) * GRID), np.int32)
    short, long = _recent_sums(terms, age, ring, places)
    recent, lasting = abs(convert(short, np.float32)) * reach, abs(convert(long, np.float32)) * long_reach
    return larger(recent, smaller(lasting, recent * rules.CHART_LEAD))


@jit
def _chart_signs(series: Any, seen: Any, age: Any, rings: Any, places: Any) -> Any:
    """The scatter and the chart of a register of rows, whose views start at `seen`."""
    sensors, scatter, chart = series.level.features, full(LANES, 0, np.float32), full(LANES, 0, np.float32)
    for sensor in range(sensors):
        surprise, reach = load(seen, sensor * TILE, LANES), after(series.chart_reach, sensor)
        moved = (load(seen, (sensors + sensor) * TILE, LANES) - series.middle[sensor]) * reach[0]
        square, ring = surprise * surprise, after(rings, 2 * sensor * LANES)
        scatter += filled(np.rint(square / (square + rules.SOFTNESS) * GRID) - series.scatter[sensor])
        surprised = _deviation(surprise, age, ring, places, reach[sensors], reach[2 * sensors])
        moving = _deviation(moved, age, after(ring, LANES), places, reach[3 * sensors], reach[4 * sensors])
        chart = larger(larger(surprised, moving), chart)
    return convert(scatter, np.float64), convert(chart, np.float64)


@jit
def _counted(series: Any, at: int, sign: Any) -> Any:
    return filled((sign - series.usual[at]) * series.unit[at])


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
    lasting, level = where(age < RECENT, -np.inf, lasting), limits[2] / (filled(path) + rules.SHORTEST_PATH)
    alone = where(age < RECENT, level, larger(level, larger(now / limits[1], surprising / limits[3])))
    alone = where(alone > 1, np.sqrt(np.sqrt(alone)), alone * STEEPNESS - (STEEPNESS - 1))
    return where(np.isnan(path), 0, larger(lasting, alone)), lasting


@jit
def _pool(series: Any, first: int, used: int, scores: int, area: Any, rings: Any) -> None:
    """Put the tile's results in the place of its level paths."""
    ages, alerts = recast(after(area, AGES), np.int32), 2 * series.level.features
    paths, sums = recast(after(area, PATHS), np.float64), recast(after(area, SUMS), np.float64)
    store(sums, -RECENT, load(sums, TILE - RECENT, RECENT))
    for row in range(0, used, LANES):
        age, places = load(ages, row, LANES), _ring_places(first + row, alerts + 1)
        scatter, chart = _chart_signs(series, after(area, VIEWS + row), age, rings, places)
        evidence, lasting = _evidence(series, after(paths, row), scatter, chart, age, after(sums, row))
        alerting = where(evidence > 1, 1, full(LANES, 0, np.int32))
        lately = _recent_sums(alerting, age, after(rings, alerts * LANES), places)[0]
        held = (lately > 0) & (lasting > rules.DEADBAND)
        evidence = where(evidence > 1, evidence, where(held, lasting * rules.HELD + 1, evidence))
        relative = 1 - evidence / (abs(evidence) + 1)
        relative = half_power(relative) if scores else relative * series.level.normaliser
        store(paths, row, where(np.isnan(load(paths, row, LANES)), np.nan, relative))


def series(series: PackedSeries, call: Call) -> None:
    sensors, work, tile = series.level.features, call.work, kernels.tile_of(call.work)
    area = after(tile, (sensors + 1) * TILE)
    ages, paths = recast(after(area, AGES), np.int32), recast(after(area, PATHS), np.float64)
    seen, rings = after(area, VIEWS), after(area, VIEWS + 2 * sensors * TILE)
    began = run = 0
    for first in range(0, call.rows.length, TILE):
        for row in range(first, first + TILE):
            while run < call.runs and call.starts[run] <= row:
                began, run = row, run + 1
            ages[row - first] = min(row - began, HISTORY)
        rows = some_rows(call.rows, first, TILE)
        for view, forest in enumerate((series.level, series.surprise, series.movement)):
            read_tile(forest, rows, MAX_VALUE, tile)
            if view == 0:
                views.write_views(series, tile, ages, seen, after(rings, (2 * sensors + 1) * RING))
            kernels.prepare_oblique(forest, work)
            walk_oblique(forest, tile, rows.length, False, work + kernels.SPILL, work + kernels.TOTALS)
            kernels.finish(forest, work, 0, rows.length, after(paths, view * TILE))
            rows = Rows(address(after(seen, view * sensors * TILE)), rows.length, 4, 4 * TILE, 4)
        _pool(series, first, rows.length, call.scores, area, recast(rings, np.int32))
        for row in range(rows.length):
            call.results[first + row] = paths[row]
