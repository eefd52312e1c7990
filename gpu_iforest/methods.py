"""The registry: each kind of forest, by the name that the command line and the model file use.

A kind is the class named here, in `detectors/kinds/<name>.py`. This file imports nothing, so that
`--help` can list the kinds without loading NumPy. `detectors.METHODS` has the classes themselves.
"""

KINDS = {
    "robust": "RobustFit",
    "temporal": "TemporalFit",
    "extended": "ExtendedFit",
    "generalized": "GeneralizedFit",
    "standard": "StandardFit",
    "streaming": "StreamingFit",
    "functional": "FunctionalFit",
    "deep": "DeepFit",
    "window": "WindowFit",
}
METHOD_NAMES = tuple(KINDS)
