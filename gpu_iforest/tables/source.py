"""An open input: its columns' roles, and its rows in batches."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.features.context import MAX_CONTEXT
from gpu_iforest.features.states import indicator_names
from gpu_iforest.tables.cells.arrays import to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columnar import ArrowReader, NpyReader, ParquetReader
from gpu_iforest.tables.columns.profiling import Opener, Profiler, state_cells
from gpu_iforest.tables.columns.roles import Role
from gpu_iforest.tables.columns.selection import Selector
from gpu_iforest.tables.columns.times import Clock, Period
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.inputs import (
    STANDARD_STREAM,
    STDIN_NAME,
    Input,
    errors_from,
    open_input,
    scratch_file,
)
from gpu_iforest.tables.names import Names, group_codes, listing
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.partitions import with_partitions
from gpu_iforest.tables.pivot import PivotReader
from gpu_iforest.tables.reader import Chunk, Reader
from gpu_iforest.tables.text.delimited import DelimitedReader
from gpu_iforest.tables.text.feed import Feed, FeedReader
from gpu_iforest.tables.text.json_lines import JsonLinesReader, is_json_lines
from gpu_iforest.tables.text.records import Utf8Stream
from gpu_iforest.tables.text.workbooks import write_sheet


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a source. There may be none, as when --since skips a whole block."""

    source: "Source"
    features: np.ndarray
    """(rows, features), column-major, NaN where missing. float32 if every column is, else float64."""
    table: pa.Table
    """The other columns as written, in the input's order; with `keep_features`, all columns."""
    rows: np.ndarray
    """int64 (rows,): each row's number among the input's rows of readings, from 1."""
    bad_cells: dict[str, int]
    """By column, the cells that --bad-cells missing let through."""
    progress: float | None
    """The share of the input that has been read, where its size is known."""
    left_out: np.ndarray | None = None
    """bool (rows,): those that are neither learnt nor scored, as by --where. None if no option asks that."""

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch":
        """Consecutive batches of one source as one."""
        if len(batches) == 1:
            return batches[0]
        masks = [batch.left_out for batch in batches if batch.left_out is not None]
        return replace(
            batches[-1],
            features=np.concatenate([batch.features.T for batch in batches], axis=1).T,
            table=pa.concat_tables([batch.table for batch in batches]),
            rows=np.concatenate([batch.rows for batch in batches]),
            bad_cells=sum((Counter(batch.bad_cells) for batch in batches), Counter()),
            left_out=np.concatenate(masks) if masks else None,
        )

    def take(self, places: np.ndarray) -> "Batch":
        """The rows at some places, from 0."""
        table = self.table.take(to_arrow(places)) if self.table.num_columns else self.table
        left_out = None if self.left_out is None else self.left_out[places]
        return replace(
            self, features=self.features[places], table=table, rows=self.rows[places], left_out=left_out
        )

    def written_times(self) -> pa.Array:
        """Each row's time as the input has it. The source must have `time_columns`."""
        return self.source.clock.written(self.table)

    def times(self) -> np.ndarray:
        """Each row's time as datetime64[us], in UTC if the input has zones; NaT where empty.

        The source must have `time_columns`. Unreadable or ambiguous times are an `InputError`.
        """
        with errors_from(self.source.name):
            return self.source.clock.read(self.table).instants


class Source:
    """An input whose layout and columns are known. `open_source` makes one."""

    name: str
    """The path as given, or "standard input"."""
    features: list[str]
    """The input's names for the features, in the model's order. Indicators of states come last."""
    roles: dict[str, Role]
    """What each column is, in the input's order."""
    by: str | None
    by_columns: tuple[str, ...]
    label: str | None
    schema: Schema
    """The schema that was given, or else the one for a model fitted on this input."""
    estimated_rows: int
    """Roughly how many rows are read, for choosing a backend."""
    row_group_rows: list[int]
    """The rows in each row group of a Parquet file; empty for other inputs and with --pivot."""
    partitions: tuple[str, ...]
    """The columns that come from the names of folders, such as machine=7/."""
    options: ReadOptions
    muted: list[int]
    """The places of the sensors that --mute names, and of their indicators. No row has a reading there."""
    muted_in: dict[str, list[int]]
    """The same for each group that --mute names, as in flow@B."""

    def __init__(
        self,
        name: str,
        reader: Reader,
        options: ReadOptions,
        schema: Schema | None,
        others: Sequence[Opener] = (),
    ) -> None:
        given, self.estimated_rows = options, reader.estimated_rows()
        if options.pivot:
            reader = PivotReader(reader, options, schema)
            options = reader.options
        elif options.every:
            raise InputError("--every works on a file in long layout, with --pivot TAG,VALUE")
        self.name, self._reader, self.options = name, reader, given
        self.row_group_rows = list(reader.group_rows)
        self.partitions = reader.partitions
        self._selector = Selector(reader, options, schema, others)
        self.by, self.label = self._selector.by, self._selector.label
        self.by_columns, self._missing = self._selector.by_columns, options.missing
        self._sensors, self.roles = self._selector.roles()
        watching = (
            {} if schema else self._selector.profiler.steps_and_states(self._sensors, self._selector.included)
        )
        self.features = self._sensors + indicator_names(schema.states if schema else watching["states"])
        if schema is None:
            watching["context"] = _checked_context(self._selector.context, self._sensors)
        self.muted_in = muted_places(given, schema)
        self.muted = self.muted_in.pop("", [])
        self._conditions = [
            replace(each, column=self._selector.names.find(each.column, "--where"))
            for each in map(Condition.of, given.where)
        ]
        reader.find_units(self._sensors, schema.units if schema else ())
        units = tuple(reader.numbers.units.get(feature, "") for feature in self._sensors)
        self._period = (
            Period(self.clock, options.since, options.until) if options.since or options.until else None
        )
        places = {column: i for i, column in enumerate(reader.names)}
        self.schema = schema or Schema(
            features=tuple(self.features),
            named=reader.named,
            positions=tuple(places[feature] for feature in self._sensors),
            width=len(places),
            missing=options.missing,
            bad_cells=options.bad_cells,
            by=self.by,
            time=given.time,
            time_format=given.time_format,
            units=units if any(units) else (),
            pivot=options.pivot,
            every=options.every,
            decimal=options.decimal,
            date_order=options.date_order or (self._clock.order if self._clock else None),
            left_out={name: str(role) for name, role in self.roles.items() if role is not Role.FEATURE},
            **watching,
        )

    @cached_property
    def _clock(self) -> Clock | None:
        return self._selector.clock(self.features)

    @property
    def clock(self) -> Clock:
        """The reader of the time column."""
        if self._clock is None:
            raise InputError("no column holds times; name one with --time")
        return self._clock

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The time column, a date and a time column, or nothing."""
        with errors_from(self.name):
            return self._clock.columns if self._clock else ()

    @property
    def is_newest_first(self) -> bool:
        return self._selector.is_newest_first

    @property
    def tested(self) -> list[int]:
        """The places of the sensors that --where tests, unless they are muted."""
        names = {each.column for each in self._conditions}
        return [at for at, name in enumerate(self._sensors) if name in names and at not in self.muted]

    def describe(self) -> str:
        """Which columns are used, how they are watched, and which are left out: a line each."""
        count, schema = len(self._sensors), self.schema
        states = [f"{name} ({listing(known, 5)})" for name, known in schema.states.items()]
        others: dict[str, list[str]] = {}
        for name, role in self.roles.items():
            reason = schema.left_out.get(name, role) if role is Role.UNUSED else role
            others.setdefault(reason, []).append(name)
        others.pop(Role.FEATURE, None)
        lines = {
            f"Using {count:,} column{'s' * (count != 1)}": listing(self._sensors),
            "Watched by their steps, as they never fall": listing(schema.steps),
            "Watched by their states": listing(states),
            "Context, which never alerts": listing(schema.context),
            "Muted": listing([name for place, name in enumerate(self._sensors) if place in self.muted]),
            **{
                f"Muted in {self.by} {group}": listing([self._sensors[at] for at in places if at < count])
                for group, places in self.muted_in.items()
            },
            "Left out": "; ".join(f"{listing(names)} ({role})" for role, names in others.items()),
        }
        return "\n".join(f"{heading}: {names}." for heading, names in lines.items() if names)

    def batches(self, keep_features: bool = False) -> Generator[Batch, None, None]:
        """Every row in order, in at least one batch, while later ones are parsed in the background."""
        kept = [name for name, role in self.roles.items() if keep_features or role is not Role.FEATURE]
        states = self.schema.state_features
        numeric = [
            name for place, name in enumerate(self._sensors) if place not in (*states.known, *self.muted)
        ]
        with errors_from(self.name), closing(self._reader.chunks(numeric)) as chunks:
            for chunk in map(self._in_period, chunks):
                features = self._completed(chunk, numeric) if states or self.muted else chunk.features
                yield Batch(
                    self,
                    self._muted_by_group(features, chunk.table) if self.muted_in else features,
                    chunk.table.select(kept),
                    chunk.rows,
                    chunk.bad_cells,
                    chunk.progress,
                    self._failing(chunk, numeric) if self.options.leaves_out else None,
                )

    def _muted_by_group(self, features: np.ndarray, table: pa.Table) -> np.ndarray:
        features, (indices, names) = features.copy(order="F"), group_codes(table, self.by_columns)
        for group, places in self.muted_in.items():
            features[np.ix_(np.array([name == group for name in names], bool)[indices], places)] = np.nan
        return features

    def _failing(self, chunk: Chunk, numeric: list[str]) -> np.ndarray:
        """(rows,) bool: those that fail a condition of --where."""
        met = np.ones(len(chunk.rows), bool)
        for each in self._conditions if len(met) else ():
            if each.column in numeric:
                met &= each.met_by_readings(chunk.features[:, numeric.index(each.column)])
            else:
                met &= each.met_by(chunk.table[each.column], self._reader.numbers)
        return ~met

    def _completed(self, chunk: Chunk, numeric: list[str]) -> np.ndarray:
        """All the features, from a chunk that has the `numeric` ones."""
        states = self.schema.state_features
        sensors = np.full((len(chunk.rows), states.sensors), np.nan, chunk.features.dtype, order="F")
        sensors[:, np.isin(self._sensors, numeric)] = chunk.features
        for place in states.known.keys() - self.muted:
            indices, written = state_cells(chunk.table, self._sensors[place], self._missing)
            sensors[:, place] = states.numbers(place, written)[indices]
        return states.widened(sensors)

    def _in_period(self, chunk: Chunk) -> Chunk:
        if self._period is None or (inside := self._period.holds(chunk.table)).all():
            return chunk
        features = np.compress(inside, chunk.features.T, axis=1).T
        return replace(
            chunk, table=chunk.table.filter(to_arrow(inside)), features=features, rows=chunk.rows[inside]
        )


def _checked_context(context: list[str], sensors: list[str]) -> tuple[str, ...]:
    if len(context) > MAX_CONTEXT:
        raise InputError(f"--context names {len(context)} columns, more than the limit of {MAX_CONTEXT}")
    if len(context) == len(sensors):
        raise InputError("--context leaves no sensor to watch")
    return tuple(context)


def muted_places(options: ReadOptions, schema: Schema | None) -> dict[str, list[int]]:
    """The features that --mute names in each group, or under "" in all."""
    if not options.mute:
        return {}
    if schema is None:
        raise InputError("--mute is for a model that is already fitted; leave a sensor out with --exclude")
    sensors, named, places = Names(schema.sensors), defaultdict[str, list[str]](list), {}
    for each in options.mute:
        everywhere = "@" not in each or not schema.by or sensors.get(each)
        wanted, group = (each, "") if everywhere else each.rsplit("@", 1)
        named[group.strip()] += sensors.find_all([wanted], "--mute")
    for group, muted in named.items():
        if {*muted, *named.get("", ()), *schema.context} == {*schema.sensors}:
            raise InputError("--mute leaves no sensor to watch")
        indicators = indicator_names({name: each for name, each in schema.states.items() if name in muted})
        places[group] = sorted(map(schema.features.index, {*muted, *indicators}))
    return places


@contextmanager
def open_source(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    schema: Schema | None = None,
    *,
    rereadable: bool = False,
    row_groups: range | None = None,
    name: str | None = None,
    others: Sequence[str] = (),
) -> Iterator[Source]:
    """Open a file, or standard input for "-", and work out its layout and columns from a sample.

    With a model's `schema`, its features are looked up and its options apply. `rereadable` copies a
    stream to a temporary file, so that it can be read twice. `row_groups` picks part of a Parquet file.
    Whatever is wrong with the input, now or later, is an `InputError` that starts with its name.
    `name` is the path as the user gave it, where `path` is another way to the same file.
    Without a `schema`, the files `others` are sampled too, to decide what each column is.
    """
    path = os.fspath(path)
    name = name or (STDIN_NAME if path == STANDARD_STREAM else path)
    options = options or ReadOptions()
    options = schema.fill(options) if schema else options
    with ExitStack() as stack:
        with errors_from(name):
            opened = open_input(path, rereadable, stack)
            if row_groups is not None and (opened.format != "parquet" or options.pivot):
                raise InputError("only a Parquet file without --pivot can be read by row groups")
            numbers = _number_format(options, schema)
            reader = with_partitions(_reader(opened, options, numbers, row_groups, stack), name)
            source = Source(
                name, reader, options, schema, [partial(_profiler, each, options) for each in others]
            )
        yield source


@contextmanager
def _profiler(path: str, options: ReadOptions) -> Iterator[Profiler]:
    """Open an input only to sample it. The empty schema keeps it from choosing sensors."""
    with (
        open_source(path, replace(options, where=(), settle=None), Schema(())) as source,
        errors_from(source.name),
    ):
        yield source._selector.profiler


def _number_format(options: ReadOptions, schema: Schema | None) -> NumberFormat:
    """What the options and the model say of numbers, before any cell is seen."""
    strict, remembered = options.bad_cells != "missing", schema.decimal if schema else None
    return NumberFormat(options.decimal, options.decimal is not None, options.missing, strict, remembered)


def _reader(
    opened: Input, options: ReadOptions, numbers: NumberFormat, row_groups: range | None, stack: ExitStack
) -> Reader:
    path = opened.path or Path()
    if opened.format == "parquet":
        return ParquetReader(path, numbers, row_groups)
    if opened.format == "arrow":
        return ArrowReader(path, numbers)
    if opened.format == "npy":
        return NpyReader(path, numbers)
    if opened.format == "xlsx":
        write_sheet(path, options.sheet, sheet := scratch_file(stack))
        opened = Input(stack.enter_context(sheet.open("rb")), sheet, "text")
        options = replace(options, separator=",", encoding="utf-8")
    text = Utf8Stream(opened.unpacked(opened.file), options.encoding)
    if is_json_lines(text.peek()):
        return JsonLinesReader(text, scratch_file(stack), numbers)
    return DelimitedReader(opened, text, options, numbers)


def open_feed(
    feed: Feed, options: ReadOptions, schema: Schema | None, sample: int, show: Callable[[pa.Table], None]
) -> Source:
    """Without a `schema`, the first `sample` rows choose the columns, and go to `show` as they come."""
    options = schema.fill(options) if schema else options
    with errors_from(STDIN_NAME):
        reader = FeedReader(feed, options, _number_format(options, schema))
        if schema is None:
            # A misspelt name is refused now, and not after the sample.
            Selector(reader, options, None).names.find_all(
                options.columns + options.exclude, "--columns or --exclude"
            )
    for table in reader.preview(sample) if schema is None else ():
        show(table)
    with errors_from(STDIN_NAME):
        return Source(STDIN_NAME, reader, options, schema)
