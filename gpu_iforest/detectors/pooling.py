"""Fitting a temporal forest. Its limits come from periods that the forests judging them did not see."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_iforest.arrays import empty_rows, spaced
from gpu_iforest.detectors.labels import labelled_rows
from gpu_iforest.detectors.threshold import longest_path
from gpu_iforest.forest import LEAF_ONE, Forest, Limits
from gpu_iforest.forest.envelope import MAX_FACTOR
from gpu_iforest.forest.limits import GROSS, STEPS
from gpu_iforest.forest.temporal import GRID, SHORTEST_PATH, Pooling, TemporalForest
from gpu_iforest.forest.trees import MAX_LEAF
from gpu_iforest.forest.views import LARGEST, RECENT, Forecast, Past, ages_of
from gpu_iforest.growing.envelope import BREACH, standardised_fences
from gpu_iforest.growing.forecasting import Series, as_if_whole, without_scarce
from gpu_iforest.growing.sampling import Labelled

PERIODS = 4
AMPLE_ROWS = 4096  # with so many, half are enough to fit to, so alternate periods are left out together
SAME_TREES = 1024  # With so many rows, trees hardly favour their own: only the envelope must be fitted again.
COMMON_ROWS = 512  # that show how much longer one forest's paths are than another's
MARGINS = 0.95 * GROSS  # just inside the gross limits, which leave no room between exact set points
HIGH = 0.98  # a sign counts as 0 at its median, and as 1 at this quantile
LEAST_UNITS = (0.5, 0.5, 0.5, float(GRID) / 10, 0.5)  # so that a sign that never varied is not touchy
RISING = np.array([-1, -1, -1, 1, 1])  # a fault shortens paths, and raises the other signs
# A rule's limit is where an exponential tail, fitted to the top TAIL of its values, has this share left.
RATES = (0.0005, 0.002, 0.0003, 0.0005)
TAIL = 0.1
SURE_ROWS = 8192  # Fewer rows show a tail less surely, so the rates shrink with the root of their number.
EVENT_ROWS = 32  # alerts this close together are one event
EVENT_SHARE = 0.5  # of a rule's rate may be separate events

Grow = Callable[[int, np.ndarray, Labelled | None, Forest | None], Forest]
Paths = Callable[[Forest, np.ndarray], np.ndarray]


class Stretches(NamedTuple):
    """Reference rows in time order, in unbroken runs that begin at row 0 and at the sorted `starts`.

    `labels` are each row's, if any: -1 for a known anomaly, 1 for a known normal row and 0 for unknown.
    """

    rows: np.ndarray
    starts: np.ndarray | None = None
    labels: np.ndarray | None = None

    @property
    def past(self) -> Past:
        return Past(ages_of(len(self.rows), self.starts))

    @property
    def healthy(self) -> np.ndarray:
        """The rows, with gaps in place of the known anomalies."""
        return self.rows if self.labels is None else np.where(self.labels[:, None] < 0, np.nan, self.rows)

    @property
    def with_past(self) -> np.ndarray:
        """Which healthy rows have a reading, and enough rows before them to be judged in time."""
        return (self.past.ages >= RECENT) & ~empty_rows(self.healthy)


def grow_temporal(
    stretches: Stretches,
    level: Forest,
    limits: Limits,
    labelled: Labelled | None,
    grow: Grow,
    paths: Paths,
    rng: np.random.Generator,
) -> tuple[TemporalForest, list[np.ndarray]]:
    """Add time to a robust `level` forest, which has these `limits` and was steered by the `labelled` rows.

    `grow(view, rows, labelled, like)` makes a small robust forest, with the trees of `like` if that is given.
    `paths(forest, rows)` scores with one. Also returns the rows' signs, each from a forecast and from
    stand-in forests that had not seen its period.
    """
    past, grown, standard, rows = stretches.past, stretches.with_past, level.scaling, stretches.healthy
    with np.errstate(over="ignore"):  # in a last digit of 1e308
        series = Series(past, rows, standard, limits)
    count = np.count_nonzero(grown)
    folds = PERIODS if count < AMPLE_ROWS else 2
    periods = (np.cumsum(grown) - grown) * PERIODS // count % folds
    products = np.stack([series.products(np.flatnonzero(grown & (periods == at))) for at in range(folds)])

    def grown_on(view: int, forecast: Forecast, values: np.ndarray, like: Forest | None) -> Forest:
        """A forest of surprises or movements, blurred by what a last digit can do to them."""
        step = series.step * forecast.reach if view == 1 else series.move / np.sqrt(RECENT)
        values = values + (rng.random(values.shape, np.float32) - 0.5) * (STEPS * step).astype(np.float32)
        if stretches.labels is None:
            return grow(view, values, None, like)
        every = forecast.views(past, standard.by_sensor(stretches.rows))[view - 1]
        return grow(view, values, labelled_rows(every.T, stretches.labels), like)

    forecast, surprises = series.forecast(products.sum(axis=0), grown)
    views = [rows, surprises.T, series.movements.T]
    forests = [
        _fenced(level, limits, 1.0),
        *(grown_on(at, forecast, views[at][grown], None) for at in (1, 2)),
    ]
    common = spaced(np.flatnonzero(grown), COMMON_ROWS)
    finals = [paths(forest, view[common]) for forest, view in zip(forests, views, strict=True)]
    unseen, signs = np.full_like(series.movements, np.nan), np.full((3, len(rows)), np.nan)
    kept = forests if count >= SAME_TREES else [None] * len(forests)
    for period in range(folds):
        out, seen, both = grown & (periods == period), grown & (periods != period), periods[common] != period
        partial, surprises = series.forecast(products[np.arange(folds) != period].sum(axis=0), seen)
        views[1] = surprises.T
        np.copyto(unseen, surprises, where=out)
        stand_ins = [_fenced(grow(0, rows[periods != period], labelled, kept[0]), limits, 1.0)]
        stand_ins += [grown_on(at, partial, views[at][seen], kept[at]) for at in (1, 2)]
        for sign, forest, view, final in zip(signs, stand_ins, views, finals, strict=True):
            # By chance, one small forest's paths are all a little longer than another's.
            own, found = np.split(paths(forest, np.vstack([view[common[both]], view[out]])), [both.sum()])
            sign[out] = found * (np.nansum(final[both]) + 1) / (np.nansum(own) + 1)
    signs[[np.isnan(view).all() for view in views]] = np.nan
    forecast = replace(forecast, reach=forecast.reach * ~np.isnan(without_scarce(unseen)).all(axis=1))
    whole = as_if_whole(unseen, grown), as_if_whole(series.movements, grown)
    charts = series.charts(forecast, *whole, grown)
    every = [*signs, *charts.signs(past, *whole)]
    pooling = _pooling(past, every, grown)
    # Whatever the level's limit, a row outside a fence must pass it.
    breach = max(BREACH, float(2 * longest_path(level) / pooling.limits[2]))
    return TemporalForest([_fenced(level, limits, breach), *forests[1:]], forecast, charts, pooling), every


def _fenced(forest: Forest, limits: Limits, breach: float) -> Forest:
    """With fences only for readings that are far from every level. The other rules find smaller faults."""
    assert forest.envelope is not None
    low, high, void = standardised_fences(replace(limits, margins=MARGINS * limits.margins), forest.scaling)
    low, high = np.stack([low, np.full_like(low, -np.inf)]), np.stack([high, np.full_like(high, np.inf)])
    with np.errstate(over="ignore"):
        low, high, void = (each.astype(np.float32) for each in (low, high, void))
    return replace(forest, envelope=replace(forest.envelope, low=low, high=high, void=void, breach=breach))


def _pooling(past: Past, signs: list[np.ndarray], grown: np.ndarray) -> Pooling:
    read = [sign[grown & ~np.isnan(sign)] * rising for sign, rising in zip(signs, RISING, strict=True)]
    usual, high = np.transpose([np.quantile(sign, [0.5, HIGH]) if len(sign) else (0, 0) for sign in read])
    unit = RISING * [len(sign) > 0 for sign in read] / np.maximum(high - usual, LEAST_UNITS)
    draft = Pooling(usual * RISING, unit, np.ones(len(RATES)))
    lasting, sudden = (rule[grown] for rule in draft.rules(past, signs)[:2])
    # In logs, so that a limit is never a path under 0, which no row could pass.
    tails = lasting, sudden, *(-np.log(SHORTEST_PATH - sign) for sign in read[:2])
    lasting, sudden, level, surprise = map(_passed, tails, RATES)
    surprise = (np.exp(-surprise) - draft.usual[1]) * draft.unit[1]
    level = max(
        min(np.exp(-level), draft.usual[0] - LEAST_UNITS[0] / 8), 2 * MAX_LEAF / LEAF_ONE / MAX_FACTOR
    )
    limits = max(lasting, 1), max(sudden, 1), level, max(surprise, 1)
    return replace(draft, limits=np.minimum(limits, float(LARGEST)))


def _passed(values: np.ndarray, rate: float) -> float:
    """A rule's limit, from its healthy values in time order. It is never under what they show."""
    if len(values) < 2:
        return 0.0
    rate *= min(len(values) / SURE_ROWS, 1) ** 0.5
    tail = np.sort(values)[-max(2, int(TAIL * len(values))) :]
    extrapolated = tail[0] + np.mean(tail[1:] - tail[0]) * np.log(TAIL / rate)
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), EVENT_ROWS))
    seen = np.quantile(values, 1 - rate), np.quantile(peaks, 1 - rate * EVENT_SHARE * EVENT_ROWS)
    return float(max(extrapolated, *seen))
