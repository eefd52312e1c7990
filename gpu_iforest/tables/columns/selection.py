"""Choosing the sensors of a job's inputs, or finding a model's in one.

Roles come from the start of the first file and from runs of rows spread through it; for a compressed file
or a stream, through its first 16 MiB. A column that doesn't plainly go up and down there is also sampled in
up to 16 other inputs. An empty one is looked for in every row of every input.

An unnamed column is called `column_N`, and a repeated name gets `_2`. An index is `__index_level_0__`, or
whole numbers that seldom repeat under a blank first name, `Unnamed: 0`, `index` or `level_0`. A row counter
steps by one, from 0 or 1 or for 30 rows, and may skip ahead or start again.
"""

from collections.abc import Sequence
from functools import cached_property

from gpu_iforest.errors import InputError
from gpu_iforest.tables.columns.long_layout import refuse_long_layout
from gpu_iforest.tables.columns.profiling import Opener, Profiler
from gpu_iforest.tables.columns.roles import Role, beside_results, saved_index
from gpu_iforest.tables.columns.time_columns import ClockFinder
from gpu_iforest.tables.columns.times import Clock
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import Names, listing, words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Reader


class Selector:
    """Works out what a reader's columns are. `others` opens the job's other inputs."""

    def __init__(
        self, reader: Reader, options: ReadOptions, schema: Schema | None, others: Sequence[Opener] = ()
    ) -> None:
        self._reader, self._options, self._schema = reader, options, schema
        self.names = Names(reader.names)
        whose = "the model's " if schema and schema.by == options.by else ""
        self.by_columns = tuple(self.names.find_all([options.by or ""], f"{whose}--by"))
        self.by = ",".join(self.by_columns) or None
        self.label = self.names.find(options.label, "--label") if options.label else None
        self._times = ClockFinder(reader, options, schema, (*self.by_columns, self.label))
        self.profiler = Profiler(reader, options, self.by_columns, self._times, others)

    @cached_property
    def included(self) -> list[str]:
        return list(dict.fromkeys(self.names.find_all(self._options.include, "--include") + self.context))

    @cached_property
    def context(self) -> list[str]:
        return self.names.find_all(self._options.context, "--context")

    def _given_roles(self) -> dict[str, Role]:
        given = dict.fromkeys(self._reader.partitions, Role.PARTITION) | dict.fromkeys(
            self._reader.aside, Role.TEXT
        )
        given = {name: role for name, role in given.items() if name not in self.included}
        given |= dict.fromkeys(self.names.find_all(self._options.exclude, "--exclude"), Role.EXCLUDED)
        given |= dict.fromkeys(self._times.given, Role.TIME) | dict.fromkeys(self.by_columns, Role.GROUP)
        return given | ({self.label: Role.LABEL} if self.label else {})

    def roles(self) -> tuple[list[str], dict[str, Role]]:
        """The sensors in the model's order, and the role of every column."""
        given = self._given_roles()
        if self._schema:
            features = self._match(self._schema)
        elif clash := [name for name in self.included if name in given]:
            flag = "--context" if clash[0] in self.context else "--include"
            raise InputError(f"{flag} {clash[0]!r} contradicts another flag: it is the {given[clash[0]]}")
        elif self._options.columns:
            features = [*self.names.find_all(self._options.columns, "--columns"), *self.included]
            features = [name for name in dict.fromkeys(features) if given.get(name) is not Role.EXCLUDED]
            if not features:
                raise InputError("--columns and --exclude leave no column to score")
        else:
            return self._choose(given | dict.fromkeys(self.included, Role.FEATURE))
        if clash := [name for name in features if given.get(name) in (Role.GROUP, Role.LABEL)]:
            raise InputError(f"column {clash[0]!r} can't be both a feature and the {given[clash[0]]}")
        roles = dict.fromkeys(self._reader.names, Role.UNUSED) | given
        return features, roles | dict.fromkeys(features, Role.FEATURE)

    def _guess(self, given: dict[str, Role]) -> dict[str, Role]:
        reader = self._reader
        free = [name for name in reader.names if name not in given]
        self.profiler.settle_numbers(
            [name for name in reader.names if given.get(name, Role.FEATURE) is Role.FEATURE]
        )
        roles = given | dict.fromkeys(self._times.date_parts(free), Role.CALENDAR)
        roles |= dict.fromkeys(self._times.times(free), Role.TIME)
        profiles = self.profiler.profiles([name for name in free if name not in roles] + self.included)
        roles = {name: roles.get(name) or profiles[name].role(name) for name in reader.names}
        roles |= beside_results(roles)
        roles |= saved_index(roles, reader.head, reader.header) | given
        if reader.complete or reader.rereadable:
            return roles
        # What a stream has yet to send is unknown: better an error later than a sensor silently left out.
        empty = [name for name, role in roles.items() if role is Role.EMPTY]
        return roles | {
            n: Role.FEATURE for n in empty if not words(n) & {"comment", "comments", "note", "notes"}
        }

    @property
    def is_newest_first(self) -> bool:
        """Whether the first rows run backwards in time."""
        return self._times.is_newest_first

    def _choose(self, given: dict[str, Role]) -> tuple[list[str], dict[str, Role]]:
        if not len(self._reader.head):
            raise NoRows("the table has no rows")
        roles = self._guess(given)
        features = [name for name, role in roles.items() if role is Role.FEATURE]
        if not features:
            found = listing([f"{name} ({role})" for name, role in roles.items()])
            raise InputError(f"no column looks like a sensor: {found}. Name the sensors with --columns")
        if not self.included:
            self._refuse_long_layout(roles)
        return features, roles

    def _refuse_long_layout(self, roles: dict[str, Role]) -> None:
        if not self._options.pivot:
            refuse_long_layout(self.profiler.sample, roles, self.clock(()))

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
