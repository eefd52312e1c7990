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
from numba import extending, types
from numba.extending import lower_builtin, models, overload, overload_method, register_model, type_callable

from gpu_iforest.backends.cpu.target import LANES

intrinsic: Any = extending.intrinsic  # Numba's annotation expects callers to pass the typing context.
jit: Any = extending.register_jitable(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""As `numba.njit`, for functions that only kernels call."""

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        self.lanes = min(length, LANES)
        self.parts = length // self.lanes
        super().__init__(f"Vector({dtype}, {length})")

    def of(self, dtype: Any) -> "Vector":
        return Vector(dtype, self.length)

    @property
    def register(self) -> Any:
        """The LLVM type of one of its parts."""
        bits = 1 if self.dtype == types.boolean else self.dtype.bitwidth
        floats = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
        return ir.VectorType(floats.get(self.dtype) or ir.IntType(bits), self.lanes)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.parts))


def pack(builder: Any, registers: Sequence[Any], kind: Any = None) -> Any:
    """One value of all the `registers`: a vector, unless another LLVM type is given."""
    vector = (kind or ir.ArrayType(registers[0].type, len(registers)))(ir.Undefined)
    for place, register in enumerate(registers):
        vector = builder.insert_value(vector, register, place)
    return vector


def unpack(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_value(vector, place) for place in range(len(vector.type))]


def length_of(length: Any) -> int:
    """A length that is known when compiling: a constant, or that of another vector."""
    return length.length if isinstance(length, Vector) else length.literal_value


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def suffix(part: Any) -> str:
    """How the names of LLVM's intrinsics spell a vector type."""
    return f"v{part.count}{part.element.intrinsic_name}"


def shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def _cast(builder: Any, register: Any, old: Any, new: Vector) -> Any:
    """A register of `old` values as one of a `new`, between signed integers and floats."""
    if isinstance(old, types.Float) != isinstance(new.dtype, types.Float):
        cast = builder.fptosi if isinstance(old, types.Float) else builder.sitofp
    elif isinstance(old, types.Float):
        cast = builder.fpext if new.dtype.bitwidth > old.bitwidth else builder.fptrunc
    else:
        cast = builder.sext if new.dtype.bitwidth > old.bitwidth else builder.trunc
    return cast(register, new.register)


def split(builder: Any, value: Any, kind: Any, wanted: Vector) -> list[Any]:
    """The registers of a vector, or of a scalar repeated to make a `wanted`."""
    if isinstance(kind, Vector):
        return unpack(builder, value)
    lone = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
    lone = _cast(builder, lone, kind, Vector(wanted.dtype, 1))
    return [shuffle(builder, lone, lone, [0] * wanted.lanes)] * wanted.parts


def elementwise(function: Any, arity: int, emit: Callable[..., Any], result: Any = None) -> None:
    """Define `function` on vectors: `emit(builder, is_float, *registers)` makes one register of it."""

    def operand(kinds: Sequence[Any]) -> Vector | None:
        """The type that the operands share: that of the last vector, as a mask comes first."""
        return next((kind for kind in reversed(kinds) if isinstance(kind, Vector)), None)

    def result_of(*kinds: Any) -> Vector | None:
        shared = operand(kinds)
        return shared and shared.of(result or shared.dtype)

    def lower(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        shared: Any = operand(signature.args)
        columns = [split(builder, *pair, shared) for pair in zip(values, signature.args, strict=True)]
        is_float = isinstance(shared.dtype, types.Float)
        parts = [emit(builder, is_float, *registers) for registers in zip(*columns, strict=True)]
        return pack(builder, parts)

    typers = (lambda a: result_of(a), lambda a, b: result_of(a, b), lambda a, b, c: result_of(a, b, c))
    type_callable(function)(lambda _: typers[arity - 1])
    patterns = [(Vector,), (Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for pattern in [*patterns, (Vector, types.Any, types.Any)]:
        if len(pattern) == arity:
            lower_builtin(function, *pattern)(lower)


def where(mask: Any, chosen: Any, otherwise: Any) -> Any:
    """As np.where. One of the choices may be a scalar."""


def larger(candidate: Any, best: Any) -> Any:
    """The larger of two numbers, or `best` if either is NaN."""


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where that is quicker: only for sums that are exact either way."""


def smaller(candidate: Any, best: Any) -> Any:
    """The smaller of two numbers, or `best` if either is NaN."""


def count_bits(values: Any) -> Any:
    """The number of bits set in each integer."""


def _arithmetic(name: str, on_integers: str, on_floats: str) -> None:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return getattr(builder, on_floats if is_float else on_integers)(a, b)

    for spelling in (f"__{name}__", f"__i{name}__"):
        elementwise(getattr(operator, spelling), 2, emit)


def _comparison(function: Any, choice: Any, sign: str) -> None:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return (builder.fcmp_ordered if is_float else builder.icmp_signed)(sign, a, b)

    elementwise(function, 2, emit, types.boolean)
    elementwise(
        choice, 2, lambda builder, is_float, a, b: builder.select(emit(builder, is_float, a, b), a, b)
    )


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, _, a, *rest: call_llvm(builder, f"llvm.{name}.{suffix(a.type)}", a.type, a, *rest)


_arithmetic("add", "add", "fadd")
_arithmetic("sub", "sub", "fsub")
_arithmetic("mul", "mul", "fmul")
_arithmetic("truediv", "", "fdiv")
_arithmetic("and", "and_", "")
_arithmetic("or", "or_", "")
_arithmetic("lshift", "shl", "")
_comparison(operator.lt, smaller, "<")
_comparison(operator.gt, larger, ">")
elementwise(operator.neg, 1, lambda builder, is_float, a: (builder.fneg if is_float else builder.neg)(a))
elementwise(np.isnan, 1, lambda builder, _, a: builder.fcmp_unordered("uno", a, a), types.boolean)
elementwise(abs, 1, _llvm("fabs"))
elementwise(np.rint, 1, _llvm("rint"))
elementwise(np.sqrt, 1, _llvm("sqrt"))
elementwise(count_bits, 1, _llvm("ctpop"))
elementwise(multiply_add, 3, _llvm("fmuladd"))
elementwise(where, 3, lambda builder, _, *registers: builder.select(*registers))


type_callable(len)(lambda _: lambda a: types.int64 if isinstance(a, Vector) else None)
lower_builtin(len, Vector)(lambda _, __, signature, ___: ir.IntType(64)(signature.args[0].length))


def _converted(source: Vector, dtype: Any, cast: Callable[..., Any]) -> Any:
    result = source.of(dtype.instance_type)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return pack(builder, [cast(builder, one, source.dtype, result) for one in unpack(builder, values[0])])

    return result(source, dtype), emit


@intrinsic
def convert(_: Any, source: Any, dtype: Any) -> Any:
    """As `astype`, between signed integers and floats."""
    return _converted(source, dtype, _cast)


@intrinsic
def view(_: Any, source: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    return _converted(source, dtype, lambda builder, one, _, new: builder.bitcast(one, new.register))


# These let `half_power` compile for vectors. The second is for float64, where 2**power is a normal number.
overload_method(Vector, "astype")(lambda vector, dtype: lambda vector, dtype: convert(vector, dtype))


@overload(np.ldexp, strict=False)
def _ldexp(values: Any, power: Any) -> Any:
    if isinstance(values, Vector):
        return lambda values, power: values * view((convert(power, np.int64) + 1023) << 52, np.float64)
    return None


@intrinsic(prefer_literal=True)
def full(_: Any, length: Any, value: Any, dtype: Any) -> Any:
    """As np.full. `length` is as for `length_of`."""
    result = Vector(dtype.instance_type, length_of(length))

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return pack(builder, split(builder, values[1], value, result))

    return result(length, value, dtype), emit


@intrinsic(prefer_literal=True)
def arange(_: Any, length: Any) -> Any:
    """0 to length - 1, as int32. `length` is a constant."""
    result = Vector(types.int32, length.literal_value)

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        part, numbers = ir.VectorType(I32, result.lanes), np.arange(result.length).reshape(result.parts, -1)
        return pack(builder, [part(row) for row in numbers.tolist()])

    return result(length), emit


@intrinsic(prefer_literal=True)
def rolled(_: Any, register: Any, places: Any) -> Any:
    """As np.roll, for one register. `places` is a constant."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        (part,) = unpack(builder, values[0])
        return pack(
            builder, [shuffle(builder, part, part, np.roll(range(LANES), places.literal_value).tolist())]
        )

    return register(register, places), emit


@intrinsic
def any_true(_: Any, mask: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        merged, *others = unpack(builder, values[0])
        for other in others:
            merged = builder.or_(merged, other)
        return call_llvm(builder, f"llvm.vector.reduce.or.{suffix(merged.type)}", ir.IntType(1), merged)

    return types.boolean(mask), emit


@intrinsic(prefer_literal=True)
def _registers(_: Any, vectors: Any, place: Any) -> Any:
    """Each vector's register at a constant `place`, or else its last, as a vector of its own."""
    result = types.Tuple([Vector(vector.dtype, LANES) for vector in vectors])

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        at = min(place.literal_value, vectors[0].parts - 1)
        singles = [pack(builder, [unpack(builder, vector)[at]]) for vector in unpack(builder, values[0])]
        return pack(builder, singles, context.get_value_type(result))

    return result(vectors, place), emit


@intrinsic
def _joined(_: Any, like: Any, singles: Any) -> Any:
    """A vector as long as `like`, from the first of a tuple of single registers."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return pack(builder, [unpack(builder, one)[0] for one in unpack(builder, values[1])[: like.parts]])

    return like.of(singles[0].dtype)(like, singles), emit


@jit
def by_register(function: Any, vectors: Any, shared: Any) -> Any:
    """function(*vectors, *shared), finishing with each register of `vectors` before starting the next.

    A long expression on whole vectors has more values alive at once than there are registers. A vector has
    up to eight, and LLVM drops the calls for those that it lacks.
    """
    results = (
        function(*(_registers(vectors, 0) + shared)),
        function(*(_registers(vectors, 1) + shared)),
        function(*(_registers(vectors, 2) + shared)),
        function(*(_registers(vectors, 3) + shared)),
        function(*(_registers(vectors, 4) + shared)),
        function(*(_registers(vectors, 5) + shared)),
        function(*(_registers(vectors, 6) + shared)),
        function(*(_registers(vectors, 7) + shared)),
    )
    return _joined(vectors[0], results)
