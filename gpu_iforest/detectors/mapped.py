"""Forests that split the columns of a map, in place of the readings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from gpu_iforest import backends
from gpu_iforest.backends import Output
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import UNSET, Fit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import MAX_INPUTS, ColumnMap


@dataclass(frozen=True, eq=False)
class MappedDetector(Detector):
    """`usual` is of the readings, and `forest` is over `column_map`'s columns."""

    column_map: ColumnMap

    splits_readings = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.forest.features == self.column_map.columns, "the forest must fit the map's columns")

    @property
    def features(self) -> int:
        return self.column_map.features

    @property
    def history(self) -> int:
        return self.column_map.history

    def of_floats(self, rows: Any, output: Output, backend: str, threads: int | None, starts: Any) -> Any:
        return backends.score_rows(self.forest, rows, output, backend, threads, starts, self.column_map)


@dataclass
class MappedFit(Fit):
    """Draws a column map from the training rows. `grow` then grows trees on its columns."""

    column_map: Any = None
    detector_type: ClassVar[type[MappedDetector]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if (features := self.rows.shape[1]) > MAX_INPUTS:
            raise InputError(
                f"the {self.settings.method} forest takes at most {MAX_INPUTS:,} features; got {features:,}"
            )
        self.column_map = self.column_map or self.draw_map()

    def draw_map(self) -> ColumnMap:
        raise NotImplementedError

    def draft(self, forest: Forest) -> Detector:
        return self.detector_type(self.settings, forest, UNSET, self.stats.usual, self.column_map)
