"""The forests for rows in time order, which judge each with the rows before it, or learn from those."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from gpu_iforest import backends, detectors
from gpu_iforest.detectors import METHODS, Model, Settings
from gpu_iforest.detectors.kinds.streaming import WINDOW, Stream, StreamingDetector
from gpu_iforest.detectors.kinds.temporal import ENOUGH_ROWS
from gpu_iforest.errors import DataWarning, InputError, TooShortError
from gpu_iforest.estimators import tensors
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.forest.temporal import RECENT, VIEWS
from gpu_iforest.review.tracing import Trace

FEWEST_ROWS = ENOUGH_ROWS + RECENT  # With fewer, `--method auto` takes the robust forest too.


class SeriesForest(BaseForest):
    """Its rows overlap, so it takes no `sample_weight`."""

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Grow the trees on X, (rows, features) oldest first, and fix the alert threshold. `y` is ignored."""
        return self._learn(X)

    def _fit(self, X: Any, rows: Any, settings: Settings, how: dict[str, Any]) -> Model:
        kind = METHODS[self.method]
        kind.sampled_map(settings, rows.shape[1])  # refuses a bad option
        pace, reason = None, f"a dependable threshold in time needs {FEWEST_ROWS} rows"
        if clocks := self._clocks(X):
            from gpu_iforest.estimators.timed import in_time

            rows, pace = in_time(rows, clocks, how, stretched=kind.takes_stretches)
        if rows.shape[0] >= FEWEST_ROWS:
            try:
                return self._model(detectors.fit(rows, settings, **how), pace)
            except TooShortError as error:
                reason = str(error)
        warnings.warn(f"each row will be judged alone, as {reason}", DataWarning, stacklevel=4)
        how.pop("stretches", None)
        return self._model(detectors.fit(rows, replace(settings, method="robust", options={}), **how), pace)


@dataclass(kw_only=True, repr=False, eq=False)
class TemporalIsolationForest(SeriesForest):
    """For evenly spaced readings, oldest first: it watches each sensor's level, surprise and movement.

    A small robust forest judges each of the three, and their evidence is pooled over a few rows. So it
    finds a stuck sensor, a changed vibration or a small shift that lasts, as well as a spike. A row's result
    depends on at most 135 rows before it in the same X, and the first 8 rows are judged on their level alone.
    With under 308 rows to fit to, it warns and judges every row so.

    Parameters
    ----------
    n_estimators : int, default=100
        The trees, which the three forests share.
    contamination : "auto" or float, default="auto"
        "auto" aims at one false event in 1,000 rows, or fewer. A number flags that share of the training set.
    max_samples, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Liu, Ting and Zhou, "Isolation Forest", ICDM, 2008. The views and their pooling are this package's.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import TemporalIsolationForest
    >>> X, new = np.split(np.random.default_rng(0).normal(size=(5200, 4)), [5000])
    >>> new[100:, 2] = 0.1  # a sensor sticks at a normal reading
    >>> model = TemporalIsolationForest(random_state=0).fit(X)
    >>> model.predict(new)[[90, 150]]
    array([ 1, -1])
    >>> {view: round(float(each[150, 2])) for view, each in model.explain_views(new).items()}
    {'level': 0, 'surprise': 0, 'movement': 1}
    """

    method = "temporal"

    def fit(self, X: Any, y: Any = None, *, labels: Any = None) -> Self:  # type: ignore[override]
        """Grow the trees on X, (rows, features) oldest first, and fix the alert threshold.

        `labels` is -1 for a known anomaly, 1 for a known normal row and 0 for unknown. `y` is ignored.
        """
        return self._learn(X, labels=labels)

    def explain_views(self, X: Any) -> dict[str, Any]:
        """`explain`, parted among "level", "surprise" and "movement": (rows, features) for each."""
        found = self._states.credited(self._shares(X, by_view=True))
        return {view: found[:, at] for at, view in enumerate(self.detector_.views or VIEWS[:1])}


@dataclass(kw_only=True, repr=False, eq=False)
class WindowIsolationForest(SeriesForest):
    """For a time series: each row is judged with the rows before it in the same X, so order matters.

    It finds a stuck sensor or a changed vibration, whose single readings look normal. With under 308 rows
    or four windows to fit to, it warns and judges each row alone.

    Parameters
    ----------
    window : int, default=32
        The rows in a window. The first `window - 1` rows of X are judged on their own readings.
    n_estimators, max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Liu, Ting and Zhou, "Isolation Forest", ICDM, 2008. The window's columns are this package's.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import WindowIsolationForest
    >>> X, new = np.split(np.random.default_rng(0).normal(size=(5200, 2)), [5000])
    >>> new[100:, 0] = 0.1  # a sensor sticks at a normal reading
    >>> WindowIsolationForest(random_state=0).fit(X).predict(new)[[90, 190]]
    array([ 1, -1])
    """

    method = "window"
    window: int = 32

    def trace(self, x: Any, tree: int | None = None) -> Trace:
        """The splits that the last of the rows `x` passes in `tree`, which test the window's columns."""
        if self.detector_.history and np.ndim(x) != 2:
            raise InputError("a window forest traces the last of the rows given: pass X[: i + 1] for row i")
        return self._traced(self._rows(x) if np.ndim(x) == 2 else self._row(x), tree)


@dataclass(kw_only=True, repr=False, eq=False)
class StreamingIsolationForest(BaseForest):
    """A robust forest whose trees, scaling and threshold follow the latest rows.

    Each third of a window, `partial_fit` replaces the older half of the trees. A lasting change
    becomes normal within a window, and a fault shorter than a sixth of one is not learnt. `fit`
    starts afresh from a reference. A pickle or a model file holds up to a third of a window of rows.

    Parameters
    ----------
    window : int, default=4500
        The rows after which the past is forgotten. A third of it should span a whole cycle of normal work.
    n_estimators : int, default=50
        The number of trees. Started by `partial_fit`, it has half until two thirds of a window have passed.
    max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Ding and Fei, "An Anomaly Detection Approach Based on Isolation Forest Algorithm for Streaming Data
    using Sliding Window", IFAC Proceedings Volumes, 2013, also regrows a forest on the latest rows.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import StreamingIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> model = StreamingIsolationForest(window=1500, random_state=0).partial_fit(X)
    >>> model.predict([[0, 0], [20, 20]])
    array([ 1, -1])
    >>> model.partial_fit(X + 20).predict([[0, 0], [20, 20]])  # a lasting shift becomes normal
    array([-1,  1])
    """

    method = "streaming"
    window: int = WINDOW
    n_estimators: int = 50

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from the next rows of the stream. `y` is ignored."""
        stream, rows, _ = self._next(X)
        with tensors.reading(X, rows):
            stream.learn(rows, self.backend, self._threads())
        self._follow(stream.current(self.backend, self._threads()))
        return self

    def score_and_learn(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Judge each row by the rows before it, then learn from it. The batch size changes nothing.

        Returns NumPy arrays of (rows,) anomaly scores and boolean alerts. Without an earlier `fit`,
        the first 512 rows (or third of a window) only teach: they score NaN and are no alerts.
        """
        stream, rows, order = self._next(X)
        with tensors.reading(X, rows):
            scores, alerts = stream.score_and_learn(rows, self.backend, self._threads())
        if stream.detector is not None:
            self._follow(stream.detector)
        return scores[order], alerts[order]

    def _next(self, X: Any) -> tuple[Stream, Any, slice]:
        """The stream, started or resumed if need be; the rows of X in time order; and that order."""
        stream, fitted, order = getattr(self, "_stream", None), hasattr(self, "model_"), slice(None)
        if clocks := self._clocks(X):
            from gpu_iforest.estimators.timed import order_by

            X = X[order := order_by(clocks)]
        rows = self._rows(X, reset=stream is None and not fitted)
        if stream is None and fitted:
            if self.detector_.context:
                raise InputError("a model with context can't go on learning; fit it again on the new rows")
            stream = Stream.resumed(cast(StreamingDetector, self.detector_), self._names)
        elif stream is None:
            backends.require(self.backend)
            stream = Stream(self._settings(), rows.shape[1], self._names)
        if stream.detector is not None:
            stream.detector = stream.detector.with_threshold(self.threshold_)
        self._stream: Stream | None = stream
        return stream, rows, order

    def _follow(self, detector: StreamingDetector) -> None:
        """Score with `detector` from now on."""
        if not hasattr(self, "model_"):
            super()._adopt(self._model(detector))
        elif self.detector_ is not detector:
            super()._adopt(replace(self.model_, detectors={"": detector}))

    def _adopt(self, model: Model) -> Self:
        self._stream = None
        return super()._adopt(model)

    def _current_model(self) -> Model:
        if (stream := getattr(self, "_stream", None)) is None:
            return super()._current_model()
        if stream.detector is None:
            self._follow(stream.current())
        return replace(self.model_, detectors={"": stream.state().with_threshold(self.threshold_)})
