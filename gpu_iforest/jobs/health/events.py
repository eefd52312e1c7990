"""Merging nearby alerts into events, across batches and within each group."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.batches import ScoredBatch
from gpu_iforest.jobs.health.top_sensors import TopSensors
from gpu_iforest.report.timeline import first_highest
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.cells.arrays import trimmed

_MARKS = ("start", "end", "peak")
_EVENT = np.dtype(
    [
        *((name, np.int64) for name in ("group", "first", "last", "alerts", *_MARKS)),
        ("score", np.float64),
    ]
)
"""`first` and `last` are places among the group's rows, or times. The marks are row numbers."""
LONGEST = 2  # events with the most alerts, which a report lists whatever their peaks


def notable(peaks: np.ndarray, alerts: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` events with the highest peaks, and of the LONGEST with the most alerts."""
    chosen = np.zeros(len(peaks), bool)
    chosen[np.argsort(-peaks, kind="stable")[:count]] = True
    chosen[np.lexsort((-peaks, -alerts))[:LONGEST]] = True
    return chosen


class Events:
    """Alerts with at most `gap` between them, in their group's rows or in time, make one event.

    An event of fewer than `least` alerts is dropped. Events are only counted, unless there are `top_sensors`
    to name their peaks' sensors. With `most`, those that can't be among as many `notable` ones aren't kept.
    After `finish`, `count` is their number and `longest` has each group's most alerts in one.
    """

    def __init__(
        self,
        groups: int,
        gap: int | np.timedelta64,
        least: int = 1,
        top_sensors: TopSensors | None = None,
        most: int | None = None,
    ) -> None:
        self._timed = isinstance(gap, np.timedelta64)
        self._reach = int(gap.astype(np.int64)) if isinstance(gap, np.timedelta64) else min(gap, 1 << 62) + 1
        self._least, self._top_sensors, self._most = least, top_sensors, most
        self._newest_first = False
        self._passed = np.zeros(groups, np.int64)
        self._open, self._open_times = np.empty(0, _EVENT), [texts([])] * 3
        self._open_readings = np.empty((0, top_sensors.scorer.width if top_sensors else 0))
        self._closed: list[tuple[np.ndarray, list[pa.Array], dict[str, pa.Array]]] = []
        self._undecided: list[tuple[np.ndarray, list[pa.Array], np.ndarray]] | None = None
        self.count, self.longest = 0, np.zeros(groups, np.int64)

    @classmethod
    def of_part(cls, groups: int, gap: int | np.timedelta64, features: int) -> "Events":
        """For part of an input: no event is closed, as the parts beside it may prolong it.

        Times and peaks' readings are kept too, unless `features` is 0.
        """
        events = cls(groups, gap)
        events._undecided, events._open_readings = [], np.empty((0, features))
        return events

    def add(self, scored: ScoredBatch) -> None:
        runs = scored.runs
        places = np.flatnonzero(runs.gathered(scored.alerts))
        run = np.searchsorted(runs.bounds, places, side="right") - 1
        new = np.ones(len(places), _EVENT)
        new["group"] = runs.groups[run]
        new["first"] = self._passed[new["group"]] + places - runs.bounds[run]
        self._passed[runs.groups] += runs.sizes
        if not len(places):
            return
        rows = places if runs.order is None else runs.order[places]
        new["score"] = scored.scores[rows]
        for mark in _MARKS:
            new[mark] = scored.batch.rows[rows]
        if self._timed:
            new["first"] = scored.batch.take(rows).times().view(np.int64)
        new["last"] = new["first"]
        times = pa.nulls(len(rows), pa.string())
        if self._open_readings.shape[1] and scored.batch.source.time_columns:
            times = trimmed(scored.batch.take(rows).written_times())
            self._newest_first = scored.batch.source.is_newest_first
        readings = scored.standalone(rows) if self._open_readings.shape[1] else np.empty((len(rows), 0))
        self._merge(
            np.concatenate([self._open, new]),
            [pa.concat_arrays([t, times]) for t in self._open_times],
            np.concatenate([self._open_readings, readings]),
        )

    def absorb(self, part: "Events") -> None:
        """Add the rows that come next, from the `Events.of_part` that saw them."""
        opened = (part._open, part._open_times, part._open_readings)
        events, times, readings = zip(*(part._undecided or ()), opened, strict=True)
        new = np.concatenate(events)
        for place in () if self._timed else ("first", "last"):
            new[place] += self._passed[new["group"]]
        self._passed += part._passed
        self._newest_first |= part._newest_first
        if len(new):
            self._merge(
                np.concatenate([self._open, new]),
                [pa.concat_arrays(list(mark)) for mark in zip(self._open_times, *times, strict=True)],
                np.concatenate([self._open_readings, *readings]),
            )

    def _merge(self, parts: np.ndarray, times: list[pa.Array], readings: np.ndarray) -> None:
        """Join neighbouring parts. Each group's last event stays open for the next batch."""
        order = np.argsort(parts["group"], kind="stable")
        parts = parts[order]
        apart = np.abs(parts["first"][1:].astype(float) - parts["last"][:-1]) > self._reach
        breaks = np.concatenate([[True], apart | (np.diff(parts["group"]) != 0)])
        starts = np.flatnonzero(breaks)
        ends = np.append(starts[1:], len(parts)) - 1
        peaks = first_highest(parts["score"], starts)
        events = parts[starts]
        events["last"], events["end"] = parts["last"][ends], parts["end"][ends]
        events["score"], events["peak"] = parts["score"][peaks], parts["peak"][peaks]
        events["alerts"] = np.add.reduceat(parts["alerts"], starts)
        marked = [order[at] for at in (starts, ends, peaks)]

        def times_of(chosen: np.ndarray) -> list[pa.Array]:
            return [column.take(to_arrow(at[chosen])) for column, at in zip(times, marked, strict=True)]

        still_open = np.append(np.diff(events["group"]) != 0, True)
        self._close(events[~still_open], times_of(~still_open), readings[order[peaks[~still_open]]])
        self._open_readings = readings[order[peaks[still_open]]]
        self._open, self._open_times = events[still_open], times_of(still_open)

    def _close(self, events: np.ndarray, times: list[pa.Array], readings: np.ndarray) -> None:
        if self._undecided is not None:
            self._undecided.append((events, times, readings))
            return
        kept = events["alerts"] >= self._least
        self.count += int(kept.sum())
        np.maximum.at(self.longest, events["group"], events["alerts"])
        if self._top_sensors is None:
            return
        if self._most is not None:
            kept[kept] = notable(events["score"][kept], events["alerts"][kept], self._most)
        top_sensors = self._top_sensors.columns(readings[kept], events["group"][kept])
        self._closed.append((events[kept], [column.filter(to_arrow(kept)) for column in times], top_sensors))

    def finish(self) -> None:
        """Close the events that reach the end of the input."""
        self._close(self._open, self._open_times, self._open_readings)

    def table(self, file: str, groups: Sequence[str] | None) -> pa.Table:
        """The kept events of a finished input, in the order of their first rows."""
        tables = []
        while self._closed:  # Each part is let go as it is turned into columns: there may be millions.
            events, times, top_sensors = self._closed.pop()
            if self._newest_first:  # An event starts before it ends, whichever row comes first.
                times[:2] = times[1::-1]
            columns = {"file": pa.repeat(texts([file])[0], len(events))}
            if groups is not None:
                columns["group"] = texts(groups).take(to_arrow(events["group"]))
            columns |= {f"{mark}_time": column for mark, column in zip(_MARKS, times, strict=True)}
            columns |= {f"{mark}_row": to_arrow(events[mark]) for mark in _MARKS}
            columns |= {
                "alerts": to_arrow(events["alerts"]),
                "peak_score": to_arrow(events["score"]),
                **top_sensors,
            }
            tables.append(pa.Table.from_arrays(list(columns.values()), list(columns)))
        table = pa.concat_tables(tables[::-1])
        return table if groups is None else table.take(to_arrow(np.argsort(to_numpy(table["start_row"]))))
