"""Our forests and other libraries' detectors, voting by rank."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags

from gpu_iforest.arrays import CHUNK_CELLS, dense, empty_rows, spaced
from gpu_iforest.detectors import Calibration, Detector, Settings
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.ensemble import COMBINE, Blend, Ranks, SavedEnsemble, combined
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.base import BaseDetector, BaseForest, estimator_for, seed_from
from gpu_iforest.estimators.coding import adopt_columns, credited, feature_names, reading_of
from gpu_iforest.estimators.frames import as_frame
from gpu_iforest.estimators.inputs import as_rows, unchanged_on_error
from gpu_iforest.estimators.members import Framing, Member
from gpu_iforest.forest import file
from gpu_iforest.growing.statistics import Statistics
from gpu_iforest.review import shares

HELD_OUT = 1 / 3  # of the rows set the ranks, up to `reference_rows`
FEWEST = 30  # with fewer rows, none can be spared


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
        with unchanged_on_error(self):
            return self._learn(X)

    def _learn(self, X: Any) -> Self:
        settings, rows = self._settings(), np.asarray(dense(as_rows(self, X, reset=True)), np.float64)
        rows = rows[~empty] if (empty := empty_rows(rows)).any() else rows
        if not len(rows):
            raise InputError("no row to fit to: every one has only missing values")
        rng = np.random.default_rng(settings.random_state)
        training, reference = _parted(rows, rng)
        frame, names = as_frame(X), feature_names(self)
        framing = None if frame is None or names is None else Framing(frame.implementation, names)
        members = [
            Member.fitted(each, training, framing, int(rng.integers(1 << 31))) for each in self._listed()
        ]
        raw_scores = [member.anomaly_scores(reference) for member in members]
        if blind := [one for one, odd in zip(members, raw_scores, strict=True) if np.isnan(odd).all()]:
            raise InputError(f"{type(blind[0].estimator).__name__} scores every row as NaN: leave it out")
        ranks = [Ranks.of(each) for each in raw_scores]
        scores = combined(list(map(Ranks.surprise, ranks, raw_scores)), self.combine)
        blend = Blend(settings, ranks, thresholds.held_out(scores), Statistics.of(spaced(rows, 2048)).usual)
        calibration = self._calibration(_Scoring(blend, members), rows, scores)
        return self._adopt(replace(blend, calibration=calibration), members)

    def _calibration(self, scoring: "_Scoring", rows: np.ndarray, unseen: np.ndarray) -> Calibration:
        if not isinstance(self.contamination, str):
            return thresholds.at_share(scoring.evaluate(rows), float(self.contamination))
        if not thresholds.AMPLE[0] <= len(rows) < 1 / thresholds.FALSE_ALARMS:
            return scoring.calibration
        threshold = thresholds.alerting_on_oddest(scoring.calibration.threshold, scoring.evaluate(rows))
        return thresholds.calibration(unseen[~np.isnan(unseen)], threshold, thresholds.FALSE_ALARMS)

    def _evaluate(self, X: Any, output: str, finish: Callable[[Any], Any] | None = None) -> np.ndarray:
        self._require_fitted()
        scores = self._scoring.evaluate(as_rows(self, X, reset=False))
        return scores if finish is None else finish(scores)

    def _explained(self, X: Any, by_view: bool) -> Any:
        self._require_fitted()
        return credited(self, shares.explain(cast(Detector, self._scoring), as_rows(self, X, reset=False)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `gpu_iforest.load`. Only an ensemble of this package's forests has one."""
        self._require_fitted()
        if outside := [each for each in self.detectors_ if not isinstance(each, BaseForest)]:
            raise InputError(f"a model file can't hold a {type(outside[0]).__name__}: pickle this ensemble")
        blend, names = self._scoring.blend, feature_names(self)
        blend = replace(blend, calibration=replace(blend.calibration, threshold=float(self.threshold_)))
        models = [each._current_model() for each in self.detectors_]
        file.write(SavedEnsemble(blend, models, names, reading_of(self)), path)

    def _listed(self) -> list[Any]:
        if not isinstance(self.detectors, list | tuple) or not self.detectors:
            raise InputError(f"detectors must be a list of at least one estimator; got {self.detectors!r}")
        return [each[-1] if isinstance(each, tuple) else each for each in self.detectors]

    def _settings(self) -> Settings:
        if self.combine not in COMBINE:
            raise InputError(f"combine must be one of {', '.join(COMBINE)}; got {self.combine!r}")
        seed, options = seed_from(self.random_state), {"combine": self.combine}
        return Settings("ensemble", contamination=self.contamination, random_state=seed, options=options)

    def _adopt(self, blend: Blend, members: list[Member]) -> Self:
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
    adopt_columns(ensemble, saved.names, saved.blend.usual.shape[1], saved.reading)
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
class _Scoring:
    """The members at work. It offers as much of a `Detector` as explanations need."""

    blend: Blend
    members: list[Member]

    features = property(lambda self: self.usual.shape[1])
    usual = property(lambda self: self.blend.usual)
    calibration = property(lambda self: self.blend.calibration)
    stand_ins = property(lambda self: self.usual[1])  # not every member takes NaN
    alone = property(lambda self: self)
    history, splits_readings, forest = 0, False, None
    require_rows, standalone, shares = Detector.require_rows, Detector.standalone, Detector.shares

    def evaluate(self, rows: Any, *_: Any) -> np.ndarray:
        scores, step = np.full(rows.shape[0], np.nan), max(1, CHUNK_CELLS // self.features)
        for start in range(0, len(scores), step):
            chunk = np.asarray(dense(rows[start : start + step]), np.float64)
            if (read := ~empty_rows(chunk)).any():
                raw_scores = [member.anomaly_scores(chunk[read]) for member in self.members]
                surprises = list(map(Ranks.surprise, self.blend.ranks, raw_scores))
                scores[start : start + step][read] = combined(
                    surprises, self.blend.settings.options["combine"]
                )
        return scores
