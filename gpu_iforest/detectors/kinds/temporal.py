"""The temporal forest: a small robust forest on each of a row's level, surprise and recent movement.

`forest/temporal.py` defines its score. Its limits come from periods that the forests judging it did not see.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import dense, spaced
from gpu_iforest.backends import Output
from gpu_iforest.detectors.detector import Calibration, Detector, Probe, as_floats
from gpu_iforest.detectors.kinds.robust import RobustFit
from gpu_iforest.detectors.labels import labelled_rows
from gpu_iforest.detectors.pooling import STRETCHES, Stretches, fenced, fit_pooling, stretch_rows
from gpu_iforest.detectors.threshold import at_share, calibration, longest_path
from gpu_iforest.errors import InputError, TooShortError
from gpu_iforest.forest import Forest, Limits
from gpu_iforest.forest.columns import filled
from gpu_iforest.forest.limits import STEPS
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import (
    HISTORY,
    MAX_SENSORS,
    RECENT,
    THRESHOLD,
    VIEWS,
    Charts,
    Forecast,
    Past,
    Pooling,
    TemporalForest,
    ages_of,
)
from gpu_iforest.growing.envelope import BREACH
from gpu_iforest.growing.forecasting import Series, as_if_whole, without_scarce
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.space import Space

FEWEST_ROWS, ENOUGH_ROWS = 64, 300  # that have a past: to fit at all, and for a threshold worth having
GROUP = 8  # trees that a GPU walks together
ALERTING_ROWS = 0.003  # of steady readings, in under one event in 1,000 rows
PERIODS = 4
AMPLE_ROWS = 4096  # with so many, half are enough to fit to, so alternate periods are left out together
SAME_TREES = 1024  # With so many rows, trees hardly favour their own: only the envelope must be fitted again.
COMMON_ROWS = 512  # that show how much longer one forest's paths are than another's

# Explanations weigh each view in squared standard deviations.
NOISE, MOST = 4, 144  # a surprise or a movement counts above the first, and up to the second
LEVEL_UNIT, LEVEL_ALERT = 5, 200  # for the square of the level's sign, and for a level that alerts alone


@dataclass(frozen=True, eq=False)
class TemporalDetector(Detector):
    """`forest` judges the level and `others` the surprise and the movement, as in `TemporalForest`.

    `level` is the calibration of `forest` alone. A stand-alone row is the readings, then how odd each
    sensor's surprise has lately been, then its movement.
    """

    others: list[Forest]
    forecast: Forecast
    charts: Charts
    pooling: Pooling
    level: Calibration

    views = VIEWS
    history = HISTORY
    warm_up = RECENT

    def __post_init__(self) -> None:
        super().__post_init__()
        forests = self.temporal.forests
        oblique = all(isinstance(forest, Forest) and forest.normals is not None for forest in forests)
        self.require(oblique and len(forests) == len(VIEWS), "each view has an oblique forest")
        widths = {self.forecast.sensors, len(self.charts.middle), *(forest.features for forest in forests)}
        self.require(len(widths) == 1, "its parts must be of one width")

    @cached_property
    def temporal(self) -> TemporalForest:
        return TemporalForest([self.forest, *self.others], self.forecast, self.charts, self.pooling)

    @property
    def tree_count(self) -> int:
        return sum(len(forest.trees) for forest in self.temporal.forests)

    def of_floats(self, rows: Any, output: Output, backend: str, threads: int | None, starts: Any) -> Any:
        if output != "trees":
            return backends.score_rows(self.temporal, rows, output, backend, threads, starts)

        def per_tree(chunk: np.ndarray, within: Any) -> np.ndarray:
            surprises, movements = self.temporal.views(Past(ages_of(len(chunk), within)), chunk)
            pairs = zip(self.temporal.forests, (chunk, surprises.T, movements.T), strict=True)
            return np.hstack([backends.score_rows(*pair, output, backend, threads) for pair in pairs])

        return backends.placed_like(rows, as_floats(per_tree, rows, starts, HISTORY, self.tree_count))

    @cached_property
    def alone(self) -> Detector:
        return Detector(self.settings, self.forest, self.level, self.usual, limits=self.limits)

    @property
    def standalone_width(self) -> int:
        return len(VIEWS) * self.features

    def standalone(self, rows: Any, at: Any = None, starts: Any = None) -> np.ndarray:
        rows = np.asarray(dense(rows), np.float64)
        at, past = slice(None) if at is None else at, Past(ages_of(len(rows), starts))
        surprises, movements = self.temporal.views(past, rows)
        if self.limits and (wild := self.limits.whole_range.outside(rows)).any():
            # A wild reading upsets the other sensors' forecasts, which is no fault of theirs.
            others = self.temporal.views(past, np.where(wild, np.nan, rows))[0]
            surprises = np.where(wild.T, surprises, others)
        charts = [np.square(chart[:, at]) for chart in self.charts.deviations(past, surprises, movements)]
        # A surprise counts in full on its own row, and fades over the rows that pool it.
        faded = squares = np.minimum(np.square(filled(surprises)), MOST)
        for lag in range(1, RECENT):
            faded = np.maximum(faded, past.earlier(squares, lag, 0) * np.float32(1 - lag / RECENT))
        moved = filled(self.charts.standardised(movements))[:, at]
        odd = np.maximum(charts, [faded[:, at], np.minimum(np.square(moved, dtype=np.float64), MOST)])
        odd = np.maximum(odd - NOISE, 0) * (past.ages[at] >= RECENT)
        return np.hstack([rows[at], *odd.swapaxes(1, 2)])

    def shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        readings, *odd = np.split(standalone, len(VIEWS), axis=1)
        paths = np.nan_to_num(self.alone.evaluate(readings, "path"), nan=np.inf)
        sign = np.maximum((paths - self.pooling.usual[0]) * self.pooling.unit[0], 0)
        weight = LEVEL_UNIT * sign**2 + LEVEL_ALERT * (paths < self.pooling.limits[2])
        weight[~np.any(odd, axis=(0, 2))] = 1  # with nothing odd in time, the level is all there is
        level, some = np.zeros(readings.shape), np.flatnonzero(weight)
        level[some] = probe(self.alone, readings[some]) * weight[some, None]
        effects = np.stack([level, *odd], axis=1)
        return effects / effects.sum(axis=(1, 2), keepdims=True)


class LevelFit(RobustFit):
    """For rows whose sentinels are already gaps, and which need no fences between levels."""

    finds_levels = finds_sentinels = False

    def around(self, forest: Forest) -> Forest:
        """Another `forest`'s trees, within an envelope of these rows."""
        space = Space.of(self.sample, self.stats, robust=True, block=self.block, scaling=forest.scaling)
        return replace(forest, relations=space.relations, envelope=self.envelope(space))


class ViewFit(LevelFit):
    block = 16  # Larger ones find no more faults in surprises or movements, and cost more to score.


@dataclass
class TemporalFit(RobustFit):
    """`rows` are consecutive, unless they are an even sample of a reference whose `stretches` are given."""

    stretches: Stretches | None = None

    detector_type = TemporalDetector
    consecutive = takes_stretches = True
    remark = "It judges each row with up to {history} before it."

    def run(self) -> Detector:
        if (sensors := self.rows.shape[1]) > MAX_SENSORS:
            raise InputError(f"the temporal forest takes at most {MAX_SENSORS:,} sensors; got {sensors:,}")
        level, limits, stretches = self.grow(), self.limits(), self._checked_stretches()
        self.warn_of_oddities(level)
        (level, *others), forecast, charts, signs = self._in_time(level, limits, stretches)
        past, usable = stretches.past, stretches.with_past
        pooling = fit_pooling(past, signs, usable)
        # Whatever the level's limit, a row outside a fence must pass it.
        level = fenced(level, limits, max(BREACH, float(2 * longest_path(level) / pooling.limits[2])))
        scores = half_power(np.append(signs[0][usable], pooling.limits[2]) / level.normaliser)
        alone = calibration(scores[:-1], scores[-1])
        pooled = calibration(half_power(pooling.paths(past, signs))[usable], THRESHOLD, ALERTING_ROWS)
        detector = TemporalDetector(
            self.settings,
            level,
            pooled,
            self.stats.usual,
            others,
            forecast,
            charts,
            pooling,
            alone,
            limits=limits,
        )
        if isinstance(share := self.settings.contamination, str):
            return detector
        rows, starts, labels = self.stretches or (self.rows, None, self.labels)
        scores = dense(detector.evaluate(rows, "score", self.backend, self.threads, starts))
        return replace(detector, calibration=at_share(scores, share, labels))

    @property
    def view_trees(self) -> int:
        """The trees of the surprise's forest, and of the movement's. The level has the rest."""
        trees = max(1, self.settings.n_estimators // len(VIEWS))
        return trees - trees % GROUP if trees > GROUP else trees

    @cached_property
    def sample(self) -> Subsamples:
        """The limits are measured on as many rows as a robust forest's, though the level has fewer trees."""
        sample = self.draw(max(self.settings.n_estimators, len(VIEWS)))
        return replace(sample, picks=sample.picks[2 * self.view_trees :])

    def _small(self, kind: type[LevelFit], rows: Any, labelled: Any, like: Forest | None) -> Forest:
        """A small robust forest, with the trees of `like` if that is given."""
        if np.isnan(rows).all():  # a view that gaps hide throughout
            rows = np.zeros_like(rows[:1])
        small = replace(self.settings, n_estimators=self.view_trees, max_samples=min(self.samples, len(rows)))
        fit = kind(rows, small, labelled=labelled, backend=self.backend, threads=self.threads, rng=self.rng)
        return fit.grow() if like is None else fit.around(like)

    def _in_time(
        self, level: Forest, limits: Limits, stretches: Stretches
    ) -> tuple[list[Forest], Forecast, Charts, list[np.ndarray]]:
        """Each view's forest, the forecast, the charts, and the signs of the `stretches`.

        A row's signs are from a forecast and from stand-in forests that had not seen its period.
        """
        past, grown, rows = stretches.past, stretches.with_past, stretches.healthy
        with np.errstate(over="ignore"):  # in a last digit of 1e308
            series = Series(past, rows, level.scaling, limits)
        count = np.count_nonzero(grown)
        folds = PERIODS if count < AMPLE_ROWS else 2
        periods = (np.cumsum(grown) - grown) * PERIODS // count % folds
        products = np.stack([series.products(np.flatnonzero(grown & (periods == at))) for at in range(folds)])

        def grown_on(view: int, forecast: Forecast, values: np.ndarray, like: Forest | None) -> Forest:
            """A forest of surprises or movements, blurred by what a last digit can do to them."""
            blur = STEPS * (series.step * forecast.reach if view == 1 else series.move / np.sqrt(RECENT))
            values = values + (self.rng.random(values.shape, np.float32) - 0.5) * blur.astype(np.float32)
            if stretches.labels is None:
                return self._small(ViewFit, values, None, like)
            every = forecast.views(past, level.scaling.by_sensor(stretches.rows))[view - 1]
            return self._small(ViewFit, values, labelled_rows(every.T, stretches.labels), like)

        forecast, surprises = series.forecast(products.sum(axis=0), grown)
        views = [rows, surprises.T, series.movements.T]
        forests = [fenced(level, limits), *(grown_on(at, forecast, views[at][grown], None) for at in (1, 2))]
        common = spaced(np.flatnonzero(grown), COMMON_ROWS)
        paths = partial(self.score_as_whole, output="path")
        finals = [paths(forest, view[common]) for forest, view in zip(forests, views, strict=True)]
        unseen, signs = np.full_like(series.movements, np.nan), np.full((3, len(rows)), np.nan)
        kept = forests if count >= SAME_TREES else [None] * len(forests)
        for period in range(folds):
            others = periods != period
            out, seen, both = grown & ~others, grown & others, others[common]
            draft, surprises = series.forecast(products[np.arange(folds) != period].sum(axis=0), seen)
            views[1] = surprises.T
            np.copyto(unseen, surprises, where=out)
            stand_ins = [fenced(self._small(LevelFit, rows[others], self.labelled, kept[0]), limits)]
            stand_ins += [grown_on(at, draft, views[at][seen], kept[at]) for at in (1, 2)]
            for sign, forest, view, final in zip(signs, stand_ins, views, finals, strict=True):
                # By chance, one small forest's paths are all a little longer than another's.
                own, found = np.split(paths(forest, np.vstack([view[common[both]], view[out]])), [both.sum()])
                sign[out] = found * (np.nansum(final[both]) + 1) / (np.nansum(own) + 1)
        signs[[np.isnan(view).all() for view in views]] = np.nan
        forecast = replace(forecast, reach=forecast.reach * ~np.isnan(without_scarce(unseen)).all(axis=1))
        whole = as_if_whole(unseen, grown), as_if_whole(series.movements, grown)
        charts = series.charts(forecast, *whole, grown)
        return forests, forecast, charts, [*signs, *charts.signs(past, *whole)]

    def _checked_stretches(self) -> Stretches:
        """With gaps for sentinels."""
        count, sensors = self.rows.shape
        if (stretches := self.stretches) is None:
            at, starts = np.arange(count), None
            if count > (most := stretch_rows(sensors)):
                starts = np.arange(0, most, length := most // STRETCHES)
                firsts = np.linspace(0, count - length, STRETCHES).astype(np.intp)
                at = (firsts[:, None] + np.arange(length)).ravel()
            labels = None if self.labels is None else self.labels[at]
            stretches = Stretches(np.asarray(dense(self.rows[at]), np.float64), starts, labels)
        sentinels = self.stats.sentinels(stretches.rows)
        stretches = stretches._replace(rows=np.where(sentinels, np.nan, stretches.rows))
        if (usable := np.count_nonzero(stretches.with_past)) < FEWEST_ROWS:
            raise TooShortError(
                f"the temporal forest needs {FEWEST_ROWS} rows that each follow {RECENT} others without a "
                f"gap in time, and there are {usable:,} samples like that: use the robust forest"
            )
        return stretches
