"""Which backend is quickest for a job, counting the time that each takes to start.

The costs here are rough: they have only to put the backends in the right order.
"""

import warnings
from collections.abc import Callable
from typing import Any

from gpu_iforest.backends import cpu, devices
from gpu_iforest.backends.cpu import storage
from gpu_iforest.errors import BackendError, BackendWarning, InputError
from gpu_iforest.forest import Forest

BACKENDS = ("auto", "cuda", "cpu", "numpy")
CUDA_START_SECONDS = 1.5  # importing CuPy and making a context
CUDA_FOREST_SECONDS = 0.8  # packing a forest, compiling its kernel (0.5 to 1 s), and proving it
CUDA_CALL_SECONDS = 150e-6  # two copies, a launch, and one thread block's walk
SMALL_WORK = 1_500_000  # what a started CPU does in that time, so that there is nothing to weigh

_forgone = dict.fromkeys(BACKENDS[1:], 0.0)  # seconds that each would have saved, had it been started
_ruled_out: set[str] = set()


class _Automatic(str):
    """A name as "auto" chose it, which callers hand on.

    "numpy" gives way if the job proves larger than it seemed, as when it explains its alerts; "cpu" while
    its kernels are being compiled; and "cuda" if the card proves wrong.
    """


_AUTOMATIC = {name: _Automatic(name) for name in BACKENDS[1:]}


def require(backend: str) -> None:
    """Refuse a backend that is unknown, or that can't run here."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend != "auto" and (reason := devices.unusable(backend)):
        raise BackendError(f'the {backend} backend can\'t run: {reason}. Backend "auto" uses what can')


def choose(backend: str, forest: Forest, rows: int, device_input: bool = False) -> str:
    """The backend that will score `rows` rows: `backend` itself, unless that is "auto".

    "auto" starts a backend once the time that it would have saved, on this call and those before,
    covers its start-up. A job that scores in batches should ask once, with its total rows.
    """
    if isinstance(backend, _Automatic):
        if backend != "numpy" and backend not in _ruled_out:
            return backend
        if backend == "cuda" and "cpu" not in _ruled_out:
            return _AUTOMATIC["cpu"]
    elif backend != "auto":
        require(backend)
        return backend
    if device_input and "cuda" in forest.cache and "cuda" not in _ruled_out:
        return _AUTOMATIC["cuda"]
    if "cpu" in forest.cache and not device_input and rows * _row_work(forest) < SMALL_WORK:
        return _AUTOMATIC["cpu"]
    if "cuda" not in _ruled_out and (reason := devices.evident_obstacle()):
        _rule_out("cuda", reason)
    running = _running_seconds(forest, rows)
    name = "cuda" if device_input and "cuda" in running else _quickest(running, forest)
    if name == "cuda" and (reason := devices.unusable(name)):
        _rule_out(name, reason)
        return choose(backend, forest, rows, device_input)
    for other, seconds in running.items():
        _forgone[other] = 0 if other == name else _forgone[other] + max(0, running[name] - seconds)
    return _AUTOMATIC[name]


def started(chosen: str, make: Callable[..., Any], *parts: Any) -> Any:
    """The scorer `make(*parts)`. None if "auto" chose the CPU's kernels, and they can't be had at once."""
    if chosen != "cpu" or not isinstance(chosen, _Automatic):
        return make(*parts)
    if "cpu" in _ruled_out:
        return None
    try:
        return make(*parts, wait=False)
    except storage.NotReadyError:
        return None
    except (ImportError, OSError) as error:
        _rule_out("cpu", devices.unusable("cpu") or str(error))
        return None


def distrust(chosen: str, error: BackendError) -> None:
    """After a failed self-check: if "auto" chose the card, warn and choose it no more. Otherwise raise."""
    if not isinstance(chosen, _Automatic):
        raise error
    if "cuda" not in _ruled_out:
        _rule_out("cuda", str(error))


def _row_work(forest: Forest) -> int:
    return len(forest.trees) * forest.trees.depth + 16 * forest.features


def _rule_out(name: str, reason: str) -> None:
    _ruled_out.add(name)
    if name != "cuda" or devices.gpu_expected():
        warnings.warn(f"Scoring without the {name} backend, as {reason}", BackendWarning, stacklevel=3)


def _quickest(running: dict[str, float], forest: Forest) -> str:
    best, least = "numpy", running["numpy"]
    for name, seconds in running.items():
        if seconds < least and (total := seconds + _owed_seconds(name, forest)) < least:
            best, least = name, total
    return best


def _running_seconds(forest: Forest, rows: int) -> dict[str, float]:
    """What each backend that might run would take, once started, over rows in host memory."""
    walks = rows * len(forest.trees) * forest.trees.depth / 800  # in rows of the default forest
    cells = rows * forest.features
    busy_cores = min(devices.cores() ** 0.8, 1 + rows / 4096)
    seconds = {"numpy": 100e-6 + walks * (7e-6 if forest.normals is None else 3e-6) + cells * 20e-9}
    if "cpu" not in _ruled_out:
        seconds["cpu"] = 10e-6 + (walks * 0.1e-6 + cells * 2e-9) / busy_cores
    if "cuda" not in _ruled_out:
        seconds["cuda"] = CUDA_CALL_SECONDS + walks * 1e-9 + cells * 0.2e-9
        if (
            forest.normals is not None and not forest.level_shared
        ):  # which takes a matmul, and three more launches
            seconds["cuda"] += 50e-6 + walks * 10e-9 + rows * forest.columns * 5e-12
    return seconds


def _owed_seconds(name: str, forest: Forest) -> float:
    """The part of a backend's start-up that earlier calls have not already justified."""
    if name in forest.cache:
        return 0
    if name == "cpu":
        start = cpu.startup_seconds(forest)
    else:
        start = CUDA_FOREST_SECONDS + (0 if devices.cuda_started() else CUDA_START_SECONDS)
    return max(0, start - _forgone[name])
