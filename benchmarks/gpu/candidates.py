"""Every kernel and block shape that could serve a forest, timed: what backends/cuda/plans.py is set from."""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import cupy
import numpy as np

from benchmarks.common import Line, seconds
from benchmarks.speed.peers import finished
from benchmarks.speed.races import CORE, rate
from benchmarks.speed.workloads import QUICK, Workload
from gpu_iforest import backends, detectors
from gpu_iforest.backends import devices
from gpu_iforest.backends.cuda import plans
from gpu_iforest.backends.cuda.engines import Engine, Fused, Unfused
from gpu_iforest.backends.cuda.heaps import SLAB
from gpu_iforest.forest import Forest

WIDTHS = (16, 64, 512, 32, 128, 4)  # the most telling first, in case time runs out
CELLS = 1 << 27  # half a gigabyte of readings: many times any card's cache
CHECKED_ROWS = 500
MATMUL_SHARE = 8  # it is so much slower that one row in this many will do


def walks(forest: Forest, gpu: devices.Gpu) -> list[plans.Walk]:
    """The walk that the backend would take, if any, and then the others that fit this device."""
    normals, staged = forest.normals, plans.staged_words(forest.trees.depth)[0]
    if normals is None:
        others = [plans.axis_walk(forest, threads, threads, staged, 2) for threads in (512, 256, 128)]
        others += [plans.axis_walk(forest, 256, rows, 0, 4) for rows in (256, 64, 32)]
    else:
        others = [plans.sparse_walk(forest, normals, *shape) for shape in product((256, 512), (128, 64, 32))]
        slabs = -(-forest.features // SLAB)
        if gpu.capability >= plans.TENSOR_CORES and slabs <= plans.MAX_SLABS:
            shapes = product((8, 4), [tiles for tiles in (4, 2, 1) if tiles * slabs <= max(8, slabs)])
            others += [plans.project_walk(forest, normals, *shape, staged) for shape in shapes]
    fitting = [walk for walk in others if walk.plan.shared_bytes <= gpu.shared_memory]
    chosen = plans.fused_walk(forest, gpu)
    return [chosen, *(walk for walk in fitting if walk.plan != chosen.plan)] if chosen else fitting


def measured(engine: Engine, forest: Forest, rows: Any, budget: float) -> dict[str, Any]:
    """Two medians, so that their difference shows the noise."""
    score, at = (
        finished(partial(engine, output="score")),
        slice(None, None, max(1, len(rows) // CHECKED_ROWS)),
    )
    expected = backends.score_rows(forest, rows[at].get(), backend="numpy")
    return {
        "right": bool(np.array_equal(score(rows)[at].get(), expected)),
        "rows": len(rows),
        "seconds": sorted(seconds(partial(score, rows), budget) for _ in range(2)),
        "registers": engine.kernel.raw.num_regs,
        "local_bytes": engine.kernel.raw.local_size_bytes,
    }


def compared(method: str, forest: Forest, rows: Any, budget: float) -> Iterator[Line]:
    gpu = devices.gpu(cupy.cuda.runtime.getDevice())
    with ThreadPoolExecutor(backends.cores()) as pool:  # Compiling takes longer than timing.
        engines: list[Engine] = list(pool.map(partial(Fused, forest), walks(forest, gpu)))
    found = [measured(engine, forest, rows, budget) for engine in engines]
    engines.append(Unfused(forest))
    found.append(measured(engines[-1], forest, rows[: len(rows) // MATMUL_SHARE], budget))
    chosen = plans.fused_walk(forest, gpu)
    best = min(each["seconds"][0] / each["rows"] for each in found)
    for engine, each in zip(engines, found, strict=True):
        plan, (quicker, slower) = engine.plan, each["seconds"]
        taken = plan == (chosen.plan if chosen else plans.PREPARE)
        cells = {
            "Forest": f"{method}, {forest.features} features",
            "Kernel": f"**{plan.name}**, chosen" if taken else plan.name,
            "Threads x rows": f"{plan.threads} x {plan.rows}",
            "Shared KiB": f"{plan.shared_bytes / 1024:.0f}",
            "Registers": str(each["registers"]),
            "Rate": rate(each["rows"], quicker) if each["right"] else "WRONG",
            "Noise": f"{slower / quicker - 1:.0%}",
            "Time over the best": f"{quicker / each['rows'] / best:.2f}",
        }
        about = {"method": method, "features": forest.features, "chosen": taken, "plan": vars(plan)}
        yield Line(cells, about | each)


def candidates(options: argparse.Namespace) -> Iterator[Line]:
    faults = []
    for features in WIDTHS[:1] if options.quick else WIDTHS:
        work = QUICK if options.quick else Workload(rows=min(CELLS // features, options.most_rows))
        train, rows = replace(work, features=features).arrays(None)
        rows = cupy.asarray(rows)
        for method in CORE:
            settings = detectors.Settings(method, n_estimators=work.trees, random_state=0)
            forest = detectors.fit(train[:4000], settings, backend="numpy").forest
            try:
                lines = list(compared(method, forest, rows, options.budget / 5))
            except Exception as error:  # A shape that won't compile or launch must not cost the other widths.
                faults.append(f"{method}, {features} features: {error!r}")
                continue
            if not all(line.numbers["right"] for line in lines):
                faults.append(f"{method}, {features} features: some scores differ from NumPy's")
            yield from lines
    if faults:
        raise SystemExit("\n".join(faults))
