"""Fitting a model to files."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_iforest.detectors import METHODS, Detector, Model, Settings, kind_of
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.fit import choice
from gpu_iforest.jobs.fit.context import learn_contexts
from gpu_iforest.jobs.fit.in_time import with_one_off_levels_hidden, with_own_alerts
from gpu_iforest.jobs.fit.reference import Reference, without_one_off_levels
from gpu_iforest.jobs.fit.sample import LabelledSample, Sample
from gpu_iforest.jobs.fit.stretches import StretchSample
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.health.silence import activity_of
from gpu_iforest.jobs.history import GroupedBatch, History, Lookback
from gpu_iforest.jobs.inputs import SILENT, Inputs, Monitor, PathName, bad_cell_lines
from gpu_iforest.jobs.left_out import LEFT_OUT_BY, undecided_rows
from gpu_iforest.jobs.outputs import check_model_path
from gpu_iforest.jobs.pace import ticks_of
from gpu_iforest.jobs.schema import column_facts, schema_of
from gpu_iforest.jobs.spool import oldest_first
from gpu_iforest.tables import Batch, ReadOptions, Schema, Source
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted, percent

FEW_ROWS = 50


@dataclass(frozen=True)
class Fitted:
    """A model, and how many rows were read and sampled for it. `reason` is why "auto" chose its method."""

    model: Model
    rows: int
    sampled: int
    bad_cells: dict[str, int]
    labels: dict[str, int] | None = None
    steered: bool = False
    reason: str | None = None
    left_out: int = 0

    def to_dict(self) -> dict[str, Any]:
        calibrations = [detector.calibration for detector in self.model.detectors.values()]
        schema = schema_of(self.model)
        weights = [calibration.rows for calibration in calibrations]
        return {
            "method": next(iter(self.model.detectors.values())).settings.method,
            "method_reason": self.reason,
            "rows": self.rows,
            "left_out_rows": self.left_out,
            "sampled_rows": self.sampled,
            "threshold_rows": sum(weights),
            "threshold": None if self.model.by else calibrations[0].threshold,
            "flagged_share": float(np.average([each.flagged for each in calibrations], weights=weights)),
            "expected_share": float(np.average([each.expected for each in calibrations], weights=weights)),
            "columns": list(schema.sensors),
            **column_facts(schema),
            "groups": len(calibrations) if self.model.by else None,
            "bad_cells": self.bad_cells,
            "labels": self.labels,
            "steered": self.steered,
            "extension_levels": sorted({*map(chosen_level, self.model.detectors.values())} - {None}),
        }

    def lines(self) -> list[str]:
        facts, settings = self.to_dict(), next(iter(self.model.detectors.values())).settings
        forests = counted(len(self.model.detectors), f"{facts['method']} forest")
        each = f", one for each {self.model.by}," if self.model.by else ""
        aside, rows = self.labels["anomalies"] if self.labels else 0, self.rows - self.left_out
        part = f"an even sample of {self.sampled:,} of " if self.sampled + aside < rows else ""
        without = f", leaving out the {aside:,} labelled anomaly" if aside else ""
        what = "thresholds" if self.model.by else f"threshold, {facts['threshold']:.4f}"
        why = f" It is {facts['method']} because {self.reason}." if self.reason else ""
        return [
            f"Fitted {forests}{each} on {part}{counted(rows, 'row')}{without}.{why}",
            f"{counted(facts['threshold_rows'], 'row')} set the {what}: {percent(facts['flagged_share'])} "
            f"of them are flagged, and {percent(facts['expected_share'])} of healthy rows should be.",
            *self._context_lines(),
            *self._choice_lines(facts["extension_levels"]),
            *METHODS[settings.method].describe(settings),
            *bad_cell_lines(self.bad_cells),
        ]

    def _context_lines(self) -> Iterator[str]:
        if self.left_out:
            yield f"Not learnt: {counted(self.left_out, 'row')} left out by {LEFT_OUT_BY}."
        if contexts := [each.context for each in self.model.detectors.values() if each.context]:
            names = schema_of(self.model).features
            followers = sorted({place for each in contexts for place in each.followers.tolist()})
            judged = listing([names[at] for at in followers]) or "no sensor, as none follows it"
            yield f"Judged against the context: {judged}."

    def _choice_lines(self, levels: list[int]) -> Iterator[str]:
        if levels:
            span = f"levels {levels[0]} to {levels[-1]}" if levels[1:] else f"level {levels[0]}"
            yield f"Chose extension {span}, from the columns' number and correlations."
        if self.labels and self.steered:
            anomalies, normal = self.labels["anomalies"], self.labels["normal"]
            yield f"Steered by {counted(anomalies, 'row')} labelled anomaly and {normal:,} labelled normal."


def chosen_level(detector: Detector) -> Any:
    """The extension level, where it was left to the data; otherwise None."""
    chosen = detector.settings.options.get("extension_level") == "auto"
    return detector.forest.extension_level if chosen else None


def fit_files(
    names: Iterable[PathName],
    output: PathName,
    settings: Settings,
    options: ReadOptions | None = None,
    backend: str = "auto",
    monitor: Monitor = SILENT,
) -> Fitted:
    """Fit a model to files and folders, and save it as `output`."""
    with Inputs(names, options, monitor) as inputs:
        check_model_path(str(output), inputs.paths)
        try:
            fitted = fit_inputs(inputs, settings, backend)
        except InputError:
            if not (faults := inputs.faults(None)):
                raise
            for fault in faults.values():
                monitor.failed(fault)
            raise InputError(
                f"no model was written, as it would lack {len(faults):,} of the {len(inputs.paths):,} inputs"
            ) from None
    fitted.model.save(output)
    return fitted


def fit_inputs(inputs: Inputs, settings: Settings, backend: str = "auto", healthy: bool = True) -> Fitted:
    """Fit a forest, or one for each group, to an even sample of all the inputs' rows.

    Unless they are known to be `healthy`, a far level that they visit only once is not learnt.
    The method "auto" is chosen once the rows have been read.
    """
    automatic = settings.method == "auto"
    kind_of(replace(settings, method="robust") if automatic else settings, labelled=inputs.options.steer)
    read = TrainingRows(inputs, settings, Reference() if healthy else None)
    method, reason = read.chosen()
    settings, kind = replace(settings, method=method), METHODS[method]
    schema, reference, labelled = read.schema, read.reference, read.labelled.take()
    names, features = list(read.groups.numbers), len(schema.features)
    detectors, activity, paces, sampled = {}, [], [], 0
    notes: dict[str, list[str]] = {}
    for group, sample in read.sample.take():
        seen, rows = int(read.sample.seen[group]), sample
        stretches, pace = read.stretches.of(group)[:2] if read.stretches else (None, None)
        if not healthy and settings.contamination == "auto":
            rows = without_one_off_levels(sample, features)
            stretches = stretches and with_one_off_levels_hidden(stretches)
        with _in_group(schema.by, names[group], len(rows), notes):
            how: dict[str, Any] = {"names": schema.features, "backend": backend}
            more: dict[str, Any] = {"stretches": stretches} if stretches else {}
            detector = kind.fit_sample(
                rows, settings, features, seen, labelled=labelled.get(group), **how, **more
            )
            if reference:
                detector = reference.completed(detector, rows, group, seen, **how)
            if reference and stretches:
                detector = with_own_alerts(detector, stretches, rows, seen, backend)
        if context := read.learnt.contexts.get(group):
            detector = replace(detector, context=context)
        detectors[names[group]] = detector
        activity.append(read.learnt.activity.get(group) or activity_of(sample[:, :features], seen))
        paces.append(pace and list(pace))
        sampled += len(sample)
        if schema.by:
            inputs.monitor.advance("Fitting", sampled, (group + 1) / len(names))
    if not detectors:
        period = " between --since and --until" if inputs.options.since or inputs.options.until else ""
        faulty = ", except those that --label calls anomalies" * bool(read.labels.counts["anomalies"])
        left = f"; {LEFT_OUT_BY} left out {read.left_out:,}" * bool(read.left_out)
        grouped = " and a group" * bool(schema.by)
        raise InputError(f"there is no row{period} with a reading{grouped} to fit to{faulty}{left}")
    _warn_of(notes)
    reading = {
        "schema": schema.to_dict(),
        **{key: [each[key] for each in activity] for key in activity[0]},
        **({"pace": paces} if any(paces) else {}),
        "blank_at_rest": sorted(at for at, rows in read.undecided.items() if rows > read.left_out / 2),
        "period": reference and reference.period,
        "rhythm": reference and [reference.times.rhythm(read.groups.numbers[name]) for name in detectors],
    }
    model = Model(detectors, list(schema.features) if schema.named else None, schema.by, reading)
    counts = read.labels.counts if inputs.options.label else None
    return Fitted(
        model, read.rows, sampled, dict(+read.bad_cells), counts, inputs.options.steer, reason, read.left_out
    )


class TrainingRows:
    """One pass over the inputs, with the columns that are chosen as the first one opens."""

    def __init__(self, inputs: Inputs, settings: Settings, reference: Reference | None) -> None:
        self.groups = Groups([] if inputs.options.by else [""], learning=True)
        self.labels, self.reference = LabelReader.of(inputs.options), reference
        self.rows, self.left_out, self.bad_cells = 0, 0, Counter[str]()
        self.undecided = Counter[int]()
        self.learnt = learn_contexts(inputs, self.groups, settings.random_state)
        for number, path in enumerate(inputs.paths):
            with inputs.read("Reading", path, self.schema if number else None) as (source, batches):
                if not number:
                    self._start(source, settings)
                self._add(batches, inputs.options.steer, number)
        self.labels.finish()

    def _start(self, source: Source, settings: Settings) -> None:
        schema, automatic = source.schema, settings.method == "auto"
        self.schema: Schema = schema
        self._choice = (
            choice.at_first_sight(source, self.reference is not None)
            if automatic
            else choice.Choice(settings.method)
        )
        kind, self._lookback, width = METHODS[self._choice.method], None, len(schema.features)
        self.stretches = StretchSample(width, most) if (most := kind.stretch_rows(width)) else None
        if columns := kind.sampled_map(settings, width):
            width = columns.columns
            self._lookback = Lookback(columns.history, width, lambda _, *chosen: columns.of(*chosen))
        self._in_order = any(
            (self._lookback, self.stretches, source.options.settle, schema.context, schema.steps)
        )
        shape = (width, settings.random_state, schema.by is not None)
        self.sample, self.labelled = Sample(*shape), LabelledSample(*shape)

    def chosen(self) -> choice.Choice:
        """The method, once every row is read. `stretches` is None afterwards unless the method takes them."""
        if self.stretches and self._choice == choice.TEMPORAL:
            names, seen = list(self.groups.numbers), np.flatnonzero(self.sample.seen).tolist()
            groups = ((names[group], self.stretches.of(group)) for group in seen)
            self._choice = choice.from_rows(groups, self.schema.by)
            self.stretches = self.stretches if self._choice == choice.TEMPORAL else None
        return self._choice

    def _add(self, batches: Iterable[Batch], steer: bool, number: int) -> None:
        """Take one input. Rows labelled as anomalies are gaps in it, except for steering."""
        steps, in_order = self.schema.stepped_features, self._in_order
        history, with_faults = (
            History(self.groups, steps, self._lookback, in_order, self.learnt.contexts),
            History(self.groups, steps, None, in_order, self.learnt.contexts),
        )
        for batch in oldest_first(batches) if in_order else batches:
            truth = self.labels.read(batch) if batch.source.label else None
            rows = history.advance(batch, None if truth is None else truth == 1)
            self.sample.add(rows.standalone(), rows.groups)
            if steer and truth is not None:
                faults = with_faults.advance(batch).standalone()
                self.labelled.add(faults, rows.groups, truth)
                readings = np.where(truth[:, None] == 1, faults, rows.batch.features)
                self._stretch(rows, rows.runs.gathered(readings), np.nan_to_num(1 - 2 * truth), number)
            else:
                self._stretch(rows, rows.readings, np.zeros(len(batch), np.int8), number)
            if self.reference:
                self.reference.add(rows)
            self.rows += len(batch)
            self.left_out += 0 if rows.batch.left_out is None else int(rows.batch.left_out.sum())
            for column, blank in undecided_rows(rows.batch, rows.levels):
                self.undecided[column] += int(blank.sum())
            self.bad_cells.update(batch.bad_cells)

    def _stretch(self, rows: GroupedBatch, readings: np.ndarray, labels: np.ndarray, number: int) -> None:
        if self.stretches is None:
            return
        ticks, labels = map(rows.runs.gathered, (ticks_of(rows.batch), labels.astype(np.int8)))
        left_out = None if rows.batch.left_out is None else rows.runs.gathered(rows.batch.left_out)
        self.stretches.add(rows.runs, readings, ticks, labels, number, left_out)
        if self.stretches.crowded and self._choice == choice.TEMPORAL:
            self._choice, self.stretches = choice.CROWDED, None


@contextmanager
def _in_group(by: str | None, group: str, rows: int, notes: dict[str, list[str]]) -> Iterator[None]:
    """In a fleet, errors name the group, and warnings go to `notes` so that each kind is given once."""
    if by is None:
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except InputError as error:
            raise InputError(f"{by} {group!r}: {error}") from None
    few = [f"fewer than {FEW_ROWS} rows say little about what is normal"] if rows < FEW_ROWS else []
    for message in [*few, *(str(warning.message) for warning in caught)]:
        notes.setdefault(message, []).append(group)


def _warn_of(notes: dict[str, list[str]], most: int = 5) -> None:
    ordered = sorted(notes.items(), key=lambda note: -len(note[1]))
    for message, groups in ordered[:most]:
        warnings.warn(f"in group {listing(groups, 5)}: {message}", DataWarning, stacklevel=3)
    if others := list(dict.fromkeys(group for _, groups in ordered[most:] for group in groups)):
        warnings.warn(
            f"there are more such warnings for group {listing(others, 5)}", DataWarning, stacklevel=3
        )
