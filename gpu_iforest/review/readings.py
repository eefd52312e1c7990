"""A row's readings set beside what is usual, for people to read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gpu_iforest.detectors import Detector
from gpu_iforest.forest import Forest, Relations
from gpu_iforest.forest.scaling import bounded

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


def readings(detector: Detector, names: Sequence[str], row: np.ndarray, shares: np.ndarray) -> list[Reading]:
    """One for each of the `names`, which are those of the first features of a row in its own units."""
    usual, context = detector.usual[::2].copy(), detector.context
    more: dict[int, dict[str, Any]] = {}
    if context:
        with np.errstate(all="ignore"):
            value, spread, *ends = (each[:, 0] for each in context.expectation(row[None]))
            usual[:, context.followers] = ends + usual[:, context.followers] * spread
        usual[:, context.hidden] = context.usual[::2, context.hidden]
        more = {
            at: {"expected": each}
            for at, each in zip(context.followers.tolist(), value.tolist(), strict=True)
        }
        more |= {at: {"context": True} for at in context.hidden.tolist()}
    columns = (each[: len(names)].tolist() for each in (row, shares, *usual))
    return [Reading(*cells, **more.get(at, {})) for at, cells in enumerate(zip(names, *columns, strict=True))]


def predicted(detector: Detector, rows: np.ndarray, features: Sequence[int]) -> np.ndarray | None:
    """(rows, len(features)): what the other sensors predict for `features`, if the forest can tell."""
    scaling, relations = detector.forest.scaling, detector.forest.relations
    if relations is None or not detector.splits_readings or len(features) == detector.features:
        return None
    hidden = bounded(scaling.apply(rows))
    hidden[:, features] = np.nan
    return (relations.filled(hidden) / scaling.scale + scaling.center)[:, features]


def expected(forest: Forest, rows: np.ndarray) -> np.ndarray:
    """(rows, features): each reading as the rest of its row predicts it, by an oblique forest's relations."""
    scaling, relations = forest.scaling, cast(Relations, forest.relations)
    known = relations.by_block(relations.filled(bounded(scaling.apply(rows))))
    pull = np.repeat(relations.target[..., None], len(rows), axis=2)
    for member in range(known.shape[1]):  # not BLAS, whose sums vary with the batch
        pull -= relations.precision[:, :, member, None] * known[:, None, member]
    values = np.empty((forest.features + 1, len(rows)))
    values[relations.members] = known + pull / np.einsum("bii->bi", relations.precision)[..., None]
    return values[:-1].T / scaling.scale + scaling.center
