"""The functional and deep forests beside the robust forest, coniferest and, if it is installed, PyOD's DIF.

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
from peers import coniferest
from workloads import Workload

from gpu_iforest import (
    DeepIsolationForest,
    FunctionalIsolationForest,
    GeneralizedIsolationForest,
    RobustIsolationForest,
    WindowIsolationForest,
    backends,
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
    """Rows a second on every core, and as a multiple of coniferest's."""
    makers: Makers = {
        "robust": RobustIsolationForest,
        "window": WindowIsolationForest,
        "generalized": GeneralizedIsolationForest,
        "functional": FunctionalIsolationForest,
        "deep": DeepIsolationForest,
    }
    table: dict[str, list[str]] = {}
    widths = (16, 96)
    for width in widths:
        train, rows = Workload(rows=200_000, features=width).arrays(None)
        theirs = coniferest(n_jobs=backends.cores(), random_seed=0).fit(train)
        rates = {"coniferest": len(rows) / seconds(partial(theirs.score_samples, rows))}
        for name, make in makers.items():
            model = make(random_state=0, backend="cpu").fit(train)
            rates[name] = len(rows) / seconds(partial(scores, model, rows))
        for name, make in peer().items():
            rates[name] = 2000 / seconds(partial(scores, make(random_state=0).fit(train[:512]), rows[:2000]))
        for name, rate in rates.items():
            table.setdefault(name, [name]).append(f"{rate:,.0f} ({rate / rates['coniferest']:.3g}x)")
    head = ["Rows a second", *(f"{each} features" for each in widths)]
    return f"{machine()}\n\n" + markdown(head, list(table.values()))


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
