"""Unbroken stretches of each group's rows, evenly spread through any number of them, in bounded memory.

A group's rows are cut into blocks, and every 1st, 2nd, 4th... block is kept, as room allows. Since a group's
room only ever shrinks, the result doesn't depend on how the rows were cut into batches.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpu_iforest.detectors.pooling import STRETCHES, Stretches
from gpu_iforest.pipeline.prepare import Prepared, Runs
from gpu_iforest.tables.timing import Pace, gaps, steps_of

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

    stretches: Stretches | None
    pace: Pace | None
    forwards: float
    ticks: np.ndarray


class StretchSample:
    """Keeps up to `most` rows for each group. Unless `needed`, a crowded fleet keeps only their times."""

    def __init__(self, features: int, most: int, needed: bool = False) -> None:
        self._needed, self._whole, self._runs = needed, True, 0
        self._features, self._length = features, max(most // STRETCHES, 1)
        self._passed, self._left_out = Counter[int](), Counter[int]()
        self._blocks: dict[int, dict[int, list[_Rows]]] = {}
        self._taken: dict[int, TimedStretches] = {}
        self._room = 2 * STRETCHES  # blocks for a group, so that enough are left when every other one goes

    def add(self, block: Prepared, readings: np.ndarray, labels: np.ndarray) -> None:
        """Offer a block's (places, features) `readings`. Rows that are left out are breaks."""
        runs, ticks, skipped = block.runs, block.ticks, block.skipped
        self._runs += block.readings.opens
        breaks = np.full(len(ticks), self._runs)
        for group, span in runs.slices() if self._left_out or skipped.any() else ():
            breaks[span] += self._left_out[group] + np.cumsum(skipped[span])
            self._left_out[group] += int(skipped[span].sum())
        if skipped.any():
            runs = Runs.of(np.repeat(runs.groups, runs.sizes)[~skipped])
            readings, ticks, labels, breaks = (each[~skipped] for each in (readings, ticks, labels, breaks))
        self._passed.update(dict(zip(runs.groups.tolist(), runs.sizes.tolist(), strict=True)))
        each = CELLS // (self._features * max(len(self._passed), 1))
        self._whole = self._needed or each >= LEAST_ROOM
        if (room := max(max(each, LEAST_ROOM) // self._length, 2)) < self._room:
            self._room = room
            for group in self._blocks:
                self._thin(group)
        for group, span in runs.slices():
            stride, end = self._thin(group), self._passed[group]
            first = end - (span.stop - span.start)
            for number in range(first // self._length // stride * stride, -(-end // self._length), stride):
                start, stop = max(number * self._length, first), min((number + 1) * self._length, end)
                if start < stop:
                    at = slice(start + span.stop - end, stop + span.stop - end)
                    kept = readings[at, : self._features * self._whole], ticks[at], labels[at]
                    part = _Rows._make([*map(np.copy, kept), np.arange(start, stop) + breaks[at]])
                    self._blocks[group].setdefault(number, []).append(part)

    def _thin(self, group: int) -> int:
        """Drop the blocks that a group has no room for, and say how far apart the others are."""
        stride = 1 << ((self._passed[group] - 1) // (self._length * self._room)).bit_length()
        blocks = self._blocks.get(group, {})
        self._blocks[group] = {block: parts for block, parts in blocks.items() if block % stride == 0}
        return stride

    def of(self, group: int) -> TimedStretches:
        """A group's stretches, once every row has been added. They also break wherever its times do."""
        if group not in self._taken:
            self._taken[group] = self._joined(list(self._blocks.pop(group).values()))
        return self._taken[group]

    def _joined(self, blocks: list[list[_Rows]]) -> TimedStretches:
        chosen = np.rint(np.linspace(0, len(blocks) - 1, min(len(blocks), STRETCHES))).astype(int)
        parts = [part for at in chosen for part in blocks[at]]
        ticks, labels, places = map(np.concatenate, list(zip(*parts, strict=True))[1:])
        steps, joined = steps_of(ticks), np.r_[False, np.diff(places) == 1]
        pace = Pace.of(steps[joined])
        starts = np.flatnonzero((~joined | gaps(steps, pace))[1:]) + 1
        forwards, stretches = float(np.mean(steps[joined] > 0)) if joined.any() else 1.0, None
        if self._whole:
            rows = np.ascontiguousarray(np.concatenate([part.readings for part in parts]), np.float64)
            stretches = Stretches(rows, starts if len(starts) else None, labels if labels.any() else None)
        return TimedStretches(stretches, pace, forwards, ticks)
