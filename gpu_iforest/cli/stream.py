"""The command stream."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from gpu_iforest.cli import options
from gpu_iforest.cli.console import console
from gpu_iforest.cli.exits import STOPPING
from gpu_iforest.cli.options import COUNT, option
from gpu_iforest.errors import InputError
from gpu_iforest.options import ReadOptions

if TYPE_CHECKING:
    from gpu_iforest.detectors import Settings

_NEED_FILES = ("sheet", "by", "pivot", "every", "since", "until")


@click.command()
@option(
    "--state", "FILE", "Resume from this file if it exists, and save to it on stopping.", type=click.Path()
)
@option("--window", "N", "The rows after which the past is forgotten.", type=COUNT, default=4500)
@option("--trees", "N", "Trees in the forest.", type=COUNT, default=50)
@options.declared("samples", "contamination", "seed", "backend")
@option("--only-anomalies", None, "Write only alerts.")
@options.as_json
@options.quiet
@options.reading
def stream(state: str | None, **flags: Any) -> None:
    """Score a live feed, and keep learning from it.

    Each row of delimited text on standard input is written back with an anomaly_score and is_anomaly,
    judged by the rows before it. Both are empty during the warm-up.
    """
    from gpu_iforest.detectors import Settings
    from gpu_iforest.tables.text.feed import Feed
    from gpu_iforest.tasks.stream import StreamJob, saved_state

    saved, window = saved_state(state), {"window": flags["window"]}
    given = flags["trees"], flags["samples"] or "auto", flags["contamination"]
    settings = Settings("streaming", *given, random_state=flags["seed"], options=window)
    if saved is not None:
        _refuse_changes(saved.detector.settings, flags, state)
    job = StreamJob(settings, saved, flags["only_anomalies"], flags["backend"], console)
    feed = Feed(sys.stdin.buffer)
    with _deferred_signals(feed.stop) as caught:
        summary = job.run(feed, ReadOptions.of(flags), state)
    console.summary(summary, flags["as_json"], stdout_taken=True)
    if caught:
        sys.exit(128 + caught[0])


stream.params = [parameter for parameter in stream.params if parameter.name not in _NEED_FILES]


def _refuse_changes(saved: "Settings", flags: dict[str, Any], state: str | None) -> None:
    """A state goes on as it began, so a flag that says otherwise must not be ignored in silence."""
    from gpu_iforest.detectors.settings import AUTO_SAMPLES

    kept = {
        "window": saved.options["window"],
        "trees": saved.n_estimators,
        "samples": AUTO_SAMPLES if saved.max_samples == "auto" else saved.max_samples,
        "contamination": saved.contamination,
        "seed": saved.random_state,
    }
    for name, value in kept.items():
        typed = click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT
        if typed and flags[name] != value:
            raise InputError(f"{state} was begun with --{name} {value}: keep to that, or start a new --state")


@contextmanager
def _deferred_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Have the first Ctrl-C or SIGTERM call `stop`, so that no row is half learnt. A second ends the run."""
    caught: list[int] = []
    with ExitStack() as restore:

        def defer(number: int, frame: Any) -> None:
            caught.append(number)
            stop()
            restore.close()

        for number in (
            [signal.SIGINT, *STOPPING] if threading.current_thread() is threading.main_thread() else ()
        ):
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, defer))
        yield caught
