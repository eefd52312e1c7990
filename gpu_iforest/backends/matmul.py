"""Projection as one matmul, and the walk as gathers. The same lines run on NumPy and on CuPy."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.forest.score import half_power


class MatmulWalk:
    """A forest's tensors in the array library `xp`. Methods take rows from `Forest.prepare`.

    Projections are exact in float32 and in anything wider. A GPU's are float64, since CuPy lets
    cuBLAS round the operands of a float32 product to fewer bits.
    """

    def __init__(self, forest: Forest, xp: ModuleType = np) -> None:
        trees, products = forest.trees, np.float32 if xp is np else np.float64
        self.xp, self.trees, self.depth = xp, len(trees), trees.depth
        self.normaliser = forest.normaliser
        self.cells_a_row = forest.features + forest.columns + 4 * len(trees)
        normals = None if forest.normals is None else forest.normals.dense(forest.features)
        self.normals = None if normals is None else xp.asarray(normals.astype(products, copy=False))

        def by_level(nodes: np.ndarray | None) -> list[Any]:
            """Level l as one flat array, in which a tree's nodes start at tree * 2**l."""
            levels = range(0 if nodes is None else self.depth)
            return [xp.asarray(np.asarray(nodes)[:, 1 << level : 2 << level].ravel()) for level in levels]

        self.cuts, self.columns = by_level(trees.cuts), by_level(trees.columns)
        self.missing_left = by_level(trees.missing_left)
        self.leaf_values = xp.asarray(trees.leaves.ravel())

    def steps(self, rows: Any) -> Iterator[tuple[Any, Any, Any]]:
        """For each level: the values tested, the cuts met and the nodes reached, all (trees, rows).

        A node is numbered tree * 2**level + its place in the level. The node array is reused.
        """
        xp, count = self.xp, len(rows)
        table = xp.ascontiguousarray(rows.T) if self.normals is None else self.normals @ rows.T
        gaps = bool(self.missing_left) and bool(xp.isnan(table).any())
        node = xp.repeat(xp.arange(self.trees), count).reshape(self.trees, count)
        for level in range(self.depth):
            if self.columns:
                values = table.take(self.columns[level].take(node) * np.int64(count) + xp.arange(count))
            else:
                values = table[level :: self.depth]
            cuts = self.cuts[level].take(node)
            right = values > cuts
            if gaps:
                right |= xp.isnan(values) & ~self.missing_left[level].take(node)
            node += node
            node += right
            yield values, cuts, node

    def leaves(self, rows: Any) -> Any:
        """(trees, rows) uint32: each row's fixed-point path length in each tree."""
        for _, _, node in self.steps(rows):  # noqa: B007
            pass
        return self.leaf_values.take(node)

    def results(self, rows: Any, divisors: Any, output: str) -> Any:
        """Float64 results, as `gpu_iforest.backends.score_rows` describes."""
        xp, leaves, empty = self.xp, self.leaves(rows), self.xp.isnan(divisors)
        if output == "trees":
            return xp.where(empty, np.nan, leaves / np.float64(LEAF_ONE)).T
        paths = leaves.sum(axis=0, dtype=np.int64) / np.float64(self.trees * LEAF_ONE) / divisors
        if output == "path":
            return paths
        return xp.where(empty, np.nan, half_power(xp.where(empty, 0.0, paths) / self.normaliser))
