"""Jobs as plants have them, each against the plainest job on the same rows.

    python -m benchmarks jobs [PART ...] [--write]

Commands are timed as whole processes, and `Monitor` within one. All use the default forest.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import Line, accuracy_parser, machine, seconds, show, tabled
from benchmarks.speed.files import CLI, READ, made, run
from benchmarks.speed.ratios import TURNS, as_long, fitted, quickest, score
from gpu_iforest import Monitor, load
from gpu_iforest.health.blame import BLAME, Blamer
from gpu_iforest.health.blindness import Sight

DAY, DAYS, OLD_FILES = 1440, 300, 1000
ROWS, REFERENCE_ROWS, MACHINES = 2_000_000, 100_000, 400


def minutes(rows: int, sensors: int = 16) -> pd.DataFrame:
    """Correlated readings, a minute apart."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(sensors, sensors)) @ rng.normal(size=(sensors, rows)) + 50
    times = pd.date_range("2020-01-01", periods=rows, freq="min", name="time", unit="s")
    return pd.DataFrame(values.T.round(4), times).add_prefix("sensor_")


def written(frame: pd.DataFrame, path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame.reset_index(), preserve_index=False), path)
    return path


def by_day(frame: pd.DataFrame, folder: Path) -> Path:
    for start in range(0, len(frame), DAY):
        written(frame[start : start + DAY], folder / f"{frame.index[start]:%F}.csv")
    return folder


def formats(folder: Path) -> Iterator[Line]:
    model = fitted(made(folder, REFERENCE_ROWS, "parquet"), "default")
    for suffix, name in (("parquet", "Parquet"), ("csv", "CSV")):
        source = made(folder, ROWS, suffix)
        ours, reading = quickest(score(model, source), ("-c", READ, source))
        yield as_long(f"`score`, {ROWS:,} rows of {name}", ours, "pyarrow only reading", reading)


def days(folder: Path) -> Iterator[Line]:
    frame = minutes(DAYS * DAY)
    sources = by_day(frame, folder / "days"), written(frame, folder / "days.csv")
    model, scores = folder / "days.npz", folder / "scores.csv"
    for name, words in (("fit", ("-o", model)), ("score", ("-o", scores))):
        many, one = quickest(*((*CLI, name, *[model] * (name == "score"), each, *words) for each in sources))
        yield as_long(f"`{name}`, {DAYS} daily CSV files", many, "one file", one)


def fleet(folder: Path) -> Iterator[Line]:
    sources = made(folder, ROWS, "parquet", MACHINES), made(folder, ROWS, "parquet")
    models = fitted(sources[0], "fleet", "--by", "machine"), fitted(sources[1], "single")
    many, one = quickest(*map(score, models, sources))
    yield as_long(f"`score`, a fleet of {MACHINES}, {ROWS:,} rows", many, "one machine", one)


def nights(folder: Path) -> Iterator[Line]:
    """Both states have had every earlier day, but one folder has been emptied since."""
    frame, state, earlier = minutes((OLD_FILES + 1) * DAY), folder / "state.npz", folder / "earlier.npz"
    full = by_day(frame[:-DAY], folder / "full")
    model = fitted(written(frame[:REFERENCE_ROWS], folder / "reference.csv"), "nights")
    earlier.unlink(missing_ok=True)
    (full / f"{frame.index[-1]:%F}.csv").unlink(missing_ok=True)
    run(*CLI, "score", model, full, "-o", folder / "first.parquet", "--state", earlier)
    sources, times = [by_day(frame[-DAY:], each) for each in (full, folder / "emptied")], []
    for source in sources * 2 * TURNS:
        shutil.copy(earlier, state)
        times.append(run(*CLI, "score", model, source, "-o", f"{folder}/scores/", "--state", state).seconds)
    yield as_long(f"A night, beside {OLD_FILES:,} old files", min(times[::2]), "none", min(times[1::2]))


def frames(folder: Path) -> Iterator[Line]:
    for sensors in (16, 51):
        frame = minutes(REFERENCE_ROWS + 1_000_000, sensors)
        monitor, later = Monitor().fit(frame[:REFERENCE_ROWS]), frame[REFERENCE_ROWS:]
        monitor.save(folder / "frames.npz")
        ours = seconds(lambda monitor=monitor, later=later: monitor.score(later).rows, 3)
        theirs = seconds(partial(load(folder / "frames.npz").anomaly_score, later), 3)
        yield as_long(f"`Monitor.score`, a million rows of {sensors} sensors", ours, "the estimator", theirs)


def incidents(folder: Path) -> Iterator[Line]:
    """The same job with the search for blame and for blindness taken out, within one process."""
    frame, source = minutes(REFERENCE_ROWS + ROWS), folder / "incidents.parquet"
    monitor, later = Monitor().fit(frame[:REFERENCE_ROWS]), frame[REFERENCE_ROWS:].copy()

    def job(watching: bool) -> float:
        with ExitStack() as stack:
            if not watching:
                stack.enter_context(patch.object(Blamer, "blames", return_value=np.empty(0, BLAME)))
                stack.enter_context(patch.object(Sight, "observe", return_value={}))
                stack.enter_context(patch.object(Sight, "update"))
            start = time.perf_counter()
            monitor.score(source, output=folder / "scores.parquet")
            return time.perf_counter() - start

    for name, shift in (("healthy", 0), ("wholly alerting", 30)):
        later["sensor_0"] += shift
        later.reset_index().to_parquet(source)
        ours, without = np.min([(job(True), job(False)) for _ in range(2 * TURNS)], axis=0)
        yield as_long(f"A {name} Parquet job, less its start-up", ours, "with no incidents", without)


PARTS = {part.__name__: part for part in (formats, days, fleet, nights, frames, incidents)}


def main() -> None:
    parser = accuracy_parser(__doc__, data=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--folder", type=Path, help="keep the generated files here, for the next run")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.folder or Path(temporary)).mkdir(parents=True, exist_ok=True)
        lines = [line for name in options.parts or PARTS for line in PARTS[name](folder)]
    show("jobs", f"{tabled(lines)}\n{machine()}.\n", options.write)
