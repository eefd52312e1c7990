"""Receipts, which let --resume skip an output that the same job would make again."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_iforest import __version__
from gpu_iforest.atomic import replacing
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.inputs import PathName, is_stream
from gpu_iforest.jobs.outputs import Task, receipt_path
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.spool import Spool
from gpu_iforest.tables import ReadOptions


@dataclass(frozen=True)
class Outcome:
    """What a task adds to the summary and the events file: counts for each input, and tables of events."""

    counts: list[Counts] = field(default_factory=list)
    events: Spool = field(default_factory=Spool)

    def add(self, counts: Counts, events: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Take an input's results, and return its events again."""
        self.counts.append(counts)
        first = len(self.events)
        for table in events:
            self.events.append(table)
        return map(self.events.__getitem__, range(first, len(self.events)))


def job_key(model: PathName, reading: ReadOptions, options: ScoreOptions) -> str:
    """A digest of all that shapes an output but its inputs. Backends give the same results."""
    with Path(model).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    digest += b"".join(hashlib.sha256(Path(path).read_bytes()).digest() for path in reading.skip_periods)
    relevant = replace(
        options, output="", backend="", resume=False, report=None, events=options.events and "kept"
    )
    relevant = replace(relevant, sensors=options.sensors and "kept")
    return hashlib.sha256(ascii((__version__, digest, reading, relevant)).encode()).hexdigest()


def file_stamp(path: str) -> list[Any]:
    """Changes with any write. Tools can put a file's modification time back, but not its change time."""
    status = Path(path).stat()
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


class Receipt:
    """Made before a task runs, so that an input that changes meanwhile is scored again."""

    def __init__(self, task: Task, key: str) -> None:
        self._output = Path(task.output)
        self._path = receipt_path(self._output)
        self._made_from = None if any(map(is_stream, task.inputs)) else [key, *map(file_stamp, task.inputs)]

    def _stamp(self) -> list[Any]:
        return [self._made_from, file_stamp(str(self._output))[1:]]

    @cached_property
    def earlier(self) -> Outcome | None:
        """The earlier outcome, if neither it nor what it came from has changed."""
        faults = (OSError, ValueError, LookupError, TypeError, pa.ArrowException)
        with suppress(*faults), self._path.open("rb") as file, pa.ipc.open_stream(file) as stream:
            saved = json.loads(stream.schema.metadata[b"receipt"])
            if self._made_from is not None and saved["stamp"] == self._stamp():
                outcome = Outcome([Counts.from_dict(counts) for counts in saved["counts"]])
                if len(stream.schema):
                    outcome.events.append(pa.Table.from_batches([], stream.schema))
                for events in stream:
                    events.validate(full=True)
                    outcome.events.append(pa.Table.from_batches([events]))
                return outcome
        return None

    def save(self, outcome: Outcome) -> None:
        if self._made_from is None or is_stream(str(self._output)):
            return
        text = json.dumps({"stamp": self._stamp(), "counts": [counts.to_dict() for counts in outcome.counts]})
        self._path.parent.mkdir(exist_ok=True)
        schema = (outcome.events[0].schema if outcome.events else pa.schema([])).with_metadata(
            {"receipt": text}
        )
        with (
            replacing(self._path) as draft,
            draft.open("wb") as file,
            pa.ipc.new_stream(file, schema) as writer,
        ):
            for events in outcome.events:
                writer.write_table(events)
