"""From readings to what a forest is given: by group, with steps for meters and residuals for context, and
below the earlier rows that they depend on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_iforest.arrays import below, empty_rows, rows_at
from gpu_iforest.features.context import Context
from gpu_iforest.features.steps import REACH, Steps
from gpu_iforest.pipeline.readings import LATE, UNSEEN, Readings
from gpu_iforest.tables.timing import BEAT, Pace, gaps, steps_of
from gpu_iforest.ticks import NO_TIME

Past = dict[str, dict[int, np.ndarray]]
"""All that later rows depend on, oldest row first, by kind and then by group, plus LATE for its late rows.

features, ticks, skipped  the latest rows as `Prepared` has them
meters                    the meters' latest readings, then each row's elapsed time and whether it has a step
values                    the last row as it was read
held, tags                the same, and the last (tag, text) of tested tags that are no sensors, for `Series`
failed                    the time of the latest row that failed --where
late                      whether the last row was late
times, streak             the latest time that could be read, and the alerts in a row up to now
"""


@dataclass(frozen=True)
class Runs:
    """Rows laid out group after group, each group in row order. Those of no group are left out.

    order    the row at each place, or None where no row has moved
    groups   the groups that have rows
    bounds   (groups + 1,): where each one starts, and the last one ends
    """

    order: np.ndarray | None
    groups: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray) -> "Runs":
        if not len(groups):
            return cls(None, groups, np.zeros(1, np.intp))
        if groups.min() == groups.max() != UNSEEN:
            return cls(None, groups[:1], np.array([0, len(groups)]))
        counts = np.bincount(groups + 1)
        present = np.flatnonzero(counts[1:])
        order = np.argsort(groups, kind="stable")[counts[0] :]
        return cls(order, present, np.concatenate([[0], np.cumsum(counts[1:][present])]))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def gathered(self, values: np.ndarray) -> np.ndarray:
        """(rows,) or column-major (rows, features) values in this layout."""
        return values if self.order is None else rows_at(values, self.order)

    def scattered(self, values: np.ndarray, rows: int, fill: float) -> np.ndarray:
        """(places,) values back in the order of `rows` rows, with `fill` for those of no group."""
        if self.order is None:
            return values
        result = np.full(rows, fill, values.dtype)
        result[self.order] = values
        return result

    def slices(self) -> list[tuple[int, slice]]:
        """Each group and its places."""
        spans = (slice(*ends) for ends in pairwise(self.bounds.tolist()))
        return list(zip(self.groups.tolist(), spans, strict=True))

    def run_at(self, places: np.ndarray) -> np.ndarray:
        """The index among `groups` of each of some places."""
        return np.searchsorted(self.bounds, places, "right") - 1

    def each(self, by_group: np.ndarray) -> Any:
        """From a value for every group, one for every place. A lone group's is left to broadcast."""
        own = by_group[self.groups]
        return own if len(own) == 1 else np.repeat(own, self.sizes, axis=0)


class Run(NamedTuple):
    """One group's `rows`: the earlier ones, and from `first` on its own, which fill the block's `span`.

    `starts` are the sorted rows at which the past begins afresh, or None if there is none.
    """

    group: int
    span: slice
    rows: np.ndarray
    first: int
    starts: np.ndarray | None


@dataclass(frozen=True)
class Prepared:
    """A block of readings, laid out as `runs`. These arrays have an entry for each of its places:

    values    (places, features), as read
    measured  the same, with steps for meters and gaps for the rows that are `skipped`
    ticks     the time, or NO_TIME
    skipped   whether --where, --skip-periods or --settle leaves the row out

    These have each group's earlier rows too, and are laid out as `extended`:

    features  as the forest takes them
    fresh     whether the row's past begins afresh
    apart     the time since the group's row before

    `own` picks the block's places among those.
    `previous` is (groups in the block, features): the `values` of the row before each group's first.
    """

    readings: Readings
    runs: Runs
    values: np.ndarray
    measured: np.ndarray
    ticks: np.ndarray
    skipped: np.ndarray
    previous: np.ndarray
    extended: Runs
    features: np.ndarray
    fresh: np.ndarray
    apart: np.ndarray
    own: slice | np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        """Each place's row among the readings."""
        return self.runs.gathered(np.arange(len(self.readings)))

    @cached_property
    def steps(self) -> np.ndarray:
        """Each place's time since its group's row before."""
        return self.apart[self.own]

    @cached_property
    def shifts(self) -> np.ndarray:
        """For each group in the block, how much further on its places lie in `features`."""
        return self.extended.bounds[1:] - self.runs.bounds[1:]

    @cached_property
    def watched(self) -> np.ndarray:
        """Whether each place has a reading that the forest can judge."""
        return ~empty_rows(self.features)[self.own]

    def series(self, history: int) -> list[Run]:
        """Each group's rows, for a forest that looks back on `history` rows."""
        firsts, ends = self.runs.bounds[:-1] + self.shifts, self.extended.bounds[1:]
        begins = np.maximum(firsts - history, self.extended.bounds[:-1])
        fresh = np.flatnonzero(self.fresh) if history else np.empty(0, np.intp)
        edges = np.column_stack([begins, firsts, ends, *fresh.searchsorted([begins + 1, ends])]).tolist()
        return [
            Run(group, span, self.features[begin:end], first - begin, fresh[a:b] - begin if a < b else None)
            for (group, span), (begin, first, end, a, b) in zip(self.runs.slices(), edges, strict=True)
        ]

    def with_pasts(self, at: np.ndarray, history: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of `features` that the sorted places `at` and the `history` before each take up.

        Also where those places lie among them, and each one's group. A row before its group's first is -1.
        """
        run = self.runs.run_at(at)
        places = at + self.shifts[run]
        sizes = np.minimum(np.diff(places, prepend=0), history + 1)
        sizes[np.diff(run, prepend=-1) != 0] = history + 1
        ends = np.cumsum(sizes)
        rows = np.repeat(places + 1 - ends, sizes) + np.arange(sizes.sum())
        rows[rows < np.repeat(self.extended.bounds[run], sizes)] = -1
        return rows, ends - 1, np.repeat(self.runs.groups[run], sizes)


class Preparer:
    """Takes a series block by block, and keeps its `past`.

    `history` is how many earlier rows are wanted. `paces` and `contexts` are by group, where they are known.
    `settle` is in microseconds.
    """

    def __init__(
        self,
        meters: Steps,
        history: int = 0,
        settle: int = 0,
        paces: Sequence[Pace | None] = (),
        contexts: Mapping[int, Context] | None = None,
    ) -> None:
        self._meters, self._settle, self._contexts = meters, settle, contexts or {}
        self._paces, self.kept = dict(enumerate(paces)), history + BEAT
        self.past: Past = defaultdict(dict)
        self.reach = self.kept + (REACH + 1 if meters.places else 0)
        """No row depends on more of its group's earlier rows than this, but for --settle."""

    def prepare(self, readings: Readings, faulty: np.ndarray | None = None) -> Prepared:
        """Take the next block. The rows of the mask `faulty` become gaps, for later rows too."""
        if readings.opens:
            for tails in self.past.values():
                tails.clear()
        self.past["failed"].update(readings.stops)
        runs = Runs.of(readings.groups)
        values, ticks = runs.gathered(readings.values), runs.gathered(readings.ticks)
        late = np.isin(runs.groups, list(readings.late))
        keys = replace(runs, groups=runs.groups + LATE * late)
        skipped = self._settled(keys, runs.gathered(readings.failed), ticks) | runs.gathered(readings.planned)
        earlier = [len(self.past["ticks"].get(key, ())) for key in keys.groups.tolist()]
        extended = Runs(None, runs.groups, runs.bounds + np.cumsum([0, *earlier]))
        apart = steps_of(self._extended("ticks", keys, extended, ticks))
        apart[extended.bounds[:-1]] = NO_TIME
        all_skipped, fresh = self._extended("skipped", keys, extended, skipped), np.empty(len(apart), bool)
        for group, span in extended.slices():
            fresh[span] = gaps(apart[span], self._paces.get(group))
        own = (
            slice(earlier[0], None)
            if len(earlier) == 1
            else np.arange(len(ticks)) + np.repeat(np.cumsum(earlier, dtype=np.intp), runs.sizes)
        )
        hidden = skipped if faulty is None else skipped | runs.gathered(faulty)
        measured = np.where(hidden[:, None], np.nan, values) if hidden.any() else values
        if self._meters.places:
            measured = self._stepped(keys, measured, apart[own], fresh[own], hidden)
        fresh[1:] |= all_skipped[:-1] > all_skipped[1:]
        fresh[extended.bounds[:-1]] = True
        features = self._extended("features", keys, extended, self._residuals(runs, measured))
        previous = self._swap_last("values", runs, values[runs.bounds[1:] - 1], np.nan)
        turned = late != self._swap_last("late", runs, late, False)
        apart[(extended.bounds[1:] - runs.sizes)[turned]] = -1  # No event spans such a step back.
        return Prepared(
            readings, runs, values, measured, ticks, skipped, previous, extended, features, fresh, apart, own
        )

    def _extended(self, kind: str, runs: Runs, extended: Runs, values: np.ndarray) -> np.ndarray:
        """Each group's `values` below its earlier ones. The latest are kept for the next block."""
        tails, parts = self.past[kind], [values[:0]]
        for group, span in runs.slices():
            parts += [tails.get(group, values[:0]), values[span]]
        if len(runs.groups) != 1 or (joined := below(parts[1], values)) is None:
            dtype = np.result_type(*{each.dtype for each in parts})
            joined = np.concatenate(parts, out=np.empty((extended.bounds[-1], *values.shape[1:]), dtype, "F"))
        spans = replace(extended, groups=runs.groups).slices()
        tails.update((group, joined[span][-self.kept :].copy("F")) for group, span in spans)
        return joined

    def _swap_last(self, kind: str, runs: Runs, rows: np.ndarray, fill: float) -> np.ndarray:
        """Keep a row for each group, and give back the one that it replaces, or one of `fill`."""
        lasts, none = self.past[kind], np.full((1, *rows.shape[1:]), fill)
        previous = np.concatenate([none[:0], *(lasts.get(group, none) for group in runs.groups.tolist())])
        lasts.update(zip(runs.groups.tolist(), rows[:, None], strict=True))
        return previous

    def _settled(self, runs: Runs, failed: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """The rows that fail --where, and those within --settle of one."""
        if not self._settle:
            return failed
        latest, skipped = self.past["failed"], failed.copy()
        for group, span in runs.slices():
            times, fails = ticks[span], failed[span]
            since = np.r_[latest.get(group, NO_TIME), times[fails]][np.cumsum(fails)]
            skipped[span] |= (since != NO_TIME) & (times >= since) & (times <= since + self._settle)
            latest[group] = since[-1:].copy()
        return skipped

    def _stepped(
        self, runs: Runs, values: np.ndarray, steps: np.ndarray, after_gap: np.ndarray, hidden: np.ndarray
    ) -> np.ndarray:
        """With each meter's steps in place of its readings. None spans an outage or a hidden row."""
        places, tails, measured = list(self._meters.places), self.past["meters"], values.copy(order="F")
        for group, span in runs.slices():
            rows = np.full((span.stop - span.start, len(places) + 2), np.nan, order="F")
            rows[:, :-2] = np.where(hidden[span, None], np.inf, values[span, places])
            rows[:, -1] = after_gap[span]
            if pace := self._paces.get(group % LATE):
                odd = (steps[span] != NO_TIME) & (after_gap[span] | (steps[span] == 0))
                rows[odd, -2], rows[:, -1] = steps[span][odd] / pace.step, steps[span] > pace.dropout
            rows = np.concatenate([tails.get(group, rows[:0]).T, rows.T], -1).T
            tails[group] = rows[-self._meters.needed(rows[:, :-2]) :].copy()
            counted = self._meters.of(rows[:, :-2], holes=np.flatnonzero(rows[:, -1]), elapsed=rows[:, -2])
            measured[span, places] = np.where(hidden[span, None], np.nan, counted[span.start - span.stop :])
        return measured

    def _residuals(self, runs: Runs, measured: np.ndarray) -> np.ndarray:
        if not self._contexts:
            return measured
        found = np.full(measured.shape, np.nan, order="F")
        for group, span in runs.slices():
            if group in self._contexts:
                found[span] = self._contexts[group].residuals(measured[span])
        return found
