"""Compiling a kernel: Numba turns it into LLVM code, and llvmlite turns that into an object file."""

from importlib import import_module
from typing import Any, ClassVar

import llvmlite.binding as llvm
import numpy as np
from numba import cfunc, config, types
from numba.core.compiler_lock import global_compiler_lock

from gpu_iforest.backends.cpu.calls import Call, Rows, Structure
from gpu_iforest.backends.cpu.packing import CACHE_LINE, Packed
from gpu_iforest.backends.cpu.target import new_machine
from gpu_iforest.backends.cpu.vectors import BYTES, instruction, jit, pointer

_TRAP = 'define hidden void @"{}"() {{ call void @llvm.trap() unreachable }}'


class _NumpyArray(Packed):
    """An array object, as NumPy's C interface fixes it. Asking from Python is as slow as scoring a row."""

    FIELDS: ClassVar = {f"header {word}": int for word in range(object.__basicsize__ // 8)}
    FIELDS |= {"data": int, "axes": np.int32, "shape": np.int64, "strides": np.int64}


@instruction(lambda address: Structure())
def _work_area(builder: Any, result: Any, address: Any) -> Any:
    return builder.inttoptr(address, BYTES)


def _entry(kernel: Any) -> Any:
    """The C function that Python calls. `kernel` names its model's class in its first annotation."""
    kind, array, run = next(iter(kernel.__annotations__.values())), Structure(_NumpyArray), jit(kernel)

    def call(model: Any, rows: Any, item_size: int, starts: Any, scores: int, found: Any, work: Any) -> None:
        readings = Rows(rows.data, rows.shape[0], rows.strides[0], rows.strides[1], item_size)
        pitch, area = found.strides[0] // 8, _work_area(work.data + CACHE_LINE - 1 & -CACHE_LINE)
        firsts, results = pointer(starts.data, np.int64), pointer(found.data, np.float64)
        run(model, Call(readings, firsts, starts.shape[0], scores, results, pitch, area))

    signature = types.void(Structure(kind), array, types.int64, array, types.int64, array, array)
    return cfunc(signature, error_model="numpy")(call)


def build(name: str) -> tuple[bytes, dict[str, int]]:
    """The kernel "module.function" of this package as an object file's function "kernel", and its SIZES."""
    module_name, function_name = name.split(".")
    source, settings = import_module(f"{__package__}.{module_name}"), vars(config)
    with global_compiler_lock:
        usual = {name: settings[name] for name in ("DISABLE_JIT", "OPT")}
        try:
            settings["DISABLE_JIT"] = False  # Kernels can't run as Python.
            cfunc("void()")(lambda: None)  # so that Numba sets itself up as the user's own code needs
            settings["OPT"] = type(usual["OPT"])(0)  # Optimising here as well would double the time.
            entry = _entry(getattr(source, function_name))
        finally:
            settings.update(usual)
    module = llvm.parse_assembly(entry.inspect_llvm())
    module.get_function(entry.native_name).name = "kernel"
    for function in module.functions:
        if not function.is_declaration and function.name != "kernel":
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")  # so vectors stay in registers
    machine, tuning = new_machine(), llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = False  # The loops are short, and vectors already.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    # Only code that raises an exception calls out, to Python and Numba. No kernel raises, so it may trap.
    outside = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    traps = [_TRAP.format(name) for name in outside if not name.startswith("llvm.")]
    module.link_in(llvm.parse_assembly("\n".join(["declare void @llvm.trap()", *traps])))
    return machine.emit_object(module), source.SIZES
