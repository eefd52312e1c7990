"""A scoring job on this machine: its tasks in turn, then its summary, events and report."""

import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

import pyarrow as pa

from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.fit.run import Fitted
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.sensors import sensor_table
from gpu_iforest.jobs.inputs import Inputs, is_stream
from gpu_iforest.jobs.outputs import (
    Task,
    refuse_overwriting,
    spare_name,
)
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import InputTimeline, Report
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.jobs.score.resume import Outcome, Receipt
from gpu_iforest.jobs.score.stages import InputHealth, require_times, score_input
from gpu_iforest.jobs.score.summary import Summary
from gpu_iforest.tables import Batch, open_writer


class _SparedError(Exception):
    """Leaves a writer's block, so that the earlier file stays."""


class Job:
    """Runs tasks one after another. With a `key` from `job_key`, each leaves a receipt."""

    def __init__(self, model: Model, inputs: Inputs, options: ScoreOptions, key: str | None = None) -> None:
        self.inputs, self.options, self._key = inputs, options, key
        self.scorer = BatchScorer(model, options.backend, options.threshold)
        self.report = Report(self.scorer) if options.report else None
        self._receipts: dict[Task, Receipt] = {}

    def run(self, tasks: Sequence[Task], fitted: Fitted | None = None) -> Summary:
        """A bad input fails its own task. An output that can't be written ends the job."""
        started, summary = time.perf_counter(), Summary(self.scorer, self.inputs, fitted)
        with ExitStack() as stack:
            events = None
            for task in tasks:
                try:
                    earlier = self.earlier(task)
                    outcome = earlier or self.score_task(task)
                except InputError as error:
                    if len(tasks) == 1:
                        raise
                    self.inputs.monitor.failed(str(error))
                    summary.fail(task.inputs[0], task.output, str(error))
                    continue
                if (receipt := self._receipts.pop(task, None)) and not earlier:
                    receipt.save(outcome)
                for path, counts in zip(task.inputs, outcome.counts, strict=True):
                    summary.add(path, task.output, "skipped" if earlier else "scored", counts)
                if (
                    self.options.events
                    and outcome.events
                    and not self.spares(self.options.events, outcome.counts)
                ):
                    place = partial(self._place_of, self.options.events, summary)
                    events = events or stack.enter_context(open_writer(self.options.events, instead=place))
                    for table in outcome.events:
                        events.write(table)
        self.conclude(summary, time.perf_counter() - started)
        sensors, good = self.options.sensors, len(summary.with_status("failed")) < len(summary.files)
        if sensors and good and not self.spares(sensors, [summary.total]):
            with open_writer(self._place_of(sensors, summary)) as writer:
                writer.write(sensor_table(summary.total, self.scorer))
        if self.report and (page := self.options.report) and not self.spares(page, [summary.total]):
            self.report.read_excerpts(self.inputs)
            # A page names the tasks that failed, but not the inputs that were left out beforehand.
            self.report.write(self._place_of(page, summary) if self.inputs.left_out else page, summary)
        return summary

    def score_task(self, task: Task) -> Outcome:
        """Score a task's inputs into its output."""
        inputs, options, scorer, outcome = self.inputs, self.options, self.scorer, Outcome()
        with suppress(_SparedError), open_writer(task.output, task.inputs) as writer:
            results = Results(writer, options, scorer)
            for path in task.inputs:
                timeline = InputTimeline(len(scorer.detectors)) if self.report else None
                with inputs.read("Scoring", path, scorer.schema, options.keep_features) as (source, batches):
                    require_times(source, options)
                    scorer.choose_backend(inputs.estimated_rows(path, source))
                    events = outcome.add(*self.score_rows(path, batches, results, timeline))
                if self.report and timeline:
                    self.report.add(path, timeline, chain(events, self.open_events(path)))
            results.finish()
            if self.spares(task.output, outcome.counts):
                raise _SparedError
        return outcome

    def score_rows(
        self, path: str, batches: Iterable[Batch], results: Results, timeline: InputTimeline | None
    ) -> tuple[Counts, Iterator[pa.Table]]:
        """Score one input, which has no past."""
        health = InputHealth(self.scorer, self.options)
        score_input(batches, self.scorer, results, health, timeline)
        return health.finish()

    def open_events(self, path: str) -> list[pa.Table]:
        """The events that are left open after an input, for a later run."""
        return []

    def spares(self, output: str, counts: Sequence[Counts]) -> bool:
        """Whether an earlier output stays, since its inputs had only rows that were seen before."""
        old = any(each.is_old for each in counts) and not any(each.rows for each in counts)
        return old and not is_stream(output)

    def conclude(self, summary: Summary, seconds: float) -> None:
        summary.finish(seconds)

    def earlier(self, task: Task) -> Outcome | None:
        """What lets --resume skip a task. Ask before any of its inputs is read."""
        if self._key is None:
            return None
        if task not in self._receipts:
            self._receipts[task] = Receipt(task, self._key)
        return self._receipts[task].earlier if self.options.resume else None

    def _place_of(self, output: str, summary: Summary) -> str:
        """Where the events, the sensors or the report go. If they lack an input, an earlier file is kept."""
        spare = spare_name(output) if self.inputs.left_out or summary.with_status("failed") else output
        if spare != output:
            refuse_overwriting([spare], self.inputs.paths + self.inputs.left_out)
            warnings.warn(f"the earlier {output} is kept; that of the good inputs is {spare}", DataWarning, 2)
        return spare
