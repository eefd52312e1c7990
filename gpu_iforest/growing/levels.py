"""Finding a sensor's resolution and levels, and the margin that each level needs."""

from typing import Any

import numpy as np

from gpu_iforest.forest.limits import ROUNDING, STEPS, Limits

MARGIN, MARGIN_ROWS = 0.25, 50  # a margin is MARGIN + MARGIN_ROWS / readings ranges, or more for a long tail
LONGEST_TAIL = 4  # ranges
MODE_ROWS = 30  # a level with fewer has no known spread: its margin is BRIEF_MARGIN of the gap beside it
BRIEF_MARGIN = 0.02
STATES = 8  # a step of over 1 / STATES of the largest reading is a change of state, not rounding
JITTER = 2.0**-40  # of a reading: a smaller step is the rounding of float64 arithmetic
GAP_STEPS = 12  # mean steps between neighbouring readings, which a gap must exceed
HELD_VALUES = 5  # With fewer values that are each held once, they are set points.
SCALE_MARKS = 40  # at most, on the scale that a few set points are chosen from


def ranked(ordered: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From each sorted row of `ordered`, the value at its entry of `places`, which may stack several."""
    places = np.minimum(np.maximum(places, 0), ordered.shape[1] - 1).astype(np.intp)
    return ordered[np.arange(len(ordered)), places]


def ends(counts: np.ndarray) -> np.ndarray:
    """The places, among `counts` sorted readings, that bound all, their middle 95% and their middle half."""
    lower = np.stack([0 * counts, counts // 40, counts // 4])
    return np.vstack([lower, counts - 1 - lower[::-1]])


def margin(values: np.ndarray, readings: np.ndarray, step: Any) -> np.ndarray:
    """How far healthy readings may go past `readings` whose `values` at their `ends` are given.

    A bell curve's range is about twice its middle 95%, and that is three times its middle half.
    More of either shows a tail, which will reach further.
    """
    span, most, half = values[:2:-1] - values[:3]
    with np.errstate(all="ignore"):
        tail = span / (most + step) - 2 + np.clip(np.nan_to_num(most / (half + step) - 3, nan=1), 0, 1)
        return span * np.fmax(np.minimum(tail, LONGEST_TAIL), MARGIN + MARGIN_ROWS / np.maximum(readings, 1))


def _level_margin(values: np.ndarray, counts: np.ndarray, distinct: np.ndarray, step: Any) -> np.ndarray:
    # A value that is held for many rows is one reading, unless it repeats because the sensor is coarse.
    span = values[-1] - values[0]
    found = margin(values, np.where(span <= 2 * distinct * step, counts, distinct), step)
    return np.where(span > 0, found, ROUNDING * np.abs(values[0]))


def _has_states(resolution: np.ndarray, size: np.ndarray) -> np.ndarray:
    return STATES * resolution > size


def flags(limits: Limits) -> np.ndarray:
    """(features,) bool: the sensors that have two states and no other reading."""
    with np.errstate(over="ignore"):
        two = limits.resolution == limits.extremes[1] - limits.extremes[0]
        return two & _has_states(limits.resolution, np.abs(limits.extremes).max(axis=0))


def separate_readings(
    columns: np.ndarray, ordered: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`ordered` and its `counts`, with one row for each value that was measured once and then held.

    `columns` are the same (sensors, rows) in time order. A set point comes back, or is one of a few round
    values, and so keeps its rows.
    """
    held = np.flatnonzero(2 * np.count_nonzero(columns[:, 1:] == columns[:, :-1], axis=1) > counts)
    ordered, counts = ordered.copy() if len(held) else ordered, counts.copy()
    for sensor in held:
        values, rows = np.unique(ordered[sensor, : counts[sensor]], return_counts=True)
        read = columns[sensor, ~np.isnan(columns[sensor])]
        visits = np.sort(read[np.append(True, read[1:] != read[:-1])])
        times = visits.searchsorted(values, "right") - visits.searchsorted(values)
        if np.sum((times == 1) & (rows > 1)) >= max(HELD_VALUES, len(values) / 2) and not _are_set(values):
            kept = np.repeat(values, np.where(times > 2, rows, times))
            ordered[sensor], counts[sensor] = np.nan, len(kept)
            ordered[sensor, : len(kept)] = kept
    return ordered, counts


def _are_set(values: np.ndarray) -> bool:
    """Whether sorted values lie well apart on a coarse scale, as chosen ones do and measured ones don't."""
    if not _has_states(np.diff(values).min(), np.ptp(values)):
        return False
    marks = np.outer(np.arange(1, SCALE_MARKS + 1), (values - values[0]) / np.ptp(values))
    return bool((np.abs(marks - np.rint(marks)) < 1e-3).all(axis=1).any())


def find_levels(
    ordered: np.ndarray, counts: np.ndarray, apart: bool = True, strict: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """From (sensors, readings) sorted with NaN last: the resolution, and (5, levels), each sensor's in order.

    A level's five are its sensor, its lowest and highest reading, and its margins below and above.
    Unless they are to be told `apart`, a sensor's levels are one. Unless `strict`, they stay apart
    however many readings were caught on the way between them.
    """
    values, steps = ranked(ordered, ends(counts)), np.diff(ordered, axis=1)
    size, span = np.abs(values).max(axis=0), values[-1] - values[0]
    moves = steps > JITTER * size[:, None]
    distinct = np.count_nonzero(moves, axis=1) + 1
    resolution = np.where(distinct > 1, np.where(moves, steps, np.inf).min(axis=1, initial=np.inf), 0)
    whole = np.maximum(_level_margin(values, counts, distinct, resolution), STEPS * resolution)
    single = np.stack([np.arange(len(ordered)), values[0], values[-1], whole, whole])
    if not apart:
        return resolution, single
    few = _has_states(resolution, np.minimum(span, size)) & (counts > GAP_STEPS * distinct)
    # Rounded readings lie whole steps apart. Values that do not are set points, wherever their zero is.
    apart_by = np.where(moves[few], steps[few] / resolution[few, None], 0)
    several = few & _has_states(resolution, size)
    several[few] |= (np.abs(apart_by - np.rint(apart_by)) > 1 / STATES).any(axis=1)
    parts = [_states(ordered, moves, resolution, np.flatnonzero(several))]
    for sensor in np.flatnonzero(_wide(steps, span, counts, resolution).any(axis=1) & ~several):
        readings, step = ordered[sensor, : counts[sensor]], resolution[sensor]
        starts = _level_starts(readings, step, strict)
        if len(starts) > 1:
            parts.append(np.vstack([np.full(len(starts), sensor), *_levels(readings, starts, step)[:2]]))
            several[sensor] = True
    return resolution, np.hstack([single[:, ~several], *parts])


def _states(ordered: np.ndarray, moves: np.ndarray, resolution: np.ndarray, which: np.ndarray) -> np.ndarray:
    """A level for each value of `which` sensors. A step past the ends is allowed; half steps are not."""
    sensors, places = np.nonzero(np.c_[np.ones(len(which), bool), moves[which]])
    sensors = which[sensors]
    outer = np.stack([np.diff(sensors, prepend=-1), np.diff(sensors, append=len(ordered))]) > 0
    values = ordered[sensors, places]
    # The distance between two values is a last digit only if they are multiples of it.
    steps = values / resolution[sensors]
    digit = resolution[sensors] * np.where(values != 0, np.minimum(np.abs(steps), 1), 1)
    outer &= np.bincount(sensors, np.abs(steps - np.rint(steps)) > 1 / STATES**3)[sensors] == 0
    return np.vstack([sensors, values, values, np.where(outer, STEPS, MARGIN) * digit])


def _wide(steps: np.ndarray, span: np.ndarray, counts: np.ndarray, step: Any) -> np.ndarray:
    """Which of each sensor's `steps` may be gaps: the widest, where they take a third of its range."""
    widest = np.fmax.reduce(steps, axis=1, initial=0)
    least = np.maximum(GAP_STEPS * span / np.maximum(counts, 1), 2 * STEPS * step)
    wide = steps > np.maximum(widest / 8, least)[:, None]
    wide[steps.sum(axis=1, where=wide) < span / 3] = False
    return wide


def _level_starts(readings: np.ndarray, step: float, strict: bool) -> np.ndarray:
    """Where each level starts among sorted `readings`. Levels whose margins touch are one."""
    wide = _wide(np.diff(readings)[None], readings[-1:] - readings[0], np.array([len(readings)]), step)
    starts = np.append(0, np.flatnonzero(wide) + 1)
    while len(starts) > 1:
        levels, margins, rows = _levels(readings, starts, step)
        apart = levels[1, :-1] + margins[1, :-1] < levels[0, 1:] - margins[0, 1:]
        # With many lone readings between levels, as on a ramp, more will come: join those levels.
        lone = rows < 3
        if strict and rows[lone].sum() > 2 + len(readings) / 1000:
            apart &= ~lone[:-1] & ~lone[1:]
        if apart.all():
            parts = zip(starts, np.split(readings, starts[1:]), strict=True)
            return np.concatenate([at + _level_starts(part, step, strict) for at, part in parts])
        starts = starts[np.append(True, apart)]
    return starts


def _levels(readings: np.ndarray, starts: np.ndarray, step: float) -> tuple[np.ndarray, ...]:
    """The (2, levels) ranges and margins, and the rows, of the levels at `starts`."""
    rows = np.diff(starts, append=len(readings))
    values = readings[starts + ends(rows)]
    distinct = np.add.reduceat(np.append(True, readings[1:] > readings[:-1]), starts, dtype=np.intp)
    gaps = values[0, 1:] - values[-1, :-1]
    brief = BRIEF_MARGIN * (rows < MODE_ROWS) * np.stack([np.append(0, gaps), np.append(gaps, 0)])
    own = np.maximum(_level_margin(values, rows, distinct, step), STEPS * step)
    return values[[0, -1]], np.maximum(own, brief), rows
