"""The readings of a table in long layout, and putting them in order of time in bounded memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import to_arrow, to_numpy
from gpu_iforest.tables.inputs import NoRows

MAX_READINGS_AT_ONCE = 5_000_000
RUN_BYTES = 32 << 20
PIECE_READINGS = 1 << 13
BATCH_READINGS = 1 << 17


@dataclass(frozen=True)
class LongRows:
    """Rows of a long table, with each one's time in microseconds, tag's place and row number."""

    table: pa.Table
    ticks: np.ndarray
    places: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "LongRows":
        table = self.table[which] if isinstance(which, slice) else self.table.take(to_arrow(which))
        return LongRows(table, self.ticks[which], self.places[which], self.rows[which])

    @staticmethod
    def joined(parts: Sequence["LongRows"]) -> "LongRows":
        arrays = zip(*((part.ticks, part.places, part.rows) for part in parts), strict=True)
        return LongRows(pa.concat_tables([part.table for part in parts]), *map(np.concatenate, arrays))

    def in_order(self) -> "LongRows":
        """By time, and in the input's order within one time."""
        if (np.diff(self.ticks) >= 0).all() and (np.diff(self.rows) > 0).all():
            return self
        return self[np.lexsort((self.rows, self.ticks))]

    def to_batch(self) -> pa.RecordBatch:
        numbers = [to_arrow(values) for values in (self.ticks, self.places, self.rows)]
        columns = [column.combine_chunks() for column in self.table.columns]
        return pa.RecordBatch.from_arrays(numbers + columns, ["", "", "", *self.table.column_names])

    @staticmethod
    def from_batch(batch: pa.RecordBatch) -> "LongRows":
        table = pa.Table.from_arrays(batch.columns[3:], batch.schema.names[3:])
        return LongRows(table, *(to_numpy(column, np.int64) for column in batch.columns[:3]))


class SortedRows:
    """LongRows by time. Runs of them are sorted and kept in a temporary file, then merged piece by piece."""

    def __init__(self, parts: Iterable[LongRows]) -> None:
        self.count = 0
        self.was_sorted = True
        self._starts: list[int] = []
        # Small inputs never reach the disk.
        file = tempfile.SpooledTemporaryFile(RUN_BYTES)  # noqa: SIM115
        weakref.finalize(self, file.close)
        writer = None
        for run in self._runs(parts):
            for start in range(0, len(run), PIECE_READINGS):
                batch = run[start : start + PIECE_READINGS].to_batch()
                writer = writer or pa.ipc.new_file(pa.PythonFile(file, "w"), batch.schema)
                writer.write_batch(batch)
                self._starts.append(int(run.ticks[start]))
        if writer is None:
            raise NoRows("the table has no readings with a time and a tag")
        writer.close()
        self._pieces = pa.ipc.open_file(pa.PythonFile(file, "r"))

    def _runs(self, parts: Iterable[LongRows]) -> Iterator[LongRows]:
        held: list[LongRows] = []
        latest = np.iinfo(np.int64).min
        for part in filter(len, parts):
            self.was_sorted &= bool(part.ticks[0] >= latest and (np.diff(part.ticks) >= 0).all())
            self.count, latest = self.count + len(part), part.ticks[-1]
            held.append(part)
            if sum(part.table.nbytes + 3 * part.rows.nbytes for part in held) >= RUN_BYTES:
                yield LongRows.joined(held).in_order()
                held = []
        if held:
            yield LongRows.joined(held).in_order()

    def __iter__(self) -> Iterator[LongRows]:
        """Batches that each hold all the readings of their times.

        Those of an input that wasn't sorted are numbered as if it had been, so that numbers always rise.
        """
        order = np.argsort(self._starts, kind="stable").tolist()
        held: list[LongRows] = []
        done = waiting = 0
        for piece, following in zip(order, [*order[1:], None], strict=True):
            held.append(LongRows.from_batch(self._pieces.get_batch(piece)))
            if following is not None and len(held) * PIECE_READINGS < max(BATCH_READINGS, waiting):
                continue
            readings = LongRows.joined(held).in_order()
            # No piece still to come has a reading before its own first one.
            end = len(readings) if following is None else readings.ticks.searchsorted(self._starts[following])
            check_crowding(int(readings.ticks.searchsorted(readings.ticks[0], "right")))
            if len(batch := readings[:end]):
                yield batch if self.was_sorted else replace(batch, rows=np.arange(end) + done + 1)
            held, done, waiting = [readings[end:]], done + end, len(readings) - end


def check_crowding(readings: int) -> None:
    """Refuse too many readings at one time."""
    if readings > MAX_READINGS_AT_ONCE:
        raise InputError(f"over {MAX_READINGS_AT_ONCE:,} readings share one time; check --time and --every")
