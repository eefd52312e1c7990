"""Receipts, which let --resume skip an output that the same job would make again.

One holds a checksum of the rest, its stamp, and then each observation as a line of JSON and plain arrays.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpu_iforest import __version__
from gpu_iforest.health.watch import Observation
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.spool import Spool
from gpu_iforest.tasks.paths import receipt_path

_SUM = 32  # bytes of the checksum


def job_key(model: str, reading: ReadOptions, options: ScoreOptions) -> str:
    """A digest of all that shapes an output but its inputs. Backends give the same results."""
    digests = [hashlib.sha256(Path(path).read_bytes()).digest() for path in (model, *reading.skip_periods)]
    unimportant: Any = dict.fromkeys(
        ("output", "backend", "resume", "report", "events", "sensors", "incidents", "remind")
    )
    return hashlib.sha256(
        ascii((__version__, digests, reading, replace(options, **unimportant))).encode()
    ).hexdigest()


def file_stamp(path: str) -> list[Any]:
    """Changes with any write. Tools can put a file's modification time back, but not its change time."""
    status = Path(path).stat()
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


class Receipt:
    """For the `output` of some consecutive inputs, of which the first has the number `first`.

    `stamp` is taken before they are read, so that one that changes meanwhile is scored again.
    """

    def __init__(self, output: str, first: int, stamp: Sequence[Any]) -> None:
        self._output, self._path = output, receipt_path(Path(output))
        self._first, self._stamp = first, list(stamp)
        self.seen = Spool()

    @cached_property
    def is_current(self) -> bool:
        """Whether neither the output nor what it came from has changed, and the receipt is whole."""
        with suppress(OSError), self._path.open("rb") as file:
            if file.read(_SUM) == hashlib.file_digest(file, "sha256").digest():
                file.seek(_SUM)
                return file.readline() == self._heading()
        return False

    def _heading(self) -> bytes:
        return _line([*self._stamp, file_stamp(self._output)[1:]])

    def observations(self) -> Iterator[Observation]:
        with self._path.open("rb") as file:
            file.seek(_SUM)
            file.readline()
            for first, clock, names in map(json.loads, file):
                tables = {name: np.load(file, allow_pickle=False) for name in names}
                yield Observation(Clock(clock), tables).of_inputs(0, 1 << 30, self._first - first)

    def save(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("w+b") as file:
            file.write(bytes(_SUM) + self._heading())
            for seen in self.seen:
                file.write(_line([self._first, seen.clock, list(seen.tables)]))
                for table in seen.tables.values():
                    np.save(file, table, allow_pickle=False)
            file.seek(_SUM)
            checksum = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
            file.write(checksum)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
