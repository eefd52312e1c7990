"""Choosing the features of a job's inputs and how each is watched, or finding a model's in one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.maps.states import known_states
from gpu_iforest.tables.arrays import codes, flat, to_arrow, to_numpy
from gpu_iforest.tables.chunks import Reader, blank_sentinels, is_numeric
from gpu_iforest.tables.clocks import ClockFinder
from gpu_iforest.tables.grouping import group_codes
from gpu_iforest.tables.long_layout import refuse_long_layout
from gpu_iforest.tables.names import Names, listing, words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.roles import Evidence, Role, RowOrder, evidence_of, saved_index
from gpu_iforest.tables.times import Clock, Period

_LATE_CELLS = 200
_SAMPLED_INPUTS = 16
_PERIOD_ROWS = 20  # of a sample, that must lie between --since and --until to speak for them

Opener = Callable[[], AbstractContextManager["Selector"]]
"""Opens another of the job's inputs."""


def state_cells(table: pa.Table, name: str, missing: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """`codes` for a column of states. Offline is one, so only the user's words mean no reading."""
    if pa.types.is_nested(table[name].type):
        raise InputError(f"column {name!r} holds {table[name].type}, which is no state")
    indices, written = codes(table[name])
    blank = {word.strip().casefold() for word in missing}
    return indices, ["" if cell.casefold() in blank else cell for cell in written]


class Selector:
    """Works out what a reader's columns are, looking at no more of it, or of the `others`, than it must."""

    def __init__(
        self, reader: Reader, options: ReadOptions, schema: Schema | None, others: Sequence[Opener] = ()
    ) -> None:
        self._reader, self._options, self._schema, self._others = reader, options, schema, others
        self.names = Names(reader.names)
        whose = "the model's " if schema and schema.by == options.by else ""
        self.by_columns = tuple(self.names.find_all([options.by or ""], f"{whose}--by"))
        self.by = ",".join(self.by_columns) or None
        self.label = self.names.find(options.label, "--label") if options.label else None
        self._times = ClockFinder(reader, options, schema, (*self.by_columns, self.label))
        self._evidence: dict[str, Evidence] = {}

    @cached_property
    def _sample(self) -> pa.Table:
        return self._reader.sample()

    @cached_property
    def _included(self) -> list[str]:
        return self.names.find_all(self._options.include, "--include")

    def _given_roles(self) -> dict[str, Role]:
        given = dict.fromkeys(self._reader.partitions, Role.PARTITION) | dict.fromkeys(
            self._reader.aside, Role.TEXT
        )
        given = {name: role for name, role in given.items() if name not in self._included}
        given |= dict.fromkeys(self.names.find_all(self._options.exclude, "--exclude"), Role.EXCLUDED)
        given |= dict.fromkeys(self._times.given, Role.TIME) | dict.fromkeys(self.by_columns, Role.GROUP)
        return given | ({self.label: Role.LABEL} if self.label else {})

    def roles(self) -> tuple[list[str], dict[str, Role]]:
        """The sensors in the model's order, and the role of every column."""
        given = self._given_roles()
        if self._schema:
            features = self._match(self._schema)
        elif clash := [name for name in self._included if name in given]:
            raise InputError(f"--include {clash[0]!r} contradicts another flag: it is the {given[clash[0]]}")
        elif self._options.columns:
            features = [*self.names.find_all(self._options.columns, "--columns"), *self._included]
            features = [name for name in dict.fromkeys(features) if given.get(name) is not Role.EXCLUDED]
            if not features:
                raise InputError("--columns and --exclude leave no column to score")
        else:
            return self._choose(given | dict.fromkeys(self._included, Role.FEATURE))
        if clash := [name for name in features if given.get(name) in (Role.GROUP, Role.LABEL)]:
            raise InputError(f"column {clash[0]!r} can't be both a feature and the {given[clash[0]]}")
        roles = dict.fromkeys(self._reader.names, Role.UNUSED) | given
        return features, roles | dict.fromkeys(features, Role.FEATURE)

    def watching(self, sensors: Sequence[str]) -> dict[str, Any]:
        """The `steps`, `restarts` and `states` of a `Schema` for these sensors."""
        evidence = self._weighed(sensors)
        steps = [name for name in sensors if evidence[name].never_falls]
        worded = [name for name in sensors if name in self._included and evidence[name].is_text]
        return {
            "steps": tuple(steps),
            "restarts": tuple(name for name in steps if evidence[name].restarts),
            "states": self._states(worded) if worded else {},
        }

    def _guess(self, given: dict[str, Role]) -> dict[str, Role]:
        reader = self._reader
        free = [name for name in reader.names if name not in given]
        self._settle_numbers([name for name in reader.names if given.get(name, Role.FEATURE) is Role.FEATURE])
        roles = given | dict.fromkeys(self._times.date_parts(free), Role.CALENDAR)
        roles |= dict.fromkeys(self._times.times(free), Role.TIME)
        evidence = self._weighed([name for name in free if name not in roles] + self._included)
        roles = {name: roles.get(name) or evidence[name].role(name) for name in reader.names}
        roles |= saved_index(roles, reader.head, reader.header) | given
        if reader.complete or reader.rereadable:
            return roles
        # What a stream has yet to send is unknown: better an error later than a sensor silently left out.
        empty = [name for name, role in roles.items() if role is Role.EMPTY]
        return roles | {
            n: Role.FEATURE for n in empty if not words(n) & {"comment", "comments", "note", "notes"}
        }

    def _settle_numbers(self, names: Sequence[str]) -> None:
        self._reader.numbers = self._reader.numbers.settled_by([self._sample[name] for name in names])

    def _weighed(self, names: Sequence[str]) -> dict[str, Evidence]:
        """The evidence on some columns, from this input and from as many others as it takes.

        Inputs spread evenly through the job are asked about a column that is in doubt, and all of them
        about one that is empty.
        """
        names = [name for name in names if name not in self._evidence]
        found = self._own_evidence(names, names)
        spread = {*np.linspace(0, len(self._others) - 1, _SAMPLED_INPUTS, dtype=int).tolist()}
        for number, opener in enumerate(self._others):
            empty = [name for name in names if found[name].is_empty]
            doubtful = [name for name in names if not found[name].wanders] if number in spread else empty
            if doubtful:
                with suppress(InputError), opener() as other:  # The job will meet a fault, and report it.
                    for name, more in other._own_evidence(doubtful, empty).items():
                        found[name] += more
        self._evidence |= found
        return self._evidence

    def _own_names(self, wanted: Sequence[str]) -> dict[str, str]:
        return {name: own for name in wanted if (own := self.names.get(name))}

    def _own_evidence(self, wanted: Sequence[str], sought: Sequence[str]) -> dict[str, Evidence]:
        """The whole input is searched for those of the `sought` columns that are empty in its sample."""
        if not (names := self._own_names(wanted)):
            return {}
        self._settle_numbers([*names.values()])
        reader, (sample, order) = self._reader, self._ordered_sample()
        found = {name: evidence_of(sample[own], reader.numbers, order) for name, own in names.items()}
        empty = {names[name]: name for name in sought if name in found and found[name].is_empty}
        if empty and reader.rereadable and not reader.complete:
            for own, cells in self._first_cells([*empty]).items():
                found[empty[own]] = evidence_of(cells, reader.numbers, RowOrder())
        return found

    def _ordered_sample(self) -> tuple[pa.Table, RowOrder]:
        """Only the rows of the period show a trend, if the sample has enough of them."""
        sample = self._sample
        groups = group_codes(sample, self.by_columns)[0] if self.by_columns else None
        with suppress(InputError):
            if (inside := self._in_period(sample)) is not None and inside.sum() >= _PERIOD_ROWS:
                groups = np.where(inside, 0 if groups is None else groups, -1)
        return sample, RowOrder(groups, self.is_newest_first)

    def _in_period(self, table: pa.Table) -> np.ndarray | None:
        return self._period.holds(table) if self._period else None

    @cached_property
    def _period(self) -> Period | None:
        since, until = self._options.since, self._options.until
        return Period(clock, since, until) if (since or until) and (clock := self.clock(())) else None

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
                        values = to_numpy(cells)
                        blank_sentinels(values, numbers, cells.type)
                        cells = cells.filter(to_arrow(~np.isnan(values)))
                    elif cells.type == pa.string():
                        cells = numbers.present(cells)
                    found[name] += [cells.drop_null()] if cells.null_count < len(cells) else []
                if not (waiting := [name for name in waiting if sum(map(len, found[name])) < _LATE_CELLS]):
                    break
        return {name: pa.chunked_array(parts) for name, parts in found.items() if parts}

    def _states(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The states in every row that will be fitted to; of a stream, in its start."""
        found: dict[str, list[str]] = {name: [] for name in names}

        def learn(selector: "Selector") -> None:
            for table in selector._tables():
                for name, own in selector._own_names(names).items():
                    written = state_cells(table, own, self._options.missing)[1]
                    found[name] = known_states(name, found[name] + written)

        learn(self)
        for opener in self._others:
            with opener() as other:
                learn(other)
        return found

    def _tables(self) -> Iterator[pa.Table]:
        def within(table: pa.Table) -> pa.Table:
            return table if (inside := self._in_period(table)) is None else table.filter(to_arrow(inside))

        if not self._reader.rereadable:
            yield within(self._sample)
            return
        with closing(self._reader.chunks(())) as chunks:
            yield from (within(chunk.table) for chunk in chunks)

    @property
    def is_newest_first(self) -> bool:
        """Whether the first rows run backwards in time."""
        return self._times.is_newest_first

    def _choose(self, given: dict[str, Role]) -> tuple[list[str], dict[str, Role]]:
        if not len(self._reader.head):
            raise InputError("the table has no rows")
        roles = self._guess(given)
        features = [name for name, role in roles.items() if role is Role.FEATURE]
        if not features:
            found = listing([f"{name} ({role})" for name, role in roles.items()])
            raise InputError(f"no column looks like a sensor: {found}. Name the sensors with --columns")
        if not self._included:
            self._refuse_long_layout(roles)
        return features, roles

    def _refuse_long_layout(self, roles: dict[str, Role]) -> None:
        if not self._options.pivot:
            refuse_long_layout(self._sample, roles, self.clock(()))

    def _match(self, schema: Schema) -> list[str]:
        names = self._reader.names
        if schema.named and self._reader.named:
            absent = [name for name in schema.sensors if self.names.get(name) is None]
            if absent:
                self._refuse_long_layout(self._guess(dict.fromkeys(self.by_columns, Role.GROUP)))
            asker = f"the model (like {listing(absent[1:], 5)})" if absent[1:] else "the model"
            features = [self.names.find(name, asker) for name in schema.sensors]
            if len(set(features)) < len(features):
                raise InputError(
                    "two of the model's columns differ only in case, and the file has one of them"
                )
            return features
        given = self._given_roles()
        found = self.names.find_all(self._options.columns, "--columns") or names
        found = [name for name in found if name not in given]
        if not self._options.columns:
            if schema.positions and len(names) == schema.width:
                return [names[i] for i in schema.positions]
            if len(found) != len(schema.sensors):
                found = [name for name, role in self._guess(given).items() if role is Role.FEATURE]
        if len(found) != len(schema.sensors):
            raise InputError(
                f"without names, columns match by position, but the model has {len(schema.sensors)} "
                f"features and the file {len(found)}: {listing(found)}"
            )
        return found

    def clock(self, features: Sequence[str]) -> Clock | None:
        """The reader of the time column, which is none of the `features`."""
        return self._times.clock(features)
