"""Getting a kernel into this process: from disk where it can be, and from Numba the first time.

Numba's own cache would load Numba and SciPy, which takes longer than scoring millions of rows. The kernels
call nothing of Numba's, so LLVM alone can load their machine code. A failure on disk only means compiling.

A job that need not wait scores with NumPy while another process compiles. That process runs to its end even
if the job ends first: otherwise a machine that only sees short jobs would never get its kernels.
"""

import ctypes
import gc
import hashlib
import marshal
import os
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gpu_iforest import forest
from gpu_iforest.atomic import replacing
from gpu_iforest.backends.devices import cores, require_room

# The default forest is fitted with the first, and scored with the second. They share most of their code.
TOGETHER = ("walk.oblique", "temporal.series")
MEANWHILE_THREADS = 4  # that score with NumPy: more would mostly wait for the interpreter
# With no core to spare, compiling halves the job's speed, and a short job ends before any kernel is ready.
HEAD_START_SECONDS = 2
LONGEST_COMPILE = 120  # seconds: an older reservation is that of a process that was killed
_PROGRAM = (
    "import sys, time; _, kernel, pause, *sys.path[:] = sys.argv; time.sleep(float(pause));"
    f"from {__name__} import main; main(kernel)"
)
_USER = os.getuid() if hasattr(os, "getuid") else None  # Windows gives each user their own folders.
_DIGEST_LENGTH = 16
_NUMBER, _ARRAY = ctypes.c_int64, ctypes.py_object  # An array arrives as its object's address.
_ENTRY = ctypes.CFUNCTYPE(None, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _NUMBER, _ARRAY, _ARRAY)

Build = tuple[bytes, dict[str, int]]
"""A kernel's machine code, and its sizes."""


class NotReadyError(Exception):
    """Another process is compiling the kernel."""


class Kernel:
    """The function "module.function" of this package, ready to `run` without the GIL.

    Its arguments are those of the compiler's `_entry`. `sizes` is the module's SIZES: the rows of a tile, and
    the bytes of a work area, to which each feature adds some.
    """

    def __init__(self, name: str, wait: bool) -> None:
        import llvmlite.binding as llvm

        from gpu_iforest.backends.cpu.target import FEATURES, NAME, TRIPLE, new_machine

        machine = repr([TRIPLE, NAME, FEATURES, llvm.llvm_version_info, object.__basicsize__])
        if not (build := read(name, machine)) and not wait and _left_to_another(name):
            raise NotReadyError
        if not (build := build or read(name, machine)):  # The other process may have only just ended.
            require_room()  # LLVM ends a process that runs out
            from gpu_iforest.backends.cpu import compiler

            write(name, machine, build := compiler.build(name))
        self._code, self.sizes = build
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()
        self.run = _ENTRY(self._engine.get_function_address("kernel"))


loaded: dict[str, Kernel] = {}
_waiters: dict[int, threading.Thread] = {}  # by the process that waits, since a fork inherits no threads
_tried: set[str] = set()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child forked in mid-compilation would inherit Numba's locks, held.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(name: str, wait: bool = True) -> Kernel:
    if name not in loaded:
        with _lock:
            try:
                loaded[name] = loaded.get(name) or Kernel(name, wait)
            except (ImportError, OSError, MemoryError):  # the last may come with no message
                require_room()
                raise
    return loaded[name]


def _left_to_another(name: str) -> bool:
    """Have another process compile a kernel. False where none can be started, or one has failed."""
    if (waiter := _waiters.get(os.getpid())) and waiter.is_alive():
        return True
    if name in _tried or getattr(sys, "frozen", False):
        return False
    pause = HEAD_START_SECONDS if cores() <= MEANWHILE_THREADS else 0
    command = [sys.executable or "", "-c", _PROGRAM, name, str(pause), *map(str, sys.path)]
    # With none of our streams, so that a pipeline ends when the job does.
    quiet: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    try:
        if not reserve(name):
            return True
        _tried.add(name)
        child = subprocess.Popen(command, **quiet)
    except OSError:
        release(name)
        return False

    def wait() -> None:
        child.wait()
        release(name)

    _waiters[os.getpid()] = waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    return True


def main(name: str) -> None:
    """Compile a kernel that has been reserved, and any that goes with it."""
    gc.disable()  # Collecting takes a fifth of the time, and this process is brief.
    names = [name, *(other for other in TOGETHER if name in TOGETHER and reserve(other))]
    try:
        for each in names:
            kernel(each)
    finally:
        for each in names:
            release(each)


def reserve(name: str) -> bool:
    """Take on compiling a kernel, unless another process has. Raises OSError if none could be stored."""
    marker = folder() / f"{name}.compiling"
    with suppress(FileNotFoundError):
        if abs(time.time() - marker.stat().st_mtime) > LONGEST_COMPILE:
            marker.unlink()
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


def release(name: str) -> None:
    with suppress(OSError):
        (folder() / f"{name}.compiling").unlink()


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


def any_stored() -> bool:
    """Whether a kernel is stored for any machine, which is far quicker to find out than for this one."""
    with suppress(OSError):
        return any(folder().glob(f"*-{_version()}-*.kernel"))
    return False


def read(name: str, machine: str) -> Build | None:
    """What `write` was given, or None."""
    with suppress(OSError):
        stored = _file(name, machine).read_bytes()
        checksum, content = stored[:_DIGEST_LENGTH], stored[_DIGEST_LENGTH:]
        if checksum == _digest(content).encode():
            return marshal.loads(content)
    return None


def write(name: str, machine: str, build: Build) -> None:
    content = marshal.dumps(build, 2)  # a format that every Python reads
    with suppress(OSError), replacing(_file(name, machine)) as draft:
        draft.write_bytes(_digest(content).encode() + content)
