"""Which backend "auto" takes, and what users are told when the GPU can't be used."""

import multiprocessing
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from gpu_iforest.backends import choose, describe, devices, gpus, unusable
from gpu_iforest.errors import BackendError, BackendWarning, InputError
from tests.backends.cuda import stand_in
from tests.backends.cuda.stand_in.state import CUDARuntimeError
from tests.forests import random_forest

HUGE = 10**11

pytestmark = pytest.mark.filterwarnings("error::gpu_iforest.errors.BackendWarning")


@pytest.fixture
def forest(monkeypatch):
    monkeypatch.setattr("gpu_iforest.backends.cpu.startup_seconds", lambda forest: 0.4)
    monkeypatch.setattr(devices, "cores", lambda: 8)
    return random_forest("level", features=16, trees=100)


def raising(error):
    def call(*_):
        raise error

    return call


def test_a_tiny_job_loads_no_compiler():
    code = (
        "import sys; from gpu_iforest.backends import score_rows; from tests.forests import *;"
        "forest = random_forest('level'); score_rows(forest, awkward_rows(forest));"
        "print({'cupy', 'numba', 'llvmlite'} & set(sys.modules))"
    )
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "set()"


def test_larger_jobs_justify_slower_starts(machine, forest):
    assert [choose("auto", forest, rows) for rows in (0, 100, 10**6)] == ["numpy", "numpy", "cpu"]
    assert not devices.cuda_started()
    assert choose("auto", forest, HUGE) == "cuda"


def test_repeated_small_jobs_pay_for_a_start_in_the_end(machine, forest):
    names = [choose("auto", forest, 10_000) for _ in range(30)]
    assert names[:5] == ["numpy"] * 5 and "cpu" in names


def test_a_job_that_was_given_numpy_leaves_it_once_it_proves_large(machine, forest):
    chosen = choose("auto", forest, 100)
    assert (chosen, choose(chosen, forest, 10**6), choose("numpy", forest, 10**6)) == (
        "numpy",
        "cpu",
        "numpy",
    )


def test_a_backend_that_is_loaded_costs_nothing_to_start(machine, forest):
    forest.cache["cpu"] = forest.cache["cuda"] = object()
    assert [choose("auto", forest, rows) for rows in (1, 1000, 100_000)] == ["cpu", "cpu", "cuda"]


def test_rows_on_a_device_stay_there(machine, forest):
    assert choose("auto", forest, 1, device_input=True) == "cuda"


def test_a_gpu_that_would_need_several_kernels_loses_to_many_cores(machine, forest, monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 48)
    assert choose("auto", random_forest("node", features=16, trees=1000), HUGE) == "cpu"
    assert choose("auto", forest, HUGE) == "cuda"


def test_an_unknown_backend_is_refused(forest):
    with pytest.raises(InputError, match="auto, cuda, cpu, numpy"):
        choose("gpu", forest, 1)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "remedy"),
    [
        (devices, "_has_cupy", lambda: False, r"CuPy is not installed.*pip install"),
        (devices, "_has_driver", lambda: False, r"no NVIDIA driver.*install it"),
        (stand_in.cuda.runtime, "getDeviceCount", raising(CUDARuntimeError(35)), r"too old.*update"),
        (stand_in.cuda.runtime, "getDeviceCount", raising(CUDARuntimeError(100)), r"no GPU.*nvidia-smi"),
        (stand_in.cuda.runtime, "free", raising(CUDARuntimeError(3)), r"forked.*spawn"),
        (stand_in.RawKernel, "compile", raising(RuntimeError("no libnvrtc")), r"libnvrtc.*\[ctk\]"),
    ],
)
def test_an_unusable_gpu_is_explained(machine, forest, monkeypatch, owner, name, replacement, remedy):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.warns(BackendWarning, match=remedy) as caught:
        assert [choose("auto", forest, HUGE) for _ in range(3)] == ["cpu"] * 3
    assert len(caught) == 1
    with pytest.raises(BackendError, match=remedy):
        choose("cuda", forest, 1)
    assert gpus() == [] and describe()["cuda"].startswith("unusable")


def test_a_machine_with_no_gpu_is_silent(machine, forest, monkeypatch):
    for name in ("_has_driver", "_has_cupy", "_has_card"):
        monkeypatch.setattr(devices, name, lambda: False)
    assert choose("auto", forest, HUGE) == "cpu"
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        choose("cuda", forest, 1)


def test_gpus_hidden_on_purpose_are_not_missed(machine, forest):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert choose("auto", forest, HUGE) == "cpu"


def test_cupy_keeps_kernels_in_memory_when_it_has_no_cache_folder(machine, tmp_path):
    (tmp_path / "file").touch()
    os.environ["CUPY_CACHE_DIR"] = str(tmp_path / "file" / "cache")
    assert unusable("cuda") is None
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1" and Path(os.environ["CUPY_CACHE_DIR"]).is_dir()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_gpu_and_says_why(machine, forest):
    def child(answers):
        with warnings.catch_warnings(record=True, action="always") as caught:
            answers.put((choose("auto", forest, HUGE), [str(warning.message) for warning in caught]))

    assert choose("auto", forest, HUGE) == "cuda"
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    process = context.Process(target=child, args=(answers,))
    process.start()
    name, (message,) = answers.get(timeout=60)
    process.join()
    assert name == "cpu" and "spawn" in message


def test_devices_are_described(machine):
    assert describe()["cuda"].endswith("; 1: Stand-in, compute capability 9.0, 8 GiB")
