"""Getting a kernel into this process: from disk where it can be, and from Numba the first time.

Numba's own cache would load Numba and SciPy, which takes longer than scoring millions of rows. The kernels
call nothing of Numba's, so LLVM alone can load their machine code. A failure on disk only means compiling.
"""

import ctypes
import hashlib
import marshal
import os
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gpu_iforest import forest
from gpu_iforest.atomic import replacing
from gpu_iforest.backends.devices import require_room

_USER = os.getuid() if hasattr(os, "getuid") else None  # Windows gives each user their own folders.
_DIGEST_LENGTH = 16
_NUMBER, _ARRAY = ctypes.c_int64, ctypes.py_object  # An array arrives as its object's address.
_ENTRY = ctypes.CFUNCTYPE(None, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _ARRAY)


class NotStoredError(Exception):
    """Raised with the name of a kernel that would have to be compiled."""


class Kernel:
    """The function "module.function" of this package, ready to `run` without the GIL.

    Its arguments are those of the compiler's `_entry`. `sizes` is the module's SIZES: the rows of a tile, and
    the bytes of a work area, to which each feature adds some.
    """

    def __init__(self, name: str, may_compile: bool) -> None:
        import llvmlite.binding as llvm

        from gpu_iforest.backends.cpu.target import FEATURES, NAME, TRIPLE, new_machine

        machine = repr([TRIPLE, NAME, FEATURES, llvm.llvm_version_info, object.__basicsize__])
        if not (build := read(name, machine)):
            if not may_compile:
                raise NotStoredError(name)
            require_room()  # LLVM ends a process that runs out
            from gpu_iforest.backends.cpu import compiler

            write(name, machine, build := compiler.build(name))
        self._code, self.sizes = build
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()
        self.run = _ENTRY(self._engine.get_function_address("kernel"))


loaded: dict[str, Kernel] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child forked in mid-compilation would inherit Numba's locks, held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(name: str, may_compile: bool = True) -> Kernel:
    if name not in loaded:
        with _lock:
            try:
                loaded[name] = loaded.get(name) or Kernel(name, may_compile)
            except (ImportError, OSError, MemoryError):  # the last may come with no message
                require_room()
                raise
    return loaded[name]


def _places() -> Iterator[Path]:
    caches = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    yield Path(caches, "gpu_iforest")
    yield Path(tempfile.gettempdir(), f"gpu_iforest-{_USER or 0}")


def folder() -> Path:
    """The first place that only this user can write to. What is kept there gets run."""
    for place in _places():
        with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home.
            (place := place.expanduser()).mkdir(mode=0o700, parents=True, exist_ok=True)
            status = place.lstat()
            shared = status.st_uid != _USER or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if stat.S_ISDIR(status.st_mode) and (_USER is None or not shared) and os.access(place, os.W_OK):
                return place
    raise PermissionError("there is no private folder for compiled kernels")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


@cache
def _version() -> str:
    """Changes with any source that goes into a kernel."""
    sources = Path(__file__).parent, Path(forest.__file__).parent
    return _digest(b"".join(file.read_bytes() for source in sources for file in sorted(source.glob("*.py"))))


def _file(name: str, machine: str) -> Path:
    """Machines that share a home must never swap machine code, so each has its own file."""
    return folder() / f"{name}-{_version()}-{_digest(machine.encode())}.kernel"


def seems_stored(name: str) -> bool:
    """Whether this kernel is stored for any machine, which is far quicker to find out than for this one."""
    with suppress(OSError):
        return any(folder().glob(f"{name}-{_version()}-*.kernel"))
    return False


def read(name: str, machine: str) -> Any:
    """What `write` was given, or None."""
    with suppress(OSError):
        stored = _file(name, machine).read_bytes()
        checksum, content = stored[:_DIGEST_LENGTH], stored[_DIGEST_LENGTH:]
        if checksum == _digest(content).encode():
            return marshal.loads(content)
    return None


def write(name: str, machine: str, build: tuple[bytes, dict[str, int]]) -> None:
    content = marshal.dumps(build, 2)  # a format that every Python reads
    with suppress(OSError), replacing(_file(name, machine)) as draft:
        draft.write_bytes(_digest(content).encode() + content)
