"""The command explain."""

from typing import Any

import click

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console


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
    from gpu_iforest.jobs.explaining import explain_row

    console.result(explain_row(model, name, row, options.read_options(flags), console), as_json)
