"""A column that never falls is watched by its steps: how far it has moved, per row, since its last reading.

The level of a meter, or of a bearing that warms, leaves any training range just by going on as before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

REACH = 4096  # rows. A reading after a longer gap has no step, so the past that matters is bounded.


@dataclass(frozen=True)
class Steps:
    """`places` are the features that are watched so. Those also in `restarts` go back to zero at times."""

    places: tuple[int, ...] = ()
    restarts: tuple[int, ...] = ()

    @classmethod
    def named(cls, features: Sequence[str], steps: Sequence[str], restarts: Sequence[str]) -> Self:
        places: Mapping[str, int] = {name: place for place, name in enumerate(features)}
        return cls(tuple(places[name] for name in steps), tuple(places[name] for name in restarts))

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
                step[at[1:]] = np.where(void, np.nan, (after - before) / apart)
            step[at[np.isinf(read)]] = read[np.isinf(read)]
        return steps

    @staticmethod
    def needed(levels: np.ndarray) -> int:
        """How many of the last rows of `levels` the steps of later ones depend on."""
        return int((~np.isnan(levels[: -REACH - 1 : -1])).argmax(axis=0).max()) + 1


def restarted(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where a meter has gone back towards zero."""
    return (after >= 0) & (after < before / 2)
