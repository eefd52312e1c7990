"""How long sensors go without a new reading: they have none, or repeat the last.

Only every PROBE-th row of a group is looked at, so that this costs little beside scoring.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_iforest.detectors import Model
from gpu_iforest.errors import ModelFileError
from gpu_iforest.jobs.groups import Runs

PROBE = 17  # a prime, so as not to fall in step with a sensor that reports every so many rows
CHUNK_CELLS = 1 << 18
ASSUMED_SILENCE = 200  # rows


class Silences:
    """`longest` is (groups, features) int64, in rows. The features `stepped` hold steps, not readings."""

    def __init__(self, groups: int, features: int, step: int = PROBE, stepped: Sequence[int] = ()) -> None:
        self._stepped = list(stepped)
        self._step, self._passed = step, np.zeros(groups, np.int64)
        self._last = np.full((groups, features), np.nan)
        self._current, self.longest = np.zeros((2, groups, features), np.int64)
        # For `absorb`: each first reading, the rows until a new one, and whether none has come yet.
        self._first, self._leading = self._last.copy(), self._current.copy()
        self._opening = np.ones((groups, features), bool)

    def saved(self) -> dict[str, np.ndarray]:
        return {"passed": self._passed, "last": self._last, "current": self._current}

    def restore(self, saved: Mapping[str, np.ndarray], numbers: np.ndarray, columns: np.ndarray) -> None:
        """Go on from `saved`. `numbers` has its groups' numbers now, and `columns` our features' in it."""
        then, known = np.flatnonzero(numbers >= 0), np.flatnonzero(columns >= 0)
        self._passed[numbers[then]] = saved["passed"][then]
        for own, name in ((self._last, "last"), (self._current, "current")):
            own[np.ix_(numbers[then], known)] = saved[name][np.ix_(then, columns[known])]

    def add(self, readings: np.ndarray, runs: Runs) -> None:
        """Take the next (places, features) readings, laid out as `runs`."""
        skipped = -self._passed[runs.groups] % self._step
        self._passed[runs.groups] += runs.sizes
        counts = (runs.sizes - skipped + self._step - 1) // self._step
        at, firsts, counts = (each[counts > 0] for each in (runs.groups, runs.bounds[:-1] + skipped, counts))
        if not len(at):
            return
        starts, place = np.cumsum(counts) - counts, np.arange(counts.sum())
        ends = starts + counts - 1
        probes = np.take(
            readings.T, np.repeat(firsts - starts * self._step, counts) + place * self._step, axis=1
        )
        before = np.roll(probes, 1, axis=1)
        before[:, starts], self._last[at] = self._last[at].T, probes[:, ends].T
        before[self._stepped] = 0  # A step that repeats is still a new reading, unless it is zero.
        silent = (probes == before) | np.isnan(probes)
        if self._opening[at].any():
            fresh = self._leading[at, 0] == 0
            self._first[at[fresh]] = probes[:, starts[fresh]].T
            news = np.where(silent, len(place), place)
            news[:, starts[fresh]] = len(place)
            first_new = np.minimum(np.minimum.reduceat(news, starts, axis=1), ends + 1)
            self._leading[at] += self._opening[at] * (first_new - starts).T * self._step
            self._opening[at] &= (first_new > ends).T
        for sensor in np.flatnonzero(silent.any(axis=1)):
            total = np.cumsum(silent[sensor])
            # Each count starts again at a new reading, and at a group's first probe.
            base = np.where(silent[sensor], 0, total)
            base[starts] = total[starts] - silent[sensor, starts]
            lengths = total - np.maximum.accumulate(base)
            unbroken = lengths > place - np.repeat(starts, counts)
            lengths = lengths * self._step + unbroken * np.repeat(self._current[at, sensor], counts)
            self.longest[at, sensor] = np.maximum(
                self.longest[at, sensor], np.maximum.reduceat(lengths, starts)
            )
            self._current[at, sensor] = lengths[ends]
        self._current[at] *= silent[:, ends].T

    def absorb(self, part: "Silences") -> None:
        """Go on with the rows that come next, so that a silence across a cut counts as one."""
        before, probed = self._last.copy(), part._leading > 0
        before[:, self._stepped] = 0
        goes_on = ((part._first == before) | np.isnan(part._first)) & (part.longest > 0)
        joined = goes_on * (self._current + part._leading)
        np.maximum(self.longest, np.maximum(joined, part.longest), out=self.longest)
        current = np.where(part._opening & goes_on, joined, part._current)
        self._current[probed], self._last[probed] = current[probed], part._last[probed]


def longest_silences(sample: np.ndarray, rows: int) -> np.ndarray:
    """(features,): each sensor's longest silence in `rows` rows, from an even sample of them."""
    thinning = rows / len(sample)
    silences = Silences(1, sample.shape[1], max(round(PROBE / thinning), 1))
    for part in np.array_split(sample, 1 + sample.size // CHUNK_CELLS):
        silences.add(part, Runs.of(np.zeros(len(part), np.int16)))
    return np.rint(silences.longest[0] * thinning).astype(np.int64)


def activity_of(rows: np.ndarray, seen: int) -> dict[str, list[Any]]:
    """How active each sensor is, from a sample of `seen` training rows.

    That is the share that has a reading, whether it keeps changing, and its longest silence in rows.
    """
    present = np.count_nonzero(~np.isnan(rows), axis=0) / len(rows)
    lively = []
    for column in rows[:: max(len(rows) // 4096, 1)].T:
        readings = column[~np.isnan(column)]
        lively.append(len(np.unique(readings)) >= 8 and bool(np.mean(readings[1:] != readings[:-1]) > 0.5))
    return {
        "present": present.round(4).tolist(),
        "lively": lively,
        "silence": longest_silences(rows, seen).tolist(),
    }


def usual_activity(model: Model) -> list[np.ndarray]:
    """(groups, features) arrays of the "present", the boolean "lively" and the "silence" of `activity_of`."""
    usual = np.stack([detector.usual for detector in model.detectors.values()])
    spread = (usual[:, 0] < usual[:, 1]) & (usual[:, 1] < usual[:, 2])
    kinds = (("present", 1, float), ("lively", spread, bool), ("silence", ASSUMED_SILENCE, float))
    try:
        return [
            np.broadcast_to(np.array(model.reading.get(key, default), kind), spread.shape)
            for key, default, kind in kinds
        ]
    except (TypeError, ValueError):
        raise ModelFileError("the model's record of its sensors is damaged; fit it again") from None
