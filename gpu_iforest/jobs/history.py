"""The earlier rows that a model must remember from one batch to the next, for steps and for windows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.steps import Steps
from gpu_iforest.growing.mapping import mapped_chunks
from gpu_iforest.jobs.groups import Groups, Runs
from gpu_iforest.maps import Windows
from gpu_iforest.tables import Batch


class Tails:
    """Each group's latest rows. `needed` says how many of a series' last rows later ones depend on."""

    def __init__(self, needed: Callable[[np.ndarray], int]) -> None:
        self._needed = needed
        self.latest: dict[int, np.ndarray] = {}

    def extended(self, group: int, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """A group's next rows below its earlier ones, and how many those are."""
        earlier = self.latest.get(group, rows[:0])
        series = np.concatenate([earlier, rows])
        self.latest[group] = series[-self._needed(series) :].copy()
        return series, len(earlier)


class History:
    """One input's past, for each group. A model with neither `steps` nor `windows` needs none."""

    def __init__(self, steps: Steps, windows: Windows | None = None) -> None:
        self._steps, self._windows = steps, windows
        self._levels = Tails(steps.needed)
        self._readings = Tails(lambda _: windows.history if windows else 0)

    def __bool__(self) -> bool:
        """Whether a row's score depends on the rows before it."""
        return bool(self._steps) or self._windows is not None

    def advance(
        self, batch: Batch, groups: np.ndarray, faulty: np.ndarray | None = None
    ) -> tuple[Batch, np.ndarray]:
        """The input's next batch with steps in place of their levels, and its (rows, columns) for a forest.

        The rows of the mask `faulty` become gaps, which enter no later row's step or window.
        """
        if faulty is not None:
            batch = replace(batch, features=np.where(faulty[:, None], np.nan, batch.features))
        if not self:
            return batch, batch.features
        runs, backwards = Runs.of(groups), batch.source.is_newest_first
        if self._steps:
            batch = replace(batch, features=self._stepped(batch.features, runs, backwards, faulty))
        if self._windows is None:
            return batch, batch.features
        if backwards:  # A window would hold the rows after its row, not those before.
            raise InputError(
                f"{batch.source.name}: its newest row comes first, and --window needs the oldest first; "
                "sort it"
            )
        return batch, self._windowed(self._windows, batch.features, runs)

    def _stepped(
        self, readings: np.ndarray, runs: Runs, backwards: bool, faulty: np.ndarray | None
    ) -> np.ndarray:
        places, stepped = list(self._steps.places), readings.copy(order="F")
        levels = runs.gathered(readings.T[places].T)
        if faulty is not None:  # An infinite level marks the steps on both sides of it.
            levels[runs.gathered(faulty)] = np.inf
        steps = np.empty(levels.shape, np.float32, order="F")
        for group, span in runs.slices():
            series, earlier = self._levels.extended(group, levels[span])
            steps[span] = self._steps.of(series, backwards)[earlier:]
        if faulty is not None:
            steps[np.isinf(steps)] = np.nan
        for place, step in zip(places, steps.T, strict=True):
            stepped[:, place] = runs.scattered(step, len(readings), np.nan)
        return stepped

    def _windowed(self, windows: Windows, readings: np.ndarray, runs: Runs) -> np.ndarray:
        """NaN for a row of no group."""
        columns = np.full((len(readings), windows.columns), np.nan, order="F")
        for group, places in runs.slices():
            at = places if runs.order is None else runs.order[places]
            series, earlier = self._readings.extended(group, readings[at])
            for start, chunk in mapped_chunks(windows.on(), series, windows.history, earlier):
                first = places.start + start - earlier
                part = slice(first, first + len(chunk))
                columns[part if runs.order is None else runs.order[part]] = chunk
        return columns


def stepped(batches: Iterable[Batch], groups: Groups) -> Iterator[tuple[Batch, np.ndarray]]:
    """The batches of one input after another, with steps in place of their levels, and each row's group."""
    source = None
    for batch in batches:
        if batch.source is not source:
            source, history = batch.source, History(batch.source.schema.stepped_features)
        numbers = groups.of(batch)[0]
        yield history.advance(batch, numbers)[0], numbers
