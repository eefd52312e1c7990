"""Forests that split the columns of a map, in place of the readings."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import CHUNK_CELLS, dense, is_sparse
from gpu_iforest.backends import Output
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.threshold import calibration
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import LEAST_ROWS, MAX_INPUTS, ColumnMap, chunks_of
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.statistics import Statistics


@dataclass(frozen=True, eq=False)
class MappedDetector(Detector):
    """`usual` is of the readings, and `forest` is over `column_map`'s columns."""

    column_map: ColumnMap

    splits_readings = False
    map_kind: ClassVar[type[ColumnMap]]
    effort: ClassVar[int] = 2  # the work of a row, in rows of the forest alone

    def __post_init__(self) -> None:
        self.require_kind("column_map", self.map_kind)
        super().__post_init__()
        self.require(self.forest.features == self.column_map.columns, "the forest must fit the map's columns")

    @property
    def features(self) -> int:
        return self.column_map.features

    @property
    def history(self) -> int:
        return self.column_map.history

    def evaluate(
        self,
        rows: Any,
        output: Output = "score",
        backend: str = "auto",
        threads: int | None = None,
        starts: Any = None,
    ) -> Any:
        self.require_rows(rows)
        count, resident = rows.shape[0], backends.on_device(rows)
        backend = backends.choose(backend, self.forest, count * self.effort, resident)

        def score(floats: Any, starts: Any = None) -> Any:
            chosen = "numpy" if output == "trees" else backends.choose(backend, self.forest, 0, resident)
            found = backends.score_mapped(
                self.forest, self.column_map, output, chosen, threads, floats, starts
            )
            return score(floats, starts) if found is None else found

        if rows.dtype in (np.float32, np.float64) and not is_sparse(rows):
            return score(rows, starts)
        if resident:
            return score(rows.astype(np.float64), starts)
        results = np.empty((count, len(self.forest.trees)) if output == "trees" else count)
        step = max(LEAST_ROWS, 4 * self.history, CHUNK_CELLS // self.features)
        for past, start, stop in chunks_of(count, step, self.history, starts):
            results[start:stop] = score(dense(rows[past:stop]).astype(np.float64))[start - past :]
        return results


@dataclass
class MappedFit(Fit):
    """Draws a column map from the training rows, then grows trees on its columns."""

    column_map: Any = None
    detector_type: ClassVar[type[MappedDetector]]

    def draw_map(self, sample: Subsamples, stats: Statistics) -> ColumnMap:
        raise NotImplementedError

    def run(self) -> Detector:
        if (features := self.rows.shape[1]) > MAX_INPUTS:
            raise InputError(
                f"the {self.settings.method} forest takes at most {MAX_INPUTS:,} features; got {features:,}"
            )
        sample = self.draw(self.settings.n_estimators)
        stats = self.statistics(sample)
        self.column_map = self.draw_map(sample, stats)
        return self.calibrated(self.grown(sample, stats), sample, stats, column_map=self.column_map)

    def score(self, forest: Forest, rows: Any, output: Output = "score") -> np.ndarray:
        unset = calibration(np.zeros(1), 0.0), np.zeros((3, self.rows.shape[1]))  # scoring needs neither
        draft = self.detector_type(self.settings, forest, *unset, self.column_map)
        return dense(draft.evaluate(rows, output, self.backend, self.threads))
