"""Evaluating a model on labelled files, and comparing methods on files. These need scikit-learn."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_iforest.detectors import METHODS, Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.fit.sample import Sample
from gpu_iforest.jobs.groups import Groups, Runs
from gpu_iforest.jobs.history import grouped
from gpu_iforest.jobs.inputs import SILENT, Inputs, Monitor, PathName
from gpu_iforest.jobs.pace import ticks_of
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.stages import require_times
from gpu_iforest.report.timeline import dates
from gpu_iforest.review.faults import NO_TIME, Fault, Outcomes, Track, event_lines, numbered_events, totals
from gpu_iforest.review.metrics import Evaluation, Goals, measure
from gpu_iforest.review.stability import Comparison, Trials, compare_rows
from gpu_iforest.tables import ReadOptions, Source
from gpu_iforest.tables.columns.labels import LabelReader, Labels
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.periods import Periods, Spans
from gpu_iforest.wording import counted


@dataclass(frozen=True)
class FileEvaluation(Evaluation):
    """Adds the figures by event: each of the `faults`, and `parts` for each file and group."""

    faults: list[Fault]
    parts: list[Outcomes]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | totals(self.faults, self.parts)

    def lines(self) -> list[str]:
        return [*super().lines(), *event_lines(self.faults, self.parts)]


def evaluate_files(
    model: PathName,
    names: Iterable[PathName],
    reading: ReadOptions,
    goals: Goals,
    threshold: float | None = None,
    backend: str = "auto",
    monitor: Monitor = SILENT,
    *,
    faults: PathName | None = None,
    min_run: int = ScoreOptions.min_run,
    merge_gap: str = ScoreOptions.merge_gap,
) -> FileEvaluation:
    """Score every row of the inputs, and judge them by the column `reading.label` or the periods `faults`."""
    loaded, events = Model.load(model), ScoreOptions(min_run=min_run, merge_gap=merge_gap)
    schema, scorer = schema_of(loaded, reading), BatchScorer(loaded, backend, threshold)
    if bool(reading.label) == bool(faults):
        raise InputError("give either --label, the column of known anomalies, or --faults, their periods")
    if reading.label and schema.named and Names(schema.features).get(reading.label):
        raise InputError(
            f"the model was fitted with {reading.label!r} as a sensor, so it has seen the answers: "
            "fit it again with the same --label"
        )
    judge = _Judge(scorer, LabelReader.of(reading), Periods.read(faults) if faults else None, events)
    with Inputs(names, reading, monitor) as inputs:
        for path in inputs.paths:
            with inputs.read("Scoring", path, schema) as (source, batches):
                require_times(source, events)
                scorer.choose_backend(inputs.estimated_rows(path, source))
                judge.add(source, map(scorer.score, scorer.history().through(scorer.joined(batches))))
    return judge.finish(None if loaded.by and threshold is None else float(scorer.thresholds[0]), goals)


class _Judge:
    """Gathers each input's rows. A fault is a run of labelled rows, or a period in all that it meets."""

    def __init__(
        self, scorer: BatchScorer, column: LabelReader, periods: Periods | None, events: ScoreOptions
    ) -> None:
        self._groups, self._column, self._periods = list(scorer.model.detectors), column, periods
        self._gap, self._least = events.gap(), events.min_run
        self._rows: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._faults: list[Fault] = []
        self._met: dict[int, list[tuple[Track, slice]]] = defaultdict(list)
        self._parts: list[Outcomes] = []

    def add(self, source: Source, batches: Iterable[ScoredBatch]) -> None:
        spans, parts = None if self._periods is None else self._periods.of(source), []
        dated = False
        for scored in batches:
            batch = scored.batch
            dated = dated or bool(
                source.time_columns and not np.isnat(dates(batch, np.arange(len(batch)))).all()
            )
            truth = self._column.read(batch) if spans is None else spans.holds(batch).astype(float)
            places = batch.rows if spans is None else spans.positions(batch)
            parts.append(
                (scored.scores, scored.alerts, truth, scored.groups, batch.rows, ticks_of(batch), places)
            )
        if not parts:
            return
        scores, alerts, truth, groups, rows, ticks, places = map(np.concatenate, zip(*parts, strict=True))
        self._rows.append((scores, alerts, truth))
        runs = Runs.of(groups)
        order = runs.gathered(np.arange(len(rows)))
        for group, span in runs.slices():
            at = order[span][:: -1 if source.is_newest_first else 1]
            if isinstance(self._gap, int):
                events = numbered_events(np.arange(len(at)), alerts[at], self._gap + 1, self._least)
            else:
                events = numbered_events(ticks[at], alerts[at], int(self._gap.astype(np.int64)), self._least)
            times = ticks[at] if dated else np.full(len(at), NO_TIME)  # A bare count may not be seconds.
            columns = rows[at], times, ~np.isnan(scores[at]), alerts[at], truth[at], events
            self._judge(Track(source.name, self._groups[group], *columns), spans, places[at])

    def _judge(self, track: Track, spans: Spans | None, places: np.ndarray) -> None:
        if spans is None:
            faults = track.labelled_faults()
            self._faults += [Fault.of([(track, at)]) for at in faults]
        else:
            faults, order = [], np.argsort(places, kind="stable")
            firsts = np.searchsorted(places, spans.starts, sorter=order)
            stops = np.searchsorted(places, spans.ends, "right", order)
            own = (spans.groups == "") | (spans.groups == track.group) | (not track.group)
            for period in np.flatnonzero(own & (firsts < stops)).tolist():
                inside = order[firsts[period] : stops[period]]
                faults.append(slice(inside.min(), inside.max() + 1))
                self._met[period].append((track, faults[-1]))
        self._parts.append(Outcomes.of(track, faults))

    def finish(self, threshold: float | None, goals: Goals) -> FileEvaluation:
        if self._periods is not None:
            if not self._met:
                raise InputError(f"no row of the inputs lies in a period of {self._periods.name}")
            if unmet := len(self._periods) - len(self._met):
                warnings.warn(
                    f"left out: {counted(unmet, 'fault')} of {self._periods.name} with no row", DataWarning, 3
                )
        scores, alerts, truth = map(np.concatenate, zip(*self._rows, strict=True))
        kinds = self._column.finish() if self._periods is None else (["in a fault"], ["the others"])
        by_rows = measure(scores, alerts, Labels(truth, *kinds), threshold, goals)
        faults = self._faults + [Fault.of(self._met[period]) for period in sorted(self._met)]
        return FileEvaluation(**vars(by_rows), faults=faults, parts=self._parts)


def compare_files(
    names: Iterable[PathName], reading: ReadOptions, trials: Trials, monitor: Monitor = SILENT
) -> Comparison:
    """Compare methods on the inputs' rows, or on an even sample if they are more than a fit would take."""
    if reading.by:
        raise InputError("compare fits single forests: leave out --by, and give it one group's rows")
    column, count, sample = LabelReader.of(reading), 0, None
    with Inputs(names, reading, monitor) as inputs, closing(inputs.all_batches("Reading", None)) as batches:
        for batch in (rows.batch for rows in grouped(batches, Groups())):
            sample = sample or Sample(batch.features.shape[1] + 1, trials.seed)
            # As a last column, a label is sampled with its row. It is never NaN, so empty rows stay in place.
            numbers = np.nan_to_num(column.read(batch), nan=-1)
            sample.add(np.column_stack([batch.features, numbers]), np.zeros(len(batch), np.int16))
            count, sensors = count + len(batch), batch.source.schema.features
    if sample is None or not count:
        raise InputError("there is no row to compare the methods on")
    _, rows = next(sample.take())
    if len(rows) < count and (ordered := [name for name in trials.methods if METHODS[name].consecutive]):
        raise InputError(
            f"--method {ordered[0]} needs consecutive rows, and only a sample of {len(rows):,} fits: "
            "choose a shorter period with --since and --until"
        )
    labels = (
        Labels(np.where(rows[:, -1] < 0, np.nan, rows[:, -1]), *column.finish()) if reading.label else None
    )
    return replace(compare_rows(rows[:, :-1], labels, trials, sensors), input_rows=count)
