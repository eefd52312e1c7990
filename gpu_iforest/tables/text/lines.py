"""Lines of text split into cells, and what kind of thing each cell is."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gpu_iforest.tables.cells.dates import TIME
from gpu_iforest.tables.cells.numbers import MISSING_WORDS, NUMBER, WITH_UNIT
from gpu_iforest.tables.text.records import ALIGNED, split_rows, tabbed

JUDGED_COLUMNS = 200
_NUMBER, _TIME = re.compile(f"{NUMBER}|true|false", re.IGNORECASE), re.compile(TIME, re.IGNORECASE)
_WITH_UNIT = re.compile(WITH_UNIT)
_MISSING = frozenset(word.lower() for word in MISSING_WORDS)


@lru_cache(maxsize=1 << 14)
def kind_of(cell: str) -> str:
    """N for a number, true or false; U for one with a unit; T a time; M missing; E empty; X other text."""
    if not (cell := cell.strip()).strip(",;"):
        return "E"
    if _NUMBER.fullmatch(cell):
        return "N"
    if cell.lower() in _MISSING:
        return "M"
    return "T" if _TIME.fullmatch(cell) else "U" if _WITH_UNIT.match(cell) else "X"


def kinds_of(cells: Iterable[str]) -> str:
    return "".join(map(kind_of, cells))


def count_values(kinds: str) -> int:
    return len(kinds) - kinds.count("X") - kinds.count("E")


@dataclass
class Line:
    """A record that is not empty, and its number from 1."""

    number: int
    cells: list[str]
    missing: Sequence[str] = ()
    """More words for no reading, in lower case."""
    with_units: Sequence[int] = ()
    """The columns whose readings end in a unit. Elsewhere 5V is a name."""

    @cached_property
    def kinds(self) -> str:
        """A letter for each of the first cells, with U turned into N or X."""
        kinds = list(map(kind_of, self.cells[:JUDGED_COLUMNS]))
        for i in (i for i, kind in enumerate(kinds) if kind in "UX"):
            is_missing = self.cells[i].strip().lower() in self.missing
            kinds[i] = "M" if is_missing else "N" if kinds[i] == "U" and i in self.with_units else "X"
        return "".join(kinds)

    def kinds_in(self, columns: Iterable[int]) -> str:
        return "".join(self.kinds[i : i + 1] or "E" for i in columns)


def lines_of(text: bytes, separator: str) -> list[Line]:
    rows = split_rows(tabbed(text, separator), ALIGNED.get(separator, separator))
    return [Line(before + 1, cells) for before, cells in rows if "".join(cells).strip(" \t,;")]
