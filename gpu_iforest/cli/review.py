"""The commands explain, evaluate and compare."""

from typing import Any

import click

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.options import COUNT, option
from gpu_iforest.methods import METHOD_NAMES
from gpu_iforest.options import ReadOptions, ScoreOptions


@click.command()
@options.model
@options.inputs
@options.option(
    "--row", "N", "The row, from 1, as in source_row and peak_row.", type=options.COUNT, required=True
)
@options.as_json
@options.quiet
@options.reading
def explain(model: str, inputs: tuple[str, ...], row: int, as_json: bool, **flags: Any) -> None:
    """Show why one row scores as it does.

    Prints its readings beside their usual ranges, its top sensors and its shortest path.
    The row is in the last INPUT. Any others, such as the day before or the whole folder, give it its past.
    """
    from gpu_iforest.tasks.explain import explain_row

    console.result(explain_row(model, inputs, row, ReadOptions.of(flags), console), as_json)


@click.command()
@options.model
@options.inputs
@option("-k --top k", "K", "Judge the K highest scores.  [default: the number of anomalies]", type=COUNT)
@option("--miss-cost", "COST", "The cost of a missed row, to find the cheapest threshold.", type=float)
@option(
    "--false-alarm-cost", "COST", "The cost of a false alarm. If one is given, the other is 1.", type=float
)
@option(
    "--faults",
    "FILE",
    "Known faults as periods: start, end and perhaps group.",
    type=click.Path(readable=False),
)
@options.declared("threshold", "min_run", "merge_gap", "limit")
@options.common
def evaluate(model: str, inputs: tuple[str, ...], **flags: Any) -> None:
    """Judge a model's scores and alerts against known anomalies.

    --label names their column, in which 1 or true marks an anomaly unless you say otherwise.
    Or --faults lists their periods. Figures are by row, and by fault, event and page.
    """
    if not (flags["label"] or flags["faults"]):
        raise click.UsageError("Missing option '--label': the column of known anomalies, or give --faults.")
    from gpu_iforest.review.metrics import Goals
    from gpu_iforest.tasks.evaluate import evaluate_files

    goals = Goals(flags["k"], flags["miss_cost"], flags["false_alarm_cost"])
    found = evaluate_files(
        model, inputs, ReadOptions.of(flags), goals, ScoreOptions.of(flags), flags["faults"], console
    )
    console.result(found, flags["as_json"])


@click.command()
@options.inputs
@option(
    "--method",
    None,
    "A forest to compare. Repeatable.  [default: robust, extended and standard]",
    type=click.Choice(METHOD_NAMES),
    multiple=True,
)
@options.declared("trees")
@option("--samples", "N", "Rows for each tree. Repeatable.  [default: 256]", type=COUNT, multiple=True)
@option("--runs", "N", "Seeds, and reference samples, for each.", type=click.IntRange(min=2), default=5)
@option("-k --top k", "K", "Compare the K highest scores.  [default: 1% of rows, 5 to 100]", type=COUNT)
@options.declared("seed")
@options.common
def compare(inputs: tuple[str, ...], **flags: Any) -> None:
    """Show how stable each method's top alerts are.

    Each is fitted with several seeds and to several halves of the rows. With --label, its metrics are shown.
    """
    from gpu_iforest.review.stability import DEFAULT_METHODS, Trials
    from gpu_iforest.tasks.compare import compare_files

    how = [flags[name] for name in ("trees", "runs", "k", "seed", "backend")]
    trials = Trials(flags["method"] or DEFAULT_METHODS, flags["samples"] or ["auto"], *how)
    found = compare_files(inputs, ReadOptions.of(flags), trials, console)
    console.result(found, flags["as_json"])
