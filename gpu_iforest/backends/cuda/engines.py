"""A forest on one device. An engine's methods run with that device current, on its current stream."""

import os
import weakref
from typing import Any

import cupy
import numpy as np

from gpu_iforest.backends.cuda.heaps import GROUP
from gpu_iforest.backends.cuda.memory import shrinking
from gpu_iforest.backends.cuda.packing import pack_model
from gpu_iforest.backends.cuda.plans import OPTIONS, PREPARE, Plan, Walk
from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.forest import Forest

CHUNK_CELLS = 1 << 27  # keeps the matmul's temporaries to about a gigabyte


class Engine:
    """A compiled kernel and the model that it reads."""

    workers: int  # how many host threads are worth feeding it from

    def __init__(self, forest: Forest, plan: Plan, tensors: Any) -> None:
        self.plan, self.trees, self.tensors = plan, len(forest.trees), tensors
        self.kernel = cupy.RawKernel(plan.source(forest), plan.name, OPTIONS)
        self.kernel.max_dynamic_shared_size_bytes = plan.shared_bytes
        self.model = cupy.asarray(pack_model(forest))
        cupy.cuda.get_current_stream().synchronize()  # other streams will read the uploads
        held = (self.model, tensors)
        weakref.finalize(self, _release, self.model.device, os.getpid(), held).atexit = False

    def __call__(self, rows: Any, output: str) -> Any:
        """Float64 results on the device, for at least one row there."""
        raise NotImplementedError

    def shape(self, rows: int, output: str) -> tuple[int, ...]:
        return (rows, self.trees) if output == "trees" else (rows,)

    def blocks(self, rows: Any) -> int:
        return -(-len(rows) // self.plan.rows)

    def launch(self, rows: Any, *arguments: Any) -> None:
        """CuPy checks no argument against the kernel, so each scalar has its exact C type."""
        layout = (*map(np.int64, (len(rows), *rows.strides)), np.int32(rows.dtype == np.float64))
        grid, block = (self.blocks(rows),), (self.plan.threads,)
        self.kernel(grid, block, (rows, *layout, self.model, *arguments), shared_mem=self.plan.shared_bytes)


class Fused(Engine):
    """One launch from readings to scores or mean paths."""

    workers = 12

    def __init__(self, forest: Forest, walk: Walk) -> None:
        super().__init__(forest, walk.plan, cupy.asarray(walk.pack()))
        self.groups, self.passed = np.int32(-(-self.trees // GROUP)), walk.passed

    def __call__(self, rows: Any, output: str) -> Any:
        results = cupy.empty(len(rows), np.float64)
        self.launch(rows, self.tensors, self.groups, np.int32(output == "score"), results, *self.passed)
        return results


class Unfused(Engine):
    """A kernel prepares the rows, and the oracle's own matmul and gather do the rest."""

    workers = 2

    def __init__(self, forest: Forest) -> None:
        # TF32 would round the rows to 11 bits. It leaves float64 products alone.
        exact = np.float32 if os.environ.get("CUPY_TF32", "0") == "0" else np.float64
        super().__init__(forest, PREPARE, MatmulWalk(forest, cupy, exact))

    def __call__(self, rows: Any, output: str) -> Any:
        results = cupy.empty(self.shape(len(rows), output), np.float64)

        def in_chunks(step: int) -> None:
            for start in range(0, len(rows), step):
                results[start : start + step] = self._evaluate(rows[start : start + step], output)

        shrinking(in_chunks, min(len(rows), max(PREPARE.rows, CHUNK_CELLS // self.tensors.cells_a_row)))
        return results

    def _evaluate(self, rows: Any, output: str) -> Any:
        padded = self.blocks(rows) * PREPARE.rows
        table, divisors = cupy.empty((rows.shape[1], padded), np.float32), cupy.empty(padded, np.float64)
        self.launch(rows, table, divisors)
        return self.tensors.evaluate(table.T, divisors, output)[: len(rows)]


def _release(device: Any, process: int, _held: object) -> None:
    """CuPy reuses freed memory at once, though a kernel on another stream may still be reading it."""
    if os.getpid() == process:
        device.synchronize()
