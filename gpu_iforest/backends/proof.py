"""A card proves itself before it is trusted: whatever is set up on one must first give NumPy's bits.

Call `prove` before their first real rows, for each compiled kernel and each matmul on each device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from gpu_iforest.backends import devices
from gpu_iforest.errors import BackendError
from gpu_iforest.forest import Scaling

ORDINARY_ROWS = 64  # whole warps, since one with no gap takes a path of its own
GAP_SHARES = (0.1, 0.1, 0.3, 0.6) * 4 + (1,)
EXTREMES = (np.inf, -np.inf, 3e38, -3e38, 1e6, -1e6, 1e-40, -1e-40, 0.0, -0.0)


class WrongCardError(BackendError):
    """A GPU's results are not NumPy's, or it could give none."""


def probe_rows(features: int, scaling: Scaling | None = None) -> np.ndarray:
    """Fixed float64 rows: ordinary ones for this scaling, then some with gaps, then some with extremes."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((ORDINARY_ROWS + len(GAP_SHARES) + len(EXTREMES), features))
    rows *= rng.uniform(0.1, 1.5, (len(rows), 1))
    if scaling is not None:
        with np.errstate(over="ignore"):
            rows = rows / scaling.scale + scaling.center
    gapped, extreme = np.split(rows[ORDINARY_ROWS:], [len(GAP_SHARES)])
    gapped[rng.random(gapped.shape) < np.array(GAP_SHARES)[:, None]] = np.nan
    extreme[np.arange(len(extreme)), rng.integers(features, size=len(extreme))] = EXTREMES
    return rows


def prove(what: str, on_card: Callable[[Any], Any], oracle: Callable[[Any], Any], rows: np.ndarray) -> None:
    """Raise WrongCardError unless the current device agrees with the oracle on `rows`, in both dtypes.

    `on_card` takes and returns CuPy arrays, and `oracle` NumPy arrays. `what` names the former to users.
    """
    cupy = import_module("cupy")
    for dtype in (np.float32, np.float64):
        with np.errstate(over="ignore", invalid="ignore"):
            probe = rows.astype(dtype)
            same = np.array_equal(on_card(cupy.asarray(probe)).get(), oracle(probe), equal_nan=True)
        if not same:
            raise _failure(f"{what} does not give NumPy's results")


@contextmanager
def on_trial() -> Iterator[None]:
    """A kernel that won't compile or launch, or a library that won't load, fails the self-check too."""
    try:
        yield
    except (BackendError, MemoryError):
        raise
    except Exception as error:  # CuPy, NVRTC, cuBLAS and the driver each fail with classes of their own.
        cause = " ".join(str(error).split())[:300]
        raise _failure(f"it could not run the forest ({type(error).__name__}: {cause})") from error


def _failure(reason: str) -> WrongCardError:
    card = devices.current_gpu()
    return WrongCardError(
        f"GPU {card.index} ({card.name}) failed its self-check: {reason}. "
        'Check the card, its driver and CUDA\'s libraries; backend "cpu" gives the right results meanwhile'
    )
