"""Any detector as a member of an ensemble: one way to fit it, and scores that are higher for odder."""

import warnings
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.estimators.series import SeriesForest

PROBE_ROWS = 8


@dataclass(frozen=True)
class Framing:
    """The library and columns of the frame that the ensemble was fitted to. A pipeline may pick by name."""

    library: Any
    names: list[str]

    def __call__(self, rows: np.ndarray) -> Any:
        return nw.from_numpy(rows, self.names, backend=self.library).to_native()


@dataclass
class Member:
    """`row_by_row` marks a detector whose score for a row depends on the rest of its batch."""

    estimator: Any
    framing: Framing | None = None
    row_by_row: bool = False

    @staticmethod
    def fitted(detector: Any, rows: np.ndarray, framing: Framing | None, seed: int) -> "Member":
        """Fit a copy. Where it has no seed of its own, it gets `seed`."""
        if not hasattr(detector, "fit") or isinstance(detector, type):
            raise InputError(f"detectors must be estimators, such as LocalOutlierFactor(); got {detector!r}")
        if isinstance(inner := _innermost(detector), SeriesForest):
            raise InputError(f"an ensemble judges each row alone, so use a {type(inner).__name__} beside it")
        estimator = clone(detector, safe=False)
        parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        for name, value in parameters.items():
            # LocalOutlierFactor scores new rows only if it is told that there will be some.
            if change := {"random_state": (None, seed), "novelty": (False, True)}.get(name.split("__")[-1]):
                estimator = estimator.set_params(**{name: change[1]}) if value is change[0] else estimator
        frozen_unnamed = isinstance(estimator, FrozenEstimator) and not hasattr(
            estimator, "feature_names_in_"
        )
        member = Member(estimator, None if frozen_unnamed or isinstance(estimator, BaseForest) else framing)
        if not isinstance(estimator, FrozenEstimator):
            estimator.fit(member._given(rows))
        if not isinstance(estimator, BaseForest):
            member._test_batches(rows[:PROBE_ROWS])
        return member

    def anomaly_scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows,) float64, higher for odder, for at least one row."""
        batches = np.split(rows, len(rows)) if self.row_by_row else [rows]
        return np.concatenate([np.ravel(self._scores(self._given(batch))) for batch in batches], dtype=float)

    def _given(self, rows: np.ndarray) -> Any:
        return rows if self.framing is None else self.framing(rows)

    def _scores(self, X: Any) -> Any:
        estimator, last = self.estimator, _innermost(self.estimator)
        if hasattr(last, "decision_scores_"):  # a PyOD detector: its sign is the opposite of scikit-learn's
            return estimator.decision_function(X)
        for method in ("score_samples", "decision_function"):
            if hasattr(estimator, method):
                return np.negative(getattr(estimator, method)(X))
        raise InputError(
            f"{type(last).__name__} can't score new rows: detectors need score_samples or decision_function"
        )

    def _test_batches(self, rows: np.ndarray) -> None:
        together = self.anomaly_scores(rows)
        self.row_by_row = True
        noise = 1e-5 * np.abs(together[np.isfinite(together)]).max(initial=0)  # from float32 sums
        self.row_by_row = not np.allclose(
            self.anomaly_scores(rows), together, rtol=0, atol=noise, equal_nan=True
        )
        if self.row_by_row:
            warnings.warn(
                f"{type(self.estimator).__name__} scores a row differently in different batches, "
                "so it is given one row at a time, which is slow",
                DataWarning,
                stacklevel=5,
            )


def _innermost(estimator: Any) -> Any:
    """The detector itself, out of any pipeline or freezing."""
    while isinstance(estimator, Pipeline | FrozenEstimator):
        estimator = estimator[-1] if isinstance(estimator, Pipeline) else estimator.estimator
    return estimator
