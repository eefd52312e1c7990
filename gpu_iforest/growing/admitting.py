"""Widening an envelope to take in the rows that are known to be normal."""

from dataclasses import replace

import numpy as np

from gpu_iforest.forest import Envelope
from gpu_iforest.forest.envelope import residuals
from gpu_iforest.growing.envelope import USUAL_TAIL
from gpu_iforest.growing.levels import MARGIN
from gpu_iforest.growing.space import Space


def admitting(envelope: Envelope, normal: Space) -> Envelope:
    """The envelope, widened along each axis on which a known `normal` row is far out."""
    if not len(normal.rows):
        return envelope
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
