"""The window forest: a robust forest over how each sensor of a time series has lately behaved.

Projections of a window can't show a stuck sensor: a flat line lies in the very middle of them all.
So a sensor's columns are its reading, its mean, and how far it moves in 1, 2, 4... rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import empty_rows, spaced
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Detector, Probe
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.kinds.robust import RobustFit
from gpu_iforest.detectors.mapped import MAX_INPUTS, ColumnMap, MappedDetector, Mapper
from gpu_iforest.detectors.settings import Settings, require_count
from gpu_iforest.errors import InputError
from gpu_iforest.growing.space import MAX_FEATURES

SHORTEST, LONGEST = 4, 1 << 16
LARGEST = 1e300  # readings are clipped to this, so that no sum overflows
PRESENT = 0.5  # with less than this share of its readings, a window's columns are NaN
FEWEST_WINDOWS = 4  # end to end, in the training rows
KEPT_A_WINDOW = 2  # training rows. Closer ones are near copies, which would set the threshold too low
SAMPLE_CELLS = 1 << 23


@dataclass(frozen=True, eq=False)
class Windows(ColumnMap):
    """Each row ends a window of `length` rows. Columns go by kind, and within a kind by sensor.

    The first `length - 1` rows have only their own readings: their other columns are NaN.
    """

    sensors: int
    length: int

    def __post_init__(self) -> None:
        for name, least, most in (("sensors", 1, MAX_INPUTS), ("length", SHORTEST, LONGEST)):
            self.require_kind(name, int)
            self.require_within(name, least, most)

    @property
    def features(self) -> int:
        return self.sensors

    @property
    def lags(self) -> list[int]:
        return [1 << power for power in range(self.length.bit_length() - 1)]

    @property
    def columns(self) -> int:
        return self.sensors * (2 + len(self.lags))

    @property
    def history(self) -> int:
        return self.length - 1

    def on(self, xp: Any = np) -> Mapper:
        def apply(rows: Any) -> Any:
            kinds = xp.full((2 + len(self.lags), self.sensors, len(rows)), np.nan)
            kinds[0] = rows.T
            if len(rows) >= self.length:
                series, whole = xp.clip(kinds[0], -LARGEST, LARGEST), kinds[:, :, self.history :]
                whole[1] = _means(series, self.length, xp)
                for kind, lag in enumerate(self.lags, 2):
                    moves = _means(xp.abs(series[:, lag:] - series[:, :-lag]), self.length - lag, xp)
                    whole[kind] = xp.sqrt(moves)  # the root widens the gap between stuck and quiet
            if (empty := xp.isnan(kinds[0]).all(axis=0)).any():
                kinds = xp.where(empty, np.nan, kinds)
            return kinds.reshape(self.columns, len(rows)).T

        return apply

    def names(self, features: list[str]) -> list[str]:
        kinds = ["{}", "mean({})", *(f"move{lag}({{}})" for lag in self.lags)]
        return [kind.format(name) for kind in kinds for name in features]

    def credited(self, shares: np.ndarray) -> np.ndarray:
        return shares.reshape(*shares.shape[:-1], 2 + len(self.lags), self.sensors).sum(axis=-2)


def _means(series: Any, length: int, xp: Any) -> Any:
    """The mean of the readings in each run of `length` along (sensors, time)."""
    gaps = xp.isnan(series)
    if not gaps.any():
        return _sums(series, length) / length
    counts = _sums((~gaps).astype(np.float64), length)
    totals = _sums(xp.where(gaps, 0.0, series), length)
    return xp.where(counts >= PRESENT * length, totals / xp.maximum(counts, 1), np.nan)


def _sums(series: Any, length: int) -> Any:
    """Sums by doubling. A running total would be quicker, but its bits would depend on where it began."""
    total, size = series, 1
    for bit in f"{length:b}"[1:]:
        total, size = total[:, :-size] + total[:, size:], 2 * size
        if bit == "1":
            total, size = total[:, :-1] + series[:, size:], size + 1
    return total


@dataclass(frozen=True, eq=False)
class WindowDetector(MappedDetector):
    """Rows are consecutive in time. `usual_columns` is (3, columns), as `usual` is for the readings."""

    column_map: Windows
    usual_columns: np.ndarray

    map_kind = Windows

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_array("usual_columns", np.float64, 3, self.forest.features)

    @cached_property
    def alone(self) -> Detector:
        return Detector(self.settings, self.forest, self.calibration, self.usual_columns)

    def standalone(self, rows: Any, at: Any = None, starts: Any = None) -> np.ndarray:
        return self.column_map.of(rows, at, starts)

    def shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        return self.column_map.credited(probe(self.alone, standalone))


class WindowFit(Fit):
    options: ClassVar = {"window": 32}
    detector_type = WindowDetector
    consecutive = True

    def run(self) -> Detector:
        if self.weights is not None:
            raise InputError("sample_weight does not apply to the window forest, whose windows overlap")
        count, sensors = self.rows.shape
        windows = self.sampled_map(self.settings, sensors)
        sample = windows.of(self.rows, np.arange(0, count, -(-count * windows.columns // SAMPLE_CELLS)))
        how = {name: getattr(self, name) for name in ("names", "threshold", "backend", "threads")}
        return self.fit_sample(sample, self.settings, sensors, count, **how)

    @classmethod
    def sampled_map(cls, settings: Settings, features: int) -> Windows:
        length = (cls.options | settings.options)["window"]
        require_count("window", length, SHORTEST)
        if length > LONGEST:
            raise InputError(f"window must be at most {LONGEST:,} rows; got {length:,}")
        if features > (most := MAX_FEATURES // Windows(1, int(length)).columns):
            raise InputError(f"a window of {length:,} rows takes at most {most:,} sensors; got {features:,}")
        return Windows(features, int(length))

    @classmethod
    def fit_sample(
        cls, sample: np.ndarray, settings: Settings, features: int, seen: int, **how: Any
    ) -> Detector:
        windows = cls.sampled_map(settings, features)
        whole = ~empty_rows(sample[:, features:])
        if seen < FEWEST_WINDOWS * windows.length or not whole.any():
            raise InputError(
                f"a window of {windows.length:,} needs {FEWEST_WINDOWS * windows.length:,} consecutive rows "
                f"to fit to, and there are {seen:,} samples: shorten the window"
            )
        sensors = [f"feature {at}" for at in range(features)] if how.get("names") is None else how["names"]
        how["names"] = windows.names([str(name) for name in sensors])
        kept = spaced(sample[whole], KEPT_A_WINDOW * seen // windows.length)
        inner = RobustFit(kept, replace(settings, method="robust", options={}), **how).run()
        if not isinstance(share := settings.contamination, str):  # a share of every row, not of those kept
            scores = inner.evaluate(sample, "score", how.get("backend", "auto"), how.get("threads"))
            inner = replace(inner, calibration=thresholds.at_share(scores, share))
        usual = inner.usual[:, :features]
        limits = inner.limits and replace(inner.limits.leading(features), rows=seen)
        return WindowDetector(
            settings, inner.forest, inner.calibration, usual, windows, inner.usual, limits=limits
        )

    @classmethod
    def describe(cls, settings: Settings) -> list[str]:
        return [f"It judges each row with the {cls.sampled_map(settings, 1).history:,} before it (--window)."]

    @classmethod
    def enough_rows(cls, detector: Detector) -> tuple[int, str]:
        length = detector.history + 1
        needed = thresholds.ample_rows(detector.forest.features) * length // KEPT_A_WINDOW
        return max(needed, super().enough_rows(detector)[0]), f"a window of {length:,}"
