"""The rows that are neither learnt nor scored: by --where, by --skip-periods, and by --settle."""

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.jobs.groups import Groups, Runs
from gpu_iforest.jobs.pace import NO_TIME, ticks_of
from gpu_iforest.tables import Batch, Source, parse_interval
from gpu_iforest.tables.periods import Periods, Spans

LEFT_OUT_BY = "--where, --skip-periods or --settle"
EVERY_GROUP = -1
_PERIODS: WeakKeyDictionary[Source, list[Spans]] = WeakKeyDictionary()


class LeftOut:
    """`latest` has, for each group, the (1,) int64 time of its latest row that failed --where."""

    def __init__(self) -> None:
        self.latest: dict[int, np.ndarray] = {}

    def marked(self, batch: Batch, runs: Runs, way: int) -> Batch:
        """The next batch in time, with all its rows that are left out. `way` is -1 if it is newest first."""
        if batch.left_out is None:
            return batch
        source, left_out = batch.source, batch.left_out.copy()
        if settle := _settle(source):
            if not source.time_columns:
                raise InputError(f"{source.name}: --settle needs times; name their column with --time")
            left_out |= self._settling(batch, runs.gathered(left_out), runs, way, settle)
        for spans in skipped_periods(source):
            left_out |= spans.holds(batch)
        return replace(batch, left_out=left_out)

    def _settling(self, batch: Batch, failed: np.ndarray, runs: Runs, way: int, settle: int) -> np.ndarray:
        ticks, settling = runs.gathered(ticks_of(batch)), np.zeros(len(failed), bool)
        for group, span in runs.slices():
            times = np.r_[self.latest.get(group, NO_TIME), ticks[span][::way]]
            last = np.maximum.accumulate(np.where(np.r_[True, failed[span][::way]], np.arange(len(times)), 0))
            since = times[last]
            settling[span] = ((since != NO_TIME) & (times >= since) & (times <= since + settle))[1:][::way]
            self.latest[group] = since[-1:].copy()
        return runs.scattered(settling, len(batch), False)


def _settle(source: Source) -> int:
    """In microseconds."""
    interval = source.options.settle
    return int(parse_interval(interval, "--settle").astype(np.int64)) if interval else 0


def skipped_periods(source: Source) -> list[Spans]:
    """The periods of --skip-periods, each prolonged by --settle."""
    if source not in _PERIODS:
        found = [Periods.read(path).of(source) for path in source.options.skip_periods]
        settle, most = _settle(source), np.iinfo(np.int64).max
        _PERIODS[source] = [
            replace(each, ends=np.minimum(each.ends, most - settle) + settle * each.timed) for each in found
        ]
    return _PERIODS[source]


def undecided_rows(batch: Batch, levels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each sensor that --where tests, and a mask of the rows, in no skipped period, that lack its reading."""
    for column in batch.source.tested:
        if (blank := np.isnan(levels[:, column])).any():
            for spans in skipped_periods(batch.source):
                blank &= ~spans.holds(batch)
            yield column, blank & batch.left_out


def timed_periods(batch: Batch, groups: Groups) -> np.ndarray:
    """(periods, 3) float64: each one's group or EVERY_GROUP, and its ends among the `Batch.times`."""
    found, numbers = [np.empty((0, 3))], groups.numbers | {"": EVERY_GROUP}
    for spans in (each for each in skipped_periods(batch.source) if each.timed):
        first = batch.take(np.zeros(1, np.intp))
        ends = np.column_stack([spans.starts, spans.ends]).astype(float)
        ends += float((first.times().view(np.int64) - spans.positions(first))[0])  # its time zone
        owners = [numbers.get(name, np.nan) if batch.source.by else EVERY_GROUP for name in spans.groups]
        found.append(np.column_stack([owners, ends]))
    return np.concatenate(found)


def skipped_time(batch: Batch) -> np.ndarray:
    """(rows,) float64: the microseconds of --skip-periods that lie before each row."""
    timed = (spans for spans in skipped_periods(batch.source) if spans.timed)
    return sum((spans.covered_before(batch) for spans in timed), np.zeros(len(batch)))
