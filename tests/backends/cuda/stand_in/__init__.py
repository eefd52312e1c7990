"""As much of CuPy as the cuda backend uses, on the host, with two devices."""

from types import SimpleNamespace

import numpy as np

from tests.backends.cuda.stand_in.arrays import alloc_pinned_memory, asarray, empty, ndarray, on_host
from tests.backends.cuda.stand_in.kernels import RawKernel
from tests.backends.cuda.stand_in.state import Device, OutOfMemoryError, Stream, get_current_stream, machine

__all__ = ["RawKernel", "asarray", "empty", "ndarray"]


def concatenate(arrays, axis):
    return on_host(np.concatenate)(tuple(arrays), axis)


def from_dlpack(tensor):
    return tensor.__dlpack__(stream=get_current_stream())


def _properties(index):
    return {
        "name": b"Stand-in",
        "major": machine.capability // 10,
        "minor": machine.capability % 10,
        "totalGlobalMem": 8 << 30,
        "sharedMemPerBlock": 48 << 10,
        "sharedMemPerBlockOptin": machine.shared_memory,
    }


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    alloc_pinned_memory=alloc_pinned_memory,
    get_current_stream=get_current_stream,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        deviceSynchronize=lambda: None,
        getDevice=lambda: Device().id,
        getDeviceCount=lambda: 2,
        getDeviceProperties=_properties,
        free=lambda pointer: None,
    ),
)
