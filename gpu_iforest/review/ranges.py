"""Each sensor's ranges and alert limits in a model, in its own units and ready for JSON."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_iforest.detectors import Detector, Reference
from gpu_iforest.features.context import Context
from gpu_iforest.forest.limits import Bounds


def sensor_limits(detector: Detector, names: Sequence[Any]) -> dict[Any, dict[str, Any]]:
    """For the leading sensors, which have `names`. A pair is (low, high), and what is not known is None.

    usual          the 1st and 99th percentile of the reference
    range          its lowest and highest reading, sentinels aside
    alert_limits   a reading outside these is an alert or, where the forest has no fences, a job's finding
    alert_between  and so is one inside any of these pairs
    levels         the range of each operating level, which only robust forests tell apart
    resolution     the smallest step between two readings

    With a context, its own columns have no limits, and nor has a sensor that follows it. That has instead:
    alert_spreads  a reading that lies outside these many spreads from what is expected is an alert
    expected       the expected reading and its spread, as each column of the context varies about its median
    """
    limits, bounds, found = detector.limits, _alert_bounds(detector), {}
    for at, name in enumerate(names):
        own = None if bounds is None else bounds.of(at)
        found[name] = {
            "usual": _pair(detector.usual[::2, at]),
            "range": limits and _pair(limits.extremes[:, at]),
            "alert_limits": own and _pair(own[:2]),
            "alert_between": own and own.gaps.tolist(),
            "levels": limits and _levels(limits.levels, limits.sensors, at),
            "resolution": limits and float(limits.resolution[at]),
        }
        if context := detector.context:
            found[name] |= _in_context(context, at, found[name]["alert_limits"], names)
    return found


def _in_context(context: Context, at: int, alert_limits: Any, names: Sequence[Any]) -> dict[str, Any]:
    """What differs for the feature `at`, in the sensor's own units."""
    if at not in context.hidden and at not in context.followers:
        return {}
    found: dict[str, Any] = dict.fromkeys(("alert_limits", "alert_between", "levels", "resolution"))
    found |= {"usual": _pair(context.usual[::2, at]), "range": _pair(context.extremes[:, at])}
    if at in context.hidden:
        return found | {"context": True}
    follower, expected = context.followers.tolist().index(at), {}
    for curves in context.curves:
        rows = np.tile(context.usual[1], (len(curves.knots), 1))
        rows[:, curves.place] = curves.knots
        value, spread = (each[follower].tolist() for each in context.expectation(rows)[:2])
        expected[names[curves.place]] = {"at": curves.knots.tolist(), "reading": value, "spread": spread}
    return found | {"alert_spreads": alert_limits, "expected": expected}


def reference_facts(detector: Detector, reference: Reference) -> dict[str, Any]:
    """The reference's rows and period, and the date of the fit."""
    limits, period = detector.limits, reference.period
    return {
        "rows": limits and limits.rows,
        "period": None
        if period is None
        else [str(end).replace("T", " ") for end in period.view("M8[us]").astype("M8[s]")],
        "fitted": limits and limits.fitted,
    }


def _alert_bounds(detector: Detector) -> Bounds | None:
    envelope, scaling, limits = detector.forest.envelope, detector.forest.scaling, detector.limits
    if envelope is not None:  # Its first columns are always the readings themselves.
        with np.errstate(over="ignore"):
            fences = envelope.low[0], envelope.high[0], envelope.gaps
            return Bounds(*(fence / scaling.scale + scaling.center for fence in fences))
    if limits is None:
        return None
    far, whole = limits.gross, limits.whole_range
    return Bounds(np.maximum(far.low, whole.low), np.minimum(far.high, whole.high), far.gaps)


def _levels(levels: np.ndarray, sensors: np.ndarray, sensor: int) -> list[list[float]]:
    own = levels[:, slice(*np.searchsorted(sensors, [sensor, sensor + 1]))].T
    return own[np.isfinite(own).all(axis=1)].tolist()


def _pair(ends: Any) -> list[float] | None:
    return [float(end) for end in ends] if np.isfinite(ends).all() else None
