"""A job's inputs: opening each, and telling the caller how far through them all it is."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.tables import (
    STANDARD_STREAM,
    Batch,
    ReadOptions,
    Schema,
    Source,
    expand_inputs,
    open_source,
    parse_interval,
)
from gpu_iforest.tables.inputs import FileKind, errors_from, file_kind
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted

PathName = str | os.PathLike[str]


class Monitor:
    """Ignores everything. The command line has one that prints."""

    def say(self, line: str) -> None:
        """Something that the user should know now, such as which columns are used."""

    def failed(self, problem: str) -> None:
        """An input can't be scored, and the job goes on with the others."""

    def advance(self, stage: str, rows: int, share: float | None) -> None:
        """`rows` rows of a stage are done, which is `share` of it where that is known."""


SILENT = Monitor()


def is_stream(path: str) -> bool:
    """Whether a path is standard input or output, a pipe or a device."""
    return path == STANDARD_STREAM or not Path(path).is_file()


def _is_earlier_result(results: str | None, folder: Path, path: Path) -> bool:
    """Whether a file is a result in the output folder `results`, which lies inside the input `folder`."""
    if not results or not Path(results).is_dir():
        return False
    place = Path(results).resolve()
    inside = folder.resolve() in place.parents and place in path.resolve().parents
    return inside and file_kind(path) is FileKind.RESULTS


class Inputs(ExitStack):
    """The files behind the names that the user gave. With `twice`, a stream can be opened again."""

    def __init__(
        self,
        names: Iterable[PathName],
        options: ReadOptions | None = None,
        monitor: Monitor = SILENT,
        twice: bool = False,
        results: str | None = None,
    ) -> None:
        super().__init__()
        self.options, self.monitor = options or ReadOptions(), monitor
        self.twice, self._described = twice or bool(self.options.context), False
        self._held: dict[str, Source] = {}
        self.passed_over: list[str] = []
        """The files in the folders that are not read."""
        self.left_out: list[str] = []
        """The bad inputs without which the job began again."""
        self.start(expand_inputs(names, partial(_is_earlier_result, results), self.passed_over.append))
        if self.passed_over:
            monitor.say(f"Passed over {counted(len(self.passed_over), 'file')}: {listing(self.passed_over)}.")
        if self.options.last:
            self.options = replace(self.options, last=None, since=self._start_of_last(self.options.last))

    def _start_of_last(self, interval: str) -> str | None:
        """The --since that --last stands for. Finding the latest row takes a reading of the times alone."""
        if self.options.since:
            raise InputError("--last and --since both say where to start; give one of them")
        if any(map(is_stream, self.paths)):
            raise InputError("--last needs files, as the latest row of a stream is unknown; give --since")
        length = parse_interval(interval, "--last")
        plain = replace(self.options, where=(), settle=None, mute=(), pivot=None, every=None)
        latest: list[tuple[np.datetime64, bool, bool]] = []
        for path in self.paths:
            with open_source(path, plain, Schema(())) as source:
                for batch in self._batches("Finding the latest row", path, source):
                    with errors_from(source.name):
                        times = source.clock.read(batch.table)
                    if len(known := times.instants[~np.isnat(times.instants)]):
                        latest = [max([*latest, (known.max(), times.dated, times.utc is not None)])]
        if not latest:
            raise InputError("--last finds no row with a time")
        end, dated, zoned = latest[0]
        start = end - length + np.timedelta64(1, "us")
        return f"{start}{'Z' * zoned}" if dated else f"{start.astype(np.int64) / 1e6:.6f}"

    def start(self, paths: list[str]) -> None:
        """Begin, or begin again, with these files."""
        self.paths = paths
        if not self.paths:
            raise InputError("there is no input to read")
        self._spans: dict[str, tuple[int, int]] = {}
        self._bytes = 0
        self._rows: dict[str, int] = {}
        for path in self.paths:
            size = 1 if is_stream(path) else max(Path(path).stat().st_size, 1)
            self._spans[path] = self._bytes, size
            self._bytes += size

    @contextmanager
    def _open(self, path: str, schema: Schema | None) -> Iterator[Source]:
        """The first to open says which columns it uses."""
        with ExitStack() as stack:
            source = self._held.get(path)
            if source is None:
                hold = self.twice and (path == self.paths[0] or is_stream(path))
                others = (
                    [] if schema else [each for each in self.paths if each != path and not is_stream(each)]
                )
                opening = open_source(path, self.options, schema, rereadable=hold, others=others)
                source = (self if hold else stack).enter_context(opening)
                self._held |= {path: source} if hold else {}
            if not self._described:
                self.describe(source.describe())
            yield source

    def describe(self, description: str) -> None:
        """Say which columns are used, unless that has been said."""
        for line in () if self._described else description.splitlines():
            self.monitor.say(line)
        self._described = True

    @contextmanager
    def read(
        self, stage: str, path: str, schema: Schema | None, keep_features: bool = False
    ) -> Iterator[tuple[Source, Iterator[Batch]]]:
        """Open one of `paths`, and give its batches too."""
        with (
            self._open(path, schema) as source,
            closing(self._batches(stage, path, source, keep_features)) as batches,
        ):
            yield source, batches

    def all_batches(self, stage: str, schema: Schema | None) -> Generator[Batch, None, None]:
        """Every input's batches. Without a `schema`, the columns are chosen as the first one opens."""
        for path in self.paths:
            with self.read(stage, path, schema) as (source, batches):
                schema = source.schema
                yield from batches

    def faults(self, schema: Schema | None) -> dict[str, str]:
        """Read each of several files to its end, and say what is wrong with the bad ones.

        Without a `schema`, the first good one chooses the columns. There is nothing to say if all are bad,
        or if one is a stream, which can't be read again.
        """
        found = {}
        for path in () if len(self.paths) < 2 or any(map(is_stream, self.paths)) else self.paths:
            try:
                with open_source(path, self.options, schema) as source:
                    deque(self._batches("Checking", path, source), maxlen=0)
                    schema = source.schema
            except InputError as error:
                found[path] = str(error)
        return found if len(found) < len(self.paths) else {}

    def estimated_rows(self, path: str, source: Source) -> int:
        """The rows of all inputs, if the others are like this one."""
        return (
            source.estimated_rows
            * (len(self.paths) if is_stream(path) else self._bytes)
            // self._spans[path][1]
        )

    def _batches(
        self, stage: str, path: str, source: Source, keep_features: bool = False
    ) -> Generator[Batch, None, None]:
        """An open input's batches, with the progress of `stage` reported after each."""
        before, size = self._spans[path]
        with closing(source.batches(keep_features)) as batches:
            for batch in batches:
                yield batch
                self._rows[stage] = self._rows.get(stage, 0) + len(batch)
                share = None if batch.progress is None else (before + batch.progress * size) / self._bytes
                self.monitor.advance(stage, self._rows[stage], share)


def bad_cell_lines(bad_cells: dict[str, int]) -> list[str]:
    """A line on the cells that --bad-cells missing let through, if there are any."""
    each = listing([f"{name} {count:,}" for name, count in bad_cells.items()])
    return [f"Read {counted(sum(bad_cells.values()), 'bad cell')} as missing: {each}."] if bad_cells else []
