"""Merging nearby alerts into events, within each group.

An event is held as a few of its alerts: its first and last, its highest and its most severe, and up to 16
spread through it. Thinning the alerts of any two parts together gives those of the whole.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.health.attribution import FIGURES, SEVERITY, attributed, evidence, sensor_columns, severities
from gpu_iforest.health.blindness import carried_on
from gpu_iforest.pipeline.pace import NO_TIME
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.cells.arrays import trimmed
from gpu_iforest.tables.pieces import Spool

SAMPLED = 16  # of an event's alerts, which speak for its whole span
EVENT_SENSORS = 3  # without --explain
APART = 1 << 32  # places, which an outage or a step back in time counts for
GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly between whole numbers.


def alert_type(sensors: int) -> np.dtype:
    """`place` is among the group's rows, or a time. `alerts` counts it and those dropped after it.

    One that is `joined` is of the same event as the record before. Those with the lowest `key` are sampled.
    With no `sensors`, alerts are only counted.
    """
    counted = [*((name, np.int64) for name in ("input", "group", "place", "alerts")), ("joined", np.bool_)]
    told = [
        ("row", np.int64),
        ("time", np.int64),
        ("written", "U48"),
        ("figures", float, (len(FIGURES), sensors)),
    ]
    return np.dtype(counted + (told + [(name, float) for name in ("score", SEVERITY, "key")]) * bool(sensors))


def first_highest(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The place of the first highest value in each run. The runs begin at `starts`, and have no NaN."""
    if not len(starts):
        return starts
    highest = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    places = np.flatnonzero(values == highest)
    return places[np.searchsorted(places, starts)]


def _roles(alerts: np.ndarray | dict[str, np.ndarray], starts: np.ndarray) -> dict[str, np.ndarray]:
    """For events that begin at `starts`, the places of their alerts that have each role."""
    count = len(alerts["key"])
    owners = np.repeat(np.arange(len(starts)), np.diff(starts, append=count))
    span = np.sort(np.lexsort((alerts["key"], owners))[np.arange(count) - starts[owners] < SAMPLED])
    top, worst = (first_highest(alerts[name], starts) for name in ("score", SEVERITY))
    return {"top": top, "worst": worst, "onset": starts, "span": span}


def _thinned(count: int, starts: np.ndarray, alerts: np.ndarray | dict[str, np.ndarray] | None) -> np.ndarray:
    """The places of the alerts to keep. Without their figures, those are each event's first and last."""
    kept = np.zeros(count, bool)
    for places in (starts, starts - 1, *(() if alerts is None else _roles(alerts, starts).values())):
        kept[places] = True
    return np.flatnonzero(kept)


class Events:
    """Alerts with at most `gap` between them, in their group's rows or in time, make one event.

    One of fewer than `least` alerts is dropped. Events are only counted, in `counts` by the input in which
    they end, unless up to so many `sensors` are to be named. Then `led` has the alerts that each one leads.
    """

    def __init__(self, scorer: Scorer, gap: int | np.timedelta64, least: int = 1, sensors: int = 0) -> None:
        self._scorer, self._least, self._named = scorer, least, min(sensors, len(scorer.schema.sensors))
        self.timed = isinstance(gap, np.timedelta64)
        self._reach = (
            int(gap.astype(np.int64)) if isinstance(gap, np.timedelta64) else min(gap + 1, APART - 1)
        )
        self.open: np.ndarray = np.empty(0, alert_type(len(scorer.schema.sensors) * bool(sensors)))
        self.passed = np.zeros(len(scorer.detectors), np.int64)
        self.files: dict[int, str] = {}
        self.counts: dict[int, int] = {}
        self.led = np.zeros((len(scorer.detectors), len(scorer.schema.sensors)))
        self._closed = Spool()

    def breaks(self, block: Scored) -> np.ndarray:
        """The places that follow an outage or a step back in time, which no event spans."""
        steps, pace = block.steps, self._scorer.paces
        known = np.array([each.pace is not None for each in self._scorer.model.references])
        apart = (steps > block.runs.each(np.where(known, pace.dropout, np.inf))) | (steps < 0) & (
            steps != NO_TIME
        )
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
        starts = np.flatnonzero((np.diff(part, prepend=-1) != 0) | self._begins(places))
        figures = self._figures(block) if self._named and len(at) else None
        kept = _thinned(len(at), starts, figures)
        found = block.table(self.open.dtype, at[kept])
        found["place"], found["alerts"], found["joined"] = (
            places[kept],
            np.diff(kept, append=len(at)),
            ~np.isin(kept, starts),
        )
        if figures:
            for name, values in figures.items():
                found[name] = values[kept]
            self._describe(found, block, at[kept])
        return np.diff(bounds), found

    def numbered(self, alerts: np.ndarray, times: np.ndarray, breaks: np.ndarray) -> np.ndarray:
        """For all of one group's rows, the number of the event that each alert is in, or -1."""
        at, events = np.flatnonzero(alerts), np.full(len(alerts), -1, np.int32)
        numbers = np.cumsum(self._begins(times[at] if self.timed else at + APART * np.cumsum(breaks)[at]))
        events[at] = np.where(np.bincount(numbers)[numbers] >= self._least, numbers, -1)
        return events

    def _begins(self, places: np.ndarray) -> np.ndarray:
        """Which of some consecutive alerts are too far from the one before to be of its event."""
        return np.r_[True, np.abs(np.diff(places)) > self._reach][: len(places)]

    def _require_times(self, block: Scored) -> None:
        for _, batch in block.readings.batches:
            if batch.parsed_times is None:
                raise InputError(
                    f"{batch.source.name}: a --merge-gap in time needs times; name their column with --time"
                )
            batch.parsed_times.sure()

    def _figures(self, block: Scored) -> dict[str, np.ndarray]:
        at = block.alerting
        steps = self._scorer.paces.step[block.runs.groups[block.runs.run_at(at)]]
        beats = block.times[at] // (self._scorer.row_time if block.readings.clock is Clock.NONE else steps)
        return {
            "score": block.scores[at],
            SEVERITY: severities(self._scorer, block, at),
            "key": beats % (1 << 24) * GOLDEN % 1,
        }

    def _describe(self, found: np.ndarray, block: Scored, at: np.ndarray) -> None:
        scorer, rows = self._scorer, block.rows[at]
        found["figures"] = attributed(
            scorer, *evidence(scorer, block, at), block.measured[at], scorer.standalone(block, at)
        )
        found["time"] = block.times[at]
        for _, batch, span in block.readings.spans():
            if len(own := np.flatnonzero((rows >= span.start) & (rows < span.stop))):
                some = batch.take(rows[own] - span.start)
                found["row"][own] = some.rows
                if batch.source.time_columns:
                    found["written"][own] = [cell or "" for cell in trimmed(some.written_times()).to_pylist()]

    def update(self, counts: np.ndarray, alerts: np.ndarray) -> None:
        """Take the next observed alerts. `counts` are by group and input, with each part's `places`."""
        before, alerts = carried_on(counts, "places", self.passed), alerts.copy()
        if self.timed:
            self.passed[counts["group"]] = counts["last"]
        else:
            alerts["place"] += before(alerts)
        if len(alerts):
            alerts = np.concatenate([self.open, alerts])
            alerts = alerts[np.argsort(alerts["group"], kind="stable")]
            alerts["joined"] |= ~self._begins(alerts["place"]) & (np.diff(alerts["group"], prepend=-1) == 0)
            kept = _thinned(len(alerts), np.flatnonzero(~alerts["joined"]), alerts if self._named else None)
            self.open = alerts[kept]
            self.open["alerts"] = np.add.reduceat(alerts["alerts"], kept)
            self._close(np.append(np.diff(self.open["group"][~self.open["joined"]]) == 0, False))

    def finish(self, hold: bool = False) -> None:
        """Close the events that reach the end. With `hold`, not those that may yet go on."""
        lasts = self.open[np.append(~self.open["joined"][1:], True)[: len(self.open)]]
        self._close((np.abs(self.passed[lasts["group"]] - lasts["place"]) > self._reach) | (not hold))
        self._credit(self.open)

    def _close(self, events: np.ndarray) -> None:
        """Close the open events of a mask."""
        closing = events[np.cumsum(~self.open["joined"]) - 1]
        closed, self.open = self.open[closing], self.open[~closing]
        self._credit(closed)
        closed = self._enough(closed)
        for number in closed["input"][np.append(~closed["joined"][1:], True)[: len(closed)]].tolist():
            self.counts[number] = self.counts.get(number, 0) + 1
        if self._named and len(closed):
            self._closed.append(self._table(closed))

    def _enough(self, alerts: np.ndarray) -> np.ndarray:
        owners = np.cumsum(~alerts["joined"]) - 1
        return alerts[(np.bincount(owners, alerts["alerts"]) >= self._least)[owners]]

    def _credit(self, alerts: np.ndarray) -> None:
        if self._named and len(alerts):
            starts, owners = np.flatnonzero(~alerts["joined"]), np.cumsum(~alerts["joined"]) - 1
            at = _roles(alerts, starts)["span"]
            weights = (np.add.reduceat(alerts["alerts"], starts) / np.bincount(owners[at]))[owners[at]]
            np.add.at(self.led, (alerts["group"][at], alerts["figures"][at, 0].argmax(axis=1)), weights)

    def _table(self, alerts: np.ndarray) -> pa.Table:
        """The events of some alerts. The last two columns, an input and a time, give their order."""
        model, starts = self._scorer.model, np.flatnonzero(~alerts["joined"])
        roles = _roles(alerts, starts)
        first, last = alerts[starts], alerts[np.append(starts[1:], len(alerts))[: len(starts)] - 1]
        marks = {"start": first, "end": last, "peak": alerts[roles["top"]]}
        columns = {"file": texts(self.files[number] for number in first["input"].tolist())}
        if model.by:
            columns["group"] = texts(model.detectors).take(to_arrow(first["group"]))
        for mark, each in marks.items():
            columns[f"{mark}_time"] = texts(each["written"]).take(
                to_arrow(np.arange(len(each)), each["written"] == "")
            )
        rows = np.stack([each["row"] for each in marks.values()])
        rows[:2] = np.where(
            first["input"] == last["input"], np.sort(rows[:2], axis=0), rows[:2]
        )  # in the file's order
        columns |= {f"{mark}_row": to_arrow(each) for mark, each in zip(marks, rows, strict=True)}
        columns["alerts"] = to_arrow(np.add.reduceat(alerts["alerts"], starts) if len(starts) else starts)
        columns["peak_score"] = to_arrow(marks["peak"]["score"])
        columns |= self._sensors(alerts, starts, "top", roles["top"])
        worst = alerts[roles["worst"]]
        columns[SEVERITY], severest = to_arrow(worst[SEVERITY]), worst["figures"][:, 2]
        columns[f"{SEVERITY}_sensor"] = texts(self._scorer.schema.sensors).take(
            to_arrow(severest.argmax(axis=1), ~severest.any(axis=1))
        )
        for role in ("onset", "span"):
            columns |= self._sensors(alerts, starts, role, roles[role])
        columns |= {"input": to_arrow(first["input"]), "time": to_arrow(first["time"])}
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _sensors(
        self, alerts: np.ndarray, starts: np.ndarray, role: str, at: np.ndarray
    ) -> dict[str, pa.Array]:
        """The columns of the sensors with the most blame in the alerts `at`."""
        owners, (shares, views, severity, *told) = (
            np.cumsum(~alerts["joined"]) - 1,
            alerts["figures"].swapaxes(0, 1),
        )
        means, columns = np.zeros((len(starts), shares.shape[1])), dict[str, pa.Array]()
        np.add.at(means, owners[at], shares[at] / np.bincount(owners[at])[owners[at], None])
        for rank, (sensor, share) in enumerate(
            zip(*(each.T for each in leaders(means, self._named)), strict=True), 1
        ):
            own = np.arange(len(alerts)), sensor[owners]
            weights = np.zeros((len(starts), len(self._scorer.detectors[0].views) + 1))
            np.add.at(weights, (owners[at], views[own][at].astype(np.intp)), shares[own][at])
            columns |= sensor_columns(self._scorer, role, rank, sensor, share, weights.argmax(axis=1))
            # The span shows a sensor's worst reading among all the alerts kept, the peak included.
            shown = first_highest(severity[own], starts) if role == "span" else at
            for name, figures in zip(FIGURES[3:], told, strict=True) if role != "top" else ():
                cells = figures[shown, sensor]
                columns[f"{role}_{name}_{rank}"] = to_arrow(cells, (share.round(4) == 0) | np.isnan(cells))
        return columns

    def tables(self) -> Iterator[pa.Table]:
        """The closed events as they began, in one table at least, with the columns of that order.

        They were spooled as they closed. Read from the end, at most one a group has to wait for its place.
        """
        waiting, backwards = self._table(self.open[:0]), Spool()
        yield waiting
        latest = [(-np.inf, 0)]
        for table in self._closed:
            latest.append(max(latest[-1], *zip(*_order(table), strict=True)))
        for at in reversed(range(len(self._closed))):
            table = pa.concat_tables([self._closed[at], waiting])
            inputs, times = _order(table)
            order = np.lexsort((to_numpy(table["start_row"]), times, inputs))
            late = np.count_nonzero(
                (inputs < latest[at][0]) | (inputs == latest[at][0]) & (times <= latest[at][1])
            )
            backwards.append(table.take(to_arrow(order[late:])))
            waiting = table.take(to_arrow(order[:late]))
        yield from reversed(backwards)

    def still_open(self) -> pa.Table:
        """The open events that have enough alerts; if they are only counted, their groups and alerts."""
        alerts = self._enough(self.open)
        if self._named:
            table = self._table(alerts)
            return table.take(to_arrow(np.lexsort(_order(table)[::-1])))
        starts = np.flatnonzero(~alerts["joined"])
        groups = texts(self._scorer.model.detectors).take(
            to_arrow(alerts["group"][starts], np.full(len(starts), not self._scorer.model.by))
        )
        return pa.table(
            {
                "group": groups,
                "alerts": to_arrow(
                    np.bincount(np.cumsum(~alerts["joined"]) - 1, alerts["alerts"]).astype(np.int64)
                ),
            }
        )


def _order(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return to_numpy(table["input"], np.int64), to_numpy(table["time"], np.int64)


def published(table: pa.Table) -> pa.Table:
    """Events without the columns that only give their order."""
    return table.drop_columns([name for name in ("input", "time") if name in table.column_names])
