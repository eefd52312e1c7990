"""The splits that one row passes in one tree, in the sensors' own names and units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.detectors import Detector
from gpu_iforest.errors import InputError
from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.forest.forest import expected_depth, to_fixed

SHOWN_TERMS = 4


@dataclass(frozen=True)
class Step:
    """One split: is the weighted sum of some readings above a cut?

    terms  each sensor's weight, the most telling first. That one weighs 1, so the sum is in its units
    value  the row's sum as the tree saw it, with gaps filled; NaN where the node routed a gap
    above  whether the row went with those above the cut
    rows   the tree's training rows that went the same way
    """

    terms: dict[str, float]
    value: float
    cut: float
    above: bool
    rows: int

    def __str__(self) -> str:
        (first, _), *others = self.terms.items()
        parts = [f"{'-' if weight < 0 else '+'} {abs(weight):.3g} × {name}" for name, weight in others]
        if len(parts) >= SHOWN_TERMS:
            parts[SHOWN_TERMS - 1 :] = [f"+ {len(parts) - SHOWN_TERMS + 1} more terms"]
        digits = next((n for n in range(5, 17) if f"{self.value:.{n}g}" != f"{self.cut:.{n}g}"), 5)
        reading = "is missing, sent" if np.isnan(self.value) else f"= {self.value:.{digits}g}"
        return f"{' '.join([first, *parts])} {reading} {'>' if self.above else '<='} {self.cut:.{digits}g}"


@dataclass(frozen=True)
class Trace:
    """A row's way through one tree: `len(splits) + correction` is `path_length`.

    leaf_size   the tree's training rows that ended in the same leaf
    correction  the steps that isolating the row among those would take, plus `density`
    density     0 but in a robust tree, where a split counts for more than a step if it leaves the row
                in a narrow part of its node, and for less in a wide part
    divisor     what the envelope divides the mean path of this tree's forest by; 1 without one
    """

    tree: int
    splits: tuple[Step, ...]
    leaf_size: int
    correction: float
    density: float
    divisor: float

    @property
    def path_length(self) -> float:
        return len(self.splits) + self.correction

    def __str__(self) -> str:
        lines = [f"{at}. {step}  (rows left: {step.rows})" for at, step in enumerate(self.splits, 1)]
        total = (
            f"Path length {self.path_length:.2f} = {len(self.splits)} for the splits"
            f" + {self.correction - self.density:.2f} for a leaf of {self.leaf_size}"
        )
        if self.density:
            total += f" {'-' if self.density < 0 else '+'} {abs(self.density):.2f} for density"
        return "\n".join([*lines, total])


def feature_names(names: Sequence[str] | None, features: int) -> list[str]:
    """The given names, or x0, x1 and so on, as in scikit-learn."""
    return [f"x{at}" for at in range(features)] if names is None else list(names)


def trace(
    detector: Detector, row: np.ndarray, tree: int | None = None, names: Sequence[str] | None = None
) -> Trace:
    """Follow a row of the columns that the trees split down `tree`, or the one that isolates it soonest."""
    forests, row = detector.forests, np.asarray(row, np.float64)
    places = [(forest, at) for forest in forests for at in range(len(forest.trees))]
    if tree is None:
        leaves = [MatmulWalk(forest).leaves(forest.prepare(row[None])[0]) for forest in forests]
        tree = int(np.concatenate(leaves, axis=None).argmin())
    if not (isinstance(tree, Integral) and 0 <= tree < len(places)):
        raise InputError(f"tree must be a whole number from 0 to {len(places) - 1}; got {tree!r}")
    return replace(_followed(*places[tree], row, feature_names(names, len(row))), tree=int(tree))


def _followed(forest: Forest, tree: int, row: np.ndarray, labels: list[str]) -> Trace:
    prepared, (divisor,) = forest.prepare(row[None])
    if np.isnan(divisor):
        raise InputError("the row has no reading, so it has no path: every value is missing")
    trees, walk = forest.trees, MatmulWalk(forest)
    sizes, splits, columns = trees.node_sizes()[tree], trees.splits()[tree], trees.node_columns()[tree]

    node, steps = 1, []
    for values, cuts, reached in walk.steps(prepared):
        right = int(reached[tree, 0]) & 1
        if splits[node]:
            features, weights, origin, unit = _in_units(forest, int(columns[node]))
            value, cut = (origin + unit * float(level[tree, 0]) for level in (values, cuts))
            value = float(row[features[0]]) if forest.normals is None else value
            terms = {labels[at]: float(weight) for at, weight in zip(features, weights, strict=True)}
            steps.append(Step(terms, value, cut, bool(right) == (unit > 0), int(sizes[2 * node + right])))
        node = 2 * node + right

    size, leaf = int(sizes[node]), int(trees.leaves[tree, node - len(splits)])
    extra = leaf - len(steps) * LEAF_ONE - int(to_fixed(expected_depth(size)))
    density = extra / LEAF_ONE if abs(extra) > 1 and steps else 0.0
    return Trace(tree, tuple(steps), size, leaf / LEAF_ONE - len(steps), density, float(divisor))


def _in_units(forest: Forest, column: int) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Features and weights, and the origin and unit that turn a column's value into their weighted sum."""
    normal = np.zeros(forest.features)
    if forest.normals is None:
        normal[column] = 1
    else:
        np.add.at(normal, forest.normals.features[column], forest.normals.weights[column])
    features = np.argsort(-np.abs(normal), kind="stable")[: max(1, np.count_nonzero(normal))]
    weights = normal[features] * forest.scaling.scale[features]
    unit = 1 / float(weights[0])
    weights = weights / weights[0]
    return features, weights, float(weights @ forest.scaling.center[features]), unit
