"""The robust forest: of a few candidate normals, a node takes the one along which it is most skewed.

Anomalies are few and lie off to one side, so they skew the projections that would isolate them.
"""

import numpy as np

from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.forest import Forest, Normals
from gpu_iforest.growing.directions import some_varying, to_integers, trimmed
from gpu_iforest.growing.envelope import fit_envelope, thorough_rows, widened_for
from gpu_iforest.growing.grower import Level, Rule, Split
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.space import Space
from gpu_iforest.growing.statistics import Statistics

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

    def grow(self, sample: Subsamples, stats: Statistics) -> Forest:
        exact = Space.of(sample, stats, robust=True)
        space = exact.dithered(stats.limits, self.rng)

        def choose(level: Level, rng: np.random.Generator) -> Split:
            return space.split(level, guided_normals(*space.node_rows(level, rng), rng))

        rule = Rule(choose, sample.rows.shape[1], DRAWS, DENSITY)
        pool, normal = exact.parted()
        return space.forest(
            rule, sample.picks, self.rng, widened_for(fit_envelope(pool, stats.limits), normal)
        )


def guided_normals(rows: np.ndarray, real: np.ndarray, rng: np.random.Generator) -> Normals:
    """A normal for each tree, from `Space.node_rows`."""
    tree, count = np.arange(len(rows)), real.sum(axis=1)
    features, varies = some_varying(rows, OFFERED, rng)
    series = rows.swapaxes(1, 2)[tree[:, None], features].astype(np.float64)
    series -= series[..., :1].copy()  # the padding repeats the first row, so it is now zero
    extent = np.where(varies, np.ptp(series, axis=2), np.inf)
    series -= series.sum(axis=2, keepdims=True) / count[:, None, None]
    series *= real[:, None]

    live = varies.sum(axis=1)
    directions = _sparse(varies, rng) / extent[:, None]
    residual = (rng.random(len(rows)) < RESIDUAL_SHARE) & (live > 1)
    residual &= count > 3 * np.minimum(live, RESIDUAL_TERMS)
    directions[residual] = 0
    directions[residual, :, :RESIDUAL_TERMS] = _residuals(series[residual, :RESIDUAL_TERMS], live[residual])
    weights = to_integers(directions, rng)

    along = weights @ series
    squares = along * along
    skew = np.abs((squares * along).sum(axis=2)) / np.maximum(squares.sum(axis=2) ** 1.5, 1e-300)
    return trimmed(features, weights[tree, skew.argmax(axis=1)], RESIDUAL_TERMS)


def _sparse(varies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(trees, CANDIDATES, offered): Gaussian weights on one to SPARSE_TERMS varying features each."""
    shape = (len(varies), CANDIDATES, varies.shape[1])
    lots = rng.random(shape) - varies[:, None]
    terms = np.arange(CANDIDATES) % min(SPARSE_TERMS, shape[2])
    last = np.sort(lots, axis=2)[:, np.arange(CANDIDATES), terms]
    return rng.standard_normal(shape) * (lots <= last[..., None])


def _residuals(centered: np.ndarray, live: np.ndarray) -> np.ndarray:
    """(trees, CANDIDATES, terms): what is left of a feature once the others have predicted it."""
    terms = centered.shape[1]
    norms = np.sqrt((centered * centered).sum(axis=2))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    unit = centered * inverse[..., None]
    residuals = np.linalg.inv(unit @ unit.swapaxes(1, 2) + RIDGE * np.eye(terms)) * inverse[:, None]
    which = np.arange(CANDIDATES) % np.minimum(live, terms)[:, None]
    return np.take_along_axis(residuals, which[..., None], axis=1)
