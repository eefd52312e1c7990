"""Receipts, which let --resume skip an output that the same job would make again.

One holds a line of JSON, and then the tables of its inputs' observations as plain arrays.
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
        with suppress(OSError, ValueError, LookupError, TypeError), self._path.open("rb") as file:
            head = json.loads(file.readline())
            fresh = head["stamp"] == [*self._stamp, file_stamp(self._output)[1:]]
            return fresh and hashlib.file_digest(file, "sha256").hexdigest() == head["sha256"]
        return False

    def observations(self) -> Iterator[Observation]:
        with self._path.open("rb") as file:
            head = json.loads(file.readline())
            for clock, names in head["observations"]:
                tables = {name: np.load(file, allow_pickle=False) for name in names}
                yield Observation(Clock(clock), tables).of_inputs(0, 1 << 30, self._first - head["first"])

    def save(self) -> None:
        digest, listed = _Digest(), []
        for seen in self.seen:
            listed.append([seen.clock, list(seen.tables)])
            for table in seen.tables.values():
                np.lib.format.write_array(digest, table, allow_pickle=False)
        stamp = [*self._stamp, file_stamp(self._output)[1:]]
        head = {
            "stamp": stamp,
            "first": self._first,
            "observations": listed,
            "sha256": digest.sum.hexdigest(),
        }
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("wb") as file:
            file.write(json.dumps(head).encode() + b"\n")
            file.writelines(digest.parts)


class _Digest:
    """A file that keeps what is written to it, and its checksum."""

    def __init__(self) -> None:
        self.sum, self.parts = hashlib.sha256(), Spool()

    def write(self, data: bytes) -> None:
        self.sum.update(data)
        self.parts.append(data)
