"""Looking through a job's inputs for what the first one's sample leaves unclear."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.states import known_states
from gpu_iforest.tables.cells.arrays import to_arrow
from gpu_iforest.tables.columns.roles import Order, Profile, Role, profile_of
from gpu_iforest.tables.columns.sample import Opener, Sample, state_cells
from gpu_iforest.tables.columns.time_columns import find_clock, has_open_order, is_newest_first
from gpu_iforest.tables.columns.times import Clock, Period
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import group_codes
from gpu_iforest.tables.options import ReadOptions

_LATE_CELLS = 200
_SAMPLED_INPUTS = 16
_PERIOD_ROWS = 20  # With fewer sampled rows between --since and --until, the whole sample is used.


class Survey:
    """What one input's `sample` shows, helped by the `others`. Some columns' roles are `given`."""

    def __init__(
        self, sample: Sample, options: ReadOptions, others: Sequence[Opener], given: dict[str, Role]
    ) -> None:
        self.sample, self._options, self._others, self.given = sample, options, others, given
        self.by_columns = sample.names.find_all([options.by or ""], "--by")
        self._spread = {*np.linspace(0, len(others) - 1, _SAMPLED_INPUTS, dtype=int).tolist()}

    @contextmanager
    def _other(self, number: int) -> Iterator["Survey"]:
        with self._others[number]() as sample:
            yield Survey(sample, self._options, (), self.given)

    @cached_property
    def clock(self) -> Clock | None:
        """A day's file may not show the order of its dates, but a month of them does."""
        taken = [name for name, role in self.given.items() if role in (Role.FEATURE, Role.GROUP, Role.LABEL)]
        clock = find_clock(self.sample, self._options, None, taken)
        for number in sorted(self._spread) if self._others else ():
            if not (clock and has_open_order(clock, self.sample)):
                break
            with suppress(InputError), self._other(number) as other:
                shared = [order for order in clock.orders if other.clock and order in other.clock.orders]
                clock = replace(clock, orders=tuple(shared) or clock.orders)
        return clock

    def profiles(self, names: Sequence[str]) -> dict[str, Profile]:
        """An unclear column is also sampled in inputs spread through the job, and an empty one in all."""
        found = self._own_profiles(names, names)
        for number in range(len(self._others)):
            empty = [name for name in names if found[name].is_empty]
            unclear = [name for name in names if number in self._spread and not found[name].wanders] or empty
            if unclear:  # The job will meet any fault in that input, and report it.
                with suppress(InputError), self._other(number) as other:
                    for name, more in other._own_profiles(unclear, empty).items():
                        found[name] += more
        return found

    def _own_profiles(self, wanted: Sequence[str], sought: Collection[str]) -> dict[str, Profile]:
        """The whole input is searched for those of the `sought` columns that are empty in its sample."""
        sample, names = self.sample, self._own_names(wanted)
        found = {name: profile_of(sample.table[names[name]], sample.numbers, self._order) for name in names}
        late = [name for name in names if name in sought and found[name].is_empty]
        for table in sample.all_rows() if late else ():
            for name in late:
                found[name] += profile_of(table[names[name]], sample.numbers)
            if not (late := [n for n in late if found[n].words + found[n].readings < _LATE_CELLS]):
                break
        return found

    def _own_names(self, wanted: Sequence[str]) -> dict[str, str]:
        return {name: own for name in wanted if (own := self.sample.names.get(name))}

    @cached_property
    def _period(self) -> Period | None:
        since, until = self._options.since, self._options.until
        return Period(self.clock, since, until) if (since or until) and self.clock else None

    @cached_property
    def _order(self) -> Order:
        """Only the rows of the period show a trend, if the sample has enough of them."""
        table = self.sample.table
        groups = group_codes(table, self.by_columns)[0] if self.by_columns else np.zeros(len(table), np.int8)
        rows = np.argsort(groups, kind="stable")[:: -1 if is_newest_first(self.sample, self.clock) else 1]
        with suppress(InputError):
            if self._period and (inside := self._period.holds(table)).sum() >= _PERIOD_ROWS:
                rows = rows[inside[rows]]
        return rows, groups[rows]

    def is_sorted_by(self, name: str) -> bool:
        """Whether a column rises because the rows were sorted by it: many of its rises go back in time."""
        if not self.clock:
            return False
        rows, groups = self._order
        times = self.clock.times(self.sample.table).instants[rows]
        rises = (np.diff(self.sample.values(name)[rows]) > 0) & (np.diff(groups) == 0)
        return bool(4 * (rises & (times[1:] < times[:-1])).sum() > rises.sum())

    def states(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The states in every row that will be fitted to; of a stream, in its start."""
        found: dict[str, list[str]] = {name: [] for name in names}
        for number in range(-1, len(self._others)) if names else ():
            with suppress(NoRows), nullcontext(self) if number < 0 else self._other(number) as survey:
                for table in survey.sample.all_rows():
                    table = table.filter(to_arrow(survey._period.holds(table))) if survey._period else table
                    for name, own in survey._own_names(names).items():
                        written = state_cells(table, own, self._options.missing)[1]
                        found[name] = known_states(name, found[name] + written)
        return found
