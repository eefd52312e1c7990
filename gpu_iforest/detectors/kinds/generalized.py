"""The generalized forest: each node has its own normal, a principal component of its rows or a random one.

The small components are the relations that a node's rows keep, so "any" sees a sensor leave its group and
"top" seldom does. A normal has at most 32 features: in wider data each node takes 32 of those that vary in
it.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from gpu_iforest.detectors.detector import require_choice
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Normals
from gpu_iforest.growing.directions import some_varying, to_integers
from gpu_iforest.growing.grower import Level, Rule, Split
from gpu_iforest.growing.space import Space

RANDOM, TOP, ANY = 0, 3, 1 << 16  # how many of a node's components, largest first, a tree draws from
DIRECTIONS = {"any": (ANY,), "top": (TOP,), "random": (RANDOM,), "mixed": (TOP, ANY, RANDOM)}
COMPONENT_TERMS = 32  # a component's features: an integer normal renders no more of them faithfully
NEGLIGIBLE = 1e-10  # of the largest variance: a component below it is rounding
MAX_CELLS = 1 << 30  # trees x samples x features, which bounds the matmul's normals


class GeneralizedFit(Fit):
    options: ClassVar = {"directions": "any"}
    takes_labels = True

    def grow(self) -> Forest:
        require_choice("directions", directions := self.option("directions"), DIRECTIONS)
        rule = nodewise(self, min(self.rows.shape[1], COMPONENT_TERMS), DIRECTIONS[directions])
        return self.oblique(rule, Space.of(self.sample, self.stats))


def nodewise(fit: Fit, terms: int, ranks: Sequence[int] = (RANDOM,)) -> Rule:
    """Each normal is over `terms` features that vary in its node. The trees take `ranks` in turn."""
    features, picks = fit.rows.shape[1], fit.sample.picks
    if picks.size * features > MAX_CELLS:
        raise InputError(
            f"with a normal per node, trees x samples x features may be at most {MAX_CELLS:,}, and it is "
            f"{picks.size * features:,}: lower max_samples or n_estimators"
        )

    def choose(space: Space, level: Level, rng: np.random.Generator) -> Split:
        nodes = np.flatnonzero(level.sizes > 1)
        rank = np.take(ranks, level.tree_of(nodes) + level.first, mode="wrap")
        # The last normal is empty, and serves the nodes that have nothing to split.
        chosen, directions = np.zeros((len(nodes) + 1, terms), np.int32), np.zeros((len(nodes) + 1, terms))
        for group, picked, real in _alike_in_size(level, nodes):
            chosen[group], varies = some_varying(space.filled.take(picked, axis=0), terms, rng)
            directions[group] = rng.standard_normal(varies.shape) * varies
            fitted = (rank[group] != RANDOM) & (varies.sum(axis=1) > 1)
            group = group[fitted]
            series = space.filled.take(picked[fitted, :, None] * features + chosen[group, None])
            directions[group] = _component(series, real[fitted], rank[group], rng) * varies[fitted]
        columns = np.full(len(level.sizes), len(nodes))
        columns[nodes] = np.arange(len(nodes))
        return space.split(level, Normals(chosen, to_integers(directions, rng)), columns)

    return Rule(choose, 2 * features)


def _alike_in_size(level: Level, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Groups of `nodes` within a factor of two in size, so that little of a rectangular array is padding.

    Yields their places in `nodes`, their (group, rows) picks, and the mask of real picks.
    The rest repeat the first.
    """
    ordered = level.picks.take(np.argsort(level.node, axis=None, kind="stable"))
    sizes, starts = level.sizes[nodes], (np.cumsum(level.sizes) - level.sizes)[nodes]
    octave = np.frexp(sizes - 1.0)[1]
    for group in (np.flatnonzero(octave == each) for each in np.unique(octave)):
        places = np.arange(sizes[group].max())
        real = places < sizes[group, None]
        yield group, ordered.take(starts[group, None] + places * real), real


def _component(rows: np.ndarray, real: np.ndarray, ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(nodes, terms): one of the `ranks` largest principal components of each node's (rows, terms)."""
    centered = np.subtract(rows, rows[:, :1], dtype=np.float64)
    centered -= centered.sum(axis=1, keepdims=True) / real.sum(axis=1)[:, None, None]
    centered *= real[..., None]
    # Most nodes have fewer rows than terms, and the rows' own products give the same components.
    few, across = rows.shape[1] < rows.shape[2], centered.swapaxes(1, 2)
    variances, vectors = np.linalg.eigh(centered @ across if few else across @ centered)
    usable = (variances > NEGLIGIBLE * variances[:, -1:]).sum(axis=1)
    vector = vectors[np.arange(len(rows)), :, -1 - rng.integers(np.clip(usable, 1, ranks))]
    return (across @ vector[..., None])[..., 0] if few else vector
