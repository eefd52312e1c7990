"""A model as an ONNX graph of standard operators. Import this only through `interchange.to_onnx`."""

import json
from functools import partial, reduce
from itertools import compress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gpu_iforest import __version__
from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.kinds.temporal import TemporalDetector
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Relations, Trees
from gpu_iforest.forest.columns import bounded, by_feature, flushed
from gpu_iforest.forest.forest import MAX_LEAF
from gpu_iforest.forest.temporal import Past
from gpu_iforest.interchange.graph import Graph, Tensor
from gpu_iforest.tables import Schema
from gpu_iforest.tables.cells.numbers import TRUTHS, NumberFormat
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, fold
from gpu_iforest.tables.reader import warn

OPSETS = {"": 18, "ai.onnx.ml": 3}
IR_VERSION = 8
MAX_NODES = 1 << 22  # of the trees; an ONNX file holds at most 2 GiB


def exported(detector: Detector, names: list[str] | None, schema: Schema, dtype: str) -> onnx.ModelProto:
    g, title = Graph(), f"{detector.settings.method} isolation forest"
    given = Tensor(g, "readings", dtype)
    readings = _blanked(given, schema)
    if isinstance(detector, TemporalDetector):
        walks = [partial(_results, forest) for forest in detector.temporal.forests]
        scores = detector.temporal.results(_OneRun(readings), readings, walks, "score")
    else:
        scores = _results(detector.forest, readings, "score")
    inputs = [given.described(["rows", detector.forest.features])]
    results = {"anomaly_score": scores, "is_anomaly": scores > detector.threshold}
    outputs = [g.Identity(each, result=name).described(["rows"]) for name, each in results.items()]
    model = helper.make_model(
        helper.make_graph(g.nodes, title, inputs, outputs, list(g.constants.values())),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="gpu_iforest",
        producer_version=__version__,
    )
    helper.set_model_props(model, {"features": json.dumps(names), "threshold": repr(detector.threshold)})
    return model


def _blanked(readings: Any, schema: Schema) -> Any:
    """The input, with NaN for the model's codes for missing and in rows whose sensors fail its --where."""
    number = readings.dtype.type
    for code in NumberFormat(missing=schema.missing).sentinels:
        readings = np.where(readings == number(code), np.nan, readings)
    for each in map(Condition.of, schema.where):
        if name := Names(schema.sensors).get(each.column):
            values = readings[:, [schema.sensors.index(name)]]
            cut = number(TRUTHS.get(fold(each.value), each.number))
            sides = each.met_by_readings(np.array([-np.inf, cut, np.inf], number))
            met = [test(values, cut) for test in compress((np.less, np.equal, np.greater), sides)]
            readings = np.where(reduce(np.bitwise_or, met), readings, np.nan)
        else:
            warn(f"the model leaves out rows by {each.column!r}, which is no sensor: leave them out yourself")
    return readings


class _OneRun(Past):
    def __init__(self, readings: Tensor) -> None:
        super().__init__(readings.graph.Range(0, readings.graph.Shape(readings)[0], 1, dtype=np.int64))

    def earlier(self, values: Tensor, lag: int, otherwise: Any) -> Any:
        padded = values.graph.Pad(values, [lag, 0], values.dtype.type(otherwise), [-1])
        return values.graph.Slice(padded, [0], [-lag], [-1])


def _results(forest: Forest, readings: Tensor, output: str) -> Any:
    g = readings.graph

    def fill(relations: Relations, rows: Any) -> Any:
        return g.changed_if(np.isnan(rows).any((0, 1)), rows, partial(_filled, relations))

    values, divisors = forest.prepare(readings, fill)
    columns: Any = values if forest.normals is None else values @ forest.normals.dense(forest.features).T
    return forest.results(_leaf_sums(forest.trees, columns), divisors, output)


def _filled(relations: Relations, rows: Any) -> Any:
    """`Relations.filled`, with one system for each block of a row that has a gap.

    Every system has the block's full size. A known reading's equation is x = 0, which changes no other.
    """
    g, size = rows.graph, relations.members.shape[1]
    blocks = g.Transpose(relations.by_block(rows), perm=[1, 0, 2])
    flat = g.Flatten(blocks, axis=1)
    systems = g.NonZero(np.isnan(flat).any(0), dtype=np.int64)[0]
    block, readings = systems / g.Shape(rows, end=1, dtype=np.int64), flat[:, systems]
    gaps, precision = np.isnan(readings), g.Gather(relations.precision.transpose(1, 2, 0), block, axis=2)
    known, right = np.where(gaps, 0, readings).astype(np.float64), g.Gather(relations.target.T, block, axis=1)
    for member in range(size):
        right -= precision[member] * known[member]
    matrix = np.where(gaps[:, None] & gaps, precision, np.eye(size)[:, :, None])
    found = np.where(gaps, _solved(matrix, np.where(gaps, right, 0), size), readings)
    flat = g.ScatterElements(flat, g.Expand(systems, g.Shape(gaps)), found, axis=1)
    return by_feature(relations.members.T, g.Reshape(flat, g.Shape(blocks))).T


def _solved(matrix: Any, right: Any, size: int) -> Any:
    """As the solver of `Relations`, with bounded float32 results. A graph can't work in place."""
    g, rows, rights = matrix.graph, [matrix[0]], [right[:1]]
    for pivot in range(1, size):
        top = rows[-1][pivot:]
        factor = top / rows[-1][pivot - 1 : pivot]
        matrix = g.Slice(matrix, [1, 1], [size, size]) - factor[:, None] * top
        right = right[1:] - factor * rights[-1]
        rows.append(g.Pad(matrix[0], [pivot, 0, 0, 0]))
        rights.append(right[:1])
    upper, right, solution = np.concatenate(rows), np.concatenate(rights), [right / matrix[0]]
    for pivot in range(size - 1, 0, -1):
        right = right[:pivot] - upper[pivot : pivot * size : size] * solution[0]
        solution.insert(0, right[-1:] / rows[pivot - 1][pivot - 1 : pivot])
    return flushed(bounded(np.concatenate(solution)).astype(np.float32))


def _leaf_sums(trees: Trees, columns: Tensor) -> Any:
    """(rows,) float64. The operator adds in float32, so a leaf is split into digits whose sums are exact."""
    branches = _branches(trees)
    reached = branches[:, : 1 << trees.depth].repeat(2, axis=1)
    reached[:, :2] = False, True  # Slot 0 is unused, and the root has no parent.
    tree, node = np.nonzero(reached)
    if len(node) > MAX_NODES:
        raise InputError(
            f"the trees have {len(node):,} nodes, and the limit for ONNX is {MAX_NODES:,}: "
            "lower max_samples or n_estimators"
        )
    numbers, level = np.cumsum(reached, axis=1, dtype=np.int32) - 1, np.frexp(node)[1] - 1
    branch = branches[tree, node]
    inner, leaf = np.where(branch, node, 0), ~branch
    missing_left = branch if trees.missing_left is None else trees.missing_left[tree, inner] & branch

    bits = 24 - len(trees).bit_length()
    shifts = np.arange(0, MAX_LEAF.bit_length(), bits)
    values = trees.leaves[tree[leaf], (node << (trees.depth - level))[leaf] - (1 << trees.depth)]
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": numbers[tree, node],
        "nodes_modes": np.where(branch, "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": trees.node_columns()[tree, inner] * branch,
        "nodes_values": np.where(branch, trees.cuts[tree, inner], 0),
        "nodes_truenodeids": numbers[tree, 2 * inner] * branch,
        "nodes_falsenodeids": numbers[tree, 2 * inner + 1] * branch,
        "nodes_missing_value_tracks_true": missing_left.astype(int),
        "target_treeids": np.repeat(tree[leaf], len(shifts)),
        "target_nodeids": np.repeat(numbers[tree, node][leaf], len(shifts)),
        "target_ids": np.tile(np.arange(len(shifts)), len(values)),
        "target_weights": ((values[:, None] >> shifts) % (1 << bits)).ravel().astype(float),
    }
    listed = {name: array.tolist() for name, array in attributes.items()}
    digits = columns.graph.TreeEnsembleRegressor(
        columns, domain="ai.onnx.ml", n_targets=len(shifts), **listed
    )
    return (digits * np.ldexp(1.0, shifts)).sum(axis=1)


def _branches(trees: Trees) -> np.ndarray:
    """(trees, 2 * 2**depth) bool: the nodes that split or lead to a split. Their children are not padding."""
    branches = np.pad(trees.splits(), ((0, 0), (0, 1 << trees.depth)))
    for first in reversed(1 << np.arange(trees.depth)):
        branches[:, first : 2 * first] |= branches[:, 2 * first : 4 * first].reshape(-1, first, 2).any(axis=2)
    return branches
