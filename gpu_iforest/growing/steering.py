"""Steering any oblique rule by labels: nodes that hold known anomalies split to part them from the rest.

Once they are parted, the rule goes on as it would have, and so still finds anomalies of other kinds.

Each tree takes up to 16 known anomalies and 16 known normal rows, of up to 8,192 of each. Anomalies are
left out of the scaling, the envelope and the threshold. With contamination "auto", so are unlabelled rows
that score as high as they do, so over 0.1% of the training rows may be flagged. At most half of the rows
may be anomalies. In Python, `fit(X, labels=...)` takes -1 for an anomaly, 1 for normal and 0 for unknown.
"""

from dataclasses import replace

import numpy as np

from gpu_iforest.forest import Normals, Trees
from gpu_iforest.growing.directions import some_of, some_varying, to_integers, trimmed
from gpu_iforest.growing.grower import Level, Rule, Split, grow
from gpu_iforest.growing.sampling import Labelled
from gpu_iforest.growing.space import Space

LABELLED_A_TREE = 16  # the most known anomalies in a tree, and the most known normal rows
OTHERS = 64  # rows of a node that its anomalies are set against
OFFERED = (8, 32)  # a node's candidates are made from half of the features, within these bounds
TERMS = (2, 8)  # features in a sparse candidate, and in a full one
RIDGE = 0.3
GAP_SHARE = 0.05  # of the anomalies' squared distance counts as variance, or a constant would have none


def grow_steered(
    rule: Rule, space: Space, picks: np.ndarray, labelled: Labelled, rng: np.random.Generator
) -> tuple[Trees, Normals | None]:
    """As `grow`, with labelled rows in every tree, in the place of up to half of the others."""
    pool, first_odd = len(space.filled), len(space.filled) + len(labelled.normal)
    filled = np.vstack([space.filled, space.holding(np.vstack([labelled.normal, labelled.anomalies])).filled])
    picks, room = rng.permuted(picks, axis=1), min(LABELLED_A_TREE, picks.shape[1] // 4)
    for at, start, stop in ((0, first_odd, len(filled)), (room, pool, first_odd)):
        count = min(room, stop - start)
        picks[:, at : at + count] = [start + rng.choice(stop - start, count, False) for _ in picks]

    def choose(space: Space, level: Level, rng: np.random.Generator) -> Split:
        return _steered(space, level, level.picks >= first_odd, rule.choose(space, level, rng), rng)

    return grow(replace(rule, choose=choose), replace(space, filled=filled), picks, rng)


def _steered(space: Space, level: Level, odd: np.ndarray, split: Split, rng: np.random.Generator) -> Split:
    """A rule's `split`, changed at the nodes that hold both other rows and the picks marked `odd`."""
    counts = np.bincount(level.node[odd], minlength=len(level.sizes))
    pairs = counts * (level.sizes - counts)
    leads = mixed = np.flatnonzero(pairs)
    if split.normals is None or not len(mixed):
        return split
    if split.columns is None:
        # A level's normal follows one node, picked in proportion to the pairs that it has yet to part.
        leads = mixed[np.argsort(rng.exponential(size=len(mixed)) / pairs[mixed])]
        places, first = np.unique(level.tree_of(leads), return_index=True)
        leads = leads[first]
    else:
        places = split.columns[leads]
    aimed = _normals(space, level, odd, leads, split.normals.weights.shape[1], rng)
    which, useful = np.arange(len(split.normals)), np.flatnonzero(aimed.weights.any(axis=1))
    which[places[useful]] = len(which) + useful
    split = space.split(level, Normals.joined([split.normals, aimed]).taken(which), split.columns)
    return replace(split, cuts=_cuts_between(level, split.values, odd, mixed, rng))


def _normals(
    space: Space, level: Level, odd: np.ndarray, nodes: np.ndarray, width: int, rng: np.random.Generator
) -> Normals:
    """For each node, the discriminant of up to `width` terms that puts its anomalies furthest out."""
    tree, each = level.tree_of(nodes), np.arange(len(nodes))
    picks, inside = level.picks[tree], level.node[tree] == nodes[:, None]
    rest, is_rest = _some_picks(picks, inside & ~odd[tree], OTHERS, rng)
    known, is_known = _some_picks(picks, inside & odd[tree], LABELLED_A_TREE, rng)
    rows = space.filled.take(np.hstack([rest, known]), axis=0)
    features, varies = some_varying(rows, int(np.clip(rows.shape[2] // 2, *OFFERED)), rng)
    series = rows.swapaxes(1, 2)[each[:, None], features].astype(np.float64)
    series -= series[..., :1].copy()  # the others' padding repeats their first row, so it is now zero
    others, anomalies = np.split(series, [rest.shape[1]], axis=2)
    series -= others.sum(axis=2, keepdims=True) / is_rest.sum(axis=1)[:, None, None]
    series *= np.hstack([is_rest, is_known])[:, None]

    def per_row(part: np.ndarray, real: np.ndarray) -> np.ndarray:
        return part / np.sqrt(real.sum(axis=1))[:, None, None]

    directions = _discriminants(per_row(others, is_rest), per_row(anomalies, is_known), width)
    weights = to_integers(directions * varies[:, None], rng)
    ahead = np.sign((weights @ anomalies)[..., None] - (weights @ others)[:, :, None])
    # The power favours separating a few anomalies fully over separating all of them in part.
    merit = ((ahead * is_rest[:, None, None]).sum(axis=3) ** 4 * is_known[:, None]).sum(axis=2)
    return trimmed(features, weights[each, merit.argmax(axis=1)], min(width, max(TERMS)))


def _some_picks(
    picks: np.ndarray, wanted: np.ndarray, limit: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `limit` wanted picks of each row, and the mask of real ones; the rest repeat the first."""
    places, real = some_of(wanted, min(limit, wanted.sum(axis=1).max()), rng)
    return np.take_along_axis(picks, np.where(real, places, places[:, :1]), axis=1), real


def _discriminants(others: np.ndarray, anomalies: np.ndarray, width: int) -> np.ndarray:
    """(nodes, candidates, features): Fisher's directions to one anomaly and to all, on their best features.

    Both are (nodes, features, rows), centred on the others' mean and divided by the root of their count.
    """
    spread = np.sqrt((others**2).sum(axis=2) + GAP_SHARE * (anomalies**2).sum(axis=2))
    unit = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)[..., None]
    covariance = (others * unit) @ (others * unit).swapaxes(1, 2) + RIDGE * np.eye(spread.shape[1])
    targets = np.stack([anomalies[..., 0], anomalies.sum(axis=2)], axis=2) * unit
    ranking = np.argsort(-np.abs(np.linalg.solve(covariance, targets)), axis=1, kind="stable")
    node, candidates = np.arange(len(others))[:, None], []
    for target in range(2):
        for terms in TERMS:
            top, direction = ranking[:, : min(terms, width), target], np.zeros_like(spread)
            part = covariance[node[..., None], top[..., None], top[:, None]]
            direction[node, top] = np.linalg.solve(part, targets[node, top, target, None])[..., 0]
            candidates.append(direction * unit[..., 0])
    return np.stack(candidates, axis=1)


def _cuts_between(
    level: Level, values: np.ndarray, odd: np.ndarray, nodes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each of `nodes`, a cut between one of its anomalies and one of its other rows; NaN elsewhere."""
    sides = (2 * level.node + odd).ravel()
    counts = np.bincount(sides, minlength=2 * len(level.sizes))
    wanted = np.stack([2 * nodes, 2 * nodes + 1])
    drawn = (np.cumsum(counts) - counts)[wanted] + rng.integers(counts[wanted])
    other, anomaly = values.take(np.argsort(sides, kind="stable")[drawn]).astype(np.float64)
    cuts = np.full(len(level.sizes), np.nan)
    cuts[nodes] = np.where(other == anomaly, np.nan, other + rng.random(len(nodes)) * (anomaly - other))
    return cuts
