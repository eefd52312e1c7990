"""Everything of a forest but its trees and normals, in the layout that the kernels read."""

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Envelope, Forest, Relations


def pack_model(forest: Forest) -> np.ndarray:
    """The bytes of `Model` in kernels/model.cuh, and of what follows it."""
    return forest.cached("cuda model", _model)


def pack_envelope(forest: Forest) -> np.ndarray:
    """The bytes of the envelope alone, if there is one."""
    model = pack_model(forest)
    return model[model.view(np.int32)[10] :]


def _model(forest: Forest) -> np.ndarray:
    relations, envelope, sizes = forest.relations, forest.envelope, np.zeros(4, np.int32)
    penalties = (0.0, 1.0) if envelope is None else (envelope.weight, envelope.breach)
    scalars = np.array([len(forest.trees) * LEAF_ONE, forest.normaliser, *penalties], np.float64)
    parts: list[np.ndarray] = [scalars, sizes, np.column_stack([forest.scaling.center, forest.scaling.scale])]
    if relations is not None:
        sizes[:2] = relations.members.shape
        parts += [relations.precision, relations.target, relations.members]
        parts.append(np.zeros(-sum(part.nbytes for part in parts) % 16, np.uint8))
    sizes[2] = sum(part.nbytes for part in parts)
    if relations is not None and envelope is not None:
        parts += _envelope(envelope, relations)
    return np.concatenate([part.ravel().view(np.uint8) for part in parts])


def _envelope(envelope: Envelope, relations: Relations) -> list[np.ndarray]:
    """`Envelope` in kernels/survey.cuh, and what follows it."""
    readings, residuals = np.stack([envelope.middle, envelope.reach, envelope.low, envelope.high], axis=-1)
    gap, feature = np.nonzero(envelope.gaps[:, 0] < envelope.gaps[:, 1])
    voids = padded(
        np.column_stack([feature, envelope.gaps[gap, :, feature].view(np.int32)]).astype(np.int32), 4
    )

    members = padded(relations.members + 1, 4) - 1
    blocks, fours = len(members), members.shape[1] // 4
    ranges = np.vstack([residuals, np.array([0, 0, -np.inf, np.inf], np.float32)])[members]  # -1 holds all
    weights = padded(padded(envelope.weights * (relations.members >= 0)[:, None], 4).swapaxes(1, 2), 4)
    # (block, member's four, member, panel, residual) -> (block, panel, member's four, member, residual)
    weights = (
        weights.reshape(blocks, fours, 4, fours, 4).transpose(0, 3, 1, 2, 4).reshape(blocks, fours, fours, 16)
    )
    features = np.maximum(members, 0).view(np.float32).reshape(blocks, 1, fours, 4).repeat(fours, axis=1)
    terms = np.concatenate([features, weights], axis=-1).reshape(blocks, fours, -1)
    sizes = np.array([len(voids), blocks * fours, fours, 0], np.int32)
    return [sizes, readings, voids, np.concatenate([ranges.reshape(blocks, fours, -1), terms], axis=-1)]


def pairs(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(..., pairs, 4) uint32: (..., terms) as each `Pair` in kernels/rows.cuh, padded with a weight of 0."""
    if places.shape[-1] % 2:
        places = np.concatenate([places, places[..., -1:]], axis=-1)
    words = places.astype(np.uint32), padded(weights.astype(np.float32), 2).view(np.uint32)
    return np.concatenate([each.reshape(*each.shape[:-1], -1, 2) for each in words], axis=-1)


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """With zeros, to a last axis whose length is a multiple."""
    zeros = np.zeros((*array.shape[:-1], -array.shape[-1] % multiple), array.dtype)
    return np.concatenate([array, zeros], axis=-1)
