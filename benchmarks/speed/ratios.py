"""AVX2, fitting, first runs and `auto`, each against a peer that is timed in the same run: `speed ratios`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.common import ROOT, Line, seconds
from benchmarks.speed import peers
from benchmarks.speed.files import CLI, made, run
from benchmarks.speed.races import checked_seconds, rate
from benchmarks.speed.workloads import Workload
from gpu_iforest import backends
from gpu_iforest.backends.cpu import target
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.methods import METHOD_NAMES

FITTED_ROWS, FITTED_WIDTHS = 100_000, (16, 51)
CHOICE_ROWS = (5000, 200_000)  # NumPy is tried on the first, where it may be the quickest
TURNS = 3  # that the processes of a comparison take; each one's quickest counts

FIRST_CALL = """
import sys, time, numpy as np, gpu_iforest
kind = getattr(gpu_iforest, sys.argv[1])
rows = np.random.default_rng(0).standard_normal((1_000_000, 16), np.float32)
start = time.perf_counter()
kind(random_state=0).fit(rows).score_samples(rows)
print(time.perf_counter() - start)
"""

ONLY_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
SCORING = "import sys; from benchmarks.speed.ratios import scored; print(*scored(float(sys.argv[1])))"

Command = tuple[object, ...]


def as_long(what: str, ours: float, peer: str, theirs: float) -> Line:
    cells = f"{ours:.3g} s", f"{peer} {theirs:.3g} s", f"**{ours / theirs:.2f}x** as long"
    return _line(what, cells, ours, theirs)


def _line(what: str, cells: tuple[str, ...], ours: float, theirs: float) -> Line:
    head = "What", "Ours", "Against", "Ratio"
    return Line(dict(zip(head, (what, *cells), strict=True)), {"seconds": ours, "peer_seconds": theirs})


def scored(budget: float) -> tuple[float, float]:
    """The robust forest's seconds on the base case, and coniferest's."""
    train, rows = Workload().arrays(None)
    peer = peers.coniferest(n_jobs=backends.cores(), random_seed=0).fit(train)
    model = BaseForest.classes["robust"](random_state=0).fit(train)
    return checked_seconds(model, rows, "cpu", budget), seconds(partial(peer.score_samples, rows), budget)


def with_avx2(folder: Path, budget: float) -> Iterator[Line]:
    """In a process whose kernels are compiled as for a processor with no AVX-512."""
    if target.AVX2:
        command = [sys.executable, "-c", SCORING, str(budget)]
        ours, peer = map(
            float, subprocess.check_output(command, cwd=ROOT, env=os.environ | ONLY_AVX2).split()
        )
        cells = (
            rate(Workload.rows, ours),
            f"coniferest {rate(Workload.rows, peer)}",
            f"**{peer / ours:.1f}x** as fast",
        )
        yield _line("Scoring, robust, with only AVX2", cells, ours, peer)


def fitting(folder: Path, budget: float) -> Iterator[Line]:
    for features in FITTED_WIDTHS:
        rows, what = Workload(FITTED_ROWS, features).arrays(None)[1], f"Fitting {FITTED_ROWS:,} x {features}"
        kinds = [BaseForest.classes[method] for method in ("robust", "temporal")]
        models = [kind(random_state=0, backend="cpu") for kind in kinds]
        models.append(peers.coniferest(n_jobs=backends.cores(), random_seed=0))
        robust, temporal, theirs = (seconds(partial(model.fit, rows), 4 * budget) for model in models)
        yield as_long(f"{what}, robust", robust, "coniferest", theirs)
        yield as_long(f"{what}, temporal", temporal, "robust", robust)


def first_calls(folder: Path, budget: float) -> Iterator[Line]:
    """A fit and a score as a new process's first work, before and after any kernel is on disk."""
    for method in ("robust", "temporal"):
        kernels, times = folder / method, []
        command = [sys.executable, "-c", FIRST_CALL, BaseForest.classes[method].__name__]
        env = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"), str(kernels))
        for _ in range(1 + TURNS):
            times.append(float(subprocess.check_output(command, env=env)))
            while any(kernels.rglob("*.compiling")):  # in a process that outlasts a short job
                time.sleep(0.1)
        yield as_long(f"The first ever million rows, {method}", times[0], "later runs", min(times[1:]))


def quickest(*commands: Command, turns: int = TURNS) -> list[float]:
    """Each process's time. They take turns, so that a busy spell falls on all alike."""
    rounds = [[run(*command).seconds for command in commands] for _ in range(turns)]
    return [min(times) for times in zip(*rounds, strict=True)]


def fitted(source: Path, name: str, *options: str) -> Path:
    run(*CLI, "fit", source, "-o", model := source.with_name(f"{name}.npz"), *options)
    return model


def score(model: Path, source: Path, *options: object) -> Command:
    return (*CLI, "score", model, source, "-o", source.with_stem("out"), *options)


def choices(folder: Path, budget: float) -> Iterator[Line]:
    """`auto` against the quickest backend, in the job where it does worst."""
    reference = made(folder, CHOICE_ROWS[0], "parquet")
    models = {method: fitted(reference, method, "--method", method) for method in METHOD_NAMES}
    cases: dict[str, Command] = {method: (model, 0) for method, model in models.items()}
    for method in ("robust", "temporal"):
        cases[f"{method}, `--explain 3`"] = models[method], 0, "--explain", 3, "--threshold", 0.5
        cases[f"{method}, `--events`"] = models[method], 0, "--events", folder / "events.csv"
    cases["a fleet of 20"] = (
        fitted(made(folder, CHOICE_ROWS[1], "parquet", 20), "fleet", "--by", "machine"),
        20,
    )
    found = []
    for name, (model, groups, *options) in cases.items():
        for rows in CHOICE_ROWS:
            names = ["auto", *(each for each in ("cuda", "cpu") if not backends.unusable(each))]
            names += ["numpy"] * (rows == CHOICE_ROWS[0] and "--explain" not in options)
            job = score(model, made(folder, rows, "parquet", groups), *options)
            auto, *others = quickest(*((*job, "--backend", each) for each in names), turns=2)
            best, on = min(zip(others, names[1:], strict=True))
            what = f"The worst choice of `auto`: {name}, {rows:,} rows"
            found.append((auto / best, as_long(what, auto, f"`{on}`", best)))
    yield max(found, key=lambda pair: pair[0])[1]


PARTS = {"avx2": with_avx2, "fitting": fitting, "first": first_calls, "auto": choices}


def ratios(options: argparse.Namespace) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or PARTS:
            yield from PARTS[name](Path(folder), options.budget)
