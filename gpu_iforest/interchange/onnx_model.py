"""A model as an ONNX graph of standard operators. Import this only through `interchange.to_onnx`."""

import json
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from gpu_iforest import __version__
from gpu_iforest.detectors import Detector
from gpu_iforest.detectors.kinds.temporal import TemporalDetector
from gpu_iforest.errors import InputError
from gpu_iforest.forest import LEAF_ONE, Forest, Trees
from gpu_iforest.forest.score import EXP_SERIES, LN2
from gpu_iforest.forest.temporal import TemporalForest
from gpu_iforest.forest.trees import MAX_LEAF
from gpu_iforest.interchange.graph import Graph, element_type
from gpu_iforest.interchange.onnx_past import GraphPast, Tensor
from gpu_iforest.interchange.onnx_rows import prepared, standardised
from gpu_iforest.tables import Schema
from gpu_iforest.tables.cells.numbers import TRUTHS, NumberFormat
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, fold

OPSETS = {"": 18, "ai.onnx.ml": 3}
IR_VERSION = 8
MAX_NODES = 1 << 22  # of the trees; an ONNX file holds at most 2 GiB


def exported(detector: Detector, names: list[str] | None, schema: Schema, dtype: str) -> onnx.ModelProto:
    g, forest = Graph(), detector.forest
    readings = _blanked(g, schema, np.dtype(dtype).type)
    paths, empty = _paths(g, forest, readings)
    if isinstance(detector, TemporalDetector):
        exponent = _pooled(g, detector.temporal, readings, g.Where(empty, np.nan, paths))
    else:
        exponent = g.Div(paths, forest.normaliser)
    scores = g.Where(empty, np.nan, _half_power(g, exponent), result="anomaly_score")
    alerts = g.Greater(scores, detector.threshold, result="is_anomaly")

    described = helper.make_tensor_value_info
    inputs = [described("readings", element_type(dtype), ["rows", forest.features])]
    outputs = [
        described(scores, element_type(np.float64), ["rows"]),
        described(alerts, element_type(bool), ["rows"]),
    ]
    model = helper.make_model(
        helper.make_graph(
            g.nodes, f"{detector.settings.method} isolation forest", inputs, outputs, g.constants
        ),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="gpu_iforest",
        producer_version=__version__,
    )
    helper.set_model_props(model, {"features": json.dumps(names), "threshold": repr(detector.threshold)})
    return model


def _blanked(g: Graph, schema: Schema, number: type[np.floating]) -> str:
    """The input, with NaN for the model's codes for missing and in rows whose sensors fail its --where."""
    readings, gap = "readings", number("nan")
    for code in NumberFormat(missing=schema.missing).sentinels:
        readings = g.Where(g.Equal(readings, number(code)), gap, readings)
    for each in map(Condition.of, schema.where):
        if name := Names(schema.sensors).get(each.column):
            values, cut = (
                g.Gather(readings, [schema.sensors.index(name)], axis=1),
                number(TRUTHS.get(fold(each.value), each.number)),
            )
            tests = zip((g.Less, g.Equal, g.Greater), (-np.inf, cut, np.inf), strict=True)
            met = [
                test(values, cut)
                for test, reading in tests
                if each.met_by_readings(np.array([reading], number))
            ]
            readings = g.Where(reduce(g.Or, met), readings, gap)
    return readings


def _paths(g: Graph, forest: Forest, readings: str) -> tuple[str, str]:
    """Each row's mean path, and whether it is empty."""
    columns, empty, divisors = prepared(g, forest, readings)
    paths = g.Div(_leaf_sums(g, forest.trees, columns), float(len(forest.trees) * LEAF_ONE))
    return paths if divisors is None else g.Div(paths, divisors), empty


def _pooled(g: Graph, forest: TemporalForest, readings: str, level: str) -> str:
    """`Pooling.paths` for consecutive rows, given the level forest's."""
    past, signs = GraphPast(g, readings), [level]
    values = Tensor(g, g.Transpose(standardised(g, forest.level.scaling, readings)), np.float32)
    views = forest.forecast.views(past, values)
    for each, view in zip(forest.forests[1:], views, strict=True):
        paths, empty = _paths(g, each, g.Transpose(view.name))
        signs.append(g.Where(empty, np.nan, paths))
    every = [Tensor(g, sign, np.float64) for sign in signs] + forest.charts.signs(past, *views)
    return forest.pooling.paths(past, every).name


def _half_power(g: Graph, exponent: str) -> str:
    """`forest.score.half_power`. Pow rounds differently, which would move rows tied at the threshold."""
    whole = g.Round(exponent)
    x = g.Mul(g.Sub(whole, exponent), LN2)
    total = g.Add(g.Mul(x, EXP_SERIES[0]), EXP_SERIES[1])
    for coefficient in EXP_SERIES[2:]:
        total = g.Add(g.Mul(total, x), coefficient)
    powers = np.ldexp(1.0, -np.arange(MAX_LEAF // LEAF_ONE + 2))
    return g.Mul(total, g.Gather(powers, g.cast(whole, np.int64)))


def _leaf_sums(g: Graph, trees: Trees, columns: str) -> str:
    """(rows,) float64. The operator adds in float32, so a leaf is split into digits whose sums are exact."""
    reached, branches = _live_nodes(trees)
    tree, node = np.nonzero(reached)
    if len(node) > MAX_NODES:
        raise InputError(
            f"the trees have {len(node):,} nodes, and the limit for ONNX is {MAX_NODES:,}: "
            "lower max_samples or n_estimators"
        )
    numbers, level = np.cumsum(reached, axis=1, dtype=np.int32) - 1, np.frexp(node)[1] - 1
    branch = branches[tree, node]
    inner, leaf = np.where(branch, node, 0), ~branch
    tested = tree * trees.depth + level if trees.columns is None else trees.columns[tree, inner]
    missing_left = branch if trees.missing_left is None else trees.missing_left[tree, inner] & branch

    bits = 24 - len(trees).bit_length()
    shifts = np.arange(0, MAX_LEAF.bit_length(), bits)
    values = trees.leaves[tree[leaf], (node << (trees.depth - level))[leaf] - (1 << trees.depth)]
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": numbers[tree, node],
        "nodes_modes": np.where(branch, "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": tested * branch,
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
    digits = g.TreeEnsembleRegressor(columns, domain="ai.onnx.ml", n_targets=len(shifts), **listed)
    return g.ReduceSum(g.Mul(g.cast(digits, np.float64), np.ldexp(1.0, shifts)), [1], keepdims=0)


def _live_nodes(trees: Trees) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that are not padding, and those that lead to a split: both (trees, 2 * 2**depth) bool."""
    branches = np.pad(trees.splits(), ((0, 0), (0, 1 << trees.depth)))
    levels = [1 << level for level in range(trees.depth)]
    for first in reversed(levels):
        branches[:, first : 2 * first] |= branches[:, 2 * first : 4 * first : 2]
    reached = np.zeros_like(branches)
    reached[:, 1] = True
    for first in levels:
        parents = reached[:, first : 2 * first] & branches[:, first : 2 * first]
        reached[:, 2 * first : 4 * first] = parents.repeat(2, axis=1)
    return reached, branches
