"""The less usual forests beside the robust one: on tables, and on curves. PyOD's DIF too, if it is installed.

python -m benchmarks kinds DATA [--write]
"""

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import Case, accuracy_parser, detection, markdown, real_cases, show
from gpu_iforest import (
    DeepIsolationForest,
    ExtendedIsolationForest,
    FunctionalIsolationForest,
    GeneralizedIsolationForest,
    RobustIsolationForest,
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


def tables(data: Path) -> str:
    makers: Makers = {
        "robust": RobustIsolationForest,
        "extended": ExtendedIsolationForest,
        "generalized": GeneralizedIsolationForest,
        "deep": DeepIsolationForest,
    }
    return auc_table(makers | peer(), real_cases(data), range(1))


def main() -> None:
    options = accuracy_parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    show("kinds", tables(options.data), options.write)
    show("curves", curves(options.data), options.write)
