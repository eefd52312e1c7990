"""The deep forest of Xu, Pang, Wang and Wang: a few trees over the outputs of each small random network.

The networks work in fixed point. A score weighs a row's path by its distance from the cuts along it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.backends import Output
from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.detectors.kinds.standard import grow_standard
from gpu_iforest.detectors.mapped import (
    MAX_INPUTS,
    ColumnMap,
    MappedDetector,
    MappedFit,
    Mapper,
    mapped,
    squared_shares,
    standardiser,
)
from gpu_iforest.detectors.settings import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.forest import LEAF_ONE, Forest, Record, Scaling
from gpu_iforest.forest.score import half_power
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.statistics import Statistics

ONE = 2.0**16  # a unit's output is a whole number from -ONE to ONE
LIMIT = 2.0**12  # of a standardised reading; the first layer's sums stay below 2**53
MAX_UNITS = 1024
MAX_NETWORKS = 4096
UNITS = (32, 16, 8)  # of each layer
GAINS = (0.3, 0.3, 0.2)  # the spread of a unit's input over the training rows: few of them saturate it
BIAS = 2.0  # in such spreads
MEASURED_ROWS = 256


@dataclass(frozen=True, eq=False)
class Layer(Record):
    """A unit's output is softsign(gain * (weights @ inputs) + offset).

    weights       (networks, units, inputs) int8
    gain, offset  (networks, units, 1) float64
    """

    weights: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    def __post_init__(self) -> None:
        networks, units, _ = self.require_array("weights", np.int8, None, None, None)
        self.require(0 < units <= MAX_UNITS, f"a layer has 1 to {MAX_UNITS} units")
        for name in ("gain", "offset"):
            self.require_array(name, np.float64, networks, units, 1)
            self.require_within(name, -1e30, 1e30)

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.weights.astype(np.float64)

    def on(self, xp: Any = np, networks: slice = slice(None)) -> Callable[[Any], Any]:
        """From ([networks,] inputs, rows) to (networks, units, rows)."""
        matrix, gain, offset = (xp.asarray(part[networks]) for part in (self.matrix, self.gain, self.offset))

        def apply(inputs: Any) -> Any:
            sums = matrix @ inputs
            sums *= gain
            sums += offset
            # Libraries round tanh differently. Softsign has its shape, and the same bits everywhere.
            size = xp.abs(sums)
            size += 1
            sums /= size
            sums *= ONE
            return xp.rint(sums, out=sums)

        return apply


@dataclass(frozen=True, eq=False)
class Networks(ColumnMap):
    """Its columns are each network's outputs in turn. A missing reading counts as the median."""

    scaling: Scaling
    layers: list[Layer]

    def __post_init__(self) -> None:
        self.require_kind("scaling", Scaling)
        self.require_kind("layers", list)
        self.require(self.features <= MAX_INPUTS, f"there are at most {MAX_INPUTS:,} inputs")
        self.require(self.layers and all(isinstance(layer, Layer) for layer in self.layers), "no layers")
        inputs = self.features
        for layer in self.layers:
            inputs = layer.require_array("weights", np.int8, len(self), None, inputs)[1]

    def __len__(self) -> int:
        return len(self.layers[0].weights)

    @property
    def features(self) -> int:
        return len(self.scaling.center)

    @property
    def outputs(self) -> int:
        return self.layers[-1].weights.shape[1]

    @property
    def columns(self) -> int:
        return len(self) * self.outputs

    def on(self, xp: Any = np, networks: slice = slice(None)) -> Mapper:
        inputs, layers = feeder(self.scaling, xp), [layer.on(xp, networks) for layer in self.layers]

        def apply(rows: Any) -> Any:
            values = inputs(rows)
            for layer in layers:
                values = layer(values)
            return values.reshape(-1, len(rows)).T

        return apply

    def names(self, features: list[str]) -> list[str]:
        return [f"network {at // self.outputs} output {at % self.outputs}" for at in range(self.columns)]

    def credited(self, shares: np.ndarray) -> np.ndarray:
        shares = shares.reshape(*shares.shape[:-1], len(self), 1, self.outputs)
        for layer in reversed(self.layers):
            shares = shares @ squared_shares(layer.weights)
        return shares.sum(axis=(-3, -2))


def feeder(scaling: Scaling, xp: Any = np) -> Mapper:
    """From float64 rows to the first layer's (features, rows) inputs. Only an empty row keeps its NaN."""
    standardised = standardiser(scaling, LIMIT, xp)

    def apply(rows: Any) -> Any:
        gaps = xp.isnan(rows)
        gaps &= ~gaps.all(axis=1, keepdims=True)
        return xp.ascontiguousarray(xp.where(gaps, 0.0, xp.rint(standardised(rows) * ONE)).T)

    return apply


@dataclass(frozen=True, eq=False)
class DeepDetector(MappedDetector):
    map_kind = Networks
    host_cells = 1 << 16
    effort = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        cuts = self.forest.trees.cuts
        self.require(self.forest.envelope is None, "it has no envelope")
        self.require(self.forest.normals is None, "each node must test one output")
        self.require((np.abs(cuts[cuts < np.inf]) <= ONE).all(), "cuts must lie among the outputs")

    def scorer(self, xp: Any, output: Output, backend: str) -> Callable[[Any], Any]:
        forest, key = self.forest, ("walk", None if xp is np else xp.cuda.Device().id)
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
        return walk.results(columns, xp.where(empty, np.nan, 1.0), output)
    distance, splits = xp.zeros((2, walk.trees, len(columns)), np.float32)
    for values, cuts, node in walk.steps(columns):  # noqa: B007
        live = cuts < np.inf
        distance += xp.abs(values - xp.minimum(cuts, np.float32(ONE))) * live
        splits += live
    # Whole numbers sum alike in any order.
    distances = xp.rint(distance / xp.maximum(splits, np.float32(1))).sum(axis=0, dtype=np.float64)
    paths = walk.leaf_values.take(node).sum(axis=0, dtype=np.int64) / np.float64(walk.trees * LEAF_ONE)
    return half_power(paths / walk.normaliser) * (distances / (2 * ONE * walk.trees))


class DeepFit(MappedFit):
    options: ClassVar = {"n_networks": 50}
    detector_type = DeepDetector

    def draw_map(self, sample: Subsamples, stats: Statistics) -> Networks:
        networks = self.option("n_networks")
        require_count("n_networks", networks)
        if networks > MAX_NETWORKS:
            raise InputError(f"n_networks must be at most {MAX_NETWORKS:,}; got {networks:,}")
        return draw_networks(sample, stats, self.rng, min(networks, self.settings.n_estimators))

    def grow(self, sample: Subsamples, stats: Statistics) -> Forest:
        """The networks take the trees in turn. A tree's rows pass through its own network alone."""
        networks: Networks = self.column_map
        picks, count = sample.picks, len(networks)
        outputs = np.empty((*picks.shape, networks.outputs))
        for network in range(min(count, len(picks))):
            own, through = picks[network::count], networks.on(np, slice(network, network + 1))
            outputs[network::count] = mapped(through, sample.rows[own.ravel()]).reshape(*own.shape, -1)
        places = np.arange(picks.size)
        seen = Subsamples(outputs.reshape(picks.size, -1), places, places.reshape(picks.shape))
        trees = grow_standard(seen, _unscaled(networks.outputs), self.rng).trees
        first = np.arange(len(picks), dtype=np.int32) % count * networks.outputs
        trees = replace(trees, columns=first[:, None] + trees.node_columns())
        return Forest(_unscaled(networks.columns), trees, picks.shape[1])


def draw_networks(sample: Subsamples, stats: Statistics, rng: np.random.Generator, count: int) -> Networks:
    """Gaussian weights. Each unit is centred and scaled on training rows, so that none is dead or linear."""
    scaling, layers = stats.scaling(), []
    values = mapped(lambda rows: feeder(scaling)(rows).T, spaced(sample.rows, MEASURED_ROWS)).T
    for depth, (units, gain) in enumerate(zip(UNITS, GAINS, strict=True), 1):
        weights = np.clip(np.rint(32 * rng.standard_normal((count, units, values.shape[-2]))), -127, 127)
        sums = weights @ values
        middle = np.median(sums, axis=2, keepdims=True)
        spread = np.abs(sums - middle).mean(axis=2, keepdims=True)
        gains = gain / np.where(spread > 0, spread, 32 * ONE)
        bias = BIAS * gain * rng.standard_normal(middle.shape) * (depth < len(UNITS))
        layers.append(Layer(weights.astype(np.int8), gains, bias - middle * gains))
        values = layers[-1].on()(values)
    return Networks(scaling, layers)


def _unscaled(columns: int) -> Scaling:
    return Scaling(np.zeros(columns), np.ones(columns))
