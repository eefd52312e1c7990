"""`Forecast.views` for a tile of the level forest's standardised rows, after the tiles before it.

`ages` are the tile's rows' own. Nothing from before a row's run counts, so the first tile needs no past.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.memory import after, load, store
from gpu_iforest.backends.cpu.prepare import clipped
from gpu_iforest.backends.cpu.target import TILE
from gpu_iforest.backends.cpu.vectors import any_true, full, jit, where
from gpu_iforest.forest.views import LARGEST, MAX_BLOCK, MAX_DOUBT, QUORUM, RECENT, SMALLEST, TERMS

BEFORE = 16  # at least RECENT + 1 rows, and a whole cache line
LINE = BEFORE + TILE  # a sensor's usable readings in a tile, after those before it
# The floats of the work area: a block's terms, a line of steps, the values of a mean, and each sensor's line.
STEPS = MAX_BLOCK * TERMS * TILE + BEFORE
LAGGED = STEPS + TILE
LINES = LAGGED + RECENT * TILE + BEFORE


@jit
def filled(values: Any) -> Any:
    return where(np.isnan(values), 0, values)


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
def _recent_mean(line: Any, ages: Any, young: bool, lagged: Any) -> Any:
    """`recent_mean` of values that each need the row before their own."""
    total = _eight(line, -1)
    if not (young or any_true(np.isnan(total))):
        return total * (1 / RECENT)
    count = full(TILE, 0, np.float32)
    for lag in range(RECENT):
        values = where(load(ages, 0, TILE) > lag, load(line, -lag, TILE), np.nan)
        count = where(np.isnan(values), count, count + 1)
        store(lagged, lag * TILE, filled(values))
    return _eight(lagged, TILE) / where(count < QUORUM, np.nan, count)


@jit
def _tame(column: Any, low: Any, high: Any, ages: Any, line: Any, readings: Any) -> None:
    """Write a sensor's `readings`, and move its line on by them, as `tamed` has it."""
    values, last = clipped(load(column, 0, TILE), LARGEST), line[-BEFORE]  # No mean looks so far back.
    values = where(abs(values) < SMALLEST, 0, values)
    store(readings, 0, values)
    store(line, -BEFORE, load(line, TILE - BEFORE, BEFORE))
    store(line, 0, values)
    line[-BEFORE] = readings[TILE - 1]
    wild = (values < low) | (values > high)
    if any_true(wild):
        line[-1], last = last, line[-1]
        before = where(load(ages, 0, TILE) > 0, load(line, -1, TILE), np.nan)
        line[-1] = last
        store(line, 0, where((before < low) | (before > high), values, where(wild, np.nan, values)))


@jit
def _look_back(line: Any, ages: Any, young: bool, terms: Any, movements: Any, work: Any) -> None:
    """Write a sensor's forecast terms and its movements, from its line."""
    steps, lagged = after(work, STEPS), after(work, LAGGED)
    store(steps, -RECENT, abs(load(line, -RECENT, RECENT) - load(line, -RECENT - 1, RECENT)))
    store(steps, 0, abs(load(line, 0, TILE) - load(line, -1, TILE)))
    mean = _recent_mean(after(line, -1), ages, young, lagged)
    store(terms, 0, mean)
    store(terms, TILE, load(line, -1, TILE) - mean)
    store(terms, 2 * TILE, load(line, -2, TILE) - mean)
    store(movements, 0, np.sqrt(_recent_mean(steps, ages, young, lagged)))


@jit
def _forecast(series: Any, slot: int, terms: Any, has_gaps: bool) -> Any:
    total, doubt = full(TILE, series.offset[slot], np.float32), full(TILE, 0, np.float32)
    if not has_gaps:
        for used in range(slot * series.terms, (slot + 1) * series.terms):
            total = load(terms, series.places[used] * TILE, TILE) * series.weights[used] + total
        return total
    for used in range(slot * series.terms, (slot + 1) * series.terms):
        term = load(terms, series.places[used] * TILE, TILE)
        total = filled(term) * series.weights[used] + total
        doubt = where(np.isnan(term), doubt + series.doubts[used], doubt)
    return where(doubt > MAX_DOUBT, np.nan, total)


@jit
def write_views(series: Any, tile: Any, ages: Any, views: Any, work: Any) -> None:
    """`views` is (2 * sensors, TILE): the surprises, then the movements."""
    sensors, young = series.level.features, any_true(load(ages, 0, TILE) < RECENT)
    for sensor in range(sensors):
        low, high = series.trusted[sensor], series.trusted[sensors + sensor]
        line = after(work, LINES + sensor * LINE)
        _tame(after(tile, sensor * TILE), low, high, ages, line, after(views, sensor * TILE))
    for first in range(0, series.blocks * series.size, series.size):
        sums = full(TILE, 0, np.float32)  # NaN where a term is missing
        for member in range(series.size):
            sensor = series.members[first + member]
            if sensor >= 0:
                line, terms = after(work, LINES + sensor * LINE), after(work, member * TERMS * TILE)
                _look_back(line, ages, young, terms, after(views, (sensors + sensor) * TILE), work)
                sums += load(terms, TILE, TILE) + load(terms, 2 * TILE, TILE)
        has_gaps = any_true(np.isnan(where(load(ages, 0, TILE) < RECENT, 0, sums)))
        for slot in range(first, first + series.size):
            sensor = series.members[slot]
            if sensor >= 0:
                error = load(views, sensor * TILE, TILE) - _forecast(series, slot, work, has_gaps)
                store(
                    views,
                    sensor * TILE,
                    where(load(ages, 0, TILE) < RECENT, np.nan, error * series.reach[sensor]),
                )
