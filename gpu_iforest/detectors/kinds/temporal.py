"""The temporal forest: a small robust forest on each of a row's level, surprise and recent movement.

`forest/views.py` and `forest/temporal.py` define its score, and `detectors/pooling.py` fits it.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import CHUNK_CELLS, dense, spaced
from gpu_iforest.backends import Output
from gpu_iforest.detectors import threshold as thresholds
from gpu_iforest.detectors.detector import Calibration, Detector, Probe, score_any_rows
from gpu_iforest.detectors.kinds.robust import RobustFit
from gpu_iforest.detectors.labels import ANOMALY
from gpu_iforest.detectors.pooling import Stretches, grow_temporal
from gpu_iforest.detectors.settings import Settings
from gpu_iforest.errors import InputError, TooShortError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.temporal import MAX_SENSORS, THRESHOLD, VIEWS, Charts, Pooling, TemporalForest
from gpu_iforest.forest.views import HISTORY, RECENT, Forecast, Past, ages_of, overlapping
from gpu_iforest.growing.sampling import Labelled, Subsamples
from gpu_iforest.growing.statistics import Statistics

FEWEST_ROWS, ENOUGH_ROWS = 64, 300  # that have a past: to fit at all, and for a threshold worth having
STRETCHES = 32  # of a long reference, evenly spread
GROUP = 8  # trees that a GPU walks together
ALERTING_ROWS = 0.003  # of steady readings, in under one event in 1,000 rows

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

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = {"forecast": Forecast, "charts": Charts, "pooling": Pooling, "level": Calibration}
        for name, kind in (kinds | {"others": list}).items():
            self.require_kind(name, kind)
        forests = self.temporal.forests
        oblique = all(isinstance(forest, Forest) and forest.normals is not None for forest in forests)
        self.require(oblique and len(forests) == len(VIEWS), "each view has an oblique forest")
        widths = {self.forecast.sensors, len(self.charts.middle), *(forest.features for forest in forests)}
        self.require(len(widths) == 1, "its parts must be of one width")

    @cached_property
    def temporal(self) -> TemporalForest:
        return TemporalForest([self.forest, *self.others], self.forecast, self.charts, self.pooling)

    @property
    def history(self) -> int:
        return HISTORY

    @property
    def warm_up(self) -> int:
        return RECENT

    @property
    def tree_count(self) -> int:
        return sum(len(forest.trees) for forest in self.temporal.forests)

    def evaluate(
        self,
        rows: Any,
        output: Output = "score",
        backend: str = "auto",
        threads: int | None = None,
        starts: Any = None,
    ) -> Any:
        self.require_rows(rows)
        starts = None if starts is None else np.asarray(starts, np.int64)
        if output != "trees" and (backends.on_device(rows) or isinstance(rows, np.ndarray)):
            floats = rows if rows.dtype in (np.float32, np.float64) else rows.astype(np.float64)
            return backends.score_series(self.temporal, floats, starts, output, backend, threads)
        count, step = rows.shape[0], max(16 * HISTORY, CHUNK_CELLS // max(self.features, self.tree_count))
        results = np.empty((count, self.tree_count) if output == "trees" else count)
        for start in range(0, count, step):
            span, within = overlapping(start, step, HISTORY, starts)
            chunk = np.asarray(dense(rows[span]))
            if output == "trees":
                views = self.temporal.views(Past(ages_of(len(chunk), within)), chunk)
                pairs = zip(self.temporal.forests, (chunk, views[0].T, views[1].T), strict=True)
                found = np.hstack([score_any_rows(*pair, output, backend, threads) for pair in pairs])
            else:
                found = self.evaluate(chunk, output, backend, threads, within)
            results[start : start + step] = found[start - span.start :]
        return backends.placed_like(rows, results)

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
        faded = squares = np.minimum(np.square(past.filled(surprises)), MOST)
        for lag in range(1, RECENT):
            faded = np.maximum(faded, past.earlier(squares, lag, 0) * np.float32(1 - lag / RECENT))
        moved = past.filled(self.charts.standardised(movements))[:, at]
        odd = np.maximum(charts, [faded[:, at], np.minimum(np.square(moved, dtype=np.float64), MOST)])
        odd = np.maximum(odd - NOISE, 0) * (past.ages[at] >= RECENT)
        return np.hstack([rows[at], *odd.swapaxes(1, 2)])

    def view_shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        readings, *odd = np.split(standalone, len(VIEWS), axis=1)
        paths = np.nan_to_num(self.alone.evaluate(readings, "path"), nan=np.inf)
        sign = np.maximum((paths - self.pooling.usual[0]) * self.pooling.unit[0], 0)
        weight = LEVEL_UNIT * sign**2 + LEVEL_ALERT * (paths < self.pooling.limits[2])
        weight[~np.any(odd, axis=(0, 2))] = 1  # with nothing odd in time, the level is all there is
        level, some = np.zeros(readings.shape), np.flatnonzero(weight)
        level[some] = probe(self.alone, readings[some]) * weight[some, None]
        effects = np.stack([level, *odd], axis=1)
        return effects / effects.sum(axis=(1, 2), keepdims=True)

    def shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        return self.view_shares(standalone, probe).sum(axis=1)


class LevelFit(RobustFit):
    """For rows whose sentinels are already gaps, and which need no fences between levels."""

    def statistics(self, sample: Subsamples) -> Statistics:
        return Statistics.of(spaced(sample.rows, self.measured_rows(sample.rows.shape[1])), sentinels=False)


class ViewFit(LevelFit):
    block = 16  # Larger ones find no more faults in surprises or movements, and cost more to score.


@dataclass
class TemporalFit(RobustFit):
    """`rows` are consecutive, unless they are an even sample of a reference whose `stretches` are given."""

    stretches: Stretches | None = None

    detector_type = TemporalDetector
    consecutive = True

    def run(self) -> Detector:
        if (sensors := self.rows.shape[1]) > MAX_SENSORS:
            raise InputError(f"the temporal forest takes at most {MAX_SENSORS:,} sensors; got {sensors:,}")
        settings = self.settings
        # The limits are measured on as many rows as a robust forest's, though the level has fewer trees.
        sample = self.draw(max(settings.n_estimators, len(VIEWS)))
        stats, trees = self.statistics(sample), max(1, settings.n_estimators // len(VIEWS))
        trees -= trees % GROUP if trees > GROUP else 0
        level = self.grown(replace(sample, picks=sample.picks[2 * trees :]), stats)
        limits = self.limits(sample, stats)
        stretches = self._checked_stretches(stats)
        self.warn_of_oddities(level, sample, stats)

        def grow(view: int, rows: np.ndarray, labelled: Labelled | None, like: Forest | None) -> Forest:
            if np.isnan(rows).all():  # a view that gaps hide throughout
                rows = np.zeros_like(rows[:1])
            small = replace(settings, n_estimators=trees, max_samples=min(self.samples, len(rows)))
            how: dict[str, Any] = {"backend": self.backend, "threads": self.threads, "rng": self.rng}
            fit = (ViewFit if view else LevelFit)(rows, small, labelled=labelled, **how)
            return fit.forest() if like is None else fit.around(like)

        def paths(forest: Forest, rows: np.ndarray) -> np.ndarray:
            return thresholds.with_gaps_drawn(partial(self.score, output="path"), forest, rows)

        forest, signs = grow_temporal(stretches, level, limits, self.labelled, grow, paths, self.rng)
        usable, normaliser = stretches.with_past, forest.level.normaliser
        alone = half_power(np.append(signs[0][usable], forest.pooling.limits[2]) / normaliser)
        unseen = half_power(forest.pooling.paths(stretches.past, signs))[usable]
        detector = TemporalDetector(
            settings,
            forest.level,
            thresholds.calibration(unseen, THRESHOLD, ALERTING_ROWS),
            stats.usual,
            forest.forests[1:],
            forest.forecast,
            forest.charts,
            forest.pooling,
            thresholds.calibration(alone[:-1], alone[-1]),
            limits=limits,
        )
        if not isinstance(share := settings.contamination, str):
            return replace(
                detector, calibration=thresholds.at_share(self._own_scores(detector), float(share))
            )
        return detector if self.threshold is None else detector.with_threshold(self.threshold)

    def _checked_stretches(self, stats: Statistics) -> Stretches:
        """With gaps for sentinels."""
        count, sensors = self.rows.shape
        if (stretches := self.stretches) is None:
            at, starts = np.arange(count), None
            if count > (most := self.stretch_rows(sensors)):
                starts = np.arange(0, most, length := most // STRETCHES)
                firsts = np.linspace(0, count - length, STRETCHES).astype(np.intp)
                at = (firsts[:, None] + np.arange(length)).ravel()
            labels = None if self.labels is None else self.labels[at]
            stretches = Stretches(np.asarray(dense(self.rows[at]), np.float64), starts, labels)
        stretches = stretches._replace(rows=np.where(stats.sentinels(stretches.rows), np.nan, stretches.rows))
        if (usable := np.count_nonzero(stretches.with_past)) < FEWEST_ROWS:
            raise TooShortError(
                f"the temporal forest needs {FEWEST_ROWS} rows that each follow {RECENT} others without a "
                f"gap in time, and there are {usable:,} samples like that: use the robust forest"
            )
        return stretches

    def _own_scores(self, detector: Detector) -> np.ndarray:
        rows, starts, labels = self.stretches or (self.rows, None, self.labels)
        scores = dense(detector.evaluate(rows, "score", self.backend, self.threads, starts))
        return scores if labels is None else scores[labels != ANOMALY]

    @classmethod
    def stretch_rows(cls, features: int) -> int:
        return int(np.clip((1 << 21) // features, 1 << 12, 1 << 14)) // STRETCHES * STRETCHES

    @classmethod
    def describe(cls, settings: Settings) -> list[str]:
        return [f"It judges each row with up to {HISTORY} before it."]
