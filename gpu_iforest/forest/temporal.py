"""A forest that sees time: a forest on each of three views of a row, and the pooling of their evidence.

The views are each sensor's level, its surprise against a forecast, and its recent movement. The last two are
float32 and (sensors, rows). A row gives five signs of a fault: its path in each forest, its scatter and its
chart. The kernels do these operations in this order, and fuse none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np

from gpu_iforest.forest.columns import by_feature, filled, where
from gpu_iforest.forest.forest import Forest
from gpu_iforest.forest.record import Array, Caching, Record, Within
from gpu_iforest.forest.score import half_power

RECENT = 8  # the rows that a forecast and a movement look back on
QUORUM = 6  # with fewer of those read, they have no mean
CHART = 32  # the rows that a sensor's chart adds up, and for which an alert can be held
LONG_CHART = 3 * CHART  # the rows of a second chart, for smaller faults
HISTORY = RECENT + LONG_CHART + CHART - 1  # no result depends on rows before these
MAX_BLOCK = 64  # bounds the work per reading, whatever the width of a row
TERMS = 3  # that each sensor gives its block's forecast
MAX_DOUBT = 256  # a forecast whose missing terms cast more doubt than this is not made

ZERO, NAN = np.float32(0), np.float32(np.nan)
SMALLEST = np.float32(2.0**-20)  # a standardised reading under this is rounding, and counts as 0
LARGEST = np.float32(2.0**30)  # readings and weights are within this, so that sums stay finite
BOUNDED = Within(-float(LARGEST), float(LARGEST))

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


class Past:
    """Looking back along rows in time order. `ages` counts the rows of its own run before each row."""

    def __init__(self, ages: Any) -> None:
        self.ages = ages

    def earlier(self, values: Any, lag: int, otherwise: Any) -> Any:
        """What `values` were `lag` rows before, or `otherwise` where the run had not begun."""
        shifted = np.empty_like(values)
        shifted[..., lag:] = values[..., :-lag]
        np.copyto(shifted, otherwise, where=self.ages < lag)
        return shifted

    def sums(self, values: Any, rows: int) -> Any:
        """Over the `rows` that end with each row, which are a power of two, by doubling."""
        for power in range(rows.bit_length() - 1):
            values = values + self.earlier(values, 1 << power, ZERO)
        return values


def ages_of(count: int, starts: np.ndarray | None = None) -> np.ndarray:
    """(count,) int32: the rows before each in its run, up to HISTORY. Runs begin at row 0 and at `starts`."""
    if starts is None or not len(starts):
        ages = np.full(count, HISTORY, np.int32)
        ages[:HISTORY] = np.arange(min(count, HISTORY))
        return ages
    began = np.zeros(count, np.int64)
    began[starts] = starts
    return np.minimum(np.arange(count) - np.maximum.accumulate(began), HISTORY).astype(np.int32)


def recent_mean(past: Past, values: Any) -> Any:
    """The mean of the values read in the RECENT rows that end with each row."""
    count = past.sums((~np.isnan(values)).astype(np.float32), RECENT)
    return past.sums(filled(values), RECENT) / where(count < np.float32(QUORUM), NAN, count)


def tamed(past: Past, standardised: Any, trusted: np.ndarray) -> tuple[Any, Any]:
    """The readings within bounds, and the same with a gap where one leaps outside `trusted`.

    A lone wild reading alerts on its own row. As a part of the past it would upset the rows after it too.
    """
    readings = where(np.abs(standardised) < SMALLEST, ZERO, np.clip(standardised, -LARGEST, LARGEST))
    low, high, before = trusted[0, :, None], trusted[1, :, None], past.earlier(readings, 1, NAN)
    leaps = ((readings < low) | (readings > high)) & ~((before < low) | (before > high))
    return readings, where(leaps, NAN, readings)


def forecast_terms(past: Past, readings: Any) -> list[Any]:
    """The mean of the rows before, and how far the last two lay from it."""
    mean = past.earlier(recent_mean(past, readings), 1, NAN)
    return [mean, *(past.earlier(readings, lag, NAN) - mean for lag in (1, 2))]


def movement(past: Past, readings: Any) -> Any:
    """The root of the recent mean step. The root sets stillness apart from a quiet spell."""
    return np.sqrt(recent_mean(past, np.abs(readings - past.earlier(readings, 1, NAN))))


class UsedTerms(NamedTuple):
    """The terms that count in each member's forecast, in their order: each array is (blocks, size, terms).

    A term's place in its block is TERMS * its member + its kind. A short list ends with terms that weigh 0.
    """

    places: np.ndarray
    weights: np.ndarray
    doubts: np.ndarray


@dataclass(frozen=True, eq=False)
class Forecast(Record):
    """A linear forecast of each standardised reading, from the pasts of the sensors in its block.

    trusted  a lone reading outside these bounds is no part of any row's past
    members  every sensor once; -1 pads a block
    weights  [b, j, t, i] weighs member j's term t for member i. Only those that are not 0 cost any work
    doubts   whole numbers: the doubt cast on member i's forecast if that term is missing
    offset   the forecast when every term is 0, which a missing one counts as
    reach    one over the forecast's usual error
    """

    trusted: Annotated[np.ndarray, Array(np.float32, 2, "sensors"), BOUNDED]
    members: Annotated[np.ndarray, Array(np.int32, "blocks", "size")]
    weights: Annotated[np.ndarray, Array(np.float32, "blocks", "size", TERMS, "size"), BOUNDED]
    doubts: Annotated[
        np.ndarray, Array(np.float32, "blocks", "size", TERMS, "size"), Within(0, MAX_DOUBT + 1)
    ]
    offset: Annotated[np.ndarray, Array(np.float32, "blocks", "size"), BOUNDED]
    reach: Annotated[np.ndarray, Array(np.float32, "sensors"), BOUNDED]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.members.shape[1] <= MAX_BLOCK, f"a block has 1 to {MAX_BLOCK} members")
        padding = self.members == -1
        listed = np.sort(self.members[~padding])
        self.require(np.array_equal(listed, np.arange(self.sensors)), "each sensor is in one block")
        self.require(not (self.weights[padding].any() or self.doubts[padding].any()), "padding has no part")
        self.require(np.array_equal(self.doubts, np.rint(self.doubts)), "doubts are whole numbers")

    @property
    def sensors(self) -> int:
        return len(self.reach)

    @cached_property
    def used(self) -> UsedTerms:
        blocks, size = self.members.shape
        weights, doubts = (
            each.reshape(blocks, -1, size).swapaxes(1, 2) for each in (self.weights, self.doubts)
        )
        used = (weights != 0) | (doubts != 0)
        counts = np.count_nonzero(used, axis=2)
        listed = np.arange(max(counts.max(), 1)) < counts[..., None]
        found = UsedTerms(*(np.zeros(listed.shape, dtype) for dtype in (np.int32, np.float32, np.float32)))
        found.places[:] = TERMS * np.arange(size)[:, None]
        found.places[listed] = np.flatnonzero(used) % (TERMS * size)
        found.weights[listed], found.doubts[listed] = weights[used], doubts[used]
        return found

    def expected(self, terms: list[Any]) -> Any:
        """Each reading's forecast, from its block's `forecast_terms`."""
        member, kind = np.divmod(self.used.places, TERMS)
        sensor = self.members[np.arange(len(member))[:, None, None], member]
        parts = kind * self.sensors + sensor, self.used.weights, self.offset
        sources, weights, total = (by_feature(self.members, each) for each in parts)
        known = filled(np.concatenate(terms))
        for source, weight in zip(sources.T, weights.T, strict=True):
            total = known[source] * weight[:, None] + total
        return total

    def doubtful(self, past: Past, terms: list[Any]) -> Any:
        """Where too much of the past is missing for a forecast."""
        doubt = ZERO
        for kind, term in enumerate(terms):  # whole numbers, so exact in any order
            missing = np.isnan(term).astype(np.float32)[np.maximum(self.members, 0)]
            doubt = self.doubts[:, :, kind].swapaxes(1, 2) @ missing + doubt
        return (by_feature(self.members, doubt) > np.float32(MAX_DOUBT)) | (past.ages < np.int32(RECENT))

    def views(self, past: Past, standardised: Any) -> tuple[Any, Any]:
        """The surprises, in usual errors, and the movements."""
        readings, usable = tamed(past, standardised, self.trusted)
        terms = forecast_terms(past, usable)
        surprises = (readings - self.expected(terms)) * self.reach[:, None]
        return where(self.doubtful(past, terms), NAN, surprises), movement(past, usable)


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
