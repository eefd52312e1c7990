"""The forests that judge each row alone: their parameters, and what each adds to `BaseForest`."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from gpu_iforest.detectors import Model, Settings
from gpu_iforest.detectors.kinds.standard import TextbookFit
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.forest.atoms import oversize
from gpu_iforest.review.tracing import Trace


class ObliqueForest(BaseForest):
    """A forest that labels can steer."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, labels: Any = None) -> Self:
        """Grow the trees on X, (rows, features), and fix the alert threshold.

        `labels` is -1 for a known anomaly, 1 for a known normal row and 0 for unknown. `y` is ignored.
        `sample_weight` is each row's relative chance of being drawn for a tree.
        """
        return self._learn(X, sample_weight, labels)


class RobustIsolationForest(ObliqueForest):
    """The forest for sensor readings in no order. For a time series, see `TemporalIsolationForest`.

    Its splits follow the data's lopsided directions and broken correlations, and an envelope
    shortens the paths of rows that lie beyond the training range.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_samples : "auto", int or float, default="auto"
        Rows for each tree: at most 256, a count, or a share of X.
    contamination : "auto" or float, default="auto"
        "auto" aims at 0.1% false alarms on new healthy rows. A number in (0, 0.5] flags that
        share of the training rows. It is a cut-off, and no estimate of the fault rate.
    bootstrap : bool, default=False
        Draw each tree's rows with replacement.
    n_jobs : int or None, default=None
        CPU threads for scoring. None and -1 are every core.
    random_state : int, RandomState, Generator or None, default=None
        The same int gives the same bits on every backend.
    backend : {"auto", "cuda", "cpu", "numpy"}, default="auto"
        Where rows are scored. "auto" takes the quickest for each job.

    References
    ----------
    Liu, Ting and Zhou, "On Detecting Clustered Anomalies Using SCiForest", ECML PKDD, 2010, also picks
    each split from several candidates. The choice by skewness, and the envelope, are this package's.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import RobustIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 1], [0, 0.05]]  # they move together
    >>> RobustIsolationForest(random_state=0).fit(X).predict([[1, 1], [1, -1]])
    array([ 1, -1])
    """

    method = "robust"


@dataclass(kw_only=True, repr=False, eq=False)
class ExtendedIsolationForest(ObliqueForest):
    """The Extended Isolation Forest of Hariri, Carrasco Kind and Brunner, on standardised features.

    Parameters
    ----------
    extension_level : int, "auto" or None, default=None
        Each normal mixes this many features plus one: 0 is axis-parallel, and None is all of them.
        "auto" chooses from the data's width and correlations; see `extension_level_`.
    normals : {"level", "node"}, default="level"
        Whether a tree's nodes share a normal at each depth, or each have their own, as in the paper.
        They detect alike, and "level" is several times faster.
    n_estimators, max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Hariri, Carrasco Kind and Brunner, "Extended Isolation Forest", IEEE TKDE, 2021.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import ExtendedIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> ExtendedIsolationForest(random_state=0).fit(X).predict([[0, 0], [9, -9]])
    array([ 1, -1])
    """

    method = "extended"
    extension_level: int | str | None = None
    normals: str = "level"

    @property
    def extension_level_(self) -> int:
        """The level that the trees were grown with: at most 126, as a normal has at most 127 features."""
        return self.detector_.forest.extension_level


@dataclass(kw_only=True, repr=False, eq=False)
class GeneralizedIsolationForest(ObliqueForest):
    """An isolation forest in which each node's normal comes from that node's own rows.

    Parameters
    ----------
    directions : {"any", "top", "random", "mixed"}, default="any"
        A node splits across any of its principal components, across one of the three largest, or
        across a random direction. With "mixed", the trees take those three rules in turn.
    n_estimators, max_samples, contamination, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Lesouple, Baudoin, Spigai and Tourneret, "Generalized isolation forest for anomaly detection", Pattern
    Recognition Letters, 2021. Its directions are random ones.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import GeneralizedIsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> GeneralizedIsolationForest(random_state=0).fit(X).predict([[0, 0], [9, -9]])
    array([ 1, -1])
    """

    method = "generalized"
    directions: str = "any"


@dataclass(frozen=True)
class Tree:
    """One tree of `IsolationForest.estimators_`. Its splits are in `detector_.forest.trees`."""

    max_depth: int
    n_leaves: int


@dataclass(kw_only=True, repr=False, eq=False)
class IsolationForest(BaseForest):
    """The axis-parallel forest of Liu, Ting and Zhou, with scikit-learn's parameters, defaults and signs.

    A seed grows other trees than scikit-learn's, `n_jobs=None` scores on every core, float64 readings are
    centred before they are rounded, a row of only NaN gets no score, and `estimators_` holds only each
    tree's `max_depth` and `n_leaves`.

    Parameters
    ----------
    contamination : "auto" or float, default="auto"
        "auto" alerts above a score of 0.5, as scikit-learn does, which can be a fifth of clean rows.
    max_features : int or float, default=1.0
        The count or share of the features that each tree may use.
    verbose : int, default=0
        Accepted for scikit-learn's sake. A fit has no progress to show.
    warm_start : bool, default=False
        Keep the fitted trees, and add to them up to `n_estimators`.
    n_estimators, max_samples, bootstrap, n_jobs, random_state, backend
        As in `RobustIsolationForest`.

    References
    ----------
    Liu, Ting and Zhou, "Isolation Forest", ICDM, 2008.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_iforest import IsolationForest
    >>> X = np.random.default_rng(0).normal(size=(2000, 2))
    >>> IsolationForest(random_state=0).fit(X).predict([[0, 0], [9, -9]])
    array([ 1, -1])
    """

    method = "standard"
    max_features: int | float = 1.0
    verbose: int = 0
    warm_start: bool = False

    @property
    def estimators_samples_(self) -> list[np.ndarray]:
        """The numbers of the rows that each tree was grown on. They are not saved in a model file."""
        return [rows for rows, _ in self._draws()]

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The features that each tree could use. They are not saved in a model file."""
        return [features for _, features in self._draws()]

    def _draws(self) -> list[tuple[np.ndarray, np.ndarray]]:
        self._require_fitted()
        if len(getattr(self, "_drawn", ())) < len(self.estimators_):
            raise AttributeError("the rows and features of loaded or imported trees are not known")
        return self._drawn

    def _continues(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "model_")

    def _fit(self, X: Any, rows: Any, settings: Settings, how: dict[str, Any]) -> Model:
        earlier = self.detector_.forest if self._continues() else None
        kept = 0 if earlier is None else len(earlier.trees)
        if (added := settings.n_estimators - kept) < 0:
            raise InputError(
                f"with warm_start, n_estimators must be at least the {kept} trees already fitted"
            )
        if not added:
            warnings.warn("Warm-start fitting without increasing n_estimators adds no trees.", stacklevel=4)
        fit = TextbookFit(rows, settings, skip=kept, earlier=earlier, **how)
        model, drawn = self._model(fit.run()), fit.sample.index[fit.sample.picks[:added]]
        allowed = [np.arange(rows.shape[1])] * added if fit.allowed is None else fit.allowed
        self.estimators_: list[Tree] = getattr(self, "estimators_", [])[:kept]
        self._drawn: list[Any] = [*getattr(self, "_drawn", [])[:kept], *zip(drawn, allowed, strict=False)]
        return model

    def _adopt(self, model: Model) -> Self:
        trees, known = model.detector.forest.trees, getattr(self, "estimators_", [])
        leaves = trees.splits()[len(known) :].sum(axis=1) + 1
        self.estimators_ = known + [Tree(trees.depth, count) for count in leaves.tolist()]
        return super()._adopt(model)


@dataclass(kw_only=True, repr=False, eq=False)
class FunctionalIsolationForest(BaseForest):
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

    def trace(self, x: Any, tree: int | None = None) -> Trace:
        """The splits on atoms that the curve `x` passes. `divisor` is its size over the largest usual one."""
        columns = cast(MappedDetector, self.detector_).column_map.of(self._row(x))
        return replace(super().trace(x, tree), divisor=float(oversize(columns)[0]))


@dataclass(kw_only=True, repr=False, eq=False)
class DeepIsolationForest(BaseForest):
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
