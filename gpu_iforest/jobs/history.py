"""Sorting an input's rows into groups, and carrying each group's latest rows from one batch to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.steps import Steps
from gpu_iforest.jobs.groups import Groups, Runs
from gpu_iforest.tables import Batch


@dataclass(frozen=True)
class Lookback:
    """What a detector with history needs: `rows` earlier rows, from which it makes `width` columns.

    `standalone(group, series, at)` gives those columns for the rows `at` of a group's consecutive rows.
    """

    rows: int
    width: int
    standalone: Callable[[int, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class GroupedBatch:
    """A batch that is ready for the detectors.

    batch     its features are as a detector takes them, with steps in place of counters' levels
    levels    (rows, features): the features as they were read
    groups    (rows,) int16: each row's index among the model's detectors, or UNSEEN
    unseen    the number of rows under each name that the model lacks
    readings  (places, features): the features, laid out as `runs`
    series    for each group that has rows: its places, and its readings below the earlier ones they need
    """

    batch: Batch
    levels: np.ndarray
    groups: np.ndarray
    unseen: dict[str, int]
    runs: Runs
    readings: np.ndarray
    series: list[tuple[int, slice, np.ndarray]]
    lookback: Lookback | None

    @property
    def width(self) -> int:
        return self.lookback.width if self.lookback else self.readings.shape[1]

    def standalone(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(rows, width): some rows in a form that can be sampled or explained without the rows before.

        For a detector with no history, that is their features. Otherwise a row of no group is NaN.
        """
        if self.lookback is None:
            return self.batch.features[rows]
        places = self.runs.scattered(np.arange(len(self.readings)), len(self.batch), -1)[rows]
        order = np.argsort(places, kind="stable")
        cuts = pairwise(np.searchsorted(places[order], self.runs.bounds))
        found = np.full((len(places), self.width), np.nan, order="F")
        for (group, span, series), (start, stop) in zip(self.series, cuts, strict=True):
            if start < stop:
                at = order[start:stop]
                part = _with_pasts(series, places[at] + len(series) - span.stop, self.lookback.rows)
                found[at] = self.lookback.standalone(group, *part)
        return found


def _with_pasts(series: np.ndarray, at: np.ndarray, history: int) -> tuple[np.ndarray, np.ndarray]:
    """Only the sorted rows `at` and the `history` rows before each, and where the former now lie."""
    sizes = np.minimum(np.diff(at, prepend=-1), history + 1)
    ends = np.cumsum(sizes)
    return series[np.repeat(at + 1 - ends, sizes) + np.arange(ends[-1])], ends - 1


class Tails:
    """Each group's latest rows. `needed` says how many of a series' last rows later ones depend on."""

    def __init__(self, needed: Callable[[np.ndarray], int]) -> None:
        self._needed = needed
        self.latest: dict[int, np.ndarray] = {}

    def extended(self, group: int, rows: np.ndarray) -> np.ndarray:
        """A group's next rows below its earlier ones."""
        series = np.concatenate([self.latest.get(group, rows[:0]), rows])
        self.latest[group] = series[-self._needed(series) :].copy()
        return series


class History:
    """One input's past, for each group. A model with neither `steps` nor a `lookback` needs none."""

    def __init__(self, groups: Groups, steps: Steps, lookback: Lookback | None = None) -> None:
        self._groups, self._steps, self._lookback = groups, steps, lookback
        self._levels = Tails(steps.needed)
        self._readings = Tails(lambda _: lookback.rows if lookback else 0)

    def __bool__(self) -> bool:
        """Whether a row's score depends on the rows before it."""
        return bool(self._steps) or self._lookback is not None

    def advance(self, batch: Batch, faulty: np.ndarray | None = None) -> GroupedBatch:
        """Take the input's next batch. The rows of the mask `faulty` become gaps, for later rows too."""
        groups, unseen = self._groups.of(batch)
        runs, levels, backwards = Runs.of(groups), batch.features, bool(self) and batch.source.is_newest_first
        if self._lookback and backwards:  # A row would be judged by the rows after it, not those before.
            raise InputError(
                f"{batch.source.name}: its newest row comes first, and --window needs the oldest first; "
                "sort it"
            )
        if faulty is not None:
            batch = replace(batch, features=np.where(faulty[:, None], np.nan, batch.features))
        if self._steps:
            batch = replace(batch, features=self._stepped(batch.features, runs, backwards, faulty))
        readings = runs.gathered(batch.features)
        series = [
            (
                group,
                span,
                self._readings.extended(group, readings[span]) if self._lookback else readings[span],
            )
            for group, span in runs.slices()
        ]
        return GroupedBatch(batch, levels, groups, unseen, runs, readings, series, self._lookback)

    def _stepped(
        self, readings: np.ndarray, runs: Runs, backwards: bool, faulty: np.ndarray | None
    ) -> np.ndarray:
        places, stepped = list(self._steps.places), readings.copy(order="F")
        levels = runs.gathered(readings.T[places].T)
        if faulty is not None:  # An infinite level marks the steps on both sides of it.
            levels[runs.gathered(faulty)] = np.inf
        steps = np.empty(levels.shape, np.float32, order="F")
        for group, span in runs.slices():
            series = self._levels.extended(group, levels[span])
            steps[span] = self._steps.of(series, backwards)[span.start - span.stop :]
        if faulty is not None:
            steps[np.isinf(steps)] = np.nan
        for place, step in zip(places, steps.T, strict=True):
            stepped[:, place] = runs.scattered(step, len(readings), np.nan)
        return stepped


def grouped(batches: Iterable[Batch], groups: Groups) -> Iterator[GroupedBatch]:
    """The batches of one input after another, with steps but no lookback."""
    source = None
    for batch in batches:
        if batch.source is not source:
            source, history = batch.source, History(groups, batch.source.schema.stepped_features)
        yield history.advance(batch)
