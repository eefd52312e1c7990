"""Each sensor's readings beside its reference, which shows a model's age."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.top_sensors import EXPLAINED_CELLS, GOLDEN, LeadingSensors
from gpu_iforest.review.severity import reference_range
from gpu_iforest.tables import texts, to_arrow

FEWEST, MOST, IN_ALL = 16, 1024, 1 << 14  # of a group's alerts that are explained, and of a fleet's


def _references(scorer: BatchScorer) -> np.ndarray:
    """(groups, 2, features): the lowest and highest readings, in the sensors' own units."""
    return np.stack(
        [each.context.extremes if each.context else reference_range(each) for each in scorer.detectors]
    )


class Tally:
    """Counts the readings outside the reference's range, and samples each group's alerts by their rows."""

    def __init__(self, scorer: BatchScorer) -> None:
        self._ranges = _references(scorer)
        self._outside = np.zeros(self._ranges[:, 0].shape, np.int64)
        in_all = min(IN_ALL, EXPLAINED_CELLS // scorer.width**2)
        self._each = int(np.clip(in_all // len(self._ranges), FEWEST, MOST))
        self._sample = np.empty((0, 2 + scorer.width))  # as `LeadingSensors` takes it

    def add(self, scored: ScoredBatch) -> None:
        runs, measured = scored.watched
        for group, span in runs.slices():
            readings, (low, high) = measured[span], self._ranges[group]
            self._outside[group] += np.count_nonzero((readings < low) | (readings > high), axis=0)
        rows = np.flatnonzero(scored.alerts)
        keys = np.column_stack([scored.batch.rows[rows] * GOLDEN % 1, scored.groups[rows]])
        self._take(keys, lambda chosen: scored.standalone(rows[chosen]))

    def merge(self, other: "Tally") -> None:
        self._outside += other._outside
        self._take(other._sample[:, :2], lambda chosen: other._sample[chosen, 2:])

    def _take(self, keys: np.ndarray, standalone: Callable[[np.ndarray], np.ndarray]) -> None:
        """Keep each group's lowest keys. Only the new alerts that are kept are made to stand alone."""
        held, both = len(self._sample), np.concatenate([self._sample[:, :2], keys])
        order = np.lexsort(both.T)
        groups = both[order, 1]
        kept = order[np.arange(len(order)) - np.searchsorted(groups, groups) < self._each]
        if len(new := kept[kept >= held] - held):
            fresh = np.hstack([keys[new], standalone(new)])
            self._sample = np.concatenate([self._sample[kept[kept < held]], fresh])

    def finish(self, counts: Counts, scorer: BatchScorer) -> np.ndarray:
        """The `Counts.tally` of the input that has these `counts`."""
        led = np.zeros(self._outside.shape)
        if len(self._sample):
            leads = LeadingSensors.of(scorer, self._sample)
            np.add.at(led, (leads.groups, leads.sensors), 1)
            led *= (counts.alerts / np.maximum(led.sum(axis=1), 1))[:, None]
        return np.stack([counts.watched[:, None] - counts.missing, self._outside, led])


def sensor_table(total: Counts, scorer: BatchScorer) -> pa.Table:
    """A row for each sensor of each group. What isn't known is null, as are the ranges of states."""
    names, groups = scorer.schema.sensors, list(scorer.model.detectors)
    readings, outside, led = np.broadcast_to(total.tally, (3, *total.low.shape))
    reference = _references(scorer).swapaxes(0, 1)
    ranges = np.stack([*reference, total.low, total.high])
    ranges[..., list(scorer.schema.state_features.known)] = np.nan
    with np.errstate(invalid="ignore"):
        shares = np.stack(
            [outside / readings, total.missing / total.watched[:, None], led / led.sum(axis=1)[:, None]]
        )
    shares[:2, np.isnan(total.low) & (total.missing == 0)] = np.nan  # A muted sensor is not read.
    figures = dict(zip(("reference_low", "reference_high", "low", "high"), ranges, strict=True))
    figures |= zip(("outside_share", "missing_share", "alert_share"), np.round(shares, 6), strict=True)
    group, sensor = np.divmod(np.arange(len(groups) * len(names)), len(names))
    columns = {"group": texts(groups).take(to_arrow(group))} if scorer.model.by else {}
    columns |= {"sensor": texts(names).take(to_arrow(sensor)), "rows": to_arrow(total.watched[group])}
    columns |= {
        name: to_arrow(each[group, sensor], np.isnan(each[group, sensor])) for name, each in figures.items()
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))
