"""What a GPU can do and costs to start, and a file job and every forest on it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import Line, seconds
from benchmarks.speed import files
from benchmarks.speed.peers import finished
from benchmarks.speed.races import checked_seconds, rate
from benchmarks.speed.workloads import QUICK, Workload
from gpu_iforest.backends import choice
from gpu_iforest.estimators.base import BaseForest
from gpu_iforest.methods import METHOD_NAMES

COPIED_BYTES = 1 << 29  # many times any card's cache
FOREST_ROWS, CPU_ROWS, FILE_ROWS = 2_000_000, 100_000, 10_000_000

STARTING = """
import json, statistics, time, numpy as np
from gpu_iforest import backends, detectors
rows = np.random.default_rng(0).standard_normal((2000, 16))
settings = detectors.Settings("temporal", random_state=0)
first, second = (detectors.fit(rows, settings, backend="numpy") for _ in range(2))
def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start
times = [timed(backends.require, "cuda")]
times += [timed(each.evaluate, rows[:1], "score", "cuda") for each in (first, second)]
times.append(statistics.median(timed(first.evaluate, rows[:1], "score", "cuda") for _ in range(21)))
print(json.dumps(times))
"""


def limits(options: argparse.Namespace) -> Iterator[Line]:
    """The ceilings on the `device` and `host` tables, and the costs that "auto" assumes."""
    import cupy

    def line(what: str, shown: str, note: str, **numbers: float) -> Line:
        return Line({"What": what, "Measured": shown, "Beside": note}, numbers)

    size = 1 << 16 if options.quick else COPIED_BYTES
    pinned = np.ndarray(size, np.uint8, cupy.cuda.alloc_pinned_memory(size))
    pinned[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    there, copy = cupy.empty(size, np.uint8), cupy.empty(size, np.uint8)
    copies = {  # what is timed, the bytes that it moves, and those of a base row
        "The bus, from pinned memory": (there.set, size, 64),
        "Device memory, read and written": (lambda _: copy.__setitem__(..., there), 2 * size, 72),
    }
    for what, (work, moved, row_bytes) in copies.items():
        speed = moved / seconds(partial(finished(work), pinned), options.budget)
        most = f"at most {speed / row_bytes / 1e6:,.0f} M base rows/s"
        yield line(what, f"{speed / 1e9:,.1f} GB/s", most, bytes_a_second=speed)

    assumed = {
        "Starting CUDA": choice.CUDA_START_SECONDS,
        "A first default forest: compiled, packed and proved": choice.CUDA_FOREST_SECONDS,
        "Another of the same shape: packed": choice.CUDA_FOREST_SECONDS,
        "One host row": choice.CUDA_CALL_SECONDS,
    }
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"CUPY_CACHE_DIR": empty}
        times = json.loads(subprocess.check_output([sys.executable, "-c", STARTING], env=env))
    for (what, guess), taken in zip(assumed.items(), times, strict=True):
        yield line(what, f"{1e3 * taken:,.2f} ms", f"`auto` assumes {1e3 * guess:,g} ms", seconds=taken)


def file_job(options: argparse.Namespace) -> Iterator[Line]:
    """`score` as a whole process, beside the time that pyarrow takes only to read the file."""
    rows = 5 * QUICK.rows if options.quick else min(FILE_ROWS, options.most_rows)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name, "model.npz")

        def score(source: Path, backend: str) -> float:
            output = folder / f"scores{source.suffix}"
            return files.run(*files.CLI, "score", model, source, "-o", output, "--backend", backend).seconds

        small = files.made(folder, QUICK.rows, "parquet")
        files.run(*files.CLI, "fit", small, "-o", model)
        for backend in ("cuda", "cpu"):  # Kernels are compiled once on a machine.
            score(small, backend)
        start = score(small, "cuda")
        for suffix, count in (("parquet", rows), ("csv", rows // 5)):
            source = files.made(folder, count, suffix)
            times = {"pyarrow's read": files.run("-c", files.READ, source).seconds, "Start-up": start}
            times |= {f"`{backend}`": score(source, backend) for backend in ("cuda", "cpu")}
            cells = {name: f"{taken:.2f} s" for name, taken in times.items()}
            yield Line({"File": f"{count:,} rows of {suffix}"} | cells, {"rows": count, "seconds": times})


def forests(options: argparse.Namespace) -> Iterator[Line]:
    """Every method that the command line offers, so a new one needs no line here."""
    import cupy

    work = replace(QUICK, rows=100) if options.quick else Workload(min(FOREST_ROWS, options.most_rows))
    train, rows = work.arrays(None)
    places = {
        "On the device": (cupy.asarray(rows), "cuda"),
        "Host to host": (rows, "cuda"),
        "`cpu`": (rows[:CPU_ROWS], "cpu"),
    }
    for method in METHOD_NAMES:
        model = BaseForest.classes[method](n_estimators=work.trees, random_state=0, backend="numpy")
        model.fit(train[:2000])
        cells, rates = {"Forest": method}, {}
        for place, (given, backend) in places.items():
            taken = checked_seconds(model, given, backend, options.budget)
            cells[place], rates[place] = rate(len(given), taken), len(given) / taken
        yield Line(cells, {"rows_a_second": rates})
