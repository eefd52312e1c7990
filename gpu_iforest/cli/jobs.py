"""The commands fit, score and detect."""

import sys
from typing import TYPE_CHECKING, Any

import click

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.exits import Exit
from gpu_iforest.cli.options import option
from gpu_iforest.options import Cluster, ScoreOptions

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.result import Result


@click.command()
@options.inputs
@option("-o --output", "MODEL", "The model file to write.", required=True, type=click.Path(readable=False))
@option("--force", None, "Replace a model that was fitted on over ten times as many rows.")
@options.fitting
@options.declared("limit")
@options.common
def fit(inputs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Learn what is normal from healthy readings.

    INPUT is a table (CSV, JSON Lines, .xlsx, Parquet, Arrow or .npy), a folder of them,
    or - for standard input.
    """
    from gpu_iforest.monitor import Monitor

    console.summary(Monitor(progress=console).fit(inputs, **flags).fitted, as_json, stdout_taken=False)


@click.command()
@options.model
@options.inputs
@options.all_of(ScoreOptions, "backend")
@options.paging
@options.all_of(Cluster)
@options.common
def score(model: str, inputs: tuple[str, ...], as_json: bool, fail_on_anomaly: bool, **flags: Any) -> None:
    """Score readings against a fitted model.

    MODEL is a file from fit. INPUT is a table, a folder of them, or - for standard input.
    Each row gets an anomaly_score from 0 to 1, higher for odder, and is_anomaly.
    """
    from gpu_iforest.monitor import Monitor

    with console.holding(silent=bool(fail_on_anomaly or flags["state"])):
        result = Monitor.load(model, progress=console).score(inputs, **flags)
        _page(result, as_json, flags)
    _conclude(result, as_json, fail_on_anomaly, flags)


@click.command()
@options.inputs
@options.all_of(ScoreOptions, "backend", "threshold", "resume", "state", "remind")
@options.paging
@options.fitting
@options.common
def detect(inputs: tuple[str, ...], as_json: bool, fail_on_anomaly: bool, **flags: Any) -> None:
    """Fit and score in one step, to rank rows against one another.

    INPUT is a table, a folder of them, or - for standard input.
    A fault that fills much of the input is learnt as normal. To monitor, use fit and then score.
    """
    from gpu_iforest.monitor import Monitor

    with console.holding(silent=fail_on_anomaly):
        result = Monitor(progress=console).detect(inputs, **flags)
        _page(result, as_json, flags)
    _conclude(result, as_json, fail_on_anomaly, flags)


def _page(result: "Result", as_json: bool, flags: dict[str, Any]) -> None:
    """Where the JSON goes to standard error, it alone tells of the findings."""
    if not (as_json and "-" in (flags["output"], flags["events"])):
        console.pages(result.summary.pages())


def _conclude(result: "Result", as_json: bool, fail_on_anomaly: bool, flags: dict[str, Any]) -> None:
    """A sensor's trouble is heard even if another input is bad."""
    console.summary(result.summary, as_json, stdout_taken="-" in (flags["output"], flags["events"]))
    console.told()
    kinds = {finding.kind for finding in result.findings if fail_on_anomaly}
    if "anomaly" in kinds:
        sys.exit(Exit.FOUND)
    if (failed := result.summary.with_status("failed")) or kinds:
        sys.exit(Exit.FAILED if failed else Exit.BLIND)
