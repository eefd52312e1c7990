"""Judging a model against known faults: by rows, by events and by pages. This needs scikit-learn."""

import warnings
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.health.charts import LONG
from gpu_iforest.health.faults import Fault, Outcomes, Track, event_lines, totals
from gpu_iforest.health.incidents import ANOMALY
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pipeline.inputs import SILENT, Inputs, PathName, Progress
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.metrics import Evaluation, Goals, measure
from gpu_iforest.tables import Batch
from gpu_iforest.tables.columns.labels import LabelReader, Labels
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.periods import Periods, Spans
from gpu_iforest.tasks.last import opened
from gpu_iforest.tasks.score.steps import watch_for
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
    with opened(names, reading, scorer.schema, progress) as inputs:
        judge = Judge(scorer, inputs, options, Periods.read(faults) if faults else column.read)
    return judge.verdict((["in a fault"], ["the others"]) if faults else column.finish(), goals)


_Rows = namedtuple("_Rows", "groups inputs rows places truth times breaks scores alerts")
"""An array of each, as in `Readings` and `Track`. `places` are the rows' `Spans.positions`."""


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
        self._watch = watch_for(scorer, inputs.options, options)
        self._watch.begin(inputs.names)
        self._blocks: list[_Rows] = []
        for block in scorer.through(inputs, series := scorer.series(inputs)):
            self._watch.update(self._watch.observe(block))
            self._add(block)
        if not self._blocks:
            raise InputError("there is no row to judge the model on")
        self._watch.finish(series.planned_times())

    def _add(self, block: Scored) -> None:
        readings, known, watch = block.readings, self._known, self._watch
        places = rows = readings.gathered(lambda batch: batch.rows)
        if isinstance(known, Periods):
            for number, batch in readings.batches:
                self._spans[number] = self._spans.get(number) or known.of(batch.source)
            truth = np.concatenate([self._spans[at].holds(batch) for at, batch in readings.batches])
            places = np.concatenate([self._spans[at].positions(batch) for at, batch in readings.batches])
        else:
            truth = readings.gathered(known)
        times = block.times + watch.offsets.get(readings.batches[0][0], 0)
        breaks = np.zeros(len(times), bool)
        breaks[watch.events.breaks(block)] = True
        found = map(block.in_order, (times, breaks, block.scores, block.alerts), (0, False, np.nan, False))
        self._blocks.append(
            _Rows(readings.groups, readings.inputs, rows, places, truth.astype(float), *found)
        )

    def verdict(self, kinds: tuple[list[str], list[str]], goals: Goals) -> Backtest:
        """`kinds` are the labels of anomalies and of normal rows."""
        known, scorer = self._known, self._scorer
        every = _Rows(*map(np.concatenate, zip(*self._blocks, strict=True)))
        runs, pages = Runs.of(every.groups), self._watch.wording.together(self._watch.incidents.pages)
        grouped, parts, explained = [*map(runs.gathered, every)], [], set()
        met: dict[int, list[tuple[Track, slice]]] = defaultdict(list)
        for group, span in runs.slices():
            own = _Rows(*(each[span] for each in grouped))
            track = self._track(group, own, [each for page in pages for each in page])
            files = {int(number): at for number, at in Runs.of(own.inputs).slices()}
            if isinstance(known, Periods):
                spans = self._periods_met(track.group, files, own.places)
            else:
                spans = {len(met) + number: at for number, at in enumerate(track.labelled_faults())}
            for fault, at in spans.items():
                met[fault].append((track, at))
                explained |= {(track.group, time) for time in track.pages_in(at).tolist()}
            parts += [(number, Outcomes.of(track, at, [*spans.values()])) for number, at in files.items()]
        if self._spans:
            next(iter(self._spans.values())).check_groups(list(scorer.model.detectors))
        if isinstance(known, Periods) and not met:
            raise InputError(f"no row of the inputs lies in a period of {known.name}")
        if isinstance(known, Periods) and (unmet := len(known) - len(met)):
            warnings.warn(f"left out: {counted(unmet, 'fault')} of {known.name} with no row", DataWarning, 3)
        false = [page for page in pages if not explained & {(one.incident.group, one.time) for one in page}]
        false_pages = sum(page[0].incident.kind == ANOMALY for page in false)
        alike = not scorer.model.by or self._options.threshold is not None
        threshold = float(scorer.thresholds[0]) if alike else None
        return Backtest(
            **vars(measure(every.scores, every.alerts, Labels(every.truth, *kinds), threshold, goals)),
            faults=[Fault.of(met[fault]) for fault in sorted(met)],
            parts=[outcome for _, outcome in sorted(parts, key=lambda part: part[0])],
            false_pages=false_pages,
            blind_pages=len(false) - false_pages,
        )

    def _track(self, group: int, own: _Rows, pages: list[Any]) -> Track:
        watch, name = self._watch, list(self._scorer.model.detectors)[group]
        return Track(
            name,
            bool(watch.clock and watch.clock.dated),
            np.sort([each.time for each in pages if each.incident.group == name]),
            LONG * int(self._scorer.paces.step[group]),
            np.array(watch.files if watch.files[1:] else [None], object)[own.inputs],
            own.rows,
            own.times,
            own.breaks,
            ~np.isnan(own.scores),
            own.alerts,
            own.truth,
            watch.events.numbered(own.alerts, own.times, own.breaks),
        )

    def _periods_met(self, group: str, files: dict[int, slice], places: np.ndarray) -> dict[int, slice]:
        """Each period of a group that its rows meet, and those rows."""
        found: dict[int, slice] = {}
        for number, at in files.items():
            for period, inside in self._spans[number].met(group, places[at]):
                first = found[period].start if period in found else at.start + inside.min()
                found[period] = slice(first, at.start + inside.max() + 1)
        return found
