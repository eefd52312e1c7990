"""A meter is watched by its steps: how far it has counted, per row, since its last reading.

- Steps are taken within each input and group. The first reading has none, nor has one that follows over
  4,096 rows without. Nor is there a step across a hole in time, or across rows that were left out.
- After a reset or a wrap, or a row that is lost, repeated or at another pace, the step is only roughly known.
  It is then a gap, unless it is a fall or over twice the meter's fast steps.
- A column that isn't counting is judged by its reading, which alerts below zero or a whole range above the
  reference's. That is one that falls in 3 of its last 32 changes, or stands where a gross jump took it.
  A meter that kept starting again in the reference is always held to that range too.
- Explanations and charts show the steps. `--keep-features` writes the readings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

REACH = 4096  # rows. A reading after a longer gap has no step, so the past that matters is bounded.
_FALLS, _CHANGES = 3, 32  # So many falls among its latest changes show that a column is no meter.
_JITTER, _OFF_PACE = 0.1, 1.5  # of the usual time between rows: what is ignored, and what is another pace
_PARTS = 1 << 16  # Time is summed in whole parts of a row, so that a sum doesn't depend on where it began.


@dataclass(frozen=True)
class Steps:
    """`places` are the features that are meters. Those also in `cycles` kept starting again from zero.

    `paces` has the one step of each that rose evenly, but for the rounding of readings kept as float32.
    `ranges` has the lowest and highest training reading of each, and then its median step.
    `fastest` has the size that nine in ten of its rises stayed within.
    """

    places: tuple[int, ...] = ()
    cycles: tuple[int, ...] = ()
    paces: Mapping[int, float] = field(default_factory=dict)
    ranges: Mapping[int, Sequence[float]] = field(default_factory=dict)
    fastest: Mapping[int, float] = field(default_factory=dict)

    def of(
        self,
        levels: np.ndarray,
        holes: np.ndarray | None = None,
        elapsed: np.ndarray | None = None,
    ) -> np.ndarray:
        """The float32 steps of consecutive (rows, len(places)) readings, NaN where there is none.

        `holes` are the sorted rows that follow a hole in time. `elapsed` is the time from the row before to
        each row, in usual steps of the clock; NaN, or no clock, counts as one.
        """
        steps = np.full(levels.shape, np.nan, np.float32, order="F")
        if elapsed is not None:
            elapsed = np.where(np.abs(elapsed - 1) > _JITTER, np.clip(elapsed, -(2.0**40), 2.0**40), 1)
            elapsed = np.cumsum(np.rint(elapsed * _PARTS).astype(np.int64))
        for place, level, step in zip(self.places, levels.T, steps.T, strict=True):
            rows = np.flatnonzero(~np.isnan(level))
            read, apart = level[rows].astype(np.float64), np.diff(rows)
            time = apart if elapsed is None else np.diff(elapsed[rows]) / _PARTS
            void = (apart > REACH) | np.isinf(read[:-1]) | (time < 0)
            if holes is not None and len(holes):
                void |= np.diff(np.searchsorted(holes, rows, side="right")) > 0
            with np.errstate(all="ignore"):  # float32 drops the subtraction's rounding, so equal steps are.
                before, after = read[:-1], read[1:]
                moved = np.where(void, np.nan, self._counted(place, before, after, apart, time))
                step[rows] = self._held_to_range(place, np.append(np.nan, moved)[: len(rows)], read, rows)
            step[rows[np.isinf(read)]] = read[np.isinf(read)]
        return steps

    @staticmethod
    def needed(levels: np.ndarray) -> int:
        """How many of the last rows of `levels` the steps of later ones depend on."""
        rows = 1
        for level in levels[: -REACH - 1 : -1].T:
            if len(at := np.flatnonzero(~np.isnan(level))):
                changes = np.flatnonzero(level[at[1:]] != level[at[:-1]])[:_CHANGES]
                rows = max(rows, int(at[changes[-1] + 1 if len(changes) else 0]) + 1)
        return rows

    def _counted(
        self, place: int, before: np.ndarray, after: np.ndarray, apart: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        """The steps between readings that are some rows `apart`, and so much `time`."""
        again, repeated = restarted(before, after), (time == 0) & (after == before)
        time = np.where(time == 0, apart, time)  # A coarse clock gives several rows one stamp.
        steps = np.where(again, after, after - before) / time
        if place in self.paces:
            steps[keeps_pace(steps, after, self.paces[place])] = self.paces[place]
        rough = again | repeated | (time >= _OFF_PACE * apart) | (apart >= _OFF_PACE * time)
        low, high, _ = self.ranges.get(place, (0, np.inf, 0))
        fastest = self.fastest.get(place, high - low)
        # At a quicker pace, one tick may come in no time at all.
        usual = steps * np.minimum(time, 1) <= 2 * fastest
        return np.where(rough & usual & (steps >= 0), np.nan, steps)

    def _held_to_range(self, place: int, steps: np.ndarray, read: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The `steps` of the readings `read`. One that counting can't excuse gets its distance."""
        if place not in self.ranges:
            return steps
        low, high, usual = self.ranges[place]
        span, doubted = high - low, place in self.cycles
        if not doubted and ((steps < 0) | (steps > span)).any():
            changed = np.append(False, read[1:] != read[:-1])
            at, latest = np.flatnonzero(changed), np.cumsum(changed) - 1  # `at[latest]` is the last change
            # The return from a dropout is a jump too, but ends where the change before it began.
            jump, began = at[np.maximum(latest, 0)], at[np.maximum(latest - 1, 0)] - 1
            doubted = (latest > 0) & (rows - rows[began] <= REACH) & (read - read[began] > span)
            doubted &= steps[jump] > np.maximum(span, read[jump - 1] / 2)
            if len(fell := np.flatnonzero(steps < 0)) >= _FALLS:
                count = np.cumsum(steps < 0)
                first = fell[np.maximum(count - _FALLS, 0)]
                wanders = (count >= _FALLS) & (latest - latest[first] < _CHANGES)
                wanders &= rows - rows[first - 1] <= REACH
                steps, doubted = np.where(wanders, self.paces.get(place, usual), steps), doubted | wanders
        steps = np.where(doubted & (read >= high + span), read - low, steps)
        return np.where(read < (low - span if low < 0 else 0), read - high, steps)


def keeps_pace(steps: np.ndarray, levels: np.ndarray, pace: float) -> np.ndarray:
    """Where a step differs from `pace` by no more than float32's rounding, which grows with the level."""
    return np.abs(steps - pace) < 2.0**-22 * np.abs(levels)


def restarted(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where a meter has gone back towards zero."""
    return (after >= 0) & (after < before / 2)
