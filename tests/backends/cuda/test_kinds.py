"""Fitted forests, with labels or without, give the oracle's bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.detectors import Settings, fit
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle
from tests.detectors.kinds.test_functional_and_deep import MAPPED, curves, gapped
from tests.forests import awkward_rows


def labelled(rows):
    """Noise whose first rows are marked healthy, and whose last are marked faults."""
    x, labels = np.random.default_rng(0).normal(size=(rows, 16)), np.zeros(rows, int)
    x[-10:, 2] += 4
    labels[-10:], labels[:10] = -1, 1
    return x, labels


@pytest.mark.parametrize("method", ["robust", "extended", "standard"])
def test_a_fitted_forest_matches(cupy, method):
    forest = fit(labelled(300)[0], Settings(method, n_estimators=9, random_state=0), backend="numpy").forest
    assert_matches_oracle(forest, awkward_rows(forest, 200), ("score", "path"))


@pytest.mark.parametrize("method", ["robust", "generalized"])
def test_a_steered_forest_matches(cupy, method):
    x, labels = labelled(300)
    x[0, 3] = 100
    forest = fit(x, Settings(method, n_estimators=9, random_state=0), labels=labels, backend="numpy").forest
    assert_matches_oracle(forest, awkward_rows(forest, 200), ("score", "trees"))


@pytest.mark.parametrize("forest", MAPPED)
@pytest.mark.parametrize("x", [gapped(), np.float32(gapped() * 1e-39)], ids=["float64", "subnormal"])
def test_a_mapped_forest_matches(cupy, forest, x):
    model = forest(n_estimators=8, random_state=0, backend="numpy").fit(x)
    expected = model.anomaly_score(x)
    assert_array_equal(model.anomaly_score(cupy.asarray(x)).get(), expected)
    assert_array_equal(model.set_params(backend="cuda").anomaly_score(x), expected)
    assert_array_equal(model.anomaly_score(cupy.asarray(x)).get(), expected)


def test_the_deep_forests_uploads_finish_before_another_stream_can_find_them(host, monkeypatch):
    detector, cached = fit(curves(100), Settings("deep", n_estimators=4, random_state=0), backend="numpy"), []
    cache = detector.forest.cache
    with stand_in.Stream() as stream:
        monkeypatch.setattr(stream, "synchronize", lambda: cached.append(("walk", 0) in cache))
        detector.evaluate(stand_in.asarray(curves(9)))
    assert cached == [False] and ("walk", 0) in cache
