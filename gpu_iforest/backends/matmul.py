"""Projection as one matmul, and the walk as gathers, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Forest


class MatmulWalk:
    """A forest's tensors, level by level. Methods take rows from `Forest.prepare`."""

    def __init__(self, forest: Forest) -> None:
        self.forest, trees = forest, forest.trees
        self.trees, self.depth = len(trees), trees.depth
        self.node_type = np.min_scalar_type(trees.cuts.size - 1)
        self.cells_a_row = forest.features + forest.columns * (not forest.level_shared) + 5 * len(trees)
        self.normals = None if forest.normals is None else forest.normals.dense(forest.features)

        def by_level(nodes: np.ndarray | None) -> list[Any]:
            """Level l as one flat array, in which a tree's nodes start at tree * 2**l."""
            levels = range(0 if nodes is None else self.depth)
            return [np.asarray(nodes)[:, 1 << level : 2 << level].ravel() for level in levels]

        self.cuts, self.columns = by_level(trees.cuts), by_level(trees.columns)
        self.missing_left = by_level(trees.missing_left)
        self.leaf_values = trees.leaves.ravel()

    def steps(self, rows: Any) -> Iterator[tuple[Any, Any, Any]]:
        """For each level: the values tested, the cuts met and the nodes reached, all (trees, rows).

        A node is numbered tree * 2**level + its place in the level. The arrays are reused.
        """
        count = len(rows)
        table = np.ascontiguousarray(rows.T)
        if self.normals is not None and self.columns:
            table = self.normals @ table
        gaps = bool(self.missing_left) and bool(np.isnan(table).any())
        node = np.repeat(np.arange(self.trees, dtype=self.node_type), count).reshape(self.trees, count)
        # Arrays made afresh at each level would go back to the system, and fault their pages in again.
        room = np.empty((4, *node.shape), np.float32)
        values, cuts, places = room[0], room[1], np.ndarray(node.shape, np.intp, room[2:])
        places[...] = node
        for level in range(self.depth):
            self.cuts[level].take(places, out=cuts, mode="wrap")  # which is quicker than checking bounds
            if self.columns:
                np.multiply(self.columns[level].take(places, mode="wrap"), count, out=places, dtype=np.intp)
                places += np.arange(count)
                table.take(places, out=values, mode="wrap")
            else:  # A level at a time, so that its projections are still in the cache.
                np.matmul(np.asarray(self.normals)[level :: self.depth], table, out=values)
            right = values > cuts
            if gaps:
                right |= np.isnan(values) & ~self.missing_left[level].take(node)
            node += node
            node += right
            places[...] = node  # Adding is quicker in few bits, and taking needs whole words.
            yield values, cuts, places

    def leaves(self, rows: Any) -> Any:
        """(trees, rows) uint32: each row's fixed-point path length in each tree."""
        for _, _, node in self.steps(rows):  # noqa: B007
            pass
        return self.leaf_values.take(node, mode="wrap")

    def results(self, rows: Any, divisors: Any, output: str) -> Any:
        """Float64 results, as `gpu_iforest.backends.score_rows` describes."""
        leaves = self.leaves(rows)
        if output == "trees":
            return np.where(np.isnan(divisors), np.nan, leaves / np.float64(LEAF_ONE)).T
        return self.forest.results(leaves.sum(axis=0, dtype=np.int64), divisors, output)
