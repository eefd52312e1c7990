"""Moving vectors to and from memory. Indices count elements, and nothing checks them."""

from collections import namedtuple
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from gpu_iforest.backends.cpu.compiler import intrinsic, jit
from gpu_iforest.backends.cpu.packing import FIELD_TYPES
from gpu_iforest.backends.cpu.target import AVX2, AVX512
from gpu_iforest.backends.cpu.vectors import I32, Vector, call, length_of, pack, shuffle, unpack

_BYTES, _WORD = ir.IntType(8).as_pointer(), ir.IntType(8 * np.dtype(np.intp).itemsize)
_OBJECT_HEADER = object.__basicsize__
_PERMUTE = "llvm.x86.avx512.permvar.si.512" if AVX512 else "llvm.x86.avx2.permd"
_PERMUTE_TWO = "llvm.x86.avx512.vpermi2var.d.512"


def _slots(builder: Any, base: Any, index: Any, part: Any, count: int) -> list[Any]:
    """Pointers to `count` registers that lie one after another, from base[index] on."""
    start = builder.bitcast(builder.gep(base, [index]), part.as_pointer())
    return [builder.gep(start, [I32(number)]) for number in range(count)]


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.intp, dtype), emit


@intrinsic
def address(_: Any, base: Any) -> Any:
    return types.intp(base), lambda _, builder, __, values: builder.ptrtoint(values[0], _WORD)


def _numba_type(kind: Any) -> Any:
    """That of a ctypes number, whose `_type_` is a code such as "f", or of a pointer to one."""
    inner = kind._type_
    return from_dtype(np.dtype(inner)) if isinstance(inner, str) else types.CPointer(_numba_type(inner))


_PACKED = types.NamedTuple([*map(_numba_type, FIELD_TYPES.values())], namedtuple("Forest", FIELD_TYPES))


@intrinsic
def unpacked(_: Any, address: Any) -> Any:
    """The `Packed` at an address, whose fields are numbers, and pointers to index."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], context.get_value_type(_PACKED).as_pointer()))

    return _PACKED(types.intp), emit


@jit
def array_layout(array: int) -> tuple[int, Any, Any]:
    """The data's address, shape and strides, from the address of a NumPy array object.

    They lie where NumPy's C interface fixes them. Asking from Python takes as long as scoring a row.
    """
    fields = pointer(array + _OBJECT_HEADER, np.intp)
    return fields[0], pointer(fields[2], np.intp), pointer(fields[3], np.intp)


@intrinsic(prefer_literal=True)
def load(_: Any, base: Any, index: Any, length: Any) -> Any:
    """base[index : index + length]. `length` is as for `length_of`."""
    result = Vector(base.dtype, length_of(length))

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        slots = _slots(builder, values[0], values[1], result.register, result.parts)
        return pack(builder, [builder.load(slot, align=1) for slot in slots])

    return result(base, types.intp, length), emit


@intrinsic
def store(_: Any, base: Any, index: Any, vector: Any) -> Any:
    """base[index : index + len(vector)] = vector."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        parts = unpack(builder, values[2])
        slots = _slots(builder, values[0], values[1], parts[0].type, len(parts))
        for part, slot in zip(parts, slots, strict=True):
            builder.store(part, slot, align=1)

    return (types.void(base, types.intp, vector), emit) if base.dtype == vector.dtype else None


@intrinsic
def gather(_: Any, base: Any, indices: Any, step: Any) -> Any:
    """The elements that lie `indices * step` bytes from `base`, for one register of indices.

    Plain loads, which are no slower than the gather instructions and exist everywhere.
    """
    result = indices.of(base.dtype)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        start, part = builder.bitcast(values[0], _BYTES), builder.extract_value(values[1], 0)
        found = result.register(ir.Undefined)
        for lane in map(I32, range(result.lanes)):
            index = builder.zext(builder.extract_element(part, lane), values[2].type)
            address = builder.bitcast(builder.gep(start, [builder.mul(index, values[2])]), values[0].type)
            found = builder.insert_element(found, builder.load(address, align=1), lane)
        return pack(builder, [found])

    return result(base, indices, types.intp), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start bringing a line into the second-level cache. Any address is safe."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        line = builder.inttoptr(values[0], _BYTES)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    return types.void(types.intp), emit


@intrinsic
def lookup(_: Any, table: Any, indices: Any) -> Any:
    """table[indices % len(table)], for up to TABLE 32-bit values: a permute, with no memory access."""
    result = indices.of(table.dtype)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        entries, parts = (unpack(builder, value) for value in values)
        if not AVX2:
            only = shuffle(builder, entries[0], entries[0], [0] * result.lanes)
            return pack(builder, [only] * len(parts))
        first, *second = (builder.bitcast(register, parts[0].type) for register in entries)
        name = _PERMUTE_TWO if second else _PERMUTE
        found = [call(builder, name, part.type, first, part, *second) for part in parts]
        return pack(builder, [builder.bitcast(part, result.register) for part in found])

    return result(table, indices), emit
