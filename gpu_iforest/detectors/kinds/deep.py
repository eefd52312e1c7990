"""The deep forest of Xu, Pang, Wang and Wang: a few trees over the outputs of each small random network.

The networks work in fixed point. A score weighs a row's path by its distance from the cuts along it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors.detector import require_count
from gpu_iforest.detectors.kinds.standard import grow_standard
from gpu_iforest.detectors.mapped import MappedDetector, MappedFit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.forest.maps import mapped
from gpu_iforest.forest.networks import ONE, Layer, Networks, fed

MAX_NETWORKS = 4096
UNITS = (32, 16, 8)  # of each layer
GAINS = (0.3, 0.3, 0.2)  # the spread of a unit's input over the training rows: few of them saturate it
BIAS = 2.0  # in such spreads
MEASURED_ROWS = 256


@dataclass(frozen=True, eq=False)
class DeepDetector(MappedDetector):
    column_map: Networks

    def __post_init__(self) -> None:
        super().__post_init__()
        cuts = self.forest.trees.cuts
        self.require(self.forest.envelope is None, "it has no envelope")
        self.require(self.forest.normals is None, "each node must test one output")
        self.require((np.abs(cuts[cuts < np.inf]) <= ONE).all(), "cuts must lie among the outputs")


class DeepFit(MappedFit):
    options: ClassVar = {"n_networks": 50}
    detector_type = DeepDetector

    def draw_map(self) -> Networks:
        networks = self.option("n_networks")
        require_count("n_networks", networks)
        if networks > MAX_NETWORKS:
            raise InputError(f"n_networks must be at most {MAX_NETWORKS:,}; got {networks:,}")
        return _networks(
            self.sample.rows, self.stats.scaling(), self.rng, min(networks, self.settings.n_estimators)
        )

    def grow(self) -> Forest:
        """The networks take the trees in turn. A tree's rows pass through its own network alone."""
        networks: Networks = self.column_map
        rows, picks, count = self.sample.rows, self.sample.picks, len(networks)
        outputs = np.empty((*picks.shape, networks.outputs))
        for network in range(min(count, len(picks))):
            own, through = picks[network::count], partial(networks, networks=slice(network, network + 1))
            outputs[network::count] = mapped(through, rows[own.ravel()]).reshape(*own.shape, -1)
        seen, places = outputs.reshape(picks.size, -1), np.arange(picks.size).reshape(picks.shape)
        trees = grow_standard(seen, places, _unscaled(networks.outputs), self.rng).trees
        first = np.arange(len(picks), dtype=np.int32) % count * networks.outputs
        trees = replace(trees, columns=first[:, None] + trees.node_columns())
        return Forest(_unscaled(networks.columns), trees, picks.shape[1])


def _networks(rows: Any, scaling: Scaling, rng: np.random.Generator, count: int) -> Networks:
    """Gaussian weights. Each unit is centred and scaled on training rows, so that none is dead or linear."""
    layers = []
    values = mapped(lambda some: fed(scaling, some).T, spaced(rows, MEASURED_ROWS)).T
    for depth, (units, gain) in enumerate(zip(UNITS, GAINS, strict=True), 1):
        weights = np.clip(np.rint(32 * rng.standard_normal((count, units, values.shape[-2]))), -127, 127)
        sums = weights @ values
        middle = np.median(sums, axis=2, keepdims=True)
        spread = np.abs(sums - middle).mean(axis=2, keepdims=True)
        gains = gain / np.where(spread > 0, spread, 32 * ONE)
        bias = BIAS * gain * rng.standard_normal(middle.shape) * (depth < len(UNITS))
        layers.append(Layer(weights.astype(np.int8), gains, bias - middle * gains))
        values = layers[-1](values)
    return Networks(scaling, layers)


def _unscaled(columns: int) -> Scaling:
    return Scaling(np.zeros(columns), np.ones(columns))
