"""Readings so far from the reference that one of them is enough for a finding.

Crossing a fence is not enough: the fences stand just beyond the training rows, and among a hundred
times as many healthy rows a few will pass them.
"""

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.forest import Forest
from gpu_iforest.forest.envelope import residuals
from gpu_iforest.forest.limits import Bounds
from gpu_iforest.forest.scaling import bounded
from gpu_iforest.growing.levels import BRIEF_MARGIN
from gpu_iforest.jobs.batches import ScoredBatch

FENCED_SCORE = 0.85  # Every row outside a fence scores more.
FURTHER = 1.3  # times a fence's distance from the middle: about 7 sigma for a Gaussian residual
CHECKED_ROWS = 256  # of a group in a batch. More than that outside the fences are too many alerts anyway.
WILD = 6  # times the distance from the median to the 1st or 99th percentile, beyond that percentile


def is_fenced(detector: Detector) -> bool:
    """Whether the detector has an envelope around the readings themselves, not around a map of them."""
    return type(detector) is Detector and detector.forest.envelope is not None


def out_of_range_scores(scored: ScoredBatch, detectors: list[Detector]) -> np.ndarray:
    """(groups,): the highest score of a row that is far out of range in the batch, or NaN."""
    highest = np.full(len(detectors), np.nan)
    suspects = np.flatnonzero(scored.scores > FENCED_SCORE)
    suspects = suspects[np.argsort(-scored.scores[suspects], kind="stable")]
    groups = scored.groups[suspects]
    if is_fenced(detectors[0]):
        for group in np.flatnonzero(np.bincount(groups)).tolist():
            rows = suspects[groups == group][:CHECKED_ROWS]
            far = _fenced_rows(detectors[group], scored.batch.features[rows])
            highest[group] = np.fmax.reduce(scored.scores[rows[far]], initial=np.nan)
        return highest
    scores, alerts = (scored.runs.gathered(each) for each in (scored.scores, scored.alerts))
    for group, places in scored.runs.slices():
        far = _unfenced_rows(detectors[group], scored.readings[places], alerts[places])
        highest[group] = np.fmax.reduce(np.nan_to_num(scores[places][far]), initial=np.nan)
    return highest


def far_sensors(detector: Detector, extremes: np.ndarray) -> np.ndarray:
    """(features,) bool: whether one of the (2, features) `extremes` is far out, or a whole range out."""
    far, whole = _bounds(detector)
    return (far.outside(extremes) | whole.outside(extremes)).any(axis=0)


def _bounds(detector: Detector) -> tuple[Bounds, Bounds]:
    """Outside the first a reading is far out, and outside the second a whole range out."""
    if detector.limits is None:
        return (guess := _guessed(detector.usual)), guess
    return detector.limits.gross, detector.limits.whole_range


def _fenced_rows(detector: Detector, readings: np.ndarray) -> np.ndarray:
    """(rows,) bool: those with a reading that is far out, or far from what the others predict."""
    forest, envelope, relations = detector.forest, detector.forest.envelope, detector.forest.relations
    assert envelope is not None and relations is not None
    values = bounded(forest.scaling.apply(readings))
    low, high, gaps = _widened(forest)
    if detector.limits is None:
        far = Bounds(low[0], high[0], gaps).outside(values)
    else:
        far = detector.limits.gross.outside(readings)
    # A reading outside its fences takes the residuals with it, so they are not checked then.
    fenced = Bounds(envelope.low[0], envelope.high[0], envelope.gaps).outside(values).any(axis=1)
    left = residuals(envelope.weights, relations, relations.filled(values))
    return far.any(axis=1) | (((left < low[1]) | (left > high[1])).any(axis=1) & ~fenced)


def _widened(forest: Forest) -> Bounds:
    """The envelope's fences along both of its axes, moved out."""
    envelope = forest.envelope
    assert envelope is not None
    with np.errstate(all="ignore"):
        out = np.stack([envelope.low, envelope.high]) - envelope.middle
        # A fence that stands far from the usual range shows a long tail, which will reach further still.
        tail = np.clip(np.nan_to_num(np.abs(out) * envelope.reach), 1, 4) ** 1.5
        low, high = envelope.middle + out * FURTHER * tail
        return Bounds(low, high, envelope.gaps + BRIEF_MARGIN * np.diff(envelope.gaps, axis=1) * [[1], [-1]])


def _unfenced_rows(detector: Detector, readings: np.ndarray, alerts: np.ndarray) -> np.ndarray:
    """Trees alone score a wild reading like one at the edge of the data, so ask the readings themselves.

    One that is a whole range out, and raised no alert, is a finding however long the sensor's tail.
    """
    far, whole = _bounds(detector)
    suspect = far_sensors(detector, np.stack([np.fmin.reduce(readings), np.fmax.reduce(readings)]))
    suspect |= (far.gaps[:, 0] < far.gaps[:, 1]).any(axis=0)
    found = np.zeros(len(readings), bool)
    for at in np.flatnonzero(suspect).tolist():
        found |= far.of(at).outside(readings[:, at]) | (whole.of(at).outside(readings[:, at]) & ~alerts)
    return found


def _guessed(usual: np.ndarray) -> Bounds:
    """Where only percentiles are known: much further out on the long side of a skewed sensor."""
    low, middle, high = usual
    with np.errstate(all="ignore"):
        sides = np.stack([middle - low, high - middle])
        below, above = WILD * sides.max(axis=0) * np.clip(np.nan_to_num(sides / sides[::-1]), 1, 100)
        varies = np.where(low < high, 1, np.nan)
        return Bounds((low - below) * varies, (high + above) * varies, np.empty((0, 2, len(low))))
