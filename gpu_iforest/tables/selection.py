"""Choosing a table's features and its time column, or finding a model's in it."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables.arrays import flat, to_arrow, to_numpy
from gpu_iforest.tables.chunks import Reader, blank_sentinels, is_numeric
from gpu_iforest.tables.clocks import ClockFinder
from gpu_iforest.tables.long_layout import refuse_long_layout
from gpu_iforest.tables.names import Names, listing, words
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.roles import Role, RowOrder, role_of, saved_index
from gpu_iforest.tables.times import Clock

_LATE_CELLS = 200


class Selector:
    """Works out what a reader's columns are, looking at no more of it than each question needs."""

    def __init__(self, reader: Reader, options: ReadOptions, schema: Schema | None) -> None:
        self._reader, self._options, self._schema = reader, options, schema
        self.names = Names(reader.names)
        whose = "the model's " if schema and schema.by == options.by else ""
        self.by_columns = tuple(self.names.find_all([options.by or ""], f"{whose}--by"))
        self.by = ",".join(self.by_columns) or None
        self.label = self.names.find(options.label, "--label") if options.label else None
        self.labels = self.names.find(options.labels, "--labels") if options.labels else None
        self._times = ClockFinder(reader, options, schema, (self.by, self.label, self.labels))

    @cached_property
    def _sample(self) -> pa.Table:
        return self._reader.sample()

    def _given_roles(self) -> dict[str, Role]:
        given = dict.fromkeys(self.names.find_all(self._options.exclude, "--exclude"), Role.EXCLUDED)
        given |= dict.fromkeys(self._times.given, Role.TIME)
        named = (self.by, Role.GROUP), (self.label, Role.LABEL), (self.labels, Role.LABEL)
        return given | {name: role for name, role in named if name}

    def roles(self) -> tuple[list[str], dict[str, Role]]:
        """The features in the model's order, and the role of every column."""
        given = self._given_roles()
        if self._schema:
            features = self._match(self._schema)
        elif self._options.columns:
            features = self.names.find_all(self._options.columns, "--columns")
            features = [name for name in features if given.get(name) is not Role.EXCLUDED]
        else:
            return self._choose(given)
        if not features:
            raise InputError("--columns and --exclude leave no column to score")
        if clash := [name for name in features if given.get(name) in (Role.GROUP, Role.LABEL)]:
            raise InputError(f"column {clash[0]!r} can't be both a feature and the {given[clash[0]]}")
        roles = dict.fromkeys(self._reader.names, Role.UNUSED) | given
        return features, roles | dict.fromkeys(features, Role.FEATURE)

    def _guess(self, given: dict[str, Role]) -> dict[str, Role]:
        reader, sample = self._reader, self._sample
        reader.numbers = reader.numbers.settled_by(
            [sample[name] for name in reader.names if name not in given]
        )
        order = RowOrder(sample[self.by] if self.by else None, self.is_newest_first)
        free = [name for name in reader.names if name not in given]
        given = given | dict.fromkeys(self._times.date_parts(free), Role.CALENDAR)
        given |= dict.fromkeys(self._times.times(free), Role.TIME)
        roles = {n: given.get(n) or role_of(n, sample[n], reader.numbers, order) for n in reader.names}
        roles |= saved_index(roles, reader.head, reader.header)
        empty = [name for name, role in roles.items() if role is Role.EMPTY]
        if not empty or reader.complete:
            return roles
        if not reader.rereadable:  # Better an error later than a sensor that is silently left out.
            return roles | {
                n: Role.FEATURE for n in empty if not words(n) & {"comment", "comments", "note", "notes"}
            }
        late = self._first_cells(empty)
        return roles | {
            name: role_of(name, cells, reader.numbers, RowOrder()) for name, cells in late.items()
        }

    def _first_cells(self, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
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
                    else:
                        cells = numbers.present(cells.cast(pa.string())).drop_null()
                    found[name] += [cells] if len(cells) else []
                if not (waiting := [name for name in waiting if sum(map(len, found[name])) < _LATE_CELLS]):
                    break
        return {name: pa.chunked_array(parts) for name, parts in found.items() if parts}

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
        self._refuse_long_layout(roles)
        return features, roles

    def _refuse_long_layout(self, roles: dict[str, Role]) -> None:
        if not self._options.pivot:
            clock = self.clock(())
            refuse_long_layout(self._sample, roles, clock.columns if clock else ())

    def _match(self, schema: Schema) -> list[str]:
        names = self._reader.names
        if schema.named and self._reader.named:
            absent = [name for name in schema.features if self.names.get(name) is None]
            if absent:
                self._refuse_long_layout(self._guess({self.by: Role.GROUP} if self.by else {}))
            asker = f"the model (like {listing(absent[1:], 5)})" if absent[1:] else "the model"
            features = [self.names.find(name, asker) for name in schema.features]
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
            if len(found) != len(schema.features):
                found = [name for name, role in self._guess(given).items() if role is Role.FEATURE]
        if len(found) != len(schema.features):
            raise InputError(
                f"without names, columns match by position, but the model has {len(schema.features)} "
                f"features and the file {len(found)}: {listing(found)}"
            )
        return found

    def clock(self, features: Sequence[str]) -> Clock | None:
        """The reader of the time column, which is none of the `features`."""
        return self._times.clock(features)
