"""The padded fixed-depth tensors of a forest's trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from gpu_iforest.errors import InputError
from gpu_iforest.forest.record import Array, Record, Within
from gpu_iforest.forest.scaling import flushed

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
