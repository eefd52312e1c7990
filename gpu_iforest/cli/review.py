"""The commands explain, evaluate and compare."""

from typing import Any

import click

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.options import COUNT, option
from gpu_iforest.methods import METHOD_NAMES


@click.command()
@options.model
@click.argument("name", metavar="INPUT", type=click.Path(allow_dash=True, readable=False))
@options.option(
    "--row", "N", "The row, from 1, as in source_row and peak_row.", type=options.COUNT, required=True
)
@options.as_json
@options.quiet
@options.reading
def explain(model: str, name: str, row: int, as_json: bool, **flags: Any) -> None:
    """Show why one row scores as it does.

    Prints its readings beside their usual ranges, its top sensors and its shortest path.
    """
    from gpu_iforest.jobs.explain import explain_row

    console.result(explain_row(model, name, row, options.read_options(flags), console), as_json)


@click.command()
@options.model
@options.inputs
@option("-k --top k", "K", "Judge the K highest scores.  [default: the number of anomalies]", type=COUNT)
@option("--miss-cost", "COST", "The cost of a missed row, to find the cheapest threshold.", type=float)
@option(
    "--false-alarm-cost", "COST", "The cost of a false alarm. If one is given, the other is 1.", type=float
)
@option("--threshold", "SCORE", "Judge alerts above this score, not the model's own threshold.", type=float)
@option(
    "--faults",
    "FILE",
    "Known faults as periods: start, end and perhaps group.",
    type=click.Path(readable=False),
)
@option("--min-run", "N", "The fewest alerts that make an event.", type=COUNT, default=1)
@option(
    "--merge-gap", "GAP", "The most rows, or a time such as 5min, between an event's alerts.", default="10"
)
@options.common
def evaluate(model: str, inputs: tuple[str, ...], **flags: Any) -> None:
    """Judge a model's scores and alerts against known anomalies.

    --label names their column, in which 1 or true marks an anomaly unless you say otherwise.
    Or --faults lists their periods. Figures are by row, and by fault and event.
    """
    if not (flags["label"] or flags["faults"]):
        raise click.UsageError("Missing option '--label': the column of known anomalies, or give --faults.")
    from gpu_iforest.jobs.evaluate import evaluate_files
    from gpu_iforest.review.metrics import Goals

    goals = Goals(flags["k"], flags["miss_cost"], flags["false_alarm_cost"])
    reading = options.read_options(flags)
    how = {name: flags[name] for name in ("faults", "min_run", "merge_gap")}
    found = evaluate_files(
        model, inputs, reading, goals, flags["threshold"], flags["backend"], console, **how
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
@option("--trees", "N", "Trees in each forest.", type=COUNT, default=100)
@option("--samples", "N", "Rows for each tree. Repeatable.  [default: 256]", type=COUNT, multiple=True)
@option("--runs", "N", "Seeds, and reference samples, for each.", type=click.IntRange(min=2), default=5)
@option("-k --top k", "K", "Compare the K highest scores.  [default: 1% of rows, 5 to 100]", type=COUNT)
@options.seed
@options.common
def compare(inputs: tuple[str, ...], **flags: Any) -> None:
    """Show how stable each method's top alerts are.

    Each is fitted with several seeds and to several halves of the rows. With --label, its metrics are shown.
    """
    from gpu_iforest.jobs.evaluate import compare_files
    from gpu_iforest.review.stability import DEFAULT_METHODS, Trials

    how = [flags[name] for name in ("trees", "runs", "k", "seed", "backend")]
    trials = Trials(flags["method"] or DEFAULT_METHODS, flags["samples"] or ["auto"], *how)
    found = compare_files(inputs, options.read_options(flags), trials, console)
    console.result(found, flags["as_json"])
