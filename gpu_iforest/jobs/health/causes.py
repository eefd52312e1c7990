"""How severe rows are, and which sensors are behind an event: at its peak, at its onset and over its span."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.groups import UNSEEN, Runs
from gpu_iforest.report.timeline import first_highest
from gpu_iforest.review.severity import departures, expectations, forecast_errors, has_forecast
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow

SEVERITY = "severity"
CHUNK_CELLS = 1 << 16
DIGITS = 7  # of an expected reading


@dataclass(frozen=True)
class Causes:
    """Names up to `count` sensors for each part of an event.

    A row's evidence is all that explains it later: its readings, its forecast's errors and its stand-alone
    form. The last two are left out where the detector needs no past. With a context those are all
    of residuals, and the readings in their own units stand before the stand-alone form.
    """

    scorer: BatchScorer
    count: int = 0

    @property
    def width(self) -> int:
        detector = self.scorer.detectors[0]
        parts = 1 + has_forecast(detector) + bool(detector.context)
        return detector.features * parts + self.scorer.width * bool(detector.history or detector.context)

    def evidence(self, scored: ScoredBatch, rows: np.ndarray) -> np.ndarray:
        """(rows, width) float64."""
        readings = self._readings(scored, rows)
        if self.scorer.schema.context:
            return np.hstack([readings, scored.measured[rows], scored.standalone(rows)])
        return np.hstack([readings, scored.standalone(rows)]) if scored.lookback else readings

    def severities(self, scored: ScoredBatch, rows: np.ndarray) -> np.ndarray:
        """(rows,): that of each row's worst reading. NaN for a row that has no score."""
        found, readings = np.full(len(rows), np.nan), self._readings(scored, rows)
        groups = np.where(np.isnan(scored.scores[rows]), UNSEEN, scored.groups[rows])
        for group, at in self._chunks(groups):
            found[at] = self._departures(group, readings[at]).max(axis=1)
        return found.round(2)

    def _readings(self, scored: ScoredBatch, rows: np.ndarray) -> np.ndarray:
        """The evidence, as far as its stand-alone form."""
        readings, detectors = scored.batch.features[rows].astype(np.float64), self.scorer.detectors
        if scored.lookback is None or not has_forecast(detectors[0]):
            return readings

        def errors(group: int, *chosen: Any) -> np.ndarray:
            return forecast_errors(detectors[group], *chosen)

        lookback = replace(scored.lookback, width=readings.shape[1], standalone=errors)
        return np.hstack([readings, replace(scored, lookback=lookback).standalone(rows)])

    def _chunks(self, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each group with the places of its rows, a bounded number at a time."""
        runs, step = Runs.of(groups), max(1, CHUNK_CELLS // self.scorer.model.features)
        order = runs.gathered(np.arange(len(groups)))
        for group, span in runs.slices():
            for start in range(span.start, span.stop, step):
                yield group, order[start : min(start + step, span.stop)]

    def _parts(self, group: int, evidence: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray | None]:
        detector = self.scorer.detectors[group]
        errors = evidence[:, detector.features : 2 * detector.features] if has_forecast(detector) else None
        return detector, evidence[:, : detector.features], errors

    def _departures(self, group: int, evidence: np.ndarray) -> np.ndarray:
        """(rows, sensors). States are no distance apart, so a column of them counts for nothing."""
        found = departures(*self._parts(group, evidence))[:, : len(self.scorer.schema.sensors)]
        found[:, list(self.scorer.schema.state_features.known)] = 0
        return found

    def columns(
        self, groups: np.ndarray, owners: np.ndarray, evidence: np.ndarray, roles: dict[str, np.ndarray]
    ) -> dict[str, pa.Array]:
        """The sensors' columns for events of some `groups`. A cell is null for a share of 0.

        `owners` gives the event of each row of `evidence`, and ascends. `roles` has a mask of the rows that
        stand for each event's "top", its "worst" alert, its "onset" and its "span".
        """
        sensors = len(self.scorer.schema.sensors)
        shares, severities, expected = np.zeros((3, len(owners), sensors))
        measured = evidence[:, -self.scorer.width - self.scorer.model.features : -self.scorer.width]
        views, known = np.zeros(shares.shape, np.int32), self.scorer.detectors[0].views
        for group, at in self._chunks(groups[owners]):
            shares[at], views[at] = self.scorer.shares_and_views(group, evidence[at, -self.scorer.width :])
            severities[at] = self._departures(group, evidence[at])
            found = expectations(*self._parts(group, evidence[at]))
            if context := self.scorer.detectors[group].context:
                found = context.readings(measured[at], found)
            expected[at] = _significant(found[:, :sensors])
        readings = (measured if self.scorer.schema.context else evidence)[:, :sensors].copy()
        names, columns = texts(self.scorer.schema.sensors), {}
        for figures in (readings, expected):
            figures[:, list(self.scorer.schema.state_features.known)] = np.nan
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        for role, chosen in roles.items():
            means = np.zeros((len(groups), sensors))
            if role == "worst":
                means[owners[chosen]] = severities[chosen]
                columns[f"{SEVERITY}_sensor"] = names.take(
                    to_arrow(means.argmax(axis=1), means.max(axis=1) == 0)
                )
                continue
            np.add.at(means, owners[chosen], shares[chosen])
            means /= np.maximum(np.bincount(owners[chosen], minlength=len(groups)), 1)[:, None]
            ranked = zip(*(each.T for each in leaders(means, min(self.count, sensors))), strict=True)
            for rank, (sensor, share) in enumerate(ranked, 1):
                nobody = share.round(4) == 0
                columns[f"{role}_sensor_{rank}"] = names.take(to_arrow(sensor, nobody))
                columns[f"{role}_share_{rank}"] = to_arrow(share.round(4), nobody)
                if known:
                    of_sensor = np.arange(len(owners)), sensor[owners]
                    weights = np.zeros((len(groups), len(known)))
                    np.add.at(weights, (owners, views[of_sensor]), shares[of_sensor] * chosen)
                    columns[f"{role}_view_{rank}"] = texts(known).take(
                        to_arrow(weights.argmax(axis=1), nobody)
                    )
                if role == "top":
                    continue
                # The span shows a sensor's worst reading among all the rows kept, the peak included.
                own = severities[np.arange(len(owners)), sensor[owners]]
                worst = first_highest(own if role == "span" else chosen, starts) if len(starts) else starts
                for name, figures in (("reading", readings), ("expected", expected)):
                    cells = np.full(len(groups), np.nan)
                    cells[owners[starts]] = figures[worst, sensor[owners[starts]]]
                    columns[f"{role}_{name}_{rank}"] = to_arrow(cells, nobody | np.isnan(cells))
        return columns


def _significant(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(DIGITS - 1 - np.floor(np.log10(np.abs(values))), 0, 22)
        return np.rint(values * scale) / scale
