"""The options that commands share. Those of `gpu_iforest.options` are made from their declarations there."""

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from gpu_iforest.cli.console import console
from gpu_iforest.errors import InputError
from gpu_iforest.options import Cluster, FitOptions, ReadOptions, ScoreOptions, as_flag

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


def _quieten(context: click.Context, parameter: click.Parameter, quiet: bool) -> None:
    console.quiet = quiet


_FIELDS = {
    each.name: each for record in (ReadOptions, FitOptions, ScoreOptions, Cluster) for each in fields(record)
}
_CALLBACKS = {"contamination": _contamination, "extension_level": _level}


def declared(*names: str) -> Decorator:
    """The options of these names."""
    return together(*map(_declared, names))


def _declared(name: str) -> Decorator:
    default, flag = _FIELDS[name].default, _FIELDS[name].metadata["flag"]
    how: dict[str, Any] = {"multiple": default == () or flag.joins, "callback": _CALLBACKS.get(name)}
    if isinstance(flag.takes, tuple):
        how["type"] = click.Choice(flag.takes)
    elif flag.kind is os.PathLike:
        how["type"] = click.Path(exists=default == (), readable=False, allow_dash=True)
    elif flag.takes is not None:
        how["type"] = (flag.kind or str) if flag.least is None else click.IntRange(min=flag.least)
    if default not in (None, ()) and flag.takes is not None:
        how["default"] = default
    spelled, text = f"{flag.short or ''} {as_flag(name)}", flag.help + " Repeatable." * how["multiple"]
    return option(spelled, None if isinstance(flag.takes, tuple) else flag.takes, text, **how)


def all_of(record: Any, *but: str) -> Decorator:
    return declared(*(each.name for each in fields(record) if each.name not in but))


COUNT = click.IntRange(min=1)

inputs = click.argument(
    "inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(allow_dash=True, readable=False)
)
model = click.argument("model", type=click.Path(readable=False), callback=_model)
as_json = option("--json as_json", None, "Print the summary as JSON.")
quiet = option(
    "-q --quiet", None, "Print only findings, warnings and errors.", callback=_quieten, expose_value=False
)
paging = option(
    "--fail-on-anomaly", None, "Exit with 3 when a sensor's trouble pages, or with 4 when blindness does."
)
fitting = together(all_of(FitOptions), declared("context", "steer"))
reading = all_of(ReadOptions, "context", "steer")
common = together(declared("backend"), as_json, quiet, reading)
