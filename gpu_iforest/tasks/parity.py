"""Checking that every backend that runs here agrees with NumPy on the user's own rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpu_iforest import backends
from gpu_iforest.detectors import Detector, Model
from gpu_iforest.errors import BackendError, InputError
from gpu_iforest.pipeline.inputs import Progress
from gpu_iforest.pipeline.prepare import Run
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.last import opened
from gpu_iforest.wording import counted

ORACLE = "numpy"
SHOWN_ROWS = 10


@dataclass
class Comparison:
    """One backend against the oracle. A row differs in its path length or its score."""

    backend: str
    unusable: str | None = None
    rows: int = 0
    seconds: float = 0.0
    differing: int = 0
    examples: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        if self.unusable:
            return [f"{self.backend:<6} not checked: {self.unusable}"]
        if not self.rows:
            return [f"{self.backend:<6} {self.examples[0]}"]
        verdict = "the reference" if self.backend == ORACLE else f"{self.differing:,} differ"
        rate = f"{counted(self.rows, 'row')} at {self.rows / self.seconds:,.0f} rows/s"
        return [f"{self.backend:<6} {rate}: {verdict}", *(f"       {each}" for each in self.examples)]

    def measure(self, detector: Detector, series: Run) -> tuple[np.ndarray, np.ndarray]:
        """Path lengths and scores. Only the second call is timed, as the first may start the backend."""
        paths = detector.evaluate(series.rows, "path", self.backend, starts=series.starts)
        started = time.perf_counter()
        scores = detector.evaluate(series.rows, "score", self.backend, starts=series.starts)
        self.seconds += time.perf_counter() - started
        self.rows += len(paths) - series.first
        return paths[series.first :], scores[series.first :]


def check_parity(
    model: str, names: Sequence[str], reading: ReadOptions, required: Sequence[str], progress: Progress
) -> list[Comparison]:
    """Score the inputs on every usable backend. One that is `required` and can't run is an error."""
    scorer = Scorer(Model.load(model), reading)
    comparisons = [Comparison(name, backends.unusable(name)) for name in reversed(backends.BACKENDS[1:])]
    for comparison in comparisons:
        if comparison.unusable and comparison.backend in required:
            raise BackendError(f"--require {comparison.backend} can't be met: {comparison.unusable}")
    usable = [comparison for comparison in comparisons if not comparison.unusable]
    with opened(names, reading, scorer.schema, progress) as inputs:
        for readings in scorer.series(inputs, "Checking").blocks():
            block, files = scorer.preparer.prepare(readings), np.array(inputs.names, object)[readings.inputs]
            places = np.stack([files, readings.gathered(lambda batch: batch.rows)], axis=1)[block.rows]
            for run in block.series(scorer.detectors[0].history):
                _compare(usable, scorer.detectors[run.group], run, places[run.span])
    if not usable[0].rows:
        raise InputError("there is no row to compare the backends on")
    return comparisons


def _compare(usable: list[Comparison], detector: Detector, rows: Run, places: np.ndarray) -> None:
    """`places` has each row's file and number."""
    true_paths, true_scores = usable[0].measure(detector, rows)
    for comparison in usable[1:]:
        try:
            paths, scores = comparison.measure(detector, rows)
        except backends.WrongCardError as error:  # It gives no results, so none of these rows agrees.
            comparison.differing += len(places)
            comparison.examples = [str(error)]
            continue
        same = np.isclose(paths, true_paths, rtol=0, atol=0, equal_nan=True)
        same &= np.isclose(scores, true_scores, rtol=0, atol=0, equal_nan=True)
        comparison.differing += int((~same).sum())
        comparison.examples += [
            f"{places[at, 0]}, row {places[at, 1]}: path {paths[at]} and score {scores[at]}, "
            f"not {true_paths[at]} and {true_scores[at]}"
            for at in np.flatnonzero(~same)[: SHOWN_ROWS - len(comparison.examples)]
        ]
