"""A forest's trees as `shuffles` reads them: tables of sixteen entries, kept a byte at a time.

A row's place in a tree is one byte. Each level numbers from 0 up its nodes that still have a split ahead,
and the tree numbers its leaves from 255 down. A level is a step of `Packed`, with tables in place of
nodes, and an entry holds its node's cut and what going left or right adds to the place. A row at a leaf
meets only zeros, and so stays there. A tree's last step has its leaves' values, the 255th first.
"""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.packing import reached_nodes, term_fields
from gpu_iforest.forest import Forest

DEEPEST = 8  # so that places fit a byte
ENTRIES = 16
LEFT, RIGHT, PLANES = 4, 5, 6  # a table has four planes for its words, and then these


def fields(forest: Forest) -> dict[str, Any]:
    """The fields of `Packed` that describe the walk."""
    trees, depth, slots = forest.trees, forest.trees.depth, 1 << forest.trees.depth
    assert forest.normals is not None
    # In heap order, down to the padded leaves. A node with no split ahead is as good as its leftmost leaf.
    splits, ahead = trees.splits(), np.zeros((len(trees), 2 * slots), bool)
    for level in reversed(range(depth)):
        nodes = slice(1 << level, 2 << level)
        ahead[:, nodes] = splits[:, nodes] | ahead[:, 2 << level : 4 << level : 2]
    at = np.flatnonzero(reached_nodes(splits, ahead))
    inner, leaves = at[ahead.take(at)], at[~ahead.take(at)]
    at = np.concatenate([inner, leaves])
    tree, slot = at >> depth + 1, at & 2 * slots - 1
    levels = np.repeat(np.arange(depth + 1), 1 << np.arange(depth + 1)).take(slot - 1)
    slot[len(inner) :] <<= depth - levels[len(inner) :]
    levels[len(inner) :] = depth
    words = np.concatenate([trees.cuts.view(np.uint32), trees.leaves], axis=1).take(2 * slots * tree + slot)

    steps = tree * (depth + 1) + levels
    sizes = np.bincount(steps, minlength=len(trees) * (depth + 1))
    runs = np.concatenate(np.split(sizes.reshape(len(trees), -1), [depth], axis=1), axis=None)  # as in `at`
    ranks = np.arange(len(at)) - np.repeat(runs.cumsum() - runs, runs)
    places = np.zeros(ahead.size, np.uint8)
    places[at] = np.append(ranks[: len(inner)], 255 - ranks[len(inner) :])

    tables = np.append(0, np.cumsum(-(-sizes // ENTRIES)))
    entry, left = tables[steps] * ENTRIES + ranks, inner + (inner & slots - 1)
    entries = np.zeros(tables[-1] * ENTRIES, [("word", "<u4"), ("left", "u1"), ("right", "u1")])
    entries["word"][entry] = words
    entries["left"][entry[: len(inner)]] = places[left] - places[inner]
    entries["right"][entry[: len(inner)]] = places[left + 1] - places[inner]
    planes = entries.view(np.uint8).reshape(-1, ENTRIES, PLANES).swapaxes(1, 2)

    used = np.flatnonzero(sizes)
    tree, levels = np.divmod(used, depth + 1)
    columns = tree * depth + np.minimum(levels, depth - 1)
    weights = forest.normals.weights[columns] * (levels < depth)[:, None]
    return term_fields(forest.normals.features[columns], weights) | {
        "tree_steps": np.searchsorted(tree, np.arange(len(trees) + 1)),
        "step_nodes": np.append(tables[used], tables[-1]),
        "links": planes.ravel().view(np.int32),
    }
