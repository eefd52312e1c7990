"""The training rows as every oblique rule sees them: standardised, filled and rounded."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Limits, Normals, Relations, Scaling
from gpu_iforest.forest.columns import MAX_BLOCK, bounded, snapped
from gpu_iforest.forest.forest import depth_for
from gpu_iforest.forest.limits import STEPS
from gpu_iforest.growing.directions import picked
from gpu_iforest.growing.grower import Level, Split
from gpu_iforest.growing.levels import flags
from gpu_iforest.growing.relations import completed, fit_relations
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.statistics import Statistics

MAX_FEATURES = 16_384
NODE_ROWS = 64  # rows of a node that a normal is fitted to
PREDICTED = 4  # a sensor counts as predicted if the others cut its variance this many times
FINE = 0.25  # in spreads: a smaller step hardly changes a tree
OUTSIDE = 1 << 30  # in the sort key of a row that is not in the picked node
CHUNK_CELLS = 1 << 17


@dataclass(frozen=True)
class Space:
    """The pool's rows as an oblique forest will see them, each (pool, features) float32.

    gapped is standardised and bounded. filled has no gaps either, and is what the trees are grown on.
    """

    scaling: Scaling
    relations: Relations
    gapped: np.ndarray
    filled: np.ndarray

    @staticmethod
    def of(
        sample: Subsamples,
        stats: Statistics,
        robust: bool = False,
        block: int = MAX_BLOCK,
        scaling: Scaling | None = None,
    ) -> "Space":
        """`robust` makes gaps of sentinels, and draws every gap: expected values pile up at the centre."""
        count, features = sample.rows.shape
        if features > MAX_FEATURES:
            raise InputError(
                f"oblique forests take at most {MAX_FEATURES:,} features, and there are {features:,}: "
                "use the standard forest"
            )
        scaling = scaling or _scaling(sample, stats)
        gapped = np.empty((count, features), np.float32)
        for chunk in _chunks(gapped):
            raw = dense(sample.rows[chunk])
            gapped[chunk] = bounded(scaling.apply(raw))
            if robust:
                gapped[chunk][stats.sentinels(raw)] = np.nan
        relations = fit_relations(gapped, block)
        filled = gapped
        if robust:
            filled = completed(relations, gapped, np.random.default_rng(1))
        elif np.isnan(gapped).any():
            filled = np.concatenate([relations.filled(gapped[chunk]) for chunk in _chunks(gapped)])
        return Space(scaling, relations, gapped, filled)

    def holding(self, rows: np.ndarray) -> "Space":
        """The same for some other readings, as they would be scored."""
        gapped = bounded(self.scaling.apply(rows))
        return replace(self, gapped=gapped, filled=self.relations.filled(gapped))

    @cached_property
    def rows(self) -> np.ndarray:
        """`filled`, and snapped as well."""
        rows = np.empty_like(self.filled)
        for chunk in _chunks(rows):
            rows[chunk] = snapped(bounded(self.filled[chunk]))
        return rows

    def dithered(self, limits: Limits, rng: np.random.Generator) -> "Space":
        """With each reading spread over its sensor's resolution, so that trees don't isolate a last digit.

        A flag's two states never overlap. Flags stay sharp where most sensors are flags, and so does a
        sensor that the others predict, whose steps are real changes and not rounding.
        """
        steps = bounded(limits.resolution * self.scaling.scale).astype(np.float32)
        flag = flags(limits)
        steps *= np.where(flag, 2 * np.count_nonzero(flag) <= np.count_nonzero(steps), STEPS)
        if (steps > FINE).any():
            precision, predicted = self.relations.precision, np.empty(len(steps) + 1)
            predicted[self.relations.members] = np.einsum("bii,bii->bi", precision, np.linalg.inv(precision))
            steps[predicted[:-1] > PREDICTED] = 0
        coarse = np.flatnonzero(steps > FINE)
        if not len(coarse):
            return self
        filled = self.filled.copy()
        filled[:, coarse] += (rng.random((len(filled), len(coarse)), np.float32) - 0.5) * steps[coarse]
        return replace(self, filled=filled)

    def split(self, level: Level, normals: Normals, columns: np.ndarray | None = None) -> Split:
        """Project each row on its tree's normal or, given each node's place in `normals`, on its node's."""
        features = self.rows.shape[1]
        if columns is not None:
            own = columns.take(level.node)
            rows = self.rows.take(level.picks[..., None] * features + normals.features.take(own, axis=0))
            weights = normals.weights.astype(np.float32).take(own, axis=0)
            return Split(np.einsum("tsi,tsi->ts", rows, weights), normals, columns)
        if features <= 8 * normals.features.shape[1]:
            if "rows" not in level.kept:
                level.kept["rows"] = self.rows.take(level.picks, axis=0)
            rows, weights = level.kept["rows"], normals.dense(features)
        else:
            rows = self.rows.take(level.picks[..., None] * features + normals.features[:, None])
            weights = normals.weights.astype(np.float32)
        return Split((rows @ weights[..., None])[..., 0], normals)

    def node_rows(self, level: Level, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows of one node of each tree, picked in proportion to size among those that can split.

        Returns (trees, rows, features) and the (trees, rows) mask of real rows; the rest repeat the first.
        """
        node, tree = level.node, np.arange(len(level.node))
        if "prints" not in level.kept:
            level.kept["prints"] = self.fingerprints.take(level.picks)
        anyone, prints = np.zeros(len(level.sizes), np.intp), level.kept["prints"]
        anyone[node.ravel()] = np.arange(node.size)
        lots = rng.random(node.shape, np.float32)
        first = (lots * (prints != prints.take(anyone).take(node))).argmax(axis=1)
        chosen, slots = node[tree, first], 1 << depth_for(node.shape[1])
        # A key is a row's lot and then its place, since sorting is far quicker than argsort.
        keys = (lots * OUTSIDE).astype(np.int32) | (node != chosen[:, None]) * np.int32(OUTSIDE)
        # The picked row and one that differs from it come first, so that something varies.
        keys[tree, first], keys.ravel()[anyone[chosen]] = -2 * slots, -slots
        keys = np.sort(keys & -slots | np.arange(node.shape[1], dtype=np.int32))[:, :NODE_ROWS]
        real = keys < OUTSIDE
        picks = picked(level.picks, np.where(real, keys, keys[:, :1]) & slots - 1)
        return self.filled.take(picks.T, axis=0).swapaxes(0, 1), real  # so laid out, rows reduce quickly

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """(pool,) uint32, equal for equal rows and hardly ever otherwise."""
        odd = np.random.default_rng(0).integers(1 << 32, size=self.filled.shape[1], dtype=np.uint32) | 1
        bits = self.filled.view(np.uint32)
        return np.einsum("ij,j->i", bits ^ (bits >> 16), odd)


def _chunks(rows: np.ndarray) -> list[slice]:
    step = max(1, CHUNK_CELLS // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _scaling(sample: Subsamples, stats: Statistics) -> Scaling:
    """The statistics' scaling, after a look through the whole pool for features that seemed constant."""
    still, spread = np.flatnonzero(stats.spread == 0), stats.spread.copy()
    low, high = stats.limits.trusted
    for start in range(0, len(still), 64):
        chunk = still[start : start + 64]
        raw = dense(sample.rows[:, chunk])
        trusted = (raw >= low[chunk]) & (raw <= high[chunk])
        with np.errstate(over="ignore", invalid="ignore"):
            spread[chunk] = np.abs(raw - stats.usual[1, chunk]).sum(axis=0, where=trusted) / len(raw)
        # A feature never read has no unit. Later readings must not swamp the others when a row is snapped.
        spread[chunk[~trusted.any(axis=0)]] = np.inf
    return replace(stats, spread=np.nan_to_num(spread)).scaling()
