"""A scoring job: its checks, its rows from inputs to outputs, and what it then has to tell."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.atomic import replacing
from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.health.events import published
from gpu_iforest.health.watch import Observation
from gpu_iforest.options import Cluster, ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs, is_stream
from gpu_iforest.pipeline.lead_in import go_on_from, lead_in
from gpu_iforest.pipeline.pace import NO_TIME
from gpu_iforest.pipeline.readings import Part
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import open_writer
from gpu_iforest.tasks import paths
from gpu_iforest.tasks.fit.fitted import Fitted
from gpu_iforest.tasks.periods import planned_times
from gpu_iforest.tasks.score.receipts import Receipt, file_stamp, job_key
from gpu_iforest.tasks.score.results import Outputs, result_tables, verdicts
from gpu_iforest.tasks.score.summary import Summary
from gpu_iforest.tasks.score.watching import check_outputs, watch_for

Opener = Callable[[str], AbstractContextManager[Any]]
Step = tuple[Iterable[tuple[int, pa.Table, bool]], Observation]
"""A block's `result_tables`, and what it says."""


@dataclass
class Job:
    """What a run is to do. With `keep`, the rows go to the writer that it opens, and not to `options.output`.

    `model_file` is where the model was loaded from. `detailed` is as for `watch_for`.
    """

    model: Model
    inputs: Inputs
    options: ScoreOptions
    model_file: str | None = None
    cluster: Cluster | None = None
    fitted: Fitted | None = None
    keep: Opener | None = None
    detailed: bool = False
    state: Any = field(default=None, init=False)

    def run(self) -> "Run":
        """A bad input is reported, and the job goes on with the others, from the start if it must."""
        inputs, options = self.inputs, self.options
        with ExitStack() as stack:
            if self.cluster:
                from gpu_iforest.tasks.score.cluster.client import check_cluster

                check_cluster(self.cluster, inputs, options)
            if options.state:
                from gpu_iforest.tasks.score.state import State

                paths.require_place(options.state)
                self.state = stack.enter_context(State(options.state))
                self.state.pass_over_known(inputs)
            places = check_outputs(inputs, options, self.model_file, bool(self.keep))
            inputs.survey()
            try:
                return Run(self, places)
            except InputError:
                if (paths.is_device(options.output) and not self.keep) or not inputs.drop_bad():
                    raise
            return Run(self, places)


class Run:
    """One try at a job, which is done once this is made."""

    def __init__(self, job: Job, places: dict[str, str]) -> None:
        started, inputs, options, state = time.perf_counter(), job.inputs, job.options, job.state
        self.job, self.inputs, self.options, self.names = job, inputs, options, list(inputs.names)
        if inputs.faults and not (self.names or state):
            *others, last = inputs.faults.values()
            for fault in others:
                inputs.progress.failed(fault)
            raise InputError(last)
        self.scorer = Scorer(
            job.model, inputs.options, "auto" if job.cluster else options.backend, options.threshold
        )
        self.watch = watch_for(self.scorer, inputs.options, options, job.detailed)
        self.watch.begin(self.names)
        if state:
            state.restore(self.watch, inputs)
        self._past = {kind: dict(tails) for kind, tails in self.scorer.preparer.past.items()}
        self.shared = not paths.is_folder(options.output)
        if self.shared and not job.keep:
            places = dict.fromkeys(places, self._spare(options.output))
        self.places = {number: places[name] for number, name in enumerate(self.names)}
        self._receipts = self._receipts_for()
        self.skipped = {
            number for number, receipt in self._receipts.items() if options.resume and receipt.is_current
        }
        self._score_all()
        waited = state.waited_until(self.watch) if state else NO_TIME
        self._idle = bool(state) and not self.watch.tally.by_input["rows"].total()
        expects = not (inputs.faults or (state and state.has_seen) or (self._idle and state.has_clock))
        self.watch.finish(planned_times(inputs, self.scorer.groups), waited, bool(state), expects)
        for fault in inputs.faults.values():
            inputs.progress.failed(fault)
        self.summary = Summary(self, places, time.perf_counter() - started)
        self._write_the_rest()
        if state:
            state.commit(self.watch, inputs, self.summary)

    def _receipts_for(self) -> dict[int, Receipt]:
        """By input. An output depends on the input before its own too, which is its first rows' past."""
        job, options, names = self.job, self.options, self.names
        if not job.model_file or job.state or job.keep or (self.shared and not options.resume):
            return {}
        if (
            any(name in self.inputs.frames or is_stream(name) for name in names)
            or paths.is_device(options.output)
            or not names
        ):
            return {}
        key, stamps = (
            [job_key(job.model_file, self.inputs.options, options), self.watch.shape],
            list(map(file_stamp, names)),
        )
        if self.shared:
            return dict.fromkeys(self.places, Receipt(self.places[0], 0, [*key, *stamps]))
        starts = [self.inputs.starts.get(name, 0) for name in names]
        before = [stamps[at - 1] if at and starts[at - 1] < starts[at] else None for at in range(len(names))]
        return {at: Receipt(self.places[at], at, [*key, before[at], stamps[at]]) for at in self.places}

    def _score_all(self) -> None:
        job, options, state = self.job, self.options, self.job.state
        due = [number for number in self.places if number not in self.skipped]
        if self.shared and (job.keep or not state):  # One output has its inputs in the order given.
            given = {name: place for place, name in enumerate(self.inputs.given)}
            due.sort(key=lambda number: given[self.names[number]])
        with Outputs(
            self.places, due, job.keep or self.writer, options.top, bool(job.keep) or not state
        ) as self.outputs:
            with closing(self._steps(due)) as steps:
                for tables, seen in steps:
                    for number, table, turned in tables:
                        if len(table) or not state or number in seen.inputs():
                            self.outputs.add(number, table, turned)
                    self._take(seen)
            self.outputs.reach(np.inf)
        wanted = (
            [options.output]
            if self.shared and not due and not self.skipped
            else [self.places[number] for number in due]
        )
        for place in dict.fromkeys(wanted).keys() - self.outputs.written:  # those of inputs without a row
            if job.keep or not state or (self.shared and not Path(place).is_file()):
                with (job.keep or self.writer)(place) as writer:
                    writer.write(pa.table(verdicts(np.empty(0), np.empty(0, bool))))
        self._save_receipts(np.inf)

    def _steps(self, due: list[int]) -> Generator[Step, None, None]:
        """Score the inputs that are due. Those that are skipped are taken from their receipts meanwhile."""
        parts = [Part(*pair) for pair in enumerate(self.names)]
        with ExitStack() as stack:
            score = self._score_here
            if self.job.cluster and due:
                from gpu_iforest.tasks.score.cluster.pieces import Workers

                score = stack.enter_context(Workers(self, parts)).score
            behind: list[Part] = []
            for skipped, some in groupby(parts, lambda part: part.number in self.skipped):
                if not skipped:
                    yield from score(list(some), behind)
                    continue
                behind = list(some)
                for receipt in dict.fromkeys(self._receipts.pop(part.number) for part in behind):
                    for seen in receipt.observations():
                        self.watch.update(seen, new=False)

    def _score_here(self, parts: list[Part], behind: list[Part]) -> Iterator[Step]:
        scorer, state = self.scorer, self.job.state
        go_on_from(scorer, lead_in(scorer, self.inputs, behind))
        series = scorer.series(self.inputs, carried=bool(state), new=state and state.seen.new_rows)
        waiting: deque[Future[Step]] = deque()
        with ThreadPoolExecutor(1) as observer:  # It looks at each block while the next is read and scored.
            for block in scorer.through(self.inputs, series, parts):
                waiting.append(observer.submit(self._step, block))
                del block  # A fleet's block is large, so it is freed as soon as it has been looked at.
                if len(waiting) > 1:
                    yield waiting.popleft().result()
            yield from (step.result() for step in waiting)

    def _step(self, block: Scored) -> Step:
        tables = result_tables(self.scorer, block, self.options, bool(self.job.keep))
        return list(tables), self.watch.observe(block)

    def _take(self, seen: Observation) -> None:
        self.watch.update(seen)
        numbers = seen.inputs() if self._receipts else []
        for number in numbers[:1] if self.shared else numbers:
            self._receipts[number].seen.append(seen.of_inputs(number, numbers[-1] if self.shared else number))
        if numbers and not self.shared:
            self.outputs.reach(numbers[-1])
            self._save_receipts(numbers[-1])

    def _save_receipts(self, before: float) -> None:
        done = [number for number in self._receipts if number < before and number not in self.skipped]
        for receipt, place in {self._receipts.pop(number): self.places[number] for number in done}.items():
            if Path(place).is_file():
                receipt.save()

    def writer(self, place: str) -> AbstractContextManager[Any]:
        """With a state, a file takes its name only once the state has been saved."""
        inputs, state = self.inputs.paths if self.shared else (), self.job.state
        return open_writer(
            place, inputs, state.staging(place) if state and not paths.is_device(place) else None
        )

    def _write_the_rest(self) -> None:
        options, watch, idle = self.options, self.watch, self._idle
        tables: dict[str, Callable[[], Iterable[pa.Table]]] = {
            "events": lambda: map(published, watch.events.tables()),
            "sensors": lambda: [watch.tally.sensors(watch.events.led)],
            "incidents": lambda: [watch.wording.table(watch.incidents.listed())],
        }
        for name, made in tables.items():
            # Without a new row, only the incidents can have changed.
            if (place := getattr(options, name)) and not (
                idle and name != "incidents" and Path(place).is_file()
            ):
                with self.writer(self._spare(place)) as writer:
                    for table in made():
                        writer.write(table)
        if (page := options.report) and not (idle and Path(page).is_file() and not self.summary.new_findings):
            from gpu_iforest.tasks.score.report import report_page

            text = report_page(self, self.summary)
            with replacing(self._spare(page) if self.shared else page) as draft:
                draft.write_text(text, "utf-8", "backslashreplace")

    def _spare(self, output: str) -> str:
        """Where an output goes. Without a state, one that lacks bad inputs never replaces an earlier one."""
        if self.job.state or not self.inputs.faults:
            return output
        if (spare := paths.spare_name(output)) != output:
            paths.refuse_overwriting([spare], self.inputs.paths)
            warnings.warn(f"the earlier {output} is kept; that of the good inputs is {spare}", DataWarning, 2)
        return spare

    def replay(self, wanted: Callable[[int, int], bool]) -> Iterator[tuple[Scored, int]]:
        """Score again the blocks whose span of time is `wanted`, each with what to add to its times."""
        scorer = Scorer(
            self.scorer.model, self.inputs.options, "auto" if self.job.cluster else self.options.backend
        )
        scorer.preparer.past.update({kind: dict(tails) for kind, tails in self._past.items()})
        scorer.choose_backend(int(self.watch.tally.total["rows"].sum()))
        for readings in scorer.series(self.inputs, "Drawing", carried=bool(self.job.state)).blocks():
            times = readings.ticks[readings.ticks != NO_TIME]
            if len(times) and not wanted(int(times.min()), int(times.max())):
                scorer.preparer.prepare(readings)
            elif len(readings):
                yield scorer.score(readings), self.watch.offsets.get(int(readings.inputs[0]), 0)
