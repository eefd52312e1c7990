"""Fit, threshold and score, free of scikit-learn. Estimators and jobs both wrap these.

detector = fit(rows, Settings("robust", random_state=0), names=names)
alerts = detector.evaluate(new_rows) > detector.threshold
Model({"": detector}, names).save(path)
"""

from gpu_iforest.detectors.detector import Calibration, Detector, Settings
from gpu_iforest.detectors.ensemble import SavedEnsemble
from gpu_iforest.detectors.model import Model, Reference
from gpu_iforest.detectors.registry import METHODS, fit, kind_of

__all__ = [
    "METHODS",
    "Calibration",
    "Detector",
    "Model",
    "Reference",
    "SavedEnsemble",
    "Settings",
    "fit",
    "kind_of",
]
