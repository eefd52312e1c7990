"""Which files and rows are new."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.health.holes import dated_times
from gpu_iforest.jobs.inputs import Inputs, is_stream
from gpu_iforest.jobs.pace import ticks_of
from gpu_iforest.jobs.score.resume import file_stamp
from gpu_iforest.jobs.spool import oldest_first
from gpu_iforest.tables import Batch, ReadOptions, Schema, Source, open_source


def fingerprint(path: str, reading: ReadOptions) -> str | None:
    """The same for as long as a file, and the part of it that is asked for, stay as they are."""
    if is_stream(path):
        return None
    asked = (file_stamp(path)[1:], reading.since, reading.until, reading.sheet)
    return hashlib.sha256(ascii(asked).encode()).hexdigest()[:24]


def in_time_order(paths: list[str], inputs: Inputs, schema: Schema) -> list[str]:
    """The files by their earliest times, as names such as 10-Jan.csv don't sort. Without times, as given."""
    if len(paths) < 2 or any(map(is_stream, paths)):
        return paths
    starts = {}
    for path in paths:
        starts[path] = np.inf
        with (
            suppress(InputError),  # It fails when its turn comes.
            open_source(path, inputs.options, schema) as source,
            closing(source.batches()) as batches,
        ):
            for batch in filter(len, batches) if source.time_columns else ():
                starts[path] = np.fmin.reduce(dated_times(batch), initial=starts[path])
                if not source.is_newest_first:
                    break
    return sorted(paths, key=starts.__getitem__)


class _Forwards:
    """A newest-first source whose rows have been turned round."""

    is_newest_first = False

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class NewRows:
    """Lets through the rows of one input that are later than their group's `last` time.

    `last` has one more time at its end, for rows of no group. `dropped` counts the others.
    """

    def __init__(self, groups: Groups, last: np.ndarray) -> None:
        self._groups, self._last = groups, last
        self._newest = np.fmax.reduce(last)
        self.dropped = 0

    def of(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The new rows, oldest first whichever way the input runs."""
        forwards: Any = None
        for batch in oldest_first(batches):
            if batch.source.is_newest_first:
                forwards = forwards or _Forwards(batch.source)
                batch = replace(batch, source=forwards)
            yield self._new(batch)

    def _new(self, batch: Batch) -> Batch:
        if np.isnan(self._newest) or not (len(batch) and batch.source.time_columns):
            return batch
        if ticks_of(batch).min() > self._newest:
            return batch
        old = dated_times(batch) <= self._last[self._groups.of(batch)[0]]
        self.dropped += int(old.sum())
        new = batch.take(np.flatnonzero(~old))
        return replace(new, features=np.asfortranarray(new.features))
