"""The deep forest of Xu, Pang, Wang and Wang: a few trees over the outputs of each random network."""

from dataclasses import replace

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.growing.axis import grow_standard
from gpu_iforest.growing.mapping import mapped
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.statistics import Statistics
from gpu_iforest.maps import Networks
from gpu_iforest.maps.networks import ONE, Layer, feeder

UNITS = (32, 16, 8)  # of each layer
GAINS = (0.3, 0.3, 0.2)  # the spread of a unit's input over the training rows: few of them saturate it
BIAS = 2.0  # in such spreads
MEASURED_ROWS = 256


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


def grow_deep(sample: Subsamples, stats: Statistics, rng: np.random.Generator, networks: Networks) -> Forest:
    """The networks take the trees in turn. A tree's rows pass through its own network alone."""
    picks, count = sample.picks, len(networks)
    outputs = np.empty((*picks.shape, networks.outputs))
    for network in range(min(count, len(picks))):
        own, through = picks[network::count], networks.on(np, slice(network, network + 1))
        outputs[network::count] = mapped(through, sample.rows[own.ravel()]).reshape(*own.shape, -1)
    places = np.arange(picks.size)
    seen = Subsamples(outputs.reshape(picks.size, -1), places, places.reshape(picks.shape))
    trees = grow_standard(seen, _unscaled(networks.outputs), rng).trees
    first = np.arange(len(picks), dtype=np.int32) % count * networks.outputs
    trees = replace(trees, columns=first[:, None] + trees.node_columns())
    return Forest(_unscaled(networks.columns), trees, picks.shape[1])


def _unscaled(columns: int) -> Scaling:
    return Scaling(np.zeros(columns), np.ones(columns))
