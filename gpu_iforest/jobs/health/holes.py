"""Holes in time: how long each group goes without a row.

A span is a group's FIRST and LAST time, and the times that its longest hole runs FROM and TO. Times are
microseconds as float64, and NaN where there is none.
"""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.detectors import Model
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.jobs.groups import Runs
from gpu_iforest.jobs.left_out import skipped_time
from gpu_iforest.report.timeline import first_highest
from gpu_iforest.tables import Batch

FIRST, LAST, FROM, TO = range(4)
SECOND, HOUR, DAY = 1e6, 3600e6, 86400e6
STRIDE = 32  # rows. Parsing every time would cost as much as scoring.
HOLE_TIMES = 3  # as long as the longest in the reference
DROPOUT_STEPS, DROPOUT = 60, 6 * HOUR  # A hole that is less than both is a dropout.
STEADY = 0.8  # A group that has rows for less of the time comes and goes, as a mode or a day shift does.


def dated_times(batch: Batch) -> np.ndarray:
    """Each row's time. All are NaN unless the input has dates that can be read: scoring needs none."""
    try:
        times = batch.source.clock.parse(batch.written_times(), strict=False)
    except (InputError, pa.ArrowNotImplementedError):
        return np.full(len(batch), np.nan)
    return np.where(np.isnat(times.instants) | (not times.dated), np.nan, times.instants.view(np.int64))


def _times_at(batch: Batch, runs: Runs, places: np.ndarray, skipping: bool = False) -> np.ndarray:
    batch = batch.take(places if runs.order is None else runs.order[places])
    return dated_times(batch) - skipped_time(batch) if skipping else dated_times(batch)


def no_spans(groups: int) -> np.ndarray:
    return np.full((groups, 4), np.nan)


def spans_of(batch: Batch, runs: Runs, groups: int, skipping: bool = False) -> np.ndarray:
    """(groups, 4) spans of a batch. If its rows are in order, only the widest stride is read row by row.

    With `skipping`, the clock stands still during --skip-periods, so that a hole in one has no length.
    """
    spans, count = no_spans(groups), int(runs.bounds[-1])
    if not (count and batch.source.time_columns):
        return spans

    def read(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _times_at(batch, runs, places, skipping), np.searchsorted(
            runs.bounds, places, side="right"
        ) - 1

    places = _union(np.arange(0, count, STRIDE), runs.bounds[:-1], runs.bounds[1:] - 1)
    times, run = read(places)
    if np.isnan(times).all():
        return spans
    steps, starts = _steps(times, run)
    if in_order := (steps >= 0).all() or (steps <= 0).all():
        widest = places[first_highest(np.abs(steps), starts), None] + np.arange(STRIDE + 1)
        places = _union(places[starts], runs.bounds[1:] - 1, np.minimum(widest.ravel(), count - 1))
    else:
        places = np.arange(count)
    times, run = read(places)
    order = np.lexsort((times, run))
    order = order[~np.isnan(times[order])]
    times, run, places = times[order], run[order], places[order]
    steps, starts = _steps(times, run)
    if in_order:
        steps[:-1] *= np.abs(np.diff(places)) == 1
    hole, ends = first_highest(steps, starts), np.append(starts[1:], len(times)) - 1
    found = [times[starts], times[ends], times[hole], times[hole] + steps[hole]]
    spans[runs.groups[run[starts]]] = np.column_stack(found)
    return spans


def _union(*places: np.ndarray) -> np.ndarray:
    """In order. `np.unique` takes many times as long."""
    every = np.sort(np.concatenate(places))
    return every[np.diff(every, prepend=-1) > 0]


def _steps(times: np.ndarray, run: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step to the next time of the same run, or 0 from its last, and where each run starts."""
    steps = np.where(np.diff(run, append=-1) == 0, np.diff(times, append=0), 0)
    return steps, np.flatnonzero(np.diff(run, prepend=-1))


def joined_spans(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The spans of two sets of rows together. A hole in one is no hole if the other reaches into it."""
    between = [np.minimum(one[:, LAST], other[:, LAST]), np.maximum(one[:, FIRST], other[:, FIRST])]
    holes = np.stack([one[:, FROM:], other[:, FROM:], np.column_stack(between)])
    for hole, rows in zip(holes, (other, one), strict=False):
        hole[(rows[:, FIRST] < hole[:, 1]) & (rows[:, LAST] > hole[:, 0])] = np.nan
    longest = holes[np.nan_to_num(holes[..., 1] - holes[..., 0], nan=-1).argmax(axis=0), np.arange(len(one))]
    ends = [np.fmin(one[:, FIRST], other[:, FIRST]), np.fmax(one[:, LAST], other[:, LAST])]
    return np.column_stack([*ends, longest])


def lags(spans: np.ndarray) -> np.ndarray:
    """(2, groups): how long after the first group each one starts, and how long before the last it ends."""
    first, last = spans[:, FIRST], spans[:, LAST]
    return np.stack([first - np.fmin.reduce(first), np.fmax.reduce(last) - last])


class ReferenceTimes:
    """The times of a reference, whose inputs may come in any order. A skipped outage is no hole."""

    def __init__(self, skipping: bool = False) -> None:
        self._skipping = skipping
        self._skipped: ReferenceTimes | None = None  # the same times, `skipping`
        self._inputs: dict[str, np.ndarray] = {}
        self._rows = Counter[int]()
        self._steps: dict[int, float] = {}  # between a group's first rows

    def add(self, batch: Batch, runs: Runs) -> None:
        if not (len(runs.groups) and batch.source.time_columns):
            return
        if batch.source.options.skip_periods and not self._skipping:
            self._skipped = self._skipped or ReferenceTimes(skipping=True)
            self._skipped.add(batch, runs)
        earlier = self._inputs.get(batch.source.name, no_spans(0))
        groups = max(len(earlier), int(runs.groups[-1]) + 1)
        self._inputs[batch.source.name] = joined_spans(
            _padded(earlier, groups), spans_of(batch, runs, groups, self._skipping)
        )
        self._rows.update(dict(zip(runs.groups.tolist(), runs.sizes.tolist(), strict=True)))
        new = {
            group: np.arange(span.start, min(span.stop, span.start + STRIDE))
            for group, span in runs.slices()
            if group not in self._steps and span.stop - span.start > 1
        }
        if new:
            times = _times_at(batch, runs, np.concatenate(list(new.values())))
            for group, part in zip(new, np.split(times, np.cumsum([*map(len, new.values())])), strict=False):
                self._steps[group] = float(np.median(np.abs(np.diff(part))))

    def rhythm(self, group: int) -> list[float] | None:
        """What `Rhythm` reads, for one group, once every row has been added."""
        spans, lag = self._whole
        if group >= len(spans) or not spans[group, LAST] > spans[group, FIRST]:
            return None
        first, last, start, end = (self._skipped or self)._whole[0][group].tolist()
        step = (last - first) / (self._rows[group] - 1)
        lengths = [step / SECOND, float(np.fmax(end - start, step)) / SECOND, float(lag[group]) / SECOND]
        return [*lengths, float(self._steps.get(group, step) < STEADY * step)]

    def period(self) -> list[str] | None:
        """The first and last time."""
        spans = self._whole[0]
        ends = np.fmin.reduce(spans[:, FIRST]), np.fmax.reduce(spans[:, LAST])
        return None if np.isnan(ends[0]) else [moment(end) for end in ends]

    @cached_property
    def _whole(self) -> tuple[np.ndarray, np.ndarray]:
        spans = no_spans(max(self._rows, default=0) + 1)
        for part in sorted(
            self._inputs.values(), key=lambda part: np.fmin.reduce(part[:, FIRST], initial=np.inf)
        ):
            spans = joined_spans(spans, _padded(part, len(spans)))
        return spans, lags(spans).max(axis=0)


def _padded(spans: np.ndarray, groups: int) -> np.ndarray:
    return np.concatenate([spans, no_spans(groups - len(spans))])


class Rhythm:
    """What a model's reference says of time. Each array is (groups,), and NaN where that is not known.

    usual   the longest hole in the reference
    hole    the longest hole that is no finding
    lag     the same, for starting after the other groups or ending before them
    idle    the same, for having no row at all: 0, unless the group came and went in the reference
    """

    def __init__(self, model: Model) -> None:
        saved: Any = model.reading.get("rhythm") or [None] * len(model.detectors)
        try:
            known = np.array([each or [np.nan] * 4 for each in saved], float).reshape(len(model.detectors), 4)
        except (TypeError, ValueError):
            raise ModelFileError("the model's record of its times is damaged; fit it again") from None
        step, self.usual, lag = known.T[:3] * SECOND
        self.hole = np.maximum(HOLE_TIMES * self.usual, np.minimum(DROPOUT_STEPS * step, DROPOUT))
        self.lag = np.maximum(self.hole, HOLE_TIMES * lag)
        self.idle = np.where(known[:, 3] > 0, self.lag, 0)

    def holes(self, spans: np.ndarray) -> np.ndarray:
        """(groups,) bool. The hour that clocks skip early on a Sunday, for summer time, is no hole."""
        length, since_sunday = spans[:, TO] - spans[:, FROM], (spans[:, TO] - 3 * DAY) % (7 * DAY)
        skipped = (length > HOUR) & (length <= HOUR + self.usual) & (since_sunday < 5 * HOUR)
        return (length > self.hole) & ~skipped


def has_zone(batch: Batch) -> bool:
    """Whether the first row's time has a zone, so that the spans are in UTC."""
    with suppress(InputError, pa.ArrowNotImplementedError):
        if len(batch) and batch.source.time_columns:
            first = batch.source.clock.written(batch.table[:1])
            return batch.source.clock.parse(first, strict=False).utc is not None
    return False


def moment(time: float, zoned: int = 0) -> str:
    """A time as messages write it."""
    return str(np.datetime64(int(time), "us").astype("datetime64[s]")).replace("T", " ") + " UTC" * zoned


def length_of(time: float) -> str:
    """3.8 days, 1 hour."""
    units = {"day": DAY, "hour": HOUR, "minute": 60 * SECOND}
    name, unit = next(((name, unit) for name, unit in units.items() if time >= unit), ("second", SECOND))
    number = f"{float(f'{time / unit:.3g}' if time < unit else f'{time / unit:.1f}'):g}"
    return f"{number} {name}{'s' * (number != '1')}"
