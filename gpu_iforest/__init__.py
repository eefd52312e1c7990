"""Isolation forests for millions of sensor readings, with the same bits on CUDA and the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpu_iforest.errors import BackendError, BackendWarning, DataWarning, InputError, ModelFileError

if TYPE_CHECKING:
    from gpu_iforest.estimators import DeepIsolationForest as DeepIsolationForest
    from gpu_iforest.estimators import DetectorEnsemble as DetectorEnsemble
    from gpu_iforest.estimators import ExtendedIsolationForest as ExtendedIsolationForest
    from gpu_iforest.estimators import FunctionalIsolationForest as FunctionalIsolationForest
    from gpu_iforest.estimators import GeneralizedIsolationForest as GeneralizedIsolationForest
    from gpu_iforest.estimators import IsolationForest as IsolationForest
    from gpu_iforest.estimators import RobustIsolationForest as RobustIsolationForest
    from gpu_iforest.estimators import StreamingIsolationForest as StreamingIsolationForest
    from gpu_iforest.estimators import TemporalIsolationForest as TemporalIsolationForest
    from gpu_iforest.estimators import WindowIsolationForest as WindowIsolationForest
    from gpu_iforest.estimators import from_sklearn as from_sklearn
    from gpu_iforest.estimators import load as load
    from gpu_iforest.estimators.judging import compare as compare
    from gpu_iforest.estimators.judging import evaluate as evaluate
    from gpu_iforest.monitor import Monitor as Monitor

__version__ = "0.2.0"

# Imported on first use: scikit-learn takes over a second, and the command line needs none of it.
_HOMES = {
    "DeepIsolationForest": "estimators",
    "DetectorEnsemble": "estimators",
    "ExtendedIsolationForest": "estimators",
    "FunctionalIsolationForest": "estimators",
    "GeneralizedIsolationForest": "estimators",
    "IsolationForest": "estimators",
    "Monitor": "monitor",
    "RobustIsolationForest": "estimators",
    "StreamingIsolationForest": "estimators",
    "TemporalIsolationForest": "estimators",
    "WindowIsolationForest": "estimators",
    "compare": "estimators.judging",
    "evaluate": "estimators.judging",
    "from_sklearn": "estimators",
    "load": "estimators",
}
__all__ = ["BackendError", "BackendWarning", "DataWarning", "InputError", "ModelFileError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
