"""Compiling kernels in another process, so that a first job can score with NumPy and need not wait.

That process is handed the scorer to make, and makes it, which leaves its kernels on disk. It runs to its
end even if the job ends first: otherwise a machine that only sees short jobs would never get its kernels.
"""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpu_iforest.backends.cpu import loading, storage

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"

_waiters: dict[int, threading.Thread] = {}  # by the process that waits, since a fork inherits no threads
_tried: set[str] = set()
_starting = threading.Lock()


def without_waiting(kind: Callable[..., Any], *parts: Any) -> Any:
    """The scorer `kind(*parts)`, or None while another process compiles a kernel that it needs.

    Where no process can be started, or one has failed, this one compiles the kernel after all.
    """
    if (waiter := _waiters.get(os.getpid())) and waiter.is_alive():
        return None
    try:
        with loading.stored_only():
            return kind(*parts)
    except loading.NotStoredError as error:
        kernel = str(error)
    with suppress(OSError), _starting:
        if (waiter := _waiters.get(os.getpid())) and waiter.is_alive():  # started by another thread
            return None
        if kernel not in _tried and not getattr(sys, "frozen", False):
            if storage.reserve(kernel):
                _start(kernel, (kind, parts))
            return None
    return kind(*parts)


def _start(kernel: str, work: Any) -> None:
    _tried.add(kernel)
    command = [sys.executable or "", "-c", _PROGRAM, kernel, *map(str, sys.path)]
    try:
        with tempfile.TemporaryFile() as given:
            pickle.dump(work, given)
            given.seek(0)
            # With none of our streams, so that a pipeline ends when the job does.
            quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            child = subprocess.Popen(command, stdin=given, **quiet)
    except OSError:
        storage.release(kernel)
        raise

    def wait() -> None:
        child.wait()
        storage.release(kernel)

    _waiters[os.getpid()] = waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()


def main(kernel: str) -> None:
    gc.disable()  # Collecting takes a fifth of the time, and this process is brief.
    try:
        kind, parts = pickle.load(sys.stdin.buffer)
        kind(*parts)
    finally:
        storage.release(kernel)
