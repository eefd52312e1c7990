"""How Numba compiles the kernels."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import extending, types
from numba.core import cgutils, config
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typing.ctypes_utils import from_ctypes
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from gpu_iforest.backends.cpu.packing import FIELD_TYPES, Packed

intrinsic: Any = extending.intrinsic  # Numba's annotation expects callers to pass the typing context.

_OPTIONS = {
    "nopython": True,
    "forceinline": True,  # so vectors stay in registers
    "error_model": "numpy",
    "_nrt": False,  # no arrays, so no reference counts
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


class _Draft(JITCodeLibrary):
    """A function's LLVM code, left as it is until `machine_code` has the whole kernel.

    Numba would optimise each function and make machine code of it, and then do both again in every caller.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Drafter(Compiler):
    """Numba's usual passes, ending in a `_Draft`."""

    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        super().__init__(typing, target, _Draft(target.codegen(), "draft"), *others)
        self.state.flags.no_compile = True


class _Function(CPUDispatcher):
    """Numba finds a callee by its entry point. Drafts have none, so each is given a token."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """One draft serves every value of a constant argument."""
        return super().get_call_template([types.unliteral(kind) for kind in args], kws)

    def add_overload(self, result: Any) -> None:
        token = object()
        result.library.finalize()
        self.targetctx.insert_user_function(token, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result._replace(entry_point=token)


def jit(function: Callable[..., Any]) -> Any:
    """As `numba.njit`, for functions that only kernels call. NUMBA_DISABLE_JIT leaves it alone."""
    return _Function(function, targetoptions=dict(_OPTIONS), pipeline_class=_Drafter)


_FIELDS = {name: from_ctypes(kind) for name, kind in FIELD_TYPES.items()}


class PackedPointer(types.Type):
    """Kernels read the fields of a `Packed` as attributes: numbers, and pointers to index."""

    def __init__(self) -> None:
        super().__init__("PackedPointer")


register_model(PackedPointer)(models.OpaqueModel)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = PackedPointer

    def generic_resolve(self, _: Any, name: str) -> Any:  # type: ignore[override]
        return _FIELDS.get(name)


@lower_getattr_generic(PackedPointer)
def _read_field(context: Any, builder: Any, _: Any, packed: Any, name: str) -> Any:
    slot = context.get_value_type(_FIELDS[name]).as_pointer()
    field = builder.load(cgutils.pointer_add(builder, packed, getattr(Packed, name).offset, slot))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # so loops read it once
    return field


def machine_code(kernel: Callable[..., None], numbers: int) -> tuple[str, bytes, bool]:
    """Compile kernel(forest, *integers) to Numba's calling convention.

    Returns its symbol, its object file, and whether that can run in a process that has not loaded Numba.
    """
    settings: Any = config
    disabled, settings.DISABLE_JIT = settings.DISABLE_JIT, False  # Kernels can't run as Python.
    try:
        result = jit(kernel).get_compile_result(types.void(PackedPointer(), *[types.intp] * numbers))
    finally:
        settings.DISABLE_JIT = disabled
    module, machine = llvm.parse_assembly(result.library.get_llvm_str()), result.library.codegen._tm
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = False  # The loops are short, and vectors already.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    outside = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    return (
        result.fndesc.llvm_func_name,
        machine.emit_object(module),
        all(name.startswith("llvm.") for name in outside),
    )
