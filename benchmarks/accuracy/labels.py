"""What ten labels of each kind gain, and what they cost on another kind of fault.

python -m benchmarks labels DATA [--write]
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from coniferest.pineforest import PineForest

from benchmarks.common import Case, accuracy_parser, detection, markdown, show, tables, thinned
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


def main() -> None:
    parser = accuracy_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    warnings.filterwarnings("ignore", "population should be")  # PineForest, on tables under 256 rows
    show("labels", detection_table(options.data, options.seeds), options.write)
