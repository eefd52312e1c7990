"""A temporal forest's own arithmetic, run on stand-ins for arrays so that it writes ONNX operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_iforest.forest.views import Past
from gpu_iforest.interchange.graph import Graph


def _operator(name: str, swapped: bool = False, dtype: Any = None) -> Callable[..., "Tensor"]:
    def apply(self: "Tensor", *others: Any) -> "Tensor":
        inputs = [self.name, *map(self.operand, others)]
        return self.made(getattr(self.graph, name)(*(inputs[::-1] if swapped else inputs)), dtype)

    return apply


class Tensor:
    """A value in a graph, with the few array operations that `forest.views` and `forest.temporal` use."""

    __array_ufunc__ = None  # so that a NumPy operand leaves the operation to this one

    def __init__(self, graph: Graph, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def made(self, name: str, dtype: Any = None) -> "Tensor":
        return Tensor(self.graph, name, dtype or self.dtype)

    def operand(self, other: Any) -> Any:
        return other.name if isinstance(other, Tensor) else np.asarray(other, self.dtype)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __rsub__, __rtruediv__, __rmatmul__ = (_operator(name, True) for name in ("Sub", "Div", "MatMul"))
    __lt__, __gt__ = (_operator(name, dtype=bool) for name in ("Less", "Greater"))
    __and__, __or__, __invert__ = map(_operator, ("And", "Or", "Not"))

    def __getitem__(self, places: np.ndarray) -> "Tensor":
        return self.made(self.graph.Gather(self.name, places))

    def astype(self, dtype: Any) -> "Tensor":
        return self.made(self.graph.cast(self.name, dtype), dtype)

    def reshape(self, *shape: int) -> "Tensor":
        return self.made(self.graph.Reshape(self.name, shape))

    def max(self, axis: int) -> "Tensor":
        return self.made(self.graph.highest(self.name, axis))

    def sum(self, axis: int) -> "Tensor":
        return self.made(self.graph.ReduceSum(self.name, [axis], keepdims=0))


class GraphPast(Past):
    """The rows of `readings` as one run."""

    abs, sqrt, rint, maximum = (staticmethod(_operator(name)) for name in ("Abs", "Sqrt", "Round", "Max"))
    isnan = staticmethod(_operator("IsNaN", dtype=bool))

    def __init__(self, g: Graph, readings: str) -> None:
        count = g.Gather(g.Shape(readings), 0)
        super().__init__(Tensor(g, g.Range(0, count, 1), np.int64))

    @staticmethod
    def where(mask: Tensor, *choices: Any) -> Tensor:
        like = next(choice for choice in choices if isinstance(choice, Tensor))
        return like.made(mask.graph.Where(mask.name, *map(like.operand, choices)))

    @staticmethod
    def concatenate(parts: list[Tensor]) -> Tensor:
        return parts[0].made(parts[0].graph.Concat(*(part.name for part in parts), axis=0))

    def earlier(self, values: Tensor, lag: int, otherwise: Any) -> Tensor:
        padded = values.graph.Pad(values.name, [lag, 0], values.operand(otherwise), [-1])
        return values.made(values.graph.part(padded, 0, -lag, -1))
