"""Models that come from scikit-learn, and models that go to ONNX."""

import os
from typing import Any

from gpu_iforest import extras
from gpu_iforest.atomic import replacing
from gpu_iforest.detectors import Detector, Model
from gpu_iforest.detectors.kinds.temporal import TemporalDetector
from gpu_iforest.errors import InputError

ONNX_DTYPES = ("float32", "float64")


def to_onnx(model: Model, path: str | os.PathLike[str] | None = None, dtype: str = "float32") -> Any:
    """The model as an `onnx.ModelProto` whose input is of `dtype`, also written to `path` if one is given."""
    if model.by is not None:
        raise InputError(
            f"a fleet can't be exported to ONNX, as it has a forest for each {model.by!r}: "
            "export one at a time with gpu_iforest.load(path)[group].to_onnx(...)"
        )
    detector = model.detector
    if type(detector) not in (Detector, TemporalDetector):
        raise InputError(
            f"the {detector.settings.method} forest can't be exported to ONNX: "
            "the standard, extended, robust, temporal and generalized forests can"
        )
    from gpu_iforest.tables import Schema

    schema = Schema.from_dict(model.reading["schema"]) if "schema" in model.reading else Schema(())
    if coded := schema.coded_columns():
        raise InputError(
            f"ONNX takes each row's numbers as they are, and the model watches {coded}: "
            "fit it again without them (--exclude)"
        )
    if dtype not in ONNX_DTYPES:
        raise InputError(f"dtype must be {' or '.join(map(repr, ONNX_DTYPES))}; got {dtype!r}")
    extras.require("onnx", "onnx")
    from gpu_iforest.interchange.onnx_model import exported

    graph = exported(detector, model.names, schema, dtype)
    if path is not None:
        with replacing(path) as draft:
            draft.write_bytes(graph.SerializeToString())
    return graph
