"""A forest's trees as the flat uint32 arrays that the walks read."""

from collections.abc import Callable

import numpy as np

from gpu_iforest.backends.cuda.packing import padded, pairs
from gpu_iforest.forest import Forest, Normals, Trees

GROUP = 8  # trees that are walked together
SLAB = 16  # features in one tensor-core product
RUN = 3  # pairs of a sparse normal's terms, after its first. One run then ends any robust normal


def for_axis_walk(forest: Forest, rows: int) -> np.ndarray:
    """Heaps of nodes that hold their cut's rank, then a search tree of each feature's cuts."""
    trees, depth = forest.trees, search_depth(forest.trees)
    columns, live = np.asarray(trees.columns), np.flatnonzero(trees.cuts < np.inf)
    live = live[np.lexsort((trees.cuts.flat[live], columns.flat[live]))]
    features = columns.flat[live]
    ranks = np.full(columns.shape, (1 << depth) - 1, np.uint32)  # no value lies above +inf
    ranks.flat[live] = np.arange(len(live)) - np.searchsorted(features, features)
    gap_right = ~np.asarray(trees.missing_left)
    tests = ranks << rank_shift(forest, rows) | columns.view(np.uint32) * (4 * rows) | gap_right

    ordered = np.full((forest.features, 1 << depth), np.inf, np.float32)
    ordered[features, ranks.flat[live]] = trees.cuts.flat[live]
    middles = (ordered[:, (1 << below) - 1 :: 2 << below] for below in reversed(range(depth)))
    search = np.hstack([ordered[:, -1:], *middles]).view(np.uint32)
    levels = _by_turns(tests, trees.leaves, lambda level: 1 << level)
    return np.concatenate([_joined(*levels), padded(search.ravel(), 4)])


def rank_shift(forest: Forest, rows: int) -> int:
    """The bits of an axis node that are left for where its feature starts, in a tile of so many `rows`."""
    return (4 * rows * forest.features - 1).bit_length()


def search_depth(trees: Trees) -> int:
    """The depth of a search tree that holds every cut on any one feature."""
    return int(np.bincount(np.asarray(trees.columns)[trees.cuts < np.inf], minlength=1).max()).bit_length()


def for_project_walk(forest: Forest, normals: Normals) -> np.ndarray:
    """Each group's normals, then its heap, in which four trees' nodes alternate in the order of `turn`."""
    by_tree = _by_turns(forest.trees.cuts, forest.trees.leaves, lambda level: 1 << level | 1 << level % 3)
    levels = (nodes.reshape(len(nodes), 2, 4, -1).swapaxes(2, 3) for nodes in by_tree)
    return _joined(*levels, normals=_fragments(normals, forest.features, forest.trees.depth))


def for_sparse_walk(forest: Forest, normals: Normals, rows: int) -> np.ndarray:
    """Each tree's first pairs and its heap, then the runs of the other terms that count."""
    trees, order = forest.trees, np.argsort(normals.weights == 0, axis=1, kind="stable")
    places, weights = (
        np.take_along_axis(each, order, 1) for each in (normals.features * 4 * rows, normals.weights)
    )
    terms, runs = pairs(places, weights), (np.count_nonzero(weights, axis=1) + 2 * RUN - 3) // (2 * RUN)
    terms[:, 0, 0] += runs.astype(np.uint32)
    heaps = np.hstack([terms[:, 0].reshape(len(trees), -1), trees.cuts.view(np.uint32), trees.leaves])
    heaps[:, 4 * trees.depth] = heaps.size // 4 + RUN * (runs.cumsum() - runs)[:: trees.depth]
    rest = padded(terms[:, 1:].reshape(len(terms), -1), 4 * RUN)
    return np.append(heaps, rest[np.arange(rest.shape[1]) < 4 * RUN * runs[:, None]])


def for_gather_walk(forest: Forest, normals: Normals | None) -> np.ndarray:
    """Every node's cut and column, every leaf, and the terms of any `normals` that the walk applies."""
    trees = forest.trees
    tests = trees.node_columns().astype(np.uint32) << 1
    if trees.missing_left is not None:
        tests |= ~trees.missing_left
    parts = [np.dstack([trees.cuts.view(np.uint32), tests]), trees.leaves]
    if normals is not None:
        weights = normals.weights.astype(np.float32)
        parts.append(np.dstack([weights.view(np.uint32), normals.features.view(np.uint32)]))
    return np.concatenate(parts, axis=None)


def _in_groups(per_tree: np.ndarray) -> np.ndarray:
    """(groups, GROUP, ...). Trees of zeros, which add nothing to any path, fill the last group."""
    extra = np.zeros((-len(per_tree) % GROUP, *per_tree.shape[1:]), per_tree.dtype)
    return np.concatenate([per_tree, extra]).reshape(-1, GROUP, *per_tree.shape[1:])


def _by_turns(nodes: np.ndarray, leaves: np.ndarray, turn: Callable[[int], int]) -> list[np.ndarray]:
    """(groups, GROUP, 2**level) uint32 for each level, of which the leaves are the last.

    A node's place in its level is the XOR of `turn(level)` for each level at which the way to it goes right.
    """
    heaps, places = _in_groups(np.hstack([nodes.view(np.uint32), leaves])), np.zeros(1, np.intp)
    levels = []
    for level in range(nodes.shape[1].bit_length()):
        levels.append(heaps.take(len(places) + np.argsort(places), axis=2))
        places = (places[:, None] ^ [0, turn(level)]).ravel()
    return levels


def _joined(*levels: np.ndarray, normals: np.ndarray | None = None) -> np.ndarray:
    """Group by group: any normals, then the levels, after a gap that starts level l at GROUP << l."""
    parts = [np.zeros_like(levels[0]), *levels]
    parts = parts if normals is None else [normals, *parts]
    return np.hstack([part.reshape(len(part), -1) for part in parts]).ravel()


def _fragments(normals: Normals, features: int, depth: int) -> np.ndarray:
    """Each level's normals as the second operand of mma.m16n8k16, in the order that lanes load it.

    A lane's two columns are trees quad and quad + 4, and its four values are features quad + 4i.
    """
    bfloat = (normals.dense(features).view(np.uint32) >> 16).astype(np.uint16)
    columns = _in_groups(padded(bfloat, SLAB).reshape(len(normals) // depth, depth, -1))
    columns = columns[:, [0, 4, 1, 5, 2, 6, 3, 7]]
    # (group, column, level, slab, value, quad) -> (group, level, slab, column, quad, value)
    fragments = columns.reshape(len(columns), GROUP, depth, -1, 4, 4).transpose(0, 2, 3, 1, 5, 4)
    return np.ascontiguousarray(fragments).reshape(len(columns), -1).view(np.uint32)
