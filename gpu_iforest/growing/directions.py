"""What the oblique rules make their normals with."""

import numpy as np

from gpu_iforest.forest import Normals
from gpu_iforest.forest.columns import NORMAL_L1


def to_integers(directions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round directions at random, without bias, to int8 whose magnitudes sum to NORMAL_L1 (or 0)."""
    edges = np.cumsum(np.abs(directions), axis=-1, dtype=np.float64)
    total = np.maximum(edges[..., -1:], np.finfo(np.float64).tiny)
    edges = (edges / total * NORMAL_L1 + rng.uniform(1e-9, 1 - 1e-9, total.shape)).astype(np.int8)
    edges[..., 1:] -= edges[..., :-1]
    return np.copysign(edges, directions).astype(np.int8)


def picked(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From each row of `table`, the entries at its row of `places`: a quicker `take_along_axis`."""
    return table.take(places + np.arange(0, table.size, table.shape[1])[:, None])


def some_of(wanted: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` random places in each row of the mask `wanted`, wanted ones first, and which those are."""
    places = np.argsort(rng.random(wanted.shape) - wanted, axis=1)[:, :count]
    return places.astype(np.int32), picked(wanted, places)


def some_varying(rows: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` random features of each node's (nodes, rows, features), varying ones first, and which vary."""
    return some_of((rows != rows[:, :1]).any(axis=1), count, rng)


def trimmed(features: np.ndarray, weights: np.ndarray, terms: int) -> Normals:
    """Normals of `terms` terms, from wider ones that have no more weights than that other than 0."""
    kept = np.argsort(weights == 0, axis=1, kind="stable")[:, :terms]
    return Normals(picked(features, kept), picked(weights, kept))
