"""Host arrays, a chunk at a time: each worker stages one through pinned memory, on a stream of its own.

CuPy's pools keep the pinned and device buffers between chunks and calls. The device pool is
kept per stream, so the streams are kept too. So are the threads, for each of which CuPy sets up a
context and a cuBLAS handle: they are the CPU backend's, which a forked child replaces.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import cupy
import numpy as np

from gpu_iforest.backends.cuda.engines import Engine
from gpu_iforest.backends.cuda.memory import shrinking
from gpu_iforest.backends.devices import cores
from gpu_iforest.pieces import in_chunks

MIN_CHUNK_BYTES = 2 << 20  # less than this is not worth a thread
MAX_CHUNK_BYTES = 16 << 20

Order = Literal["C", "F"]

_idle_streams: dict[int, list[Any]] = {}


def score_from_host(
    engine: Engine, rows: np.ndarray, output: str, threads: int | None, runs: np.ndarray | None = None
) -> np.ndarray:
    """Score at least one row, with the engine's device current. `runs` are where their past is cut."""
    workers, shape = min(engine.workers, threads or cores()), engine.shape(1, output)[1:]
    row_bytes = rows[0].nbytes + 8 * math.prod(shape)
    chunk_bytes = min(max(row_bytes * len(rows) / workers, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
    score = partial(_score_chunk, engine, output)
    return shrinking(
        lambda step: in_chunks(score, rows, runs, engine.history, step, workers, shape),
        min(len(rows), max(engine.history, math.ceil(chunk_bytes / row_bytes))),
    )


def _score_chunk(engine: Engine, output: str, rows: np.ndarray, runs: Any) -> np.ndarray:
    """The results, in pinned memory. Rows keep their layout: kernels read either, and transposing is slow."""
    engine.model.device.use()
    order: Order = "F" if abs(rows.strides[0]) < abs(rows.strides[1]) else "C"
    staged, returned = (
        _pinned(rows.shape, rows.dtype, order),
        _pinned(engine.shape(len(rows), output), np.float64, "C"),
    )
    staged[...] = rows
    with _own_stream() as stream:
        uploaded = cupy.empty(rows.shape, rows.dtype, order)
        uploaded.set(staged, stream)
        engine(uploaded, output, runs).get(stream, out=returned)
    return returned


def _pinned(shape: tuple[int, ...], dtype: Any, order: Order) -> np.ndarray:
    """What cupyx.empty_pinned gives, without the time that cupyx takes to import."""
    memory = cupy.cuda.alloc_pinned_memory(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, memory, order=order)


@contextmanager
def _own_stream() -> Iterator[Any]:
    """A stream of the current device that nobody else is using. Its work is done when the block ends."""
    idle = _idle_streams.setdefault(cupy.cuda.runtime.getDevice(), [])
    try:
        stream = idle.pop()
    except IndexError:
        stream = cupy.cuda.Stream(non_blocking=True)
    try:
        with stream:
            yield stream
    finally:
        stream.synchronize()  # after an error, a copy may still be reading pinned memory
        idle.append(stream)
