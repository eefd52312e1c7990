"""What a model file holds: detectors, and how to read rows for them."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.reference import Reference, migrated
from gpu_iforest.detectors.registry import METHODS
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.forest import Record, file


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
    names: list[str] | None = None
    by: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    references: list[Reference] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.require_kind("detectors", dict)
        self.require_kind("names", list | None)
        self.require_kind("by", str | None)
        self.require_kind("reading", dict)
        detectors = self.detectors.values()
        self.require(all(isinstance(detector, Detector) for detector in detectors), "it must hold detectors")
        self.require(
            len({detector.features for detector in detectors}) == 1, "detectors must be of one width"
        )
        self.require(self.by is not None or list(self.detectors) == [""], "only a fleet has groups")
        for detector in detectors:
            self._check_settings(detector)
        kinds = {(type(each), each.settings.method) for each in detectors}
        self.require(len(kinds) == 1, "detectors must be of one kind")
        if self.names is not None:
            named = len(self.names) == self.features and all(isinstance(name, str) for name in self.names)
            self.require(named, "each feature must have a name")
        if isinstance(self.references, list) and not self.references:
            object.__setattr__(self, "references", migrated(self.reading, len(detectors)))
        for name, kind in (("references", Reference), ("limits", str)):
            self.require_kind(name, list)
            self.require(all(isinstance(each, kind) for each in getattr(self, name)), f"{name} are wrong")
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
        file.write(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Model":
        return Model.found(file.read(path), path)

    @staticmethod
    def found(record: Record, path: str | os.PathLike[str]) -> "Model":
        """What was read from `path`, if it is a model."""
        if not isinstance(record, Model):
            raise ModelFileError(f"can't load {path}: it holds no model, or an ensemble, which is for Python")
        return record
