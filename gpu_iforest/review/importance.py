"""Which features a forest isolates its training rows by, read from the trees alone."""

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.forest import Forest
from gpu_iforest.forest.forest import expected_depth


def importances(detector: Detector) -> np.ndarray:
    """(features,) float64, summing to 1: the mean over its forests. A map's columns hand theirs on."""
    found = np.mean([_shares(_worth(forest)) for forest in detector.forests], axis=0)
    return _shares(detector.column_map.credited(found)) if isinstance(detector, MappedDetector) else found


def _shares(totals: np.ndarray) -> np.ndarray:
    return totals / totals.sum() if totals.any() else np.full(len(totals), 1 / len(totals))


def _worth(forest: Forest) -> np.ndarray:
    """What the splits on each feature are worth.

    A split counts by the steps that it saves the rows on its smaller side, times how far out it
    lies, squared: those that peel a few remote rows off many count most.
    """
    trees = forest.trees
    sizes = trees.node_sizes()
    smaller = np.minimum(sizes[:, ::2], sizes[:, 1::2])
    live = np.nonzero((smaller > 0) & np.isfinite(trees.cuts))
    smaller, columns, cuts = smaller[live], trees.node_columns()[live], trees.cuts[live].astype(np.float64)
    saved = np.maximum(expected_depth(sizes[live]) - 1 - expected_depth(smaller), 0)
    if forest.normals is None:
        remoteness = _remoteness(columns, cuts, smaller**3.0)
        return np.bincount(columns, (saved * remoteness) ** 2, forest.features)
    # Rows are standardised, so a cut over its normal's length is already a distance from the centre.
    squares = forest.normals.weights.astype(np.float64) ** 2
    lengths = np.maximum(squares.sum(axis=1), 1)
    worth = np.bincount(columns, (saved * cuts) ** 2, forest.columns) / lengths
    parts = (worth / lengths)[:, None] * squares
    return np.bincount(forest.normals.features.ravel(), parts.ravel(), forest.features)


def _remoteness(columns: np.ndarray, cuts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each cut's distance from its feature's balanced cuts, in their spread, whatever the units."""

    def typical(values: np.ndarray) -> np.ndarray:
        return np.bincount(columns, values * weights)[columns] / np.bincount(columns, weights)[columns]

    distance = np.abs(cuts - typical(cuts))
    spread = typical(distance)
    return np.divide(distance, spread, out=np.ones(len(cuts)), where=spread > 0)
