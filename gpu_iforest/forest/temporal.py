"""A forest that sees time: a forest on each of three views of a row, and the pooling of their evidence.

A row gives five signs of a fault: its path in each forest, its scatter and its chart. The kernels do these
operations in this order, and fuse none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.forest import Forest
from gpu_iforest.forest.record import Array, Caching, Record, Within
from gpu_iforest.forest.scaling import filled, where
from gpu_iforest.forest.score import half_power
from gpu_iforest.forest.views import BOUNDED, CHART, LONG_CHART, RECENT, ZERO, Forecast, Past

VIEWS = ("level", "surprise", "movement")
SIGNS = (*VIEWS, "scatter", "chart")
RULES = ("lasting", "sudden", "level", "surprise")

GRID = np.float32(1024)  # terms are rounded to this fraction, so that their sums are exact in any order
MAX_SENSORS = 1 << 13  # with that, keeps the scatter within float32's 24 bits
SOFTNESS = np.float32(24)  # a surprise of its root, about 5, makes half of the scatter that any can
CHART_CLIP = np.float32(4)  # so that no one row fills a chart
CHART_LEAD = np.float32(2)  # the long chart counts up to this times the short one, so ends with a fault
POOLING = tuple((RECENT - lag) / 36 for lag in range(RECENT))  # a row's weight, then those before it
STEEPNESS = 3.0  # a one-row rule's evidence falls this fast below its limit, leaving the ranking to time
CHART_MOST = 8.0  # the chart's sign levels off towards this, so that no one sensor rules the evidence
DEADBAND = 2 / 3  # of its limit: after an alert, lasting evidence above this keeps the alert on
HELD = 1 / 64  # of that evidence lifts a held row over the threshold, and no further
SHORTEST_PATH = 2.0**-40
THRESHOLD = float(half_power(np.float64(0.5)))  # the score of evidence 1: a rule at its limit


def scatter_terms(surprises: Any) -> Any:
    """Each surprise's part in the scatter, from 0 to GRID. NaN stays NaN."""
    squares = surprises * surprises
    return np.rint(squares / (squares + SOFTNESS) * GRID)


def chart_sums(past: Past, values: Any) -> list[Any]:
    """The sums of the last CHART and LONG_CHART standardised `values`, times GRID. A gap counts as 0."""
    short = long = past.sums(np.rint(np.clip(filled(values), -CHART_CLIP, CHART_CLIP) * GRID), CHART)
    for lag in range(CHART, LONG_CHART, CHART):
        long = long + past.earlier(short, lag, ZERO)
    return [short, long]


@dataclass(frozen=True, eq=False)
class Charts(Record):
    """What trees miss: many sensors that are each a little off, and one that is a little off for long.

    scatter  whole numbers: each sensor's usual part in the scatter
    middle   each sensor's usual movement
    reach    one over the spread of its movement, then of the two `chart_sums` of its surprise, then of
             those of its movement
    """

    scatter: Annotated[np.ndarray, Array(np.float32, "sensors"), Within(0, float(GRID))]
    middle: Annotated[np.ndarray, Array(np.float32, "sensors"), Within(0, BOUNDED.high)]
    reach: Annotated[np.ndarray, Array(np.float32, 5, "sensors"), Within(0, BOUNDED.high)]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.scatter) <= MAX_SENSORS, f"there are at most {MAX_SENSORS:,} sensors")
        self.require(np.array_equal(self.scatter, np.rint(self.scatter)), "scatter is whole numbers")

    def standardised(self, movements: Any) -> Any:
        return (movements - self.middle[:, None]) * self.reach[0, :, None]

    def deviations(self, past: Past, surprises: Any, movements: Any) -> list[Any]:
        """How far each sensor's surprise, and its movement, has lately stayed to one side, in spreads."""
        found = []
        for at, values in ((1, surprises), (3, self.standardised(movements))):
            short, long = chart_sums(past, values)
            short, long = np.abs(short) * self.reach[at, :, None], np.abs(long) * self.reach[at + 1, :, None]
            found.append(np.maximum(short, np.minimum(long, short * CHART_LEAD)))
        return found

    def signs(self, past: Past, surprises: Any, movements: Any) -> list[Any]:
        """The scatter and the chart: (rows,) float64 each."""
        chart = np.maximum(*self.deviations(past, surprises, movements)).max(axis=0)
        scatter = filled(scatter_terms(surprises) - self.scatter[:, None]).sum(axis=0)
        return [scatter.astype(np.float64), chart.astype(np.float64)]


@dataclass(frozen=True, eq=False)
class Pooling(Record):
    """From a row's SIGNS to its evidence, which is 1 where the nearest of the RULES is at its limit.

    usual, unit  a sign counts as (sign - usual) * unit
    limits       lasting, for the first four signs over recent rows, and the chart; sudden, for those four in
                 one row; the level forest's shortest healthy path; and for the surprise forest's sign alone
    """

    usual: Annotated[np.ndarray, Array(np.float64, len(SIGNS)), BOUNDED]
    unit: Annotated[np.ndarray, Array(np.float64, len(SIGNS)), BOUNDED]
    limits: Annotated[np.ndarray, Array(np.float64, len(RULES)), Within(SHORTEST_PATH, BOUNDED.high)]

    def rules(self, past: Past, signs: list[Any]) -> list[Any]:
        """Each rule's reading over its limit: (rows,) float64 each. A sign that can't be read is usual."""
        counted = (filled((sign - self.usual[at]) * self.unit[at]) for at, sign in enumerate(signs))
        level, surprise, moving, scatter, chart = counted
        now = level + surprise + moving + scatter
        pooled = now * POOLING[0]
        for lag in range(1, RECENT):
            pooled = pooled + past.earlier(now, lag, 0.0) * POOLING[lag]
        lasting, sudden, shortest, surprising = self.limits
        beyond = shortest / (filled(signs[0]) + SHORTEST_PATH)
        pooled = pooled + chart / (np.abs(chart) / CHART_MOST + 1.0)
        return [pooled / lasting, now / sudden, beyond, surprise / surprising]

    def paths(self, past: Past, signs: list[Any]) -> Any:
        """(rows,) float64, from 2 down to 0: a score is `half_power` of this, unless the row is empty."""
        lasting, sudden, level, surprise = self.rules(past, signs)
        young = past.ages < np.int32(RECENT)  # such a row has only its level to go by
        lasting = where(young, -np.inf, lasting)
        alone = where(young, level, np.maximum(level, np.maximum(sudden, surprise)))
        alone = where(alone > 1.0, np.sqrt(np.sqrt(np.abs(alone))), alone * STEEPNESS - (STEEPNESS - 1))
        evidence = where(np.isnan(signs[0]), 0.0, np.maximum(lasting, alone))
        held = (past.sums((evidence > 1.0).astype(np.float32), CHART) > ZERO) & (lasting > DEADBAND)
        evidence = where(held & ~(evidence > 1.0), lasting * HELD + 1.0, evidence)  # above 1 for an alert
        return 1.0 - evidence / (np.abs(evidence) + 1.0)


@dataclass(frozen=True, eq=False)
class TemporalForest(Caching):
    """`forests` are one for each of VIEWS. The first one's scaling standardises the rows for the forecast."""

    forests: list[Forest]
    forecast: Forecast
    charts: Charts
    pooling: Pooling

    @property
    def level(self) -> Forest:
        return self.forests[0]

    def views(self, past: Past, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The surprises and movements of (rows, sensors) readings: (sensors, rows) float32 each."""
        return self.forecast.views(past, self.level.scaling.by_sensor(rows))

    def results(self, past: Past, rows: Any, walks: Sequence[Callable[..., Any]], output: str) -> Any:
        """Float64 scores or paths. Each of `walks` is called as a scorer of one of the `forests`."""
        views = self.views(past, rows)
        seen = rows, *(view.T for view in views)
        signs = [walk(view, "path") for walk, view in zip(walks, seen, strict=True)]
        paths = self.pooling.paths(past, signs + self.charts.signs(past, *views))
        found = half_power(paths) if output == "score" else paths * self.level.normaliser
        return np.where(np.isnan(signs[0]), np.nan, found)
