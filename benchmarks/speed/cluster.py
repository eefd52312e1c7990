"""Time one Dask worker against two, each held to one core, and print a Markdown table.

    python -m benchmarks cluster                    # 16 M rows
    python -m benchmarks cluster --workers 1 2 4 8

Needs the `dask` extra, Linux, and about 5 GB of temporary space.
"""

import argparse
import filecmp
import os
import tempfile
import time
from pathlib import Path

from distributed import Client

from benchmarks.speed.files import FEATURES, MAKE, row, run, table
from gpu_iforest.detectors import Settings
from gpu_iforest.jobs import Cluster, ScoreOptions, fit_files, score_files
from gpu_iforest.tasks.score.cluster import local_cluster

FILES = 8
CORES = sorted(os.sched_getaffinity(0))


def hold_to_one_core(dask_worker: object) -> None:
    """Each worker then stands for a small machine of its own."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {CORES[dask_worker.name % len(CORES)]})


def timed(
    model: Path, source: Path, output: str, cluster: Cluster | None, repeats: int
) -> tuple[float, float]:
    """The least wall time, and this process's CPU time in that run. The first run only warms up."""
    times = []
    for _ in range(repeats + 1):
        wall, cpu = time.perf_counter(), time.process_time()
        score_files(model, [source], ScoreOptions(output, "cpu"), cluster=cluster)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return min(times[1:])


def measure(folder: Path, rows: int, counts: list[int], repeats: int) -> None:
    model, large, many = folder / "model.npz", folder / "large.parquet", folder / "many"
    many.mkdir()
    run("-c", MAKE, large, rows, FEATURES, 0)
    for number in range(FILES):
        run("-c", MAKE, many / f"{number}.parquet", rows // FILES, FEATURES, 0)
    fit_files([many / "0.parquet"], str(model), Settings(random_state=0))
    jobs = {
        f"{FILES} files to a folder": (many, "/", "/0.parquet"),
        "one file to one": (large, ".parquet", ".parquet"),
    }

    names = ("Job", "Workers", "Seconds", "M rows/s", "Speed-up", "Client's CPU seconds")
    table(f"{rows:,} rows of Parquet, {FEATURES} float64 sensors and a time", *names)
    for job, (source, ending, checked) in jobs.items():
        wall, _ = timed(model, source, f"{folder}/local{ending}", None, repeats)
        row(
            job, f"none: a local job on {len(CORES)} cores", f"{wall:.2f}", f"{rows / wall / 1e6:.1f}", "", ""
        )
        first = None
        for count in counts:
            with local_cluster(count) as workers, Client(workers) as client:
                client.run(hold_to_one_core)
                wall, cpu = timed(model, source, f"{folder}/spread{ending}", Cluster(client), repeats)
            if not filecmp.cmp(f"{folder}/local{checked}", f"{folder}/spread{checked}", shallow=False):
                raise SystemExit("the cluster's results differ from the local job's")
            first = first or wall
            row(
                job,
                str(count),
                f"{wall:.2f}",
                f"{rows / wall / 1e6:.1f}",
                f"{first / wall:.2f}x",
                f"{cpu:.2f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=16_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3, help="the quickest run counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), options.rows, options.workers, options.repeats)
