"""Scoring on Dask: the series is cut into pieces that workers score in any order, and taken back in order.

A worker first reads the end of each piece, which is the past of the next. Results have a local job's bytes,
except that in Parquet with over 32 bytes to the average cell, row groups can end in other places.
"""

import logging
import os
import pickle
import secrets
import shutil
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import pyarrow as pa
from distributed import Client, Future, KilledWorker, LocalCluster, WorkerPlugin, get_worker

from gpu_iforest import __version__, backends, extras
from gpu_iforest.atomic import replacing
from gpu_iforest.errors import BackendError, InputError
from gpu_iforest.options import Cluster, ScoreOptions, as_flag
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.lead_in import LeadIn, chained, go_on_from, lead_in
from gpu_iforest.pipeline.readings import Part
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import open_writer
from gpu_iforest.tables.formats import PARQUET_SUFFIXES
from gpu_iforest.tasks.paths import is_device
from gpu_iforest.tasks.score.steps import Outputs, Step, steps, watch_for

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Job

LOOPBACK = "127.0.0.1"
PIECE_BYTES = 64 << 20  # enough to dwarf the cost of opening a file and of a Dask task
PIECES_EACH = 4  # With this many for each worker, they are all kept busy.
ROW_BYTES = 8  # that a reading takes in a file, roughly
# A piece keeps all of a worker's threads busy, and catching warnings is not safe in two at once.
_ONE_PIECE = threading.Lock()


def check_cluster(cluster: Cluster, inputs: Inputs, options: ScoreOptions) -> None:
    """Refuse what only a local job can do."""
    flag = as_flag(*cluster.given())
    if options.state:
        raise InputError(f"--state can't be used with {flag}")
    if local := [name for name in inputs.given if name in inputs.frames or inputs.is_stream(name)]:
        raise InputError(f"{flag} needs files that workers can open, and {local[0]} is none")
    if cluster.devices is not None and options.backend not in ("auto", "cuda"):
        raise InputError(f"--devices scores on GPUs, so it can't be used with --backend {options.backend}")


@contextmanager
def local_cluster(workers: int) -> Iterator[LocalCluster]:
    """Worker processes that share this machine's cores, reachable by this process alone."""
    extras.require("cryptography", "dask")
    no_pages: dict[str, Any] = {f"distributed.{server}.http.routes": [] for server in ("scheduler", "worker")}
    with (
        dask.config.set(no_pages),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=max(1, backends.cores() // workers),
            host=LOOPBACK,
            security=True,  # Whoever can connect can run code, and other users can reach loopback.
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},  # Its HTTP port can't be turned off.
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def visible_gpus(devices: str) -> list[str]:
    """For each GPU of --devices, what CUDA_VISIBLE_DEVICES calls it."""
    backends.require("cuda")
    numbers = [str(gpu.index) for gpu in backends.gpus()]
    chosen = numbers if devices.strip().lower() == "all" else [entry.strip() for entry in devices.split(",")]
    if not set(chosen) <= set(numbers):
        raise InputError(f"--devices takes all, or some of {','.join(numbers)}; got {devices!r}")
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(numbers)).split(",")
    return [names[int(number)].strip() for number in dict.fromkeys(chosen)]


@dataclass
class OwnGpu(WorkerPlugin):
    """Shows each worker of a local cluster, which are named 0, 1 and so on, one of the `gpus`."""

    gpus: list[str]

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name)]


@dataclass(frozen=True)
class Done:
    """A scored piece. `steps` is the file in the scratch folder that has each block's tables and observation.

    `outputs` has, by input, the file there that is its finished output. Those inputs have no tables.
    """

    steps: Path
    outputs: dict[int, Path]
    backend: str
    description: str
    warnings: list[tuple[str, type[Warning]]]

    def taken(self) -> Iterator[Step]:
        with self.steps.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
        self.steps.unlink()


class Assignment(WorkerPlugin):
    """What all pieces share of a `Job`. As a plugin it reaches each worker once, even one that joins later.

    `size_each` is about how many bytes a worker will read. Workers are given paths from the root.
    """

    def __init__(self, job: "Job", options: ScoreOptions, scratch: Path, size_each: int) -> None:
        self.model, self.detailed, self.numbered = job.model, job.detailed, job.keeps_rows
        self.options, self.scratch, self.size_each, self.version = options, scratch, size_each, __version__
        self.paths = {name: str(Path(name).absolute()) for name in job.inputs.names}
        periods = tuple(str(Path(path).absolute()) for path in job.inputs.options.skip_periods)
        self.reading = replace(job.inputs.options, skip_periods=periods)

    @cached_property
    def scorer(self) -> Scorer:
        scorer = Scorer(self.model, self.reading, self.options.backend, self.options.threshold)
        scorer.choose_backend(self.size_each // (ROW_BYTES * self.model.features))
        return scorer

    def check(self, worker: str) -> None:
        if self.version != __version__:
            raise BackendError(f"worker {worker} has gpu_iforest {__version__}; install {self.version} there")
        if not os.access(self.scratch, os.W_OK):
            raise BackendError(
                f"worker {worker} can't write in {self.scratch.parent}: workers must run as the same user, "
                "and see the inputs and the output's folder at the same paths"
            )

    def _inputs(self, parts: list[Part]) -> Inputs:
        places = {part.name: self.paths[part.name] for part in parts}
        keeps = self.options.keep_features
        inputs = Inputs(places.values(), self.reading, self.scorer.schema, keep_features=keeps)
        inputs.names, inputs.places = list(places), places
        inputs.limits = self.options.limit or self.model.limits
        return inputs

    def end_of(self, parts: list[Part]) -> LeadIn | None:
        """The rows of a piece that later ones depend on. Row groups are read one at a time, from the last."""
        singly = [
            part._replace(row_groups=groups)
            for part in parts
            for groups in ([range(at, at + 1) for at in part.row_groups] if part.row_groups else [None])
        ]
        return lead_in(self.scorer, self._inputs(parts), singly)

    def followed(self, *ends: LeadIn | None) -> LeadIn | None:
        return chained(self.scorer, filter(None, ends))

    def score(self, parts: list[Part], suffixes: dict[int, str], past: LeadIn | None) -> Done:
        """Inputs that have `suffixes` are written whole, as files of those kinds."""
        scorer, options, inputs = self.scorer, self.options, self._inputs(parts)
        path = self.scratch / secrets.token_hex(8)  # An attempt that was given up can't touch a result.
        places = {number: f"{path}-{number}{suffix}" for number, suffix in suffixes.items()}
        go_on_from(scorer, past)
        watch = watch_for(scorer, self.reading, options, self.detailed)
        blocks = scorer.through(inputs, scorer.series(inputs), parts)
        outputs = Outputs(places, list(places), open_writer, options.top)
        with warnings.catch_warnings(record=True) as caught, path.open("wb") as file, outputs:
            for tables, seen in steps(watch, blocks, options, self.numbered):
                for rows in (rows for rows in tables if rows.number in places):
                    outputs.add(rows)
                others = [rows for rows in tables if rows.number not in places]
                pickle.dump((others, seen), file, pickle.HIGHEST_PROTOCOL)
            outputs.reach(np.inf)
        written = {number: Path(place) for number, place in places.items() if place in outputs.finished}
        raised = [(str(warning.message), warning.category) for warning in caught]
        return Done(path, written, scorer.backend, inputs.source.describe() if inputs.source else "", raised)


def work(assignment_name: str, task: str, *arguments: Any) -> Any:
    """Call a method of the job's `Assignment` on this worker."""
    worker = get_worker()
    assignment: Any = worker.plugins[assignment_name]
    assignment.check(worker.address)
    with _ONE_PIECE, ExitStack() as restore:
        restore.callback(pa.set_cpu_count, pa.cpu_count())
        pa.set_cpu_count(worker.state.nthreads)  # Dask's OMP_NUM_THREADS would leave Arrow one thread.
        return getattr(assignment, task)(*arguments)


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
        client = self._client(cluster)
        size_each = sum(map(inputs.size, inputs.names)) // max(1, len(client.nthreads()))
        options = replace(job.options, backend="cuda") if cluster.devices else job.options
        self.callback(self._withdraw, client)
        try:
            client.register_plugin(Assignment(job, options, scratch, size_each), self._name)
        except ImportError as error:
            raise BackendError(f"a worker can't run the job ({error}): install gpu_iforest there") from None
        submit, past = partial(client.submit, work, self._name, pure=False), None
        pieces = list(self._pieces(parts, size_each // PIECES_EACH + 1))
        alone = not piped and (not job.shared or len(parts) == 1)
        for number, piece in enumerate(pieces):
            if piece[0].number not in job.skipped:
                whole = (part.number for part in piece if alone and part.row_groups is None)
                suffixes = {each: Path(job.places[each]).suffix for each in whole}
                self._pending.append((piece, submit("score", piece, suffixes, past, priority=-number)))
            if any(later[0].number not in job.skipped for later in pieces[number + 1 :]):
                past = submit("followed", past, submit("end_of", piece, priority=1 - number), priority=1)
        return partial(self._steps, len(self._pending))

    def _client(self, cluster: Cluster) -> Any:
        """One that has a worker. What is started here is stopped when the job ends."""
        gpus = [] if cluster.devices is None else visible_gpus(cluster.devices)
        client = cluster.scheduler or self.enter_context(local_cluster(cluster.workers or len(gpus)))
        try:
            if not isinstance(client, Client):
                client = self.enter_context(Client(client, set_as_default=False))
        except (ValueError, OSError) as error:
            raise InputError(f"can't reach the scheduler {client} ({error}); check --scheduler") from None
        if gpus:
            client.register_plugin(OwnGpu(gpus))
        if not client.nthreads():
            self._job.inputs.progress.say("Waiting for a worker to join the cluster.")
            client.wait_for_workers(1)
        return client

    def _withdraw(self, client: Any) -> None:
        """Leave nothing on a cluster that outlives the job."""
        with suppress(OSError, ValueError):  # The scheduler may be gone, or never have had the plugin.
            client.cancel([future for _, future in self._pending])
            client.unregister_worker_plugin(self._name)

    def _pieces(self, parts: list[Part], size: int) -> Iterator[list[Part]]:
        """Runs of inputs of about `size` bytes, or of skipped ones. A larger input is alone, or is cut."""
        sizes = np.array([self._job.inputs.size(part.name) for part in parts])
        large, runs = sizes > size, np.cumsum(sizes) // size
        for skipped in self._job.skipped:
            large[skipped], runs[skipped] = False, -1
        for (_, alone), some in groupby(parts, lambda part: (runs[part.number], large[part.number])):
            first, *others = some
            cuts = self._cuts(first.name, sizes[first.number] // PIECE_BYTES) if alone else []
            yield from [[first._replace(row_groups=groups)] for groups in cuts] or [[first, *others]]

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
