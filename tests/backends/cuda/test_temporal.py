from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from gpu_iforest import BackendError
from tests.detectors.kinds.test_temporal import awkward, fitted

STARTS = np.array([122, 128, 500, 503])


def fresh(sensors):
    """The detector with nothing set up on any device."""
    detector = fitted(0.9, sensors).detector_
    return replace(detector, forest=replace(detector.forest), others=list(map(replace, detector.others)))


@pytest.mark.parametrize("sensors", [6, 70])
def test_host_and_device_rows_give_the_oracles_bits(cupy, monkeypatch, sensors):
    detector, x = fresh(sensors), awkward(700, sensors)
    expected = detector.evaluate(x, "score", "numpy", starts=STARTS)
    np.testing.assert_array_equal(detector.evaluate(x, "score", "cuda", starts=STARTS), expected)
    transfer = import_module("gpu_iforest.backends.cuda.transfer")
    monkeypatch.setattr(transfer, "MAX_CHUNK_BYTES", 250 * 8 * sensors)
    np.testing.assert_array_equal(detector.evaluate(x, "score", "cuda", starts=STARTS), expected)
    single = np.asfortranarray(x, np.float32)
    found = detector.evaluate(cupy.asarray(single), "path", "cuda").get()
    np.testing.assert_array_equal(found, detector.evaluate(single, "path", "numpy"))


def test_device_rows_in_chunks_take_five_launches_each(host, monkeypatch):
    detector, x, cupy = fresh(6), awkward(1000), import_module("cupy")
    detector.evaluate(x[:1], "score", "cuda")
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.engines"), "CHUNK_CELLS", 1)
    host.launches.clear()
    found = detector.evaluate(cupy.asarray(x), "score", "cuda", starts=STARTS).get()
    np.testing.assert_array_equal(found, detector.evaluate(x, "score", "numpy", starts=STARTS))
    assert [name for name, *_ in host.launches] == ["views", *["project_walk"] * 3, "pool"] * 2


def test_a_card_that_pools_wrongly_is_refused(host):
    host.faults = {"pool"}
    with pytest.raises(BackendError, match="views or pool"):
        fresh(6).evaluate(awkward(600), "score", "cuda")
