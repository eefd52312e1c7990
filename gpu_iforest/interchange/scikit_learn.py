"""A fitted scikit-learn IsolationForest as a model of ours. Only its public attributes are read.

From a pipeline, pass the last step. Our scores are rounded down, so a row within about 4e-8 above the
threshold is an alert there and none here. A row with every value missing gets no score. scikit-learn keeps
no training rows, so usual ranges and the expected share of alerts are estimated from the trees, and too
many alerts are a finding only 15 points above that share. There is no `estimators_samples_` or
`estimators_features_`.
"""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gpu_iforest.detectors import Detector, Model, Settings
from gpu_iforest.detectors.threshold import calibration
from gpu_iforest.forest import Forest, Scaling, Trees
from gpu_iforest.forest.forest import check_size, expected_depth, to_cuts, to_fixed
from gpu_iforest.interchange.distribution import TrainingDistribution


def imported(fitted: Any) -> Model:
    """The same trees, names and threshold. The training rows are gone, so an estimate of them stands in."""
    forest = _forest(fitted)
    training = TrainingDistribution(forest)
    reference = replace(calibration(training.scores(), -float(fitted.offset_)), rows=0)
    if fitted.contamination != "auto":
        reference = replace(
            reference, expected=float(fitted.contamination), flagged=float(fitted.contamination)
        )
    settings = Settings(
        "standard",
        len(forest.trees),
        fitted.max_samples,
        fitted.contamination,
        fitted.bootstrap,
        int(fitted.random_state) if isinstance(fitted.random_state, Integral) else None,
        {"max_features": fitted.max_features},
    )
    names = [str(name) for name in getattr(fitted, "feature_names_in_", ())]
    return Model({"": Detector(settings, forest, reference, training.usual())}, names or None)


def _forest(fitted: Any) -> Forest:
    samples, features, count = int(fitted.max_samples_), fitted.n_features_in_, len(fitted.estimators_)
    check_size(count, samples)
    depth = max(1, *(estimator.tree_.max_depth for estimator in fitted.estimators_))
    shape = (count, 1 << depth)
    cuts, missing_left = np.full(shape, np.inf, np.float32), np.ones(shape, bool)
    columns, leaves, sizes = np.zeros(shape, np.int32), np.zeros(shape, np.uint32), np.zeros(shape, np.uint32)

    for index, (estimator, subset) in enumerate(
        zip(fitted.estimators_, fitted.estimators_features_, strict=True)
    ):
        tree = estimator.tree_
        # A tree that may use every feature is given them in their own order, whatever the list says.
        subset = np.arange(features) if len(subset) == features else subset
        nodes, slots = np.array([0]), np.array([1])
        for level in range(depth + 1):
            ends = tree.children_left[nodes] < 0
            places = (slots[ends] << (depth - level)) - (1 << depth)
            sizes[index, places] = tree.n_node_samples[nodes[ends]]
            leaves[index, places] = _leaf_values(level + expected_depth(sizes[index, places]), samples)
            nodes, slots = nodes[~ends], slots[~ends]
            # Infinite readings can make a cut NaN, which sends every number right: mirror such a node.
            mirrored = np.isnan(tree.threshold[nodes])
            cuts[index, slots] = to_cuts(np.where(mirrored, np.inf, tree.threshold[nodes]))
            columns[index, slots] = subset[tree.feature[nodes]]
            missing_left[index, slots] = tree.missing_go_to_left[nodes] != mirrored
            nodes = np.r_[tree.children_left[nodes], tree.children_right[nodes]]
            slots = np.r_[2 * slots + mirrored, 2 * slots + ~mirrored]

    cast_only = Scaling(np.zeros(features), np.ones(features))
    return Forest(cast_only, Trees(cuts, leaves, sizes, columns, missing_left), samples)


def _leaf_values(paths: np.ndarray, samples: int) -> np.ndarray:
    """Path lengths in fixed point, in proportion to our rounded normaliser, and always rounded up.

    Every score then lies just below scikit-learn's, so a row tied with its threshold is no alert here either.
    """
    normaliser = expected_depth(max(samples, 2))
    relative = paths / normaliser if samples > 1 else np.ones_like(paths)
    return np.floor(relative * to_fixed(normaliser) + 1e-3) + 1
