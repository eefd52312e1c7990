"""What this machine can run, and if it can't, why not and how to mend that."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

COMPILER_BYTES = 400 << 20  # of address space, which loading and running LLVM and Numba take
NVIDIA_PCI_ID = "0x10de"
NOT_INITIALISED, DRIVER_TOO_OLD, NO_DEVICE = 3, 35, 100  # values of cudaError_t

INSTALL = (
    'run pip install "cupy-cuda13x[ctk]", or "cupy-cuda12x[ctk]" if nvidia-smi shows CUDA 12 '
    "or the GPU is older than Turing"
)
NO_DRIVER = "no NVIDIA driver was found: install it, or start the container with --gpus all"
HIDDEN = "CUDA_VISIBLE_DEVICES hides every GPU: unset it"
FORKED = (
    "this process was forked after CUDA had started, and CUDA doesn't survive that: "
    'start processes with multiprocessing.get_context("spawn")'
)


@dataclass(frozen=True)
class Gpu:
    """A CUDA device. `capability` is 90 for 9.0; `memory` and `shared_memory` (a block's most) are bytes."""

    index: int
    name: str
    capability: int
    memory: int
    shared_memory: int

    def __str__(self) -> str:
        version, size = self.capability / 10, self.memory / 2**30
        return f"{self.index}: {self.name}, compute capability {version}, {size:.0f} GiB"


_cuda_process: int | None = None  # the process in which CUDA was started


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_room() -> None:
    """Raise MemoryError unless there is room for the compiler, which otherwise seems to be broken."""
    try:
        mmap.mmap(-1, COMPILER_BYTES, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError("there is too little memory to load the cpu backend's kernels") from None


def cuda_started() -> bool:
    return _cuda_process is not None


def gpu_expected() -> bool:
    """Whether anything suggests that the user would want a GPU used. This starts nothing."""
    return not _hidden() and (_has_cupy() or _has_card())


def evident_obstacle() -> str | None:
    """What keeps CUDA from running, as far as can be told without importing CuPy or starting a GPU."""
    if _cuda_process not in (None, os.getpid()):
        return FORKED
    if _hidden():
        return HIDDEN
    if not _has_driver():
        return NO_DRIVER if gpu_expected() else "no NVIDIA GPU was found"
    return None if _has_cupy() else f"CuPy is not installed: {INSTALL}"


def unusable(name: str) -> str | None:
    """Why a backend can't run here and how to mend that, or None if it can. This loads the backend."""
    if name == "cuda":
        return evident_obstacle() or _start_cuda()
    return _load_numba() if name == "cpu" else None


def gpus() -> list[Gpu]:
    """The devices that the cuda backend can use."""
    count = 0 if unusable("cuda") else import_module("cupy").cuda.runtime.getDeviceCount()
    return [gpu(index) for index in range(count)]


def gpu(index: int) -> Gpu:
    facts = import_module("cupy").cuda.runtime.getDeviceProperties(index)
    capability = 10 * facts["major"] + facts["minor"]
    shared = max(facts["sharedMemPerBlock"], facts["sharedMemPerBlockOptin"])
    return Gpu(index, facts["name"].decode(), capability, facts["totalGlobalMem"], shared)


def current_gpu() -> Gpu:
    return gpu(import_module("cupy").cuda.runtime.getDevice())


def describe() -> dict[str, str]:
    """For each backend, a line on what it would run on, or on why it can't run."""
    hardware = {"cuda": "; ".join(map(str, gpus())), "cpu": f"{cores()} cores", "numpy": "the reference"}
    return {name: f"unusable: {why}" if (why := unusable(name)) else on for name, on in hardware.items()}


def _hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@cache
def _has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or find_spec("cupy") is not None


@cache
def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def _has_card() -> bool:
    """A driver can be installed with no card, and on Linux the bus shows a card that has no driver."""
    if sys.platform != "linux" or Path("/dev/dxg").exists():  # Windows, or Linux on Windows
        return _has_driver()
    with suppress(OSError):
        vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
        return Path("/dev/nvidiactl").exists() or any(NVIDIA_PCI_ID in file.read_text() for file in vendors)
    return False


@cache
def _load_numba() -> str | None:
    """A stored kernel needs only Numba's code loader, which imports in a tenth of the time."""
    stored = import_module("gpu_iforest.backends.cpu.storage").any_stored()
    try:
        import_module("llvmlite.binding" if stored else "numba")
    except (ImportError, OSError) as error:
        require_room()
        return f"Numba can't be imported ({error}): run pip install --upgrade numba"
    return None


def _import_cupy() -> ModuleType:
    """CuPy makes a cache folder on import and writes each kernel there. If it can't, keep them in memory."""
    folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")  # noqa: PTH111
    with suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=str(Path(__file__).parent))
    return import_module("cupy")


@cache
def _start_cuda() -> str | None:
    """Compile and load an empty kernel, which takes CuPy, the driver, a device and NVRTC."""
    global _cuda_process
    try:
        cupy = _import_cupy()
        cupy.cuda.runtime.getDeviceCount()
        _cuda_process = os.getpid()
        cupy.cuda.runtime.free(0)
        cupy.RawKernel('extern "C" __global__ void probe() {}', "probe").compile()
    except Exception as error:  # Each of those layers fails with classes of its own.
        known = {
            NOT_INITIALISED: f"CUDA can't be initialised. Most likely {FORKED}",
            DRIVER_TOO_OLD: f"the NVIDIA driver is too old for this CuPy: update it, or {INSTALL}",
            NO_DEVICE: "the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES",
        }
        cause = " ".join(str(error).replace("==", "").split())[:300]
        other = f"CuPy failed ({cause}): check nvidia-smi, and if CUDA's libraries are missing, {INSTALL}"
        return known.get(getattr(error, "status", 0), other)
    return None


def on_device(rows: object) -> bool:
    return hasattr(rows, "__cuda_array_interface__")
