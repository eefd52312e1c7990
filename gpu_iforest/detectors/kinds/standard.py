"""Fitting as scikit-learn's IsolationForest does: its threshold, and trees added to earlier ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.methods import tree_features
from gpu_iforest.detectors.settings import Settings
from gpu_iforest.forest import Forest, Trees
from gpu_iforest.growing.axis import grow_standard

TEXTBOOK_THRESHOLD = 0.5


def fit_standard(
    rows: Any, settings: Settings, earlier: Forest | None = None, **how: Any
) -> tuple[Detector, list[np.ndarray], list[np.ndarray | None]]:
    """Grow `earlier` to `settings.n_estimators` trees.

    Returns the detector and, for each new tree, its row numbers and its features (None is all).
    """
    kept = 0 if earlier is None else len(earlier.trees)
    run, added = (
        Fit(rows, settings, threshold=TEXTBOOK_THRESHOLD, skip=kept, **how),
        settings.n_estimators - kept,
    )
    sample = run.draw(max(added, 1))
    stats = run.method.stats(sample)
    allowed = tree_features(settings.options["max_features"], len(sample.picks), rows.shape[1], run.rng)
    forest = grow_standard(sample, stats.scaling() if earlier is None else earlier.scaling, run.rng, allowed)
    if earlier is not None:
        forest = replace(forest, trees=Trees.joined([earlier.trees, forest.trees])) if added else earlier
    features = [None] * added if allowed is None else list(allowed[:added])
    return run.detector(forest, sample, stats), list(sample.index[sample.picks[:added]]), features
