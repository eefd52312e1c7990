"""The program and its commands. Each imports what it needs when it runs, so that --help is instant."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import get_completion_class

from gpu_iforest import __version__
from gpu_iforest.cli import options
from gpu_iforest.cli.console import STOPPING, Exit, console, handling, plain_failures
from gpu_iforest.cli.options import COUNT, PATH, all_of, declared, option
from gpu_iforest.errors import InputError
from gpu_iforest.methods import METHOD_NAMES
from gpu_iforest.options import BACKENDS, Cluster, FitOptions, ReadOptions, ScoreOptions


def _no_table(context: click.Context, parameter: click.Parameter, path: str) -> str:
    """Name the commonest slip, which is a table in the model's place."""
    from gpu_iforest.forest.record import starts_like_model
    from gpu_iforest.tables.formats import is_table_name

    file = Path(path)
    if file.is_dir() or (is_table_name(file) and file.is_file() and not starts_like_model(file)):
        raise InputError(f"{path} is not a gpu_iforest model; the first argument is the file that fit wrote")
    return path


inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
model_argument = click.argument("model", type=PATH, callback=_no_table)
model_and_inputs = options.together(model_argument, inputs_argument)


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_failures():
            return super().invoke(ctx)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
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
    try:
        cli(prog_name="gpu-iforest")
    except SystemExit as leaving:
        if console.has_told and leaving.code:  # A kill while Python tidies up would lose the code of a page.
            os._exit(int(leaving.code))
        raise
    finally:
        gc.freeze()  # Spares the collection of everything at exit.


@cli.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@option("--rows", "N", "Rows in each file.", type=click.IntRange(min=100), default=20_000)
@option("--format suffix", ("csv", "parquet"), "The files' format.", default="csv")
@option("--force", None, "Replace files of the same names.")
@declared("seed")
def sample(folder: Path, rows: int, suffix: str, force: bool, seed: int) -> None:
    """Write made-up pump readings to try the other commands on.

    FOLDER, by default the current one, gets healthy.csv and faulty.csv.
    """
    from gpu_iforest.sample import FAULTS, write_sample

    healthy, faulty = write_sample(folder, rows, seed, suffix, force)
    console.say(f"Wrote {rows:,} rows each to {healthy} and {faulty}. The faults are {', '.join(FAULTS)}.")


@cli.command()
@inputs_argument
@option("-o --output", "MODEL", "The model file to write.", required=True, type=PATH)
@option("--force", None, "Replace a model that was fitted on over ten times as many rows.")
@options.fitting
@declared("limit", "backend")
@options.common
def fit(inputs: tuple[str, ...], **flags: Any) -> None:
    """Learn what is normal from healthy readings.

    INPUT is a table (CSV, JSON Lines, .xlsx, Parquet, Arrow or .npy), a folder of them,
    or - for standard input.
    """
    from gpu_iforest.monitor import Monitor

    console.summary(Monitor(progress=console).fit(inputs, **flags).fitted)


@cli.command()
@model_and_inputs
@all_of(ScoreOptions)
@options.paging
@all_of(Cluster)
@options.common
def score(model: str, inputs: tuple[str, ...], fail_on_anomaly: bool, **flags: Any) -> None:
    """Score readings against a fitted model.

    MODEL is a file from fit. INPUT is a table, a folder of them, or - for standard input.
    Each row gets an anomaly_score from 0 to 1, higher for odder, and is_anomaly.
    """
    from gpu_iforest.monitor import Monitor

    _watch(Monitor.load(model, progress=console).score, inputs, fail_on_anomaly, flags)


@cli.command()
@inputs_argument
@all_of(ScoreOptions, but=("threshold", "resume", "state", "remind"))
@options.paging
@options.fitting
@options.common
def detect(inputs: tuple[str, ...], fail_on_anomaly: bool, **flags: Any) -> None:
    """Fit and score in one step, to rank rows against one another.

    INPUT is a table, a folder of them, or - for standard input.
    A fault that fills much of the input is learnt as normal. To monitor, use fit and then score.
    """
    from gpu_iforest.monitor import Monitor

    _watch(Monitor(progress=console).detect, inputs, fail_on_anomaly, flags)


def _watch(job: Callable[..., Any], inputs: tuple[str, ...], paging: bool, flags: dict[str, Any]) -> None:
    """Run a job, and tell of its findings first. A sensor's trouble is heard even if another input is bad."""
    stdout_taken = "-" in (flags["output"], flags["events"])
    with console.holding(silent=bool(paging or flags.get("state"))):
        summary = job(inputs, **flags).summary
        if not (console.as_json and stdout_taken):  # JSON on standard error tells of the findings alone.
            console.print(*summary.pages())
    console.summary(summary, stdout_taken)
    console.told()
    kinds = {finding.kind for finding in summary.new_findings if paging}
    if "anomaly" in kinds:
        sys.exit(Exit.FOUND)
    if (failed := summary.with_status("failed")) or kinds:
        sys.exit(Exit.FAILED if failed else Exit.BLIND)


@cli.command()
@model_and_inputs
@option("--row", "N", "The row, from 1, as in source_row and peak_row.", type=COUNT, required=True)
@options.common
def explain(model: str, inputs: tuple[str, ...], row: int, **flags: Any) -> None:
    """Show why one row scores as it does.

    Prints its readings beside their usual ranges, its top sensors and its shortest path.
    The row is in the last INPUT. Any others, such as the day before or the whole folder, give it its past.
    """
    from gpu_iforest.tasks.explain import explain_row

    console.result(explain_row(model, inputs, row, ReadOptions.of(flags), console))


@cli.command()
@option("--state", "FILE", "Resume from this file if it exists, and save to it on stopping.", type=PATH)
@option("--window", "N", "The rows after which the past is forgotten.", type=COUNT, default=4500)
@declared("trees", default=50)
@declared("samples", "contamination", "seed", "backend")
@option("--only-anomalies", None, "Write only alerts.")
@options.printing
@all_of(ReadOptions, but=("context", "steer", "sheet", "by", "pivot", "every", "since", "until", "last"))
def stream(**flags: Any) -> None:
    """Score a live feed, and keep learning from it.

    Each row of delimited text on standard input is written back with an anomaly_score and is_anomaly,
    judged by the rows before it. Both are empty during the warm-up.
    """
    from gpu_iforest.tables.text.feed import Feed
    from gpu_iforest.tasks.stream import StreamJob

    source_of, caught = click.get_current_context().get_parameter_source, []
    typed = {name: value for name, value in flags.items() if source_of(name) is not ParameterSource.DEFAULT}
    job = StreamJob(FitOptions.of(flags), ScoreOptions.of(flags), ReadOptions.of(flags), console)
    job.refuse_changes(typed)
    feed = Feed(sys.stdin.buffer)

    def stop_between_rows(number: int, frame: Any) -> None:
        caught.append(number)
        feed.stop()
        handlers.close()  # A second signal ends the run at once.

    with handling([signal.SIGINT, *STOPPING], stop_between_rows) as handlers:
        job.run(feed)
    console.summary(job.summary, stdout_taken=True)
    if caught:
        sys.exit(128 + caught[0])


@cli.command()
@model_and_inputs
@option("-k --top k", "K", "Judge the K highest scores.  [default: the number of anomalies]", type=COUNT)
@option("--miss-cost", "COST", "The cost of a missed row, to find the cheapest threshold.", type=float)
@option("--false-alarm-cost", "COST", "A false alarm's cost. If one is given, the other is 1.", type=float)
@option("--faults", "FILE", "Known faults as periods: start, end and perhaps group.", type=PATH)
@declared("threshold", "min_run", "merge_gap", "limit", "backend")
@options.common
def evaluate(model: str, inputs: tuple[str, ...], faults: str | None, **flags: Any) -> None:
    """Judge a model's scores and alerts against known anomalies.

    --label names their column, in which 1 or true marks an anomaly unless you say otherwise.
    Or --faults lists their periods. Figures are by row, and by fault, event and page.
    """
    if not (flags["label"] or faults):
        raise click.UsageError("Missing option '--label': the column of known anomalies, or give --faults.")
    from gpu_iforest.review.metrics import Goals
    from gpu_iforest.tasks.evaluate import evaluate_files

    reading, goals = ReadOptions.of(flags), Goals(flags["k"], flags["miss_cost"], flags["false_alarm_cost"])
    console.result(evaluate_files(model, inputs, reading, goals, ScoreOptions.of(flags), faults, console))


@cli.command()
@inputs_argument
@option("--method", METHOD_NAMES, "A kind to try.  [default: robust, extended and standard]", multiple=True)
@declared("trees")
@option("--samples", "N", "Rows for each tree.  [default: 256]", type=COUNT, multiple=True)
@option("--runs", "N", "Seeds, and reference samples, for each.", type=click.IntRange(min=2), default=5)
@option("-k --top k", "K", "Compare the K highest scores.  [default: 1% of rows, 5 to 100]", type=COUNT)
@declared("seed", "backend")
@options.common
def compare(inputs: tuple[str, ...], **flags: Any) -> None:
    """Show how stable each method's top alerts are.

    Each is fitted with several seeds and to several halves of the rows. With --label, its metrics are shown.
    """
    from gpu_iforest.review.stability import DEFAULT_METHODS, Trials
    from gpu_iforest.tasks.compare import compare_files

    how = [flags[name] for name in ("trees", "runs", "k", "seed", "backend")]
    trials = Trials(flags["method"] or DEFAULT_METHODS, flags["samples"] or ["auto"], *how)
    console.result(compare_files(inputs, ReadOptions.of(flags), trials, console))


@cli.command()
@model_argument
@option("-o --output", "FILE", "The .onnx file to write.", required=True, type=PATH)
@option("--dtype", ("float32", "float64"), "The type of the readings that it takes.", default="float32")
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


@cli.command()
@model_and_inputs
@option("--require", BACKENDS[1:], "Fail if this backend can't run.", multiple=True)
@options.common
def parity(model: str, inputs: tuple[str, ...], require: tuple[str, ...], **flags: Any) -> None:
    """Check that the GPU and the CPU agree with NumPy on your rows.

    Path lengths and scores must be identical. A difference exits with 3.
    """
    from gpu_iforest.tasks.parity import check_parity

    found = check_parity(model, inputs, ReadOptions.of(flags), require, console)
    lines = (line for each in found for line in each.lines())
    console.answer(lines, {each.backend: asdict(each) for each in found})
    if any(each.differing for each in found):
        sys.exit(Exit.FOUND)


@cli.command()
@click.argument("model", required=False, type=PATH)
@options.as_json
def info(model: str | None) -> None:
    """Show the backends and devices here, or what a model holds."""
    from gpu_iforest.tasks.info import fact_lines, machine_facts, model_facts

    facts = machine_facts() if model is None else model_facts(model)
    console.answer(fact_lines(facts), facts)


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script for Tab completion in your shell.

    \b
      eval "$(gpu-iforest completion bash)"    in ~/.bashrc, or zsh in ~/.zshrc
      gpu-iforest completion fish | source     in ~/.config/fish/config.fish
    """
    completer: Any = get_completion_class(shell)
    click.echo(completer(cli, {}, "gpu-iforest", "_GPU_IFOREST_COMPLETE").source())
