"""NVRTC compiles each kernel, as the scorer hands it to CuPy, for every GPU that it serves."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from gpu_iforest import backends
from gpu_iforest.backends import score_rows
from gpu_iforest.detectors import Settings, fit
from tests.forests import random_forest

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # a block's most. 8.7 and 8.9 repeat two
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
    machine.capability, machine.shared_memory, machine.kernels = capability, SHARED_KIB[capability] << 10, []
    import_module("gpu_iforest.backends.cuda.engines")._kernel.cache_clear()
    with ExitStack() as stack:
        for module in ("engines", "maps", "temporal"):
            stack.enter_context(
                mock.patch.object(import_module(f"gpu_iforest.backends.cuda.{module}"), "prove")
            )
        score()
    return {kernel.name: kernel for kernel in machine.kernels if kernel.name != "probe"}


def copied(record):
    """With nothing set up on any device."""
    return pickle.loads(pickle.dumps(record))


def kernels_of(machine, capability, forest, output="score"):
    rows = np.empty((0, forest.features))
    return set_up(machine, capability, partial(score_rows, copied(forest), rows, output, "cuda"))


def reports(kernels):
    """The assembler's report on each (kernel, capability), on every core."""
    nvrtc.nvrtcVersion()  # loads the library, which two threads can't do at once
    with ThreadPoolExecutor(backends.cores()) as pool:
        return list(pool.map(lambda pair: report(*pair), kernels))


def assert_no_spills(kernels):
    for (kernel, capability), log in zip(kernels, reports(kernels), strict=True):
        assert " 0 bytes spill stores" in log, (kernel.name, capability, kernel.code.partition("#line")[0])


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
def test_every_kernel_compiles_for_every_gpu(machine, kind, features, kernel):
    forest, every = random_forest(kind, features, trees=100, terms=4), []
    for capability in SHARED_KIB:
        found = kernels_of(machine, capability, forest)
        assert " ".join(found) == ("sparse_walk" if (kernel, capability) == ("project_walk", 75) else kernel)
        every += [(each, capability) for each in found.values()]
    reports(every)


@pytest.mark.parametrize("method", OWN_KERNELS)
def test_each_kinds_own_kernels_compile_for_every_gpu(machine, method):
    x, every = np.random.default_rng(0).normal(size=(600, 6)), []
    detector = fit(x, Settings(method, n_estimators=8, random_state=0), backend="numpy")
    for capability in SHARED_KIB:
        found = set_up(machine, capability, partial(copied(detector).evaluate, x[:0], backend="cuda"))
        every += [(found[name], capability) for name in OWN_KERNELS[method]]
    assert_no_spills(every)


def test_no_kernel_is_left_out_here_or_by_the_sanitizer():
    package = Path(backends.__file__).parent
    kernels = {path.stem for path in package.glob("cuda/kernels/*.cu")}
    assert kernels == {"prepare", "axis_walk", "project_walk", "sparse_walk"}.union(*OWN_KERNELS.values())
    watched = re.search(r"regex=([^']+)", (package.parents[1] / "scripts/test_gpu.sh").read_text())[1]
    assert all(re.search(watched, name) for name in kernels)


@pytest.mark.parametrize("kind", ["axis", "level", "envelope"])
def test_the_usual_forests_spill_no_registers(machine, kind):
    (kernel,) = kernels_of(machine, 90, random_forest(kind, features=16, trees=100)).values()
    assert_no_spills([(kernel, 90)])


@pytest.mark.parametrize("features", [72, 128])
def test_the_sparse_walk_spills_no_registers_on_any_gpu(machine, features):
    forest = random_forest("envelope", features, trees=100, terms=2)
    assert_no_spills([(kernels_of(machine, each, forest)["sparse_walk"], each) for each in SHARED_KIB])


@pytest.mark.parametrize(
    ("sensors", "capability"),
    [(16, 90), (24, 90), (32, 90), (51, 90), (64, 90), (128, 90), (51, 75), (51, 86), (24, 120)],
)
def test_the_default_forest_spills_no_registers(machine, sensors, capability):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, sensors)) @ rng.normal(size=(sensors, sensors))
    detector = fit(x, Settings("temporal", random_state=0), backend="numpy")
    assert len(set_up(machine, capability, partial(detector.evaluate, x[:0], backend="cuda"))) == 3
    assert_no_spills([(kernel, capability) for kernel in machine.kernels if kernel.name != "probe"])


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
    found = kernels_of(machine, 90, random_forest(kind, features, trees, depth, terms=100), output)
    assert " ".join(found) == kernel
    reports([(each, 90) for each in found.values()])
