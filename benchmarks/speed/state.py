"""What `score --state` costs, in CPU time and in memory, as whole processes. Prints Markdown tables.

    python -m benchmarks state

Needs Linux or macOS. Each timed run goes on from a state that holds the rows before its own.
"""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

from benchmarks.speed.files import CLI, made, row, run, table

NIGHTS = """
import sys, numpy as np, pyarrow.parquet as pq
from gpu_iforest.jobs import ScoreOptions, score_files
model, source, folder, nights = sys.argv[1:]
day = next(pq.ParquetFile(source).iter_batches(1440))
state = f"{folder}/nights{nights}.npz"
options = ScoreOptions(f"{folder}/o.csv", "cpu", events=f"{folder}/e.csv", state=state)
for night in range(-int(nights), 0):
    times = np.datetime64("2025-01-01T00:00:00") + np.arange(1440 * night, 1440 * (night + 1))
    with pq.ParquetWriter(f"{folder}/day.parquet", day.schema) as writer:
        writer.write_batch(day.set_column(0, "time", times.astype("M8[ms]")))
    score_files(model, [f"{folder}/day.parquet"], options)
"""


def cpu_seconds(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def scoring(model: Path, source: Path) -> tuple[object, ...]:
    return (*CLI, "score", model, source, "-o", source.with_name(f"out{source.suffix}"), "--backend", "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--nights", type=int, default=365)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, earlier, state = (folder / f"{each}.npz" for each in ("model", "nights1", "state"))
        run(*CLI, "fit", made(folder, 100_000, "parquet"), "-o", model)
        run("-c", NIGHTS, model, made(folder, 100_000, "parquet"), folder, 1)

        table(
            f"Least CPU seconds of {asked.repeats} runs, {asked.rows:,} rows",
            "Format",
            "Alone",
            "With --state",
            "Added",
        )
        for suffix in ("parquet", "csv"):
            job, times = scoring(model, made(folder, asked.rows, suffix)), []
            for _ in range(asked.repeats):
                shutil.copy(earlier, state)
                times.append((cpu_seconds(*job), cpu_seconds(*job, "--state", state)))
            alone, carried = map(min, zip(*times, strict=True))
            row(suffix, f"{alone:.2f}", f"{carried:.2f}", f"{carried / alone - 1:+.0%}")

        table("Memory", "Job", "Peak, MB", "State, kB")
        for rows in (2 * asked.rows, 8 * asked.rows):
            shutil.copy(earlier, state)
            cost = run(*scoring(model, made(folder, rows, "parquet")), "--state", state)
            row(f"{rows:,} rows", f"{cost.megabytes:.0f}", f"{state.stat().st_size / 1e3:.0f}")
        for nights in (asked.nights // 10, asked.nights):
            cost = run("-c", NIGHTS, model, made(folder, 100_000, "parquet"), folder, nights)
            size = (folder / f"nights{nights}.npz").stat().st_size
            row(f"{nights} nights in one process", f"{cost.megabytes:.0f}", f"{size / 1e3:.0f}")
