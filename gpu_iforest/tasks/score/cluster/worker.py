"""What a Dask worker does: find the end of one piece of the series, or score one."""

import os
import pickle
import secrets
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import WorkerPlugin, get_worker

from gpu_iforest import __version__
from gpu_iforest.errors import BackendError
from gpu_iforest.options import ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.lead_in import chained, go_on_from, lead_in
from gpu_iforest.pipeline.readings import Part, Readings
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import open_writer
from gpu_iforest.tasks.score.steps import Outputs, steps, watch_for

ROW_BYTES = 8  # that a reading takes in a file, roughly
# A piece keeps all of a worker's threads busy, and catching warnings is not safe in two at once.
_ONE_PIECE = threading.Lock()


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

    def taken(self) -> Iterator[Any]:
        with self.steps.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
        self.steps.unlink()


class Assignment(WorkerPlugin):
    """What all pieces share of a `Job`. As a plugin it reaches each worker once, even one that joins later.

    `size_each` is about how many bytes a worker will read. Workers are given paths from the root.
    """

    def __init__(self, job: Any, options: ScoreOptions, scratch: Path, size_each: int) -> None:
        self.model, self.detailed, self.numbered = job.model, job.detailed, job.keeps_rows
        self.options, self.scratch, self.size_each, self.version = options, scratch, size_each, __version__
        self.paths = {name: str(Path(name).absolute()) for name in job.inputs.names}
        periods = [Path(path).absolute() for path in job.inputs.options.skip_periods]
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
        return inputs

    def end_of(self, parts: list[Part]) -> Readings | None:
        """The rows of a piece that later ones depend on. Row groups are read one at a time, from the last."""
        singly = [
            part._replace(row_groups=groups)
            for part in parts
            for groups in ([range(at, at + 1) for at in part.row_groups] if part.row_groups else [None])
        ]
        return lead_in(self.scorer, self._inputs(parts), singly)

    def followed(self, *ends: Readings | None) -> Readings | None:
        return chained(self.scorer, filter(None, ends), bool(self.scorer.schema.fill(self.reading).every))

    def score(self, parts: list[Part], suffixes: dict[int, str], past: Readings | None) -> Done:
        """Inputs that have `suffixes` are written whole, as files of those kinds."""
        scorer, options, inputs = self.scorer, self.options, self._inputs(parts)
        path = self.scratch / secrets.token_hex(8)  # An attempt that was given up can't touch a result.
        places = {number: f"{path}-{number}{suffix}" for number, suffix in suffixes.items()}
        scorer.restart()
        go_on_from(scorer, past)
        watch = watch_for(scorer, self.reading, options, self.detailed)
        blocks = scorer.through(inputs, scorer.series(inputs), parts)
        outputs = Outputs(places, list(places), open_writer, options.top)
        with warnings.catch_warnings(record=True) as caught, path.open("wb") as file, outputs:
            for tables, seen in steps(watch, blocks, options, self.numbered):
                for table in (table for table in tables if table[0] in places):
                    outputs.add(*table)
                others = [table for table in tables if table[0] not in places]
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


@dataclass
class OwnGpu(WorkerPlugin):
    """Shows each worker of a local cluster, which are named 0, 1 and so on, one of the `gpus`."""

    gpus: list[str]

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name)]
