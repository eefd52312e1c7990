"""Which columns hold times or parts of a date, and which of them is the table's clock."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.arrays import Column, flat, matches, to_numpy, trimmed
from gpu_iforest.tables.cells import NumberFormat
from gpu_iforest.tables.chunks import Reader, blank_sentinels, is_numeric
from gpu_iforest.tables.names import Names, fold, words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.times import CLOCK, DATE, TIME, Clock, epoch_scale

_HEAD_ROWS = 200
_CALENDAR = {"year", "month", "day", "hour", "minute", "second", "weekday", "doy", "jday", "yyyy", "hhmm"}
_CALENDAR |= {"hhmmss", "ms", "msec", "millisecond", "milliseconds", "millitm"}
_CALENDAR |= {"jahr", "monat", "stunde", "sekunde"}
_SHORT_CALENDAR = {"yy", "yr", "mo", "mm", "dd", "dy", "hh", "hr", "mn", "min", "ss", "sec", "tag"}
"""Parts of a date only among others: alone, HR is a humidity and DD a wind direction."""
_TIME_NAMES = {"timestamp", "datetime", "date", "epoch", "unixtime", "zeitstempel", "datum"}
_TIME_WORDS = _TIME_NAMES | {"time", "ts", "elapsed", "unix", "utc", "zeit"}
_AXIS_NAMES = {"t", "x_value", "s", "sec", "secs", "seconds", "ms", "millis"}


class ClockFinder:
    """Finds a reader's times. The columns that are `taken` have another job."""

    def __init__(
        self, reader: Reader, options: ReadOptions, schema: Schema | None, taken: Collection[str | None]
    ) -> None:
        self._reader, self._options, self._schema, self._taken = reader, options, schema, taken
        self._is_time: dict[str, bool] = {}
        names = Names(reader.names)
        self.given = names.find_all([options.time or ""], "--time")
        if not self.given and schema and schema.time:
            with suppress(InputError):
                self.given = names.find_all([schema.time], "--time")
        if len(self.given) > 2:
            raise InputError("--time takes one column, or two as DATE,TIME")

    def times(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that hold times."""
        head, numbers = self._reader.head[:_HEAD_ROWS], self._reader.numbers
        for name in names:
            if name not in self._is_time:
                self._is_time[name] = _holds_times(name, head[name], numbers)
        return [name for name in names if self._is_time[name]]

    def date_parts(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that hold a part of a date. Short names count only among others."""
        head = self._reader.head[:_HEAD_ROWS]

        def whole(name: str, pattern: str) -> bool:
            return bool(matches(trimmed(head[name]), pattern).mean() > 0.9)

        full = [name for name in names if fold(name) in _CALENDAR and whole(name, r"\d+(?:\.0*)?")]
        short = [n for n in names if fold(n).removesuffix("_2") in _SHORT_CALENDAR and whole(n, r"\d{1,4}")]
        return full + short if len(full + short) >= 3 else full

    @cached_property
    def is_newest_first(self) -> bool:
        """Whether the first rows run backwards in time."""
        with suppress(InputError):
            if clock := self.clock(()):
                steps = np.diff(clock.read(self._reader.head[:500]).instants)
                return bool(
                    (steps < np.timedelta64(0, "s")).sum() > 10 * (steps > np.timedelta64(0, "s")).sum()
                )
        return False

    def clock(self, features: Sequence[str]) -> Clock | None:
        """The reader of the time column: the one given, or else the first that holds times."""
        columns = self.given or self._find_time(set(features))
        if not columns:
            return None
        clock = Clock(tuple(columns), self._reader.numbers, self._options.date_order)
        habit = self._schema.date_order if self._schema else None
        clock = clock.settled_by(self._reader.head, None)
        if (
            clock.order
            or not matches(trimmed(self._reader.head[columns[0]][:50]), r"\d\d?[-/]\d\d?[-/].*").any()
        ):
            return clock
        return clock.settled_by(self._reader.sample(), habit)

    def _find_time(self, features: set[str]) -> list[str]:
        head, taken = self._reader.head[:_HEAD_ROWS], {*features, *self._taken}
        times = self.times([name for name in self._reader.names if name not in taken])

        def holding(pattern: str) -> list[str]:
            return [name for name in times if matches(trimmed(head[name]), pattern).sum() > len(head) / 2]

        stamps, dates, clocks = holding(f"{DATE}.+:.+"), holding(DATE), holding(CLOCK)
        # 18.00.00 could be a date as well as a time of day.
        pair = next(([date, clock] for date in dates for clock in clocks if date != clock), None)
        if pair and (not stamps or times.index(pair[0]) < times.index(stamps[0])):
            return pair
        return (stamps or times)[:1]


def _holds_times(name: str, column: Column, numbers: NumberFormat) -> bool:
    cells = flat(column)
    if pa.types.is_temporal(cells.type):
        return True
    if is_numeric(cells.type) or pa.types.is_decimal(cells.type):
        values = to_numpy(cells)
    elif cells.type != pa.string() or not len(cells := numbers.present(cells).drop_null()):
        return False
    else:
        parsed, bad = replace(numbers, grouped=True).parse(cells)
        if len(bad) and matches(cells, TIME).mean() > 0.5:
            return True
        values = to_numpy(parsed)
    blank_sentinels(values, numbers, cells.type)
    values = values[np.isfinite(values)]
    return bool(len(values)) and _numbers_are_times(name, values)


def _numbers_are_times(name: str, values: np.ndarray) -> bool:
    said, folded = words(name), fold(name)
    with np.errstate(over="ignore"):
        steps = np.diff(values)
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    one_way = min(rises, falls) <= 0.05 * max(rises, falls) and rises + falls >= min(max(len(steps), 1), 3)
    if folded in _TIME_NAMES or folded == "time":
        return True
    if epoch_scale(values):
        return one_way or bool(said & _TIME_WORDS)
    if said & _TIME_WORDS:
        return one_way and not said & {"run", "operating", "total"}
    if not one_way or len(steps) < 2 or name.strip() == "T" or folded not in _AXIS_NAMES:
        return False
    return bool(np.isclose(steps, np.median(steps), rtol=1e-3, atol=0).mean() > 0.9)
