"""Scoring batches of rows with a model, each row by the forest of its group."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpu_iforest import backends
from gpu_iforest.backends.cpu.threads import share
from gpu_iforest.backends.devices import cores
from gpu_iforest.detectors import Model
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.history import GroupedBatch, History, Lookback
from gpu_iforest.jobs.pace import paces_of
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.review.shares import explain_standalone
from gpu_iforest.tables import Batch

FLEET_ROWS_EACH = 1024  # rows that make a call to one group's forest worth its overhead
JOINED_BYTES = 128 << 20  # of the other columns, which may hold long text
JOINED_CELLS = 3 << 20


@dataclass(frozen=True)
class ScoredBatch(GroupedBatch):
    """In the batch's order: (rows,) float64 `scores`, NaN for a row that has none, and bool `alerts`.

    `without_past` counts the scored rows that were judged on their own readings alone, for want of a past.
    """

    scores: np.ndarray
    alerts: np.ndarray
    without_past: int = 0


class BatchScorer:
    """Scores and explains rows with a model's detectors. `threshold` overrides the stored ones."""

    def __init__(self, model: Model, backend: str = "auto", threshold: float | None = None) -> None:
        if threshold is not None:
            moved = {name: each.with_threshold(threshold) for name, each in model.detectors.items()}
            model = replace(model, detectors=moved)
        self.model, self.backend = model, backend
        self.schema = schema_of(model)
        self.detectors = list(model.detectors.values())
        self.width = self.detectors[0].standalone_width  # of a stand-alone row
        self.groups = Groups(model.detectors)
        self.thresholds = np.array([detector.threshold for detector in self.detectors])
        if backend != "auto":
            self.choose_backend(0)

    def choose_backend(self, rows: int) -> None:
        """Choose the backend for a job of about `rows` rows."""
        self.backend = backends.choose(self.backend, self.detectors[0].forest, rows)

    def history(self) -> History:
        """An empty past, for the start of an input."""
        rows = self.detectors[0].history
        lookback = Lookback(
            rows,
            self.width,
            lambda group, *chosen: self.detectors[group].standalone(*chosen),
            paces_of(self.model),
        )
        contexts = {group: each.context for group, each in enumerate(self.detectors) if each.context}
        return History(
            self.groups, self.schema.stepped_features, lookback if rows else None, contexts=contexts
        )

    def joined(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches, which for a fleet are joined until each group has a fair number of rows."""
        enough = min(FLEET_ROWS_EACH * (len(self.detectors) - 1), JOINED_CELLS // self.model.features)
        held: list[Batch] = []
        rows = size = 0
        for batch in batches:
            held.append(batch)
            rows += len(batch)
            size += batch.table.nbytes
            if rows >= enough or size >= JOINED_BYTES:
                batch, held, rows, size = Batch.joined(held), [], 0, 0
                yield batch
        if held:
            yield Batch.joined(held)

    def score(self, rows: GroupedBatch) -> ScoredBatch:
        """Score each group's series, and drop the results of the earlier rows that lead it."""
        scores, runs = np.empty(len(rows.readings)), rows.runs
        young: list[int] = []

        def score_groups(indices: Iterable[int], threads: int | None = 1) -> None:
            for index in indices:
                series = rows.series[index]
                detector = self.detectors[series.group]
                found = detector.evaluate(series.rows, "score", self.backend, threads, series.starts)
                scores[series.span] = series.own(found)
                if detector.warm_up:
                    young.append(int(np.count_nonzero(~np.isnan(found[series.young(detector.warm_up)]))))

        indices = range(len(rows.series))
        if self.backend == "cpu" and len(indices) > 1 and runs.sizes.max() * cores() <= len(scores):
            share(score_groups, indices, cores())  # Groups too small to split among the cores get one each.
        else:
            score_groups(indices, None)
        if self.backend != "auto":
            self.choose_backend(0)  # "auto" may have left NumPy, or a card that has failed its self-check
        scores = runs.scattered(scores, len(rows.batch), np.nan)
        alerts = scores > (self.thresholds[rows.groups] if self.model.by else self.thresholds[0])
        return ScoredBatch(**vars(rows), scores=scores, alerts=alerts, without_past=int(sum(young)))

    def shares_and_views(self, group: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`shares`, and for each the index of the one of the detector's `views` that gives most of it."""
        parts = explain_standalone(self.detectors[group], rows, self.backend, by_view=True)
        parts = self.schema.state_features.credited(parts)
        return parts.sum(axis=1), parts.argmax(axis=1)

    def shares(self, group: int, rows: np.ndarray) -> np.ndarray:
        """(rows, sensors): each sensor's share in the scores of some of a group's stand-alone rows."""
        return self.schema.state_features.credited(
            explain_standalone(self.detectors[group], rows, self.backend)
        )
