"""Turning long layout (time, tag, value) into one row per time.

Tags that differ in case are different sensors. Rows with no tag, or with a logger's own mark such as
`$RT_OFF$`, are left out with a warning. With `--every`, a row is labelled with its interval's start and
holds each tag's last value up to its end. A machine's silence of over a month, as before a wrong clock's
reading, is not filled with rows. A row is faulty if any of its own readings is, and one with none has the
last reading's label. A model's tag that an input lacks is missing.

A row's number is that of its time's first reading, counted in order of time if the file isn't sorted.
Groups share a number, and `explain` takes the highest score among them.
"""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.pieces import gathered
from gpu_iforest.tables.cells.arrays import as_text, codes, flat, joint_codes, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.cells.times import SECONDS, parse_interval
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.columns.long_layout import SeriesSample
from gpu_iforest.tables.columns.time_columns import find_clock, time_roles
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import Names, check_width, fold, listing, unique_names
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Batch, Reader, RowError, Sample, chunk_rows, warn
from gpu_iforest.tables.sorting import LongRows, SortedRows
from gpu_iforest.ticks import DAY, MINUTE
from gpu_iforest.wording import counted

_HOLD_TICKS = 31 * DAY
_HOLD_INTERVALS = (10, 10_000_000)  # the fewest and the most that a month may stand for
_NO_SENSOR = re.compile(r"|\$\w+\$")
"""No tag at all, or a logger's own mark such as $RT_OFF$."""

_Wide = tuple[pa.Table, np.ndarray, list[np.ndarray]]
"""Pivoted rows, the number of the first reading of each, and (tags, rows) masks for `unheard` and `stale`."""


class PivotReader(Reader):
    """Another reader's rows, with a column for each tag. It is read once, to its end, at the start.

    `limited` are the columns that --limit tests.
    """

    options: ReadOptions
    """The options for reading the pivoted rows."""

    def __init__(
        self, long: Reader, options: ReadOptions, schema: Schema | None, limited: Sequence[str] = ()
    ) -> None:
        sample = Sample(long)
        self._label, self._labels = sample.names.get(options.label or ""), LabelReader.of(options)
        self._by = sample.names.find_all([options.by or ""], "--by")
        self._copied = [name for name in dict.fromkeys((*self._by, self._label)) if name]
        whose = "the model's " if schema and schema.pivot == options.pivot else ""
        pair = sample.names.find_all([options.pivot or ""], f"{whose}--pivot")
        if len(pair) != 2:
            raise InputError(f"--pivot takes two columns as TAG,VALUE, not {options.pivot!r}")
        clock = find_clock(sample, options, schema, [*pair, *self._copied])
        if clock is None:
            raise InputError("--pivot needs a time column; name it with --time")
        self._every = int(parse_interval(options.every).astype(np.int64)) if options.every else 0
        self._hold = int(np.clip(_HOLD_TICKS // max(self._every, 1), *_HOLD_INTERVALS))
        self._clock = clock if self._every else clock.unitless()
        self._tag, self._value = pair
        self.time_columns = clock.columns[:1] if self._every else clock.columns
        self.numbers, excluded = long.numbers, sample.names.split(options.exclude)
        used = {*clock.columns, *self._copied, *pair, *map(sample.names.get, excluded)}
        self._check_series(sample, [name for name in long.names if name not in used], fitting=schema is None)
        self._places: dict[str, int] = {}
        self._garbled, self._has_offsets, self.zone = 0, False, clock.zone
        self._sorted = SortedRows(self._read(long), self._every or 1)
        self.n_rows, self.has_unfinished_line = self._sorted.count, long.has_unfinished_line
        if self._garbled and not self.n_rows:
            raise InputError("no reading's time can be read; check --time and --time-format")
        if not self.n_rows:
            raise NoRows("the table has no readings with a time and a tag", long.has_unfinished_line)
        if self._dated and not self._zoned:
            self._sorted.local_series = [" places", *self._by]
        if schema and schema.named:
            tested, known = [Condition.of(each).column for each in schema.where], Names([*schema.left_out])
            asked = [*(Condition.of(each).column for each in options.where if each), *limited]
            tested = [*filter(None, map(known.get, asked)), *(name for name in tested if not known.get(name))]
            self._add_absent_tags(schema.sensors, tested)
        self.names = self.header = unique_names([*self.time_columns, *self._copied, *self._places])
        self.tags = self.names[-len(self._places) :]
        wanted = max(chunk_rows(len(self.names)) // 8, 64)
        tables = (table for table, *_ in self._pieces(fill_gaps=False))
        self.head = pa.concat_tables(next(gathered(tables, lambda table: len(table) / wanted)))[:wanted]
        self.options = replace(
            options,
            time=",".join(self.time_columns),
            time_format=SECONDS if self._every else options.time_format,
            date_order=clock.order,
            exclude=tuple(n for n in excluded if Names(self.names).get(n) or not sample.names.get(n)),
        )

    def _add_absent_tags(self, sensors: Sequence[str], tested: Sequence[str]) -> None:
        """Give a column to each tag that a model needs, unless this input has none of its sensors."""
        present, needed = Names([*self._places, *self._copied, *self.time_columns]), Names(sensors)
        if any(map(present.get, sensors)):
            for tag in (*sensors, *(name for name in tested if not needed.get(name))):
                found = present.get(tag)
                if found is None or (found != tag and found in sensors):  # P is not p, if both are known.
                    self._places.setdefault(tag, len(self._places))

    def _check_series(self, long: Sample, others: Sequence[str], fitting: bool) -> None:
        """Stop a fit that would mix several series in a tag, and warn of rows that would hold one reading."""
        timed = time_roles(long, self._clock, others) if others else {}
        within = SeriesSample(long.table, self._clock, [*self._by, self._tag]) if others else None
        if within and (mixed := within.mixing([name for name in others if name not in timed], self._value)):
            if fitting:
                raise InputError(mixed)
            warn(f"In this input {mixed.partition('. Give')[0]}; fit with --by to keep them apart")
        tags = SeriesSample(long.table, self._clock, self._by) if fitting and not self._every else None
        if tags and (every := tags.interval(self._tag)):
            warn(f"The tags seldom share a time, so rows are mostly empty; --every {every} joins them")

    def _read(self, long: Reader) -> Iterator[pa.Table]:
        """The readings as `LongRows`, in the input's order. Their tags are added to the places."""
        no_sensor: Counter[str] = Counter()
        kept = [*self._clock.columns, *self._copied, self._value]
        with closing(long.batches((), long.numbers)) as batches:
            for batch in batches:
                tag_codes, tags = codes(batch.table[self._tag])
                for tag, count in zip(tags, np.bincount(tag_codes).tolist(), strict=True):
                    if _NO_SENSOR.fullmatch(tag):
                        no_sensor[tag or "no tag"] += count
                    else:
                        self._places.setdefault(tag, len(self._places))
                check_width(len(self._places))
                places = np.array([self._places.get(tag, -1) for tag in tags], np.int64)[tag_codes]
                # No name of an input's own starts with a space.
                columns = {" places": to_arrow(places), " rows": to_arrow(batch.rows)}
                table = pa.table(columns | {name: flat(batch.table[name]) for name in kept})
                table = table.filter(to_arrow(places >= 0)) if no_sensor else table
                if len(table) and len(timed := self._timed(table, batch.rows[places >= 0])):
                    yield timed
        folded = Counter(map(fold, self._places))
        if alike := [tag for tag in self._places if folded[fold(tag)] > 1]:
            warn(f"Tags that differ only in case are read as different sensors: {listing(alike)}")
        if no_sensor:
            warn(f"Left out {counted(no_sensor.total(), 'row')} of no sensor: {listing(list(no_sensor))}")

    def _timed(self, table: pa.Table, rows: np.ndarray) -> pa.Table:
        """The readings that have a time, with its ticks before them."""
        times = self._clock.times(table)
        if times.doubt:
            raise InputError(times.doubt_at(rows))
        self._zoned, self._dated, untimed = times.utc is not None, times.dated, np.isnat(times.local)
        if self._every and self._zoned and not (self._has_offsets or self._clock.stored):
            signed = str(self._clock.written(table[:1])[0]).endswith(("+00", "+0000", "+00:00"))
            self._has_offsets = signed or bool((times.local != times.instants)[~untimed].any())
        if self.numbers.strict and untimed.any():
            raise InputError(
                f"row {rows[untimed.argmax()]} has a reading but no time; mend it, or go on with "
                "--bad-cells missing"
            )
        self._garbled += int(untimed.sum())
        table = table.add_column(0, " ticks", to_arrow(times.ticks))
        return table.filter(to_arrow(~untimed)) if untimed.any() else table

    def _batch(self, piece: _Wide, features: Sequence[str], numbers: NumberFormat) -> Batch:
        table, rows, masks = piece
        try:
            batch = self._parsed(table, features, numbers)
        except RowError as error:
            time = " ".join(str(table[name][error.position]) for name in self.time_columns)
            raise InputError(f"in the readings at {time}, {error.message}") from None
        batch.rows, batch.progress = rows, min(int(rows[-1]) / self._sorted.count, 1.0)
        if masks:
            widths = (0, 0), (len(self.names) - len(self._places), 0)
            batch.unheard, batch.stale = (np.pad(each.T, widths) if each.any() else None for each in masks)
        return batch

    def _loaded(self, load: Callable[[_Wide], Batch]) -> Generator[Batch, None, None]:
        garbled = {self.time_columns[0]: self._garbled} if self._garbled else {}
        for batch in map(load, self._pieces()):
            batch.bad_cells, garbled = batch.bad_cells | garbled, {}
            yield batch

    def _pieces(self, fill_gaps: bool = True) -> Iterator[_Wide]:
        if self._every:
            return self._by_interval(fill_gaps)
        return (wide for table in self._sorted for wide in self._by_time(LongRows(table)))

    def _by_time(self, readings: LongRows) -> Iterator[_Wide]:
        """A row for each time and group. A tag's second reading at one time starts a second row."""
        groups = joint_codes(readings.table, self._by)
        n_groups, count = int(groups.max()) + 1, len(groups)
        moments = np.cumsum(np.diff(readings.ticks, prepend=readings.ticks[0]) > 0)
        turns = _repeats((moments * n_groups + groups) * len(self._places) + readings.places)
        _, firsts, slots = np.unique(moments * count + turns, return_index=True, return_inverse=True)
        keys, targets = np.unique(slots * n_groups + groups, return_inverse=True)
        order, step = np.argsort(targets, kind="stable"), chunk_rows(len(self.names))
        for start in range(0, len(keys), step):
            rows = readings.rows[firsts[keys[start : start + step] // n_groups]]
            these = order[slice(*np.searchsorted(targets, [start, start + step], sorter=order))]
            found = np.full((len(self._places), len(rows)), -1)
            found[readings.places[these], targets[these] - start] = these
            yield self._wide(readings, found), rows, []

    def _by_interval(self, fill_gaps: bool) -> Iterator[_Wide]:
        """A row for each interval and group. Each series' last reading is carried into the next batch."""
        carried: list[pa.Table] = []
        passed_over = self._sorted.count
        for fresh in self._sorted:
            readings = LongRows(*carried, fresh)
            groups, of_readings = joint_codes(readings.table, self._by), readings.ticks // self._every
            earlier = of_readings[: -len(fresh)]  # They are before the fresh ones, even in a repeated hour.
            np.minimum(earlier, of_readings[-len(fresh)] - 1, out=earlier)
            n_groups = int(groups.max()) + 1
            step = max(chunk_rows(len(self.names)) // n_groups, 1)
            for slots in _slots(of_readings, len(fresh), self._hold if fill_gaps else 1, step):
                first, end = of_readings.searchsorted(slots), of_readings.searchsorted(slots, "right")
                # For each tag, interval and group: the last reading of that series before the interval's end.
                found, seen = np.full((len(self._places), len(slots), n_groups), -1), np.arange(end[-1])
                at = readings.places[seen], np.searchsorted(end, seen, "right"), groups[seen]
                np.maximum.at(found, at, seen)
                np.maximum.accumulate(found, axis=1, out=found)
                passed_over -= int((heard := found >= first[:, None]).sum())
                # A group has rows from its first reading on, but for long silences.
                latest, starts = found.max(axis=0), np.repeat(slots[:, None], n_groups, axis=1)
                live = (latest >= 0) & (starts - of_readings[latest] < self._hold)
                rows = readings.rows[np.minimum(first, end - 1)][live.nonzero()[0]]
                places, stale = found[:, live], ~heard[:, live]
                table = self._wide(readings, places, starts[live] * self._every, stale)
                yield table, rows, [places < 0, stale]
            carried = [readings.table.take(to_arrow(np.sort((last := found[:, -1])[last >= 0])))]
        if passed_over and fill_gaps:
            warn(
                f"--every keeps a tag's last reading in each interval, which leaves out "
                f"{passed_over:,} of {self._sorted.count:,} readings; a shorter interval keeps more"
            )

    def _wide(self, readings: LongRows, found: np.ndarray, ticks: Any = None, stale: Any = False) -> pa.Table:
        """Rows from the place of the reading for each (tag, row), or -1; `ticks` start the intervals."""
        latest, values = readings.table.take(to_arrow(found.max(axis=0))), flat(readings.table[self._value])
        times = latest.select(self.time_columns).columns if ticks is None else [self._starts(ticks, latest)]
        copied = {name: latest[name] for name in self._copied}
        if self._label:  # A row is faulty if any of its readings is, but for those that are only held.
            faulty = self._labels.truth(*codes(readings.table[self._label])) == 1
            marked = np.where(faulty[found] > stale, found, -1).max(axis=0)
            chosen = np.where(marked < 0, found.max(axis=0), marked)
            copied[self._label] = readings.table[self._label].take(to_arrow(chosen))
        columns = [values.take(to_arrow(places, places < 0)) for places in found]
        return pa.Table.from_arrays([*times, *copied.values(), *columns], self.names)

    def _starts(self, ticks: np.ndarray, latest: pa.Table) -> pa.Array:
        """The times of intervals, in the zone or with the offset of each one's `latest` reading."""
        if not self._dated:
            return to_arrow(ticks / 1e6)
        unit = "us" if self._every % 1_000_000 else "s"
        if not self._has_offsets:
            zone = getattr(self._clock.stored, "tz", "UTC" if self._zoned else None)
            return to_arrow(ticks.view("M8[us]")).cast(pa.timestamp(unit, zone))
        read = self._clock.times(latest)
        offsets, places = np.unique(ahead := read.local.view(np.int64) - read.ticks, return_inverse=True)
        signs = (f"{'+-'[m < 0]}{abs(m) // 60:02}:{abs(m) % 60:02}" for m in (offsets // MINUTE).tolist())
        local = as_text(to_arrow((ticks + ahead).view("M8[us]")).cast(pa.timestamp(unit)))
        return pc.binary_join_element_wise(local, texts(signs).take(to_arrow(places)), texts([""])[0])


def _repeats(keys: np.ndarray) -> np.ndarray:
    """How many times each key has come before."""
    order = np.argsort(keys, kind="stable")
    places = np.arange(len(keys))
    repeats = np.empty_like(places)
    repeats[order] = places - np.maximum.accumulate(places * (np.diff(keys[order], prepend=-1) != 0))
    return repeats


def _slots(of_readings: np.ndarray, fresh: int, longest: int, step: int) -> Iterator[np.ndarray]:
    """The intervals of the last, `fresh` readings and of gaps up to the `longest`, `step` at a time."""
    present = np.unique(of_readings[-fresh:])
    gaps = np.diff(present, prepend=of_readings[:-fresh][-1:] if fresh < len(of_readings) else present[0] - 1)
    ends = np.cumsum(np.where(gaps <= longest, gaps, 1))
    for start in range(0, int(ends[-1]), step):
        places = np.arange(start, min(start + step, ends[-1]))
        after = np.searchsorted(ends, places, "right")
        yield present[after] + places + 1 - ends[after]
