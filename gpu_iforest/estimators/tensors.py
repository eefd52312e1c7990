"""Other libraries' arrays, shared through DLPack: as CuPy's if they are on a GPU, and NumPy's if not."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.backends import on_device, unusable
from gpu_iforest.errors import BackendError, InputError

HOST_MEMORY = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
CUDA_MEMORY = (2, 13)  # kDLCUDA and kDLCUDAManaged


def shared(X: Any) -> Any:
    """A tensor as an array over the same memory. Anything else is returned as it is."""
    if isinstance(X, np.ndarray) or is_cupy(X):
        return X
    if not hasattr(X, "__dlpack_device__"):
        return _cupy().asarray(X) if on_device(X) else X  # by the CUDA array interface
    if hasattr(X, "__arrow_c_array__"):  # Arrow's DLPack refuses nulls and booleans
        return X
    if getattr(X, "requires_grad", False):
        X = X.detach()
    if "bfloat16" in str(getattr(X, "dtype", "")):  # NumPy has no such type
        X = X.float() if hasattr(X, "float") else X.astype("float32")
    memory = X.__dlpack_device__()[0]
    if memory in HOST_MEMORY:
        return np.from_dlpack(X)
    if memory not in CUDA_MEMORY:
        raise InputError("the rows are on a device other than an NVIDIA GPU: move them to the CPU")
    return _cupy().from_dlpack(X)  # makes CuPy's stream wait for the work that fills X


def on_host(values: Any) -> Any:
    values = shared(values)
    return dense(values) if on_device(values) else values


def _cupy() -> ModuleType:
    if reason := unusable("cuda"):
        raise BackendError(f"the rows are on a GPU, but {reason}. Or move them to the CPU")
    return import_module("cupy")


def reading(X: Any, rows: Any) -> AbstractContextManager[None]:
    """A block that works on `rows`, which were made from X, wherever they are."""
    return _on_their_device(X, rows) if on_device(rows) else nullcontext()


@contextmanager
def _on_their_device(X: Any, rows: Any) -> Iterator[None]:
    """Make the device of `rows` current.

    Another library knows nothing of CuPy's stream, and may overwrite or free X as soon as it has
    control again. So for its arrays, and not for CuPy's own, the block waits for that stream.
    """
    with rows.device:
        try:
            yield
        finally:
            if not is_cupy(X):
                import_module("cupy").cuda.get_current_stream().synchronize()


def is_cupy(X: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(X, cupy.ndarray)
