"""Which Dask cluster a job runs on, and whether it can.

`job` cuts the inputs into pieces and joins what `worker` makes of each. Those two need Dask, so they
are imported only once there is a cluster.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Any

from gpu_iforest import backends, extras
from gpu_iforest.detectors.settings import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.jobs.inputs import is_stream
from gpu_iforest.jobs.score.options import ScoreOptions

LOOPBACK = "127.0.0.1"
DISTRIBUTED_OPTIONS = {
    *("output", "backend", "threshold", "keep_features", "only_anomalies", "top"),
    *("explain", "events", "min_run", "merge_gap", "resume", "severity", "sensors", "report"),
}
"""The fields of `ScoreOptions` whose results can be joined from pieces. Any other is refused."""


@dataclass(frozen=True)
class Cluster:
    """Each field is the flag of the same name, and one is given. `scheduler` may also be a Dask client."""

    scheduler: Any = None
    workers: int | None = None
    devices: str | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise InputError("give one of --scheduler, --workers and --devices")
        if self.workers is not None:
            require_count("--workers", self.workers)

    def check(self, inputs: Sequence[str], options: ScoreOptions) -> None:
        """Refuse what only a local job can do."""
        extras.require("distributed", "dask")
        flag = next(f"--{name}" for name, value in vars(self).items() if value is not None)
        for field in fields(options):
            if field.name not in DISTRIBUTED_OPTIONS and getattr(options, field.name) != field.default:
                raise InputError(f"--{field.name.replace('_', '-')} can't be used with {flag}")
        if streams := [path for path in inputs if is_stream(path)]:
            raise InputError(f"{flag} needs files that workers can open, and {streams[0]} is a stream")
        if self.devices is not None and options.backend not in ("auto", "cuda"):
            raise InputError(
                f"--devices scores on GPUs, so it can't be used with --backend {options.backend}"
            )

    @contextmanager
    def client(self) -> Iterator[Any]:
        """A Dask client. What is started here is stopped when the block ends."""
        distributed = extras.require("distributed", "dask")
        if isinstance(self.scheduler, distributed.Client):
            yield self.scheduler
            return
        gpus = [] if self.devices is None else _visible_gpus(self.devices)
        with ExitStack() as stack:
            target = self.scheduler or stack.enter_context(local_cluster(self.workers or len(gpus)))
            try:
                client = stack.enter_context(distributed.Client(target, set_as_default=False))
            except (ValueError, OSError) as error:
                raise InputError(f"can't reach the scheduler {target} ({error}); check --scheduler") from None
            if gpus:
                from gpu_iforest.jobs.score.cluster.worker import OwnGpu

                client.register_plugin(OwnGpu(gpus))
            yield client


@contextmanager
def local_cluster(workers: int) -> Iterator[Any]:
    """Worker processes that share this machine's cores, reachable by this process alone."""
    distributed = extras.require("distributed", "dask")
    extras.require("cryptography", "dask")
    no_pages: dict[str, Any] = {f"distributed.{server}.http.routes": [] for server in ("scheduler", "worker")}
    with (
        extras.require("dask", "dask").config.set(no_pages),
        distributed.LocalCluster(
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


def _visible_gpus(devices: str) -> list[str]:
    """For each GPU of --devices, what CUDA_VISIBLE_DEVICES calls it."""
    backends.require("cuda")
    numbers = [str(gpu.index) for gpu in backends.gpus()]
    chosen = numbers if devices.strip().lower() == "all" else [entry.strip() for entry in devices.split(",")]
    if not set(chosen) <= set(numbers):
        raise InputError(f"--devices takes all, or some of {','.join(numbers)}; got {devices!r}")
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(numbers)).split(",")
    return [names[int(number)].strip() for number in dict.fromkeys(chosen)]
