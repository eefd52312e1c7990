"""The scikit-learn classes: thin wrappers over `gpu_iforest.detectors`."""
# ruff: noqa: F401  (`gpu_iforest` exports these, and importing them fills `BaseForest.classes`)

from gpu_iforest.estimators.ensemble import DetectorEnsemble
from gpu_iforest.estimators.incremental import StreamingIsolationForest
from gpu_iforest.estimators.loading import from_sklearn, load
from gpu_iforest.estimators.mapped import DeepIsolationForest, FunctionalIsolationForest
from gpu_iforest.estimators.oblique import (
    ExtendedIsolationForest,
    GeneralizedIsolationForest,
    RobustIsolationForest,
)
from gpu_iforest.estimators.series import TemporalIsolationForest, WindowIsolationForest
from gpu_iforest.estimators.standard import IsolationForest
