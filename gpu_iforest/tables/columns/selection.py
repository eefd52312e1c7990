"""Choosing the sensors of a job's inputs, or finding a model's in one.

Roles come from the start of the first file and from runs of rows spread through it; for a compressed file
or a stream, through its first 16 MiB. A column that doesn't plainly go up and down there is also sampled in
up to 16 other inputs. An empty one is looked for in every row of every input.

An unnamed column is called `column_N`, and a repeated name gets `_2`. An index is `__index_level_0__`, or
whole numbers that seldom repeat under a blank first name, `Unnamed: 0`, `index` or `level_0`. A row counter
steps by one, from 0 or 1 or for 30 rows, and may skip ahead or start again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.features.context import MAX_CONTEXT
from gpu_iforest.features.meters import meter_fields
from gpu_iforest.features.states import indicator_names
from gpu_iforest.tables.cells.numbers import FLAG
from gpu_iforest.tables.columns.long_layout import refuse_long_layout
from gpu_iforest.tables.columns.profiling import Survey
from gpu_iforest.tables.columns.roles import Profile, Role, is_saved_index
from gpu_iforest.tables.columns.sample import Opener, Sample
from gpu_iforest.tables.columns.time_columns import given_times, time_roles
from gpu_iforest.tables.columns.times import DAYS_OR_SECONDS, Clock
from gpu_iforest.tables.inputs import NoRows
from gpu_iforest.tables.names import fold, listing, words
from gpu_iforest.tables.options import TIME_OF_WEEK, ReadOptions, Schema


def infer(sample: Sample, options: ReadOptions, others: Sequence[Opener] = ()) -> Schema:
    """The schema of a model that is fitted on an input, and on the `others` that follow it."""
    reader, given = sample.reader, given_roles(sample, options, None)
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
        roles, profiles = roles_beside(sample, sensors, given), survey.profiles(sensors)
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
    places = {name: place for place, name in enumerate(reader.names)}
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
        units=tuple(units.get(name, "") for name in sensors) if units else (),
        left_out={name: str(role) for name, role in roles.items() if role is not Role.FEATURE},
        states=states,
        context=(*context, *timed),
        where=tuple(filter(None, options.where)),
        settle=options.settle or None,
        **{name: getattr(options, name) for name in _REMEMBERED},
        **meter_fields({name: profiles[name].runs for name in rising if not survey.is_sorted_by(name)}),
    )


_REMEMBERED = ("missing", "bad_cells", "time_format", "pivot", "every", "decimal", "encoding")
_REMARKS = {"comment", "comments", "note", "notes"}
_BESIDE = (Role.PARTITION, Role.TEXT)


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


def given_roles(sample: Sample, options: ReadOptions, schema: Schema | None) -> dict[str, Role]:
    """The roles that flags give, and those of columns that are no part of the table itself."""
    whose = "the model's " if schema and schema.by == options.by else ""
    given = dict.fromkeys(sample.reader.partitions, Role.PARTITION)
    given |= dict.fromkeys(sample.reader.aside, Role.TEXT)
    given |= dict.fromkeys(sample.names.find_all(options.exclude, "--exclude"), Role.EXCLUDED)
    given |= dict.fromkeys(given_times(sample, options, schema), Role.TIME)
    given |= dict.fromkeys(sample.names.find_all([options.by or ""], f"{whose}--by"), Role.GROUP)
    return given | ({sample.names.find(options.label, "--label"): Role.LABEL} if options.label else {})


def roles_beside(sample: Sample, sensors: Sequence[str], given: dict[str, Role]) -> dict[str, Role]:
    """The role of every column, where the sensors were named."""
    if clash := [name for name in sensors if given.get(name) in (Role.GROUP, Role.LABEL)]:
        raise InputError(f"column {clash[0]!r} can't be both a feature and the {given[clash[0]]}")
    return dict.fromkeys(sample.reader.names, Role.UNUSED) | given | dict.fromkeys(sensors, Role.FEATURE)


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


def match(sample: Sample, options: ReadOptions, schema: Schema, given: dict[str, Role]) -> list[str]:
    """The input's columns for a model's sensors."""
    names, wanted, survey = sample.reader.names, schema.columns, Survey(sample, options, (), given)
    if schema.named and sample.named:
        absent = [name for name in wanted if sample.names.get(name) is None]
        if absent and not options.pivot:
            refuse_long_layout(sample.table, _guessed(survey)[0], survey.clock)
        asker = f"the model (like {listing(absent[1:], 5)})" if absent[1:] else "the model"
        sensors = [sample.names.find(name, asker) for name in wanted]
        if len(set(sensors)) < len(sensors):
            raise InputError("two of the model's columns differ only in case, and the file has one of them")
        return sensors
    if not options.columns and schema.positions and len(names) == schema.width:
        return [names[i] for i in schema.positions]
    found = [n for n in sample.names.find_all(options.columns, "--columns") or names if n not in given]
    if not options.columns and wanted and len(found) != len(wanted):
        found = [name for name, role in _guessed(survey)[0].items() if role is Role.FEATURE]
    if len(found) != len(wanted):
        raise InputError(
            f"without names, columns match by position, but the model has {len(wanted)} "
            f"features and the file {len(found)}: {listing(found)}"
        )
    return found
