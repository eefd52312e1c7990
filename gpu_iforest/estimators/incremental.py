"""The forest that keeps learning."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from gpu_iforest import backends
from gpu_iforest.detectors import Model
from gpu_iforest.detectors.kinds.streaming import WINDOW, Stream, StreamingDetector
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import tensors
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.coding import feature_names, model_of
from gpu_iforest.estimators.inputs import as_rows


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
        stream, rows = self._next(X)
        with tensors.reading(X, rows):
            stream.learn(rows, self.backend, self._threads())
        self._follow(stream.current(self.backend, self._threads()))
        return self

    def score_and_learn(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Judge each row by the rows before it, then learn from it. The batch size changes nothing.

        Returns NumPy arrays of (rows,) anomaly scores and boolean alerts. Without an earlier `fit`,
        the first 512 rows (or third of a window) only teach: they score NaN and are no alerts.
        """
        stream, rows = self._next(X)
        with tensors.reading(X, rows):
            results = stream.score_and_learn(rows, self.backend, self._threads())
        if stream.detector is not None:
            self._follow(stream.detector)
        return results

    def _next(self, X: Any) -> tuple[Stream, Any]:
        """The stream, started or resumed if need be, and the rows of X."""
        stream: Stream | None = getattr(self, "_stream", None)
        rows = as_rows(self, X, reset=stream is None and not hasattr(self, "model_"))
        if stream is None and hasattr(self, "model_"):
            if self.detector_.context:
                raise InputError("a model with context can't go on learning; fit it again on the new rows")
            stream = Stream.resumed(cast(StreamingDetector, self.detector_), self.model_.names)
        elif stream is None:
            backends.require(self.backend)
            stream = Stream(self._settings(), rows.shape[1], feature_names(self))
        if stream.detector is not None and stream.detector.threshold != self.threshold_:
            stream.detector = cast(StreamingDetector, stream.detector.with_threshold(self.threshold_))
        self._stream: Stream | None = stream
        return stream, rows

    def _follow(self, detector: StreamingDetector) -> None:
        """Score with `detector` from now on."""
        model = getattr(self, "model_", None)
        if model is None:
            super()._adopt(model_of(self, detector))
        elif model.detector is not detector:
            super()._adopt(replace(model, detectors={"": detector}))

    def _adopt(self, model: Model) -> Self:
        self._stream = None
        return super()._adopt(model)

    def _current_model(self) -> Model:
        stream = getattr(self, "_stream", None)
        if stream is None:
            return super()._current_model()
        if stream.detector is None:
            self._follow(stream.current())
        return replace(self.model_, detectors={"": stream.state().with_threshold(self.threshold_)})
