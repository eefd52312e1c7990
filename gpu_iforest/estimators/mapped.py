"""The forests that split a map of the readings: curves' projections, networks' outputs, windows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpu_iforest.backends import Output
from gpu_iforest.detectors.kinds.functional import oversize
from gpu_iforest.detectors.mapped import ColumnMap, MappedDetector
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import lazy
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.inputs import as_row, as_rows
from gpu_iforest.review import importance, tracing


class MappedForest(BaseForest):
    @property
    def _map(self) -> ColumnMap:
        return cast(MappedDetector, self.detector_).column_map

    def trace(self, x: Any, tree: int | None = None) -> tracing.Trace:
        """The splits that the one row `x` passes in `tree`, which test the map's columns."""
        names = self._map.names(tracing.feature_names(self.model_.names, self.n_features_in_))
        return tracing.trace(self.detector_, self._columns(x), tree, names)

    def _columns(self, x: Any) -> np.ndarray:
        return self._map.of(as_row(self, x)[None])[0]

    @property
    def feature_importances_(self) -> np.ndarray:
        """(features,) float64, summing to 1: the columns' importances, shared among what makes each."""
        shares = self._map.credited(importance.importances(self.detector_.forest))
        return shares / shares.sum() if shares.any() else np.full(len(shares), 1 / len(shares))


@dataclass(kw_only=True, repr=False, eq=False)
class FunctionalIsolationForest(MappedForest):
    """The forest of Staerman et al., for rows that are curves on one even grid: spectra, cycles, beats.

    Parameters
    ----------
    dictionary : {"fourier", "wavelet", "brownian"}, default="fourier"
        The atoms that curves are projected on: cosines, Mexican hats or random walks.
    alpha : float, default=0.5
        1 compares the curves' values, 0 their slopes, and a number between mixes them.
    n_estimators, max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Staerman, Mozharovskyi, Clémençon and d'Alché-Buc, "Functional Isolation Forest", ACML, 2019.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import FunctionalIsolationForest
    >>> wave = np.sin(np.linspace(0, 6, 50))
    >>> X = wave + np.random.default_rng(0).normal(0, 0.1, (500, 50))
    >>> FunctionalIsolationForest(random_state=0).fit(X).predict([X[0], -X[0]])
    array([ 1, -1])
    """

    method = "functional"
    dictionary: str = "fourier"
    alpha: float = 0.5

    def trace(self, x: Any, tree: int | None = None) -> tracing.Trace:
        """The splits on atoms that the curve `x` passes. `divisor` is its size over the largest usual one."""
        return replace(super().trace(x, tree), divisor=float(oversize(self._columns(x)[None], np)[0]))


@dataclass(kw_only=True, repr=False, eq=False)
class DeepIsolationForest(MappedForest):
    """The forest of Xu et al.: trees over the outputs of small random networks, which are never trained.

    A score is the usual one times the row's mean distance from the cuts that it meets.

    Parameters
    ----------
    n_networks : int, default=50
        The networks, which share the trees evenly. There are never more networks than trees.
    n_estimators, max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Xu, Pang, Wang and Wang, "Deep Isolation Forest for Anomaly Detection", IEEE TKDE, 2023.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import DeepIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> DeepIsolationForest(random_state=0).fit(X).predict([[0, 0], [9, -9]])
    array([ 1, -1])
    """

    method = "deep"
    n_networks: int = 50


@dataclass(kw_only=True, repr=False, eq=False)
class WindowIsolationForest(MappedForest):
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

    def _evaluate(self, X: Any, output: Output, finish: Callable[[Any], Any] | None = None) -> Any:
        if lazy.is_lazy(X):
            raise InputError(
                "windows would break at the edges of a Dask collection's parts: compute() it first"
            )
        return super()._evaluate(X, output, finish)
