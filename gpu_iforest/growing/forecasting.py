"""Fitting a temporal forest's forecast and charts. Arrays are (sensors, rows), as in `forest.views`."""

from dataclasses import replace

import numpy as np

from gpu_iforest.forest import Limits, Scaling
from gpu_iforest.forest.temporal import GRID, Charts, chart_sums, scatter_terms
from gpu_iforest.forest.views import (
    CHART,
    LARGEST,
    LONG_CHART,
    MAX_BLOCK,
    MAX_DOUBT,
    NAN,
    RECENT,
    TERMS,
    Forecast,
    Past,
    forecast_terms,
    movement,
    tamed,
)
from gpu_iforest.growing.levels import flags
from gpu_iforest.growing.relations import FAR, on_grid, related_blocks

RIDGE = 0.01
AS_READINGS = np.array([[1, -1, -1], [0, 1, 0], [0, 0, 1.0]])  # from the terms' weights to the readings'
ROWS_A_MEMBER = 8  # with fewer, a block's forecast would mostly be overfitting
DOUBT = 0.25  # of the usual error: how far missing terms may move a forecast that is still made
LEAST_SPREAD = 2.0**-10  # in standardised units
NOISE_SUMS = np.sqrt(np.outer([1, RECENT // 2], [CHART, LONG_CHART]).reshape(4, 1))  # for pure noise


def moments(values: np.ndarray, least: float | np.ndarray = LEAST_SPREAD) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of the readings along the last axis."""
    read = ~np.isnan(values)
    counts, known = np.maximum(np.count_nonzero(read, axis=-1), 1), np.where(read, values, np.float32(0))
    mean = known.sum(axis=-1, dtype=np.float64) / counts
    known -= mean[..., None].astype(np.float32)
    known *= read
    return mean, np.maximum(np.sqrt(np.square(known).sum(axis=-1, dtype=np.float64) / counts), least)


class Series:
    """Reference rows in time order, and what every forecast fitted to some of them shares.

    step  each sensor's last digit, standardised: no surprise or movement that small is evidence
    """

    def __init__(self, past: Past, rows: np.ndarray, scaling: Scaling, limits: Limits) -> None:
        bounds = np.stack(limits.whole_range[:2])
        bounds = np.where(np.isnan(bounds), [[np.inf], [-np.inf]], bounds)  # a sensor that was never read
        self.past, self.trusted = past, np.clip(scaling.apply(bounds), -LARGEST, LARGEST)
        readings = tamed(past, np.ascontiguousarray(scaling.apply(rows).T), self.trusted)[0]
        wild = (readings < self.trusted[0, :, None]) | (readings > self.trusted[1, :, None])
        self.readings = np.where(wild, NAN, readings)
        self.terms, self.movements = forecast_terms(past, self.readings), movement(past, self.readings)
        self.step = np.minimum(np.where(flags(limits), 0, limits.resolution) * scaling.scale, LARGEST)
        self.least_move = np.sqrt(self.step / RECENT)

        columns = np.stack([*self.terms, self.readings], axis=1)
        self.mean, self.spread = moments(columns)
        columns -= self.mean[..., None].astype(np.float32)
        columns /= self.spread[..., None].astype(np.float32)
        self.columns = on_grid(np.clip(past.filled(columns), -FAR, FAR))
        self.members = related_blocks(
            self.columns[:, TERMS], min(max(len(rows) // ROWS_A_MEMBER, 1), MAX_BLOCK)
        )

    def products(self, rows: np.ndarray) -> np.ndarray:
        """For each block, the sums of products of its columns and a column of ones. They are exact."""
        found = []
        for members in self.members:
            columns = self.columns[members[:, None, None], np.arange(TERMS + 1)[:, None], rows]
            columns[members < 0] = 0
            columns = np.vstack([columns.reshape(-1, len(rows)), np.ones(len(rows))])
            found.append(columns @ columns.T)
        return np.stack(found)

    def forecast(self, products: np.ndarray, seen: np.ndarray) -> tuple[Forecast, np.ndarray]:
        """The ridge regression from the `products` of the rows marked `seen`, and every row's surprises."""
        (blocks, size), members = self.members.shape, np.maximum(self.members, 0)
        mean, spread = self.mean[members], self.spread[members]
        products = products / products[:, -1:, -1:]
        centre = products[:, -1, :-1]
        covariance = products[:, :-1, :-1] - centre[:, :, None] * centre[:, None]
        terms = np.arange(covariance.shape[1]) % (TERMS + 1) < TERMS
        # Shrinking the weights of the readings themselves keeps a smooth sensor's noise from being amplified.
        units = AS_READINGS * (spread[..., TERMS, None] / spread[..., :TERMS])[:, :, None]
        penalty = np.einsum("bjrs,bjrt,jk->bjskt", units, units, np.eye(size)).reshape(
            blocks, -1, TERMS * size
        )
        known = covariance[:, terms]
        slopes = np.linalg.solve(known[..., terms] + RIDGE * penalty, known[..., ~terms])
        weights = slopes.reshape(blocks, size, TERMS, size) / spread[..., :TERMS, None]
        weights *= spread[:, None, None, :, TERMS]
        weights[np.abs(weights) < 1 / LARGEST] = 0
        typical = mean + centre.reshape(mean.shape) * spread
        offset = typical[..., TERMS] - np.einsum("bjt,bjti->bi", typical[..., :TERMS], weights)

        weights, offset = (np.clip(each, -LARGEST, LARGEST).astype(np.float32) for each in (weights, offset))
        draft = Forecast(self.trusted, self.members, weights, 0 * weights, offset, 0 * self.trusted[0])
        errors = self.readings - draft.expected(self.past, self.terms)
        own_past = seen & ~np.isnan(self.terms[1])
        error = moments(np.where(own_past, errors, NAN), np.maximum(self.step / 2, LEAST_SPREAD))[1]
        shifts = weights * np.hypot(mean, spread)[..., :TERMS, None] / error[members][:, None, None]
        doubts = np.minimum(np.rint((shifts / DOUBT) ** 2 * MAX_DOUBT), MAX_DOUBT + 1)
        fitted = replace(draft, doubts=doubts.astype(np.float32), reach=(1 / error).astype(np.float32))
        return fitted, np.where(fitted.doubtful(self.past, self.terms), NAN, errors * fitted.reach[:, None])

    def charts(self, surprises: np.ndarray, seen: np.ndarray) -> Charts:
        """Fit to the rows marked `seen`, whose `surprises` are from forecasts that had not seen them."""
        least = np.maximum(self.least_move, LEAST_SPREAD)
        middle, spread = moments(self.movements[:, seen], least)
        moved = (self.movements - middle[:, None].astype(np.float32)) / spread[:, None].astype(np.float32)
        sums = (
            np.stack([each[:, seen] for view in (surprises, moved) for each in chart_sums(self.past, view)])
            / GRID
        )
        spreads = np.maximum(np.hypot(*moments(sums)), NOISE_SUMS) * GRID
        scatter = np.rint(moments(scatter_terms(self.past, surprises[:, seen]))[0])
        return Charts(
            *(each.astype(np.float32) for each in (scatter, middle, 1 / np.vstack([spread, spreads])))
        )
