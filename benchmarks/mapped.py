"""The functional and deep forests beside the robust forest and, if it is installed, PyOD's DIF.

Usage: python benchmarks/mapped.py curves DATA | deep DATA | speed
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from common import Case, detection, machine, markdown, real_cases, seconds

from gpu_iforest import (
    DeepIsolationForest,
    FunctionalIsolationForest,
    RobustIsolationForest,
    WindowIsolationForest,
)
from gpu_iforest.arrays import spaced

TRAINING_ROWS = 5000  # at most, since PyOD's DIF scores all that it is fitted to
Makers = dict[str, Callable[..., Any]]


def peer() -> Makers:
    if not (find_spec("pyod") and find_spec("torch")):
        return {}
    from pyod.models.dif import DIF

    return {"PyOD's DIF": DIF}


def scores(model: Any, rows: np.ndarray) -> np.ndarray:
    return getattr(model, "anomaly_score", model.decision_function)(rows)


def auc_table(makers: Makers, cases: dict[str, list[Case]], seeds: range) -> str:
    def score(make: Callable[..., Any], case: Case, seed: int) -> np.ndarray:
        return scores(make(random_state=seed).fit(spaced(case.train, TRAINING_ROWS)), case.test)

    rows = [
        [name, *(f"{detection(partial(score, make), each, seeds)[0]:.1f}" for each in cases.values())]
        for name, make in makers.items()
    ]
    return markdown(["AUC", *cases], rows)


def curves(data: Path) -> str:
    def read(name: str) -> list[np.ndarray]:
        return [np.loadtxt(next(data.glob(f"curves/{name}/*_{part}.*"))) for part in ("TRAIN", "TEST")]

    train, test = read("ECG200")
    cases = {
        "ECG200": [Case(train[:, 1:], test[:, 1:], test[:, 0] == -1)],
        "ECG200, normal beats": [Case(train[train[:, 0] == 1, 1:], test[:, 1:], test[:, 0] == -1)],
    }
    train, test = read("Coffee")
    cases["Coffee"] = [
        Case(train[train[:, 0] == kind, 1:], test[:, 1:], test[:, 0] != kind) for kind in (0, 1)
    ]
    makers: Makers = {
        name: partial(FunctionalIsolationForest, dictionary=name)
        for name in ("fourier", "wavelet", "brownian")
    }
    return auc_table(makers | {"robust forest": RobustIsolationForest}, cases, range(10))


def deep(data: Path) -> str:
    cases = {name: each for name, each in real_cases(data).items() if name.startswith("Tables")}
    return auc_table({"deep": DeepIsolationForest, "robust": RobustIsolationForest} | peer(), cases, range(1))


def speed() -> str:
    makers: Makers = {
        "robust": RobustIsolationForest,
        "functional": FunctionalIsolationForest,
        "window": WindowIsolationForest,
        "deep": DeepIsolationForest,
    }
    table, widths = [], (16, 96)
    for name, make in (makers | peer()).items():
        table.append([name])
        for width in widths:
            rows = np.random.default_rng(0).normal(size=(50_000 if name in makers else 2000, width))
            model = make(random_state=0).fit(rows[:512])
            table[-1].append(f"{len(rows) / seconds(partial(scores, model, rows)):,.0f}")
    return f"{machine()}\n\n" + markdown(["Rows a second", *(f"{each} features" for each in widths)], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["curves", "deep", "speed"])
    parser.add_argument("data", type=Path, nargs="?")
    arguments = parser.parse_args()
    if arguments.part != "speed" and arguments.data is None:
        parser.error(f"{arguments.part} needs the data folder")
    warnings.simplefilter("ignore")
    print(
        speed()
        if arguments.part == "speed"
        else {"curves": curves, "deep": deep}[arguments.part](arguments.data)
    )
