"""The default forest at the widths of real plants, beside the fastest peer with as many trees."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble

from benchmarks.common import Line, seconds
from benchmarks.speed import peers
from benchmarks.speed.races import beside, checked_seconds, fastest_peer, peer_cell
from benchmarks.speed.workloads import QUICK, Workload
from gpu_iforest import TemporalIsolationForest

WIDTHS = (16, 51, 128)
CPU_CELLS, GPU_CELLS = 1 << 24, 1 << 28  # of the readings scored: more than any cache holds
MACHINES, MACHINE_ROWS = 20, 600
FITTED_ROWS = 2000  # of each machine


def _fitted(work: Workload, train: np.ndarray) -> tuple[Any, Any]:
    """Our forest and scikit-learn's."""
    shape = {"n_estimators": work.trees, "random_state": 0}
    ours = TemporalIsolationForest(backend="numpy", **shape).fit(train)
    return ours, ensemble.IsolationForest(**shape).fit(train)


def _line(what: str, rows: int, ours: float, peer: str | None, theirs: float | None) -> Line:
    cells = {"Readings": what, "Fastest peer": peer_cell(rows, peer, theirs)}
    numbers = {"rows": rows, "seconds": ours, "peer": peer, "peer_seconds": theirs}
    return Line(cells | {"The default forest": beside(rows, ours, theirs)}, numbers)


def _workloads(cells: int, options: argparse.Namespace) -> list[Workload]:
    return [QUICK] if options.quick else [Workload(min(cells // n, options.most_rows), n) for n in WIDTHS]


def on_cpu(options: argparse.Namespace) -> Iterator[Line]:
    for work in _workloads(CPU_CELLS, options):
        train, rows = work.arrays(None)
        model, theirs = _fitted(work, train)
        ours = checked_seconds(model, rows, "cpu", options.budget)
        peer = fastest_peer(theirs, train, rows, "cpu", options.budget)
        yield _line(f"{work.features} sensors", len(rows), ours, *peer)


def on_gpu(options: argparse.Namespace) -> Iterator[Line]:
    import cupy

    for work in _workloads(GPU_CELLS, options):
        train, rows = work.arrays(None)
        model, theirs = _fitted(work, train[: 4 * FITTED_ROWS])
        for place, given in (("on the device", cupy.asarray(rows)), ("host to host", rows)):
            ours = checked_seconds(model, given, "cuda", options.budget)
            peer = fastest_peer(theirs, train, given, place, options.budget)
            yield _line(f"{work.features} sensors, {place}", len(rows), ours, *peer)
    yield from _fleet(options)


def _fleet(options: argparse.Namespace) -> Iterator[Line]:
    """A forest and a call for each machine, host to host. The peer calls one forest, which is no slower."""
    machines, work = (2, QUICK) if options.quick else (MACHINES, Workload())
    rows = replace(work, rows=machines * (FITTED_ROWS + MACHINE_ROWS)).arrays(None)[1]
    trains, batches = np.split(rows.reshape(machines, -1, work.features), [FITTED_ROWS], axis=1)
    models, theirs = zip(*map(partial(_fitted, work), trains), strict=True)
    what, count = f"{machines} machines, {MACHINE_ROWS} rows each", machines * MACHINE_ROWS

    started = time.perf_counter()
    for model, batch in zip(models, batches, strict=True):
        model.set_params(backend="cuda").anomaly_score(batch)
    first, budget = time.perf_counter() - started, options.budget / machines
    ours = sum(checked_seconds(*pair, "cuda", budget) for pair in zip(models, batches, strict=True))
    peer, score = next(iter(peers.gpu_peers(theirs[0], batches[0]).items()), (None, None))
    yield _line(what, count, ours, peer, score and seconds(lambda: list(map(score, batches)), options.budget))
    yield _line("The same, with setting each forest up", count, first, None, None)
