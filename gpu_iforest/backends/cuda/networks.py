"""The deep forest on a GPU. The matmul is the first layer of every network."""

import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, Gather
from gpu_iforest.backends.cuda.mapped import CudaMappedScorer, Feed, Multiplied
from gpu_iforest.forest import Forest
from gpu_iforest.forest.networks import LIMIT, ONE, Networks


class CudaNetworksScorer(CudaMappedScorer):
    @staticmethod
    def engine_for(forest: Forest, networks: Networks) -> Engine:
        count, (first, *later) = len(networks), networks.layers
        matrix = first.weights.reshape(-1, networks.features)
        feed = Feed(forest, networks.scaling, matrix, LIMIT=LIMIT, GRID=ONE, BRIDGED=0)
        spare = np.zeros((count, 1), np.int32)  # so that networks of one layer have something to upload
        weights = np.hstack([*(layer.weights.reshape(count, -1) for layer in later), spare])
        scales = np.hstack([np.dstack([layer.gain, layer.offset]) for layer in networks.layers])
        units = [layer.weights.shape[1] for layer in networks.layers]
        defines = {
            "NETWORKS": count,
            "FIRST": units[0],
            "LATER": "".join(f", {each}" for each in units[1:]),
            "WIDEST": max(units),
            "SUM": "int" if max(units) * 128 * ONE < 2**31 else "long long",
            "ONE": ONE,
            "WEIGHTS": weights.shape[1],
            "UNITS": sum(units),
        }
        walk = Gather(forest, distance_unit=int(2 * ONE))
        return Multiplied(forest, feed, walk, "layers", defines, weights.ravel(), scales.ravel())
