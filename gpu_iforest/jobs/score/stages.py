"""The stages that one input's rows go through, here or on a worker."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.causes import Causes
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.events import Events
from gpu_iforest.jobs.health.moved import PAUSE, Spells
from gpu_iforest.jobs.health.sensors import Tally
from gpu_iforest.jobs.health.silence import Silences
from gpu_iforest.jobs.health.top_sensors import EVENT_SENSORS, AlertSample, merged_samples
from gpu_iforest.jobs.history import History
from gpu_iforest.jobs.left_out import timed_periods
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import LISTED, InputTimeline
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.tables import Batch, Source


def score_input(
    batches: Iterable[Batch],
    scorer: BatchScorer,
    results: Results,
    health: "InputHealth",
    timeline: InputTimeline | None = None,
    history: History | None = None,
) -> None:
    """Take an input's rows from batches to results. The reader and the writer have threads of their own."""
    history = scorer.history() if history is None else history
    for rows in history.through(scorer.joined(batches)):  # by group, with counters' steps and earlier rows
        scored = scorer.score(rows)  # each group by its detector, on the backend
        results.add(scored)  # the output's rows and columns
        health.add(scored)  # counts, silences and events, for the summary and its findings
        if timeline:
            timeline.add(scored)  # for the report
        del rows, scored  # A fleet's batch is large, so it is freed before the next is made.
    health.sample_alerts()


def require_times(source: Source, options: ScoreOptions) -> None:
    if not isinstance(options.gap(), int) and not source.time_columns:
        raise InputError(
            f"{source.name}: --merge-gap {options.merge_gap} needs times; name their column with --time"
        )


class InputHealth:
    """The counts and events of an input, or of a `part` that the whole input's health will `absorb`."""

    def __init__(self, scorer: BatchScorer, options: ScoreOptions, part: bool = False) -> None:
        self._scorer, self._listed = scorer, bool(options.events or options.report)
        groups, features, gap = len(scorer.detectors), scorer.model.features, options.gap()
        causes = Causes(scorer, max(options.explain or 0, EVENT_SENSORS)) if self._listed else None
        if part:
            events = Events.of_part(groups, gap, causes)
        else:
            events = Events(groups, gap, options.min_run, causes, None if options.events else LISTED)
        unbroken = Events.of_part(groups, 0) if part else Events(groups, 0)
        spells = Events.of_part(groups, PAUSE) if part else Spells(groups)
        tally = Tally(scorer) if options.sensors or options.report else None
        self._silences = Silences(groups, features, stepped=scorer.schema.stepped_features.places)
        self.tracked = Tracked(
            Counts.empty(groups, features), events, unbroken, spells, tally, self._silences
        )
        self._alerts = AlertSample(scorer)
        self.tracked.counts.silence = self._silences.longest

    def add(self, scored: ScoredBatch) -> None:
        self.tracked.counts.add(scored, self._scorer.detectors)
        if scored.batch.source.options.skip_periods and len(scored.batch):
            self.tracked.counts.skipped = timed_periods(scored.batch, self._scorer.groups)
        runs, readings = scored.watched
        self._silences.add(readings, runs)
        self._silences.longest[:, scored.batch.source.muted] = 0
        counts = self.tracked.counts
        for name, places in scored.batch.source.muted_in.items():
            for each in (counts.missing, counts.undecided, self._silences.longest):
                each[self._scorer.groups.numbers[name], places] = 0
        self._alerts.add(scored)
        self.tracked.events.add(scored)
        self.tracked.unbroken.add(scored)
        # Rows that are left out, as while a machine stands still, don't end a spell.
        self.tracked.spells.add(
            scored if scored.batch.left_out is None else replace(scored, runs=scored.watched[0])
        )
        if self.tracked.tally:
            self.tracked.tally.add(scored)

    def sample_alerts(self) -> None:
        """Put a sample of the alerts so far into the counts."""
        counts = self.tracked.counts
        counts.sample = merged_samples(counts.sample, self._alerts.take())
        self._alerts = AlertSample(self._scorer)

    def absorb(self, part: "Tracked") -> None:
        """Add the part of the input that comes next."""
        self.tracked.counts.merge(part.counts)
        self._silences.absorb(part.silences)
        self.tracked.counts.silence = self._silences.longest
        self.tracked.events.absorb(part.events)
        self.tracked.unbroken.absorb(part.unbroken)
        self.tracked.spells.absorb(part.spells)
        if self.tracked.tally and part.tally:
            self.tracked.tally.merge(part.tally)

    def finish(self, hold: bool = False) -> tuple[Counts, Iterator[pa.Table]]:
        """The input's counts, and its events if asked for. With `hold`, those that may go on stay open."""
        counts, events, unbroken, spells, tally, _ = self.tracked
        assert isinstance(spells, Spells)
        counts.spell = spells.ongoing()
        if tally:
            counts.tally = tally.finish(counts, self._scorer)
        events.finish(hold)
        unbroken.finish()
        counts.events, counts.longest = events.count, unbroken.longest
        return counts, events.tables() if self._listed else iter(())


class Tracked(NamedTuple):
    """All that a worker sends of a part. `unbroken` are the events with no gap, for the longest run."""

    counts: Counts
    events: Events
    unbroken: Events
    spells: Events
    tally: Tally | None
    silences: Silences
