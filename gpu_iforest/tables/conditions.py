"""The rows that flags pick: by a condition of --where, such as "power > 0", or by --since and --until."""

import operator
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.features.states import plain_state
from gpu_iforest.tables.cells.arrays import Column, codes, flat, matches, texts, to_arrow
from gpu_iforest.tables.cells.numbers import NUMBER, TRUTHS, UNIT, NumberFormat
from gpu_iforest.tables.cells.times import DAYS, PLAIN_NUMBER, Clock, Times
from gpu_iforest.tables.names import fold, group_name

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<>": operator.ne,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_MATCHES = (operator.eq, operator.ne)
_CONDITION = re.compile(
    rf"""\s*("[^"]+"|'[^']+'|[^<>=]+?)\s*({"|".join(_COMPARISONS)})\s*([^<>=\s][^<>=]*)"""
)


@dataclass(frozen=True)
class Condition:
    """A number is compared with readings, and a row with none fails. A word is matched in any case.

    A blank cell is unlike every word to --where, but breaks no --limit. `flag` says which this is.
    """

    column: str
    sign: str
    value: str
    flag: str

    @classmethod
    def of(cls, text: str, flag: str = "--where") -> Self:
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(
                f'{flag} takes a column, a comparison and a value, such as "power > 0", not {text!r}; '
                "repeat the flag for each condition"
            )
        condition = cls(_unquoted(match[1]), match[2], _unquoted(match[3]), flag)
        if condition.number is None and _COMPARISONS[condition.sign] not in _MATCHES:
            raise InputError(f"{flag} {text!r}: {condition.sign} needs a number, such as 1200 or 0.5")
        return condition

    @property
    def number(self) -> float | None:
        value = {"true": "1", "false": "0"}.get(fold(self.value), self.value)
        return float(value) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) else None

    def met_by_readings(self, readings: np.ndarray) -> np.ndarray:
        if (number := TRUTHS.get(fold(self.value), self.number)) is None:
            raise InputError(
                f"{self.flag} compares {self.column!r}, which holds numbers, with {self.value!r}"
            )
        with np.errstate(over="ignore"):  # As the readings' own type, so that 0.1 equals float32's 0.1.
            return _COMPARISONS[self.sign](readings, readings.dtype.type(number)) & ~np.isnan(readings)

    def met_by(self, column: Column, numbers: NumberFormat) -> tuple[np.ndarray, np.ndarray]:
        """Which cells of a column, as it is written, meet it; and their readings, NaN for words."""
        if self.number is not None and flat(column[:0]).type != pa.string():
            readings = numbers.sampled(column).astype(np.float32 if column.type == pa.float32() else float)
            return self.met_by_readings(readings), readings
        indices, written = codes(column)
        if self.number is None:
            met = _COMPARISONS[self.sign](np.array([*map(_word, written)], object), _word(self.value))
            if self.flag != "--where":
                met &= ~np.isin([*map(plain_state, written)], ["", *numbers.missing])
            return met[indices], np.full(len(indices), np.nan)
        numbers, unit = numbers.settled_by([cells := texts(written)]), numbers.units.get(self.column)
        readings = numbers.sampled(cells, unit := unit or numbers.unit_of(cells) or "")
        if _COMPARISONS[self.sign] not in _MATCHES:  # A word fails, but a number that is misread is an error.
            cells = cells.filter(to_arrow(np.isnan(readings)))
            unread = replace(numbers, grouped=True).parse(cells, unit)[1]
            unread = unread[matches(cells, f"{NUMBER}( {'?' * bool(unit)}{UNIT})?")[unread]]  # 3A is a word.
            if error := numbers.first_error(cells, unread, unit):
                raise InputError(f"column {self.column!r}, which {self.flag} needs: {error[1]}")
        return self.met_by_readings(readings)[indices], readings[indices]


class Period:
    """The rows from --since up to, but not including, --until."""

    def __init__(self, clock: Clock | None, since: str | None, until: str | None) -> None:
        if clock is None:
            raise InputError("no column holds times; name one with --time")
        given = {flag: text for flag, text in (("--since", since), ("--until", until)) if text}
        self._clock = clock.unitless() if all(map(PLAIN_NUMBER.fullmatch, given.values())) else clock
        self._limits = dict[str, Times]()
        for flag, text in given.items():
            with suppress(InputError):
                self._limits[flag] = clock.unitless().parse([text])
            if not (limit := self._limits.get(flag)) or np.isnat(limit.local[0]):
                raise InputError(f"{flag} takes a time such as '2024-01-31 22:00' or its date, not {text!r}")
            if clock.unread is not None and limit.local.astype("M8[s]") != limit.local.astype("M8[D]"):
                raise InputError(
                    f"{flag} has a time of day, but only the rows' dates could be read. Give a bare date, "
                    f"or --time '{','.join(clock.columns)},{clock.unread or 'TIME'}' with their --time-format"
                )
        first, last = map(self._limits.get, ("--since", "--until"))
        if first and last and first.dated == last.dated and first.instants >= last.instants:
            raise InputError(f"--since {since} is not before --until {until}")

    def holds(self, table: pa.Table, times: Times | None = None) -> np.ndarray:
        """Which rows lie in the period, given their `times` if known. A limit with no zone is local."""
        times = (self._clock.times(table) if times is None or self._clock.format == DAYS else times).sure()
        inside = ~np.isnat(times.local)
        for flag, limit in self._limits.items() if inside.any() else ():
            if limit.dated != times.dated:
                has = "dates, so give a date" if times.dated else "no dates, so give a value like its own"
                raise InputError(f"{flag}: column {self._clock.columns[0]} holds {has}, or its --time-format")
            if limit.utc is not None and times.utc is None:
                raise InputError(f"{flag} has a time zone but column {self._clock.columns[0]} has none")
            compared = times.local if limit.utc is None else times.instants
            inside &= compared >= limit.instants if flag == "--since" else compared < limit.instants
        return inside


def _word(cell: str) -> str:
    """On, yes, true and 1 are one word, and so are their opposites."""
    return TRUTHS.get(word := fold(group_name(cell)), word)


def _unquoted(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip())
