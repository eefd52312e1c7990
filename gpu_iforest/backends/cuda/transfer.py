"""Host arrays, a chunk at a time: each worker stages one through pinned memory, on a stream of its own.

CuPy's pools keep the pinned and device buffers between chunks and calls. The device pool is
kept per stream, so the streams are kept too. So are the threads, for each of which CuPy sets up a
context and a cuBLAS handle: they are the CPU backend's, which a forked child replaces.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import cupy
import numpy as np

from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.cuda.engines import Engine
from gpu_iforest.backends.cuda.memory import shrinking
from gpu_iforest.backends.devices import cores
from gpu_iforest.forest.views import overlapping

MIN_CHUNK_BYTES = 2 << 20  # less than this is not worth a thread
MAX_CHUNK_BYTES = 16 << 20

Order = Literal["C", "F"]

_idle_streams: dict[int, list[Any]] = {}


def score_from_host(
    engine: Engine, rows: np.ndarray, output: str, threads: int | None, runs: np.ndarray | None = None
) -> np.ndarray:
    """Score at least one row, with the engine's device current. `runs` are where their past is cut."""
    results = np.empty(engine.shape(len(rows), output))
    workers = min(engine.workers, threads or cores())
    row_bytes = (rows.nbytes + results.nbytes) // len(rows)
    chunk_bytes = min(max(row_bytes * len(rows) / workers, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)

    def in_chunks(step: int) -> None:
        def score(starts: Iterator[int]) -> None:
            engine.model.device.use()
            for start in starts:
                chunk, within = overlapping(start, step, engine.history, runs)
                _score_chunk(engine, rows[chunk], within, output, results[start : start + step])

        share(score, range(0, len(rows), step), workers)

    shrinking(in_chunks, min(len(rows), max(engine.history, math.ceil(chunk_bytes / row_bytes))))
    return results


def _score_chunk(engine: Engine, rows: np.ndarray, runs: Any, output: str, results: np.ndarray) -> None:
    """`results` are the last rows'. Rows keep their layout: kernels read either, and transposing is slow."""
    order: Order = "F" if abs(rows.strides[0]) < abs(rows.strides[1]) else "C"
    staged, returned = _pinned_like(rows, order), _pinned_like(results, "C")
    staged[...] = rows
    with _own_stream() as stream:
        uploaded = cupy.empty(rows.shape, rows.dtype, order)
        uploaded.set(staged, stream)
        engine(uploaded, output, runs)[len(rows) - len(results) :].get(stream, out=returned)
    results[...] = returned


def _pinned_like(array: np.ndarray, order: Order) -> np.ndarray:
    """What cupyx.empty_pinned gives, without the time that cupyx takes to import."""
    return np.ndarray(array.shape, array.dtype, cupy.cuda.alloc_pinned_memory(array.nbytes), order=order)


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
