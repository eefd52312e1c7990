"""Test and time this machine's GPU in under ten minutes, offline. Run it as scripts/gpu_report.sh.

FOLDER gets report.md and report.json, which are rewritten as results come. Stages run in order of
value. Each has a share of the time, and any that earlier ones left, and a failure stops no other.
`python -m benchmarks speed --report report.json` puts the tables in the docs, on any machine.

  tests, parity   the GPU tests, and `parity --require cuda` on sample readings
  gpu-default     the default forest at 16, 51 and 128 sensors and as a fleet, beside nvForest if installed
  device, host    the forests that judge each row alone, likewise
  limits          the bus, device memory and start-up costs
  file-job        `score` on Parquet and CSV, as a whole process
  gpu-forests     every --method, on the GPU and on the CPU
  kernels         each kernel and block shape that fits, with the chosen one marked
  sanitizer       compute-sanitizer on a few tests, if it is installed

--wheels installs no dependencies. nvForest needs nvforest-cu13, libnvforest-cu13, libraft-cu13,
pylibraft-cu13, librmm-cu13, rmm-cu13, rapids-logger and treelite.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.common import PASSED, ROOT, Line, markdown, processor, tabled
from gpu_iforest.atomic import replacing
from gpu_iforest.backends import cores

CLI = (sys.executable, "-m", "gpu_iforest")
LIBRARIES = ("cupy", "nvforest", "treelite", "nvidia-cuda-nvrtc", "numpy", "numba", "scikit-learn", "pyarrow")
FEW_TESTS = (  # these launch every kernel
    "(test_every_output_matches and float32) or equals_its_cut"
    " or (a_mapped_forest_matches and float64) or (give_the_oracles_bits and 6-18)"
)
MINUTES, QUICK_MINUTES = 9.5, 30
START_SECONDS = 60  # for installing the wheels, and again for finding the GPU
KEPT_CHARACTERS, SHOWN_LINES = 50_000, 20  # of a stage's output, in the JSON and in the Markdown
SKIPPED = "skipped"

Command = Sequence[object]


@dataclass(frozen=True)
class Stage:
    """`share` weighs its time against the others'. Commands run in turn, until one fails."""

    name: str
    share: float
    commands: Sequence[Command]
    needs: str | None = None  # a program on the PATH


def stages(options: argparse.Namespace, scratch: Path) -> list[Stage]:
    def timing(name: str, share: float) -> Stage:
        sizes = ["--quick"] if options.quick else ["--most-rows", 20_000_000, "--budget", 0.15]
        speed = [sys.executable, "-m", "benchmarks", "speed", name, "--lines", scratch / f"{name}.lines"]
        return Stage(name, share, [speed + sizes])

    def tests(only: str, *arguments: object) -> list[Command]:
        return [["sh", ROOT / "scripts/test_gpu.sh", "--only", only, "-p", "no:cacheprovider", *arguments]]

    abreast = ["-p", "xdist.plugin", "-n", min(8, cores())] if find_spec("xdist") else []
    chosen = ["-k", FEW_TESTS] if options.quick else abreast
    parity: list[Command] = [[*CLI, "sample", scratch, "--rows", 500 if options.quick else 50_000]]
    for method in ("temporal", "robust", "standard"):
        model = scratch / f"{method}.npz"
        parity.append([*CLI, "fit", scratch / "healthy.csv", "-o", model, "--method", method, "--quiet"])
        parity.append([*CLI, "parity", model, scratch / "faulty.csv", "--require", "cuda", "--quiet"])
    return [
        # In one process they take up to 105 s, mostly to compile. The shares add up to the 570 s of MINUTES.
        Stage("tests", 220, tests("tests", "-v", "--tb=short", "--disable-warnings", *chosen)),
        Stage("parity", 25, parity),
        timing("gpu-default", 60),
        timing("device", 65),
        timing("host", 45),
        timing("limits", 15),
        timing("file-job", 35),
        timing("gpu-forests", 35),
        timing("kernels", 35),
        Stage("sanitizer", 35, tests("sanitizer", "-q", "-k", FEW_TESTS), needs="compute-sanitizer"),
    ]


def watched(command: Command, log: Path, deadline: float) -> Iterator[str]:
    """Run a command, yielding "running" now and then and at last how it ended. Its children end with it."""
    with log.open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        child = subprocess.Popen(list(map(str, command)), cwd=ROOT, process_group=0, **streams)
    try:
        while child.poll() is None and time.monotonic() < deadline:
            yield "running"
            with suppress(subprocess.TimeoutExpired):
                child.wait(min(2, deadline - time.monotonic()))
        yield {None: "out of time", 0: PASSED}.get(child.poll(), "failed")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A hung card can keep a process from dying.
            child.wait(2)


def progress(stage: Stage, scratch: Path, deadline: float) -> Iterator[dict[str, Any]]:
    """Run a stage, yielding all that is known of it so far. One that is stopped keeps its finished lines."""
    started, log, table = time.monotonic(), scratch / f"{stage.name}.log", scratch / f"{stage.name}.lines"
    if stage.needs and not shutil.which(stage.needs):
        yield {"status": SKIPPED, "seconds": 0, "output": f"{stage.needs} is not on the PATH", "lines": []}
        return
    table.touch()
    for command in stage.commands:
        for status in watched(command, log, deadline):
            yield {
                "status": "running" if status == PASSED and command is not stage.commands[-1] else status,
                "seconds": round(time.monotonic() - started, 1),
                "output": log.read_text("utf-8", "replace")[-KEPT_CHARACTERS:].strip(),
                "lines": [json.loads(line) for line in table.read_text("utf-8").split("\n")[:-1]],
            }
        if status != PASSED:
            return


def answer(*command: object) -> str:
    """What a short command prints. If it fails, a ChildProcessError has its last words."""
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=START_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ChildProcessError(error) from None
    if done.returncode:
        raise ChildProcessError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    return done.stdout.strip()


def set_up(options: argparse.Namespace, site: Path) -> None:
    """Give the stages this checkout, and any wheels, ahead of what is installed."""
    paths = [ROOT, site, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        PYTHON=sys.executable,
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    if options.wheels:
        if not (wheels := sorted(options.wheels.glob("*.whl"))):
            raise ChildProcessError(f"{options.wheels} holds no wheel")
        offline = ("--no-index", "--no-deps", "--no-compile", "--no-cache-dir")
        answer(sys.executable, "-m", "pip", "install", *offline, "--target", site, *wheels)


def facts(options: argparse.Namespace, site: Path) -> dict[str, str]:
    """The card, the versions and the commit. No CUDA starts in this process."""
    info = json.loads(answer(*CLI, "info", "--json"))
    if (card := info["backends"]["cuda"]).startswith("unusable"):
        raise ChildProcessError(f"the cuda backend is {card}")
    found = {"card": card, "processor": processor(), "commit": options.commit or "unknown"}
    with suppress(ChildProcessError):
        found["commit"] = options.commit or answer("git", "-C", ROOT, "describe", "--always", "--dirty")
    with suppress(ChildProcessError):
        drivers = answer("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        found["driver"] = drivers.partition("\n")[0]
    found |= {"date": f"{datetime.now(UTC):%Y-%m-%d}", "gpu_iforest": info["version"]}
    found["Python"] = platform.python_version()
    for library in metadata.distributions(path=[str(site), *sys.path]):
        if library.metadata.get("Name", "").startswith(LIBRARIES):
            found.setdefault(library.name, library.version)
    return found


def as_markdown(report: dict[str, Any]) -> str:
    parts = ["# GPU report\n"]
    if report["error"]:
        parts.append(f"Nothing ran: {report['error']}\n")
    else:
        parts += ["This was a quick run on tiny sizes. Its times mean nothing.\n"] * report["quick"]
        ends = [(name, each["status"], each["seconds"]) for name, each in report["stages"].items()]
        parts += [markdown(["What", "Which"], report["facts"].items())]
        parts += [markdown(["Stage", "Result", "Seconds"], ends)]
    for name, stage in report["stages"].items():
        parts.append(f"## {name}: {stage['status']}\n")
        if stage["lines"]:
            parts.append(tabled([Line(**line) for line in stage["lines"]]))
        if stage["output"]:
            parts.append("".join(f"    {line}\n" for line in stage["output"].splitlines()[-SHOWN_LINES:]))
    return "\n".join(parts)


def save(report: dict[str, Any], folder: Path) -> None:
    for name, text in {"report.json": json.dumps(report, indent=1), "report.md": as_markdown(report)}.items():
        with replacing(folder / name) as draft:
            draft.write_text(text, "utf-8")


def run(plan: list[Stage], report: dict[str, Any], folder: Path, scratch: Path, end: float) -> None:
    """Every stage has ended by `end`, on the monotonic clock."""
    results = report["stages"]
    results |= {stage.name: {"status": "not run", "seconds": 0, "output": "", "lines": []} for stage in plan}
    deadline = time.monotonic()
    a_share = (end - deadline) / sum(stage.share for stage in plan)
    for stage in plan:
        deadline += stage.share * a_share
        for so_far in progress(stage, scratch, deadline):
            results[stage.name] = so_far
            save(report, folder)
        print(f"{stage.name}: {so_far['status']}, {so_far['seconds']:.0f} s", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "gpu_report.sh", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("gpu-report"), metavar="FOLDER")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that every stage runs")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, such as nvForest's, for this run")
    parser.add_argument(
        "--only", type=lambda text: text.split(","), help="stages to run, with commas between"
    )
    parser.add_argument("--minutes", type=float, help=f"in all: {MINUTES}, or {QUICK_MINUTES} with --quick")
    parser.add_argument("--commit", help="the commit to name, where the checkout has no .git")
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage is ended too
    end = time.monotonic() + 60 * (options.minutes or (QUICK_MINUTES if options.quick else MINUTES))
    report: dict[str, Any] = {"quick": options.quick, "error": None, "facts": {}, "stages": {}}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        plan = {stage.name: stage for stage in stages(options, scratch)}
        if set(options.only or ()) - set(plan):
            parser.error(f"the stages are {', '.join(plan)}")
        options.folder.mkdir(parents=True, exist_ok=True)
        try:
            set_up(options, scratch / "site")
            report["facts"] = facts(options, scratch / "site")
        except ChildProcessError as error:
            save(report | {"error": str(error)}, options.folder)
            print(f"Nothing ran: {error}", file=sys.stderr)
            return 1
        os.environ["TMPDIR"] = name  # so that a stage that is stopped leaves no large file behind
        run(
            [plan[name] for name in plan if name in (options.only or plan)],
            report,
            options.folder,
            scratch,
            end,
        )
    print(f"Wrote {options.folder / 'report.md'} and report.json")
    return int(any(stage["status"] not in (PASSED, SKIPPED) for stage in report["stages"].values()))
