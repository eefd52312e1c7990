"""What a model file holds: detectors, what their fits saw of the reference, and how to read rows."""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.registry import METHODS
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.forest import Record
from gpu_iforest.forest.record import Array, Within, read_record, write_record

CHARTS = 8  # as `health/charts.py` lists them
_LONGEST = 1 << 61


@dataclass(frozen=True, eq=False)
class Reference(Record):
    """What a fit saw of one machine's healthy period, beyond what its forest holds.

    Times are microseconds. What is not known, as for a forest that was fitted on an array, is None.

    pace      (3,) int64: the shortest, longest and mean step of a `Pace`
    period    (2,) int64: the first and last time, if they are dates
    skipped   (periods, 2) int64: the start and end of each part of it that --skip-periods left out
    outage    the longest time without a row that recurs
    stop      the same, without a row that meets --where
    spells    (2, features) float64: the most rows on end that a sensor may be missing, and frozen
    records   (3, CHARTS, features) float32: each chart's furthest below 0 and above it, and its spread
    movement  (features,) float32: the middle of the chart of movement
    """

    pace: Annotated[np.ndarray | None, Array(np.int64, 3), Within(0, _LONGEST >> 8)] = None
    period: Annotated[np.ndarray | None, Array(np.int64, 2), Within(-_LONGEST, _LONGEST)] = None
    skipped: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    outage: Annotated[int | None, Within(0, _LONGEST)] = None
    stop: Annotated[int | None, Within(0, _LONGEST)] = None
    spells: Annotated[np.ndarray | None, Array(np.float64, 2, "features"), Within(0, np.inf)] = None
    records: Annotated[np.ndarray | None, Array(np.float32, 3, CHARTS, "features"), Within(0, np.inf)] = None
    movement: Annotated[np.ndarray | None, Array(np.float32, "features"), Within(0, np.inf)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_array("skipped", np.int64, None, 2)
        self.require(self.pace is None or self.pace[2] > 0, "its clock must advance")
        self.require((self.records is None) == (self.movement is None), "its charts must be whole")

    def fits(self, features: int) -> bool:
        arrays = self.spells, self.records, self.movement
        return all(each is None or each.shape[-1] == features for each in arrays)


@dataclass(frozen=True, eq=False)
class Model(Record):
    """One detector, or a fleet's.

    detectors   by group; a lone detector's key is ""
    names       the features' names, or None where they go by position
    by          the column that gives each row's group, for a fleet
    reading     has the "schema" as JSON, for new files to be read as the reference was
    references  one for each detector, in their order
    limits      the conditions of --limit
    """

    detectors: dict[str, Detector]
    names: list | None = None
    by: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    references: list[Reference] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        detectors, texts = self.detectors.values(), [*(self.names or ()), *self.limits]
        for items, kind in ((detectors, Detector), (self.references, Reference), (texts, str)):
            self.require(all(isinstance(each, kind) for each in items), "an item is of the wrong kind")
        self.require(
            len({detector.features for detector in detectors}) == 1, "detectors must be of one width"
        )
        self.require(self.by is not None or list(self.detectors) == [""], "only a fleet has groups")
        for detector in detectors:
            self._check_settings(detector)
        kinds = {(type(each), each.settings.method) for each in detectors}
        self.require(len(kinds) == 1, "detectors must be of one kind")
        self.require(self.names is None or len(self.names) == self.features, "each feature must have a name")
        if not self.references:
            object.__setattr__(self, "references", _migrated(self.reading, len(detectors)))
        fitting = [each for each in self.references if each.fits(self.features)]
        self.require(len(fitting) == len(self.references) == len(detectors), "each detector has a reference")

    def _check_settings(self, detector: Detector) -> None:
        """Estimators and jobs go by a detector's settings, so those must be true of it."""
        method, options = detector.settings.method, detector.settings.options
        if method not in METHODS:
            raise ModelFileError(f"the {method} forest needs a newer release: upgrade gpu_iforest")
        kind = METHODS[method].detector_type
        self.require(isinstance(detector, kind), f"a {method} forest must be a {kind.__name__}")
        plain = all(value is None or np.isscalar(value) for value in options.values())
        own = options.keys() <= METHODS[method].options.keys()
        self.require(plain and own, f"its options are not those of a {method} forest")

    @property
    def features(self) -> int:
        return next(iter(self.detectors.values())).features

    @property
    def detector(self) -> Detector:
        if self.by is not None:
            raise InputError(f"this needs a single forest, and the model has one for each {self.by!r}")
        return self.detectors[""]

    def of_groups(self) -> dict[str, "Model"]:
        """A fleet's machines, each as a model of its own."""
        return {
            group: replace(self, detectors={"": detector}, by=None, references=[reference])
            for (group, detector), reference in zip(self.detectors.items(), self.references, strict=True)
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        write_record(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Model":
        return Model.found(read_record(path), path)

    @staticmethod
    def found(record: Record, path: str | os.PathLike[str]) -> "Model":
        """What was read from `path`, if it is a model."""
        if not isinstance(record, Model):
            raise ModelFileError(f"can't load {path}: it holds no model, or an ensemble, which is for Python")
        return record


def _migrated(reading: dict[str, Any], groups: int) -> list[Reference]:
    """Each group's record, from the lists that earlier models hold in `Model.reading`."""
    try:
        return [_migrated_group(reading, group) for group in range(groups)]
    except (TypeError, ValueError, LookupError, OverflowError):
        raise ModelFileError("the model's record of its reference is damaged; fit it again") from None


def _migrated_group(reading: dict[str, Any], group: int) -> Reference:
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
