"""Series over time, in a bounded number of points that keep every peak, for charts."""

import numpy as np

from gpu_iforest.health.events import first_highest

POINTS = 2048


def point_type(series: int, samples: int = 0) -> np.dtype:
    """Each series' `low` and `high` in a span of time, and the `time` of the first one's highest.

    `sample` holds figures of the row at that time.
    """
    figures = [
        (name, float, (count,)) for name, count in (("low", series), ("high", series), ("sample", samples))
    ]
    return np.dtype([("input", np.int64), ("time", np.int64), *figures])


def _bins(times: np.ndarray, most: int) -> np.ndarray:
    """Where each bin of sorted `times` starts. Bins are the shortest power of two that `most` allows."""
    starts, steps = np.arange(len(times)), np.diff(times[:: max(len(times) // most, 1)])
    shift = int(np.median(steps)).bit_length() - 1 if len(times) > most and np.median(steps) else 0
    while len(starts) > most:
        starts, shift = starts[np.r_[True, np.diff(times[starts] >> shift) > 0]], shift + 1
    return starts


def binned(
    times: np.ndarray, series: np.ndarray, samples: np.ndarray | None = None, most: int = POINTS
) -> np.ndarray:
    """The points of some (series, rows), with (rows, figures) `samples`."""
    return _reduced(times, series, series, np.empty((len(times), 0)) if samples is None else samples, most)


def thinned(points: np.ndarray, most: int = POINTS) -> np.ndarray:
    return _reduced(points["time"], points["low"].T, points["high"].T, points["sample"], most)


def _reduced(
    times: np.ndarray, low: np.ndarray, high: np.ndarray, samples: np.ndarray, most: int
) -> np.ndarray:
    order = np.argsort(times, kind="stable")
    starts = _bins(times[order], most)
    found = np.zeros(len(starts), point_type(len(low), samples.shape[1]))
    if len(starts):
        peaks = order[first_highest(np.fmax(high[0, order], -np.inf), starts)]
        found["time"], found["sample"] = times[peaks], samples[peaks]
        found["low"] = np.fmin.reduceat(low[:, order], starts, axis=1).T
        found["high"] = np.fmax.reduceat(high[:, order], starts, axis=1).T
    return found
