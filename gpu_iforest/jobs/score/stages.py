"""The stages that one input's rows go through, here or on a worker."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.events import Events
from gpu_iforest.jobs.health.silence import Silences
from gpu_iforest.jobs.health.top_sensors import EVENT_SENSORS, TopSensors
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import LISTED
from gpu_iforest.tables import Batch, Source

Closed = tuple[Counts, pa.Table | None]
"""An input's counts, and its events if they were asked for."""


class PartHealth(NamedTuple):
    """`unbroken` are the events with no gap at all, for the longest run of alerts."""

    counts: Counts
    events: Events
    unbroken: Events


class InputHealth:
    """Counts an input. For a `part` of one, its `parts` are for the whole input to `absorb`."""

    def __init__(self, scorer: BatchScorer, options: ScoreOptions, part: bool = False) -> None:
        self._scorer, self._listed = scorer, bool(options.events or options.report)
        groups, features, gap = len(scorer.detectors), scorer.model.features, options.gap()
        if part:
            events = Events.of_part(groups, gap, features if self._listed else 0)
        else:
            causes = TopSensors(scorer, max(options.explain or 0, EVENT_SENSORS)) if self._listed else None
            events = Events(groups, gap, options.min_run, causes, None if options.events else LISTED)
        unbroken = Events.of_part(groups, 0, 0) if part else Events(groups, 0)
        self.parts = PartHealth(Counts.empty(groups, features), events, unbroken)
        self._silences = Silences(groups, features)
        self.parts.counts.silence = self._silences.longest

    def add(self, scored: ScoredBatch) -> None:
        self.parts.counts.add(scored, self._scorer.detectors)
        self._silences.add(scored.readings, scored.runs)
        self.parts.events.add(scored)
        self.parts.unbroken.add(scored)

    def absorb(self, part: PartHealth) -> None:
        """Count the part of the input that comes next."""
        self.parts.counts.merge(part.counts)
        self.parts.events.absorb(part.events)
        self.parts.unbroken.absorb(part.unbroken)

    def close(self, file: str) -> Closed:
        (counts, events, unbroken), model = self.parts, self._scorer.model
        events.finish()
        unbroken.finish()
        counts.events, counts.longest = events.count, unbroken.longest
        groups = list(model.detectors) if model.by else None
        return counts, events.table(file, groups) if self._listed else None


def score_input(
    scorer: BatchScorer,
    source: Source,
    batches: Iterable[Batch],
    options: ScoreOptions,
    sinks: Sequence[Callable[[ScoredBatch], None]],
) -> None:
    """Score an open input's batches and hand each to the `sinks`.

    The reader works ahead and the writer behind, in threads of their own.
    """
    if not isinstance(options.gap(), int) and not source.time_columns:
        raise InputError(
            f"{source.name}: --merge-gap {options.merge_gap} needs times; name their column with --time"
        )
    for scored in scorer.stream(batches):
        for sink in sinks:
            sink(scored)
        del scored  # A fleet's batch is large, and the next is made before this name is rebound.
