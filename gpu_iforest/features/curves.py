"""Fitting a `Context`: each sensor as a sum of broken lines, one for each column of the context.

A line bends only as often as helps to predict periods of the reference that it was not fitted to.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.features.clock import KNOTS, clock_shapes
from gpu_iforest.features.context import Context, Curves, along, placed
from gpu_iforest.growing.statistics import Statistics

FITTED_ROWS = 1 << 15
FEWEST_ROWS = 20  # for each segment of a line
SEGMENTS, ALL_SEGMENTS = 64, 192  # of one line, and of them all
FOLDS, ROUNDS = 5, 3
GAIN = 0.02  # The share of the error that a finer line must remove.
OUTLIER = 4.0  # spreads
LEAST_SPREAD = 0.01  # of a sensor's overall spread about its line, for where it rests at one value
LEAST_FACTOR = 0.25  # by which each further column can narrow that


class Line(NamedTuple):
    """One column of the context, and where the rows lie on its `knots`, as `placed` gives it.

    `shapes` are the forms that it may take, from level to finest: each lays a few heights on the knots.
    """

    knots: np.ndarray
    shapes: list[np.ndarray]
    segment: np.ndarray
    part: np.ndarray

    def at(self, heights: np.ndarray) -> np.ndarray:
        return along(heights, self.segment, self.part)

    def ends(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The knots below and above each row, and their shares in its height."""
        return [(self.segment, 1 - self.part), (self.segment + 1, self.part)]

    def sums(self, values: np.ndarray | float) -> np.ndarray:
        """(folds, knots): the rows' `values`, shared among the knots."""
        size = len(self.knots)
        return sum((_by_fold(knot, share * values, size) for knot, share in self.ends()), np.zeros(size))


def fit_context(
    rows: np.ndarray,
    columns: Sequence[int],
    hidden: Sequence[int],
    as_read: Sequence[int],
    clock: int | None = None,
) -> Context:
    """From a reference's (rows, features) in time order. The features `as_read` follow no context.

    `hidden` holds the context's `columns`, and the indicators of their states. `clock` is the one of those
    columns, if any, that `hour_of_week` made.
    """
    stats = Statistics.of(rows)
    extremes = stats.limits.extremes
    rows = np.where(stats.sentinels(rows) | ~(np.abs(rows, dtype=np.float64) < 1e100), np.nan, rows)
    varying = [place for place in columns if -1e100 < extremes[0, place] < extremes[1, place] < 1e100]
    sample = spaced(rows[~np.isnan(rows[:, varying]).any(axis=1)], FITTED_ROWS).astype(np.float64)
    fitted, curves = {}, []
    if varying and (segments := min(len(sample) // FEWEST_ROWS, ALL_SEGMENTS) // len(varying)):
        lines = []
        for place in varying:
            values = sample[:, place]
            knots = KNOTS if place == clock else _knots(values, extremes[:, place], segments)
            shapes = clock_shapes(values) if place == clock else _shapes(knots)
            lines.append(Line(knots, shapes, *placed(knots, values)))
        for sensor in sorted({*range(rows.shape[1])} - {*hidden, *as_read}):
            if found := _fit_sensor(sample[:, sensor], lines):
                fitted[sensor] = found
        for column, place in enumerate(varying if fitted else ()):
            heights, spreads = (np.stack([each[part][column] for each in fitted.values()]) for part in (0, 1))
            knots = lines[column].knots
            curves.append(Curves(place, knots, heights, spreads, _end_slopes(knots, heights)))
    followers = np.array(list(fitted), np.int64)
    context = Context(np.array(hidden, np.int64), followers, curves, stats.usual, extremes)
    residuals = context.residuals(rows)[:, followers]
    low, high = (end.reduce(residuals, initial=0) for end in (np.fmin, np.fmax))
    readings = np.stack(stats.limits.whole_range[:2])[:, followers]
    return replace(context, whole_range=np.stack([readings, [2 * low - high, 2 * high - low]]))


def _knots(values: np.ndarray, ends: np.ndarray, segments: int) -> np.ndarray:
    """Every distinct value if they are few, or else with as many rows between each pair."""
    inner, segments = np.unique(values), min(1 << segments.bit_length() - 1, SEGMENTS)
    if len(inner) > segments + 1:
        inner = np.quantile(values, np.linspace(0, 1, segments + 1)[1:-1], method="nearest")
    return np.unique(np.r_[ends, inner])


def _shapes(knots: np.ndarray) -> list[np.ndarray]:
    """(knots, fewer) each: a level line, then those of 1, 2, 4 and more segments."""
    shapes = [np.ones((len(knots), 1))]
    for power in range((len(knots) - 2).bit_length() + 1):
        kept = knots[np.unique(np.linspace(0, len(knots) - 1, 2**power + 1).round().astype(np.intp))]
        shapes.append(along(np.eye(len(kept)), *placed(kept, knots)).T)
    return shapes


def _fit_sensor(readings: np.ndarray, lines: list[Line]) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    """Each column's heights and spreads, or None if the context tells nothing of the sensor."""
    read = ~np.isnan(readings)
    if read.sum() < FEWEST_ROWS or not (span := np.ptp(readings[read])) > 1e-100:
        return None
    lines = [line._replace(segment=line.segment[read], part=line.part[read]) for line in lines]
    middle = np.median(readings[read])
    readings, trust = readings[read] - middle, np.ones(read.sum())
    least = max(np.diff(np.unique(readings)).min() / 2, 1e-6 * span)
    for _ in range(ROUNDS):  # Each round trusts a row by the spread there, and not at all if it is far out.
        heights = _best_lines(readings, trust, lines)
        errors = readings - sum(map(Line.at, lines, heights))
        spreads, spread = _spreads(errors, lines, least)
        trust = np.where(np.abs(errors) > OUTLIER * spread, 1e-6, 1)
        trust /= np.square(np.maximum(spread, np.median(spread) / 10))
    if not any(np.ptp(each) for each in heights):
        return None
    heights[0] = heights[0] + middle
    return heights, spreads


def _by_fold(places: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """(folds, size): the sums of the rows' `values` at their `places`, in each period of the reference."""
    folds = np.arange(len(places)) * FOLDS // len(places)
    return np.bincount(folds * size + places, values, FOLDS * size).reshape(FOLDS, size)


def _best_lines(readings: np.ndarray, trust: np.ndarray, lines: list[Line]) -> list[np.ndarray]:
    """Weighted least squares. Each column in turn, twice over, gets the shape that predicts best."""
    bounds = np.cumsum([0, *(len(line.knots) for line in lines)])
    spans, typical = [*map(slice, bounds, bounds[1:])], np.median(trust)
    products = np.zeros((FOLDS, bounds[-1], bounds[-1]))
    for (one, rows), (other, columns) in product(zip(lines, spans, strict=True), repeat=2):
        block = products[:, rows, columns]
        for (row, share), (column, others) in product(one.ends(), other.ends()):
            sums = _by_fold(row * block.shape[2] + column, share * others * trust, block[0].size)
            block += sums.reshape(block.shape)
    targets = np.hstack([line.sums(readings * trust) for line in lines])[..., None]

    def solved(chosen: list[int]) -> tuple[float, np.ndarray]:
        """The error on periods left out, and the heights fitted to them all."""
        parts = [line.shapes[at] for line, at in zip(lines, chosen, strict=True)]
        lay = np.hstack(
            [np.pad(p, [(s.start, bounds[-1] - s.stop), (0, 0)]) for s, p in zip(spans, parts, strict=True)]
        )
        # A slight pull between neighbouring knots carries a line over a stretch that has no rows.
        pull = np.delete(np.diff(lay, axis=0), bounds[1:-1] - 1, axis=0)
        ridge = (1e-3 * pull.T @ pull + 1e-8 * np.eye(lay.shape[1])) * typical
        square, target = lay.T @ products @ lay, lay.T @ targets
        found = np.linalg.solve(_all_but_one(square) + ridge, _all_but_one(target))
        error = np.sum(found[:-1] * (square @ found[:-1] - 2 * target)) + readings**2 @ trust
        return abs(error), lay @ found[-1, :, 0]

    chosen = [0] * len(lines)
    for column in [*range(len(lines))] * min(len(lines), 2):
        tried = [
            solved([*chosen[:column], at, *chosen[column + 1 :]]) for at in range(len(lines[column].shapes))
        ]
        errors = np.array([error for error, _ in tried])
        chosen[column] = int(np.argmax(errors * (1 - GAIN) <= errors.min()))
        heights = tried[chosen[column]][1]
    return np.split(heights, bounds[1:-1])


def _all_but_one(folds: np.ndarray) -> np.ndarray:
    """The sums that leave out each of the `folds` in turn, and then the sum of all."""
    total = folds.sum(axis=0, keepdims=True)
    return np.concatenate([total - folds, total])


def _spreads(errors: np.ndarray, lines: list[Line], least: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Each column's factor in the spread of the `errors`, at its knots, and the spread at each row."""
    overall = max(float(np.sqrt(np.mean(np.minimum(errors**2, np.quantile(errors**2, 0.98))))), least)
    spread, factors = np.full(len(errors), overall), []
    for column, line in enumerate(lines):
        squares, shares, factor = np.square(errors / spread), line.sums(1.0), np.ones(len(line.knots))
        floor = max(LEAST_SPREAD if not column else LEAST_FACTOR, least / overall) ** 2
        for _ in range(2):  # The second time, what is an outlier goes by the spread there.
            sums, best = line.sums(np.minimum(squares, np.maximum(OUTLIER * line.at(factor), 1) ** 2)), np.inf
            for shape in line.shapes:
                total, rows = _all_but_one(sums) @ shape, _all_but_one(shares) @ shape
                # A knot with few rows leans to the overall spread.
                prior = FEWEST_ROWS / (FEWEST_ROWS + rows)
                found = np.sqrt(np.maximum((total + prior) / (rows + prior), floor)) @ shape.T
                loss = np.sum(sums / found[:-1] ** 2 + 2 * shares * np.log(found[:-1])) / len(errors)
                if loss < best - GAIN:
                    factor, best = found[-1], loss
        spread = spread * line.at(factor)
        factors.append(factor * (1 if column else overall))
    return factors, spread


def _end_slopes(knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """(2, followers): over the outer third of the knots at each end."""
    reach = max(len(knots) // 3, 1)
    ends = ((0, reach), (-1 - reach, -1))
    return np.stack([(heights[:, b] - heights[:, a]) / (knots[b] - knots[a]) for a, b in ends])
