"""What an axis-parallel forest's training rows were like, estimated from its trees alone.

A leaf says that so many rows lay inside a box. Along one feature that is interval-censored data,
whose distribution Turnbull's self-consistency iteration estimates.
"""

import numpy as np

from gpu_iforest import backends
from gpu_iforest.forest import LEAF_ONE, Forest, Trees
from gpu_iforest.forest.score import half_power
from gpu_iforest.growing.statistics import USUAL

ITERATIONS = 100
BOX_CELLS = 1 << 20
SCORED_ROWS = 2048


class TrainingDistribution:
    """The cuts part each feature into bins, which are numbered through all the features in turn.

    values       (bins,) float64: a reading in each bin; NaN for a feature that is never cut
    first, last  (boxes, features): the bins spanned by leaves that were drawn in proportion to their size
    below        (bins + 1,): the estimated share of rows below each bin, plus the number of its feature
    """

    def __init__(self, forest: Forest) -> None:
        self.forest, trees, self.features = forest, forest.trees, forest.features
        self.rng = np.random.default_rng(0)
        boxes = int(np.clip(BOX_CELLS // self.features, 16, 1 << 15))
        columns, cuts, right = _paths(trees, boxes, self.rng)
        real = np.abs(cuts) < np.finfo(np.float32).max
        box, columns, cuts, right = np.nonzero(real)[1], columns[real], cuts[real], right[real]

        # Complex numbers sort by feature, then by cut. Each cut is the top of the bin of its number.
        tops, numbers = np.unique(columns + 1j * cuts, return_inverse=True)
        counts = np.bincount(tops.real.astype(int), minlength=self.features) + 1
        self.owner, starts = np.repeat(np.arange(self.features), counts), np.cumsum(counts) - counts
        upper = np.full(len(self.owner), np.nan)
        upper[np.arange(len(tops)) + tops.real.astype(int)] = tops.imag
        lower = np.roll(upper, 1)
        self.values = (np.fmin(lower, upper) + np.fmax(lower, upper)) / 2

        self.first, self.last = np.tile(starts, (boxes, 1)), np.tile(starts + counts - 1, (boxes, 1))
        np.maximum.at(self.first, (box[right], columns[right]), (numbers + columns + 1)[right])
        np.minimum.at(self.last, (box[~right], columns[~right]), (numbers + columns)[~right])
        self.below = np.r_[0, np.cumsum(self._shares(counts))]

    def usual(self) -> np.ndarray:
        """(3, features), as `Detector.usual`."""
        return self._at(np.add.outer(USUAL, np.arange(self.features)))

    def scores(self) -> np.ndarray:
        """(rows,) scores like the training rows'.

        Rows drawn from boxes lose their correlations, which shortens their paths. The leaves' sizes
        give the true mean path, so the paths are stretched to it.
        """
        forest, trees = self.forest, self.forest.trees
        paths = backends.score_rows(forest, self._rows(), "path", "numpy")
        mean = np.average(trees.leaves, weights=trees.sizes.astype(np.float64)) / LEAF_ONE
        return half_power(paths * (mean / paths.mean()) / forest.normaliser)

    def _rows(self) -> np.ndarray:
        """(rows, features) float64, each drawn from inside a leaf's box."""
        low, high = self.below[self.first[:SCORED_ROWS]], self.below[self.last[:SCORED_ROWS] + 1]
        return np.nan_to_num(self._at(low + (high - low) * self.rng.random(low.shape)))

    def _at(self, ranks: np.ndarray) -> np.ndarray:
        return self.values[np.clip(self.below.searchsorted(ranks) - 1, 0, len(self.values) - 1)]

    def _shares(self, counts: np.ndarray) -> np.ndarray:
        """Each bin's share of its feature: every box spreads its rows over its bins, as they stand so far."""
        bins, spans = len(self.owner), self.last - self.first + 1
        telling = (spans > 0) & (spans < counts)  # a missing value can reach a leaf that no number can
        intervals, rows = np.unique(self.first[telling] * bins + self.last[telling], return_counts=True)
        (first, last), shares = np.divmod(intervals, bins), 1 / counts[self.owner]
        for _ in range(ITERATIONS):
            below = np.r_[0, np.cumsum(shares)]
            density = rows / np.maximum(below[last + 1] - below[first], 1e-9)
            steps = np.bincount(first, density, bins + 1) - np.bincount(last + 1, density, bins + 1)
            shares = shares * np.maximum(np.cumsum(steps)[:-1], 1e-3)
            shares /= np.bincount(self.owner, shares)[self.owner]
        return shares


def _paths(trees: Trees, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns, cuts and right turns above `count` leaves drawn by size: each (depth, count)."""
    filled = np.flatnonzero(trees.sizes)
    sizes = trees.sizes.ravel()[filled]
    tree, leaf = np.divmod(rng.choice(filled, count, p=sizes / sizes.sum()), 1 << trees.depth)
    nodes = (leaf + (1 << trees.depth)) >> np.arange(trees.depth)[:, None]
    columns = np.asarray(trees.columns)[tree, nodes >> 1]
    return columns, trees.cuts[tree, nodes >> 1].astype(np.float64), nodes & 1 == 1
