"""What a job can't see: times without rows, and spells in which a sensor says nothing new.

Both are intervals, which blocks give in pieces and `united` joins. A spell is measured in watched time,
which stands still between rows that don't follow on, and for rows that are left out.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_iforest.pipeline.pace import NO_TIME, WEEK, YEAR, Pace
from gpu_iforest.pipeline.prepare import Prepared, Runs

LONE = 2  # rows
SPAN = np.dtype([(name, np.int64) for name in ("input", "group", "start", "end", "rows", "arrival")])
"""A stretch of time that has rows. `arrival` is higher for those whose rows came later in the series."""
SPELL = np.dtype(
    [
        *(
            (name, np.int64)
            for name in ("input", "group", "channel", "start", "end", "since", "until", "opened")
        ),
        ("reading", np.float64),
    ]
)
"""`start` and `end` are watched time. `since` and `until` are its first and last row's time, and `opened` is
when it had lasted too long, or NO_TIME. The channels are each feature missing, each frozen, and then others.
"""


def united(table: np.ndarray, keys: np.ndarray, reach: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join the intervals of each key that lie within `reach`, which may be one for each interval.

    Gives the table by key and start, the row at which each joined interval begins, and where each ends.
    """
    order = np.lexsort((table["start"], keys))
    ends = table["end"][np.lexsort((table["end"], keys))]
    table, reach = table[order], np.broadcast_to(reach, len(table))[order]
    apart = (np.diff(keys[order]) != 0) | (table["start"][1:] - ends[:-1] > reach[1:])
    firsts = np.flatnonzero(np.r_[len(table) > 0, apart])
    return table, firsts, ends[np.r_[firsts[1:], len(table)][: len(firsts)] - 1]


def joined_spans(spans: np.ndarray, reach: np.ndarray, by_input: bool = False) -> np.ndarray:
    """The spans of each group, with those that lie within its `reach` as one."""
    keys = spans["group"] + len(reach) * spans["input"] * by_input
    spans, firsts, ends = united(spans, keys, reach[spans["group"]])
    found = spans[firsts]
    found["end"] = ends
    if len(found):
        found["rows"] = np.add.reduceat(spans["rows"], firsts)
        found["arrival"] = np.maximum.reduceat(spans["arrival"], firsts)
    return found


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
    return joined_spans(found, reach, by_input=True)


class Coverage:
    """The `spans` of every group so far, by group and start."""

    def __init__(self) -> None:
        self.spans, self._arrived = np.empty(0, SPAN), 0

    def add(self, spans: np.ndarray, reach: np.ndarray) -> None:
        spans = spans.copy()
        spans["arrival"][np.lexsort((spans["arrival"], spans["input"]))] = (
            np.arange(len(spans)) + self._arrived + 1
        )
        self._arrived += len(spans)
        self.spans = joined_spans(np.concatenate([self.spans, spans]), reach)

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
    lasts, reach = (
        quiet.copy(),
        edge[1:].copy(),
    )  # whether it goes on for `lag` places, and meets an edge in them
    for lag in (1 << power for power in range(least.bit_length() - 1)):
        lasts[:, :-lag] &= lasts[:, lag:] | reach[:-lag]
        reach[:-lag] |= reach[lag:].copy()
    lasts[:, 1:] &= ~quiet[:, :-1]
    opens = np.flatnonzero(edge[:-1])
    lasts[:, opens] = quiet[:, opens]
    return lasts


def joined_spells(spells: np.ndarray, channels: int) -> np.ndarray:
    """With those of one group and channel that touch as one."""
    spells, firsts, ends = united(spells, spells["group"] * channels + spells["channel"], 0)
    found, lasts = spells[firsts], np.r_[firsts[1:], len(spells)][: len(firsts)] - 1
    found["end"], found["until"], found["input"] = ends, spells["until"][lasts], spells["input"][lasts]
    return found


def spells_of(
    quiet: Sequence[np.ndarray], parts: Runs, watched: np.ndarray, elapsed: np.ndarray, least: int
) -> tuple[np.ndarray, ...]:
    """A block's spells, with each one's part and its first and last place; and each part's watched time.

    `quiet` has masks of (channels, places). `elapsed` is each place's own share of the watched time, which
    counts from the start of its part. Spells of under `least` places are left out, unless they may be cut.
    """
    active = [each.any(axis=1) for each in quiet]
    flags, bounds = (
        np.concatenate([each[chosen] for each, chosen in zip(quiet, active, strict=True)]),
        parts.bounds,
    )
    if not watched.all():
        places = np.flatnonzero(watched)
        flags, elapsed, bounds = flags.take(places, axis=1), elapsed[places], np.searchsorted(places, bounds)
    clock, edge = np.zeros(len(elapsed) + 1, np.int64), np.zeros(len(elapsed) + 1, bool)
    np.cumsum(elapsed, out=clock[1:])
    edge[bounds] = True
    channel, first = np.divmod(np.flatnonzero(_starts(flags, edge, least)), max(len(elapsed), 1))
    backwards = np.flatnonzero(_starts(flags[::-1, ::-1].copy(), edge[::-1], least))
    last = (flags.size - 1 - backwards[::-1]) % max(len(elapsed), 1)
    part, found = np.searchsorted(bounds, first, "right") - 1, np.zeros(len(first), SPELL)
    found["group"], found["opened"] = parts.groups[part], NO_TIME
    found["channel"] = np.flatnonzero(np.concatenate(active))[channel]
    found["start"], found["end"] = clock[[first, last + 1]] - clock[bounds[part]]
    ends = (first, last) if watched.all() else (places[first], places[last])
    return found, part, *ends, np.diff(clock[bounds])
