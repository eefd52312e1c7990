"""Merging nearby alerts into events, within each group.

An event is held as a few of its alerts: its first and last, its highest and its most severe, and up to 16
spread through it. Thinning the alerts of any two parts together gives those of the whole.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.health.attribution import FIGURES, SEVERITY, attributed, by_sensor, evidence, sensor_columns
from gpu_iforest.health.blindness import carried_on
from gpu_iforest.pieces import Spool
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow
from gpu_iforest.tables.cells.arrays import string_bytes, trimmed
from gpu_iforest.ticks import NO_TIME

SAMPLED = 16  # of an event's alerts, which speak for its whole span
EVENT_SENSORS = 3  # without --explain
APART = 1 << 32  # places, which an outage or a step back in time counts for
GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly between whole numbers.
_ORDER = [(name, "ascending") for name in ("input", "time", "start_row")]


def alert_type(sensors: int) -> np.dtype:
    """`place` is among the group's rows, or a time. `alerts` counts it and those dropped after it.

    One that is `joined` is of the same event as the record before. Those with the lowest `key` are sampled.
    With no `sensors`, alerts are only counted.
    """
    fields = [*((name, np.int64) for name in ("input", "group", "place", "alerts")), ("joined", np.bool_)]
    if not sensors:
        return np.dtype(fields)
    told = [("row", int), ("time", np.int64), ("written", "U48"), ("figures", float, (len(FIGURES), sensors))]
    return np.dtype([*fields, *told, *((name, float) for name in ("score", SEVERITY, "key"))])


def first_highest(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The place of the first highest value in each run. The runs begin at `starts`, and have no NaN."""
    highest = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    places = np.flatnonzero(values == highest)
    return places[np.searchsorted(places, starts)]


class _Merged:
    """Some `alerts`, as the fields of `alert_type`, seen as events.

    `owners` has each alert's event. `firsts` and `lasts` are the places of each event's ends.
    """

    def __init__(self, alerts: Any) -> None:
        self.alerts, begins = alerts, ~alerts["joined"]
        self.firsts, self.owners = np.flatnonzero(begins), np.cumsum(begins) - 1
        self.lasts = np.append(self.firsts, len(begins))[1:] - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.add.reduceat(self.alerts["alerts"], self.firsts)

    @cached_property
    def sampled(self) -> np.ndarray:
        """The places of the alerts that speak for each event's span."""
        ranks = np.arange(len(self.owners)) - self.firsts[self.owners]
        return np.sort(np.lexsort((self.alerts["key"], self.owners))[ranks < SAMPLED])

    def highest(self, name: str) -> np.ndarray:
        return first_highest(self.alerts[name], self.firsts)

    def thinned(self, told: bool) -> np.ndarray:
        """The places of the alerts to keep. Unless events are `told`, those are only their ends."""
        others = [self.highest("score"), self.highest(SEVERITY), self.sampled] if told else []
        return np.flatnonzero(np.bincount(np.concatenate([self.firsts, self.lasts, *others])))

    def only(self, events: np.ndarray) -> "_Merged":
        return _Merged(self.alerts[events[self.owners]])


class Events:
    """Alerts with at most `gap` between them, in their group's rows or in time, make one event.

    One of fewer than `least` alerts is dropped. Events are only counted, in `counts` by the input in which
    they end, unless up to so many `sensors` are to be named. Then `led` has the alerts that each one leads.
    """

    def __init__(self, scorer: Scorer, gap: int | np.timedelta64, least: int = 1, sensors: int = 0) -> None:
        self._scorer, self._least, self._named = scorer, least, min(sensors, len(scorer.schema.sensors))
        self.timed = isinstance(gap, np.timedelta64)
        self._reach = min(gap + 1, APART - 1) if isinstance(gap, int) else int(gap.astype(np.int64))
        self.open: np.ndarray = np.empty(0, alert_type(len(scorer.schema.sensors) * bool(sensors)))
        self.passed = np.zeros(len(scorer.detectors), np.int64)
        self.files: dict[int, str] = {}
        self.counts = Counter[int]()
        self.led = np.zeros((len(scorer.detectors), len(scorer.schema.sensors)))
        self._closed, known = Spool(), [each.pace is not None for each in scorer.model.references]
        self._dropout = np.where(known, scorer.paces.dropout, np.iinfo(np.int64).max)

    def breaks(self, block: Scored) -> np.ndarray:
        """The places that follow an outage or a step back in time, which no event spans."""
        apart = (block.steps > block.runs.each(self._dropout)) | (block.steps < 0) & (block.steps != NO_TIME)
        apart[block.runs.bounds[:-1]] |= block.readings.opens
        return np.flatnonzero(apart)

    def observe(self, block: Scored) -> tuple[np.ndarray, np.ndarray]:
        """The length of each of a block's parts in places, and its alerts, thinned."""
        at, parts, breaks = block.alerting, block.parts, self.breaks(block)
        part = parts.run_at(at)
        bounds = parts.bounds + APART * np.searchsorted(breaks, parts.bounds)
        places = at + APART * np.searchsorted(breaks, at, "right") - bounds[part]
        if self.timed:
            self._require_times(block)
            places = block.times[at]
        alerts = {"place": places, "joined": ~self._begins(places, part)}
        if told := bool(self._named and len(at)):
            groups, rows = evidence(self._scorer, block, at)
            alerts |= self._ranks(block, groups, rows)
        kept = _Merged(alerts).thinned(told)
        found = block.table(self.open.dtype, at[kept])
        for name, values in alerts.items():
            found[name] = values[kept]
        found["alerts"] = np.diff(kept, append=len(at))
        if told:
            self._describe(found, block, at[kept], rows[kept])
        return np.diff(bounds), found

    def numbered(self, alerts: np.ndarray, times: np.ndarray, breaks: np.ndarray) -> np.ndarray:
        """For all of one group's rows, the number of the event that each alert is in, or -1."""
        at, events = np.flatnonzero(alerts), np.full(len(alerts), -1, np.int32)
        places = times[at] if self.timed else at + APART * np.cumsum(breaks)[at]
        numbers = np.cumsum(self._begins(places, np.zeros_like(at)))
        events[at] = np.where(np.bincount(numbers)[numbers] >= self._least, numbers, -1)
        return events

    def _begins(self, places: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Which alerts are the first of their `series`, or too far from the one before to be of its event."""
        return (np.diff(series, prepend=-1) != 0) | (np.abs(np.diff(places, prepend=0)) > self._reach)

    def _require_times(self, block: Scored) -> None:
        for _, batch in block.readings.batches:
            if batch.parsed_times is None:
                raise InputError(
                    f"{batch.source.name}: a --merge-gap in time needs times; name their column with --time"
                )
            batch.parsed_times.sure()

    def _ranks(self, block: Scored, groups: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """What decides which of a block's alerts are kept, from their `evidence`."""
        scorer, at = self._scorer, block.alerting
        steps = scorer.row_time if block.readings.clock is Clock.NONE else scorer.paces.step[groups]
        key = block.times[at] // steps % (1 << 24) * GOLDEN % 1
        severity = by_sensor(scorer, groups, rows).max(axis=1).round(2)
        return {"score": block.scores[at], SEVERITY: severity, "key": key}

    def _describe(self, found: np.ndarray, block: Scored, at: np.ndarray, known: np.ndarray) -> None:
        """Fill in the records of some places, whose `evidence` is `known`."""
        scorer, rows, standalone = self._scorer, block.rows[at], self._scorer.standalone(block, at)
        found["figures"] = attributed(scorer, found["group"], known, block.measured[at], standalone)
        found["time"] = block.times[at]
        for _, batch, span in block.readings.spans():
            if len(own := np.flatnonzero((rows >= span.start) & (rows < span.stop))):
                some = batch.take(rows[own] - span.start)
                found["row"][own] = some.rows
                if batch.source.time_columns:
                    found["written"][own] = [cell or "" for cell in trimmed(some.written_times()).to_pylist()]

    def update(self, counts: np.ndarray, alerts: np.ndarray) -> None:
        """Take the next observed alerts. `counts` are by group and input, with each part's `places`."""
        (before,), alerts = carried_on(counts, "places", self.passed, alerts), alerts.copy()
        if self.timed:
            self.passed[counts["group"]] = counts["last"]
        else:
            alerts["place"] += before
        if len(alerts):
            alerts = np.concatenate([self.open, alerts])
            alerts = alerts[np.argsort(alerts["group"], kind="stable")]
            alerts["joined"] |= ~self._begins(alerts["place"], alerts["group"])
            kept = _Merged(alerts).thinned(bool(self._named))
            alerts["alerts"][kept] = np.add.reduceat(alerts["alerts"], kept)
            events = _Merged(alerts[kept])
            self._close(events, np.diff(events.alerts["group"][events.firsts], append=-1) == 0)

    def finish(self, hold: bool = False) -> None:
        """Close the events that reach the end. With `hold`, not those that may yet go on."""
        events = _Merged(self.open)
        lasts = self.open[events.lasts]
        self._close(events, (np.abs(self.passed[lasts["group"]] - lasts["place"]) > self._reach) | (not hold))
        self._credit(_Merged(self.open))

    def _close(self, events: _Merged, over: np.ndarray) -> None:
        """Close the events of a mask, and leave the others open."""
        self.open = events.only(~over).alerts
        self._credit(events.only(over))
        closed = events.only(over & (events.sizes >= self._least))
        self.counts.update(closed.alerts["input"][closed.lasts].tolist())
        if self._named and len(closed.alerts):
            self._closed.append(self._table(closed))

    def _credit(self, events: _Merged) -> None:
        if self._named:
            sample, owners = events.alerts[events.sampled], events.owners[events.sampled]
            weights = (events.sizes / np.bincount(owners))[owners]
            np.add.at(self.led, (sample["group"], sample["figures"][:, 0].argmax(axis=1)), weights)

    def _table(self, events: _Merged) -> pa.Table:
        """The last two columns, an input and a time, give the events' order."""
        model, alerts, top = self._scorer.model, events.alerts, events.highest("score")
        first, last, worst = alerts[events.firsts], alerts[events.lasts], alerts[events.highest(SEVERITY)]
        own = first["input"] == last["input"]  # Within one input, the rows are a range, lowest first.
        first["row"][own], last["row"][own] = np.sort([first["row"][own], last["row"][own]], axis=0)
        marks = {"start": first, "end": last, "peak": alerts[top]}
        columns = {"file": texts(self.files[number] for number in first["input"].tolist())}
        if model.by:
            columns["group"] = texts(model.detectors).take(to_arrow(first["group"]))
        columns |= {f"{mark}_time": words(each["written"]) for mark, each in marks.items()}
        columns |= {f"{mark}_row": to_arrow(each["row"]) for mark, each in marks.items()}
        columns |= {"alerts": to_arrow(events.sizes), "peak_score": to_arrow(alerts["score"][top])}
        columns |= self._sensors(events, "top", top)
        severest = to_arrow(worst["figures"][:, 2].argmax(axis=1), ~worst["figures"][:, 2].any(axis=1))
        columns[SEVERITY] = to_arrow(worst[SEVERITY])
        columns[f"{SEVERITY}_sensor"] = texts(self._scorer.schema.sensors).take(severest)
        columns |= self._sensors(events, "onset", events.firsts)
        columns |= self._sensors(events, "span", events.sampled)
        columns |= {name: to_arrow(first[name]) for name in ("input", "time")}
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _sensors(self, events: _Merged, role: str, at: np.ndarray) -> dict[str, pa.Array]:
        """The columns of the sensors with the most blame in the alerts `at`."""
        (shares, views, severity, *told), owners = events.alerts["figures"].swapaxes(0, 1), events.owners[at]
        means, columns = np.zeros((len(events.firsts), shares.shape[1])), dict[str, pa.Array]()
        np.add.at(means, owners, shares[at] / np.bincount(owners)[owners, None])
        sensors, means = leaders(means, self._named)
        for rank, (sensor, share) in enumerate(zip(sensors.T, means.T, strict=True), 1):
            own = np.arange(len(shares)), sensor[events.owners]
            weights = np.zeros((len(means), len(self._scorer.detectors[0].views) + 1))
            np.add.at(weights, (owners, views[own][at].astype(np.intp)), shares[own][at])
            columns |= sensor_columns(self._scorer, role, rank, sensor, share, weights.argmax(axis=1))
            if role != "top":
                # The span shows a sensor's worst reading among all the alerts kept, the peak included.
                shown = first_highest(severity[own], events.firsts) if role == "span" else at
                figures = np.where(share.round(4) == 0, np.nan, [each[shown, sensor] for each in told])
                for name, cells in zip(FIGURES[3:], figures, strict=True):
                    columns[f"{role}_{name}_{rank}"] = to_arrow(cells, np.isnan(cells))
        return columns

    def tables(self) -> Iterator[pa.Table]:
        """The closed events as they began, in one table at least, with the columns of that order.

        They were spooled as they closed. Read from the end, at most one a group has to wait for its place.
        """
        waiting, backwards = self._table(_Merged(self.open[:0])), Spool()
        yield waiting
        latest = [(), *accumulate((max(_order(table)) for table in self._closed), max)]
        for at in reversed(range(len(self._closed))):
            table = pa.concat_tables([self._closed[at], waiting]).sort_by(_ORDER)
            late = bisect(_order(table), latest[at])
            backwards.append(table[late:])
            waiting = table[:late]
        yield from reversed(backwards)

    def still_open(self) -> pa.Table:
        """The open events that have enough alerts; if they are only counted, their groups and alerts."""
        events, names = _Merged(self.open), list(self._scorer.model.detectors)
        events = events.only(events.sizes >= self._least)
        if self._named:
            return self._table(events).sort_by(_ORDER)
        groups = words(names[group] for group in events.alerts["group"][events.firsts])
        return pa.table({"group": groups, "alerts": to_arrow(events.sizes)})


def _order(table: pa.Table) -> list[tuple[int, ...]]:
    return list(zip(*(table[name].to_pylist() for name, _ in _ORDER), strict=True))


def words(cells: Iterable[str]) -> pa.Array:
    """A column of text, in which an empty cell is null."""
    column = texts(cells)
    return column.take(to_arrow(np.arange(len(column)), np.diff(string_bytes(column)[0]) == 0))


def published(table: pa.Table) -> pa.Table:
    """Events without the columns that only give their order."""
    return table.drop_columns([name for name in ("input", "time") if name in table.column_names])
