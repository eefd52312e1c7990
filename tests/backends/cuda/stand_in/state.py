"""The state of the pretend GPUs: their limits, each thread's device and stream, and what was launched."""

import ctypes
import mmap
import threading
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Machine:
    capability: int = 90
    shared_memory: int = 232_448
    largest_allocation: float = np.inf
    largest_pinned: float = np.inf
    faults: tuple = ()  # kernels, "matmul" or "take", whose results are wrong
    kernels: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    work: list = field(default_factory=list)  # the names of those, and of CuPy's operations that launch
    uploaded: int = 0  # bytes


class Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], {}


machine, current = Machine(), Current()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Device:
    def __init__(self, index=None):
        self.id = current.devices[-1] if index is None else index

    def __enter__(self):
        current.devices.append(self.id)
        return self

    def __exit__(self, *_):
        current.devices.pop()

    def use(self):
        current.devices[-1] = self.id

    def synchronize(self):
        pass


class Stream:
    def __init__(self, non_blocking=False):
        self.device_id = Device().id

    def __enter__(self):
        assert self.device_id == Device().id, "the stream belongs to another device"
        current.streams.setdefault(self.device_id, []).append(self)
        return self

    def __exit__(self, *_):
        current.streams[self.device_id].pop()

    def synchronize(self):
        pass


NULL_STREAM = Stream()


def get_current_stream():
    return (current.streams.get(Device().id) or [NULL_STREAM])[-1]


def guarded(size):
    """`size` bytes of rubbish, after a page that faults and up to another."""
    page = mmap.PAGESIZE
    span = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    for offset in (0, page + span):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    inside = memory[page + span - size : page + span]
    inside[:] = 0xA5
    return inside
