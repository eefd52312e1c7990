"""What each sensor read in the reference, in its own units, and how far from that it may stray.

Each level of n readings has a margin of 0.25 + 50/n times its range, more for a long tail, and at least one
and a half steps. Levels whose margins touch are one. Fences stand at the margins, but never a whole range
out, and a row outside one passes any automatic threshold. A reading two margins out is a finding.

A value that is held for many rows and never comes back is one reading, if the sensor has five or more such.

The temporal forest fences only the readings, at nearly two margins: its other views find smaller faults.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from gpu_iforest.forest.record import Array, Record

STEPS = 1.5  # of the resolution: a sensor's next digit is no surprise
ROUNDING = 2.0**-21  # a few float32 steps: a reading that moves by less has not moved
WHOLE = 0.99  # of a range, so that a reading exactly one range out is outside, however it is rounded
GROSS = 2  # margins


class Bounds(NamedTuple):
    """Readings below `low`, above `high` or strictly inside a gap are outside.

    Both are (features,). `gaps` is (gaps, 2, features), where an unused one is (inf, -inf).
    """

    low: np.ndarray
    high: np.ndarray
    gaps: np.ndarray

    def outside(self, readings: np.ndarray) -> np.ndarray:
        found = (readings < self.low) | (readings > self.high)
        for start, end in self.gaps:
            found |= (readings > start) & (readings < end)
        return found

    def of(self, feature: int) -> "Bounds":
        """One sensor's alone, with the (gaps, 2) that it uses."""
        gaps = self.gaps[:, :, feature]
        return Bounds(self.low[feature], self.high[feature], gaps[gaps[:, 0] < gaps[:, 1]])


@dataclass(frozen=True, eq=False)
class Limits(Record):
    """Each sensor has one level, or several with empty gaps between them.

    resolution  the smallest step between two readings; 0 for a constant
    extremes    the lowest and highest reading; NaN for a sensor that was hardly read
    trusted     a reference reading outside these was a sentinel
    sensors     ascending: whose each level is
    levels      its lowest and highest reading, ascending within a sensor
    margins     how far below and above it healthy readings may go
    rows        how many rows the reference had
    fitted      the date, as YYYY-MM-DD
    """

    resolution: Annotated[np.ndarray, Array(np.float64, "features")]
    extremes: Annotated[np.ndarray, Array(np.float64, 2, "features")]
    trusted: Annotated[np.ndarray, Array(np.float64, 2, "features")]
    sensors: Annotated[np.ndarray, Array(np.int32, "levels")]
    levels: Annotated[np.ndarray, Array(np.float64, 2, "levels")]
    margins: Annotated[np.ndarray, Array(np.float64, 2, "levels")]
    rows: int = 0
    fitted: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = np.diff(self.sensors, prepend=-1, append=self.features)
        in_order = steps[0] == steps[-1] == 1 and ((steps == 0) | (steps == 1)).all()
        self.require(in_order, "each sensor must have a level")

    @property
    def features(self) -> int:
        return len(self.resolution)

    @cached_property
    def whole_range(self) -> Bounds:
        """One whole range beyond the range. Nothing outside these may pass."""
        low, high = self.extremes
        with np.errstate(over="ignore", invalid="ignore"):
            span = np.where(high > low, WHOLE * (high - low), ROUNDING * np.abs(low))
            span = np.maximum(span, STEPS * self.resolution)
            return Bounds(low - span, high + span, np.empty((0, 2, self.features)))

    @cached_property
    def fences(self) -> Bounds:
        """A margin from every level, but no further out than `whole_range`."""
        low, high, gaps = self._around(1)
        return Bounds(np.maximum(low, self.whole_range.low), np.minimum(high, self.whole_range.high), gaps)

    @cached_property
    def gross(self) -> Bounds:
        """So far from every level that a single reading is a finding."""
        return self._around(GROSS)

    def _around(self, times: int) -> Bounds:
        sensors, each = self.sensors, np.arange(self.features)
        first, last = np.searchsorted(sensors, each), np.searchsorted(sensors, each, "right") - 1
        gaps = np.tile([[np.inf], [-np.inf]], ((last - first).max(), 1, self.features))
        at = np.flatnonzero(sensors[1:] == sensors[:-1])
        with np.errstate(over="ignore", invalid="ignore"):
            below, above = times * self.margins
            ends = self.levels[1, at] + above[at], self.levels[0, at + 1] - below[at + 1]
            gaps[at - first[sensors[at]], :, sensors[at]] = np.transpose(ends)
            return Bounds(self.extremes[0] - below[first], self.extremes[1] + above[last], gaps)

    def including(self, rows: np.ndarray, extremes: np.ndarray | None = None) -> "Limits":
        """With more healthy `rows`, so that none is gross. `extremes` are those of these and others too."""
        if extremes is None:
            extremes = np.stack([end.reduce(rows, initial=np.nan) for end in (np.fmin, np.fmax)])
        extremes = np.where((extremes >= self.trusted[0]) & (extremes <= self.trusted[1]), extremes, np.nan)
        wider = np.stack([np.fmin(extremes[0], self.extremes[0]), np.fmax(extremes[1], self.extremes[1])])
        wider[np.isnan(self.extremes)] = np.nan
        # Two levels are one where there is a reading between them.
        parted = np.ones(len(self.sensors) + 1, bool)
        for sensor in np.flatnonzero(np.bincount(self.sensors) > 1):
            first, end = np.searchsorted(self.sensors, [sensor, sensor + 1])
            starts, ends = self.gross.gaps[: end - first - 1, :, sensor].T
            readings = np.sort(rows[:, sensor])
            between = np.searchsorted(readings, ends) > np.searchsorted(readings, starts, "right")
            parted[first + 1 : end] = ~between
        levels, margins = (
            np.stack([low[parted[:-1]], high[parted[1:]]]) for low, high in (self.levels, self.margins)
        )
        sensors = self.sensors[parted[1:]]
        # A sensor that seemed constant has shown its first step.
        first_step = np.where(self.resolution > 0, 0, np.nan_to_num(wider[1] - wider[0]))
        margins = np.maximum(margins, ROUNDING * np.abs(wider[:, sensors]) * (first_step[sensors] > 0))
        return replace(self, extremes=wider, sensors=sensors, levels=levels, margins=margins)

    def leading(self, features: int) -> "Limits":
        """Those of the first sensors alone."""
        levels = np.searchsorted(self.sensors, features)
        kept = {name: getattr(self, name)[..., :features] for name in ("resolution", "extremes", "trusted")}
        kept |= {name: getattr(self, name)[..., :levels] for name in ("sensors", "levels", "margins")}
        return replace(self, **kept)
