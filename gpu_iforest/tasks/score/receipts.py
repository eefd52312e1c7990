"""Receipts, which let --resume skip an output that the same job would make again.

One is a gzip file, for its checksum. It has a heading, then each observation as a line of JSON and arrays.
"""

import gzip
import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.lib.format import read_array, write_array

from gpu_iforest import __version__
from gpu_iforest.health.watch import Observation
from gpu_iforest.pieces import Spool
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.tasks.paths import receipt_path

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Job

_UNIMPORTANT = ("output", "backend", "resume", "report", "events", "sensors", "incidents", "remind")


def file_stamp(path: str) -> list[Any]:
    """Changes with any write. Tools can put a file's modification time back, but not its change time."""
    status = Path(path).stat()
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


class Receipts:
    """One for each output of a job.

    The inputs are stamped before they are read, so that one that changes meanwhile is scored again.
    """

    def __init__(self, job: "Job") -> None:
        inputs, options, self._places = job.inputs, job.options, job.places
        self._numbers: dict[str, list[int]] = defaultdict(list)
        self._seen: dict[str, Spool] = defaultdict(Spool)
        self._stamps: dict[str, list[Any]] = {}
        periods = map(Path, inputs.options.skip_periods)
        sums = [job.model.digest, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in periods)]
        asked = [value for name, value in vars(options).items() if name not in _UNIMPORTANT]
        key = hashlib.sha256(ascii((__version__, sums, inputs.options, asked, job.watch.shape)).encode())
        for number, place in job.places.items():
            self._numbers[place].append(number)
        sources: list[set[str]] = []  # Each input, and the one before of each of its machines: its past.
        latest: dict[str | None, str] = {}
        for name in inputs.names:
            machines = [None, *inputs.machines.get(name, ())]
            before = {latest[each] for each in machines if each in latest}
            sources.append({name, *(each for each in before if inputs.starts[each] < inputs.starts[name])})
            latest |= dict.fromkeys(machines, name)
        for place, numbers in self._numbers.items():
            names = dict.fromkeys(name for number in numbers for name in sorted(sources[number]))
            self._stamps[place] = [key.hexdigest(), *map(file_stamp, names)]

    def _heading(self, place: str) -> bytes:
        return _line([*self._stamps[place], file_stamp(place)[1:]])

    def current(self) -> set[int]:
        """The inputs whose receipt is whole, and whose output and all that it came from are unchanged."""
        found = set()
        for place in self._stamps:
            with suppress(OSError, EOFError, zlib.error), gzip.open(receipt_path(Path(place))) as file:
                if file.readline() == self._heading(place):
                    file.seek(0, os.SEEK_END)  # This checks the sum.
                    found.update(self._numbers[place])
        return found

    def observations(self, places: Iterable[str]) -> Iterator[Observation]:
        for place in dict.fromkeys(places):
            with gzip.open(receipt_path(Path(place))) as file:
                file.readline()
                for clock, names in map(json.loads, file):
                    tables = {name: read_array(file, allow_pickle=False) for name in names}
                    yield Observation(Clock(clock), tables).of_inputs(0, 1 << 30, self._numbers[place][0])

    def add(self, seen: Observation) -> None:
        """Each receipt takes what is said of its own inputs, which it numbers from 0."""
        for place in self._stamps.keys() & {self._places[number] for number in seen.inputs()}:
            numbers = self._numbers[place]
            self._seen[place].append(seen.of_inputs(numbers[0], numbers[-1], -numbers[0]))

    def save(self, finished: Set[str]) -> None:
        """Write those of the `finished` outputs that still lack one."""
        for place in self._stamps.keys() & finished:
            (path := receipt_path(Path(place))).parent.mkdir(exist_ok=True)
            with gzip.open(path, "wb", compresslevel=0) as file:
                file.write(self._heading(place))
                for seen in self._seen.pop(place, ()):
                    file.write(_line([seen.clock, list(seen.tables)]))
                    for table in seen.tables.values():
                        write_array(file, table, allow_pickle=False)
            del self._stamps[place]


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
