"""Fitting a temporal forest's forecast and charts. Arrays are (sensors, rows), as in `forest.temporal`."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpu_iforest.forest import Limits, Scaling
from gpu_iforest.forest.columns import where
from gpu_iforest.forest.temporal import (
    CHART,
    GRID,
    LARGEST,
    LONG_CHART,
    MAX_BLOCK,
    MAX_DOUBT,
    NAN,
    RECENT,
    TERMS,
    Charts,
    Forecast,
    Past,
    chart_sums,
    forecast_terms,
    movement,
    scatter_terms,
    tamed,
)
from gpu_iforest.growing.levels import flags
from gpu_iforest.growing.relations import FAR, on_grid, related_blocks

RIDGE = 0.01
AS_READINGS = np.array([[1, -1, -1], [0, 1, 0], [0, 0, 1.0]])  # from the terms' weights to the readings'
KEPT_TERMS = 32  # in one sensor's forecast. More find no more faults, and each costs a multiplication a row
ROWS_A_MEMBER = 8  # with fewer, a block's forecast would mostly be overfitting
DOUBT = 0.25  # of the usual error: how far missing terms may move a forecast that is still made
SCARCE = 0.5  # a sensor that shows a view in fewer of the reference rows is never judged by that view
FLICKER = 2.5  # last digits
DIGIT = 2 / 3  # of a last digit: a chart that has stayed so far off throughout is one spread out
LEAST_SPREAD = 2.0**-10  # in standardised units
LEAST_VARIANCE = 1e-12  # of a term, whose whole variance is 1
LENGTHS = np.array([[CHART], [LONG_CHART]])
NOISE_SUMS = np.sqrt(np.vstack([LENGTHS, LENGTHS * RECENT / 2]))  # the spreads of the charts for pure noise


def _how_many(mask: np.ndarray) -> np.ndarray:
    """Along the last axis. NumPy counts a whole array ten times as fast as along an axis."""
    return np.apply_along_axis(np.count_nonzero, -1, mask)


def moments(values: np.ndarray, least: float | np.ndarray = LEAST_SPREAD) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of the readings along the last axis."""
    gaps, known = np.isnan(values), np.array(values, order="C")  # so that the sums are pairwise
    counts = np.maximum(values.shape[-1] - _how_many(gaps), 1)
    known[gaps] = 0
    mean = known.sum(axis=-1).astype(np.float64) / counts
    known -= mean[..., None].astype(np.float32)
    known[gaps] = 0
    squares = np.square(known, out=known).sum(axis=-1).astype(np.float64)
    return mean, np.maximum(np.sqrt(squares / counts), least)


def without_scarce(view: np.ndarray) -> np.ndarray:
    view[_how_many(~np.isnan(view)) < SCARCE * view.shape[1]] = NAN
    return view


def as_if_whole(view: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """With a sensor's own values in turn where `wanted` rows have gaps, since those rows look too tame."""
    view = view.copy()
    for values in view:
        gaps = np.isnan(values)
        if not gaps.all() and (holes := np.count_nonzero(gaps & wanted)):
            values[gaps & wanted] = np.resize(values[~gaps][::-1], holes)
    return view


def sparse_slopes(among: np.ndarray, with_readings: np.ndarray) -> np.ndarray:
    """(terms, members): least squares on the KEPT_TERMS that serve each member best.

    The arguments are a block's covariances: `among` its terms, and theirs `with_readings`.
    """
    if len(among) <= KEPT_TERMS:
        return np.linalg.solve(among, with_readings)
    kept, member = _forward_selection(among, with_readings), np.arange(with_readings.shape[1])[:, None]
    slopes = np.zeros_like(with_readings)
    systems = among[kept[:, :, None], kept[:, None]], with_readings[kept, member][..., None]
    slopes[kept, member] = np.linalg.solve(*systems)[..., 0]
    return slopes


def _forward_selection(among: np.ndarray, with_readings: np.ndarray) -> np.ndarray:
    """(members, KEPT_TERMS): each member's own terms, then one by one whichever lowers its error most."""
    member = np.arange(with_readings.shape[1])
    kept, factors = (
        np.zeros((len(member), KEPT_TERMS), np.intp),
        np.zeros((KEPT_TERMS, *with_readings.T.shape)),
    )
    # For each member, what its kept terms leave of every term's variance and covariance with the reading.
    variance, covariance = np.tile(among.diagonal(), (len(member), 1)), with_readings.T.copy()
    for step in range(KEPT_TERMS):
        gains = covariance**2 / np.maximum(variance, LEAST_VARIANCE)
        gains[member[:, None], kept[:, :step]] = -1
        kept[:, step] = best = TERMS * member + step if step < TERMS else gains.argmax(axis=1)
        spread = np.sqrt(np.maximum(variance[member, best], LEAST_VARIANCE))[:, None]
        explained = np.einsum("sm,smt->mt", factors[:step, member, best], factors[:step])
        factors[step] = (among[best] - explained) / spread
        covariance -= factors[step] * (covariance[member, best, None] / spread)
        variance -= factors[step] ** 2
    return kept


class Series:
    """Reference rows in time order, and what every forecast fitted to some of them shares.

    step, move  each sensor's last digit, standardised, and what that adds to its usual movement.
                No surprise or movement so small is evidence
    lacking     the rows that lack a whole past, or any term
    """

    def __init__(self, past: Past, rows: np.ndarray, scaling: Scaling, limits: Limits) -> None:
        bounds = np.stack(limits.whole_range[:2])
        bounds = np.where(np.isnan(bounds), [[np.inf], [-np.inf]], bounds)  # a sensor that was never read
        self.past, self.trusted = past, np.clip(scaling.apply(bounds), -LARGEST, LARGEST)
        readings = tamed(past, scaling.by_sensor(rows), self.trusted)[0]
        wild = (readings < self.trusted[0, :, None]) | (readings > self.trusted[1, :, None])
        digit = np.where(flags(limits), 0, limits.resolution)
        # A sensor that has only flickered in its last digit is judged on its level alone.
        flickers = (digit > 0) & (limits.extremes[1] - limits.extremes[0] < FLICKER * digit)
        self.readings = without_scarce(np.where(wild | flickers[:, None], NAN, readings))
        self.terms = [without_scarce(term) for term in forecast_terms(past, self.readings)]
        self.movements = without_scarce(movement(past, self.readings))
        self.step = np.minimum(digit * scaling.scale, LARGEST)
        usual = moments(self.movements)[0]
        self.move = np.sqrt(usual**2 + self.step) - usual

        columns = np.stack([*self.terms, self.readings], axis=1)
        self.mean, self.spread = moments(columns)
        columns -= self.mean[..., None].astype(np.float32)
        columns /= self.spread[..., None].astype(np.float32)
        columns[np.isnan(columns)] = 0
        self.columns = np.clip(columns, -FAR, FAR, out=columns)
        size = min(max(len(rows) // ROWS_A_MEMBER, 1), MAX_BLOCK)
        self.members = related_blocks(on_grid(columns[:, TERMS]), size)
        self.lacking = np.any([past.ages < RECENT, *(np.isnan(each).any(axis=0) for each in self.terms)], 0)

    def products(self, rows: np.ndarray) -> np.ndarray:
        """For each block, the sums of products of its columns and a column of ones. They are exact."""
        found, wanted = [], self.columns.take(rows, axis=2)
        for members in self.members:
            columns = wanted[members]
            columns[members < 0] = 0
            columns = on_grid(np.vstack([columns.reshape(-1, len(rows)), np.ones(len(rows), np.float32)]))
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
        slopes = np.stack(list(map(sparse_slopes, known[..., terms] + RIDGE * penalty, known[..., ~terms])))
        weights = slopes.reshape(blocks, size, TERMS, size) / spread[..., :TERMS, None]
        weights *= spread[:, None, None, :, TERMS]
        weights[np.abs(weights) < 1 / LARGEST] = 0
        typical = mean + centre.reshape(mean.shape) * spread
        offset = typical[..., TERMS] - np.einsum("bjt,bjti->bi", typical[..., :TERMS], weights)

        weights, offset = (np.clip(each, -LARGEST, LARGEST).astype(np.float32) for each in (weights, offset))
        draft = Forecast(self.trusted, self.members, weights, 0 * weights, offset, 0 * self.trusted[0])
        errors = self.readings - draft.expected(self.terms)
        own_past = ~np.isnan(self.terms[1])
        own_past = seen & (own_past | ~own_past.any(axis=1, keepdims=True))
        error = moments(where(~own_past, NAN, errors), np.maximum(self.step / 2, LEAST_SPREAD))[1]
        shifts = weights * np.hypot(mean, spread)[..., :TERMS, None] / error[members][:, None, None]
        doubts = np.minimum(np.rint((shifts / DOUBT) ** 2 * MAX_DOUBT), MAX_DOUBT + 1)
        fitted = replace(draft, doubts=doubts.astype(np.float32), reach=(1 / error).astype(np.float32))
        surprises, at = errors * fitted.reach[:, None], np.flatnonzero(self.lacking)
        doubtful = fitted.doubtful(Past(self.past.ages[at]), [term.take(at, axis=1) for term in self.terms])
        surprises[:, at] = np.where(doubtful, NAN, surprises[:, at])
        watched = ~np.isnan(without_scarce(surprises)).all(axis=1)
        return replace(fitted, reach=fitted.reach * watched), surprises

    def charts(
        self, forecast: Forecast, surprises: np.ndarray, movements: np.ndarray, seen: np.ndarray
    ) -> Charts:
        """Fit to the rows marked `seen`, whose `surprises` are from forecasts that had not seen them."""
        fitted = partial(np.compress, seen, axis=1)  # Indexing would lay the rows out the slow way round.
        middle, spread = moments(fitted(movements), np.maximum(self.move / np.sqrt(RECENT), LEAST_SPREAD))
        moved = (movements - middle[:, None].astype(np.float32)) / spread[:, None].astype(np.float32)
        sums = (fitted(each) / GRID for view in (surprises, moved) for each in chart_sums(self.past, view))
        sizes = [np.hypot(*moments(each)) for each in sums]
        digits = DIGIT * np.vstack([LENGTHS * self.step * forecast.reach, LENGTHS * self.move / spread])
        spreads = np.maximum(sizes, np.maximum(NOISE_SUMS, digits)) * GRID
        reach = np.vstack([~np.isnan(movements).all(axis=1) / spread, 1 / spreads])
        scatter = np.rint(moments(scatter_terms(fitted(surprises)))[0])
        return Charts(*(each.astype(np.float32) for each in (scatter, middle, reach)))
