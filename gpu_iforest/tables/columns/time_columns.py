"""Which columns hold times, and which of them is the table's clock.

Text is a time if it is spelt as one. Numbers are if they are Unix times or a first column that step
evenly, or keep step with the clock. Elapsed seconds look just like a meter, so they need a telling name too.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from itertools import pairwise

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import first_cells, joint_codes, matches, trimmed
from gpu_iforest.tables.cells.dates import CLOCK, DATE, PACKED, PACKED_DATE, STAMP, ZONE, possible_orders
from gpu_iforest.tables.cells.times import COUNTED, DATED, DAYS, DAYS_OR_SECONDS, SECONDS, Clock, is_unix
from gpu_iforest.tables.columns.date_parts import (
    PARTS,
    find_parts,
    finer_parts,
    other_parts,
    packed_digits,
    runs_one_way,
)
from gpu_iforest.tables.columns.roles import Role
from gpu_iforest.tables.names import words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Sample

_DATE_WORDS = {"date", "datum", "datetime"}
TIME_WORDS = _DATE_WORDS | {"time", "timestamp", "zeit", "ts", "elapsed", "epoch", "unix", "unixtime", "utc"}
_SECOND_WORDS = {"s", "sec", "secs", "seconds", "ms", "millis", "elapsed"}
_COUNTED_ROWS = 5000
_SHEET_DAYS = (30_000, 60_000)  # a spreadsheet's numbers for 1982 and 2064
_SPELLINGS = {
    "stamp": re.compile(f"{STAMP}|{PACKED}", re.IGNORECASE),
    "date": re.compile(f"{DATE}|{PACKED_DATE}", re.IGNORECASE),
    "clock": re.compile(f"{CLOCK} ?{ZONE}", re.IGNORECASE),
}
_OPEN_ORDER = re.compile(r"\d\d?[-/. ]\w+[-/. ]\d")
_ELAPSED = r"(?:2[5-9]|[3-9]\d|\d{3,}):.*|\d+ ?d.*|\d+:\d+\.\d+"  # past 24 hours, or with no hours
_LIKE_A_CLOCK = re.compile(r".{0,8}\d ?[^\d\s,/-] ?\d.{0,16}|\d{4,6} ?(UTC|Z)")


class _Evidence(IntEnum):
    """How surely a column of numbers holds times."""

    NONE = 0
    UNLESS_A_SENSOR = 1
    UNLESS_ANOTHER_DOES = 2
    SURE = 3


def given_times(sample: Sample, options: ReadOptions, schema: Schema | None) -> tuple[str, ...]:
    """The columns that --time names; or that the model's does, if the input has them."""
    given = sample.names.find_all([options.time or ""], "--time")
    if not given and schema and schema.time:
        with suppress(InputError):
            given = sample.names.find_all([schema.time], "--time")
    if len(given) > len(PARTS):
        raise InputError("--time takes one column, DATE,TIME, or YEAR,MONTH,DAY,HOUR,MINUTE,SECOND")
    return tuple(given)


def find_clock(
    sample: Sample, options: ReadOptions, schema: Schema | None, taken: Collection[str | None]
) -> Clock | None:
    """The reader of the time column: the one given, or else the first that advances and is not `taken`."""
    known, free = schema or Schema(()), [name for name in sample.reader.names if name not in taken]
    pattern, given = options.time_format or known.time_format or "", given_times(sample, options, schema)
    choices = [given] if given else [(name,) for name in free]
    fitting = [columns for columns in choices if "%" in pattern and _fits(sample, columns, pattern)]
    if not (given or fitting) and "%" in (options.time_format or ""):
        raise InputError(f"no column fits --time-format {pattern!r}; name the column with --time")
    # A spreadsheet may have saved the model's clock as plain numbers.
    timed = (name for name in free if known.step and known.left_out.get(name) == Role.TIME)
    old = ((name,) for name in timed if sample.holds(name, *_SHEET_DAYS, whole=False))
    if not (columns := given or _advancing(sample, fitting) or _usual_columns(sample, free) or next(old, ())):
        return None
    clock = Clock(columns, sample.reader.numbers, format=pattern if fitting else options.time_format)
    from_year = len(columns) > 2 and not _spelling(sample, columns[0])
    finer = columns[3 if from_year else 1 :]
    if len(finer) == 1 and not fitting:
        clock = replace(clock, packed=packed_digits(sample, finer[0]))
    elif not (finer or given or fitting) and (from_year or _spelling(sample, columns[0]) == {"date"}):
        clock = replace(clock, unread=_unread_time_of_day(sample, columns, options.by))
    if from_year:
        return replace(clock, from_year=True, orders=("ymd",), form=DATED)
    clock = clock.settled_by(cells := clock.written(sample.head))
    if clock.form == COUNTED:
        return replace(clock, format=clock.format or _counted(sample, columns[0], known))
    if options.date_order:
        return replace(clock, orders=(options.date_order,))
    if not has_open_order(clock, sample):
        return clock
    orders = possible_orders(trimmed(cells), clock.orders, in_sequence=True)
    if len(orders) > 1 and not sample.reader.complete:
        orders = possible_orders(trimmed(clock.written(sample.table)), clock.orders, in_sequence=True)
    return replace(clock, orders=(known.date_order or "",) if known.date_order in orders else orders)


def has_open_order(clock: Clock, sample: Sample) -> bool:
    """Whether a clock's dates are such as 01/02/03, and their order is not settled."""
    is_open = any(map(_OPEN_ORDER.match, first_cells(sample.head[clock.columns[0]])))
    return is_open and not (clock.order or clock.has_pattern)


def time_roles(sample: Sample, clock: Clock | None, free: Sequence[str]) -> dict[str, Role]:
    """Those of the `free` columns that are the clock, repeat it or hold other times."""
    numbered = {name: _evidence(sample, name) for name in free if not _spelling(sample, name)}
    times = [name for name in free if numbered.get(name, _Evidence.SURE) is _Evidence.SURE]
    parts, local = list(find_parts(sample, [name for name in free if name in numbered])), None
    alone = clock and len(clock.columns) == 1 and not clock.has_pattern
    if clock and not (alone and numbered.get(clock.columns[0]) is _Evidence.UNLESS_A_SENSOR):
        parts += [name for name in clock.columns if name in numbered and len(clock.columns) > 1]
        read = clock.times(sample.table)
        local = read.local if read.dated else None
        seconds = (read.local - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        times += [name for name in (*clock.columns, clock.unread) if name and name in free]
        written = dict(zip(sample.reader.names, sample.reader.header, strict=False))
        own = written.get(clock.columns[0])
        rising = [name for name in numbered if runs_one_way(sample.values(name, first=True))]
        times += [name for name in rising if _keeps_time(sample.values(name), seconds)]
        # Each channel may have a time column, of its own pace and under the same name.
        times += [name for name in rising if own and written.get(name) == own]
    parts = other_parts(sample, [name for name in numbered if name not in times], local, times, parts)
    return dict.fromkeys(times, Role.TIME) | dict.fromkeys(parts, Role.CALENDAR)


def _keeps_time(values: np.ndarray, seconds: np.ndarray) -> bool:
    """Whether numbers say what the clock does, as days or ticks since any epoch, or elapsed time."""
    known = np.isfinite(values) & np.isfinite(seconds)
    values, seconds = values[known], seconds[known]
    if len(values) < 3:
        return False
    span = np.ptp(np.quantile(seconds, [0.05, 0.95]))
    for unit in (1e-9, 1e-7, 1e-6, 1e-3, 1, 60, 3600, 86_400):
        start, (low, high) = values.min() * unit, np.quantile(values * unit - seconds, [0.05, 0.95])
        # A machine's running hours keep step too, so a short count must start at about the first row.
        is_epoch = start > 1e9 or abs(low) <= 86_400 or (unit == 86_400 and (values % 1).any())
        is_placed = is_epoch or (unit < 86_400 and 0 <= start <= (span / 100 if unit > 1 else span))
        if is_placed and high - low < span / 500:
            return True
    return False


def _spelling(sample: Sample, name: str) -> set[str]:
    """Whether most of a column's first cells are a stamp, a date or a clock. 18.00.00 may be either."""
    kind = sample.head.schema.field(name).type
    if pa.types.is_duration(kind):
        return {"elapsed"}
    if pa.types.is_temporal(kind):
        return {"stamp" if pa.types.is_timestamp(kind) else "date" if pa.types.is_date(kind) else "clock"}
    cells = first_cells(sample.head[name])
    fitting = [{way for way, spelt in _SPELLINGS.items() if spelt.fullmatch(cell)} for cell in cells]
    if 2 * sum(map(bool, fitting)) <= len(cells):
        return set()
    is_bare = all(map(str.isdigit, cells)) and not words(name) & TIME_WORDS
    if is_bare and not runs_one_way(sample.values(name), 0.1, 0):
        return set()  # Any sensor may read 20240131.
    # A spreadsheet writes midnight as a bare date.
    return {"stamp"} if {"stamp"} in fitting else set.union(*fitting)


def _evidence(sample: Sample, name: str) -> _Evidence:
    values = sample.values(name, first=True)
    if not len(values := values[np.isfinite(values)]):
        return _Evidence.NONE
    said = words(name) if sample.named else set()
    is_named, unix, one_way = bool(said & TIME_WORDS), is_unix(values), runs_one_way(values)
    only_time = is_named and said - {name.casefold()} <= TIME_WORDS | _SECOND_WORDS
    if (unix and is_named) or (only_time and (one_way or runs_one_way(sample.values(name), 1 / 3))):
        return _Evidence.SURE
    if not one_way:  # TS is also a measure of solids.
        is_plain = only_time and len(said) == 1 and not said & {"ts", "elapsed"}
        return _Evidence.UNLESS_ANOTHER_DOES if is_plain else _Evidence.NONE
    steps = (steps := np.diff(values))[steps != 0]
    unevenness = np.quantile(np.abs(steps / np.median(steps) - 1), 0.9)
    is_axis = name == "t" or bool(said and said <= _SECOND_WORDS)
    if unix or is_named:  # pump_time may be a meter of running hours.
        return _Evidence.UNLESS_ANOTHER_DOES if is_axis or unevenness <= 0.02 else _Evidence.UNLESS_A_SENSOR
    is_first = name == sample.reader.names[len(sample.reader.aside)] and len(sample.reader.names) > 1
    from_zero = "x" in said or values.min() <= np.ptp(values) / 10
    is_axis |= bool(is_first and from_zero and len(steps) > 2 and abs(steps[0]) != 1)
    is_axis |= bool(not said and len(steps) >= 30 and (values % 1).any())
    # A spreadsheet rounds its days, so they step less evenly.
    is_days = is_first and 0 < abs(steps[0]) < 1 and sample.holds(name, *_SHEET_DAYS, whole=False)
    is_even = unevenness <= (0.02 if is_days else 1e-3)
    return _Evidence.UNLESS_ANOTHER_DOES if (is_axis or is_days) and is_even else _Evidence.NONE


def _usual_columns(sample: Sample, free: Sequence[str]) -> tuple[str, ...]:
    spellings = {name: _spelling(sample, name) for name in free}
    stamps, dates, clocks = ([name for name in free if way in spellings[name]] for way in _SPELLINGS)
    numbered = [name for name in free if not spellings[name]]
    dated: list[tuple[str, ...]] = [(name,) for name in stamps]
    elapsed = {name: matches(trimmed(sample.head[name]), _ELAPSED).sum() for name in clocks}
    clocks = [name for name in clocks if elapsed[name] <= len(sample.head) / 50]
    dates += [a for a, b in pairwise(free) if b in clocks and _counted(sample, a, Schema(())) == DAYS]
    pairs = [(date, clock) for date in dates for clock in clocks if date != clock]
    dated += [pair for pair in pairs if pair in pairwise(free)][:1] or pairs[:1]
    dated.sort(key=lambda columns: free.index(columns[0]))
    if dated and 2 * _moments(sample, dated[0]) > max(len(sample.head[:_COUNTED_ROWS]), 2):
        return dated[0]  # No other could take twice as many values.
    if dates and not clocks and (following := free[free.index(dates[0]) + 1 :][:3]):
        days = Clock((dates[0],), sample.numbers).times(sample.table).local
        finer = finer_parts(sample, (days - np.datetime64(0, "D")) / np.timedelta64(1, "D"), following)[0]
        dated += [(dates[0], *finer)] if finer else []
    if parts := find_parts(sample, numbered):
        dated.append((*parts, *(clocks[:1] if len(parts) == 3 else ())))
    best = _advancing(sample, dated)
    others = [(name,) for name in free if spellings[name] and not any(name in each for each in dated)]
    # Numbers may count anything, so they take over only from dates that stand still.
    if best and (not (others or numbered) or _moments(sample, best) > 1):
        return best
    evidence = {name: _evidence(sample, name) for name in numbered}
    least = _Evidence.SURE if dated or others else max([_Evidence.UNLESS_A_SENSOR, *evidence.values()])
    others += [(name,) for name in numbered if evidence[name] >= least]
    return _advancing(sample, dated + sorted(others, key=lambda columns: free.index(columns[0])))


def _moments(sample: Sample, columns: tuple[str, ...]) -> int:
    return int(joint_codes(sample.head[:_COUNTED_ROWS], columns).max(initial=0)) + 1


def _advancing(sample: Sample, choices: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """The first that takes over half as many values as any."""
    counts = [_moments(sample, columns) if len(choices) > 1 else 1 for columns in choices]
    return next((each for each, count in zip(choices, counts, strict=True) if 2 * count > max(counts)), ())


def _fits(sample: Sample, columns: tuple[str, ...], pattern: str) -> bool:
    """Whether a pattern reads most of the first times."""
    clock = Clock(columns, replace(sample.reader.numbers, strict=False), format=pattern)
    times = clock.times(sample.head[:20])
    return bool((~np.isnat(times.local)).sum() > times.passed_over)


def _counted(sample: Sample, name: str, model: Schema) -> str | None:
    """What numbers count, where they could be a spreadsheet's days: by the model, or by their name."""
    if words(name) & _SECOND_WORDS or not sample.holds(name, *_SHEET_DAYS, whole=False):
        return None
    if model.time_format in (DAYS, SECONDS) or words(name) & _DATE_WORDS:
        return SECONDS if model.time_format == SECONDS else DAYS
    if not (model.step and len(steps := np.diff(np.unique(sample.values(name))))):
        return DAYS_OR_SECONDS
    return DAYS if np.nanmedian(steps) * 86_400**0.5 < model.step else SECONDS  # the nearer to its pace


def _unread_time_of_day(sample: Sample, date: tuple[str, ...], by: str | None) -> str | None:
    """See `Clock.unread`."""
    names, keys = sample.reader.names, (*date, *sample.names.find_all([by or ""], "--by"))
    if (days := _moments(sample, keys)) > 0.9 * len(sample.head[:_COUNTED_ROWS]):
        return None
    for name in (name for place, name in enumerate(names) if abs(place - names.index(date[-1])) == 1):
        is_like = (cells := first_cells(sample.head[name])) and all(map(_LIKE_A_CLOCK.fullmatch, cells))
        if is_like and np.isnan(sample.values(name)).all() and _moments(sample, (*keys, name)) > days:
            return name
    return ""
