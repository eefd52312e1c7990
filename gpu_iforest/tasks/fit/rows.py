"""Reading a reference: what a fit keeps of any number of rows."""

import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors import METHODS, Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.features.clock import explained_by_clock, hour_of_week
from gpu_iforest.features.context import Context
from gpu_iforest.features.curves import fit_context
from gpu_iforest.features.states import indicator_names
from gpu_iforest.health.habits import Habits
from gpu_iforest.pipeline.groups import Groups
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.pace import NO_TIME
from gpu_iforest.pipeline.prepare import Prepared, Preparer
from gpu_iforest.pipeline.readings import Readings, Series, settling_time
from gpu_iforest.tables import Schema
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tasks.fit import choice
from gpu_iforest.tasks.fit.sample import LabelledSample, Sample
from gpu_iforest.tasks.fit.stretches import StretchSample
from gpu_iforest.tasks.periods import planned_times


class TrainingRows:
    """One pass over the inputs, or two with a context. Rows labelled as anomalies are gaps, but for steering.

    sample     an even sample of each group's rows, as its forest takes them
    stretches  some of them in unbroken runs
    extremes   each group's (2, features) lowest and highest, over every row
    """

    def __init__(self, inputs: Inputs, settings: Settings, healthy: bool) -> None:
        self.inputs, self.healthy, self._settings = inputs, healthy, settings
        self.groups = Groups([] if inputs.options.by else [""], learning=True)
        self.rows, self.left_out, self.bad_cells = 0, 0, Counter[str]()
        self._doubted = False
        self.habits, self.extremes = Habits(), dict[int, np.ndarray]()
        self.contexts = self._contexts() if inputs.options.context else {}
        self.labels = LabelReader.of(inputs.options)
        for number, (readings, truth) in enumerate(self._blocks("Reading", self.labels)):
            if not number:
                self._start()
            self._add(readings, truth)
        self.labels.finish()
        self.planned = planned_times(inputs, self.groups)

    @property
    def schema(self) -> Schema:
        assert self.inputs.schema is not None
        return self.inputs.schema

    def _blocks(self, stage: str, labels: LabelReader) -> Iterator[tuple[Readings, np.ndarray | None]]:
        readings = None
        for readings in Series(self.inputs, self.groups, stage).blocks():
            yield readings, readings.gathered(labels.read) if self.inputs.options.label else None
        if readings is None:
            raise InputError(
                next(iter(self.inputs.faults.values()), f"{self.inputs.given[0]}: there is no row to fit to")
            )

    def _preparer(self, history: int = 0, contexts: dict[int, Context] | None = None) -> Preparer:
        settle = settling_time(self.inputs.options.settle)
        return Preparer(self.schema.stepped_features, history, settle, contexts=contexts)

    def _contexts(self) -> dict[int, Context]:
        """Each group's curves, which come before its forest."""
        for number, (readings, truth) in enumerate(
            self._blocks("Reading the context", LabelReader.of(self.inputs.options))
        ):
            if not number:
                schema, preparer = self.schema, self._preparer()
                sample = Sample(len(schema.features), self._settings.random_state, schema.by is not None)
            block = preparer.prepare(readings, None if truth is None else truth == 1)
            sample.add(block, block.measured)
        of_context = indicator_names(
            {name: each for name, each in schema.states.items() if name in schema.context}
        )
        named = (
            schema.context,
            [*schema.context, *of_context],
            [*schema.states, *indicator_names(schema.states)],
        )
        columns, hidden, as_read = ([schema.features.index(name) for name in names] for names in named)
        return {
            group: fit_context(rows, columns, hidden, as_read, schema.clock_place)
            for group, rows in sample.take()
        }

    def _start(self) -> None:
        settings, schema, features = self._settings, self.schema, len(self.schema.features)
        assert self.inputs.source is not None
        automatic = settings.method == "auto"
        self._choice = (
            choice.at_first_sight(self.inputs.source, self.healthy)
            if automatic
            else choice.Choice(settings.method)
        )
        kind = METHODS[self._choice.method]
        needed = not automatic and bool(kind.stretch_rows(features))
        self.stretches = StretchSample(features, METHODS["temporal"].stretch_rows(features), needed)
        self._map = kind.sampled_map(settings, features)
        self._preparers = [
            self._preparer(self._map.history if self._map else 0, self.contexts) for _ in range(2)
        ]
        shape = self._map.columns if self._map else features, settings.random_state, schema.by is not None
        self.sample, self.labelled = Sample(*shape), LabelledSample(*shape)

    def _add(self, readings: Readings, truth: np.ndarray | None) -> None:
        block = self._preparers[0].prepare(readings, None if truth is None else truth == 1)
        runs, features = block.runs, block.features.T[:, block.own].T
        self.sample.add(block, self._columns(block, features))
        self.habits.add(block)
        if len(runs.groups):
            found = np.stack(
                [end.reduceat(features.T, runs.bounds[:-1], axis=1).T for end in (np.fmin, np.fmax)], 1
            )
            for group, (low, high) in zip(runs.groups.tolist(), found, strict=True):
                before = self.extremes.get(group, (low, high))
                self.extremes[group] = np.stack(
                    [np.fmin(low, before[0]), np.fmax(high, before[1])], dtype=float
                )
        labels = np.zeros(len(features), np.int8)
        if truth is not None and self.inputs.options.steer:
            whole, truth = self._preparers[1].prepare(readings), runs.gathered(truth)
            faults = whole.features[whole.own]
            self.labelled.add(whole, self._columns(whole, faults), truth)
            features, labels = (
                np.where(truth[:, None] == 1, faults, features),
                np.nan_to_num(1 - 2 * truth).astype(np.int8),
            )
        self.stretches.add(block, features, labels)
        self.rows, self.left_out = self.rows + len(readings), self.left_out + int(block.skipped.sum())
        for _, batch in readings.batches:
            self.bad_cells.update(batch.bad_cells)
            if batch.parsed_times and batch.parsed_times.doubt and not self._doubted:
                self._doubted = True
                warnings.warn(batch.parsed_times.doubt, DataWarning, stacklevel=2)

    def _columns(self, block: Prepared, features: np.ndarray) -> np.ndarray:
        """A block's rows in a form that can be sampled without the rows before."""
        if self._map is None:
            return features
        runs = block.series(self._map.history)
        each = (self._map.of(run.rows, np.arange(run.first, len(run.rows)), run.starts) for run in runs)
        return np.concatenate([np.empty((0, self._map.columns)), *each])

    def chosen(self) -> choice.Choice:
        """The method, once every row is read."""
        if self._choice != choice.TEMPORAL:
            return self._choice
        names, seen = list(self.groups.numbers), np.flatnonzero(self.sample.seen).tolist()
        return choice.from_rows(((names[group], self.stretches.of(group)) for group in seen), self.schema.by)

    def daily(self) -> tuple[str, ...]:
        """The largest group's sensors that clearly follow the time of day, unless there is a context."""
        if self.schema.context or not (self.healthy and self.habits.clock.dated):
            return ()
        timed = self.stretches.of(int(self.sample.seen.argmax()))
        if timed.stretches is None or timed.ticks[-1] == NO_TIME:
            return ()
        sensors = spaced(np.arange(len(self.schema.sensors)), 32)
        places = explained_by_clock(
            timed.stretches.rows[:, sensors], hour_of_week(timed.ticks.view("M8[us]"))
        )
        return tuple(self.schema.sensors[sensors[place]] for place in places)
