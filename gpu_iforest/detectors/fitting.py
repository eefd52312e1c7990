"""The steps from training rows to a detector, which every kind of forest shares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import dense, empty_rows, spaced
from gpu_iforest.backends import Output
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Calibration, Detector, Settings
from gpu_iforest.detectors.labels import ANOMALY, as_labels, labelled_rows, revalued, unlike_anomalies
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.forest import Envelope, Forest, Limits
from gpu_iforest.forest.columns import bounded
from gpu_iforest.forest.forest import check_size
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.grower import Rule, grow
from gpu_iforest.growing.relations import completed
from gpu_iforest.growing.sampling import Labelled, Sampler, Subsamples, float_rows
from gpu_iforest.growing.space import Space
from gpu_iforest.growing.statistics import Statistics
from gpu_iforest.growing.steering import grow_steered

UNSET = thresholds.calibration(np.zeros(1), 0.0)  # for a draft, which only scores


@dataclass
class Fit:
    """One fit. Each kind of forest is a subclass, which defines `grow` or, to take other steps, `run`.

    weights    each row's chance of being drawn, relative to the others
    labels     each row's: -1 for a known anomaly, 1 for a known normal row and 0 for unknown
    labelled   in place of `labels`, the labelled rows themselves; `rows` then lacks the anomalies
    names      the features' names, for warnings
    skip       starts the random numbers elsewhere, for adding trees to a forest of the same seed
    quiet      gives no warning about the rows, where an earlier fit has
    starts     for a kind that takes consecutive rows, the sorted row numbers that follow a gap in time
    rng        the random numbers that all the steps share; by default those of the seed and `skip`
    """

    rows: Any
    settings: Settings
    weights: np.ndarray | None = None
    names: Sequence[str] | None = None
    backend: str = "auto"
    threads: int | None = None
    skip: int = 0
    labels: Any = None
    quiet: bool = False
    labelled: Labelled | None = None
    starts: np.ndarray | None = None
    rng: Any = None

    options: ClassVar[dict[str, Any]] = {}  # the kind's own, with their defaults
    detector_type: ClassVar[type[Detector]] = Detector
    remark: ClassVar[str] = ""  # for a job's summary, which fills in the `history` and the options
    takes_labels: ClassVar[bool] = False
    consecutive: ClassVar[bool] = False  # whether the training rows must follow one another in time
    takes_stretches: ClassVar[bool] = False  # whether a sample must come with `stretches` of such rows
    finds_levels: ClassVar[bool] = False  # whether each sensor's operating levels get limits of their own
    finds_sentinels: ClassVar[bool] = True
    aims_threshold: ClassVar[bool] = True  # whether "auto" sets the threshold from the rows

    def __post_init__(self) -> None:
        settings, shape = self.settings, self.rows.shape
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"fitting needs at least one row and one feature; got shape {shape}")
        self.rng = self.rng or np.random.Generator(np.random.PCG64(settings.random_state).jumped(self.skip))
        if self.labels is not None:
            self.labels = as_labels(self.labels, shape[0])
            self.labelled = labelled_rows(self.rows, self.labels, self.weights)
            if ANOMALY in self.labels:  # These are never drawn, for a tree or the threshold.
                self.weights = self._weights_where(self.labels != ANOMALY)
        self.sampler = Sampler(shape[0], self.weights)
        self.samples = settings.samples(shape[0])
        check_size(settings.n_estimators, self.samples)

    def run(self) -> Detector:
        """Grow the trees, warn of what is odd in the rows, and set the threshold."""
        forest, share = self.grow(), self.settings.contamination
        self.warn_of_oddities(forest)
        if isinstance(share, str):
            calibration = self.automatic(forest)
        else:
            calibration = thresholds.at_share(self.score(forest, self.rows), share, self.labels)
        return replace(self.draft(forest), calibration=calibration, limits=self.limits())

    def grow(self) -> Forest:
        """The kind's split rule at work on the `sample`."""
        raise NotImplementedError

    def option(self, name: str) -> Any:
        return self.settings.options.get(name, self.options[name])

    @staticmethod
    def measured_rows(features: int) -> int:
        """How many rows the statistics are taken from."""
        return int(np.clip((1 << 22) // features, 64, 2048))

    # A job can't hold all of its rows, so it asks the kind what to sample, and hands that back.

    @classmethod
    def sampled_map(cls, settings: Settings, features: int) -> Any:
        """The `ColumnMap` that a job samples through; None for plain rows. Refuses what can't be fitted."""
        return None

    @classmethod
    def fit_sample(
        cls, sample: np.ndarray, settings: Settings, features: int, seen: int, **how: Any
    ) -> Detector:
        """Fit to an even, ordered `sample` of `seen` rows of `features` readings."""
        return cls(sample, settings, **how).run()

    @classmethod
    def enough_rows(cls, detector: Detector) -> tuple[int, str]:
        """How many reference rows an automatic threshold needs, and for what."""
        return round(1 / thresholds.FALSE_ALARMS), "its threshold"

    @cached_property
    def sample(self) -> Subsamples:
        return self.draw(self.settings.n_estimators)

    @cached_property
    def stats(self) -> Statistics:
        return Statistics.of(self._measured(), self.finds_levels, self.finds_sentinels)

    def _measured(self) -> Any:
        return spaced(self.sample.rows, self.measured_rows(self.rows.shape[1]))

    def draw(self, trees: int) -> Subsamples:
        """Each tree's rows. Only if empty ones turn up is the whole input read, to leave those out."""
        if self.sampler.available == 0:
            raise InputError("no row to fit to: every one has zero weight or only missing values")
        samples = min(self.samples, self.sampler.available)
        drawn = [self.sampler.draw(samples, self.rng, self.settings.bootstrap) for _ in range(trees)]
        sample = Subsamples.of(self.rows, np.stack(drawn))
        if not empty_rows(sample.rows).any():
            return sample
        self.sampler = Sampler(self.rows.shape[0], self._weights_where(~empty_rows(self.rows)))
        return self.draw(trees)

    def _weights_where(self, wanted: np.ndarray) -> np.ndarray:
        return wanted * (1.0 if self.weights is None else self.weights)

    def oblique(self, rule: Rule, space: Space, envelope: Envelope | None = None) -> Forest:
        """What a `rule` grows in the sample's `space`. Labelled rows steer the splits and leaves."""
        picks = self.sample.picks
        if self.labelled is None:
            trees, normals = grow(rule, space, picks, self.rng)
        else:
            trees, normals = grow_steered(rule, space, picks, self.labelled, self.rng)
        forest = Forest(space.scaling, trees, picks.shape[1], normals, space.relations, envelope)
        return revalued(forest, self.sample.rows, self.labelled, self.score) if self.labelled else forest

    def draft(self, forest: Forest) -> Detector:
        """The detector of a forest, as yet without a threshold or limits."""
        return Detector(self.settings, forest, UNSET, self.stats.usual)

    def score(self, forest: Forest, rows: Any, output: Output = "score") -> np.ndarray:
        return dense(self.draft(forest).evaluate(rows, output, self.backend, self.threads))

    def score_as_whole(self, forest: Forest, rows: np.ndarray, output: Output = "score") -> np.ndarray:
        """A robust forest's results for `rows` with their gaps drawn, since rows with gaps score too low."""
        scores, gaps, scaling = self.score(forest, rows, output), np.isnan(rows), forest.scaling
        gaps[scores.argmax()] = False  # keep the top score, so that its row can still be an alert
        if forest.envelope is None or forest.relations is None or not gaps.any():
            return scores
        drawn = completed(forest.relations, bounded(scaling.apply(rows)), np.random.default_rng(2))
        with np.errstate(over="ignore"):
            return self.score(forest, np.where(gaps, drawn / scaling.scale + scaling.center, rows), output)

    def limits(self) -> Limits:
        """The measured limits, widened for the other rows that the trees saw, and for known normal ones."""
        limits, pool = self.stats.limits, self.sample.rows
        if isinstance(pool, np.ndarray) and len(pool) > limits.rows:
            limits = limits.including(spaced(pool, thorough_rows(limits.features)))
        if self.labelled is not None:
            limits = limits.including(self.labelled.normal)
        return replace(limits, rows=self.rows.shape[0], fitted=date.today().isoformat())

    def automatic(self, forest: Forest) -> Calibration:
        """Aim at FALSE_ALARMS, from a bounded sample of the rows that look healthy."""
        count = min(thresholds.reference_rows(self.rows.shape[1]), self.sampler.available)
        rows = dense(float_rows(self.rows, np.sort(self.sampler.draw(count, self.rng))))
        # Among many sensors nearly every row may hold a sentinel. Making it a gap keeps the rest of the row.
        rows = np.where(self.stats.sentinels(rows), np.nan, rows)
        rows = rows[read] if (read := ~empty_rows(rows)).any() else dense(self.sample.rows[:count])
        if self.labelled is None or not len(self.labelled.anomalies):
            return self._aimed(forest, rows)
        scores, known = self.score(forest, rows), self.score(forest, self.labelled.anomalies)
        found = self._aimed(forest, rows[unlike_anomalies(scores, known)])
        return thresholds.calibration(scores, found.threshold, found.expected)

    def _aimed(self, forest: Forest, rows: np.ndarray) -> Calibration:
        """A forest on few rows scores those rows lower than new ones, which would set the threshold too low.

        So each half of them is also scored by a forest grown on the other.
        """

        def unfenced(forest: Forest, rows: np.ndarray) -> np.ndarray:
            """Fences alert whatever the threshold, so they have no say in it."""
            envelope = forest.envelope and replace(forest.envelope, breach=1.0)
            return self.score_as_whole(replace(forest, envelope=envelope) if envelope else forest, rows)

        def crossed(*halves: np.ndarray) -> list[np.ndarray]:
            return [unfenced(self._regrown(seen), other) for seen, other in (halves, halves[::-1])]

        threshold = thresholds.rare_score(own := unfenced(forest, rows))
        if len(rows) >= thresholds.ample_rows(rows.shape[1]):
            threshold = thresholds.alerting_on_oddest(threshold, own)  # which matters under 1,000 rows
        elif len(rows) >= thresholds.FEWEST:
            unseen = crossed(*np.array_split(rows, 2))
            if max(map(np.median, unseen)) > threshold:  # the halves are different modes: interleave them
                unseen = crossed(rows[::2], rows[1::2])
            threshold = max(threshold, thresholds.extrapolated(np.concatenate(unseen)))
        threshold = min(threshold, thresholds.ceiling(forest))
        return thresholds.calibration(own, threshold, thresholds.FALSE_ALARMS)

    def _regrown(self, rows: np.ndarray) -> Forest:
        """A forest like the main one, on part of the reference rows."""
        trees, samples = min(self.settings.n_estimators, 100), min(self.samples, len(rows))
        settings = replace(self.settings, n_estimators=trees, max_samples=samples)
        return replace(self, rows=rows, settings=settings, weights=None, labels=None).grow()

    def warn_of_oddities(self, forest: Forest) -> None:
        if self.quiet:
            return
        if not forest.trees.splits().any():
            message = "nothing varies in the training rows, so the trees can't rank any row"
            warnings.warn(message, DataWarning, stacklevel=7)
        if forest.envelope is not None or (self.aims_threshold and self.settings.contamination == "auto"):
            self._warn_of_sentinels()

    def _warn_of_sentinels(self) -> None:
        rows = dense(self._measured())
        sentinels, found = self.stats.sentinels(rows), []
        if self.labelled is not None:
            for column in np.flatnonzero(sentinels.any(axis=0)):
                sentinels[:, column] &= ~np.isin(rows[:, column], self.labelled.normal[:, column])
        columns = np.flatnonzero(sentinels.any(axis=0))
        for column in columns[:8]:
            values = np.unique(rows[sentinels[:, column], column])
            listed = ", ".join(f"{value:g}" for value in values[:3]) + (", ..." if len(values) > 3 else "")
            name = f"feature {column}" if self.names is None else repr(str(self.names[column]))
            found.append(f"{listed} in {name} ({100 * sentinels[:, column].mean():.2g}% of rows)")
        if len(columns) > len(found):
            found.append(f"others in {len(columns) - len(found)} more features")
        if found:
            message = "sentinels, far from every other training reading, were not taken as normal: "
            advice = ". They will alert; --missing makes a gap of a code that is no fault"
            warnings.warn(message + "; ".join(found) + advice, DataWarning, stacklevel=8)
