"""The tensors of a fitted forest, what makes them valid, and the arithmetic that defines a score.

The ONNX export runs that arithmetic on stand-ins for arrays, so it keeps to what `interchange.graph` offers.
"""

from gpu_iforest.forest.columns import Envelope, Normals, Relations, Scaling
from gpu_iforest.forest.forest import LEAF_ONE, Forest, Trees
from gpu_iforest.forest.limits import Limits
from gpu_iforest.forest.record import Record

__all__ = ["LEAF_ONE", "Envelope", "Forest", "Limits", "Normals", "Record", "Relations", "Scaling", "Trees"]
