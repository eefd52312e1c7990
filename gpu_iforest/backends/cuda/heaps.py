"""A forest's trees as the flat uint32 arrays that the walks read."""

import numpy as np

from gpu_iforest.backends.cuda.packing import padded
from gpu_iforest.forest import Forest, Normals, Trees

GROUP = 8  # trees that are walked together
SLAB = 16  # features in one tensor-core product
CHUNK = 8  # terms of a sparse normal that are loaded together
FEATURE_BITS = 11  # of an axis node
RANK_BITS = 30 - FEATURE_BITS


def for_axis_walk(forest: Forest) -> np.ndarray:
    """Heaps of nodes that hold their cut's rank, then a search tree of each feature's cuts."""
    trees, depth = forest.trees, search_depth(forest.trees)
    columns, live = np.asarray(trees.columns), np.flatnonzero(trees.cuts < np.inf)
    live = live[np.lexsort((trees.cuts.flat[live], columns.flat[live]))]
    features = columns.flat[live]
    ranks = np.full(columns.shape, (1 << RANK_BITS) - 1, np.uint32)  # no value lies above +inf
    ranks.flat[live] = np.arange(len(live)) - np.searchsorted(features, features)
    gap_right = ~np.asarray(trees.missing_left)
    tests = (ranks << 1 | gap_right) << FEATURE_BITS | columns.view(np.uint32)

    ordered = np.full((forest.features, 1 << depth), np.inf, np.float32)
    ordered[features, ranks.flat[live]] = trees.cuts.flat[live]
    middles = (ordered[:, (1 << below) - 1 :: 2 << below] for below in reversed(range(depth)))
    search = np.hstack([ordered[:, -1:], *middles]).view(np.uint32)
    return np.concatenate([_joined(*_levels(tests, trees.leaves)), padded(search.ravel(), 4)])


def search_depth(trees: Trees) -> int:
    """The depth of a search tree that holds every cut on any one feature."""
    return int(np.bincount(np.asarray(trees.columns)[trees.cuts < np.inf], minlength=1).max()).bit_length()


def for_project_walk(forest: Forest, normals: Normals) -> np.ndarray:
    """Each group's normals, then its heap, in which four trees' nodes alternate in the order of `turn`."""
    levels, slots = [], np.zeros(1, np.intp)
    for level, nodes in enumerate(_levels(forest.trees.cuts, forest.trees.leaves)):
        if level:
            slots = (slots[:, None] ^ [0, 1 << (level - 1) | 1 << (level - 1) % 3]).ravel()
        levels.append(nodes.reshape(len(nodes), 2, 4, -1)[..., np.argsort(slots)].swapaxes(2, 3))
    return _joined(*levels, normals=_fragments(normals, forest.features, forest.trees.depth))


def for_sparse_walk(forest: Forest, normals: Normals) -> np.ndarray:
    """Each group's terms, as (level, chunk, tree, term), then its heap."""
    words = normals.weights.astype(np.float32).view(np.uint32) | normals.features.view(np.uint32)
    used_first = np.sort(np.where(normals.weights != 0, words, 0))[:, ::-1]
    terms = padded(used_first, CHUNK)[:, : chunks(normals) * CHUNK]
    terms = _in_groups(terms.reshape(len(forest.trees), forest.trees.depth, -1, CHUNK))
    return _joined(*_levels(forest.trees.cuts, forest.trees.leaves), normals=terms.transpose(0, 2, 3, 1, 4))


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


def chunks(normals: Normals) -> int:
    """How many hold the longest normal."""
    return max(1, -(-int(np.count_nonzero(normals.weights, axis=1).max()) // CHUNK))


def _in_groups(per_tree: np.ndarray) -> np.ndarray:
    """(groups, GROUP, ...). Trees of zeros, which add nothing to any path, fill the last group."""
    extra = np.zeros((-len(per_tree) % GROUP, *per_tree.shape[1:]), per_tree.dtype)
    return np.concatenate([per_tree, extra]).reshape(-1, GROUP, *per_tree.shape[1:])


def _levels(nodes: np.ndarray, leaves: np.ndarray) -> list[np.ndarray]:
    """(groups, GROUP, 2**level) uint32 for each level, of which the leaves are the last."""
    heaps = _in_groups(np.hstack([nodes.view(np.uint32), leaves]))
    return np.split(heaps, 1 << np.arange(nodes.shape[1].bit_length()), axis=2)[1:]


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
