"""Unbroken stretches of each group's rows, evenly spread through any number of them, in bounded memory.

A group's rows are cut into blocks, and every 1st, 2nd, 4th... block is kept, as room allows. Since a group's
room only ever shrinks, the result doesn't depend on how the rows were cut into batches.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpu_iforest.detectors.kinds.temporal import STRETCHES
from gpu_iforest.detectors.pooling import Stretches
from gpu_iforest.jobs.groups import Runs
from gpu_iforest.jobs.pace import NO_TIME, Pace, steps_of

CELLS = 1 << 24
LEAST_ROOM = 1024  # rows for a group, of which it fills at least half


class _Rows(NamedTuple):
    """`places` rise by 1 from a group's row to its next that follows it, and by more at a break."""

    readings: np.ndarray
    ticks: np.ndarray
    labels: np.ndarray
    places: np.ndarray


class TimedStretches(NamedTuple):
    """One group's. `forwards` is the share of its rows that are later than the one before."""

    stretches: Stretches
    pace: Pace | None
    forwards: float
    has_times: bool


class StretchSample:
    """Keeps up to `most` rows for each group."""

    def __init__(self, features: int, most: int) -> None:
        self._features, self._length = features, max(most // STRETCHES, 1)
        self._passed, self._left_out = Counter[int](), Counter[int]()
        self._blocks: dict[int, dict[int, list[_Rows]]] = {}
        self._room = 2 * STRETCHES  # blocks for a group, so that enough are left when every other one goes

    @property
    def crowded(self) -> bool:
        """Whether the groups are so many that their least room is more than the whole."""
        return len(self._passed) * LEAST_ROOM * self._features > CELLS

    def add(
        self,
        runs: Runs,
        readings: np.ndarray,
        ticks: np.ndarray,
        labels: np.ndarray,
        source: int,
        left_out: np.ndarray | None = None,
    ) -> None:
        """Offer the next rows of input number `source`, laid out as `runs`. Those `left_out` are breaks."""
        breaks = np.full(len(ticks), source)
        if left_out is not None:
            for group, span in runs.slices():
                breaks[span] += self._left_out[group] + np.cumsum(left_out[span])
                self._left_out[group] += int(left_out[span].sum())
            runs = Runs.of(np.repeat(runs.groups, runs.sizes)[~left_out])
            readings, ticks, labels, breaks = (each[~left_out] for each in (readings, ticks, labels, breaks))
        self._passed.update(dict(zip(runs.groups.tolist(), runs.sizes.tolist(), strict=True)))
        each = max(CELLS // (self._features * max(len(self._passed), 1)), LEAST_ROOM)
        if (room := max(each // self._length, 2)) < self._room:
            self._room = room
            for group in self._blocks:
                self._thin(group)
        for group, span in runs.slices():
            stride, end = self._thin(group), self._passed[group]
            first = end - (span.stop - span.start)
            for block in range(first // self._length // stride * stride, -(-end // self._length), stride):
                start, stop = max(block * self._length, first), min((block + 1) * self._length, end)
                if start < stop:
                    at = slice(start + span.stop - end, stop + span.stop - end)
                    kept = readings[at].copy(), ticks[at].copy(), labels[at].copy()
                    part = _Rows(*kept, np.arange(start, stop) + breaks[at])
                    self._blocks[group].setdefault(block, []).append(part)

    def _thin(self, group: int) -> int:
        """Drop the blocks that a group has no room for, and say how far apart the others are."""
        stride = 1 << ((self._passed[group] - 1) // (self._length * self._room)).bit_length()
        blocks = self._blocks.get(group, {})
        self._blocks[group] = {block: parts for block, parts in blocks.items() if block % stride == 0}
        return stride

    def of(self, group: int) -> TimedStretches:
        """A group's stretches, which also break wherever its times do."""
        blocks = list(self._blocks[group].values())
        chosen = np.rint(np.linspace(0, len(blocks) - 1, min(len(blocks), STRETCHES))).astype(int)
        parts = [part for at in chosen for part in blocks[at]]
        readings, ticks, labels, places = map(np.concatenate, zip(*parts, strict=True))
        joined = np.diff(places) == 1
        steps, starts = steps_of(ticks)[joined], np.flatnonzero(~joined) + 1
        if pace := Pace.of(steps):
            starts = np.union1d(starts, pace.starts(ticks))
        rows = np.ascontiguousarray(readings, np.float64)
        stretches = Stretches(rows, starts if len(starts) else None, labels if labels.any() else None)
        forwards = float(np.mean(steps > 0)) if len(steps) else 1.0
        return TimedStretches(stretches, pace, forwards, bool((ticks != NO_TIME).any()))
