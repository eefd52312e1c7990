"""Sorting an input's rows into groups, and carrying each group's latest rows from one batch to the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.context import Context
from gpu_iforest.features.steps import REACH, Steps
from gpu_iforest.jobs.groups import UNSEEN, Groups, Runs
from gpu_iforest.jobs.left_out import LeftOut
from gpu_iforest.jobs.pace import BEAT, UNTIMED, Pace, after_holes, steps_of, ticks_of
from gpu_iforest.jobs.spool import BatchSpool, Spool, peeked
from gpu_iforest.tables import Batch, Source

Carried = dict[str, dict[int, np.ndarray]]


@dataclass(frozen=True)
class Lookback:
    """What a detector with history needs: `rows` earlier rows, from which it makes `width` columns.

    `standalone(group, series, at, starts)` gives those columns for the rows `at` of a group's `Series`.
    `paces` says for each group which steps in time are gaps; for None, its own recent steps do.
    Without `paces`, no step is a gap.
    """

    rows: int
    width: int
    standalone: Callable[[int, np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
    paces: Sequence[Pace | None] | None = None


class Series(NamedTuple):
    """A group's rows of a batch in time order, below the earlier ones that they need.

    span    the batch's places that they fill; `way` is -1 where those are newest first
    starts  the sorted rows, after the first, at which the past begins afresh; None if there is none
    """

    group: int
    span: slice
    rows: np.ndarray
    starts: np.ndarray | None = None
    way: int = 1

    def own(self, results: np.ndarray) -> np.ndarray:
        """From a result for each of the `rows`, those of the `span`."""
        return results[self.span.start - self.span.stop :][:: self.way]

    def at(self, places: np.ndarray) -> np.ndarray:
        """Where some of the span's places lie among the `rows`."""
        later = self.span.stop - 1 - places if self.way > 0 else places - self.span.start
        return len(self.rows) - 1 - later

    def young(self, warm_up: int) -> np.ndarray:
        """The batch's own among the `rows` that follow fewer than `warm_up` others."""
        young = np.zeros(len(self.rows) + warm_up, bool)
        young[:warm_up] = True
        if self.starts is not None:
            young[self.starts[:, None] + np.arange(warm_up)] = True
        first = len(self.rows) + self.span.start - self.span.stop
        return first + young[first : len(self.rows)].nonzero()[0]


@dataclass(frozen=True)
class GroupedBatch:
    """A batch that is ready for the detectors.

    batch     its features are as a detector takes them, with steps for counters and residuals for context
    levels    (rows, features): the features as they were read
    measured  (rows, features): as in `batch`, but in the sensors' own units whatever the context
    groups    (rows,) int16: each row's index among the model's detectors, or UNSEEN
    unseen    the number of rows under each name that the model lacks
    readings  (places, features): the features, laid out as `runs`
    series    one for each group that has rows
    """

    batch: Batch
    levels: np.ndarray
    measured: np.ndarray
    groups: np.ndarray
    unseen: dict[str, int]
    runs: Runs
    readings: np.ndarray
    series: list[Series]
    lookback: Lookback | None

    @property
    def width(self) -> int:
        return self.lookback.width if self.lookback else self.readings.shape[1]

    @property
    def watched(self) -> tuple[Runs, np.ndarray]:
        """The rows that are not left out: their runs, and their (places, features) `measured`."""
        if (left_out := self.batch.left_out) is None or not left_out.any():
            plain = self.measured is self.batch.features
            return self.runs, self.readings if plain else self.runs.gathered(self.measured)
        runs = Runs.of(np.where(left_out, UNSEEN, self.groups).astype(np.int16))
        return runs, runs.gathered(self.measured)

    def standalone(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(rows, width): some rows in a form that can be sampled or explained without the rows before.

        For a detector with no history, that is their features. Otherwise a row of no group is NaN.
        """
        if self.lookback is None:
            return self.batch.features[rows]
        places = self.runs.scattered(np.arange(len(self.readings)), len(self.batch), -1)[rows]
        order = np.argsort(places, kind="stable")
        cuts = pairwise(np.searchsorted(places[order], self.runs.bounds))
        found = np.full((len(places), self.width), np.nan, order="F")
        for series, (start, stop) in zip(self.series, cuts, strict=True):
            if start < stop:
                at = order[start:stop][:: series.way]
                part = _with_pasts(series, series.at(places[at]), self.lookback.rows)
                found[at] = self.lookback.standalone(series.group, *part)
        return found

    def pasts(self, rows: np.ndarray) -> list[np.ndarray]:
        """A copy of each of some grouped `rows`, below the earlier ones that its result depends on."""
        places, history = rows, self.lookback.rows if self.lookback else 0
        if len(rows) and self.runs.order is not None:
            places = self.runs.scattered(np.arange(len(self.readings)), len(self.batch), -1)[rows]
        pasts = []
        for place, run in zip(places, np.searchsorted(self.runs.bounds, places, "right") - 1, strict=True):
            series = self.series[run]
            at = int(series.at(place))
            began = 0 if series.starts is None else series.starts[series.starts <= at].max(initial=0)
            pasts.append(series.rows[max(began, at - history) : at + 1].copy())
        return pasts


def _with_pasts(
    series: Series, at: np.ndarray, history: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The sorted rows `at` with the `history` before each, and where they and the starts now lie."""
    sizes = np.minimum(np.diff(at, prepend=-1), history + 1)
    ends = np.cumsum(sizes)
    kept = np.repeat(at + 1 - ends, sizes) + np.arange(ends[-1])
    starts = None if series.starts is None else np.flatnonzero(np.isin(kept, series.starts))
    return series.rows[kept], ends - 1, starts


class Tails:
    """Each group's latest rows. `needed` says how many of a series' last rows later ones depend on."""

    def __init__(self, needed: Callable[[np.ndarray], int]) -> None:
        self._needed = needed
        self.latest: dict[int, np.ndarray] = {}

    def extended(self, group: int, rows: np.ndarray) -> np.ndarray:
        """A group's next rows below its earlier ones."""
        series = np.concatenate([self.latest.get(group, rows[:0]).T, rows.T], axis=-1).T
        self.latest[group] = series[-self._needed(series) :].copy(order="F")
        return series


class History:
    """One input's past, for each group. A model with neither `steps` nor a `lookback` needs none.

    With `in_order`, the caller has already turned a newest-first input round. `contexts` are by group.
    """

    def __init__(
        self,
        groups: Groups,
        steps: Steps,
        lookback: Lookback | None = None,
        in_order: bool = False,
        contexts: Mapping[int, Context] | None = None,
    ) -> None:
        self._groups, self._steps, self._lookback, self._in_order = groups, steps, lookback, in_order
        rows, self._paces = (lookback.rows, lookback.paces or ()) if lookback else (0, ())
        self._levels, self._readings = Tails(steps.needed), Tails(lambda _: rows)
        self._timed = bool(steps or self._paces)
        self._ticks, self._holes = Tails(lambda _: rows + BEAT), Tails(_back_to_first_hole)
        self._contexts, self._left_out, self._gaps = contexts, LeftOut(), Tails(lambda _: rows)
        self._tails: dict[str, Tails | LeftOut] = {
            "levels": self._levels,
            "readings": self._readings,
            "ticks": self._ticks,
            "holes": self._holes,
            "gaps": self._gaps,
            "settle": self._left_out,
        }
        self.reach = rows + (REACH + 1 if steps else 0) + BEAT * self._timed
        """No result depends on more of its group's earlier rows than this."""

    def __bool__(self) -> bool:
        """Whether a row's score depends on the rows before it."""
        return self.reach > 0

    def carried(self) -> Carried:
        """All that later rows depend on, oldest row first, by kind and then by group.

        "levels" are the stepped features' (rows, len(steps.places)) readings, "readings" the (rows, features)
        that a detector looks back on, "ticks" the latest (rows,) times, and "holes" a (rows,) mask of
        the latest rows that follow a hole in time.
        Where rows are left out, "gaps" is a (rows,) mask of those, and "settle" is `LeftOut.latest`.
        """
        return {name: dict(tails.latest) for name, tails in self._tails.items()}

    def restore(self, carried: Carried) -> None:
        """Go on from what `carried` gave. Any kind or group may be left out, and then has no past."""
        for name, tails in self._tails.items():
            tails.latest = dict(carried.get(name, {}))

    def through(self, batches: Iterable[Batch]) -> Iterator[GroupedBatch]:
        """`advance` through all of an input's batches, which are given back in their own order.

        A newest-first row's past comes after it. So such an input is gone through from its end, to find the
        past of each batch, before the first is given back.
        """
        source, batches = peeked(batches)
        if not (source and self._turns(source)):
            yield from map(self.advance, batches)
            return
        with closing(BatchSpool(batches)) as spool, closing(Spool()) as pasts:
            for batch in reversed(spool):
                pasts.append(self.carried())
                self.advance(batch, way=-1)
            newest = self.carried()
            for index in range(len(spool)):
                self.restore(pasts[-1 - index])
                yield self.advance(spool[index], way=-1)
            self.restore(newest)

    def _turns(self, source: Source) -> bool:
        """Whether an input is gone through from its last row to its first."""
        return bool(self or source.options.settle) and not self._in_order and source.is_newest_first

    def advance(self, batch: Batch, faulty: np.ndarray | None = None, way: int = 1) -> GroupedBatch:
        """Take the next batch in time. `way` is -1 if its rows are newest first.

        The rows of the mask `faulty` become gaps, for later rows too. So do those that are left out, after
        which the past begins afresh.
        """
        groups, unseen = self._groups.of(batch)
        runs, levels = Runs.of(groups), batch.features
        backwards = bool(self) and not self._in_order and batch.source.is_newest_first
        batch = self._left_out.marked(batch, runs, way)
        if batch.left_out is not None and batch.left_out.any():
            faulty = batch.left_out if faulty is None else faulty | batch.left_out
        if faulty is not None:
            batch = replace(batch, features=np.where(faulty[:, None], np.nan, batch.features))
        ticks = self._ticks_of(batch, runs, way)
        if self._steps:
            stepped = self._stepped(batch.features, runs, way, backwards and way > 0, faulty, ticks)
            batch = replace(batch, features=stepped)
        measured = batch.features
        if self._contexts:
            batch = replace(batch, features=_residuals(self._contexts, measured, runs))
        readings = runs.gathered(batch.features)
        if self._lookback:
            series = [self._series(group, span, way, readings, ticks) for group, span in runs.slices()]
            if batch.left_out is not None:
                gaps = runs.gathered(batch.left_out)
                series = [self._parted(each, gaps[each.span][::way]) for each in series]
        else:
            series = [Series(group, span, readings[span]) for group, span in runs.slices()]
        return GroupedBatch(batch, levels, measured, groups, unseen, runs, readings, series, self._lookback)

    def _ticks_of(self, batch: Batch, runs: Runs, way: int) -> dict[int, np.ndarray]:
        """Each group's times below its earlier ones, if any result depends on them."""
        if not self._timed:
            return {}
        ticks = runs.gathered(ticks_of(batch))
        return {group: self._ticks.extended(group, ticks[span][::way]) for group, span in runs.slices()}

    def _series(
        self, group: int, span: slice, way: int, readings: np.ndarray, ticks: dict[int, np.ndarray]
    ) -> Series:
        rows = self._readings.extended(group, readings[span][::way])
        if not self._paces:
            return Series(group, span, rows, None, way)
        pace, times = self._paces[group], ticks[group]
        starts = (pace.starts(times) if pace else after_holes(times)) + len(rows) - len(times)
        if pace:  # A past that was restored without its times is none.
            starts = np.r_[len(rows) - len(times), starts]
        starts = starts[starts > 0]
        return Series(group, span, rows, starts if len(starts) else None, way)

    def _parted(self, series: Series, left_out: np.ndarray) -> Series:
        """With a start at each row that follows one that is left out."""
        gaps = self._gaps.extended(series.group, left_out)[-len(series.rows) :]
        starts = np.flatnonzero(gaps[:-1] > gaps[1:]) + 1 + len(series.rows) - len(gaps)
        if not len(starts):
            return series
        return series._replace(starts=starts if series.starts is None else np.union1d(series.starts, starts))

    def _stepped(
        self,
        readings: np.ndarray,
        runs: Runs,
        way: int,
        backwards: bool,
        faulty: np.ndarray | None,
        ticks: dict[int, np.ndarray],
    ) -> np.ndarray:
        """A `way` of -1 turns each group's rows round. `backwards` is for a stream, which can't be turned."""
        places, stepped = list(self._steps.places), readings.copy(order="F")
        levels = runs.gathered(readings.T[places].T)
        if faulty is not None:  # An infinite level voids the step after it.
            levels[runs.gathered(faulty)] = np.inf
        steps = np.empty(levels.shape, np.float32, order="F")
        for group, span in runs.slices():
            series = self._levels.extended(group, levels[span][::way])
            own, holed = slice(span.start - span.stop, None), np.zeros(len(ticks[group]), bool)
            holed[after_holes(ticks[group])] = True
            if self._paces and (pace := self._paces[group]):  # Nor is a step at another pace comparable.
                starts = pace.starts(ticks[group])
                holed[starts[steps_of(ticks[group])[starts - 1] != UNTIMED]] = True
            holed = self._holes.extended(group, holed[own])
            holes = np.flatnonzero(holed) + len(series) - len(holed)
            steps[span] = self._steps.of(series, backwards, holes)[own][::way]
        if faulty is not None:
            steps[runs.gathered(faulty)] = np.nan
        for place, step in zip(places, steps.T, strict=True):
            stepped[:, place] = runs.scattered(step, len(readings), np.nan)
        return stepped


def _back_to_first_hole(holed: np.ndarray) -> int:
    """How many of a mask's last rows hold the holes that a meter's step can still cross."""
    return int(np.flatnonzero(holed[: -REACH - 1 : -1]).max(initial=0)) + 1


def _residuals(contexts: Mapping[int, Context], measured: np.ndarray, runs: Runs) -> np.ndarray:
    found = np.full(measured.shape, np.nan, order="F")
    for group, span in runs.slices():
        at = span if runs.order is None else runs.order[span]
        if group in contexts:
            found[at] = contexts[group].residuals(measured[at])
    return found


def grouped(batches: Iterable[Batch], groups: Groups) -> Iterator[GroupedBatch]:
    """The batches of one input after another, with steps but no lookback."""
    for source, own in groupby(batches, lambda batch: batch.source):
        if source.schema.context:
            raise InputError("--context is for fit and detect")
        yield from History(groups, source.schema.stepped_features).through(own)
