"""Made data whose anomalies are known, and maps of the scores around two-dimensional shapes."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import Case

NORMAL, ODD = 2000, 40


def sine(rng: np.random.Generator) -> np.ndarray:
    time = rng.uniform(0, 8 * np.pi, NORMAL)
    return np.c_[time, np.sin(time) + rng.normal(0, 0.15, NORMAL)]


def band(rng: np.random.Generator) -> np.ndarray:
    return rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], NORMAL)


def made_cases() -> dict[str, list[Case]]:
    """Two draws of each. The first two kinds are fitted on everything, and the others on normal rows."""
    cases, labels = defaultdict(list), np.repeat([0, 1], [NORMAL, ODD])
    for seed in (0, 1):
        rng = np.random.default_rng(seed)
        peaks = np.pi * (rng.integers(1, 7, ODD) + 0.5) + rng.uniform(-0.5, 0.5, ODD)
        rows = np.r_[sine(rng), np.c_[peaks, -np.sign(np.sin(peaks)) * rng.uniform(0.3, 1, ODD)]]
        cases["Between a sine's peaks"].append(Case(rows, rows, labels))
        rows = np.r_[band(rng), rng.choice([-1, 1], (ODD, 1)) * [1, -1] * rng.uniform(0.8, 1.5, (ODD, 2))]
        cases["Broken correlation"].append(Case(rows, rows, labels))
        rows = np.c_[rows, rng.normal(size=(len(rows), 6))]
        cases["The same among 8 sensors"].append(Case(rows[:1000], rows[1000:], labels[1000:]))
        rows = rng.normal(size=(len(labels), 32))
        rows[NORMAL + np.arange(ODD), rng.integers(32, size=ODD)] = 10
        cases["10-sigma spike in 1 of 32"].append(Case(rows[:1000], rows[1000:], labels[1000:]))
    return cases


def draw_maps(forests: dict[str, type], path: Path) -> None:
    """A row of maps for each forest. The line is the score that 1% of the training rows pass."""
    from matplotlib.figure import Figure

    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, NORMAL)
    shapes = {
        "Diagonal band": band(rng),
        "Sine": sine(rng),
        "Ring": np.c_[np.cos(angle), np.sin(angle)] * rng.normal(1, 0.06, (NORMAL, 1)),
        "Two clusters": rng.normal(size=(NORMAL, 2)) + rng.choice([-5, 5], (NORMAL, 1)) * [1, -1],
        "Uniform square": rng.random((NORMAL, 2)),
    }
    figure = Figure(figsize=(12, 6.8), layout="constrained")
    panels = figure.subplots(len(forests), len(shapes), subplot_kw={"xticks": [], "yticks": []})
    for column, (title, rows) in zip(panels.T, shapes.items(), strict=True):
        margin = 0.25 * np.ptp(rows, axis=0)
        grid = np.meshgrid(*np.linspace(rows.min(axis=0) - margin, rows.max(axis=0) + margin, 160).T)
        column[0].set_title(title)
        for axes, forest in zip(column, forests.values(), strict=True):
            model = forest(random_state=0, contamination=0.01).fit(rows)
            scores = model.anomaly_score(np.dstack(grid).reshape(-1, 2)).reshape(grid[0].shape)
            shading = axes.contourf(*grid, scores, np.linspace(0.35, 0.85, 21), cmap="YlOrRd", extend="both")
            axes.contour(*grid, scores, [model.threshold_], colors="black", linewidths=0.8)
            axes.plot(*rows[:500].T, ".", color="#17406d", markersize=1)
    for axes, name in zip(panels[:, 0], forests, strict=True):
        axes.set_ylabel(name, fontsize=12)
    figure.colorbar(shading, ax=panels, label="anomaly score", shrink=0.6, ticks=[0.4, 0.5, 0.6, 0.7, 0.8])
    figure.savefig(path, dpi=80)
