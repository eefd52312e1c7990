"""Everything of a forest but its trees and normals, in the layout that the kernels read."""

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Envelope, Forest, Relations


def pack_model(forest: Forest) -> np.ndarray:
    """The bytes of `Model` in kernels/model.cuh."""
    relations, envelope = forest.relations, forest.envelope
    penalties = (0.0, 1.0) if envelope is None else (envelope.weight, envelope.breach)
    scalars = np.array([len(forest.trees) * LEAF_ONE, forest.normaliser, *penalties], np.float64)
    fields = [scalars, forest.scaling.center, forest.scaling.scale]
    if relations is not None:
        fields += [relations.members, relations.precision, relations.target]
        if envelope is not None:
            fields.append(pack_limits(envelope, relations))
    return np.concatenate([padded(field.ravel().view(np.uint8), 16) for field in fields])


def pack_limits(envelope: Envelope, relations: Relations) -> np.ndarray:
    """(blocks, size, words) float32: each member's `Limits`."""
    ranges = np.stack([envelope.middle, envelope.reach, envelope.low, envelope.high], axis=-1)
    everything = np.array(
        [[0, 0, -np.inf, np.inf] * 2 + [0] * len(envelope.void)], np.float32
    )  # for member -1
    known = np.vstack([np.hstack([*ranges, envelope.void.T]), everything])[relations.members]
    return padded(np.concatenate([known[..., :8], envelope.weights, known[..., 8:]], axis=-1), 4)


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """With zeros, to a last axis whose length is a multiple."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])
