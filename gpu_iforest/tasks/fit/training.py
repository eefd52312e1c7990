"""Fitting a forest, or one for each group, to an even sample of all the inputs' rows."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_iforest.detectors import METHODS, Detector, Model, Reference, Settings, kind_of
from gpu_iforest.errors import DataWarning, Error, InputError, TooShortError
from gpu_iforest.health.charts import Charts
from gpu_iforest.options import FitOptions
from gpu_iforest.pipeline.inputs import Inputs, bad_cell_lines
from gpu_iforest.pipeline.readings import LEFT_OUT_BY
from gpu_iforest.pipeline.scorer import schema_of
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, listing
from gpu_iforest.tables.options import column_facts
from gpu_iforest.tables.timing import Pace
from gpu_iforest.tasks.fit.reference import doubts, one_off_rows, widened, with_flagged
from gpu_iforest.tasks.fit.rows import TrainingRows
from gpu_iforest.wording import counted, percent

FEW_ROWS = 50
SMALL_SHARE = 0.1  # of a model's rows. A fit to fewer doesn't replace it unasked.


class Fitted:
    """A model, and the `rows` that were read and `sampled` for it. `reason` is why "auto" chose its kind."""

    def __init__(self, model: Model, read: TrainingRows, sampled: int, reason: str | None) -> None:
        self.model, self.rows, self.sampled, self.reason = model, read.rows, sampled, reason
        self.left_out, self.bad_cells, self._daily = read.left_out, dict(+read.bad_cells), read.daily()
        self.labels = read.labels.counts if read.inputs.options.label else None
        self.steered, self._detectors = read.inputs.options.steer, list(model.detectors.values())

    def save(self, path: str, force: bool) -> None:
        """A fit that was given too few rows by mistake must not take the place of a good model."""
        before, rows = 0, _rows_of(self.model)
        with suppress(Error):
            before = _rows_of(Model.load(path)) if Path(path).is_file() and not force else 0
        if 0 < rows < SMALL_SHARE * before:
            raise InputError(
                f"{path} was fitted on {before:,} rows, and this fit has only {rows:,}. Check the inputs, "
                "--last and --skip-periods, or give --force to replace it"
            )
        self.model.save(path)

    def to_dict(self) -> dict[str, Any]:
        calibrations, schema = [each.calibration for each in self._detectors], schema_of(self.model)
        weights = [calibration.rows for calibration in calibrations]
        return {
            "method": self._detectors[0].settings.method,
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
            "extension_levels": sorted({*map(chosen_level, self._detectors)} - {None}),
        }

    def lines(self) -> list[str]:
        facts, settings = self.to_dict(), self._detectors[0].settings
        forests = counted(len(self._detectors), f"{settings.method} forest")
        each = f", one for each {self.model.by}," if self.model.by else ""
        aside, rows = self.labels["anomalies"] if self.labels else 0, self.rows - self.left_out
        part = f"an even sample of {self.sampled:,} of " if self.sampled + aside < rows else ""
        without = f", leaving out the {aside:,} labelled anomaly" if aside else ""
        what = "thresholds" if self.model.by else f"threshold, {facts['threshold']:.4f}"
        why = f" It is {settings.method} because {self.reason}." if self.reason else ""
        return [
            f"Fitted {forests}{each} on {part}{counted(rows, 'row')}{without}.{why}",
            f"{counted(facts['threshold_rows'], 'row')} set the {what}: {percent(facts['flagged_share'])} "
            f"of them are flagged, and {percent(facts['expected_share'])} of healthy rows should be.",
            *self._remarks(facts["extension_levels"]),
            *bad_cell_lines(self.bad_cells),
        ]

    def _remarks(self, levels: list[int]) -> Iterator[str]:
        if self.left_out:
            yield f"Not learnt: {counted(self.left_out, 'row')} left out by {LEFT_OUT_BY}."
        if contexts := [each.context for each in self._detectors if each.context]:
            names = schema_of(self.model).features
            followers = sorted({place for each in contexts for place in each.followers.tolist()})
            judged = listing([names[at] for at in followers]) or "no sensor, as none follows it"
            yield f"Judged against the context: {judged}."
        if daily := listing(self._daily, 5):
            advice = "with --context time, a day without its usual peak alerts"
            yield f"{daily} follows the time of day: {advice}."
        if levels:
            span = f"levels {levels[0]} to {levels[-1]}" if levels[1:] else f"level {levels[0]}"
            yield f"Chose extension {span}, from the columns' number and correlations."
        if self.labels and self.steered:
            anomalies, normal = self.labels["anomalies"], self.labels["normal"]
            yield f"Steered by {counted(anomalies, 'row')} labelled anomaly and {normal:,} labelled normal."
        first = self._detectors[0]
        if remark := METHODS[first.settings.method].remark:
            yield remark.format(history=first.history, **first.settings.options)


def chosen_level(detector: Detector) -> Any:
    """The extension level, where it was left to the data; otherwise None."""
    chosen = detector.settings.options.get("extension_level") == "auto"
    return detector.forest.extension_level if chosen else None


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
    inputs: Inputs, how: Settings | FitOptions, backend: str, limits: Sequence[str] = (), healthy: bool = True
) -> Fitted:
    """Unless the rows are known to be `healthy`, a far level that they visit only once is not learnt.

    Nor does a bad input then stop the fit. The method "auto" is chosen once the rows have been read.
    """
    settings = how if isinstance(how, Settings) else settings_of(how)
    automatic, robust = settings.method == "auto", replace(settings, method="robust")
    kind_of(robust if automatic else settings, labelled=inputs.options.steer)
    conditions = [Condition.of(text, "--limit") for text in limits if text]
    if healthy:  # The logger may be writing one of them.
        inputs.growing = {name: "stopped" for name in inputs.paths if not inputs.is_stream(name)}
    inputs.limits = limits
    read = _read(inputs, settings, healthy)
    if not any(map(inputs.is_stream, inputs.names)) and (schema := read.with_hidden_meters()):
        inputs.progress.say(f"Watched by their steps, as meters: {listing(schema.steps)}.")
        inputs.schema = schema
        inputs.reread(inputs.options)
        read = _read(inputs, settings, healthy)
    if inputs.doubt:
        warnings.warn(inputs.doubt, DataWarning, 2)
    if cut := listing(sorted(inputs.unfinished), 5):
        warnings.warn(f"the last line of {cut} is cut short, and was not learnt", DataWarning, 2)
    for condition in conditions:
        name = Names([*read.schema.sensors, *read.schema.left_out]).find(condition.column, "--limit")
        if name in read.schema.sensors and name not in read.schema.states:
            condition.met_by_readings(np.empty(0))  # It refuses a word.
    if not read.sample.seen.any():
        period = " between --since and --until" if inputs.options.since or inputs.options.until else ""
        faulty = ", except those that --label calls anomalies" * bool(read.labels.counts["anomalies"])
        left = f"; {LEFT_OUT_BY} left out {read.left_out:,}" * bool(read.left_out)
        grouped = " and a group" * bool(read.schema.by)
        raise InputError(f"there is no row{period} with a reading{grouped} to fit to{faulty}{left}")
    if not automatic:
        return _grown(read, settings, backend, limits, None)
    if not (obstacle := read.against_temporal()):
        try:
            temporal = replace(settings, method="temporal")
            return _grown(read, temporal, backend, limits, "the rows run in time order")
        except TooShortError as error:
            obstacle = str(error).partition(":")[0]
    return _grown(read, robust, backend, limits, obstacle)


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
    lacking = f"{len(inputs.faults):,} of the {len(inputs.given):,} inputs"
    raise InputError(f"no model was written, as it would lack {lacking}")


def _grown(
    read: TrainingRows, settings: Settings, backend: str, limits: Sequence[str], why: str | None
) -> Fitted:
    schema, kind, labelled = read.schema, METHODS[settings.method], read.labelled.take()
    names, features, notes = list(read.groups.numbers), len(schema.features), dict[str, list[str]]()
    detectors, references, sampled = {}, [], 0
    for group, sample in read.sample.take():
        seen, rows, (stretches, pace, *_) = int(read.sample.seen[group]), sample, read.stretches.of(group)
        if not read.healthy and settings.contamination == "auto":
            rows = sample[~odd] if (odd := one_off_rows(sample[:, :features])).any() else sample
            if stretches:
                stretches.rows[one_off_rows(stretches.rows)] = np.nan
        in_time = stretches if kind.takes_stretches else None
        how: dict[str, Any] = {"names": schema.features, "backend": backend, "labelled": labelled.get(group)}
        how |= {"stretches": in_time} if in_time else {}
        with _in_group(schema.by, names[group], len(rows), notes):
            detector = kind.fit_sample(rows, settings, features, seen, **how)
            if read.healthy:
                for doubt in doubts(detector, rows[:, :features], schema.features):
                    warnings.warn(doubt, DataWarning, stacklevel=3)
                detector = widened(detector, rows[:, :features], read.extremes[group], seen)
                detector = with_flagged(detector, in_time, backend) if in_time else detector
        # Where the sample isn't every row, only the stretches show how one row follows another.
        series = [(stretches.healthy, stretches.starts)] if stretches and len(sample) < seen else []
        consecutive = bool(series) or len(sample) == seen
        charts = Charts(detector, Reference(), (pace or Pace()).step)
        records, movement = charts.learnt(*series, (rows[:, :features], None), consecutive=consecutive)
        habits, context = read.habits.of(group, pace, read.planned[group]), read.contexts.get(group)
        references.append(Reference(pace and np.array(pace), records=records, movement=movement, **habits))
        detectors[names[group]] = replace(detector, context=context) if context else detector
        sampled += len(sample)
        if schema.by:
            read.inputs.progress.advance("Fitting", sampled, (group + 1) / len(names))
    _warn_of(notes)
    columns, limits = list(schema.features) if schema.named else None, list(filter(None, limits))
    model = Model(detectors, columns, schema.by, {"schema": schema.to_dict()}, references, limits)
    return Fitted(model, read, sampled, why)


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
        warnings.warn(f"in group {listing(groups, 5)}: {message}", DataWarning, 3)
    if others := list(dict.fromkeys(group for _, groups in ordered[most:] for group in groups)):
        warnings.warn(f"there are more such warnings for group {listing(others, 5)}", DataWarning, 3)
