"""Time every forest on every usable backend, beside the fastest peer, and check each result.

    python benchmarks/speed.py [--data DATA] [--write] [SECTION ...]

With --write, the tables and the chart replace those in docs/speed.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import DOCS, machine, markdown, publish, seconds
from sklearn import ensemble
from workloads import Workload, workloads

import gpu_iforest
from gpu_iforest import backends
from gpu_iforest.cli.options import METHODS
from gpu_iforest.estimators.base import BaseForest

CORE = ("robust", "extended", "standard")
PEER_ROWS = 1_000_000  # a CPU peer's rate is level by here, and it would take minutes over more
CHECKED_ROWS = 500
FEW_ROWS = (1, 1000)


def rate(rows: int, taken: float) -> str:
    return f"{taken * 1e6:,.0f} µs" if rows in FEW_ROWS else f"{rows / taken / 1e6:,.3g} M/s"


def checked_seconds(model: Any, rows: Any, backend: str, budget: float) -> float:
    """The time to score `rows`, whose scores must be the oracle's on rows spread over all of them."""
    score, kept = model.set_params(backend=backend).anomaly_score, {}
    score = peers.finished(score) if backend == "cuda" else score
    taken = seconds(lambda: kept.update(scores=score(rows)), budget)
    at = slice(None, None, max(1, len(rows) // CHECKED_ROWS))
    if model.method == "window":  # its rows need those before them
        at = slice(CHECKED_ROWS)
    scores, some = (
        array[at].get() if backends.on_device(array) else array[at] for array in (kept["scores"], rows)
    )
    if not np.array_equal(scores, model.set_params(backend="numpy").anomaly_score(some), equal_nan=True):
        raise SystemExit(f"{model} on {backend} differs from NumPy")
    return taken


def race(work: Workload, place: str, options: argparse.Namespace) -> tuple[str, float, dict[str, float]]:
    """The fastest peer and its seconds, and each forest's, at a `place`: cpu, host or device."""
    train, rows = work.arrays(options.data)
    shape = {"n_estimators": work.trees, "max_samples": work.samples, "random_state": 0}
    theirs = ensemble.IsolationForest(**shape).fit(train)
    models = {method: BaseForest.classes[method](**shape).fit(train) for method in CORE}
    models["imported"] = gpu_iforest.from_sklearn(theirs)
    if place == "device":
        import cupy

        rows = cupy.asarray(rows, order=work.order)
    if place == "cpu":
        rivals, some = peers.cpu_peers(theirs, train, backends.cores(), bool(work.missing)), rows[:PEER_ROWS]
    else:
        rivals, some = peers.gpu_peers(theirs, rows), rows
    times = {name: seconds(partial(score, some), options.budget) for name, score in rivals.items()}
    peer = min(times, key=times.__getitem__, default="none")
    backend = "cpu" if place == "cpu" else "auto" if place == "host" and work.rows in FEW_ROWS else "cuda"
    ours = {name: checked_seconds(model, rows, backend, options.budget) for name, model in models.items()}
    return peer, times.get(peer, np.nan) * len(rows) / len(some), ours


def scoring(place: str, options: argparse.Namespace) -> str:
    base = Workload() if place == "cpu" else Workload(rows=20_000_000)
    lines, ratios = [], {}
    for work in workloads(base, options.most_rows, options.data):
        if place == "cpu" and work.rows in FEW_ROWS:  # `forests` has these
            continue
        peer, theirs, ours = race(work, place, options)
        ratios[str(work)] = {name: theirs / taken for name, taken in ours.items()}
        cells = [f"{rate(work.rows, taken)}, **{theirs / taken:.1f}x**" for taken in ours.values()]
        lines.append([work, f"{peer} {rate(work.rows, theirs)}", *cells])
        print(*lines[-1], sep=" | ", file=sys.stderr)
    if options.write:
        chart(ratios, DOCS / "images" / f"speed-{place}.png")
    return markdown(["Change from the base", "Fastest peer", *ours], lines)


def chart(ratios: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.27 * len(ratios) + 1.2), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(next(iter(ratios.values())), "osD^", strict=True):
        axes.plot([row[name] for row in ratios.values()], list(ratios), marker, label=name, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, title=machine(), frameon=False)
    figure.savefig(path, dpi=90)


def forests(options: argparse.Namespace) -> str:
    """Every kind of forest: its fit, warm `auto` on few rows, and each backend on many."""
    train, rows = Workload(rows=100_000).arrays(None)
    usable = [name for name in backends.BACKENDS[1:] if not backends.unusable(name)]
    timed = partial(seconds, budget=options.budget)
    lines = []

    def add(name: str, fit: Callable[[], object], *scoring: str) -> None:
        lines.append([name, f"{1e3 * timed(fit):.3g} ms", *scoring])

    for method in METHODS:
        kind = BaseForest.classes[method]
        model = kind(random_state=0).fit(train)
        many = [rate(len(rows), checked_seconds(model, rows, name, options.budget)) for name in usable]
        few = [
            rate(count, checked_seconds(model, rows[:count], "auto", options.budget)) for count in FEW_ROWS
        ]
        add(method, partial(kind(random_state=0).fit, rows), *few, *many)
    theirs = ensemble.IsolationForest(random_state=0).fit(train)
    fits = {"scikit-learn": ensemble.IsolationForest(), "coniferest": peers.coniferest()}
    for name, score in peers.cpu_peers(theirs, train, backends.cores(), gaps=False).items():
        *few, many = (rate(count, timed(partial(score, rows[:count]))) for count in (*FEW_ROWS, len(rows)))
        add(name, partial(fits[name].fit, rows), *few, *(many if name == "cpu" else "" for name in usable))
    with_share = ensemble.IsolationForest(contamination=0.001)
    add("scikit-learn, `contamination` set", partial(with_share.fit, rows), *[""] * (2 + len(usable)))
    return markdown(["Forest", "Fit", "1 row", "1,000 rows", *(f"`{name}`" for name in usable)], lines)


FIRST_CALL = """
import sys, time, numpy as np
from {} import {} as Forest
rows = np.random.default_rng(0).standard_normal((int(sys.argv[1]), 16), np.float32)
start = time.perf_counter()
Forest(random_state=0).fit(rows).score_samples(rows)
print(time.perf_counter() - start)
"""


def first_calls(options: argparse.Namespace) -> str:
    """A fit and a score as a new process's first work, before and after any kernel is on disk."""

    def run(module: str, name: str, rows: int, cache: str) -> str:
        command = [sys.executable, "-c", FIRST_CALL.format(module, name), str(rows)]
        caches = {"NUMBA_CACHE_DIR": cache, "CUPY_CACHE_DIR": cache}
        return f"{float(subprocess.check_output(command, env=os.environ | caches)):.2f} s"

    lines = []
    with tempfile.TemporaryDirectory() as filled:
        run("gpu_iforest", "RobustIsolationForest", 10_000_000, filled)
        for rows in (1000, 100_000, 1_000_000, 5_000_000):
            with tempfile.TemporaryDirectory() as empty:
                ours = [run("gpu_iforest", "RobustIsolationForest", rows, cache) for cache in (empty, filled)]
                lines.append([f"{rows:,}", run("sklearn.ensemble", "IsolationForest", rows, empty), *ours])
    return markdown(["Rows", "scikit-learn", "robust, first ever", "robust, later"], lines)


def command_line(options: argparse.Namespace) -> str:
    """`fit` and `score` as whole processes, for every method, on a Parquet file."""
    import pandas as pd

    def timed(*arguments: object) -> str:
        command = [sys.executable, "-m", "gpu_iforest", *map(str, arguments)]
        return f"{seconds(partial(subprocess.run, command, check=True, capture_output=True), 0):.2f} s"

    usable = [name for name in ("auto", "cuda", "cpu") if name == "auto" or not backends.unusable(name)]
    with tempfile.TemporaryDirectory() as folder:
        table, model, out = (Path(folder, name) for name in ("in.parquet", "model.npz", "out.parquet"))
        pd.DataFrame(Workload(rows=200_000).arrays(None)[1]).add_prefix("sensor_").to_parquet(table)
        lines = []
        for method in METHODS:
            lines.append([method, timed("fit", table, "-o", model, "--method", method)])
            lines[-1] += [timed("score", model, table, "-o", out, "--backend", name) for name in usable]
    return markdown(["`--method`", "`fit`", *(f"`score`, `{name}`" for name in usable)], lines)


def sections() -> Iterator[tuple[str, Callable[[argparse.Namespace], str]]]:
    for place in ("cpu",) if backends.unusable("cuda") else ("device", "host", "cpu"):
        yield place, partial(scoring, place)
    yield from {"forests": forests, "first-calls": first_calls, "command-line": command_line}.items()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help="device, host, cpu, forests, first-calls, command-line")
    parser.add_argument("--data", type=Path, help="the public data, for timing on real tables too")
    parser.add_argument("--most-rows", type=int, default=100_000_000, help="100 M rows need 8 GB of memory")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds to repeat each timing for")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # new processes start as after `pip install`
    for name, section in sections():
        if name in options.sections or not options.sections:
            text = f"{section(options)}\n{machine()}.\n"
            print(f"## {name}\n\n{text}", flush=True)
            if options.write:
                publish("speed.md", name, text)


if __name__ == "__main__":
    main()
