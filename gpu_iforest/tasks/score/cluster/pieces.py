"""Cutting a series into pieces that workers score in any order, and taking their results in order.

A worker first reads the end of each piece, which is the past of the next. Results have a local job's bytes,
except that in Parquet with over 32 bytes to the average cell, row groups can end in other places.
"""

import secrets
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from distributed import Future, KilledWorker

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import BackendError, InputError
from gpu_iforest.pipeline.readings import Part
from gpu_iforest.tables.inputs import PARQUET_SUFFIXES
from gpu_iforest.tasks.paths import is_device
from gpu_iforest.tasks.score.cluster.client import client_of
from gpu_iforest.tasks.score.cluster.worker import Assignment, Done, work

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Run, Step

PIECE_BYTES = 64 << 20  # enough to dwarf the cost of opening a file and of a Dask task
PIECES_EACH = 4  # With this many for each worker, they are all kept busy.
ROW_BYTES = 8  # that a reading takes in a file, roughly


class Workers(ExitStack):
    """They write into a scratch folder beside the output. Only this process touches the output itself."""

    def __init__(self, run: "Run", parts: list[Part]) -> None:
        super().__init__()
        self._run, self._parts, self._name = run, parts, f"gpu-iforest-{secrets.token_hex(8)}"
        self._pending: deque[tuple[list[Part], Future]] = deque()
        self._backends: set[str] = set()

    def __enter__(self) -> Self:
        try:
            self._submit()
        except BaseException:
            self.close()
            raise
        return self

    def _submit(self) -> None:
        run, job, inputs = self._run, self._run.job, self._run.inputs
        assert job.cluster is not None
        local = is_device(run.options.output)
        if local and job.cluster.scheduler is not None and not job.keep:
            raise InputError(
                "--scheduler needs a file or a folder that workers can reach as the output; give -o"
            )
        folder = Path(run.places[0]).parent if not local else Path.cwd() if job.cluster.scheduler else None
        scratch = Path(
            self.enter_context(
                tempfile.TemporaryDirectory("", ".gpu-iforest-", folder, ignore_cleanup_errors=True)
            )
        ).resolve()
        client = self.enter_context(client_of(job.cluster))
        if not client.nthreads():
            inputs.progress.say("Waiting for a worker to join the cluster.")
            client.wait_for_workers(1)
        workers, size = max(1, len(client.nthreads())), sum(map(inputs.size, run.names))
        options = replace(run.options, backend="cuda") if job.cluster.devices is not None else run.options
        paths = {name: str(Path(name).absolute()) for name in run.names}
        reading = replace(
            inputs.options,
            skip_periods=tuple(str(Path(path).absolute()) for path in inputs.options.skip_periods),
        )
        rows = size // (ROW_BYTES * job.model.features * workers)
        self.callback(self._withdraw, client)
        try:
            client.register_plugin(
                Assignment(job.model, reading, options, paths, scratch, rows, job.detailed, bool(job.keep)),
                self._name,
            )
        except ImportError as error:
            raise BackendError(
                f"a worker can't run the job ({error}): install this gpu_iforest there"
            ) from None
        submit, past = partial(client.submit, work, self._name, pure=False), None
        pieces = list(self._pieces(size // (PIECES_EACH * workers)))
        for number, piece in enumerate(pieces):
            if piece[0].number not in run.skipped:
                alone = not (local or job.keep) and (not run.shared or len(run.names) == 1)
                whole = (part.number for part in piece if alone and part.row_groups is None)
                suffixes = {each: Path(run.places[each]).suffix for each in whole}
                self._pending.append((piece, submit("score", piece, suffixes, past, priority=-number)))
            if any(later[0].number not in run.skipped for later in pieces[number + 1 :]):
                past = submit("followed", past, submit("end_of", piece, priority=1 - number), priority=1)
        self._count = len(self._pending)

    def _withdraw(self, client: Any) -> None:
        """Leave nothing on a cluster that outlives the job."""
        with suppress(OSError, ValueError):  # The scheduler may be gone, or never have had the plugin.
            client.cancel([future for _, future in self._pending])
            client.unregister_worker_plugin(self._name)

    def _pieces(self, size: int) -> Iterator[list[Part]]:
        """Runs of inputs of about `size` bytes. A Parquet file that is larger, and large, is cut."""
        for skipped, parts in groupby(self._parts, lambda part: part.number in self._run.skipped):
            piece, held = list[Part](), 0
            for part in parts:
                own = self._run.inputs.size(part.name)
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
            with (
                suppress(InputError),
                self._run.inputs.open(name) as source,
            ):  # Its worker will meet the same fault.
                rows = [] if source.is_newest_first else source.row_group_rows
        if len(rows) < 2:
            return []
        cuts = np.searchsorted(np.cumsum(rows), sum(rows) * np.arange(1, count) / count) + 1
        return [range(*ends) for ends in pairwise(sorted({0, *cuts.tolist(), len(rows)}))]

    def score(self, parts: list[Part], behind: list[Part]) -> Iterator["Step"]:
        """The next `parts`' steps. Futures are let go of, or a worker's death would score them again."""
        run = self._run
        while self._pending and self._pending[0][0][0].number <= parts[-1].number:
            done = _result(*self._pending.popleft())
            run.inputs.describe(done.description)
            for message, category in done.warnings:
                warnings.warn(message, category, stacklevel=1)
            for number, written in done.outputs.items():
                with replacing(run.places[number]) as draft:
                    shutil.copymode(draft, written)
                    shutil.move(written, draft)
                run.outputs.written.add(run.places[number])
            yield from done.taken()
            self._backends.add(done.backend)
            run.scorer.backend = " and ".join(sorted(self._backends))
            run.inputs.progress.advance(
                "Scoring", run.watch.tally.by_input["rows"].total(), 1 - len(self._pending) / self._count
            )


def _result(piece: list[Part], future: Future) -> Done:
    try:
        return future.result()
    except KilledWorker:
        raise BackendError(f"{piece[0].name}: every worker that tried it died; check their memory") from None
    except CancelledError as error:
        raise BackendError(f"the cluster gave up the job ({error})") from None
    finally:
        future.release()
