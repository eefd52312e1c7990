"""The scikit-learn classes: thin wrappers over `gpu_iforest.detectors`."""
# ruff: noqa: F401  (`gpu_iforest` exports these, and importing them fills `BaseForest.classes`)

from gpu_iforest.estimators.ensemble import DetectorEnsemble
from gpu_iforest.estimators.forests import (
    DeepIsolationForest,
    ExtendedIsolationForest,
    FunctionalIsolationForest,
    GeneralizedIsolationForest,
    IsolationForest,
    RobustIsolationForest,
)
from gpu_iforest.estimators.loading import from_sklearn, load
from gpu_iforest.estimators.series import (
    StreamingIsolationForest,
    TemporalIsolationForest,
    WindowIsolationForest,
)
