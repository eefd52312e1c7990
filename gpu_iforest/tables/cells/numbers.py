"""Reading cells of text as numbers: missing values, decimal marks, thousands, units and bad cells.

`1.234` is a decimal unless the file has decimal commas. If nothing shows whether `1,234` is, the job asks.
More than four groups of three digits are a list, and so text.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.cells.arrays import (
    Column,
    codes,
    flat,
    is_quantity,
    mask,
    matches,
    shapes,
    texts,
    to_arrow,
    to_numpy,
)

UNIT = r"[%‰°℃℉µμΩΩa-zA-Z][%°²³·/^µμΩΩa-zA-Z]{0,7}(?:[23](?:/[a-zA-Z]{1,3})?)?"

_POWERS = {"n": -9, "µ": -6, "μ": -6, "u": -6, "m": -3, "c": -2, "h": 2, "": 0, "k": 3, "M": 6, "G": 9}
_SCALED = re.compile(
    rf"({'|'.join(_POWERS)})(Wh?|V|VA|var|Ah?|Pa|bar|Hz|Nm?|[gmslLJBΩΩ])(/[a-zA-Z]+[²³23]?)?"
)
MULTIPLIERS = ("k", "M", "G")
"""These suffixes are not units: 1.2k appears among plain numbers such as 950."""
FLAG = "yes or no"
"""The unit of a column of such words. Among other readings, "off" is no 0."""
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0", "on": "1", "off": "0"}


def ratio(unit: str, wanted: str) -> float | None:
    """How many of `wanted` make one `unit`, if the two are the same but for an SI prefix."""
    if unit == wanted:
        return 1.0
    given, target = _SCALED.fullmatch(unit), _SCALED.fullmatch(wanted)
    if not given or not target or given.groups()[1:] != target.groups()[1:]:
        return None
    return 10.0 ** (_POWERS[given[1]] - _POWERS[target[1]])


_MISSING = (
    "|NA|N/A|n.a.|NaN|-NaN|+NaN|NaN(ind)|-NaN(ind)|<NA>|NaT|Null|(null)|None|nil|Missing|\\N|?|.|-|--|---|----|–|—"
    "|#N/A|#NA|#NV|#DIV/0!|#VALUE!|#NUM!|#NULL!|#REF!|#NAME?|1.#IND|-1.#IND|1.#QNAN|-1.#QNAN"
    "|#WERT!|#ZAHL!|#BEZUG!|#VALEUR!|#NOMBRE!"
)
_STATUS_WORDS = (
    "Bad|Bad Input|Bad Data|Bad Value|Bad Quality|Bad Total|I/O Timeout|IO Timeout|Timeout|Comm Fail"
    "|Comm Failure|Comm Error|No Data|NoData|No Sample|No Result|No Value|Not Connect|Not Connected|Scan Off"
    "|Pt Created|Shutdown|Intf Shut|Configure|Calc Failed|Calc Off|Over Range|Under Range|Out of Serv"
    "|Out of Service|Arc Off-line|Unit Down|Equip Fail|Invalid Data|Offline|No Good Data"
    "|[-11059] No Good Data For Calculation|Unavailable|Unknown|Undefined"
)
MISSING_WORDS = tuple(f"{_MISSING}|{_STATUS_WORDS}".split("|"))
_BUOY_GAP = "MM"
"""Kept out of MISSING_WORDS, because in a header MM is a month or a unit."""

_GAPS = " '’\xa0\u202f"
_GAP = f"[{_GAPS}]"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_PLAIN = rf"[-+]?(?:(?:\d+\.?\d*|\.\d+){_EXPONENT}|inf|infinity)"
_THOUSANDS = "|".join(  # More than four groups are a list.
    rf"\d{{1,3}}(?:[{group}{_GAPS}]\d{{3}}){{1,3}}(?:[{decimal}]\d+)?" for group, decimal in (",.", ".,")
)
_DIGITS = rf"(?:\d+(?:\.\d*|,\d+)?|[.,]\d+){_EXPONENT}|{_THOUSANDS}"
NUMBER = rf"(?:[-+−] *)?(?:{_DIGITS}|inf|infinity|∞)"
"""A number in any convention. Python and Arrow read these patterns alike."""
WITH_UNIT = f"^(?P<number>(?:[-+−] *)?(?:{_DIGITS}|∞))[ \xa0\u202f]?(?P<unit>{UNIT})$"


def _grouped(group: str, decimal: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}}){{1,3}}(?:[{decimal}]\d*)?"


def _either_way(mark: str) -> str:
    """1,234 or 1.234."""
    return rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}"


@lru_cache(maxsize=16)
def spellings(missing: tuple[str, ...], all_words: bool = True) -> list[str]:
    """Exact spellings of a missing value: the user's, and all the usual ones or only the commonest."""
    usual = (word for word in (*MISSING_WORDS, _BUOY_GAP) if all_words or word in ("", "NA") or "NaN" in word)
    return sorted({form for word in (*usual, *missing) for form in (word, word.lower(), word.upper())})


@lru_cache(maxsize=16)
def _gaps(missing: tuple[str, ...]) -> pa.Array:
    return texts(map(str.strip, spellings(missing)))


def _other(mark: str) -> str:
    return "," if mark == "." else "."


@lru_cache(maxsize=1 << 12)
def _signs(cell: str) -> tuple[str, ...]:
    """What a cell shows: its decimal mark, that the other mark groups thousands, or that either may."""
    cell = cell.strip(' \t"')
    cell = found["number"] if (found := re.match(WITH_UNIT, cell)) else cell
    for mark in ".,":
        if re.fullmatch(_either_way(mark), cell):
            return (f"either{mark}",)
    for mark in ".,":
        if re.fullmatch(_grouped(f"[{_other(mark)}]", mark), cell):
            return mark, f"grouped{mark}"
        if re.fullmatch(rf"[-+−]? *(?:\d[\d{_GAPS}]*)?[{mark}]\d+{_EXPONENT}", cell):
            return (mark,)
    return ()


@dataclass(frozen=True)
class NumberFormat:
    """How an input writes its numbers."""

    decimal: str | None = None
    """None until a cell settles it, as in a file that starts with whole numbers."""
    grouped: bool = False
    """Whether the other mark groups thousands."""
    missing: tuple[str, ...] = ()
    strict: bool = True
    """Whether a bad cell is an error."""
    remembered: str | None = None
    """The decimal mark that the user gave for an earlier file."""
    units: Mapping[str, str] = field(default_factory=dict)
    """By column, the unit that its numbers are read in, where cells have one."""

    @cached_property
    def sentinels(self) -> list[float]:
        """The numbers that mean "no reading"."""
        spelled = [word.strip().replace(",", ".") for word in self.missing]
        return [float(word) for word in spelled if re.fullmatch(_PLAIN, word, re.IGNORECASE)]

    def blank_sentinels(self, values: np.ndarray, stored: pa.DataType) -> np.ndarray:
        """Set the values that mean "no reading" to NaN. A float32 column holds -999.9 only roughly."""
        for sentinel in self.sentinels:
            with np.errstate(over="ignore"):
                values[values == (np.float32(sentinel) if stored == pa.float32() else sentinel)] = np.nan
        return values

    def sampled(self, column: Column, unit: str | None = "") -> np.ndarray:
        """Any column as float64, for judging what it holds: whatever is no reading is NaN, and no error."""
        cells = flat(column)
        if cells.type == pa.string():
            cells = replace(self, grouped=True).parse(cells, unit or "")[0]
        elif not is_quantity(cells.type):
            return np.full(len(cells), np.nan)
        return self.blank_sentinels(to_numpy(cells), cells.type)

    def settled_by(self, columns: Sequence[Column]) -> "NumberFormat":
        """This format with the decimal mark that most of the cells show, if it had none."""
        strings = [] if self.decimal else [cells for cells in map(flat, columns) if cells.type == pa.string()]
        if not strings:
            return self
        places, found = shapes(pa.concat_arrays(strings), keep_zeros=True)
        votes: Counter[str] = Counter()
        for shape, count in zip(found, np.bincount(places, minlength=len(found)).tolist(), strict=False):
            votes.update(dict.fromkeys(_signs(shape) if "." in shape or "," in shape else (), count))
        if votes["."] or votes[","]:
            mark = "," if votes[","] > votes["."] else "."
            return replace(self, decimal=mark, grouped=votes[f"grouped{mark}"] > 0 or mark == self.remembered)
        if votes["either,"]:
            return replace(self, decimal=self.remembered, grouped=True) if self.remembered else self
        return replace(self, decimal=".") if votes["either."] else self

    def present(self, column: Column) -> pa.Array:
        """Text cells, trimmed, and null where they spell a missing value."""
        cells = pc.utf8_trim(pc.utf8_trim_whitespace(flat(column)), '"')
        return _blanked(cells, mask(pc.is_in(pc.utf8_lower(cells), _gaps(self.missing))))

    def unit_of(self, column: Column) -> str | None:
        """The commonest unit after a column's numbers, if most readings are in it or in its multiples.

        None if the column has no readings.
        """
        if not len(cells := self.present(column).drop_null()):
            return None
        cells = cells.filter(pc.invert(pc.is_in(cells, texts(["0", "0.0", "0,0"]))))
        with suppress(pa.ArrowInvalid):
            self._cast(cells[:200])
            return ""
        if matches(cells[:200], "yes|no|on|off").any() and matches(cells, "|".join(TRUTHS)).mean() > 0.99:
            return FLAG
        cells = cells[:200]
        counts = Counter(unit for unit in _parted(cells)[1].to_pylist() if unit and unit not in MULTIPLIERS)
        unit = max(counts, key=counts.__getitem__, default="")
        fitting = sum(count for other, count in counts.items() if ratio(other, unit))
        return unit if 2 * fitting > len(cells) else ""

    def parse(self, column: Column, unit: str = "") -> tuple[pa.Array, np.ndarray]:
        """Text cells as float64, null where missing or bad, and the positions of the bad ones.

        With a `unit`, a number may be followed by it or by a multiple of it, which is converted.
        """
        if unit == FLAG:
            return self.parse(_as_digits(self.present(column), TRUTHS))
        cells = flat(column)
        if unit:
            numbers, units = _parted(cells := self.present(cells))
            places, names = codes(units)
            factors = np.array([ratio(name or unit, unit) or np.nan for name in names])[places]
            # A number in another unit keeps it, and so is bad.
            values, bad = self.parse(pc.if_else(to_arrow(np.isnan(factors)), cells, numbers))
            written = self.blank_sentinels(to_numpy(values), values.type)  # A code is one in any unit.
            return to_arrow(written * factors, mask(values.is_null())), bad
        cells = _blanked(cells, mask(pc.is_in(cells, _gaps(self.missing))))
        with suppress(pa.ArrowInvalid):
            return self._cast(cells), np.empty(0, np.intp)
        with suppress(pa.ArrowInvalid):
            return self._cast(cells := self.present(cells)), np.empty(0, np.intp)
        cells = self._respelled(cells)
        good = matches(cells, _PLAIN)
        return _blanked(cells, ~good).cast(pa.float64()), np.flatnonzero(~good & mask(cells.is_valid()))

    def _cast(self, cells: pa.Array) -> pa.Array:
        return self._with_points(cells).cast(pa.float64())

    def _with_points(self, cells: pa.Array) -> pa.Array:
        if self.decimal != ",":
            return cells
        # A point left in a file of decimal commas must not pass for a decimal mark.
        return pc.replace_substring(pc.replace_substring(cells, ".", "!"), ",", ".")

    def _respelled(self, cells: pa.Array) -> pa.Array:
        """The cells in Python's spelling of numbers, where they are numbers in this format."""
        if not mask(pc.string_is_ascii(cells.drop_null())).all():
            cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
            cells = pc.replace_substring(cells, "∞", "inf")
        cells = pc.replace_substring_regex(cells, r"^([-+]) +", r"\1")  # Loggers pad after the sign.
        decimal = self.decimal or "."
        for group in (_GAP, f"[{_other(decimal)}]") if self.grouped else (_GAP,):
            if (found := matches(cells, _grouped(group, decimal))).any():
                cells = pc.if_else(to_arrow(found), pc.replace_substring_regex(cells, group, ""), cells)
        return self._with_points(_as_digits(cells, ("true", "false")))

    def first_error(self, column: Column, bad: np.ndarray, unit: str = "") -> tuple[int, str] | None:
        """The position of the first bad cell that must stop the job, and what to say about it."""
        if not len(bad):
            return None
        cells = pc.utf8_trim(flat(column).take(to_arrow(bad)), ' \t"')
        # Dropping these as bad cells would lose good readings, so they stop even a lenient job.
        numbers, units = _parted(cells)
        numbers, either_way = numbers if unit else cells, _either_way(_other(self.decimal or "."))
        doubtful = matches(numbers, either_way) & (not self.grouped)
        if not (self.strict or doubtful.any()):
            return None
        first = 0 if self.strict else int(doubtful.argmax())
        value = cells[first].as_py()
        shown = repr(value if len(value) <= 60 else value[:57] + "...")
        if doubtful[first]:
            advice = "could be a decimal or have a thousands separator; give the decimal mark with --decimal"
            return int(bad[first]), f"{shown} {advice}"
        if unit == FLAG:
            advice = "is not yes, no, on or off. Give --include to watch states, or --exclude"
        elif unit and not ratio(units[first].as_py() or unit, unit):
            advice = f"is not in {unit}, the column's unit. Convert it"
        elif re.fullmatch(NUMBER, numbers[first].as_py(), re.IGNORECASE):
            advice = f"doesn't fit the decimal mark {self.decimal or '.'!r}; give the mark with --decimal"
        else:
            advice = "is not a number. Add it to the gaps with --missing, drop the column with --exclude"
        return int(bad[first]), f"{shown} {advice}, or go on with --bad-cells missing"


def _parted(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell without its unit, and the unit or null."""
    numbers, units = pc.extract_regex(cells, WITH_UNIT).flatten()
    return pc.coalesce(numbers, cells), units


def _as_digits(cells: pa.Array, words: Collection[str]) -> pa.Array:
    """The cells with 1 or 0 for those of the `TRUTHS` that are among some `words`."""
    places = pc.index_in(pc.ascii_lower(cells), texts(words))
    return pc.coalesce(texts(TRUTHS[word] for word in words).take(places), cells)


def _blanked(cells: pa.Array, where: np.ndarray) -> pa.Array:
    return pc.if_else(to_arrow(where), pa.nulls(1, cells.type)[0], cells) if where.any() else cells
