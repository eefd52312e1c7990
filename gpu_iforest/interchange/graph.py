"""Writing an ONNX graph by running NumPy code on stand-ins for arrays. It gives NumPy's bits."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

from gpu_iforest.forest.columns import MAX_VALUE, MIN_PEAK

_ARITHMETIC = {np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.matmul: "MatMul"}
_ARITHMETIC |= {np.negative: "Neg", np.abs: "Abs", np.sqrt: "Sqrt", np.rint: "Round"}
_ARITHMETIC |= {np.maximum: "Max", np.minimum: "Min"}
_TESTS = {np.less: "Less", np.greater: "Greater", np.equal: "Equal", np.isnan: "IsNaN"}
_TESTS |= {np.bitwise_and: "And", np.bitwise_or: "Or", np.invert: "Not"}
_POWERS = np.ldexp(np.float32(1), np.arange(int(np.log2(MIN_PEAK)), int(np.log2(MAX_VALUE)) + 1))[:, None]


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """`graph.Add(a, b, **attributes)` adds that operator, and returns its result.

    An input is a `Tensor` or a constant. The result is of `dtype`, or else of the first input's.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = {}  # by value, so that each is stored once
        self._numbers = count()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, dtype: Any = None, result: str = "", **attributes: Any) -> Tensor:
            result = result or f"{operator}_{next(self._numbers)}"
            names = list(map(self._named, inputs))
            # The node is named too: onnxruntime 1.19 refuses a graph after it has fused nameless ones.
            self.nodes.append(helper.make_node(operator, names, [result], result, **attributes))
            return Tensor(self, result, dtype or inputs[0].dtype)

        return add

    def _named(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name

    def changed_if(self, condition: Any, values: Any, change: Callable[[Any], Any]) -> Any:
        """`values`, put through `change` only when the scalar `condition` holds."""
        branches, outer = {}, self.nodes
        for name, build in (("then_branch", change), ("else_branch", self.Identity)):
            self.nodes = []
            result = build(values).described(None)
            branches[name] = helper.make_graph(self.nodes, name, [], [result])
        self.nodes = outer
        return self.If(condition, dtype=values.dtype, **branches)


def _alike(*operands: Any) -> list[Any]:
    """In the one type that NumPy would work in."""
    dtype = np.result_type(*(each.dtype if isinstance(each, Tensor) else each for each in operands))
    return [each.astype(dtype) if isinstance(each, Tensor) else np.asarray(each, dtype) for each in operands]


class Tensor(NDArrayOperatorsMixin):
    """A value in a graph, with the few array operations that the arithmetic in `forest` uses."""

    def __init__(self, graph: Graph, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def described(self, shape: list[int | str] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), shape)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        g = self.graph
        if (function, method) == (np.fmax, "reduce"):
            return self.max(**options)
        if function is np.ldexp:  # for powers from -127 to 0, which index from the end
            return self * g.Gather(np.ldexp(1.0, np.r_[0, -127:0]), operands[1])
        if function is np.spacing:  # of a column of peaks. With no operator for a float's bits, compare.
            # The shapes are stated, since onnxruntime 1.21 does not reduce a tensor with no rows.
            return (~(self.reshape(1, -1) < _POWERS) * (_POWERS / 2**23)).max(0).reshape(-1, 1)
        if function in _TESTS:
            return getattr(g, _TESTS[function])(*_alike(*operands), dtype=bool)
        return getattr(g, _ARITHMETIC[function])(*_alike(*operands))

    def __array_function__(self: Any, function: Any, _: Any, operands: Any, __: Any) -> Any:
        g = self.graph
        if function is np.where:
            choices = _alike(*operands[1:])
            return g.Where(operands[0], *choices, dtype=choices[0].dtype)
        if function is np.clip:  # Clip does not promise to keep NaN.
            low, high = operands[1:]
            return np.where(self > high, high, np.where(self < low, low, self))
        if function is np.zeros_like:
            return g.Expand(self.dtype.type(0), g.Shape(self))
        return g.Concat(*operands[0], axis=0) if function is np.concatenate else NotImplemented

    def __getitem__(self, indices: Any) -> Any:
        """An array may only be the last index."""
        g, found, axis = self.graph, self, 0
        for index in indices if isinstance(indices, tuple) else [indices]:
            if index is None:
                found = g.Unsqueeze(found, [axis])
            elif not isinstance(index, slice):
                found = g.Gather(found, index, axis=axis)
            elif index != slice(None):
                found = g.Slice(found, [index.start or 0], [index.stop or 2**62], [axis], [index.step or 1])
            axis += not isinstance(index, int)
        return found

    def __setitem__(self, rows: "Tensor", value: float) -> None:
        self.name = self.graph.Where(rows[:, None], self.dtype.type(value), self).name

    @property
    def T(self) -> "Tensor":
        return self.graph.Transpose(self)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> "Tensor":
        return self if dtype == self.dtype else self.graph.Cast(self, to=element_type(dtype), dtype=dtype)

    def reshape(self, *shape: int) -> "Tensor":
        return self.graph.Reshape(self, shape)

    def sum(self, axis: int) -> "Tensor":
        return self.graph.ReduceSum(self, [axis], keepdims=0)

    def max(self: Any, axis: Any, keepdims: bool = False, initial: Any = None) -> Any:
        """With an `initial` value, NaN is passed over."""
        values = self if initial is None else np.where(self > initial, self, initial)
        return self.graph.ReduceMax(values, np.ravel(axis), keepdims=int(keepdims))

    def any(self, axis: Any) -> Any:
        return self.astype(np.float32).max(axis) > 0

    def all(self, axis: int) -> Any:
        return ~(~self).any(axis)
