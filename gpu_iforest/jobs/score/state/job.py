"""A scoring job that goes on from a state, and leaves one for the next."""

import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.fit.run import Fitted
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.findings import ANOMALY, BLIND, Finding
from gpu_iforest.jobs.health.holes import (
    FIRST,
    FROM,
    HOUR,
    LAST,
    SECOND,
    TO,
    Rhythm,
    joined_spans,
    moment,
    no_spans,
)
from gpu_iforest.jobs.health.streaks import Streaks
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.outputs import Task, is_folder, plan
from gpu_iforest.jobs.score.job import Job
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import InputTimeline
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.jobs.score.stages import InputHealth, score_input
from gpu_iforest.jobs.score.state.past import Past
from gpu_iforest.jobs.score.state.seen import NewRows, fingerprint, in_time_order
from gpu_iforest.jobs.score.summary import Summary
from gpu_iforest.tables import Batch

REMEMBERED_FILES = 100  # beyond those among this run's inputs
PATIENCE = 12 * HOUR  # A run that is repeated sooner may well find no new row.


class CarriedHealth(InputHealth):
    """An input's health, which starts from the `past` and leaves its own end there."""

    def __init__(self, scorer: BatchScorer, options: ScoreOptions, past: Past, rhythm: Rhythm) -> None:
        super().__init__(scorer, options)
        self._past, self._rhythm, self._streaks = past, rhythm, Streaks(past.groups["streak"])
        self._events = {"events": self.tracked.events, "spells": self.tracked.spells}
        if past.trackers:
            self._silences.restore(past.trackers["silences"], past.numbers, past.columns)
            for name, events in self._events.items():
                events.restore(past.trackers[name], past.numbers, past.alike)

    def add(self, scored: ScoredBatch) -> None:
        super().add(scored)
        self._streaks.add(scored)

    def finish(self, hold: bool = True) -> tuple[Counts, Iterator[pa.Table]]:
        counts, events = super().finish(hold)
        saved = {name: events.saved() for name, events in self._events.items()}
        self._past.keep(saved | {"silences": self._silences.saved()})
        counts.longest = np.maximum(counts.longest, self._streaks.longest)
        counts.spell = counts.spell * (counts.alerts > 0)
        self._past.groups["streak"] = self._streaks.current
        self._carry_times(counts.spans)
        return counts, events

    def _carry_times(self, spans: np.ndarray) -> None:
        """The hole before an input's first row is one of its own, unless it has been a finding already."""
        groups, before = self._past.groups, no_spans(len(spans))
        before[:, :FROM] = np.where(groups["reported"], np.nan, groups["last"])[:, None]
        # A lone row after a hole may have a wrong clock, which would make all later rows look old.
        lone = self._rhythm.holes(spans) & (spans[:, TO] == spans[:, LAST])
        groups["last"] = np.fmax(groups["last"], np.where(lone, spans[:, FROM], spans[:, LAST]))
        groups["reported"] = np.where(np.isnan(spans[:, LAST]), groups["reported"], lone)
        spans[:, FROM:] = joined_spans(before, spans)[:, FROM:]
        if np.isfinite(newest := np.fmax.reduce(groups["last"], initial=self._past.newest)):
            self._past.facts["newest"] = float(newest)


class CarryingJob(Job):
    """Its inputs are one series with those of the runs before. Hold the state's lock while it lives."""

    def __init__(self, model: Model, inputs: Inputs, options: ScoreOptions, state: str) -> None:
        super().__init__(model, inputs, options)
        self._state, self._past, self._rhythm = state, Past(state, self.scorer), Rhythm(model)
        self._heard = np.isfinite(self._past.groups["last"]) & ~self._past.groups["reported"]
        self._prints = {path: fingerprint(path, inputs.options) for path in inputs.paths}
        known = set(self._past.facts["files"])
        self._known = {path for path, mark in self._prints.items() if mark in known}

    def run(self, tasks: Sequence[Task], fitted: Fitted | None = None) -> Summary:
        """The state is written last, and only if every input was read: a run that fails can be repeated."""
        inputs, paths = self.inputs, self.inputs.paths
        due = [path for path in paths if path not in self._known]
        output = self.options.output if is_folder(self.options.output) else tasks[0].output
        try:  # With no new file, the last one is read for its columns.
            inputs.start(in_time_order(due, inputs, self.scorer.schema) or paths[-1:])
            self._unread = len(paths) - len(inputs.paths)
            summary = super().run(plan(inputs.paths, output))
        except BaseException:
            inputs.start(paths)
            raise
        if inputs.left_out or summary.with_status("failed"):
            message = f"{self._state} stays as it was: mend or remove the bad input, and run this again"
            warnings.warn(message, DataWarning, 2)
            return summary
        marks = dict.fromkeys(filter(None, self._prints.values()))
        older = [mark for mark in self._past.facts["files"] if mark not in marks]
        self._past.facts["files"] = [*older[-REMEMBERED_FILES:], *marks]
        self._past.save()
        return summary

    def score_rows(
        self, path: str, batches: Iterable[Batch], results: Results, timeline: InputTimeline | None
    ) -> tuple[Counts, Iterator[pa.Table]]:
        past = self._past
        rows = NewRows(self.scorer.groups, np.append(past.groups["last"], past.newest))
        if known := path in self._known:
            batches = [next(iter(batches)).take(np.arange(0))]
        self._health = CarriedHealth(self.scorer, self.options, past, self._rhythm)
        score_input(rows.of(batches), self.scorer, results, self._health, timeline, past.history)
        counts, events = self._health.finish()
        counts.seen, counts.seen_files = rows.dropped, int(known)
        return counts, events

    def open_events(self, path: str) -> list[pa.Table]:
        listed = self.options.events or self.options.report
        return [self._health.tracked.events.open_table()] if listed and path == self.inputs.paths[-1] else []

    def conclude(self, summary: Summary, seconds: float) -> None:
        groups, total = self._past.groups, summary.total
        absent = total.grouped == 0
        total.spans[absent, LAST] = groups["last"][absent]
        total.spans[self._heard & ~absent, FIRST] = np.fmin.reduce(total.spans[:, FIRST])  # not late
        super().conclude(summary, seconds)
        total.seen_files += self._unread
        if summary.with_status("failed"):
            return
        summary.open_events = self._still_open()
        self._add_up_alerts(summary)
        if total.rows or self._past.facts["fed"] is None:
            self._past.facts["fed"] = time.time()
        elif not summary.has(BLIND):
            self._miss_new_rows(summary)
        silent, _, stopped = summary.rules.quiet_groups(total)
        groups["reported"] |= silent | stopped | (not total.rows and summary.has(BLIND))

    def _still_open(self) -> list[dict[str, Any]]:
        """Rows of the events table or, if there is none, only their groups and alerts."""
        if tables := self.open_events(self.inputs.paths[-1]):
            return list(tables[0].to_pylist())
        names, events = list(self.scorer.model.detectors), self._past.trackers["events"]["events"]
        kept = events[events["alerts"] >= self.options.min_run][["group", "alerts"]]
        return [{"group": names[group] or None, "alerts": alerts} for group, alerts in kept.tolist()]

    def _add_up_alerts(self, summary: Summary) -> None:
        """Short runs can have too many alerts between them, though each alone could be chance."""
        groups, total, rules = self._past.groups, summary.total, summary.rules
        both = replace(total, scored=groups["scored"] + total.scored, alerts=groups["alerts"] + total.alerts)
        if total.alerts.any() and not summary.has(ANOMALY):
            summary.note(summary.too_many(both, "this run and earlier ones"))
        building = (both.alerts > rules.plausible * both.scored) & (not summary.has(ANOMALY))
        groups["scored"], groups["alerts"] = both.scored * building, both.alerts * building

    def _miss_new_rows(self, summary: Summary) -> None:
        """An export that has stopped leaves the same file there night after night."""
        waited = (time.time() - self._past.facts["fed"]) * SECOND
        if waited > np.fmax(PATIENCE, np.fmin.reduce(self._rhythm.hole)):
            since = f" after {moment(self._past.newest)}" if np.isfinite(self._past.newest) else ""
            summary.note([Finding(BLIND, summary.files[-1]["input"], f"there is still no new row{since}")])
