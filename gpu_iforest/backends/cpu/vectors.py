"""Fixed-length vectors for Numba, which compile straight to SIMD instructions.

A vector lives in one or more registers, and has the operators of a NumPy array. A scalar operand takes the
vector's type. `min` and `max` are Python's, lane by lane: with a NaN they give their first operand. Nothing
is reordered, and only `multiply_add` may be fused, so results are those of NumPy, bit for bit.

Indices into memory count elements, and nothing checks them.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from inspect import signature
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.extending import lower_builtin, models, overload, overload_method, register_model, type_callable

from gpu_iforest.backends.cpu.target import AVX2, AVX512, LANES

intrinsic: Any = extending.intrinsic  # Numba's annotation expects callers to pass the typing context.
jit: Any = extending.register_jitable(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""As `numba.njit`, for functions that only kernels call."""

I32, I64, BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_PERMUTE = "llvm.x86.avx512.permvar.si.512" if AVX512 else "llvm.x86.avx2.permd"
_PERMUTE_TWO = "llvm.x86.avx512.vpermi2var.d.512"


class Vector(types.Type):
    """`length` is known when compiling: a number, a constant of a kernel's, or another vector."""

    def __init__(self, dtype: Any, length: Any) -> None:
        self.dtype = dtype
        self.length: int = getattr(length, "length", None) or getattr(length, "literal_value", length)
        self.lanes = min(self.length, LANES)
        self.parts = self.length // self.lanes
        self.register = ir.VectorType(llvm_type(dtype), self.lanes)
        super().__init__(f"Vector({dtype}, {self.length})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.parts))


def llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def _pack(builder: Any, registers: Sequence[Any]) -> Any:
    vector = ir.ArrayType(registers[0].type, len(registers))(ir.Undefined)
    for place, register in enumerate(registers):
        vector = builder.insert_value(vector, register, place)
    return vector


def _unpack(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_value(vector, place) for place in range(len(vector.type))]


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(_: Any, builder: Any, call: Any, values: Any) -> Any:
        pairs = zip(values, call.args, strict=True)
        operands = (_unpack(builder, value) if isinstance(kind, Vector) else value for value, kind in pairs)
        found = emit(builder, call.return_type, *operands)
        return _pack(builder, found) if isinstance(found, list) else found

    return lower


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Define a function for kernels, whose type is `result(*its operands' types)`, by the code that it emits.

    The decorated function is given LLVM's builder, that type, and the operands. Vectors come, and go back,
    as lists of registers.
    """

    def define(emit: Callable[..., Any]) -> Any:
        typed: Any = lambda _, *kinds: (result(*kinds)(*kinds), _lowering(emit))  # noqa: E731
        typed.__signature__ = signature(partial(emit, None))  # Numba takes away one more.
        return intrinsic(prefer_literal=True)(typed)

    return define


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic. {} in its name stands for the type of the first argument."""
    if "{}" in name:
        name = name.format(f"v{arguments[0].type.count}{arguments[0].type.element.intrinsic_name}")
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def _is_whole(register: Any) -> bool:
    return isinstance(register.type.element, ir.IntType)


def _cast(builder: Any, register: Any, element: Any) -> Any:
    """A register of other elements, between signed integers and floats."""
    if not isinstance(element, ir.IntType):
        between_floats = builder.fpext if element == ir.DoubleType() else builder.fptrunc
        cast = builder.sitofp if _is_whole(register) else between_floats
    else:
        between_integers = builder.sext if element == I64 else builder.trunc
        cast = between_integers if _is_whole(register) else builder.fptosi
    return cast(register, ir.VectorType(element, register.type.count))


def _repeated(builder: Any, scalar: Any, register: Any) -> Any:
    """A scalar in every lane of the type `register`."""
    lone = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    lone = _cast(builder, lone, register.element)
    return shuffle(builder, lone, lone, [0] * register.count)


def _elementwise(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    """Define `function` on vectors: `emit(builder, *registers)` makes one register of it.

    The operands share the type of the last vector, as a mask comes first.
    """

    def typer(*kinds: Any) -> Vector | None:
        vectors = [kind for kind in kinds if isinstance(kind, Vector)]
        return Vector(result or vectors[-1].dtype, vectors[-1]) if vectors else None

    def emit_each(builder: Any, _: Vector, *operands: Any) -> list[Any]:
        last = [each for each in operands if isinstance(each, list)][-1]
        columns = [
            each if isinstance(each, list) else [_repeated(builder, each, last[0].type)] * len(last)
            for each in operands
        ]
        return [emit(builder, *registers) for registers in zip(*columns, strict=True)]

    typer.__signature__ = operands = signature(partial(emit, None))  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    for pattern in product([Vector, types.Number], repeat=len(operands.parameters)):
        if Vector in pattern:
            lower_builtin(function, *pattern)(_lowering(emit_each))


def _arithmetic(on_integers: str, on_floats: str, builder: Any, a: Any, b: Any) -> Any:
    return getattr(builder, on_integers if _is_whole(a) else on_floats)(a, b)


def _compare(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return (builder.icmp_signed if _is_whole(a) else builder.fcmp_ordered)(sign, a, b)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where that is quicker: only for sums that are exact either way."""


_OPERATORS = {"add": ("add", "fadd"), "sub": ("sub", "fsub"), "mul": ("mul", "fmul"), "truediv": ("", "fdiv")}
for _name, _both in (_OPERATORS | {"and": ("and_", ""), "or": ("or_", ""), "lshift": ("shl", "")}).items():
    _elementwise(getattr(operator, f"__{_name}__"), partial(_arithmetic, *_both))
    _elementwise(getattr(operator, f"__i{_name}__"), partial(_arithmetic, *_both))
_elementwise(operator.lt, partial(_compare, "<"), types.boolean)
_elementwise(operator.gt, partial(_compare, ">"), types.boolean)
_elementwise(min, lambda builder, a, b: builder.select(_compare("<", builder, b, a), b, a))
_elementwise(max, lambda builder, a, b: builder.select(_compare(">", builder, b, a), b, a))
_elementwise(np.where, lambda builder, mask, a, b: builder.select(mask, a, b))
_elementwise(operator.neg, lambda builder, a: (builder.neg if _is_whole(a) else builder.fneg)(a))
_elementwise(np.isnan, lambda builder, a: builder.fcmp_unordered("uno", a, a), types.boolean)
_elementwise(abs, lambda builder, a: call_llvm(builder, "llvm.fabs.{}", a.type, a))
_elementwise(np.rint, lambda builder, a: call_llvm(builder, "llvm.rint.{}", a.type, a))
_elementwise(np.sqrt, lambda builder, a: call_llvm(builder, "llvm.sqrt.{}", a.type, a))
_elementwise(np.bitwise_count, lambda builder, a: call_llvm(builder, "llvm.ctpop.{}", a.type, a))
_elementwise(multiply_add, lambda builder, a, b, c: call_llvm(builder, "llvm.fmuladd.{}", a.type, a, b, c))
type_callable(len)(lambda _: lambda a: types.int64 if isinstance(a, Vector) else None)
lower_builtin(len, Vector)(lambda _, __, call, ___: I64(call.args[0].length))


@instruction(lambda vector, dtype: Vector(dtype.instance_type, vector))
def convert(builder: Any, result: Vector, vector: Any, dtype: Any) -> Any:
    """As `astype`, between signed integers and floats."""
    return [_cast(builder, part, result.register.element) for part in vector]


@instruction(lambda vector, dtype: Vector(dtype.instance_type, vector))
def view(builder: Any, result: Vector, vector: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    return [builder.bitcast(part, result.register) for part in vector]


# These let `half_power` compile for vectors. The second is for float64, where 2**power is a normal number.
overload_method(Vector, "astype")(lambda vector, dtype: lambda vector, dtype: convert(vector, dtype))


@overload(np.ldexp, strict=False)
def _ldexp(values: Any, power: Any) -> Any:
    if isinstance(values, Vector):
        return lambda values, power: values * view((convert(power, np.int64) + 1023) << 52, np.float64)
    return None


@instruction(lambda length, value, dtype: Vector(dtype.instance_type, length))
def full(builder: Any, result: Vector, length: Any, value: Any, dtype: Any) -> Any:
    return [_repeated(builder, value, result.register)] * result.parts


@instruction(lambda length: Vector(types.int32, length))
def arange(builder: Any, result: Vector, length: Any) -> Any:
    return list(map(result.register, np.arange(result.length).reshape(result.parts, -1).tolist()))


@instruction(lambda register, places: register)
def rolled(builder: Any, result: Vector, register: Any, places: Any) -> Any:
    """As np.roll, for one register. `places` is a constant."""
    return [shuffle(builder, register[0], register[0], np.roll(range(LANES), places.constant).tolist())]


@instruction(lambda mask: types.boolean)
def any_true(builder: Any, result: Any, mask: Any) -> Any:
    return call_llvm(builder, "llvm.vector.reduce.or.{}", ir.IntType(1), reduce(builder.or_, mask))


@instruction(lambda table, indices: Vector(table.dtype, indices))
def lookup(builder: Any, result: Vector, table: Any, indices: Any) -> Any:
    """table[indices % len(table)], for up to TABLE 32-bit values: a permute, with no memory access."""
    if not AVX2:
        return [shuffle(builder, table[0], table[0], [0] * result.lanes)] * result.parts
    first, *second = (builder.bitcast(register, indices[0].type) for register in table)
    name = _PERMUTE_TWO if second else _PERMUTE
    found = [call_llvm(builder, name, part.type, first, part, *second) for part in indices]
    return [builder.bitcast(part, result.register) for part in found]


@intrinsic
def by_register(typing: Any, function: Any, vectors: Any, shared: Any) -> Any:
    """function(*vectors, *shared), finishing with each register of `vectors` before starting the next.

    A long expression on whole vectors has more values alive at once than there are registers.
    """
    single = typing.resolve_function_type(function, (*(Vector(v.dtype, LANES) for v in vectors), *shared), {})

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        call, rest, found = context.get_function(function, single), _unpack(builder, values[2]), []
        for parts in zip(*(_unpack(builder, vector) for vector in _unpack(builder, values[1])), strict=True):
            found += _unpack(builder, call(builder, [*(_pack(builder, [part]) for part in parts), *rest]))
        return _pack(builder, found)

    return Vector(single.return_type.dtype, vectors[0])(function, vectors, shared), emit


@instruction(lambda address, dtype: types.CPointer(dtype.instance_type))
def pointer(builder: Any, result: Any, address: Any, dtype: Any) -> Any:
    """The array that starts at an address, or where another array does."""
    return (builder.inttoptr if address.type == I64 else builder.bitcast)(address, llvm_type(result))


@instruction(lambda base: types.int64)
def address(builder: Any, result: Any, base: Any) -> Any:
    return builder.ptrtoint(base, I64)


@instruction(lambda base, count: base)
def after(builder: Any, result: Any, base: Any, count: Any) -> Any:
    """base[count:]."""
    return builder.gep(base, [count])


def _slots(builder: Any, base: Any, index: Any, register: Any, count: int) -> list[Any]:
    """Pointers to `count` registers that lie one after another, from base[index] on."""
    start = builder.bitcast(builder.gep(base, [index]), register.as_pointer())
    return [builder.gep(start, [I32(number)]) for number in range(count)]


@instruction(lambda base, index, length: Vector(base.dtype, length))
def load(builder: Any, result: Vector, base: Any, index: Any, length: Any) -> Any:
    """base[index : index + length]."""
    slots = _slots(builder, base, index, result.register, result.parts)
    return [builder.load(slot, align=1) for slot in slots]


@instruction(lambda base, index, vector: types.void if base.dtype == vector.dtype else None)
def store(builder: Any, result: Any, base: Any, index: Any, vector: Any) -> None:
    """base[index : index + len(vector)] = vector."""
    for part, slot in zip(vector, _slots(builder, base, index, vector[0].type, len(vector)), strict=True):
        builder.store(part, slot, align=1)


@instruction(lambda base, indices, step: Vector(base.dtype, indices))
def gather(builder: Any, result: Vector, base: Any, indices: Any, step: Any) -> Any:
    """The elements that lie `indices * step` bytes from `base`, for one register of indices.

    Plain loads, which are no slower than the gather instructions and exist everywhere.
    """
    start, found = builder.bitcast(base, BYTES), result.register(ir.Undefined)
    for lane in map(I32, range(result.lanes)):
        index = builder.zext(builder.extract_element(indices[0], lane), I64)
        element = builder.bitcast(builder.gep(start, [builder.mul(index, step)]), base.type)
        found = builder.insert_element(found, builder.load(element, align=1), lane)
    return [found]


@instruction(lambda address: types.void)
def prefetch(builder: Any, result: Any, address: Any) -> None:
    """Start bringing a line into the second-level cache. Any address is safe."""
    line = builder.inttoptr(address, BYTES)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
