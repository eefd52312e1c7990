"""Our forests beside the fastest peer, on each workload: on the CPU, host to host, or on the device."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble

import gpu_iforest
from benchmarks.common import Line, seconds
from benchmarks.speed import peers
from benchmarks.speed.workloads import QUICK, Workload, workloads
from gpu_iforest import backends
from gpu_iforest.arrays import dense
from gpu_iforest.estimators.base import BaseForest

CORE = ("robust", "extended", "standard")
PEER_ROWS = 1_000_000  # a CPU peer's rate is level by here, and it would take minutes over more
STRETCHES, STRETCH_ROWS = 5, 100  # that are checked
FEW_ROWS = (1, 1000)


def rate(rows: int, taken: float) -> str:
    if rows in FEW_ROWS:
        return f"{taken * 1e6:,.0f} µs"
    millions = rows / taken / 1e6
    return f"{millions:,.0f} M/s" if millions >= 100 else f"{millions:.3g} M/s"


def checked_seconds(model: Any, rows: Any, backend: str, budget: float) -> float:
    """The time to score `rows`. Stretches from the first row to the last must get the oracle's scores."""
    score, kept = model.set_params(backend=backend).anomaly_score, {}
    score = peers.finished(score) if backend == "cuda" else score
    taken = seconds(lambda: kept.update(scores=score(rows)), budget)
    oracle, history = model.set_params(backend="numpy").anomaly_score, model.detector_.history
    for first in set(np.linspace(0, max(len(rows) - STRETCH_ROWS, 0), STRETCHES, dtype=int).tolist()):
        past, stop = max(first - history, 0), first + STRETCH_ROWS
        scores, expected = dense(kept["scores"][first:stop]), oracle(dense(rows[past:stop]))[first - past :]
        if not np.array_equal(scores, expected, equal_nan=True):
            raise SystemExit(f"{model} on {backend} differs from NumPy")
    return taken


def fastest_peer(theirs: Any, train: np.ndarray, rows: Any, place: str, budget: float) -> tuple[Any, Any]:
    """Its name and its seconds for `rows`, or None for both. `theirs` is scikit-learn's forest."""
    if place == "cpu":
        some = rows[:PEER_ROWS]
        rivals = peers.cpu_peers(theirs, train, backends.cores(), gaps=bool(np.isnan(some).any()))
    else:
        rivals, some = peers.gpu_peers(theirs, rows), rows
    times = {
        name: seconds(partial(score, some), budget) * len(rows) / len(some) for name, score in rivals.items()
    }
    peer = min(times, key=times.__getitem__, default=None)
    return peer, times.get(peer)


def beside(rows: int, ours: float, theirs: float | None) -> str:
    return rate(rows, ours) + (f", **{theirs / ours:.1f}x**" if theirs else "")


def peer_cell(rows: int, peer: str | None, theirs: float | None) -> str:
    return f"{peer} {rate(rows, theirs)}" if theirs else "none ran"


def race(work: Workload, place: str, options: argparse.Namespace) -> dict[str, Any]:
    """The fastest peer and its seconds, or None for both, and each forest's seconds."""
    train, rows = work.arrays(options.data)
    shape = {"n_estimators": work.trees, "max_samples": work.samples, "random_state": 0}
    theirs = ensemble.IsolationForest(**shape).fit(train)
    models = {method: BaseForest.classes[method](**shape).fit(train) for method in CORE}
    models["imported"] = gpu_iforest.from_sklearn(theirs)
    if place == "device":
        import cupy

        rows = cupy.asarray(rows, order=work.order)
    peer, peer_seconds = fastest_peer(theirs, train, rows, place, options.budget)
    backend = "cpu" if place == "cpu" else "auto" if place == "host" and work.rows in FEW_ROWS else "cuda"
    ours = {name: checked_seconds(model, rows, backend, options.budget) for name, model in models.items()}
    return {"peer": peer, "peer_seconds": peer_seconds, "seconds": ours}


def races(place: str, options: argparse.Namespace) -> Iterator[Line]:
    base = Workload(rows=min(1_000_000 if place == "cpu" else 20_000_000, options.most_rows))
    base = QUICK if options.quick else base
    for work in [base] if options.quick else workloads(base, options.most_rows, options.data):
        if place == "cpu" and work.rows in FEW_ROWS:  # the table of every forest has these
            continue
        found = race(work, place, options)
        theirs = found["peer_seconds"]
        cells = {
            "Change from the base": work.beside(base),
            "Fastest peer": peer_cell(work.rows, found["peer"], theirs),
        }
        for name, taken in found["seconds"].items():
            cells[name] = beside(work.rows, taken, theirs)
        yield Line(cells, vars(work) | found)
