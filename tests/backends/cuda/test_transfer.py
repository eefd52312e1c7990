"""Rows reach the right device and stream, in chunks, whoever else is scoring."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.backends import score_rows
from gpu_iforest.errors import BackendError
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle
from tests.forests import awkward_rows, random_forest


@pytest.fixture
def small_chunks(cupy, monkeypatch):
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.transfer"), "MAX_CHUNK_BYTES", 12_000)
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.engines"), "CHUNK_CELLS", 1)


@pytest.mark.parametrize("kind", ["axis", "envelope", "node"])
def test_host_arrays_of_any_layout_match_in_chunks(small_chunks, kind):
    forest = random_forest(kind, features=16)
    rows = awkward_rows(forest, 250)
    rows.flags.writeable = False
    repeated = np.broadcast_to(rows[3], (100, 16))
    for view in (rows, np.asfortranarray(rows, np.float32), rows[::-2, ::-1], repeated, rows[:1], rows[:0]):
        assert_matches_oracle(forest, view, ("score", "trees"), threads=3)


def test_callers_can_share_a_forest(small_chunks):
    forest = random_forest("axis", features=16)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_matches_oracle(forest, awkward_rows(forest, seed=seed)), range(8)))


def test_results_come_back_on_the_rows_device_and_stream(cupy):
    forest = random_forest("axis", features=16)
    rows = awkward_rows(forest)
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True):
            there = cupy.asarray(rows)
            with cupy.cuda.Device(0):
                scores = score_rows(forest, there)
            assert scores.device.id == index
            assert_array_equal(scores.get(), score_rows(forest, rows, backend="numpy"))
            assert_array_equal(scores.get(), score_rows(forest, there, backend="numpy").get())


def test_device_rows_are_scored_on_the_current_stream(host):
    forest = random_forest("axis", features=16)
    with stand_in.Stream() as stream:
        score_rows(forest, stand_in.asarray(awkward_rows(forest)))
    assert set(host.launches) == {("axis_walk", 0, stream)}


@pytest.mark.parametrize("cupy", ["host"], indirect=True)
def test_workers_use_the_callers_device_and_keep_their_streams(host, small_chunks):
    forest = random_forest("axis", features=16)
    with stand_in.Device(1):
        assert_matches_oracle(forest, awkward_rows(forest)[:0])
        host.launches.clear()  # of the self-check
        for _ in range(3):
            assert_matches_oracle(forest, awkward_rows(forest), threads=2)
    _, devices, streams = map(set, zip(*host.launches, strict=True))
    assert len(host.launches) > 6 and devices == {1} and len(streams) <= 2


@pytest.mark.parametrize("cupy", ["host"], indirect=True)
def test_workers_outlive_a_call(small_chunks, monkeypatch):
    forest, workers = random_forest("axis", features=16), set()
    monkeypatch.setattr(stand_in.Stream, "synchronize", lambda _: workers.add(threading.current_thread()))
    for _ in range(3):
        assert_matches_oracle(forest, awkward_rows(forest, 600), threads=2)
    assert len(workers) > 1 and all(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("kind", ["axis", "node"])
@pytest.mark.parametrize("limit", ["largest_allocation", "largest_pinned"])
def test_scarce_memory_means_smaller_chunks(host, kind, limit):
    forest = random_forest(kind, features=16)
    assert_matches_oracle(forest, awkward_rows(forest)[:1])
    setattr(host, limit, 10_000)
    assert_matches_oracle(forest, awkward_rows(forest))
    setattr(host, limit, 0)
    with pytest.raises(BackendError, match="out of memory"):
        score_rows(forest, awkward_rows(forest), backend="cuda")


def test_a_forest_too_large_for_the_device_is_a_clear_error(host):
    forest, host.largest_allocation = random_forest("axis"), 1000
    with pytest.raises(BackendError, match=r"out of memory.*cpu"):
        score_rows(forest, awkward_rows(forest), backend="cuda")


def test_a_forest_that_has_used_a_gpu_pickles_without_it(cupy):
    forest = random_forest("axis", features=16)
    assert_matches_oracle(forest, awkward_rows(forest))
    assert pickle.loads(pickle.dumps(forest)).cache == {}
