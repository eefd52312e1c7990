"""Fitting a forest, or one for each group, to an even sample of all the inputs' rows."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_iforest.detectors import METHODS, Detector, Model, Reference, Settings, kind_of
from gpu_iforest.errors import DataWarning, Error, InputError, TooShortError
from gpu_iforest.health.charts import Charts
from gpu_iforest.options import FitOptions
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.pace import Pace
from gpu_iforest.pipeline.readings import LEFT_OUT_BY
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.tasks.fit import choice
from gpu_iforest.tasks.fit.fitted import Fitted
from gpu_iforest.tasks.fit.reference import completed, one_off_rows
from gpu_iforest.tasks.fit.rows import TrainingRows

FEW_ROWS = 50
SMALL_SHARE = 0.1  # of a model's rows. A fit to fewer doesn't replace it unasked.


def settings_of(options: FitOptions) -> Settings:
    flags = vars(options) | {"n_networks": options.networks}
    own = dict.fromkeys(name for kind in METHODS.values() for name in kind.options)
    windowed = options.window is not None and options.method in ("auto", "robust", "functional")
    return Settings(
        "window" if windowed else options.method,
        n_estimators=options.trees,
        max_samples=options.samples or "auto",
        contamination=options.contamination,
        random_state=options.seed,
        options={name: flags[name] for name in own if flags.get(name) is not None},
    )


def fit_inputs(
    inputs: Inputs,
    settings: Settings,
    backend: str = "auto",
    limits: Sequence[str] = (),
    healthy: bool = True,
) -> Fitted:
    """Unless the rows are known to be `healthy`, a far level that they visit only once is not learnt.

    Nor does a bad input then stop the fit. The method "auto" is chosen once the rows have been read.
    """
    kind_of(
        replace(settings, method="robust") if settings.method == "auto" else settings,
        labelled=inputs.options.steer,
    )
    conditions = [Condition.of(text, "--limit") for text in limits if text]
    if healthy:  # The logger may be writing one of them.
        inputs.growing = {name: "stopped" for name in inputs.paths if not inputs.is_stream(name)}
    read = _read(inputs, settings, healthy)
    if cut := listing(sorted(inputs.unfinished), 5):
        warnings.warn(f"the last line of {cut} is cut short, and was not learnt", DataWarning, 2)
    for condition in conditions:
        Names([*read.schema.sensors, *read.schema.left_out]).find(condition.column, "--limit")
    chosen = read.chosen()
    try:
        detectors, references, sampled = _grown(read, replace(settings, method=chosen.method), backend)
    except TooShortError as error:
        if settings.method != "auto":
            raise
        chosen = choice.Choice("robust", str(error).partition(":")[0])
        detectors, references, sampled = _grown(read, replace(settings, method=chosen.method), backend)
    if not detectors:
        period = " between --since and --until" if inputs.options.since or inputs.options.until else ""
        faulty = ", except those that --label calls anomalies" * bool(read.labels.counts["anomalies"])
        left = f"; {LEFT_OUT_BY} left out {read.left_out:,}" * bool(read.left_out)
        grouped = " and a group" * bool(read.schema.by)
        raise InputError(f"there is no row{period} with a reading{grouped} to fit to{faulty}{left}")
    schema, options = read.schema, inputs.options
    names = list(schema.features) if schema.named else None
    model = Model(
        detectors, names, schema.by, {"schema": schema.to_dict()}, references, list(filter(None, limits))
    )
    counts = read.labels.counts if options.label else None
    facts = dict(+read.bad_cells), counts, options.steer, chosen.reason, read.left_out, read.daily()
    return Fitted(model, read.rows, sampled, *facts)


def _read(inputs: Inputs, settings: Settings, healthy: bool) -> TrainingRows:
    inputs.survey()
    try:
        if not (healthy and inputs.faults):
            return TrainingRows(inputs, settings, healthy)
        inputs.drop_bad()
    except InputError:
        if not inputs.drop_bad():
            raise
        if not healthy:
            return TrainingRows(inputs, settings, healthy)
    for fault in inputs.faults.values():
        inputs.progress.failed(fault)
    raise InputError(
        f"no model was written, as it would lack {len(inputs.faults):,} of the {len(inputs.given):,} inputs"
    )


def _grown(
    read: TrainingRows, settings: Settings, backend: str
) -> tuple[dict[str, Detector], list[Reference], int]:
    """Each group's detector and reference, and how many rows they were fitted to."""
    schema, kind, labelled = read.schema, METHODS[settings.method], read.labelled.take()
    names, features, notes = list(read.groups.numbers), len(schema.features), dict[str, list[str]]()
    detectors, references, sampled = {}, [], 0
    for group, sample in read.sample.take():
        seen, rows, (stretches, pace, *_) = int(read.sample.seen[group]), sample, read.stretches.of(group)
        if not read.healthy and settings.contamination == "auto":
            rows = sample[~odd] if (odd := one_off_rows(sample[:, :features])).any() else sample
            if stretches:
                stretches.rows[one_off_rows(stretches.rows)] = np.nan
        with _in_group(schema.by, names[group], len(rows), notes):
            how: dict[str, Any] = {
                "names": schema.features,
                "backend": backend,
                "labelled": labelled.get(group),
            }
            in_time = stretches if kind.stretch_rows(features) else None
            detector = kind.fit_sample(
                rows, settings, features, seen, **how | ({"stretches": in_time} if in_time else {})
            )
            if read.healthy:
                detector = completed(
                    detector, rows, read.extremes[group], seen, in_time, schema.features, backend
                )
        # Where the sample isn't every row, only the stretches show how one row follows another.
        series = [(stretches.healthy, stretches.starts)] if stretches and len(sample) < seen else []
        charts = Charts(detector, Reference(), (pace or Pace()).step)
        records, movement = charts.learnt(
            *series, (rows[:, :features], None), consecutive=bool(series) or len(sample) == seen
        )
        habits = read.habits.of(group, pace, read.planned[group])
        references.append(Reference(pace and np.array(pace), records=records, movement=movement, **habits))
        detectors[names[group]] = (
            replace(detector, context=context) if (context := read.contexts.get(group)) else detector
        )
        sampled += len(sample)
        if schema.by:
            read.inputs.progress.advance("Fitting", sampled, (group + 1) / len(names))
    _warn_of(notes)
    return detectors, references, sampled


def refuse_shrinking(path: str, model: Model) -> None:
    """A fit that was given too few rows by mistake must not take the place of a good model."""
    try:
        before = _rows_of(Model.load(path)) if Path(path).is_file() else 0
    except Error:
        return
    if 0 < (rows := _rows_of(model)) < SMALL_SHARE * before:
        raise InputError(
            f"{path} was fitted on {before:,} rows, and this fit has only {rows:,}. Check the inputs, "
            "--last and --skip-periods, or give --force to replace it"
        )


def _rows_of(model: Model) -> int:
    return sum(each.limits.rows for each in model.detectors.values() if each.limits)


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
