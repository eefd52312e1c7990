"""Working through many rows a piece at a time: on all cores, ahead of the caller, or by way of a file."""

import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

_MAX_WORKERS = 16  # Each holds a block or two, and more would outrun memory bandwidth anyway.
HELD_BYTES = 16 << 20  # Less than this never reaches the disk.

T = TypeVar("T")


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


def overlapping(start: int, step: int, history: int, starts: np.ndarray | None) -> tuple[slice, Any]:
    """A chunk with the `history` before it, and the sorted `starts` within that, from its first row."""
    chunk = slice(max(start - history, 0), start + step)
    if starts is None:
        return chunk, None
    return chunk, starts[slice(*starts.searchsorted([chunk.start, chunk.stop]))] - chunk.start


def in_chunks(
    score: Callable[[Any, Any], Any],
    rows: Any,
    starts: np.ndarray | None,
    history: int,
    step: int,
    threads: int = 1,
    shape: tuple[int, ...] = (),
) -> np.ndarray:
    """The results of `score(rows, starts)`, `step` rows at a time, each chunk with its `history` before it.

    `shape` is that of one row's result.
    """
    results = np.empty((rows.shape[0], *shape))

    def work(firsts: Iterator[int]) -> None:
        for first in firsts:
            span, within = overlapping(first, step, history, starts)
            results[first : first + step] = score(rows[span], within)[first - span.start :]

    share(work, range(0, rows.shape[0], step), threads)
    return results


def gathered(parts: Iterable[T], share: Callable[[T], float]) -> Iterator[list[T]]:
    """Runs of consecutive parts, each of which ends once their shares add up to 1."""
    held, total = list[T](), 0.0
    for part in parts:
        held.append(part)
        if (total := total + share(part)) >= 1:
            yield held
            held, total = [], 0.0
    if held:
        yield held


def worker_count() -> int:
    """Threads to parse or format with. Whoever asks has imported pyarrow, which estimators do without."""
    return min(import_module("pyarrow").cpu_count(), _MAX_WORKERS)


def run_ahead(work: Callable[[Any], T], pieces: Iterator[Any], may_block: bool) -> Generator[T, None, None]:
    """`map`, while later pieces are drawn and worked on in the background.

    If drawing a piece `may_block` for ever, as on a pipe, it happens in the caller's thread, which
    Ctrl-C can interrupt.
    """
    first = list(islice(pieces, 2))
    if len(first) < 2:  # Threads would cost more than a small file does.
        yield from map(work, first)
        return
    drawer, workers = ThreadPoolExecutor(1), ThreadPoolExecutor(worker_count())
    started = (workers.submit(work, piece) for piece in chain((first.pop(0) for _ in range(2)), pieces))

    def draw() -> Callable[[], Future[T] | None]:
        if not may_block:
            return drawer.submit(lambda: next(started, None)).result
        running = next(started, None)
        return lambda: running

    try:
        window = deque(draw() for _ in range(worker_count() + 1))
        while running := window.popleft()():
            window.append(draw())
            yield running.result()
    finally:
        drawer.shutdown(cancel_futures=True)
        workers.shutdown(cancel_futures=True)


class Spool:
    """A list of values that is kept in a nameless file, until nothing refers to it."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(HELD_BYTES)  # noqa: SIM115
        self._places: list[int] = []
        weakref.finalize(self, self._file.close)
        for value in values:
            self.append(value)

    def append(self, value: Any) -> None:
        self._places.append(self._file.seek(0, 2))
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._places[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
