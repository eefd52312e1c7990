"""What a kernel is called with: a `Packed` model, whose fields it reads as attributes, and a `Call`.

A kernel returns nothing, and neither allocates nor raises.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from gpu_iforest.backends.cpu.memory import pointer
from gpu_iforest.backends.cpu.models import CACHE_LINE
from gpu_iforest.backends.cpu.packing import Packed
from gpu_iforest.backends.cpu.vectors import intrinsic, jit


class Rows(NamedTuple):
    """Float32 or float64 readings. The strides are in bytes."""

    address: int
    length: int
    row_stride: int
    column_stride: int
    item_size: int


class Call(NamedTuple):
    rows: Rows
    starts: Any  # the sorted rows at which the past begins afresh
    runs: int  # how many those are
    scores: int  # whether scores are wanted, or paths
    results: Any  # float64
    pitch: int  # between the results' rows, where they are a table
    work: int  # the address of a work area, on a cache line


class _NumpyArray(Packed):
    """An array object, as NumPy's C interface fixes it. Asking from Python is as slow as scoring a row."""

    FIELDS: ClassVar = {f"header {word}": int for word in range(object.__basicsize__ // 8)}
    FIELDS |= {"data": int, "axes": np.int32, "shape": np.int64, "strides": np.int64}


class _Structure(types.Type):
    """The address of a `Packed`."""

    def __init__(self, kind: type[Packed]) -> None:
        self.fields = kind.FIELDS
        super().__init__(kind.__name__)

    def field(self, name: str) -> Any:
        kind = self.fields[name]
        if issubclass(kind, Packed):
            return _Structure(kind)
        return from_dtype(np.dtype(kind)) if kind in (int, float) else types.CPointer(from_dtype(kind))


register_model(_Structure)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Structure

    def generic_resolve(self, structure: _Structure, name: str) -> Any:  # type: ignore[override]
        return structure.field(name)


@lower_getattr_generic(_Structure)
def _read_field(context: Any, builder: Any, structure: _Structure, start: Any, name: str) -> Any:
    place = builder.gep(start, [ir.IntType(64)(8 * list(structure.fields).index(name))])
    value = builder.load(builder.bitcast(place, context.get_value_type(structure.field(name)).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it may leave a loop
    return value


def _opener(kind: type[Packed]) -> Any:
    @intrinsic
    def opened(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return _Structure(kind)(address), emit

    return opened


def entry(kernel: Any) -> Any:
    """The function that Python calls. `kernel` names its model's class in its first annotation."""
    opened, array, run = (
        _opener(next(iter(kernel.__annotations__.values()))),
        _opener(_NumpyArray),
        jit(kernel),
    )

    def call(
        model: int, rows: int, item_size: int, starts: int, scores: int, results: int, work: int
    ) -> None:
        given, runs, found = array(rows), array(starts), array(results)
        readings = Rows(given.data, given.shape[0], given.strides[0], given.strides[1], item_size)
        pitch, area = found.strides[0] // 8, array(work).data + CACHE_LINE - 1 & -CACHE_LINE
        firsts, floats = pointer(runs.data, np.int64), pointer(found.data, np.float64)
        run(opened(model), Call(readings, firsts, runs.shape[0], scores, floats, pitch, area))

    return call


@jit
def some_rows(rows: Rows, first: int, most: int) -> Rows:
    start, length = rows.address + first * rows.row_stride, min(most, rows.length - first)
    return Rows(start, length, rows.row_stride, rows.column_stride, rows.item_size)
