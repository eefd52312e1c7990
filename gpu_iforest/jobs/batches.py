"""Scoring batches of rows with a model, each row by the forest of its group."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpu_iforest import backends
from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.devices import cores
from gpu_iforest.detectors import Model, WindowDetector
from gpu_iforest.jobs.groups import Groups, Runs
from gpu_iforest.jobs.history import History
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.review.shares import explain
from gpu_iforest.tables import Batch

FLEET_ROWS_EACH = 1024  # that repay a call to one group's forest
JOINED_BYTES = 128 << 20  # of the other columns, which may hold long text
JOINED_CELLS = 3 << 20


@dataclass(frozen=True)
class ScoredBatch:
    """A batch with its results. The arrays are (rows,), in the batch's order, unless noted.

    batch     its features are as the forest sees them, with steps in place of some levels
    levels    (rows, features): the features as they were read
    scores    float64, NaN for a row that can't be scored
    alerts    bool
    groups    int16: each row's index among the model's detectors, or UNSEEN
    unseen    the number of rows under each name that the model lacks
    readings  (places, features): the features, laid out as `runs`
    columns   (rows, width): what `BatchScorer.shares` explains a row from; the features, unless in windows
    """

    batch: Batch
    levels: np.ndarray
    scores: np.ndarray
    alerts: np.ndarray
    groups: np.ndarray
    unseen: Counter[str]
    runs: Runs
    readings: np.ndarray
    columns: np.ndarray


class BatchScorer:
    """A model at work. `threshold` overrides the stored ones."""

    def __init__(self, model: Model, backend: str = "auto", threshold: float | None = None) -> None:
        if threshold is not None:
            moved = {name: each.with_threshold(threshold) for name, each in model.detectors.items()}
            model = replace(model, detectors=moved)
        self.model, self.backend = model, backend
        self.schema = schema_of(model)
        self.detectors = list(model.detectors.values())
        first = self.detectors[0]
        self.windows = first.column_map if isinstance(first, WindowDetector) else None
        self.standalone = [
            each.inner if isinstance(each, WindowDetector) else each for each in self.detectors
        ]
        self.width = self.standalone[0].features
        self.groups = Groups(model.detectors)
        self.thresholds = np.array([detector.threshold for detector in self.detectors])
        if backend != "auto":
            self.settle(0)

    def settle(self, rows: int) -> None:
        """Choose the backend for a job of about `rows` rows. A job keeps the one that it chose."""
        self.backend = backends.choose(self.backend, self.detectors[0].forest, rows)

    def history(self) -> History:
        """An empty past, for the start of an input."""
        return History(self.schema.stepped_features, self.windows)

    def stream(self, batches: Iterable[Batch]) -> Iterator[ScoredBatch]:
        """Score batches in order. For a fleet they are joined until each group has a fair number of rows."""
        enough = min(FLEET_ROWS_EACH * (len(self.detectors) - 1), JOINED_CELLS // self.model.features)
        held: list[Batch] = []
        rows, size, history = 0, 0, self.history()
        for batch in batches:
            held.append(batch)
            rows += len(batch)
            size += batch.table.nbytes
            if rows >= enough or size >= JOINED_BYTES:
                batch, held, rows, size = Batch.joined(held), [], 0, 0
                yield self.score(batch, history)
        if held:
            yield self.score(Batch.joined(held), history)

    def shares(self, group: int, columns: np.ndarray) -> np.ndarray:
        """(rows, sensors): each sensor's share in the scores of some of a group's `ScoredBatch.columns`."""
        found = explain(self.standalone[group], columns, self.backend)
        return self.schema.state_features.credited(self.windows.credited(found) if self.windows else found)

    def score(self, batch: Batch, history: History) -> ScoredBatch:
        groups, unseen = self.groups.of(batch)
        runs = Runs.of(groups)
        levels, (batch, columns) = batch.features, history.advance(batch, groups)
        readings = runs.gathered(batch.features)
        inputs = readings if self.windows is None else runs.gathered(columns)
        scores = runs.scattered(self._evaluate(inputs, runs), len(batch), np.nan)
        alerts = scores > (self.thresholds[groups] if self.model.by else self.thresholds[0])
        return ScoredBatch(batch, levels, scores, alerts, groups, Counter(unseen), runs, readings, columns)

    def _evaluate(self, readings: np.ndarray, runs: Runs) -> np.ndarray:
        scores, slices = np.empty(len(readings)), runs.slices()
        # Groups too small to be split among the cores are scored side by side.
        abreast = self.backend == "cpu" and len(slices) > 1 and runs.sizes.max() * cores() <= len(readings)

        def work(indices: Iterator[int]) -> None:
            for index in indices:
                group, places = slices[index]
                threads = 1 if abreast else None
                scores[places] = self.standalone[group].evaluate(
                    readings[places], "score", self.backend, threads
                )

        share(work, range(len(slices)), cores() if abreast else 1)
        if self.backend == "cuda":
            self.settle(len(readings))  # "auto" leaves a card that has failed its self-check
        return scores
