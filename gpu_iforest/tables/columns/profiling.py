"""Sampling a job's inputs to find what each column holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.features.meters import meter_fields
from gpu_iforest.features.states import known_states
from gpu_iforest.tables.cells.arrays import codes, flat, is_numeric, to_arrow
from gpu_iforest.tables.columns.roles import Profile, RowOrder, profile_of
from gpu_iforest.tables.columns.time_columns import ClockFinder
from gpu_iforest.tables.columns.times import Period
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import Names, group_codes
from gpu_iforest.tables.options import ReadOptions
from gpu_iforest.tables.reader import Reader

_LATE_CELLS = 200
_SAMPLED_INPUTS = 16
_PERIOD_ROWS = 20  # With fewer sampled rows between --since and --until, the whole sample is used.

Opener = Callable[[], AbstractContextManager["Profiler"]]
"""Opens another of the job's inputs."""


def state_cells(table: pa.Table, name: str, missing: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """`codes` for a column of states. Only --missing words are gaps, as Offline may be a state."""
    if pa.types.is_nested(table[name].type):
        raise InputError(f"column {name!r} holds {table[name].type}, which is no state")
    indices, written = codes(table[name])
    blank = {word.strip().casefold() for word in missing}
    return indices, ["" if cell.casefold() in blank else cell for cell in written]


class Profiler:
    """Profiles one reader's columns, and samples the `others` for columns that it leaves unclear."""

    def __init__(
        self,
        reader: Reader,
        options: ReadOptions,
        by_columns: Sequence[str],
        times: ClockFinder,
        others: Sequence[Opener] = (),
    ) -> None:
        self._reader, self._options, self._times, self._others = reader, options, times, others
        self._names, self._by_columns = Names(reader.names), by_columns
        self._profiles: dict[str, Profile] = {}

    @cached_property
    def sample(self) -> pa.Table:
        return self._reader.sample()

    def steps_and_states(self, sensors: Sequence[str], included: Sequence[str]) -> dict[str, Any]:
        """The meter fields and the `states` of a `Schema` for these sensors."""
        profiles = self.profiles(sensors)
        rising = meter_fields({name: profiles[name].runs for name in sensors})["steps"]
        meters = meter_fields({name: profiles[name].runs for name in rising if not self._is_sorted_by(name)})
        worded = [name for name in sensors if name in included and profiles[name].is_text]
        return meters | {"states": self._states(worded) if worded else {}}

    def _is_sorted_by(self, name: str) -> bool:
        """Whether a column rises because the rows were sorted by it: many of its rises go back in time."""
        with suppress(InputError):
            if (own := self._names.get(name)) and (clock := self._times.clock(())):
                sample, order = self._ordered_sample()
                values = self._reader.numbers.sampled(sample[own])
                rows, groups = order.series(np.where(np.isfinite(values), np.arange(len(values)), np.nan))
                rows = rows.astype(np.intp)
                rises = (np.diff(values[rows]) > 0) & (np.diff(groups) == 0)
                back = np.diff(clock.ticks(sample).view("M8[us]")[rows]) < np.timedelta64(0, "s")
                return bool(4 * (rises & back).sum() > rises.sum())
        return False

    def settle_numbers(self, names: Sequence[str]) -> None:
        self._reader.numbers = self._reader.numbers.settled_by([self.sample[name] for name in names])

    def profiles(self, names: Sequence[str]) -> dict[str, Profile]:
        """The profiles of some columns.

        An unclear column is also sampled in inputs spread evenly through the job, and an empty one in all.
        """
        names = [name for name in names if name not in self._profiles]
        found = self._own_profiles(names, names)
        spread = {*np.linspace(0, len(self._others) - 1, _SAMPLED_INPUTS, dtype=int).tolist()}
        for number, opener in enumerate(self._others):
            empty = [name for name in names if found[name].is_empty]
            doubtful = [name for name in names if not found[name].wanders] if number in spread else empty
            if doubtful:
                with suppress(InputError), opener() as other:  # The job will meet a fault, and report it.
                    for name, more in other._own_profiles(doubtful, empty).items():
                        found[name] += more
        self._profiles |= found
        return self._profiles

    def _own_names(self, wanted: Sequence[str]) -> dict[str, str]:
        return {name: own for name in wanted if (own := self._names.get(name))}

    def _own_profiles(self, wanted: Sequence[str], sought: Sequence[str]) -> dict[str, Profile]:
        """The whole input is searched for those of the `sought` columns that are empty in its sample."""
        if not (names := self._own_names(wanted)):
            return {}
        self.settle_numbers([*names.values()])
        reader, (sample, order) = self._reader, self._ordered_sample()
        found = {name: profile_of(sample[own], reader.numbers, order) for name, own in names.items()}
        empty = {names[name]: name for name in sought if name in found and found[name].is_empty}
        if empty and reader.rereadable and not reader.complete:
            for own, cells in self._first_cells([*empty]).items():
                found[empty[own]] = profile_of(cells, reader.numbers, RowOrder())
        return found

    def _ordered_sample(self) -> tuple[pa.Table, RowOrder]:
        """Only the rows of the period show a trend, if the sample has enough of them."""
        sample = self.sample
        groups = group_codes(sample, self._by_columns)[0] if self._by_columns else None
        with suppress(InputError):
            if (inside := self._in_period(sample)) is not None and inside.sum() >= _PERIOD_ROWS:
                groups = np.where(inside, 0 if groups is None else groups, -1)
        return sample, RowOrder(groups, self._times.is_newest_first)

    def _in_period(self, table: pa.Table) -> np.ndarray | None:
        return self._period.holds(table) if self._period else None

    @cached_property
    def _period(self) -> Period | None:
        since, until = self._options.since, self._options.until
        return Period(clock, since, until) if (since or until) and (clock := self._times.clock(())) else None

    def _first_cells(self, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Read on until the columns that are empty in the sample show what they hold."""
        numbers = self._reader.numbers
        found: dict[str, list[pa.Array]] = {name: [] for name in names}
        waiting = list(found)
        with closing(self._reader.chunks(())) as chunks:
            for chunk in chunks:
                for name in waiting:
                    cells = flat(chunk.table[name])
                    if is_numeric(cells.type):
                        cells = cells.filter(to_arrow(~np.isnan(numbers.sampled(cells))))
                    elif cells.type == pa.string():
                        cells = numbers.present(cells)
                    found[name] += [cells.drop_null()] if cells.null_count < len(cells) else []
                if not (waiting := [name for name in waiting if sum(map(len, found[name])) < _LATE_CELLS]):
                    break
        return {name: pa.chunked_array(parts) for name, parts in found.items() if parts}

    def _states(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The states in every row that will be fitted to; of a stream, in its start."""
        found: dict[str, list[str]] = {name: [] for name in names}

        def learn(profiler: "Profiler") -> None:
            for table in profiler._tables():
                for name, own in profiler._own_names(names).items():
                    written = state_cells(table, own, self._options.missing)[1]
                    found[name] = known_states(name, found[name] + written)

        learn(self)
        for opener in self._others:
            with suppress(NoRows), opener() as other:
                learn(other)
        return found

    def _tables(self) -> Iterator[pa.Table]:
        def within(table: pa.Table) -> pa.Table:
            return table if (inside := self._in_period(table)) is None else table.filter(to_arrow(inside))

        if not self._reader.rereadable:
            yield within(self.sample)
            return
        with closing(self._reader.chunks(())) as chunks:
            yield from (within(chunk.table) for chunk in chunks)
