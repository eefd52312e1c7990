"""Every flag, declared once. The command line and `Monitor` take their parameters from these records.

Nothing here imports NumPy, so that --help is instant.
"""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

from gpu_iforest.errors import InputError
from gpu_iforest.methods import METHOD_NAMES

# Spelled out because the library's lists can't be read without importing NumPy. A test compares them.
DICTIONARIES = ("fourier", "wavelet", "brownian")
DIRECTIONS = ("any", "top", "random", "mixed")
BACKENDS = ("auto", "cuda", "cpu", "numpy")

_NUMBERS = r"[-+]?\d[\d.e+-]*(?: *[,;] *| +)[-+]?\d[\d.e+,; -]*"
_ONE_NUMBER = r"[-+]?(?:\d+,\d+(?:e[-+]?\d+)?|\d{1,3}(?:[. ,]\d{3})+[.,]\d\d?|[1-9](?:[ ,]\d{3})+)"
_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}


class Flag(NamedTuple):
    """`takes` names its value, or lists the choices; a switch takes nothing. A count is at least `least`.

    `kind` is what its field's type says: str, int or float, or None where there is no one kind.
    """

    default: Any
    takes: str | tuple[str, ...] | None
    help: str
    least: int | None
    kind: type | None

    @classmethod
    def of(cls, declared: Field[Any]) -> "Flag":
        kind = next((each for each in (str, int, float) if declared.type in (each, each | None)), None)
        return cls(declared.default, **declared.metadata, kind=kind)

    def checked(self, name: str, value: Any) -> Any:
        """A value from Python, as the command line would have given it."""
        if hasattr(value, "columns"):  # Going through a frame would give its columns.
            raise InputError(f"{name} takes no frame: write it to a file, and name that")
        if isinstance(value, Mapping):  # And this would give its keys.
            raise InputError(f"{name} takes a value or a list, and no dict")
        several = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if self.default == ():
            return tuple(_written(item) for item in several if item is not None)
        if value is None:
            return self.default
        if self.kind is str:
            value = ",".join(map(_written, several)) if several else None
        if self.kind is float and not isinstance(value, Real):
            raise InputError(f"{name} takes a number, not {value!r}")
        if isinstance(self.takes, tuple) and value not in (self.default, *self.takes):
            raise InputError(f"{name} takes {' or '.join(map(repr, self.takes))}, not {value!r}")
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if self.least is not None and not (whole and value >= self.least):
            raise InputError(f"{name} must be a whole number of at least {self.least}; got {value!r}")
        return value


def flag(default: Any, takes: str | tuple[str, ...] | None, text: str, least: int | None = None) -> Any:
    """A field that is a flag. One whose default is a tuple can be repeated."""
    return field(default=default, metadata={"takes": takes, "help": text, "least": least})


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """A record of flags. From Python, a list repeats one, and numbers and times stand for their text."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not FLAGS[name].default and FLAGS[name].takes:
                object.__setattr__(self, name, FLAGS[name].checked(as_flag(name), value))
        for name in ("last", "settle", "remind"):
            if (interval := getattr(self, name, None)) and not interval.strip()[-1:].isalpha():
                raise InputError(f"--{name} needs a unit, as in 10min or 30d, and got {interval!r}")

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        """From those of some flags that are this record's."""
        return cls(**{each.name: flags[each.name] for each in fields(cls) if each.name in flags})

    def given(self) -> dict[str, Any]:
        """The flags that aren't at their defaults."""
        return {name: value for name, value in vars(self).items() if value != FLAGS[name].default}


def _written(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


@dataclass(frozen=True)
class ReadOptions(Options):
    """How to read an input. Each field is the flag of the same name; None or empty means "work it out"."""

    columns: tuple[str, ...] = flag((), "A,B", "The sensors, in place of every numeric column.")
    include: tuple[str, ...] = flag((), "COLUMN", "A column that is a sensor, such as a text status.")
    exclude: tuple[str, ...] = flag((), "COLUMN", "A column that is no sensor.")
    context: tuple[str, ...] = flag(
        (), "COLUMN", "A column, such as the weather or the time, that helps to predict but never alerts."
    )
    label: str | None = flag(
        None, "COLUMN", "The column in which 1 or true marks an anomaly. Those rows are not learnt."
    )
    anomaly_label: tuple[str, ...] = flag((), "VALUE", "A label that marks an anomaly.")
    normal_label: tuple[str, ...] = flag((), "VALUE", "A label that marks a normal row.")
    steer: bool = flag(
        False, None, "Have the rows that --label marks steer the forest towards faults like them."
    )
    by: str | None = flag(None, "COLUMN", "One forest for each machine or mode named in this column.")
    time: str | None = flag(
        None, "COLUMN", "The time column, or several such as DATE,TIME or YEAR,MONTH,DAY."
    )
    time_format: str | None = flag(
        None, "FORMAT", "A pattern such as '%Y%m%d %H', or what numbers count: days or seconds."
    )
    date_order: str | None = flag(
        None, ("dmy", "mdy", "ymd"), "The order of day, month and year in 01/02/03."
    )
    since: str | None = flag(None, "TIME", "Use rows at or after this time.")
    until: str | None = flag(None, "TIME", "Use rows before this time.")
    last: str | None = flag(
        None, "INTERVAL", "Use the rows within this time, such as 30d, of the latest one."
    )
    where: tuple[str, ...] = flag(
        (), "CONDITION", """Leave out the rows that fail this, such as "power > 0". "" is no condition."""
    )
    skip_periods: tuple[str, ...] = flag(
        (), "FILE", "Leave out the periods in this file: start, end and perhaps group."
    )
    settle: str | None = flag(
        None, "INTERVAL", "Also leave out the rows for this long, such as 10min, after those."
    )
    mute: tuple[str, ...] = flag(
        (),
        "SENSOR",
        "Silence a fitted model's sensor that is known to be broken; as SENSOR@GROUP, in one machine.",
    )
    pivot: str | None = flag(None, "TAG,VALUE", "Read long layout, as one row per time.")
    every: str | None = flag(
        None, "INTERVAL", "With --pivot, one row per interval such as 10s, of last values."
    )
    missing: tuple[str, ...] = flag((), "VALUE", "A number or word that means no reading.")
    bad_cells: str | None = flag(
        None, ("error", "missing"), "Stop at a cell that is no number (the default), or read it as missing."
    )
    separator: str | None = flag(None, "MARK", "One character, or comma, semicolon, tab, pipe or space.")
    decimal: str | None = flag(None, (".", ","), "The decimal mark.")
    encoding: str | None = flag(None, "NAME", "The text's encoding, such as utf-16 or cp1250.")
    sheet: str | None = flag(None, "NAME", "The sheet of a workbook, where several hold numbers.")
    header_line: int | None = flag(None, "N", "The line with the names, or 0 for none.")
    data_line: int | None = flag(None, "N", "The first line of readings.")

    def __post_init__(self) -> None:
        if re.fullmatch(r"[0.]+ *[a-z]*", _written(self.settle)):  # No time at all, in place of a model's.
            object.__setattr__(self, "settle", "")
        super().__post_init__()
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
class FitOptions(Options):
    """Which forest to grow. Each field is the flag of the same name."""

    method: str = flag(
        "auto",
        ("auto", *METHOD_NAMES),
        "The kind of forest; auto is temporal for enough rows in time order, and otherwise robust.",
    )
    trees: int = flag(100, "N", "Trees in the forest.", 1)
    samples: int | None = flag(None, "N", "Rows that each tree is grown on.  [default: 256]", 1)
    extension_level: int | str | None = flag(
        None, "N|auto", "With --method extended, cuts mix N + 1 columns.  [default: all of them]"
    )
    normals: str | None = flag(
        None,
        ("level", "node"),
        "With --method extended, a split direction for each level (the default) or node.",
    )
    directions: str | None = flag(
        None,
        DIRECTIONS,
        "With --method generalized, which principal components split a node.  [default: any]",
    )
    window: int | None = flag(
        None,
        "N",
        "Judge each row with the N - 1 before it; or, with --method streaming, forget rows after N more.",
        4,
    )
    dictionary: str | None = flag(
        None,
        DICTIONARIES,
        "With --method functional, the shapes that curves are compared with.  [default: fourier]",
    )
    alpha: float | None = flag(
        None, "A", "With --method functional, 0 for slopes to 1 for values.  [default: 0.5]"
    )
    networks: int | None = flag(None, "N", "With --method deep, the random networks.  [default: 50]", 1)
    contamination: float | str = flag(
        "auto", "SHARE", "The share of training rows to flag; auto aims at 0.1% false alarms on new rows."
    )
    seed: int = flag(0, "N", "The same seed gives the same result.", 0)


@dataclass(frozen=True)
class ScoreOptions(Options):
    """What to make of the scores. Each field is the flag of the same name."""

    output: str = flag(
        "-",
        "OUT",
        "A .csv or .parquet file, a folder ending in / for a file per input, or - for standard output.",
    )
    backend: str = flag("auto", BACKENDS, "Where rows are scored.")
    threshold: float | None = flag(None, "SCORE", "Alert above this score, not the model's own threshold.")
    keep_features: bool = flag(False, None, "Write the sensors' columns too.")
    only_anomalies: bool = flag(False, None, "Write only alerts, with their file and row.")
    top: int | None = flag(None, "K", "Write only the K highest scores, with their file and row.", 1)
    explain: int | None = flag(None, "K", "Add each alert's top K sensors, with their shares.", 1)
    events: str | None = flag(None, "FILE", "Write each event's times and top sensors.")
    report: str | None = flag(None, "FILE", "Write a page of charts, such as report.html.")
    min_run: int = flag(1, "N", "The fewest alerts that make an event.", 1)
    merge_gap: str = flag("10", "GAP", "The most rows, or a time such as 5min, between an event's alerts.")
    resume: bool = flag(
        False, None, "Skip inputs that were already scored with this model and these options."
    )
    severity: bool = flag(
        False, None, "Add each row's severity, in standard deviations from what was expected."
    )
    sensors: str | None = flag(None, "FILE", "Write each sensor's range now beside its reference.")
    state: str | None = flag(
        None,
        "FILE",
        "Go on from the runs before, which this file remembers, and score only the rows that are new.",
    )
    incidents: str | None = flag(None, "FILE", "Write every incident, the open ones included.")
    limit: tuple[str, ...] = flag(
        (), "CONDITION", 'Open an incident on any watched row that meets this, such as "tank_c > 90".'
    )
    remind: str | None = flag(
        None, "INTERVAL", "Page again for an open incident after this long, such as 1d."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output == self.events == "-":
            raise InputError("results and events can't share standard output; give -o or --events a file")
        for name in ("state", "sensors", "incidents"):
            if getattr(self, name) in ("", "-"):
                suffix = "npz" if name == "state" else "csv"
                raise InputError(f"--{name} names a file, such as {name}.{suffix}")
        if not (self.merge_gap.strip().isdecimal() or self.merge_gap.strip()[-1:].isalpha()):
            raise InputError(
                f"--merge-gap takes whole rows, or a time with a unit such as 5min, not {self.merge_gap!r}"
            )


@dataclass(frozen=True)
class Cluster(Options):
    """Where else to score. Each field is the flag of the same name, and one is given.

    `scheduler` may also be a Dask client.
    """

    scheduler: Any = flag(None, "ADDRESS", "Score on the Dask cluster with this scheduler.")
    workers: int | None = flag(None, "N", "Score in N processes on this machine.", 1)
    devices: str | None = flag(
        None, "LIST", "Score in one process for each GPU: all, or numbers such as 0,1."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.given()) != 1:
            raise InputError("give one of --scheduler, --workers and --devices")


FLAGS = {each.name: Flag.of(each) for record in Options.__subclasses__() for each in fields(record)}
