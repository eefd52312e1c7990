"""Labelled rows: checking them, and what they do to a grown forest's leaves and to its threshold."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_iforest.arrays import CHUNK_CELLS, dense, empty_rows, spaced
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.growing.sampling import Labelled, float_rows

ANOMALY, UNKNOWN, NORMAL = -1, 0, 1
MEANING = "-1 for a known anomaly, 1 for a known normal row and 0 for unknown"
KNOWN_ROWS = 8192  # of each label take part; more are thinned evenly
BACKGROUND = 2048  # unlabelled rows that show how full each leaf is
TRUSTED = 32  # up to this many known normal rows, one is enough to lengthen its leaf in full
MILDEST = 0.1  # the share of known anomalies that are ignored as too mild or mislabelled


def as_labels(labels: Any, rows: int) -> np.ndarray:
    """(rows,) int8, from a sequence of -1, 0 and 1 in which NaN and None are 0 as well."""
    given = np.asarray(labels)
    if given.shape != (rows,):
        raise InputError(f"labels must have shape ({rows},), one for each row; got {given.shape}")
    try:
        values = given if given.dtype.kind in "iu" else given.astype(np.float64)
    except (TypeError, ValueError):
        values = None
    flags = given.dtype == object and any(isinstance(label, bool | np.bool_) for label in given)
    if values is None or flags or given.dtype.kind not in "iufO":
        raise InputError(f"labels must be numbers: {MEANING}; got {given.dtype}")
    anomalies, normal = values == ANOMALY, values == NORMAL
    if (wrong := ~(anomalies | normal | (values == UNKNOWN) | (values != values))).any():
        raise InputError(f"labels must be {MEANING}; got {values[wrong][0]:g}")
    if 2 * anomalies.sum() > rows:  # Elsewhere -1 often means "unlabelled".
        raise InputError(
            f"{anomalies.sum():,} of {rows:,} rows are labelled as anomalies, and at most half may be: "
            f"labels are {MEANING}"
        )
    if normal.any() and not anomalies.any() and not normal.all():
        message = "labels marks rows as normal and none as an anomaly. If 1 means a fault, pass its negative"
        warnings.warn(message, DataWarning, stacklevel=2)
    return normal.astype(np.int8) - anomalies


def labelled_rows(rows: Any, labels: np.ndarray, weights: np.ndarray | None = None) -> Labelled | None:
    """The labelled rows that have a reading and a weight, if there are any."""

    def marked(label: int) -> np.ndarray:
        index = np.flatnonzero(labels == label)
        index = spaced(index if weights is None else index[weights[index] > 0], KNOWN_ROWS)
        if not len(index):
            return np.empty((0, rows.shape[1]))
        found = dense(float_rows(rows, index))
        return found[~empty_rows(found)]

    labelled = Labelled(marked(NORMAL), marked(ANOMALY))
    return labelled if len(labelled.normal) + len(labelled.anomalies) else None


def revalued(forest: Forest, pool: Any, labelled: Labelled, score: Callable[..., np.ndarray]) -> Forest:
    """Shorten leaves as far as known anomalies crowd them, and lengthen those of known normal rows."""
    trees = forest.trees
    numbers = np.tile(np.arange(1 << trees.depth, dtype=np.uint32), (len(trees), 1))
    # With each leaf worth its own number, any backend tells which leaves a row reaches.
    numbered = replace(forest, trees=replace(trees, leaves=numbers), envelope=None)

    def shares(rows: np.ndarray) -> np.ndarray:
        counts, step = np.zeros(numbers.shape), max(1, CHUNK_CELLS // len(trees))
        for start in range(0, len(rows), step):
            leaf = (score(numbered, rows[start : start + step], "trees") * LEAF_ONE).astype(np.intp)
            np.add.at(counts, (np.arange(len(trees)), leaf), 1)
        return counts / max(len(rows), 1)

    usual, normal, odd = map(shares, (dense(spaced(pool, BACKGROUND)), labelled.normal, labelled.anomalies))
    typical = (trees.leaves * usual).sum(axis=1, keepdims=True)
    leaves = trees.leaves * (1 - odd / (odd + usual + 1 / BACKGROUND))
    trust = np.minimum(TRUSTED * normal, 1) * normal / np.where(normal > 0, normal + odd, 1)
    leaves += trust * np.maximum(typical - leaves, 0)
    return replace(forest, trees=replace(trees, leaves=np.rint(leaves).astype(np.uint32)))


def unlike_anomalies(scores: np.ndarray, anomalies: np.ndarray) -> np.ndarray:
    """Which reference `scores` may count as healthy, given the scores of the known `anomalies`.

    Faults are seldom all labelled, and the rest would lift the threshold over the known ones.
    A row is taken for one if it scores as they do, and its path is under half of the median's.
    """
    median = np.median(scores)
    bar = max(np.quantile(anomalies, MILDEST, method="lower"), np.sqrt(median))
    return (scores < bar) | (scores <= median)
