"""A fitted forest: turn rows into columns, then at each node compare one column with a cut."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.oblique import Envelope, Normals, Relations, snapped
from gpu_iforest.forest.record import Caching, Record, Within
from gpu_iforest.forest.scaling import Scaling, bounded
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.trees import LEAF_ONE, MAX_SLOTS, Trees, expected_depth, to_fixed


@dataclass(frozen=True, eq=False)
class Forest(Record, Caching):
    """Everything that scoring needs. `samples` is the rows that each tree was grown on.

    An axis-parallel forest has no normals, relations or envelope: its columns are the
    standardised features, and its nodes say where NaN goes. An oblique forest has normals and
    relations: gaps are filled, and its columns are the projections of the snapped row.
    """

    scaling: Scaling
    trees: Trees
    samples: Annotated[int, Within(1, MAX_SLOTS)]
    normals: Normals | None = None
    relations: Relations | None = None
    envelope: Envelope | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        trees = self.trees
        if self.normals is None:
            self.require(self.relations is None and self.envelope is None, "only oblique forests fill gaps")
            self.require(trees.columns is not None and trees.missing_left is not None, "nodes lack features")
        else:
            self._check_oblique(self.normals)
        if trees.columns is not None:
            trees.require_within("columns", 0, self.columns - 1)

    def _check_oblique(self, normals: Normals) -> None:
        trees, relations, envelope = self.trees, self.relations, self.envelope
        normals.require_within("features", 0, self.features - 1)
        self.require(trees.missing_left is None, "projections are never missing")
        self.require(not self.level_shared or len(normals) == len(trees) * trees.depth, "a normal per level")
        related = relations is not None and relations.features == self.features
        self.require(related, "relations must cover every feature")
        if relations is not None and envelope is not None:
            envelope.require_array("weights", np.float32, *relations.precision.shape)
            envelope.require_array("middle", np.float32, 2, self.features)

    @property
    def features(self) -> int:
        return len(self.scaling.center)

    @property
    def columns(self) -> int:
        return self.features if self.normals is None else len(self.normals)

    @property
    def extension_level(self) -> int:
        """One less than the features that a split may mix."""
        return 0 if self.normals is None else self.normals.weights.shape[1] - 1

    @property
    def level_shared(self) -> bool:
        return self.trees.columns is None

    @cached_property
    def normaliser(self) -> float:
        """The path length that scores 0.5. It is rounded as leaves are, so identical rows score just that."""
        return int(to_fixed(expected_depth(max(self.samples, 2)))) / LEAF_ONE

    def prepare(self, rows: Any, fill: Callable = Relations.filled) -> tuple[np.ndarray, np.ndarray]:
        """The float32 rows that the trees or normals see, and what each row's path is divided by.

        The divisor is float64: 1 without an envelope, and NaN for a row with every value missing.
        """
        values = self.scaling.apply(rows)
        empty = np.isnan(values).all(axis=1)
        divisors = np.where(empty, np.nan, 1.0)
        if self.relations is None:
            return values, divisors
        values = bounded(values)
        values[empty] = 0  # No result depends on such a row, and it is the costliest to fill.
        filled = fill(self.relations, values)
        if self.envelope is not None:
            divisors *= self.envelope.divisors(self.relations, values, filled)
        return snapped(filled), divisors

    def results(self, totals: Any, divisors: Any, output: str) -> Any:
        """Float64 scores, or for "path" mean path lengths, from each row's total of leaves."""
        paths, empty = totals / np.float64(len(self.trees) * LEAF_ONE) / divisors, np.isnan(divisors)
        if output == "path":
            return paths
        return np.where(empty, np.nan, half_power(np.where(empty, 0.0, paths) / self.normaliser))

    @cached_property
    def narrowed(self) -> tuple[np.ndarray, "Forest"]:
        """The features that this axis-parallel forest tests, and the same forest over those alone.

        One more comes last and is never tested, for the caller to say whether the whole row is missing.
        """
        used, columns = np.unique(np.asarray(self.trees.columns), return_inverse=True)
        used = np.append(used, used[-1])
        trees = replace(self.trees, columns=columns.reshape(self.trees.cuts.shape).astype(np.int32))
        return used, Forest(Scaling(self.scaling.center[used], self.scaling.scale[used]), trees, self.samples)
