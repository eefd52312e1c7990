"""The commands as functions, from file to file. Each is a call on `Monitor`.

fit_files(["healthy/"], "model.npz", Settings(random_state=0))
summary = score_files("model.npz", ["tonight.csv"], ScoreOptions(output="scores.csv"))
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gpu_iforest.detectors import Settings
from gpu_iforest.monitor import Monitor
from gpu_iforest.options import Cluster, Options, ReadOptions, ScoreOptions
from gpu_iforest.pipeline.inputs import SILENT, PathName, Progress
from gpu_iforest.tasks.fit.training import Fitted
from gpu_iforest.tasks.score.result import Summary

__all__ = ["Cluster", "ScoreOptions", "Summary", "detect_files", "fit_files", "score_files"]


def fit_files(
    names: Iterable[PathName],
    output: PathName,
    settings: Settings,
    options: ReadOptions | None = None,
    backend: str = "auto",
    monitor: Progress = SILENT,
    *,
    limit: Sequence[str] = (),
    force: bool = False,
) -> Fitted:
    """Fit a model to files and folders, and save it as `output`."""
    fitting = Monitor(progress=monitor, backend=backend, limit=limit)
    return fitting.fit(list(names), settings=settings, output=output, force=force, **_flags(options)).fitted


def score_files(
    model: PathName,
    names: Iterable[PathName],
    options: ScoreOptions,
    reading: ReadOptions | None = None,
    monitor: Progress = SILENT,
    cluster: Cluster | None = None,
) -> Summary:
    """Score files and folders with a saved model, here or on a `cluster`."""
    flags = _flags(options, reading, cluster)
    return Monitor.load(model, progress=monitor).score(list(names), **flags).summary


def detect_files(
    names: Iterable[PathName],
    settings: Settings,
    options: ScoreOptions,
    reading: ReadOptions | None = None,
    monitor: Progress = SILENT,
) -> Summary:
    """Fit to files and score the same files, which ranks their rows against one another."""
    flags = _flags(options, reading)
    return Monitor(progress=monitor).detect(list(names), settings=settings, **flags).summary


def _flags(*records: Options | None) -> dict[str, Any]:
    return {name: value for record in records if record for name, value in vars(record).items()}
