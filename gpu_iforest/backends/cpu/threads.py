"""Sharing chunks of rows among the cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from gpu_iforest.forest.views import overlapping

_limiting = threading.Lock()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a fork inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpu_iforest")


def share(work: Callable[[Iterator[int]], None], chunks: range, threads: int) -> None:
    """Run `work` on this thread and up to `threads - 1` others. All draw from one iterator over `chunks`."""
    queue = iter(chunks)
    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # No thread can start, as when the interpreter is closing.
            for _ in range(min(threads, len(chunks)) - 1):
                helpers.append(_pool(os.getpid()).submit(work, queue))
        work(queue)
    finally:
        deque(queue, maxlen=0)  # After Ctrl-C, leave the helpers nothing more to do.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def in_chunks(
    score: Callable[[Any, Any], Any],
    rows: np.ndarray,
    starts: np.ndarray | None,
    history: int,
    step: int,
    threads: int = 1,
    shape: tuple[int, ...] = (),
) -> np.ndarray:
    """The results of `score(rows, starts)`, `step` rows at a time, each chunk with its `history` before it.

    `shape` is that of one row's result.
    """
    results = np.empty((len(rows), *shape))

    def work(firsts: Iterator[int]) -> None:
        for first in firsts:
            span, within = overlapping(first, step, history, starts)
            results[first : first + step] = score(rows[span], within)[first - span.start :]

    share(work, range(0, len(rows), step), threads)
    return results


@cache
def _libraries() -> Any:
    """Finding them takes milliseconds, and NumPy's BLAS is loaded from the start."""
    return import_module("threadpoolctl").ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS's own threads from competing with ours.

    The limit is the whole process's, so of several callers at once only the first sets and restores it.
    """
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        with _libraries().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limiting.release()
