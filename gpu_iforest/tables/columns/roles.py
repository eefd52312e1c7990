"""Telling sensors from text and row counters. Values decide."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.cells.arrays import Column, flat, is_numeric, matches, to_numpy, trimmed
from gpu_iforest.tables.cells.numbers import NUMBER, NumberFormat
from gpu_iforest.tables.names import fold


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


def beside_results(roles: Mapping[str, Role]) -> dict[str, Role]:
    """The columns that are results too if the table has a score. Elsewhere, severity may be a sensor."""
    scored = "anomaly_score" in map(fold, roles)
    return {name: Role.RESULT for name in roles if scored and re.fullmatch(_BESIDE_RESULTS, fold(name))}


@dataclass(frozen=True)
class Profile:
    """Counts from a sample of a column. Those of several inputs add up.

    words, readings  the cells of a column of text, and of one of numbers
    graded           readings other than -1, 0 and 1
    steps            changes from one reading to the next
    by_ones, strays  those that count by one, up or down; and by none or two, as a meter may
    from_start       samples whose lowest reading is 0 or 1
    rises, falls     steps of the trend, which passes over lone blips
    runs             each machine's consecutive readings, oldest first
    """

    words: int = 0
    readings: int = 0
    graded: int = 0
    steps: int = 0
    by_ones: int = 0
    strays: int = 0
    from_start: int = 0
    rises: int = 0
    falls: int = 0
    runs: tuple[np.ndarray, ...] = ()

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(**{name: own + getattr(other, name) for name, own in vars(self).items()})

    def role(self, name: str) -> Role:
        if re.fullmatch(_RESULT, fold(name)):
            return Role.RESULT
        if self.is_text:
            return Role.TEXT
        if self.is_empty:
            return Role.EMPTY
        if not self.graded and re.fullmatch(_ANSWER, fold(name)):
            return Role.ANSWER
        enough = self.steps >= (3 if self.from_start else _COUNTER_STEPS)
        counts = self.by_ones > 0.9 * self.steps and self.strays <= 0.01 * self.steps
        return Role.COUNTER if enough and counts else Role.FEATURE

    @property
    def is_empty(self) -> bool:
        return not self.words and not self.readings

    @property
    def is_text(self) -> bool:
        return self.words > self.readings and not self.wanders

    @property
    def wanders(self) -> bool:
        """Whether it clearly goes both up and down, so that no other input needs sampling."""
        return self.falls >= max(5, self.rises / 20) and self.by_ones <= self.steps / 2


@dataclass(frozen=True)
class RowOrder:
    """How a sample's rows follow one another.

    groups     (rows,) numbers: a row follows the last of its own group, and -1 is in none
    backwards  whether the newest row comes first
    """

    groups: np.ndarray | None = None
    backwards: bool = False

    def series(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The finite values, group after group and oldest first, and the group of each."""
        if self.groups is None:
            at = np.flatnonzero(np.isfinite(values))
        else:
            at = np.flatnonzero(np.isfinite(values) & (self.groups >= 0))
            at = at[np.argsort(self.groups[at], kind="stable")]
        at = at[::-1] if self.backwards else at
        return values[at], np.zeros(len(at), np.int8) if self.groups is None else self.groups[at]


def profile_of(column: Column, numbers: NumberFormat, order: Callable[[], RowOrder]) -> Profile:
    """What a sample of a column's cells shows."""
    cells = flat(column)
    if pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.int8())
    if is_numeric(cells.type) or pa.types.is_decimal(cells.type):
        return _profile_of_numbers(numbers.sampled(cells), order())
    if cells.type != pa.string():
        return Profile(words=len(cells) - cells.null_count)
    cells = numbers.present(cells)
    written, unit = cells.drop_null(), ""
    if not len(written) or (
        not _are_plain_numbers(written[:200])
        and not (unit := numbers.unit_of(written) or "")
        and _is_text(written)
    ):
        return Profile(words=len(written))
    values = numbers.sampled(cells, unit)
    if np.isnan(values).all() and np.isnan(replace(numbers, missing=()).sampled(cells, unit)).all():
        return Profile(readings=len(written), graded=len(written))  # The job will name the bad cells.
    return _profile_of_numbers(values, order())


def _is_text(cells: pa.Array) -> bool:
    few = cells[:200]
    if matches(few, r"\d{1,3}(?:\.\d{1,3}){3}").all():  # Network addresses.
        return True
    if matches(few, f"{NUMBER}|true|false").mean() >= 0.5:
        return False
    numeric = matches(pc.utf8_normalize(cells, "NFKC"), _DECORATED)
    # A sensor that is mostly down has few distinct words and many distinct numbers.
    distinct = pc.unique(cells)
    varied = matches(distinct, NUMBER)
    enough = varied.sum() >= 10 or matches(distinct, r"[-+]?\d+[.,]\d+").sum() >= 3
    return bool(numeric.mean() < 0.5 and not (enough and (~varied).sum() <= 5))


def _are_plain_numbers(cells: pa.Array) -> bool:
    """A quick test that avoids patterns, which Arrow compiles anew for each column."""
    try:
        cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _profile_of_numbers(values: np.ndarray, order: RowOrder) -> Profile:
    read = values[~np.isnan(values)]
    series, groups = order.series(values)
    whole, follows = bool((series == np.rint(series)).all()), groups[1:] == groups[:-1]
    with np.errstate(over="ignore"):
        ways = np.diff(values[np.isfinite(values)]), np.diff(series)[follows]
    # Rows are counted up or down, through the file or within each group.
    steps = max((*ways, *(-way for way in ways)), key=lambda way: _count(way == 1))
    early, middle, late = series[:-2], series[1:-1], series[2:]
    trend = np.clip(middle, np.minimum(early, late), np.maximum(early, late))  # the median of three
    within = groups[3:] == groups[:-3]
    before, after = trend[:-1][within], trend[1:][within]
    return Profile(
        readings=len(read),
        graded=_count((read != 0) & (np.abs(read) != 1)),
        steps=len(steps),
        by_ones=whole * _count(steps == 1),
        strays=_count((steps == 0) | (steps == 2)),
        from_start=len(series) > 0 and series.min() in (0, 1),
        rises=_count(after > before),
        falls=_count(after < before),
        runs=tuple(np.split(series, np.flatnonzero(~follows) + 1)),
    )


def _count(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))


def saved_index(roles: Mapping[str, Role], sample: pa.Table, header: Sequence[str]) -> dict[str, Role]:
    """The row labels that pandas and R save with a frame. Sorting or sampling leaves them in any order."""
    found = []
    # Only the first of several blank names would be taken for an index.
    blank = next(iter(roles)) if [not name.strip() for name in header[:2]] == [True, False] else None
    for name in (name for name, role in roles.items() if role is Role.FEATURE):
        unnamed = name == blank or bool(re.fullmatch(r"Unnamed: 0(?:\.\d+)*", name))
        suspect = unnamed or name in ("index", "level_0")  # as reset_index() calls them
        if re.fullmatch(r"__index_level_\d+__", name) or (suspect and _are_labels(sample[name], unnamed)):
            found.append(name)
    return dict.fromkeys(found, Role.INDEX)


def _are_labels(column: Column, unnamed: bool) -> bool:
    cells = trimmed(column).drop_null()
    if not len(cells) or not matches(cells, r"\d+").all():
        return False
    values = np.unique(to_numpy(cells.cast(pa.float64())))
    if not unnamed:  # An index that has a name could be one of air quality, whose values repeat.
        return len(values) == len(cells) >= 30
    # Joined frames repeat their labels, but each counts from the start; a sensor keeps to its level.
    return 2 * len(values) >= len(cells) or (len(values) >= 30 and values[0] <= values[-1] / 10)
