"""Judging a model against known faults: by rows, by events and by pages. This needs scikit-learn."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.health.charts import LONG
from gpu_iforest.health.faults import Fault, Outcomes, Track, event_lines, totals
from gpu_iforest.health.incidents import ANOMALY
from gpu_iforest.health.watch import Watch
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pipeline.groups import Runs
from gpu_iforest.pipeline.inputs import SILENT, Inputs, PathName, Progress
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.metrics import Evaluation, Goals, measure
from gpu_iforest.tables import Batch
from gpu_iforest.tables.columns.labels import LabelReader, Labels
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.periods import Periods, Spans
from gpu_iforest.tasks.periods import apply_last, planned_times
from gpu_iforest.tasks.score.watching import watch_for
from gpu_iforest.wording import counted


@dataclass(frozen=True)
class Backtest(Evaluation):
    """Adds each of the `faults`, `parts` for each file and group, and the pages that no fault explains."""

    faults: list[Fault]
    parts: list[Outcomes]
    false_pages: int
    blind_pages: int

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | totals(self.faults, self.parts, self.false_pages)

    def lines(self) -> list[str]:
        return [*super().lines(), *event_lines(self.faults, self.parts, self.false_pages, self.blind_pages)]


def evaluate_files(
    model: PathName,
    names: Iterable[PathName],
    reading: ReadOptions,
    goals: Goals,
    options: ScoreOptions | None = None,
    faults: PathName | None = None,
    progress: Progress = SILENT,
) -> Backtest:
    """Score every row of the inputs, and judge them by the column `reading.label` or the periods `faults`."""
    options = options or ScoreOptions()
    scorer = Scorer(Model.load(model), reading, options.backend, options.threshold)
    if bool(reading.label) == bool(faults):
        raise InputError("give either --label, the column of known anomalies, or --faults, their periods")
    if reading.label and scorer.schema.named and Names(scorer.schema.features).get(reading.label):
        raise InputError(
            f"the model was fitted with {reading.label!r} as a sensor, so it has seen the answers: "
            "fit it again with the same --label"
        )
    column = LabelReader.of(reading)
    with Inputs(names, reading, scorer.schema, progress) as inputs:
        apply_last(inputs)
        judge = Judge(scorer, inputs, options, Periods.read(faults) if faults else column.read)
    return judge.verdict((["in a fault"], ["the others"]) if faults else column.finish(), goals)


class Judge:
    """Scores the inputs as one series. `known` gives a batch's `Labels.truth`, or is the faults' periods.

    A fault is a run of labelled rows, or a period with all the rows that it meets.
    """

    def __init__(
        self,
        scorer: Scorer,
        inputs: Inputs,
        options: ScoreOptions,
        known: Periods | Callable[[Batch], np.ndarray],
    ) -> None:
        self._scorer, self._options, self._known = scorer, options, known
        self._spans: dict[int, Spans] = {}
        self._watch: Watch = watch_for(scorer, inputs.options, options)
        inputs.survey(strict=True)
        self._watch.begin(inputs.names)
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._grouped: list[tuple[np.ndarray, ...]] = []
        for block in scorer.through(inputs, scorer.series(inputs)):
            self._watch.update(self._watch.observe(block))
            self._add(block)
        if not self._rows:
            raise InputError("there is no row to judge the model on")
        self._watch.finish(planned_times(inputs, scorer.groups))

    def _add(self, block: Scored) -> None:
        readings, known, runs = block.readings, self._known, block.runs
        places = rows = readings.gathered(lambda batch: batch.rows)
        if isinstance(known, Periods):
            self._spans |= {
                number: known.of(batch.source)
                for number, batch in readings.batches
                if number not in self._spans
            }
            truth, places = (
                np.concatenate([read(self._spans[number], batch) for number, batch in readings.batches])
                for read in (Spans.holds, Spans.positions)
            )
        else:
            truth = readings.gathered(known)
        self._rows.append(
            (block.in_order(block.scores, np.nan), block.in_order(block.alerts, False), truth.astype(float))
        )
        breaks, offset = np.zeros(len(block.times), bool), self._watch.offsets.get(readings.batches[0][0], 0)
        breaks[self._watch.events.breaks(block)] = True
        groups, inputs, rows, truth, places = map(
            runs.gathered, (readings.groups, readings.inputs, rows, truth.astype(float), places)
        )
        self._grouped.append(
            (
                groups,
                inputs,
                places,
                rows,
                block.times + offset,
                breaks,
                ~np.isnan(block.scores),
                block.alerts,
                truth,
            )
        )

    def verdict(self, kinds: tuple[list[str], list[str]], goals: Goals) -> Backtest:
        """`kinds` are the labels of anomalies and of normal rows."""
        watch, scorer, names = self._watch, self._scorer, list(self._scorer.model.detectors)
        files = np.array(watch.files if watch.files[1:] else [None], object)
        groups, *columns = map(np.concatenate, zip(*self._grouped, strict=True))
        runs, pages = Runs.of(groups), watch.wording.together(watch.incidents.pages)
        faults, parts, met, explained = [], [], defaultdict(list), set()
        for group, span in runs.slices():
            inputs, places, rows, times, breaks, scored, alerts, truth = (
                runs.gathered(each)[span] for each in columns
            )
            own = np.sort(
                [each.time for page in pages for each in page if each.incident.group == names[group]]
            )
            about = (
                names[group],
                bool(watch.clock and watch.clock.dated),
                own,
                LONG * int(scorer.paces.step[group]),
            )
            track = Track(
                *about,
                files[inputs],
                rows,
                times,
                breaks,
                scored,
                alerts,
                truth,
                watch.events.numbered(alerts, times, breaks),
            )
            by_file = [
                slice(*ends)
                for ends in pairwise(np.flatnonzero(np.diff(inputs, prepend=-1, append=-1)).tolist())
            ]
            if isinstance(self._known, Periods):
                found = self._periods_met(track.group, by_file, inputs, places)
                for period, at in found.items():
                    met[period].append((track, at))
                spans = list(found.values())
            else:
                spans = track.labelled_faults()
                faults += [Fault.of([(track, at)]) for at in spans]
            explained |= {(track.group, time) for at in spans for time in track.pages_in(at).tolist()}
            parts += [(int(inputs[at.start]), Outcomes.of(track, at, spans)) for at in by_file]
        if isinstance(self._known, Periods):
            faults = [Fault.of(met[period]) for period in sorted(met)]
            if not faults:
                raise InputError(f"no row of the inputs lies in a period of {self._known.name}")
            if unmet := len(self._known) - len(met):
                warnings.warn(
                    f"left out: {counted(unmet, 'fault')} of {self._known.name} with no row", DataWarning, 3
                )
        false = [
            page[0].incident.kind == ANOMALY
            for page in pages
            if explained.isdisjoint((each.incident.group, each.time) for each in page)
        ]
        scores, alerts, truth = map(np.concatenate, zip(*self._rows, strict=True))
        threshold = (
            None if scorer.model.by and self._options.threshold is None else float(scorer.thresholds[0])
        )
        by_rows = measure(scores, alerts, Labels(truth, *kinds), threshold, goals)
        outcomes = [outcome for _, outcome in sorted(parts, key=lambda part: part[0])]
        return Backtest(
            **vars(by_rows),
            faults=faults,
            parts=outcomes,
            false_pages=sum(false),
            blind_pages=len(false) - sum(false),
        )

    def _periods_met(
        self, group: str, by_file: list[slice], inputs: np.ndarray, places: np.ndarray
    ) -> dict[int, slice]:
        """Each period of a group that its rows meet, and those rows."""
        found: dict[int, slice] = {}
        for at in by_file:
            spans, order = self._spans[int(inputs[at.start])], np.argsort(places[at], kind="stable")
            firsts, stops = (
                np.searchsorted(places[at], spans.starts, sorter=order),
                np.searchsorted(places[at], spans.ends, "right", order),
            )
            for period in np.flatnonzero(
                ((spans.groups == "") | (spans.groups == group) | (not group)) & (firsts < stops)
            ).tolist():
                inside = at.start + order[firsts[period] : stops[period]]
                found[period] = slice(
                    found[period].start if period in found else inside.min(), inside.max() + 1
                )
        return found
