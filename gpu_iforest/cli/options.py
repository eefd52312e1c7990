"""The options that commands share, and the library's records made from them.

A command takes `**flags` and passes them to `read_options`, `settings` or `score_options`, each of
which picks the flags that are its own.
"""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpu_iforest.cli.console import console
from gpu_iforest.errors import InputError
from gpu_iforest.methods import METHOD_NAMES

if TYPE_CHECKING:
    from gpu_iforest.detectors import Settings
    from gpu_iforest.jobs import Cluster, ScoreOptions
    from gpu_iforest.tables import ReadOptions

# Spelled out because the library's lists can't be read without importing NumPy. A test compares them.
DICTIONARIES = ("fourier", "wavelet", "brownian")
DIRECTIONS = ("any", "top", "random", "mixed")
BACKENDS = ("auto", "cuda", "cpu", "numpy")

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, listed in the order given."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def option(flag: str, metavar: str | None, text: str, **how: Any) -> Decorator:
    """An option that shows its default. One with neither a `metavar` nor a type is a switch."""
    if metavar is None and "type" not in how:
        how["is_flag"] = True
    return click.option(*flag.split(), metavar=metavar, help=text, show_default="default" in how, **how)


def _contamination(context: click.Context, parameter: click.Parameter, text: str) -> float | str:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither auto nor a share such as 0.01 or 1%") from None


def _level(context: click.Context, parameter: click.Parameter, text: str | None) -> int | str | None:
    if text is None or text.strip().lower() == "auto":
        return text and "auto"
    if not text.strip().isdecimal():
        raise click.BadParameter(f"{text!r} is neither auto nor a whole number from 0")
    return int(text)


def _model(context: click.Context, parameter: click.Parameter, path: str) -> str:
    """Name the commonest slip, which is a table in the model's place."""
    from gpu_iforest.forest.file import starts_like_model
    from gpu_iforest.tables.inputs import is_table_name

    file = Path(path)
    if file.is_dir() or (is_table_name(file) and file.is_file() and not starts_like_model(file)):
        raise InputError(f"{path} is not a gpu_iforest model; the first argument is the file that fit wrote")
    return path


def _joined(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> str | None:
    return ",".join(names) or None


def _quieten(context: click.Context, parameter: click.Parameter, quiet: bool) -> None:
    console.quiet = quiet


COUNT, FROM_ZERO = click.IntRange(min=1), click.IntRange(min=0)

inputs = click.argument(
    "inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(allow_dash=True, readable=False)
)
model = click.argument("model", type=click.Path(readable=False), callback=_model)
backend = option("--backend", None, "Where rows are scored.", type=click.Choice(BACKENDS), default="auto")
as_json = option("--json as_json", None, "Print the summary as JSON.")
quiet = option("-q --quiet", None, "Print only warnings and errors.", callback=_quieten, expose_value=False)
seed = option("--seed", "N", "The same seed gives the same result.", type=FROM_ZERO, default=0)
samples = option("--samples", "N", "Rows that each tree is grown on.  [default: 256]", type=COUNT)
contamination = option(
    "--contamination",
    "SHARE",
    "The share of training rows to flag; auto aims at 0.1% false alarms on new rows.",
    default="auto",
    callback=_contamination,
)

fitting = together(
    option(
        "--method",
        None,
        "The kind of forest; auto is temporal for enough rows in time order, and otherwise robust.",
        type=click.Choice(["auto", *METHOD_NAMES]),
        default="auto",
    ),
    option("--trees", "N", "Trees in the forest.", type=COUNT, default=100),
    samples,
    option(
        "--extension-level",
        "N|auto",
        "With --method extended, cuts mix N + 1 columns.  [default: all of them]",
        callback=_level,
    ),
    option(
        "--normals",
        None,
        "With --method extended, a split direction for each level (the default) or node.",
        type=click.Choice(["level", "node"]),
    ),
    option(
        "--directions",
        None,
        "With --method generalized, which principal components split a node.  [default: any]",
        type=click.Choice(DIRECTIONS),
    ),
    option("--steer", None, "Have the rows that --label marks steer the forest towards faults like them."),
    option(
        "--window",
        "N",
        "Judge each row with the N - 1 before it; or, with --method streaming, forget rows after N more.",
        type=click.IntRange(min=4),
    ),
    option(
        "--dictionary",
        None,
        "With --method functional, the shapes that curves are compared with.  [default: fourier]",
        type=click.Choice(DICTIONARIES),
    ),
    option(
        "--alpha", "A", "With --method functional, 0 for slopes to 1 for values.  [default: 0.5]", type=float
    ),
    option(
        "--networks n_networks", "N", "With --method deep, the random networks.  [default: 50]", type=COUNT
    ),
    option(
        "--context",
        "COLUMN",
        "A column, such as the weather, that helps to predict but never alerts. Repeatable.",
        multiple=True,
    ),
    contamination,
    seed,
)

reading = together(
    option("--columns", "A,B", "The sensors, in place of every numeric column.", multiple=True),
    option(
        "--include", "COLUMN", "A column that is a sensor, such as a text status. Repeatable.", multiple=True
    ),
    option("--exclude", "COLUMN", "A column that is no sensor. Repeatable.", multiple=True),
    option("--label", "COLUMN", "The column in which 1 or true marks an anomaly. Those rows are not learnt."),
    option("--anomaly-label", "VALUE", "A label that marks an anomaly. Repeatable.", multiple=True),
    option("--normal-label", "VALUE", "A label that marks a normal row. Repeatable.", multiple=True),
    option(
        "--by",
        "COLUMN",
        "One forest for each machine or mode named in this column. Repeatable.",
        multiple=True,
        callback=_joined,
    ),
    option("--time", "COLUMN", "The time column, or several such as DATE,TIME or YEAR,MONTH,DAY."),
    option(
        "--time-format", "FORMAT", "A pattern such as '%Y%m%d %H', or what numbers count: days or seconds."
    ),
    option("--since", "TIME", "Use rows at or after this time."),
    option("--until", "TIME", "Use rows before this time."),
    option("--last", "INTERVAL", "Use the rows within this time, such as 30d, of the latest one."),
    option(
        "--where",
        "CONDITION",
        'Leave out the rows that fail this, such as "power > 0". Repeatable.',
        multiple=True,
    ),
    option(
        "--skip-periods",
        "FILE",
        "Leave out the periods in this file: start, end and perhaps group. Repeatable.",
        type=click.Path(exists=True, dir_okay=False),
        multiple=True,
    ),
    option("--settle", "INTERVAL", "Also leave out the rows for this long, such as 10min, after those."),
    option(
        "--mute",
        "SENSOR",
        "Silence a fitted model's sensor that is known to be broken; as SENSOR@GROUP, in one machine."
        " Repeatable.",
        multiple=True,
    ),
    option(
        "--date-order",
        None,
        "The order of day, month and year in 01/02/03.",
        type=click.Choice(["dmy", "mdy", "ymd"]),
    ),
    option("--pivot", "TAG,VALUE", "Read long layout, as one row per time."),
    option("--every", "INTERVAL", "With --pivot, one row per interval such as 10s, of last values."),
    option("--missing", "VALUE", "A number or word that means no reading. Repeatable.", multiple=True),
    option(
        "--bad-cells",
        None,
        "Stop at a cell that is no number (the default), or read it as missing.",
        type=click.Choice(["error", "missing"]),
    ),
    option("--separator", "MARK", "One character, or comma, semicolon, tab, pipe or space."),
    option("--decimal", None, "The decimal mark.", type=click.Choice([".", ","])),
    option("--encoding", "NAME", "The text's encoding, such as utf-16 or cp1250."),
    option("--sheet", "NAME", "The sheet of a workbook, where several hold numbers."),
    option("--header-line", "N", "The line with the names, or 0 for none.", type=int),
    option("--data-line", "N", "The first line of readings.", type=int),
)

common = together(backend, as_json, quiet, reading)

results = together(
    option(
        "-o --output",
        "OUT",
        "A .csv or .parquet file, a folder ending in / for a file per input, or - for standard output.",
        type=click.Path(allow_dash=True, readable=False),
        default="-",
    ),
    option("--keep-features", None, "Write the sensors' columns too."),
    option("--only-anomalies", None, "Write only alerts, with their file and row."),
    option("--top", "K", "Write only the K highest scores, with their file and row.", type=COUNT),
    option("--explain", "K", "Add each alert's top K sensors, with their shares.", type=COUNT),
    option("--severity", None, "Add each row's severity, in standard deviations from what was expected."),
    option(
        "--sensors",
        "FILE",
        "Write each sensor's range now beside its reference.",
        type=click.Path(readable=False),
    ),
    option("--events", "FILE", "Write each event's times and top sensors.", type=click.Path(readable=False)),
    option(
        "--report", "FILE", "Write a page of charts, such as report.html.", type=click.Path(readable=False)
    ),
    option("--min-run", "N", "The fewest alerts that make an event.", type=COUNT, default=1),
    option(
        "--merge-gap",
        "GAP",
        "The most rows, or a time such as 5min, between an event's alerts.",
        default="10",
    ),
    option("--fail-on-anomaly", None, "Exit with 3 on what chance doesn't explain, or 4 on a dead sensor."),
)

spreading = together(
    option("--scheduler", "ADDRESS", "Score on the Dask cluster with this scheduler."),
    option("--workers", "N", "Score in N processes on this machine.", type=COUNT),
    option("--devices", "LIST", "Score in one process for each GPU: all, or numbers such as 0,1."),
)


def _own(record: Any, flags: dict[str, Any]) -> Any:
    return record(**{field.name: flags[field.name] for field in fields(record) if field.name in flags})


def read_options(flags: dict[str, Any]) -> "ReadOptions":
    from gpu_iforest.tables import ReadOptions

    return _own(ReadOptions, flags)


def score_options(flags: dict[str, Any]) -> "ScoreOptions":
    from gpu_iforest.jobs import ScoreOptions

    return _own(ScoreOptions, flags)


def cluster(flags: dict[str, Any]) -> "Cluster | None":
    from gpu_iforest.jobs import Cluster

    return _own(Cluster, flags) if any(flags[field.name] is not None for field in fields(Cluster)) else None


def settings(flags: dict[str, Any]) -> "Settings":
    from gpu_iforest.detectors import METHODS, Settings

    own = dict.fromkeys(name for kind in METHODS.values() for name in kind.options)
    windowed = flags["window"] is not None and flags["method"] in ("auto", "robust", "functional")
    return Settings(
        "window" if windowed else flags["method"],
        n_estimators=flags["trees"],
        max_samples=flags["samples"] or "auto",
        contamination=flags["contamination"],
        random_state=flags["seed"],
        options={name: flags[name] for name in own if flags.get(name) is not None},
    )
