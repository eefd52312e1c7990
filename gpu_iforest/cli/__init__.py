"""The `gpu-iforest` command. Commands import what they need when they run, so that --help is instant."""

import gc
import os
from typing import Any

import click

from gpu_iforest import __version__
from gpu_iforest.cli.console import console
from gpu_iforest.cli.exits import plain_failures
from gpu_iforest.cli.jobs import detect, fit, score
from gpu_iforest.cli.review import compare, evaluate, explain
from gpu_iforest.cli.stream import stream
from gpu_iforest.cli.tools import completion, export, info, parity, sample

COMMANDS = [sample, fit, score, detect, explain, stream, evaluate, compare, export, parity, info, completion]


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_failures():
            return super().invoke(ctx)


@click.group(cls=_Program, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpu-iforest")
def cli() -> None:
    """Find anomalies in sensor readings with isolation forests, on a GPU if there is one.

    To monitor a machine, fit a model on a healthy period and score later readings with it:

    \b
      gpu-iforest sample
      gpu-iforest fit healthy.csv -o model.npz
      gpu-iforest score model.npz faulty.csv -o scores.csv --events events.csv
    """


def main() -> None:
    """Run as a process of its own."""
    gc.set_threshold(100_000)  # Imports make many objects and no garbage.
    console.is_process = True
    try:
        cli(prog_name="gpu-iforest")
    except SystemExit as leaving:
        for act in console.last_acts:
            act()
        if console.last_acts and leaving.code:  # A kill while Python tidies up would lose the code of a page.
            os._exit(int(leaving.code))
        raise
    finally:
        gc.freeze()  # Spares the collection of everything at exit.
