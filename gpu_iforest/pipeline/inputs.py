"""A job's files and frames: finding and opening them, putting them in time order, and telling of progress."""

import os
import re
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables import (
    STANDARD_STREAM,
    Batch,
    NoRows,
    ReadOptions,
    Schema,
    Source,
    open_source,
)
from gpu_iforest.tables.cells.dates import ORDERS
from gpu_iforest.tables.formats import PARTITION, TABLE_ENDS, FileKind, file_kind, is_table_name
from gpu_iforest.tables.names import group_codes, listing
from gpu_iforest.tables.source import FRAME_NAME
from gpu_iforest.tables.text.records import Growing
from gpu_iforest.ticks import DAY, NO_TIME
from gpu_iforest.wording import counted

PathName = str | os.PathLike[str]
HELD_BYTES = 128 << 20  # of small inputs, which are read once and kept
FIRST_ROWS = 64  # whose median time gives an input its place, so that one wrong stamp doesn't


class Progress:
    """Ignores everything. The command line has one that prints."""

    def say(self, line: str) -> None:
        """Something that the user should know, such as which columns are used."""

    def failed(self, problem: str) -> None:
        """An input can't be used, and the job goes on with the others."""

    def advance(self, stage: str, rows: int, share: float | None) -> None:
        """`rows` rows of a stage are done, which is `share` of it where that is known."""

    def when_told(self, action: Callable[[], None]) -> None:
        """Do something once the user has the job's findings."""
        action()


SILENT = Progress()


def is_stream(path: str) -> bool:
    """Whether a path is standard input or output, a pipe or a device."""
    return path == STANDARD_STREAM or not Path(path).is_file()


def expand_inputs(
    inputs: Iterable[PathName], results: str | None = None, frames: Container[str] = ()
) -> tuple[list[str], list[str]]:
    """The files to read, each once; and the other files in their folders, unless those are hidden.

    A folder stands for the tables anywhere in it, in natural order, but for those already written to the
    output folder `results`. The names of `frames` are passed on.
    """
    found: dict[str, str] = {}
    others: dict[str, str] = {}
    for given in (os.fspath(each) for each in inputs):
        folder, tables, is_path = Path(given), [given], given != STANDARD_STREAM and given not in frames
        if is_path and not folder.exists():
            raise InputError(f"{given}: no such file or folder")
        if is_path and folder.is_dir():
            files = {path: _is_table(folder, path) for path in sorted(_files_in(folder), key=_natural)}
            others |= {os.path.realpath(path): str(path) for path in files if not files[path]}
            tables = [str(path) for path in files if files[path] and not _is_result(results, folder, path)]
            if not tables:
                raise InputError(f"{folder}: no file in this folder ends in {', '.join(TABLE_ENDS)}")
        for name in tables:
            found.setdefault(os.path.realpath(name), name)
    return list(found.values()), [name for real, name in others.items() if real not in found]


def _files_in(folder: Path) -> Iterator[Path]:
    """All that aren't hidden. A link to a folder counts as a file, and is not followed."""
    with suppress(PermissionError):
        for path in (path for path in folder.iterdir() if not path.name.startswith(".")):
            yield from _files_in(path) if path.is_dir() and not path.is_symlink() else [path]


def _natural(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _is_table(folder: Path, path: Path) -> bool:
    """Spark's markers and unfinished parts, and Excel's lock files, hold no readings."""
    marked = (part for part in path.parts[len(folder.parts) :] if part.startswith(("_", "~$")))
    return is_table_name(path) and all(map(PARTITION.fullmatch, marked)) and path.is_file()


def _is_result(results: str | None, folder: Path, path: Path) -> bool:
    """Whether a file is a result in the output folder `results`, which lies inside the input `folder`."""
    if not results or not Path(results).is_dir():
        return False
    place = Path(results).resolve()
    inside = folder.resolve() in place.parents and place in path.resolve().parents
    return inside and file_kind(path) is FileKind.RESULTS


class Inputs(ExitStack):
    """The files and frames behind what the user gave. With `twice`, a stream can be read again.

    given        every input's name, in the user's order
    names        those that are to be read. `survey` puts them in time order
    schema       the model's, or else the one that the first input with rows chooses
    faults       what is wrong with each bad input
    passed_over  the files in the folders that are no inputs
    growing      how to read a file whose last line may not be finished; `unfinished` has those where it isn't
    """

    def __init__(
        self,
        data: Iterable[PathName | pa.Table],
        options: ReadOptions | None = None,
        schema: Schema | None = None,
        progress: Progress = SILENT,
        twice: bool = False,
        results: str | None = None,
        keep_features: bool = False,
    ) -> None:
        super().__init__()
        self.options, self.schema, self.progress = options or ReadOptions(), schema, progress
        self.twice = twice or bool(self.options.context or self.options.skip_periods)
        self.keep_features = keep_features
        data = list(data)
        tables = [each for each in data if isinstance(each, pa.Table)]
        self.frames = {f"frame {n}" if tables[1:] else FRAME_NAME: each for n, each in enumerate(tables, 1)}
        names = iter(self.frames)
        named = (next(names) if isinstance(each, pa.Table) else each for each in data)
        self.given, self.passed_over = expand_inputs(named, results, self.frames)
        self.paths = [name for name in self.given if name not in self.frames]
        self.names = list(self.given)
        if not self.given:
            raise InputError("there is no input to read")
        if self.passed_over:
            progress.say(
                f"Passed over {counted(len(self.passed_over), 'file')}: {listing(self.passed_over)}."
            )
        self.places: dict[str, str] = {}
        """Where an input is, if not at the path that names it."""
        self.faults: dict[str, str] = {}
        self.starts: dict[str, float] = {}
        self.machines: dict[str, list[str]] = {}
        """The groups at the start of each input that has been surveyed."""
        self.doubt: str | None = None
        """The first about a time that was read."""
        self.limits: Sequence[str] = ()
        """The conditions of --limit."""
        self.growing: dict[str, Growing] = {}
        self.unfinished: set[str] = set()
        self.source: Source | None = None
        """The latest to be opened."""
        self._streams: dict[str, Source] = {}
        self._held: dict[str, list[Batch]] = {}
        self._described = False

    def is_stream(self, name: str) -> bool:
        return name not in self.frames and is_stream(self.places.get(name, name))

    def size(self, name: str) -> int:
        """In bytes, and at least 1."""
        if name in self.frames:
            return max(self.frames[name].get_total_buffer_size(), 1)
        return 1 if self.is_stream(name) else max(Path(self.places.get(name, name)).stat().st_size, 1)

    def _are_several_files(self) -> bool:
        return len(self.given) > 1 and not any(map(self.is_stream, self.names))

    def survey(self, strict: bool = False) -> None:
        """Put several inputs in the order of their dates. Plainly bad ones are dropped, unless `strict`.

        Names such as 10-Jan.csv don't sort. Inputs without dates keep their order, as do streams.
        """
        if not self._are_several_files():
            return
        room, orders, doubts = HELD_BYTES, {*ORDERS}, {}
        for name in [name for name in self.names if name not in self.starts]:
            try:
                with closing(self.batches(name)) as batches:
                    first = list(islice(batches, 1))
                    first += islice(batches, int(all(each.progress in (None, 1) for each in first)))
            except InputError as error:
                if strict:
                    raise
                self.fail(name, error)
                continue
            self.starts[name] = _start(first[0]) if first else np.inf
            for batch in first[:1]:
                if batch.source.by:
                    self.machines[name] = group_codes(batch.table, batch.source.by_columns)[1]
                if (times := batch.parsed_times) and times.dated and batch.source.clock:
                    orders &= {*batch.source.clock.orders}
                    if times.doubt and times.doubted is None:
                        doubts[name] = InputError(times.doubt)
            whole = not first or (len(first) == 1 and first[0].progress in (None, 1))
            if whole and (room := room - sum(each.features.nbytes + each.table.nbytes for each in first)) > 0:
                self._held[name] = first
        self.names.sort(key=self.starts.__getitem__)
        if doubts:
            self._settle_dates(orders, doubts, strict)

    def _settle_dates(self, orders: set[str], doubts: dict[str, InputError], strict: bool) -> None:
        """One input's 03/13 shows what another's 03/12 is, even if a state has read it before.

        If none does, those in doubt are bad, unless all the inputs are of one day.
        """
        for name in reversed(self.given):
            if len(orders) > 1 and name not in self.starts:
                with suppress(InputError), self.open(name) as source:
                    orders &= {*source.clock.orders} if source.clock else orders
        if len(orders) == 1:
            self.starts.clear()
            self.reread(replace(self.options, date_order=orders.pop()))
            self.survey(strict)
        elif len({start // DAY for start in self.starts.values() if start < np.inf}) > 1:
            for name, error in doubts.items():
                if strict:
                    raise error
                self.fail(name, error)

    def fail(self, name: str, error: Exception) -> None:
        """Go on without a bad input."""
        self.faults[name] = str(error)
        self.names.remove(name)

    def drop_bad(self) -> bool:
        """After an error, read every input to its end. Whether some were bad."""
        count = len(self.names)
        for name in list(self.names) if self._are_several_files() else ():
            try:
                deque(self.batches(name), maxlen=0)
            except InputError as error:
                self.fail(name, error)
        return len(self.names) < count

    def reread(self, options: ReadOptions) -> None:
        """Read with other options from now on."""
        self.options = options
        self._held.clear()

    def batches(self, name: str, row_groups: range | None = None) -> Generator[Batch, None, None]:
        """An input's rows in its own order, `early` ones too. One that is empty has no batch."""
        if name in self._held:
            yield from self._held[name]
            return
        try:
            with self.open(name, row_groups) as source:
                yield from source.batches(self.keep_features, early=True)
                unfinished = source.has_unfinished_line
        except NoRows as error:
            unfinished = error.has_unfinished_line
        self.unfinished |= {name} if unfinished else set()

    @contextmanager
    def open(self, name: str, row_groups: range | None = None) -> Iterator[Source]:
        """The first to open says which columns it uses."""
        with ExitStack() as stack:
            if (source := self._streams.get(name)) is None:
                hold = self.twice and self.is_stream(name)
                others = () if self.schema else (n for n in self.names if n != name and not self.is_stream(n))
                opening = open_source(
                    self.located(name),
                    self.options,
                    self.schema,
                    name=name,
                    rereadable=hold,
                    row_groups=row_groups,
                    others=[self.located(other) for other in others],
                    growing=self.growing.get(name, False),
                    limits=self.limits,
                )
                source = (self if hold else stack).enter_context(opening)
                self._streams |= {name: source} if hold else {}
            self.schema, self.source = source.schema, source
            if not self._described:
                self.describe(source.describe())
            yield source

    def located(self, name: str) -> str | pa.Table:
        return self.frames.get(name, self.places.get(name, name))

    def describe(self, description: str) -> None:
        """Say which columns are used, unless that has been said."""
        for line in () if self._described else description.splitlines():
            self.progress.say(line)
        self._described = True


def _start(batch: Batch) -> float:
    """About when an input's rows are. Infinity if that isn't known."""
    times = batch.parsed_times
    ticks = times.ticks[:FIRST_ROWS] if times and times.dated else np.empty(0, np.int64)
    ticks = np.sort(ticks[ticks != NO_TIME])
    return float(ticks[len(ticks) // 2]) if len(ticks) else np.inf


def bad_cell_lines(bad_cells: dict[str, int]) -> list[str]:
    """A line on the cells that --bad-cells missing let through, if there are any."""
    each = listing([f"{name} {count:,}" for name, count in bad_cells.items()])
    return [f"Read {counted(sum(bad_cells.values()), 'bad cell')} as missing: {each}."] if bad_cells else []
