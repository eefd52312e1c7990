"""A scoring job on this machine: its tasks in turn, then its summary, events and report."""

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.fit.run import Fitted
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.outputs import (
    Task,
    refuse_overwriting,
    spare_name,
)
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import InputTimeline, Report
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.jobs.score.resume import Outcome, Receipt
from gpu_iforest.jobs.score.stages import Closed, InputHealth, score_input
from gpu_iforest.jobs.score.summary import Summary
from gpu_iforest.tables import open_writer


class Job:
    """Runs tasks one after another. With a `key` from `job_key`, each leaves a receipt."""

    def __init__(self, model: Model, inputs: Inputs, options: ScoreOptions, key: str | None = None) -> None:
        self.inputs, self.options, self._key = inputs, options, key
        self.schema = schema_of(model)
        self.scorer = BatchScorer(model, options.backend, options.threshold)
        self._receipts: dict[Task, tuple[Receipt | None, Outcome | None]] = {}
        self.report = Report(self.scorer, self.schema) if options.report else None

    def run(self, tasks: Sequence[Task], fitted: Fitted | None = None) -> Summary:
        """A bad input fails its own task. An output that can't be written ends the job."""
        started = time.perf_counter()
        reading = self.inputs.options
        summary = Summary.start(self.scorer, len(self.inputs.paths), bool(reading.since or reading.until))
        summary.passed_over = self.inputs.passed_over
        with ExitStack() as stack:
            events = None
            for task in tasks:
                try:
                    outcome, status = self._outcome(task)
                except InputError as error:
                    if len(tasks) == 1:
                        raise
                    self.inputs.monitor.failed(str(error))
                    summary.fail(task.inputs[0], task.output, str(error))
                    continue
                for path, counts in zip(task.inputs, outcome.counts, strict=True):
                    summary.add(path, task.output, status, counts)
                if self.options.events and outcome.events is not None:
                    place = partial(self._place_of, self.options.events, summary)
                    events = events or stack.enter_context(open_writer(self.options.events, instead=place))
                    events.write(outcome.events)
        summary.finish(time.perf_counter() - started)
        summary.fitted = fitted
        if self.report and self.options.report:
            from gpu_iforest.report.page import write_page

            self.report.revisit(self.inputs)
            # A page names the tasks that failed, but not the inputs that were left out beforehand.
            place = self._place_of(self.options.report, summary) if self.inputs.left_out else None
            write_page(place or self.options.report, self.report, summary)
        return summary

    def _place_of(self, output: str, summary: Summary) -> str:
        """Where the events or the report go. If they lack an input, an earlier file is kept."""
        spare = spare_name(output) if self.inputs.left_out or summary.with_status("failed") else output
        if spare != output:
            refuse_overwriting([spare], self.inputs.paths + self.inputs.left_out)
            warnings.warn(f"the earlier {output} is kept; that of the good inputs is {spare}", DataWarning, 2)
        return spare

    def earlier(self, task: Task) -> Outcome | None:
        """What lets --resume skip a task. Ask before any of its inputs is read."""
        if task not in self._receipts:
            receipt = Receipt(task, self._key) if self._key else None
            self._receipts[task] = receipt, receipt.load() if receipt and self.options.resume else None
        return self._receipts[task][1]

    def _outcome(self, task: Task) -> tuple[Outcome, str]:
        earlier, (receipt, _) = self.earlier(task), self._receipts.pop(task)
        if earlier:
            return earlier, "skipped"
        outcome = self.perform(task)
        if receipt:
            receipt.save(outcome)
        return outcome, "scored"

    def perform(self, task: Task) -> Outcome:
        """Score a task's inputs into its output."""
        with open_writer(task.output, task.inputs) as writer:
            results = Results(writer, self.options, self.scorer)
            closed = [self._score(path, results) for path in task.inputs]
            results.finish()
        return Outcome.of(closed)

    def _score(self, path: str, results: Results) -> Closed:
        with self.inputs.open(path, self.schema) as source:
            self.scorer.settle(self.inputs.estimated_rows(path, source))
            timeline = InputTimeline(len(self.scorer.detectors))
            sinks = [results.add, timeline.add] if self.report else [results.add]
            health = InputHealth(self.scorer, self.options)
            with closing(self.inputs.batches("Scoring", path, source, self.options.keep_features)) as batches:
                score_input(self.scorer, source, batches, self.options, [*sinks, health.add])
        counts, events = health.close(source.name)
        if self.report and events is not None:
            self.report.add(path, timeline, events)
        return counts, events
