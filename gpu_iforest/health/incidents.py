"""Incidents: one sensor's trouble in one machine, and when it pages.

An incident pages when it opens, when its severity has doubled, and on a new jump. It closes after a quiet
week. A lasting trouble waits out the rows that can't show it: a stop, or a context that is unknown.
Blindness pages when it opens and on each later date that it lasts, and closes as it ends.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gpu_iforest.health.attribution import measured_range
from gpu_iforest.health.blame import Limits, Trouble, together
from gpu_iforest.health.blindness import Blind, carried_on
from gpu_iforest.health.charts import LONG, SHORT
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.ticks import DAY, NO_TIME, WEEK

ANOMALY, BLIND = "anomaly", "blind"
WORSE = 2  # times the severity that last paged
FAINT = 4  # times less than a severity, below which a blame is no sign of the same trouble
SLIGHT = 3  # standard deviations: the least severity that a doubling counts from
SETTLING = 8  # Up to this severity, a fault's first rows only show how large it is.
PASSING = 2 * LONG  # rows. A jump that is over within these leaves no mark on what must double.
SUPERSEDED = 4  # of a sensor's earlier jumps in a run, the worst of which are told too
REMEMBERED = 1000  # closed incidents, which a state keeps
_TROUBLES, _OPPOSITE = [each.name.lower() for each in Trouble], {"high": "low", "low": "high"}


@dataclass
class Incident:
    """Times are as `Scored.times`. `end` is the latest sign of the trouble.

    trouble   what is wrong: the name of a `Trouble`, or one of those of `blindness`
    rule      the condition of --limit that was met, if that is why
    since, reading, expected, rounding, beyond
              are those of its worst blame since it last paged, which was of severity `worst`
    until     the latest sign of that, at a quarter of its severity or more
    paged_at  the severity that must double; `before_jump` is what that was before the last jump
    passing   whether that jump may yet be over soon
    faint     since when its blames have been under a quarter of that, or None
    row       how many rows this run had scored at its `end`; `unsure` of them with the context unknown
    doubt     how much longer such rows may fake a jump: as long as they lasted, up to 32 rows
    learnt    whether a new model ended it
    """

    kind: str
    group: str
    sensor: str
    trouble: str
    start: int
    end: int
    first_page: int
    last_page: int
    since: int
    file: str = ""
    rule: str = ""
    is_open: bool = True
    pages: int = 0
    severity: float = 0.0
    reading: float = np.nan
    expected: float = np.nan
    rounding: float = 0.0
    beyond: bool = False
    worst: float = -1.0
    paged_at: float = SLIGHT
    before_jump: float | None = None
    learnt: bool = False
    until: int | None = None
    faint: int | None = None
    passing: bool = False
    row: float = -np.inf
    unsure: int = 0
    doubt: float = 0

    @property
    def key(self) -> tuple[str, str, str]:
        return self.group, self.sensor, self.rule if self.kind == ANOMALY else self.trouble

    @property
    def last_sign(self) -> int:
        """When the trouble that it tells of was last seen."""
        return self.until or self.end

    def has_faded(self, severity: float, time: int, step: int, quiet: int) -> int | None:
        """Lower what must double once the trouble that set it is over, so that it hides no lesser one.

        That is after a passing jump and some `quiet`, or a day of faint blames, whose start is then returned.
        """
        faint = self.faint = None if FAINT * severity >= self.paged_at else self.faint or time
        faded = faint if faint and time - faint > _a_day(step) else None
        if faded or (self.passing and quiet > PASSING * step):
            self.paged_at = self.before_jump or max(self.paged_at / FAINT, SLIGHT)
            self.paged_at = max(self.paged_at, severity * bool(faded))  # The fading itself never pages.
            self.before_jump, self.faint, self.passing = None, None, False
        elif not faint and self.end - self.last_page > PASSING * step:
            self.passing = False
        return faded

    def is_worse(self, severity: float, jump: bool, settling: bool) -> bool:
        """Whether a blame pages. It is `settling` if it comes soon after the last page."""
        if jump and not self.passing:
            self.before_jump, self.passing = self.paged_at, True
        elif settling:
            self.paged_at = max(self.paged_at, min(severity, SETTLING))
        return jump or not self.pages or severity > WORSE * self.paged_at


@cache
def _a_day(step: int) -> int:
    return max(DAY, PASSING * step)


class Page(NamedTuple):
    """`new` is False for one that an earlier run gave, in an input that this one skips."""

    time: int
    incident: Incident
    new: bool


class Incidents:
    """Every incident of a series, and the `pages` of this run. `remind` is in microseconds, or 0."""

    def __init__(self, scorer: Scorer, limits: Limits, remind: int = 0) -> None:
        self._scorer, self._limits, self._remind = scorer, limits, remind
        self._groups, self._steps = list(scorer.model.detectors), scorer.paces.step.tolist()
        sensors = [(name, "") for name in scorer.schema.sensors]
        self._subjects = sensors, list(zip(limits.columns, limits.written, strict=True))
        self._together = together(scorer.paces.step).tolist()
        self._followers = [{*each.context.followers} if each.context else () for each in scorer.detectors]
        self._rows, self._unsure = np.zeros((2, len(self._groups)), np.int64)
        self._by_key: dict[tuple[str, str, str], list[Incident]] = defaultdict(list)
        self.pages: list[Page] = []
        self._paged: set[int] = set()
        self._superseded: dict[tuple[str, str, str], list[Incident]] = defaultdict(list)

    def listed(self) -> list[Incident]:
        """In the order in which they began."""
        every = (incident for own in self._by_key.values() for incident in own)
        return sorted(every, key=lambda each: (each.start, each.key))

    def add(self, incident: Incident) -> Incident:
        self._by_key[incident.key].append(incident)
        return incident

    def _page(self, incident: Incident, time: int, new: bool = True) -> None:
        incident.pages, incident.last_page = incident.pages + 1, time
        self.pages.append(Page(time, incident, new))
        self._paged.update([id(incident)] * new)

    def _supersede(self, incident: Incident) -> None:
        own = self._superseded[incident.key]
        own[:] = sorted([*own, replace(incident)], key=lambda each: -each.worst)[:SUPERSEDED]

    def superseded(self) -> list[Incident]:
        """Incidents as they stood before a later jump or turn in this same run, which must not hide them."""
        return [each for own in self._superseded.values() for each in own]

    def update(self, blames: np.ndarray, counts: np.ndarray, files: list[str], new: bool = True) -> None:
        """Take a table of `BLAME`, in which each sensor's records are in the series' order."""
        (before,), blames = carried_on(counts, "scored", self._rows, blames), blames.copy()
        blames["row"], blames["last_row"] = blames["row"] + before, blames["last_row"] + before
        blames["unsure"] += carried_on(counts, "unknown_context", self._unsure, blames)[0]
        for source, group, sensor, number, since, time, until, *figures in blames.tolist():
            row, last_row, unsure, severity, reading, expected, rounding, jump, beyond, resumed = figures
            limit = (trouble := _TROUBLES[number]) == "limit"
            incident = self._near((self._groups[group], *self._subjects[limit][sensor]), since, time)
            if self._remind:
                self._remind_of(incident, time, new)
            step, near, last = self._steps[group], self._together[group], incident.last_sign
            away, hidden = (row - incident.row) * step, 0
            if not limit and sensor in self._followers[group]:
                hidden = (unsure - incident.unsure) * step
            quiet = abs(min(time - incident.end, away - hidden))
            if trouble in ("noisy", "still") and incident.trouble in _OPPOSITE and quiet <= PASSING * step:
                continue  # The chart of movement only remembers that reading.
            if hidden or incident.doubt:
                incident.doubt = min(max(incident.doubt + hidden - quiet, 0), LONG * step)
            same = (resumed or incident.doubt) and incident.trouble == trouble and quiet <= PASSING * step
            if waited := same and last - incident.since > min(near, 2 * SHORT * step + away):
                jump, quiet = False, 0  # It has waited out the rows that couldn't show it.
            elif not limit:  # A brief trouble, or another, is over by the clock.
                quiet = abs(time - incident.end)
            faded = not (limit or waited) and incident.has_faded(severity, time, step, quiet)
            if limit:
                pages = jump = not incident.pages or quiet > near
            else:
                pages = incident.is_worse(severity, jump, abs(time - incident.last_page) <= LONG * step)
            # It is told afresh if it has turned round, faded, or come back after a day.
            returns = quiet and time - last > _a_day(step) and (pages or FAINT * severity >= incident.worst)
            opposite = _OPPOSITE.get(trouble) == incident.trouble
            pages = pages or bool(opposite and returns)  # A stop may have hidden its jump.
            turns = opposite and (pages or severity > incident.worst)
            if new and id(incident) in self._paged and incident.last_page >= incident.since:
                anew = pages and jump and abs(time - incident.last_page) > near
                if anew or faded or returns or (turns and last - incident.since >= SHORT * step):
                    self._supersede(incident)
            if turns or faded or returns:
                incident.since, incident.worst = min(max(faded or since, last + step), time), -1
            if pages:
                self._page(incident, time, new)
                incident.paged_at = max(incident.paged_at, severity)
                incident.file, incident.worst = files[source], -1
                incident.since = since if jump else incident.since
            if severity > incident.worst:
                incident.trouble, incident.worst, incident.beyond = trouble, severity, beyond
                incident.reading, incident.expected, incident.rounding = reading, expected, rounding
                incident.severity = max(incident.severity, 0 if limit else severity)
            elif rounding and WORSE * severity > incident.worst:
                incident.rounding = rounding
            if limit or (incident.trouble == trouble and FAINT * severity >= incident.worst):
                incident.until = max(until, incident.since)
            if until >= incident.end:
                incident.end, incident.row, incident.unsure = until, last_row, unsure
            if since < incident.start:
                incident.start = since

    def _near(self, key: tuple[str, str, str], since: int, time: int) -> Incident:
        """The incident within a week of a time, or a new one."""
        for incident in reversed(self._by_key[key]):
            if incident.is_open and incident.start - WEEK <= time <= incident.end + WEEK:
                return incident
        return self.add(Incident(ANOMALY, *key[:2], "", since, time, time, time, since, rule=key[2]))

    def _remind_of(self, incident: Incident, now: int, new: bool = True) -> None:
        while incident.pages and incident.last_page + self._remind <= min(now, incident.end + WEEK):
            self._page(incident, incident.last_page + self._remind, new)

    def finish(self, clocks: np.ndarray, silences: list[Blind], file: str, told_until: int) -> None:
        """End a run, at the groups' `clocks`. Blindness up to `told_until` was told by an earlier run."""
        for incident in self.listed():
            if incident.kind == BLIND:
                incident.is_open = False  # until it is seen to last
            elif incident.is_open:
                now = int(clocks[group := self._scorer.groups.numbers[incident.group]])
                incident.row -= int(self._rows[group])  # The next run counts from 0.
                incident.unsure -= int(self._unsure[group])
                if self._remind:
                    self._remind_of(incident, now)
                incident.is_open = now == NO_TIME or abs(now - incident.end) <= WEEK
        for silence in silences:
            self.blind(silence, file, told_until)

    def blind(self, silence: Blind, file: str, told_until: int) -> None:
        """Open or prolong the incident of a silence, and page for each date that it has newly reached."""
        key, start, opened = silence[:3], silence.start, silence.opened
        known = (each for each in self._by_key[key] if each.start == start)
        incident = next(known, None) or self.add(Incident(BLIND, *key, start, start, opened, opened, start))
        incident.end, incident.is_open, incident.reading = silence.end, silence.lasts, silence.reading
        told = max(incident.last_page, silence.end - 366 * DAY)
        midnights = range((told // DAY + 1) * DAY, silence.end - silence.hole + 1, DAY)
        for time in [opened] * (not incident.pages) + [*midnights]:
            incident.file = file
            self._page(incident, time, time > told_until)

    def adopt(self, incidents: list[Incident], clocks: np.ndarray, refitted: bool, file: str) -> None:
        """Go on from a state's incidents. If a new model has learnt one that is going on, that pages."""
        numbers, sensors = self._scorer.groups.numbers, self._scorer.schema.sensors
        for incident in map(self.add, incidents):
            if incident.kind == BLIND or not incident.is_open:
                continue
            group = numbers.get(incident.group)
            if group is None or not (incident.rule in self._limits.written or incident.sensor in sensors):
                incident.is_open = False
            elif refitted and not incident.rule and self._is_learnt(incident, group, int(clocks[group])):
                incident.is_open, incident.learnt, incident.file = False, True, file
                self._page(incident, max(int(clocks[group]), incident.end))

    def _is_learnt(self, incident: Incident, group: int, now: int) -> bool:
        """Whether the new reference holds the end of an incident, or readings as far out."""
        reference, detector = self._scorer.model.references[group], self._scorer.detectors[group]
        if now > incident.end + _a_day(self._steps[group]):
            return False
        low, high = measured_range(detector)[:, self._scorer.schema.sensors.index(incident.sensor)]
        if incident.beyond and not detector.context and low <= incident.reading <= high:
            return True
        if (period := reference.period) is None or period[1] < incident.start or period[0] > incident.end:
            return False
        starts, ends = reference.skipped.T
        return not ((starts <= incident.first_page) & (ends >= min(incident.end, period[1]))).any()

    def kept(self) -> list[Incident]:
        """For a state: the open ones, and the latest of the others."""
        closed = sorted((each for each in self.listed() if not each.is_open), key=lambda each: each.last_page)
        return [*closed[-REMEMBERED:], *(each for each in self.listed() if each.is_open)]
