"""The commands fit, score and detect."""

import sys
from typing import TYPE_CHECKING, Any

import click

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.exits import Exit
from gpu_iforest.cli.options import option, read_options, score_options, settings

if TYPE_CHECKING:
    from gpu_iforest.jobs import Summary


@click.command()
@options.inputs
@option("-o --output", "MODEL", "The model file to write.", required=True, type=click.Path(readable=False))
@options.fitting
@options.common
def fit(inputs: tuple[str, ...], **flags: Any) -> None:
    """Learn what is normal from healthy readings.

    INPUT is a table (CSV, JSON Lines, .xlsx, Parquet, Arrow or .npy), a folder of them,
    or - for standard input.
    """
    from gpu_iforest.jobs import fit_files

    fitted = fit_files(
        inputs, flags["output"], settings(flags), read_options(flags), flags["backend"], console
    )
    console.summary(fitted, flags["as_json"], stdout_taken=False)


@click.command()
@options.model
@options.inputs
@options.results
@option("--threshold", "SCORE", "Alert above this score, not the model's own threshold.", type=float)
@option("--resume", None, "Skip inputs that were already scored with this model and these options.")
@option(
    "--state",
    "FILE",
    "Go on from the runs before, which this file remembers, and score only the rows that are new.",
    type=click.Path(readable=False),
)
@options.spreading
@options.common
def score(model: str, inputs: tuple[str, ...], **flags: Any) -> None:
    """Score readings against a fitted model.

    MODEL is a file from fit. INPUT is a table, a folder of them, or - for standard input.
    Each row gets an anomaly_score from 0 to 1, higher for odder, and is_anomaly.
    """
    from gpu_iforest.jobs import score_files

    how = (score_options(flags), read_options(flags), console, options.cluster(flags))
    _conclude(score_files(model, inputs, *how), flags)


@click.command()
@options.inputs
@options.results
@options.fitting
@options.common
def detect(inputs: tuple[str, ...], **flags: Any) -> None:
    """Fit and score in one step, to rank rows against one another.

    INPUT is a table, a folder of them, or - for standard input.
    A fault that fills much of the input is learnt as normal. To monitor, use fit and then score.
    """
    from gpu_iforest.jobs import detect_files

    _conclude(
        detect_files(inputs, settings(flags), score_options(flags), read_options(flags), console), flags
    )


def _conclude(summary: "Summary", flags: dict[str, Any]) -> None:
    from gpu_iforest.jobs.health.findings import ANOMALY

    console.summary(summary, flags["as_json"], stdout_taken="-" in (flags["output"], flags["events"]))
    if summary.with_status("failed"):
        sys.exit(Exit.FAILED)
    if flags["fail_on_anomaly"] and (kinds := {finding.kind for finding in summary.new_findings}):
        sys.exit(Exit.FOUND if ANOMALY in kinds else Exit.BLIND)
