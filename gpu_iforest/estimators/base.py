"""What the estimators share."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from gpu_iforest import backends, detectors, interchange
from gpu_iforest.arrays import dense, empty_rows
from gpu_iforest.detectors import METHODS, Detector, Model, Reference, Settings
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import lazy, tensors
from gpu_iforest.estimators.frames import as_frame
from gpu_iforest.estimators.inputs import Reader, as_weights
from gpu_iforest.review import importance, ranges, shares, tracing

SHARED = ("n_estimators", "max_samples", "contamination", "bootstrap")


class BaseDetector(OutlierMixin, Reader):
    """scikit-learn's signs, for a forest or an ensemble. It has `_evaluate`, `_shares` and `offset_`."""

    def anomaly_score(self, X: Any) -> Any:
        """(rows,) float64 from 0 to 1; higher is odder. NaN for a row with every value missing."""
        self._require_fitted()
        return self._evaluate(X, "score")

    def score_samples(self, X: Any) -> Any:
        """Minus `anomaly_score`, as in scikit-learn: lower is odder."""
        return self._from_scores(X, lambda scores: 0.0 - scores)

    def decision_function(self, X: Any) -> Any:
        """`score_samples` less `offset_`: negative for an alert."""
        return self._from_scores(X, lambda scores: self.threshold_ - scores)

    def predict(self, X: Any) -> Any:
        """-1 for an alert, and 1 otherwise."""
        return self._from_scores(X, lambda scores: 1 - 2 * (scores > self.threshold_))

    def _from_scores(self, X: Any, compute: Callable[[Any], Any]) -> Any:
        scores = self.anomaly_score(X)
        with tensors.reading(scores, scores):  # on their device
            return compute(scores)

    def explain(self, X: Any) -> Any:
        """(rows, features) float64: each feature's share in a row's score. A row sums to 1."""
        self._require_fitted()
        return self._states.credited(self._shares(X))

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

    def _learn(self, X: Any, sample_weight: Any = None, labels: Any = None) -> Self:
        with self._unchanged_on_error():
            settings, rows = self._settings(), self._rows(X, reset=not self._continues())
            backends.require(self.backend)
            how: dict[str, Any] = {"names": self._names, "backend": self.backend, "threads": self._threads()}
            with tensors.reading(X, rows):
                how.update(weights=as_weights(sample_weight, rows.shape[0]), labels=tensors.on_host(labels))
                return self._adopt(self._fit(X, rows, settings, how))

    def _continues(self) -> bool:
        """Whether `fit` adds to what is already fitted."""
        return False

    def _fit(self, X: Any, rows: Any, settings: Settings, how: dict[str, Any]) -> Model:
        """Fit to the `rows` of X. `how` has fields of `Fit`."""
        return self._model(detectors.fit(rows, settings, **how))

    def _model(self, detector: Detector, pace: np.ndarray | None = None) -> Model:
        return Model({"": detector}, self._names, None, self._reading, [Reference(pace)])

    def _adopt(self, model: Model) -> Self:
        self.model_, self.max_samples_ = model, model.detector.forest.samples
        self.threshold_ = model.detector.threshold
        self._adopt_columns(model.names, model.features, model.reading)
        return self

    def path_length(self, X: Any, per_tree: bool = False) -> Any:
        """(rows,) mean path lengths, envelope included; or with `per_tree`, (rows, trees) without it."""
        return self._evaluate(X, "trees" if per_tree else "path")

    def _evaluate(self, X: Any, output: backends.Output) -> Any:
        detector, how = self.detector_, (output, self.backend, self._threads())
        if not lazy.is_lazy(X):
            return self._over_rows(X, lambda rows, starts: detector.evaluate(rows, *how, starts))
        if METHODS[self.method].consecutive:
            raise InputError(
                "a row's past would break at the edges of a Dask collection's parts: compute() it first"
            )
        score = partial(copy.copy(self)._evaluate, output=output)  # A later fit leaves the copy alone.
        none = np.empty((0, detector.tree_count) if output == "trees" else 0)
        return lazy.lazily(score, none, self._checked_lazy(X))

    def _shares(self, X: Any, by_view: bool = False) -> Any:
        how = self.backend, self._threads(), by_view
        return self._over_rows(X, lambda rows, starts: shares.explain(self.detector_, rows, *how, starts))

    def _over_rows(self, X: Any, compute: Callable[[Any, Any], Any]) -> Any:
        """`compute(rows, starts)` for X. If it has a clock, its order and gaps count as in a job."""
        detector, schema = self.detector_, self._coding
        clocks = self._clocks(X) if detector.history or schema else []
        stops = schema and schema.where
        if clocks or (stops and as_frame(X) is not None):
            from gpu_iforest.estimators.timed import over_series

            return over_series(self, X, clocks, compute)
        rows = self._rows(X)
        with tensors.reading(X, rows):
            return compute(rows, _restarts(rows) if stops and detector.history else None)

    def trace(self, x: Any, tree: int | None = None) -> tracing.Trace:
        """The splits that the one row `x` passes in `tree`; by default, the tree of its shortest path."""
        self._require_fitted()
        return self._traced(self._row(x), tree)

    def _traced(self, rows: Any, tree: int | None) -> tracing.Trace:
        """The last row's trace. Where the forest has a map, the splits test its columns."""
        detector, names, last = self.detector_, self.model_.names, np.array([rows.shape[0] - 1])
        if not isinstance(detector, MappedDetector):
            return tracing.trace(detector, dense(rows[last])[0], tree, names)
        names = detector.column_map.names(tracing.feature_names(names, detector.features))
        return tracing.trace(detector, detector.column_map.of(rows, last)[0], tree, names)

    @property
    def feature_importances_(self) -> np.ndarray:
        """(features,) float64, summing to 1: how much each feature does to isolate the training rows."""
        return self._states.credited(importance.importances(self.detector_))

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

    def _settings(self) -> Settings:
        options = {name: getattr(self, name) for name in METHODS[self.method].options}
        shared = {name: getattr(self, name) for name in SHARED}
        return Settings(self.method, random_state=seed_from(self.random_state), options=options, **shared)

    def _threads(self) -> int | None:
        jobs = self.n_jobs
        if jobs is None:
            return None
        if not isinstance(jobs, Integral) or jobs == 0:
            raise InputError(f"n_jobs must be None or a whole number other than 0; got {jobs!r}")
        return int(jobs) if jobs > 0 else max(1, backends.cores() + 1 + int(jobs))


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


def estimator_for(model: Model, backend: str = "auto") -> BaseForest:
    """The fitted estimator that wraps a model of one detector."""
    settings = model.detector.settings
    shared = {name: getattr(settings, name) for name in (*SHARED, "random_state")}
    return BaseForest.classes[settings.method](**shared, **settings.options, backend=backend)._adopt(model)
