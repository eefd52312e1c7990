"""A file of periods, such as outages or known faults: a start, an end and perhaps a group in each row."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import matches, texts, to_arrow, trimmed
from gpu_iforest.tables.cells.dates import DATE
from gpu_iforest.tables.formats import NoRows, errors_from
from gpu_iforest.tables.names import Names, group_codes, listing, unguarded
from gpu_iforest.tables.options import Schema
from gpu_iforest.tables.reader import Batch
from gpu_iforest.tables.source import Source, open_source
from gpu_iforest.ticks import DAY

_LAST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Spans:
    """The periods on one input's axis, which is its times in microseconds or else its row numbers.

    starts, ends  (periods,) int64, both included. A period of another file ends before it starts.
    groups        each period's group, or "" for all of them
    zoned         whether the times are in UTC, and not on the input's own clock
    dated         whether they have dates
    """

    starts: np.ndarray
    ends: np.ndarray
    groups: np.ndarray
    timed: bool
    zoned: bool = False
    dated: bool = True

    def positions(self, batch: Batch) -> np.ndarray:
        """(rows,) int64: each row's place on the axis. One without a time lies before every period."""
        if not self.timed:
            return batch.rows
        assert batch.parsed_times is not None
        times = batch.parsed_times.sure()
        with errors_from(batch.source.name):
            if times.dated != self.dated and not np.isnat(times.local).all():
                ours, theirs = ("have", "don't") if times.dated else ("don't have", "do")
                raise InputError(f"its times {ours} dates and the periods {theirs}; write them alike")
        return (times.instants if self.zoned else times.local).view(np.int64)

    def holds(self, batch: Batch) -> np.ndarray:
        """(rows,) bool: whether each row lies in a period of its group."""
        inside = np.zeros(len(batch), bool)
        if not (len(batch) and len(self.starts)):
            return inside
        at, grouped = self.positions(batch), batch.source.by and any(self.groups)
        indices, names = group_codes(batch.table, batch.source.by_columns) if grouped else (0 * at, [""])
        order = np.argsort(indices, kind="stable")
        for name, rows in zip(names, np.split(order, np.cumsum(np.bincount(indices))), strict=False):
            own = (self.starts <= self.ends) & ((self.groups == name) | (self.groups == ""))
            begun = np.sort(self.starts[own]).searchsorted(at[rows], "right")
            inside[rows] = begun > np.sort(self.ends[own]).searchsorted(at[rows])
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
            of_sensors = np.array(periods._cells("sensor")) != ""
            periods = replace(periods, table=periods.table.filter(to_arrow(of_sensors)))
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
        """The periods as they apply to an input. Times are written as its own are, or in a usual way."""
        groups = self._groups(source)
        starts, ends = self._cells("start", "start_time"), self._cells("end", "end_time")
        if not len(self) or (self._column("start_row") and not any(starts)):
            return self._of_rows(source, groups)
        if not source.clock:
            raise InputError(f"{source.name}: the periods in {self.name} need times; name them with --time")
        with errors_from(self.name):
            if "" in starts:
                raise InputError(f"period {starts.index('') + 1} has no start")
            times = source.clock.parse(starts + ends)
            first, last = times.instants.view(np.int64).reshape(2, -1).copy()
            last[matches(texts(ends), DATE)] += DAY - 1
            last[np.array(ends) == ""] = _LAST
            if (backwards := last < first).any():
                at = int(backwards.argmax())
                raise InputError(f"period {at + 1} ends at {ends[at]}, before its start at {starts[at]}")
        return Spans(first, last, groups, timed=True, zoned=times.utc is not None, dated=times.dated)

    def _of_rows(self, source: Source, groups: np.ndarray) -> Spans:
        try:
            first, last = (np.array(self._cells(f"{end}_row"), np.int64) for end in ("start", "end"))
        except (ValueError, OverflowError):
            raise InputError(f"{self.name}: start_row and end_row must hold row numbers") from None
        own = [
            not file or Path(file).resolve() == Path(source.name).resolve() for file in self._cells("file")
        ]
        return Spans(first, np.where(own, last, 0), groups, timed=False)

    def _groups(self, source: Source) -> np.ndarray:
        """From the column group, or those that --by names. Without --by, every period counts."""
        columns = [self._column(name) or "" for name in source.by_columns]
        columns = columns if all(columns) else [self._column("group") or ""]
        if not (columns and all(columns) and len(self)):
            return np.full(len(self), "", object)
        indices, names = group_codes(self.table, columns)
        return np.array([unguarded(name) for name in names], object)[indices]
