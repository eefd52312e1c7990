"""Which Dask cluster a job runs on, and whether it can.

`pieces` cuts the inputs up and joins what `worker` makes of each. Those two can't be imported without Dask.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gpu_iforest import backends, extras
from gpu_iforest.errors import InputError
from gpu_iforest.options import Cluster, ScoreOptions, as_flag
from gpu_iforest.pipeline.inputs import Inputs

LOOPBACK = "127.0.0.1"


def check_cluster(cluster: Cluster, inputs: Inputs, options: ScoreOptions) -> None:
    """Refuse what only a local job can do."""
    extras.require("distributed", "dask")
    flag = as_flag(*cluster.given())
    if options.state:
        raise InputError(f"--state can't be used with {flag}")
    if local := [name for name in inputs.given if name in inputs.frames or inputs.is_stream(name)]:
        raise InputError(f"{flag} needs files that workers can open, and {local[0]} is none")
    if cluster.devices is not None and options.backend not in ("auto", "cuda"):
        raise InputError(f"--devices scores on GPUs, so it can't be used with --backend {options.backend}")


@contextmanager
def client_of(cluster: Cluster, gpus: int) -> Iterator[Any]:
    """A Dask client. What is started here is stopped when the block ends."""
    distributed = extras.require("distributed", "dask")
    if isinstance(cluster.scheduler, distributed.Client):
        yield cluster.scheduler
        return
    with ExitStack() as stack:
        target = cluster.scheduler or stack.enter_context(local_cluster(cluster.workers or gpus))
        try:
            client = stack.enter_context(distributed.Client(target, set_as_default=False))
        except (ValueError, OSError) as error:
            raise InputError(f"can't reach the scheduler {target} ({error}); check --scheduler") from None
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


def visible_gpus(devices: str) -> list[str]:
    """For each GPU of --devices, what CUDA_VISIBLE_DEVICES calls it."""
    backends.require("cuda")
    numbers = [str(gpu.index) for gpu in backends.gpus()]
    chosen = numbers if devices.strip().lower() == "all" else [entry.strip() for entry in devices.split(",")]
    if not set(chosen) <= set(numbers):
        raise InputError(f"--devices takes all, or some of {','.join(numbers)}; got {devices!r}")
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(numbers)).split(",")
    return [names[int(number)].strip() for number in dict.fromkeys(chosen)]
