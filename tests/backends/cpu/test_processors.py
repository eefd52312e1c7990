"""The kernels for processors other than this one, as far as this one can run them."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

HAS_AVX2 = llvm.get_process_triple().startswith("x86_64") and llvm.get_host_cpu_features().get("avx2")


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("generic", ""),
        pytest.param("haswell", "+avx2,+fma", marks=pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")),
    ],
)
def test_parity_with_narrower_vectors(name, features):
    command = [sys.executable, "-m", "pytest", "-qx", str(Path(__file__).with_name("test_parity.py"))]
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(not HAS_AVX2, reason="needs an x86-64 LLVM")
def test_the_avx512_kernel_compiles():
    """Few test machines could run it."""
    script = "from gpu_iforest.backends.cpu.compiler import build; print(build('kernels.oblique').sizes)"
    settings = {"NUMBA_CPU_NAME": "cascadelake", "NUMBA_CPU_FEATURES": "+avx2,+avx512bw,+avx512vnni"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert "'tile_rows': 128" in result.stdout, result.stderr
