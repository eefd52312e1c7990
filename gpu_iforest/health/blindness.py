"""The watch for silences that are longer than the reference's `Habits` allow.

Rows may stay away for 1.5 times their longest silence that recurs. A dropout, of up to 60 rows or six hours,
is never too long.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpu_iforest.health.charts import summed
from gpu_iforest.health.silence import (
    KNOT,
    SPAN,
    SPELL,
    Coverage,
    WatchedTime,
    ends_of,
    holes,
    joined_spells,
    spans_of,
)
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tables.timing import DROPOUT_ROWS, DROPOUT_TIME, LEEWAY, Pace
from gpu_iforest.ticks import HOUR, NO_TIME, WEEK, YEAR

PATIENCE = 12 * HOUR  # A run that is repeated sooner may well find no new row.
NO_ROWS, NONE_SCORED, UNKNOWN_GROUP, NOTHING = "no rows", "none scored", "unknown group", "nothing scored"
MISSING, FROZEN, UNJUDGED, NO_CONTEXT = "missing", "frozen", "no past", "unknown context"


class Blind(NamedTuple):
    """A silence from `start` to `end`, too long from `opened` on. `sensor` is "" for a whole machine.

    A `hole` has only lasted up to its `end`, as that is the time of a good row.
    """

    group: str
    sensor: str
    trouble: str
    start: int
    opened: int
    end: int
    lasts: bool
    reading: float = np.nan
    hole: bool = False


class Sight:
    """Watches for silences that are too long. Each array has an entry for every group.

    clocks   the time that its rows have reached, or NO_TIME
    scored   the same, for rows that have a score, or that nothing was expected of
    """

    def __init__(self, scorer: Scorer, reading: ReadOptions) -> None:
        self._paces, self._groups = scorer.paces, list(scorer.model.detectors)
        references = scorer.model.references
        outage, stop = np.array([(each.outage, each.stop) for each in references], float).T
        outage = np.where(np.isnan(outage), np.inf, outage)
        stop = np.where(np.isnan(stop), outage, stop)
        if any(reading.where) and reading.where != scorer.schema.where:
            stop = np.maximum(stop, WEEK)  # The reference has not shown how long such stops are.
        self._outage, self._stop = np.maximum(LEEWAY * np.stack([outage, stop]), self._paces.dropout)
        self._channels, self._features = channels_of(scorer.schema.features), scorer.model.features
        self._longest = np.maximum(_most_rows(scorer).T * self._paces.step, self._paces.dropout).T
        self._slowest = np.maximum(self._paces.longest, self._paces.step)
        self._fewest = 1 << int(np.log2(np.clip((self._longest.min(axis=1) // self._slowest).min(), 1, 16)))
        self.clocks, self.scored = np.full((2, len(references)), NO_TIME)
        self.rows, self._scored_rows = Coverage(), Coverage()
        self.spells, self._ended = np.empty(0, SPELL), [np.empty(0, SPELL)]
        self._passed = np.zeros(len(references), np.int64)

    def observe(self, block: Scored, quiet: list[np.ndarray], counts: np.ndarray) -> dict[str, np.ndarray]:
        """`quiet` has masks of (channels, places). Each part's `watched` time goes into its `counts`."""
        runs, inputs, judged = block.runs, counts["input"], ~np.isnan(block.scores)
        elapsed = np.clip(block.steps, 1, runs.each(self._slowest))
        unknown = (block.steps < 0) | runs.each(np.isinf(self._outage))
        np.copyto(elapsed, runs.each(self._paces.step), where=unknown)
        watched = WatchedTime(block.parts, inputs, judged, elapsed)
        spells, counts["watched"] = watched.spells(quiet, block, block.times, self._fewest), watched.lengths
        cut = (spells["start"] == 0) | (spells["end"] == watched.lengths[_parts(counts, spells)])
        spells = spells[cut | self._too_long(spells)]
        timed, reach = (block.ticks != NO_TIME) | (block.readings.clock is Clock.NONE), self._paces.dropout
        rows = scored = spans_of(block.parts, inputs, block.times, timed, reach)
        if not judged.all():
            timed &= judged | runs.gathered(block.readings.planned)
            scored = spans_of(block.parts, inputs, block.times, timed, reach)
        knots = watched.knots(block.times) if len(spells) else np.empty(0, KNOT)
        return {"spells": spells, "knots": knots, "rows": rows, "scored": scored}

    def _too_long(self, spells: np.ndarray) -> np.ndarray:
        return spells["end"] - spells["start"] > self._longest[spells["group"], spells["channel"]]

    def update(self, counts: np.ndarray, tables: dict[str, np.ndarray]) -> None:
        """`counts` are by group and then by input, and have each part's `watched` time."""
        self.rows.add(tables["rows"], self._paces.dropout)
        self._scored_rows.add(tables["scored"], self._paces.dropout)
        spells, knots = tables["spells"].copy(), tables["knots"]
        before, ahead = carried_on(counts, "watched", self._passed, spells, knots)
        spells["start"], spells["end"] = spells["start"] + before, spells["end"] + before
        spells = joined_spells(np.concatenate([self.spells, spells]))
        for at in np.flatnonzero(self._too_long(spells) & (spells["opened"] == NO_TIME)):
            group, channel, start = spells[["group", "channel", "start"]][at].item()
            if (own := knots["group"] == group).any():
                due = start + int(self._longest[group, channel])
                knot = max(np.searchsorted((knots["start"] + ahead)[own], due, "right") - 1, 0)
                spells["opened"][at] = due + (knots["offset"] - ahead)[own][knot]
        lasts = spells["end"] == self._passed[spells["group"]]
        self._ended.append(spells[~lasts & (spells["opened"] != NO_TIME)])
        self.spells = spells[lasts]

    def frozen(self, blames: np.ndarray) -> np.ndarray:
        """Which of the latest block's `blames` come while their sensor is paged as frozen."""
        found, spells = np.zeros(len(blames), bool), np.concatenate([self._ended[-1], self.spells])
        channels, times = blames["sensor"] + self._features, blames["time"]
        for spell in spells[(spells["opened"] != NO_TIME) & np.isin(spells["channel"], channels)]:
            own = (blames["group"] == spell["group"]) & (channels == spell["channel"])
            found |= own & (times > spell["opened"]) & (times <= spell["until"])
        return found

    def _trusted(self, lone_rows: bool = False) -> list[np.ndarray]:
        each = enumerate(zip(np.where(lone_rows, np.inf, self._outage), *self._paces, strict=True))
        return [self.rows.trusted(group, Pace(*pace), outage) for group, (outage, *pace) in each]

    def has_advanced(self) -> bool:
        """Whether this run's rows move any group's clock."""
        each = zip(self._trusted(), self.clocks, strict=True)
        return any(len(own) and own["end"][-1] != clock for own, clock in each)

    def finish(self, clock: Clock, planned: list[np.ndarray], waited_until: int) -> Iterator[Blind]:
        """The silences that were or are too long. `planned` has each group's (periods, 2) skipped times.

        `waited_until` is how far the time has gone on while no row came, or NO_TIME.
        """
        # A lone row sets no clock. Its hole is told only where no other machine's rows can deny it.
        sure = self._trusted()
        spans = self._trusted(lone_rows=True) if len(self.clocks) == 1 else sure
        heard = [own for own in spans if len(own) and own["arrival"][-1]]
        origin = min((int(own["start"][0]) for own in heard), default=NO_TIME)
        self.period = origin, max((int(own["end"][-1]) for own in heard), default=NO_TIME)
        origin = origin if (self.clocks == NO_TIME).all() else max(origin, int(self.clocks.max()))
        pending, waiting = [self.rows.spans[:0]], waited_until != NO_TIME
        for group, own in enumerate(spans):
            alone = len(own) and not clock.dated  # Such clocks need not agree among machines.
            since = int(own["start"][0]) if alone else origin
            since = since if self.clocks[group] == NO_TIME else int(self.clocks[group])
            if since == NO_TIME:
                continue
            reached = int(own["end"][-1]) if len(own) else since
            until = reached if alone and not waiting else max(waited_until, self.period[1], reached)
            yield from self._holes(group, own, planned[group], since, reached, until, waiting)
            reached, later = int(sure[group]["end"][-1]) if len(own) else reached, self.rows.of(group)
            self.clocks[group], self.scored[group] = reached, min(self.scored[group], reached)
            pending += [past_span(group, reached), later[later["start"] > reached][:1]]
        self.rows.spans = np.concatenate(pending)
        self.rows.spans["arrival"] = 0
        self.spells = self.spells[np.isfinite(self._longest[self.spells["group"], self.spells["channel"]])]
        for lasts, spells in ((False, np.concatenate(self._ended)), (True, self.spells)):
            told = spells[spells["opened"] != NO_TIME].tolist()
            for _, group, channel, _, _, since, until, opened, reading in told:
                reached = int(self.clocks[group]) if self.clocks[group] != NO_TIME else until
                opened, end = min(opened, reached), reached if lasts else min(until, reached)
                sensor, trouble = self._channels[channel]
                since = min(since, until)  # The clock may have run back.
                yield Blind(self._groups[group], sensor, trouble, since, opened, end, lasts, reading)
        for end in ("start", "end"):
            self.spells[end] -= self._passed[self.spells["group"]]

    def _holes(
        self,
        group: int,
        spans: np.ndarray,
        planned: np.ndarray,
        since: int,
        reached: int,
        until: int,
        waiting: bool,
    ) -> Iterator[Blind]:
        longest = PATIENCE if waiting and np.isinf(self._outage[group]) else self._outage[group]
        name, outages = self._groups[group], holes(np.r_[ends_of(spans), planned], since, until, longest)
        # The hour that clocks skip early on a Sunday, for summer time, is no hole.
        lengths, into_week = np.diff(outages).ravel(), (outages[:, 1] - 3 * WEEK // 7) % WEEK
        summer = (lengths > HOUR) & (lengths <= HOUR + self._paces.longest[group]) & (into_week < 5 * HOUR)
        for start, end in outages[~summer].tolist():
            lasts = end == until > reached
            yield Blind(name, "", NO_ROWS, start, start + int(longest), end, lasts, hole=True)
        absences = holes(ends_of(spans), since, reached, longest)
        covers = np.r_[ends_of(self._scored_rows.of(group)), planned, absences]
        since = since if self.scored[group] == NO_TIME else int(self.scored[group])
        for start, end in holes(covers, since, reached, stop := self._stop[group]).tolist():
            lasts = end == reached and not (covers[:, 1] == reached).any()
            yield Blind(name, "", NONE_SCORED, start, start + int(stop), end, lasts, hole=not lasts)
        ends = np.minimum(covers[covers[:, 0] <= reached, 1], reached)
        self.scored[group] = min(ends.max(initial=since), reached)


def channels_of(features: Sequence[str]) -> list[tuple[str, str]]:
    """The sensor and the trouble of each channel in which there may be a spell."""
    own = [(name, trouble) for trouble in (MISSING, FROZEN) for name in features]
    return [*own, ("", UNJUDGED), ("", NO_CONTEXT)]


def _most_rows(scorer: Scorer) -> np.ndarray:
    """(groups, channels): how many rows a spell may have."""
    schema, rows = scorer.schema, np.zeros((len(scorer.detectors), 2, scorer.model.features))
    for own, detector, reference in zip(rows, scorer.detectors, scorer.model.references, strict=True):
        if reference.spells is not None:
            own[:] = reference.spells
        else:  # A sensor whose readings were spread out is taken to keep changing.
            own[1] = np.where((np.diff(detector.usual, axis=0) > 0).all(axis=0), 1000, np.inf)
    rows[..., len(schema.sensors) :] = np.inf
    np.copyto(rows, np.inf, where=scorer.muted[:, None])
    context = rows[:, 0, [schema.features.index(name) for name in schema.context]].max(axis=1, initial=0)
    young = np.full(len(rows), DROPOUT_ROWS + scorer.detectors[0].warm_up)
    return np.c_[rows.reshape(len(rows), -1), young, np.maximum(context, DROPOUT_TIME / scorer.paces.step)]


def past_span(group: int, clock: int) -> np.ndarray:
    """What stands for all the rows of earlier runs."""
    return np.array([(0, group, clock - YEAR, clock, 1 << 40, 0)], SPAN)


def _parts(counts: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each record's place among `counts`, which are by group and then by input."""
    return np.searchsorted(counts["group"] << 32 | counts["input"], table["group"] << 32 | table["input"])


def carried_on(counts: np.ndarray, field: str, passed: np.ndarray, *tables: np.ndarray) -> list[np.ndarray]:
    """Add each part's `field` to what its group has `passed`. Gives what had, before each record's part."""
    totals = np.cumsum(counts[field]) - counts[field]
    before = passed[counts["group"]] + totals - totals[np.searchsorted(counts["group"], counts["group"])]
    np.add.at(passed, counts["group"], counts[field])
    return [before[_parts(counts, table)] for table in tables]


def without_past(block: Scored, warm_up: int) -> np.ndarray:
    """The places that follow fewer than `warm_up` rows, and so are judged on their level alone."""
    if not warm_up:
        return np.zeros(len(block.ticks), bool)
    rows = 1 << (warm_up.bit_length() - 1)
    young = summed(block.fresh, 1, rows)
    if rest := warm_up - rows:
        young = young | np.r_[np.zeros(rest, bool), young][: len(young)]
    return young[block.own]
