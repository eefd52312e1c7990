"""The watch for silences that are longer than the reference's `Habits` allow.

Rows may stay away for 1.5 times their longest silence that recurs. A dropout, of up to 60 rows or six hours,
is never too long.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_iforest.health.charts import summed
from gpu_iforest.health.silence import (
    SPAN,
    SPELL,
    Coverage,
    ends_of,
    holes,
    joined_spells,
    spans_of,
    spells_of,
)
from gpu_iforest.pipeline.pace import DROPOUT_ROWS, DROPOUT_TIME, HOUR, LEEWAY, NO_TIME, WEEK, YEAR, Pace
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tables.options import muted_places

PATIENCE = 12 * HOUR  # A run that is repeated sooner may well find no new row.
KNOT = np.dtype([(name, np.int64) for name in ("input", "group", "start", "offset")])
"""From the watched time `start` on, the time is `offset` more than that."""
NO_ROWS, NONE_SCORED, MISSING, FROZEN, UNJUDGED, NO_CONTEXT = (
    "no rows",
    "none scored",
    "missing",
    "frozen",
    "no past",
    "unknown context",
)


class Blind(NamedTuple):
    """A silence from `start` to `end`, too long from `opened` on. `feature` is -1 for a whole machine.

    A `hole` has only lasted up to its `end`, as that is the time of a good row.
    """

    group: int
    feature: int
    trouble: str
    start: int
    opened: int
    end: int
    lasts: bool
    reading: float = np.nan
    hole: bool = False


@dataclass
class Sight:
    """Watches for silences that are too long. Each array has an entry for every group.

    clocks   the time that its rows have reached, or NO_TIME
    scored   the same, for rows that have a score, or that nothing was expected of
    """

    scorer: Scorer
    reading: ReadOptions

    def __post_init__(self) -> None:
        scorer, self._paces = self.scorer, self.scorer.paces
        schema, references, detector = scorer.schema, scorer.model.references, scorer.detectors[0]
        self._features, dropout = scorer.model.features, self._paces.dropout
        outage, stop = (
            np.array([np.inf if (usual := getattr(each, name)) is None else usual for each in references])
            for name in ("outage", "stop")
        )
        stop = np.where(np.isinf(stop), outage, stop)
        if any(self.reading.where) and self.reading.where != schema.where:
            stop = np.maximum(stop, WEEK)  # The reference has not shown how long such stops are.
        self._outage, self._stop = (np.maximum(LEEWAY * each, dropout) for each in (outage, stop))
        # Without a record, a sensor whose readings were spread out is taken to keep changing.
        lively = [
            np.where((np.diff(each.usual, axis=0) > 0).all(axis=0), 1000, np.inf) for each in scorer.detectors
        ]
        rows = np.array(
            [
                [np.zeros_like(guess), guess] if each.spells is None else each.spells
                for each, guess in zip(references, lively, strict=True)
            ]
        )
        rows[..., len(schema.sensors) :] = np.inf
        for name, places in muted_places(self.reading, schema).items():
            rows[scorer.groups.numbers[name] if name else slice(None), :, places] = np.inf
        context = rows[:, 0, [schema.features.index(name) for name in schema.context]].max(axis=1, initial=0)
        others = [
            np.full(len(rows), DROPOUT_ROWS + detector.warm_up),
            np.maximum(context, DROPOUT_TIME / self._paces.step),
        ]
        rows = np.column_stack([rows.reshape(len(rows), -1), *others])
        self._longest = np.maximum(rows * self._paces.step[:, None], dropout[:, None])
        self.clocks, self.scored = np.full((2, len(rows)), NO_TIME)
        self.rows, self._scored_rows = Coverage(), Coverage()
        self.spells, self._ended = np.empty(0, SPELL), [np.empty(0, SPELL)]
        self._passed = np.zeros(len(rows), np.int64)

    def observe(
        self, block: Scored, quiet: list[np.ndarray], inputs: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each part's watched time, and the block's tables. `quiet` has masks of (channels, places)."""
        parts, runs, paces, watched = block.parts, block.runs, self._paces, ~np.isnan(block.scores)
        elapsed = np.clip(block.steps, 1, runs.each(np.maximum(paces.longest, paces.step)))
        unknown = (block.steps < 0) | runs.each(np.isinf(self._outage))
        elapsed = np.where(unknown, runs.each(paces.step), elapsed) if unknown.any() else elapsed
        fewest = (self._longest.min(axis=1) // np.maximum(paces.longest, paces.step)).min()
        spells, part, first, last, lengths = spells_of(
            quiet, parts, watched, elapsed, 1 << int(np.log2(np.clip(fewest, 1, 16)))
        )
        spells["input"], spells["since"], spells["until"] = (
            inputs[part],
            block.times[first],
            block.times[last],
        )
        spells["reading"] = block.values[first, spells["channel"] % self._features]
        edge = (spells["start"] == 0) | (spells["end"] == lengths[part])
        spells = spells[
            edge | (spells["end"] - spells["start"] > self._longest[spells["group"], spells["channel"]])
        ]
        timed = (block.ticks != NO_TIME) | (block.readings.clock is Clock.NONE)
        reach = paces.dropout
        rows = spans_of(parts, inputs, block.times, timed, reach)
        scored = (
            rows
            if watched.all()
            else spans_of(
                parts, inputs, block.times, timed & (watched | runs.gathered(block.readings.planned)), reach
            )
        )
        knots = _knots(block, inputs, watched, elapsed) if len(spells) else np.empty(0, KNOT)
        return lengths, {"spells": spells, "knots": knots, "rows": rows, "scored": scored}

    def update(self, counts: np.ndarray, tables: dict[str, np.ndarray]) -> None:
        """`counts` are by group and then by input, and have each part's `watched` time."""
        self.rows.add(tables["rows"], self._paces.dropout)
        self._scored_rows.add(tables["scored"], self._paces.dropout)
        spells, knots = tables["spells"].copy(), tables["knots"].copy()
        before = carried_on(counts, "watched", self._passed)
        spells["start"], spells["end"] = (spells[end] + before(spells) for end in ("start", "end"))
        knots["start"], knots["offset"] = knots["start"] + before(knots), knots["offset"] - before(knots)
        spells = joined_spells(np.concatenate([self.spells, spells]), self._longest.shape[1])
        longest = self._longest[spells["group"], spells["channel"]]
        for at in np.flatnonzero((spells["end"] - spells["start"] > longest) & (spells["opened"] == NO_TIME)):
            own, due = knots[knots["group"] == spells["group"][at]], spells["start"][at] + int(longest[at])
            if len(own):
                spells["opened"][at] = (
                    due + own["offset"][max(np.searchsorted(own["start"], due, "right") - 1, 0)]
                )
        lasts = spells["end"] == self._passed[spells["group"]]
        self._ended.append(spells[~lasts & (spells["opened"] != NO_TIME)])
        self.spells = spells[lasts]

    def _trusted(self, lone_rows: bool = False) -> list[np.ndarray]:
        each = enumerate(zip(np.where(lone_rows, np.inf, self._outage), *self._paces, strict=True))
        return [self.rows.trusted(group, Pace(*pace), outage) for group, (outage, *pace) in each]

    def has_advanced(self) -> bool:
        """Whether this run's rows move any group's clock."""
        return any(
            len(own) and own["end"][-1] != clock
            for own, clock in zip(self._trusted(), self.clocks, strict=True)
        )

    def finish(self, clock: Clock, planned: list[np.ndarray], waited_until: int) -> Iterator[Blind]:
        """The silences that were or are too long. `planned` has each group's (periods, 2) skipped times.

        `waited_until` is how far the time has gone on while no row came, or NO_TIME.
        """
        # A lone row sets no clock. Its hole is told only where no other machine's rows can deny it.
        sure = self._trusted()
        spans = self._trusted(lone_rows=True) if len(self.clocks) == 1 else sure
        heard = [own for own in spans if len(own) and own["arrival"][-1]]
        now = max([waited_until, *(int(own["end"][-1]) for own in heard)])
        origin = min((int(own["start"][0]) for own in heard), default=NO_TIME)
        self.period = origin, max([origin, *(int(own["end"][-1]) for own in heard)])
        origin = origin if (self.clocks == NO_TIME).all() else max(origin, int(self.clocks.max()))
        pending = []
        for group, own in enumerate(spans):
            alone = len(own) and not clock.dated  # Such clocks need not agree among machines.
            since = int(own["start"][0]) if alone else origin
            since = since if self.clocks[group] == NO_TIME else int(self.clocks[group])
            reached = int(own["end"][-1]) if len(own) else since
            until = reached if alone and waited_until == NO_TIME else max(now, reached)
            if since != NO_TIME:
                yield from self._holes(
                    group, own, planned[group], since, reached, until, waited_until != NO_TIME
                )
                reached = int(sure[group]["end"][-1]) if len(own) else reached
                self.clocks[group], self.scored[group] = reached, min(self.scored[group], reached)
                later = self.rows.of(group)
                pending += [
                    np.array([(0, group, reached - YEAR, reached, 1 << 40, 0)], SPAN),
                    later[later["start"] > reached][:1],
                ]
        self.rows.spans = np.concatenate([self.rows.spans[:0], *pending])
        self.rows.spans["arrival"] = 0
        self.spells = self.spells[np.isfinite(self._longest[self.spells["group"], self.spells["channel"]])]
        for lasts, spells in ((False, np.concatenate(self._ended)), (True, self.spells)):
            for _, group, channel, _, _, since, until, opened, reading in spells[
                spells["opened"] != NO_TIME
            ].tolist():
                kind, feature = divmod(channel, self._features)
                if kind >= 2:
                    kind, feature = channel - 2 * self._features + 2, -1
                trouble = (MISSING, FROZEN, UNJUDGED, NO_CONTEXT)[kind]
                reached = int(self.clocks[group]) if self.clocks[group] != NO_TIME else until
                end = reached if lasts else min(until, reached)
                yield Blind(group, feature, trouble, since, min(opened, reached), end, lasts, reading)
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
        outages = holes(np.r_[ends_of(spans), planned], since, until, longest)
        # The hour that clocks skip early on a Sunday, for summer time, is no hole.
        lengths, into_week = np.diff(outages).ravel(), (outages[:, 1] - 3 * WEEK // 7) % WEEK
        outages = outages[
            ~((lengths > HOUR) & (lengths <= HOUR + self._paces.longest[group]) & (into_week < 5 * HOUR))
        ]
        for start, end in outages.tolist():
            yield Blind(
                group, -1, NO_ROWS, start, start + int(longest), end, end == until > reached, hole=True
            )
        covers = np.r_[
            ends_of(self._scored_rows.of(group)), planned, holes(ends_of(spans), since, reached, longest)
        ]
        since = since if self.scored[group] == NO_TIME else int(self.scored[group])
        for start, end in holes(covers, since, reached, self._stop[group]).tolist():
            lasts = end == reached and not (covers[:, 1] == reached).any()
            yield Blind(
                group, -1, NONE_SCORED, start, start + int(self._stop[group]), end, lasts, hole=not lasts
            )
        ends = np.minimum(covers[covers[:, 0] <= reached, 1], reached)
        self.scored[group] = min(ends.max(initial=since), reached)


def carried_on(counts: np.ndarray, field: str, passed: np.ndarray) -> Any:
    """Add each part's `field` to what its group has `passed`.

    Gives a function of a table with `group` and `input`: what had passed before each record's part.
    """
    keys, totals = (
        counts["group"].astype(np.int64) << 32 | counts["input"],
        np.cumsum(counts[field]) - counts[field],
    )
    before = passed[counts["group"]] + totals - totals[np.searchsorted(counts["group"], counts["group"])]
    np.add.at(passed, counts["group"], counts[field])
    return lambda table: before[np.searchsorted(keys, table["group"].astype(np.int64) << 32 | table["input"])]


def without_past(block: Scored, warm_up: int) -> np.ndarray:
    """The places that follow fewer than `warm_up` rows, and so are judged on their level alone."""
    if not warm_up:
        return np.zeros(len(block.ticks), bool)
    rows = 1 << (warm_up.bit_length() - 1)
    young = summed(block.fresh, 1, rows)
    if rest := warm_up - rows:
        young = young | np.r_[np.zeros(rest, bool), young][: len(young)]
    return young[block.own]


def _knots(block: Scored, inputs: np.ndarray, watched: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
    at = np.flatnonzero(watched)
    bounds, clock = np.searchsorted(at, block.parts.bounds), np.r_[0, np.cumsum(elapsed[at])]
    offsets = block.times[at] - clock[1:]
    changes = np.r_[True, offsets[1:] != offsets[:-1], False]
    changes[bounds] = True
    rows = np.flatnonzero(changes[:-1])
    part, found = np.searchsorted(bounds, rows, "right") - 1, np.zeros(len(rows), KNOT)
    found["input"], found["group"] = inputs[part], block.parts.groups[part]
    found["start"], found["offset"] = clock[rows] - clock[bounds[part]], offsets[rows] + clock[bounds[part]]
    return found
