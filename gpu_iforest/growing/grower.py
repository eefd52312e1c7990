"""The one grower: every tree at once, a level at a time, under any split rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.forest import Normals, Trees
from gpu_iforest.forest.forest import LEAF_ONE, MAX_LEAF, depth_for, expected_depth, to_cuts, to_fixed

BATCH_CELLS = 1 << 23  # trees x samples x width grown at once


@dataclass(frozen=True)
class Level:
    """One level of a batch of trees. A node's number is tree * 2**level + its place in the level.

    first    the number of the batch's first tree in the whole forest
    picks    (trees, samples): the rows, as places in the pool
    node     (trees, samples): the node that each is in
    sizes    (nodes,): rows in each node
    stalled  (nodes,) bool: the parent did not split
    kept     whatever a rule keeps from one level of the batch to the next
    """

    first: int
    picks: np.ndarray
    node: np.ndarray
    sizes: np.ndarray
    stalled: np.ndarray
    kept: dict[str, np.ndarray]

    def tree_of(self, nodes: np.ndarray) -> np.ndarray:
        """The nodes' trees, as places in the batch."""
        return nodes // (len(self.sizes) // len(self.picks))


@dataclass(frozen=True)
class Split:
    """What a rule would have a level's nodes test.

    values   (trees, samples): each row's value in its node's column
    normals  from an oblique rule: one for each tree, unless there are `columns`
    columns  (nodes,): each node's place in `normals` or, where there are none, its feature
    cuts     (nodes,) float64, between each node's extremes; NaN leaves a cut to be drawn
    """

    values: np.ndarray
    normals: Normals | None = None
    columns: np.ndarray | None = None
    cuts: np.ndarray | None = None


@dataclass(frozen=True)
class Rule:
    """How a kind of forest splits.

    choose    gives each level's columns, from the pool of rows
    width     cells of working memory that `choose` needs for a row
    draws     a cut is the mean of this many uniform draws between its node's extremes
    density   the share of a step's worth that comes from how much it narrows the node, rather than
              being 1: a leaf reached through wide children is sparser than one of the same depth
    cut_map   takes cuts and their columns to the scale that scoring sees, if values are on another
    """

    choose: Callable[[Any, Level, np.random.Generator], Split]
    width: int = 1
    draws: int = 1
    density: float = 0.0
    cut_map: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


def extremes(node: np.ndarray, values: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each node's lowest and highest value, leaving out NaN; inf and -inf where it has none."""
    low, high = np.full(nodes, np.inf, values.dtype), np.full(nodes, -np.inf, values.dtype)
    np.fmin.at(low, node.ravel(), values.ravel())
    np.fmax.at(high, node.ravel(), values.ravel())
    return low, high


def grow(rule: Rule, pool: Any, picks: np.ndarray, rng: np.random.Generator) -> tuple[Trees, Normals | None]:
    """Grow a tree on each row of `picks`, which are places in the `pool`."""
    trees, samples = picks.shape
    step = max(1, BATCH_CELLS // (samples * max(rule.width, 8)))
    normals: list[Normals] = []
    grown = [_grow_batch(rule, pool, at, picks[at : at + step], rng, normals) for at in range(0, trees, step)]
    return Trees.joined(grown), Normals.joined(normals) if normals else None


def _grow_batch(
    rule: Rule, pool: Any, first: int, picks: np.ndarray, rng: np.random.Generator, normals: list[Normals]
) -> Trees:
    """Adds the batch's normals to the forest's `normals`."""
    trees, samples = picks.shape
    depth = depth_for(samples)
    shape = (trees, 1 << depth)
    cuts, columns = np.full(shape, np.inf), np.zeros(shape, np.int32)
    missing_left, shared = np.ones(shape, bool), []
    node = np.repeat(np.arange(trees), samples).reshape(picks.shape)
    sizes, stalled, lengths = np.full(trees, samples), np.zeros(trees, bool), np.zeros(trees)
    kept: dict[str, np.ndarray] = {}
    for level in range(depth):
        split = rule.choose(pool, Level(first, picks, node, sizes, stalled, kept), rng)
        live, cut, place = _draw_cuts(node, split, len(sizes), rule.draws, rng)
        node, left_by_lot = _descend(node, split.values, live, cut, len(sizes), rng)
        sizes = np.bincount(node.ravel(), minlength=2 * len(sizes))

        slot = live >> level, (1 << level) + (live & (1 << level) - 1)
        if split.normals is not None and split.columns is None:
            shared.append(split.normals)
        elif split.normals is not None and split.columns is not None:
            if len(live) or not normals:  # a forest that never splits still has a column
                columns[slot] = sum(map(len, normals)) + np.arange(len(live))
                normals.append(split.normals.taken(split.columns[live] if len(live) else np.arange(1)))
        elif split.columns is not None:
            columns[slot] = split.columns[live]
            larger_left = sizes[2 * live] >= sizes[2 * live + 1]
            missing_left[slot] = np.where(left_by_lot[live] < 0, larger_left, left_by_lot[live])
        cuts[slot] = cut if rule.cut_map is None else rule.cut_map(cut, columns[slot])

        children = 2 * live + [[0], [1]]
        lengths, stalled = np.repeat(lengths, 2), np.ones(len(sizes), bool)
        lengths[children] += 1 - rule.density * (1 + np.log([place, 1 - place])) if rule.density else 1
        stalled[children] = False

    # A lone training row can't be ranked against: it is worth the normaliser, and all rows score 0.5.
    corrections = expected_depth(np.arange(samples + 1)) if samples > 1 else np.ones(2)
    leaves = to_fixed(np.minimum(lengths + corrections[sizes], MAX_LEAF / LEAF_ONE)).reshape(shape)
    tensors = (to_cuts(cuts), leaves, sizes.astype(np.uint32).reshape(shape))
    if not shared:
        return Trees(*tensors, columns, None if normals else missing_left)
    normals.append(Normals.joined(shared).taken(np.arange(depth * trees).reshape(depth, trees).T.ravel()))
    return Trees(*tensors)


def _draw_cuts(
    node: np.ndarray, split: Split, nodes: int, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes whose values differ, a cut for each that parts them, and its place from 0 to 1."""
    low, high = extremes(node, split.values, nodes)
    live = np.flatnonzero(low < high)
    largest = np.finfo(low.dtype).max
    low, high = np.maximum(low[live], -largest), np.minimum(high[live], largest)
    place = rng.uniform(1e-12, 1 - 1e-12, (draws, len(live))).sum(axis=0) / draws
    if split.cuts is not None:
        asked = (split.cuts[live] - low) / np.subtract(high, low, dtype=np.float64)
        place = np.where(np.isnan(asked), place, np.clip(asked, 1e-12, 1 - 1e-12))
    with np.errstate(over="ignore"):
        cut = (low * (1 - place) + high * place).astype(split.values.dtype)
    return live, np.clip(cut, low, np.nextafter(high, low)), place


def _descend(
    node: np.ndarray,
    values: np.ndarray,
    live: np.ndarray,
    cut: np.ndarray,
    nodes: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's child node, and where each node sent its missing values: 1 left, 0 right, -1 had none."""
    every_cut, left_by_lot = np.full(nodes, np.inf, values.dtype), np.full(nodes, -1, np.int8)
    every_cut[live] = cut
    right, gaps = values > every_cut.take(node), np.isnan(values)
    if gaps.any():
        had_gaps = np.intersect1d(node[gaps], live)
        left_by_lot[had_gaps] = rng.integers(2, size=len(had_gaps))
        right[gaps] = left_by_lot[node[gaps]] == 0
    return 2 * node + right, left_by_lot
