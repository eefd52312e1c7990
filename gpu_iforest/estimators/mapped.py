"""The forests that split a map of the readings: curves' projections or networks' outputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.inputs import as_row
from gpu_iforest.forest.atoms import oversize
from gpu_iforest.review import tracing


class MappedForest(BaseForest):
    @property
    def _map(self) -> Any:
        """The `ColumnMap`. A window forest on too few rows has none."""
        return getattr(self.detector_, "column_map", None)

    def trace(self, x: Any, tree: int | None = None) -> tracing.Trace:
        """The splits that the one row `x` passes in `tree`, which test the map's columns."""
        if self._map is None:
            return super().trace(np.atleast_2d(x)[-1], tree)
        names = self._map.names(tracing.feature_names(self.model_.names, self.n_features_in_))
        return tracing.trace(self.detector_, self._columns(x), tree, names)

    def _columns(self, x: Any) -> np.ndarray:
        return self._map.of(as_row(self, x)[None])[0]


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
        return replace(super().trace(x, tree), divisor=float(oversize(self._columns(x)[None])[0]))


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
