"""The deep forest, whose score weighs a row's path by its distance from the cuts along it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from gpu_iforest.backends import Output
from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.mapped import MappedDetector
from gpu_iforest.detectors.methods import METHODS, Method
from gpu_iforest.detectors.settings import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.forest.score import half_power
from gpu_iforest.growing.deep import draw_networks, grow_deep
from gpu_iforest.maps import Networks
from gpu_iforest.maps.networks import MAX_NETWORKS, ONE


@dataclass(frozen=True, eq=False)
class DeepDetector(MappedDetector):
    map_kind = Networks
    host_cells = 1 << 16
    effort = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        cuts = self.forest.trees.cuts
        self.require(self.forest.normals is None, "each node must test one output")
        self.require((np.abs(cuts[cuts < np.inf]) <= ONE).all(), "cuts must lie among the outputs")

    @staticmethod
    def scorer(forest: Forest, xp: Any, output: Output, backend: str) -> Callable[[Any], Any]:
        key = ("walk", None if xp is np else xp.cuda.Device().id)
        if key not in forest.cache:
            walk = MatmulWalk(forest, xp)
            if xp is not np:
                import_module("gpu_iforest.backends.cuda.memory").offer_to_streams(walk, vars(walk))
            forest.cache[key] = walk
        return partial(_walked, forest.cache[key], output)


def _walked(walk: MatmulWalk, output: Output, columns: Any) -> Any:
    """The usual score times the mean distance from the cuts met, as a share of the outputs' whole range."""
    xp, columns = walk.xp, columns.astype(np.float32)
    empty = xp.isnan(columns[:, 0])
    if output != "score":
        return walk.evaluate(columns, xp.where(empty, np.nan, 1.0), output)
    distance, splits = xp.zeros((2, walk.trees, len(columns)), np.float32)
    for values, cuts, node in walk.steps(columns):  # noqa: B007
        live = cuts < np.inf
        distance += xp.abs(values - xp.minimum(cuts, np.float32(ONE))) * live
        splits += live
    # Whole numbers sum alike in any order.
    distances = xp.rint(distance / xp.maximum(splits, np.float32(1))).sum(axis=0, dtype=np.float64)
    paths = walk.leaf_values.take(node).sum(axis=0, dtype=np.int64) / np.float64(walk.trees * LEAF_ONE)
    return half_power(paths / walk.normaliser) * (distances / (2 * ONE * walk.trees))


def _fit(run: Fit) -> Detector:
    networks = (run.method.options | run.settings.options)["n_networks"]
    require_count("n_networks", networks)
    if networks > MAX_NETWORKS:
        raise InputError(f"n_networks must be at most {MAX_NETWORKS:,}; got {networks:,}")
    return DeepDetector.fitted(run, partial(draw_networks, count=min(networks, run.settings.n_estimators)))


METHODS["deep"] = Method(grow_deep, {"n_networks": 50}, fit=_fit)
