"""The silences that recur in a reference, which later rows may have too.

A silence recurs if the reference has it twice, so one shutdown excuses no later one. A sensor may be missing
for three times that, and frozen for as much longer again as it often repeats itself.
"""

from typing import Any

import numpy as np

from gpu_iforest.health.silence import (
    SPELL,
    Coverage,
    ends_of,
    holes,
    joined_spells,
    quiet_sensors,
    spans_of,
    spells_of,
)
from gpu_iforest.pipeline.pace import DROPOUT_ROWS, LEEWAY, NO_TIME, Pace
from gpu_iforest.pipeline.prepare import Prepared
from gpu_iforest.pipeline.readings import Clock

SPELL_LEEWAY = 3


class Habits:
    """The silences of a reference. A row of an input without a clock counts as a minute."""

    def __init__(self) -> None:
        self.rows, self._scored, self.clock = Coverage(), Coverage(), Clock.NONE
        self._reach, self._passed = np.empty((2, 0), np.int64)
        self._spells, self._quiet = np.empty(0, SPELL), np.empty((0, 0), np.int64)

    def add(self, block: Prepared) -> None:
        runs, quiet = block.runs, quiet_sensors(block)
        if not len(runs.groups):
            return
        if (more := int(runs.groups[-1]) + 1 - len(self._reach)) > 0:
            self._reach, self._passed = (
                np.r_[each, np.zeros(more, np.int64)] for each in (self._reach, self._passed)
            )
            self._quiet = np.r_[self._quiet.reshape(-1, len(quiet)), np.zeros((more, len(quiet)), np.int64)]
        self._add_times(block)
        spells, *_, rows = spells_of([quiet], runs, block.watched, np.ones(len(block.ticks), np.int8), 2)
        for end in ("start", "end"):
            spells[end] += self._passed[spells["group"]]
        self._passed[runs.groups] += rows
        quiet &= block.watched
        for channel in np.flatnonzero(quiet.any(axis=1)):
            self._quiet[runs.groups, channel] += np.add.reduceat(
                quiet[channel], runs.bounds[:-1], dtype=np.int64
            )
        spells = joined_spells(np.concatenate([self._spells, spells]), len(quiet))
        keys = spells["group"] * len(quiet) + spells["channel"]
        order = np.lexsort((spells["start"] - spells["end"], keys))
        longest = np.arange(len(keys)) - np.searchsorted(keys, keys) < 2
        self._spells = spells[order][longest | (spells["end"] == self._passed[spells["group"]])[order]]

    def _add_times(self, block: Prepared) -> None:
        runs, times, self.clock = block.runs, block.ticks, block.readings.clock
        if self.clock is Clock.NONE:
            earlier = [self.rows.of(group)["rows"].sum() for group in runs.groups.tolist()]
            times = (np.arange(len(times)) + np.repeat(earlier - runs.bounds[:-1], runs.sizes)) * Pace().step
        for group, span in runs.slices():
            own = times[span][:256]
            if not self._reach[group] and (pace := Pace.of(np.abs(np.diff(own[own != NO_TIME])))):
                self._reach[group] = pace.dropout // 2
        timed, inputs = times != NO_TIME, np.zeros(len(runs.groups), np.int64)
        for coverage, chosen in (
            (self.rows, timed),
            (self._scored, timed & (block.watched | runs.gathered(block.readings.planned))),
        ):
            coverage.add(spans_of(runs, inputs, times, chosen, self._reach), self._reach)

    def of(self, group: int, pace: Pace | None, planned: np.ndarray) -> dict[str, Any]:
        """A group's fields of `Reference`. `planned` has the (periods, 2) times of --skip-periods."""
        own = self._spells[self._spells["group"] == group]
        own = own[
            np.arange(len(own)) - np.searchsorted(own["channel"], own["channel"]) == 1
        ]  # second longest
        usual = np.ones(self._quiet.shape[1])
        usual[own["channel"]] += own["end"] - own["start"]
        missing, repeats = np.split(self._quiet[group], 2)
        read = self._passed[group] - missing
        with np.errstate(all="ignore"):
            spells = SPELL_LEEWAY * usual.reshape(2, -1) / [read > 0, (read - 1 - repeats) / read]
        # A sensor that changed only a few times has not shown how long it may stand still.
        spells[1, read - repeats < DROPOUT_ROWS] = np.inf
        found: dict[str, Any] = {"spells": spells}
        if len(spans := self.rows.trusted(group, pace or Pace())) and (pace or self.clock is Clock.NONE):
            first, last = int(spans["start"][0]), int(spans["end"][-1])
            least = (pace or Pace()).dropout / LEEWAY
            for name, covers in (("outage", spans), ("stop", self._scored.of(group))):
                lengths = np.diff(holes(np.r_[ends_of(covers), planned], first, last, least)).ravel()
                found[name] = int(np.sort(np.r_[0, 0, lengths])[-2])
            if self.clock.dated:
                found |= {"period": np.array([first, last]), "skipped": planned}
        return found
