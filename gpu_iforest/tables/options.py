"""What the user says about an input, and what a model remembers of it."""

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.features.states import States, indicator_names
from gpu_iforest.features.steps import Steps
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import placeholder_name

_CHOICES = {"decimal": (".", ","), "date_order": ("dmy", "mdy", "ymd"), "bad_cells": ("error", "missing")}
_NUMBERS = r"[-+]?\d[\d.e+-]*(?: *[,;] *| +)[-+]?\d[\d.e+,; -]*"
_ONE_NUMBER = r"[-+]?(?:\d+,\d+(?:e[-+]?\d+)?|\d{1,3}(?:[. ,]\d{3})+[.,]\d\d?|[1-9](?:[ ,]\d{3})+)"
_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. Each field is the flag of the same name; None or empty means "work it out"."""

    separator: str | None = None
    """One character, or comma, semicolon, tab, pipe or space (any run of spaces)."""
    decimal: str | None = None
    """The decimal mark, "." or ","; the other one may then group thousands."""
    encoding: str | None = None
    sheet: str | None = None
    """The sheet of a workbook."""
    header_line: int | None = None
    """The line that holds the names, from 1; 0 if there is none."""
    data_line: int | None = None
    """The first line of readings, from 1."""
    missing: tuple[str, ...] = ()
    """More numbers or words that mean "no reading"."""
    bad_cells: str | None = None
    """What a cell that isn't a number is: an "error" (the default) or "missing"."""
    columns: tuple[str, ...] = ()
    """The features. An entry that is no column's name is split at commas. Not used with a named schema."""
    exclude: tuple[str, ...] = ()
    """Columns that are not features, split like `columns`. Not used with a named schema."""
    include: tuple[str, ...] = ()
    """Columns that are features whatever they hold, split like `columns`. One of text holds states."""
    by: str | None = None
    """The column that names each row's group, or several as "A,B"; never a feature."""
    label: str | None = None
    """The column of known anomalies, which are not learnt; never a feature."""
    anomaly_label: tuple[str, ...] = ()
    """The labels that mark anomalies, where they are not 1, true or a word such as "fault"."""
    normal_label: tuple[str, ...] = ()
    """The labels that mark normal rows."""
    steer: bool = False
    """Whether the labelled rows steer a fit."""
    time: str | None = None
    """The time column, or several that make a time together: "DATE,TIME" or "YEAR,MONTH,DAY,HOUR"."""
    time_format: str | None = None
    """A strptime pattern such as "%Y%m%d %H", or what numbers count: "days" or "seconds"."""
    date_order: str | None = None
    """Whether 01/02/03 is "dmy", "mdy" or "ymd"."""
    since: str | None = None
    """Keep rows at or after this time."""
    until: str | None = None
    """Keep rows before this time."""
    last: str | None = None
    """Keep the rows within this interval, such as "30d", of the latest one."""
    where: tuple[str, ...] = ()
    """Conditions such as "power > 0". A row that fails one is neither learnt nor scored. "" is none."""
    skip_periods: tuple[str, ...] = ()
    """Files of periods whose rows are left out."""
    settle: str | None = None
    """An interval such as "10min", for which rows are still left out after others were."""
    context: tuple[str, ...] = ()
    """Columns that help to predict the sensors but never alert, split like `columns`."""
    mute: tuple[str, ...] = ()
    """A model's sensors that are not read, split like `columns`."""
    pivot: str | None = None
    """The "TAG,VALUE" columns of a file in long layout."""
    every: str | None = None
    """With `pivot`: one row per interval, such as "10s", with last values carried forward."""

    def __post_init__(self) -> None:
        for name in ("where", "skip_periods", "context", "mute"):
            given = getattr(self, name)
            given = [given] if isinstance(given, str | os.PathLike) else given
            object.__setattr__(self, name, tuple(map(os.fspath, given)))
        for text in filter(None, self.where):
            Condition.of(text)
        for flag, interval in (("--last", self.last), ("--settle", self.settle)):
            if interval and not interval.strip()[-1:].isalpha():
                raise InputError(f"{flag} needs a unit, as in 10min or 30d, and got {interval!r}")
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in (None, *allowed):
                flag, choices = name.replace("_", "-"), " or ".join(map(repr, allowed))
                raise InputError(f"--{flag} takes {choices}, not {getattr(self, name)!r}")
        if self.time_format not in (None, "days", "seconds") and "%" not in (self.time_format or ""):
            raise InputError(
                "--time-format takes days, seconds or a pattern such as '%d/%m/%Y %H:%M', "
                f"not {self.time_format!r}"
            )
        for value in self.missing:  # As a word that no cell holds, a list of numbers would do nothing.
            typed = value.strip().lower()
            if re.fullmatch(_NUMBERS, typed) and not re.fullmatch(_ONE_NUMBER, typed):
                raise InputError(f"--missing takes one value, not {value!r}; repeat the flag for each")
        mark = self.separator_mark
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise InputError(f"--separator takes one character, tab or space, not {self.separator!r}")
        if self.header_line is not None and self.header_line < 0:
            raise InputError("--header-line counts from 1; 0 means that there are no names")
        if self.data_line is not None and self.data_line <= (self.header_line or 0):
            raise InputError("--data-line counts from 1, and must come after --header-line")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown; try utf-8, utf-16 or cp1252") from None

    @property
    def leaves_out(self) -> bool:
        return bool(any(self.where) or self.skip_periods)

    @property
    def separator_mark(self) -> str | None:
        """The separator as a character."""
        return self.separator and _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)


@dataclass(frozen=True)
class Schema:
    """What a model remembers in order to read later files as it read the first.

    For a model fitted on an array, `Schema(names)` or `Schema.unnamed(n_features)` is enough.
    """

    features: tuple[str, ...]
    """The `sensors`, then the indicators of their `states`."""
    named: bool = True
    positions: tuple[int, ...] = ()
    """Where the sensors stood among the `width` columns, for matching without names."""
    width: int = 0
    missing: tuple[str, ...] = ()
    bad_cells: str | None = None
    by: str | None = None
    time: str | None = None
    pivot: str | None = None
    every: str | None = None
    decimal: str | None = None
    """Like `date_order`, this settles only what a later file leaves ambiguous."""
    date_order: str | None = None
    time_format: str | None = None
    units: tuple[str, ...] = ()
    """What each feature's cells had after the number, such as "kW" or nothing; empty if none had a unit."""
    steps: tuple[str, ...] = ()
    """The sensors that are meters, and are watched by their steps."""
    cycles: tuple[str, ...] = ()
    """Those of `steps` that kept starting again from zero."""
    paces: Mapping[str, float] = field(default_factory=dict)
    """The one step of each of `steps` that had no other, but for float32's rounding."""
    ranges: Mapping[str, list[float]] = field(default_factory=dict)
    """The lowest and highest reading of each of `steps`, and then its median step."""
    fastest: Mapping[str, float] = field(default_factory=dict)
    """The size that nine in ten rises of each of `steps` stayed within."""
    states: Mapping[str, list[str]] = field(default_factory=dict)
    """The known states of each sensor that holds text."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each other column of the first input is no sensor."""
    context: tuple[str, ...] = ()
    """Those of the `sensors` that only help to predict the others."""
    where: tuple[str, ...] = ()
    settle: str | None = None
    encoding: str | None = None
    """For a later file that has no byte-order mark and is not UTF-8."""
    step: float | None = None
    """The usual seconds from one time to the next, which show whether a later file counts in days."""

    @cached_property
    def sensors(self) -> tuple[str, ...]:
        """The features that are columns of an input."""
        return self.features[: self.state_features.sensors]

    @cached_property
    def state_features(self) -> States:
        return States(self.features, self.states)

    @cached_property
    def stepped_features(self) -> Steps:
        return Steps.named(self.features, self.steps, self.cycles, self.paces, self.ranges, self.fastest)

    def coded_columns(self) -> str:
        """For a message, the sensors that reach the forest as something other than their readings."""
        kinds = {"steps": self.steps, "states": self.states, "context": self.context}
        return " and ".join(f"the {kind} of {', '.join(names)}" for kind, names in kinds.items() if names)

    @classmethod
    def unnamed(cls, n_features: int) -> Self:
        """The schema of features that are matched by position."""
        return cls(tuple(placeholder_name(i) for i in range(n_features)), named=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`; a record of another shape is a `ModelFileError`."""
        try:
            given: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
            given.pop("restarts", None)  # Older models list the meters that may be reset. Now all may.
            schema = cls(**given)
            typed = all(_is_of(getattr(schema, name), kind) for name, kind in get_type_hints(cls).items())
            sound = typed and schema._is_consistent()
        except (TypeError, AttributeError, ValueError):
            sound = False
        if not sound:
            raise ModelFileError("the model's record of its columns is damaged; fit it again")
        return schema

    def _is_consistent(self) -> bool:
        flags = (*_CHOICES, "where", "settle", "encoding")
        ReadOptions(
            **{name: getattr(self, name) for name in flags}
        )  # It refuses what it could not have held.
        return (
            len(self.positions) in (0, len(self.sensors))
            and all(0 <= position < self.width for position in self.positions)
            and self.features == (*self.sensors, *indicator_names(self.states))
            and all(len(ends) == 3 and ends[0] <= ends[1] for ends in self.ranges.values())
            and {*self.cycles, *self.paces, *self.ranges, *self.fastest} <= {*self.steps}
            and {*self.steps, *self.states, *self.context} <= {*self.sensors}
        )

    def fill(self, options: ReadOptions) -> ReadOptions:
        """`options`, with the remembered ones wherever it is silent."""
        where = options.where or self.where
        settles = any(where) or (options.skip_periods and not where)
        return replace(
            options,
            where=where,
            settle=self.settle if options.settle is None and settles else options.settle,
            missing=tuple(dict.fromkeys(self.missing + options.missing)),
            bad_cells=options.bad_cells or self.bad_cells,
            by=options.by or self.by,
            pivot=options.pivot or self.pivot,
            every=options.every or self.every,
            columns=() if self.named else options.columns,
            exclude=() if self.named else options.exclude,
            include=(),
            context=(),
        )


def _is_of(value: Any, kind: Any) -> bool:
    """Whether a value is what an annotation says. A mapping's keys are text, as they come from JSON."""
    container = get_origin(kind)
    if container in (None, UnionType):
        return isinstance(value, kind)
    if container is Mapping:
        return isinstance(value, dict) and all(_is_of(item, get_args(kind)[1]) for item in value.values())
    return isinstance(value, container) and all(_is_of(item, get_args(kind)[0]) for item in value)
