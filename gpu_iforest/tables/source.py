"""An open input: its columns' roles, and its rows in batches."""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.features.clock import hour_of_week
from gpu_iforest.tables.cells.arrays import texts, to_arrow
from gpu_iforest.tables.cells.times import Times
from gpu_iforest.tables.columnar import ArrowReader, NpyReader, ParquetReader, TableReader
from gpu_iforest.tables.columns.roles import Role
from gpu_iforest.tables.columns.selection import guessed_sensors, infer
from gpu_iforest.tables.columns.time_columns import find_clock, given_times
from gpu_iforest.tables.conditions import Condition, Period
from gpu_iforest.tables.formats import (
    STANDARD_STREAM,
    STDIN_NAME,
    Input,
    errors_from,
    open_input,
    partition_values,
    scratch_file,
)
from gpu_iforest.tables.names import Names, group_codes, listing, state_cells
from gpu_iforest.tables.options import ReadOptions, Schema, muted_places
from gpu_iforest.tables.pivot import PivotReader
from gpu_iforest.tables.reader import Batch, Opener, Reader, Sample
from gpu_iforest.tables.text.delimited import DelimitedReader
from gpu_iforest.tables.text.feed import Feed, FeedReader
from gpu_iforest.tables.text.json_lines import JsonLinesReader
from gpu_iforest.tables.text.records import Growing, Utf8Stream
from gpu_iforest.tables.text.workbooks import write_sheet
from gpu_iforest.tables.timing import AS_GIVEN, order_of
from gpu_iforest.wording import counted

FRAME_NAME = "the frame"


class Source:
    """An input whose layout and columns are known. `open_source` makes one."""

    name: str
    """The path as given, or "standard input"."""
    features: list[str]
    """The input's names for the features, in the model's order. Indicators of states come last."""
    roles: dict[str, Role]
    """What each column is, in the input's order."""
    schema: Schema
    """The schema that was given, or else the one for a model fitted on this input."""
    estimated_rows: int
    """Roughly how many rows are read, for choosing a backend. A stream counts as long."""
    order: slice
    """What puts its rows in time order."""
    row_group_rows: list[int]
    """The rows in each row group of a Parquet file, if those can be read apart and follow in time."""
    partitions: tuple[str, ...]
    """The columns that come from the names of folders, such as machine=7/."""
    tested: list[str]
    """The column of each condition of --where, and then of each of the `limits` that it was opened with."""
    tags: list[str]
    """Those of them that --every holds, and that are no sensors."""

    @np.errstate(over="ignore", invalid="ignore")  # A sample may hold any number.
    def __init__(
        self,
        name: str,
        reader: Reader,
        options: ReadOptions,
        schema: Schema | None,
        others: Sequence[Opener] = (),
        limits: Sequence[str] = (),
    ) -> None:
        self.name, self.options = name, options
        if options.every and not options.pivot:
            raise InputError("--every works on a file in long layout, with --pivot TAG,VALUE")
        if options.pivot:  # A name that no column has is refused before every row is read.
            given_roles(Sample(reader), replace(options, exclude=()), schema)
        limited = [Condition.of(each, "--limit").column for each in limits if each]
        pivot = PivotReader(reader, options, schema, limited) if options.pivot else None
        self._reader, wide = pivot or reader, pivot.options if pivot else options
        self.estimated_rows = len(reader.head) if reader.complete else reader.n_rows or 1_000_000
        sample, self.partitions = Sample(self._reader), tuple(self._reader.partitions)
        self._names = names = sample.names
        given = given_roles(sample, wide, schema)
        self.by_columns = tuple(names.find_all([options.by or ""], "--by"))
        self.by, self.label = ",".join(self.by_columns) or None, names.get(options.label or "")
        if schema:
            self.schema, self._sensors = schema, match(sample, wide, schema, given)
            roles = given
        else:
            self.schema = infer(sample, wide, given, others)
            if pivot:  # The flags and the zone are remembered as they apply to the long rows.
                zone = self.schema.zone and pivot.zone
                self.schema = replace(
                    self.schema, time=options.time, time_format=options.time_format, zone=zone
                )
            self._sensors = list(self.schema.columns)
            roles = {name: Role(role) for name, role in self.schema.left_out.items()}
        if clash := [name for name in self._sensors if given.get(name) in (Role.GROUP, Role.LABEL)]:
            raise InputError(f"column {clash[0]!r} can't be both a feature and the {given[clash[0]]}")
        self.roles = dict.fromkeys(self._reader.names, Role.UNUSED) | roles
        self.roles |= dict.fromkeys(self._sensors, Role.FEATURE)
        self.features = [*self._sensors, *self.schema.features[len(self._sensors) :]]
        self._muted = muted_places(options, schema)
        whose = "the model's " if schema and schema.where == options.where else ""
        conditions = map(Condition.of, filter(None, options.where))
        self._conditions = [replace(each, column=self._column_of(each, whose)) for each in conditions]
        self.tested = [each.column for each in self._conditions] + [names.get(n) or n for n in limited]
        self.tags = sorted({*self.tested} & {*pivot.tags} - {*self._sensors}) if pivot and wide.every else []
        numbers = self._reader.numbers if schema else sample.numbers
        units = {names.get(name) or name: unit for name, unit in self.schema.other_units.items()}
        self._numbers = replace(numbers, units=units | sample.units(self._sensors, self.schema.units))
        self.clock = find_clock(sample, wide, self.schema, {*self._sensors, *self.by_columns, self.label})
        self.order = order_of(sample, self.clock, self.by_columns)
        self.row_group_rows = list(self._reader.group_rows) if self.order == AS_GIVEN else []
        self.time_columns = self.clock.columns if self.clock else ()
        self._period = Period(self.clock, wide.since, wide.until) if wide.since or wide.until else None
        has_past = wide.since and (wide.every or wide.settle)
        self._period_and_past = Period(self.clock, None, wide.until) if has_past else None

    @property
    def has_unfinished_line(self) -> bool:
        """Whether a `growing` input's last line was left unread. It is known once the batches are read."""
        return self._reader.has_unfinished_line

    def describe(self) -> str:
        """Which columns are used, how they are watched, and which are left out: a line each."""
        schema = self.schema
        states = [f"{name} ({listing(known, 5)})" for name, known in schema.states.items()]
        others = defaultdict[str, list[str]](list)
        for name, role in self.roles.items():
            others[schema.left_out.get(name, role) if role is Role.UNUSED else role].append(name)
        others.pop(Role.FEATURE, None)
        lines = {
            f"Using {counted(len(self._sensors), 'column')}": listing(self._sensors),
            "Watched by their steps, as meters": listing(schema.steps),
            "Watched by their states": listing(states),
            "Context, which never alerts": listing(schema.context),
        }
        for group, places in sorted(self._muted.items()):
            muted = [name for place, name in enumerate(self._sensors) if place in places]
            lines[f"Muted in {self.by} {group}" if group else "Muted"] = listing(muted)
        lines["Left out"] = "; ".join(f"{listing(names)} ({role})" for role, names in others.items())
        return "\n".join(f"{heading}: {names}." for heading, names in lines.items() if names)

    def batches(self, keep_features: bool = False, early: bool = False) -> Generator[Batch, None, None]:
        """Every row in order, in at least one batch, while later ones are parsed in the background.

        With `early`, the rows before --since come too if --every or --settle needs them.
        """
        kept = [name for name, role in self.roles.items() if keep_features or role is not Role.FEATURE]
        unparsed = {*self.schema.state_features.known, *self._muted.get("", ())}
        numeric = [name for place, name in enumerate(self._sensors) if place not in unparsed]
        batches = self._reader.batches(numeric, self._numbers, self._timed)
        with errors_from(self.name), closing(batches):
            for batch in batches:
                batch = self._finished(batch, numeric, early)
                yield replace(batch, table=batch.table.select(kept))

    def _timed(self, batch: Batch) -> Batch:
        times = self.clock.times(batch.table) if self.clock else None
        batch.source, batch.parsed_times = self, times
        if times and times.passed_over:
            batch.bad_cells[self.time_columns[0]] = times.passed_over
        return batch

    def _finished(self, batch: Batch, numeric: list[str], early: bool) -> Batch:
        """The rows within --since and --until, with all their features: the reader gave the `numeric`."""
        states, times = self.schema.state_features, batch.parsed_times
        if len(numeric) < len(self.features):
            sensors = np.full((len(batch), states.sensors), np.nan, batch.features.dtype, order="F")
            sensors[:, np.flatnonzero(np.isin(self._sensors, numeric))] = batch.features
            for place in states.known.keys() - self._muted.get("", ()):
                indices, written = state_cells(batch.table, self._sensors[place], self.options.missing)
                sensors[:, place] = states.numbers(place, written)[indices]
            if self.schema.clock_place is not None and times and times.dated:
                sensors[:, self.schema.clock_place] = hour_of_week(self._on_reference_clock(times))
            batch.features = states.widened(sensors)
        if self._muted:
            np.copyto(batch.features, np.nan, where=self._muted_cells(batch.table))
        if batch.unheard is not None:
            unheard = self.by_feature(batch.unheard) & ~self._muted_cells(batch.table)
            columns = {name: batch.unheard[:, self._reader.names.index(name)] for name in self.tags}
            columns |= zip(self._sensors, unheard.T, strict=False)
            never = np.zeros(len(batch), bool)
            unheard = np.column_stack([unheard, *(columns.get(name, never) for name in self.tested)])
            batch.unheard = unheard if unheard.any() else None
        if self.options.leaves_out:
            batch.left_out = np.logical_or.reduce(self.failing(batch))
        if times and times.doubt:
            times = replace(times, doubt=times.doubt_at(batch.rows))
            batch.parsed_times = replace(times, doubt=f"{self.name}: {times.doubt}")
        inside = self._period.holds(batch.table, times) if self._period else None
        if early and self._period_and_past and inside is not None and not inside.all():
            batch.early, inside = ~inside, self._period_and_past.holds(batch.table, times)
        return batch if inside is None or inside.all() else batch.take(np.flatnonzero(inside))

    def _on_reference_clock(self, times: Times) -> np.ndarray:
        """A reference that seems to be in UTC may be London's winter, so offsets then keep their clock."""
        # Older models with --every learnt any offset's hours in UTC.
        zone, is_named = self.schema.zone, self.schema.every or (self.clock and self.clock.zone)
        return times.in_zone(zone) if zone and (is_named or zone != "UTC") else times.local

    def by_feature(self, cells: np.ndarray) -> np.ndarray:
        """A mask of (rows, columns) as one of (rows, features)."""
        states, places = self.schema.state_features, list(map(self._reader.names.index, self._sensors))
        sensors = np.zeros((len(cells), states.sensors))
        sensors[:, : len(places)][cells[:, places]] = np.nan
        return np.isnan(states.widened(sensors))

    def _muted_cells(self, table: pa.Table) -> np.ndarray:
        """(rows or 1, features) bool: what --mute names. No row has a reading there."""
        indices, groups = group_codes(table, self.by_columns) if any(self._muted) else ([0], [""])
        muted = np.zeros((len(groups), len(self.features)), bool)
        for row, group in zip(muted, groups, strict=True):
            row[[*self._muted.get("", ()), *self._muted.get(group, ())]] = True
        return muted[indices]

    def failing(self, batch: Batch) -> np.ndarray:
        """(conditions, rows) bool: what fails each of --where. One on a muted sensor is passed over."""
        failed = np.zeros((len(self._conditions), len(batch)), bool)
        for place, each in enumerate(self._conditions if len(batch) else ()):
            failed[place] = ~self.meeting(each, batch)[0]
            if self._muted and each.column in self._sensors:
                failed[place] &= ~self._muted_cells(batch.table)[:, self._sensors.index(each.column)]
        return failed

    def _column_of(self, condition: Condition, whose: str = "") -> str:
        """A sensor that was found by its position answers to the model's name too."""
        wanted, sensors = condition.column, self.schema.columns
        if not self._names.get(wanted) and (sensor := Names(sensors).get(wanted)):
            return self._sensors[sensors.index(sensor)]
        return self._names.find(wanted, whose + condition.flag)

    def meeting(self, condition: Condition, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Which rows meet a condition of --where or --limit, and their readings: NaN for words."""
        name, states = self._column_of(condition), self.schema.state_features
        if name in self._sensors:
            readings = batch.features[:, place := self._sensors.index(name)]
            if place not in states.known:
                return condition.met_by_readings(readings), readings
            if batch.unheard is not None or name not in batch.table.column_names:  # Only numbers are left.
                numbers, indices = np.unique(readings, return_inverse=True)
                words = texts("" if np.isnan(number) else states.name(place, number) for number in numbers)
                return condition.met_by(words.take(to_arrow(indices)), self._numbers)
        with errors_from(self.name):
            return replace(condition, column=name).met_by(batch.table[name], self._numbers)


def given_roles(sample: Sample, options: ReadOptions, schema: Schema | None) -> dict[str, Role]:
    """The roles that flags give, and those of columns that are no part of the table itself."""
    whose = "the model's " if schema and schema.by == options.by else ""
    given = dict.fromkeys(sample.reader.partitions, Role.PARTITION)
    given |= dict.fromkeys(sample.reader.aside, Role.TEXT)
    given |= dict.fromkeys(sample.names.find_all(options.exclude, "--exclude"), Role.EXCLUDED)
    given |= dict.fromkeys(given_times(sample, options, schema), Role.TIME)
    given |= dict.fromkeys(sample.names.find_all([options.by or ""], f"{whose}--by"), Role.GROUP)
    return given | ({sample.names.find(options.label, "--label"): Role.LABEL} if options.label else {})


def match(sample: Sample, options: ReadOptions, schema: Schema, given: dict[str, Role]) -> list[str]:
    """The input's columns for a model's sensors."""
    names, wanted = sample.reader.names, schema.columns
    if schema.named and sample.named:
        absent = [name for name in wanted if sample.names.get(name) is None]
        if absent and not options.pivot:
            guessed_sensors(sample, options, given, by_name=True)
        asker = f"the model (like {listing(absent[1:], 5)})" if absent[1:] else "the model"
        sensors = [sample.names.find(name, asker) for name in wanted]
        if len(set(sensors)) < len(sensors):
            raise InputError("two of the model's columns differ only in case, and the file has one of them")
        return sensors
    if not options.columns and schema.positions and len(names) == schema.width:
        return [names[i] for i in schema.positions]
    found = [n for n in sample.names.find_all(options.columns, "--columns") or names if n not in given]
    if not options.columns and wanted and len(found) != len(wanted):
        found = guessed_sensors(sample, options, given, by_name=False)
    if len(found) != len(wanted):
        raise InputError(
            f"without names, columns match by position, but the model has {len(wanted)} "
            f"features and the file {len(found)}: {listing(found)}"
        )
    return found


@contextmanager
def open_source(
    path: str | os.PathLike[str] | pa.Table,
    options: ReadOptions | None = None,
    schema: Schema | None = None,
    *,
    rereadable: bool = False,
    row_groups: range | None = None,
    name: str | None = None,
    others: Sequence[str | pa.Table] = (),
    growing: Growing = False,
    limits: Sequence[str] = (),
) -> Iterator[Source]:
    """Open a file, a table or standard input for "-", and work out its layout and columns from a sample.

    With a model's `schema`, its features are looked up and its options apply. `rereadable` copies a
    stream to a temporary file, so that it can be read twice. `row_groups` picks part of a Parquet file.
    Whatever is wrong with the input, now or later, is an `InputError` that starts with its name.
    One with no rows is a `NoRows`. `name` is the path as the user gave it, or what a table is called.
    Without a `schema`, the inputs `others` are sampled too, to decide what each column is.
    `limits` are the conditions of --limit, whose tags a long input may lack.
    If plain text is `growing`, a last line with no line end is read only if it is a whole row whose last cell
    is as long as all those above; as one of them once the file is "still"; or of any length once "stopped".
    """
    given = path if isinstance(path, pa.Table) else os.fspath(path)
    name = name or (given if isinstance(given, str) else FRAME_NAME)
    name = STDIN_NAME if name == STANDARD_STREAM else name
    options = _filled(options or ReadOptions(), schema)
    with ExitStack() as stack:
        with errors_from(name):
            names = schema.sensors if schema and schema.named else ()
            reader = _open_reader(given, name, options, schema, stack, names, growing, rereadable, row_groups)
            openers = [partial(_sample_of, each, options, reader.header, growing) for each in others]
            source = Source(name, reader, options, schema, openers, limits)
        yield source


def _open_reader(
    given: str | pa.Table,
    name: str,
    options: ReadOptions,
    schema: Schema | None,
    stack: ExitStack,
    columns: Sequence[str],
    growing: Growing,
    rereadable: bool = False,
    row_groups: range | None = None,
) -> Reader:
    """The reader of a path or a table, which lasts until `stack` closes.

    A line of text that holds all the `columns` is its header. See `open_source` for the rest.
    """
    numbers = (known := schema or Schema(())).numbers(options)
    if isinstance(given, pa.Table):
        return TableReader(given, numbers)
    reader: Reader
    file, path, kind = opened = open_input(given, rereadable, stack)
    if path and kind == "parquet":
        reader = ParquetReader(path, numbers, row_groups)
    elif path and kind in ("arrow", "npy"):
        reader = (ArrowReader if kind == "arrow" else NpyReader)(path, numbers)
    else:
        if path and kind == "xlsx":
            write_sheet(path, options.sheet, sheet := scratch_file(stack))
            opened = Input(file := stack.enter_context(sheet.open("rb")), sheet, "text")
            options = replace(options, separator=",", encoding="utf-8")
        growing = kind == "text" and growing
        text = Utf8Stream(opened.unpacked(file), options.encoding, known.encoding, numbers.strict, growing)
        if text.is_json_lines():
            reader = JsonLinesReader(text, numbers)
        else:
            columns = options.pivot.split(",") if options.pivot else columns
            reader = DelimitedReader(opened, text, options, numbers, columns)
    reader.add_partitions({k: v for k, v in partition_values(name).items() if not Names(reader.names).get(k)})
    return reader


def _filled(options: ReadOptions, schema: Schema | None) -> ReadOptions:
    options = schema.fill(options) if schema else options
    if options.settle and not options.leaves_out:
        raise InputError("--settle follows the rows that --where or --skip-periods leave out; give one")
    return options


@contextmanager
def _sample_of(
    given: str | pa.Table, options: ReadOptions, header: Sequence[str], growing: Growing
) -> Iterator[Sample]:
    name = given if isinstance(given, str) else FRAME_NAME
    with ExitStack() as stack, errors_from(name):
        reader = _open_reader(given, name, options, None, stack, list(filter(None, header)), growing)
        yield Sample(PivotReader(reader, options, Schema(())) if options.pivot else reader)


def open_feed(
    feed: Feed, options: ReadOptions, schema: Schema | None, sample: int, show: Callable[[pa.Table], None]
) -> Source:
    """Without a `schema`, the first `sample` rows choose the columns, and go to `show` as they come."""
    options = _filled(options, schema)
    with errors_from(STDIN_NAME):
        reader = FeedReader(feed, options, schema)
        if schema is None:  # A misspelt name is refused now, and not after the sample.
            given_roles(Sample(reader), options, None)
            Names(reader.names).find_all(options.columns, "--columns")
    for table in reader.preview(sample) if schema is None else ():
        show(table)
    with errors_from(STDIN_NAME):
        return Source(STDIN_NAME, reader, options, schema)
