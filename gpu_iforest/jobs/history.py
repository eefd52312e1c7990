"""The rows that a window model must remember from one batch to the next."""

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.growing.mapping import mapped_chunks
from gpu_iforest.jobs.groups import Runs
from gpu_iforest.maps import Windows
from gpu_iforest.tables import Source


def require_time_order(source: Source, windows: Windows | None) -> None:
    """A window of a file that runs backwards would hold the rows after its row, not those before."""
    if windows is not None and source.is_newest_first:
        raise InputError(
            f"{source.name}: its newest row comes first, and --window needs the oldest first; sort it"
        )


class History:
    """One input's latest rows, for each group. Without `windows` a row needs none, and is its own columns."""

    def __init__(self, windows: Windows | None) -> None:
        self._windows = windows
        self._latest: dict[int, np.ndarray] = {}

    def columns(self, readings: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """(rows, columns) for the input's next (rows, features) readings; NaN for a row of no group."""
        if self._windows is None:
            return readings
        runs, history = Runs.of(groups), self._windows.history
        columns = np.full((len(readings), self._windows.columns), np.nan, order="F")
        for group, places in runs.slices():
            at = places if runs.order is None else runs.order[places]
            earlier = self._latest.get(group, readings[:0])
            series = np.concatenate([earlier, readings[at]])
            for start, chunk in mapped_chunks(self._windows.on(), series, history, len(earlier)):
                first = places.start + start - len(earlier)
                part = slice(first, first + len(chunk))
                columns[part if runs.order is None else runs.order[part]] = chunk
            self._latest[group] = series[-history:].copy()
        return columns
