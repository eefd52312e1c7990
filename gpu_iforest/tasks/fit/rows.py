"""Reading a reference: what a fit keeps of any number of rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors import METHODS, Settings
from gpu_iforest.detectors.kinds.temporal import ENOUGH_ROWS, FEWEST_ROWS
from gpu_iforest.detectors.pooling import stretch_rows
from gpu_iforest.errors import InputError
from gpu_iforest.features.clock import explained_by_clock, hour_of_week
from gpu_iforest.features.context import Context
from gpu_iforest.features.curves import fit_context
from gpu_iforest.features.meters import meter_fields
from gpu_iforest.features.states import indicator_names
from gpu_iforest.forest.temporal import MAX_SENSORS
from gpu_iforest.health.habits import Habits
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.prepare import Prepared, Preparer
from gpu_iforest.pipeline.readings import Groups, Readings, Series, settling_time
from gpu_iforest.tables import Schema
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.names import listing
from gpu_iforest.tasks.fit.sample import LabelledSample, Sample
from gpu_iforest.tasks.fit.stretches import StretchSample
from gpu_iforest.ticks import NO_TIME

FORWARDS = 0.9  # In time order, at least this share of rows are later than the one before.


class TrainingRows:
    """One pass over the inputs, or two with a context. Rows labelled as anomalies are gaps, but for steering.

    sample     an even sample of each group's rows, as its forest takes them
    stretches  some of them in unbroken runs
    extremes   each group's (2, features) lowest and highest, over every row
    """

    def __init__(self, inputs: Inputs, settings: Settings, healthy: bool) -> None:
        self.inputs, self.healthy, self._seed = inputs, healthy, settings.random_state
        self.groups = Groups([] if inputs.options.by else [""], learning=True)
        self.rows, self.left_out, self.bad_cells = 0, 0, Counter[str]()
        self.habits, self.extremes = Habits(), dict[int, np.ndarray]()
        self.contexts = self._contexts() if inputs.options.context else {}
        self.labels, blocks = LabelReader.of(inputs.options), self._blocks("Reading")
        features, automatic = len(self.schema.features), settings.method == "auto"
        kind = METHODS["robust" if automatic else settings.method]
        needed, self._map = kind.takes_stretches, kind.sampled_map(settings, features)
        self.stretches = StretchSample(features, stretch_rows(features), needed)
        history, columns = (self._map.history, self._map.columns) if self._map else (0, features)
        self._preparers = [self._preparer(history, self.contexts) for _ in range(2)]
        shape = columns, self._seed, self.schema.by is not None
        self.sample, self.labelled = Sample(*shape), LabelledSample(*shape)
        for readings in blocks:
            self._add(readings, readings.gathered(self.labels.read) if inputs.options.label else None)
        self.labels.finish()
        self.planned = Series(inputs, self.groups, "").planned_times()

    @property
    def schema(self) -> Schema:
        assert self.inputs.schema is not None
        return self.inputs.schema

    def _blocks(self, stage: str) -> Iterator[Readings]:
        """The first is read at once, as it settles the `schema`."""
        blocks, inputs = Series(self.inputs, self.groups, stage).blocks(), self.inputs
        if (first := next(blocks, None)) is None:
            empty = f"{inputs.given[0]}: there is no row to fit to"
            raise InputError(next(iter(inputs.faults.values()), empty))
        self._timed = bool(inputs.source and inputs.source.time_columns)
        return chain(iter([first]), blocks)

    def _preparer(self, history: int = 0, contexts: dict[int, Context] | None = None) -> Preparer:
        settle = settling_time(self.inputs.options.settle)
        return Preparer(self.schema.stepped_features, history, settle, contexts=contexts)

    def _contexts(self) -> dict[int, Context]:
        """Each group's curves, which come before its forest."""
        labels, blocks = LabelReader.of(self.inputs.options), self._blocks("Reading the context")
        schema, preparer = self.schema, self._preparer()
        sample = Sample(len(schema.features), self._seed, schema.by is not None)
        for readings in blocks:
            faulty = readings.gathered(labels.read) == 1 if self.inputs.options.label else None
            sample.add(block := preparer.prepare(readings, faulty), block.measured)
        states = {name: each for name, each in schema.states.items() if name in schema.context}
        hidden = [*schema.context, *indicator_names(states)]
        named = schema.context, hidden, [*schema.states, *indicator_names(schema.states)]
        columns, hidden_columns, as_read = ([schema.features.index(name) for name in each] for each in named)
        places = columns, hidden_columns, as_read, schema.clock_place
        return {group: fit_context(rows, *places) for group, rows in sample.take()}

    def _add(self, readings: Readings, truth: np.ndarray | None) -> None:
        block = self._preparers[0].prepare(readings, None if truth is None else truth == 1)
        runs, features = block.runs, block.features.T[:, block.own].T
        self.sample.add(block, self._columns(block, features))
        self.habits.add(block)
        lows, highs = (end.reduceat(features.T, runs.bounds[:-1], axis=1).T for end in (np.fmin, np.fmax))
        for group, low, high in zip(runs.groups.tolist(), lows, highs, strict=True):
            before = self.extremes.get(group, (low, high))
            self.extremes[group] = np.stack([np.fmin(low, before[0]), np.fmax(high, before[1])], dtype=float)
        labels = np.zeros(len(features), np.int8)
        if truth is not None and self.inputs.options.steer:
            whole, truth = self._preparers[1].prepare(readings), runs.gathered(truth)
            faults = whole.features[whole.own]
            self.labelled.add(whole, self._columns(whole, faults), truth)
            features = np.where(truth[:, None] == 1, faults, features)
            labels = np.nan_to_num(1 - 2 * truth).astype(np.int8)
        self.stretches.add(block, features, labels)
        self.rows, self.left_out = self.rows + len(readings), self.left_out + int(block.skipped.sum())
        for _, batch in readings.batches:
            self.bad_cells.update(batch.bad_cells)

    def _columns(self, block: Prepared, features: np.ndarray) -> np.ndarray:
        """A block's rows in a form that can be sampled without the rows before."""
        if self._map is None:
            return features
        runs = block.series(self._map.history)
        each = (self._map.of(run.rows, np.arange(run.first, len(run.rows)), run.starts) for run in runs)
        return np.concatenate([np.empty((0, self._map.columns)), *each])

    def with_hidden_meters(self) -> Schema | None:
        """The schema with any more meters that the learnt rows show: the others may hold any reading.

        These must never fall. What looks like a restart may be a slow fall in rows that are left out.
        """
        schema, groups = self.schema, np.flatnonzero(self.sample.seen).tolist()
        if not (self.left_out or self.labels.counts["anomalies"]) or self.contexts:
            return None
        timed = map(self.stretches.of, groups)
        runs = [each.stretches.healthy for each in timed if each.stretches and each.forwards >= FORWARDS]
        places = [at for at, name in enumerate(schema.sensors) if name not in (*schema.steps, *schema.states)]
        for rows in runs:
            falls = rows[:, places] < np.fmax.accumulate(rows[:, places])
            places = [at for at, fell in zip(places, falls.T, strict=True) if not fell.any()]
        found = meter_fields({schema.sensors[at]: [rows[:, at] for rows in runs] for at in places})
        joined = {name: own | getattr(schema, name) for name, own in found.items() if isinstance(own, dict)}
        return replace(schema, steps=schema.steps + found["steps"], **joined) if found["steps"] else None

    def against_temporal(self) -> str | None:
        """Why --method auto can't choose the temporal forest, in words that follow "because".

        In a fleet, a short group needs only 64 rows with a past, if the long groups hold most of the rows.
        A group with fewer, or out of order, makes the fleet robust. So do over 16,384 sensors in all, to
        bound the memory.
        """
        if not self.healthy:  # It sets its limits by the rows' worst spells, faults included.
            return "the rows may hold lasting faults, which the temporal forest would learn"
        if not self._timed:
            return "there is no time column"
        if len(self.schema.features) > MAX_SENSORS:
            return f"the temporal forest takes at most {MAX_SENSORS:,} sensors"
        names, faults, usable = list(self.groups.numbers), dict[str, list[str]](), {}
        for group in np.flatnonzero(self.sample.seen).tolist():
            name, timed = names[group], self.stretches.of(group)
            if timed.stretches is None:
                return "there are too many groups to hold a stretch of each one's rows"
            usable[name] = int(np.count_nonzero(timed.stretches.with_past))
            if (timed.ticks == NO_TIME).all():
                faults.setdefault("no time can be read", []).append(name)
            elif timed.forwards < FORWARDS:
                faults.setdefault("the rows are not in time order, or repeat their times", []).append(name)
        in_short = sum(rows for rows in usable.values() if rows < ENOUGH_ROWS)
        least = ENOUGH_ROWS if 2 * in_short >= sum(usable.values()) else FEWEST_ROWS
        if short := [name for name, rows in usable.items() if rows < least]:
            faults[f"fewer than {least} rows follow others without a gap"] = short
        for fault, groups in faults.items():
            where = f" in {self.schema.by} {listing(groups, 5)}, and a fleet has one kind"
            return fault + where * (len(groups) < len(usable))
        return None

    def daily(self) -> tuple[str, ...]:
        """The largest group's sensors that clearly follow the time of day, unless there is a context."""
        if self.schema.context or not (self.healthy and self.habits.clock.dated):
            return ()
        timed = self.stretches.of(int(self.sample.seen.argmax()))
        if timed.stretches is None or timed.ticks[-1] == NO_TIME:
            return ()
        sensors = spaced(np.arange(len(self.schema.sensors)), 32)
        hours = hour_of_week(timed.ticks.view("M8[us]"))
        places = explained_by_clock(timed.stretches.rows[:, sensors], hours)
        return tuple(self.schema.sensors[sensors[place]] for place in places)
