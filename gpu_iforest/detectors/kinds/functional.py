"""The functional forest, whose rows are curves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from gpu_iforest.backends import Output
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.detectors.methods import METHODS, Method, require_choice
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.score import half_power
from gpu_iforest.growing.functional import DICTIONARIES, draw_atoms, grow_functional
from gpu_iforest.maps import Atoms


@dataclass(frozen=True, eq=False)
class FunctionalDetector(MappedDetector):
    map_kind = Atoms

    @staticmethod
    def scorer(forest: Forest, xp: Any, output: Output, backend: str) -> Callable[[Any], Any]:
        """Trees can't tell a large curve from a huge one: k times the usual size divides the path by k."""
        trees = MappedDetector.scorer(forest, xp, "trees" if output == "trees" else "path", backend)

        def scored(columns: Any) -> Any:
            paths = trees(columns) / oversize(columns, xp)
            if output == "path":
                return paths
            empty = xp.isnan(paths)
            return xp.where(empty, np.nan, half_power(xp.where(empty, 0.0, paths) / forest.normaliser))

        return trees if output == "trees" else scored


def oversize(columns: Any, xp: Any) -> Any:
    """(rows,): how many times the largest usual size each curve is, and at least 1."""
    return xp.maximum(xp.maximum(columns[:, -1], columns[:, -2]), 1.0)


def _fit(run: Fit) -> Detector:
    options = run.method.options | run.settings.options
    require_choice("dictionary", options["dictionary"], DICTIONARIES)
    alpha = options["alpha"]
    if not (isinstance(alpha, Real) and 0 <= float(alpha) <= 1):
        raise InputError(f"alpha must lie from 0, for slopes alone, to 1, for values alone; got {alpha!r}")
    return FunctionalDetector.fitted(run, partial(draw_atoms, **options))


METHODS["functional"] = Method(grow_functional, {"dictionary": "fourier", "alpha": 0.5}, fit=_fit)
