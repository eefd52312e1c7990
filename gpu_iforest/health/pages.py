"""Incidents in words: a line that someone can act on, and the table of `--incidents`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest.health import blindness
from gpu_iforest.health.blame import together
from gpu_iforest.health.blindness import NOTHING
from gpu_iforest.health.charts import SHORT
from gpu_iforest.health.events import words
from gpu_iforest.health.incidents import BLIND, PASSING, Incident, Page
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import to_arrow
from gpu_iforest.tables.names import fold, listing
from gpu_iforest.ticks import DAY, HOUR, MINUTE, NO_TIME, SECOND
from gpu_iforest.wording import counted

TOLD = 4  # of a page's sensors in full


@dataclass(frozen=True)
class Finding:
    """A page. `kind` is "anomaly", or "blind" where the readings can't show that all is well.

    `sensor` is the worst of its `sensors`. `rounding` is its last digit, if rounding is the cause.
    """

    kind: str
    file: str
    message: str
    group: str | None = None
    sensor: str | None = None
    sensors: tuple[str, ...] = ()
    rounding: float | None = None


@dataclass(frozen=True)
class Wording:
    """`clocks` are the times that the groups' rows have reached."""

    scorer: Scorer
    clock: Clock
    clocks: np.ndarray
    leaves_out: bool

    def findings(self, incidents: Iterable[Incident]) -> list[Finding]:
        """A line for a machine's incidents that paged together. Machines with the same one share it."""
        lines: dict[tuple[str, str], list[list[Incident]]] = {}
        alike: dict[object, list[Incident]] = {}  # Of a run's silences of one kind, only the latest is told.
        for each in sorted(incidents, key=lambda each: each.start):
            alike.setdefault(each.key if each.kind == BLIND else id(each), []).append(each)
        after = {id(own[-1]): counted(len(own) - 1, "such spell") for own in alike.values() if own[1:]}
        for page in self.together(Page(own[-1].last_page, own[-1], True) for own in alike.values()):
            ranked = sorted((each.incident for each in page), key=lambda each: -each.worst)
            rest = [each.sensor for each in ranked[TOLD:] if each.sensor]
            told = [self.told(each, after.get(id(each))) for each in ranked[:TOLD]]
            told += [f"and so for {listing(rest, 10)}"] * bool(rest)
            lines.setdefault((ranked[0].kind, "; ".join(told)), []).append(ranked)
        found = []
        for (kind, text), pages in sorted(lines.items(), key=lambda line: (line[0][0], -line[1][0][0].worst)):
            first, groups = pages[0][0], [page[0].group for page in pages]
            where = self._where(groups, first)
            sensors = tuple(dict.fromkeys(each.sensor for each in pages[0] if each.sensor))
            about = first.group if where and len(groups) == 1 else None, first.sensor or None, sensors
            found.append(Finding(kind, first.file, where + text, *about, first.rounding or None))
        return found

    def together(self, pages: Iterable[Page]) -> list[list[Page]]:
        """The pages of one machine and kind that follow closely on the first of them."""
        found: list[list[Page]] = []
        ordered = sorted(pages, key=lambda page: (page.incident.group, page.incident.kind, page.time))
        for (group, _), own in groupby(ordered, lambda page: (page.incident.group, page.incident.kind)):
            reach, began = int(together(self._step(group))), -math.inf
            for page in own:
                if page.time - began > reach:
                    found.append([])
                    began = page.time
                found[-1].append(page)
        return found

    def _step(self, group: str) -> np.ndarray:
        return self.scorer.paces.step[self.scorer.groups.numbers.get(group, 0)]

    def _where(self, groups: list[str], incident: Incident) -> str:
        if not self.scorer.model.by or incident.trouble == NOTHING:
            return ""
        return f"{self.scorer.model.by} {listing([group or '(blank)' for group in groups], 10)}: "

    def line(self, incident: Incident) -> str:
        return self._where([incident.group], incident) + self.told(incident)

    def told(self, incident: Incident, after: str | None = None) -> str:
        """What is wrong, without the machine. A silence may come `after` others like it."""
        if incident.kind == BLIND:
            return self._blind(incident) + (f", after {after}" if after else "")
        name, schema, since = incident.sensor, self.scorer.schema, self.moment(incident.since)
        group, end = self.scorer.groups.numbers.get(incident.group), incident.last_sign
        now = NO_TIME if group is None else int(self.clocks[group])
        step = int(self._step(incident.group))
        patience = min(max(end - incident.since, SHORT * step), PASSING * step)
        over = not incident.learnt and now - end > patience
        span = f"from {since} to {self.moment(end)}" if end > incident.since else f"at {since}"
        verb, when = ("", span) if over else ("has ", f"since {since}")
        each = " a row" * (name in schema.steps and not incident.rule)
        difference = abs(incident.reading - incident.expected)
        reading = figure(incident.reading, difference) + each
        against = f"where {figure(incident.expected, difference)}{each} was expected"
        if incident.rule:
            text = f'{name} {verb}passed its limit "{incident.rule}" {when}'
            text += f", at {incident.reading:.7g}" * (reading != "nan")
        elif name in schema.states:
            state = f"{schema.state_features.name(schema.features.index(name), incident.reading)} unusually"
            state = "in a state that the reference never showed" if incident.reading < 0 else state
            text = f"{name} {'was' if over else 'has been'} {state} {when}"
        elif incident.trouble in ("noisy", "still"):
            how = "more" if incident.trouble == "noisy" else "less"
            moved = figure(incident.reading, difference)
            text = f"{name} {verb}moved {how} than usual {when}, by {moved} a row {against}"
        else:
            text = f"{name} {verb}read {incident.trouble} {when}, at {reading} {against}"
        if incident.learnt:
            advice = "if it is a fault, fit again with --skip-periods"
            return f"{text}, and the new model has learnt that as normal; {advice}"
        if incident.rounding:
            digit = np.format_float_positional(incident.rounding, trim="-")
            text += f", because the export is rounded to {digit}, more coarsely than the reference"
        return text

    def _blind(self, incident: Incident) -> str:
        start, name = self.moment(incident.start), incident.sensor
        span = f"for {length_of(incident.end - incident.start)}, " * self.clock.dated
        span += f"from {start} to {self.moment(incident.end)}"
        be, when = ("has been", f"since {start}") if incident.is_open else ("was", span)
        unscored = "left out by --where, or " * self.leaves_out + "without a reading"
        why = f"the reference's rows were {length_of(int(self._step(incident.group)))} apart and these aren't"
        why = "there is no time column" if self.clock is Clock.NONE else why
        context = f"the context {be} missing or beyond the reference's {when}"
        return {
            blindness.NO_ROWS: f"there {be} no row {when if self.clock is not Clock.NONE else 'that is new'}",
            blindness.NONE_SCORED: f"every row {be} {unscored} {when}",
            blindness.MISSING: f"{name} {be} missing {when}",
            blindness.FROZEN: f"{name} {be} frozen at {incident.reading:.7g} {when}",
            blindness.UNJUDGED: f"each row {be} judged on its level alone {when}, as {why}",
            blindness.NO_CONTEXT: f"{context}, so only large faults are seen",
            blindness.UNKNOWN_GROUP: f"the model has no forest for its rows {when}{self._misspelt(incident)}",
            NOTHING: "no row could be scored" if incident.reading else "there is no row to score",
        }[incident.trouble]

    def _misspelt(self, incident: Incident) -> str:
        """Names a group of the model's that differs only in case, spacing or punctuation."""
        name = incident.group
        meant = (each for each in self.scorer.model.detectors if _bare(each) == _bare(name) != "")
        return next((f"; the likely cause is that {each!r} is written as {name!r}" for each in meant), "")

    def moment(self, time: int) -> str:
        """A time as messages write it."""
        if self.clock is Clock.NONE:
            return f"row {time // self.scorer.row_time:,}"
        if self.clock is Clock.ELAPSED:
            return f"{time / SECOND:,.10g} s"
        text = str(np.datetime64(int(time) // SECOND, "s")).replace("T", " ").removesuffix(":00")
        return text + " UTC" * (self.clock is Clock.UTC)

    def table(self, incidents: list[Incident]) -> pa.Table:
        """A row for each incident. One that is open has no end."""

        def cells(name: str, kind: type = object) -> np.ndarray:
            return np.array([getattr(each, name) for each in incidents], kind)

        def numbers(name: str, unknown: np.ndarray) -> pa.Array:
            values = np.array([float(f"{value:.10g}") for value in cells(name)], float)
            return to_arrow(values, np.isnan(values) | unknown)

        is_open, blind = cells("is_open", bool), cells("kind") == BLIND
        named = ["group"] * bool(self.scorer.model.by) + ["sensor", "kind", "trouble"]
        columns = {name: words(cells(name)) for name in named}
        columns["status"] = words(np.select([is_open, cells("learnt", bool)], ["open", "learnt"], "closed"))
        for name in ("start", "end", "first_page", "last_page"):
            unknown = (cells("trouble") == NOTHING) | is_open & (name == "end")
            suffix = "_row" * (self.clock is Clock.NONE and "page" not in name)
            columns[name + suffix] = self._times(cells(name, np.int64), unknown)
        columns["pages"] = to_arrow(cells("pages", np.int64))
        columns["severity"] = pc.round(numbers("severity", blind | (cells("rule") != "")), 2)
        columns["reading"] = numbers("reading", cells("sensor") == "")
        columns["expected"] = numbers("expected", blind)
        return pa.table(columns | {"message": words(map(self.line, incidents))})

    def _times(self, times: np.ndarray, unknown: np.ndarray) -> pa.Array:
        if self.clock.dated:
            unit, zone = "us" if (times % SECOND).any() else "s", "UTC" if self.clock is Clock.UTC else None
            return to_arrow(times.view("M8[us]"), unknown).cast(pa.timestamp(unit, zone))
        times = times / SECOND if self.clock is Clock.ELAPSED else times // self.scorer.row_time
        return to_arrow(times, unknown)


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, fold(name)))


def figure(value: float, difference: float) -> str:
    """A reading, with the decimals that show three digits of its `difference` from another."""
    if not (0 < difference < 1e12 and 1e-5 < abs(value) + difference < 1e12) or not math.isfinite(value):
        return f"{value:.6g}"
    shown = min(difference, abs(value)) if abs(value) > min(difference, 1) / 1000 else difference
    return f"{value:z.{min(max(2 - math.floor(math.log10(shown)), 0), 9)}f}"


def length_of(time: int) -> str:
    """3.8 days, 1 hour."""
    units = {"day": DAY, "hour": HOUR, "minute": MINUTE}
    name, unit = next(((name, unit) for name, unit in units.items() if time >= unit), ("second", SECOND))
    number = float(f"{time / unit:.3g}" if time < unit else f"{time / unit:.1f}")
    return counted(int(number), name) if number.is_integer() else f"{number:g} {name}s"
