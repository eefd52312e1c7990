"""The window forest: a robust forest over how each sensor of a time series has lately behaved."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_iforest.arrays import empty_rows, spaced
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit, fit
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.detectors.methods import METHODS, Method
from gpu_iforest.detectors.settings import Settings, require_count
from gpu_iforest.detectors.threshold import at_share
from gpu_iforest.errors import InputError
from gpu_iforest.growing.mapping import mapped_chunks
from gpu_iforest.growing.space import MAX_FEATURES
from gpu_iforest.maps.windows import LONGEST, SHORTEST, Windows

FEWEST_WINDOWS = 4  # end to end, in the training rows
KEPT_A_WINDOW = 2  # training rows: closer ones say nearly the same, and would make thresholds too sure
SAMPLE_CELLS = 1 << 23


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
    def inner(self) -> Detector:
        """The same detector for rows of the map's columns, each of which stands alone."""
        return Detector(self.settings, self.forest, self.calibration, self.usual_columns)


def windows_for(settings: Settings, sensors: int) -> Windows | None:
    """The map that these settings ask for, if their method is "window"."""
    return _windows(settings, sensors) if settings.method == "window" else None


def _windows(settings: Settings, sensors: int) -> Windows:
    if unknown := sorted(settings.options.keys() - {"window"}):
        raise InputError(f"{unknown[0]} does not apply with a window")
    length = (METHODS["window"].options | settings.options)["window"]
    require_count("window", length, SHORTEST)
    if length > LONGEST:
        raise InputError(f"window must be at most {LONGEST:,} rows; got {length:,}")
    if sensors > (most := MAX_FEATURES // Windows(1, int(length)).columns):
        raise InputError(f"a window of {length:,} rows takes at most {most:,} sensors; got {sensors:,}")
    return Windows(sensors, int(length))


def fit_windows(columns: np.ndarray, settings: Settings, windows: Windows, rows: int, **how: Any) -> Detector:
    """Fit to an even, ordered sample of the `columns` of a series of `rows` rows."""
    whole = ~empty_rows(columns[:, windows.sensors :])
    if rows < FEWEST_WINDOWS * windows.length or not whole.any():
        raise InputError(
            f"a window of {windows.length:,} needs {FEWEST_WINDOWS * windows.length:,} consecutive rows to "
            f"fit to, and there are {rows:,} samples: shorten the window"
        )
    sensors = [f"feature {at}" for at in range(windows.sensors)] if how.get("names") is None else how["names"]
    how["names"] = windows.names([str(name) for name in sensors])
    kept = spaced(columns[whole], KEPT_A_WINDOW * rows // windows.length)
    inner = fit(kept, replace(settings, method="robust", options={}), **how)
    if not isinstance(share := settings.contamination, str):  # a share of every row, not of those kept
        scores = inner.evaluate(columns, "score", how.get("backend", "auto"), how.get("threads"))
        inner = replace(inner, calibration=at_share(scores, share))
    usual = inner.usual[:, : windows.sensors]
    limits = inner.limits and replace(inner.limits.leading(windows.sensors), rows=rows)
    return WindowDetector(
        settings, inner.forest, inner.calibration, usual, windows, inner.usual, limits=limits
    )


def _fit(run: Fit) -> Detector:
    if run.weights is not None:
        raise InputError("sample_weight does not apply to the window forest, whose windows overlap")
    count, windows = run.rows.shape[0], _windows(run.settings, run.rows.shape[1])
    stride = -(-count * windows.columns // SAMPLE_CELLS)
    chunks = mapped_chunks(windows.on(), run.rows, windows.history)
    parts = [columns[-start % stride :: stride].copy() for start, columns in chunks]
    how = {"names": run.names, "threshold": run.threshold, "backend": run.backend, "threads": run.threads}
    return fit_windows(np.concatenate(parts), run.settings, windows, count, **how)


METHODS["window"] = Method(METHODS["robust"].grow, {"window": 32}, fit=_fit)
