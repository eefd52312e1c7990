"""Compiling a kernel: Numba turns it into LLVM code, and llvmlite turns that into an object file."""

from importlib import import_module

import llvmlite.binding as llvm
from numba import cfunc, config, types
from numba.core.compiler_lock import global_compiler_lock

from gpu_iforest.backends.cpu import calls, target
from gpu_iforest.backends.cpu.storage import Build

_TRAP = 'define hidden void @"{}"() {{ call void @llvm.trap() unreachable }}'


def build(name: str) -> Build:
    """Compile the kernel "module.function" of this package, as `loading.Kernel` describes it."""
    module_name, function_name = name.split(".")
    source = import_module(f"{__package__}.{module_name}")
    call, settings = calls.entry(getattr(source, function_name)), vars(config)
    with global_compiler_lock:
        usual = {name: settings[name] for name in ("DISABLE_JIT", "OPT")}
        try:
            settings["DISABLE_JIT"] = False  # Kernels can't run as Python.
            cfunc("void()")(lambda: None)  # so that Numba sets itself up as the user's own code needs
            settings["OPT"] = type(usual["OPT"])(0)  # Optimising here as well would double the time.
            entry = cfunc(types.void(*[types.int64] * 7), error_model="numpy")(call)
        finally:
            settings.update(usual)
    module = llvm.parse_assembly(entry.inspect_llvm())
    for function in module.functions:
        if not function.is_declaration and function.name != entry.native_name:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")  # so vectors stay in registers
    machine = target.machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = False  # The loops are short, and vectors already.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    # Only code that raises an exception calls out, to Python and Numba. No kernel raises, so it may trap.
    outside = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    traps = [_TRAP.format(name) for name in outside if not name.startswith("llvm.")]
    module.link_in(llvm.parse_assembly("\n".join(["declare void @llvm.trap()", *traps])))
    return Build(entry.native_name, source.SIZES, machine.emit_object(module))
