"""NVRTC compiles each kernel, as the scorer hands it to CuPy, for every GPU that it serves."""

import re
from unittest import mock

import numpy as np
import pytest

from gpu_iforest.backends import score_rows
from tests.forests import random_forest

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # a block's most
DEFAULT_STACK_BYTES = 1024  # with more, the driver enlarges every thread's stack


def fetched(program, what):
    buffer = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.decode()


def compiled(machine, capability, forest, output="score"):
    """The name and assembler's report of the kernel that would score this forest."""
    machine.capability, machine.shared_memory = capability, SHARED_KIB[capability] << 10
    with mock.patch("gpu_iforest.backends.cuda.engines.prove"):  # nothing is launched
        score_rows(forest, np.empty((0, forest.features)), output, "cuda")
    kernel = machine.kernels[-1]
    options = (*kernel.options, *CUPY_OPTIONS, f"-arch=sm_{capability}", "--ptxas-options=-v")
    _, program = nvrtc.nvrtcCreateProgram(kernel.code.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = fetched(program, "ProgramLog")
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS and "warning" not in log, log
    ptx = re.sub(r"fma.*/\* exact \*/", "", fetched(program, "PTX"))
    nvrtc.nvrtcDestroyProgram(program)
    assert not re.search(r"\b(fma|mad)\.\S*f(32|64)|cvt\S*\.ftz\S*\.f64", ptx), "it would round unlike NumPy"
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= DEFAULT_STACK_BYTES
    return kernel.name, log


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize(
    ("kind", "features", "kernel"),
    [
        ("axis", 16, "axis_walk"),
        ("axis", 100, "axis_walk"),
        ("envelope", 16, "project_walk"),
        ("level", 100, "sparse_walk"),
        ("node", 16, "prepare"),
    ],
)
def test_every_kernel_compiles_for_every_gpu(machine, capability, kind, features, kernel):
    name, _ = compiled(machine, capability, random_forest(kind, features, trees=100, terms=4))
    assert name == ("sparse_walk" if (kernel, capability) == ("project_walk", 75) else kernel)


@pytest.mark.parametrize("kind", ["axis", "level", "envelope"])
def test_the_usual_forests_spill_no_registers(machine, kind):
    _, log = compiled(machine, 90, random_forest(kind, features=16, trees=100))
    assert " 0 bytes spill stores" in log


@pytest.mark.parametrize(
    ("kind", "features", "trees", "depth", "output", "kernel"),
    [
        ("axis", 1, 1, 1, "score", "axis_walk"),
        ("axis", 300, 9, 14, "score", "axis_walk"),
        ("axis", 5, 9, 8, "trees", "prepare"),
        ("envelope", 1, 1, 1, "score", "project_walk"),
        ("envelope", 26, 300, 8, "score", "project_walk"),
        ("envelope", 32, 9, 14, "score", "project_walk"),
        ("envelope", 384, 9, 8, "score", "project_walk"),
        ("envelope", 512, 9, 8, "score", "sparse_walk"),
        ("envelope", 1500, 9, 8, "score", "sparse_walk"),
        ("envelope", 2000, 9, 8, "score", "prepare"),
    ],
)
def test_unusual_shapes_compile(machine, kind, features, trees, depth, output, kernel):
    forest = random_forest(kind, features, trees, depth, terms=100)
    assert compiled(machine, 90, forest, output)[0] == kernel
