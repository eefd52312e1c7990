"""Telling a meter from a sensor that merely rose.

A meter is a column that the reference shows counting: it climbs through at least 30 different readings, and
falls only to start again from near zero. So is an old one that ticks by ones and gains under 1%. Any other
column is a sensor, and is held to its range. Lone blips are passed over, and so is one fall in 200 rises.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_iforest.features.steps import keeps_pace, restarted

FEWEST_READINGS = 30  # different ones
RISES_A_RESTART = 2  # A sensor that is switched on and off has one.
RISES_A_FALL = 200


def meter_fields(columns: Mapping[str, Sequence[np.ndarray]]) -> dict[str, Any]:
    """The `steps`, `cycles`, `paces`, `ranges` and `fastest` of a `Schema`.

    Each column has some runs of one machine's consecutive readings, oldest first, with NaN for a gap.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        meters = {name: found for name, runs in columns.items() if len(runs) and (found := _meter(runs))}
    return {
        "steps": tuple(meters),
        "cycles": tuple(name for name, meter in meters.items() if meter["cycles"]),
        **{
            field: {name: meter[field] for name, meter in meters.items() if meter[field]}
            for field in ("paces", "ranges", "fastest")
        },
    }


def _meter(runs: Sequence[np.ndarray]) -> dict[str, Any] | None:
    """A column's entry in each field, or None if it is no meter."""
    readings = np.concatenate(runs, dtype=np.float64)
    rows = np.flatnonzero(np.isfinite(readings))
    readings, run = readings[rows], np.repeat(np.arange(len(runs)), [*map(len, runs)])[rows]
    early, middle, late = readings[:-2], readings[1:-1], readings[2:]
    trend = np.clip(middle, np.minimum(early, late), np.maximum(early, late))  # the median of three
    within = run[3:] == run[:-3]
    before, after = trend[:-1][within], trend[1:][within]
    rises = (after - before)[after > before]
    restarts = (after < before) & restarted(middle[:-1], middle[1:])[within]
    falls = np.count_nonzero((after < before) & ~restarts)
    if len(rises) <= RISES_A_RESTART * restarts.sum() or falls > 1 + len(rises) // RISES_A_FALL:
        return None
    low, high = float(min(before.min(), after.min())), float(max(before.max(), after.max()))
    climbs = min(len(rises), len(np.unique(after[after > before]))) >= FEWEST_READINGS
    ticks = not falls and (rises == 1).all() and (rises.sum() < low / 100 * len(np.unique(run)))
    if not (climbs or ticks) or not np.isfinite(high - low):
        return None

    follows = run[1:] == run[:-1]
    steps = (np.diff(readings) / np.diff(rows))[follows]
    usual = float(np.partition(steps, half := len(steps) // 2)[half])
    rounded = (readings != np.rint(readings)).any() and (readings == readings.astype(np.float32)).all()
    paced = steps[keeps_pace(steps, readings[1:][follows], usual) & rounded]
    # A dropout to zero is no cycle: it ends with a leap back.
    cycles = np.bincount(run[3:][within], restarts).max() > 1 and rises.max() < (high - low) / 2
    return {
        "cycles": cycles,
        "paces": float(paced.mean()) if len(paced) > 0.9 * len(steps) else None,
        "ranges": [low, high, usual],
        "fastest": float(np.quantile(rises, 0.9)),
    }
