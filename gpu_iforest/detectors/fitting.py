"""From training rows to a detector."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense, empty_rows, spaced
from gpu_iforest.backends import Output
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Calibration, Detector, evaluate
from gpu_iforest.detectors.labels import ANOMALY, as_labels, known_rows, revalued, unlike_anomalies
from gpu_iforest.detectors.methods import METHODS, Method, require_labelled
from gpu_iforest.detectors.settings import Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.forest import Forest, Limits
from gpu_iforest.forest.trees import check_size
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.sampling import Labelled, Sampler, Subsamples
from gpu_iforest.growing.statistics import Statistics

PREVIEW_ROWS = 256  # scored beside a threshold that was given, to show what it flags


def fit(rows: Any, settings: Settings | str = "robust", **how: Any) -> Detector:
    """Fit to (rows, features), dense or CSR. `how` is the other fields of `Fit`."""
    run = Fit(rows, Settings(settings) if isinstance(settings, str) else settings, **how)
    if run.method.fit is not None:
        return run.method.fit(run)
    sample = run.draw(run.settings.n_estimators)
    stats = run.method.stats(sample)
    return run.detector(run.grow(sample, stats), sample, stats)


@dataclass
class Fit:
    """The steps of a fit, which share one stream of random numbers.

    weights    each row's chance of being drawn, relative to the others
    labels     each row's: -1 for a known anomaly, 1 for a known normal row and 0 for unknown
    known      in place of `labels`, the labelled rows themselves; `rows` then lacks the anomalies
    names      the features' names, for warnings
    threshold  used as it is in place of an automatic one
    skip       starts the random numbers elsewhere, for adding trees to a forest of the same seed
    quiet      gives no warning about the rows, where an earlier fit has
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
    known: Labelled | None = None

    def __post_init__(self) -> None:
        settings, shape = self.settings, self.rows.shape
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"fitting needs at least one row and one feature; got shape {shape}")
        if settings.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}; got {settings.method!r}")
        self.method: Method = METHODS[settings.method]
        if unknown := sorted(settings.options.keys() - self.method.options.keys()):
            takers = " or ".join(name for name, each in METHODS.items() if unknown[0] in each.options)
            only = f", only to the {takers} forest" if takers else ""
            raise InputError(f"{unknown[0]} does not apply to the {settings.method} forest{only}")
        self.rng = np.random.Generator(np.random.PCG64(settings.random_state).jumped(self.skip))
        if self.labels is not None or self.known is not None:
            require_labelled(settings.method)
        if self.labels is not None:
            self._take_labels()
        self.evaluate: Callable[..., Any] = evaluate  # a column map puts its own in place
        self.sampler = Sampler(shape[0], self.weights)
        self.samples = settings.samples(shape[0])
        check_size(settings.n_estimators, self.samples)

    def _take_labels(self) -> None:
        """Set the labelled rows aside. Known anomalies are then never drawn, for a tree or the threshold."""
        self.labels = as_labels(self.labels, self.rows.shape[0])
        self.known = known_rows(self.rows, self.labels, self.weights)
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

    def grow(self, sample: Subsamples, stats: Statistics) -> Forest:
        options = self.method.options | self.settings.options
        forest = self.method.grow(replace(sample, known=self.known), stats, self.rng, **options)
        if self.known is None:
            return forest
        return revalued(forest, sample.rows, self.known, partial(self._score, output="trees"))

    def detector(
        self, forest: Forest, sample: Subsamples, stats: Statistics, kind: Callable[..., Detector] = Detector
    ) -> Detector:
        """Set the forest's threshold, and warn of what is odd in the training rows."""
        if not self.quiet and not forest.trees.splits().any():
            message = "nothing varies in the training rows, so the trees can't rank any row"
            warnings.warn(message, DataWarning, stacklevel=6)
        share = self.settings.contamination
        if not self.quiet and (forest.envelope is not None or (share == "auto" and self.threshold is None)):
            self._name_sentinels(sample, stats)
        if not isinstance(share, str):
            scores = self._score(forest, self.rows)
            scores = scores if self.labels is None else scores[self.labels != ANOMALY]
            calibration = thresholds.at_share(scores, float(share))
        elif self.threshold is not None:
            preview = self._score(forest, sample.rows[sample.picks[:, -3:].ravel()[:PREVIEW_ROWS]])
            calibration = thresholds.calibration(preview, self.threshold)
        else:
            calibration = self._automatic(forest, self._reference(sample, stats))
        return kind(self.settings, forest, calibration, stats.usual, limits=self._limits(sample, stats))

    def _limits(self, sample: Subsamples, stats: Statistics) -> Limits:
        """The statistics', widened for the other rows that the trees saw, and for known normal ones."""
        limits = stats.limits
        if isinstance(sample.rows, np.ndarray) and len(sample.rows) > limits.rows:
            limits = limits.including(spaced(sample.rows, thorough_rows(limits.features)))
        if self.known is not None:
            limits = limits.including(self.known.normal)
        return replace(limits, rows=self.rows.shape[0], fitted=date.today().isoformat())

    def _automatic(self, forest: Forest, reference: np.ndarray) -> Calibration:
        mapped = self.evaluate is not evaluate  # then the forest's columns are not the readings
        score = self._score if mapped else partial(thresholds.as_if_whole, self._score)
        if self.known is None or not len(self.known.anomalies):
            return thresholds.automatic(forest, reference, score, self._regrow)
        scores = self._score(forest, reference)
        healthy = reference[unlike_anomalies(scores, self._score(forest, self.known.anomalies))]
        found = thresholds.automatic(forest, healthy, score, self._regrow)
        return thresholds.calibration(scores, found.threshold, found.expected)

    def _score(self, forest: Forest, rows: Any, output: Output = "score") -> np.ndarray:
        return dense(self.evaluate(forest, rows, output, self.backend, self.threads))

    def _reference(self, sample: Subsamples, stats: Statistics) -> np.ndarray:
        """A bounded, ordered sample of the rows that are neither empty nor hold a sentinel."""
        count = min(thresholds.reference_rows(self.rows.shape[1]), self.sampler.available)
        rows = dense(Subsamples.of(self.rows, self.sampler.draw(count, self.rng)[None]).rows)
        sentinels = stats.sentinels(rows)
        if sentinels.any():
            # Among many sensors nearly every row may hold one. As a gap it leaves the row of use.
            rows = np.where(sentinels, np.nan, rows)
        rows = rows[~empty_rows(rows)]
        return rows if len(rows) else dense(sample.rows[:count])

    def _regrow(self, rows: np.ndarray) -> Forest:
        """A forest like the main one, on part of the reference rows."""
        trees, samples = min(self.settings.n_estimators, 100), min(self.samples, len(rows))
        part = Fit(rows, replace(self.settings, n_estimators=trees, max_samples=samples))
        part.rng, part.known, part.method = self.rng, self.known, self.method
        sample = part.draw(trees)
        return part.grow(sample, self.method.stats(sample))

    def _name_sentinels(self, sample: Subsamples, stats: Statistics) -> None:
        rows = dense(spaced(sample.rows, self.method.survey_rows(self.rows.shape[1])))
        sentinels, found = stats.sentinels(rows), []
        if self.known is not None:
            for column in np.flatnonzero(sentinels.any(axis=0)):
                sentinels[:, column] &= ~np.isin(rows[:, column], self.known.normal[:, column])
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
            warnings.warn(message + "; ".join(found), DataWarning, stacklevel=7)
