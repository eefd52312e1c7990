"""The window forest: a robust forest over how each sensor of a time series has lately behaved."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import empty_rows, spaced
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Detector, Probe, Settings, require_count
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.kinds.robust import RobustFit
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.errors import InputError, TooShortError
from gpu_iforest.forest.windows import LONGEST, SHORTEST, Windows
from gpu_iforest.growing.space import MAX_FEATURES

FEWEST_WINDOWS = 4  # end to end, in the training rows
KEPT_A_WINDOW = 2  # training rows. Closer ones are near copies, which would set the threshold too low
SAMPLE_CELLS = 1 << 23


@dataclass(frozen=True, eq=False)
class WindowDetector(MappedDetector):
    """Rows are consecutive in time. `usual_columns` is (3, columns), as `usual` is for the readings."""

    column_map: Windows
    usual_columns: np.ndarray

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_array("usual_columns", np.float64, 3, self.forest.features)

    @cached_property
    def alone(self) -> Detector:
        return Detector(self.settings, self.forest, self.calibration, self.usual_columns)

    def standalone(self, rows: Any, at: Any = None, starts: Any = None) -> np.ndarray:
        return self.column_map.of(rows, at, starts)

    def shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        return self.column_map.credited(probe(self.alone, standalone))[:, None]


class WindowFit(Fit):
    options: ClassVar = {"window": 32}
    detector_type = WindowDetector
    consecutive = True
    remark = "It judges each row with the {history:,} before it (--window)."

    def run(self) -> Detector:
        count, sensors = self.rows.shape
        windows = self.sampled_map(self.settings, sensors)
        step = -(-count * windows.columns // SAMPLE_CELLS)
        sample = windows.of(self.rows, np.arange(0, count, step), self.starts)
        how = {name: getattr(self, name) for name in ("names", "backend", "threads")}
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
            raise TooShortError(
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
    def enough_rows(cls, detector: Detector) -> tuple[int, str]:
        length = detector.history + 1
        needed = thresholds.ample_rows(detector.forest.features) * length // KEPT_A_WINDOW
        return max(needed, super().enough_rows(detector)[0]), f"a window of {length:,}"
