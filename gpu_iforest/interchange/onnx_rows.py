"""`Forest.prepare` in ONNX operators: the same operations in the same order, so the same bits.

Rows are transposed to (features, rows), so that every operator's inner loop runs along the rows.
"""

from functools import partial

import numpy as np

from gpu_iforest.forest import Envelope, Forest, Relations, Scaling
from gpu_iforest.forest.normals import MIN_PEAK, ROW_BITS
from gpu_iforest.forest.scaling import MAX_VALUE
from gpu_iforest.interchange.graph import Graph

ZERO = np.float32(0)


def prepared(g: Graph, forest: Forest, readings: str) -> tuple[str, str, str | None]:
    """The (rows, columns) float32 that the trees test, which rows are empty, and their divisors if any."""
    values = standardised(g, forest.scaling, readings)
    empty = g.Not(g.anywhere(g.Not(g.IsNaN(values)), 1))
    if forest.relations is None or forest.normals is None:
        return values, empty, None
    values = g.Transpose(_bounded(g, values, MAX_VALUE))
    gaps = g.anywhere(g.IsNaN(values), 0, 1)
    filled = g.changed_if(gaps, values, partial(_filled, g, forest.relations))
    columns = g.MatMul(g.Transpose(_snapped(g, filled)), forest.normals.dense(forest.features).T)
    if forest.envelope is None:
        return columns, empty, None
    return columns, empty, _divisors(g, forest.envelope, forest.relations, values, filled)


def standardised(g: Graph, scaling: Scaling, readings: str) -> str:
    shifted = g.Sub(g.cast(readings, np.float64), scaling.center)
    return _flushed(g, g.cast(g.Mul(shifted, scaling.scale), np.float32))


def _flushed(g: Graph, values: str) -> str:
    return g.Where(g.Less(g.Abs(values), np.finfo(np.float32).tiny), ZERO, values)


def _bounded(g: Graph, values: str, limit: np.floating) -> str:
    """Clip does not promise to keep NaN."""
    values = g.Where(g.Greater(values, limit), limit, values)
    return g.Where(g.Less(values, -limit), -limit, values)


def _snapped(g: Graph, values: str) -> str:
    """With no operator for a float's bits, the peak's power of two is found by comparison."""
    exponents = np.arange(int(np.log2(MIN_PEAK)), int(np.log2(MAX_VALUE)) + 1)
    powers = np.ldexp(np.float32(1), exponents)[:, None]
    reached = g.GreaterOrEqual(g.highest(g.Abs(values), 0), powers)
    binade = g.highest(g.Where(reached, powers, MIN_PEAK), 0)
    magic = g.Mul(binade, np.float32(1.5 * 2 ** (24 - ROW_BITS)))
    return g.Sub(g.Add(values, magic), magic)


def _by_block(g: Graph, relations: Relations, values: str) -> str:
    """(features, rows) rearranged to (size, blocks, rows)."""
    return g.Gather(g.Pad(values, [0, 0, 1, 0]), relations.members.T)


def _by_feature(g: Graph, relations: Relations, blocks: str) -> str:
    """The reverse of `_by_block`."""
    slots = np.argsort(relations.members.T, axis=None)[-relations.features :]
    return g.Gather(g.Flatten(blocks, axis=2), slots)


def _filled(g: Graph, relations: Relations, values: str) -> str:
    """Solve one system for each block of a row that has a gap.

    Every system has the block's full size. A known reading's equation is x = 0, which changes no other.
    """
    size, blocks = relations.members.shape[1], _by_block(g, relations, values)
    flat = g.Flatten(blocks, axis=1)
    systems = g.Squeeze(g.NonZero(g.anywhere(g.IsNaN(flat), 0)), [0])
    block, readings = g.Div(systems, g.Shape(values, start=1)), g.Gather(flat, systems, axis=1)
    gaps = g.IsNaN(readings)
    known = g.cast(g.Where(gaps, ZERO, readings), np.float64)
    precision = g.Gather(relations.precision.transpose(1, 2, 0), block, axis=2)
    right = g.Gather(relations.target.T, block, axis=1)
    for member in range(size):
        right = g.Sub(right, g.Mul(g.Gather(precision, member), g.Gather(known, member)))
    matrix = g.Where(g.And(g.Unsqueeze(gaps, [1]), gaps), precision, np.eye(size)[:, :, None])
    solution = _solved(g, matrix, g.Where(gaps, right, 0.0), size)
    solution = _flushed(g, g.cast(_bounded(g, solution, np.float64(MAX_VALUE)), np.float32))
    flat = g.ScatterElements(
        flat, g.Expand(systems, g.Shape(gaps)), g.Where(gaps, solution, readings), axis=1
    )
    return _by_feature(g, relations, g.Reshape(flat, g.Shape(blocks)))


def _solved(g: Graph, matrix: str, right: str, size: int) -> str:
    """Eliminate in (size, size, systems) and (size, systems), then substitute back."""
    pivot_rows, pivot_rights = [], []
    for pivot in range(size):
        row, top = g.Gather(matrix, 0), g.part(right, 0, 1)
        pivot_rows.append(g.Unsqueeze(g.Pad(row, [pivot, 0, 0, 0]), [1]))
        pivot_rights.append(top)
        if pivot < size - 1:
            rest = g.part(row, 1, size)
            factor = g.Div(rest, g.part(row, 0, 1))
            matrix = g.Sub(g.Slice(matrix, [1, 1], [size, size]), g.Mul(g.Unsqueeze(factor, [1]), rest))
            right = g.Sub(g.part(right, 1, size), g.Mul(factor, top))
    columns, right, solution = g.Concat(*pivot_rows, axis=1), g.Concat(*pivot_rights, axis=0), []
    for pivot in reversed(range(size)):
        column = g.Gather(columns, pivot)
        solution.append(g.Div(g.part(right, pivot, pivot + 1), g.part(column, pivot, pivot + 1)))
        if pivot:
            right = g.Sub(g.part(right, 0, pivot), g.Mul(g.part(column, 0, pivot), solution[-1]))
    return g.Concat(*solution[::-1], axis=0)


def _divisors(g: Graph, envelope: Envelope, relations: Relations, values: str, filled: str) -> str:
    blocks, weights = _by_block(g, relations, filled), envelope.weights.T[..., None]
    total = g.Mul(weights[0], g.Gather(blocks, 0))
    for member in range(1, len(weights)):
        total = g.Add(total, g.Mul(weights[member], g.Gather(blocks, member)))
    along = g.Concat(values, _by_feature(g, relations, total), axis=0)
    middle, reach, low, high = (
        array.reshape(-1, 1) for array in (envelope.middle, envelope.reach, envelope.low, envelope.high)
    )
    beyond = g.Sub(g.Mul(g.Abs(g.Sub(along, middle)), reach), np.float32(0.5))
    excess = g.highest(g.Where(g.Greater(beyond, ZERO), beyond, ZERO), 0)
    stretch = g.Add(g.Mul(g.cast(excess, np.float64), envelope.weight), 1.0)
    outside = g.Or(g.Less(along, low), g.Greater(along, high))
    between = [
        g.And(g.Greater(values, start), g.Less(values, end)) for start, end in envelope.gaps[..., None]
    ]
    breached = g.anywhere(g.Concat(outside, *between, axis=0), 0)
    return g.Where(breached, g.Mul(stretch, envelope.breach), stretch)
