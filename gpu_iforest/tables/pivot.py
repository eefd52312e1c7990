"""Turning long layout (time, tag, value) into one row per time."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.arrays import codes, flat, to_arrow
from gpu_iforest.tables.chunks import Chunk, Reader, RowError, chunk_rows, make_chunk
from gpu_iforest.tables.names import check_width, fold, unique_names
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.selection import Selector
from gpu_iforest.tables.times import parse_interval

MAX_EMPTY_INTERVALS = 10_000_000
_MAX_HELD_ROWS = 5_000_000

_Wide = tuple[pa.Table, np.ndarray]
"""Pivoted rows, and the number in the input of the first reading of each."""


class PivotReader(Reader):
    """Another reader's rows, with a column for each tag."""

    def __init__(self, long: Reader, options: ReadOptions, schema: Schema | None) -> None:
        selector = Selector(long, options, schema)
        whose = "the model's " if schema and schema.pivot == options.pivot else ""
        pair = selector.names.find_all([options.pivot or ""], f"{whose}--pivot")
        if len(pair) != 2:
            raise InputError(f"--pivot takes two columns as TAG,VALUE, not {options.pivot!r}")
        clock = selector.clock(pair)
        if clock is None:
            raise InputError("--pivot needs a time column; name it with --time")
        self._long, self._clock, self._by = long, clock, selector.by
        self._tag, self._value = pair
        self._every = int(parse_interval(options.every).astype(np.int64)) if options.every else None
        self.time_columns = clock.columns[:1] if self._every else clock.columns
        self._copied = [
            name for name in dict.fromkeys((selector.by, selector.label, selector.labels)) if name
        ]
        self.numbers, self.rereadable = long.numbers, long.rereadable
        tags = self._find_tags(schema.features if schema else None)
        self._places = {fold(tag): i for i, tag in enumerate(tags)}
        self.names = unique_names([*self.time_columns, *self._copied, *tags])
        self.head = self._start_of(long.head)

    def _find_tags(self, wanted: Sequence[str] | None) -> list[str]:
        tags: dict[str, str] = {}

        def add(found: Iterable[str]) -> bool:
            for tag in filter(None, found):
                tags.setdefault(fold(tag), tag)
            check_width(len(tags))
            return wanted is not None and all(fold(name) in tags for name in wanted)

        if add(codes(self._long.head[self._tag])[1]) or self._long.complete:
            return list(tags.values())
        if not self.rereadable:
            add([*codes(self._long.sample()[self._tag])[1], *(wanted or ())])
            return list(tags.values())
        with closing(self._long.chunks(())) as chunks:
            any(add(codes(chunk.table[self._tag])[1]) for chunk in chunks)
        return list(tags.values())

    def _start_of(self, long: pa.Table) -> pa.Table:
        """The first rows that a sample of readings makes. Gaps between its runs are not filled."""
        chunk = Chunk(long, np.empty(0), rows=np.arange(1, len(long) + 1))
        tables: list[pa.Table] = []
        for table, _ in self._pivot([chunk], fill_gaps=False):
            tables.append(table)
            if sum(map(len, tables)) >= chunk_rows(len(self.names)):
                break
        return pa.concat_tables(tables)

    def sample(self) -> pa.Table:
        try:
            return self._start_of(self._long.sample())
        except InputError:  # Row numbers in a sample mean nothing; the full pass reports the fault.
            return self.head

    def chunks(self, features: Sequence[str]) -> Generator[Chunk, None, None]:
        progress = None

        def tracked(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
            nonlocal progress
            for chunk in chunks:
                progress = chunk.progress
                yield chunk

        with closing(self._long.chunks(())) as long:
            for table, rows in self._pivot(tracked(long), fill_gaps=True):
                try:
                    chunk = make_chunk(table, features, self.numbers)
                except RowError as error:
                    raise error.at(f"in the readings from row {rows[error.position]} on") from None
                chunk.rows, chunk.progress = rows, progress
                yield chunk

    def _pivot(self, chunks: Iterable[Chunk], fill_gaps: bool) -> Iterator[_Wide]:
        """Each chunk's last time is held back, since the next chunk may have more readings for it."""
        held: _Readings | None = None
        start = None
        for chunk in chunks:
            fresh = self._readings(chunk)
            held = fresh if held is None else held.joined(fresh)
            self._check(held)
            if not len(held.slots):
                continue
            start = int(held.slots[0]) if start is None else start
            stop = int(held.slots[-1])
            yield from self._rows(held, start, stop, fill_gaps)
            keep = held.slots == stop
            if self._every:  # Each tag's last earlier reading is carried forward.
                earlier = self._keys(held)[0][~keep]
                keep[len(earlier) - 1 - np.unique(earlier[::-1], return_index=True)[1]] = True
            held, start = held.where(keep), stop
        if held is None or start is None:
            raise InputError("the table has no readings with a time and a tag")
        yield from self._rows(held, start, start + 1, fill_gaps)

    def _readings(self, chunk: Chunk) -> "_Readings":
        times = self._clock.read(chunk.table)
        self._zoned, self._dated = times.utc is not None, times.dated
        tag_codes, tags = codes(chunk.table[self._tag])
        places = np.array([self._places.get(fold(tag), -1) for tag in tags], np.int64)[tag_codes]
        if (untimed := np.isnat(times.local) & (places >= 0)).any():
            raise InputError(f"row {chunk.rows[untimed.argmax()]} has a reading but no time")
        names = dict.fromkeys([*self._clock.columns, *self._copied, self._value])
        table = pa.table({name: flat(chunk.table[name]) for name in names})
        slots = times.instants.view(np.int64) // (self._every or 1)
        return _Readings(table, slots, places, chunk.rows).where(places >= 0)

    def _check(self, readings: "_Readings") -> None:
        steps = np.diff(readings.slots)
        if (steps < 0).any():
            row = readings.rows[(steps < 0).argmax() + 1]
            raise InputError(
                f"row {row} is earlier than the one before it; --pivot needs rows sorted by time"
            )
        if len(steps) > _MAX_HELD_ROWS:
            raise InputError(f"over {_MAX_HELD_ROWS:,} readings share one time; check --time and --every")

    def _keys(self, readings: "_Readings") -> tuple[np.ndarray, np.ndarray]:
        """Each reading's series (one tag of one group), and its group. Groups count in sorted order."""
        groups = np.zeros(len(readings.slots), np.int64)
        if self._by:
            groups, names = codes(readings.table[self._by])
            groups = np.argsort(np.argsort(names))[groups]
        return groups * len(self._places) + readings.places, groups

    def _rows(self, readings: "_Readings", start: int, stop: int, fill_gaps: bool) -> Iterator[_Wide]:
        """The rows of the slots from `start` up to `stop`."""
        keys, groups = self._keys(readings)
        count, n_groups = len(keys), int(groups.max()) + 1
        ordered = np.sort(keys * count + np.arange(count))
        step = max(chunk_rows(len(self.names)) // n_groups, 1)
        for slots in self._slots(readings, start, stop, step, fill_gaps):
            first = np.searchsorted(readings.slots, slots)
            end = np.searchsorted(readings.slots, slots, "right")
            # For each tag, group and slot: the last reading of that series before the slot's end.
            series = (np.arange(len(self._places))[:, None] + np.arange(n_groups) * len(self._places))[
                ..., None
            ]
            at = np.searchsorted(ordered, series * count + end) - 1
            found = ordered[at] - series * count
            absent = (at < 0) | (found < (0 if self._every else first))
            found = np.where(absent, -1, found).transpose(0, 2, 1).reshape(len(self._places), -1)
            latest = found.max(axis=0)
            live = latest >= 0
            columns = self._leading(
                readings.table.take(to_arrow(latest[live])), np.repeat(slots, n_groups)[live]
            )
            values = flat(readings.table[self._value])
            columns += [values.take(to_arrow(places, places < 0)) for places in found[:, live]]
            rows = np.repeat(readings.rows[np.minimum(first, end - 1)], n_groups)[live]
            yield pa.Table.from_arrays(columns, self.names), rows

    def _slots(
        self, readings: "_Readings", start: int, stop: int, step: int, fill_gaps: bool
    ) -> Iterator[np.ndarray]:
        present = np.unique(readings.slots[readings.slots >= start])
        if not (self._every and fill_gaps):
            present = present[present < stop]
            return (present[i : i + step] for i in range(0, len(present), step))
        if (gaps := np.diff(present) > MAX_EMPTY_INTERVALS).any():
            row = readings.rows[np.searchsorted(readings.slots, present[gaps.argmax() + 1])]
            raise InputError(
                f"row {row} follows over {MAX_EMPTY_INTERVALS:,} empty intervals; "
                "check its time, or lengthen --every"
            )
        return (np.arange(i, min(i + step, stop)) for i in range(start, stop, step))

    def _leading(self, latest: pa.Table, slots: np.ndarray) -> list[pa.Array]:
        """The time, group and label columns, given each row's latest reading."""
        copied = [latest[name] for name in self._copied]
        if not self._every:
            return [*(latest[name] for name in self.time_columns), *copied]
        ticks = slots * self._every
        if not self._dated:
            return [to_arrow(ticks / 1e6), *copied]
        unit = "us" if self._every % 1_000_000 else "s"
        stamps = to_arrow(ticks.view("M8[us]")).cast(pa.timestamp(unit, "UTC" if self._zoned else None))
        return [stamps, *copied]


class _Readings:
    """Rows of a long table, with each one's slot in time, tag's place and row number."""

    def __init__(self, table: pa.Table, slots: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
        self.table, self.slots, self.places, self.rows = table, slots, places, rows

    def where(self, keep: np.ndarray) -> "_Readings":
        return _Readings(
            self.table.filter(to_arrow(keep)), self.slots[keep], self.places[keep], self.rows[keep]
        )

    def joined(self, later: "_Readings") -> "_Readings":
        pairs = ((self.slots, later.slots), (self.places, later.places), (self.rows, later.rows))
        return _Readings(pa.concat_tables([self.table, later.table]), *map(np.concatenate, pairs))
