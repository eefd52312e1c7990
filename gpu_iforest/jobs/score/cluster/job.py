"""A job whose pieces are scored by workers, in any order, and joined here in the inputs' order.

Results have a local job's bytes, except that in Parquet with over 32 bytes to the average cell, row groups
can end in other places. Inputs with `--pivot` are never cut. Newest-first files, and a fleet's file whose
groups don't take turns are not cut for a model that needs earlier rows.
"""

import secrets
import shutil
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from distributed import Client, Future, KilledWorker

from gpu_iforest.atomic import replacing
from gpu_iforest.detectors import Model
from gpu_iforest.errors import BackendError, InputError
from gpu_iforest.jobs.fit.run import Fitted
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.inputs import Inputs
from gpu_iforest.jobs.outputs import Task, is_device
from gpu_iforest.jobs.score.cluster import Cluster
from gpu_iforest.jobs.score.cluster.worker import EVENTS_SUFFIX, Assignment, Done, Piece, score_piece, spooled
from gpu_iforest.jobs.score.job import Job
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import InputTimeline
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.jobs.score.resume import Outcome
from gpu_iforest.jobs.score.stages import InputHealth
from gpu_iforest.jobs.score.summary import Summary
from gpu_iforest.tables import Source, open_source, open_writer
from gpu_iforest.tables.inputs import PARQUET_SUFFIXES

PIECE_BYTES = 64 << 20  # of Parquet; enough to dwarf the cost of opening the file and of a Dask task
OUTPUTS_EACH = 4  # With this many outputs for each worker, whole files keep them all busy.


class ClusterJob(Job):
    """Workers write into a scratch folder beside the output. Only this process touches the output itself."""

    def __init__(
        self, model: Model, inputs: Inputs, options: ScoreOptions, key: str | None, cluster: Cluster
    ) -> None:
        super().__init__(model, inputs, replace(options, backend="auto"), key)  # This machine needs no GPU.
        self._cluster = cluster
        self._asked = replace(options, backend="cuda") if cluster.devices is not None else options
        self._pending: dict[Task, deque[tuple[Piece, Future]]] = {}
        self._backends: set[str] = set()
        self._rows = self._finished = self._pieces = 0

    def run(self, tasks: Sequence[Task], fitted: Fitted | None = None) -> Summary:
        started, due = time.perf_counter(), [task for task in tasks if self.earlier(task) is None]
        with ExitStack() as stack:
            if due:
                making = tempfile.TemporaryDirectory(
                    "", ".gpu-iforest-", self._place(due[0]), ignore_cleanup_errors=True
                )
                self._scratch = Path(stack.enter_context(making)).resolve()
                self._submit(stack.enter_context(self._cluster.client()), due, stack)
            summary = super().run(tasks, fitted)
        summary.seconds = time.perf_counter() - started
        self.scorer.backend = " and ".join(sorted(self._backends)) or "auto"
        return summary

    def _place(self, task: Task) -> Path | None:
        """Where the scratch folder goes. None is this machine's temporary folder."""
        if not is_device(task.output):
            return Path(task.output).parent
        if self._cluster.scheduler is not None:
            raise InputError(
                "--scheduler needs a file or a folder that workers can reach as the output; give -o"
            )
        return None

    def _submit(self, client: Client, tasks: Sequence[Task], stack: ExitStack) -> None:
        if not client.nthreads():
            self.inputs.monitor.say("Waiting for a worker to join the cluster.")
            client.wait_for_workers(1)
        workers, name = max(1, len(client.nthreads())), f"gpu-iforest-{secrets.token_hex(8)}"
        split = len(tasks) < OUTPUTS_EACH * workers
        pieces = [(task, piece) for task in tasks for piece in self._pieces_of(task, split)]
        self._pieces = len(pieces)
        shared = (self.scorer.model, self.scorer.schema, self.inputs.options, self._asked, self._scratch)
        stack.callback(self._withdraw, client, name)
        try:
            client.register_plugin(Assignment(*shared, -(-len(pieces) // workers)), name)
        except ImportError as error:
            raise BackendError(
                f"a worker can't run the job ({error}): install this gpu_iforest there"
            ) from None
        for number, (task, piece) in enumerate(pieces):
            future = client.submit(score_piece, name, piece, key=f"{name}-{number}", priority=-number)
            self._pending.setdefault(task, deque()).append((piece, future))

    def _withdraw(self, client: Client, name: str) -> None:
        """Leave nothing on a cluster that outlives the job."""
        with suppress(OSError, ValueError):  # The scheduler may be gone, or never have had the plugin.
            client.cancel([future for pieces in self._pending.values() for _, future in pieces])
            client.unregister_worker_plugin(name)

    def _pieces_of(self, task: Task, split: bool) -> list[Piece]:
        parts = [(path, groups) for path in task.inputs for groups in (self._runs(path) if split else [None])]
        suffix = Path(task.output).suffix if len(parts) == 1 and not is_device(task.output) else None
        return [Piece(path, str(Path(path).absolute()), groups, suffix) for path, groups in parts]

    def _runs(self, path: str) -> Sequence[range | None]:
        """A large Parquet file's row groups, in runs of about equal rows. None is the whole file."""
        rows: list[int] = []
        with suppress(OSError, InputError):  # The worker meets the same fault, and it fails this input alone.
            count = Path(path).stat().st_size // PIECE_BYTES
            if count > 1 and Path(path).suffix.lower() in PARQUET_SUFFIXES:
                with open_source(path, self.inputs.options, self.scorer.schema) as source:
                    rows = source.row_group_rows if self._has_near_pasts(source) else []
        if len(rows) < 2:
            return [None]
        cuts = np.searchsorted(np.cumsum(rows), sum(rows) * np.arange(1, count) / count) + 1
        return [range(*ends) for ends in pairwise(sorted({0, *cuts.tolist(), len(rows)}))]

    def _has_near_pasts(self, source: Source) -> bool:
        """Whether a piece's past lies just before it: not after it, nor beyond other groups' rows."""
        if source.options.settle:  # It lasts for a time, which may be any number of rows.
            return False
        if not self.scorer.history():
            return True
        if source.is_newest_first or not source.by:
            return not source.is_newest_first
        with closing(source.batches()) as batches:
            groups = self.scorer.groups.of(next(batches))[0]
        return len(np.unique(groups[groups >= 0])) == len(self.scorer.detectors)

    def score_task(self, task: Task) -> Outcome:
        finished = self._finished_pieces(task)
        if self._pending[task][0][0].suffix is None:
            return self._join(task, finished)
        _, done = next(finished)
        with replacing(task.output) as draft:
            shutil.copymode(draft, self._scratch / done.file)
            shutil.move(self._scratch / done.file, draft)
        outcome = Outcome()
        self._add(outcome, task.inputs[0], self._whole(done), done.timeline)
        return outcome

    def _join(self, task: Task, finished: Iterator[tuple[Piece, Done]]) -> Outcome:
        outcome = Outcome()
        with open_writer(task.output, task.inputs) as writer:
            results = Results(writer, self.options, self.scorer)
            for name, pieces in groupby(finished, lambda pair: pair[0].name):
                health, whole = InputHealth(self.scorer, self.options), None
                timeline = InputTimeline(len(self.scorer.detectors))
                for _, done in pieces:
                    for table in spooled(self._scratch / done.file):
                        results.absorb(table)
                    (self._scratch / done.file).unlink()
                    if done.part is None:
                        whole = self._whole(done)
                    else:
                        health.absorb(done.part)
                    if done.timeline:
                        timeline.extend(done.timeline)
                self._add(outcome, name, whole or health.finish(), timeline)
            results.finish()
        return outcome

    def _whole(self, done: Done) -> tuple[Counts, Iterator[pa.Table]]:
        return done.counts, spooled((self._scratch / done.file).with_suffix(EVENTS_SUFFIX))

    def _add(
        self,
        outcome: Outcome,
        path: str,
        health: tuple[Counts, Iterator[pa.Table]],
        timeline: InputTimeline | None,
    ) -> None:
        events = outcome.add(*health)
        if self.report and timeline:
            self.report.add(path, timeline, events)

    def _finished_pieces(self, task: Task) -> Iterator[tuple[Piece, Done]]:
        """Wait for each in turn, and let go of its future, or a worker's death would have it scored again."""
        pending = self._pending[task]
        while pending:
            piece, future = pending.popleft()
            try:
                done = future.result()
            except InputError:
                self._pieces -= len(pending) + 1
                pending.clear()  # Dask drops the work that nobody holds a future for.
                raise
            except KilledWorker:
                raise BackendError(
                    f"{piece.name}: every worker that tried it died; check their memory"
                ) from None
            except CancelledError as error:
                raise BackendError(f"the cluster gave up the job ({error})") from None
            future.release()
            self._report(done)
            yield piece, done

    def _report(self, done: Done) -> None:
        self.inputs.describe(done.description)
        for message, category in done.warnings:
            warnings.warn(message, category, stacklevel=1)
        self._backends.add(done.backend)
        self._rows, self._finished = self._rows + done.counts.rows, self._finished + 1
        self.inputs.monitor.advance("Scoring", self._rows, self._finished / self._pieces)
