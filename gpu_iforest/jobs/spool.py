"""Lists that wait in a temporary file, and going through an input backwards by way of one."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from gpu_iforest.tables import Batch, Source

HELD_BYTES = 16 << 20  # Less than this never reaches the disk.


class Spool:
    """A list of values that is kept in a nameless file, until `close` or until nothing refers to it."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(HELD_BYTES)  # noqa: SIM115
        self._places: list[int] = []
        weakref.finalize(self, self._file.close)
        try:
            for value in values:
                self.append(value)
        except BaseException:
            self.close()
            raise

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

    def close(self) -> None:
        self._file.close()


class BatchSpool(Spool):
    """The batches of one source."""

    def append(self, value: Any) -> None:
        self._source = value.source
        super().append(replace(value, source=None))

    def __getitem__(self, index: int) -> Batch:
        return replace(super().__getitem__(index), source=self._source)


def peeked(batches: Iterable[Batch]) -> tuple[Source | None, Iterator[Batch]]:
    """An input's source, unless it has no batch, and all of its batches."""
    rest = iter(batches)
    first = next(rest, None)
    if first is None:
        return None, rest
    return first.source, chain(iter([first]), rest)


def oldest_first(batches: Iterable[Batch]) -> Iterator[Batch]:
    """An input's batches, with those of a newest-first one turned round, and the rows in each too."""
    source, batches = peeked(batches)
    if not (source and source.is_newest_first):
        yield from batches
        return
    with closing(BatchSpool(batches)) as spool:
        for batch in reversed(spool):
            batch = batch.take(np.arange(len(batch))[::-1].copy())
            yield replace(batch, features=np.asfortranarray(batch.features))
