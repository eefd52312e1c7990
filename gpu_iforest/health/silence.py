"""What a job can't see: times without rows, and spells in which a sensor says nothing new.

Both are intervals, which blocks give in pieces and `united` joins. A spell is measured in watched time,
which stands still between rows that don't follow on, and for rows that are left out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_iforest.pipeline.prepare import Prepared, Runs
from gpu_iforest.tables.timing import Pace
from gpu_iforest.ticks import NO_TIME, WEEK, YEAR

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
