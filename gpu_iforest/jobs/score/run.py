"""Starting a scoring job: its checks, and a second try without the inputs that turn out to be bad."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_iforest.detectors import Model, Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs.fit.run import fit_inputs
from gpu_iforest.jobs.inputs import SILENT, Inputs, Monitor, PathName
from gpu_iforest.jobs.outputs import (
    Task,
    is_device,
    is_folder,
    plan,
    refuse_overwriting,
    require_place,
    spare_name,
)
from gpu_iforest.jobs.schema import schema_of
from gpu_iforest.jobs.score.cluster import Cluster
from gpu_iforest.jobs.score.job import Job
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import require_report
from gpu_iforest.jobs.score.resume import job_key
from gpu_iforest.jobs.score.state.file import locked
from gpu_iforest.jobs.score.state.job import CarryingJob
from gpu_iforest.jobs.score.summary import Summary
from gpu_iforest.tables import STANDARD_STREAM, ReadOptions, Schema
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
        receipts = (options.resume or is_folder(options.output)) and not options.state  # A state has its own.
        key = job_key(model, inputs.options, options) if receipts else None
        loaded = Model.load(model)
        schema = schema_of(loaded, inputs.options)  # refuses options that contradict the model
        job: Callable[[], Job] = partial(Job, loaded, inputs, options, key)
        if options.state:
            inputs.enter_context(locked(options.state))
            job = partial(CarryingJob, loaded, inputs, options, options.state)
        if cluster is not None:
            from gpu_iforest.jobs.score.cluster.job import ClusterJob  # needs Dask

            job = partial(ClusterJob, loaded, inputs, options, key, cluster)
        first = job()
        try:
            return first.run(tasks)
        except InputError:
            if not (faults := _bad_inputs(inputs, options, schema)):
                raise
        return _run_without(faults, lambda tasks: job().run(tasks), tasks, inputs, options, str(model))


def detect_files(
    names: Iterable[PathName],
    settings: Settings,
    options: ScoreOptions,
    reading: ReadOptions | None = None,
    monitor: Monitor = SILENT,
) -> Summary:
    """Fit to files and score the same files, which ranks their rows against one another."""
    if options.state:
        raise InputError("--state needs a model that stays the same: use fit, and then score")
    with Inputs(names, reading, monitor, twice=True, results=options.output) as inputs:

        def run(tasks: list[Task]) -> Summary:
            fitted = fit_inputs(inputs, settings, options.backend, healthy=False)
            for line in fitted.lines()[:2]:
                monitor.say(line)
            return Job(fitted.model, inputs, options).run(tasks, fitted)

        tasks = _checked_tasks(inputs, options, None)
        try:
            return run(tasks)
        except InputError:
            if not (faults := _bad_inputs(inputs, options, None)):
                raise
        return _run_without(faults, run, tasks, inputs, options, None)


def _bad_inputs(inputs: Inputs, options: ScoreOptions, schema: Schema | None) -> dict[str, str]:
    """Those that a failed job can start again without. Rows sent to a pipe can't be taken back."""
    return {} if is_device(options.output) else inputs.faults(schema)


def _run_without(
    faults: dict[str, str],
    run: Callable[[list[Task]], Summary],
    tasks: list[Task],
    inputs: Inputs,
    options: ScoreOptions,
    model: str | None,
) -> Summary:
    """Bad files have spoilt what several share, an output or a fit: start again with the others."""
    output = options.output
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
    outputs = [task.output for task in tasks] + [*filter(None, (options.events, options.sensors))]
    read = [*inputs.paths, options.state] if options.state else inputs.paths
    refuse_overwriting(outputs + ([options.report] if options.report else []), read, model)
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
    for path in filter(None, (options.report, options.state)):
        require_place(path)
    return tasks
