"""Fitting the envelope. Trees can't tell "at the edge" from "far beyond it"; ranges can."""

from dataclasses import replace

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.forest import Envelope, Limits, Scaling
from gpu_iforest.forest.columns import MAX_FACTOR, residuals
from gpu_iforest.forest.limits import ROUNDING, STEPS
from gpu_iforest.growing.levels import MARGIN, ends, flags, margin, ranked
from gpu_iforest.growing.space import Space

WEIGHT = 0.5
BREACH = 16.0  # divides the path of a row outside a fence: even the longest becomes about 1, an alert
USUAL_TAIL = 0.0027  # the usual range is that of a typical 256 rows
RESIDUAL_FLOOR = 2.0**-10  # in spreads: no residual's range counts as narrower


def thorough_rows(features: int) -> int:
    """How many rows an envelope is fitted to."""
    return int(np.clip((1 << 23) // features, 2048, 1 << 15))


def fit_envelope(space: Space, limits: Limits) -> Envelope:
    """The readings' fences are those of `limits`. The residuals get theirs by the same rule."""
    relations, most = space.relations, thorough_rows(limits.features)
    precision = relations.precision
    weights = (precision / np.einsum("bii->bi", precision)[..., None]).astype(np.float32)
    weights = np.clip(weights, -MAX_FACTOR, MAX_FACTOR)
    rows, filled = spaced(space.gapped, most), spaced(space.filled, most)
    readings, left = np.array(rows.T, order="C"), np.empty((limits.features + 1, len(rows)), np.float32)
    # Ranges do not need the fixed order of `residuals`, which takes several times as long.
    series = np.array(filled.T, order="C") if (gaps := np.isnan(readings)).any() else readings
    for block, members in zip(weights * (relations.members >= 0)[:, None], relations.members, strict=True):
        left[members] = np.einsum("ij,jr->ir", block, series[members])
    left = left[:-1]
    left[gaps] = np.nan
    counts = len(rows) - np.count_nonzero(gaps, axis=1)
    (own, own_usual), (other, other_usual) = _ranges(readings, counts), _ranges(left, counts)

    step = limits.resolution * space.scaling.scale
    span = np.maximum(other[-1] - other[0], RESIDUAL_FLOOR)
    # A residual that stayed under one digit, as between a command and its feedback, keeps its narrow range.
    digit = np.minimum(step, span)
    beyond = np.maximum(margin(other, counts, digit), STEPS * np.maximum(digit, RESIDUAL_FLOOR / 4))
    low, high, void = standardised_fences(limits, space.scaling)
    low, high = np.stack([low, other[0] - beyond]), np.stack([high, other[-1] + beyond])

    usual, whole = np.stack([own_usual, other_usual], axis=1), np.stack([own[-1] - own[0], span])
    width = np.where(usual[1] > usual[0], usual[1] - usual[0], np.where(whole > 0, whole, 1))
    width = np.maximum(width, 2 * STEPS * np.stack([step, digit]) * ~flags(limits))
    width = np.maximum(width, [[1 / MAX_FACTOR], [RESIDUAL_FLOOR]])

    # A feature that nothing predicts is its own residual, and its own axis judges it better.
    alone = np.empty(limits.features + 1, bool)
    alone[relations.members] = np.count_nonzero(weights, axis=2) == 1
    unread = np.isnan(limits.extremes[0]) | (counts == 0)
    ignored = np.stack([unread, unread | alone[:-1]])
    found = {"middle": (usual.mean(axis=0), 0.0), "reach": (1 / width, 0.0)}
    found |= {"low": (low, -np.inf), "high": (high, np.inf)}
    with np.errstate(over="ignore"):
        ranges = {name: np.where(ignored, off, on).astype(np.float32) for name, (on, off) in found.items()}
        return Envelope(weights, **ranges, void=void.astype(np.float32), weight=WEIGHT, breach=BREACH)


def _ranges(ordered: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Sort (features, rows) in place. Returns each one's values at its `ends`, and its usual range."""
    ordered.sort()
    # Leaving out even one row at each end lets training rows stick out as later ones will.
    tail = np.where(counts >= 10, np.maximum(1, np.floor(counts * USUAL_TAIL)), 0)
    return [
        ranked(ordered, at).astype(np.float64) for at in (ends(counts), np.stack([tail, counts - 1 - tail]))
    ]


def standardised_fences(limits: Limits, scaling: Scaling) -> tuple[np.ndarray, ...]:
    """The fences as `Envelope` has them, each moved out by what float32 may lose of a reading."""
    with np.errstate(over="ignore", invalid="ignore"):
        low, high, gaps = ((bound - scaling.center) * scaling.scale for bound in limits.fences)
        gaps += np.nan_to_num(ROUNDING * np.abs(gaps), posinf=0) * [[1], [-1]]
        low, high = low - ROUNDING * np.abs(low), high + ROUNDING * np.abs(high)
    none = np.outer([np.inf, -np.inf], np.ones(len(low)))
    void = np.concatenate([np.where(gap[0] < gap[1], gap, none) for gap in gaps] or [none])
    return np.fmax(low, -np.inf), np.fmin(high, np.inf), void


def widened_for(envelope: Envelope, normal: Space) -> Envelope:
    """The envelope, widened along each axis on which a known `normal` row is far out."""
    along = np.stack([normal.gapped, residuals(envelope.weights, normal.relations, normal.filled)])
    lowest, highest = np.fmin.reduce(along, axis=1), np.fmax.reduce(along, axis=1)
    width = 1 / np.where(envelope.reach > 0, envelope.reach, np.float32(np.nan))  # NaN: an ignored axis
    start, end = envelope.middle - width / 2, envelope.middle + width / 2
    # As among the training rows, the oddest of many may stick out of the usual range.
    last = (~np.isnan(along)).sum(axis=1) - 1
    tail = (np.maximum(last, 0) * USUAL_TAIL).astype(np.intp)
    usual = np.take_along_axis(np.sort(along, axis=1), np.stack([tail, last - tail], axis=1), axis=1)
    wider = (usual[:, 0] < start) | (usual[:, 1] > end)
    start, end, margin = np.fmin(usual[:, 0], start), np.fmax(usual[:, 1], end), MARGIN * width

    gaps, readings = envelope.gaps, normal.gapped
    below, above = lowest < envelope.low, highest > envelope.high
    between = np.any([((readings > low) & (readings < high)).any(axis=0) for low, high in gaps], axis=0)
    gaps = gaps.copy()
    for feature in np.flatnonzero(below[0] | above[0] | between):
        outer = [(-np.inf, envelope.low[0, feature]), (envelope.high[0, feature], np.inf)]
        barred = np.vstack([outer, gaps[:, :, feature]])
        gaps[:, :, feature] = _widest_gaps(barred, readings[:, feature], margin[0, feature], len(gaps))
    return replace(
        envelope,
        middle=np.where(wider, (start + end) / 2, envelope.middle),
        reach=np.divide(1, end - start, out=envelope.reach.copy(), where=wider),
        low=np.where(below, lowest - margin, envelope.low),
        high=np.where(above, highest + margin, envelope.high),
        void=gaps.reshape(envelope.void.shape),
    )


def _widest_gaps(barred: np.ndarray, readings: np.ndarray, margin: float, count: int) -> np.ndarray:
    """(count, 2): the widest finite parts of the (intervals, 2) `barred` not within `margin` of a reading.

    They stay barred, so that one far reading does not make everything on the way to it normal too.
    """
    known = np.unique(readings[~np.isnan(readings)]).astype(np.float64)
    starts = np.maximum(np.append(-np.inf, known + margin), barred[:, :1]).ravel()
    ends = np.minimum(np.append(known - margin, np.inf), barred[:, 1:]).ravel()
    gaps = np.flatnonzero(np.isfinite(starts) & np.isfinite(ends) & (starts < ends))
    widest = gaps[np.argsort(starts[gaps] - ends[gaps])[:count]]
    return np.vstack([np.c_[starts[widest], ends[widest]], np.tile([np.inf, -np.inf], (count, 1))])[:count]
