"""Writing an ONNX graph as expressions."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """`graph.Add(a, b, **attributes)` adds that operator, and returns the name of its result.

    An input is such a name, or else a constant, of the type that NumPy gives it.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._numbers = count()

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*inputs: Any, result: str = "", **attributes: Any) -> str:
            result = result or f"{operator}_{next(self._numbers)}"
            names = list(map(self._named, inputs))
            # The node is named too: onnxruntime 1.19 refuses a graph after it has fused nameless ones.
            self.nodes.append(helper.make_node(operator, names, [result], result, **attributes))
            return result

        return add

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{next(self._numbers)}"))
        return self.constants[-1].name

    def cast(self, values: str, dtype: Any) -> str:
        return self.Cast(values, to=element_type(dtype))

    def part(self, values: str, start: int, stop: int, axis: int = 0) -> str:
        return self.Slice(values, [start], [stop], [axis])

    def highest(self, values: str, *axes: int) -> str:
        return self.ReduceMax(values, list(axes), keepdims=0)

    def anywhere(self, flags: str, *axes: int) -> str:
        return self.Greater(self.highest(self.cast(flags, np.float32), *axes), np.float32(0))

    def changed_if(self, condition: str, values: str, change: Callable[[str], str]) -> str:
        """Float32 `values`, put through `change` only when the scalar `condition` holds."""
        branches, outer = {}, self.nodes
        for name, build in (("then_branch", change), ("else_branch", self.Identity)):
            self.nodes = []
            result = helper.make_tensor_value_info(build(values), element_type(np.float32), None)
            branches[name] = helper.make_graph(self.nodes, name, [], [result])
        self.nodes = outer
        return self.If(condition, **branches)
