"""What the mapped forests share on a GPU: their scorer, and the engine of those whose map is a matmul."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda import CudaScorer
from gpu_iforest.backends.cuda.engines import Engine, Gather
from gpu_iforest.backends.cuda.plans import Plan
from gpu_iforest.backends.mapped import NumpyMappedScorer as Oracle
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.forest.maps import ColumnMap

FEED_ROWS = 128


class CudaMappedScorer(CudaScorer):
    engine_for: Callable[[Forest, Any], Engine]

    def __init__(self, forest: Forest, column_map: ColumnMap) -> None:
        super().__init__(forest)
        self.column_map = column_map

    def probe(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The self-check's rows, and where their past is cut."""
        return probe_rows(self.column_map.features, getattr(self.column_map, "scaling", None)), None

    def _built(self, device: int, per_tree: bool) -> Engine:
        engine, (rows, starts) = self.engine_for(self.forest, self.column_map), self.probe()
        oracle = partial(Oracle(self.forest, self.column_map), output="score", threads=1, starts=starts)
        prove(engine.name, partial(engine, output="score", starts=starts), oracle, rows)
        return engine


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
