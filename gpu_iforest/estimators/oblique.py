"""The forests whose splits mix features."""

from dataclasses import dataclass
from typing import Any, Self

from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.inputs import on_host


class ObliqueForest(BaseForest):
    """A forest that labels can steer."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, labels: Any = None) -> Self:
        """Grow the trees on X, (rows, features), and fix the alert threshold.

        `labels` is -1 for a known anomaly, 1 for a known normal row and 0 for unknown. `y` is ignored.
        `sample_weight` is each row's relative chance of being drawn for a tree.
        """
        return self._learn(X, sample_weight, labels=None if labels is None else on_host(labels))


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
