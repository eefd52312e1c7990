"""Reading dates and times of day that Arrow can't: any usual spelling, or a strptime pattern.

Cells that differ only in their digits have one shape, such as 11/11/1111 11:11. A pattern finds the fields
of each shape once, and NumPy then reads them in all its cells.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.cells.arrays import shapes, stamps, string_bytes, texts, to_numpy
from gpu_iforest.ticks import DAY, NO_TIME

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_WORDED_DATE = rf"\d{{1,4}}[-/ ]{_MONTH}[-/ ]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
_SPACED_DATE = r"[0-3]?\d [0-3]?\d (?:19|20)\d\d|(?:19|20)\d\d [01]?\d [0-3]?\d"
DATE = rf"(?:\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|{_SPACED_DATE}|{_WORDED_DATE})"
_HALF = r"[ap]\.? *m\.?"
CLOCK = (
    r"(?:\d+(?: ?d(?:ays?)?,? |\.))?(?:\d{1,5}(?::\d\d(?:\.\d+)?|:\d\d?:\d\d?(?:[.,]\d+|:\d{3})?)"
    r"|\d\d?\.\d\d\.\d\d(?:[.,]\d{3,})?)"
    f"[ \xa0\u202f]?(?:{_HALF})?"
)
"""A time of day, or an elapsed time such as 26:00:00 or "1 day, 2:00:00"."""
ZONE = r"(?:z|utc|[a-z]{2,3}t|[-+]\d\d:?(?:\d\d)?)?"
PACKED_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
PACKED = rf"{PACKED_DATE}[t _]?[0-2]\d[0-5]\d(?:[0-5]\d(?:\.\d+)?)?{ZONE}"
"""20240131T2200. As a number it has 12 or 14 digits, which no Unix time here has."""
STAMP = (
    rf"{DATE}(?:t|,? +|_)(?:(?:{CLOCK}|\d\d?:\d) ?{ZONE}|[01]?\d(?: ?{_HALF})?|2[0-4])"
    rf"|\d{{8}}[t _]\d{{6}}(?:\.\d+)?{ZONE}"
)
"""A date with a time of day, or with its hour."""
TIME = f"{STAMP}|{DATE}|{CLOCK}"

_OFFSET = r"(?P<zone>z|utc|gmt|(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)"
# A name such as CST stands for several zones, so it counts as local.
_ENDING = rf"(?:[.,:](?P<fraction>\d{{1,6}})\d*)? *(?P<half>{_HALF})? ?{_OFFSET}?(?:[a-z]{{2,3}}t)?"
_TIME_OF_DAY = r"(?P<hour>\d{1,5})(?:(?P<mark>[:.])(?P<minute>\d\d?)(?:(?P=mark)(?P<second>\d\d?))?)?"
_DATED_SHAPES = (
    rf"(?P<a>\d{{1,4}}|{_MONTH})[-/. ](?P<b>\d\d?|{_MONTH})(?:[-/. ]|, )(?P<c>\d{{1,4}})"
    rf"(?:(?:t|,? +|_)(?:{_TIME_OF_DAY})?{_ENDING})?",
    rf"(?P<a>\d{{4}})(?P<b>\d\d)(?P<c>\d\d)"
    rf"(?:[t _]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?{_ENDING})?",
    rf"(?P<a>\d{{4}})(?P<b>\d\d)(?P<c>\d\d)[t _]{_TIME_OF_DAY}{_ENDING}",
    rf"(?P<serial>\d{{5}})(?:[.,]\d*)? {_TIME_OF_DAY}{_ENDING}",
)
_UNDATED_SHAPES = (rf"(?:(?P<days>\d{{1,5}})(?: ?d(?:ays?)?,? |\.(?=\d+:)))?{_TIME_OF_DAY}{_ENDING}",)
_DAY_FIRST = re.compile(rf"\d+\.\d+\.\d{{4}}|\d+.{_MONTH}", re.IGNORECASE)
"""No one writes 01.02.2024 or 01-Feb-24 with the day anywhere else."""

ORDERS = ("dmy", "mdy", "ymd")
NAT = np.datetime64("NaT", "us")
_SINCE_1900 = np.datetime64(0, "us") - np.datetime64("1900-01-01")  # where strptime's times of day start
SHEET_EPOCH = 25_569  # a spreadsheet's number for 1970-01-01
Parsed = tuple[np.ndarray, np.ndarray | None, bool, str | None]
"""The first fields of `Times`."""


def from_text(cells: pa.Array, orders: Sequence[str], dated: bool) -> Parsed:
    """Times in any usual spelling. Each date is read in the first of the `orders` that makes it real."""
    readings, ahead = _in_each_order(cells, orders, dated)
    ticks, doubt = readings[0], None
    for other in readings[1:]:
        ticks = np.where(ticks == NO_TIME, other, ticks)
        if (differs := (other != ticks) & (other != NO_TIME)).any():
            at = int(differs.argmax())
            dates = zip(orders, readings[:, at].view("M8[us]").astype("M8[D]"), strict=True)
            choices = " or ".join(f"{order} for {date}" for order, date in dates if not np.isnat(date))
            if not (orders[0] == "dmy" and _DAY_FIRST.match(cells[at].as_py())):
                doubt = f"{cells[at].as_py()!r} could be several dates; give --date-order {choices}"
    local = ticks.view("M8[us]")
    return local, None if ahead is None else local - ahead.view("m8[us]"), dated, doubt


def possible_orders(cells: pa.Array, orders: Sequence[str], in_sequence: bool) -> tuple[str, ...]:
    """Those `orders` of day, month and year that make most of the dates real.

    Rows `in_sequence` also run one way if any order lets them, and their times of day don't step by years.
    """
    readings = [ticks[ticks != NO_TIME] for ticks in _in_each_order(cells, orders, True)[0]]
    most = max(map(len, readings))
    real = {order: ticks for order, ticks in zip(orders, readings, strict=True) if len(ticks) == most}
    if len(real) == 1 or not in_sequence:
        return tuple(real)
    steps = {order: (step := np.diff(ticks // DAY))[step != 0] for order, ticks in real.items()}
    one_way = [order for order, step in steps.items() if (step > 0).all() or (step < 0).all()] or list(steps)
    timed = [order for order in one_way if (real[order] % DAY).any() and (abs(steps[order]) < 365).any()]
    return tuple(timed or one_way)


def _in_each_order(cells: pa.Array, orders: Sequence[str], dated: bool) -> tuple[np.ndarray, Any]:
    """(orders, cells) local microseconds; and how far each is ahead of UTC, or None if no cell says."""
    readings, ahead = np.full((len(orders), len(cells)), NO_TIME), None
    for shape, rows in _shapes(cells, _DATED_SHAPES if dated else _UNDATED_SHAPES):
        time, is_time = shape.time_of_day(24 if dated else 99_999)
        for ticks, order in zip(readings, orders, strict=True):
            day, is_day = shape.day(order) if dated else (shape["days"], True)
            ticks[rows] = np.where(is_time & is_day, day * np.int64(DAY) + time, NO_TIME)
        if shape.text("zone"):
            ahead = np.zeros(len(cells), np.int64) if ahead is None else ahead
            minute = np.int64(-60_000_000 if shape.text("sign") == "-" else 60_000_000)
            ahead[rows] = (shape["zone_hour"] * 60 + shape["zone_minute"]) * minute
    return readings, ahead


class _Shape:
    """The fields of the cells that begin at `starts` among `digits`, and all fit one `match`."""

    def __init__(self, match: re.Match[str], digits: np.ndarray, starts: np.ndarray) -> None:
        self._match, self._texts, self._digits, self._starts = match, match.groupdict(), digits, starts

    def text(self, field: str) -> str:
        return (self._texts.get(field) or "").lower()

    def __getitem__(self, field: str) -> Any:
        """The field's number in each cell; 0 if the shape has no such field."""
        if (text := self.text(field)).isalpha():
            return np.int32(_MONTHS.index(text[:3]) + 1)
        number: Any = np.int32(0)
        for place in range(*self._match.span(field)) if text else ():
            number = number * np.int32(10) + self._digits[place:].take(self._starts)
        return number

    def time_of_day(self, last_hour: int) -> tuple[Any, Any]:
        """Microseconds since midnight, and whether each is a real time."""
        hour, minute, second = self["hour"], self["minute"], self["second"]
        if self.text("fraction") and not self.text("second"):  # as in 59:30.5, which has no hours
            hour, minute, second = hour // 60, hour % 60, minute
        if half := self.text("half"):
            hour = np.where((hour >= 1) & (hour <= 12), hour % 12 + 12 * half.startswith("p"), hour)
        micro = self["fraction"] * 10 ** (6 - len(self.text("fraction")))
        real = (hour <= last_hour) & (minute < 60) & (second <= 60)
        return (hour * 3600 + minute * 60 + second) * np.int64(1_000_000) + micro, real

    def day(self, order: str) -> tuple[Any, Any]:
        """Days since 1970, and whether each is a real date. A month's name or a full year shows the order."""
        if self.text("serial"):
            return self["serial"] - SHEET_EPOCH, True
        a, b, c = map(self.text, "abc")
        if a.isalpha() or len(a) == 4:
            order = "mdy" if a.isalpha() else "ymd"
        elif b.isalpha() and (order == "mdy" or len(c) == 4):
            order = "dmy"
        fields = dict(zip(order, "abc", strict=True))
        year, month, day = (self[fields[part]] for part in "ymd")
        digits = len(self.text(fields["y"]))
        if digits not in (2, 4) or len(self.text(fields["d"])) > 2:
            return 0, False
        year = year if digits == 4 else (year + 31) % 100 + 1969  # as strptime has it
        months = (year - 1970) * 12 + month - 1
        first = months.min()
        starts = np.arange(first, months.max() + 2).astype("M8[M]").astype("M8[D]").view(np.int64)
        days = starts.take(months - first) + (day - 1)
        real = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1)
        return days, real & (days < starts[1:].take(months - first))


def _shapes(cells: pa.Array, patterns: Sequence[str]) -> Iterator[tuple[_Shape, Any]]:
    """Each shape that fits a pattern, and the places of its cells."""
    bounds, data = string_bytes(cells)
    digits, (places, found) = np.frombuffer(data, np.uint8) - np.uint8(ord("0")), shapes(cells)
    groups: Sequence[Any] = [slice(None)]
    if places.any():
        order = np.argsort(places.astype(np.min_scalar_type(len(found))), kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(places)))
    for shape, rows in zip(found, groups, strict=False):
        # Fields are found by their bytes, so a wide space, as before PM, counts as several.
        shape = re.sub(r"\s", lambda space: " " * len(space[0].encode()), shape)
        fitting = (re.fullmatch(f'[ "]*{each}[ "]*', shape, re.IGNORECASE | re.ASCII) for each in patterns)
        if (match := next(filter(None, fitting), None)) and len(starts := bounds[:-1][rows].astype(np.intp)):
            yield _Shape(match, digits, starts), rows


def from_pattern(cells: pa.Array, pattern: str) -> Parsed:
    """Times as a strptime pattern spells them, NaT where a cell doesn't fit."""
    fraction: Any = 0
    ahead = None
    if pattern.endswith("%z"):  # Arrow would give UTC alone, and lose the file's own clock.
        cells, zones, *_ = pc.extract_regex(cells, rf"(?i)^(?P<rest>.*?) ?{_OFFSET}$").flatten()
        midnights = pc.binary_join_element_wise(texts(["0"])[0], zones, texts([" "])[0])
        ahead, pattern = _in_each_order(midnights, ORDERS[:1], False)[1], pattern.removesuffix("%z").rstrip()
    if "%f" in pattern:  # Arrow has no %f.
        before, digits, after = pc.extract_regex(cells, r"^(?P<a>.*?)(?P<f>\d+)(?P<b>\D*)$").flatten()
        cells, pattern = pc.binary_join_element_wise(before, after, texts([""])[0]), pattern.replace("%f", "")
        fraction = to_numpy(pc.utf8_slice_codeunits(pc.utf8_rpad(digits, 6, "0"), 0, 6), np.int64)
    local = stamps(pc.strptime(cells, pattern, "s", error_is_null=True))
    real = local >= np.datetime64("1000")  # %Y takes 24 for the year 24.
    if "%d" in pattern:
        # Older Arrows turn 30 February into 1 March. Read as a minute, the day stays as written.
        written = pc.strptime(cells, pattern.replace("%M", "%S").replace("%d", "%M"), "s", error_is_null=True)
        day = (local.astype("M8[D]") - local.astype("M8[M]")).view(np.int64) + 1
        real &= day == to_numpy(pc.minute(written), np.int64)
    dated = bool(re.search("%[YyFDcx]", pattern))
    local = np.where(real, local if dated else local + _SINCE_1900, NAT) + fraction
    return local, None if ahead is None else local - ahead.view("m8[us]"), dated, None
