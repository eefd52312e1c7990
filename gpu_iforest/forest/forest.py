"""A fitted forest: turn rows into columns, then at each node compare one column with a cut.

Its trees are padded to one depth, and held as tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from gpu_iforest.errors import InputError
from gpu_iforest.forest.columns import Envelope, Normals, Relations, Scaling, bounded, flushed, snapped
from gpu_iforest.forest.record import Array, Caching, Record, Within
from gpu_iforest.forest.score import half_power

LEAF_ONE = 1 << 20  # leaves are fixed point, so their sum is the same in any order
MAX_LEAF = (64 * LEAF_ONE) - 1  # so the leaves of any 64 trees sum within 32 bits
MAX_SLOTS = 1 << 26  # trees x 2**depth; about 1 GB of tensors
LOWEST_CUT = float(np.finfo(np.float32).min)


def expected_depth(rows: ArrayLike) -> np.ndarray:
    """c(n): the mean depth at which a random tree isolates one of `rows` rows."""
    n = np.asarray(rows, np.float64)
    many = np.maximum(n, 2)
    return np.where(n > 2, 2 * (np.log(many - 1) + np.euler_gamma) - 2 * (many - 1) / many, n == 2)


def to_fixed(lengths: ArrayLike) -> np.ndarray:
    return np.rint(np.multiply(lengths, LEAF_ONE)).astype(np.uint32)


def depth_for(samples: int) -> int:
    return max(1, (samples - 1).bit_length())


def check_size(trees: int, samples: int) -> None:
    """Refuse a forest whose padded tensors would pass MAX_SLOTS, before any are allocated."""
    if trees << depth_for(samples) > MAX_SLOTS:
        raise InputError(
            f"{trees:,} trees of {samples:,} samples need {trees << depth_for(samples):,} padded leaves, "
            f"and the limit is {MAX_SLOTS:,}: lower max_samples or n_estimators"
        )


def to_cuts(values: np.ndarray) -> np.ndarray:
    """The largest valid cuts not above `values`: float32, and never subnormal or -0.0."""
    limits = np.finfo(np.float32)
    cuts = np.where(values == np.inf, values, np.clip(values, limits.min, limits.max)).astype(np.float32)
    with np.errstate(over="ignore"):
        cuts = np.where(cuts > values, np.maximum(np.nextafter(cuts, -np.inf), limits.min), cuts)
    return np.where(cuts < 0, np.minimum(cuts, -limits.tiny), flushed(cuts))


@dataclass(frozen=True, eq=False)
class Trees(Record):
    """Complete binary trees in heap order: the root is node 1, and node n's children are 2n and 2n + 1.

    A row goes right where its value is above the cut. A node that does not split has a cut of
    +inf and sends every row left, so that every walk takes `depth` steps.

    cuts          a slot for each of the 2**depth leaves; slot 0 is unused
    leaves        the path length below node 2**depth + i, in units of LEAF_ONE
    sizes         the training rows in each leaf
    columns       the column that each node tests. None where the nodes of a level share one, which is then
                  column `tree * depth + level`
    missing_left  where NaN goes. None where columns are never NaN
    """

    cuts: Annotated[np.ndarray, Array(np.float32, "trees", "slots"), Within(LOWEST_CUT, np.inf)]
    leaves: Annotated[np.ndarray, Array(np.uint32, "trees", "slots"), Within(0, MAX_LEAF)]
    sizes: Annotated[np.ndarray, Array(np.uint32, "trees", "slots")]
    columns: Annotated[np.ndarray | None, Array(np.int32, "trees", "slots")] = None
    missing_left: Annotated[np.ndarray | None, Array(np.bool_, "trees", "slots")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.depth and self.cuts.shape[1] == 1 << self.depth, "a tree must have 2**depth leaves")
        self.require(self.cuts.size <= MAX_SLOTS, f"there must be 1 to {MAX_SLOTS:,} leaves")
        bits = self.cuts.view(np.uint32)
        normal = np.count_nonzero(bits & 0x7F800000) == np.count_nonzero(bits)
        self.require(normal, "cuts must not be subnormal or -0.0")

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def depth(self) -> int:
        return self.cuts.shape[1].bit_length() - 1

    def node_sizes(self) -> np.ndarray:
        """(trees, 2 * 2**depth) int64: the training rows that reached each node and leaf, in heap order."""
        levels = [self.sizes.astype(np.int64)]
        for _ in range(self.depth):
            levels.append(levels[-1][:, ::2] + levels[-1][:, 1::2])
        return np.hstack([np.zeros((len(self), 1), np.int64), *reversed(levels)])

    def node_columns(self) -> np.ndarray:
        """(trees, 2**depth): the column that each node tests, whether or not its level shares one."""
        if self.columns is not None:
            return self.columns
        levels = np.append(0, np.repeat(np.arange(self.depth), 1 << np.arange(self.depth)))
        return np.arange(len(self))[:, None] * self.depth + levels

    def splits(self) -> np.ndarray:
        """(trees, 2**depth) bool: the nodes that can send a row right."""
        splits = self.cuts < np.inf
        return splits if self.missing_left is None else splits | ~self.missing_left

    def deepened(self, depth: int) -> "Trees":
        """The same axis-parallel trees, padded to a greater depth."""
        extra = (0, 0), (0, (1 << depth) - (1 << self.depth))
        leftmost = np.arange(1 << (depth - self.depth)) == 0  # of the leaves below each old one
        nodes: Any = (self.cuts, np.inf), (self.columns, 0), (self.missing_left, True)
        cuts, columns, missing_left = (np.pad(each, extra, constant_values=fill) for each, fill in nodes)
        leaves, sizes = np.kron(self.leaves, leftmost), np.kron(self.sizes, leftmost)
        return Trees(cuts, leaves, sizes, columns, missing_left)

    @staticmethod
    def joined(parts: Sequence["Trees"]) -> "Trees":
        """All the trees of `parts`, whose columns must already be numbered alike."""
        if len(parts) == 1:
            return parts[0]
        depth = max(part.depth for part in parts)
        alike = [(part if part.depth == depth else part.deepened(depth)).contents() for part in parts]
        names = [name for name, array in alike[0].items() if array is not None]
        return Trees(**{name: np.concatenate([part[name] for part in alike]) for name in names})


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
