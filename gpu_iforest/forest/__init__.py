"""The tensors of a fitted forest, what makes them valid, and the arithmetic that defines a score.

The ONNX export runs that arithmetic on stand-ins for arrays, so it keeps to what `interchange.graph` offers.
"""

from gpu_iforest.forest.forest import Forest
from gpu_iforest.forest.limits import Limits
from gpu_iforest.forest.oblique import Envelope, Normals, Relations
from gpu_iforest.forest.record import Record
from gpu_iforest.forest.scaling import Scaling
from gpu_iforest.forest.trees import LEAF_ONE, Trees

__all__ = ["LEAF_ONE", "Envelope", "Forest", "Limits", "Normals", "Record", "Relations", "Scaling", "Trees"]
