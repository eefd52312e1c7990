"""Fixed-length vectors for Numba, which compile straight to SIMD instructions.

A vector lives in one or more registers, and has the operators of a NumPy array. A scalar operand
takes the vector's type. Nothing is reordered, and only `multiply_add` may be fused, so results are
those of NumPy, bit for bit.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, overload_method, register_model, type_callable

from gpu_iforest.backends.cpu.compiler import intrinsic
from gpu_iforest.backends.cpu.target import LANES

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        self.lanes = min(length, LANES)
        self.parts = length // self.lanes
        super().__init__(f"Vector({dtype}, {length})")

    def of(self, dtype: Any) -> "Vector":
        return Vector(dtype, self.length)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        part = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        super().__init__(manager, kind, ir.ArrayType(part, kind.parts))


def length_of(length: Any) -> int:
    """A length that is known when compiling: a constant, or that of another vector."""
    return length.length if isinstance(length, Vector) else length.literal_value


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(part: Any) -> str:
    """How the names of LLVM's intrinsics spell a vector type."""
    return f"v{part.count}{part.element.intrinsic_name}"


def shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def split(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> list[Any]:
    """The registers of a vector, or of a scalar repeated to make a `wanted`."""
    if isinstance(kind, Vector):
        return cgutils.unpack_tuple(builder, value, kind.parts)
    scalar = context.cast(builder, value, kind, wanted.dtype)
    lone = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return [shuffle(builder, lone, lone, [0] * wanted.lanes)] * wanted.parts


def elementwise(function: Any, arity: int, emit: Callable[..., Any], result: Any = None) -> None:
    """Define `function` on vectors: `emit(builder, is_float, *registers)` makes one register of it."""

    def operand(kinds: Sequence[Any]) -> Vector | None:
        """The type that the operands share: that of the last vector, as a mask comes first."""
        return next((kind for kind in reversed(kinds) if isinstance(kind, Vector)), None)

    def result_of(*kinds: Any) -> Vector | None:
        shared = operand(kinds)
        return shared and shared.of(result or shared.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shared: Any = operand(signature.args)
        columns = [
            split(context, builder, *pair, shared) for pair in zip(values, signature.args, strict=True)
        ]
        is_float = isinstance(shared.dtype, types.Float)
        parts = [emit(builder, is_float, *registers) for registers in zip(*columns, strict=True)]
        return cgutils.pack_array(builder, parts)

    typers = (lambda a: result_of(a), lambda a, b: result_of(a, b), lambda a, b, c: result_of(a, b, c))
    type_callable(function)(lambda _: typers[arity - 1])
    patterns = [(Vector,), (Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for pattern in [*patterns, (Vector, types.Any, types.Any)]:
        if len(pattern) == arity:
            lower_builtin(function, *pattern)(lower)


def where(mask: Any, chosen: Any, otherwise: Any) -> Any:
    """As np.where. One of the choices may be a scalar."""


def larger(candidate: Any, best: Any) -> Any:
    """The larger of two floats, or `best` if either is NaN."""


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where that is quicker: only for sums that are exact either way."""


def count_bits(values: Any) -> Any:
    """The number of bits set in each integer."""


def _arithmetic(name: str, on_integers: str, on_floats: str) -> None:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return getattr(builder, on_floats if is_float else on_integers)(a, b)

    for spelling in (f"__{name}__", f"__i{name}__"):
        elementwise(getattr(operator, spelling), 2, emit)


def _comparison(function: Any, sign: str) -> None:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return (builder.fcmp_ordered if is_float else builder.icmp_signed)(sign, a, b)

    elementwise(function, 2, emit, types.boolean)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, _, a, *rest: call(builder, f"llvm.{name}.{suffix(a.type)}", a.type, a, *rest)


_arithmetic("add", "add", "fadd")
_arithmetic("sub", "sub", "fsub")
_arithmetic("mul", "mul", "fmul")
_arithmetic("truediv", "", "fdiv")
_arithmetic("and", "and_", "")
_arithmetic("or", "or_", "")
_arithmetic("lshift", "shl", "")
_comparison(operator.lt, "<")
_comparison(operator.gt, ">")
elementwise(operator.neg, 1, lambda builder, is_float, a: (builder.fneg if is_float else builder.neg)(a))
elementwise(np.isnan, 1, lambda builder, _, a: builder.fcmp_unordered("uno", a, a), types.boolean)
elementwise(abs, 1, _llvm("fabs"))
elementwise(np.rint, 1, _llvm("rint"))
elementwise(count_bits, 1, _llvm("ctpop"))
elementwise(multiply_add, 3, _llvm("fmuladd"))
elementwise(where, 3, lambda builder, _, *registers: builder.select(*registers))
elementwise(larger, 2, lambda builder, _, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


type_callable(len)(lambda _: lambda a: types.int64 if isinstance(a, Vector) else None)
lower_builtin(len, Vector)(lambda _, __, signature, ___: ir.IntType(64)(signature.args[0].length))


def _converted(source: Vector, dtype: Any, instruction: str) -> Any:
    result = source.of(dtype.instance_type)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        part = context.get_value_type(result).element
        registers = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [getattr(builder, instruction)(one, part) for one in registers])

    return result(source, dtype), emit


@intrinsic
def convert(_: Any, source: Any, dtype: Any) -> Any:
    """As `astype`, between signed integers and floats. Integers may only widen."""
    old, new = source.dtype, dtype.instance_type
    if isinstance(old, types.Integer):
        return _converted(source, dtype, "sext" if isinstance(new, types.Integer) else "sitofp")
    resize = "fpext" if new.bitwidth > old.bitwidth else "fptrunc"
    return _converted(source, dtype, "fptosi" if isinstance(new, types.Integer) else resize)


@intrinsic
def view(_: Any, source: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    return _converted(source, dtype, "bitcast")


@overload_method(Vector, "astype", inline="always")
def _astype(vector, dtype):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """Lets `half_power` compile for vectors. Numba wants this annotated as the lambda is: not at all."""
    return lambda vector, dtype: convert(vector, dtype)


type_callable(np.ldexp)(lambda _: lambda a, b: a if isinstance(a, Vector) else None)


@lower_builtin(np.ldexp, Vector, Vector)
def _ldexp(_: Any, builder: Any, __: Any, values: Any) -> Any:
    """For float64, where 2**exponent is a normal number."""
    parts = []
    for mantissa, exponent in zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True):
        wide = ir.VectorType(ir.IntType(64), exponent.type.count)
        power = builder.shl(builder.add(builder.sext(exponent, wide), wide(1023)), wide(52))
        parts.append(builder.fmul(mantissa, builder.bitcast(power, mantissa.type)))
    return cgutils.pack_array(builder, parts)


@intrinsic(prefer_literal=True)
def full(_: Any, length: Any, value: Any, dtype: Any) -> Any:
    """As np.full. `length` is as for `length_of`."""
    result = Vector(dtype.instance_type, length_of(length))

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, split(context, builder, values[1], value, result))

    return result(length, value, dtype), emit


@intrinsic(prefer_literal=True)
def arange(_: Any, length: Any) -> Any:
    """0 to length - 1, as int32. `length` is a constant."""
    result = Vector(types.int32, length.literal_value)

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        part, numbers = ir.VectorType(I32, result.lanes), np.arange(result.length).reshape(result.parts, -1)
        return cgutils.pack_array(builder, [part(row) for row in numbers.tolist()])

    return result(length), emit


@intrinsic
def any_true(_: Any, mask: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        merged, *others = cgutils.unpack_tuple(builder, values[0])
        for other in others:
            merged = builder.or_(merged, other)
        return call(builder, f"llvm.vector.reduce.or.{suffix(merged.type)}", ir.IntType(1), merged)

    return types.boolean(mask), emit


@intrinsic
def by_register(typing: Any, function: Any, vectors: Any, shared: Any) -> Any:
    """function(*vectors, *shared), finishing with each register of `vectors` before starting the next.

    A long expression on whole vectors has more values alive at once than there are registers.
    """
    single = function.get_call_type(typing, (*[Vector(v.dtype, LANES) for v in vectors], *shared), {})

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        whole, others = (cgutils.unpack_tuple(builder, value) for value in values[1:])
        parts = []
        for registers in zip(*(cgutils.unpack_tuple(builder, vector) for vector in whole), strict=True):
            arguments = [*(cgutils.pack_array(builder, [register]) for register in registers), *others]
            parts.append(builder.extract_value(context.get_function(function, single)(builder, arguments), 0))
        return cgutils.pack_array(builder, parts)

    return vectors[0].of(single.return_type.dtype)(function, vectors, shared), emit
