"""The commands sample, export, parity, info and completion."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.exits import Exit
from gpu_iforest.cli.options import option
from gpu_iforest.errors import InputError
from gpu_iforest.options import BACKENDS, ReadOptions

_BACKENDS = click.Choice(BACKENDS[1:])
SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@option("--rows", "N", "Rows in each file.", type=click.IntRange(min=100), default=20_000)
@option("--format suffix", None, "The files' format.", type=click.Choice(["csv", "parquet"]), default="csv")
@option("--force", None, "Replace files of the same names.")
@options.declared("seed")
def sample(folder: Path, rows: int, suffix: str, force: bool, seed: int) -> None:
    """Write made-up pump readings to try the other commands on.

    FOLDER, by default the current one, gets healthy.csv and faulty.csv.
    """
    from gpu_iforest.sample import FAULTS, write_sample

    healthy, faulty = write_sample(folder, rows, seed, suffix, force)
    console.say(f"Wrote {rows:,} rows each to {healthy} and {faulty}. The faults are {', '.join(FAULTS)}.")


@click.command()
@options.model
@option("-o --output", "FILE", "The .onnx file to write.", required=True, type=click.Path(readable=False))
@option(
    "--dtype",
    None,
    "The type of the readings that it takes.",
    type=click.Choice(["float32", "float64"]),
    default="float32",
)
@options.quiet
def export(model: str, output: str, dtype: str) -> None:
    """Write a model as ONNX, to score where this program isn't.

    Its input is readings, of rows by features. Its outputs are anomaly_score and is_anomaly.
    """
    from gpu_iforest.detectors import Model
    from gpu_iforest.interchange import to_onnx
    from gpu_iforest.tasks.paths import refuse_overwriting, require_place

    refuse_overwriting([output], [], model)
    require_place(output)
    if Path(output).suffix.lower() != ".onnx":
        raise InputError(f"-o names the ONNX file, such as model.onnx; got {output}")
    loaded = Model.load(model)
    to_onnx(loaded, output, dtype)
    order = f", in this order: {', '.join(loaded.names)}" if loaded.names else ""
    console.say(f"Wrote {output}. It takes {dtype} rows of width {loaded.features}{order}.")


@click.command()
@options.model
@options.inputs
@options.option(
    "--require", None, "Fail if this backend can't run. Repeatable.", type=_BACKENDS, multiple=True
)
@options.as_json
@options.quiet
@options.reading
def parity(
    model: str, inputs: tuple[str, ...], require: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Check that the GPU and the CPU agree with NumPy on your rows.

    Path lengths and alerts must be identical, and scores within 1e-12. A difference exits with 3.
    """
    from gpu_iforest.tasks.parity import check_parity

    comparisons = check_parity(model, inputs, ReadOptions.of(flags), require, console)
    if as_json:
        console.answer_json({comparison.backend: asdict(comparison) for comparison in comparisons})
    else:
        console.answer(line for comparison in comparisons for line in comparison.lines())
    if any(comparison.differing for comparison in comparisons):
        sys.exit(Exit.FOUND)


@click.command()
@click.argument("model", required=False, type=click.Path(readable=False))
@options.as_json
def info(model: str | None, as_json: bool) -> None:
    """Show the backends and devices here, or what a model holds."""
    from gpu_iforest.tasks.info import fact_lines, machine_facts, model_facts

    facts = machine_facts() if model is None else model_facts(model)
    if as_json:
        console.answer_json(facts)
    else:
        console.answer(fact_lines(facts))


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script for Tab completion in your shell.

    \b
      eval "$(gpu-iforest completion bash)"    in ~/.bashrc, or zsh in ~/.zshrc
      gpu-iforest completion fish | source     in ~/.config/fish/config.fish
    """
    click.echo(
        SHELLS[shell](context.find_root().command, {}, "gpu-iforest", "_GPU_IFOREST_COMPLETE").source()
    )
