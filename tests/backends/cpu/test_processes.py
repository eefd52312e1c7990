"""The CPU backend among threads and processes, and what it keeps on disk."""

import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gpu_iforest import RobustIsolationForest, TemporalIsolationForest, WindowIsolationForest, backends
from gpu_iforest.backends import cpu
from gpu_iforest.backends.cpu import storage
from gpu_iforest.backends.numpy import serial_blas
from gpu_iforest.pieces import share
from tests.forests import awkward_rows, random_forest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX permissions")

BUILD = (b"machine code", {"tile_rows": 32})
PREAMBLE = """
import os, sys
import numpy as np
from gpu_iforest.backends import cpu, score_rows
from tests.forests import awkward_rows, random_forest

cpu.cores = lambda: 3
forest = random_forest("axis", trees=100)
rows = awkward_rows(forest, 5000)
expected = score_rows(forest, rows, backend="numpy")

def agrees():
    return np.array_equal(cpu.scorer(forest)(rows, "score"), expected, equal_nan=True)
"""


def printed_by(script):
    command, root = [sys.executable, "-c", PREAMBLE + script], Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """An empty home and temporary folder, for this process and its children."""
    home, temporary = tmp_path / "home", tmp_path / "temporary"
    temporary.mkdir()
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in (("HOME", home), ("USERPROFILE", home), ("TMPDIR", temporary)):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return home, temporary


def test_with_an_unwritable_home_numba_is_needed_only_once(folders, monkeypatch):
    home, temporary = folders
    home.touch()  # Nothing can be made beneath a file, even by root.
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    script = "print(agrees(), 'numba' in sys.modules)"
    assert printed_by(script) == ["True", "True"]
    assert printed_by(script) == ["True", "False"]
    assert len(list(temporary.glob("*/*.kernel"))) == 1


AUTO = """
import warnings
from gpu_iforest.backends.cpu import storage
many = np.tile(rows, (20, 1))

def auto_agrees():
    return np.array_equal(score_rows(forest, many), np.tile(expected, 20), equal_nan=True)
"""


def test_a_first_job_scores_with_numpy_while_another_process_compiles(folders):
    script = """
print(auto_agrees(), ("cpu", None) in forest.cache)
storage._waiters[os.getpid()].join()
print(auto_agrees(), ("cpu", None) in forest.cache, "numba" in sys.modules)
"""
    assert printed_by(AUTO + script) == ["True", "False", "True", "True", "False"]
    assert [file.suffix for file in folders[0].rglob("walk.*")] == [".kernel"]


def test_auto_warns_and_goes_on_with_numpy_where_numba_is_broken(folders, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    script = f"""
sys.path.insert(0, {str(tmp_path)!r})
with warnings.catch_warnings(record=True) as caught:
    first = auto_agrees()
    storage._waiters[os.getpid()].join()
    print(first, auto_agrees(), auto_agrees(), sum("older NumPy" in str(each.message) for each in caught))
"""
    assert printed_by(AUTO + script) == ["True", "True", "True", "1"]


def test_the_default_forests_two_kernels_are_compiled_together(folders, monkeypatch):
    monkeypatch.setattr(storage, "kernel", (compiled := []).append)
    monkeypatch.setattr(storage.gc, "disable", lambda: None)
    for kernel in ("walk.oblique", "walk.axis"):
        storage.reserve(kernel)
        storage.main(kernel)
    assert compiled == ["walk.oblique", "temporal.series", "walk.axis"]
    assert not list(folders[0].rglob("*.compiling"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(("spare", "backend"), [(100, "auto"), (100, "cpu"), (250, "cpu")])
def test_too_little_memory_to_load_or_compile_a_kernel_is_a_memory_error(folders, spare, backend):
    script = f"""
import resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({spare} << 20), -1))
try:
    score_rows(forest, np.tile(rows, (20, 1)), backend={backend!r})
except MemoryError as error:
    print(error)
"""
    assert "kernels" in printed_by(script)


def test_one_process_at_a_time_compiles_a_kernel_unless_it_was_killed(folders, monkeypatch):
    assert [storage.reserve("axis"), storage.reserve("axis"), storage.reserve("other")] == [
        True,
        False,
        True,
    ]
    storage.release("axis")
    assert storage.reserve("axis")
    monkeypatch.setattr(storage, "LONGEST_COMPILE", -1)
    assert storage.reserve("axis")


@pytest.mark.parametrize("kind", [RobustIsolationForest, TemporalIsolationForest, WindowIsolationForest])
def test_kernels_take_over_in_the_middle_of_an_array(kind, monkeypatch):
    rows, starts = np.random.default_rng(0).normal(size=(9000, 3)).cumsum(axis=0), np.array([40, 2100, 8990])
    detector = kind(n_estimators=6, random_state=0, backend="numpy").fit(rows[:600]).detector_
    expected, asked = detector.evaluate(rows, "score", "numpy", starts=starts), []

    def ready_in_the_end(name, wait, kernel=storage.kernel):
        asked.append(name)
        if len(asked) <= 2:
            raise storage.NotReadyError
        return kernel(name)

    monkeypatch.setattr(storage, "kernel", ready_in_the_end)
    monkeypatch.setattr(backends, "MEANWHILE_CELLS", 1500)
    chosen = backends.choose("auto", detector.forest, 10**6)
    np.testing.assert_array_equal(detector.evaluate(rows, "score", chosen, 1, starts), expected)
    assert asked.count(asked[0]) == 3


def test_a_kernel_is_read_only_by_the_machine_and_source_that_made_it(folders, monkeypatch):
    storage.write("axis", "one machine", BUILD)
    assert storage.read("axis", "one machine") == BUILD
    assert storage.read("axis", "another") is None
    monkeypatch.setattr(storage, "_version", lambda: "newer")
    assert storage.read("axis", "one machine") is None


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_damaged_kernel_is_not_read(folders, length):
    storage.write("axis", "machine", BUILD)
    (file,) = folders[0].rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:length])
    assert storage.read("axis", "machine") is None


@posix_only
def test_a_folder_that_others_can_write_to_is_not_used(folders):
    home, temporary = folders
    home.touch()
    storage.write("axis", "machine", BUILD)
    (folder,) = temporary.iterdir()
    folder.chmod(0o777)
    storage.write("oblique", "machine", BUILD)
    assert storage.read("axis", "machine") is None
    assert len(list(folder.iterdir())) == 1


@posix_only
def test_score_fork_score():
    script = """
print(agrees(), flush=True)
if not os.fork():
    print(agrees(), flush=True)
    os._exit(0)
os.wait()
print(agrees())
"""
    assert printed_by(script) == ["True"] * 3


def test_scoring_while_the_interpreter_closes():
    assert printed_by("import atexit; agrees(); atexit.register(lambda: print(agrees()))") == ["True"]


def test_several_callers_share_a_scorer():
    forest = random_forest("envelope", trees=100)
    scorer, batches = cpu.scorer(forest), [awkward_rows(forest, 4000, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as callers:
        together = list(callers.map(lambda rows: scorer(rows, "score"), batches))
    np.testing.assert_array_equal(together, [scorer(rows, "score", 1) for rows in batches])


@pytest.mark.parametrize("threads", [1, 2])
def test_every_chunk_is_taken_once_by_at_most_the_threads_allowed(threads):
    taken = []
    share(
        lambda chunks: taken.extend((chunk, threading.get_ident()) for chunk in chunks), range(999), threads
    )
    assert sorted(chunk for chunk, _ in taken) == list(range(999))
    assert len({thread for _, thread in taken}) <= threads


def test_overlapping_callers_leave_blas_its_threads():
    def counts():
        return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

    with threadpool_limits(2, "blas"):
        before, first, second = counts(), serial_blas(), serial_blas()
        first.__enter__()
        second.__enter__()
        assert all(count == 1 for count in before) or 1 in counts()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        assert counts() == before
