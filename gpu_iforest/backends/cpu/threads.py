"""Sharing chunks of rows among the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache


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
