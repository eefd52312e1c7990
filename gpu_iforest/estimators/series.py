"""The forests for a time series, which judge each row with the rows before it in the same X."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.backends import Output
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import lazy, tensors
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.coding import credited
from gpu_iforest.estimators.inputs import as_rows
from gpu_iforest.estimators.mapped import MappedForest
from gpu_iforest.estimators.oblique import ObliqueForest
from gpu_iforest.review import shares


class SeriesForest(BaseForest):
    def _evaluate(self, X: Any, output: Output, finish: Callable[[Any], Any] | None = None) -> Any:
        if lazy.is_lazy(X):
            raise InputError(
                "a row's past would break at the edges of a Dask collection's parts: compute() it first"
            )
        return super()._evaluate(X, output, finish)


@dataclass(kw_only=True, repr=False, eq=False)
class TemporalIsolationForest(SeriesForest, ObliqueForest):
    """For evenly spaced readings, oldest first: it watches each sensor's level, surprise and movement.

    A small robust forest judges each of the three, and their evidence is pooled over a few rows. So it
    finds a stuck sensor, a changed vibration or a small shift that lasts, as well as a spike. A row's result
    depends on at most 135 rows before it in the same X, and the first 8 rows are judged on their level alone.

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

    def explain_views(self, X: Any) -> dict[str, Any]:
        """`explain`, parted among "level", "surprise" and "movement": (rows, features) for each."""
        detector, rows = self.detector_, as_rows(self, X, reset=False)
        with tensors.reading(X, rows):
            found = shares.explain(detector, rows, self.backend, self._threads(), by_view=True)
            return {view: credited(self, found[:, at]) for at, view in enumerate(detector.views)}


@dataclass(kw_only=True, repr=False, eq=False)
class WindowIsolationForest(SeriesForest, MappedForest):
    """For a time series: each row is judged with the rows before it in the same X, so order matters.

    It finds a stuck sensor or a changed vibration, whose single readings look normal.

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
