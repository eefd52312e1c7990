"""Scoring files into files."""

import hashlib
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_iforest.detectors import Model, Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.cluster import Cluster
from gpu_iforest.jobs.fitting import Fitted, fit_inputs
from gpu_iforest.jobs.inputs import Inputs, PathName
from gpu_iforest.jobs.ledger import Closed, Ledger
from gpu_iforest.jobs.monitor import SILENT, Monitor
from gpu_iforest.jobs.options import ScoreOptions
from gpu_iforest.jobs.outputs import (
    Task,
    is_device,
    is_folder,
    plan,
    refuse_overwriting,
    require_place,
    spare_name,
)
from gpu_iforest.jobs.reading import schema_of
from gpu_iforest.jobs.reporting import Report, Sketch, require_report
from gpu_iforest.jobs.resume import Outcome, Receipt, job_key
from gpu_iforest.jobs.scorer import Scored, Scorer
from gpu_iforest.jobs.shaping import Results
from gpu_iforest.jobs.summary import Summary
from gpu_iforest.tables import STANDARD_STREAM, Batch, ReadOptions, Schema, Source, open_writer
from gpu_iforest.tables.writers import check_result_name


def score_files(
    model: PathName,
    names: Iterable[PathName],
    options: ScoreOptions,
    reading: ReadOptions | None = None,
    monitor: Monitor = SILENT,
    cluster: Cluster | None = None,
) -> Summary:
    """Score files and folders with a saved model, here or on a `cluster`."""
    with Inputs(names, reading, monitor, twice=bool(options.report), results=options.output) as inputs:
        if cluster is not None:
            cluster.check(inputs.paths, options)
        tasks = _checked_tasks(inputs, options, str(model))
        key = None
        if options.resume or is_folder(options.output):
            with Path(model).open("rb") as file:
                key = job_key(hashlib.file_digest(file, "sha256").digest(), inputs.options, options)
        loaded = Model.load(model)
        schema = schema_of(loaded, inputs.options)  # refuses options that contradict the model

        def run(tasks: list[Task]) -> Summary:
            if cluster is None:
                return Job(loaded, inputs, options, key).run(tasks)
            from gpu_iforest.jobs.cluster.job import ClusterJob

            return ClusterJob(loaded, inputs, options, key, cluster).run(tasks)

        return _despite_bad_files(run, tasks, inputs, options, schema, str(model))


def detect_files(
    names: Iterable[PathName],
    settings: Settings,
    options: ScoreOptions,
    reading: ReadOptions | None = None,
    monitor: Monitor = SILENT,
) -> Summary:
    """Fit to files and score the same files, which ranks their rows against one another."""
    with Inputs(names, reading, monitor, twice=True, results=options.output) as inputs:

        def run(tasks: list[Task]) -> Summary:
            fitted = fit_inputs(inputs, settings, options.backend, healthy=False)
            for line in fitted.lines()[:2]:
                monitor.say(line)
            return Job(fitted.model, inputs, options).run(tasks, fitted)

        return _despite_bad_files(run, _checked_tasks(inputs, options, None), inputs, options)


def _despite_bad_files(
    run: Callable[[list[Task]], Summary],
    tasks: list[Task],
    inputs: Inputs,
    options: ScoreOptions,
    schema: Schema | None = None,
    model: str | None = None,
) -> Summary:
    """If a bad file spoils what several share, an output or a fit, start again with the others."""
    output = options.output
    try:
        return run(tasks)
    except InputError:
        faults = {} if is_device(output) else inputs.faults(schema)  # What was sent can't be taken back.
        if not faults:
            raise
    for fault in faults.values():
        inputs.monitor.failed(fault)
    spare = spare_name(output)
    _checked_tasks(inputs, replace(options, output=spare), model)
    outputs = {path: task.output for task in tasks for path in task.inputs}
    inputs.left_out = list(faults)
    inputs.start([path for path in inputs.paths if path not in faults])
    summary = run(plan(inputs.paths, spare))
    for path, fault in faults.items():
        summary.fail(path, outputs[path], fault)
    if spare != output:
        warnings.warn(f"the earlier {output} is kept; the good inputs' rows are in {spare}", DataWarning, 3)
    return summary


def _checked_tasks(inputs: Inputs, options: ScoreOptions, model: str | None) -> list[Task]:
    tasks = plan(inputs.paths, options.output)
    outputs = [task.output for task in tasks] + ([options.events] if options.events else [])
    refuse_overwriting(outputs + ([options.report] if options.report else []), inputs.paths, model)
    if options.report is not None:
        require_report(options.report)
    if options.resume and options.output == STANDARD_STREAM:
        raise InputError("--resume needs a file or a folder as the output; give -o")
    if is_folder(options.output):
        for folder in {Path(task.output).parent for task in tasks}:
            folder.mkdir(parents=True, exist_ok=True)
    for output in outputs:
        require_place(output)
        check_result_name(output)
    if options.report:
        require_place(options.report)
    return tasks


def score_source(
    scorer: Scorer,
    source: Source,
    batches: Iterable[Batch],
    options: ScoreOptions,
    sinks: Sequence[Callable[[Scored], None]],
) -> None:
    """Score an open input's batches and hand each to the `sinks`.

    The reader works ahead and the writer behind, in threads of their own.
    """
    if not isinstance(options.gap(), int) and not source.time_columns:
        raise InputError(
            f"{source.name}: --merge-gap {options.merge_gap} needs times; name their column with --time"
        )
    for scored in scorer.stream(batches):
        for sink in sinks:
            sink(scored)
        del scored  # A fleet's batch is large, and the next is made before this name is rebound.


class Job:
    """Runs tasks one after another. With a `key` from `job_key`, each leaves a receipt."""

    def __init__(self, model: Model, inputs: Inputs, options: ScoreOptions, key: str | None = None) -> None:
        self.inputs, self.options, self._key = inputs, options, key
        self.schema = schema_of(model)
        self.scorer = Scorer(model, options.backend, options.threshold)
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
                for path, tally in zip(task.inputs, outcome.tallies, strict=True):
                    summary.add(path, task.output, status, tally)
                if self.options.events and outcome.events is not None:
                    place = partial(self._place_of, self.options.events, summary)
                    events = events or stack.enter_context(open_writer(self.options.events, instead=place))
                    events.write(outcome.events)
        summary.finish(time.perf_counter() - started)
        summary.fitted = fitted
        if self.report and self.options.report:
            from gpu_iforest.jobs.page import write_page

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
            sketch = Sketch(len(self.scorer.detectors))
            sinks = [results.add, sketch.add] if self.report else [results.add]
            ledger = Ledger(self.scorer, self.options)
            with closing(self.inputs.batches("Scoring", path, source, self.options.keep_features)) as batches:
                score_source(self.scorer, source, batches, self.options, [*sinks, ledger.add])
        tally, events = ledger.close(source.name)
        if self.report and events is not None:
            self.report.add(path, sketch, events)
        return tally, events
