"""What a fit saw of one machine's healthy period, beyond what its forest holds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_iforest.errors import ModelFileError
from gpu_iforest.forest import Record

CHARTS = 8  # as `health/charts.py` lists them
_LONGEST = 1 << 61


@dataclass(frozen=True, eq=False)
class Reference(Record):
    """Times are microseconds. What is not known, as for a forest that was fitted on an array, is None.

    pace      (3,) int64: the shortest, longest and mean step of a `Pace`
    period    (2,) int64: the first and last time, if they are dates
    skipped   (periods, 2) int64: the start and end of each part of it that --skip-periods left out
    outage    the longest time without a row that recurs
    stop      the same, without a row that meets --where
    spells    (2, features) float64: the most rows on end that a sensor may be missing, and frozen
    records   (3, CHARTS, features) float32: each chart's furthest below 0 and above it, and its spread
    movement  (features,) float32: the middle of the chart of movement
    """

    pace: np.ndarray | None = None
    period: np.ndarray | None = None
    skipped: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    outage: int | None = None
    stop: int | None = None
    spells: np.ndarray | None = None
    records: np.ndarray | None = None
    movement: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.require_array("skipped", np.int64, None, 2)
        for name, dtype, shape, low, high in (
            ("pace", np.int64, (3,), 0, _LONGEST >> 8),
            ("period", np.int64, (2,), -_LONGEST, _LONGEST),
            ("spells", np.float64, (2, None), 0, np.inf),
            ("records", np.float32, (3, CHARTS, None), 0, np.inf),
            ("movement", np.float32, (None,), 0, np.inf),
        ):
            if getattr(self, name) is not None:
                self.require_array(name, dtype, *shape)
                self.require_within(name, low, high)
        for name in ("outage", "stop"):
            if getattr(self, name) is not None:
                self.require_kind(name, int)
                self.require_within(name, 0, _LONGEST)
        self.require(self.pace is None or self.pace[2] > 0, "its clock must advance")
        self.require((self.records is None) == (self.movement is None), "its charts must be whole")

    def fits(self, features: int) -> bool:
        arrays = self.spells, self.records, self.movement
        return all(each is None or each.shape[-1] == features for each in arrays)


def migrated(reading: dict[str, Any], groups: int) -> list[Reference]:
    """Each group's record, from the lists that earlier models hold in `Model.reading`."""
    try:
        return [_migrated(reading, group) for group in range(groups)]
    except (TypeError, ValueError, LookupError, OverflowError):
        raise ModelFileError("the model's record of its reference is damaged; fit it again") from None


def _migrated(reading: dict[str, Any], group: int) -> Reference:
    pace, rhythm, lively, silence, present = (
        reading[key][group] if reading.get(key) else None
        for key in ("pace", "rhythm", "lively", "silence", "present")
    )
    known: dict[str, Any] = {}
    if rhythm:  # the mean step and the longest hole, in seconds
        step, known["outage"] = (round(seconds * 1e6) for seconds in rhythm[:2])
        known["pace"] = np.array([*(pace or (0, 2 * step)), max(step, 1)], np.int64)
    if pace:
        known["pace"] = np.array(
            [*pace, max(min(round(pace[1] / 1.5), step if rhythm else pace[1]), 1)], np.int64
        )
    if lively is not None:
        allowed = 5 * np.array(silence, float)
        always = np.array(present, float) > 0.95
        known["spells"] = np.where(lively, allowed, [np.where(always, allowed, np.inf), allowed + np.inf])
    if period := reading.get("period"):
        known["period"] = np.array([each.replace(" ", "T") for each in period], "M8[us]").view(np.int64)
    return Reference(**known)
