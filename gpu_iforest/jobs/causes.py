"""The top sensors of rows, as columns of a result."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.groups import Runs
from gpu_iforest.jobs.scorer import Scorer
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow

EVENT_SENSORS = 3  # without --explain
SENSOR, SHARE = "top_sensor_{}", "top_share_{}"


@dataclass(frozen=True)
class Causes:
    """Names up to `count` sensors for a row, by the forest of its group."""

    scorer: Scorer
    count: int

    def columns(
        self, readings: np.ndarray, groups: np.ndarray, wanted: np.ndarray | None = None
    ) -> dict[str, pa.Array]:
        """For rows of `Scored.columns`. Cells are null outside the mask `wanted`, and for a share of 0."""
        count = min(self.count, len(self.scorer.schema.sensors))
        sensors, shares = np.zeros((count, len(groups)), np.int32), np.zeros((count, len(groups)))
        places = np.arange(len(groups)) if wanted is None else np.flatnonzero(wanted)
        runs = Runs.of(groups[places])
        for group, span in runs.slices():
            at = runs.gathered(places)[span]
            found = self.scorer.shares(group, readings[at])
            sensors[:, at], shares[:, at] = (array.T for array in leaders(found, count))
        names, columns = texts(self.scorer.schema.sensors), {}
        for rank, (sensor, share) in enumerate(zip(sensors, shares.round(4), strict=True), 1):
            columns[SENSOR.format(rank)] = names.take(to_arrow(sensor, share == 0))
            columns[SHARE.format(rank)] = to_arrow(share, share == 0)
        return columns
