"""The forests over a column map on a GPU."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, Gather, forest_engine
from gpu_iforest.backends.cuda.plans import Plan
from gpu_iforest.backends.numpy import MappedScorer as Oracle
from gpu_iforest.backends.proof import ORDINARY_ROWS, probe_rows, prove
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.forest.atoms import GRID, Atoms
from gpu_iforest.forest.atoms import LIMIT as CURVE_LIMIT
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.networks import LIMIT as INPUT_LIMIT
from gpu_iforest.forest.networks import ONE, Networks
from gpu_iforest.forest.windows import LARGEST, PRESENT, Windows

FEED_ROWS = 128
THREADS, LEAST_TILE = 256, 1024  # a thread block's rows must outnumber the history that it rereads
SCRATCH_CELLS = 8  # a reading: two sums of two numbers, for it and for at most one row of history


def map_engine(forest: Forest, column_map: ColumnMap) -> Engine:
    """A map and its forest on the current device, which have proved themselves."""
    sensors, starts = column_map.features, None
    if isinstance(column_map, Windows):
        engine: Engine = Windowed(forest, column_map)
        # A short run, then one with a whole window before its gaps and extremes.
        rows = probe_rows(sensors, Scaling(forest.scaling.center[:sensors], forest.scaling.scale[:sensors]))
        rows, starts = (
            np.vstack([np.resize(rows[:ORDINARY_ROWS], (column_map.history, sensors)), rows]),
            np.array([2]),
        )
    else:
        assert isinstance(column_map, Atoms | Networks)
        engine = (
            _curves(forest, column_map) if isinstance(column_map, Atoms) else _networks(forest, column_map)
        )
        rows = probe_rows(sensors, column_map.scaling)
    oracle = partial(Oracle(forest, column_map), output="score", starts=starts)
    prove(engine.name, partial(engine, output="score", starts=starts), oracle, rows)
    return engine


def _curves(forest: Forest, atoms: Atoms) -> Engine:
    """One matmul gives the atoms' products with the curves and their slopes."""
    (values, value_factors), (slopes, slope_factors) = atoms.terms
    # A product with a curve's slopes is one with its values, which these whole numbers weigh.
    by_parts = -np.diff(np.pad(slopes, ((0, 0), (1, 1))))
    feed = Feed(forest, atoms.scaling, np.vstack([values, by_parts]), LIMIT=CURVE_LIMIT, GRID=GRID, BRIDGED=1)
    defines = {"ATOMS": len(values), "USED": f"{atoms.alpha != 0:d}, {atoms.alpha != 1:d}"}
    factors = np.concatenate([value_factors, slope_factors, atoms.usual_sizes], axis=None)
    return Multiplied(forest, feed, Gather(forest), "mix", defines, factors)


def _networks(forest: Forest, networks: Networks) -> Engine:
    """The matmul is the first layer of every network."""
    count, (first, *later) = len(networks), networks.layers
    matrix = first.weights.reshape(-1, networks.features)
    feed = Feed(forest, networks.scaling, matrix, LIMIT=INPUT_LIMIT, GRID=ONE, BRIDGED=0)
    spare = np.zeros((count, 1), np.int32)  # so that networks of one layer have something to upload
    weights = np.hstack([*(layer.weights.reshape(count, -1) for layer in later), spare])
    scales = np.hstack([np.dstack([layer.gain, layer.offset]) for layer in networks.layers])
    units = [layer.weights.shape[1] for layer in networks.layers]
    defines = {
        "NETWORKS": count,
        "FIRST": units[0],
        "LATER": "".join(f", {each}" for each in units[1:]),
        "WIDEST": max(units),
        "SUM": "int" if max(units) * 128 * ONE < 2**31 else "long long",
        "ONE": ONE,
        "WEIGHTS": weights.shape[1],
        "UNITS": sum(units),
    }
    walk = Gather(forest, distance_unit=int(2 * ONE))
    return Multiplied(forest, feed, walk, "layers", defines, weights.ravel(), scales.ravel())


class Feed(Engine):
    """The kernel that makes whole numbers of the readings, and the matrix that they are multiplied by."""

    def __init__(self, forest: Forest, scaling: Scaling, matrix: np.ndarray, **defines: object) -> None:
        plan = Plan("feed", FEED_ROWS, FEED_ROWS, 0, {"INPUTS": matrix.shape[1], **defines})
        uploads = np.stack([scaling.center, scaling.scale]), np.ascontiguousarray(matrix, np.float64)
        super().__init__(forest, plan, list(map(cupy.asarray, uploads)))

    def products(self, rows: Any) -> tuple[Any, Any]:
        """The (columns, rows) products, which are exact in any order, and the (2, rows) sizes."""
        scaling, matrix = self.tensors
        sizes, values = cupy.empty((2, len(rows)), np.float64), cupy.empty(rows.shape[::-1], np.float64)
        self.launch(rows, scaling, sizes, values)
        return matrix @ values, sizes


class Multiplied(Engine):
    """Four launches: the feed, its matmul, a kernel that makes columns of the products, and the walk."""

    workers = 2

    def __init__(
        self, forest: Forest, feed: Feed, walk: Gather, kernel: str, defines: Mapping, *uploads: np.ndarray
    ) -> None:
        super().__init__(forest, Plan(kernel, 256, 32, 0, defines), list(map(cupy.asarray, uploads)))
        self.feed, self.walk, self.columns = feed, walk, forest.features
        self.name = f"the map of the rows (the kernel feed, a matmul, {kernel} or gather_walk)"
        self.cells_a_row = sum(feed.tensors[1].shape) + self.columns

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        products, sizes = self.feed.products(rows)
        table, divisors = cupy.empty((self.columns, len(rows)), np.float32), cupy.empty(len(rows), np.float64)
        self.launch(products.T, *self.tensors, sizes, table, divisors)
        self.walk.finish(table.T, divisors, output, results)


class Windowed(Engine):
    """One launch for the columns, and then the forest's own walk."""

    name = "the map of the rows (the kernel windows)"

    def __init__(self, forest: Forest, windows: Windows) -> None:
        self.tile = max(LEAST_TILE, windows.length)
        shape = {"TILE": self.tile, "SENSORS": windows.sensors, "LENGTH": windows.length}
        plan = Plan("windows", THREADS, THREADS, 0, shape | {"LARGEST": LARGEST, "PRESENT": PRESENT})
        super().__init__(forest, plan, None)
        self.walk = forest_engine(forest)
        self.workers, self.history, self.columns = self.walk.workers, windows.history, windows.columns
        self.cells_a_row = windows.columns + SCRATCH_CELLS * windows.sensors + self.walk.cells_a_row

    def blocks(self, rows: Any) -> int:
        return -(-len(rows) // self.tile) * rows.shape[1]

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        scratch = cupy.empty((self.blocks(rows), 2, self.tile + self.history, 2), np.float64)
        columns = cupy.empty((self.columns, len(rows)), np.float64)
        self.launch(rows, *self.runs(starts), scratch, columns)
        self.walk.write(columns.T[len(rows) - len(results) :], output, results)
