"""The readings of a table in long layout, and putting them in order of time in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.pieces import Spool, gathered
from gpu_iforest.tables.cells.arrays import joint_codes, to_arrow, to_numpy
from gpu_iforest.ticks import HOUR

MOST_AT_ONCE = 5_000_000
RUN_BYTES = 32 << 20
PIECE_READINGS = 1 << 13
BATCH_READINGS = 1 << 17


class LongRows:
    """Rows of a long table whose first columns are their `ticks`, their tags' `places` and their `rows`."""

    def __init__(self, *parts: pa.Table) -> None:
        self.table = pa.concat_tables(parts)
        self.ticks, self.places, self.rows = (to_numpy(each, np.int64) for each in self.table.columns[:3])

    def in_order(self) -> pa.Table:
        """By time, and in the input's order within one time."""
        if (np.diff(self.ticks) >= 0).all() and (np.diff(self.rows) > 0).all():
            return self.table
        return self.table.take(to_arrow(np.lexsort((self.rows, self.ticks))))


class SortedRows:
    """Tables of `LongRows` by time. Runs of them are sorted into a temporary file, and then merged.

    Times with no zone repeat an hour when the clocks go back. Where `local_series` is set to the columns that
    tell series apart, the readings of that hour's second pass follow those of its first, in another table.
    """

    local_series: Sequence[str] = ()

    def __init__(self, parts: Iterable[pa.Table], interval: int) -> None:
        self.count, self._interval, self._was_sorted = 0, interval, True
        self._starts: list[int] = []
        self._pieces, latest = Spool(), np.iinfo(np.int64).min
        for run in starmap(LongRows, gathered(parts, lambda part: part.nbytes / RUN_BYTES)):
            table = run.in_order()
            self._was_sorted &= table is run.table and bool(run.ticks[0] >= latest)
            self.count, latest = self.count + len(table), run.ticks[-1]
            self._schema = table.schema
            for piece in table.combine_chunks().to_batches(PIECE_READINGS):
                self._pieces.append(piece.serialize())
                self._starts.append(piece.column(0)[0].as_py())

    def __iter__(self) -> Iterator[pa.Table]:
        """Batches that each hold all the readings of their intervals.

        Those of an input that wasn't sorted are numbered as if it had been, so that numbers always rise.
        """
        order = np.argsort(self._starts, kind="stable").tolist()
        # No piece still to come has a reading before its own first one.
        limits = [*(start - start % self._interval for start in sorted(self._starts)[1:]), None]
        held: list[pa.Table] = []
        done = waiting = 0
        for piece, limit in zip(order, limits, strict=True):
            held.append(pa.Table.from_batches([pa.ipc.read_record_batch(self._pieces[piece], self._schema)]))
            if limit is not None and len(held) * PIECE_READINGS < max(BATCH_READINGS, waiting):
                continue
            table = LongRows(*held).in_order()
            ticks = to_numpy(table.column(0), np.int64)
            if ticks.searchsorted((ticks[0] // self._interval + 1) * self._interval) > MOST_AT_ONCE:
                raise InputError(f"over {MOST_AT_ONCE:,} readings share one time; check --time and --every")
            if limit is not None and len(table) < MOST_AT_ONCE and self._may_repeat(limit // HOUR):
                limit -= limit % HOUR
            end = len(table) if limit is None else int(ticks.searchsorted(limit))
            for part in self._passes(table[:end], ticks[:end]) if end else ():
                rows, done = to_arrow(np.arange(len(part)) + done + 1), done + len(part)
                yield part if self._was_sorted else part.set_column(2, part.field(2), rows)
            held, waiting = [table[end:]], len(table) - end

    def _may_repeat(self, hour: int) -> bool:
        """Clocks go back between 1 and 4 on a Sunday: early in April, or as October ends."""
        if self._was_sorted or not self.local_series or HOUR % self._interval or not _is_sunday_night(hour):
            return False
        day = str(np.datetime64(hour // 24, "D"))[-5:]
        return "04-01" <= day <= "04-07" or "10-25" <= day <= "11-07"

    def _passes(self, table: pa.Table, ticks: np.ndarray) -> list[pa.Table]:
        """A sorted table, cut where the clocks go back."""
        if self._was_sorted or not self.local_series:
            return [table]
        hours, order, cuts = ticks // HOUR, np.arange(len(table)), [0]
        hours_read = hours[np.flatnonzero(np.diff(hours, prepend=hours[0] - 1))]
        for hour in filter(self._may_repeat, hours_read[_is_sunday_night(hours_read)].tolist()):
            start, end = hours.searchsorted([hour, hour + 1])
            if (again := _second_pass(LongRows(table[start:end]), self.local_series)).any():
                order[start:end] = start + np.argsort(again, kind="stable")
                cuts.append(end - again.sum())
        return [table.take(to_arrow(order[a:b])) for a, b in pairwise([*cuts, None])] if cuts[1:] else [table]


def _is_sunday_night(hours: Any) -> Any:
    return (hours - 73) % 168 < 3  # 1970 began on a Thursday.


def _second_pass(hour: LongRows, columns: Sequence[str]) -> np.ndarray:
    """Which of an hour's readings follow their series' one step back in time, if most series have one.

    The input may be by time or by series, oldest or newest first. Any other order shows no passes.
    """
    series, again = joint_codes(hour.table, columns), np.zeros(len(hour.rows), bool)
    order = np.lexsort((hour.rows, series))
    each = [own for own in np.split(order, np.flatnonzero(np.diff(series[order])) + 1) if len(own) > 2]
    sign = 1 if sum(np.sign(np.diff(hour.ticks[own])).sum() for own in each) >= 0 else -1
    rows, first = sign * hour.rows, np.zeros_like(again)
    for own in (own[::sign] for own in each):
        falls = np.flatnonzero(np.diff(hour.ticks[own]) < 0)
        if len(falls) == 1 and np.ptp(rows[own]) < 2 * len(rows):
            first[own[: falls[0] + 1]], again[own[falls[0] + 1 :]] = True, True
    if 2 * (first | again).sum() <= len(rows):
        return np.zeros_like(again)
    # Where the input has one pass after the other, that places the readings of slow tags too.
    return rows >= turn if rows[first].max() < (turn := rows[again].min()) else again
