"""The standard forest of Liu, Ting and Zhou: each node tests one feature that varies in it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import CHUNK_CELLS
from gpu_iforest.detectors.detector import Calibration, share_or_count
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.threshold import calibration
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Scaling, Trees
from gpu_iforest.growing.grower import Level, Rule, Split, extremes, grow
from gpu_iforest.growing.sampling import Subsamples

TEXTBOOK_THRESHOLD = 0.5
PREVIEW_ROWS = 256  # scored beside it, to show what it flags
GUESSES = 4  # random features tried for a node, before searching all for one that varies


class StandardFit(Fit):
    options: ClassVar = {"max_features": 1.0}

    def grow(self) -> Forest:
        return grow_standard(
            self.sample.rows, self.sample.picks, self.stats.scaling(), self.rng, self.allowed
        )

    @cached_property
    def allowed(self) -> np.ndarray | None:
        """(trees, count): the features that each tree may use. None where all may use all."""
        features = self.rows.shape[1]
        count = max(1, share_or_count("max_features", self.option("max_features"), features))
        if count > features:
            raise InputError(f"max_features is {count}, but there are only {features} features")
        if count == features:
            return None
        return np.stack([self.rng.choice(features, count, replace=False) for _ in self.sample.picks])


@dataclass
class TextbookFit(StandardFit):
    """As scikit-learn fits: with its threshold, and adding to the `skip` trees of any `earlier` forest."""

    earlier: Forest | None = None

    aims_threshold = False

    @cached_property
    def sample(self) -> Subsamples:
        return self.draw(max(self.settings.n_estimators - self.skip, 1))

    def grow(self) -> Forest:
        if (earlier := self.earlier) is None:
            return super().grow()
        if self.settings.n_estimators == self.skip:
            return earlier
        added = grow_standard(self.sample.rows, self.sample.picks, earlier.scaling, self.rng, self.allowed)
        return replace(added, trees=Trees.joined([earlier.trees, added.trees]))

    def automatic(self, forest: Forest) -> Calibration:
        preview = self.sample.rows[self.sample.picks[:, -3:].ravel()[:PREVIEW_ROWS]]
        return calibration(self.score(forest, preview), TEXTBOOK_THRESHOLD)


def grow_standard(
    rows: Any,
    picks: np.ndarray,
    scaling: Scaling,
    rng: np.random.Generator,
    allowed: np.ndarray | None = None,
) -> Forest:
    """`allowed` is (trees, count): the features that each tree may use. None is all of them.

    Trees grow on the raw readings and read one value a row and level, so width costs nothing.
    """

    def standardised(cuts: np.ndarray, features: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = (cuts - scaling.center[features]) * scaling.scale[features]
            return np.nan_to_num(scaled.astype(np.float32))

    rule = Rule(partial(_choose, allowed), cut_map=standardised)
    return Forest(scaling, grow(rule, rows, picks, rng)[0], picks.shape[1])


def _choose(allowed: np.ndarray | None, rows: Any, level: Level, rng: np.random.Generator) -> Split:
    nodes, node, picks = len(level.sizes), level.node.ravel(), level.picks.ravel()
    tree = level.first + level.tree_of(np.arange(nodes))
    columns, values = np.zeros(nodes, np.intp), np.zeros(len(node))
    undecided = (level.sizes > 1) & ~level.stalled
    for attempt in range(GUESSES + 1):
        if not undecided.any():
            break
        waiting, inside = np.flatnonzero(undecided), np.flatnonzero(undecided.take(node))
        at, row = node.take(inside), picks.take(inside)
        if attempt < GUESSES:
            drawn = rng.integers(rows.shape[1] if allowed is None else allowed.shape[1], size=len(waiting))
            columns[waiting] = drawn if allowed is None else allowed[tree[waiting], drawn]
        else:
            owner, feature = _varying(rows, row, at)
            if allowed is not None:
                trees = np.unique(tree[owner])
                permitted = (trees[:, None] * rows.shape[1] + allowed[trees]).ravel()
                kept = np.isin(tree[owner] * rows.shape[1] + feature, permitted)
                owner, feature = owner[kept], feature[kept]
            varied, first, count = np.unique(owner, return_index=True, return_counts=True)
            columns[varied] = feature[first + rng.integers(count)]
        values[inside] = read = _cells(rows, row, columns.take(at))
        low, high = extremes(at, read, nodes)
        undecided &= ~(low < high)
    return Split(values.reshape(level.node.shape), columns=columns)


def _cells(rows: Any, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    if isinstance(rows, np.ndarray) and rows.flags.c_contiguous:
        return rows.take(row * rows.shape[1] + column)
    return np.asarray(rows[row, column]).ravel()


def _varying(rows: Any, row: np.ndarray, node: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (node, feature) pair, sorted, for which the node's rows hold two different readings."""
    features = rows.shape[1]
    names, node, sizes = np.unique(node, return_inverse=True, return_counts=True)
    if isinstance(rows, np.ndarray):
        row, starts = row[np.argsort(node, kind="stable")], np.cumsum(sizes) - sizes
        step, varies = max(1, CHUNK_CELLS // len(row)), []
        for start in range(0, features, step):
            block = rows[row, start : start + step]
            varies.append(np.fmin.reduceat(block, starts) < np.fmax.reduceat(block, starts))
        owner, feature = np.nonzero(np.hstack(varies))
        return names[owner], feature
    stored = rows[row].tocoo()
    pairs, pair, counts = np.unique(
        node[stored.row] * features + stored.col, return_inverse=True, return_counts=True
    )
    low, high = extremes(pair, stored.data, len(pairs))
    has_zero = counts < sizes[pairs // features]
    pairs = pairs[np.where(has_zero, (low < 0) | (high > 0), low < high)]
    return names[pairs // features], pairs % features
