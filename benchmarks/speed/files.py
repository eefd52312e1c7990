"""Time the command line on files, as whole processes, and print Markdown tables.

    python -m benchmarks files                 # 2 M rows; memory at 2 M and 20 M
    python -m benchmarks files --rows 200000   # a quick look

Needs the `bench` extra, Linux or macOS, and about 6 GB of temporary space.
This process imports nothing large, since a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FEATURES, GROUPS = 16, 500
REPEAT_SECONDS = 20  # A process is not run again once it has had this long.
CLI = ("-m", "gpu_iforest")

MAKE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet
path, rows, features, groups = sys.argv[1], *map(int, sys.argv[2:])
rng, writer = np.random.default_rng(0), None
mixing = rng.normal(size=(features, features))
for start in range(0, rows, 250_000):
    count = min(250_000, rows - start)
    values = (mixing @ rng.normal(size=(features, count)) + 50).round(4)
    columns = {"time": np.datetime64("2025-01-01T00:00:00") + np.arange(start, start + count)}
    if groups:
        columns["machine"] = np.array([f"m{i}" for i in range(groups)])[rng.integers(groups, size=count)]
    table = pa.table(columns | {f"sensor_{i}": column for i, column in enumerate(values)})
    kind = pa.csv.CSVWriter if path.endswith(".csv") else pa.parquet.ParquetWriter
    writer = writer or kind(path, table.schema)
    writer.write_table(table)
writer.close()
"""
PEER = """
import pickle, sys, pandas as pd
from sklearn.ensemble import IsolationForest
import joblib
job, model, source, target = sys.argv[1:]
frame = pd.read_csv(source) if source.endswith(".csv") else pd.read_parquet(source)
sensors = frame.filter(like="sensor_")
if job == "score":
    forest = pickle.load(open(model, "rb"))
else:
    forest = IsolationForest(random_state=0).fit(sensors)
if job == "fit":
    pickle.dump(forest, open(model, "wb"))
    sys.exit()
with joblib.parallel_backend("threading", n_jobs=-1):
    scores = -forest.score_samples(sensors)
result = frame[["time"]].assign(anomaly_score=scores, is_anomaly=scores > -forest.offset_)
result.to_csv(target, index=False) if target.endswith(".csv") else result.to_parquet(target, index=False)
"""
READ = """
import sys, pyarrow.csv, pyarrow.parquet
path = sys.argv[1]
pyarrow.csv.read_csv(path) if path.endswith(".csv") else pyarrow.parquet.ParquetFile(path).read()
"""


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    megabytes: float


def run(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    """The wall time and peak memory of one Python process."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, status
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def made(folder: Path, rows: int, suffix: str, groups: int = 0) -> Path:
    """A file of made readings, which is written unless the folder has it."""
    path = folder / f"{rows}-{groups}.{suffix}"
    if not path.exists():
        run("-c", MAKE, path, rows, FEATURES, groups)
    return path


def table(title: str, *names: str) -> None:
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


class Bench:
    def __init__(self, folder: Path, rows: int, repeats: int) -> None:
        self.folder, self.rows, self.repeats = folder, rows, repeats
        self.model, self.peer_model = folder / "model.npz", folder / "peer.pickle"
        facts = json.loads(subprocess.check_output([sys.executable, *CLI, "info", "--json"]))["backends"]
        self.backends = {name: on for name, on in facts.items() if not on.startswith("unusable")}
        training = self.file(100_000, "parquet")
        run(*CLI, "fit", training, "-o", self.model)
        run("-c", PEER, "fit", self.peer_model, training, "")
        for backend in self.backends:  # Kernels are compiled once on a machine.
            run(*self.scoring(self.file(1000, "csv")), "--backend", backend)

    def file(self, rows: int, suffix: str, groups: int = 0) -> Path:
        return made(self.folder, rows, suffix, groups)

    def output(self, source: Path) -> Path:
        return self.folder / f"out{source.suffix}"

    def scoring(self, source: Path, model: Path | None = None) -> tuple[object, ...]:
        return (*CLI, "score", model or self.model, source, "-o", self.output(source))

    def best(self, *arguments: object) -> float:
        costs = [run(*arguments)]
        while len(costs) < self.repeats and sum(cost.seconds for cost in costs) < REPEAT_SECONDS:
            costs.append(run(*arguments))
        return min(costs).seconds

    def speed(self) -> None:
        table(f"Scoring {self.rows:,} rows", "Format", "Process", "Seconds", "Speed beside the script")
        for suffix in ("parquet", "csv"):
            source = self.file(self.rows, suffix)
            peer = self.best("-c", PEER, "score", self.peer_model, source, self.output(source))
            times = {"pandas and scikit-learn": peer}
            for backend in self.backends:
                times[f"gpu-iforest on {backend}"] = self.best(*self.scoring(source), "--backend", backend)
            for name, seconds in times.items():
                row(suffix, name, f"{seconds:.2f}", f"{peer / seconds:.1f}x")

    def memory(self) -> None:
        sizes = (self.rows, 10 * self.rows)
        table("Peak memory", "Job", "Format", *(f"{rows:,} rows, MB" for rows in sizes), "Growth")
        for suffix in ("parquet", "csv"):
            sources = [self.file(rows, suffix) for rows in sizes]
            jobs = {
                "fit": [(*CLI, "fit", source, "-o", self.folder / "other.npz") for source in sources],
                "score": [self.scoring(source) for source in sources],
                "detect": [(*CLI, "detect", source, "-o", self.output(source)) for source in sources],
            }
            for job, commands in jobs.items():
                small, large = (run(*command).megabytes for command in commands)
                row(job, suffix, f"{small:.0f}", f"{large:.0f}", f"{large / small - 1:+.0%}")
            sources[1].unlink()

    def start(self) -> None:
        table("Starting up", "Process", "Seconds")
        row("--help", f"{self.best(*CLI, '--help'):.3f}")
        source = self.file(1000, "csv")
        with tempfile.TemporaryDirectory() as home:  # No compiled kernel is found there.
            env = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), home)
            first = run(*CLI, "detect", source, "-o", self.output(source), env=env)
        row("detect on 1,000 rows, first run", f"{first.seconds:.2f}")
        peer = self.best("-c", PEER, "detect", "", source, self.output(source))
        row("pandas and scikit-learn on the same", f"{peer:.2f}")


def main() -> None:
    parts = ["start", "speed", "memory"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="the quickest run counts")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", type=Path, help="keep the generated files here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        # As after `pip install`, every process finds compiled bytecode, the peer's included.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        bench = Bench(folder, options.rows, options.repeats)
        print(f"{FEATURES} float64 sensors and a time; 100 trees; cpu: {bench.backends.get('cpu')}.")
        for part in options.only:
            getattr(bench, part)()
