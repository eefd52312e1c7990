"""Reading times and intervals, and picking the rows of a period."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.tables.arrays import flat, mask, matches, texts, to_numpy, trimmed
from gpu_iforest.tables.cells import NUMBER, NumberFormat
from gpu_iforest.tables.names import words

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_WORDED_DATE = rf"\d{{1,4}}[-/ ]{_MONTH}[-/ ]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
DATE = rf"(?:\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|{_WORDED_DATE})"
CLOCK = r"\d{1,2}(?::\d\d(?::\d\d(?:[.,]\d+|:\d{3})?)?|\.\d\d\.\d\d) ?(?:[ap]m)?"
_ZONE = r"(?:z|utc|[a-z]{2,3}t|[-+]\d\d:?(?:\d\d)?)?"
TIME = rf"{DATE}(?:(?:t|,? +|_){CLOCK} ?{_ZONE})?|{CLOCK}|\d{{8}}[t _]\d{{6}}(?:\.\d+)?{_ZONE}"
"""A date, a time of day, or both."""

_PACKED = r"((?:19|20)\d\d)([01]\d)([0-3]\d)[Tt _]?([0-2]\d)([0-5]\d)"
"""20240131T2200, before any seconds. As a number it has 12 or 14 digits, which no Unix time here has."""

_PARTS = (
    r"(?i)^(?:(?P<a>\w+?)(?P<mark>[-/. ])(?P<b>\w+?)(?:[-/. ]|, )(?P<c>\d+)(?:t|,? +|_|$))?"
    r"(?:(?P<hour>\d+)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+|:\d{3})?))? ?(?P<half>[ap]m)?)? ?"
    r"(?P<zone>z|utc|gmt|(?P<hours>[-+]\d\d):?(?P<minutes>\d\d)?)?"
    r"(?:[a-z]{2,3}t)?$"  # A name such as CST stands for several zones, so its times count as local.
)
_SECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "second"), 1.0),
    **dict.fromkeys(("m", "min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}
_IN_SECONDS = {"s", "sec", "secs", "seconds", "ms", "elapsed"}
_NAT = np.datetime64("NaT", "us")
_EPOCH_SECONDS = (3e8, 4.2e9)  # 1979 to 2103
_SHEET_DAYS, _SHEET_EPOCH = (30_000, 60_000), 25_569  # a spreadsheet's numbers for 1982, 2064 and 1970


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


@dataclass(frozen=True)
class Times:
    """Parsed times, as datetime64[us] with NaT for an empty cell."""

    local: np.ndarray
    """As the file's clock shows them."""
    utc: np.ndarray | None = None
    """Where the file gives a zone."""
    dated: bool = True
    """False for times of day and elapsed seconds, which count from 1970-01-01."""

    @property
    def instants(self) -> np.ndarray:
        """Times that don't jump when the clocks change, if the file allows it."""
        return self.local if self.utc is None else self.utc


@dataclass(frozen=True)
class Clock:
    """Reads a table's time column, or its pair of date and time columns."""

    columns: tuple[str, ...]
    numbers: NumberFormat
    order: str | None = None
    """dmy or mdy."""
    days: bool = False
    """Whether numbers are a spreadsheet's dates, such as 45322.5."""

    def settled_by(self, sample: pa.Table, habit: str | None) -> "Clock":
        """This clock with the unit or the order of day and month that the sample shows, or the `habit`."""
        first = flat(sample[self.columns[0]])
        if len(self.columns) == 1 and self._counts_days(trimmed(first[:500]).drop_null()):
            return replace(self, days=True)
        if self.order or first.type != pa.string():
            return self
        return replace(self, order=_shown_order(trimmed(first)) or habit)

    def _counts_days(self, cells: pa.Array) -> bool:
        """By the column's name, or by its steps: a logger's seconds come in whole thousandths."""
        if not len(cells) or not matches(cells, r"\d{5}(?:[.,]\d+)?").all():
            return False
        values = np.unique(to_numpy(pc.replace_substring(cells, ",", ".").cast(pa.float64())))
        said, steps = words(self.columns[0]), np.diff(values) * 1000
        if not _SHEET_DAYS[0] <= values[0] <= values[-1] <= _SHEET_DAYS[1] or said & _IN_SECONDS:
            return False
        step = float(np.median(steps)) if len(steps) else 0
        return bool(said & {"date", "datum", "datetime"}) or (step < 100 and abs(step - round(step)) > 0.005)

    def written(self, table: pa.Table) -> pa.Array:
        """Each row's time as the input has it; a date and a time are joined by a space."""
        if len(self.columns) == 1:
            return flat(table[self.columns[0]])
        return pc.binary_join_element_wise(*(trimmed(table[name]) for name in self.columns), texts([" "])[0])

    def read(self, table: pa.Table) -> Times:
        """Parse each row's time. One that can't be read is an error."""
        try:
            return self.parse(self.written(table))
        except InputError as error:
            raise InputError(f"column {', '.join(self.columns)}: {error}") from None

    def parse(self, column: pa.Array) -> Times:
        """Parse a column of times, text or numbers."""
        if pa.types.is_timestamp(column.type) and column.type.tz:
            return Times(_stamps(pc.local_timestamp(column)), _stamps(column))
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return Times(_stamps(column))
        if pa.types.is_duration(column.type):
            return Times(_stamps(column.cast(pa.int64()).cast(pa.timestamp(column.type.unit))), dated=False)
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if numeric and not _is_packed(trimmed(column.drop_null()[:1])):
            return _from_numbers(to_numpy(column), self.days)
        cells = self.numbers.present(trimmed(column))
        if _is_packed(cells):
            cells = pc.replace_substring_regex(cells, f"^{_PACKED}", r"\1-\2-\3 \4:\5:")
            cells = pc.replace_substring_regex(cells, ":$", "")
        if not matches(cells.drop_null()[:1], NUMBER).all():
            with suppress(pa.ArrowInvalid):
                return Times(_stamps(cells.cast(pa.timestamp("us"))))
            return _from_text(cells, self.order or _shown_order(cells))
        values, bad = self.numbers.settled_by([cells]).parse(cells)
        if len(bad):
            raise _unreadable(cells[bad[0]].as_py())
        return _from_numbers(to_numpy(values), self.days)


class Period:
    """The rows from --since up to, but not including, --until."""

    def __init__(self, clock: Clock, since: str | None, until: str | None) -> None:
        self._clock = clock
        self._limits = {
            flag: self._limit(flag, t) for flag, t in (("--since", since), ("--until", until)) if t
        }
        first, last = self._limits.get("--since"), self._limits.get("--until")
        if first and last and first.dated == last.dated and first.instants >= last.instants:
            raise InputError(f"--since {since} is not before --until {until}")

    def _limit(self, flag: str, text: str) -> Times:
        with suppress(InputError):
            limit = replace(self._clock, numbers=NumberFormat()).parse(texts([text]))
            if not np.isnat(limit.local[0]):
                return limit
        raise InputError(f"{flag} takes a time such as 2024-01-31 or '2024-01-31 22:00', not {text!r}")

    def holds(self, table: pa.Table) -> np.ndarray:
        """Which rows lie in the period. A limit without a zone is read on the file's own clock."""
        times = self._clock.read(table)
        inside = ~np.isnat(times.local)
        for flag, limit in self._limits.items() if inside.any() else ():
            if limit.dated != times.dated:
                has = "dates, so give a date" if times.dated else "no dates, so give a value like its own"
                raise InputError(f"{flag}: column {self._clock.columns[0]} holds {has}")
            if limit.utc is not None and times.utc is None:
                raise InputError(f"{flag} has a time zone but column {self._clock.columns[0]} has none")
            compared = times.local if limit.utc is None else times.instants
            inside &= compared >= limit.instants if flag == "--since" else compared < limit.instants
        return inside


def _is_packed(cells: pa.Array) -> bool:
    return bool(matches(cells.drop_null()[:1], rf"{_PACKED}(?:[0-5]\d(?:\.\d+)?{_ZONE})?").any())


def _stamps(column: pa.Array) -> np.ndarray:
    ticks = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False).cast(pa.int64())
    return np.where(mask(ticks.is_null()), _NAT, to_numpy(ticks, np.int64).view("M8[us]"))


def _from_numbers(values: np.ndarray, days: bool) -> Times:
    """A spreadsheet's `days`, or Unix times in s, ms, us or ns; any other number counts seconds."""
    known = np.isfinite(values)
    if days:
        seconds = np.round((np.where(known, values, 0) - _SHEET_EPOCH) * 86400.0, 3)
        return Times(np.where(known, np.datetime64(0, "us") + _duration(seconds), _NAT))
    scale = epoch_scale(np.median(values[known], keepdims=True)) if known.any() else None
    ticks = np.where(known, values, 0) * (1e6 / (scale or 1))
    if np.abs(ticks).max(initial=0) > 9e18:
        raise _unreadable(f"{values[np.abs(ticks).argmax()]:.0f}")
    stamps = np.where(known, np.rint(ticks).astype(np.int64).view("M8[us]"), _NAT)
    return Times(stamps, stamps if scale else None, dated=scale is not None)


def _shown_order(cells: pa.Array) -> str | None:
    high = r"(?:1[3-9]|[23]\d)"
    if matches(cells, rf"{high}[-/]\d\d?[-/]\d.*|\d\d?\.\d\d?\.\d.*").any():
        return "dmy"
    return "mdy" if matches(cells, rf"\d\d?[-/]{high}[-/]\d.*").any() else None


def _unreadable(value: str) -> InputError:
    return InputError(f"{value[:60]!r} can't be read as a time; check --time and --date-order")


def _from_text(cells: pa.Array, order: str | None) -> Times:
    found = pc.extract_regex(cells, _PARTS)
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))
    present, has_date = mask(cells.is_valid()), matches(parts["c"], ".+")
    hour, minute, second = (_number(parts[name]) for name in ("hour", "minute", "second"))
    hour = np.where(matches(parts["half"], ".+"), hour % 12 + 12 * matches(parts["half"], "pm"), hour)
    good = mask(found.is_valid()) & (minute < 60) & (second < 61)
    days = np.zeros(len(cells), "M8[D]")
    if has_date.any():
        days, real = _dates(cells, [parts[name] for name in "abc"], order)
        good &= real & (hour <= 24)
    if (present & ~good).any():
        raise _unreadable(cells[int((present & ~good).argmax())].as_py())
    local = np.where(present, days + _duration(hour * 3600 + minute * 60 + second), _NAT)
    if not matches(parts["zone"], ".+").any():
        return Times(local, dated=bool(has_date.any()))
    sign = np.where(matches(parts["hours"], "-.*"), -1, 1)
    offset = _number(parts["hours"]) * 3600 + sign * _number(parts["minutes"]) * 60
    return Times(local, local - _duration(offset), bool(has_date.any()))


def _dates(cells: pa.Array, fields: Sequence[pa.Array], order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """datetime64[D] from a date's three fields as written, and which of them are real dates."""
    a, b, c = (np.minimum(_number(field), 9999).astype(np.int64) for field in fields)
    year_first = matches(fields[0], r"\d{4}")
    a_named, b_named = (matches(field, _MONTH) for field in fields[:2])
    open_order = ~(year_first | a_named | b_named)
    if order is None and (doubtful := open_order & (a != b) & (c > 0)).any():
        value = cells[int(doubtful.argmax())].as_py()
        raise InputError(f"{value!r} could have the day or the month first; give --date-order dmy or mdy")
    month_first = a_named | (open_order & (order == "mdy"))
    year = np.where(year_first, a, np.where(c < 70, c + 2000, np.where(c < 100, c + 1900, c)))
    month = np.where(month_first, a, b)
    day = np.where(year_first, c, np.where(month_first, b, a))
    months = ((year - 1970) * 12 + month - 1).view("M8[M]")
    days = months.astype("M8[D]") + (day - 1).view("m8[D]")
    return days, (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)


def _number(field: pa.Array) -> np.ndarray:
    """A field of a time as float64: a month's name is its number, and anything else 0."""
    encoded = field.dictionary_encode()
    spellings = [re.sub("[,:]", ".", word.lower()) for word in encoded.dictionary.to_pylist()]
    values = [
        float(w)
        if re.fullmatch(r"[-+]?[\d.]{1,30}", w)
        else _MONTHS.index(w[:3]) + 1
        if w[:3] in _MONTHS
        else 0
        for w in spellings
    ]
    return np.array([*values, 0], np.float64)[to_numpy(encoded.indices, np.int64)]


def _duration(seconds: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(seconds, 1e12) * 1e6).astype(np.int64).view("m8[us]")
