"""A scoring job: its checks, its rows from inputs to outputs, and what it then has to tell."""

import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from gpu_iforest import extras
from gpu_iforest.atomic import replacing
from gpu_iforest.detectors import Model
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.health.events import published
from gpu_iforest.health.watch import Watch
from gpu_iforest.options import Cluster, ScoreOptions
from gpu_iforest.pieces import Spool
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.lead_in import LeadIn, chained, go_on_from, lead_in
from gpu_iforest.pipeline.readings import Part
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import open_writer
from gpu_iforest.tables.reader import warn
from gpu_iforest.tasks import paths
from gpu_iforest.tasks.score.receipts import Receipts
from gpu_iforest.tasks.score.result import Summary
from gpu_iforest.tasks.score.steps import Outputs, Step, steps, verdicts, watch_for
from gpu_iforest.ticks import NO_TIME

if TYPE_CHECKING:
    from gpu_iforest.tasks.fit.training import Fitted
    from gpu_iforest.tasks.score.state import State


@dataclass
class Job:
    """With `keeps_rows`, the rows go to `kept`, and not to `options.output`.

    `model_file` is where the model was loaded from, and `fitted` what `detect` did to make it.
    `detailed` is as for `watch_for`. `run` sets the other fields.
    """

    model: Model
    inputs: Inputs
    options: ScoreOptions
    model_file: str | None = None
    cluster: Cluster | None = None
    fitted: "Fitted | None" = None
    keeps_rows: bool = False
    detailed: bool = False
    state: "State | None" = field(init=False, default=None)
    shared: bool = field(init=False)  # whether all the inputs have one output
    planned: dict[str, str] = field(init=False)  # each input's output, by its name
    places: dict[int, str] = field(init=False)  # the same, by its number
    skipped: set[int] = field(init=False)  # the inputs that --resume found done
    scorer: Scorer = field(init=False)
    watch: Watch = field(init=False)
    outputs: Outputs = field(init=False)
    kept: Spool | list[pa.Table] = field(init=False)
    summary: Summary = field(init=False)

    def run(self) -> Self:
        """A bad input is reported, and the job goes on with the others, from the start if it must."""
        inputs, options = self.inputs, self.options
        inputs.limits = options.limit or self.model.limits
        self.shared = not paths.is_folder(options.output)
        with ExitStack() as stack:
            if self.cluster:
                extras.require("distributed", "dask")
                from gpu_iforest.tasks.score.cluster import check_cluster

                check_cluster(self.cluster, inputs, options)
            if options.state:
                from gpu_iforest.tasks.score.state import State

                paths.require_place(options.state)
                self.state = stack.enter_context(State(options.state))
                self.state.pass_over_known(inputs)
            self.planned = paths.checked_outputs(inputs, options, self.model_file, self.keeps_rows)
            inputs.survey()
            try:
                return self._attempt()
            except InputError:
                if (paths.is_device(options.output) and not self.keeps_rows) or not inputs.drop_bad():
                    raise
            return self._attempt()

    def _attempt(self) -> Self:
        started, inputs, state = time.perf_counter(), self.inputs, self.state
        if inputs.faults and not (inputs.names or state):
            *others, last = inputs.faults.values()
            for fault in others:
                inputs.progress.failed(fault)
            raise InputError(last)
        self.scorer = self._scorer()
        self.watch = watch = watch_for(self.scorer, inputs.options, self.options, self.detailed)
        watch.begin(list(inputs.names))
        if state:
            state.restore(watch, inputs)
        self._past = {kind: dict(tails) for kind, tails in self.scorer.preparer.past.items()}
        self._write_rows()
        idle = bool(state) and not watch.tally.by_input["rows"].total()
        expects = not (inputs.faults or (state and (state.has_seen or (idle and state.has_clock))))
        waited = state.waited_until(watch) if state else NO_TIME
        watch.finish(self.scorer.series(inputs).planned_times(), waited, bool(state), expects)
        for fault in inputs.faults.values():
            inputs.progress.failed(fault)
        self.summary = Summary(self, time.perf_counter() - started)
        if inputs.doubt and self.summary.findings:  # They may have the wrong dates.
            warn(inputs.doubt)
        self._write_the_rest(idle)
        if state:
            state.commit(watch, inputs, self.summary)
        return self

    def _scorer(self) -> Scorer:
        backend = "auto" if self.cluster else self.options.backend
        return Scorer(self.model, self.inputs.options, backend, self.options.threshold)

    def _write_rows(self) -> None:
        inputs, output, state = self.inputs, self.options.output, self.state
        if self.shared:
            self.planned = dict.fromkeys(self.planned, self._spare(output))
        self.places = {number: self.planned[name] for number, name in enumerate(inputs.names)}
        self.kept = Spool() if inputs.paths else []
        receipts = Receipts(self) if self._resumable() else None
        self.skipped = receipts.current() if receipts and self.options.resume else set()
        due = [number for number in self.places if number not in self.skipped]
        as_given = self.keeps_rows or not state  # Otherwise, nights give the rows of one long file.
        if self.shared and as_given:
            given = {name: place for place, name in enumerate(inputs.given)}
            due.sort(key=lambda number: given[inputs.names[number]])
        self.outputs = Outputs(self.places, due, self._row_writer, self.options.top, as_given)
        with self.outputs, closing(self._steps(receipts)) as scored:
            for tables, seen in scored:
                for rows in tables:
                    if len(rows.table) or not state or rows.number in seen.inputs():
                        self.outputs.add(rows)
                self.watch.update(seen)
                self.outputs.reach(max(seen.inputs(), default=0))
                if receipts:
                    receipts.add(seen)
                    receipts.save(self.outputs.finished)
            self.outputs.reach(np.inf)
        # An output without a row is written too. With a state, only a shared one that is not there yet.
        wanted = {self.places[number] for number in due if not state}
        wanted |= {output} if state and self.shared and not Path(output).is_file() else set()
        for place in wanted - self.outputs.finished:
            with self._row_writer(place) as writer:
                writer.write(pa.table(verdicts(np.empty(0), np.empty(0, bool))))
        if receipts:
            receipts.save(wanted)

    def _resumable(self) -> bool:
        """Whether the job leaves receipts. It must go from files to a folder or, with --resume, to a file."""
        inputs, options = self.inputs, self.options
        piped = paths.is_device(options.output) or any(map(inputs.is_stream, inputs.names))
        files = not (self.fitted or inputs.frames or piped or self.state)
        return files and (options.resume or not self.shared)

    def _steps(self, receipts: Receipts | None) -> Generator[Step, None, None]:
        """Score the inputs that are due. Those that are skipped are taken from their receipts meanwhile."""
        parts, behind = [Part(*pair) for pair in enumerate(self.inputs.names)], list[Part]()
        with ExitStack() as stack:
            score = self._score_here
            self._lead_in: LeadIn | None = None
            if self.cluster and len(self.skipped) < len(parts):
                from gpu_iforest.tasks.score.cluster import Workers

                score = stack.enter_context(Workers(self)).submit(parts)
            for skipped, some in groupby(parts, lambda part: part.number in self.skipped):
                if receipts and skipped:
                    numbers = [part.number for part in some]
                    behind = parts[behind[-1].number + 1 if behind else 0 : numbers[-1] + 1]
                    for seen in receipts.observations(self.places[number] for number in numbers):
                        self.watch.update(seen, new=False)
                else:
                    yield from score(list(some), behind)

    def _score_here(self, parts: list[Part], behind: list[Part]) -> Iterator[Step]:
        scorer, inputs, state = self.scorer, self.inputs, self.state
        if behind:
            self._lead_in = chained(scorer, filter(None, (self._lead_in, lead_in(scorer, inputs, behind))))
            go_on_from(scorer, self._lead_in)
        clocks, new = (state.clocks, state.seen.new_rows) if state else (None, None)
        series = scorer.series(inputs, clocks=clocks, new=new)
        return steps(self.watch, scorer.through(inputs, series, parts), self.options, self.keeps_rows)

    def _row_writer(self, place: str) -> AbstractContextManager[Any]:
        kept = SimpleNamespace(write=self.kept.append)
        return nullcontext(kept) if self.keeps_rows else self._writer(place)

    def _writer(self, place: str) -> AbstractContextManager[Any]:
        """With a state, a file takes its name only once the state has been saved."""
        staged = self.state.staging(place) if self.state and not paths.is_device(place) else None
        return open_writer(place, self.inputs.paths if self.shared else (), staged)

    def tables(self, name: str) -> Iterable[pa.Table]:
        """The events, the sensors or the incidents, in parts."""
        watch = self.watch
        if name == "events":
            return map(published, watch.events.tables())
        if name == "sensors":
            return [watch.tally.sensors(watch.events.led)]
        return [watch.wording.table(watch.incidents.listed())]

    def _write_the_rest(self, idle: bool) -> None:
        """In a run that is `idle`, with no new row, only the incidents can have changed."""
        for name in ("events", "sensors", "incidents"):
            place = getattr(self.options, name)
            if place and not (idle and name != "incidents" and Path(place).is_file()):
                with self._writer(self._spare(place)) as writer:
                    for table in self.tables(name):
                        writer.write(table)
        place = self.options.report
        if place and not (idle and Path(place).is_file() and not self.summary.new_findings):
            from gpu_iforest.report.page import report_page

            text = report_page(self, self.summary)
            with replacing(self._spare(place) if self.shared else place) as draft:
                draft.write_text(text, "utf-8", "backslashreplace")

    def _spare(self, output: str) -> str:
        """Where an output goes. Without a state, one that lacks bad inputs never replaces an earlier one."""
        if self.state or not self.inputs.faults or not Path(output).is_file():
            return output
        spare = str(paths.marked(Path(output), "partial"))
        paths.refuse_overwriting([spare], self.inputs.paths)
        warnings.warn(f"the earlier {output} is kept; that of the good inputs is {spare}", DataWarning, 2)
        return spare

    def replay(self, wanted: Callable[[int, int], bool]) -> Iterator[tuple[Scored, int]]:
        """Score again the blocks whose span of time is `wanted`, each with what to add to its times."""
        scorer = self._scorer()
        scorer.preparer.past.update({kind: dict(tails) for kind, tails in self._past.items()})
        scorer.choose_backend(int(self.watch.tally.total["rows"].sum()))
        clocks = self.state.clocks + 1 if self.state else None  # Known rows come too, and count as late.
        for readings in scorer.series(self.inputs, "Drawing", clocks).blocks():
            times = readings.ticks[readings.ticks != NO_TIME]
            if len(times) and not wanted(int(times.min()), int(times.max())):
                scorer.preparer.prepare(readings)
            elif len(readings):
                yield scorer.score(readings), self.watch.offsets.get(int(readings.inputs[0]), 0)
