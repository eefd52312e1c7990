"""Moving vectors to and from memory. Indices count elements, and nothing checks them."""

from typing import Any

from llvmlite import ir
from numba import types

from gpu_iforest.backends.cpu.target import AVX2, AVX512
from gpu_iforest.backends.cpu.vectors import (
    I32,
    Vector,
    call_llvm,
    intrinsic,
    jit,
    length_of,
    pack,
    shuffle,
    unpack,
)

_BYTES = ir.IntType(8).as_pointer()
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
    return types.int64(base), lambda _, builder, __, values: builder.ptrtoint(values[0], ir.IntType(64))


@jit
def recast(base: Any, dtype: Any) -> Any:
    return pointer(address(base), dtype)


@intrinsic
def after(_: Any, base: Any, count: Any) -> Any:
    """base[count:]."""
    return base(base, types.intp), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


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
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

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
        found = [call_llvm(builder, name, part.type, first, part, *second) for part in parts]
        return pack(builder, [builder.bitcast(part, result.register) for part in found])

    return result(table, indices), emit
