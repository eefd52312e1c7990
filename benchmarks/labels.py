"""What ten labels of each kind gain, and what they cost.

python benchmarks/labels.py DATA [--only detection|speed]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import Case, detection, machine, markdown, seconds, tables, thinned
from coniferest.pineforest import PineForest

from gpu_iforest import (
    DataWarning,
    ExtendedIsolationForest,
    GeneralizedIsolationForest,
    RobustIsolationForest,
)

FORESTS: dict[str, Callable[..., Any]] = {
    "PineForest": lambda random_state, n_jobs=-1: PineForest(random_seed=random_state, n_jobs=n_jobs),
    "Robust": RobustIsolationForest,
    "Extended": ExtendedIsolationForest,
    "Generalized": GeneralizedIsolationForest,
}
KNOWN = 10


def labelled(rows: np.ndarray, truth: np.ndarray, seed: int) -> tuple[Case, np.ndarray]:
    """Label KNOWN random rows of each class, or half of a smaller one. Only the others are scored."""
    rng, labels = np.random.default_rng(seed), np.zeros(len(rows), int)
    for label, members in ((-1, np.flatnonzero(truth == 1)), (1, np.flatnonzero(truth == 0))):
        labels[rng.permutation(members)[: min(KNOWN, len(members) // 2)]] = label
    test = thinned(np.flatnonzero(labels == 0), truth, rng)
    return Case(rows, rows[test], truth[test]), labels


def other_fault(seed: int) -> tuple[Case, np.ndarray]:
    """Of 16 sensors, the first reads 5 sigma high in the known anomalies, and another in the scored ones."""
    rng = np.random.default_rng(seed)
    train, test, labels = rng.normal(size=(3000, 16)), rng.normal(size=(2100, 16)), np.zeros(3000, int)
    train[:KNOWN, 0] += 5
    labels[:KNOWN], labels[-KNOWN:] = -1, 1
    test[np.arange(100), rng.integers(1, 16, 100)] += 5
    return Case(train, test, np.arange(2100) < 100), labels


def precision(kind: Callable[..., Any], case: Case, labels: np.ndarray | None, seed: int) -> float:
    forest = kind(random_state=seed).fit(case.train, labels=labels)
    return detection(lambda case, _: -forest.score_samples(case.test), [case], [seed])[1]


def detection_table(data: Path, seeds: int) -> str:
    sets = [partial(labelled, rows, truth) for _, rows, truth in tables(data)]
    draws = [[draw(seed) for seed in range(seeds)] for draw in (*sets, other_fault)]
    lines = []
    for name, kind in FORESTS.items():
        results = [
            [
                [precision(kind, case, given, seed) for given in (None, labels)]
                for seed, (case, labels) in runs
            ]
            for runs in map(enumerate, draws)
        ]
        *real, other = np.mean(results, axis=1)
        (without, steered), better = np.mean(real, axis=0), sum(after > before for before, after in real)
        cells = [f"{without:.1f}", f"{steered:.1f}", f"{steered - without:+.1f}", f"{better} of {len(real)}"]
        lines.append([name, *cells, "{:.1f} to {:.1f}".format(*other)])
    head = ["Average precision", "No labels", "Labels", "Gain", "Tables improved", "Another kind of fault"]
    return markdown(head, lines)


def speed_table() -> str:
    x, labels = np.random.default_rng(0).normal(size=(100_000, 16)), np.zeros(100_000, int)
    x[:KNOWN, :3] += 2
    labels[:KNOWN], labels[-KNOWN:] = -1, 1

    def fitted(kind: Callable[..., Any], given: np.ndarray | None) -> Any:
        return kind(random_state=0, n_jobs=1).fit(x, labels=given)

    lines = []
    for name, kind in FORESTS.items():
        fits = [f"{1000 * seconds(partial(fitted, kind, given), 0.5):.0f}" for given in (None, labels)]
        rate = len(x) / seconds(partial(fitted(kind, labels).score_samples, x), 0.5)
        lines.append([name, *fits, f"{rate / 1e6:.2f}"])
    table = markdown(["Forest", "Fit, ms", "Fit with labels, ms", "Then scoring, million rows/s"], lines)
    return f"{table}\n{len(x):,} rows of 16 features, one thread. {machine()}.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", choices=["detection", "speed"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    warnings.filterwarnings("ignore", "population should be")  # PineForest, on tables under 256 rows
    if arguments.only != "speed":
        if arguments.data is None:
            parser.error("give the DATA folder, or --only speed")
        print(detection_table(arguments.data, arguments.seeds), flush=True)
    if arguments.only != "detection":
        print(speed_table())


if __name__ == "__main__":
    main()
