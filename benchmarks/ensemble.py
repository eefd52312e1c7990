"""An ensemble beside each of its members.

    python benchmarks/ensemble.py DATA [--speed]

Every detector is fitted to at most TRAIN_ROWS rows, since a search for neighbours is slow on more.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import Case, detection, machine, markdown, real_cases, seconds
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_iforest import DetectorEnsemble, RobustIsolationForest
from gpu_iforest.arrays import spaced

TRAIN_ROWS = 3000


def neighbours(seed: int) -> Any:
    return make_pipeline(StandardScaler(), LocalOutlierFactor(novelty=True))


def both(seed: int, combine: str) -> DetectorEnsemble:
    return DetectorEnsemble([RobustIsolationForest(), neighbours(seed)], combine=combine, random_state=seed)


DETECTORS: dict[str, Callable[[int], Any]] = {
    "Robust forest": lambda seed: RobustIsolationForest(random_state=seed),
    "LocalOutlierFactor, scaled": neighbours,
    "Both, mean": partial(both, combine="mean"),
    "Both, max": partial(both, combine="max"),
}


def oddness(make: Callable[[int], Any], case: Case, seed: int) -> np.ndarray:
    return -make(seed).fit(spaced(case.train, TRAIN_ROWS)).score_samples(case.test)


def detection_table(data: Path) -> str:
    groups = real_cases(data)
    lines = [
        [
            name,
            *(
                "{:.1f} / {:.1f}".format(*detection(partial(oddness, make), cases, [0]))
                for cases in groups.values()
            ),
        ]
        for name, make in DETECTORS.items()
    ]
    return markdown(["ROC-AUC / average precision", *groups], lines)


def speed_table() -> str:
    train, test = np.split(np.random.default_rng(0).normal(size=(TRAIN_ROWS + 20_000, 16)), [TRAIN_ROWS])
    lines = []
    for name, make in DETECTORS.items():
        detector = make(0)
        fitting, scoring = (
            seconds(partial(detector.fit, train)),
            seconds(partial(detector.score_samples, test)),
        )
        lines.append([name, f"{1000 * fitting:,.0f}", f"{len(test) / scoring:,.0f}"])
    return markdown(["16 features", f"Fit to {TRAIN_ROWS:,} rows, ms", "Rows scored a second"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--speed", action="store_true", help="only the speed table")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # of sentinels and duplicates in the public tables
    print(machine(), speed_table(), sep="\n\n")
    if not arguments.speed:
        print(detection_table(arguments.data))


if __name__ == "__main__":
    main()
