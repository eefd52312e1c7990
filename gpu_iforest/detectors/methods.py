"""The kinds of forest, by the names that the CLI and the model file use."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors.settings import is_number, share_or_count
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.growing.axis import grow_standard
from gpu_iforest.growing.envelope import thorough_rows
from gpu_iforest.growing.extension import auto_level
from gpu_iforest.growing.nodewise import COMPONENT_TERMS, DIRECTIONS, grow_nodewise
from gpu_iforest.growing.robust import grow_robust
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.space import Space, grow_extended, terms_for
from gpu_iforest.growing.statistics import Statistics


@dataclass(frozen=True)
class Method:
    """grow(sample, stats, rng, **options) makes the forest; `options` holds their defaults.

    `survey_rows(features)` is how many rows it needs surveyed, and `levels` whether it needs each
    sensor's levels told apart. A `labelled` method heeds `sample.known`.
    `fit(run)`, where given, takes the steps of a `Fit` in its own way and returns its own kind of
    `Detector`. Such a method adds itself to METHODS from its own module, which the package imports so
    that model files know that kind.
    """

    grow: Callable[..., Forest]
    options: dict[str, Any] = field(default_factory=dict)
    survey_rows: Callable[[int], int] = lambda features: int(np.clip((1 << 22) // features, 64, 2048))
    labelled: bool = False
    fit: Callable[[Any], Any] | None = None
    levels: bool = False

    def stats(self, sample: Subsamples) -> Statistics:
        return Statistics.of(spaced(sample.rows, self.survey_rows(sample.rows.shape[1])), self.levels)


def tree_features(
    max_features: float, trees: int, features: int, rng: np.random.Generator
) -> np.ndarray | None:
    """(trees, count): the features that each tree may use. None where all may use all."""
    count = max(1, share_or_count("max_features", max_features, features))
    if count > features:
        raise InputError(f"max_features is {count}, but there are only {features} features")
    if count == features:
        return None
    return np.stack([rng.choice(features, count, replace=False) for _ in range(trees)])


def _standard(sample: Subsamples, stats: Statistics, rng: np.random.Generator, max_features: float) -> Forest:
    allowed = tree_features(max_features, len(sample.picks), sample.rows.shape[1], rng)
    return grow_standard(sample, stats.scaling(), rng, allowed)


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _extended(
    sample: Subsamples, stats: Statistics, rng: np.random.Generator, extension_level: Any, normals: Any
) -> Forest:
    require_choice("normals", normals, ("level", "node"))
    features = sample.rows.shape[1]
    if isinstance(extension_level, str) and extension_level == "auto":
        extension_level = auto_level(sample.rows)
    whole = is_number(extension_level, Integral)
    if extension_level is not None and not (whole and 0 <= extension_level < features):
        raise InputError(
            f"extension_level must be unset, 'auto' or a whole number from 0 to {features - 1}, "
            f"as the rows have {features} feature(s); got {extension_level!r}"
        )
    if normals == "level":
        return grow_extended(sample, stats, rng, extension_level)
    return grow_nodewise(Space.of(sample, stats), sample.picks, rng, terms_for(extension_level, features))


def _generalized(sample: Subsamples, stats: Statistics, rng: np.random.Generator, directions: Any) -> Forest:
    require_choice("directions", directions, DIRECTIONS)
    terms = min(sample.rows.shape[1], COMPONENT_TERMS)
    return grow_nodewise(Space.of(sample, stats), sample.picks, rng, terms, DIRECTIONS[directions])


METHODS = {
    "robust": Method(grow_robust, survey_rows=thorough_rows, labelled=True, levels=True),
    "extended": Method(_extended, {"extension_level": None, "normals": "level"}, labelled=True),
    "generalized": Method(_generalized, {"directions": "any"}, labelled=True),
    "standard": Method(_standard, {"max_features": 1.0}),
}


def require_labelled(method: str) -> None:
    if not METHODS[method].labelled:
        takers = ", ".join(name for name, each in METHODS.items() if each.labelled)
        raise InputError(f"the {method} forest takes no labels; these do: {takers}")
