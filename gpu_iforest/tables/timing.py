"""How rows follow one another in time: which way they run, their pace, and what a gap is.

Rows that run newest first are turned round, and only the outputs turn them back.

A row follows the one before unless its time is missing, is earlier, is much sooner than a steady beat ever
was, or is later by over 1.5 times the 99th percentile of the reference's steps. Where the reference had no
clock, the 16 rows before show the usual step.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_iforest.pieces import Spool
from gpu_iforest.tables.cells.times import Clock
from gpu_iforest.tables.names import by_group
from gpu_iforest.tables.reader import Batch, Sample
from gpu_iforest.ticks import HOUR, MINUTE, NO_TIME

AS_GIVEN, TURNED = slice(None), slice(None, None, -1)
GLANCE = 500  # rows, which nearly always show the order

LEEWAY = 1.5
BEAT = 16  # earlier rows, whose times show the usual step where no reference does
SCATTERS = 20  # median deviations from that step, so that an uneven clock seldom seems to have a gap
DROPOUT_ROWS, DROPOUT_TIME = 60, 6 * HOUR


def time_order(openings: Iterable[np.ndarray]) -> slice:
    """What puts rows oldest first, from the `steps_of` ever longer `openings`: the first may all be 0."""
    for steps in openings:
        falls, rises = np.count_nonzero((steps < 0) & (steps != NO_TIME)), np.count_nonzero(steps > 0)
        if falls + rises > 11 or (rises > 1 and not falls):
            break
    return TURNED if falls > 10 * rises else AS_GIVEN


def order_of(sample: Sample, clock: Clock | None, by: Sequence[str]) -> slice:
    """The `time_order` of an input. In a fleet, only the steps between one machine's rows count."""

    def steps(clock: Clock, table: pa.Table) -> np.ndarray:
        rows, groups = by_group(table, by)
        return steps_of(clock.times(table).ticks[rows])[1:][np.diff(groups[rows]) == 0]

    openings = (sample.head[:rows] if rows else sample.table for rows in (GLANCE, len(sample.head), None))
    return time_order(steps(clock, each) for each in openings) if clock else AS_GIVEN


def oldest_first(batches: Iterator[Batch]) -> Iterator[Batch]:
    """An input's batches. Those of a newest-first one are turned round, by way of a temporary file."""
    for first in batches:
        if first.source.order == AS_GIVEN:
            yield from chain([first], batches)
            return
        for batch in reversed(Spool(vars(each) | {"source": None} for each in chain([first], batches))):
            turned = Batch(**batch | {"source": first.source, "progress": None})
            yield turned.take(np.arange(len(turned))[TURNED].copy())


class Pace(NamedTuple):
    """A row follows the one before if it is from `shortest` to `longest` later. `step` is the mean.

    The fields may be arrays, with a value for each group or row. The defaults count a row as a minute.
    """

    shortest: Any = MINUTE
    longest: Any = MINUTE
    step: Any = MINUTE

    @classmethod
    def of(cls, steps: np.ndarray) -> "Pace | None":
        """From a reference's `steps`; None if its clock never advances."""
        if not (steps > 0).any():
            return None
        low, middle = np.quantile(steps[steps >= 0], [0.01, 0.5])
        longest = LEEWAY * np.quantile(steps[steps > 0], 0.99)
        step = max(steps[(steps >= 0) & (steps <= longest)].mean(), 1)
        # Only where the reference keeps a beat are quicker rows of another kind.
        return cls(int(low / LEEWAY) if LEEWAY * low >= middle else 0, int(longest), int(step))

    @property
    def dropout(self) -> Any:
        """The longest silence that is too short to matter: 60 rows or six hours, and never under two rows."""
        return np.maximum(np.minimum(DROPOUT_ROWS * self.step, DROPOUT_TIME), 2 * self.step)


def steps_of(ticks: np.ndarray) -> np.ndarray:
    """The time to each row from the one before: NO_TIME for the first, and where either has none."""
    steps = np.empty_like(ticks)
    np.subtract(ticks[1:], ticks[:-1], out=steps[1:])
    if len(ticks) and ticks.min() == NO_TIME:
        steps[1:][(ticks[1:] == NO_TIME) | (ticks[:-1] == NO_TIME)] = NO_TIME
    steps[:1] = NO_TIME
    return steps


def gaps(steps: np.ndarray, pace: Pace | None) -> np.ndarray:
    """(rows,) bool: the rows that don't follow the one before. Without a `pace`, untimed rows all do."""
    if pace is not None:
        return (steps < pace.shortest) | (steps > pace.longest)
    forwards = np.where(steps > 0, steps, np.nan)
    at = np.flatnonzero(forwards > LEEWAY * np.fmin.reduce(forwards, initial=np.inf))
    earlier = np.r_[np.full(BEAT - 1, np.nan), forwards][at[:, None] + np.arange(BEAT - 1)]
    usual = _lower_medians(earlier)
    found = (steps < 0) & (steps != NO_TIME)
    found[at] = forwards[at] > LEEWAY * usual + SCATTERS * _lower_medians(np.abs(earlier - usual[:, None]))
    return found


def _lower_medians(rows: np.ndarray) -> np.ndarray:
    """Of each row's numbers, or NaN where it has none."""
    return np.sort(rows)[np.arange(len(rows)), (np.count_nonzero(~np.isnan(rows), axis=1) - 1) // 2]
