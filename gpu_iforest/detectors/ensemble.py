"""Putting unlike detectors' scores on one scale, and what an ensemble's model file holds.

A third of the rows, up to 8,192, is held out. A member's surprise at a row is minus the log of the share of
those that it finds as odd, and beyond the oddest it grows with the log of the distance. A surprise s scores
s / (s + ln 2).

A member that gives NaN has no say on that row, and one that refuses gaps needs an imputer. One that judges
a row by its batch, such as PyOD's ECOD, is given a row at a time, which is slow. A forest that needs
earlier rows is refused. With other libraries' members, pickle the ensemble in place of `save`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from gpu_iforest.detectors.detector import Calibration, Settings
from gpu_iforest.detectors.model import Model
from gpu_iforest.forest import Record
from gpu_iforest.forest.record import Array, Within

COMBINE = ("mean", "max")
TAIL = 0.02  # of the reference scores: their spread is the unit for what lies beyond them all
LARGEST = 1e150  # stands in for an infinite score, and leaves room to subtract and divide
MEDIAN_SURPRISE = float(np.log(2))


@dataclass(frozen=True, eq=False)
class Ranks(Record):
    """One member's reference `scores`: (rows,) float64, ascending, and higher for odder."""

    scores: Annotated[np.ndarray, Array(np.float64, "rows"), Within(-LARGEST, LARGEST)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require((np.diff(self.scores) >= 0).all(), "scores must ascend")

    @staticmethod
    def of(scores: np.ndarray) -> "Ranks":
        return Ranks(np.sort(np.clip(scores[~np.isnan(scores)], -LARGEST, LARGEST)))

    @cached_property
    def _steps(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The distinct scores, the surprise of each, and the unit beyond the last. Ties share a rank."""
        values, counts = np.unique(self.scores, return_counts=True)
        as_odd = len(self.scores) - np.cumsum(counts) + (counts + 1) / 2
        tail = values[-2 - int(TAIL * len(values)) :]
        unit = float(np.median(tail[1:] - tail[0])) if len(tail) > 1 else abs(values[0]) or 1.0
        return values, -np.log(as_odd / (len(self.scores) + 1)), max(unit, 1 / LARGEST)

    def surprise(self, scores: np.ndarray) -> np.ndarray:
        """Minus the log of the share of reference rows that are as odd. NaN stays NaN.

        Ranks stop at the oddest reference row. Beyond it the surprise grows with the log of the
        distance: an extreme reading outranks a mild one, but a member with a long tail can't drown the rest.
        """
        values, surprises, unit = self._steps
        scores = np.clip(scores, -LARGEST, LARGEST)
        return np.interp(scores, values, surprises) + np.log1p(np.maximum(scores - values[-1], 0) / unit)


def combined(surprises: Sequence[np.ndarray], combine: str) -> np.ndarray:
    """(rows,) scores from 0 to 1, where 0.5 is a median row. A member that gives NaN is left out."""
    if combine == "max":
        total = np.fmax.reduce(surprises)
    else:
        with np.errstate(invalid="ignore"):
            total = sum(map(np.nan_to_num, surprises)) / sum(~np.isnan(each) for each in surprises)
    return total / (total + MEDIAN_SURPRISE)


@dataclass(frozen=True, eq=False)
class Blend(Record):
    """All of a fitted ensemble but its members. `usual` is as in `Detector`."""

    settings: Settings
    ranks: list[Ranks]
    calibration: Calibration
    usual: Annotated[np.ndarray, Array(np.float64, 3, "features")]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.settings.options.get("combine") in COMBINE, "its way to combine is unknown")
        self.require(self.ranks and all(isinstance(each, Ranks) for each in self.ranks), "it needs ranks")


@dataclass(frozen=True, eq=False)
class SavedEnsemble(Record):
    """An ensemble whose members are all forests of this package."""

    blend: Blend
    members: list[Model]
    names: list | None
    reading: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        features = self.blend.usual.shape[1]
        alike = [isinstance(each, Model) and each.features == features for each in self.members]
        self.require(all(alike) and len(alike) == len(self.blend.ranks), "it needs a forest for each rank")
        self.require(self.names is None or len(self.names) == features, "each feature must have a name")
