"""Detection and speed with a normal per node, and with the automatic extension level.

python benchmarks/generalized.py DATA [--only detection|levels|speed]
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import Case, detection, machine, markdown, real_cases, seconds
from sklearn import ensemble

from gpu_iforest import (
    DataWarning,
    ExtendedIsolationForest,
    GeneralizedIsolationForest,
    RobustIsolationForest,
)

FORESTS: dict[str, Callable[..., Any]] = {
    "scikit-learn": ensemble.IsolationForest,
    "Robust": RobustIsolationForest,
    "Extended": ExtendedIsolationForest,
    'Extended, `normals="node"`': partial(ExtendedIsolationForest, normals="node"),
    **{
        f'Generalized, `"{directions}"`': partial(GeneralizedIsolationForest, directions=directions)
        for directions in ("any", "top", "mixed")
    },
}
LEVELS = {"Level 0": 0, '`"auto"`': "auto", "Full": None}
SENSORS = 16


def measured(forest: Callable[..., Any], cases: list[Case], seeds: int) -> str:
    def score(case: Case, seed: int) -> np.ndarray:
        return -forest(random_state=seed).fit(case.train).score_samples(case.test)

    return "{:.1f} / {:.1f}".format(*detection(score, cases, range(seeds)))


def simulated(healthy: Callable[[int], np.ndarray], fault: float, rng: np.random.Generator) -> list[Case]:
    """In 100 of 2,100 scored rows, one sensor is off by `fault`."""
    test = healthy(2100)
    test[np.arange(100), rng.integers(SENSORS, size=100)] += fault * rng.choice([-1, 1], 100)
    return [Case(healthy(3000), test, np.arange(2100) < 100)]


def simulations() -> Iterator[tuple[str, list[Case]]]:
    rng = np.random.default_rng(0)

    def grouped(groups: int, rows: int) -> np.ndarray:
        shared = np.repeat(rng.normal(size=(rows, groups)), SENSORS // groups, axis=1)
        return shared + 0.2 * rng.normal(size=shared.shape)

    def switched(rows: int) -> np.ndarray:
        return rng.choice([-1, 1], (rows, SENSORS)) + 0.1 * rng.normal(size=(rows, SENSORS))

    yield "Related sensors", simulated(partial(grouped, 1), 1.5, rng)
    yield "Four groups", simulated(partial(grouped, 4), 1.5, rng)
    yield "Unrelated, Gaussian", simulated(lambda rows: rng.normal(size=(rows, SENSORS)), 5, rng)
    yield "Unrelated, on or off", simulated(switched, 1, rng)


def detection_table(cases: dict[str, list[Case]], seeds: int) -> str:
    cases = {name: cases[name] for name in list(cases)[:4]}
    rows = [
        [name, *(measured(kind, each, seeds) for each in cases.values())] for name, kind in FORESTS.items()
    ]
    return markdown(["AUC / average precision", *cases], rows)


def levels_table(cases: dict[str, list[Case]], seeds: int) -> str:
    rows = []
    for name, each in cases.items():
        auto = ExtendedIsolationForest(extension_level="auto", n_estimators=10, random_state=0)
        chosen = sorted({auto.fit(case.train).extension_level_ for case in each})
        forests = [partial(ExtendedIsolationForest, extension_level=level) for level in LEVELS.values()]
        span = f"{chosen[0]} to {chosen[-1]}" if len(chosen) > 1 else chosen[0]
        rows.append([name, *(measured(forest, each, 3 * seeds) for forest in forests), span])
    return markdown(["AUC / average precision", *LEVELS, "Level chosen"], rows)


def speed_table() -> str:
    x, rows = np.random.default_rng(0).normal(size=(100_000, SENSORS)).astype(np.float32), []
    auto = {'Extended, `extension_level="auto"`': partial(ExtendedIsolationForest, extension_level="auto")}
    for name, kind in (FORESTS | auto).items():
        forest = kind(random_state=0, n_jobs=1)
        fit, score = (seconds(partial(step, x), 0.5) for step in (forest.fit, forest.score_samples))
        rows.append([name, f"{1000 * fit:.0f}", f"{len(x) / score / 1e6:.2f}"])
    table = markdown(["Forest", "Fit, ms", "Scoring, million rows/s"], rows)
    return f"{table}\n{len(x):,} rows of {SENSORS} unrelated features, one thread. {machine()}.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", choices=["detection", "levels", "speed"])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    if arguments.only != "speed":
        if arguments.data is None:
            parser.error("give the DATA folder, or --only speed")
        cases = real_cases(arguments.data) | dict(simulations())
        for name, table in (("detection", detection_table), ("levels", levels_table)):
            if arguments.only in (None, name):
                print(table(cases, arguments.seeds), flush=True)
    if arguments.only in (None, "speed"):
        print(speed_table())


if __name__ == "__main__":
    main()
