"""Choosing the sensors of a job's inputs, from samples of them.

Roles come from the start of the first file and from runs of rows spread through it; for a compressed file
or a stream, through its first 16 MiB. A column that doesn't plainly go up and down there is also sampled in
up to 16 other inputs. An empty one is looked for in every row of every input.

An unnamed column is called `column_N`, and a repeated name gets `_2`. An index is `__index_level_0__`, or
whole numbers that seldom repeat under a blank first name, `Unnamed: 0`, `index` or `level_0`. A row counter
steps by one, from 0 or 1 or for 30 rows, and may skip ahead or start again.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.context import MAX_CONTEXT
from gpu_iforest.features.meters import meter_fields
from gpu_iforest.features.states import indicator_names, known_states
from gpu_iforest.tables.cells.arrays import to_arrow
from gpu_iforest.tables.cells.numbers import FLAG
from gpu_iforest.tables.cells.times import DAYS_OR_SECONDS, Clock
from gpu_iforest.tables.columns.long_layout import refuse_long_layout
from gpu_iforest.tables.columns.roles import Order, Profile, Role, is_saved_index, profile_of
from gpu_iforest.tables.columns.time_columns import find_clock, has_open_order, time_roles
from gpu_iforest.tables.conditions import Period
from gpu_iforest.tables.formats import NoRows
from gpu_iforest.tables.names import by_group, fold, listing, state_cells, words
from gpu_iforest.tables.options import TIME_OF_WEEK, ReadOptions, Schema
from gpu_iforest.tables.reader import Opener, Sample
from gpu_iforest.tables.timing import order_of

_LATE_CELLS = 200
_SAMPLED_INPUTS = 16
_PERIOD_ROWS = 20  # With fewer sampled rows between --since and --until, the whole sample is used.
_REMEMBERED = ("missing", "bad_cells", "time_format", "pivot", "every", "decimal", "encoding")
_REMARKS = {"comment", "comments", "note", "notes"}
_BESIDE = (Role.PARTITION, Role.TEXT)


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
        rows, groups = by_group(table := self.sample.table, self.by_columns)
        rows = rows[order_of(self.sample, self.clock, self.by_columns)]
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


def infer(sample: Sample, options: ReadOptions, given: dict[str, Role], others: Sequence[Opener]) -> Schema:
    """The schema of a model that is fitted on an input, and on the `others` that follow it."""
    context, timed = _context(Survey(sample, options, (), given), options) if options.context else ([], [])
    included = list(dict.fromkeys(sample.names.find_all(options.include, "--include") + context))
    given = {name: role for name, role in given.items() if name not in included or role not in _BESIDE}
    if clash := [name for name in included if name in given]:
        flag = "--context" if clash[0] in context else "--include"
        raise InputError(f"{flag} {clash[0]!r} contradicts another flag: it is the {given[clash[0]]}")
    survey = Survey(sample, options, others, given := given | dict.fromkeys(included, Role.FEATURE))
    if options.columns:
        sensors = [*sample.names.find_all(options.columns, "--columns"), *included]
        if not (sensors := [name for name in dict.fromkeys(sensors) if given.get(name) is not Role.EXCLUDED]):
            raise InputError("--columns and --exclude leave no column to score")
        roles = dict.fromkeys(sample.reader.names, Role.UNUSED) | given | dict.fromkeys(sensors, Role.FEATURE)
        profiles = survey.profiles(sensors)
    else:
        roles, profiles = _guessed(survey)
        if not (sensors := [name for name, role in roles.items() if role is Role.FEATURE]):
            found = listing([f"{name} ({role})" for name, role in roles.items()])
            raise InputError(f"no column looks like a sensor: {found}. Name the sensors with --columns")
        if not (included or options.pivot):
            refuse_long_layout(sample.table, roles, survey.clock)
    if len(context + timed) > MAX_CONTEXT:
        raise InputError(
            f"--context names {len(context + timed)} columns, more than the limit of {MAX_CONTEXT}"
        )
    if len(context) == len(sensors):
        raise InputError("--context leaves no sensor to watch")

    units, clock = sample.units(sensors), survey.clock
    places = {name: place for place, name in enumerate(sample.reader.names)}
    worded = {name for name in sensors if profiles[name].is_text or units.get(name) == FLAG}
    states = survey.states([name for name in included if name in worded])
    rising = meter_fields({name: profiles[name].runs for name in sensors})["steps"]
    # A short file won't show the parts of a date.
    parts = ",".join(clock.columns) if clock and (len(clock.columns) > 2 or clock.packed) else None
    return Schema(
        features=(*sensors, *timed, *indicator_names(states)),
        named=sample.named,
        positions=tuple(places[name] for name in sensors),
        width=len(places),
        by=",".join(survey.by_columns) or None,
        time=options.time or parts,
        date_order=options.date_order or (clock.order if clock else None),
        step=_usual_step(sample, clock) if clock and clock.columns[0] not in sensors else None,
        zone=clock.zone if clock and timed else None,
        units=tuple(units.get(name, "") for name in sensors) if units else (),
        other_units=sample.units([n for n, role in roles.items() if role in (Role.EXCLUDED, Role.UNUSED)]),
        left_out={name: str(role) for name, role in roles.items() if role is not Role.FEATURE},
        states=states,
        context=(*context, *timed),
        where=tuple(filter(None, options.where)),
        settle=options.settle or None,
        **{name: getattr(options, name) for name in _REMEMBERED},
        **meter_fields({name: profiles[name].runs for name in rising if not survey.is_sorted_by(name)}),
    )


def _context(survey: Survey, options: ReadOptions) -> tuple[list[str], list[str]]:
    """The columns that --context names, and TIME_OF_WEEK if it names a dated clock or says "time"."""
    sample, clock = survey.sample, survey.clock
    clocks = clock.columns if clock and clock.times(sample.head[:100]).dated else ()
    named = sample.names.split(options.context)
    columns = [
        name for name in named if not (clocks and (sample.names.get(name) or fold(name)) in (*clocks, "time"))
    ]
    return sample.names.find_all(columns, "--context"), [TIME_OF_WEEK] * (len(columns) < len(named))


def _usual_step(sample: Sample, clock: Clock) -> float | None:
    times = replace(clock, orders=clock.orders[:1]).times(sample.head[:5000]).instants
    steps = np.diff(np.unique(times[~np.isnat(times)])) / np.timedelta64(1, "s")
    return float(np.median(steps)) if len(steps) and clock.format != DAYS_OR_SECONDS else None


def guessed_sensors(sample: Sample, options: ReadOptions, given: dict[str, Role], by_name: bool) -> list[str]:
    """Those of an input in which a model can't find its own. If it goes `by_name`, long layout is refused."""
    roles = _guessed(survey := Survey(sample, options, (), given))[0]
    if by_name:
        refuse_long_layout(sample.table, roles, survey.clock)
    return [name for name, role in roles.items() if role is Role.FEATURE]


def _guessed(survey: Survey) -> tuple[dict[str, Role], dict[str, Profile]]:
    """The role of every column, and the profiles of those that may be sensors."""
    sample, reader, given = survey.sample, survey.sample.reader, survey.given
    if not len(sample.head):
        raise NoRows("the table has no rows")
    known = time_roles(sample, survey.clock, [name for name in reader.names if name not in given]) | given
    profiles = survey.profiles([name for name in reader.names if known.get(name) in (None, Role.FEATURE)])
    scored = "anomaly_score" in map(fold, reader.names)
    roles = {name: known.get(name) or profiles[name].role(name, scored) for name in reader.names}
    for name in roles.keys() - known:
        if roles[name] is Role.FEATURE and is_saved_index(name, sample.head[name], reader.header):
            roles[name] = Role.INDEX
        # What a stream has yet to send is unknown: better an error later than a sensor silently left out.
        if roles[name] is Role.EMPTY and not (reader.complete or reader.rereadable or words(name) & _REMARKS):
            roles[name] = Role.FEATURE
    return roles, profiles
