"""Scoring a series with a model, each row by the forest of its group."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import rows_at
from gpu_iforest.backends.devices import cores
from gpu_iforest.detectors import Model
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.pieces import share
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.prepare import Prepared, Preparer, Runs
from gpu_iforest.pipeline.readings import Clock, Groups, Part, Picker, Readings, Series, settling_time
from gpu_iforest.review.shares import explain_standalone
from gpu_iforest.tables import ReadOptions, Schema
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.tables.options import muted_places
from gpu_iforest.tables.timing import Pace
from gpu_iforest.ticks import NO_TIME, SECOND

LOOKBACK = 64  # earlier rows that any kind of forest keeps, for the charts behind incidents


@dataclass(frozen=True)
class Scored(Prepared):
    """For each place, its float64 score or NaN, and whether it is an alert.

    `streaks` has, for each alert in order, how many there have been in a row up to it.
    `times` is each place's time, or the last known one. Without a clock, it is made from the row's number.
    """

    scores: np.ndarray
    alerts: np.ndarray
    streaks: np.ndarray
    times: np.ndarray

    @cached_property
    def alerting(self) -> np.ndarray:
        """The places of the alerts."""
        return np.flatnonzero(self.alerts)

    @cached_property
    def parts(self) -> Runs:
        """The same layout, with each group's run cut where the input changes."""
        inputs, bounds = self.readings.inputs, self.runs.bounds
        if not len(inputs) or inputs[0] == inputs[-1]:
            return self.runs
        bounds = np.union1d(bounds, np.flatnonzero(np.diff(self.runs.gathered(inputs))) + 1)
        return Runs(self.runs.order, self.runs.groups[self.runs.run_at(bounds[:-1])], bounds)

    def table(self, dtype: np.dtype, at: np.ndarray) -> np.ndarray:
        """Zeroed records for some places, with their `input` and `group` filled in."""
        records = np.zeros(len(at), dtype)
        rows = at if self.runs.order is None else self.runs.order[at]
        records["input"], records["group"] = self.readings.inputs[rows], self.readings.groups[rows]
        return records

    def in_order(self, values: np.ndarray, fill: float) -> np.ndarray:
        """A value for each place, as one for each row of the readings."""
        return self.runs.scattered(values, len(self.readings), fill)


class Scorer:
    """Scores and explains a series with a model's detectors. `threshold` overrides the stored ones."""

    def __init__(
        self,
        model: Model,
        reading: ReadOptions | None = None,
        backend: str = "auto",
        threshold: float | None = None,
        threads: int | None = None,
    ) -> None:
        if threshold is not None:
            moved = {name: each.with_threshold(threshold) for name, each in model.detectors.items()}
            model = replace(model, detectors=moved)
        self.model, self.backend, self._threads = model, backend, threads
        self.schema = schema_of(model, reading)
        self.detectors, self.groups = list(model.detectors.values()), Groups(model.detectors)
        self.thresholds = np.array([detector.threshold for detector in self.detectors])
        known = [None if each.pace is None else Pace(*each.pace.tolist()) for each in model.references]
        self.paces = Pace(*np.array([pace or Pace() for pace in known]).T)
        """An array of each field, by group."""
        self.row_time = max(int(np.median(self.paces.step)) // len(self.detectors), 1)
        """What a row counts for in an input that has no clock."""
        self.muted = np.zeros((len(self.detectors), model.features), bool)
        """By group, the features that --mute names."""
        for name, places in muted_places(reading or ReadOptions(), self.schema).items():
            self.muted[self.groups.numbers[name] if name else slice(None), places] = True
        self._settle = settling_time(self.schema.fill(reading or ReadOptions()).settle)
        # A window forest takes rows at any pace, and starts afresh only where their own beat breaks.
        self._known = () if self.detectors[0].history and not self.detectors[0].views else known
        self.restart()
        if backend != "auto":
            self.choose_backend(0)

    def restart(self) -> None:
        """Forget the past."""
        contexts = {group: each.context for group, each in enumerate(self.detectors) if each.context}
        history = max(self.detectors[0].history, LOOKBACK)
        self.preparer = Preparer(self.schema.stepped_features, history, self._settle, self._known, contexts)

    def choose_backend(self, rows: int) -> None:
        """Choose the backend for a job of about `rows` rows."""
        self.backend = backends.choose(self.backend, self.detectors[0].forest, rows)

    def series(
        self, inputs: Inputs, stage: str = "Scoring", clocks: Any = None, new: Picker | None = None
    ) -> Series:
        """The inputs in the model's groups. See `Series` for the rest."""
        return Series(inputs, self.groups, stage, clocks, new, self.preparer.past)

    def through(
        self, inputs: Inputs, series: Series, parts: Iterable[Part] | None = None
    ) -> Iterator[Scored]:
        """Score all the inputs, or some `parts` of them."""
        for number, readings in enumerate(series.blocks(parts)):
            if not number:
                source, size = readings.batches[0][1].source, inputs.size
                first = size(source.name) if source.name in inputs.names else 1
                self.choose_backend(source.estimated_rows * sum(map(size, inputs.names)) // first)
            yield self.score(readings)

    def score(self, readings: Readings) -> Scored:
        """Score the next block."""
        block = self.preparer.prepare(readings)
        scores, runs, series = np.empty(len(block.ticks)), block.runs, block.series(self.detectors[0].history)

        def score_groups(indices: Iterable[int], threads: int | None = 1) -> None:
            for run in map(series.__getitem__, indices):
                found = self.detectors[run.group].evaluate(
                    run.rows, "score", self.backend, threads, run.starts
                )
                scores[run.span] = found[run.first :]

        if self.backend == "cpu" and len(series) > 1 and runs.sizes.max() * cores() <= len(scores):
            share(score_groups, range(len(series)), cores())  # Groups too small to split get a core each.
        else:
            score_groups(range(len(series)), self._threads)
        if self.backend != "auto":
            self.choose_backend(0)  # "auto" may have left NumPy, or a card that has failed its self-check
        alerts = scores > runs.each(self.thresholds)
        return Scored(
            **{name: getattr(block, name) for name in Prepared.__dataclass_fields__},
            scores=scores,
            alerts=alerts,
            streaks=self._streaks(runs, np.flatnonzero(alerts)),
            times=self._times(block),
        )

    def _streaks(self, runs: Runs, at: np.ndarray) -> np.ndarray:
        carried, run, count = self.preparer.past["streak"], runs.run_at(at), np.arange(len(at))
        before = np.array([carried.pop(group, [0])[0] for group in runs.groups.tolist()], np.int64)
        began = np.maximum.accumulate(count * ((np.diff(at, prepend=-2) > 1) | (at == runs.bounds[run])))
        streaks = count - began + 1 + before[run] * (at[began] == runs.bounds[run])
        going = at + 1 == runs.bounds[run + 1]
        carried.update(zip(runs.groups[run[going]].tolist(), streaks[going, None], strict=True))
        return streaks

    def _times(self, block: Prepared) -> np.ndarray:
        runs, times, latest = block.runs, block.ticks, self.preparer.past["times"]
        if block.readings.clock is Clock.NONE:
            if not block.readings.batches:
                return block.rows * self.row_time
            return runs.gathered(block.readings.gathered(lambda batch: batch.rows)) * self.row_time
        if len(times) and times.min() == NO_TIME:
            times = times.copy()
            for group, span in runs.slices():
                known = times[span] != NO_TIME
                ticks = np.r_[
                    latest.get(group, times[span][known.argmax()] * known.any()), times[span][known]
                ]
                times[span] = ticks[np.cumsum(known)]
        latest.update(zip(runs.groups.tolist(), times[runs.bounds[1:] - 1, None], strict=True))
        return times

    def of_pasts(
        self, block: Prepared, at: np.ndarray, width: int, compute: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """(len(at), width): `compute(detector, rows, at, starts)` for sorted places and their pasts."""
        found = np.empty((len(at), width))
        rows, places, groups = block.with_pasts(at, self.detectors[0].history)
        for group, span in Runs.of(groups[places]).slices():
            own = np.arange(places[span.start - 1] + 1 if span.start else 0, places[span.stop - 1] + 1)
            own = own[rows[own] >= 0]
            starts = np.flatnonzero(block.fresh[rows[own]])
            features = rows_at(block.features, rows[own])
            found[span] = compute(self.detectors[group], features, places[span] - own[0], starts)
        return found

    def standalone(self, block: Prepared, at: np.ndarray) -> np.ndarray:
        """Some sorted places in a form that can be explained without the rows before."""
        width = self.detectors[0].standalone_width
        return self.of_pasts(block, at, width, lambda detector, *past: detector.standalone(*past))

    def shares(self, groups: np.ndarray, standalone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(rows, sensors): each one's share in some scores, and the detector's view that gives most of it.

        The rows' `groups` must be sorted.
        """
        shares = np.empty((len(groups), len(self.schema.sensors)))
        views = np.empty(shares.shape, np.int8)
        for group, span in Runs.of(groups).slices():
            parts = explain_standalone(self.detectors[group], standalone[span], self.backend, by_view=True)
            parts = self.schema.state_features.credited(parts)
            shares[span], views[span] = parts.sum(axis=1), parts.argmax(axis=1)
        return shares, views


def schema_of(model: Model, options: ReadOptions | None = None) -> Schema:
    """How to find the model's features in a file. `options` that contradict it are refused."""
    if "schema" in model.reading:
        schema = Schema.from_dict(model.reading["schema"])
    else:
        names = Schema.unnamed(model.features).features if model.names is None else tuple(model.names)
        schema = Schema(names, named=model.names is not None, by=model.by)
    if model.by is None:  # one machine of a fleet
        schema = replace(schema, by=None)
    if schema.step is None and (pace := model.references[0].pace) is not None:
        schema = replace(schema, step=int(pace[2]) / SECOND)
    if len(schema.features) != model.features or schema.by != model.by:
        raise ModelFileError("the model's record of its columns doesn't match its forests; fit it again")
    if any(bool(each.context) != bool(schema.context) for each in model.detectors.values()):
        raise ModelFileError("the model's record of its context doesn't match its forests; fit it again")
    if options is not None:
        _refuse_contradiction(schema, options)
        if unknown := sorted(muted_places(options, schema).keys() - {"", *model.detectors}):
            known = listing(list(model.detectors))
            raise InputError(f"--mute names {model.by} {unknown[0]!r}, but the model has only {known}")
        if options.mute and next(iter(model.detectors.values())).settings.method == "deep":
            raise InputError(
                "the deep forest reads a gap as the median, so --mute would raise alerts in the other "
                "sensors; fit again with --exclude"
            )
    return schema


def _refuse_contradiction(schema: Schema, options: ReadOptions) -> None:
    if options.by and not schema.by:
        raise InputError("the model is a single forest; give --by to fit for one forest a group")
    if options.context:
        raise InputError("a model keeps the context that it was fitted with; give --context to fit")
    if not schema.named:
        return
    sensors = Names(schema.sensors)
    excluded, chosen, included = (
        {*map(sensors.get, sensors.split(each))}
        for each in (options.exclude, options.columns, options.include)
    )
    if excluded - {None} or None in included or (chosen and chosen | included != {*schema.sensors}):
        raise InputError(
            "a model scores the columns that it was fitted on; give --columns, --include or --exclude to fit"
        )
