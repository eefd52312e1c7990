"""NVRTC compiles each kernel, as the scorer hands it to CuPy, for every GPU that it serves."""

import pickle
import re
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from gpu_iforest import backends
from gpu_iforest.backends import score_rows, score_series
from gpu_iforest.detectors import Settings, fit
from tests.forests import random_forest, random_series

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # a block's most
OWN_KERNELS = {
    "deep": ("feed", "layers", "gather_walk"),
    "functional": ("feed", "mix"),
    "window": ("windows",),
    "temporal": ("views", "pool"),
}
DEFAULT_STACK_BYTES = 1024  # with more, the driver enlarges every thread's stack


def fetched(program, what):
    buffer = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.decode()


def set_up(machine, capability, score):
    """The kernels that `score` hands to CuPy on this GPU. Nothing is launched."""
    machine.capability, machine.shared_memory = capability, SHARED_KIB[capability] << 10
    with ExitStack() as stack:
        for module in ("engines", "maps", "temporal"):
            stack.enter_context(
                mock.patch.object(import_module(f"gpu_iforest.backends.cuda.{module}"), "prove")
            )
        score()
    return {kernel.name: kernel for kernel in machine.kernels if kernel.name != "probe"}


def compiled(machine, capability, forest, output="score"):
    """The assembler's report on each kernel that would score this forest."""
    score = partial(score_rows, forest, np.empty((0, forest.features)), output, "cuda")
    return {name: report(kernel, capability) for name, kernel in set_up(machine, capability, score).items()}


def report(kernel, capability):
    options = (*kernel.options, *CUPY_OPTIONS, f"-arch=sm_{capability}", "--ptxas-options=-v")
    _, program = nvrtc.nvrtcCreateProgram(kernel.code.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = fetched(program, "ProgramLog")
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS and "warning" not in log, log
    ptx = re.sub(r"fma.*/\* exact \*/", "", fetched(program, "PTX"))
    nvrtc.nvrtcDestroyProgram(program)
    assert not re.search(r"\b(fma|mad)\.\S*f(32|64)|cvt\S*\.ftz\S*\.f64", ptx), "it would round unlike NumPy"
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= DEFAULT_STACK_BYTES
    return log


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize(
    ("kind", "features", "kernel"),
    [
        ("axis", 16, "axis_walk"),
        ("axis", 100, "axis_walk"),
        ("envelope", 16, "project_walk"),
        ("level", 100, "sparse_walk"),
        ("node", 16, "prepare gather_walk"),
    ],
)
def test_every_kernel_compiles_for_every_gpu(machine, capability, kind, features, kernel):
    names = compiled(machine, capability, random_forest(kind, features, trees=100, terms=4))
    assert " ".join(names) == ("sparse_walk" if (kernel, capability) == ("project_walk", 75) else kernel)


@cache
def pickled(method):
    x = np.random.default_rng(0).normal(size=(600, 6))
    return pickle.dumps(fit(x, Settings(method, n_estimators=8, random_state=0), backend="numpy"))


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("method", OWN_KERNELS)
def test_each_kinds_own_kernels_compile_for_every_gpu(machine, capability, method):
    detector = pickle.loads(pickled(method))  # a copy, with nothing set up on any device
    kernels = set_up(machine, capability, partial(detector.evaluate, np.empty((0, 6)), backend="cuda"))
    for name in OWN_KERNELS[method]:
        assert " 0 bytes spill stores" in report(kernels[name], capability)


def test_no_kernel_is_left_out_here_or_by_the_sanitizer():
    package = Path(backends.__file__).parent
    kernels = {path.stem for path in package.glob("cuda/kernels/*.cu")}
    assert kernels == {"prepare", "axis_walk", "project_walk", "sparse_walk"}.union(*OWN_KERNELS.values())
    watched = re.search(r"regex=([^']+)", (package.parents[1] / "scripts/test_gpu.sh").read_text())[1]
    assert all(re.search(watched, name) for name in kernels)


@pytest.mark.parametrize("kind", ["axis", "level", "envelope"])
def test_the_usual_forests_spill_no_registers(machine, kind):
    (log,) = compiled(machine, 90, random_forest(kind, features=16, trees=100)).values()
    assert " 0 bytes spill stores" in log


@pytest.mark.parametrize(
    ("sensors", "capability"), [(16, 90), (24, 90), (32, 90), (51, 90), (128, 90), (51, 75)]
)
def test_the_default_forest_spills_no_registers(machine, sensors, capability):
    forest = random_series(sensors)
    kernels = set_up(
        machine, capability, partial(score_series, forest, np.empty((0, sensors)), backend="cuda")
    )
    assert len(kernels) == 3
    assert all(" 0 bytes spill stores" in report(kernel, capability) for kernel in kernels.values())


@pytest.mark.parametrize(
    ("kind", "features", "trees", "depth", "output", "kernel"),
    [
        ("axis", 1, 1, 1, "score", "axis_walk"),
        ("axis", 300, 9, 14, "score", "axis_walk"),
        ("axis", 5, 9, 8, "trees", "prepare gather_walk"),
        ("envelope", 1, 1, 1, "score", "project_walk"),
        ("envelope", 26, 300, 8, "score", "project_walk"),
        ("envelope", 32, 9, 14, "score", "project_walk"),
        ("envelope", 384, 9, 8, "score", "project_walk"),
        ("envelope", 512, 9, 8, "score", "sparse_walk"),
        ("envelope", 1500, 9, 8, "score", "sparse_walk"),
        ("envelope", 2000, 9, 8, "score", "prepare gather_walk"),
    ],
)
def test_unusual_shapes_compile(machine, kind, features, trees, depth, output, kernel):
    forest = random_forest(kind, features, trees, depth, terms=100)
    assert " ".join(compiled(machine, 90, forest, output)) == kernel
