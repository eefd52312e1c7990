"""Telling sensors from text and row counters. Values decide."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.cells.arrays import Column, flat, is_quantity, matches, to_numpy, trimmed
from gpu_iforest.tables.cells.numbers import NUMBER, NumberFormat
from gpu_iforest.tables.names import fold, placeholder_name


class Role(StrEnum):
    """What a column is; only the first is scored."""

    FEATURE = "feature"
    TIME = "time"
    CALENDAR = "part of a date"
    TEXT = "text"
    COUNTER = "row counter"
    INDEX = "index"
    EMPTY = "empty"
    RESULT = "earlier result"
    ANSWER = "known anomalies"
    GROUP = "group"
    PARTITION = "partition folder"
    LABEL = "label"
    EXCLUDED = "excluded"
    UNUSED = "not chosen"


_RESULT = r"(?:input_)*(?:anomaly_score|is_anomaly|source_row|top_share_\d+)"
_BESIDE_RESULTS = r"(?:input_)*(?:severity|top_(?:sensor|view)_\d+)"
_ANSWER = r"(?:is_?)?(?:anomaly|outlier|changepoint)|label|is_fault"
"""Names of columns of known anomalies. Their values look just like a trip signal's."""

_DECORATED = (
    rf"[<>~(]? ?[$€£]? ?(?:{NUMBER})(?:[-)*%]| ?°\w?| [^\d ]{{1,6}}\d?)?"
    r"|[-+]?\d+[.,]\d+(?:[a-z/]{1,5}|d[-+]\d+)"
)
"""A number with a unit or a mark, such as <0.5. A column of these is a sensor with bad cells, not text."""

_COUNTER_STEPS = 30


Order = tuple[np.ndarray, np.ndarray]
"""Some of a sample's rows, group after group and oldest first; and the group of each."""


@dataclass(frozen=True)
class Profile:
    """What a sample of a column shows. Those of several inputs add up.

    words, readings  the cells of a column of text, and of one of numbers
    steps            changes from one reading to the next
    by_ones, strays  those that count by one, up or down; and by none or two, as a meter may
    runs             each machine's consecutive readings, oldest first
    """

    words: int = 0
    readings: int = 0
    steps: int = 0
    by_ones: int = 0
    strays: int = 0
    runs: tuple[np.ndarray, ...] = ()

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def role(self, name: str, scored: bool) -> Role:
        """`scored` is whether the table has a score. Elsewhere, severity may be a sensor."""
        if re.fullmatch(_RESULT, fold(name)) or (scored and re.fullmatch(_BESIDE_RESULTS, fold(name))):
            return Role.RESULT
        if self.is_text or self.is_empty:
            return Role.TEXT if self.is_text else Role.EMPTY
        if re.fullmatch(_ANSWER, fold(name)) and np.isin(self._values, (-1, 0, 1)).all():
            return Role.ANSWER
        enough = self.steps >= (3 if self._values.min(initial=2) in (0, 1) else _COUNTER_STEPS)
        counts = self.by_ones > 0.9 * self.steps and self.strays <= 0.01 * self.steps
        return Role.COUNTER if enough and counts else Role.FEATURE

    @cached_property
    def _values(self) -> np.ndarray:
        return np.concatenate([[], *self.runs])

    @property
    def is_empty(self) -> bool:
        return not self.words and not self.readings

    @property
    def is_text(self) -> bool:
        return self.words > self.readings and not self.wanders

    @cached_property
    def wanders(self) -> bool:
        """Whether it clearly goes both up and down, so that no other input needs sampling."""
        steps = np.diff(self._values)
        falls = (steps < 0).sum() - len(self.runs)
        return bool(falls >= max(5, (steps > 0).sum() / 20) and self.by_ones <= self.steps / 2)


def profile_of(column: Column, numbers: NumberFormat, order: Order | None = None) -> Profile:
    """What a sample of a column's cells shows."""
    cells, unit = flat(column), None
    if cells.type == pa.string():
        written = (cells := numbers.present(cells)).drop_null()
        unread = np.isnan(numbers.sampled(written[:200]))
        unit = numbers.unit_of(written) if unread.any() else None
        if not unit and 2 * unread.sum() >= len(unread) and _is_text(written):
            return Profile(words=len(written))
    elif not is_quantity(cells.type):
        return Profile(words=len(cells) - cells.null_count)
    values = numbers.sampled(cells, unit)
    if np.isnan(values).all():  # Cells that are all bad still make a sensor, and the job will name them.
        is_bad = cells.type == pa.string() and np.isnan(replace(numbers, missing=()).sampled(cells)).all()
        return Profile(readings=is_bad * (len(cells) - cells.null_count))
    rows, groups = order or (np.arange(len(values)), np.zeros(len(values), np.int8))
    known = np.isfinite(series := values[rows])
    series, follows = series[known], np.diff(groups[known]) == 0
    # Rows are counted up or down, through the file or within each group.
    ways = np.diff(values[np.isfinite(values)]), np.diff(series)[follows]
    steps = max((*ways, *(-way for way in ways)), key=lambda way: np.count_nonzero(way == 1))
    return Profile(
        readings=int((~np.isnan(values)).sum()),
        steps=len(steps),
        by_ones=int((steps == 1).sum()) if (series == np.rint(series)).all() else 0,
        strays=int(((steps == 0) | (steps == 2)).sum()),
        runs=tuple(np.split(series, np.flatnonzero(~follows) + 1)),
    )


def _is_text(cells: pa.Array) -> bool:
    if matches(cells[:200], r"\d{1,3}(?:\.\d{1,3}){3}").all():  # Network addresses, or no cell at all.
        return True
    numeric = matches(pc.utf8_normalize(cells, "NFKC"), _DECORATED)
    # A sensor that is mostly down has few distinct words and many distinct numbers.
    varied = matches(distinct := pc.unique(cells), NUMBER)
    enough = varied.sum() >= 10 or matches(distinct, r"[-+]?\d+[.,]\d+").sum() >= 3
    return bool(numeric.mean() < 0.5 and not (enough and (~varied).sum() <= 5))


def is_saved_index(name: str, column: Column, header: Sequence[str]) -> bool:
    """Whether a column holds the row labels that pandas and R save. Sorting leaves them in any order."""
    # Only the first of several blank names would be taken for an index.
    is_blank = name == placeholder_name(0) and [not each.strip() for each in header[:2]] == [True, False]
    unnamed = is_blank or re.fullmatch(r"Unnamed: 0(?:\.\d+)*", name)
    if not (unnamed or name in ("index", "level_0")):  # as reset_index() calls them
        return bool(re.fullmatch(r"__index_level_\d+__", name))
    cells = trimmed(column).drop_null()
    if not len(cells) or not matches(cells, r"\d+").all():
        return False
    values = np.unique(to_numpy(cells))
    if not unnamed:  # An index that has a name could be one of air quality, whose values repeat.
        return len(values) == len(cells) >= 30
    # Joined frames repeat their labels, but each counts from the start; a sensor keeps to its level.
    return 2 * len(values) >= len(cells) or (len(values) >= 30 and values[0] <= values[-1] / 10)
