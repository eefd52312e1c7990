"""The kernels for processors other than this one, as far as this one can run them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from gpu_iforest.backends import cores
from gpu_iforest.backends.cpu import storage, target

HAS_AVX2 = llvm.get_process_triple().startswith("x86_64") and llvm.get_host_cpu_features().get("avx2")


def run_as(name, features, *arguments):
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True
    )


def test_parity_with_narrower_vectors(tmp_path):
    def parity(name, features):
        tests = Path(__file__).with_name("test_parity.py")
        return run_as(name, features, "-m", "pytest", "-qx", tests, "--basetemp", tmp_path / name)

    processors = {"generic": ""} | ({"haswell": "+avx2,+fma"} if HAS_AVX2 else {})
    with ThreadPoolExecutor(cores()) as pool:
        for name, result in zip(processors, pool.map(parity, processors, processors.values()), strict=True):
            assert result.returncode == 0, name + result.stdout + result.stderr


@pytest.mark.skipif(not HAS_AVX2, reason="needs an x86-64 LLVM")
def test_the_avx512_kernel_compiles():
    """Few test machines could run it. Those that can have done so."""
    if target.VNNI:
        assert storage.kernel("walk.oblique").sizes["tile_rows"] == 128
        return
    script = "from gpu_iforest.backends.cpu.compiler import build; print(build('walk.oblique')[1])"
    result = run_as("cascadelake", "+avx2,+avx512bw,+avx512vnni", "-c", script)
    assert "'tile_rows': 128" in result.stdout, result.stderr
