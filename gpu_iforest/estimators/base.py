"""What the estimators share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from gpu_iforest import backends, detectors, interchange
from gpu_iforest.arrays import dense, empty_rows
from gpu_iforest.detectors import METHODS, Detector, Model, Settings
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.estimators import lazy, tensors
from gpu_iforest.estimators.coding import adopt_columns, coding, credited, feature_names, model_of
from gpu_iforest.estimators.frames import as_frame, clocks_of, oldest_first
from gpu_iforest.estimators.inputs import as_row, as_rows, as_weights, unchanged_on_error
from gpu_iforest.pipeline.pace import Pace, gaps, steps_of
from gpu_iforest.review import importance, ranges, shares, tracing

SHARED = ("n_estimators", "max_samples", "contamination", "bootstrap")


class BaseDetector(OutlierMixin, BaseEstimator):
    """scikit-learn's signs, for a forest or an ensemble. It has `_evaluate`, `_explained` and `offset_`."""

    def anomaly_score(self, X: Any) -> Any:
        """(rows,) float64 from 0 to 1; higher is odder. NaN for a row with every value missing."""
        return self._evaluate(X, "score")

    def score_samples(self, X: Any) -> Any:
        """Minus `anomaly_score`, as in scikit-learn: lower is odder."""
        return self._evaluate(X, "score", partial(_margins, 0.0))

    def decision_function(self, X: Any) -> Any:
        """`score_samples` less `offset_`: negative for an alert."""
        return self._evaluate(X, "score", partial(_margins, self.threshold_))

    def predict(self, X: Any) -> Any:
        """-1 for an alert, and 1 otherwise."""
        return self._evaluate(X, "score", partial(_labels, self.threshold_))

    def explain(self, X: Any) -> Any:
        """(rows, features) float64: each feature's share in a row's score. A row sums to 1."""
        return self._explained(X, by_view=False)

    @property
    def threshold_(self) -> float:
        """A row is an alert when its `anomaly_score` is above this. It is minus `offset_`."""
        self._require_fitted()
        return -self.offset_

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        self.offset_ = -threshold

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "offset_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class BaseForest(BaseDetector):
    """A subclass names its `method`, and adds that kind's options as fields, which become its parameters."""

    method: ClassVar[str]
    classes: ClassVar[dict[str, type["BaseForest"]]] = {}
    n_estimators: int = 100
    max_samples: int | float | str = "auto"
    contamination: float | str = "auto"
    bootstrap: bool = False
    n_jobs: int | None = None
    random_state: Any = None
    backend: str = "auto"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "method" in vars(cls):
            BaseForest.classes.setdefault(cls.method, cls)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow the trees on X, (rows, features), and fix the alert threshold.

        `y` is ignored. `sample_weight` is each row's relative chance of being drawn for a tree.
        """
        return self._learn(X, sample_weight)

    def _learn(self, X: Any, sample_weight: Any, **how: Any) -> Self:
        with unchanged_on_error(self):
            settings, rows = self._settings(), as_rows(self, X, reset=not self._continues())
            backends.require(self.backend)
            how |= {"names": feature_names(self), "backend": self.backend, "threads": self._threads()}
            pace = None
            if METHODS[self.method].consecutive and (clocks := clocks_of(self, X)):
                from gpu_iforest.estimators.timed import in_time

                rows, pace = in_time(METHODS[self.method], rows, clocks, how)
            with tensors.reading(X, rows):
                detector = self._fit(rows, settings, weights=as_weights(sample_weight, rows.shape[0]), **how)
            return self._adopt(model_of(self, detector, pace))

    def path_length(self, X: Any, per_tree: bool = False) -> Any:
        """(rows,) mean path lengths, envelope included; or with `per_tree`, (rows, trees) without it."""
        return self._evaluate(X, "trees" if per_tree else "path")

    def _explained(self, X: Any, by_view: bool) -> Any:
        how = self.backend, self._threads(), by_view
        return self._over_rows(
            X, lambda rows, starts: credited(self, shares.explain(self.detector_, rows, *how, starts))
        )

    def _over_rows(self, X: Any, compute: Callable[[Any, Any], Any]) -> Any:
        """`compute(rows, starts)` for X. If it has a clock, its order and gaps count as in a job."""
        detector, schema = self.detector_, coding(self)
        clocks = clocks_of(self, X) if detector.history or schema else []
        plain = len(clocks) == 1 and clocks[0].dtype.kind in "Mm" and clocks[0].size
        stops = schema and schema.where
        if (clocks and (schema or not plain)) or (stops and as_frame(X) is not None):
            from gpu_iforest.estimators.timed import over_series

            return over_series(self, X, compute)  # It must be read as a file is.
        if not clocks:
            rows = as_rows(self, X, reset=False)
            with tensors.reading(X, rows):
                return compute(rows, _restarts(rows) if stops and detector.history else None)
        rows, (order, ticks) = as_rows(self, X, reset=False), oldest_first(clocks[0])
        pace = self.model_.references[0].pace if detector.views else None
        starts = gaps(steps_of(ticks), None if pace is None else Pace(*pace))[1:].nonzero()[0] + 1
        return compute(rows if order.step > 0 else dense(rows)[order], starts if len(starts) else None)[order]

    def trace(self, x: Any, tree: int | None = None) -> tracing.Trace:
        """The splits that the one row `x` passes in `tree`; by default, the tree of its shortest path."""
        return tracing.trace(self.detector_, as_row(self, x), tree, self.model_.names)

    @property
    def feature_importances_(self) -> np.ndarray:
        """(features,) float64, summing to 1: how much each feature does to isolate the training rows."""
        return credited(self, importance.importances(self.detector_))

    @property
    def limits_(self) -> dict[Any, dict[str, Any]]:
        """Each sensor's usual range, alert limits and levels, by its name or else its place.

        The keys are `usual`, `range`, `alert_limits`, `alert_between`, `levels` and `resolution`.
        """
        detector, names = self.detector_, getattr(self, "feature_names_in_", None)
        return ranges.sensor_limits(detector, range(self.n_features_in_) if names is None else list(names))

    @property
    def reference_(self) -> dict[str, Any]:
        """The reference's `rows` and `period`, and the date on which the forest was `fitted`."""
        return ranges.reference_facts(self.detector_, self.model_.references[0])

    @property
    def detector_(self) -> Detector:
        """The fitted forest and its calibration, free of scikit-learn."""
        self._require_fitted()
        return self.model_.detector

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `gpu_iforest.load` and the command line open on any machine."""
        self._current_model().save(path)

    def to_onnx(self, path: str | os.PathLike[str] | None = None, dtype: str = "float32") -> Any:
        """An `onnx.ModelProto` from readings of `dtype` to `anomaly_score` and `is_anomaly`.

        It is also written to `path`, if one is given.
        """
        return interchange.to_onnx(self._current_model(), path, dtype)

    def _current_model(self) -> Model:
        """The model, with the threshold that may have been set since."""
        detector = self.detector_.with_threshold(self.threshold_)
        return replace(self.model_, detectors={"": detector})

    def _continues(self) -> bool:
        """Whether `fit` adds to what is already fitted."""
        return False

    def _fit(self, rows: Any, settings: Settings, **how: Any) -> Detector:
        return detectors.fit(rows, settings, **how)

    def _settings(self) -> Settings:
        seed = seed_from(self.random_state)
        options = {name: getattr(self, name) for name in METHODS[self.method].options}
        shared = {name: getattr(self, name) for name in SHARED}
        return Settings(self.method, random_state=seed, options=options, **shared)

    def _threads(self) -> int | None:
        jobs = self.n_jobs
        if jobs is None:
            return None
        if not isinstance(jobs, Integral) or jobs == 0:
            raise InputError(f"n_jobs must be None or a whole number other than 0; got {jobs!r}")
        return int(jobs) if jobs > 0 else max(1, backends.cores() + 1 + int(jobs))

    def _evaluate(self, X: Any, output: backends.Output, finish: Callable[[Any], Any] | None = None) -> Any:
        """`finish` turns the results into what the caller returns, on their device or Dask worker."""
        detector = self.detector_
        if lazy.is_lazy(X):
            return lazy.lazily(self, X, output, finish)
        results = self._over_rows(
            X, lambda rows, starts: detector.evaluate(rows, output, self.backend, self._threads(), starts)
        )
        with tensors.reading(results, results):  # on their device; X has been read
            return results if finish is None else finish(results)

    def _adopt(self, model: Model) -> Self:
        self.model_ = model
        adopt_columns(self, model.names, model.features, model.reading)
        self.max_samples_ = model.detector.forest.samples
        self.threshold_ = model.detector.threshold
        return self


def seed_from(random_state: Any) -> Any:
    """A whole number as it is, or one drawn from any other `random_state`."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(1 << 32))
    if isinstance(random_state, Integral):
        return random_state
    return int(check_random_state(random_state).randint(1 << 32, dtype=np.int64))


def _restarts(rows: Any) -> np.ndarray | None:
    """The rows whose past begins afresh, as they follow those that a model's --where has blanked."""
    stopped = empty_rows(rows)
    return found if len(found := np.flatnonzero(stopped[:-1] > stopped[1:]) + 1) else None


def _margins(threshold: float, scores: Any) -> Any:
    if len(scores) == 1:  # NumPy is four times slower in place for a lone value
        return threshold - scores
    scores *= -1
    scores += threshold
    return scores


def _labels(threshold: float, scores: Any) -> Any:
    return 1 - 2 * (scores > threshold)


def estimator_for(model: Model, backend: str = "auto") -> BaseForest:
    """The fitted estimator that wraps a model of one detector."""
    settings = model.detector.settings
    if settings.method not in BaseForest.classes:
        raise ModelFileError(f"the {settings.method} forest needs a newer release: upgrade gpu_iforest")
    shared = {name: getattr(settings, name) for name in (*SHARED, "random_state")}
    return BaseForest.classes[settings.method](**shared, **settings.options, backend=backend)._adopt(model)
