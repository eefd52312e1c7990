"""A forest on one device. An engine's methods run with that device current, on its current stream."""

from functools import cache, partial
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.memory import offer_to_streams, shrinking
from gpu_iforest.backends.cuda.packing import pack_model
from gpu_iforest.backends.cuda.plans import OPTIONS, PREPARE, Plan, Walk, fused_walk, gather_walk, source
from gpu_iforest.backends.devices import current_gpu
from gpu_iforest.backends.numpy import ForestScorer as Oracle
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.forest import Forest
from gpu_iforest.pieces import overlapping

CHUNK_CELLS = 1 << 26  # keeps a chunk's temporaries under a gigabyte
OUTPUTS = ("path", "score", "trees")  # as gather_walk.cu numbers them


class Kernel:
    """A kernel on the current device, and whether it has given the oracle's results there."""

    def __init__(self, name: str, preamble: str, shared_bytes: int) -> None:
        self.raw, self.proved = cupy.RawKernel(source(name, preamble), name, OPTIONS), False
        self.raw.max_dynamic_shared_size_bytes = shared_bytes
        self.one_run = cupy.asarray(np.zeros(1, np.int32))


@cache
def _kernel(device: int, name: str, preamble: str, shared_bytes: int) -> Kernel:
    return Kernel(name, preamble, shared_bytes)


class Engine:
    """A compiled kernel and the model that it reads."""

    name: str  # for messages
    workers: int  # how many host threads are worth feeding it from
    history = 0  # the rows before its own that a result depends on
    cells_a_row = 1  # of the temporaries that `write` needs

    def __init__(self, forest: Forest, plan: Plan, tensors: Any) -> None:
        self.plan, self.trees, self.tensors = plan, len(forest.trees), tensors
        self.kernel = _kernel(
            cupy.cuda.runtime.getDevice(), plan.name, plan.preamble(forest), plan.shared_bytes
        )
        self.model = cupy.asarray(pack_model(forest))
        offer_to_streams(self, self.model, tensors)

    def __call__(self, rows: Any, output: str, starts: np.ndarray | None = None) -> Any:
        """Float64 results on the device, for at least one row there. `starts` cut the rows' `history`."""
        results = cupy.empty(self.shape(len(rows), output), np.float64)

        def in_chunks(step: int) -> None:
            for start in range(0, len(rows), step):
                chunk, within = overlapping(start, step, self.history, starts)
                self.write(rows[chunk], output, results[start : start + step], within)

        step = max(PREPARE.rows, 4 * self.history, CHUNK_CELLS // self.cells_a_row)
        shrinking(in_chunks, min(len(rows), step))
        return results

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        """Score one chunk. `results` are for its last rows, and any before those are their history."""
        raise NotImplementedError

    def runs(self, starts: np.ndarray | None) -> tuple[Any, np.int32]:
        """Where each run starts, and how many there are, as the kernels' `rows_into_run` takes them."""
        if starts is None or not len(starts):
            return self.kernel.one_run, np.int32(1)
        return cupy.asarray(np.append(0, starts).astype(np.int32)), np.int32(len(starts) + 1)

    def prove(self, forest: Forest, output: str) -> None:
        """Raise WrongCardError unless this device gives the oracle's results for the engine's forest."""
        ours, oracle = (partial(scorer, output=output) for scorer in (self, Oracle(forest)))
        prove(self.name, ours, oracle, probe_rows(forest.features, forest.scaling))

    def shape(self, rows: int, output: str) -> tuple[int, ...]:
        return (rows, self.trees) if output == "trees" else (rows,)

    def blocks(self, rows: Any) -> int:
        return -(-len(rows) // self.plan.rows)

    def launch(self, rows: Any, *arguments: Any) -> None:
        """CuPy checks no argument against the kernel, so each scalar has its exact C type."""
        layout = (*map(np.int64, (len(rows), *rows.strides)), np.int32(rows.dtype == np.float64))
        grid, block = (self.blocks(rows),), (self.plan.threads,)
        self.kernel.raw(
            grid, block, (rows, *layout, self.model, *arguments), shared_mem=self.plan.shared_bytes
        )


class Fused(Engine):
    """One launch from readings to scores or mean paths."""

    workers = 12

    def __init__(self, forest: Forest, walk: Walk) -> None:
        super().__init__(forest, walk.plan, cupy.asarray(walk.pack()))
        self.name, self.passed = f"the kernel {walk.plan.name}", walk.passed

    def prove(self, forest: Forest, output: str) -> None:
        if not self.kernel.proved:
            super().prove(forest, output)
            self.kernel.proved = True

    def __call__(self, rows: Any, output: str, starts: np.ndarray | None = None) -> Any:
        results = cupy.empty(len(rows), np.float64)
        self.write(rows, output, results)
        return results

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        self.launch(
            rows, self.tensors, np.int32(self.trees), np.int32(output == "score"), results, *self.passed
        )


class Gather(Engine):
    """The walk that ends every engine but `Fused`, over a table that earlier launches left in memory."""

    def __init__(self, forest: Forest, distance_unit: int = 0) -> None:
        walk = gather_walk(forest, distance_unit)
        super().__init__(forest, walk.plan, cupy.asarray(walk.pack()))

    def finish(self, table: Any, divisors: Any, output: str, results: Any) -> None:
        kind = np.int32(OUTPUTS.index(output))
        self.launch(table[: len(results)], self.tensors, np.int32(self.trees), kind, divisors, results)


class Unfused(Engine):
    """A kernel prepares the rows, a matmul projects them if each node has a normal, and a kernel walks.

    The matmul is float64, since CuPy lets cuBLAS round the operands of a float32 product to fewer bits.
    """

    workers = 2

    def __init__(self, forest: Forest) -> None:
        self.name, self.cells_a_row, matrix = "the kernel prepare or gather_walk", forest.features, None
        if forest.normals is not None and not forest.level_shared:
            self.name += ", or the matmul between them,"
            self.cells_a_row += forest.features + forest.columns
            matrix = cupy.asarray(forest.normals.dense(forest.features).astype(np.float64))
        super().__init__(forest, PREPARE, matrix)
        self.walk = Gather(forest)

    def write(self, rows: Any, output: str, results: Any, starts: np.ndarray | None = None) -> None:
        padded = self.blocks(rows) * PREPARE.rows
        table, divisors = cupy.empty((rows.shape[1], padded), np.float32), cupy.empty(padded, np.float64)
        self.launch(rows, table, divisors)
        if self.tensors is not None:
            table = self.tensors @ table.astype(np.float64)
        self.walk.finish(table.T, divisors, output, results)


def forest_engine(forest: Forest, per_tree: bool = False) -> Engine:
    """A forest on the current device, which has proved itself."""

    def built(forest: Forest) -> Engine:
        walk = None if per_tree else fused_walk(forest, current_gpu())
        engine = Fused(forest, walk) if walk else Unfused(forest)
        engine.prove(forest, "trees" if per_tree else "score")
        return engine

    return forest.cached(("cuda engine", cupy.cuda.runtime.getDevice(), per_tree), built)
