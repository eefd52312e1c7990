"""Cutting a series into pieces that workers score in any order, and taking their results in order.

A worker first reads the end of each piece, which is the past of the next. Results have a local job's bytes,
except that in Parquet with over 32 bytes to the average cell, row groups can end in other places.
"""

import secrets
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from distributed import Future, KilledWorker

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import BackendError, InputError
from gpu_iforest.pipeline.readings import Part
from gpu_iforest.tables.formats import PARQUET_SUFFIXES
from gpu_iforest.tasks.paths import is_device
from gpu_iforest.tasks.score.cluster import client_of, visible_gpus
from gpu_iforest.tasks.score.cluster.worker import Assignment, Done, OwnGpu, work
from gpu_iforest.tasks.score.steps import Step

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Job

PIECE_BYTES = 64 << 20  # enough to dwarf the cost of opening a file and of a Dask task
PIECES_EACH = 4  # With this many for each worker, they are all kept busy.


class Workers(ExitStack):
    """They write into a scratch folder beside the output. Only this process touches the output itself."""

    def __init__(self, job: "Job") -> None:
        super().__init__()
        self._job, self._name = job, f"gpu-iforest-{secrets.token_hex(8)}"
        self._pending: deque[tuple[list[Part], Future]] = deque()
        self._backends: set[str] = set()

    def submit(self, parts: list[Part]) -> Callable[..., Iterator[Step]]:
        """Start on every piece. Gives the function that takes their steps."""
        job, inputs, cluster = self._job, self._job.inputs, self._job.cluster
        assert cluster is not None
        piped = is_device(job.options.output)
        if piped and cluster.scheduler is not None and not job.keeps_rows:
            raise InputError("--scheduler needs an output that workers can reach; give -o")
        folder = Path(job.places[0]).parent if not piped else Path.cwd() if cluster.scheduler else None
        made = tempfile.TemporaryDirectory("", ".gpu-iforest-", folder, ignore_cleanup_errors=True)
        scratch = Path(self.enter_context(made)).resolve()
        gpus = [] if cluster.devices is None else visible_gpus(cluster.devices)
        client = self.enter_context(client_of(cluster, len(gpus)))
        if gpus:
            client.register_plugin(OwnGpu(gpus))
        if not client.nthreads():
            inputs.progress.say("Waiting for a worker to join the cluster.")
            client.wait_for_workers(1)
        size_each = sum(map(inputs.size, inputs.names)) // max(1, len(client.nthreads()))
        options = replace(job.options, backend="cuda") if gpus else job.options
        self.callback(self._withdraw, client)
        try:
            client.register_plugin(Assignment(job, options, scratch, size_each), self._name)
        except ImportError as error:
            raise BackendError(f"a worker can't run the job ({error}): install gpu_iforest there") from None
        submit, past = partial(client.submit, work, self._name, pure=False), None
        pieces = list(self._pieces(parts, size_each // PIECES_EACH))
        alone = not piped and (not job.shared or len(parts) == 1)
        for number, piece in enumerate(pieces):
            if piece[0].number not in job.skipped:
                whole = (part.number for part in piece if alone and part.row_groups is None)
                suffixes = {each: Path(job.places[each]).suffix for each in whole}
                self._pending.append((piece, submit("score", piece, suffixes, past, priority=-number)))
            if any(later[0].number not in job.skipped for later in pieces[number + 1 :]):
                past = submit("followed", past, submit("end_of", piece, priority=1 - number), priority=1)
        return partial(self._steps, len(self._pending))

    def _withdraw(self, client: Any) -> None:
        """Leave nothing on a cluster that outlives the job."""
        with suppress(OSError, ValueError):  # The scheduler may be gone, or never have had the plugin.
            client.cancel([future for _, future in self._pending])
            client.unregister_worker_plugin(self._name)

    def _pieces(self, parts: list[Part], size: int) -> Iterator[list[Part]]:
        """Runs of inputs of about `size` bytes. A Parquet file that is larger, and large, is cut."""
        for skipped, some in groupby(parts, lambda part: part.number in self._job.skipped):
            piece, held = list[Part](), 0
            for part in some:
                own = self._job.inputs.size(part.name)
                cuts = self._cuts(part.name, own // PIECE_BYTES) if own > size and not skipped else []
                if piece and (cuts or (held + own > size and not skipped)):
                    yield piece
                    piece, held = [], 0
                yield from ([part._replace(row_groups=groups)] for groups in cuts)
                piece, held = (piece, held) if cuts else ([*piece, part], held + own)
            yield from [piece] * bool(piece)

    def _cuts(self, name: str, count: int) -> list[range]:
        """A Parquet file's row groups in `count` runs of about equal rows; none if it can't be cut."""
        rows: list[int] = []
        if count > 1 and Path(name).suffix.lower() in PARQUET_SUFFIXES:
            with suppress(InputError), self._job.inputs.open(name) as source:  # Its worker tells of a fault.
                rows = source.row_group_rows
        if len(rows) < 2:
            return []
        cuts = np.searchsorted(np.cumsum(rows), sum(rows) * np.arange(1, count) / count) + 1
        return [range(*ends) for ends in pairwise(sorted({0, *cuts.tolist(), len(rows)}))]

    def _steps(self, pieces: int, parts: list[Part], behind: list[Part]) -> Iterator[Step]:
        """Those of the next `parts`. Futures are let go of, or a worker's death would score them again."""
        job = self._job
        while self._pending and self._pending[0][0][0].number <= parts[-1].number:
            done = _result(*self._pending.popleft())
            job.inputs.describe(done.description)
            for message, category in done.warnings:
                warnings.warn(message, category, stacklevel=1)
            yield from done.taken()
            for number, written in done.outputs.items():
                with replacing(job.places[number]) as draft:
                    shutil.copymode(draft, written)
                    shutil.move(written, draft)
                job.outputs.finished.add(job.places[number])
            self._backends.add(done.backend)
            job.scorer.backend = " and ".join(sorted(self._backends))
            rows = job.watch.tally.by_input["rows"].total()
            job.inputs.progress.advance("Scoring", rows, 1 - len(self._pending) / pieces)


def _result(piece: list[Part], future: Future) -> Done:
    try:
        return future.result()
    except KilledWorker:
        raise BackendError(f"{piece[0].name}: every worker that tried it died; check their memory") from None
    except CancelledError as error:
        raise BackendError(f"the cluster gave up the job ({error})") from None
    finally:
        future.release()
