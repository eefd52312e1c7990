"""How well each forest finds anomalies, beside scikit-learn's.

    python -m benchmarks tables DATA [--write] [--only ranking|alarms|dirty|maps]

With --write, the ranking, the alarms and the score maps replace those in docs/.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble

from benchmarks.accuracy.shapes import draw_maps, made_cases
from benchmarks.common import (
    DOCS,
    Case,
    accuracy_parser,
    detection,
    markdown,
    real_cases,
    show,
    tables,
    thinned,
)
from gpu_iforest import DataWarning, ExtendedIsolationForest, IsolationForest, RobustIsolationForest

FORESTS = {
    "scikit-learn": ensemble.IsolationForest,
    "standard": IsolationForest,
    "extended": ExtendedIsolationForest,
    "robust": RobustIsolationForest,
}
RIVALS = ("scikit-learn", "robust")


def scores(name: str, case: Case, seed: int, **settings: Any) -> np.ndarray:
    return -FORESTS[name](random_state=seed, **settings).fit(case.train).score_samples(case.test)


def ranking(groups: dict[str, list[Case]]) -> str:
    def cell(name: str, cases: list[Case]) -> str:
        return "{:.1f} / {:.1f}".format(*detection(partial(scores, name), cases))

    lines = [[group, *(cell(name, cases) for name in FORESTS)] for group, cases in groups.items()]
    return markdown(["AUC / average precision", *FORESTS], lines)


def dirtied(rows: np.ndarray, labels: np.ndarray, share: float) -> Case:
    """Half of each class is for testing. Training rows come from the rest, `share` of them anomalies."""
    rng = np.random.default_rng(0)
    (normal, unseen), (odd, faults) = (
        np.array_split(rng.permutation(np.flatnonzero(labels == k)), 2) for k in (0, 1)
    )
    # Where a table has too few anomalies, some repeat.
    mixed = np.r_[normal, np.resize(odd, round(len(normal) * share / (1 - share)))]
    test = thinned(np.r_[unseen, faults], labels, rng)
    return Case(rows[rng.permutation(mixed)], rows[test], labels[test])


def dirty_training(data: Path) -> str:
    sample_sizes, lines = (64, 128, 256, 512, 1024), []
    for share in (0, 0.05, 0.15):
        cases = [dirtied(rows, labels, share) for _, rows, labels in tables(data)]
        for name in RIVALS:
            found = (
                detection(partial(scores, name, max_samples=size), cases, (0, 1)) for size in sample_sizes
            )
            lines.append([f"{share:.0%}", name, *(f"{auc:.1f}" for auc, _ in found)])
    return markdown(
        ["Anomalies in training", "Forest", *(f"{size:,} samples" for size in sample_sizes)], lines
    )


def alarms(pumps: list[Case]) -> str:
    """What each default threshold flags: fresh Gaussian rows, and the pump runs."""
    rng, seeds, lines = np.random.default_rng(0), range(3), []
    faulty = np.concatenate([case.labels == 1 for _ in seeds for case in pumps])
    for name in ("scikit-learn", "extended", "robust"):
        forest, clean = FORESTS[name], []
        for count in (50, 300, 2000, 100_000):
            models = (forest(random_state=seed).fit(rng.normal(size=(count, 8))) for seed in range(10))
            clean.append(np.mean([model.predict(rng.normal(size=(20_000, 8))) == -1 for model in models]))
        runs = [
            forest(random_state=seed).fit(case.train).predict(case.test) for seed in seeds for case in pumps
        ]
        flagged = np.concatenate(runs) == -1
        lines.append(
            [
                name,
                *(f"{share:.2%}" for share in clean),
                *(f"{flagged[rows].mean():.1%}" for rows in (~faulty, faulty)),
            ]
        )
    head = [
        "Forest",
        "Clean, 50 training rows",
        "300",
        "2,000",
        "100,000",
        "SKAB false alarms",
        "SKAB recall",
    ]
    return markdown(head, lines)


def main() -> None:
    parser = accuracy_parser(__doc__)
    parser.add_argument("--only", choices=["ranking", "alarms", "dirty", "maps"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    warnings.filterwarnings("ignore", "max_samples")
    groups = real_cases(options.data) | made_cases()
    for name, table in [
        ("ranking", partial(ranking, groups)),
        ("alarms", partial(alarms, groups["SKAB"])),
        ("dirty", partial(dirty_training, options.data)),
    ]:
        if options.only in (None, name):
            show(name, table(), options.write and name != "dirty")
    if options.write and options.only in (None, "maps"):
        draw_maps({name: FORESTS[name] for name in list(FORESTS)[1:]}, DOCS / "images" / "score-maps.png")
