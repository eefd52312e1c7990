"""Estimators from model files and from scikit-learn."""

import os
from typing import Any

from sklearn.utils.validation import check_is_fitted

from gpu_iforest.detectors import Model, SavedEnsemble
from gpu_iforest.errors import InputError
from gpu_iforest.estimators.base import estimator_for
from gpu_iforest.estimators.ensemble import ensemble_for
from gpu_iforest.forest.record import read_record
from gpu_iforest.interchange.scikit_learn import imported


def load(path: str | os.PathLike[str], backend: str = "auto") -> Any:
    """The fitted estimator in a model file; for a fleet's, a dict of them by group.

    Raises ModelFileError if the file is damaged, too large or from a newer release.
    """
    record = read_record(path)
    if isinstance(record, SavedEnsemble):
        return ensemble_for(record, backend)
    model = Model.found(record, path)
    if model.by is None:
        return estimator_for(model, backend)
    return {group: estimator_for(own, backend) for group, own in model.of_groups().items()}


def from_sklearn(fitted: Any, backend: str = "auto") -> Any:
    """A fitted scikit-learn IsolationForest as ours, with its `offset_` and its scores within 1e-6."""
    from sklearn.ensemble import IsolationForest  # slow to import, and whoever has one has done so

    if not isinstance(fitted, IsolationForest):
        raise InputError(
            f"from_sklearn takes a sklearn.ensemble.IsolationForest; got {type(fitted).__name__}. "
            "From a pipeline, pass its last step"
        )
    check_is_fitted(fitted)
    return estimator_for(imported(fitted), backend)
