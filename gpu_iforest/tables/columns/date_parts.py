"""Columns that hold the year, month, day and so on, told by their values in any language.

They stand side by side and count like an odometer, or they repeat what the clock says. Where the values
leave it open, as when a part never changes, an English name or its abbreviation decides.
"""

import re
from collections.abc import Sequence

import numpy as np

from gpu_iforest.tables.cells.arrays import first_cells
from gpu_iforest.tables.names import fold
from gpu_iforest.tables.reader import Sample

_RANGES = {
    "year": (1900, 2200),
    "month": (1, 12),
    "day": (1, 31),
    "hour": (0, 24),
    "minute": (0, 59),
    "second": (0, 60),
}
PARTS = tuple(_RANGES)
_MILLI = re.compile("ms|msec|milli.*")


def find_parts(sample: Sample, free: Sequence[str]) -> tuple[str, ...]:
    """Those of the `free` columns that make a time together, from its year down."""
    named = [next((name for name in free if _is_called(name, part)), "") for part in PARTS[:3]]
    slow = {name for name in free if _is_slow(sample.values(name, first=True))}
    beside = [three for three in zip(free, free[1:], free[2:], strict=False) if slow.issuperset(three)]
    for date in [named] * all(named) + [d for a, b, c in beside for d in ([a, b, c], [c, b, a], [c, a, b])]:
        if not (sample.holds(date[2], 1, 31) and sample.holds(date[1], 1, 12)):
            continue
        if not (sample.holds(date[0], *_RANGES["year"]) or sample.holds(date[0], 0, 99)):
            continue
        year, month, day = map(sample.values, date)
        days = (year * 12 + month) * 31 + day
        finer, times = finer_parts(sample, days, free[max(map(free.index, date)) + 1 :])
        # Settings may be small whole numbers too, but they are round, and don't roll over as a calendar does.
        rolls = _rolls_over(month, days, 3) or (finer and _rolls_over(days, times))
        is_sorted = _changes(year) <= _changes(month) <= _changes(day) and runs_one_way(times, 0.1)
        if date is named or (is_sorted and (rolls or _is_year(sample, date[0]))):
            return (*date, *finer)
    return ()


def finer_parts(sample: Sample, days: np.ndarray, following: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The first of the `following` columns, if they count the hour, minute and second within some `days`.

    Also gives the time that they all make, in the last one's unit.
    """
    if following and (digits := packed_digits(sample, following[0])):
        packed = sample.values(following[0]) * 10 ** (6 - digits)
        times = ((days * 24 + packed // 10_000) * 60 + packed // 100 % 100) * 60 + packed % 100
        return ([following[0]], times) if _refines(days, times) else ([], days)
    count, times, taken = 0, days, days
    for place, (name, part) in enumerate(zip(following, PARTS[3:], strict=False), 1):
        if not sample.holds(name, *_RANGES[part], whole=part != "second"):
            break
        coarse, times = times, times * (24 if part == "hour" else 60) + (values := sample.values(name))
        # A short name is weaker: min may be a minimum, which wanders within a narrow band.
        is_like = _could_be_part(sample, name) or np.nanmax(values) - np.nanmin(values) > _RANGES[part][1] / 2
        if fold(name) == part or (_is_called(name, part) and is_like) or _refines(coarse, times):
            count, taken = place, times
    return list(following[:count]), taken


def _refines(coarse: np.ndarray, times: np.ndarray) -> bool:
    """Whether `times` run on within each of some `coarse` ones, and from one into the next."""
    counts = _rolls_over(coarse, times) if _changes(coarse) else _distinct(times) > 2
    return counts and runs_one_way(times, 0.1) and _changes(times) > _changes(coarse)


def packed_digits(sample: Sample, name: str) -> int:
    """4 or 6 if a column's numbers could be times of day such as 2359 or 235959, and otherwise 0."""
    if not sample.holds(name, 0, 240_000):
        return 0
    values, written = sample.values(name), filter(str.isdigit, first_cells(sample.head[name]))
    digits = max(map(len, [f"{np.nanquantile(values, 0.99):.0f}", *written]))
    is_real = ((values % 100 >= 60) | (values % 10_000 >= 6000)).mean() <= 0.02
    return digits + digits % 2 if 2 < digits <= 6 and is_real else 0


def other_parts(
    sample: Sample, free: Sequence[str], local: np.ndarray | None, timed: Sequence[str], parts: Sequence[str]
) -> list[str]:
    """The `parts`, and the `free` columns that are parts of the `local` times or of a time with no date."""
    before = dict(zip(sample.reader.names[1:], sample.reader.names, strict=False))
    small, found = [name for name in free if _could_be_part(sample, name)], list(parts)
    of_clock = _parts_of(local) if small and local is not None else {}
    for name in small:
        values, left, called = sample.values(name), before.get(name, ""), fold(name)
        if left in (*timed, *found) and _MILLI.fullmatch(called):
            is_part = True
        elif of_clock:
            is_part = any(
                _repeats(values, *of_clock[part], called == part, left in found) for part in of_clock
            )
        elif left in small and _counts_within(sample, values, left):
            is_part, found = True, [*found, left]
        else:
            is_packed = left in found and packed_digits(sample, name) and _changes(values)
            is_named = called in PARTS and sample.holds(name, *_RANGES[called])
            is_telling = is_packed or (is_named and (left in found or values.any()))
            is_part = bool(is_telling) and runs_one_way(values, 1 / 3, 0)
        found += [name] if is_part else []
    lefts = {before.get(name, "") for name in found} & {*small}
    return found + [name for name in lefts if any(_is_called(name, part) for part in PARTS[:5])]


def _is_year(sample: Sample, name: str) -> bool:
    """A setting may be 2000 too, but it is round."""
    return bool(sample.holds(name, *_RANGES["year"]) and np.nanmax(sample.values(name)) % 50)


def _could_be_part(sample: Sample, name: str) -> bool:
    """One that is not slow goes up and down by a few fixed steps, as 0 and 30 minutes do."""
    first = sample.values(name, first=True)
    is_regular = _is_slow(first) or _distinct(np.diff(first)) < 5 or _MILLI.fullmatch(fold(name))
    return bool(is_regular) and sample.holds(name, 0, 2400)


def _parts_of(local: np.ndarray) -> dict[str, tuple[np.ndarray, int]]:
    """Each part that a table may hold beside its times, and its length where it may count from anywhere."""

    def counted(unit: str, within: str) -> np.ndarray:
        return (local.astype(f"M8[{unit}]") - local.astype(f"M8[{within}]")) / np.ones(1, f"m8[{unit}]")

    hours, minutes = counted("h", "D"), counted("m", "h")
    return {
        "year": (local.astype("M8[Y]").view(np.int64) + 1970 + 0 * hours, 0),
        "month": (counted("M", "Y") + 1, 0),
        "day": (counted("D", "M") + 1, 0),
        "doy": (counted("D", "Y") + 1, 0),
        "weekday": (counted("D", "W"), 7),
        "hour": (hours, 24),
        "minute": (minutes, 0),
        "hhmm": (hours * 100 + minutes, 0),
        "second": (counted("s", "m"), 0),
        "millisecond": (counted("ms", "s"), 0),
    }


def _repeats(values: np.ndarray, part: np.ndarray, cycle: int, is_named: bool, follows_part: bool) -> bool:
    """Whether a column says what a part of the clock does. One that stands still might do so by chance."""
    known = ~np.isnan(values + part)
    if not known.any() or (cycle and values[known].max() > cycle):
        return False
    shifts = (values - part)[known] % (cycle or np.inf)
    same = (shifts == (shifts[0] if cycle and (is_named or _distinct(part) > 3) else 0)).mean()
    if is_named:  # Its days may be those of another zone.
        return bool(same > 0.4 and (follows_part or values[known].any()))
    is_telling = _distinct(part) > 2 or values[known].min() > 1900 or (follows_part and values[known].all())
    return bool(same > 0.98 and is_telling)


def _counts_within(sample: Sample, fine: np.ndarray, name: str) -> bool:
    """Whether numbers count the months, days, hours or minutes within a column's."""
    coarse, top = sample.values(name), np.nanmax(fine)
    if _is_year(sample, name) or fold(name) == "year":
        return top <= 366 and runs_one_way(coarse * 366 + fine, 0, 1) and 1 in np.abs(np.diff(fine))
    times = (coarse * size + fine for size in (24, 31, 60) if size / 2 < top <= size)
    rolls = (_rolls_over(coarse, each) and runs_one_way(each, 0.1) for each in times)
    return _changes(fine) >= 10 and sample.holds(name, 0, 366) and any(rolls)


def _rolls_over(coarse: np.ndarray, times: np.ndarray, slack: int = 0) -> bool:
    """Whether `times` mostly take no more than their usual step, and some `slack`, where `coarse` ticks."""
    steps, ticks = np.abs(np.diff(times)), np.abs(np.diff(coarse)) == 1
    if not (ticks.any() and (steps > 0).any()):
        return False
    return bool(np.median(steps[ticks]) <= 1.5 * np.median(steps[steps > 0]) + slack)


def runs_one_way(values: np.ndarray, strays: float = 0.05, changes: int = 3) -> bool:
    """Whether numbers rise, or fall, but for a share of `strays`; and do so in a few `changes`, or in all."""
    steps = np.diff(values[np.isfinite(values)])
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    enough = rises + falls >= min(max(len(steps), 1), changes)
    return enough and min(rises, falls) <= strays * max(rises, falls)


def _is_slow(values: np.ndarray) -> bool:
    """Whether numbers seldom turn back, like the parts of a date. Most sensors fail this quick test."""
    return _changes(values) < 5 or runs_one_way(values, 0.6, 0)


def _changes(values: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(values[~np.isnan(values)])))


def _distinct(values: np.ndarray) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _is_called(name: str, part: str) -> bool:
    """Whether a name is the part's, or short for it as min, mn and mm are for minute."""
    short = part[0] + "+" + "".join(f"{letter}?" for letter in part[1:])
    return bool(re.fullmatch(short, fold(name).strip("#").removesuffix("_2")))
