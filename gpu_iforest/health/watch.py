"""The trackers of one series, and the two steps by which they follow it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_iforest.health.blame import BLAME, Blamer, Limits, with_counts
from gpu_iforest.health.blindness import NOTHING, UNKNOWN_GROUP, Blind, Sight, without_past
from gpu_iforest.health.events import Events
from gpu_iforest.health.incidents import BLIND, Incidents
from gpu_iforest.health.pages import Wording
from gpu_iforest.health.silence import SPAN, quiet_sensors
from gpu_iforest.health.tally import Tally
from gpu_iforest.health.timeline import binned, point_type, thinned
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import ReadOptions
from gpu_iforest.ticks import DAY, NO_TIME

HANDFUL = 10  # rows of an unknown group on one date
_TIMES = {"since", "time", "until", "offset"}  # the fields that hold times, but for a span's


@dataclass
class Observation:
    """What a block says, as tables whose every record has its `input`. It needs no earlier block."""

    clock: Clock
    tables: dict[str, np.ndarray]

    def inputs(self) -> list[int]:
        """The numbers of those that have rows."""
        return sorted({*self.tables["counts"]["input"].tolist(), *self.tables["unseen"]["input"].tolist()})

    def of_inputs(self, first: int, last: int, renumbered: int = 0) -> "Observation":
        """The records of some inputs, with so much added to their numbers."""
        tables = {}
        for name, table in self.tables.items():
            tables[name] = table[(table["input"] >= first) & (table["input"] <= last)]
            tables[name]["input"] += renumbered
        return Observation(self.clock, tables)


@dataclass
class Watch:
    """`observe` may run anywhere. `update` takes the observations in order, and `finish` ends a run.

    `events` names sensors or only counts, as it was made to. With `ranges`, the tally has each sensor's. With
    `drawn`, a `timeline` of the scores is kept.
    """

    scorer: Scorer
    reading: ReadOptions
    events: Events
    limit: tuple[str, ...] = ()
    remind: int = 0
    ranges: bool = False
    drawn: bool = False
    clock: Clock | None = None
    rows_before: int = 0
    """The time that earlier inputs without a clock count for."""

    def __post_init__(self) -> None:
        scorer, self.reading = self.scorer, self.scorer.schema.fill(self.reading)
        self._blamer, self._limits = Blamer(scorer), Limits(scorer, self.limit or scorer.model.limits)
        self.tally, self.sight = Tally(scorer, self.ranges), Sight(scorer, self.reading)
        self.incidents = Incidents(scorer, self._limits, self.remind)
        self.timeline, self._told_until = np.empty(0, point_type(2) if self.drawn else None), NO_TIME
        self.files: list[str] = []
        self.offsets: dict[int, int] = {}
        """What is added to the times of each input that has no clock."""

    def begin(self, files: list[str]) -> None:
        """Name the inputs, in the order of their numbers."""
        self.files, self.events.files = files, dict(enumerate(files))

    @property
    def shape(self) -> list[object]:
        """What else than the options decides which figures an observation has."""
        return [self.ranges, self.events.open.dtype.itemsize, BLAME.itemsize]

    def observe(self, block: Scored) -> Observation:
        detector, quiet, scored = self.scorer.detectors[0], quiet_sensors(block), ~np.isnan(block.scores)
        young, unknown = without_past(block, detector.warm_up) & scored, np.zeros(len(scored), bool)
        for group, span in block.runs.slices() if detector.context else ():
            if context := self.scorer.detectors[group].context:
                unknown[span] = context.unknown(block.measured[span]) & scored[span]
        masks = {"without_past": young, "unknown_context": unknown}
        tables = self.tally.observe(block, quiet[: detector.features], masks)
        tables |= self.sight.observe(block, [quiet, young[None], unknown[None]], tables["counts"])
        tables["counts"]["places"], tables["alerts"] = self.events.observe(block)
        blames = np.concatenate([self._blamer.blames(block), *self._limits.blames(block)])
        tables["blames"] = with_counts(blames, block, unknown)
        if self.drawn:
            at = np.flatnonzero(scored)
            tables["timeline"] = binned(block.times[at], np.stack([block.scores[at], block.alerts[at]]))
            tables["timeline"]["input"] = -1  # of no one input, so no receipt holds it
        return Observation(block.readings.clock, tables)

    def update(self, seen: Observation, new: bool = True) -> None:
        """Take the next observation. It isn't `new` if an earlier run has told of it."""
        tables, counts = seen.tables, seen.tables["counts"]
        if len(counts) or self.clock is None:
            self.clock = seen.clock
        if seen.clock is Clock.NONE and len(counts):
            tables = self._following(tables)
        self.tally.update(tables)
        self.events.update(counts, tables["alerts"])
        self.sight.update(counts, tables)
        blames = tables["blames"].copy()
        blames["jump"] &= ~self.sight.frozen(blames)  # It is what was expected that has moved.
        self.incidents.update(blames, counts, self.files, new)
        if len(points := tables.get("timeline", ())):
            self.timeline = thinned(np.concatenate([self.timeline, points]))
        if not new:
            self._told_until = int(tables["rows"]["end"].max(initial=self._told_until))

    def _following(self, tables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The tables of an input without a clock, with its rows counted on from the inputs before."""
        first = self.rows_before + self.scorer.row_time - int(tables["rows"]["start"].min())
        offset = self.offsets.setdefault(int(tables["counts"]["input"][0]), first if self.rows_before else 0)
        moved = {name: table.copy() for name, table in tables.items()}
        for table in moved.values():
            for time in ("start", "end") if table.dtype == SPAN else _TIMES & {*(table.dtype.names or ())}:
                table[time] += offset
        self.rows_before = int(moved["rows"]["end"].max())
        return moved

    def finish(
        self,
        planned: list[np.ndarray],
        waited_until: int = NO_TIME,
        hold: bool = False,
        expects_rows: bool = True,
    ) -> None:
        """End a run. With `hold`, events stay open for the next. `Sight.finish` has the other arguments."""
        self.events.finish(hold)
        file = self.files[0] if len(self.files) == 1 else "all inputs"
        silences = list(self.sight.finish(self.clock or Clock.NONE, planned, waited_until))
        now, total = int(self.sight.clocks.max()), self.tally.total
        self.incidents.finish(self.sight.clocks, [*silences, *self._strangers(now)], file, self._told_until)
        blind = any(page.incident.kind == BLIND for page in self.incidents.pages)
        if expects_rows and not (total["scored"].any() or total["left_out"].any() or blind):
            start = max(now, 0) + sum(each.trouble == NOTHING for each in self.incidents.listed())
            rows = self.tally.by_input["rows"].total()
            self.incidents.blind(Blind("", "", NOTHING, start, start, start, False, rows), file, NO_TIME)

    def _strangers(self, now: int) -> Iterator[Blind]:
        """The dates with over a handful of an unknown group's rows. Consecutive ones make one silence."""
        lasting = (each for each in self.incidents.listed() if each.trouble == UNKNOWN_GROUP and each.is_open)
        spans = {each.group: (each.start, each.end) for each in lasting}
        for (name, _), (rows, first, last) in sorted(self.tally.strangers.items()):
            if rows > min(HANDFUL, DAY / self.scorer.paces.step.max() / 2):
                start, end = spans.get(name, (first, first))
                start = start if first // DAY - end // DAY <= 1 else first
                spans[name] = start, last
                yield Blind(name, "", UNKNOWN_GROUP, start, start, last, now - last < DAY)

    @property
    def wording(self) -> Wording:
        return Wording(self.scorer, self.clock or Clock.NONE, self.sight.clocks, self.reading.leaves_out)
