"""How far apart in time a reference's rows are, and where other rows break with that.

A row's past starts afresh if its time is missing, is earlier than the last, is much sooner than a steady
beat ever was, or is later by over 1.5 times the 99th percentile of the reference's steps. A model that was
fitted in Python knows no steps, and under `score` starts afresh at holes in the file's own times.
"""

from typing import NamedTuple

import numpy as np

from gpu_iforest.detectors import Model
from gpu_iforest.errors import ModelFileError
from gpu_iforest.tables import Batch

NO_TIME = np.iinfo(np.int64).min  # NaT
UNTIMED = -1
USUAL = (0.01, 0.5, 0.99)  # quantiles of the reference's steps
LEEWAY = 1.5
BEAT = 16  # earlier rows, whose times show the usual step where no reference does
SCATTERS = 20  # median deviations from that step, so that an uneven clock seldom seems to have a hole


def ticks_of(batch: Batch) -> np.ndarray:
    """(rows,) int64: each row's time in microseconds, or NO_TIME where none can be read."""
    if not batch.source.time_columns:
        return np.full(len(batch), NO_TIME)
    return batch.source.clock.ticks(batch.table)


def steps_of(ticks: np.ndarray) -> np.ndarray:
    """The time from each row to the next; UNTIMED where either has none."""
    steps = np.diff(ticks)
    if len(steps) and ticks.min() == NO_TIME:
        steps[(ticks[1:] == NO_TIME) | (ticks[:-1] == NO_TIME)] = UNTIMED
    return steps


def after_holes(ticks: np.ndarray) -> np.ndarray:
    """The rows that lie much further from the row before than the BEAT rows before them do."""
    steps = np.abs(np.diff(ticks)).astype(np.float64)
    steps[(steps == 0) | (ticks[1:] == NO_TIME) | (ticks[:-1] == NO_TIME)] = np.nan
    at = np.flatnonzero(steps > LEEWAY * np.fmin.reduce(steps, initial=np.inf))
    earlier = np.r_[np.full(BEAT - 1, np.nan), steps][at[:, None] + np.arange(BEAT - 1)]
    usual = _lower_medians(earlier)
    return at[steps[at] > LEEWAY * usual + SCATTERS * _lower_medians(np.abs(earlier - usual[:, None]))] + 1


def _lower_medians(rows: np.ndarray) -> np.ndarray:
    """Of each row's numbers, or NaN where it has none."""
    return np.sort(rows)[np.arange(len(rows)), (np.count_nonzero(~np.isnan(rows), axis=1) - 1) // 2]


class Pace(NamedTuple):
    """A row follows the one before if it is from `shortest` to `longest` microseconds later."""

    shortest: int
    longest: int

    @classmethod
    def of(cls, steps: np.ndarray) -> "Pace | None":
        """From a reference's `steps`; None if its clock never advances."""
        if not (steps > 0).any():
            return None
        low, middle = np.quantile(steps[steps >= 0], USUAL[:2])
        longest = LEEWAY * np.quantile(steps[steps > 0], USUAL[2])
        # Only where the reference keeps a beat are quicker rows of another kind.
        return cls(int(low / LEEWAY) if LEEWAY * low >= middle else 0, int(longest))

    def starts(self, ticks: np.ndarray) -> np.ndarray:
        """The rows, after the first, that don't follow the one before."""
        steps = steps_of(ticks)
        return np.flatnonzero((steps < self.shortest) | (steps > self.longest)) + 1


def paces_of(model: Model) -> list[Pace | None] | None:
    """Each group's pace, or None for a group whose reference had no times, as one fitted from Python.

    There is no list for a kind of forest whose rows follow one another whatever their times.
    """
    try:
        saved = model.reading.get("pace") or [None] * len(model.detectors)
        paces = [each and Pace(*map(int, each)) for each, _ in zip(saved, model.detectors, strict=True)]
    except (TypeError, ValueError, OverflowError):
        raise ModelFileError("the model's record of its times is damaged; fit it again") from None
    return paces if next(iter(model.detectors.values())).views else None
