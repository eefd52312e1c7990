"""Judging alerts as an operator meets them: faults found and paged, how late, and false events and pages.

A fault that is found earns its other rows nothing: the figures by row are never adjusted.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_iforest.ticks import DAY, SECOND
from gpu_iforest.wording import counted

HOLE = 10  # usual steps. No time is counted for a longer one, as nothing was watched.
SHOWN = 20
MONTH_DAYS = 30


@dataclass(frozen=True)
class Track:
    """One group's rows, oldest first. Each array but `pages` is (rows,).

    files   each row's input, or None where there is only one
    times   as `Scored` has them. They are dates if `dated`
    breaks  whether a row begins another run, as after an outage
    truth   as in `Labels`
    events  the number of the event that an alert is in, or -1
    pages   the sorted times of the group's pages, which may come up to `grace` after a fault's last row
    """

    group: str
    dated: bool
    pages: np.ndarray
    grace: int
    files: np.ndarray
    rows: np.ndarray
    times: np.ndarray
    breaks: np.ndarray
    scored: np.ndarray
    alerts: np.ndarray
    truth: np.ndarray
    events: np.ndarray

    @cached_property
    def latest(self) -> np.ndarray:
        """For each row, the latest event that began before it, or -1."""
        return np.maximum.accumulate(np.append(-1, self.events))

    def labelled_faults(self) -> list[slice]:
        """Each run of anomalies. A row without a label doesn't end one."""
        known = np.flatnonzero(~np.isnan(self.truth))
        new_runs = np.cumsum(self.breaks & np.r_[False, self.files[1:] != self.files[:-1]])
        runs = self.truth[known] * (1 + new_runs[known])
        edges = np.flatnonzero(np.diff(runs, prepend=0, append=0))
        return [slice(known[start], known[stop - 1] + 1) for start, stop in pairwise(edges) if runs[start]]

    def pages_in(self, fault: slice) -> np.ndarray:
        """A page that came before a fault is none of its own."""
        first, last = self.times[fault.start], self.times[fault.stop - 1] + self.grace
        return self.pages[(self.pages >= first) & (self.pages <= last)]

    def healthy_days(self, span: slice) -> float | None:
        """The time that some scored, normal rows cover."""
        steps = np.diff(self.times[span])
        if not (self.dated and (steps > 0).any()):
            return None
        usual = np.median(steps[steps > 0])
        steps = np.append(np.where((steps < 0) | (steps > HOLE * usual), usual, steps), usual)
        return float(steps[(self.scored & (self.truth == 0))[span]].sum() / DAY)


@dataclass(frozen=True)
class Fault:
    """Its delay runs from its first row, `start_row` of `file`, to its first alert; None for a miss.

    `early` says that the event which found it had begun before the fault did.
    """

    file: str | None
    group: str
    start_row: int
    start_time: str | None
    rows: int
    found: bool
    delay_rows: int | None
    delay_seconds: float | None
    early: bool
    paged: bool
    page_delay_seconds: float | None

    @classmethod
    def of(cls, parts: list[tuple[Track, slice]]) -> "Fault":
        """From its rows in each track. A fault of the whole fleet is found by the group that is first."""
        first, span = min(parts, key=lambda part: part[0].times[part[1].start])
        began, finds = int(first.times[span.start]), []
        for track, at in parts:
            for late in np.flatnonzero(track.events[at] >= 0)[:1].tolist():
                early = bool(track.events[at.start + late] == track.latest[at.start])
                finds.append((int(track.times[at.start + late]), late, early))
        time, late, early = min(finds, default=(None, None, False))
        page = min((page for track, at in parts for page in track.pages_in(at).tolist()), default=None)
        delays = [(at - began) / SECOND if first.dated and at is not None else None for at in (time, page)]
        start = str(np.datetime64(began, "us").item()) if first.dated else None
        where = first.files[span.start], "" if parts[1:] else first.group, int(first.rows[span.start]), start
        rows = sum(int(at.stop - at.start) for _, at in parts)
        return cls(*where, rows, bool(finds), late, delays[0], early, page is not None, delays[1])


@dataclass(frozen=True)
class Outcomes:
    """The figures of one `file` and `group`. A false event has no alert within a fault.

    An event counts where it begins, and a fault wherever it has a row.
    """

    file: str | None
    group: str
    rows: int
    anomalies: int
    caught: int
    false_alarms: int
    faults: int
    faults_found: int
    events: int
    false_events: int
    healthy_days: float | None
    false_events_per_day: float | None

    @classmethod
    def of(cls, track: Track, span: slice, faults: list[slice]) -> "Outcomes":
        """For the `span` of a track that is one file's. `faults` are all the track's."""
        truth, alerts, events = track.truth[span], track.alerts[span], track.events[span]
        own = np.unique(events[events > track.latest[span.start]])
        false = np.setdiff1d(np.intersect1d(own, events[truth == 0]), track.events[track.truth == 1])
        met = [events[max(at.start - span.start, 0) : max(at.stop - span.start, 0)] for at in faults]
        days = track.healthy_days(span)
        return cls(
            track.files[span.start],
            track.group,
            rows=len(truth),
            anomalies=int(np.sum((truth == 1) & track.scored[span])),
            caught=int(np.sum((truth == 1) & alerts)),
            false_alarms=int(np.sum((truth == 0) & alerts)),
            faults=sum(len(each) > 0 for each in met),
            faults_found=sum(bool((each >= 0).any()) for each in met),
            events=len(own),
            false_events=len(false),
            healthy_days=days,
            false_events_per_day=len(false) / days if days else None,
        )


def totals(faults: list[Fault], parts: list[Outcomes], false_pages: int) -> dict[str, Any]:
    """The figures for all inputs. A fleet's days are those of its groups, added up."""
    timed = [part for part in parts if part.healthy_days]
    days = sum(part.healthy_days or 0 for part in timed) or None
    return {
        "faults_found": sum(fault.found for fault in faults),
        "median_delay_rows": _median(fault.delay_rows for fault in faults),
        "median_delay_seconds": _median(fault.delay_seconds for fault in faults),
        "events": sum(part.events for part in parts),
        "false_events": sum(part.false_events for part in parts),
        "healthy_days": days,
        "false_events_per_day": days and sum(part.false_events for part in timed) / days,
        "faults_paged": sum(fault.paged for fault in faults),
        "median_page_delay_seconds": _median(fault.page_delay_seconds for fault in faults),
        "false_pages_per_month": days and MONTH_DAYS * false_pages / days,
    }


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None


def event_lines(faults: list[Fault], parts: list[Outcomes], false_pages: int, blind: int) -> Iterator[str]:
    """`blind` counts the pages for blindness that no fault explains."""
    facts, each = totals(faults, parts, false_pages), " for each group" * any(part.group for part in parts)
    delay = _delay(facts["median_delay_rows"], facts["median_delay_seconds"])
    delay = delay and f", median delay {delay}"
    yield f"Faults found       {facts['faults_found']:,} of {len(faults):,}{delay}"
    rate = _rate(facts["false_events_per_day"], "day" + each)
    yield f"False events       {facts['false_events']:,} of {facts['events']:,}{rate}"
    seconds = facts["median_page_delay_seconds"]
    delay = "" if seconds is None else f", median delay {timedelta(seconds=seconds)}"
    yield f"Faults paged       {facts['faults_paged']:,} of {len(faults):,}{delay}"
    rate = _rate(facts["false_pages_per_month"], "month" + each)
    yield f"False pages        {false_pages:,}{rate}" + f"; and {blind:,} for blindness" * bool(blind)
    for fault in sorted(faults, key=lambda fault: fault.found + fault.paged)[:SHOWN]:
        where = ", ".join(filter(None, (fault.file, fault.group, fault.start_time)))
        verdict = f"found after {_delay(fault.delay_rows, fault.delay_seconds)}" if fault.found else "missed"
        verdict += ", by an event that began earlier" * fault.early + ", not paged" * (not fault.paged)
        verdict += ", but paged" * (fault.paged and not fault.found)
        start = f"row {fault.start_row:,}{where and f' ({where})'}"
        yield f"  Fault of {counted(fault.rows, 'row')} from {start}: {verdict}"
    if len(faults) > SHOWN:
        yield f"  --json lists {counted(len(faults) - SHOWN, 'more fault')}."
    if len(parts) > 1:
        yield "For each file and group:"
        for part in parts[:SHOWN]:
            where = ", ".join(filter(None, (part.file, part.group)))
            found = f"{part.faults_found:,} of {counted(part.faults, 'fault')} found"
            false = counted(part.false_events, "false event") + _rate(part.false_events_per_day, "day")
            yield f"  {where}: {counted(part.rows, 'row')}, {found}, {false}"
    if len(parts) > SHOWN:
        yield f"  --json lists {len(parts) - SHOWN:,} more."


def _rate(rate: float | None, unit: str) -> str:
    return "" if rate is None else f", {rate:,.2f} a {unit}"


def _delay(rows: float | None, seconds: float | None) -> str:
    if rows is None:
        return ""
    text = f"{rows:,.10g} row{'s' * (rows != 1)}"
    return text if not seconds else f"{text} ({timedelta(seconds=seconds)})"
