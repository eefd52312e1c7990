"""A row's readings set beside what is usual, for people to read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.tables import Schema

NOTABLE_SHARE = 0.1
IN_TIME = {"surprise": "not as forecast", "movement": "moving more or less than usual"}


@dataclass(frozen=True)
class Reading:
    """`low` and `high` are the sensor's 1st and 99th percentile in training. What is unknown is NaN.

    With `step`, all three figures are changes per row. A column of states has the row's `state`.
    For a forest that sees time, `view` is whether its level, surprise or movement gives most of its share.
    A sensor that follows the context has an `expected` reading, and its usual range is that in this context.
    """

    sensor: str
    value: float
    share: float
    low: float
    high: float
    step: bool = False
    state: str | None = None
    view: str | None = None
    expected: float | None = None
    context: bool = False

    @property
    def verdict(self) -> str:
        if self.context:
            return "context" if self._level == "in range" else f"context, {self._level}"
        odd = IN_TIME.get(self.view or "") if self.share >= NOTABLE_SHARE else None
        return f"{self._level}, {odd}" if odd else self._level

    @property
    def _level(self) -> str:
        if math.isnan(self.value):
            return "missing"
        if self.state is not None:
            return "in a state that training never showed" if self.value < 0 else f"is {self.state}"
        if self.value > self.high or self.value < self.low:
            return ("high" if self.value > self.high else "low") + " step" * self.step
        return "in range"

    @property
    def shown(self) -> str:
        return self.state or self._figure(self.value) + " a row" * (self.step and not math.isnan(self.value))

    @property
    def usual(self) -> str:
        if self.state is not None:
            return "-"
        low, high = self._figure(self.low), self._figure(self.high)
        expected = "" if self.expected is None else f", expected {self._figure(self.expected)}"
        return (low if low == high else f"{low} to {high}") + " a row" * self.step + expected

    def _figure(self, value: float) -> str:
        """Digits enough to tell the usual range's ends apart, however far from 0 they lie."""
        if math.isnan(value):
            return "-"
        span = self.high - self.low or abs(self.value - self.low)
        size = max(abs(self.low), abs(self.high))
        digits = 3 + math.ceil(math.log10(size) - math.log10(span)) if 0 < span < size else 4
        return f"{float(f'{value:.{min(digits, 15)}g}'):.15g}"


def readings(
    schema: Schema, detector: Detector, row: np.ndarray, shares: np.ndarray, views: np.ndarray
) -> Iterator[Reading]:
    """Each sensor's in a (features,) row, with its `shares` and `views` as `Scorer.shares` gives them."""
    usual, context, states, foreseen = detector.usual[::2].copy(), detector.context, schema.state_features, {}
    if context:
        with np.errstate(all="ignore"):
            value, spread, *ends = (each[:, 0] for each in context.expectation(row[None]))
            usual[:, context.followers] = ends + usual[:, context.followers] * spread
        usual[:, context.hidden] = context.usual[::2, context.hidden]
        foreseen = dict(zip(context.followers.tolist(), value.tolist(), strict=True))
    for at, sensor in enumerate(schema.sensors):
        low, high = usual[:, at].tolist()
        yield Reading(
            sensor,
            float(row[at]),
            float(shares[at]),
            low,
            high,
            step=sensor in schema.steps,
            state=states.name(at, row[at]) if at in states.known else None,
            view=detector.views[views[at]] if detector.views and shares[at] else None,
            expected=foreseen.get(at),
            context=bool(context and at in context.hidden),
        )
