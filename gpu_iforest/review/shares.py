"""Each feature's share in shortening a row's paths, found by hiding readings and scoring again.

Every probe goes through `Detector.evaluate`, so every kind of forest explains alike.

A reading's effect is the change in the log of the path length when it is hidden. Two faulty sensors would
mask each other, so there are two passes. First each reading is scored alone, to find the glaring ones.
Then, with those hidden, each of them is put back in turn, and each of the others is hidden in turn.

A missing reading has no share. A row costs one to three scorings for each feature, so the time grows with
the square of the width. Shares show only what the forest sees: a standard forest scores a reading far
beyond the data like one at its edge.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.backends import placed_like, score_altered
from gpu_iforest.detectors import Detector
from gpu_iforest.forest import Forest, Relations
from gpu_iforest.forest.columns import bounded
from gpu_iforest.pieces import overlapping

CHUNK_CELLS = 1 << 16  # of the rows explained at once
# A reading is glaring if, alone, it scores above the RARE quantile of the reference; or above the ODD one, if
# it also causes a WEIGHTY share of the row's shortening. The bar is high because glaring readings are hidden:
# with every reading that a heavy load raises hidden, a broken relation between them could not be seen.
RARE, ODD, WEIGHTY = 0.995, 0.75, 0.2
GRID = 64  # steps across a usual range
ALONE_WEIGHT = 0.25  # more would rank several faults better, and broken correlations worse


def explain(
    detector: Detector,
    rows: Any,
    backend: str = "auto",
    threads: int | None = None,
    by_view: bool = False,
    starts: Any = None,
) -> Any:
    """(rows, features) float64 shares, non-negative and summing to 1, for NumPy, CuPy or CSR rows.

    A missing reading has no share. Where no reading shortens the paths, all share evenly.
    `by_view` gives (rows, views, features), for the detector's `views`. `starts` are as for its `evaluate`.
    """
    detector.require_rows(rows)
    views = [len(detector.views) or 1] if by_view else []  # An ensemble has none.
    shares = np.empty((rows.shape[0], *views, detector.features))
    step = max(1, 4 * detector.history, CHUNK_CELLS // detector.features)
    for start in range(0, rows.shape[0], step):
        span, within = overlapping(start, step, detector.history, starts)
        series = dense(rows[span])
        standalone = detector.standalone(series, np.arange(start - span.start, len(series)), within)
        shares[start : start + step] = explain_standalone(detector, standalone, backend, threads, by_view)
    return placed_like(rows, shares)


def explain_standalone(
    detector: Detector,
    rows: np.ndarray,
    backend: str = "auto",
    threads: int | None = None,
    by_view: bool = False,
) -> np.ndarray:
    """The same for rows from `Detector.standalone`, which need not be consecutive."""
    parts = detector.shares(rows, lambda alone, some: _Probe(alone, backend, threads).shares(some))
    return parts if by_view else parts.sum(axis=1)


def leaders(shares: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` leading features and their shares, largest first: both (rows, count)."""
    order = np.argsort(-shares, axis=1, kind="stable")[:, :count]
    return order, np.take_along_axis(shares, order, axis=1)


def expected(forest: Forest, rows: np.ndarray) -> np.ndarray:
    """(rows, features): each reading as the rest of its row predicts it, by an oblique forest's relations."""
    scaling, relations = forest.scaling, cast(Relations, forest.relations)
    known = relations.by_block(relations.filled(bounded(scaling.apply(rows))))
    pull = np.repeat(relations.target[..., None], len(rows), axis=2)
    for member in range(known.shape[1]):  # not BLAS, whose sums vary with the batch
        pull -= relations.precision[:, :, member, None] * known[:, None, member]
    values = np.empty((forest.features + 1, len(rows)))
    values[relations.members] = known + pull / np.einsum("bii->bi", relations.precision)[..., None]
    return values[:-1].T / scaling.scale + scaling.center


def _normalised(effects: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    even = ~gaps | gaps.all(axis=1, keepdims=True)
    weights = np.where(effects.any(axis=1, keepdims=True), effects, even)
    return weights / weights.sum(axis=1, keepdims=True)


def _log_path(scores: Any) -> np.ndarray:
    """The log of the path length, but for a constant. In logs the envelope's divisor adds to the trees."""
    return np.log(-np.log(np.clip(scores, 2.0**-1000, 1 - 2.0**-53)))


@dataclass(frozen=True)
class _Probe:
    detector: Detector
    backend: str
    threads: int | None

    def shares(self, rows: np.ndarray) -> np.ndarray:
        found, step = np.empty(rows.shape), max(1, CHUNK_CELLS // rows.shape[1])
        for start in range(0, len(rows), step):
            readings = np.array(rows[start : start + step], np.float64, order="C")
            found[start : start + step] = _normalised(self.effects(readings), np.isnan(readings))
        return found

    def effects(self, rows: np.ndarray) -> np.ndarray:
        """(rows, features): how much each reading shortens the log path, alone plus among the others.

        Alone it can't show a broken correlation. Among the others it would be masked by a second
        fault, so the readings that are glaring alone are hidden while the rest are weighed.
        """
        hidden, usual = self.detector.stand_ins, self.detector.usual[1]
        row, feature = np.nonzero(~np.isnan(rows) & (rows != hidden))
        readings = rows[row, feature]

        involved, place = np.unique(feature, return_inverse=True)
        by_itself = self._coarsely_alone(feature, readings)
        at_rest = self._alone(involved, usual[involved])[place]
        alone = np.nan_to_num(at_rest - by_itself)

        typical, odd, rare = _log_path(np.quantile(self.detector.calibration.scores, [0.5, ODD, RARE]))
        weighty = alone > WEIGHTY * (typical - self._scored(rows)[row])
        glaring = (by_itself < np.where(weighty, odd, rare)) & (alone > 0)
        calm = rows.copy()
        calm[row[glaring], feature[glaring]] = hidden[feature[glaring]]
        change = self._altered(calm, row, feature, np.where(glaring, readings, hidden[feature]))
        change -= self._scored(calm)[row]
        among = np.where(np.isnan(change), alone, np.where(glaring, -change, change))  # NaN: no others
        if self._misses_pairs:
            surprise = readings - expected(self.detector.forest, calm)[row, feature]
            among += np.nan_to_num(at_rest - self._coarsely_alone(feature, usual[feature] + surprise))

        effects = np.zeros(rows.shape)
        effects[row, feature] = np.maximum(among + ALONE_WEIGHT * alone, 0)
        return effects

    @property
    def _misses_pairs(self) -> bool:
        """Whether only trees judge a filled gap, with no envelope.

        Hiding one of a broken pair then moves it to its partner's side, as far from the centre as it
        was, and changes little. So the part of each reading that the others don't predict is scored too.
        """
        detector = self.detector
        oblique = detector.splits_readings and detector.forest.relations is not None
        return oblique and detector.forest.envelope is None

    def _alone(self, feature: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each i, the log path of a row whose only reading is `values[i]`, of `feature[i]`."""
        return self._altered(self.detector.stand_ins[None], np.zeros_like(feature), feature, values)

    def _coarsely_alone(self, feature: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`_alone`, with usual readings rounded to a grid, so that most rows share their probes.

        Rounding is outwards, or it could put a healthy reading in the gap between a sensor's off and on.
        """
        low, _, high = self.detector.usual
        with np.errstate(all="ignore"):
            along = (values - low[feature]) / (high - low)[feature] * GRID
        inside, results = (along > 0) & (along < GRID), np.empty(len(values))
        results[~inside] = self._alone(feature[~inside], values[~inside])
        steps = np.where(along > GRID / 2, np.ceil(along), np.floor(along))[inside].astype(np.intp)
        points, place = np.unique(feature[inside] * (GRID + 1) + steps, return_inverse=True)
        which, step = np.divmod(points, GRID + 1)
        on_grid = low[which] * (1 - step / GRID) + high[which] * (step / GRID)
        results[inside] = self._alone(which, on_grid)[place]
        return results

    def _altered(
        self, rows: np.ndarray, row: np.ndarray, feature: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """For each i, the log path of `rows[row[i]]` once its `feature[i]` reads `values[i]`."""
        changes = row, feature, values
        return _log_path(score_altered(self._evaluated, self.backend, self.detector.forest, rows, changes))

    def _scored(self, rows: np.ndarray) -> np.ndarray:
        return _log_path(self._evaluated(rows, self.backend))

    def _evaluated(self, rows: Any, backend: str) -> Any:
        return self.detector.evaluate(rows, "score", backend, self.threads)
