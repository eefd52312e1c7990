"""Which columns hold times or parts of a date, and which of them is the table's clock."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import Column, flat, joint_codes, matches, trimmed
from gpu_iforest.tables.cells.dates import CLOCK, DATE, STAMP, TIME, possible_orders
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.columns.times import DAYS, DAYS_OR_SECONDS, SECONDS, Clock, epoch_scale
from gpu_iforest.tables.names import Names, fold, words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Reader

_HEAD_ROWS = 200
_PARTS = {  # Each part's full names, short names and highest value.
    "year": ("year yyyy jahr", "yy yr", 2200),
    "month": ("month monat", "mo mm", 12),
    "day": ("day", "dd dy tag", 31),
    "hour": ("hour stunde", "hh hr", 24),
    "minute": ("minute", "mm mn min", 59),
    "second": ("second sekunde", "ss sec", 60),
    "millisecond": ("ms msec millisecond milliseconds millitm", "", 999),
    "weekday": ("weekday", "", 7),
    "day of year": ("day doy jday", "", 366),
    "time of day": ("hour hhmm hhmmss", "", 240_000),
}
_CLOCK_PARTS = tuple(_PARTS)[:6]
_DATE_WORDS = {"date", "datum", "datetime"}
_TIME_WORDS = _DATE_WORDS | {"time", "timestamp", "zeit", "zeitstempel", "ts", "elapsed", "epoch", "unixtime"}
_TIME_WORDS |= {"unix", "utc"}
_SECOND_WORDS = {"s", "sec", "secs", "seconds", "ms", "millis", "elapsed"}
_AXIS_NAMES = _SECOND_WORDS | {"t", "x_value"}
_SHEET_DAYS = (30_000, 60_000)  # a spreadsheet's numbers for 1982 and 2064


class ClockFinder:
    """Finds a reader's times. The columns that are `taken` have another job."""

    def __init__(
        self, reader: Reader, options: ReadOptions, schema: Schema | None, taken: Collection[str | None]
    ) -> None:
        self._reader, self._options, self._schema, self._taken = reader, options, schema, taken
        self._evidence: dict[str, int] = {}
        self._clocks: dict[tuple[str, ...], Clock] = {}
        names = Names(reader.names)
        self.given = names.find_all([options.time or ""], "--time")
        if not self.given and schema and schema.time:
            with suppress(InputError):
                self.given = names.find_all([schema.time], "--time")
        if len(self.given) > len(_CLOCK_PARTS):
            raise InputError("--time takes one column, DATE,TIME, or YEAR,MONTH,DAY,HOUR,MINUTE,SECOND")

    @cached_property
    def _sample(self) -> pa.Table:
        return self._reader.sample()

    @cached_property
    def _pattern_columns(self) -> list[str]:
        """The columns that the user's or the model's --time-format fits."""
        pattern = self._options.time_format or (self._schema.time_format if self._schema else None)
        if self.given or "%" not in (pattern or ""):
            return []
        free = [name for name in self._reader.names if name not in self._taken]
        found = [name for name in free if self._fits(Clock((name,), self._reader.numbers, format=pattern))]
        if not found and self._options.time_format:
            raise InputError(f"no column fits --time-format {pattern!r}; name the column with --time")
        return found

    def _fits(self, clock: Clock) -> bool:
        """Whether a pattern reads most of the first times."""
        times = replace(clock, numbers=replace(clock.numbers, strict=False)).times(self._reader.head[:20])
        return bool((~np.isnat(times.local)).sum() > times.passed_over)

    def times(self, names: Sequence[str], or_meter: bool = False) -> list[str]:
        """Those of `names` that hold times. A column that only might is one if no other is.

        Numbers that rise unevenly look just like a meter, so they count only with `or_meter`.
        """
        head, reader = self._reader.head[:_HEAD_ROWS], self._reader
        for name in names:
            if name not in self._evidence:
                self._evidence[name] = _evidence(name if reader.named else "", head[name], reader.numbers)
        sure = [name for name in names if self._evidence[name] == _SURE or name in self._pattern_columns]
        if sure or self.given or "day" in self._parts(names):
            return sure
        levels = (_POSSIBLE, _TIME_OR_METER) if or_meter else (_POSSIBLE,)
        return [name for level in levels for name in names if self._evidence[name] == level][:1]

    def date_parts(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that hold a part of a date."""
        return list(self._parts(names).values())

    def _parts(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each part. Short names count only among others: alone, HR is a humidity."""
        folded = {name: fold(name).removesuffix("_2") for name in names}
        found: dict[str, str] = {}
        for short in (False, True):
            full = dict(found)
            for part, (*spellings, _) in _PARTS.items():
                known = spellings[short].split()
                for name in (name for name in names if folded[name] in known):
                    if part not in found and name not in found.values() and self._holds(name, part):
                        found[part] = name
        return found if len(found) >= 3 else full

    def _holds(self, name: str, part: str) -> bool:
        values = _numbers(self._reader.head[name][:_HEAD_ROWS], self._reader.numbers)
        whole = part == "second" or not (values % 1).any()
        return bool(len(values) and whole and values.min() >= 0 and values.max() <= _PARTS[part][2])

    @cached_property
    def is_newest_first(self) -> bool:
        """Whether the first rows run backwards in time."""
        with suppress(InputError):
            if clock := self.clock(()):
                steps = np.diff(clock.ticks(self._reader.head[:500]).view("M8[us]"))
                zero = np.timedelta64(0, "s")
                return bool((steps < zero).sum() > 10 * (steps > zero).sum())
        return False

    def clock(self, features: Sequence[str]) -> Clock | None:
        """The reader of the time column: the one given, or else the first that advances."""
        columns = tuple(self.given) or self._find_time(set(features))
        if columns and columns not in self._clocks:
            clock = Clock(columns, self._reader.numbers)
            clock = replace(clock, format=self._format(clock))
            clock = clock.settled_by(clock.written(self._reader.head))
            self._clocks[columns] = replace(clock, orders=self._orders(clock))
        return self._clocks.get(columns)

    def _format(self, clock: Clock) -> str | None:
        """The user's format, or the model's if it fits; otherwise what the column says that it counts."""
        remembered = self._schema.time_format if self._schema else None
        if self._options.time_format:
            return self._options.time_format
        if "%" in (remembered or "") and self._fits(replace(clock, format=remembered)):
            return remembered
        name, said = clock.columns[0], words(clock.columns[0])

        def lies_within(table: pa.Table, low: int, high: int) -> bool:
            values = _numbers(table[name], clock.numbers)
            return bool(len(values) and low <= values.min() and values.max() <= high)

        first = self._reader.head[:5]
        if len(clock.columns) > 1 or said & _SECOND_WORDS:
            return None
        if said & _DATE_WORDS and lies_within(first, 1900_01_01, 2200_01_01):
            return "%Y%m%d"
        if not (lies_within(first, *_SHEET_DAYS) and lies_within(self._sample, *_SHEET_DAYS)):
            return None
        if remembered and "%" not in remembered:
            return remembered
        if said & _DATE_WORDS:
            return DAYS
        steps = np.diff(np.unique(_numbers(self._reader.head[name], clock.numbers)))
        if not (len(steps) and self._schema and self._schema.step):
            return DAYS_OR_SECONDS
        # Whichever puts the rows nearer to the model's pace.
        return DAYS if np.median(steps) * 86_400**0.5 < self._schema.step else SECONDS

    def _orders(self, clock: Clock) -> tuple[str, ...]:
        """The user's order of day, month and year; or those that the rows leave open, or the model's."""
        if clock.has_pattern:
            return clock.orders
        if len(clock.columns) > 2 or self._options.date_order:
            return ("ymd" if len(clock.columns) > 2 else self._options.date_order or "",)
        cells = trimmed(clock.written(self._reader.head))
        if not matches(cells[:50], r"\d\d?[-/. ]\w+[-/. ].*").any():
            return clock.orders
        orders = possible_orders(cells, clock.orders, in_sequence=True)
        if len(orders) > 1 and not self._reader.complete:
            orders = possible_orders(trimmed(clock.written(self._sample)), clock.orders, in_sequence=True)
        remembered = self._schema.date_order if self._schema else None
        return (remembered,) if remembered and remembered in orders else orders

    def _find_time(self, features: set[str]) -> tuple[str, ...]:
        head, taken = self._reader.head[:_HEAD_ROWS], {*features, *self._taken}
        free = [name for name in self._reader.names if name not in taken]
        if fitting := [(name,) for name in self._pattern_columns if name not in taken]:
            return self._advancing(fitting)
        times, parts = self.times(free, or_meter=True), self._parts(free)

        def holding(pattern: str) -> list[str]:
            return [name for name in times if matches(trimmed(head[name]), pattern).sum() > len(head) / 2]

        stamps, dates, clocks = holding(STAMP), holding(DATE), holding(CLOCK)
        hours = clocks or [parts[part] for part in ["hour"] if part in parts and "minute" not in parts]
        dated: list[tuple[str, ...]] = [(name,) for name in stamps]
        # 18.00.00 could be a date as well as a time of day.
        dated += [(date, clock) for date in dates for clock in hours if date != clock][:1]
        dated.sort(key=lambda columns: times.index(columns[0]))
        count = next((i for i, part in enumerate(_CLOCK_PARTS) if part not in parts), len(_CLOCK_PARTS))
        if count >= 3:
            dated.append(
                (*(parts[part] for part in _CLOCK_PARTS[:count]), *(clocks[:1] if count == 3 else ()))
            )
        others = [(name,) for name in times if not any(name in columns for columns in dated)]
        best = self._advancing(dated)
        # Numbers may count anything, so they take over only from dates that stand still.
        return best if best and self._moments(best) > 1 else self._advancing(dated + others)

    def _moments(self, columns: tuple[str, ...]) -> int:
        return int(joint_codes(self._reader.head[:5000], columns).max(initial=0)) + 1

    def _advancing(self, candidates: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
        """The first that takes over half as many values as any."""
        counts = [self._moments(columns) if len(candidates) > 1 else 1 for columns in candidates]
        return next((c for c, count in zip(candidates, counts, strict=True) if 2 * count > max(counts)), ())


_NONE, _TIME_OR_METER, _POSSIBLE, _SURE = range(4)


def _numbers(column: Column, numbers: NumberFormat) -> np.ndarray:
    """A column's finite numbers."""
    values = numbers.sampled(column)
    return values[np.isfinite(values)]


def _evidence(name: str, column: Column, numbers: NumberFormat) -> int:
    """How surely a column holds times. The `name` is empty if it has none."""
    cells = flat(column)
    if pa.types.is_temporal(cells.type):
        return _SURE
    values = _numbers(cells, numbers)
    if cells.type == pa.string() and 2 * len(values) < len(cells):
        present = numbers.present(cells).drop_null()
        if len(present) and matches(present, TIME).mean() > 0.5:
            return _SURE
    return _evidence_of_numbers(name, values) if len(values) else _NONE


def _are_even(steps: np.ndarray, tolerance: float) -> bool:
    return bool(np.isclose(steps, np.median(steps), rtol=tolerance, atol=0).mean() > 0.9)


def _evidence_of_numbers(name: str, values: np.ndarray) -> int:
    said, folded = words(name), fold(name)
    with np.errstate(over="ignore"):
        steps = np.diff(values)
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    one_way = min(rises, falls) <= 0.05 * max(rises, falls) and rises + falls >= min(max(len(steps), 1), 3)
    if folded in _TIME_WORDS - {"ts", "elapsed"}:  # TS is also a measure of solids.
        return _SURE if one_way or epoch_scale(values) or not (values % 1).any() else _POSSIBLE
    if (unix := epoch_scale(values)) and said & _TIME_WORDS:
        return _SURE
    if not one_way:
        return _NONE
    if said <= _TIME_WORDS | _SECOND_WORDS and said & _TIME_WORDS:
        return _SURE
    if unix or said & _TIME_WORDS:  # pump_time may be a meter of running hours.
        return _POSSIBLE if folded in _AXIS_NAMES or _are_even(steps[steps != 0], 0.02) else _TIME_OR_METER
    if len(steps) < 2 or not _are_even(steps, 1e-3):
        return _NONE
    if folded in _AXIS_NAMES and name.strip() != "T":
        return _SURE
    return _POSSIBLE if not name and len(steps) >= 30 and (values % 1).any() else _NONE
