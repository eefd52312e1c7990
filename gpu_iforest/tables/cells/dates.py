"""Reading dates and times of day from text. A pattern cuts a cell into pieces, and Arrow parses those."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells.arrays import mask, matches, texts, to_numpy

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WORDED_DATE = rf"\d{{1,4}}[-/ ]{_MONTH}[-/ ]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
_SPACED_DATE = r"[0-3]?\d [0-3]?\d (?:19|20)\d\d|(?:19|20)\d\d [01]?\d [0-3]?\d"
DATE = rf"(?:\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|{_SPACED_DATE}|{_WORDED_DATE})"
CLOCK = r"\d{1,2}(?::\d\d(?::\d\d(?:[.,]\d+|:\d{3})?)?|\.\d\d\.\d\d) ?(?:[ap]m)?"
_ZONE = r"(?:z|utc|[a-z]{2,3}t|[-+]\d\d:?(?:\d\d)?)?"
STAMP = (
    rf"{DATE}(?:t|,? +|_)(?:{CLOCK} ?{_ZONE}|[01]?\d(?: ?[ap]m)?|2[0-4])|\d{{8}}[t _]\d{{6}}(?:\.\d+)?{_ZONE}"
)
"""A date with a time of day, or with its hour."""
TIME = f"{STAMP}|{DATE}|{CLOCK}"

_PACKED = r"((?:19|20)\d\d)([01]\d)([0-3]\d)[Tt _]?([0-2]\d)([0-5]\d)"
"""20240131T2200, before any seconds. As a number it has 12 or 14 digits, which no Unix time here has."""
_DAY = rf"(?P<date>{DATE})(?:t|,? +|_|$)"
_OFFSET = r"(?P<zone>z|utc|gmt|[-+]\d\d:?(?:\d\d)?)"
_PIECES = (
    r"(?P<clock>\d\d?(?:[:.]\d\d){0,2})?(?:[.,:](?P<fraction>\d+))? ?(?P<half>[ap]m)? ?"
    rf"{_OFFSET}?(?:[a-z]{{2,3}}t)?$"  # A name such as CST stands for several zones, so it counts as local.
)
_DATE_FORMATS = {
    "dmy": ("%d %m %y", "%d %m %Y", "%d %b %y"),
    "mdy": ("%m %d %y", "%m %d %Y", "%d %b %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}
_PLAIN_DATE_FORMATS = ("%d %b %Y", "%b %d %Y", "%Y %m %d", "%Y %b %d")
"""Dates that show their own order."""
ORDERS = tuple(_DATE_FORMATS)
NAT = np.datetime64("NaT", "us")
_EPOCH, _STRPTIME_EPOCH = np.datetime64(0, "us"), np.datetime64("1900-01-01", "us")
_DAY_LENGTH = np.timedelta64(1, "D")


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


def stamps(column: pa.Array) -> np.ndarray:
    """Arrow's timestamps or dates as datetime64[us]."""
    ticks = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False).cast(pa.int64())
    return np.where(mask(ticks.is_null()), NAT, to_numpy(ticks, np.int64).view("M8[us]"))


def duration(seconds: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(seconds, 1e12) * 1e6).astype(np.int64).view("m8[us]")


def is_packed(cells: pa.Array) -> bool:
    """Whether the first cell is a time without separators, such as 20240131220000."""
    return bool(matches(cells.drop_null()[:1], rf"{_PACKED}(?:[0-5]\d(?:\.\d+)?{_ZONE})?").any())


def from_iso(cells: pa.Array) -> Times | None:
    """The quick way, if every cell is in ISO 8601, and either none has a zone or all are in UTC."""
    try:
        utc = bool(mask(pc.ends_with(cells[:1], "Z")).any() and mask(pc.ends_with(cells, "Z")).all())
        kind = pa.timestamp("us", "UTC" if utc else None)
        cells[:1].cast(kind)  # Arrow is slow to refuse a whole column.
        times = stamps(cells.cast(kind))
    except pa.ArrowInvalid:
        return None
    return Times(times, times if utc else None)


def from_text(cells: pa.Array, orders: Sequence[str]) -> Times:
    """Times in any usual spelling, NaT where a cell is none. The dates must settle the order."""
    if is_packed(cells):
        cells = pc.replace_substring_regex(cells, f"^{_PACKED}", r"\1-\2-\3 \4:\5:")
        cells = pc.replace_substring_regex(cells, ":$", "")
    if iso := from_iso(cells):
        return iso
    dated = bool(matches(cells.drop_null()[:200], f"{DATE}.*").any())
    pieces = _pieces(cells, f"(?i)^{_DAY if dated else ''}{_PIECES}")
    local = _time_of_day(pieces) + (_unambiguous_dates(pieces["date"], orders) if dated else _EPOCH)
    return _zoned(local, pieces["zone"], dated)


def from_pattern(cells: pa.Array, pattern: str) -> Times:
    """Times as a strptime pattern spells them, NaT where a cell doesn't fit."""
    zones = fractions = pa.nulls(len(cells), pa.string())
    if pattern.endswith("%z"):  # Arrow would give UTC alone, and lose the file's own clock.
        cells, zones = _pieces(cells, rf"(?i)^(?P<rest>.*?) ?{_OFFSET}$").values()
        pattern = pattern.removesuffix("%z").rstrip()
    if "%f" in pattern:  # Arrow has no %f.
        before, fractions, after = _pieces(cells, r"^(?P<a>.*?)(?P<fraction>\d+)(?P<b>\D*)$").values()
        cells = pc.binary_join_element_wise(before, after, texts([""])[0])
        pattern = pattern.replace("%f", "")
    local = _parsed(cells, [pattern]) + _fraction(fractions)
    dated = bool(re.search("%[YyFDcx]", pattern))
    return _zoned(local if dated else local + (_EPOCH - _STRPTIME_EPOCH), zones, dated)


def possible_orders(cells: pa.Array) -> tuple[str, ...]:
    """The orders of day, month and year that a run of rows leaves open.

    All dates must be real; they run one way if any order lets them; and times of day don't step by years.
    """
    dates = _pieces(cells, f"(?i)^{_DAY}")["date"].drop_null()
    readings = _dates_by_order(dates, ORDERS)
    steps = {order: np.diff(days[~np.isnat(days)]) / _DAY_LENGTH for order, days in readings.items()}
    steps = {order: step[step != 0] for order, step in steps.items()}
    orders = [o for o, step in steps.items() if (step > 0).all() or (step < 0).all()] or list(steps)
    if matches(cells[:200], STAMP).any():
        orders = [o for o in orders if (abs(steps[o]) < 365).any()] or orders
    return tuple(orders)


def _pieces(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """The pattern's named groups, null where a cell doesn't match."""
    found = pc.extract_regex(cells, pattern)
    return dict(zip((field.name for field in found.type), found.flatten(), strict=True))


def _parsed(cells: pa.Array, patterns: Sequence[str]) -> np.ndarray:
    """Each cell by the first pattern that fits it."""
    parsed = np.full(len(cells), NAT)
    for pattern in patterns:
        tried = stamps(pc.strptime(cells, pattern, "s", error_is_null=True))
        real = tried >= np.datetime64("1000")  # %Y takes 24 for the year 24.
        if "%d" in pattern and real.any():
            # Older Arrows turn 30 February into 1 March. Read as a minute, the day stays as written.
            written = pc.strptime(
                cells, pattern.replace("%M", "%S").replace("%d", "%M"), "s", error_is_null=True
            )
            day = (tried.astype("M8[D]") - tried.astype("M8[M]")).view(np.int64) + 1
            real &= day == to_numpy(pc.minute(written), np.int64)
        parsed = np.where(np.isnat(parsed) & real, tried, parsed)
    return parsed


def _distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells, null among them, and each cell's place in them."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, to_numpy(encoded.indices, np.int64)


def _dates_by_order(dates: pa.Array, orders: Sequence[str]) -> dict[str, np.ndarray]:
    """The dates in each of those `orders` that make most of them real."""
    distinct, places = _distinct(dates)
    spaced = pc.replace_substring_regex(distinct, "[-/., ]+", " ")
    spaced = pc.replace_substring_regex(spaced, "([a-zA-Z]{3})[a-zA-Z]+", r"\1")
    days = {order: _parsed(spaced, _DATE_FORMATS[order] + _PLAIN_DATE_FORMATS) for order in orders}
    fewest = min(np.isnat(read).sum() for read in days.values())
    return {order: read[places] for order, read in days.items() if np.isnat(read).sum() == fewest}


def _unambiguous_dates(dates: pa.Array, orders: Sequence[str]) -> np.ndarray:
    readings = _dates_by_order(dates, orders)
    first, *others = readings.values()
    for other in others:
        if (differs := first.view(np.int64) != other.view(np.int64)).any():
            # No one writes 01.02.2024 or 01-Feb-24 with the day anywhere else.
            if "dmy" in readings and matches(dates.drop_null(), rf".*\.\d{{4}}|.*{_MONTH}.*").all():
                return readings["dmy"]
            at = int(differs.argmax())
            choices = " or ".join(
                f"{order} for {days[at].astype('M8[D]')}" for order, days in readings.items()
            )
            raise InputError(f"{dates[at].as_py()!r} could be several dates; give --date-order {choices}")
    return first


def _time_of_day(pieces: dict[str, pa.Array]) -> np.ndarray:
    """timedelta64 since midnight. A day may end at 24:00."""
    clocks, places = _distinct(pc.binary_join_element_wise(pieces["clock"], pieces["half"], texts([" "])[0]))
    late = matches(clocks, "24.*")
    clocks = pc.replace_substring_regex(pc.replace_substring(clocks, ".", ":"), "^(?:24|)( |:)", r"0\1")
    clocks = pc.replace_substring_regex(clocks, r"(?i)^(00?|1[3-9]|2\d)(\D[\d:]* ?)[ap]m", r"\1\2")
    patterns = ("%H:%M:%S ", "%H:%M ", "%H ", "%I:%M:%S %p", "%I:%M %p", "%I %p")
    since_midnight = _parsed(clocks, patterns) - _STRPTIME_EPOCH + late * _DAY_LENGTH
    return since_midnight[places] + _fraction(pieces["fraction"])


def _fraction(digits: pa.Array) -> np.ndarray:
    micro = pc.utf8_slice_codeunits(pc.utf8_rpad(digits, 6, "0"), 0, 6)
    return to_numpy(micro.cast(pa.int64()), np.int64).view("m8[us]")


def _zoned(local: np.ndarray, zones: pa.Array, dated: bool) -> Times:
    names, places = _distinct(zones)
    if not matches(names, ".+").any():
        return Times(local, dated=dated)
    offsets = pc.replace_substring_regex(names, "^[a-zA-Z]*$", "+00")
    behind = _parsed(offsets, ["%z"]) - _STRPTIME_EPOCH
    return Times(local, local + behind[places], dated)
