"""The steps from training rows to a detector, which every kind of forest shares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import dense, empty_rows, spaced
from gpu_iforest.backends import Output
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Calibration, Detector, score_any_rows
from gpu_iforest.detectors.labels import ANOMALY, as_labels, labelled_rows, revalued, unlike_anomalies
from gpu_iforest.detectors.settings import Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.forest import Forest, Limits
from gpu_iforest.forest.trees import check_size
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.sampling import Labelled, Sampler, Subsamples
from gpu_iforest.growing.statistics import Statistics

PREVIEW_ROWS = 256  # scored beside a threshold that was given, to show what it flags


@dataclass
class Fit:
    """One fit. Each kind of forest is a subclass, which defines `grow` or, to take other steps, `run`.

    weights    each row's chance of being drawn, relative to the others
    labels     each row's: -1 for a known anomaly, 1 for a known normal row and 0 for unknown
    labelled   in place of `labels`, the labelled rows themselves; `rows` then lacks the anomalies
    names      the features' names, for warnings
    threshold  used as it is in place of an automatic one
    skip       starts the random numbers elsewhere, for adding trees to a forest of the same seed
    quiet      gives no warning about the rows, where an earlier fit has
    starts     for a kind that takes consecutive rows, the sorted row numbers that follow a gap in time
    rng        the random numbers that all the steps share; by default those of the seed and `skip`
    """

    rows: Any
    settings: Settings
    weights: np.ndarray | None = None
    names: Sequence[str] | None = None
    threshold: float | None = None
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
    takes_labels: ClassVar[bool] = False
    consecutive: ClassVar[bool] = False  # whether the training rows must follow one another in time
    finds_levels: ClassVar[bool] = False  # whether each sensor's operating levels get limits of their own

    def __post_init__(self) -> None:
        settings, shape = self.settings, self.rows.shape
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"fitting needs at least one row and one feature; got shape {shape}")
        self.rng = self.rng or np.random.Generator(np.random.PCG64(settings.random_state).jumped(self.skip))
        if self.labels is not None:
            self._take_labels()
        self.sampler = Sampler(shape[0], self.weights)
        self.samples = settings.samples(shape[0])
        check_size(settings.n_estimators, self.samples)

    def run(self) -> Detector:
        """Draw each tree's rows, measure them, grow the trees, and set the threshold."""
        sample = self.draw(self.settings.n_estimators)
        stats = self.statistics(sample)
        return self.calibrated(self.grown(sample, stats), sample, stats)

    def forest(self) -> Forest:
        """The same without a threshold, for forests that are part of something larger."""
        sample = self.draw(self.settings.n_estimators)
        return self.grown(sample, self.statistics(sample))

    def grow(self, sample: Subsamples, stats: Statistics) -> Forest:
        """The kind's split rule at work."""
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
    def stretch_rows(cls, features: int) -> int:
        """How many rows it also needs as `stretches` of consecutive rows; 0 for none."""
        return 0

    @classmethod
    def fit_sample(
        cls, sample: np.ndarray, settings: Settings, features: int, seen: int, **how: Any
    ) -> Detector:
        """Fit to an even, ordered `sample` of `seen` rows of `features` readings."""
        return cls(sample, settings, **how).run()

    @classmethod
    def describe(cls, settings: Settings) -> list[str]:
        """What a job's summary should say of the kind's options."""
        return []

    @classmethod
    def enough_rows(cls, detector: Detector) -> tuple[int, str]:
        """How many reference rows an automatic threshold needs, and for what."""
        return round(1 / thresholds.FALSE_ALARMS), "its threshold"

    def _take_labels(self) -> None:
        """Set the labelled rows aside. Known anomalies are then never drawn, for a tree or the threshold."""
        self.labels = as_labels(self.labels, self.rows.shape[0])
        self.labelled = labelled_rows(self.rows, self.labels, self.weights)
        if ANOMALY in self.labels:
            self.weights = (self.labels != ANOMALY) * (1.0 if self.weights is None else self.weights)

    def draw(self, trees: int) -> Subsamples:
        """Each tree's rows. Only if empty ones turn up is the whole input read, to leave those out."""
        if self.sampler.available == 0:
            raise InputError("no row to fit to: every one has zero weight or only missing values")
        samples = min(self.samples, self.sampler.available)
        drawn = [self.sampler.draw(samples, self.rng, self.settings.bootstrap) for _ in range(trees)]
        sample = Subsamples.of(self.rows, np.stack(drawn))
        if not empty_rows(sample.rows).any():
            return sample
        usable = ~empty_rows(self.rows)
        self.sampler = Sampler(len(usable), usable * (1.0 if self.weights is None else self.weights))
        return self.draw(trees)

    def statistics(self, sample: Subsamples) -> Statistics:
        measured = spaced(sample.rows, self.measured_rows(sample.rows.shape[1]))
        return Statistics.of(measured, self.finds_levels)

    def grown(self, sample: Subsamples, stats: Statistics) -> Forest:
        """The kind's forest, with its splits and leaves steered by the labelled rows if there are any."""
        forest = self.grow(replace(sample, labelled=self.labelled), stats)
        if self.labelled is None:
            return forest
        return revalued(forest, sample.rows, self.labelled, partial(self.score, output="trees"))

    def calibrated(self, forest: Forest, sample: Subsamples, stats: Statistics, **fields: Any) -> Detector:
        """Set the threshold, and warn of what is odd in the rows. `fields` are the detector's other ones."""
        self.warn_of_oddities(forest, sample, stats)
        share = self.settings.contamination
        if not isinstance(share, str):
            scores = self.score(forest, self.rows)
            scores = scores if self.labels is None else scores[self.labels != ANOMALY]
            calibration = thresholds.at_share(scores, float(share))
        elif self.threshold is not None:
            preview = self.score(forest, sample.rows[sample.picks[:, -3:].ravel()[:PREVIEW_ROWS]])
            calibration = thresholds.calibration(preview, self.threshold)
        else:
            calibration = self._automatic(forest, self._reference(sample, stats))
        limits = self.limits(sample, stats)
        return self.detector_type(self.settings, forest, calibration, stats.usual, limits=limits, **fields)

    def warn_of_oddities(self, forest: Forest, sample: Subsamples, stats: Statistics) -> None:
        if self.quiet:
            return
        if not forest.trees.splits().any():
            message = "nothing varies in the training rows, so the trees can't rank any row"
            warnings.warn(message, DataWarning, stacklevel=8)
        if forest.envelope is not None or (self.settings.contamination == "auto" and self.threshold is None):
            self._warn_of_sentinels(sample, stats)

    def limits(self, sample: Subsamples, stats: Statistics) -> Limits:
        """The measured limits, widened for the other rows that the trees saw, and for known normal ones."""
        limits = stats.limits
        if isinstance(sample.rows, np.ndarray) and len(sample.rows) > limits.rows:
            limits = limits.including(spaced(sample.rows, thorough_rows(limits.features)))
        if self.labelled is not None:
            limits = limits.including(self.labelled.normal)
        return replace(limits, rows=self.rows.shape[0], fitted=date.today().isoformat())

    def _automatic(self, forest: Forest, reference: np.ndarray) -> Calibration:
        readings = self.detector_type.splits_readings
        score = partial(thresholds.with_gaps_drawn, self.score) if readings else self.score
        if self.labelled is None or not len(self.labelled.anomalies):
            return thresholds.automatic(forest, reference, score, self._regrow)
        scores = self.score(forest, reference)
        healthy = reference[unlike_anomalies(scores, self.score(forest, self.labelled.anomalies))]
        found = thresholds.automatic(forest, healthy, score, self._regrow)
        return thresholds.calibration(scores, found.threshold, found.expected)

    def score(self, forest: Forest, rows: Any, output: Output = "score") -> np.ndarray:
        return dense(score_any_rows(forest, rows, output, self.backend, self.threads))

    def _reference(self, sample: Subsamples, stats: Statistics) -> np.ndarray:
        """A bounded, ordered sample of the rows that are neither empty nor hold a sentinel."""
        count = min(thresholds.reference_rows(self.rows.shape[1]), self.sampler.available)
        rows = dense(Subsamples.of(self.rows, self.sampler.draw(count, self.rng)[None]).rows)
        sentinels = stats.sentinels(rows)
        if sentinels.any():
            # Among many sensors nearly every row may hold one. Making it a gap keeps the rest of the row.
            rows = np.where(sentinels, np.nan, rows)
        rows = rows[~empty_rows(rows)]
        return rows if len(rows) else dense(sample.rows[:count])

    def _regrow(self, rows: np.ndarray) -> Forest:
        """A forest like the main one, on part of the reference rows."""
        trees, samples = min(self.settings.n_estimators, 100), min(self.samples, len(rows))
        settings = replace(self.settings, n_estimators=trees, max_samples=samples)
        return replace(self, rows=rows, settings=settings, weights=None, labels=None).forest()

    def _warn_of_sentinels(self, sample: Subsamples, stats: Statistics) -> None:
        if not stats.has_sentinels:
            return
        rows = dense(spaced(sample.rows, self.measured_rows(self.rows.shape[1])))
        sentinels, found = stats.sentinels(rows), []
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
            warnings.warn(message + "; ".join(found) + advice, DataWarning, stacklevel=9)
