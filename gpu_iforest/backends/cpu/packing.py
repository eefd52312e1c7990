"""Models as the kernels read them: C structures of flat arrays."""

import struct
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy import float32, float64, int32, int64

from gpu_iforest.forest import LEAF_ONE, Forest, Normals, Trees
from gpu_iforest.forest.atoms import Atoms
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.networks import Networks
from gpu_iforest.forest.temporal import TemporalForest

LEAF = 1 << 30  # a link to a leaf is this plus its value, so it sorts after every node
SPARE = 32  # entries before the first node and after the last, so that a table can start or end anywhere
MANY_TERMS = 30  # in the mean normal; with more, estimating a projection repays checking the estimate
BLOCK = 4  # a map's products summed at once: enough to keep the multipliers busy, and few enough not to spill
CACHE_LINE = 64
_HEAPS = {"cuts": float32, "heaps": int32, "slots": int}


class Packed:
    """A C structure at `address`, whose fields take 8 bytes each. Kernels read them as attributes.

    FIELDS gives each one's kind: int or float for a number, a NumPy type for an array's address, or a
    subclass for the address of one of those. A field that is not given is 0.
    """

    FIELDS: ClassVar[dict[str, Any]]
    row_work: int  # roughly what scoring a row takes, in nodes met

    def __init__(self, **given: Any) -> None:
        self.given, words = given, []  # which keeps the arrays alive
        for name, kind in self.FIELDS.items():
            value = given.get(name, 0)
            if isinstance(value, np.ndarray):
                given[name] = array = np.ascontiguousarray(value, kind)
                value = array.ctypes.data
            words.append(struct.pack("d" if kind is float else "q", getattr(value, "address", value)))
        self.words = np.frombuffer(b"".join(words), int64)
        self.address = self.words.ctypes.data

    if TYPE_CHECKING:

        def __getattr__(self, field: str) -> Any: ...


class PackedForest(Packed):
    """Only the nodes that split, numbered by tree, level and column, so a walk only meets rising numbers.

    A step is the nodes that one vector of values serves: in an axis-parallel forest a whole level,
    and in an oblique forest those of a level that share a normal. Step s has the nodes from
    step_nodes[s] to step_nodes[s + 1], and likewise terms; a tree has steps likewise.
    """

    FIELDS: ClassVar = {
        "features": int,
        "center": float64,
        "scale": float64,
        "trees": int,
        "unit": float,  # the total of leaves that makes a mean path of 1
        "normaliser": float,
        "roots": int32,
        "tree_steps": int32,
        "step_nodes": int32,
        "step_terms": int64,
        "term_features": int32,
        "term_weights": float32,  # oblique: the normal's weight for the term's feature
        "pair_weights": int32,  # for `estimates`, whose terms come in pairs: their weights, as two int16
        "term_nodes": int32,  # axis-parallel: the first node that tests the term's feature
        "nodes": int,  # with the spare ones
        "cuts": float32,
        "columns": int32,  # axis-parallel
        "links": int32,  # (3, nodes): where to go for a value at most the cut, above it, or NaN
        "blocks": int,  # from here on, as in Relations and Envelope
        "size": int,
        "members": int32,  # padding points at a feature after the last, which is always 0.0
        "precision": float64,
        "target": float64,
        "voids": int,  # of a feature; 0 with no envelope
        **dict.fromkeys(["weights", "middle", "reach", "low", "high", "void"], float32),
        "weight": float,
        "breach": float,
    }

    def __init__(self, forest: Forest) -> None:
        fields = forest.scaling.contents() | _walk_fields(forest)
        if forest.relations is not None:
            members = forest.relations.members
            fields |= forest.relations.contents() | dict(zip(("blocks", "size"), members.shape, strict=True))
            fields["members"] = np.where(members < 0, forest.features, members)
        if forest.envelope is not None:
            fields |= {"voids": len(forest.envelope.gaps), **forest.envelope.contents()}
        trees = len(forest.trees)
        super().__init__(
            features=forest.features,
            trees=trees,
            unit=trees * LEAF_ONE,
            normaliser=forest.normaliser,
            **fields,
        )
        self.row_work = trees * forest.trees.depth + 8 * forest.features + len(fields["term_features"]) // 8


def packed(forest: Forest) -> PackedForest:
    return forest.cached("cpu", PackedForest)


def _destinations(trees: Trees, live: np.ndarray) -> np.ndarray:
    """(2 * 2**depth, trees) int32: the live node or the leaf where a row at each heap slot next stops."""
    numbers = np.full(trees.cuts.shape, -1, int32)
    numbers.ravel()[live] = np.arange(len(live), dtype=int32)
    # With the trees side by side, a level is one stretch of memory.
    stops = np.concatenate(
        [numbers.T, trees.leaves.view(int32).T + LEAF], out=np.empty((2 * len(numbers.T), len(trees)), int32)
    )
    for level in reversed(range(trees.depth)):
        nodes = stops[1 << level : 2 << level]
        nodes[:] = np.where(nodes < 0, stops[2 << level : 4 << level : 2], nodes)
    return stops


def _starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts."""
    return np.flatnonzero(keys != np.concatenate([[-1], keys[:-1]]))


def _term_fields(features: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """The terms that count, from each step's normal: both (steps, terms)."""
    used, fields = weights != 0, {}
    if np.count_nonzero(used) > MANY_TERMS * len(used):
        used = np.column_stack([used, used.sum(axis=1) % 2 == 1])
        features, weights = (np.pad(array, ((0, 0), (0, 1))) for array in (features, weights))
        fields = {"pair_weights": weights[used].astype(np.int16).view(np.int32)}
    starts = np.append(0, used.sum(axis=1).cumsum())
    return fields | {"term_features": features[used], "term_weights": weights[used], "step_terms": starts}


def _with_spares(lines: int, nodes: int, dtype: Any) -> np.ndarray:
    return np.zeros(SPARE + lines * (nodes + SPARE), dtype)[SPARE:].reshape(lines, -1)


def _walk_fields(forest: Forest) -> dict[str, Any]:
    trees, depth = forest.trees, forest.trees.depth
    splits, slot_mask = trees.splits(), (1 << depth) - 1
    splits[:, 0] = False
    live = np.flatnonzero(splits)
    slot_levels = np.repeat(np.arange(depth), 1 << np.arange(depth))
    levels = (live >> depth) * depth + slot_levels.take((live & slot_mask) - 1)
    columns = levels if trees.columns is None else trees.columns.ravel()[live]
    keys = levels * forest.columns + columns
    if trees.columns is not None:
        order = np.argsort(keys)
        live, columns, keys = live[order], columns[order], keys[order]

    stops = _destinations(trees, live)
    links, cuts = _with_spares(3, len(live), int32), _with_spares(1, len(live), float32)
    cuts[0, : len(live)] = trees.cuts.ravel()[live]
    children = 2 * len(trees) * (live & slot_mask) + (live >> depth)
    left, right = links[:2, : len(live)] = stops.take(children), stops.take(children + len(trees))
    runs = _starts(keys)
    if forest.normals is None:
        links[2, : len(live)] = np.where(np.ravel(np.asarray(trees.missing_left))[live], left, right)
        steps = _starts(levels)
        terms = {"term_features": columns[runs], "term_nodes": runs, "columns": np.append(columns, 0)}
        terms["step_terms"] = np.append(np.searchsorted(runs, steps), len(runs))
    else:
        steps = runs
        normals = forest.normals.features, forest.normals.weights
        terms = _term_fields(*(each.take(columns[runs], axis=0) for each in normals))
    return terms | {
        "roots": stops[1],
        "tree_steps": np.searchsorted(levels[steps], np.arange(len(trees) + 1) * depth),
        "step_nodes": np.append(steps, len(live)),
        "nodes": links.shape[1],
        "cuts": cuts,
        "links": links,
    }


class PackedSeries(Packed):
    """A `TemporalForest`, with the fields of its `Forecast`, `UsedTerms`, `Charts` and `Pooling`."""

    FIELDS: ClassVar = {
        **dict.fromkeys(["level", "surprise", "movement"], PackedForest),
        **dict.fromkeys(["blocks", "size", "terms"], int),  # the shape of the used terms
        **dict.fromkeys(["members", "places"], int32),
        **dict.fromkeys(["trusted", "weights", "doubts", "offset", "reach"], float32),
        **dict.fromkeys(["scatter", "middle", "chart_reach"], float32),
        **dict.fromkeys(["usual", "unit", "limits"], float64),
    }

    def __init__(self, forest: TemporalForest) -> None:
        used, charts, walks = forest.forecast.used, forest.charts, list(map(packed, forest.forests))
        fields = charts.contents() | forest.forecast.contents() | used._asdict() | forest.pooling.contents()
        fields |= zip(self.FIELDS, (*walks, *used.places.shape), strict=False)
        super().__init__(**fields, chart_reach=charts.reach)
        self.row_work = sum(walk.row_work for walk in walks) + used.places.size


class PackedNodewise(Packed):
    """`normals` are dense, and each is `width` floats, which is whole cache lines."""

    FIELDS: ClassVar = {"forest": PackedForest, **_HEAPS, "normals": float32, "width": int}

    def __init__(self, forest: Forest, normals: Normals) -> None:
        width = forest.features + -forest.features % (CACHE_LINE // 4)
        room = np.empty(len(normals) * width + CACHE_LINE // 4, float32)
        dense = room[-room.ctypes.data % CACHE_LINE // 4 :][: len(normals) * width]
        dense[:] = normals.dense(width).ravel()
        super().__init__(forest=packed(forest), normals=dense, width=width, **_heaps(forest.trees, width))
        self.row_work = packed(forest).row_work


class PackedMap(Packed):
    """A forest over a column map. `blocks` are the map's weights, as `_blocks` lays them out."""

    FIELDS: ClassVar = {
        "forest": PackedForest,
        "inputs": int,
        **dict.fromkeys(["center", "scale", "blocks"], float64),
        "usual_sizes": float64,  # atoms: infinite for a term that is left out
        "length": int,  # of a window
        "layers": int,  # from here on, networks
        "units": int64,
        **_HEAPS,
    }

    def __init__(self, forest: Forest, column_map: ColumnMap) -> None:
        fields: dict[str, Any] = {"length": column_map.history + 1}
        if isinstance(column_map, Atoms):
            fields["blocks"] = _blocks(*column_map.terms[0], *column_map.terms[1])
            fields["usual_sizes"] = np.where(column_map.alpha == np.r_[0, 1], np.inf, column_map.usual_sizes)
        elif isinstance(column_map, Networks):
            layers = column_map.layers
            fields["blocks"] = np.hstack(
                [_blocks(layer.weights, layer.gain, layer.offset) for layer in layers]
            )
            fields["units"] = np.array([layer.gain.shape[1] for layer in layers])
            fields |= {"layers": len(layers), **_heaps(forest.trees)}
        if isinstance(column_map, Atoms | Networks):
            fields |= column_map.scaling.contents()
        super().__init__(forest=packed(forest), inputs=column_map.features, **fields)
        self.row_work = packed(forest).row_work + np.size(fields.get("blocks", ())) // 4


def _heaps(trees: Trees, step: int = 1) -> dict:
    """For walks that follow the padded trees. A heap is `step` x each node's column, and then the leaves."""
    heaps = np.hstack([trees.node_columns() * step, trees.leaves])
    return {"cuts": trees.cuts, "heaps": heaps, "slots": 1 << trees.depth}


def _blocks(*parts: np.ndarray) -> np.ndarray:
    """(..., units, terms) arrays side by side, as (..., blocks x terms x BLOCK), padded with units of 0."""
    table = np.concatenate(parts, axis=-1, dtype=float64)
    *leading, units, terms = table.shape
    table = np.pad(table, [*[(0, 0)] * len(leading), (0, -units % BLOCK), (0, 0)])
    return table.reshape(*leading, -1, BLOCK, terms).swapaxes(-1, -2).reshape(*leading, -1)
