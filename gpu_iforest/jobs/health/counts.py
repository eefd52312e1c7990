"""What is counted while an input is scored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.jobs.batches import ScoredBatch
from gpu_iforest.jobs.health.holes import FROM, TO, has_zone, joined_spans, no_spans, spans_of
from gpu_iforest.jobs.health.out_of_range import far_sensors, out_of_range_scores
from gpu_iforest.jobs.health.top_sensors import merged_samples
from gpu_iforest.jobs.left_out import EVERY_GROUP, undecided_rows

NAMED_UNSEEN = 100  # A wrong --by column could have as many names as rows.

_MERGE: dict[str, Any] = {
    "low": np.fmin,
    "high": np.fmax,
    "out_of_range": np.fmax,
    "longest": np.maximum,
    "silence": np.maximum,
    "spell": lambda _, later: later,
    "spans": joined_spans,
    "zoned": max,
    "skipped": lambda earlier, later: later if len(later) else earlier,
    "sample": merged_samples,
}


@dataclass
class Counts:
    """Counts for an input, or part of one, that `merge` adds up.

    grouped, scored, alerts  (groups,) int64: rows of each group, those with a score, and those flagged
    left_out                 (groups,) int64: those of `grouped` that are left out, with all their readings
    longest                  (groups,) int64: the longest unbroken run of alerts
    out_of_range             (groups,) float64: the highest score of a row far out of range, or NaN
    far                      (groups, features) bool: the sensors that were far out in such a batch
    missing                  (groups, features) int64: cells without a reading, unless the sensor is muted
    undecided                (groups, features) int64: rows that --where left out for want of this reading
    silence                  (groups, features) int64: the most rows on end without a new reading
    low, high                (groups, features) float64: the extreme readings in their own units, or NaN
    spans                    (groups, 4) float64: the first and last time, and the longest hole between
    spell                    (2, groups) int64: the rows and alerts of a run of alerts that has not ended
    tally                    (3, groups, features) float64, or one 0 unless a `Tally` was kept: the readings,
                             those outside the reference's range, and the alerts that each sensor leads
    skipped                  (periods, 3) float64: the `timed_periods` of --skip-periods
    sample                   a few of the alerts, from which `LeadingSensors` tells which sensors lead them
    """

    grouped: np.ndarray
    scored: np.ndarray
    alerts: np.ndarray
    longest: np.ndarray
    out_of_range: np.ndarray
    missing: np.ndarray
    silence: np.ndarray
    low: np.ndarray
    high: np.ndarray
    spans: np.ndarray
    left_out: np.ndarray
    far: np.ndarray
    undecided: np.ndarray
    sample: np.ndarray = field(default_factory=lambda: np.empty(0))
    spell: np.ndarray = field(default_factory=lambda: np.zeros((2, 1), np.int64))
    tally: np.ndarray = field(default_factory=lambda: np.zeros(1))
    skipped: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    rows: int = 0
    events: int = 0
    seen: int = 0  # rows that a state has had before, which are not among `rows`
    seen_files: int = 0  # the same, for whole files, whose rows are not counted
    zoned: int = 0  # 1 if the `spans` are in UTC, as the input has time zones
    without_past: int = 0
    unknown_context: int = 0  # rows whose context is missing, or beyond the reference's
    unseen: Counter[str] = field(default_factory=Counter)
    bad_cells: Counter[str] = field(default_factory=Counter)

    @classmethod
    def empty(cls, groups: int, features: int) -> "Counts":
        grouped, scored, alerts, longest = np.zeros((4, groups), np.int64)
        low, high = np.full((2, groups, features), np.nan)
        missing, silence, undecided = np.zeros((3, groups, features), np.int64)
        return cls(
            grouped,
            scored,
            alerts,
            longest,
            np.full(groups, np.nan),
            missing,
            silence,
            low,
            high,
            no_spans(groups),
            np.zeros(groups, np.int64),
            np.zeros((groups, features), bool),
            undecided,
        )

    @property
    def is_old(self) -> bool:
        """Whether there are rows, but a state has had them all."""
        return not self.rows and bool(self.seen or self.seen_files)

    @property
    def watched(self) -> np.ndarray:
        """(groups,): the rows that were not left out."""
        return self.grouped - self.left_out

    @property
    def unplanned(self) -> np.ndarray:
        """The `spans`, with each hole shortened by the part of it that is skipped."""
        spans = self.spans.copy()
        spans[:, TO] -= self.planned(spans[:, FROM], spans[:, TO])
        return spans

    def planned(self, starts: np.ndarray | float, ends: np.ndarray | float) -> np.ndarray:
        """(groups,): how much of the time from `starts` to `ends` is skipped for each group."""
        planned = np.zeros(len(self.grouped))
        starts, ends, _ = np.broadcast_arrays(starts, ends, planned)
        for group in np.flatnonzero(ends > starts).tolist() if len(self.skipped) else ():
            own = self.skipped[np.isin(self.skipped[:, 0], [EVERY_GROUP, int(group)])][:, 1:]
            opens, closes = np.sort(np.clip(own, starts[group], ends[group]), axis=0).T
            planned[group] = np.sum(closes - np.maximum(opens, np.r_[opens[:1], closes[:-1]]))
        return planned

    def add(self, scored: ScoredBatch, detectors: list[Detector]) -> None:
        self.rows += len(scored.batch)
        self.without_past += scored.without_past
        self.bad_cells += Counter(scored.batch.bad_cells)
        self._name_unseen(scored.unseen)
        runs = scored.runs
        at = runs.groups
        if not len(at):
            return
        scores = runs.gathered(scored.scores)
        self.spans = joined_spans(self.spans, spans_of(scored.batch, runs, len(self.spans)))
        self.zoned = self.zoned or int(has_zone(scored.batch))
        self.grouped[at] += runs.sizes
        self.scored[at] += runs.sizes - _counts(np.isnan(scores), runs.bounds)
        self.alerts[at] += _counts(runs.gathered(scored.alerts), runs.bounds)
        highest = out_of_range_scores(scored, detectors)
        self.out_of_range = np.fmax(self.out_of_range, highest)
        for group, span in runs.slices() if not np.isnan(highest).all() else ():
            if not np.isnan(highest[group]):
                ends = [end.reduce(scored.readings[span]) for end in (np.fmin, np.fmax)]
                self.far[group] |= far_sensors(detectors[group], np.stack(ends))
        self.left_out[at] += runs.sizes
        for column, blank in undecided_rows(scored.batch, scored.levels):
            self.undecided[at, column] += _counts(runs.gathered(blank), runs.bounds)
        self._add_readings(scored, detectors)

    def _add_readings(self, scored: ScoredBatch, detectors: list[Detector]) -> None:
        runs, readings = scored.watched
        at, starts, columns = runs.groups, runs.bounds[:-1], readings.T
        if not len(at):
            return
        self.left_out[at] -= runs.sizes
        for group, span in runs.slices() if detectors[0].context else ():
            if context := detectors[group].context:
                self.unknown_context += int(context.unknown(readings[span]).sum())
        # A minimum is NaN only where there is a gap, which spares whole columns the search for one.
        low = np.minimum.reduceat(columns, starts, axis=1)
        for column in {*np.flatnonzero(np.isnan(low).any(axis=1)).tolist()} - {*scored.batch.source.muted}:
            gaps = np.isnan(runs.gathered(scored.levels[:, column]))  # A first reading has no step.
            self.missing[at, column] += _counts(gaps, runs.bounds)
            low[column] = np.fmin.reduceat(columns[column], starts)
        self.low[at] = np.fmin(self.low[at], low.T)
        self.high[at] = np.fmax(self.high[at], np.fmax.reduceat(columns, starts, axis=1).T)

    def _name_unseen(self, unseen: Mapping[str, int]) -> None:
        for name, rows in unseen.items():
            if name in self.unseen or len(self.unseen) < NAMED_UNSEEN:
                self.unseen[name] += rows

    def merge(self, other: "Counts") -> None:
        self._name_unseen(other.unseen)
        for name in vars(self).keys() - {"unseen"}:
            ours, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, _MERGE[name](ours, theirs) if name in _MERGE else ours + theirs)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in vars(self).items()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Counts":
        kinds: dict[type, Any] = {list: np.array, dict: Counter, int: int}
        return cls(**{name: kinds[type(value)](value) for name, value in saved.items()})


def _counts(mask: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many are set between each pair of bounds."""
    return np.diff(np.searchsorted(np.flatnonzero(mask), bounds))
