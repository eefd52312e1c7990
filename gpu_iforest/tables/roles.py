"""Telling sensors from times, text, row counters and running totals.

Values alone can't tell a meter from a short warm-up, so a name lowers or raises the evidence needed.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.tables.arrays import Column, codes, flat, mask, matches, to_numpy, trimmed
from gpu_iforest.tables.cells import NUMBER, NumberFormat
from gpu_iforest.tables.chunks import blank_sentinels, is_numeric
from gpu_iforest.tables.names import fold, words


class Role(StrEnum):
    """What a column is; only the first is scored."""

    FEATURE = "feature"
    TIME = "time"
    CALENDAR = "part of a date"
    TEXT = "text"
    IDENTIFIER = "identifier"
    COUNTER = "row counter"
    INDEX = "index"
    TOTAL = "running total"
    EMPTY = "empty"
    RESULT = "earlier result"
    GROUP = "group"
    LABEL = "label"
    EXCLUDED = "excluded"
    UNUSED = "not chosen"


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESULT = r"(?:input_)*(?:anomaly_score|is_anomaly|source_row|top_share_\d+)"
_COUNTER_WORDS = _set("id index idx row record rec recno no nr num number # seq sequence sample scan unnamed")
_COUNTER_NAMES = _set("n i step cycle frame tick line count counter")
_INDEX_NAMES = _set("index idx level_0 row row_number rowid")
_IDENTIFIER_WORDS = _set("id serial uid")
_TOTAL_WORDS = _set(
    "total totals totalizer totaliser cum cumul cumulative accumulated kwh mwh wh hours hrs runhours runtime "
    "uptime odometer mileage counter starts cycles lifetime fq fqi fiq fqt"
)
_TOTAL_STEMS = r"hours|hrs\b|stunden|z(?:ä|ae)hler|compteur|[kmg](?:w|va|var)h|totali[sz]"
_WEAK_TOTAL_WORDS = _set("tot sum energy meter count consumption production")
_SENSOR_WORDS = _set(
    "temp temperature temperatur thermocouple degc degf pressure press druck humidity rh level vibration vib "
    "speed rpm voltage volt volts current amps flow torque power position angle direction dir strain force "
    "ph fan load weight wear thickness dp co conductivity turbidity t ti tt te tc rtd pt pi pdt pdi li lt"
)
_RATE_WORDS = _set("flow power")
"""These never creep one way for long, and lend their names to totals."""

_DECORATED = (
    rf"[<>~(]? ?[$€£]? ?(?:{NUMBER})(?:[-)*%]| ?°\w?| [^\d ]{{1,6}}\d?)?"
    r"|[-+]?\d+[.,]\d+(?:[a-z/]{1,5}|d[-+]\d+)"
)
"""A reading with a unit or a mark. Such a column is a sensor to be mended, not text to pass over."""


def role_of(name: str, column: Column, numbers: NumberFormat, order: "RowOrder") -> Role:
    """The role of a column, from a sample of its cells."""
    if re.fullmatch(_RESULT, fold(name)):
        return Role.RESULT
    cells = flat(column)
    if pa.types.is_temporal(cells.type):
        return Role.TIME
    if is_numeric(cells.type) or pa.types.is_decimal(cells.type):
        values = to_numpy(cells)
    elif cells.type != pa.string():
        return Role.TEXT
    else:
        cells = numbers.present(cells)
        if role := _role_of_text(name, cells.drop_null()):
            return role
        values = to_numpy(replace(numbers, grouped=True).parse(cells)[0])
        if np.isnan(values).all():
            return Role.FEATURE
    blank_sentinels(values, numbers, cells.type)
    return _role_of_numbers(name, values, order) if not np.isnan(values).all() else Role.EMPTY


def _role_of_text(name: str, cells: pa.Array) -> Role | None:
    """None if the cells are numbers."""
    if not len(cells):
        return Role.EMPTY
    few = cells[:200]
    plain = _are_plain_numbers(few)
    if not plain and matches(few, r"\d{1,3}(?:\.\d{1,3}){3}").all():  # Network addresses.
        return Role.TEXT
    if not plain and matches(few, NUMBER).mean() < 0.5:
        numeric = matches(pc.utf8_normalize(cells, "NFKC"), _DECORATED)
        # However long a sensor is down, it says so in a few ways, while its readings vary.
        distinct = pc.unique(cells)
        varied = matches(distinct, NUMBER)
        enough = varied.sum() >= 10 or matches(distinct, r"[-+]?\d+[.,]\d+").sum() >= 3
        if numeric.mean() < 0.5 and not (enough and (~varied).sum() <= 5):
            return Role.TEXT
    digits = mask(pc.ascii_is_decimal(few)).all()
    if digits and matches(few, r"0\d+").any() and not words(name) & _SENSOR_WORDS:
        return Role.IDENTIFIER
    return None


def _are_plain_numbers(cells: pa.Array) -> bool:
    """Spares most columns of a wide table the patterns, which Arrow compiles at each use."""
    try:
        cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


class RowOrder:
    """How a sample's rows follow one another: within each group, and perhaps newest first."""

    def __init__(self, groups: Column | None = None, backwards: bool = False) -> None:
        self._groups = None if groups is None else codes(groups)[0]
        self._sign = -1 if backwards else 1

    def steps(self, values: np.ndarray) -> np.ndarray:
        """The changes from each finite value to the next in time."""
        known = np.isfinite(values)
        if self._groups is None or len(self._groups) != len(values):
            return self._sign * np.diff(values[known])
        groups = self._groups[known]
        order = np.argsort(groups, kind="stable")
        return self._sign * np.diff(values[known][order])[np.diff(groups[order]) == 0]


def _role_of_numbers(name: str, values: np.ndarray, order: RowOrder) -> Role:
    with np.errstate(over="ignore"):
        steps = order.steps(values)
    values = values[np.isfinite(values)]
    said, folded = words(name), fold(name)
    whole = bool((values == np.rint(values)).all())
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    one_way = min(rises, falls) <= 0.05 * max(rises, falls) and rises + falls >= min(max(len(steps), 1), 3)
    sensor = bool(said & (_SENSOR_WORDS - {"t"}))
    regular = (
        len(steps) > 1 and one_way and np.isclose(steps, np.median(steps), rtol=1e-3, atol=0).mean() > 0.9
    )
    if whole and len(steps) and not sensor:
        by_ones = max((steps == 1).mean(), (steps == -1).mean())
        named = bool(said & _COUNTER_WORDS) or folded in _COUNTER_NAMES
        from_start = len(steps) >= 3 and values.min() in (0, 1)
        if (named and (regular or by_ones > 0.6 or (one_way and len(steps) >= 30))) or (
            by_ones > 0.99 and (from_start or len(steps) >= 30)
        ):
            return Role.COUNTER
    if whole and said & _IDENTIFIER_WORDS and (not sensor or folded.endswith("id")):
        return Role.IDENTIFIER
    return Role.TOTAL if _is_total(name, values, steps) else Role.FEATURE


def _is_total(name: str, values: np.ndarray, steps: np.ndarray) -> bool:
    """A total may stand still for long, and may now and then be reset."""
    said, rises, falls = words(name), int((steps > 0).sum()), int((steps < 0).sum())
    if (said & _TOTAL_WORDS or re.search(_TOTAL_STEMS, fold(name))) and not said & {"per", "rate"}:
        standing = not said & _SENSOR_WORDS and bool(values.any())
        return falls <= max(0.05 * rises, rises >= 3) and (rises > 0 or standing)
    if said & _WEAK_TOTAL_WORDS:
        return rises >= 3 and falls <= 0.05 * rises
    if said & (_SENSOR_WORDS - _RATE_WORDS):
        return rises >= 1000 and not falls
    if len(values) < 50 or rises < 10:
        return False
    resets = int((steps < -np.median(values) / 2).sum()) if values.min() >= 0 else 0
    return falls - resets <= 0.005 * rises and resets <= max(1, 0.05 * rises)


def saved_index(roles: Mapping[str, Role], sample: pa.Table, header: Sequence[str]) -> dict[str, Role]:
    """The row labels that pandas and R save with a frame. Sorting or sampling leaves them in any order."""
    found = []
    # Only the first of several blank names would be taken for an index.
    blank = next(iter(roles)) if [not name.strip() for name in header[:2]] == [True, False] else None
    for name in (name for name, role in roles.items() if role is Role.FEATURE):
        unnamed = name == blank or bool(re.fullmatch(r"Unnamed: 0(?:\.\d+)*", name))
        suspect = unnamed or fold(name) in _INDEX_NAMES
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
