"""Getting a kernel into this process: from disk where it can be, and from Numba the first time.

Numba's own cache would load Numba and SciPy, which takes longer than scoring millions of rows. The
kernels call nothing of Numba's, so LLVM alone can load their machine code.
"""

import ctypes
import os
import threading
from functools import cache, partial

from gpu_iforest.backends.cpu import storage

LOAD_SECONDS = 0.1
COMPILE_SECONDS = {"axis": 3.0, "oblique": 4.0}
ARGUMENTS = [ctypes.py_object] * 3 + [ctypes.c_ssize_t] * 4  # a kernel's, after the forest
SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")

# Numba's functions first take where to put their result and their exception. Kernels have neither.
_UNREAD = ctypes.byref(ctypes.c_void_p())
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, *ARGUMENTS)


class Kernel:
    """A function of `kernels`, ready to `run`. It does so without the GIL."""

    def __init__(self, name: str) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM can't tell on some systems, and Numba then uses none.
            features = ""
        triple, settings = llvm.get_process_triple(), [os.environ.get(setting) for setting in SETTINGS]
        software = llvm.llvm_version_info, settings, object.__basicsize__  # see memory.array_layout
        machine = repr([triple, llvm.get_host_cpu_name(), features, software])
        self.build = storage.read(name, machine) or _compiled(name, machine)
        target = llvm.Target.from_triple(triple).create_target_machine(jit=True)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(self.build.code))
        self.engine.finalize_object()
        self.run = partial(_PROTOTYPE(self.engine.get_function_address(self.build.symbol)), _UNREAD, _UNREAD)


def _compiled(name: str, machine: str) -> storage.Build:
    from gpu_iforest.backends.cpu import compiler, kernels

    symbol, code, stands_alone = compiler.machine_code(getattr(kernels, name), len(ARGUMENTS))
    build = storage.Build(symbol, kernels.TILE, kernels.WORK_BYTES, kernels.FEATURE_BYTES, code)
    if stands_alone:
        storage.write(name, machine, build)
    return build


_kernels: dict[str, Kernel] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child forked in mid-compilation would inherit Numba's locks, held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(name: str) -> Kernel:
    if name not in _kernels:
        with _lock:
            _kernels[name] = _kernels.get(name) or Kernel(name)
    return _kernels[name]


@cache
def _first_seconds(name: str) -> float:
    return LOAD_SECONDS if storage.seems_stored(name) else COMPILE_SECONDS[name]


def seconds_to_load(name: str) -> float:
    return 0.0 if name in _kernels else _first_seconds(name)
