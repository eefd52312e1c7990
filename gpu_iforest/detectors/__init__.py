"""Fit, threshold and score, free of scikit-learn. Estimators and jobs both wrap these.

detector = fit(rows, Settings("robust", random_state=0), names=names)
alerts = detector.evaluate(new_rows) > detector.threshold
Model({"": detector}, names).save(path)
"""

from gpu_iforest.detectors.detector import Calibration, Detector
from gpu_iforest.detectors.ensemble import SavedEnsemble
from gpu_iforest.detectors.fitting import fit
from gpu_iforest.detectors.kinds.deep import DeepDetector
from gpu_iforest.detectors.kinds.functional import FunctionalDetector
from gpu_iforest.detectors.kinds.streaming import StreamingDetector
from gpu_iforest.detectors.kinds.window import WindowDetector
from gpu_iforest.detectors.methods import METHODS
from gpu_iforest.detectors.model import Model
from gpu_iforest.detectors.settings import Settings

__all__ = [
    "METHODS",
    "Calibration",
    "DeepDetector",
    "Detector",
    "FunctionalDetector",
    "Model",
    "SavedEnsemble",
    "Settings",
    "StreamingDetector",
    "WindowDetector",
    "fit",
]
