"""Fitting a model to files."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_iforest.detectors import Detector, Model, Settings, fit
from gpu_iforest.detectors.kinds.streaming import check_limits
from gpu_iforest.detectors.kinds.window import fit_windows, windows_for
from gpu_iforest.detectors.methods import require_labelled
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.fit.reference import Reference, without_one_off_levels
from gpu_iforest.jobs.fit.sample import LabelledSample, Sample
from gpu_iforest.jobs.groups import Groups
from gpu_iforest.jobs.health.silence import activity_of
from gpu_iforest.jobs.history import History
from gpu_iforest.jobs.inputs import SILENT, Inputs, Monitor, PathName, bad_cell_lines
from gpu_iforest.jobs.outputs import check_model_path
from gpu_iforest.jobs.schema import column_facts, record, schema_of
from gpu_iforest.tables import ReadOptions, Schema
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted, percent

FEW_ROWS = 50


@dataclass(frozen=True)
class Fitted:
    """A model, and how many rows were read and sampled for it."""

    model: Model
    rows: int
    sampled: int
    bad_cells: dict[str, int]
    labels: dict[str, int] | None = None
    steered: bool = False

    def to_dict(self) -> dict[str, Any]:
        calibrations = [detector.calibration for detector in self.model.detectors.values()]
        schema = schema_of(self.model)
        weights = [calibration.rows for calibration in calibrations]
        return {
            "method": next(iter(self.model.detectors.values())).settings.method,
            "rows": self.rows,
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
        facts = self.to_dict()
        forests = counted(len(self.model.detectors), f"{facts['method']} forest")
        each = f", one for each {self.model.by}," if self.model.by else ""
        aside = self.labels["anomalies"] if self.labels else 0
        part = f"an even sample of {self.sampled:,} of " if self.sampled + aside < self.rows else ""
        without = f", leaving out the {aside:,} labelled anomaly" if aside else ""
        what = "thresholds" if self.model.by else f"threshold, {facts['threshold']:.4f}"
        return [
            f"Fitted {forests}{each} on {part}{counted(self.rows, 'row')}{without}.",
            f"{counted(facts['threshold_rows'], 'row')} set the {what}: {percent(facts['flagged_share'])} "
            f"of them are flagged, and {percent(facts['expected_share'])} of healthy rows should be.",
            *self._choice_lines(facts["extension_levels"]),
            *_window_lines(next(iter(self.model.detectors.values())).settings),
            *bad_cell_lines(self.bad_cells),
        ]

    def _choice_lines(self, levels: list[int]) -> Iterator[str]:
        if levels:
            span = f"levels {levels[0]} to {levels[-1]}" if levels[1:] else f"level {levels[0]}"
            yield f"Chose extension {span}, from the columns' number and correlations."
        if self.labels and self.steered:
            anomalies, normal = self.labels["anomalies"], self.labels["normal"]
            yield f"Steered by {counted(anomalies, 'row')} labelled anomaly and {normal:,} labelled normal."


def _window_lines(settings: Settings) -> Iterator[str]:
    """Two methods have a window, and mean different things by it."""
    if settings.method == "streaming":
        window = settings.options["window"]
        yield f"It judges each row alone, and under `stream` forgets a row after {window:,} more (--window)."
    elif windows := windows_for(settings, 1):
        yield f"It judges each row with the {windows.length - 1:,} before it (--window)."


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
    """
    reference = Reference() if healthy else None
    groups = Groups([] if inputs.options.by else [""], learning=True)
    labels = LabelReader.of(inputs.options)
    if inputs.options.steer:
        require_labelled(settings.method)
    schema, sample, marked, rows, bad_cells = _sample(inputs, groups, labels, settings, reference)
    labels.finish()
    known = marked.take()
    names = list(groups.numbers)
    detectors, habits, sampled = {}, [], 0
    notes: dict[str, list[str]] = {}
    for group, readings in sample.take():
        name = names[group]
        fitter: Callable[..., Detector] = partial(fit, known=known.get(group))
        if windows := windows_for(settings, len(schema.features)):
            fitter = partial(fit_windows, windows=windows, rows=int(sample.seen[group]))
        learnt = readings
        if reference:
            fitter = reference.fitter(fitter, group, int(sample.seen[group]))
        elif settings.contamination == "auto":
            learnt = without_one_off_levels(readings, len(schema.features))
        detectors[name] = _fit_group(fitter, learnt, settings, schema, name, notes, backend=backend)
        habits.append(activity_of(readings[:, : len(schema.features)], sample.seen[group]))
        sampled += len(readings)
        if schema.by:
            inputs.monitor.advance("Fitting", sampled, (group + 1) / len(names))
    if not detectors:
        period = " between --since and --until" if inputs.options.since or inputs.options.until else ""
        faulty = ", except those that --label calls anomalies" * bool(labels.counts["anomalies"])
        raise InputError(
            f"there is no row{period} with a reading{' and a group' * bool(schema.by)} to fit to{faulty}"
        )
    _warn_of(notes)
    reading = record(schema, habits) | {"period": reference and reference.period}
    model = Model(detectors, list(schema.features) if schema.named else None, schema.by, reading)
    counts = labels.counts if inputs.options.label else None
    return Fitted(model, rows, sampled, bad_cells, counts, inputs.options.steer)


def _sample(
    inputs: Inputs, groups: Groups, labels: LabelReader, settings: Settings, reference: Reference | None
) -> tuple[Schema, Sample, LabelledSample, int, dict[str, int]]:
    """Read every input, with the columns that are chosen as the first one opens."""
    schema: Any = None
    rows, bad_cells = 0, Counter[str]()
    for path in inputs.paths:
        with inputs.open(path, schema) as source:
            if schema is None:
                schema, windows = source.schema, windows_for(settings, len(source.features))
                if settings.method == "streaming":
                    check_limits(settings, len(source.features))
                width = windows.columns if windows else len(source.features)
                shape = (width, settings.random_state, source.by is not None)
                sample, marked = Sample(*shape), LabelledSample(*shape)
            history, unblanked = History(schema.stepped_features, windows), History(schema.stepped_features)
            with closing(inputs.batches("Reading", path, source)) as batches:
                for batch in batches:
                    group, faulty = groups.of(batch)[0], None
                    if source.label:
                        truth = labels.read(batch)
                        if inputs.options.steer:
                            marked.add(unblanked.advance(batch, group)[1], group, truth)
                        faulty = truth == 1
                    columns = history.advance(batch, group, faulty)[1]
                    sample.add(columns, group)
                    if reference:
                        reference.add(batch, columns[:, : len(schema.features)], group)
                    rows += len(batch)
                    bad_cells.update(batch.bad_cells)
    return schema, sample, marked, rows, dict(+bad_cells)


def _fit_group(
    fitter: Callable[..., Detector],
    rows: np.ndarray,
    settings: Settings,
    schema: Schema,
    group: str,
    notes: dict[str, list[str]],
    **how: Any,
) -> Detector:
    """Fit one forest. A fleet's warnings go to `notes`, so that each kind is given once."""
    if schema.by is None:
        return fitter(rows, settings, names=schema.features, **how)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            detector = fitter(rows, settings, names=schema.features, **how)
        except InputError as error:
            raise InputError(f"{schema.by} {group!r}: {error}") from None
    few = [f"fewer than {FEW_ROWS} rows say little about what is normal"] if len(rows) < FEW_ROWS else []
    for message in [*few, *(str(warning.message) for warning in caught)]:
        notes.setdefault(message, []).append(group)
    return detector


def _warn_of(notes: dict[str, list[str]], most: int = 5) -> None:
    ordered = sorted(notes.items(), key=lambda note: -len(note[1]))
    for message, groups in ordered[:most]:
        warnings.warn(f"in group {listing(groups, 5)}: {message}", DataWarning, stacklevel=3)
    if others := list(dict.fromkeys(group for _, groups in ordered[most:] for group in groups)):
        warnings.warn(
            f"there are more such warnings for group {listing(others, 5)}", DataWarning, stacklevel=3
        )
