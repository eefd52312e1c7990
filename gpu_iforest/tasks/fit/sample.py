"""An even sample of any number of rows, in bounded memory and in row order.

Every row draws a random key, and each group keeps the rows with the lowest. Groups share the room
equally, and a small one leaves what it doesn't need to the others. Since a group's share only ever
shrinks, the result doesn't depend on how the rows were cut into batches.
"""

from collections.abc import Iterator

import numpy as np

from gpu_iforest.arrays import empty_rows, spaced
from gpu_iforest.detectors.labels import KNOWN_ROWS
from gpu_iforest.growing.sampling import Labelled
from gpu_iforest.pipeline.prepare import Prepared, Runs
from gpu_iforest.pipeline.readings import MAX_GROUPS

SAMPLE_CELLS = 1 << 23
FLEET_CELLS = 1 << 24
MOST_ROWS, FEWEST_ROWS = 1 << 20, 2048
FEWEST_IN_GROUP = 256
MOVED_ROWS = 1024


class Sample:
    """`seen` counts each group's rows that have a reading: the others can't be sampled."""

    def __init__(self, features: int, seed: int | None, fleet: bool = False) -> None:
        cells = FLEET_CELLS if fleet else SAMPLE_CELLS
        self.room = int(np.clip(cells // features, FEWEST_ROWS, MOST_ROWS))
        self.seen = np.zeros(MAX_GROUPS if fleet else 1, np.int64)
        self._rng = np.random.default_rng(seed)
        self._cutoffs = np.ones(len(self.seen))
        # Keys, groups and rows, each in one array that is pruned in place: many small ones fragment the heap.
        self._columns: list[np.ndarray] = [np.empty(0), np.empty(0, np.intp), np.empty((0, features))]
        self._held = self._pruned = 0

    def add(self, block: Prepared, rows: np.ndarray, among: np.ndarray | bool = True) -> None:
        """Offer (places, features) `rows` for a block's places, or for those of a mask."""
        keys = block.runs.gathered(self._rng.random(len(block.readings)))
        groups = np.repeat(block.runs.groups, block.runs.sizes)
        usable = among & ~empty_rows(rows)
        self.seen += np.bincount(groups[usable], minlength=len(self.seen))
        chosen = np.flatnonzero(usable & (keys <= self._cutoffs[groups]))
        start, self._held = self._held, self._held + len(chosen)
        for index, (column, new) in enumerate(zip(self._columns, (keys, groups, rows), strict=True)):
            if self._held > len(column):  # Pages cost nothing until they are written to.
                shape = 2 * max(self.room, self._held), *new.shape[1:]
                self._columns[index] = np.empty(shape, column.dtype)
                self._columns[index][:start] = column[:start]
            self._columns[index][start : self._held] = new[chosen]
        if self._held > 1.25 * max(self.room, self._pruned):
            self._prune()

    def _share(self) -> int:
        """The most rows that a group may keep."""
        sizes = np.sort(self.seen)
        smaller = np.cumsum(sizes) - sizes
        shares = (self.room - smaller) // np.arange(len(sizes), 0, -1)
        over = shares < sizes
        return max(int(shares[over.argmax()]), FEWEST_IN_GROUP) if over.any() else self.room

    def _prune(self) -> None:
        share, (keys, groups, _) = self._share(), (column[: self._held] for column in self._columns)
        runs = Runs.of(groups)
        ordered = runs.gathered(keys)
        for group, places in runs.slices():
            if len(ordered[places]) > share:
                self._cutoffs[group] = np.partition(ordered[places], share - 1)[share - 1]
        kept = np.flatnonzero(keys <= self._cutoffs[groups])
        self._held = self._pruned = len(kept)
        for start in range(0, len(kept), MOVED_ROWS):
            moved = kept[start : start + MOVED_ROWS]
            for column in self._columns:
                column[start : start + len(moved)] = column[moved]

    def take(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each group that has rows, and its (rows, features) float64 sample."""
        if not self.seen.any():
            return
        self._prune()
        _, groups, rows = (column[: self._held] for column in self._columns)
        runs = Runs.of(groups)
        for group, places in runs.slices():
            yield group, rows if runs.order is None else rows[runs.order[places]]


class LabelledSample:
    """Each group's labelled rows, for --steer: an even `Sample` could miss every one."""

    def __init__(self, features: int, seed: int | None, fleet: bool) -> None:
        self._samples = Sample(features, seed, fleet), Sample(features, seed, fleet)
        self._none = np.empty((0, features))

    def add(self, block: Prepared, rows: np.ndarray, truth: np.ndarray) -> None:
        """Offer (places, features) `rows`, with their `Labels.truth`."""
        for label, sample in enumerate(self._samples):
            sample.add(block, rows, truth == label)

    def take(self) -> dict[int, Labelled]:
        """The labelled rows of each group that has some, once every batch has been added."""
        normal, anomalies = (
            {group: spaced(rows, KNOWN_ROWS) for group, rows in sample.take()} for sample in self._samples
        )
        return {
            group: Labelled(normal.get(group, self._none), anomalies.get(group, self._none))
            for group in normal | anomalies
        }
