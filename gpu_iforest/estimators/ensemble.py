"""Our forests and other libraries' detectors, voting by rank."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self, cast

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags

from gpu_iforest.arrays import dense, empty_rows, spaced
from gpu_iforest.detectors import Detector, Settings
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import as_floats, require_choice
from gpu_iforest.detectors.ensemble import COMBINE, Blend, Ranks, SavedEnsemble, combined
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.estimators.base import BaseDetector, BaseForest, estimator_for, seed_from
from gpu_iforest.estimators.frames import as_frame
from gpu_iforest.estimators.series import SeriesForest
from gpu_iforest.forest.record import write_record
from gpu_iforest.growing.statistics import Statistics
from gpu_iforest.review import shares

HELD_OUT = 1 / 3  # of the rows set the ranks, up to `reference_rows`
FEWEST = 30  # with fewer rows, none can be spared
PROBE_ROWS = 8


@dataclass(repr=False, eq=False)
class DetectorEnsemble(BaseDetector):
    """Combines detectors by each one's rank among its own scores for reference rows.

    Their scales and signs don't matter, and a row's score doesn't depend on its batch. The reference
    rows are held out of the members' fit, as most detectors score rows that they have seen too low.

    Parameters
    ----------
    detectors : list of estimators, or of (name, estimator)
        Forests of this package, and detectors or pipelines from scikit-learn or PyOD. Copies are
        fitted. To use one as it is, wrap it in `sklearn.frozen.FrozenEstimator`.
    combine : {"mean", "max"}, default="mean"
        Take the members' mean surprise at a row, or the greatest.
    contamination : "auto" or float, default="auto"
        "auto" aims at 0.1% false alarms on new healthy rows. A number flags that share of the training rows.
    random_state : int, RandomState, Generator or None, default=None
        Picks the reference rows, and seeds the members that have no seed.

    References
    ----------
    Kriegel, Kröger, Schubert and Zimek, "Interpreting and Unifying Outlier Scores", SDM, 2011, on why
    scores must be put on one scale before they are combined.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.neighbors import LocalOutlierFactor
    >>> from gpu_iforest import DetectorEnsemble, RobustIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = DetectorEnsemble([RobustIsolationForest(), LocalOutlierFactor()], random_state=0)
    >>> model.fit(X).predict([[0, 0], [9, -9]])
    array([ 1, -1])
    """

    detectors: Sequence[Any]
    _: KW_ONLY
    combine: str = "mean"
    contamination: float | str = "auto"
    random_state: Any = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the members on X, (rows, features), and fix their ranks and the threshold. `y` is ignored."""
        with self._unchanged_on_error():
            return self._learn(X)

    def _learn(self, X: Any) -> Self:
        settings, rows = self._settings(), np.asarray(dense(self._rows(X, reset=True)), np.float64)
        rows = rows[~empty] if (empty := empty_rows(rows)).any() else rows
        if not len(rows):
            raise InputError("no row to fit to: every one has only missing values")
        rng = np.random.default_rng(settings.random_state)
        training, reference = _parted(rows, rng)
        frame, framing = as_frame(X), None
        if frame is not None and self._names:
            framing = partial(nw.from_numpy, schema=self._names, backend=frame.implementation)
        members = [_fitted(each, training, framing, int(rng.integers(1 << 31))) for each in self._listed()]
        raw_scores = [member.anomaly_scores(reference) for member in members]
        if blind := [one for one, odd in zip(members, raw_scores, strict=True) if np.isnan(odd).all()]:
            raise InputError(f"{type(blind[0].estimator).__name__} scores every row as NaN: leave it out")
        ranks = [Ranks.of(each) for each in raw_scores]
        scores = combined(list(map(Ranks.surprise, ranks, raw_scores)), self.combine)
        blend = Blend(settings, ranks, thresholds.held_out(scores), Statistics.of(spaced(rows, 2048)).usual)
        self._adopt(blend, members)
        if not isinstance(self.contamination, str):
            calibration = thresholds.at_share(self._scoring.evaluate(rows), self.contamination)
            self._adopt(replace(blend, calibration=calibration), members)
        elif thresholds.AMPLE[0] <= len(rows) < 1 / thresholds.FALSE_ALARMS:
            self.threshold_ = thresholds.alerting_on_oddest(self.threshold_, self._scoring.evaluate(rows))
        return self

    def _evaluate(self, X: Any, output: str) -> np.ndarray:
        return self._scoring.evaluate(self._rows(X))

    def _shares(self, X: Any) -> Any:
        return shares.explain(cast(Detector, self._scoring), self._rows(X))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `gpu_iforest.load`. Only an ensemble of this package's forests has one."""
        self._require_fitted()
        if outside := [each for each in self.detectors_ if not isinstance(each, BaseForest)]:
            raise InputError(f"a model file can't hold a {type(outside[0]).__name__}: pickle this ensemble")
        blend, names = self._scoring.blend, self._names
        blend = replace(blend, calibration=replace(blend.calibration, threshold=float(self.threshold_)))
        models = [each._current_model() for each in self.detectors_]
        write_record(SavedEnsemble(blend, models, names, self._reading), path)

    def _listed(self) -> list[Any]:
        if not isinstance(self.detectors, list | tuple) or not self.detectors:
            raise InputError(f"detectors must be a list of at least one estimator; got {self.detectors!r}")
        return [each[-1] if isinstance(each, tuple) else each for each in self.detectors]

    def _settings(self) -> Settings:
        require_choice("combine", self.combine, COMBINE)
        seed, options = seed_from(self.random_state), {"combine": self.combine}
        return Settings("ensemble", contamination=self.contamination, random_state=seed, options=options)

    def _adopt(self, blend: Blend, members: list["Member"]) -> Self:
        self._scoring, self.detectors_ = _Scoring(blend, members), [member.estimator for member in members]
        self.threshold_ = blend.calibration.threshold
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tagged = [each for each in self._listed() if isinstance(each, BaseEstimator)]
        tags.input_tags.allow_nan = all(get_tags(each).input_tags.allow_nan for each in tagged)
        return tags


def ensemble_for(saved: SavedEnsemble, backend: str) -> DetectorEnsemble:
    """The fitted estimator for what `DetectorEnsemble.save` wrote."""
    forests, settings = [estimator_for(model, backend) for model in saved.members], saved.blend.settings
    shared: dict[str, Any] = {"contamination": settings.contamination, "random_state": settings.random_state}
    ensemble = DetectorEnsemble(forests, combine=settings.options["combine"], **shared)
    ensemble._adopt_columns(saved.names, saved.blend.usual.shape[1], saved.reading)
    return ensemble._adopt(saved.blend, [Member(forest) for forest in forests])


def _parted(rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows that the members are fitted to, and the reference rows."""
    if len(rows) < FEWEST:
        return rows, rows
    count = min(int(HELD_OUT * len(rows)), thresholds.reference_rows(rows.shape[1]))
    held = np.zeros(len(rows), bool)
    held[rng.choice(len(rows), count, replace=False)] = True
    return rows[~held], rows[held]


@dataclass(frozen=True)
class Member:
    """Any detector, giving scores that are higher for odder.

    framing     makes a frame like the one that the ensemble was fitted to, as a pipeline may pick by name
    row_by_row  whether its score for a row depends on the rest of the batch
    """

    estimator: Any
    framing: Callable[[np.ndarray], Any] | None = None
    row_by_row: bool = False

    def given(self, rows: np.ndarray) -> Any:
        return rows if self.framing is None else self.framing(rows).to_native()

    def anomaly_scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) float64, higher for odder, for at least one row."""
        batches = np.split(rows, len(rows)) if self.row_by_row else [rows]
        return np.concatenate([np.ravel(self._scores(self.given(batch))) for batch in batches], dtype=float)

    def _scores(self, X: Any) -> Any:
        estimator, last = self.estimator, _innermost(self.estimator)
        if hasattr(last, "decision_scores_"):  # a PyOD detector: its sign is the opposite of scikit-learn's
            return estimator.decision_function(X)
        for method in ("score_samples", "decision_function"):
            if hasattr(estimator, method):
                return np.negative(getattr(estimator, method)(X))
        raise InputError(
            f"{type(last).__name__} can't score new rows: detectors need score_samples or decision_function"
        )


def _fitted(detector: Any, rows: np.ndarray, framing: Any, seed: int) -> Member:
    """Fit a copy. Where it has no seed of its own, it gets `seed`."""
    if not hasattr(detector, "fit") or isinstance(detector, type):
        raise InputError(f"detectors must be estimators, such as LocalOutlierFactor(); got {detector!r}")
    if isinstance(inner := _innermost(detector), SeriesForest):
        raise InputError(f"an ensemble judges each row alone, so use a {type(inner).__name__} beside it")
    estimator = clone(detector, safe=False)
    for name, value in (estimator.get_params() if hasattr(estimator, "get_params") else {}).items():
        # LocalOutlierFactor scores new rows only if it is told that there will be some.
        if change := {"random_state": (None, seed), "novelty": (False, True)}.get(name.split("__")[-1]):
            estimator = estimator.set_params(**{name: change[1]}) if value is change[0] else estimator
    if isinstance(estimator, BaseForest):
        return Member(estimator.fit(rows))
    frozen = isinstance(estimator, FrozenEstimator)
    member = Member(estimator, None if frozen and not hasattr(estimator, "feature_names_in_") else framing)
    if not frozen:
        estimator.fit(member.given(rows))
    singly = replace(member, row_by_row=True)
    together, apart = (each.anomaly_scores(rows[:PROBE_ROWS]) for each in (member, singly))
    noise = 1e-5 * np.abs(together[np.isfinite(together)]).max(initial=0)  # from float32 sums
    if np.allclose(apart, together, rtol=0, atol=noise, equal_nan=True):
        return member
    message = "scores a row differently in different batches, so it is given one row at a time, which is slow"
    warnings.warn(f"{type(estimator).__name__} {message}", DataWarning, stacklevel=4)
    return singly


def _innermost(estimator: Any) -> Any:
    """The detector itself, out of any pipeline or freezing."""
    while isinstance(estimator, Pipeline | FrozenEstimator):
        estimator = estimator[-1] if isinstance(estimator, Pipeline) else estimator.estimator
    return estimator


@dataclass(frozen=True)
class _Scoring:
    """The members at work. It offers as much of a `Detector` as explanations need."""

    blend: Blend
    members: list[Member]

    features = property(lambda self: self.usual.shape[1])
    usual = property(lambda self: self.blend.usual)
    calibration = property(lambda self: self.blend.calibration)
    stand_ins = property(lambda self: self.usual[1])  # not every member takes NaN
    history, splits_readings, forest = 0, False, None
    require_rows, standalone, shares = Detector.require_rows, Detector.standalone, Detector.shares

    def evaluate(self, rows: Any, *_: Any) -> np.ndarray:
        return as_floats(self._scores, rows)

    def _scores(self, rows: np.ndarray, _: Any) -> np.ndarray:
        scores, read = np.full(len(rows), np.nan), ~empty_rows(rows)
        if read.any():
            raw_scores = [member.anomaly_scores(rows[read].astype(np.float64)) for member in self.members]
            surprises = list(map(Ranks.surprise, self.blend.ranks, raw_scores))
            scores[read] = combined(surprises, self.blend.settings.options["combine"])
        return scores
