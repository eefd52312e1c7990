"""What a report keeps of any number of rows, in bounded memory and with every peak."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.review.readings import Reading
from gpu_iforest.tables import Batch

TIMELINE_BINS = 2048
EXCERPT_BINS = 500
SCORE_BINS = 100
NO_TIME = np.datetime64("NaT", "us")

_POINT = np.dtype(
    [
        ("place", np.int64),
        ("row", np.int64),
        ("score", float),
        ("low", float),
        ("alert", bool),
        ("time", NO_TIME.dtype),
    ]
)


def dates(batch: Batch, places: np.ndarray) -> np.ndarray:
    """Some rows' local times, or NaT if they aren't readable dates: row numbers then serve a chart."""
    try:
        times = batch.source.clock.read(batch.take(places).table)
    except InputError:
        return np.full(len(places), NO_TIME)
    return times.local if times.dated else np.full(len(places), NO_TIME)


def score_counts(scores: np.ndarray) -> np.ndarray:
    """(SCORE_BINS,): how many of the scores, which have no NaN, fall in each equal part of 0 to 1."""
    return np.bincount(np.minimum(scores * SCORE_BINS, SCORE_BINS - 1).astype(np.intp), minlength=SCORE_BINS)


def _starts(bins: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(bins, prepend=-1))


def first_highest(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The place of the first highest value in each run. The runs begin at `starts`, and have no NaN."""
    highest = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    places = np.flatnonzero(values == highest)
    return places[np.searchsorted(places, starts)]


@dataclass
class Timeline:
    """Rows in the order scored, in at most TIMELINE_BINS bins that each keep their peak and lowest score.

    points  for each bin with a score: its peak's place among all rows, from 0, and its row, score and time.
            An alert always outranks a row that is none, as in a fleet it might not by score alone
    counts  the `score_counts` of every row
    """

    rows: int = 0
    width: int = 1
    points: np.ndarray = field(default_factory=lambda: np.empty(0, _POINT))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(SCORE_BINS, np.int64))

    def add(self, batch: Batch, scores: np.ndarray, alerts: np.ndarray) -> None:
        before, places = self._grow(len(scores)), np.flatnonzero(~np.isnan(scores))
        if not len(places):
            return
        scores, alerts = scores[places], alerts[places]
        self.counts += score_counts(scores)
        starts = _starts((before + places) // self.width)
        peaks = first_highest(scores + alerts, starts)
        new = np.empty(len(peaks), _POINT)
        new["place"], new["score"], new["alert"] = before + places[peaks], scores[peaks], alerts[peaks]
        new["low"], new["time"] = np.minimum.reduceat(scores, starts), dates(batch, places[peaks])
        new["row"] = batch.rows[places[peaks]]
        self._join(new)

    def place(self, row: int) -> int:
        """The place of the peak nearest to a row, while all rows are from one input."""
        return int(self.points["place"][np.abs(self.points["row"] - row).argmin()])

    def extend(self, later: "Timeline") -> None:
        new = later.points.copy()
        new["place"] += self._grow(later.rows)
        self.counts += later.counts
        if len(new):
            self._join(new)

    def _grow(self, rows: int) -> int:
        """Make room for more rows, and return how many there were."""
        self.rows += rows
        while self.rows > self.width * TIMELINE_BINS:
            self.width *= 2
        return self.rows - rows

    def _join(self, new: np.ndarray) -> None:
        points = np.concatenate([self.points, new])
        starts = _starts(points["place"] // self.width)
        self.points = points[first_highest(points["score"] + points["alert"], starts)]
        self.points["low"] = np.minimum.reduceat(points["low"], starts)


class Excerpt:
    """Some series over the rows numbered `first` to `last`, as the extremes in each of a few bins.

    low, high  (bins, series) float64, NaN where a bin has no value
    rows       (bins,) int64: the number of each bin's first row; 0 for a bin with none
    times      (bins,) datetime64: that row's
    samples    (bins, features) float64: that row's readings
    """

    def __init__(self, first: int, last: int, series: int, features: int) -> None:
        self.first, self.last = first, last
        self.width = -(-(last - first + 1) // EXCERPT_BINS)
        self.low, self.high = np.full((2, EXCERPT_BINS, series), np.nan)
        self.rows, self.times = np.zeros(EXCERPT_BINS, np.int64), np.full(EXCERPT_BINS, NO_TIME)
        self.samples = np.full((EXCERPT_BINS, features), np.nan)

    def add(self, batch: Batch, values: np.ndarray) -> None:
        """Take in a batch of rows within the span, and their (rows, series) values."""
        bins = (batch.rows - self.first) // self.width
        starts = _starts(bins)
        at = bins[starts]
        self.low[at] = np.fmin(self.low[at], np.fmin.reduceat(values, starts))
        self.high[at] = np.fmax(self.high[at], np.fmax.reduceat(values, starts))
        fresh = self.rows[at] == 0
        at, starts = at[fresh], starts[fresh]
        self.rows[at], self.times[at] = batch.rows[starts], dates(batch, starts)
        self.samples[at] = batch.features[starts]


@dataclass
class Event:
    """A row of the events table as `cells`, and what the page shows of it.

    causes   its top sensors' names and shares; `sensors` are their places among the features
    group    its group's number among the model's detectors
    place    its peak's place in the job's timeline
    span     the first and last row to draw. Both are None if it began in an earlier input
    """

    path: str
    cells: dict[str, Any]
    causes: list[tuple[str, float]]
    group: int
    place: int | None = None
    span: tuple[int, int] | None = None
    excerpt: Excerpt | None = None
    sensors: list[int] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
