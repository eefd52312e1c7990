"""Merging nearby alerts into events, across batches and runs and within each group."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.batches import ScoredBatch
from gpu_iforest.jobs.health.causes import SEVERITY, Causes
from gpu_iforest.jobs.spool import Spool
from gpu_iforest.report.timeline import first_highest
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.cells.arrays import trimmed

_MARKS = ("start", "end", "peak")
_EVENT = np.dtype(
    [
        *((name, np.int64) for name in ("group", "first", "last", "alerts", *_MARKS)),
        *((name, np.int64) for name in ("peak_alert", "worst_alert", "order")),
        ("score", np.float64),
        (SEVERITY, np.float64),
    ]
)
"""`first` and `last` are places among the group's rows, or times. The marks are row numbers.

`peak_alert` and `worst_alert` count the event's alerts before its highest and its most severe one.
`order` is its place in the events file.
"""
_RECORD = np.dtype((np.void, _EVENT.itemsize))  # An event as bytes, which are copied whole.
_KEPT = np.dtype([("event", np.int64), ("alert", np.int64)])
"""An alert whose evidence is kept: its event's place in a list, and how many of its alerts came before."""
_NEVER = np.iinfo(np.int64).min
LONGEST = 2  # events with the most alerts, which a report lists whatever their peaks
SAMPLED = 16  # at most, of an event's alerts, evenly spread from its first: they speak for its whole span


def notable(peaks: np.ndarray, alerts: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` events with the highest peaks, and of the LONGEST with the most alerts."""
    chosen = np.zeros(len(peaks), bool)
    chosen[np.argsort(-peaks, kind="stable")[:count]] = True
    chosen[np.lexsort((-peaks, -alerts))[:LONGEST]] = True
    return chosen


@dataclass(frozen=True)
class _Some:
    """`words` are a time for each mark, then the file. `evidence` has a row for each alert that is `kept`.

    Events that are only counted have none of the three.
    """

    events: np.ndarray
    words: list[pa.Array]
    kept: np.ndarray
    evidence: np.ndarray

    def only(self, chosen: np.ndarray) -> "_Some":
        theirs = chosen[self.kept["event"]]
        kept = self.kept[theirs]
        kept["event"] = (np.cumsum(chosen) - 1)[kept["event"]]
        words = [column.filter(to_arrow(chosen)) for column in self.words]
        return _Some(self.events.compress(chosen), words, kept, self.evidence[theirs])


def _roles(events: np.ndarray, kept: np.ndarray, newest_first: bool) -> dict[str, np.ndarray]:
    """Masks of the `kept` alerts. The span's stride only ever doubles, so no cut into batches changes it."""
    own, alert = events.take(kept["event"]), kept["alert"]
    stride = 1 << np.frexp((own["alerts"] - 1) // SAMPLED)[1].astype(np.int64)
    onset = own["alerts"] - 1 if newest_first else 0
    single = {"top": own["peak_alert"], "worst": own["worst_alert"], "onset": onset}
    return {role: alert == which for role, which in single.items()} | {"span": alert % stride == 0}


class Events:
    """Alerts with at most `gap` between them, in their group's rows or in time, make one event.

    An event of fewer than `least` alerts is dropped. Events are only counted, unless there are `causes` to
    explain them: then each goes to a spool as it closes. With `most`, those that can't be among
    as many `notable` ones aren't kept. `count` is the number closed, and `longest` has each group's most
    alerts in one, open ones included once `finish` is called.
    """

    def __init__(
        self,
        groups: int,
        gap: int | np.timedelta64,
        least: int = 1,
        causes: Causes | None = None,
        most: int | None = None,
    ) -> None:
        self._timed = isinstance(gap, np.timedelta64)
        self._reach = int(gap.astype(np.int64)) if isinstance(gap, np.timedelta64) else min(gap, 1 << 62) + 1
        self._least, self._causes, self._most = least, causes, most
        self._newest_first = False
        self._passed = np.zeros(groups, np.int64)
        self._latest = np.full(groups, _NEVER)  # each group's last time, where the gap is one
        evidence = np.empty((0, causes.width if causes else 0))
        self._open = _Some(
            np.empty(0, _EVENT), [texts([])] * (4 if causes else 0), np.empty(0, _KEPT), evidence
        )
        self._begun = 0
        self._closed = Spool()
        self._undecided: list[tuple[np.ndarray, list[pa.Array], np.ndarray]] | None = None
        self.count, self.longest = 0, np.zeros(groups, np.int64)

    @classmethod
    def of_part(cls, groups: int, gap: int | np.timedelta64, causes: Causes | None = None) -> "Events":
        """For part of an input: no event is closed, as the parts beside it may prolong it.

        With `causes` no alerts are merged either, as which of them to keep depends on the parts before.
        """
        events = cls(groups, gap, causes=causes)
        events._undecided = []
        return events

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_causes": None, "_closed": None}  # A part closes nothing, and needs no model.

    def add(self, scored: ScoredBatch) -> None:
        runs, batch, causes = scored.runs, scored.batch, self._causes
        places = np.flatnonzero(runs.gathered(scored.alerts))
        run = np.searchsorted(runs.bounds, places, side="right") - 1
        new = np.zeros(len(places), _EVENT)
        new["group"], new["alerts"] = runs.groups[run], 1
        new["first"] = self._passed[new["group"]] + places - runs.bounds[run]
        self._passed[runs.groups] += runs.sizes
        if self._timed and len(runs.groups):
            ends = runs.bounds[1:] - 1 if runs.order is None else runs.order[runs.bounds[1:] - 1]
            self._latest[runs.groups] = batch.take(ends).times().view(np.int64)
        if not len(places):
            return
        self._newest_first = batch.source.is_newest_first
        rows = places if runs.order is None else runs.order[places]
        new["score"] = scored.scores[rows]
        for mark in _MARKS:
            new[mark] = batch.rows[rows]
        if self._timed:
            new["first"] = batch.take(rows).times().view(np.int64)
        new["last"] = new["first"]
        if causes is None:
            self._merge(new, [])
            return
        words = [pa.nulls(len(rows), pa.string())] * 4
        if batch.source.time_columns:
            words[:3] = [trimmed(batch.take(rows).written_times())] * 3
        words[3] = pa.repeat(texts([batch.source.name])[0], len(rows))
        new[SEVERITY] = causes.severities(scored, rows)
        if self._undecided is None:
            self._merge(new, words, lambda chosen: causes.evidence(scored, rows[chosen]))
        else:
            self._undecided.append((new, words, causes.evidence(scored, rows)))

    def absorb(self, part: "Events") -> None:
        """Add the rows that come next, from the `Events.of_part` that saw them."""
        self._newest_first |= part._newest_first
        opened = (part._open.events, part._open.words, part._open.evidence)
        for new, words, evidence in (*(part._undecided or ()), opened):
            for place in () if self._timed else ("first", "last"):
                new[place] += self._passed[new["group"]]
            if len(new):
                self._merge(new, words, evidence.__getitem__ if self._causes else None)
        self._passed += part._passed
        self._latest = np.where(part._passed, part._latest, self._latest)

    def _merge(
        self,
        new: np.ndarray,
        words: list[pa.Array],
        evidence: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Join the `new` parts to the open events and to one another. Each group's last event stays open.

        With `evidence`, each part is a single alert, and it gives that of the ones at some places.
        """
        opened, held = self._open, len(self._open.events)
        new["order"][np.argsort(new["start"], kind="stable")] = self._begun + np.arange(len(new))
        self._begun += len(new)
        parts = np.concatenate([each.view(_RECORD) for each in (opened.events, new)]).view(_EVENT)
        order = np.argsort(parts["group"], kind="stable")
        parts = parts.take(order)
        breaks = np.concatenate(
            [[True], self._apart(parts["last"][:-1], parts["first"][1:]) | (np.diff(parts["group"]) != 0)]
        )
        starts, owners = np.flatnonzero(breaks), np.cumsum(breaks) - 1
        ends, peaks = np.append(starts[1:], len(parts)) - 1, first_highest(parts["score"], starts)
        before = np.cumsum(parts["alerts"]) - parts["alerts"]
        before -= before[starts][owners]  # the alerts that come before each part in its event
        events = parts.take(starts)
        events["last"], events["end"] = parts["last"][ends], parts["end"][ends]
        events["score"], events["peak"] = parts["score"][peaks], parts["peak"][peaks]
        events["peak_alert"] = parts["peak_alert"][peaks] + before[peaks]
        events["alerts"] = np.add.reduceat(parts["alerts"], starts)
        worst = first_highest(parts[SEVERITY], starts)
        events[SEVERITY], events["worst_alert"] = (
            parts[SEVERITY][worst],
            parts["worst_alert"][worst] + before[worst],
        )
        words = [
            pa.concat_arrays([earlier, later]).take(to_arrow(order[at]))
            for earlier, later, at in zip(opened.words, words, (starts, ends, peaks, starts), strict=False)
        ]
        kept, rows = opened.kept, opened.evidence
        if evidence is not None:
            fresh = np.zeros(len(new), _KEPT)
            fresh["event"] = held + np.arange(len(new))
            kept = np.concatenate([kept, fresh])
            part = np.argsort(order)[kept["event"]]
            kept["event"], kept["alert"] = owners[part], kept["alert"] + before[part]
            wanted = np.any(list(_roles(events, kept, self._newest_first).values()), axis=0)
            rows = np.concatenate([rows[wanted[: len(rows)]], evidence(np.flatnonzero(wanted[len(rows) :]))])
            by_event = np.argsort(kept["event"][wanted], kind="stable")
            kept, rows = kept[wanted][by_event], rows[by_event]
        self._open = _Some(events, words, kept, rows)
        self._close(np.append(np.diff(events["group"]) == 0, False))

    def _apart(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        return np.abs(later.astype(float) - earlier) > self._reach

    def _close(self, chosen: np.ndarray) -> None:
        """Close the open events of a mask."""
        closing, self._open = self._open.only(chosen), self._open.only(~chosen)
        events = closing.events
        if self._undecided is not None:
            self._undecided.append((events, closing.words, closing.evidence))
            return
        kept = events["alerts"] >= self._least
        self.count += int(kept.sum())
        np.maximum.at(self.longest, events["group"], events["alerts"])
        if self._most is not None:
            kept[kept] = notable(events["score"][kept], events["alerts"][kept], self._most)
        if self._causes is not None and kept.any():
            self._closed.append(self._table(closing.only(kept), self._causes))

    def _table(self, some: _Some, causes: Causes) -> pa.Table:
        events, (*times, files), model = some.events, some.words, causes.scorer.model
        if self._newest_first:  # An event starts before it ends, whichever row comes first.
            times[:2] = times[1::-1]
        columns = {"file": files}
        if model.by:
            columns["group"] = texts(model.detectors).take(to_arrow(events["group"]))
        columns |= {f"{mark}_time": column for mark, column in zip(_MARKS, times, strict=True)}
        columns |= {f"{mark}_row": to_arrow(events[mark]) for mark in _MARKS}
        columns |= {"alerts": to_arrow(events["alerts"]), "peak_score": to_arrow(events["score"])}
        roles = _roles(events, some.kept, self._newest_first)
        sensors = causes.columns(events["group"], some.kept["event"], some.evidence, roles)
        columns |= {name: column for name, column in sensors.items() if name.startswith("top_")}
        columns |= {SEVERITY: to_arrow(events[SEVERITY])} | sensors | {"order": to_arrow(events["order"])}
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def finish(self, hold: bool = False) -> None:
        """Close the events that reach the end of the input. With `hold`, not those that may yet go on."""
        events = self._open.events
        np.maximum.at(self.longest, events["group"], events["alerts"])
        lapsed = self._apart(events["last"], (self._latest if self._timed else self._passed)[events["group"]])
        self._close(lapsed | (not hold))

    def tables(self) -> Iterator[pa.Table]:
        """The closed events, in the order of their first rows: one table at least.

        They were spooled as they closed. Read from the end, at most one a group has to wait for its place.
        """
        assert self._causes is not None
        spool, backwards = self._closed, Spool()
        waiting = self._table(self._open.only(np.zeros(len(self._open.events), bool)), self._causes)
        yield waiting.drop_columns(["order"])
        highest = np.maximum.accumulate([-1, *(to_numpy(table["order"], np.int64).max() for table in spool)])
        for at in reversed(range(len(spool))):
            table = pa.concat_tables([spool[at], waiting])
            keys = to_numpy(table["order"], np.int64)
            order, late = np.argsort(keys), np.count_nonzero(keys <= highest[at])
            backwards.append(table.take(to_arrow(order[late:])).drop_columns(["order"]))
            waiting = table.take(to_arrow(order[:late]))
        yield from reversed(backwards)

    def open_table(self) -> pa.Table:
        """The events that are still open and have enough alerts, as they stand."""
        assert self._causes is not None
        table = self._table(self._open.only(self._open.events["alerts"] >= self._least), self._causes)
        return table.take(to_arrow(np.argsort(to_numpy(table["order"], np.int64)))).drop_columns(["order"])

    def saved(self) -> dict[str, np.ndarray]:
        """All that the next run needs to go on with the open events, as arrays that hold no objects."""
        opened = self._open
        words = np.array([[cell or "" for cell in column.to_pylist()] for column in opened.words], str)
        arrays = {"events": opened.events, "words": words, "kept": opened.kept, "evidence": opened.evidence}
        return arrays | {
            "passed": self._passed.copy(),
            "latest": self._latest.copy(),
            "timed": np.array(self._timed),
        }

    def restore(self, saved: Mapping[str, np.ndarray], numbers: np.ndarray, alike: bool = True) -> None:
        """Go on from `saved`, before any row is added. `numbers` has each saved group's number now, or -1.

        Unless the model is `alike`, the alerts so far no longer have a say in an open event's sensors.
        """
        known, events, kept, evidence = numbers >= 0, saved["events"].copy(), saved["kept"], saved["evidence"]
        self._passed[numbers[known]], self._latest[numbers[known]] = (
            saved["passed"][known],
            saved["latest"][known],
        )
        if not alike or evidence.shape[1] != self._open.evidence.shape[1]:
            kept, evidence = self._open.kept, self._open.evidence
        if saved["timed"] != self._timed:  # Rows and times can't be compared, so these events are over.
            events["last"] = np.iinfo(np.int64).max
        events["group"] = numbers[events["group"]]
        events["order"], self._begun = np.argsort(np.argsort(events["order"])), len(events)
        written = saved["words"] if len(saved["words"]) else np.full((4, len(events)), "")  # if only counted
        words = [texts(cells).take(to_arrow(np.arange(len(cells)), cells == "")) for cells in written]
        words = words[: len(self._open.words)]
        self._open = _Some(events, words, kept, evidence).only(events["group"] >= 0)
