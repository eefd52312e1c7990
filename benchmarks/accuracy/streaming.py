"""The streaming forest beside River's HalfSpaceTrees and a robust forest that is fitted once.

    python -m benchmarks streaming DATA

Every row is scored before it is learnt. The first WARM_UP rows of a stream are not judged.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from river import anomaly, preprocessing
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import series
from benchmarks.common import Case, markdown, tables
from gpu_iforest import RobustIsolationForest, StreamingIsolationForest
from gpu_iforest.detectors.kinds.streaming import WARM_UP, WINDOW

BATCH = 100
LONG_WINDOWS = (30_000, 100_000)
STREAMS = ("shuttle", "satellite", "pendigits", "magic.gamma")
SEEDS = (0, 1, 2)


def feed(forest: StreamingIsolationForest, rows: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [forest.score_and_learn(rows[at : at + BATCH])[0] for at in range(0, len(rows), BATCH)]
    )


def streaming(rows: np.ndarray, seed: int, window: int = WINDOW) -> np.ndarray:
    return feed(StreamingIsolationForest(window=window, random_state=seed), rows)


def fitted_once(rows: np.ndarray, seed: int) -> np.ndarray:
    forest = RobustIsolationForest(random_state=seed).fit(rows[:WARM_UP])
    return np.concatenate([forest.anomaly_score(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH)])


def half_space_trees(rows: np.ndarray, seed: int) -> np.ndarray:
    """With its defaults, behind the scaler that it needs. It takes a row at a time."""
    model, scores = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=seed), []
    for row in rows.tolist():
        readings = dict(enumerate(row))
        scores.append(model.score_one(readings))
        model.learn_one(readings)
    return np.array(scores)


DETECTORS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "Streaming": streaming,
    f"Streaming, window {LONG_WINDOWS[-1]:,}": partial(streaming, window=LONG_WINDOWS[-1]),
    "Robust, fitted once": fitted_once,
    "HalfSpaceTrees": half_space_trees,
}


def shuffled(data: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    streams = {}
    for name, rows, labels in tables(data):
        if name in STREAMS:
            order = np.random.default_rng(0).permutation(len(rows))
            streams[name] = rows[order], labels[order]
    return {name: streams[name] for name in STREAMS}


def shifting() -> tuple[np.ndarray, np.ndarray]:
    """Six Gaussian sensors that all step every 10,000 rows; in 1% of rows, one is 6 sigma out."""
    rng, count = np.random.default_rng(0), 40_000
    rows = rng.normal(size=(count, 6)) + np.repeat(5 * rng.normal(size=(4, 6)), count // 4, axis=0)
    labels = rng.random(count) < 0.01
    rows[labels, rng.integers(6, size=labels.sum())] += rng.choice([-6, 6], labels.sum())
    return rows, labels


def detection_table(streams: dict[str, tuple[np.ndarray, np.ndarray]]) -> str:
    def auc(detector: Callable[..., np.ndarray], rows: np.ndarray, labels: np.ndarray) -> str:
        each = [roc_auc_score(labels[WARM_UP:], detector(rows, seed)[WARM_UP:]) for seed in SEEDS]
        return f"{100 * np.mean(each):.1f}"

    lines = [[name, *(auc(one, *stream) for one in DETECTORS.values())] for name, stream in streams.items()]
    return markdown(["ROC-AUC", *DETECTORS], lines)


def series_table(data: Path) -> str:
    """The public time series that outlast the default window. The healthy period is only learnt."""

    def verdicts(window: int, case: Case) -> series.Verdicts:
        forest = StreamingIsolationForest(window=window, random_state=0)
        return forest.partial_fit(case.train).score_and_learn(case.test)

    cases, lines = [(name, case) for name, case in series.cases(data) if len(case.train) > WINDOW], []
    for window in (WINDOW, *LONG_WINDOWS):
        figures = np.mean([*series.measure(partial(verdicts, window), cases).values()], axis=0)
        lines.append([f"{window:,}", *map(str.format, series.FORMATS, figures)])
    return markdown(["Window", *series.FIGURES], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    options = parser.parse_args()
    streams = shuffled(options.data) | {"Level steps (made)": shifting()}
    print(detection_table(streams), series_table(options.data), sep="\n")
