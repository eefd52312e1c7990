"""A forest as the kernels read it: only the nodes that split, in one C structure of flat arrays."""

import ctypes
from ctypes import POINTER, c_double, c_float, c_int32, c_int64
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Forest, Trees

LEAF = 1 << 30  # a link to a leaf is this plus its value, so it sorts after every node
SPARE = 32  # entries after the last node, so that a table can be loaded from anywhere
MANY_TERMS = 30  # in the mean normal; with more, estimating a projection repays checking the estimate

Ints, Floats, Doubles = POINTER(c_int32), POINTER(c_float), POINTER(c_double)


class Packed(ctypes.Structure):
    """Nodes are numbered by tree, then level, then column, so a walk only meets rising numbers.

    A step is the nodes that one vector of values serves: in an axis-parallel forest a whole level,
    and in an oblique forest those of a level that share a normal. Step s has the nodes from
    step_nodes[s] to step_nodes[s + 1], and likewise terms; a tree has steps likewise.
    """

    _fields_: ClassVar = [
        ("features", c_int64),
        ("center", Doubles),
        ("scale", Doubles),
        ("trees", c_int64),
        ("unit", c_double),  # the total of leaves that makes a mean path of 1
        ("normaliser", c_double),
        ("roots", Ints),
        ("tree_steps", Ints),
        ("step_nodes", Ints),
        ("step_terms", POINTER(c_int64)),
        ("term_features", Ints),
        ("term_weights", Floats),  # oblique: the normal's weight for the term's feature
        ("estimated", c_int64),  # oblique: whether to use `estimates`. Terms then come in pairs
        ("pair_weights", Ints),  # the weights of a pair of terms, as two int16
        ("term_nodes", Ints),  # axis-parallel: the first node that tests the term's feature
        ("nodes", c_int64),  # with the spare ones
        ("cuts", Floats),
        ("columns", Ints),
        ("links", Ints),  # (3, nodes): where to go for a value at most the cut, above it, or NaN
        ("blocks", c_int64),  # from here on, as in Relations and Envelope
        ("size", c_int64),
        ("members", Ints),  # padding points at a feature after the last, which is always 0.0
        ("precision", Doubles),
        ("target", Doubles),
        ("has_envelope", c_int64),
        ("weights", Floats),
        ("middle", Floats),
        ("reach", Floats),
        ("low", Floats),
        ("high", Floats),
        ("voids", c_int64),
        ("void", Floats),
        ("weight", c_double),
        ("breach", c_double),
    ]

    def __init__(self, forest: Forest) -> None:
        trees = len(forest.trees)
        fields: dict[str, Any] = {"features": forest.features, "trees": trees, "unit": trees * LEAF_ONE}
        fields |= {
            "normaliser": forest.normaliser,
            **forest.scaling.contents(),
            **_walk_fields(forest),
        }
        if forest.relations is not None:
            members = forest.relations.members
            fields |= forest.relations.contents() | dict(zip(("blocks", "size"), members.shape, strict=True))
            fields["members"] = np.where(members < 0, forest.features, members)
        if forest.envelope is not None:
            fields |= {"has_envelope": 1, "voids": len(forest.envelope.gaps), **forest.envelope.contents()}
        for name, value in fields.items():
            if isinstance(value, np.ndarray):  # The structure keeps each array alive.
                array = np.ascontiguousarray(value, FIELD_TYPES[name]._type_._type_)  # a code, such as "f"
                value = (FIELD_TYPES[name]._type_ * array.size).from_buffer(array)
            setattr(self, name, value)


FIELD_TYPES: dict[str, Any] = {name: kind for name, kind, *_ in Packed._fields_}


def heaps(trees: Trees, step: int = 1) -> np.ndarray:
    """(trees, 3, slots) int32, for walks that follow the padded heaps: cuts, `step` x columns, and leaves.

    So a walk that ends past the last node finds its leaf where the node's column would be.
    """
    return np.stack(
        [trees.cuts.view(np.int32), trees.node_columns() * np.int32(step), trees.leaves.view(np.int32)],
        axis=1,
        dtype=np.int32,
    )


def reached_nodes(splits: np.ndarray, entered: np.ndarray | None = None) -> np.ndarray:
    """(trees, 2 * 2**depth) bool: the heap slots that a row can reach, going only below those `entered`."""
    reached = np.zeros((len(splits), 2 * splits.shape[1]), bool)
    reached[:, 1] = True
    for level in range(splits.shape[1].bit_length() - 1):
        parents, first = slice(1 << level, 2 << level), 2 << level
        above = reached[:, parents] if entered is None else reached[:, parents] & entered[:, parents]
        reached[:, first : 2 * first : 2] = above
        reached[:, first + 1 : 2 * first : 2] = above & splits[:, parents]
    return reached


def _destinations(trees: Trees, live: np.ndarray) -> np.ndarray:
    """(trees, 2 * 2**depth) int32: the live node or the leaf where a row at each heap slot next stops."""
    stops = np.full(trees.cuts.shape, -1, np.int32)
    stops.ravel()[live] = np.arange(len(live), dtype=np.int32)
    stops = np.hstack([stops, trees.leaves.view(np.int32) + np.int32(LEAF)])
    for level in reversed(range(trees.depth)):
        nodes = stops[:, 1 << level : 2 << level]
        nodes[:] = np.where(nodes < 0, stops[:, 2 << level : 4 << level : 2], nodes)
    return stops


def _starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def term_fields(features: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """The terms that count, from each step's normal: both (steps, terms)."""
    used, fields = weights != 0, {}
    if np.count_nonzero(used) > MANY_TERMS * len(used):
        used = np.column_stack([used, used.sum(axis=1) % 2 == 1])
        features, weights = (np.pad(array, ((0, 0), (0, 1))) for array in (features, weights))
        fields = {"estimated": 1, "pair_weights": weights[used].astype(np.int16).view(np.int32)}
    starts = np.append(0, used.sum(axis=1).cumsum())
    return fields | {"term_features": features[used], "term_weights": weights[used], "step_terms": starts}


def _walk_fields(forest: Forest) -> dict[str, Any]:
    trees, depth = forest.trees, forest.trees.depth
    splits = trees.splits()
    live = np.flatnonzero(reached_nodes(splits)[:, : 1 << depth] & splits)
    slot_mask = (1 << depth) - 1
    levels = (live >> depth) * depth + np.frexp((live & slot_mask).astype(np.float64))[1] - 1
    columns = levels if trees.columns is None else trees.columns.ravel()[live]
    keys = levels * forest.columns + columns
    if trees.columns is not None:
        order = np.argsort(keys)
        live, columns, keys = live[order], columns[order], keys[order]

    stops = _destinations(trees, live)
    links = np.zeros((3, len(live) + SPARE), np.int32)
    left, right = links[:2, : len(live)] = stops.ravel()[2 * live], stops.ravel()[2 * live + 1]
    runs = _starts(keys)
    if forest.normals is None:
        links[2, : len(live)] = np.where(np.ravel(np.asarray(trees.missing_left))[live], left, right)
        steps = _starts(levels)
        terms = {"term_features": columns[runs], "term_nodes": runs}
        terms["step_terms"] = np.append(np.searchsorted(runs, steps), len(runs))
    else:
        steps = runs
        terms = term_fields(forest.normals.features[columns[runs]], forest.normals.weights[columns[runs]])
    return terms | {
        "roots": stops[:, 1],
        "tree_steps": np.searchsorted(levels[steps], np.arange(len(trees) + 1) * depth),
        "step_nodes": np.append(steps, len(live)),
        "nodes": links.shape[1],
        "cuts": np.append(trees.cuts.ravel()[live], np.zeros(SPARE, np.float32)),
        "columns": np.append(columns, 0),
        "links": links,
    }
