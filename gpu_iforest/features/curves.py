"""Fitting a `Context`: each sensor as a sum of broken lines, one for each column of the context.

A line bends only as often as helps to predict periods of the reference that it was not fitted to.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.features.context import Context, Curves, along, placed

FITTED_ROWS = 1 << 15
FEWEST_ROWS = 20  # for each segment of a line
SEGMENTS, ALL_SEGMENTS = 64, 192  # of one line, and of them all
FOLDS, ROUNDS = 5, 3
GAIN = 0.02  # The share of the error that a finer line must remove.
WILD = 20  # times the span from the 10th to the 90th percentile, from the median: a sentinel
OUTLIER = 4.0  # spreads
LEAST_SPREAD = 0.01  # of a sensor's overall spread about its line, for where it rests at one value
LEAST_FACTOR = 0.25  # by which each further column can narrow that


@dataclass(frozen=True)
class Lines:
    """Where the rows lie on each column's `knots`, and how a coarser line is laid on those."""

    knots: list[np.ndarray]
    places: list[tuple[np.ndarray, np.ndarray]]

    def weights(self, column: int) -> np.ndarray:
        """(rows, knots): a line's height at each row is this times its heights at the knots."""
        return np.ascontiguousarray(along(np.eye(len(self.knots[column])), *self.places[column]).T)

    def coarser(self, column: int, segments: int) -> np.ndarray:
        """(knots, fewer): from the heights of a line of so many `segments`, or of a level one for 0."""
        knots = self.knots[column]
        if not segments:
            return np.ones((len(knots), 1))
        kept = knots[np.unique(np.linspace(0, len(knots) - 1, segments + 1).round().astype(np.intp))]
        return along(np.eye(len(kept)), *placed(kept, knots)).T

    def choices(self) -> list[int]:
        """Numbers of segments: 0, 1, 2, 4 and so on."""
        return [0, *(1 << n for n in range((max(map(len, self.knots)) - 2).bit_length() + 1))]


def fit_context(
    rows: np.ndarray, columns: Sequence[int], hidden: Sequence[int], as_read: Sequence[int]
) -> Context:
    """From a reference's (rows, features) in time order. The features `as_read` follow no context.

    `hidden` holds the context's `columns`, and the indicators of their states.
    """
    tame = np.column_stack([_without_sentinels(column) for column in rows.T])
    read = [column[~np.isnan(column)] for column in tame.T]
    figures = np.array([np.percentile(c, [1, 50, 99, 0, 100]) if len(c) else [np.nan] * 5 for c in read]).T
    varying = [place for place in columns if figures[3, place] < figures[4, place]]
    sample = spaced(tame[~np.isnan(tame[:, varying]).any(axis=1)], FITTED_ROWS)
    fitted, curves = {}, []
    if varying and (segments := min(len(sample) // FEWEST_ROWS, ALL_SEGMENTS) // len(varying)):
        segments = min(1 << segments.bit_length() - 1, SEGMENTS)
        knots = [_knots(sample[:, place], figures[3:, place], segments) for place in varying]
        lines = Lines(knots, [placed(k, sample[:, place]) for k, place in zip(knots, varying, strict=True)])
        weights = [lines.weights(column) for column in range(len(knots))]
        for sensor in sorted({*range(rows.shape[1])} - {*hidden, *as_read}):
            if found := _fit_sensor(sample[:, sensor], lines, weights):
                fitted[sensor] = found
        for column, place in enumerate(varying if fitted else ()):
            heights, spreads = (np.stack([each[part][column] for each in fitted.values()]) for part in (0, 1))
            curves.append(Curves(place, knots[column], heights, spreads, _end_slopes(knots[column], heights)))
    return Context(
        np.array(hidden, np.int64), np.array(list(fitted), np.int64), curves, figures[:3], figures[3:]
    )


def _without_sentinels(column: np.ndarray) -> np.ndarray:
    column = np.where(np.abs(column) < 1e100, column, np.nan)
    if not len(read := column[~np.isnan(column)]):
        return column
    low, middle, high = np.percentile(read, [10, 50, 90])
    return np.where(np.abs(column - middle) > WILD * (high - low), np.nan, column) if low < high else column


def _knots(values: np.ndarray, ends: np.ndarray, segments: int) -> np.ndarray:
    """Every distinct value if they are few, or else with as many rows between each pair."""
    inner = np.unique(values)
    if len(inner) > segments + 1:
        inner = np.quantile(values, np.linspace(0, 1, segments + 1)[1:-1], method="nearest")
    return np.unique(np.r_[ends, inner])


def _fit_sensor(
    readings: np.ndarray, lines: Lines, weights: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    """Each column's heights and spreads, or None if the context tells nothing of the sensor."""
    read = ~np.isnan(readings)
    if read.sum() < FEWEST_ROWS or not np.ptp(readings[read]):
        return None
    weights = [each[read] for each in weights] if not read.all() else weights
    middle, design = np.median(readings[read]), np.hstack(weights)
    readings, trust = readings[read] - middle, np.ones(len(design))
    step = np.diff(np.unique(readings)).min()
    for _ in range(ROUNDS):  # Each round trusts a row by the spread there, and not at all if it is far out.
        heights = _best_lines(design, readings, trust, lines)
        errors = readings - design @ np.concatenate(heights)
        spreads, spread = _spreads(errors, lines, weights, max(step / 2, 1e-6 * np.ptp(readings)))
        trust = np.where(np.abs(errors) > OUTLIER * spread, 1e-6, 1) / np.square(
            np.maximum(spread, np.median(spread) / 10)
        )
    if not any(np.ptp(each) for each in heights):
        return None
    heights[0] = heights[0] + middle
    return heights, spreads


def _folds(count: int) -> list[slice]:
    return [slice(count * fold // FOLDS, count * (fold + 1) // FOLDS) for fold in range(FOLDS)]


def _best_lines(
    design: np.ndarray, readings: np.ndarray, trust: np.ndarray, lines: Lines
) -> list[np.ndarray]:
    """Weighted least squares. Each column in turn, twice over, gets the segments that predict best."""
    both = np.column_stack([design, readings]) * np.sqrt(trust)[:, None]
    folds = np.stack([both[fold].T @ both[fold] for fold in _folds(len(both))])
    bounds = np.cumsum([0, *map(len, lines.knots)])

    def solved(products: np.ndarray, segments: list[int]) -> np.ndarray:
        """(..., knots + 1): the heights, and then -1 for the readings."""
        parts = [lines.coarser(column, count) for column, count in enumerate(segments)]
        lay = np.hstack(
            [np.pad(p, [(bounds[c], bounds[-1] - bounds[c + 1]), (0, 0)]) for c, p in enumerate(parts)]
        )
        # A slight pull between neighbouring knots carries a line over a stretch that has no rows.
        pull = np.delete(np.diff(lay, axis=0), bounds[1:-1] - 1, axis=0)
        ridge = (1e-3 * pull.T @ pull + 1e-8 * np.eye(lay.shape[1])) * np.median(trust)
        found = lay @ np.linalg.solve(
            lay.T @ products[..., :-1, :-1] @ lay + ridge, lay.T @ products[..., :-1, -1:]
        )
        return np.concatenate([found[..., 0], np.full((*found.shape[:-2], 1), -1)], axis=-1)

    def error(segments: list[int]) -> float:
        heights = solved(folds.sum(axis=0) - folds, segments)
        return float(np.einsum("fi,fij,fj", heights, folds, heights))

    segments = [0] * len(lines.knots)
    for column in [*range(len(segments))] * min(len(segments), 2):
        tried = [[*segments[:column], count, *segments[column + 1 :]] for count in lines.choices()]
        errors = np.abs([error(each) for each in tried])
        segments = tried[int(np.argmax(errors * (1 - GAIN) <= errors.min()))]
    return np.split(solved(folds.sum(axis=0), segments)[:-1], bounds[1:-1])


def _spreads(
    errors: np.ndarray, lines: Lines, weights: list[np.ndarray], least: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each column's factor in the spread of the `errors`, at its knots, and the spread at each row."""
    overall = max(float(np.sqrt(np.mean(np.minimum(errors**2, np.quantile(errors**2, 0.98))))), least)
    spread, factors, folds = np.full(len(errors), overall), [], _folds(len(errors))
    for column, at_knots in enumerate(weights):
        squares = np.square(errors / spread)
        floor = max(LEAST_SPREAD if not column else LEAST_FACTOR, least / overall) ** 2
        factor, best = np.ones(at_knots.shape[1]), np.inf
        shares = np.stack([at_knots[fold].sum(axis=0) for fold in folds])
        for _ in range(2):  # The second time, what is an outlier goes by the spread there.
            tamed, best = (
                np.minimum(squares, OUTLIER**2 * np.maximum(at_knots @ factor, 1 / OUTLIER) ** 2),
                np.inf,
            )
            sums = np.stack([tamed[fold] @ at_knots[fold] for fold in folds])
            for count in lines.choices():
                lay = lines.coarser(column, count)
                # The last is fitted to every fold, and each of the others to all but one.
                total, rows = (np.vstack([x.sum(axis=0) - x, x.sum(axis=0)]) @ lay for x in (sums, shares))
                prior = FEWEST_ROWS / (
                    FEWEST_ROWS + rows
                )  # A knot with few rows leans to the overall spread.
                found = np.sqrt(np.maximum((total + prior) / (rows + prior), floor)) @ lay.T
                loss = np.sum(sums / found[:-1] ** 2 + 2 * shares * np.log(found[:-1])) / len(errors)
                if loss < best - GAIN:
                    factor, best = found[-1], loss
        spread = spread * (at_knots @ factor)
        factors.append(factor * (1 if column else overall))
    return factors, spread


def _end_slopes(knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """(2, followers): over the outer third of the knots at each end."""
    reach = max(len(knots) // 3, 1)
    ends = ((0, reach), (-1 - reach, -1))
    return np.stack([(heights[:, b] - heights[:, a]) / (knots[b] - knots[a]) for a, b in ends])
