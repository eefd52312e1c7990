"""The extended forest of Hariri, Carrasco Kind and Brunner: cuts across random normals.

The automatic level mixes sqrt(d * g) features, where d of them vary and g is the size of a typical one's
group of correlated features. That is too few for a spike in one of many unrelated sensors. With a normal
per node, trees times samples times features may be at most 2**30.
"""

from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import dense, spaced
from gpu_iforest.detectors.detector import is_number, require_choice
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.kinds.generalized import nodewise
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Normals
from gpu_iforest.forest.columns import NORMAL_L1
from gpu_iforest.growing.directions import some_varying, to_integers
from gpu_iforest.growing.grower import Level, Rule, Split
from gpu_iforest.growing.space import Space

LEVEL_ROWS = 1024  # that an automatic level is chosen from
COMPARED = 512  # features whose correlations stand for those of all


class ExtendedFit(Fit):
    options: ClassVar = {"extension_level": None, "normals": "level"}
    takes_labels = True

    def grow(self) -> Forest:
        extension_level, normals = self.option("extension_level"), self.option("normals")
        require_choice("normals", normals, ("level", "node"))
        features = self.rows.shape[1]
        if isinstance(extension_level, str) and extension_level == "auto":
            extension_level = auto_level(self.sample.rows)
        whole = is_number(extension_level, Integral)
        if extension_level is not None and not (whole and 0 <= extension_level < features):
            raise InputError(
                f"extension_level must be unset, 'auto' or a whole number from 0 to {features - 1}, "
                f"as the rows have {features} feature(s); got {extension_level!r}"
            )
        terms = min(features if extension_level is None else extension_level + 1, NORMAL_L1)
        rule = Rule(partial(_levelwise, terms), features) if normals == "level" else nodewise(self, terms)
        return self.oblique(rule, Space.of(self.sample, self.stats))


def _levelwise(terms: int, space: Space, level: Level, rng: np.random.Generator) -> Split:
    """The nodes of a level share a normal, which is Gaussian over `terms` features that vary."""
    directions = rng.standard_normal((len(level.picks), terms))
    # Where every feature is in every normal and none is mostly one value, there is nothing to choose.
    if terms == space.filled.shape[1] and ((space.filled[:256] != 0).mean(axis=0) > 0.9).all():
        chosen = np.tile(np.arange(terms, dtype=np.int32), (len(directions), 1))
    else:
        chosen, varies = some_varying(space.node_rows(level, rng)[0], terms, rng)
        directions *= varies
    return space.split(level, Normals(chosen, to_integers(directions, rng)))


def auto_level(rows: Any) -> int:
    """The level whose normals mix sqrt(width x group) features, for dense or CSR `rows`.

    The width is the features that vary, and a group is a typical feature with those that follow it.
    Only mixing sees a sensor leave its group, so sensors that all move together get every term.
    Unrelated ones get the root of their number: terms cost time, and real data gains nothing from more.
    """
    series = dense(spaced(rows, LEVEL_ROWS)).T
    varying = np.flatnonzero(np.fmin.reduce(series, axis=1) < np.fmax.reduce(series, axis=1))
    if len(varying) < 2:
        return 0
    group = 1 + (len(varying) - 1) * _shared_variance(series[spaced(varying, COMPARED)])
    return round(np.sqrt(len(varying) * group)) - 1


def _shared_variance(series: np.ndarray) -> float:
    """The mean squared rank correlation between rows of (features, time) `series`, beyond chance.

    Ranks keep units and outliers out of it. They are whole numbers here, so their products are exact.
    """
    features, count = series.shape
    ranks = np.zeros(series.shape)
    for ranked, values in zip(ranks, series, strict=True):
        present = ~np.isnan(values)
        _, place, ties = np.unique(values[present], return_inverse=True, return_counts=True)
        ranked[present] = (2 * np.cumsum(ties) - ties - ties.sum())[place]
    products = ranks @ ranks.T
    squares = products**2 / np.outer(np.diag(products), np.diag(products))
    mean, chance = (squares.sum() - features) / (features * (features - 1)), 1 / (count - 1)
    return float(np.clip((mean - chance) / (1 - chance), 0, 1)) if count > 2 else 0.0
