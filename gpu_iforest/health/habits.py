"""The silences that recur in a reference, which later rows may have too.

A silence recurs if the reference has it twice, so one shutdown excuses no later one. A sensor may be missing
for three times that, and frozen for as much longer again as it often repeats itself.
"""

from typing import Any

import numpy as np

from gpu_iforest.health import silence
from gpu_iforest.pipeline.prepare import Prepared
from gpu_iforest.pipeline.readings import MAX_GROUPS, Clock
from gpu_iforest.tables.timing import DROPOUT_ROWS, LEEWAY, Pace
from gpu_iforest.ticks import NO_TIME

SPELL_LEEWAY = 3


class Habits:
    """The silences of a reference. A row of an input without a clock counts as a minute."""

    def __init__(self) -> None:
        self.rows, self._scored, self.clock = silence.Coverage(), silence.Coverage(), Clock.NONE
        self._reach, self._passed = np.zeros((2, MAX_GROUPS), np.int64)
        self._spells, self._quiet = np.empty(0, silence.SPELL), dict[int, np.ndarray]()

    def add(self, block: Prepared) -> None:
        runs, times, inputs = block.runs, block.ticks, np.zeros(len(block.runs.groups), np.int64)
        if not len(times):
            return
        self.clock = block.readings.clock
        if self.clock is Clock.NONE:
            earlier = [self.rows.of(group)["rows"].sum() for group in runs.groups.tolist()]
            times = (np.arange(len(times)) + np.repeat(earlier - runs.bounds[:-1], runs.sizes)) * Pace().step
        quiet, timed = silence.quiet_sensors(block) & block.watched, times != NO_TIME
        active = quiet.any(axis=1)
        for group, span in runs.slices():
            own = times[span][:256]
            if not self._reach[group] and (pace := Pace.of(np.abs(np.diff(own[own != NO_TIME])))):
                self._reach[group] = pace.dropout // 2
            self._quiet.setdefault(group, np.zeros(len(quiet)))[active] += quiet[active, span].sum(axis=1)
        scored = timed & (block.watched | runs.gathered(block.readings.planned))
        for coverage, chosen in ((self.rows, timed), (self._scored, scored)):
            coverage.add(silence.spans_of(runs, inputs, times, chosen, self._reach), self._reach)
        watched = silence.WatchedTime(runs, inputs, block.watched, np.ones(len(times), np.int8))
        spells = watched.spells([quiet], block, times, 2)
        for end in ("start", "end"):
            spells[end] += self._passed[spells["group"]]
        self._passed[runs.groups] += watched.lengths
        # Each channel keeps its two longest spells, and one that may yet go on.
        spells = silence.joined_spells(np.concatenate([self._spells, spells]))
        keys = spells["group"] * len(quiet) + spells["channel"]
        spells = spells[np.lexsort((spells["start"] - spells["end"], keys))]
        self._spells = spells[(_ranks(keys) < 2) | (spells["end"] == self._passed[spells["group"]])]

    def of(self, group: int, pace: Pace | None, planned: np.ndarray) -> dict[str, Any]:
        """A group's fields of `Reference`. `planned` has the (periods, 2) times of --skip-periods."""
        own = self._spells[self._spells["group"] == group]
        second, usual = own[_ranks(own["channel"]) == 1], np.ones_like(self._quiet[group])
        usual[second["channel"]] += second["end"] - second["start"]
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
                holes = silence.holes(np.r_[silence.ends_of(covers), planned], first, last, least)
                found[name] = int(np.sort(np.r_[0, 0, holes[:, 1] - holes[:, 0]])[-2])
            if self.clock.dated:
                found |= {"period": np.array([first, last]), "skipped": planned}
        return found


def _ranks(keys: np.ndarray) -> np.ndarray:
    """Each of some sorted keys' place among its equals."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)
