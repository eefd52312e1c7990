"""What the benchmarks share: the public data, timing, and Markdown tables.

DATA is a folder laid out as docs/figures.md describes. None of it is part of the project.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_iforest import backends
from gpu_iforest.backends.cpu import target

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PASSED = "passed"  # of a stage of the GPU report
SCORED_ROWS = 5000
HEALTHY_ROWS = 400  # at the start of each SKAB run


class Case(NamedTuple):
    """Rows to fit to, rows to score, and the latter's labels: 1 is an anomaly."""

    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray


class Line(NamedTuple):
    """A line of a table: its text under each heading, and the measurements behind that."""

    cells: dict[str, str]
    numbers: dict[str, Any]


def tables(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The name, rows and labels of each ADBench table."""
    for path in sorted(data.glob("tabular/*.npz")):
        with np.load(path) as stored:
            yield path.stem, stored["X"].astype(float), stored["y"].ravel().astype(int)


def thinned(index: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """About SCORED_ROWS of the row numbers `index`, in proportion, with at least 30 of each class."""
    share, kept = min(1, SCORED_ROWS / len(index)), []
    for label in (0, 1):
        rows = index[labels[index] == label]
        kept.append(rng.permutation(rows)[: max(30, round(share * len(rows)))])
    return np.concatenate(kept)


def real_cases(data: Path) -> dict[str, list[Case]]:
    """The tables, fitted on all rows and on half of the normal ones, and the SKAB pump runs."""
    everything, normal, pumps = [], [], []
    for _, rows, labels in tables(data):
        rng, index = np.random.default_rng(0), np.arange(len(rows))
        test = thinned(index, labels, rng)
        everything.append(Case(rows, rows[test], labels[test]))
        train = rng.permutation(index[labels == 0])[: np.sum(labels == 0) // 2]
        test = thinned(np.setdiff1d(index, train), labels, rng)
        normal.append(Case(rows[train], rows[test], labels[test]))
    for path in sorted(data.glob("skab/*/[0-9]*.csv")):
        run = np.loadtxt(path, delimiter=";", skiprows=1, usecols=range(1, 10))
        pumps.append(Case(run[:HEALTHY_ROWS, :8], run[HEALTHY_ROWS:, :8], run[HEALTHY_ROWS:, 8]))
    return {
        "Tables, fitted on everything": everything,
        "Tables, fitted on normal rows": normal,
        "SKAB": pumps,
    }


def detection(
    score: Callable[[Case, int], np.ndarray], cases: Iterable[Case], seeds: Sequence[int] = (0, 1, 2)
) -> tuple[float, float]:
    """Mean ROC-AUC and average precision, in percent, of `score(case, seed)`: higher is odder."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    scored = ((case.labels, score(case, seed)) for case in cases for seed in seeds)
    auc, precision = np.mean(
        [(roc_auc_score(*pair), average_precision_score(*pair)) for pair in scored], axis=0
    )
    return 100 * auc, 100 * precision


def seconds(work: Callable[[], object], budget: float = 1.0) -> float:
    """The median wall time of `work`, after one call to warm up, over about `budget` seconds."""
    work()
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < 1000):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def processor() -> str:
    """Its name, usable cores and widest vectors."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    vectors = ", AVX-512" if target.AVX512 else ", AVX2" * target.AVX2
    return f"{name}, {backends.cores()} cores{vectors}"


def machine() -> str:
    return ", ".join([processor(), *(gpu.name for gpu in backends.gpus())])


def markdown(head: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) + "\n"


def tabled(lines: Sequence[Line]) -> str:
    """Markdown, under the first line's headings."""
    head = list(lines[0].cells)
    return markdown(head, ([line.cells.get(name, "") for name in head] for line in lines))


def publish(name: str, text: str) -> None:
    """Put `text` between the markers <!-- name --> and <!-- /name --> of docs/figures.md, or at its end."""
    path, start, end = DOCS / "figures.md", f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = path.read_text("utf-8").partition(start)
    path.write_text(f"{before}{start}\n{text}{end}" + (rest.partition(end)[2] or "\n"), "utf-8")


def show(name: str, text: str, write: bool) -> None:
    print(text, flush=True)
    if write:
        publish(name, text)


def accuracy_parser(about: str | None, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/figures.md")
    return parser
