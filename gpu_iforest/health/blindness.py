"""What a job can't see: times without rows, and spells in which a sensor says nothing new.

Both are intervals, which blocks give in pieces and `united` joins. A spell is measured in watched time,
which stands still between rows that don't follow on, and for rows that are left out.

`Sight` tells of those that are longer than the reference's `Habits` allow. Rows may stay away for 1.5 times
their longest silence that recurs. A dropout, of up to 60 rows or six hours, is never too long.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_iforest.health.charts import summed
from gpu_iforest.pipeline.prepare import Prepared, Runs
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tables.timing import DROPOUT_ROWS, DROPOUT_TIME, LEEWAY, Pace
from gpu_iforest.ticks import HOUR, NO_TIME, WEEK, YEAR

LONE = 2  # rows
SPAN = np.dtype([(name, np.int64) for name in ("input", "group", "start", "end", "rows", "arrival")])
"""A stretch of time that has rows. `arrival` is higher for those whose rows came later in the series."""
_WHEN = "start", "end", "since", "until", "opened"
SPELL = np.dtype([*((name, np.int64) for name in ("input", "group", "channel", *_WHEN)), ("reading", float)])
"""`start` and `end` are watched time. `since` and `until` are its first and last row's time, and `opened` is
when it had lasted too long, or NO_TIME. The first channels are those of `quiet_sensors`.
"""
KNOT = np.dtype([(name, np.int64) for name in ("input", "group", "start", "offset")])
"""From the watched time `start` on, the time is `offset` more than that."""

PATIENCE = 12 * HOUR  # A run that is repeated sooner may well find no new row.
NO_ROWS, NONE_SCORED, UNKNOWN_GROUP, NOTHING = "no rows", "none scored", "unknown group", "nothing scored"
MISSING, FROZEN, UNJUDGED, NO_CONTEXT = "missing", "frozen", "no past", "unknown context"


def united(table: np.ndarray, keys: np.ndarray, reach: Any = 0, **reducers: Callable) -> np.ndarray:
    """Join the intervals of each key that lie within `reach`, which may be one for each interval.

    They come by key and start. A field is that of the first piece, unless it has one of the `reducers`.
    """
    if len(table) < 2:
        return table.copy()
    order = np.lexsort((table["start"], keys))
    ends = table["end"][np.lexsort((table["end"], keys))]
    table, reach = table[order], np.broadcast_to(reach, len(table))[order]
    apart = (np.diff(keys[order]) != 0) | (table["start"][1:] - ends[:-1] > reach[1:])
    found = table[firsts := np.flatnonzero(np.append(True, apart))]
    found["end"] = _last(ends, firsts)
    for name, reducer in reducers.items():
        found[name] = reducer(table[name], firsts)
    return found


def _last(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    return values[np.append(firsts[1:], 0) - 1]


def _joined_spans(spans: np.ndarray, keys: np.ndarray, reach: np.ndarray) -> np.ndarray:
    return united(spans, keys, reach[spans["group"]], rows=np.add.reduceat, arrival=np.maximum.reduceat)


def joined_spells(spells: np.ndarray) -> np.ndarray:
    """With those of one group and channel that touch as one."""
    return united(spells, spells["group"] << 32 | spells["channel"], until=_last)


def spans_of(
    parts: Runs, inputs: np.ndarray, times: np.ndarray, chosen: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """The spans of the `chosen` places of a block. `inputs` has a number for each of its `parts`."""
    bounds = parts.bounds
    if not chosen.all():
        times, bounds = times[chosen], np.searchsorted(np.flatnonzero(chosen), bounds)
    steps, breaks = np.diff(times), np.zeros(len(times) + 1, bool)
    breaks[1:-1] = (steps < 0) | (steps > reach[parts.groups].min(initial=YEAR))
    breaks[bounds] = True
    edges = np.flatnonzero(breaks)
    part, found = np.searchsorted(bounds, edges[:-1], "right") - 1, np.zeros(len(edges) - 1, SPAN)
    found["input"], found["group"], found["arrival"] = inputs[part], parts.groups[part], edges[:-1]
    found["start"], found["end"], found["rows"] = times[edges[:-1]], times[edges[1:] - 1], np.diff(edges)
    return _joined_spans(found, part, reach)


class Coverage:
    """The `spans` of every group so far, by group and start."""

    def __init__(self) -> None:
        self.spans, self._arrived = np.empty(0, SPAN), 0

    def add(self, spans: np.ndarray, reach: np.ndarray) -> None:
        spans = spans[np.lexsort((spans["arrival"], spans["input"]))]
        spans["arrival"] = np.arange(len(spans)) + self._arrived + 1
        self._arrived += len(spans)
        spans = np.concatenate([self.spans, spans])
        self.spans = _joined_spans(spans, spans["group"], reach)

    def of(self, group: int) -> np.ndarray:
        return self.spans[slice(*np.searchsorted(self.spans["group"], [group, group + 1]))]

    def trusted(self, group: int, pace: Pace, outage: float = np.inf) -> np.ndarray:
        """A group's spans up to its clock, which stands where its latest rows are.

        A few rows that lie over a week from all others have a wrong clock, and count for nothing.
        Nor do a first or last row or two that lie over an `outage` from the rest, until more join them.
        """
        spans = self.of(group)
        if len(spans) < 2:
            return spans
        apart = spans["start"][1:] - spans["end"][:-1]
        far = apart > WEEK
        strays = (spans["rows"] <= pace.dropout // pace.step) & np.r_[True, far] & np.r_[far, True]
        strays[[0, -1]] |= (spans["rows"][[0, -1]] <= LONE) & (apart[[0, -1]] > outage)
        strays[spans["rows"].argmax()] = False
        return spans[~strays][: spans["arrival"][~strays].argmax() + 1]


def holes(covers: np.ndarray, since: int, until: int, longer_than: float) -> np.ndarray:
    """(holes, 2): the times from `since` to `until` that lie in none of some (n, 2) `covers`.

    Over a year without rows is no hole: it is another run, or a clock that was set wrongly.
    """
    starts, ends = np.sort(np.clip(covers, since, max(since, until)), axis=0).T
    found = np.column_stack([np.r_[since, ends], np.r_[starts, until]])
    lengths = found[:, 1] - found[:, 0]
    return found[(lengths > longer_than) & (lengths < YEAR)]


def ends_of(spans: np.ndarray) -> np.ndarray:
    """(spans, 2): each one's start and end."""
    return np.column_stack([spans["start"], spans["end"]])


def quiet_sensors(block: Prepared) -> np.ndarray:
    """(2 * features, places) bool: where each has no reading, and then where each repeats its last."""
    values, firsts = block.values.T, block.runs.bounds[:-1]
    quiet = np.empty((2, *values.shape), bool)
    np.isnan(values, out=quiet[0])
    np.equal(values[:, 1:], values[:, :-1], out=quiet[1, :, 1:])
    quiet[1][:, firsts] = values[:, firsts] == block.previous.T
    return quiet.reshape(2 * len(values), -1)


def _starts(quiet: np.ndarray, edge: np.ndarray, least: int) -> np.ndarray:
    """Where a run of (channels, places) `quiet` begins, if it touches an `edge` or has `least` places."""
    # Whether it goes on for `lag` places, and whether it meets an edge in them.
    lasts, reach = quiet.copy(), edge[1:].copy()
    for lag in (1 << power for power in range(least.bit_length() - 1)):
        lasts[:, :-lag] &= lasts[:, lag:] | reach[:-lag]
        reach[:-lag] |= reach[lag:].copy()
    lasts[:, 1:] &= ~quiet[:, :-1]
    opens = np.flatnonzero(edge[:-1])
    lasts[:, opens] = quiet[:, opens]
    return lasts


class WatchedTime:
    """The time that has `elapsed` at a block's `watched` places. It counts from the start of each part.

    `inputs` has a number for each of the `parts`, and `lengths` has each one's watched time.
    """

    def __init__(self, parts: Runs, inputs: np.ndarray, watched: np.ndarray, elapsed: np.ndarray) -> None:
        self._groups, self._inputs, self._places = parts.groups, inputs, np.flatnonzero(watched)
        self._bounds = np.searchsorted(self._places, parts.bounds)
        self._clock = np.append(0, np.cumsum(elapsed[watched], dtype=np.int64))
        self._edge = np.zeros(len(self._clock), bool)
        self._edge[self._bounds] = True
        self.lengths = np.diff(self._clock[self._bounds])

    def _table(self, dtype: np.dtype, at: np.ndarray) -> np.ndarray:
        """Records that start at some of the watched places."""
        part, found = np.searchsorted(self._bounds, at, "right") - 1, np.zeros(len(at), dtype)
        found["input"], found["group"] = self._inputs[part], self._groups[part]
        found["start"] = self._clock[at] - self._clock[self._bounds[part]]
        return found

    def spells(self, quiet: list[np.ndarray], block: Prepared, times: np.ndarray, least: int) -> np.ndarray:
        """Those of masks of (channels, places), if they have `least` places or may be cut short."""
        edge, places, active = self._edge, self._places, [each.any(axis=1) for each in quiet]
        flags = np.concatenate([each[chosen] for each, chosen in zip(quiet, active, strict=True)])
        flags = flags if len(places) == len(times) else flags.take(places, axis=1)
        likely = (flags[:, 1:] & flags[:, :-1]).any(axis=1) | flags[:, edge[1:] | edge[:-1]].any(axis=1)
        likely |= least < 2  # Otherwise a channel needs two in a row, or one at an edge.
        flags, channels = flags[likely], np.flatnonzero(np.concatenate(active))[likely]
        channel, first = np.divmod(np.flatnonzero(_starts(flags, edge, least)), max(len(places), 1))
        backwards = np.flatnonzero(_starts(flags[::-1, ::-1].copy(), edge[::-1], least))
        last = (flags.size - 1 - backwards[::-1]) % max(len(places), 1)
        found = self._table(SPELL, first)
        found["end"] = found["start"] + self._clock[last + 1] - self._clock[first]
        found["since"], found["until"], found["opened"] = times[places[first]], times[places[last]], NO_TIME
        found["channel"] = channels[channel]
        found["reading"] = block.values[places[first], found["channel"] % block.values.shape[1]]
        return found

    def knots(self, times: np.ndarray) -> np.ndarray:
        """Where it begins to run level with the `times` of the block's places."""
        offsets = times[self._places] - self._clock[1:]
        at = np.flatnonzero(self._edge[:-1] | np.append(True, offsets[1:] != offsets[:-1]))
        found = self._table(KNOT, at)
        found["offset"] = offsets[at] + self._clock[at] - found["start"]
        return found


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
