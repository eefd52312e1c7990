"""The readings of a table in long layout, and putting them in order of time in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import starmap

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.pieces import Spool, gathered
from gpu_iforest.tables.cells.arrays import to_arrow, to_numpy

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
    """Tables of `LongRows` by time. Runs of them are sorted into a temporary file, and then merged."""

    def __init__(self, parts: Iterable[pa.Table], interval: int) -> None:
        self.count, self._interval, self._was_sorted = 0, interval, True
        self._starts: list[int] = []
        self.last_ticks = np.empty(0, np.int64)
        self._pieces, latest = Spool(), np.iinfo(np.int64).min
        for run in starmap(LongRows, gathered(parts, lambda part: part.nbytes / RUN_BYTES)):
            table = run.in_order()
            self._was_sorted &= table is run.table and bool(run.ticks[0] >= latest)
            self.count, latest = self.count + len(table), run.ticks[-1]
            self._schema, own = table.schema, to_numpy(table[-PIECE_READINGS:].column(0), np.int64)
            self.last_ticks = np.sort(np.r_[self.last_ticks, own])[-PIECE_READINGS:]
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
            if end := len(table) if limit is None else int(ticks.searchsorted(limit)):
                rows = to_arrow(np.arange(end) + done + 1)
                yield table[:end] if self._was_sorted else table[:end].set_column(2, table.field(2), rows)
            held, done, waiting = [table[end:]], done + end, len(table) - end
