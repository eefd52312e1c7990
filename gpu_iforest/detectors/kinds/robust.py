"""The robust forest: of a few candidate normals, a node takes the one along which it is most skewed.

Anomalies are few and lie off to one side, so they skew the projections that would isolate them.
"""

from typing import Any

import numpy as np

from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.forest import Envelope, Forest
from gpu_iforest.forest.columns import MAX_BLOCK
from gpu_iforest.growing.directions import picked, some_of, to_integers, trimmed
from gpu_iforest.growing.envelope import fit_envelope, thorough_rows, widened_for
from gpu_iforest.growing.grower import Level, Rule, Split
from gpu_iforest.growing.space import Space

CANDIDATES = 8
OFFERED = 16  # features that a level's candidates are made from
SPARSE_TERMS = 2  # a sparse candidate has one to this many features
RESIDUAL_TERMS = 8
RESIDUAL_SHARE = 1 / 3  # of the levels, try residuals instead: these see broken correlations
RIDGE = 1e-3
DRAWS = 2
DENSITY = 0.5


class RobustFit(Fit):
    takes_labels = finds_levels = True
    measured_rows = staticmethod(thorough_rows)
    block = MAX_BLOCK  # the most sensors that are related to one another

    def grow(self) -> Forest:
        space = Space.of(self.sample, self.stats, robust=True, block=self.block)
        rule = Rule(_most_skewed, self.rows.shape[1], DRAWS, DENSITY)
        return self.oblique(rule, space.dithered(self.stats.limits, self.rng), self.envelope(space))

    def envelope(self, space: Space) -> Envelope:
        envelope = fit_envelope(space, self.stats.limits)
        if self.labelled is None or not len(self.labelled.normal):
            return envelope
        return widened_for(envelope, space.holding(self.labelled.normal))


def _most_skewed(space: Space, level: Level, rng: np.random.Generator) -> Split:
    """A normal for each tree, from the rows of one of its nodes."""
    rows, real = space.node_rows(level, rng)
    tree, count = np.arange(len(rows)), real.sum(axis=1)
    extent = np.subtract(rows.max(axis=1), rows.min(axis=1), dtype=np.float64)
    features, varies = some_of(extent > 0, OFFERED, rng)
    series = rows.swapaxes(1, 2)[tree[:, None], features].astype(np.float64)
    series -= series[..., :1].copy()  # the padding repeats the first row, so it is now zero
    real = real[:, None].astype(np.float64)

    def centered(values: np.ndarray, trees: Any) -> np.ndarray:
        return values - (np.einsum("tfr->tf", values) / count[trees, None])[..., None] @ real[trees]

    live = varies.sum(axis=1)
    directions = _sparse(varies, rng) / np.where(varies, picked(extent, features), np.inf)[:, None]
    residual = (rng.random(len(rows)) < RESIDUAL_SHARE) & (live > 1)
    residual &= count > 3 * np.minimum(live, RESIDUAL_TERMS)
    directions[residual] = 0
    terms = centered(series[residual, :RESIDUAL_TERMS], residual)
    directions[residual, :, :RESIDUAL_TERMS] = _residuals(terms, live[residual])
    weights = to_integers(directions, rng)

    along = centered(weights.astype(np.float64) @ series, slice(None))
    squares, cubes = np.einsum("tcr,tcr->tc", along, along), np.einsum("tcr,tcr->tc", along * along, along)
    skew = np.abs(cubes) / np.maximum(squares**1.5, 1e-300)
    return space.split(level, trimmed(features, weights[tree, skew.argmax(axis=1)], RESIDUAL_TERMS))


def _sparse(varies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(trees, CANDIDATES, offered): Gaussian weights on one to SPARSE_TERMS varying features each."""
    shape = (len(varies), CANDIDATES, varies.shape[1])
    lots = rng.random(shape) - varies[:, None]
    terms = np.arange(CANDIDATES) % min(SPARSE_TERMS, shape[2])
    last = np.sort(lots, axis=2)[:, np.arange(CANDIDATES), terms]
    return rng.standard_normal(shape) * (lots <= last[..., None])


def _residuals(centered: np.ndarray, live: np.ndarray) -> np.ndarray:
    """(trees, CANDIDATES, terms): what is left of a feature once the others have predicted it."""
    terms, products = centered.shape[1], centered @ centered.swapaxes(1, 2)
    norms = np.sqrt(products.diagonal(axis1=1, axis2=2))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    correlations = products * inverse[..., None] * inverse[:, None]
    residuals = np.linalg.inv(correlations + RIDGE * np.eye(terms)) * inverse[:, None]
    which = np.arange(CANDIDATES) % np.minimum(live, terms)[:, None]
    return residuals[np.arange(len(live))[:, None], which]
