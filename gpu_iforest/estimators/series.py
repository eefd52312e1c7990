"""The forests for a time series, which judge each row with the rows before it in the same X."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpu_iforest.backends import Output
from gpu_iforest.detectors import METHODS, Detector, Settings
from gpu_iforest.detectors.kinds.temporal import ENOUGH_ROWS
from gpu_iforest.errors import DataWarning, InputError, TooShortError
from gpu_iforest.estimators import lazy
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.inputs import as_rows, on_host
from gpu_iforest.estimators.mapped import MappedForest
from gpu_iforest.forest.temporal import VIEWS
from gpu_iforest.forest.views import RECENT

FEWEST_ROWS = ENOUGH_ROWS + RECENT  # With fewer, `--method auto` takes the robust forest too.


class SeriesForest(BaseForest):
    """Its rows overlap, so it takes no `sample_weight`."""

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Grow the trees on X, (rows, features) oldest first, and fix the alert threshold. `y` is ignored."""
        return self._learn(X, None)

    def _fit(self, rows: Any, settings: Settings, **how: Any) -> Detector:
        METHODS[self.method].sampled_map(settings, rows.shape[1])  # refuses a bad option
        reason = f"a dependable threshold in time needs {FEWEST_ROWS} rows"
        if rows.shape[0] >= FEWEST_ROWS:
            try:
                return super()._fit(rows, settings, **how)
            except TooShortError as error:
                reason = str(error)
        warnings.warn(f"each row will be judged alone, as {reason}", DataWarning, stacklevel=4)
        how.pop("stretches", None)
        return super()._fit(rows, replace(settings, method="robust", options={}), **how)

    def _evaluate(self, X: Any, output: Output, finish: Callable[[Any], Any] | None = None) -> Any:
        if lazy.is_lazy(X):
            raise InputError(
                "a row's past would break at the edges of a Dask collection's parts: compute() it first"
            )
        return super()._evaluate(X, output, finish)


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
        return self._learn(X, None, labels=None if labels is None else on_host(labels))

    def explain_views(self, X: Any) -> dict[str, Any]:
        """`explain`, parted among "level", "surprise" and "movement": (rows, features) for each."""
        found = self._explained(X, by_view=True)
        return {view: found[:, at] for at, view in enumerate(self.detector_.views or VIEWS[:1])}


@dataclass(kw_only=True, repr=False, eq=False)
class WindowIsolationForest(SeriesForest, MappedForest):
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

    def _columns(self, x: Any) -> np.ndarray:
        if np.ndim(x) != 2:
            raise InputError("a window forest traces the last of the rows given: pass X[: i + 1] for row i")
        rows = as_rows(self, x, reset=False)
        return self._map.of(rows, [rows.shape[0] - 1])[0]
