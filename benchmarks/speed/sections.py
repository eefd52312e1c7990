"""Time every forest on every usable backend, beside the fastest peer, and check each result.

    python -m benchmarks speed default     # the default forest at 16, 51 and 128 sensors
    python -m benchmarks speed ratios      # AVX2, fitting, first runs and the choices of auto
    python -m benchmarks speed ratios --only avx2 fitting first
    python -m benchmarks speed [--data DATA] [--write] [SECTION ...]
    python -m benchmarks speed --report report.json

With --write, the tables replace those in docs/figures.md. --report times nothing, and
fills that page's GPU tables from what scripts/gpu_report.sh wrote, on this machine or another.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

from sklearn import ensemble

from benchmarks.common import PASSED, Line, machine, publish, seconds, tabled
from benchmarks.gpu import card
from benchmarks.speed import default, peers
from benchmarks.speed.races import FEW_ROWS, checked_seconds, races, rate
from benchmarks.speed.ratios import PARTS, ratios
from benchmarks.speed.workloads import Workload
from gpu_iforest import backends
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.methods import METHOD_NAMES


def text_line(head: Sequence[str], *cells: str) -> Line:
    return Line(dict(zip(head, cells, strict=False)), {})


def forests(options: argparse.Namespace) -> Iterator[Line]:
    """Every kind of forest: its fit, warm `auto` on few rows, and each backend on many."""
    train, rows = Workload(rows=100_000).arrays(None)
    usable = [name for name in backends.BACKENDS[1:] if not backends.unusable(name)]
    timed = partial(seconds, budget=options.budget)
    head = ["Forest", "Fit", "1 row", "1,000 rows", *(f"`{name}`" for name in usable)]

    def line(name: str, fit: Callable[[], object], *scoring: str) -> Line:
        return text_line(head, name, f"{1e3 * timed(fit):.3g} ms", *scoring)

    for method in METHOD_NAMES:
        kind = BaseForest.classes[method]
        model = kind(random_state=0).fit(train)
        many = [rate(len(rows), checked_seconds(model, rows, name, options.budget)) for name in usable]
        few = [
            rate(count, checked_seconds(model, rows[:count], "auto", options.budget)) for count in FEW_ROWS
        ]
        yield line(method, partial(kind(random_state=0).fit, rows), *few, *many)
    theirs = ensemble.IsolationForest(random_state=0).fit(train)
    fits = {"scikit-learn": ensemble.IsolationForest(), "coniferest": peers.coniferest()}
    for name, score in peers.cpu_peers(theirs, train, backends.cores(), gaps=False).items():
        *few, many = (rate(count, timed(partial(score, rows[:count]))) for count in (*FEW_ROWS, len(rows)))
        on_cpu = (many if backend == "cpu" else "" for backend in usable)
        yield line(name, partial(fits[name].fit, rows), *few, *on_cpu)
    with_share = ensemble.IsolationForest(contamination=0.001)
    yield line("scikit-learn, `contamination` set", partial(with_share.fit, rows))


GPU_SECTIONS = {
    "gpu-default": default.on_gpu,
    "device": partial(races, "device"),
    "host": partial(races, "host"),
    "limits": card.limits,
    "file-job": card.file_job,
    "gpu-forests": card.forests,
    "kernels": lambda options: import_module("benchmarks.gpu.candidates").candidates(options),
}
CPU_SECTIONS = {
    "default": default.on_cpu,
    "ratios": ratios,
    "cpu": partial(races, "cpu"),
    "forests": forests,
}
SECTIONS = GPU_SECTIONS | CPU_SECTIONS
BESIDE_NVFOREST = {"gpu-default", "device", "host"}
UNPUBLISHED = {"kernels"}  # for whoever tunes them


def write(tables: dict[str, list[Line]], where: str) -> None:
    for name, lines in tables.items():
        if name not in UNPUBLISHED:
            publish(name, f"{tabled(lines)}\n{where}.\n")


def write_report(path: Path) -> None:
    """Publish a GPU report's tables, but for those of failed stages, if the card was shown to be right."""
    report = json.loads(path.read_text("utf-8"))
    stages, facts = report["stages"], report["facts"]
    if report["error"] or report["quick"]:
        raise SystemExit(f"{path} has no times to publish: {report['error'] or 'it is of a --quick run'}")
    for name in ("tests", "parity"):  # One that ran out of time may have failed before it did.
        if (status := stages.get(name, {}).get("status", "not run")) != PASSED:
            raise SystemExit(f"{path} is not published, since its {name} stage did not pass: {status}")
    if stages.get("sanitizer", {}).get("status") == "failed":
        raise SystemExit(f"{path} is not published, since the sanitizer found a fault")
    sound = [name for name, stage in stages.items() if stage["lines"] and stage["status"] != "failed"]
    tables = {name: [Line(**line) for line in stages[name]["lines"]] for name in sound}
    peer = [f"nvForest {version}" for name, version in facts.items() if name.startswith("nvforest")]
    card_name = facts["card"].split(";")[0].partition(": ")[2]
    write(tables, "; ".join([card_name, facts["processor"], *peer, f"commit {facts['commit']}"]))
    for name in sorted(tables.keys() - UNPUBLISHED):
        print(f"Wrote {name}" + ("" if stages[name]["status"] == PASSED else ", as far as it had run"))


def chosen_sections(options: argparse.Namespace) -> list[str]:
    """Those named, or all that can run here. What can't be done is refused before anything is timed."""
    if unknown := set(options.sections) - set(SECTIONS):
        raise SystemExit(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    names = options.sections or list(CPU_SECTIONS if backends.unusable("cuda") else SECTIONS)
    if set(names) & set(GPU_SECTIONS) and (reason := backends.unusable("cuda")):
        raise SystemExit(f"the cuda backend can't run: {reason}")
    if set(names) & BESIDE_NVFOREST and (reason := peers.nvforest_obstacle()):
        print(f"{reason}. Timing without it.", file=sys.stderr)
    return names


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts of `ratios` to time")
    parser.add_argument("--data", type=Path, help="the public data, for timing on real tables too")
    parser.add_argument("--most-rows", type=int, default=100_000_000, help="100 M rows need 8 GB of memory")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds to repeat each timing for")
    parser.add_argument("--lines", type=Path, help="append each line here as JSON, and print no table")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--quick", action="store_true", help="tiny sizes, to check that the GPU sections run")
    either.add_argument("--write", action="store_true")
    either.add_argument("--report", type=Path, metavar="JSON")
    options = parser.parse_args(arguments)
    if options.report:
        return write_report(options.report)
    options.budget = 0 if options.quick else options.budget
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # new processes start as after `pip install`
    for name in chosen_sections(options):
        lines = []
        for line in SECTIONS[name](options):
            lines.append(line)
            if options.lines:
                with options.lines.open("a", encoding="utf-8") as file:
                    print(json.dumps(line._asdict()), file=file)
            else:
                print(*line.cells.values(), sep=" | ", file=sys.stderr)
        if not options.lines:
            print(f"## {name}\n\n{tabled(lines)}\n{machine()}.\n", flush=True)
        if options.write:
            write({name: lines}, machine())
