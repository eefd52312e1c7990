"""Unbroken runs of alerts that began before an input did."""

import numpy as np

from gpu_iforest.jobs.batches import ScoredBatch


class Streaks:
    """`current` is each group's alerts in a row up to now, and `longest` the most that one grew to."""

    def __init__(self, current: np.ndarray) -> None:
        self.current, self.longest = current.copy(), np.zeros_like(current)

    def add(self, scored: ScoredBatch) -> None:
        runs = scored.runs
        at, starts, ends = runs.groups, runs.bounds[:-1], runs.bounds[1:]
        alerts = runs.gathered(scored.alerts)
        edges = np.flatnonzero(np.diff(alerts, prepend=False, append=False))  # where streaks start and end
        bounded = np.r_[0, edges, len(alerts)]
        leading = np.minimum(bounded[np.searchsorted(edges, starts, side="right") + 1], ends) - starts
        trailing = ends - np.maximum(bounded[np.searchsorted(edges, ends - 1, side="right")], starts)
        leading, trailing = leading * alerts[starts], trailing * alerts[ends - 1]
        self.longest[at] = np.maximum(self.longest[at], (self.current[at] + leading) * (leading > 0))
        self.current[at] = trailing + self.current[at] * (trailing == runs.sizes)
