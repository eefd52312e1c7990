"""A file of periods, such as outages or known faults: a start, an end and perhaps a group in each row."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import matches, texts, to_arrow, trimmed
from gpu_iforest.tables.cells.dates import DATE, PACKED_DATE, possible_orders
from gpu_iforest.tables.cells.numbers import NUMBER
from gpu_iforest.tables.cells.times import Clock
from gpu_iforest.tables.formats import NoRows, errors_from
from gpu_iforest.tables.names import Names, group_codes, group_name, group_parts, listing, unguarded
from gpu_iforest.tables.options import Schema
from gpu_iforest.tables.reader import Batch, warn
from gpu_iforest.tables.source import Source, open_source
from gpu_iforest.ticks import DAY

_LAST = np.iinfo(np.int64).max
_Groups = list[tuple[int | None, np.ndarray]]
"""Columns that name groups: which part of a name such as north/7 each holds, or None; and its cells."""


@dataclass(frozen=True)
class Spans:
    """The periods on one input's axis, which is its times in microseconds or else its row numbers.

    starts, ends  (periods,) int64, both included. A period of another file ends before it starts.
    zoned         (periods,) bool: whether a period is in UTC, and not on the input's own clock
    dated         whether the times have dates
    """

    name: str
    starts: np.ndarray
    ends: np.ndarray
    zoned: np.ndarray
    groups: _Groups
    timed: bool
    dated: bool = True

    def positions(self, batch: Batch) -> np.ndarray:
        """(rows, 2) int64: each row's place on its own clock and in UTC. A blank time precedes all."""
        if not self.timed:
            return np.column_stack([batch.rows, batch.rows])
        assert batch.parsed_times is not None
        times = batch.parsed_times.sure()
        with errors_from(batch.source.name):
            if times.dated != self.dated and not np.isnat(times.local).all():
                ours, theirs = ("have", "don't") if times.dated else ("don't have", "do")
                raise InputError(f"its times {ours} dates and the periods {theirs}; write them alike")
            if self.zoned.any() and times.utc is None and not np.isnat(times.local).all():
                raise InputError(f"its times have no zone, but a period of {self.name} has; write them alike")
        return np.column_stack([times.local, times.instants]).view(np.int64)

    def of_group(self, group: str) -> np.ndarray:
        """(periods,) bool: those whose every filled cell is the group's name, or that column's part of it."""
        own, parts = np.ones(len(self.starts), bool), dict[int | None, str](enumerate(group_parts(group)))
        for place, cells in self.groups:
            own &= (cells == "") | (cells == group) | (cells == parts.get(place, group))
        return own

    def check_groups(self, known: Sequence[str]) -> None:
        """Warn of periods that are of none of the model's groups."""
        strays = np.flatnonzero(~np.any([self.of_group(group) for group in ("", *known)], axis=0))
        if named := {"/".join(cells[at] for _, cells in self.groups if cells[at]) for at in strays}:
            warn(f"{self.name}: no group is {listing(sorted(named), 5)}. The groups are {listing(known)}")

    def met(self, group: str, places: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each period of a group that some of its `positions` lie in, and the indices of those."""
        own = self.of_group(group)
        for zoned in set(self.zoned[own].tolist()):
            order = np.argsort(at := places[:, int(zoned)], kind="stable")
            firsts = np.searchsorted(at, self.starts, sorter=order)
            stops = np.searchsorted(at, self.ends, "right", order)
            for period in np.flatnonzero(own & (self.zoned == zoned) & (firsts < stops)).tolist():
                yield period, order[firsts[period] : stops[period]]

    def holds(self, batch: Batch) -> np.ndarray:
        """(rows,) bool: whether each row lies in a period of its group."""
        inside = np.zeros(len(batch), bool)
        if not (len(batch) and len(self.starts)):
            return inside
        places, indices, names = self.positions(batch), np.zeros(len(batch), np.int64), [""]
        if self.groups:
            indices, names = group_codes(batch.table, batch.source.by_columns)
        order = np.argsort(indices, kind="stable")
        for name, rows in zip(names, np.split(order, np.cumsum(np.bincount(indices))), strict=False):
            for _, met in self.met(name, places[rows]):
                inside[rows[met]] = True
        return inside

    def prolonged(self, time: int) -> Self:
        """With each period so many microseconds longer."""
        return replace(self, ends=np.minimum(self.ends, _LAST - time) + time * self.timed)


@dataclass(frozen=True)
class Periods:
    """The columns start and end, or an events file's start_time and end_time, or its rows if it has no times.

    Both ends are included, an end that is a bare date takes in its whole day, and an empty end is still open.
    """

    name: str
    table: pa.Table

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open_source(path, schema=Schema(())) as source:
                periods = cls(source.name, pa.concat_tables([batch.table for batch in source.batches()]))
        except NoRows:
            return cls(os.fspath(path), pa.Table.from_arrays([], []))
        if periods._column("first_page"):  # An incident of no one sensor, such as an outage, spoils no row.
            if periods._column("start_row"):  # These count on through inputs and runs, and name no file.
                raise InputError(f"{periods.name}: incidents without times can't be periods; use --events")
            of_sensors = np.array(periods._cells("sensor")) != ""
            table = periods.table.select([*filter(None, map(periods._column, ("start", "end", "group")))])
            periods = replace(periods, table=table.filter(to_arrow(of_sensors)))
        if not (periods._column("start", "start_time") and periods._column("end", "end_time")):
            found = listing(periods.table.column_names)
            raise InputError(f"{periods.name}: periods need the columns start and end, and it has {found}")
        return periods

    def __len__(self) -> int:
        return len(self.table)

    def _column(self, *wanted: str) -> str | None:
        names = Names(self.table.column_names)
        return next(filter(None, (names.get(n) or names.get(n.replace("_", " ")) for n in wanted)), None)

    def _cells(self, *wanted: str) -> list[str]:
        if (name := self._column(*wanted)) is None:
            return [""] * len(self)
        return [unguarded(cell or "") for cell in trimmed(self.table[name]).to_pylist()]

    def of(self, source: Source) -> Spans:
        """The periods as they apply to an input. Times are in ISO 8601, as its own, or in a usual way."""
        groups = self._groups(source)
        starts, ends = self._cells("start", "start_time"), self._cells("end", "end_time")
        if not len(self) or (self._column("start_row") and not any(starts)):
            return self._of_rows(source, groups)
        if not source.clock:
            raise InputError(f"{source.name}: the periods in {self.name} need times; name them with --time")
        with errors_from(self.name):
            if "" in starts:
                raise InputError(f"period {starts.index('') + 1} has no start")
            ticks, zoned, dated = self._times(starts + ends, source.clock)
            (first, last), is_open = ticks.reshape(2, -1), np.array(ends) == ""
            whole_day = matches(texts(ends), f"{DATE}|{PACKED_DATE}")
            if Path(self.name).suffix.lower() in (".xlsx", ".xlsm"):  # There a date is its midnight.
                whole_day |= matches(texts(ends), f"{DATE} 00:00:00")
            last[whole_day & dated & (last % DAY == 0)] += DAY - 1
            last[is_open] = _LAST
            zoned, end_zoned = zoned.reshape(2, -1)
            if (halved := (zoned != end_zoned) & ~is_open).any():
                raise InputError(f"period {halved.argmax() + 1} has a time zone at only one end")
            if (backwards := last < first).any():
                at = int(backwards.argmax())
                raise InputError(f"period {at + 1} ends at {ends[at]}, before its start at {starts[at]}")
        return Spans(self.name, first, last, zoned, groups, timed=True, dated=dated)

    def _times(self, cells: list[str], clock: Clock) -> tuple[np.ndarray, np.ndarray, bool]:
        """The cells' ticks, which of them have a zone, and whether they have dates.

        Each spelling is read by itself, and numbers count as one. All share an order of day and month.
        """
        clock = replace(clock, orders=possible_orders(texts(cells), clock.orders, in_sequence=False))
        if clock.format and not self._column("peak_time"):  # Only events copy the input's own cells.
            clock = replace(clock, format=clock.format.replace("%Y-%d-%m", "%Y-%m-%d"))
        spellings = defaultdict[str, list[int]](list)
        for at, cell in enumerate(cells):
            if cell:
                spellings["0" if re.fullmatch(NUMBER, cell) else re.sub(r"\d", "0", cell)].append(at)
        ticks, zoned, dated = np.zeros(len(cells), np.int64), np.zeros(len(cells), bool), set()
        for places in spellings.values():
            times = clock.parse([cells[at] for at in places])
            if (unread := np.isnat(times.local)).any():
                raise InputError(f"{cells[places[unread.argmax()]]!r} can't be read as a time")
            ticks[places], zoned[places] = times.ticks, times.utc is not None
            dated.add(times.dated)
        if len(dated) > 1:
            raise InputError("only some of its times have dates; write them alike")
        return ticks, zoned, dated.pop()

    def _of_rows(self, source: Source, groups: _Groups) -> Spans:
        try:
            first, last = (np.array(self._cells(f"{end}_row"), np.int64) for end in ("start", "end"))
        except (ValueError, OverflowError):
            raise InputError(f"{self.name}: start_row and end_row must hold row numbers") from None
        own = [
            not file or Path(file).resolve() == Path(source.name).resolve() for file in self._cells("file")
        ]
        return Spans(self.name, first, np.where(own, last, 0), np.zeros(len(self), bool), groups, timed=False)

    def _groups(self, source: Source) -> _Groups:
        """The cells of --by's columns, and of group if it lacks one. Without --by, every period counts."""
        by = source.by_columns
        group = None if all(map(self._column, by)) else self._column("group")
        places: dict[str | None, int | None] = {group: None}
        places |= {self._column(name): place if by[1:] else None for place, name in enumerate(by)}
        cells = [(place, self._cells(name)) for name, place in places.items() if name]
        return [(place, np.array([*map(group_name, each)], str)) for place, each in cells]
