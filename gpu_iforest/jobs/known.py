"""The labelled rows that --steer uses. They are kept beside the even sample, which could miss every one."""

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors.labels import KNOWN_ROWS
from gpu_iforest.growing.sampling import Labelled
from gpu_iforest.jobs.sampling import Sample


class KnownRows:
    """Collects the labelled rows of each group. Its arguments are those of `Sample`."""

    def __init__(self, features: int, seed: int | None, fleet: bool) -> None:
        self._samples = Sample(features, seed, fleet), Sample(features, seed, fleet)
        self._none = np.empty((0, features))

    def add(self, rows: np.ndarray, groups: np.ndarray, truth: np.ndarray) -> None:
        """Offer the next (rows, features), with their groups and their `Labels.truth`."""
        for label, sample in enumerate(self._samples):
            if (chosen := truth == label).any():
                sample.add(rows[chosen], groups[chosen])

    def take(self) -> dict[int, Labelled]:
        """The labelled rows of each group that has some, once every batch has been added."""
        normal, anomalies = (
            {group: spaced(rows, KNOWN_ROWS) for group, rows in sample.take()} for sample in self._samples
        )
        return {
            group: Labelled(normal.get(group, self._none), anomalies.get(group, self._none))
            for group in normal | anomalies
        }
