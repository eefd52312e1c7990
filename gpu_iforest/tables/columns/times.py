"""Reading a table's clock and intervals, and picking the rows of a period."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import flat, is_numeric, mask, matches, texts, to_numpy, trimmed
from gpu_iforest.tables.cells.dates import (
    NAT,
    ORDERS,
    Times,
    duration,
    from_iso,
    from_pattern,
    from_text,
    is_packed,
    stamps,
)
from gpu_iforest.tables.cells.numbers import NUMBER, NumberFormat

DAYS, SECONDS, DAYS_OR_SECONDS = "days", "seconds", "days or seconds"
"""What a clock's numbers count. Days are a spreadsheet's dates, such as 45322.5."""

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "second"), 1.0),
    **dict.fromkeys(("m", "min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}
_EPOCH_SECONDS = (3e8, 4.2e9)  # 1979 to 2103
_SHEET_EPOCH = 25_569  # a spreadsheet's number for 1970-01-01
_BEFORE_PARTS = "-- ::"
"""What stands before the month, day, hour, minute and second."""


def parse_interval(text: str, flag: str = "--every") -> np.timedelta64:
    """An interval such as 500ms, 10s, 5min, 1.5h or 1d, in microseconds. A bare number is seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    unit = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not unit or not 1e-6 <= float(match[1]) * unit < 1e10:
        raise InputError(f"{flag} takes an interval such as 10s, 5min or 1h, not {text!r}")
    return np.timedelta64(round(float(match[1]) * unit * 1e6), "us")


def epoch_scale(values: np.ndarray) -> float | None:
    """Ticks per second, if all the (finite) values could be Unix times."""
    low, high = _EPOCH_SECONDS
    scales = (1.0, 1e3, 1e6, 1e9) if len(values) else ()
    return next((s for s in scales if low * s <= values.min() and values.max() <= high * s), None)


class TimeError(InputError):
    """A cell that is no time, at some `position` among those given."""

    position = 0


@dataclass(frozen=True)
class Clock:
    """Reads a table's time: one column, a date and a time of day, or the year, month, day and so on."""

    columns: tuple[str, ...]
    numbers: NumberFormat
    orders: tuple[str, ...] = ORDERS
    """The orders of day, month and year that are still possible."""
    format: str | None = None
    """A strptime pattern, or what numbers count."""

    @property
    def order(self) -> str | None:
        """dmy, mdy or ymd, once it is settled."""
        return self.orders[0] if len(self.orders) == 1 else None

    @property
    def has_pattern(self) -> bool:
        return "%" in (self.format or "")

    def unitless(self) -> "Clock":
        """This clock for comparing its times with one another, where days and seconds do equally well."""
        return replace(self, format=DAYS) if self.format == DAYS_OR_SECONDS else self

    def written(self, table: pa.Table) -> pa.Array:
        """Each row's time as the input has it. Several columns are joined, parts as in 2024-01-31 22:00."""
        if len(self.columns) == 1:
            return flat(table[self.columns[0]])
        first, *others = (self.numbers.present(trimmed(table[name])) for name in self.columns)
        if len(others) == 1 or self.has_pattern:
            return pc.binary_join_element_wise(first, *others, texts([" "])[0])
        for mark, part in zip(_BEFORE_PARTS, others, strict=False):
            part = pc.replace_substring_regex(part, r"^(\d)(\D|$)", r"0\1\2")
            first = pc.binary_join_element_wise(first, part, texts([mark])[0])
        return pc.replace_substring_regex(first, r"\.0*([- :]|$)", r"\1")  # as in 2024.0, saved from floats

    def read(self, table: pa.Table) -> Times:
        """Parse each row's time. One that can't be read is an error."""
        try:
            return self.parse(self.written(table))
        except InputError as error:
            error.args = (f"column {', '.join(self.columns)}: {error}",)
            raise

    def ticks(self, table: pa.Table) -> np.ndarray:
        """Each row's time as int64 microseconds, to compare with other rows'; NaT's if unreadable.

        What is ambiguous is settled alike for every row, which at worst makes some steps look like gaps.
        """
        column = self.written(table)
        if pa.types.is_timestamp(column.type):
            return stamps(column).view(np.int64)
        counts = SECONDS if self.format == DAYS_OR_SECONDS else self.format
        try:
            times = replace(self, orders=self.orders[:1], format=counts).parse(column, strict=False).instants
        except (InputError, pa.ArrowNotImplementedError):
            times = np.full(len(column), NAT)
        return times.view(np.int64)

    def parse(self, column: pa.Array, strict: bool = True) -> Times:
        """Parse a column of times, text or numbers. Unless `strict`, a cell that is no time gives NaT."""
        kind = column.type
        if pa.types.is_timestamp(kind) and kind.tz:
            return Times(stamps(pc.local_timestamp(column)), stamps(column))
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return Times(stamps(column))
        if pa.types.is_duration(kind):
            return Times(stamps(column.cast(pa.int64()).cast(pa.timestamp(kind.unit))), dated=False)
        if is_numeric(kind) and not self.has_pattern and not is_packed(trimmed(column.drop_null()[:1])):
            return self._from_numbers(to_numpy(column))
        tidy = kind == pa.string() and not self.has_pattern and not self.numbers.missing
        if tidy and (iso := from_iso(column)):
            return iso
        cells = self.numbers.present(trimmed(column))
        if self.has_pattern:
            times = from_pattern(cells, self.format or "")
        elif is_packed(cells) or not matches(cells.drop_null()[:1], NUMBER).all():
            times = from_text(cells, self.orders)
        else:
            times = self._from_numbers(to_numpy(self.numbers.settled_by([cells]).parse(cells)[0]))
        if strict and (bad := np.isnat(times.instants) & mask(cells.is_valid())).any():
            error = TimeError(
                f"{cells[int(bad.argmax())].as_py()[:60]!r} can't be read as a time; check --time, "
                "--date-order and --time-format"
            )
            error.position = int(bad.argmax())
            raise error
        return times

    def _from_numbers(self, values: np.ndarray) -> Times:
        """Unless the format says otherwise, Unix times in s, ms, us or ns; other numbers count seconds."""
        known = np.isfinite(values)
        if self.format == DAYS_OR_SECONDS and known.any():
            raise InputError(
                f"{values[known][0]:.10g} could be a spreadsheet's day number or a count of seconds; "
                "give --time-format days or --time-format seconds"
            )
        if self.format == DAYS:
            seconds = np.round((np.where(known, values, 0) - _SHEET_EPOCH) * 86400.0, 3)
            return Times(np.where(known, np.datetime64(0, "us") + duration(seconds), NAT))
        unix = known.any() and self.format != SECONDS
        scale = epoch_scale(np.median(values[known], keepdims=True)) if unix else None
        ticks = np.where(known, values, 0) * (1e6 / (scale or 1))
        if np.abs(ticks).max(initial=0) > 9e18:
            raise InputError(f"{values[np.abs(ticks).argmax()]:.0f} can't be read as a time; check --time")
        local = np.where(known, np.rint(ticks).astype(np.int64).view("M8[us]"), NAT)
        return Times(local, local if scale else None, dated=scale is not None)


class Period:
    """The rows from --since up to, but not including, --until."""

    def __init__(self, clock: Clock, since: str | None, until: str | None) -> None:
        given = {flag: text for flag, text in (("--since", since), ("--until", until)) if text}
        self._clock = clock.unitless() if matches(texts(given.values()), NUMBER).all() else clock
        self._limits = {flag: self._limit(flag, text) for flag, text in given.items()}
        first, last = self._limits.get("--since"), self._limits.get("--until")
        if first and last and first.dated == last.dated and first.instants >= last.instants:
            raise InputError(f"--since {since} is not before --until {until}")

    def _limit(self, flag: str, text: str) -> Times:
        """A limit is written as the file's own times are, or in a usual way."""
        own = replace(self._clock.unitless(), numbers=NumberFormat())
        for clock in (own, replace(own, format=None)):
            with suppress(InputError):
                limit = clock.parse(texts([text]))
                if not np.isnat(limit.local[0]):
                    return limit
        raise InputError(f"{flag} takes a time such as 2024-01-31 or '2024-01-31 22:00', not {text!r}")

    def holds(self, table: pa.Table) -> np.ndarray:
        """Which rows lie in the period. A limit without a zone is read on the file's own clock."""
        times = self._clock.read(table)
        inside = ~np.isnat(times.local)
        for flag, limit in self._limits.items() if inside.any() else ():
            if limit.dated != times.dated:
                has = (
                    "dates, so give a date"
                    if times.dated
                    else "no dates, so give a value like its own, or its --time-format"
                )
                raise InputError(f"{flag}: column {self._clock.columns[0]} holds {has}")
            if limit.utc is not None and times.utc is None:
                raise InputError(f"{flag} has a time zone but column {self._clock.columns[0]} has none")
            compared = times.local if limit.utc is None else times.instants
            inside &= compared >= limit.instants if flag == "--since" else compared < limit.instants
        return inside
