"""Fitted forests, with labels or without, give the oracle's bits."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.arrays import dense
from gpu_iforest.detectors import Settings, fit
from gpu_iforest.detectors.kinds import deep
from gpu_iforest.review.shares import explain
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle
from tests.detectors.kinds.test_functional_and_deep import MAPPED, gapped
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


def awkward_series(count, features):
    """Gaps at either end of a row and in its midst, empty rows, a long outage, and extremes."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(count, features))
    x[rng.random(x.shape) < rng.choice([0, 0, 0.1, 0.7], (count, 1))] = np.nan
    x[60:85, 0], x[90] = np.nan, np.nan
    x[[100, 110, 120], -1] = np.inf, -1e30, 1e-40
    return x


def mapped(method, features, **options):
    x = np.random.default_rng(0).normal(size=(max(300, 5 * options.get("window", 0)), features))
    return fit(x, Settings(method, n_estimators=19, random_state=0, options=options), backend="numpy")


def assert_detector_matches(cupy, detector, x, starts=None):
    single = np.asfortranarray(x, np.float32)
    for output, given, rows in (("score", x, x), ("path", cupy.asarray(single)[:, ::-1], single[:, ::-1])):
        found = dense(detector.evaluate(given, output, "cuda", starts=starts))
        assert_array_equal(found, detector.evaluate(rows, output, "numpy", starts=starts))


@pytest.mark.parametrize(
    ("method", "features", "options"),
    [
        ("deep", 1, {"n_networks": 1}),
        ("deep", 40, {}),
        ("functional", 1, {}),
        ("functional", 40, {"alpha": 0}),
        ("functional", 40, {"alpha": 1}),
        ("functional", 7, {"alpha": 0.3, "dictionary": "brownian"}),
    ],
)
def test_maps_of_any_shape_match(cupy, method, features, options):
    assert_detector_matches(cupy, mapped(method, features, **options), awkward_series(150, features))


@pytest.mark.parametrize("units", [(8,), (70, 8), (3, 260, 5, 8)])
def test_networks_of_any_layers_match(cupy, monkeypatch, units):
    monkeypatch.setattr(deep, "UNITS", units)
    monkeypatch.setattr(deep, "GAINS", (0.3,) * len(units))
    assert_detector_matches(cupy, mapped("deep", 3, n_networks=2), awkward_series(130, 3))


@pytest.mark.parametrize(("sensors", "window"), [(1, 4), (3, 7), (2, 45), (1, 1100)])
def test_windows_of_any_length_match_across_runs_and_chunks(cupy, monkeypatch, sensors, window):
    detector, x = mapped("window", sensors, window=window), awkward_series(1300 + window, sensors)
    assert_detector_matches(cupy, detector, x, np.array([2, 130, 131]))
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.transfer"), "MAX_CHUNK_BYTES", 2000)
    monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.engines"), "CHUNK_CELLS", 1)
    assert_detector_matches(cupy, detector, x[:300], np.array([2, 130, 131]))


@pytest.mark.parametrize("method", ["robust", "generalized", "deep", "window", "streaming"])
def test_explanations_match(cupy, method):
    detector, x = mapped(method, 3), awkward_series(130, 3)[85:]
    assert_array_equal(explain(detector, x, "cuda"), explain(detector, x, "numpy"))


@pytest.mark.parametrize("method", ["deep", "functional", "window"])
def test_a_maps_uploads_finish_before_another_stream_can_find_them(host, monkeypatch, method):
    detector, pending = mapped(method, 3), []
    with stand_in.Stream() as stream:
        monkeypatch.setattr(stream, "synchronize", lambda: pending.append(host.uploaded))
        monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.maps"), "prove", lambda *_: None)
        monkeypatch.setattr(import_module("gpu_iforest.backends.cuda.engines"), "prove", lambda *_: None)
        detector.evaluate(stand_in.empty((0, 3)))
    assert pending[-1] == host.uploaded
