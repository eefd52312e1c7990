"""What a Dask worker does: score one piece of an input into a file of its own."""

import os
import secrets
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import WorkerPlugin, get_worker

from gpu_iforest import __version__
from gpu_iforest.detectors import Model
from gpu_iforest.errors import BackendError
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.history import History
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.jobs.score.report import InputTimeline
from gpu_iforest.jobs.score.results import Results
from gpu_iforest.jobs.score.stages import InputHealth, Tracked, require_times, score_input
from gpu_iforest.tables import ReadOptions, Schema, open_source, open_writer

# A piece keeps all of a worker's threads busy, and catching warnings is not safe in two at once.
_ONE_PIECE = threading.Lock()
EVENTS_SUFFIX = ".events"


@dataclass(frozen=True)
class Piece:
    """A file, or some of its row groups.

    name    the input as the user gave it, which results repeat
    path    the same, from the root
    suffix  that of the output, if this piece makes all of it. Otherwise None: it is spooled as Arrow
    """

    name: str
    path: str
    row_groups: range | None
    suffix: str | None


@dataclass(frozen=True)
class Done:
    """A scored piece. `file` is the name of its results in the job's scratch folder.

    A whole input's events are spooled beside that file. For a part of one, `part` is what is to be joined.
    """

    file: str
    counts: Counts
    part: Tracked | None
    timeline: InputTimeline | None
    backend: str
    description: str
    warnings: list[tuple[str, type[Warning]]] = field(default_factory=list)


@dataclass
class Assignment(WorkerPlugin):
    """What all pieces share. As a plugin it reaches each worker once, even one that joins later.

    `pieces_each` is about how many a worker will get, for choosing its backend.
    """

    model: Model
    schema: Schema
    reading: ReadOptions
    options: ScoreOptions
    scratch: Path
    pieces_each: int
    version: str = field(default_factory=lambda: __version__)

    @cached_property
    def scorer(self) -> BatchScorer:
        return BatchScorer(self.model, self.options.backend, self.options.threshold)

    def check(self, worker: str) -> None:
        if self.version != __version__:
            raise BackendError(f"worker {worker} has gpu_iforest {__version__}; install {self.version} there")
        if not os.access(self.scratch, os.W_OK):
            raise BackendError(
                f"worker {worker} can't write in {self.scratch.parent}: workers must run as the same user, "
                "and see the inputs and the output's folder at the same paths"
            )

    def _past_of(self, piece: Piece) -> History:
        """Read twice as many of the row groups before a piece each time, until every group has its past."""
        start, history, count = piece.row_groups.start if piece.row_groups else 0, self.scorer.history(), 1
        while history and start:
            history, rows = self.scorer.history(), np.zeros(len(self.scorer.detectors), np.int64)
            before = range(max(start - count, 0), start)
            with (
                open_source(
                    piece.path, self.reading, self.schema, row_groups=before, name=piece.name
                ) as source,
                closing(source.batches()) as batches,
            ):
                for grouped in history.through(self.scorer.joined(batches)):
                    rows[grouped.runs.groups] += grouped.runs.sizes
            if not before.start or rows.min() >= history.reach:
                break
            count *= 2
        return history

    def score(self, piece: Piece, file: Path) -> Done:
        """Write the piece's results."""
        with ExitStack() as stack:
            source = stack.enter_context(
                open_source(
                    piece.path, self.reading, self.schema, row_groups=piece.row_groups, name=piece.name
                )
            )
            self.scorer.choose_backend(source.estimated_rows * self.pieces_each)
            require_times(source, self.options)
            writer = stack.enter_context(_spool(file) if piece.suffix is None else open_writer(file))
            results = Results(writer, self.options, self.scorer)
            batches = stack.enter_context(closing(source.batches(self.options.keep_features)))
            health = InputHealth(self.scorer, self.options, part=piece.row_groups is not None)
            timeline = InputTimeline(len(self.scorer.detectors)) if self.options.report else None
            score_input(batches, self.scorer, results, health, timeline, self._past_of(piece))
            results.finish()
            if piece.row_groups is None:
                events = stack.enter_context(_spool(file.with_suffix(EVENTS_SUFFIX)))
                for table in health.finish()[1]:
                    events.write(table)
            part = None if piece.row_groups is None else health.tracked
            return Done(
                file.name, health.tracked.counts, part, timeline, self.scorer.backend, source.describe()
            )


def score_piece(assignment_name: str, piece: Piece) -> Done:
    """Each attempt writes a new file, so one that died or was given up for dead can't touch a result."""
    worker = get_worker()
    assignment: Any = worker.plugins[assignment_name]
    assignment.check(worker.address)
    file = secrets.token_hex(8) + (piece.suffix or "")
    with _ONE_PIECE, _arrow_threads(worker.state.nthreads), warnings.catch_warnings(record=True) as caught:
        done = assignment.score(piece, assignment.scratch / file)
    raised = [(str(warning.message), warning.category) for warning in caught]
    return replace(done, warnings=raised)


@contextmanager
def _arrow_threads(count: int) -> Iterator[None]:
    """Dask sets OMP_NUM_THREADS to 1, which would leave Arrow one thread for the whole worker."""
    before = pa.cpu_count()
    pa.set_cpu_count(count)
    try:
        yield
    finally:
        pa.set_cpu_count(before)


class _Spool:
    """Takes tables as a `TableWriter` does. Each is an Arrow stream of its own, as its types may differ."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file

    def write(self, table: pa.Table) -> None:
        with pa.ipc.new_stream(self._file, table.schema) as stream:
            stream.write_table(table)


@contextmanager
def _spool(path: Path) -> Iterator[Any]:
    with pa.OSFile(str(path), "wb") as file:
        yield _Spool(file)


def spooled(path: Path) -> Iterator[pa.Table]:
    """The tables of a spooled piece, as they were written."""
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


@dataclass
class OwnGpu(WorkerPlugin):
    """Shows each worker of a local cluster, which are named 0, 1 and so on, one of the `gpus`."""

    gpus: list[str]

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name)]
