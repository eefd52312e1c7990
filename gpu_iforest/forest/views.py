"""Two views of a row that take its past: each sensor's surprise against a forecast, and its recent movement.

Arrays here are float32 and (sensors, rows). The kernels do these operations in this order, and fuse none.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np

from gpu_iforest.forest.oblique import by_feature
from gpu_iforest.forest.record import Array, Record, Within
from gpu_iforest.forest.scaling import filled, where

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
