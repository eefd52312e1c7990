"""Working through more than memory holds: in runs, ahead on all cores, and by way of a temporary file."""

import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa

T = TypeVar("T")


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


_MAX_WORKERS = 16  # Each holds a block or two, and more would outrun memory bandwidth anyway.


def worker_count() -> int:
    """Threads to parse or format with."""
    return min(pa.cpu_count(), _MAX_WORKERS)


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


HELD_BYTES = 16 << 20  # Less than this never reaches the disk.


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
