"""A temporal forest's reference rows, and the limits that its rules get from their signs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_iforest.arrays import empty_rows
from gpu_iforest.forest import LEAF_ONE, Forest, Limits
from gpu_iforest.forest.columns import MAX_FACTOR
from gpu_iforest.forest.forest import MAX_LEAF
from gpu_iforest.forest.limits import GROSS
from gpu_iforest.forest.temporal import GRID, LARGEST, RECENT, SHORTEST_PATH, Past, Pooling, ages_of
from gpu_iforest.growing.envelope import standardised_fences

STRETCHES = 32  # of a long reference, evenly spread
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


def stretch_rows(features: int) -> int:
    """The most rows that a reference's stretches hold together."""
    return int(np.clip((1 << 21) // features, 1 << 12, 1 << 14)) // STRETCHES * STRETCHES


def fenced(forest: Forest, limits: Limits, breach: float = 1.0) -> Forest:
    """With fences only for readings that are far from every level. The other rules find smaller faults."""
    assert forest.envelope is not None
    low, high, void = standardised_fences(replace(limits, margins=MARGINS * limits.margins), forest.scaling)
    low, high = np.stack([low, np.full_like(low, -np.inf)]), np.stack([high, np.full_like(high, np.inf)])
    with np.errstate(over="ignore"):
        low, high, void = (each.astype(np.float32) for each in (low, high, void))
    return replace(forest, envelope=replace(forest.envelope, low=low, high=high, void=void, breach=breach))


def fit_pooling(past: Past, signs: list[np.ndarray], grown: np.ndarray) -> Pooling:
    """From the signs of the rows marked `grown`, which are healthy."""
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
