"""A column that never falls is watched by its steps: how far it has moved, per row, since its last reading.

The level of a meter, or of a bearing that warms, leaves any training range just by going on as before.

- It takes 16 readings and 3 rises, or one if all add under 1% to the reading. Lone blips are no falls, and
  after 30 rises one fall is forgiven, and one more in every 200.
- Steps are taken within each input and group. The first reading has none, nor has one that follows over
  4,096 rows without. Nor is there a step across a hole in time, or across rows that were left out.
- A meter that was reset in the reference may be reset again: for it, a fall to under half is no step.
- A reading that jumps by more than the reference's range, and by over half its value, goes on alerting
  while it stands still, for up to 4,096 rows.
- A column that falls in 3 of its last 32 changes is judged by its level, and alerts a whole range out.
  Otherwise the level is not watched, so an input that starts wrong and never falls passes for a meter.
- Explanations and charts show the steps. `--keep-features` writes the readings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

REACH = 4096  # rows. A reading after a longer gap has no step, so the past that matters is bounded.
_FALLS, _CHANGES = 3, 32  # So many falls among its latest changes show that a column is no meter.


@dataclass(frozen=True)
class Steps:
    """`places` are the features that are watched so. Those also in `restarts` go back to zero at times.

    `paces` has the one step of each that rose evenly, but for the rounding of readings kept as float32.
    `ranges` has the lowest and highest training reading of each, and then its median step.
    """

    places: tuple[int, ...] = ()
    restarts: tuple[int, ...] = ()
    paces: Mapping[int, float] = field(default_factory=dict)
    ranges: Mapping[int, Sequence[float]] = field(default_factory=dict)

    @classmethod
    def named(
        cls,
        features: Sequence[str],
        steps: Sequence[str],
        restarts: Sequence[str],
        paces: Mapping[str, float],
        ranges: Mapping[str, Sequence[float]],
    ) -> Self:
        places = {name: place for place, name in enumerate(features)}
        return cls(
            tuple(places[name] for name in steps),
            tuple(places[name] for name in restarts),
            {places[name]: pace for name, pace in paces.items()},
            {places[name]: ends for name, ends in ranges.items()},
        )

    def __bool__(self) -> bool:
        return bool(self.places)

    def of(self, levels: np.ndarray, backwards: bool = False, holes: np.ndarray | None = None) -> np.ndarray:
        """The steps of consecutive (rows, len(places)) readings, NaN where there is none before.

        Nor is there one across a hole in time. `holes` are the sorted rows that follow one.
        """
        steps = np.full(levels.shape, np.nan, np.float32, order="F")
        for place, level, step in zip(self.places, levels.T, steps.T, strict=True):
            at = np.flatnonzero(~np.isnan(level))
            read, apart = level[at].astype(np.float64), np.diff(at)
            before, after = (read[1:], read[:-1]) if backwards else (read[:-1], read[1:])
            void = (apart > REACH) | np.isinf(read[:-1])
            if holes is not None and len(holes):
                void |= np.diff(np.searchsorted(holes, at, side="right")) > 0
            if place in self.restarts:
                void |= restarted(before, after)
            with np.errstate(all="ignore"):  # float32 drops the subtraction's rounding, so equal steps are.
                moved = (after - before) / apart
                if place in self.paces:
                    moved[keeps_pace(moved, after, self.paces[place])] = self.paces[place]
                moved[void] = np.nan
                if place in self.ranges:
                    low, high, usual = self.ranges[place]
                    _judge_levels(moved, read, at, low, high, self.paces.get(place, usual), backwards)
                step[at[1:]] = moved
            step[at[np.isinf(read)]] = read[np.isinf(read)]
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


def _judge_levels(
    steps: np.ndarray,
    read: np.ndarray,
    rows: np.ndarray,
    low: float,
    high: float,
    usual: float,
    backwards: bool,
) -> None:
    """Replace the `steps` between the readings `read` where a column no longer behaves as a meter does.

    A reading that stays where a gross jump took it keeps that jump as its step. A column that keeps falling,
    as a bearing does once it cools, is judged by its level: near its training range it gets the `usual` step,
    and far from it, its distance.
    """
    change, span = np.diff(read), high - low
    falls = change > 0 if backwards else change < 0
    gross = np.abs(change) > np.maximum(span, np.abs(read[:-1]) / 2)
    if not (falls.any() or gross.any()):
        return
    changed = change != 0
    at, latest = np.flatnonzero(changed), np.cumsum(changed) - 1  # `at[latest]` is each reading's last change

    if not backwards:
        # The return from a dropout is a jump too, but ends where the change before it began.
        jump, earlier = at[np.maximum(latest, 0)], at[np.maximum(latest - 1, 0)]
        stays = ~changed & (latest > 0) & gross[jump] & (np.abs(read[1:] - read[earlier]) > span)
        stays &= (rows[1:] - rows[earlier] <= REACH) & np.isfinite(steps[jump])
        steps[stays] = steps[jump[stays]]

    if len(fell := np.flatnonzero(counted := falls & ~gross & np.isfinite(steps))) >= _FALLS:
        count = np.cumsum(counted)
        first = fell[np.maximum(count - _FALLS, 0)]
        wanders = (count >= _FALLS) & (latest - latest[first] < _CHANGES) & (rows[1:] - rows[first] <= REACH)
        outside = (read[1:] - np.clip(read[1:], low, high))[wanders]
        steps[wanders] = np.where(np.abs(outside) > span, outside, usual)


def keeps_pace(steps: np.ndarray, levels: np.ndarray, pace: float) -> np.ndarray:
    """Where a step differs from `pace` by no more than float32's rounding, which grows with the level."""
    return np.abs(steps - pace) < 2.0**-22 * np.abs(levels)


def restarted(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where a meter has gone back towards zero."""
    return (after >= 0) & (after < before / 2)
