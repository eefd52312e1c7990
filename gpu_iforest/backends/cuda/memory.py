"""Device memory: sharing it among streams, and carrying on in smaller chunks when it runs out."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import cupy

from gpu_iforest.errors import BackendError

ALLOCATION_FAILED = 2  # the cudaError_t that CuPy raises when it can't pin host memory


class DeviceFullError(BackendError, MemoryError):
    def __init__(self) -> None:
        super().__init__(
            'the GPU is out of memory: free some (nvidia-smi shows its users), or use backend "cpu"'
        )


def offer_to_streams(owner: object, *uploads: object) -> None:
    """Make what `owner` has just uploaded to the current device safe for any stream to read."""
    cupy.cuda.get_current_stream().synchronize()
    weakref.finalize(owner, _release, cupy.cuda.Device(), os.getpid(), uploads).atexit = False


def _release(device: Any, process: int, _held: object) -> None:
    """CuPy reuses freed memory at once, though a kernel on another stream may still be reading it."""
    if os.getpid() == process:
        device.synchronize()


def shrinking(work: Callable[[int], Any], step: int) -> Any:
    """Call `work(step)`, and again with ever fewer rows a step for as long as memory runs out."""
    while step:
        try:
            return work(step)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and getattr(error, "status", None) != ALLOCATION_FAILED:
                raise
        step //= 4
    raise DeviceFullError
