"""The drop-in for scikit-learn's IsolationForest."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpu_iforest.detectors import Detector, Model, Settings
from gpu_iforest.detectors.kinds.standard import fit_standard
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.base import BaseForest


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
        return self._for_each_tree("_drawn")

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The features that each tree could use. They are not saved in a model file."""
        every = np.arange(self.n_features_in_)
        return [every if allowed is None else allowed for allowed in self._for_each_tree("_allowed")]

    def _for_each_tree(self, name: str) -> list[Any]:
        self._require_fitted()
        if len(getattr(self, name, ())) < len(self.estimators_):
            raise AttributeError("the rows and features of loaded or imported trees are not known")
        return list(getattr(self, name))

    def _continues(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "model_")

    def _fit(self, rows: Any, settings: Settings, **how: Any) -> Detector:
        earlier = self.detector_.forest if self._continues() else None
        kept = 0 if earlier is None else len(earlier.trees)
        if settings.n_estimators < kept:
            raise InputError(
                f"with warm_start, n_estimators must be at least the {kept} trees already fitted"
            )
        if settings.n_estimators == kept:
            warnings.warn("Warm-start fitting without increasing n_estimators adds no trees.", stacklevel=4)
        detector, drawn, allowed = fit_standard(rows, settings, earlier, **how)
        self.estimators_: list[Tree] = getattr(self, "estimators_", [])[:kept]
        self._drawn: list[np.ndarray] = [*getattr(self, "_drawn", [])[:kept], *drawn]
        self._allowed: list[np.ndarray | None] = [*getattr(self, "_allowed", [])[:kept], *allowed]
        return detector

    def _adopt(self, model: Model) -> Self:
        trees, known = model.detector.forest.trees, getattr(self, "estimators_", [])
        leaves = trees.splits()[len(known) :].sum(axis=1) + 1
        self.estimators_ = known + [Tree(trees.depth, count) for count in leaves.tolist()]
        return super()._adopt(model)
