"""The clock as context: a sensor's usual day, and its usual week.

A sensor's curve has a knot every half hour. It is the same every day, or has one shape for weekdays and one
for weekends, or one for each day: whichever best predicts other periods. A day's shape takes a reference of
three days, and a week's three weeks.
"""

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.features.context import along, placed

DAY, WEEK = 24, 168  # hours
KNOTS = np.arange(2 * WEEK + 1) / 2
REPEATS = 3  # of a day or a week, before its shape is learnt
ROWS_A_KNOT = 8
CLEARLY = 0.5  # of a sensor's variance
_KINDS_OF_DAY = np.array([[0] * 7, [0] * 5 + [1] * 2, range(7)])
_MONDAY = np.datetime64("1970-01-05")


def hour_of_week(times: np.ndarray) -> np.ndarray:
    """The context column for datetime64 local `times`: hours since Monday began, and NaN for NaT.

    It goes in steps of about a minute, which float32 holds exactly.
    """
    return np.floor((times - _MONDAY) / np.timedelta64(1, "h") * 64) % (WEEK * 64) / 64


def clock_shapes(hours: np.ndarray) -> list[np.ndarray]:
    """(KNOTS, fewer) each, simplest first: the curves that rows at these `hours`, in time order, can show."""
    shapes = [np.ones((len(KNOTS), 1))]
    for kinds in _kinds_of_day(hours):
        for segments in (4, 8, 24, 48):
            if (count := segments * (kinds.max() + 1)) * ROWS_A_KNOT <= len(hours):
                tied = np.resize(kinds[:, None] * segments + np.arange(segments), 7 * segments + 1)
                shapes.append(
                    along(np.eye(count)[:, tied], *placed(np.linspace(0, WEEK, len(tied)), KNOTS)).T
                )
    return sorted(shapes, key=np.size)


def explained_by_clock(rows: np.ndarray, hours: np.ndarray) -> list[int]:
    """The features that clearly follow the clock, from (rows, features) in time order and their `hours`.

    For those, the hourly means of each half of the reference explain most of the other half.
    """
    timed = spaced(np.flatnonzero(~np.isnan(hours)), 1 << 12)
    rows, hours = rows[timed].astype(np.float64), hours[timed].astype(np.intp)
    if not len(kinds := _kinds_of_day(hours)):
        return []
    slots = np.eye(2 * DAY)[kinds[:2][-1][hours // DAY] * DAY + hours % DAY]
    return [place for place, column in enumerate(rows.T) if _explained(column, slots) > CLEARLY]


def _kinds_of_day(hours: np.ndarray) -> np.ndarray:
    """The ways of sorting the seven days into kinds, of those that the reference is long enough for."""
    span = np.sum(np.diff(hours) % WEEK) + 1
    return _KINDS_OF_DAY[: 3 if span >= REPEATS * WEEK else int(span >= REPEATS * DAY)]


def _explained(readings: np.ndarray, slots: np.ndarray) -> float:
    """The share of the variance that the other half's mean in each of the (rows, slots) explains."""
    read = np.abs(readings) < 1e100
    if read.sum() < ROWS_A_KNOT * DAY:
        return 0.0
    readings = np.clip(readings[read], *np.quantile(readings[read], [0.02, 0.98]))
    halves = list(
        zip(np.array_split(readings - np.median(readings), 2), np.array_split(slots[read], 2), strict=True)
    )
    left = total = 0.0
    for (seen, seen_slots), (other, other_slots) in (halves, halves[::-1]):
        means = (seen - seen.mean()) @ seen_slots / np.maximum(seen_slots.sum(axis=0), 1)
        left, total = left + np.var(other - other_slots @ means), total + np.var(other)
    return 1 - left / total if total else 0.0
