"""Choosing an extension level from the data."""

from typing import Any

import numpy as np

from gpu_iforest.arrays import dense, spaced

ROWS = 1024
COMPARED = 512  # features whose correlations stand for those of all


def auto_level(rows: Any) -> int:
    """The level whose normals mix sqrt(width x group) features, for dense or CSR `rows`.

    The width is the features that vary, and a group is a typical feature with those that follow it.
    Only mixing sees a sensor leave its group, so sensors that all move together get every term.
    Unrelated ones get the root of their number: terms cost time, and real data gains nothing from more.
    """
    series = dense(spaced(rows, ROWS)).T
    varying = np.flatnonzero(np.fmin.reduce(series, axis=1) < np.fmax.reduce(series, axis=1))
    if len(varying) < 2:
        return 0
    group = 1 + (len(varying) - 1) * _shared_variance(series[spaced(varying, COMPARED)])
    return round(np.sqrt(len(varying) * group)) - 1


def _shared_variance(series: np.ndarray) -> float:
    """The mean squared rank correlation between rows of (features, time) `series`, beyond chance.

    Ranks keep units and outliers out of it. They are whole numbers here, so their products are exact.
    """
    features, count = series.shape
    ranks = np.zeros(series.shape)
    for ranked, values in zip(ranks, series, strict=True):
        present = ~np.isnan(values)
        _, place, ties = np.unique(values[present], return_inverse=True, return_counts=True)
        ranked[present] = (2 * np.cumsum(ties) - ties - ties.sum())[place]
    products = ranks @ ranks.T
    squares = products**2 / np.outer(np.diag(products), np.diag(products))
    mean, chance = (squares.sum() - features) / (features * (features - 1)), 1 / (count - 1)
    return float(np.clip((mean - chance) / (1 - chance), 0, 1)) if count > 2 else 0.0
