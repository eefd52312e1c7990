import os
import shutil
import sys
from functools import cache
from importlib import import_module
from unittest import mock

import pytest

from gpu_iforest import backends
from gpu_iforest.backends import choice, devices
from tests.backends.cuda import stand_in
from tests.backends.cuda.stand_in import state


def forget_cuda_modules():
    names = [name for name in sys.modules if name.startswith("gpu_iforest.backends.cuda")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A process that has started nothing yet, on a machine whose CuPy is the stand-in."""
    vars(state.machine).update(vars(state.Machine()))
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    for name in ("_has_driver", "_has_cupy", "_has_card"):
        monkeypatch.setattr(devices, name, lambda: True)
    monkeypatch.setattr(devices, "_start_cuda", cache(devices._start_cuda.__wrapped__))
    monkeypatch.setattr(backends, "_prove_once", cache(backends._prove_once.__wrapped__))
    monkeypatch.setattr(devices, "_cuda_process", None)
    monkeypatch.setattr(choice, "_forgone", dict.fromkeys(choice._forgone, 0.0))
    monkeypatch.setattr(choice, "_ruled_out", set())
    monkeypatch.setattr(backends, "cuda", getattr(backends, "cuda", None), raising=False)
    real = forget_cuda_modules()
    with mock.patch.dict(os.environ, CUPY_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES="0,1"):
        yield state.machine
    forget_cuda_modules()
    sys.modules.update(real)


@pytest.fixture
def host(machine):
    """The same, for tests that launch kernels."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running the kernels on the host needs Linux and g++")
    return machine


@pytest.fixture(params=["host", pytest.param("device", marks=pytest.mark.gpu)])
def cupy(request):
    """The stand-in, then CuPy itself."""
    if request.param == "host":
        request.getfixturevalue("host")
    elif reason := devices.unusable("cuda"):
        pytest.skip(reason)
    else:
        # Earlier tests' memory would hide overruns from compute-sanitizer, and look taken.
        import_module("cupy").get_default_memory_pool().free_all_blocks()
    return import_module("cupy")
