from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import BackendError
from gpu_iforest.backends import score_rows
from tests.backends.cuda import stand_in
from tests.forests import RUN_STARTS, awkward_series, random_series

WALKS = ["project_walk"] * 3


@pytest.mark.parametrize(("sensors", "terms"), [(1, 3), (6, 18), (70, 31)])
def test_host_and_device_rows_give_the_oracles_bits(cupy, monkeypatch, sensors, terms):
    forest = random_series(sensors, terms)
    x = awkward_series(forest, 1100 if sensors < 10 else 400)
    expected = score_rows(forest, x, "score", "numpy", starts=RUN_STARTS)
    assert_array_equal(score_rows(forest, x, "score", "cuda", starts=RUN_STARTS), expected)
    single = np.asfortranarray(x[:301], np.float32)
    found = score_rows(forest, cupy.asarray(single), "path", "cuda").get()
    assert_array_equal(found, score_rows(forest, single, "path", "numpy"))
    if sensors < 10:
        monkeypatch.setattr(
            import_module("gpu_iforest.backends.cuda.transfer"), "MAX_CHUNK_BYTES", 3000 * sensors
        )
        assert_array_equal(score_rows(forest, x, "score", "cuda", starts=RUN_STARTS), expected)


def test_device_rows_in_chunks_take_five_launches_each(host, monkeypatch):
    forest = random_series(6)
    x = awkward_series(forest, 1000)
    score_rows(forest, x[:1], backend="cuda")
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.engines"), "CHUNK_CELLS", 1)
    host.launches.clear()
    found = score_rows(forest, stand_in.asarray(x), backend="cuda", starts=RUN_STARTS).get()
    assert_array_equal(found, score_rows(forest, x, backend="numpy", starts=RUN_STARTS))
    assert [name for name, *_ in host.launches] == ["views", *WALKS, "pool"] * 2


def test_a_fleet_compiles_and_proves_its_kernels_once(host):
    first, other = random_series(6), random_series(6, terms=7, seed=1)
    x = awkward_series(other, 200)
    score_rows(first, x, backend="cuda")
    host.work, host.kernels = [], []
    assert_array_equal(score_rows(other, x, backend="cuda"), score_rows(other, x, backend="numpy"))
    assert (host.work, host.kernels) == (["views", *WALKS, "pool"], [])


def test_a_card_that_pools_wrongly_is_refused_for_every_forest(host):
    host.faults = {"pool"}
    for forest in (random_series(6), random_series(6, seed=1)):
        with pytest.raises(BackendError, match="views or pool"):
            score_rows(forest, awkward_series(forest, 200), backend="cuda")
