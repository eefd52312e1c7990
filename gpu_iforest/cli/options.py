"""The options that commands share. Those of `gpu_iforest.options` are made from their declarations there."""

from collections.abc import Callable, Collection
from dataclasses import fields
from functools import reduce
from typing import Any

import click

from gpu_iforest.cli.console import console
from gpu_iforest.options import FLAGS, FitOptions, ReadOptions, as_flag

Decorator = Callable[[Any], Any]
COUNT, PATH = click.IntRange(min=1), click.Path(readable=False, allow_dash=True)


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, listed in the order given."""
    return lambda command: reduce(lambda decorated, each: each(decorated), reversed(decorators), command)


def option(flag: str, takes: str | tuple[str, ...] | None, text: str, **how: Any) -> Decorator:
    """An option that shows its default. `takes` is as in `Flag`."""
    if isinstance(takes, tuple):
        how["type"] = click.Choice(takes)
    else:
        how |= {"metavar": takes} if takes else {"is_flag": True}
    text += " Repeatable." * how.get("multiple", False)
    return click.option(*flag.split(), help=text, show_default="default" in how, **how)


def declared(*names: str, **changes: Any) -> Decorator:
    """The options of these names."""
    return together(*(_declared(name, changes) for name in names))


def all_of(record: Any, but: Collection[str] = ()) -> Decorator:
    return declared(*(each.name for each in fields(record) if each.name not in but))


def _declared(name: str, changes: dict[str, Any]) -> Decorator:
    flag = FLAGS[name]
    how: dict[str, Any] = {"multiple": flag.default == () or name == "by"}
    if flag.takes in ("FILE", "OUT"):
        how["type"] = click.Path(exists=how["multiple"], readable=False, allow_dash=True)
    elif flag.takes:
        how["type"] = _TYPES.get(name, flag.kind) if flag.least is None else click.IntRange(min=flag.least)
    if flag.takes and flag.default not in (None, ()):
        how["default"] = flag.default
    return option("-o " * (name == "output") + as_flag(name), flag.takes, flag.help, **how | changes)


def _share(text: str) -> float | str:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither auto nor a share such as 0.01 or 1%") from None


def _level(text: str) -> int | str:
    if (word := text.strip().lower()) != "auto" and not word.isdecimal():
        raise click.BadParameter(f"{text!r} is neither auto nor a whole number from 0")
    return word if word == "auto" else int(word)


_TYPES = {"contamination": _share, "extension_level": _level}
_OF_CONSOLE = {"expose_value": False, "callback": console.switch}

as_json = option("--json as_json", None, "Print the summary as JSON.", **_OF_CONSOLE)
quiet = option("-q --quiet", None, "Print only findings, warnings and errors.", **_OF_CONSOLE)
paging = option(
    "--fail-on-anomaly", None, "Exit with 3 when a sensor's trouble pages, or with 4 when blindness does."
)
fitting = together(all_of(FitOptions), declared("context", "steer"))
printing = together(as_json, quiet)
common = together(printing, all_of(ReadOptions, but=("context", "steer")))
