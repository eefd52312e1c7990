"""Lists that wait in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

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
