"""Reading a table's clock, in whatever form its cells have, and intervals."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.errors import InputError
from gpu_iforest.tables.cells import dates
from gpu_iforest.tables.cells.arrays import (
    as_text,
    first_cells,
    flat,
    is_numeric,
    mask,
    stamps,
    texts,
    to_arrow,
)
from gpu_iforest.tables.cells.dates import DATE, NAT, ORDERS, PACKED, PACKED_DATE
from gpu_iforest.tables.cells.numbers import NUMBER, NumberFormat

DAYS, SECONDS, DAYS_OR_SECONDS = "days", "seconds", "days or seconds"
"""What a clock's numbers count. Days are a spreadsheet's dates, such as 45322.5."""
DATED, UNDATED, UNIX, COUNTED = "dates", "times of day", "Unix times", "other numbers"
"""The forms that a clock's cells take."""

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "second"), 1.0),
    **dict.fromkeys(("m", "min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}
_EPOCH_SECONDS = (3e8, 4.2e9)  # 1979 to 2103
_UNIX_SIZES, _UNIX_TICKS = np.array([1e11, 1e14, 1e17]), np.array([1e6, 1e3, 1, 1e-3])
PLAIN_NUMBER = re.compile(f"(?!(?:{PACKED}|{PACKED_DATE})$)(?:{NUMBER})", re.IGNORECASE)
_DATED = re.compile(rf"{DATE}|{PACKED_DATE}|[3-5]\d{{4}}(?:[.,]\d*)? \d+:", re.IGNORECASE)


def parse_interval(text: str, flag: str = "--every") -> np.timedelta64:
    """An interval such as 500ms, 10s, 5min, 1.5h or 1d, in microseconds. A bare number is seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    unit = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not unit or not 1e-6 <= float(match[1]) * unit < 1e10:
        raise InputError(f"{flag} takes an interval such as 10s, 5min or 1h, not {text!r}")
    return np.timedelta64(round(float(match[1]) * unit * 1e6), "us")


def is_unix(values: np.ndarray) -> bool:
    """Whether some finite values could all be Unix times in one unit."""
    low, high = _EPOCH_SECONDS
    return any(low * scale <= values.min() and values.max() <= high * scale for scale in (1, 1e3, 1e6, 1e9))


@dataclass(frozen=True)
class Times:
    """Parsed times, as datetime64[us] with NaT for a cell that is empty or is no time."""

    local: np.ndarray
    """As the file's clock shows them."""
    utc: np.ndarray | None = None
    """Where the file gives a zone."""
    dated: bool = True
    """False for times of day and elapsed seconds, which count from 1970-01-01."""
    doubt: str | None = None
    """What is wrong with a garbled or ambiguous time among them, and which flag settles it."""
    doubted: int | None = None
    """The place of that time, if it is garbled, among those that were parsed together."""
    passed_over: int = 0
    """How many of those were garbled, where --bad-cells missing lets them be."""

    @property
    def instants(self) -> np.ndarray:
        """Times that don't jump when the clocks change, if the file allows it."""
        return self.local if self.utc is None else self.utc

    @property
    def ticks(self) -> np.ndarray:
        """`instants` as int64 microseconds, of which NaT is the lowest."""
        return self.instants.view(np.int64)

    def in_zone(self, zone: str) -> np.ndarray:
        """As the clocks of a zone show them, if they have one of their own."""
        if self.utc is None:
            return self.local
        instants = to_arrow(self.utc, np.isnat(self.utc))
        return stamps(pc.local_timestamp(instants.cast(pa.timestamp("us", zone))))

    def doubt_at(self, rows: np.ndarray) -> str | None:
        """The `doubt`, after the number of its row."""
        return self.doubt if self.doubted is None else f"row {rows[self.doubted]}, {self.doubt}"

    def sure(self) -> "Times":
        """These times, for a use that needs them right: a `doubt` is an `InputError`."""
        if self.doubt:
            raise InputError(self.doubt)
        return self

    def __getitem__(self, which: slice | np.ndarray) -> "Times":
        return Times(self.local[which], None if self.utc is None else self.utc[which], self.dated, self.doubt)


@dataclass(frozen=True)
class Clock:
    """Reads a table's time: one column, a date and a time of day, or the year, month, day and so on."""

    columns: tuple[str, ...]
    numbers: NumberFormat
    orders: tuple[str, ...] = ORDERS
    """The orders of day, month and year that are still possible."""
    format: str | None = None
    """A strptime pattern, or what numbers count."""
    form: str | None = None
    """Settled from the first rows, so that a time doesn't depend on the rows that are read with it."""
    from_year: bool = False
    packed: int = 0
    """The digits of the last column, if it holds times of day such as 2359."""
    stored: pa.DataType | None = None
    """The type of its times, where they are timestamps and not written out."""
    unread: str | None = None
    """Set where rows share a bare date: the column that seems to hold their time of day, or else ""."""

    @property
    def order(self) -> str | None:
        """dmy, mdy or ymd, once it is settled."""
        return self.orders[0] if len(self.orders) == 1 else None

    @property
    def zone(self) -> str | None:
        """Such as Europe/Berlin or UTC. An offset names none, as it changes with the season."""
        zone = getattr(self.stored, "tz", None)
        return zone if zone and zone[0].isalpha() else None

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
        date, last = (flat(table[self.columns[at]]) for at in (0, -1))
        if len(self.columns) == 2 and pa.types.is_temporal(date.type) and pa.types.is_duration(last.type):
            return pc.add(date if pa.types.is_timestamp(date.type) else date.cast(pa.timestamp("s")), last)
        first, *others = (self.numbers.present(as_text(table[name])) for name in self.columns)
        if self.packed:
            digits = pc.ascii_lpad(_whole(others[-1]), self.packed, "0")
            others[-1] = pc.ascii_rtrim(pc.replace_substring_regex(digits, r"\d\d", r"\0:"), ":")
        if len(others) == 1 or self.has_pattern:  # A time of day whose date is blank is a garbled time.
            return pc.binary_join_element_wise(first.fill_null(texts([""])[0]), *others, texts([" "])[0])
        for mark, part in zip("-- ::" if self.from_year else " ::", others, strict=False):
            padded = pc.ascii_lpad(_whole(part), 2, "0")
            first = pc.binary_join_element_wise(_whole(first), padded, texts([mark])[0])
        return first

    def settled_by(self, column: pa.Array) -> "Clock":
        """This clock with the form that most of the first cells have."""
        if pa.types.is_timestamp(column.type):
            return replace(self, stored=column.type)
        if self.has_pattern or not (is_numeric(column.type) or column.type == pa.string()):
            return self
        first = first_cells(column)
        numbers = [cell for cell in first if PLAIN_NUMBER.fullmatch(cell)]
        if 2 * len(numbers) > len(first):
            values = self.numbers.settled_by([texts(numbers)]).sampled(texts(numbers))
            unix = self.format != SECONDS and is_unix(np.sort(values)[len(values) // 2 :][:1])
            return replace(self, form=UNIX if unix else COUNTED)
        return replace(self, form=DATED if any(map(_DATED.match, first)) else UNDATED) if first else self

    def times(self, table: pa.Table) -> Times:
        """Each row's time. Nothing is an error: see `Times.doubt`."""
        column = self.written(table)
        times = (self if self.form else self.settled_by(column))._times(column)
        return replace(times, doubt=times.doubt and f"column {', '.join(self.columns)}: {times.doubt}")

    def parse(self, cells: Sequence[str]) -> Times:
        """Times from elsewhere, which are written as the table's own are or in a usual way."""
        clock = replace(self, numbers=NumberFormat(), form=None).settled_by(column := texts(cells))
        if clock.form == DATED and not self.order:
            clock = replace(clock, orders=dates.possible_orders(column, self.orders, in_sequence=False))
        times = clock._times(column)
        return replace(self, format=None).parse(cells) if times.doubt and self.format else times.sure()

    def _times(self, column: pa.Array) -> Times:
        times = self._parsed(column)
        blank = np.flatnonzero(np.isnat(times.local))
        if not len(blank) or pa.types.is_temporal(column.type):
            return times
        cells = self.numbers.present(as_text(column.take(to_arrow(blank))))
        garbled = np.flatnonzero(mask(cells.is_valid()))
        if not (len(garbled) and self.numbers.strict):
            return replace(times, passed_over=len(garbled))
        doubt = (
            f"{cells[int(garbled[0])].as_py()[:60]!r} can't be read as a time; check --time, --date-order "
            "and --time-format, or go on with --bad-cells missing"
        )
        return replace(times, doubt=doubt, doubted=int(blank[garbled[0]]))

    def _parsed(self, column: pa.Array) -> Times:
        kind = column.type
        if pa.types.is_timestamp(kind) and kind.tz:
            utc = stamps(column)
            return Times(utc if kind.tz == "UTC" else stamps(pc.local_timestamp(column)), utc)
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return Times(stamps(column))
        if pa.types.is_duration(kind):
            return Times(stamps(column.cast(pa.int64()).cast(pa.timestamp(kind.unit))), dated=False)
        if self.form in (UNIX, COUNTED):
            return self._from_numbers(self.numbers.settled_by([column[:2000]]).sampled(column))
        cells = as_text(column)
        if self.has_pattern:
            return Times(*dates.from_pattern(self.numbers.present(cells), self.format or ""))
        cells = self.numbers.present(cells) if self.numbers.missing else cells
        dated = self.form != UNDATED and not pa.types.is_time(kind)
        return (dated and _from_iso(cells)) or Times(*dates.from_text(cells, self.orders, dated))

    def _from_numbers(self, values: np.ndarray) -> Times:
        """Unless the format says otherwise, Unix times in s, ms, us or ns; other numbers count seconds."""
        unix, doubt = self.form == UNIX and self.format != DAYS, None
        with np.errstate(over="ignore", invalid="ignore"):
            if self.format == DAYS:
                ticks = np.rint((values - dates.SHEET_EPOCH) * 86400e3) * 1e3
            else:
                ticks = values * (_UNIX_TICKS[np.searchsorted(_UNIX_SIZES, values)] if unix else 1e6)
            known = np.abs(ticks) < 9e18
            local = np.where(known, np.rint(ticks).astype(np.int64).view("M8[us]"), NAT)
        if self.format == DAYS_OR_SECONDS and known.any():
            doubt = (
                f"{values[known][0]:.10g} could be a spreadsheet's day number or a count of seconds; "
                "give --time-format days or --time-format seconds"
            )
        return Times(local, local if unix else None, unix or self.format == DAYS, doubt)


def _from_iso(cells: pa.Array) -> Times | None:
    """The quickest way, if every cell is in ISO 8601, and either none has a zone or all are in UTC."""
    first = (cells[0].as_py() if len(cells) else None) or ""
    utc = first.endswith("Z") and bool(mask(pc.ends_with(cells, "Z")).all())
    # Arrow is slow to refuse a whole column.
    if not re.fullmatch(r"\d{4}-\d\d-\d\d(?:[T ][\d:]{2,8}(?:\.\d{1,6})?)?" + "Z" * utc, first):
        return None
    try:
        times = stamps(cells.cast(pa.timestamp("us", "UTC" if utc else None)))
    except pa.ArrowInvalid:
        return None
    return Times(times, times if utc else None)


def _whole(part: pa.Array) -> pa.Array:
    """A part of a date without the .0 that it has when it is saved from floats."""
    pointed = mask(pc.match_substring(part, ".")).any()
    return pc.replace_substring_regex(part, r"\.0*$", "") if pointed else part
