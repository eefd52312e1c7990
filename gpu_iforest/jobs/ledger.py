"""All that is kept from one input's scored rows, beside the results themselves."""

from typing import NamedTuple

import pyarrow as pa

from gpu_iforest.jobs.causes import EVENT_SENSORS, Causes
from gpu_iforest.jobs.events import Events
from gpu_iforest.jobs.options import ScoreOptions
from gpu_iforest.jobs.reporting import LISTED
from gpu_iforest.jobs.scorer import Scored, Scorer
from gpu_iforest.jobs.silence import Silences
from gpu_iforest.jobs.tally import Tally

Closed = tuple[Tally, pa.Table | None]
"""An input's tally, and its events if they were asked for."""


class Counts(NamedTuple):
    """`unbroken` are the events with no gap at all, for the longest run of alerts."""

    tally: Tally
    events: Events
    unbroken: Events


class Ledger:
    """Counts an input. For a `part` of one, its `counts` are for the whole input's ledger to `absorb`."""

    def __init__(self, scorer: Scorer, options: ScoreOptions, part: bool = False) -> None:
        self._scorer, self._listed = scorer, bool(options.events or options.report)
        groups, features, gap = len(scorer.detectors), scorer.model.features, options.gap()
        if part:
            events = Events.of_part(groups, gap, features if self._listed else 0)
        else:
            causes = Causes(scorer, max(options.explain or 0, EVENT_SENSORS)) if self._listed else None
            events = Events(groups, gap, options.min_run, causes, None if options.events else LISTED)
        unbroken = Events.of_part(groups, 0, 0) if part else Events(groups, 0)
        self.counts = Counts(Tally.empty(groups, features), events, unbroken)
        self._silences = Silences(groups, features)
        self.counts.tally.silence = self._silences.longest

    def add(self, scored: Scored) -> None:
        self.counts.tally.add(scored, self._scorer.detectors)
        self._silences.add(scored.readings, scored.runs)
        self.counts.events.add(scored)
        self.counts.unbroken.add(scored)

    def absorb(self, part: Counts) -> None:
        """Count the part of the input that comes next."""
        self.counts.tally.merge(part.tally)
        self.counts.events.absorb(part.events)
        self.counts.unbroken.absorb(part.unbroken)

    def close(self, file: str) -> Closed:
        (tally, events, unbroken), model = self.counts, self._scorer.model
        events.finish()
        unbroken.finish()
        tally.events, tally.longest = events.count, unbroken.longest
        groups = list(model.detectors) if model.by else None
        return tally, events.table(file, groups) if self._listed else None
