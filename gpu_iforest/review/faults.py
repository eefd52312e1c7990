"""Judging alerts as an operator meets them: faults found, how late, and false events.

A fault that is found earns its other rows nothing: the figures by row are never adjusted.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np

from gpu_iforest.wording import counted

NO_TIME = np.iinfo(np.int64).min
SECOND, DAY = 1_000_000, 86_400_000_000  # microseconds
HOLE = 10  # usual steps. No time is counted for a longer one, as nothing was watched.
SHOWN = 20


@dataclass(frozen=True)
class Track:
    """One group's rows of one input, oldest first. Each array is (rows,).

    ticks   int64 microseconds, or NO_TIME
    truth   as in `Labels`
    events  the number of the event that an alert is in, or -1
    """

    file: str
    group: str
    rows: np.ndarray
    ticks: np.ndarray
    scored: np.ndarray
    alerts: np.ndarray
    truth: np.ndarray
    events: np.ndarray

    @cached_property
    def began(self) -> dict[int, int]:
        """The place of each event's first alert."""
        at = np.flatnonzero(self.events >= 0)[::-1]
        return dict(zip(self.events[at].tolist(), at.tolist(), strict=True))

    def labelled_faults(self) -> list[slice]:
        """Each run of anomalies. A row without a label doesn't end one."""
        known = np.flatnonzero(~np.isnan(self.truth))
        edges = np.flatnonzero(np.diff(self.truth[known], prepend=0, append=0)).reshape(-1, 2)
        return [slice(known[start], known[stop - 1] + 1) for start, stop in edges]

    def healthy_days(self) -> float | None:
        """The time that its scored, normal rows cover."""
        timed = self.ticks != NO_TIME
        steps = np.diff(self.ticks[timed])
        if not (steps > 0).any():
            return None
        usual = np.median(steps[steps > 0])
        steps = np.append(np.where((steps < 0) | (steps > HOLE * usual), usual, steps), usual)
        return float(steps[(self.scored & (self.truth == 0))[timed]].sum() / DAY)


@dataclass(frozen=True)
class Fault:
    """Its delay runs from its first row, `start_row` of `file`, to its first alert; None for a miss.

    `early` says that the event which found it had begun before the fault did.
    """

    file: str
    group: str
    start_row: int
    start_time: str | None
    rows: int
    found: bool
    delay_rows: int | None = None
    delay_seconds: float | None = None
    early: bool = False

    @classmethod
    def of(cls, parts: list[tuple[Track, slice]]) -> "Fault":
        """From its rows in each track. A fault of the whole fleet is found by the group that is first."""
        parts = sorted(parts, key=lambda part: part[0].ticks[part[1].start])
        (first, span), passed, finds = parts[0], dict[str, int](), []
        began = int(first.ticks[span.start])
        for track, at in parts:
            for place in (at.start + np.flatnonzero(track.events[at] >= 0)[:1]).tolist():
                late = passed.get(track.group, 0) + place - int(at.start)
                early = bool(track.began[track.events[place]] < at.start)
                finds.append((int(track.ticks[place]), late, early))
            passed[track.group] = passed.get(track.group, 0) + int(at.stop - at.start)
        time = None if began == NO_TIME else str(np.datetime64(began, "us").item())
        where = first.file, first.group if len(passed) == 1 else "", int(first.rows[span.start]), time
        if not finds:
            return cls(*where, sum(passed.values()), False)
        tick, late, early = min(finds)
        seconds = None if NO_TIME in (tick, began) else (tick - began) / SECOND
        return cls(*where, sum(passed.values()), True, late, seconds, early)


@dataclass(frozen=True)
class Outcomes:
    """The figures of one `file` and `group`. A false event has no alert within a fault."""

    file: str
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
    false_events_per_day: float | None = field(init=False)

    def __post_init__(self) -> None:
        rate = self.false_events / self.healthy_days if self.healthy_days else None
        object.__setattr__(self, "false_events_per_day", rate)

    @classmethod
    def of(cls, track: Track, faults: list[slice]) -> "Outcomes":
        anomalous, normal, alerted = track.truth == 1, track.truth == 0, track.events >= 0
        false = np.setdiff1d(track.events[alerted & normal], track.events[anomalous])
        return cls(
            track.file,
            track.group,
            rows=len(track.rows),
            anomalies=int(np.sum(anomalous & track.scored)),
            caught=int(np.sum(anomalous & track.alerts)),
            false_alarms=int(np.sum(normal & track.alerts)),
            faults=len(faults),
            faults_found=sum(bool(alerted[at].any()) for at in faults),
            events=len(np.unique(track.events[alerted])),
            false_events=len(false),
            healthy_days=track.healthy_days(),
        )


def numbered_events(places: np.ndarray, alerts: np.ndarray, reach: int, least: int) -> np.ndarray:
    """`Track.events`, where alerts whose `places` are within `reach` join, and an event needs `least`."""
    at, events = np.flatnonzero(alerts), np.full(len(alerts), -1, np.int32)
    numbers = np.cumsum(np.abs(np.diff(places[at].astype(float), prepend=-np.inf)) > reach)
    events[at] = np.where(np.bincount(numbers)[numbers] >= least, numbers, -1)
    return events


def totals(faults: list[Fault], parts: list[Outcomes]) -> dict[str, Any]:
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
    }


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None


def event_lines(faults: list[Fault], parts: list[Outcomes]) -> Iterator[str]:
    facts, several = totals(faults, parts), len({part.file for part in parts}) > 1
    delay = _delay(facts["median_delay_rows"], facts["median_delay_seconds"])
    yield f"Faults found       {facts['faults_found']:,} of {len(faults):,}" + (
        delay and f", median delay {delay}"
    )
    each = " for each group" * any(part.group for part in parts)
    rate = _rate(facts["false_events_per_day"])
    yield f"False events       {facts['false_events']:,} of {facts['events']:,}{rate and rate + each}"
    for fault in sorted(faults, key=lambda fault: fault.found)[:SHOWN]:
        where = ", ".join(filter(None, (fault.file * several, fault.group, fault.start_time)))
        verdict = f"found after {_delay(fault.delay_rows, fault.delay_seconds)}" if fault.found else "missed"
        verdict += ", by an event that began earlier" * fault.early
        start = f"row {fault.start_row:,}{where and f' ({where})'}"
        yield f"  Fault of {counted(fault.rows, 'row')} from {start}: {verdict}"
    if len(faults) > SHOWN:
        yield f"  --json lists {counted(len(faults) - SHOWN, 'more fault')}."
    if len(parts) > 1:
        yield "For each file and group:"
        for part in parts[:SHOWN]:
            where = ", ".join(filter(None, (part.file * several, part.group)))
            yield (
                f"  {where}: {counted(part.rows, 'row')}, "
                f"{part.faults_found:,} of {counted(part.faults, 'fault')} found, "
                f"{counted(part.false_events, 'false event')}{_rate(part.false_events_per_day)}"
            )
    if len(parts) > SHOWN:
        yield f"  --json lists {len(parts) - SHOWN:,} more."


def _rate(per_day: float | None) -> str:
    return "" if per_day is None else f", {per_day:,.2f} a day"


def _delay(rows: float | None, seconds: float | None) -> str:
    if rows is None:
        return ""
    text = f"{rows:,.10g} row{'s' * (rows != 1)}"
    return text if not seconds else f"{text} ({timedelta(seconds=seconds)})"
