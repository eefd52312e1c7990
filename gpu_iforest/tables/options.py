"""What a model remembers of its inputs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from types import UnionType
from typing import Any, Self, get_args, get_origin

from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.features.states import States, indicator_names
from gpu_iforest.features.steps import Steps
from gpu_iforest.options import ReadOptions as ReadOptions
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, group_name, placeholder_name

TIME_OF_WEEK = "hour of the week"
"""The last sensor of a model that has the clock as its context."""


@dataclass(frozen=True)
class Schema:
    """What a model remembers in order to read later files as it read the first.

    For a model fitted on an array, `Schema(names)` or `Schema.unnamed(n_features)` is enough.
    """

    features: tuple[str, ...]
    """The `sensors`, then the indicators of their `states`."""
    named: bool = True
    positions: tuple[int, ...] = ()
    """Where the sensors stood among the `width` columns, for matching without names."""
    width: int = 0
    missing: tuple[str, ...] = ()
    bad_cells: str | None = None
    by: str | None = None
    time: str | None = None
    pivot: str | None = None
    every: str | None = None
    decimal: str | None = None
    """Like `date_order`, this settles only what a later file leaves ambiguous."""
    date_order: str | None = None
    time_format: str | None = None
    units: tuple[str, ...] = ()
    """What each feature's cells had after the number, such as "kW" or nothing; empty if none had a unit."""
    other_units: Mapping[str, str] = field(default_factory=dict)
    """Those of the columns that flags left out, in which --where and --limit read them."""
    steps: tuple[str, ...] = ()
    """The sensors that are meters, and are watched by their steps."""
    cycles: tuple[str, ...] = ()
    """Those of `steps` that kept starting again from zero."""
    paces: Mapping[str, float] = field(default_factory=dict)
    """The one step of each of `steps` that had no other, but for float32's rounding."""
    ranges: Mapping[str, list[float]] = field(default_factory=dict)
    """The lowest and highest reading of each of `steps`, and then its median step."""
    fastest: Mapping[str, float] = field(default_factory=dict)
    """The size that nine in ten rises of each of `steps` stayed within."""
    states: Mapping[str, list[str]] = field(default_factory=dict)
    """The known states of each sensor that holds text."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each other column of the first input is no sensor."""
    context: tuple[str, ...] = ()
    """Those of the `sensors` that only help to predict the others."""
    where: tuple[str, ...] = ()
    settle: str | None = None
    encoding: str | None = None
    """For a later file that has no byte-order mark and is not UTF-8."""
    step: float | None = None
    """The usual seconds from one time to the next, which show whether a later file counts in days."""
    zone: str | None = None
    """That of the reference's clock, if it had a name. A context's time of day is read on that clock."""

    @cached_property
    def sensors(self) -> tuple[str, ...]:
        """The features but for the indicators of states."""
        return self.features[: self.state_features.sensors]

    @cached_property
    def clock_place(self) -> int | None:
        """That of TIME_OF_WEEK among the features, if it is one."""
        return len(self.sensors) - 1 if TIME_OF_WEEK in self.context else None

    @property
    def columns(self) -> tuple[str, ...]:
        """The sensors that are columns of an input."""
        return self.sensors[: self.clock_place]

    @cached_property
    def state_features(self) -> States:
        return States(self.features, self.states)

    @cached_property
    def stepped_features(self) -> Steps:
        place = self.features.index
        figures: tuple[Mapping[str, Any], ...] = self.paces, self.ranges, self.fastest
        by_place = ({place(name): value for name, value in each.items()} for each in figures)
        return Steps(tuple(map(place, self.steps)), tuple(map(place, self.cycles)), *by_place)

    def coded_columns(self) -> str:
        """For a message, the sensors that reach the forest as something other than their readings."""
        kinds = {"steps": self.steps, "states": self.states, "context": self.context}
        return " and ".join(f"the {kind} of {', '.join(names)}" for kind, names in kinds.items() if names)

    @classmethod
    def unnamed(cls, n_features: int) -> Self:
        """The schema of features that are matched by position."""
        return cls(tuple(placeholder_name(i) for i in range(n_features)), named=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`; a record of another shape is a `ModelFileError`."""
        try:
            given: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
            given.pop("restarts", None)  # Older models list the meters that may be reset. Now all may.
            schema = cls(**given)
            typed = all(_is_of(getattr(schema, name), kind) for name, kind in cls.__annotations__.items())
            sound = typed and schema._is_consistent()
        except (TypeError, AttributeError, ValueError):
            sound = False
        if not sound:
            raise ModelFileError("the model's record of its columns is damaged; fit it again")
        return schema

    def _is_consistent(self) -> bool:
        flags = ("decimal", "date_order", "bad_cells", "where", "settle", "encoding")
        for text in ReadOptions(**{name: getattr(self, name) for name in flags}).where:
            Condition.of(text)  # These refuse what a fit could not have been given.
        return (
            len(self.positions) in (0, len(self.columns))
            and all(0 <= position < self.width for position in self.positions)
            and self.features == (*self.sensors, *indicator_names(self.states))
            and all(len(ends) == 3 and ends[0] <= ends[1] for ends in self.ranges.values())
            and {*self.cycles, *self.paces, *self.ranges, *self.fastest} <= {*self.steps}
            and {*self.steps, *self.states, *self.context} <= {*self.sensors}
        )

    def numbers(self, options: ReadOptions) -> NumberFormat:
        """What is known of how an input writes its numbers, before it is opened."""
        strict = options.bad_cells != "missing"
        return NumberFormat(options.decimal, bool(options.decimal), options.missing, strict, self.decimal)

    def fill(self, options: ReadOptions) -> ReadOptions:
        """`options`, with the remembered ones wherever it is silent."""
        where = options.where or self.where
        settles = any(where) or (options.skip_periods and not where)
        return replace(
            options,
            where=where,
            settle=self.settle if options.settle is None and settles else options.settle,
            missing=tuple(dict.fromkeys(self.missing + options.missing)),
            bad_cells=options.bad_cells or self.bad_cells,
            by=options.by or self.by,
            pivot=options.pivot or self.pivot,
            every=options.every or self.every,
            columns=() if self.named else options.columns,
            exclude=() if self.named else options.exclude,
            include=(),
            context=(),
        )


def muted_places(options: ReadOptions, schema: Schema | None) -> dict[str, list[int]]:
    """The features that --mute names in each group, or under "" in all."""
    if not options.mute:
        return {}
    if schema is None:
        raise InputError("--mute is for a model that is already fitted; leave a sensor out with --exclude")
    sensors, named, places = Names(schema.sensors), defaultdict[str, list[str]](list), {}
    for each in options.mute:
        everywhere = "@" not in each or not schema.by or sensors.get(each)
        wanted, group = (each, "") if everywhere else each.rsplit("@", 1)
        named[group_name(group.strip())] += sensors.find_all([wanted], "--mute")
    for group, muted in named.items():
        if {*muted, *named.get("", ()), *schema.context} == {*schema.sensors}:
            raise InputError("--mute leaves no sensor to watch")
        indicators = indicator_names({name: each for name, each in schema.states.items() if name in muted})
        places[group] = sorted(map(schema.features.index, {*muted, *indicators}))
    return places


def column_facts(schema: Schema) -> dict[str, Any]:
    """Which columns are watched by their steps or states, which are context, and why others were left out."""
    return {
        "steps": list(schema.steps),
        "states": dict(schema.states),
        "context": list(schema.context),
        "left_out": dict(schema.left_out),
    }


def _is_of(value: Any, kind: Any) -> bool:
    """Whether a value is what an annotation says. A mapping's keys are text, as they come from JSON."""
    container = get_origin(kind)
    if container in (None, UnionType):
        return isinstance(value, kind)
    if container is Mapping:
        return isinstance(value, dict) and all(_is_of(item, get_args(kind)[1]) for item in value.values())
    return isinstance(value, container) and all(_is_of(item, get_args(kind)[0]) for item in value)
