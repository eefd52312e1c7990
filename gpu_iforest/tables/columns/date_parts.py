"""Columns that hold the year, month, day and so on, told by their values in any language.

They stand side by side and count like an odometer, or they repeat what the clock says. Where the values
leave it open, as when a part never changes, an English name or its abbreviation decides.
"""

import re
from collections.abc import Sequence

import numpy as np

from gpu_iforest.tables.columns.sample import Sample
from gpu_iforest.tables.names import fold

_RANGES = {
    "year": (1900, 2200),
    "month": (1, 12),
    "day": (1, 31),
    "hour": (0, 24),
    "minute": (0, 59),
    "second": (0, 60),
}
PARTS = tuple(_RANGES)


def runs_one_way(values: np.ndarray, strays: float = 0.05, changes: int = 3) -> bool:
    """Whether numbers rise, or fall, but for a share of `strays`; and do so in a few `changes`, or in all."""
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.diff(values[np.isfinite(values)])
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    return min(rises, falls) <= strays * max(rises, falls) and rises + falls >= min(
        max(len(steps), 1), changes
    )


def find_parts(sample: Sample, free: Sequence[str]) -> tuple[str, ...]:
    """Neighbours among the `free` columns that make a time together, from its year down."""
    found = []
    for at in range(len(free) - 2):
        a, b, c = free[at : at + 3]
        for date in ((a, b, c), (c, b, a), (c, a, b)):
            year, month, day = date
            if not (_holds(sample, day, 1, 31) and _holds(sample, month, 1, 12)):
                continue
            if not (is_full := _holds(sample, year, *_RANGES["year"])) and not _holds(sample, year, 0, 99):
                continue
            days = (sample.values(year) * 12 + sample.values(month)) * 31 + sample.values(day)
            finer, times = finer_parts(sample, days, free[at + 3 :])
            named = sum(map(_is_called, date, PARTS))
            varying = sum(_distinct(sample.values(name)) > 1 for name in (*date, *finer))
            if named == 3 or (runs_one_way(times, 0.1) and varying >= 2 - is_full):
                # Of several orders, that is right in which days step, and not months or years.
                found.append((-named // 3, np.nanmax(days) - np.nanmin(days), -named, (*date, *finer)))
        if found:
            return min(found)[-1]
    return ()


def finer_parts(sample: Sample, days: np.ndarray, following: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The first of the `following` columns, if they count the hour, minute and second within some `days`.

    Also gives a number for each row, which rises with the time that they all make.
    """
    count, times, taken = 0, days, days
    for place, (name, part) in enumerate(zip(following, PARTS[3:], strict=False), 1):
        if not _holds(sample, name, *_RANGES[part], whole=part != "second"):
            break
        values = sample.values(name)
        coarse, times = times, times * 100 + values
        # Machines are numbered within a day too, but seldom up to half of an hour's range.
        is_wide = np.nanmax(values) - np.nanmin(values) >= _RANGES[part][1] / 2
        counts = runs_one_way(times, 0.1) and _distinct(times) > _distinct(coarse)
        if _is_called(name, part) or (
            counts and (is_wide or (_distinct(coarse) == 1 < _distinct(values) - 1))
        ):
            count, taken = place, times
    return list(following[:count]), taken


def other_parts(
    sample: Sample, free: Sequence[str], local: np.ndarray | None, timed: Sequence[str]
) -> list[str]:
    """The `free` columns that repeat a part of the `local` times, or go on from a `timed` column."""
    of_clock = [] if local is None else _parts_of(local)
    before = dict(zip(sample.reader.names[1:], sample.reader.names, strict=False))
    found: list[str] = []
    for name in (name for name in free if _holds(sample, name, 0, 2400)):
        values, above = sample.values(name), before.get(name, "")
        steady = runs_one_way(values, 1 / 3, 0)
        is_named = steady and fold(name) in _RANGES and _holds(sample, name, *_RANGES[fold(name)])
        # Loggers write the year, the day of the year and 2359; or milliseconds beside the time.
        is_ordinal = above in found and _is_called(above, "year") and steady and _holds(sample, name, 1, 366)
        is_hhmm = above in found and _is_called(before.get(above, ""), "year") and runs_one_way(values, 1 / 3)
        is_milli = above in (*timed, *found) and re.fullmatch("ms|msec|milli.*", fold(name))
        if is_named or is_ordinal or is_hhmm or is_milli or any(_repeats(values, *part) for part in of_clock):
            found.append(name)
    return found


def _parts_of(local: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Each part that a table may hold beside its times, and how many values that part has."""

    def counted(unit: str, within: str) -> np.ndarray:
        return (local.astype(f"M8[{unit}]") - local.astype(f"M8[{within}]")) / np.ones(1, f"m8[{unit}]")

    days, hours, minutes = counted("D", "Y"), counted("h", "D"), counted("m", "h")
    years = np.where(np.isnat(local), np.nan, local.astype("M8[Y]").view(np.int64) + 1970)
    return [
        *((years, 9999), (counted("M", "Y") + 1, 12), (counted("D", "M") + 1, 31), (days + 1, 366)),
        *((counted("D", "W"), 7), (hours, 24), (minutes, 60), (hours * 100 + minutes, 2400)),
        *((counted("s", "m"), 60), (counted("ms", "s"), 1000)),
    ]


def _repeats(values: np.ndarray, part: np.ndarray, size: int) -> bool:
    """Hours may be those of another zone, and weekdays may count from any day."""
    known = ~np.isnan(values + part)
    values, part = values[known], part[known]
    if not len(values) or values.max() > size:
        return False
    shifts = (values - part) % size
    shift = shifts[0] if size in (7, 24) else 0
    return bool(
        (shifts == shift).mean() > 0.98 and _distinct(part) >= (1 if size == 9999 else 4 if shift else 3)
    )


def _holds(sample: Sample, name: str, low: int, high: int, whole: bool = True) -> bool:
    """Whether a column has numbers in a range, but for a garbled few. The first rows give a quick no."""

    def fits(values: np.ndarray) -> bool:
        values = values[np.isfinite(values)]
        return bool(
            len(values) and ((values >= low) & (values <= high) & ~(whole & (values % 1 > 0))).mean() > 0.98
        )

    return fits(sample.values(name, first=True)) and fits(sample.values(name))


def _distinct(values: np.ndarray) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _is_called(name: str, part: str) -> bool:
    """Whether a name is the part's, or short for it as min, mn and mm are for minute."""
    short = part[0] + "+" + "".join(f"{letter}?" for letter in part[1:])
    return bool(re.fullmatch(short, fold(name).strip("#").removesuffix("_2")))
