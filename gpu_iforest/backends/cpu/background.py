"""Compiling kernels in another process, so that a first job can score with NumPy and need not wait.

That process leaves them on disk. It runs to its end even if the job ends first: otherwise a machine that
only sees short jobs would never get its kernels.
"""

import gc
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpu_iforest.backends.cpu import storage
from gpu_iforest.backends.devices import cores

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

_waiters: dict[int, threading.Thread] = {}  # by the process that waits, since a fork inherits no threads
_tried: set[str] = set()
_starting = threading.Lock()


def without_waiting(make: Callable[..., Any], *parts: Any) -> Any:
    """The scorer `make(*parts)`, or None while another process compiles a kernel that it needs.

    Where no process can be started, or one has failed, this one compiles the kernel after all.
    """
    try:
        return make(*parts, may_compile=False)
    except storage.NotStoredError as error:
        kernel = str(error)
    with suppress(OSError), _starting:
        if (waiter := _waiters.get(os.getpid())) and waiter.is_alive():
            return None
        if kernel not in _tried and not getattr(sys, "frozen", False):
            if reserve(kernel):
                _start(kernel)
            return None
    return make(*parts)


def reserve(kernel: str) -> bool:
    """Take on compiling a kernel, unless another process has. Raises OSError if none could be stored."""
    marker = storage.folder() / f"{kernel}.compiling"
    with suppress(FileNotFoundError):
        if abs(time.time() - marker.stat().st_mtime) > LONGEST_COMPILE:
            marker.unlink()
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


def release(kernel: str) -> None:
    with suppress(OSError):
        (storage.folder() / f"{kernel}.compiling").unlink()


def _start(kernel: str) -> None:
    _tried.add(kernel)
    pause = HEAD_START_SECONDS if cores() <= MEANWHILE_THREADS else 0
    command = [sys.executable or "", "-c", _PROGRAM, kernel, str(pause), *map(str, sys.path)]
    # With none of our streams, so that a pipeline ends when the job does.
    quiet: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    try:
        child = subprocess.Popen(command, **quiet)
    except OSError:
        release(kernel)
        raise

    def wait() -> None:
        child.wait()
        release(kernel)

    _waiters[os.getpid()] = waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()


def main(kernel: str) -> None:
    """Compile a kernel that has been reserved, and any that goes with it."""
    gc.disable()  # Collecting takes a fifth of the time, and this process is brief.
    names = [kernel, *(name for name in TOGETHER if kernel in TOGETHER and reserve(name))]
    try:
        for name in names:
            storage.kernel(name)
    finally:
        for name in names:
            release(name)
