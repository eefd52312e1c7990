"""Fit on a healthy period, then judge what follows, beside simple baselines, on five public benchmarks.

    python -m benchmarks series DATA [--write]

The product is run as a user runs it: `fit` and `score` on rows with their times. No figure is
point-adjusted, and each benchmark counts once in a mean. With --write, the tables replace those in
docs/figures.md.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.common import HEALTHY_ROWS, Case, accuracy_parser, markdown, show
from gpu_iforest import Monitor

RECOVERY_ROWS = 20  # Alerts this soon after a fault are neither right nor false.
EVENT_GAP = 10  # False alerts at most this many rows apart are one false event.
FIGURES = (
    "AUC",
    "Average precision",
    "False alerts",
    "False events per 1,000 rows",
    "Recall",
    "Faults found",
)
FORMATS = ("{:.1f}", "{:.1f}", "{:.1f}%", "{:.1f}", "{:.0f}%", "{:.0f}%")

Verdicts = tuple[np.ndarray, np.ndarray]  # scores, higher for odder rows, and alerts


def stored_cases(folder: Path) -> Iterator[tuple[str, Case]]:
    for path in sorted(folder.glob("*/*.npz")):
        with np.load(path) as stored:
            train, test = stored["train"].astype(float), stored["test"].astype(float)
            yield path.parent.name, Case(train, test, stored["y"] == 1)


def fault_spans(labels: np.ndarray) -> np.ndarray:
    """(faults, 2): each one's first row, and the row after its last."""
    return np.flatnonzero(np.diff(np.r_[0, labels, 0].astype(int))).reshape(-1, 2)


def cases(data: Path) -> Iterator[tuple[str, Case]]:
    yield from stored_cases(data / "series")
    for path in sorted(data.glob("skab/*/[0-9]*.csv")):
        train, test = np.split(
            np.loadtxt(path, delimiter=";", skiprows=1, usecols=range(1, 10)), [HEALTHY_ROWS]
        )
        yield "skab", Case(train[:, :8], test[:, :8], test[:, 8] == 1)


def product(case: Case, method: str = "auto") -> Verdicts:
    train, test = (
        pd.DataFrame(rows, pd.date_range(start, periods=len(rows), freq="min")).add_prefix("s")
        for rows, start in ((case.train, "2024-01-01"), (case.test, "2024-06-01"))
    )
    with warnings.catch_warnings(action="ignore"):
        found = Monitor(method=method).fit(train).score(test).rows
    return found.anomaly_score.to_numpy(), found.is_anomaly.to_numpy(bool)


def scikit_learn(case: Case) -> Verdicts:
    forest = IsolationForest(random_state=0, contamination=0.001).fit(case.train)
    return -forest.score_samples(case.test), forest.predict(case.test) == -1


def mahalanobis(case: Case, span: int = 1) -> Verdicts:
    """Hotelling's T-squared, the process engineer's baseline, with a moving average over `span` rows."""
    train = case.train
    centre, spread = train.mean(axis=0), np.where(train.std(axis=0) > 1e-9, train.std(axis=0), 0.01)
    precision = np.linalg.inv(np.cov(((train - centre) / spread).T) + 1e-3 * np.eye(train.shape[1]))

    def score(rows: np.ndarray) -> np.ndarray:
        z = (rows - centre) / spread
        return pd.Series(np.log1p((z @ precision * z).sum(axis=1))).ewm(span=span).mean().to_numpy()

    scores = score(case.test)
    return scores, scores > np.quantile(score(train), 0.999)


DETECTORS: dict[str, Callable[[Case], Verdicts]] = {
    "scikit-learn": scikit_learn,
    "Mahalanobis distance": mahalanobis,
    "Mahalanobis distance, smoothed": partial(mahalanobis, span=10),
    "`--method robust`": partial(product, method="robust"),
    "The default": product,
}


def measure(detect: Callable[[Case], Verdicts], every: Iterable[tuple[str, Case]]) -> dict[str, np.ndarray]:
    """Each benchmark's FIGURES."""
    ranks: dict[str, list[tuple[float, float]]] = defaultdict(list)
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(7))
    for name, case in every:
        (scores, alerts), faulty = detect(case), case.labels
        ranks[name].append((roc_auc_score(faulty, scores), average_precision_score(faulty, scores)))
        spans = fault_spans(faulty)
        healthy = np.ones(len(faulty), bool)
        for start, end in spans:
            healthy[start : end + RECOVERY_ROWS] = False
        wrong = np.flatnonzero(alerts & healthy)
        apart = np.count_nonzero(np.diff(wrong, prepend=-np.inf) > EVENT_GAP)
        caught = sum(alerts[start:end].any() for start, end in spans)
        counts[name] += (
            len(wrong),
            apart,
            healthy.sum(),
            alerts[faulty].sum(),
            faulty.sum(),
            caught,
            len(spans),
        )
    return {
        name: 100
        * np.r_[np.mean(ranks[name], axis=0), false / good, 10 * events / good, hits / bad, found / faults]
        for name, (false, events, good, hits, bad, found, faults) in counts.items()
    }


def cells(figures: np.ndarray) -> list[str]:
    return list(map(str.format, FORMATS, figures))


def losses(found: dict[str, dict[str, np.ndarray]]) -> str:
    """Where another detector ranks better than the default, and where the default's false alerts are many."""
    ours, lines = found["The default"], []
    for name, figures in ours.items():
        best = max(found, key=lambda title: found[title][name][0])
        if (lead := found[best][name][0] - figures[0]) >= 0.05:
            lines.append(f"- On {name}, {best} is ahead by {lead:.1f} points of AUC.\n")
        if figures[2] > 5:
            lines.append(f"- On {name}, the default flags {figures[2]:.0f}% of the healthy rows.\n")
    return "\nWhere we lose:\n\n" + "".join(lines) if lines else ""


def main() -> None:
    parser = accuracy_parser(__doc__)
    options = parser.parse_args()
    if not (every := list(cases(options.data))):
        parser.error(f"{options.data} has no series/ or skab/; see docs/figures.md")
    found = {title: measure(detect, every) for title, detect in DETECTORS.items()}
    names = list(dict.fromkeys(name for name, _ in every))
    means = [[title, *cells(np.mean(list(each.values()), axis=0))] for title, each in found.items()]
    rivals = ("scikit-learn", "Mahalanobis distance, smoothed", "The default")
    rows = [[name, title, *cells(found[title][name])] for name in names for title in rivals]
    for marker, text in (
        ("series", markdown([f"Mean of {len(names)} benchmarks", *FIGURES], means) + losses(found)),
        ("series-each", markdown(["Benchmark", "Detector", *FIGURES], rows)),
    ):
        show(marker, text, options.write)
