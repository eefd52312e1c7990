"""Getting a kernel into this process: from disk where it can be, and from Numba the first time.

Numba's own cache would load Numba and SciPy, which takes longer than scoring millions of rows. The
kernels call nothing of Numba's, so LLVM alone can load their machine code.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpu_iforest.backends.cpu import storage
from gpu_iforest.backends.devices import require_room

LOAD_SECONDS = 0.06  # nearly all of it for importing LLVM

_NUMBER, _ARRAY = ctypes.c_int64, ctypes.py_object  # An array arrives as its object's address.
_ENTRY = ctypes.CFUNCTYPE(None, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _ARRAY)
_may_compile = ContextVar("may_compile", default=True)


class NotStoredError(Exception):
    """Raised with a kernel's name, within `stored_only`."""


@contextmanager
def stored_only() -> Iterator[None]:
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


class Kernel:
    """The function "module.function" of this package, ready to `run` without the GIL.

    Its arguments are those of `calls.entry`. `sizes` is the module's SIZES: the rows of a tile, and the
    bytes of a work area, to which each feature adds some.
    """

    def __init__(self, name: str) -> None:
        import llvmlite.binding as llvm

        from gpu_iforest.backends.cpu import target

        software = llvm.llvm_version_info, object.__basicsize__  # see calls
        machine = repr([target.TRIPLE, target.NAME, target.FEATURES, software])
        if not (build := storage.read(name, machine)):
            if not _may_compile.get():
                raise NotStoredError(name)
            require_room()  # LLVM ends a process that runs out
            from gpu_iforest.backends.cpu import compiler

            storage.write(name, machine, build := compiler.build(name))
        self._code, self.sizes = build.code, build.sizes
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()
        self.run = _ENTRY(self._engine.get_function_address(build.symbol))


_kernels: dict[str, Kernel] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child forked in mid-compilation would inherit Numba's locks, held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(name: str) -> Kernel:
    if name not in _kernels:
        with _lock:
            try:
                _kernels[name] = _kernels.get(name) or Kernel(name)
            except (ImportError, OSError, MemoryError):  # the last may come with no message
                require_room()
                raise
    return _kernels[name]


def seconds_to_load() -> float:
    return 0.0 if _kernels else LOAD_SECONDS
