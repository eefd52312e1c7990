"""A column that never falls is watched by its steps: how far it has moved, per row, since its last reading.

The level of a meter, or of a bearing that warms, leaves any training range just by going on as before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

REACH = 4096  # rows. A reading after a longer gap has no step, so the past that matters is bounded.


@dataclass(frozen=True)
class Steps:
    """`places` are the features that are watched so. Those also in `restarts` go back to zero at times.

    `paces` has the one step of each that rose evenly, but for the rounding of readings kept as float32.
    """

    places: tuple[int, ...] = ()
    restarts: tuple[int, ...] = ()
    paces: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def named(
        cls,
        features: Sequence[str],
        steps: Sequence[str],
        restarts: Sequence[str],
        paces: Mapping[str, float],
    ) -> Self:
        places = {name: place for place, name in enumerate(features)}
        paced = {places[name]: pace for name, pace in paces.items()}
        return cls(tuple(places[name] for name in steps), tuple(places[name] for name in restarts), paced)

    def __bool__(self) -> bool:
        return bool(self.places)

    def of(self, levels: np.ndarray, backwards: bool = False) -> np.ndarray:
        """The steps of consecutive (rows, len(places)) readings, NaN where there is none before."""
        steps = np.full(levels.shape, np.nan, np.float32, order="F")
        for place, level, step in zip(self.places, levels.T, steps.T, strict=True):
            at = np.flatnonzero(~np.isnan(level))
            read, apart = level[at].astype(np.float64), np.diff(at)
            before, after = (read[1:], read[:-1]) if backwards else (read[:-1], read[1:])
            void = apart > REACH
            if place in self.restarts:
                void |= restarted(before, after)
            with np.errstate(all="ignore"):  # float32 drops the subtraction's rounding, so equal steps are.
                moved = (after - before) / apart
                if place in self.paces:
                    moved[keeps_pace(moved, after, self.paces[place])] = self.paces[place]
                step[at[1:]] = np.where(void, np.nan, moved)
            step[at[np.isinf(read)]] = read[np.isinf(read)]
        return steps

    @staticmethod
    def needed(levels: np.ndarray) -> int:
        """How many of the last rows of `levels` the steps of later ones depend on."""
        return int((~np.isnan(levels[: -REACH - 1 : -1])).argmax(axis=0).max()) + 1


def keeps_pace(steps: np.ndarray, levels: np.ndarray, pace: float) -> np.ndarray:
    """Where a step differs from `pace` by no more than float32's rounding, which grows with the level."""
    return np.abs(steps - pace) < 2.0**-22 * np.abs(levels)


def restarted(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where a meter has gone back towards zero."""
    return (after >= 0) & (after < before / 2)
