"""Context, such as the weather or the load, helps to predict the other sensors and never alerts itself.

A sensor that follows the context reaches the forest as its residual: how many spreads it lies from a curve.
This is done on the host, in one order of operations, so every backend is given the same bits.

Each context column gives a broken line of up to 64 segments, which bends only as often as helps to predict
other periods. It is never drawn past the reference's range. Just beyond that, a sensor is excused for going
on up to twice as steeply. A context that is missing or over two ranges out may be any that the reference had.
A sensor then counts only four spreads from all that it might be. No context excuses a reading that is a whole
range beyond its own range.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from gpu_iforest.forest import Record
from gpu_iforest.forest.record import Array, Within

MAX_CONTEXT = 16  # columns
SURE = 4.0  # spreads. With the context unknown, a reading is judged once it is this far from all it might be.
STEEPER = 2.0  # Beyond the reference, a sensor may level off, or go on up to this many times as steeply.
FAR = 2.0  # ranges beyond the reference's, from where a context is taken to have failed
_FINITE = Within(-1e300, 1e300)
_CHUNK_CELLS = 1 << 16


def placed(knots: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For values within the rising `knots`: the segment that each lies in, and how far along it, 0 to 1."""
    segment = np.searchsorted(knots[1:-1], values, side="right")
    return segment, (values - knots[segment]) / np.diff(knots)[segment]


def along(heights: np.ndarray, segment: np.ndarray, part: np.ndarray) -> np.ndarray:
    """(..., rows): the lines through (..., knots) `heights`, at places that `placed` gave."""
    return np.take(heights, segment, axis=-1) + np.take(np.diff(heights), segment, axis=-1) * part


@dataclass(frozen=True, eq=False)
class Curves(Record):
    """How the sensors that follow the context vary with one of its columns, the feature at `place`.

    knots    rising, from the reference's lowest reading to its highest
    heights  this column's part in each one's expected reading
    spreads  its factor in each one's spread
    slopes   of the heights, towards the low end and the high end
    """

    place: int
    knots: Annotated[np.ndarray, Array(np.float64, "knots"), _FINITE]
    heights: Annotated[np.ndarray, Array(np.float64, "followers", "knots"), _FINITE]
    spreads: Annotated[np.ndarray, Array(np.float64, "followers", "knots"), Within(1e-300, 1e300)]
    slopes: Annotated[np.ndarray, Array(np.float64, 2, "followers"), _FINITE]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.knots) > 1 and (self.knots[1:] > self.knots[:-1]).all(), "knots must rise")


class Expectation(NamedTuple):
    """(followers, rows) float64 each. With the context unknown, `value` may be from `low` to `high`."""

    value: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Context(Record):
    """What one forest's reference showed of its context.

    hidden     (columns,) int64: the context's features, which the forest sees as 0
    followers  (followers,) int64: the features that it sees as residuals. It sees the others as they are
    curves     for each column of the context that varied
    usual      the readings' own 1st, 50th and 99th percentile
    extremes   their lowest and highest
    whole_range  (2, 2, followers) float64: the readings, and then the residuals, that lie one whole range
               below and above the reference's. None in older models
    """

    hidden: np.ndarray
    followers: np.ndarray
    curves: list[Curves]
    usual: Annotated[np.ndarray, Array(np.float64, 3, "features")]
    extremes: Annotated[np.ndarray, Array(np.float64, 2, "features")]
    whole_range: np.ndarray | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden", "followers"):
            self.require_array(name, np.int64, None)
            self.require_within(name, 0, self.features - 1)
        if self.whole_range is not None:
            self.require_array("whole_range", np.float64, 2, 2, len(self.followers))
        for each in self.curves:
            fits = isinstance(each, Curves) and len(each.heights) == len(self.followers)
            self.require(fits and each.place in self.hidden, "curves lead from the context to its followers")

    @property
    def features(self) -> int:
        return self.usual.shape[1]

    def unknown(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) bool: where some context that a sensor follows is missing, or beyond the reference's."""
        unknown = np.zeros(len(rows), bool)
        for each in (each for each in self.curves if np.ptp(each.heights, axis=1).any()):
            values = rows[:, each.place].astype(np.float64)
            unknown |= ~((values >= each.knots[0]) & (values <= each.knots[-1]))
        return unknown

    def expectation(self, rows: np.ndarray) -> Expectation:
        """What the context in (rows, features) readings says of its followers."""
        value, below, above = np.zeros((3, len(self.followers), len(rows)))
        spread = np.ones_like(value)
        for each in self.curves:
            read = rows[:, each.place].astype(np.float64)
            reach = FAR * (each.knots[-1] - each.knots[0])
            known = (read >= each.knots[0] - reach) & (read <= each.knots[-1] + reach)
            inside = np.clip(np.where(known, read, self.usual[1, each.place]), each.knots[0], each.knots[-1])
            segment, part = placed(each.knots, inside)
            height, factor = along(each.heights, segment, part), along(each.spreads, segment, part)
            if len(at := np.flatnonzero(read != inside)):
                beyond, lost = read[at] - inside[at], ~known[at]
                change = STEEPER * each.slopes[(beyond > 0).astype(np.intp)].T * np.where(lost, 0, beyond)
                least, most = (end(each.heights, axis=1)[:, None] - height[:, at] for end in (np.min, np.max))
                below[:, at] += np.where(lost, least, np.minimum(change, 0))
                above[:, at] += np.where(lost, most, np.maximum(change, 0))
                factor[:, at[lost]] = each.spreads.max(axis=1, keepdims=True)
            value += height
            spread *= factor
        return Expectation(value, spread, value + below, value + above)

    def residuals(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features) float64 readings as the forest sees them.

        Where the context leaves a follower's value open, its reading is a gap unless it is SURE to be wrong.
        """
        seen = np.array(rows, np.float64, order="F")
        step = max(_CHUNK_CELLS // max(len(self.followers), 1), 256)
        with np.errstate(all="ignore"):
            ends = self.extremes[:, self.followers]
            bounds = (
                np.stack([2 * ends - ends[::-1], 0 * ends]) if self.whole_range is None else self.whole_range
            )
            (lowest, highest), (far_below, far_above) = bounds[..., None]
            for start in range(0, len(seen) if len(self.followers) else 0, step):
                part = seen[start : start + step]
                value, spread, low, high = self.expectation(part)
                readings = part.T[self.followers]
                off = (readings - np.clip(readings, low, high)) / spread
                off[(low != high) & ~(np.abs(off) > SURE)] = np.nan
                if (under := readings <= lowest).any() | (over := readings >= highest).any():
                    plain = (readings - value) / spread
                    off[under], off[over] = np.fmin(plain, far_below)[under], np.fmax(plain, far_above)[over]
                part.T[self.followers] = off
        sensors = np.setdiff1d(np.arange(self.features), self.hidden)
        seen[:, self.hidden] = np.where(np.isnan(rows[:, sensors]).all(axis=1, keepdims=True), np.nan, 0.0)
        return seen

    def readings(self, rows: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Some (rows, features) `residuals` in the sensors' own units, given the context in `rows`."""
        found = np.array(np.broadcast_to(residuals, rows.shape), np.float64)
        with np.errstate(all="ignore"):
            value, spread, *_ = self.expectation(rows)
            found.T[self.followers] = value + found.T[self.followers] * spread
        found[:, self.hidden] = rows[:, self.hidden]
        return found
