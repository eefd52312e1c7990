"""The kernels for column maps, and for a normal at each node, give the oracle's bits."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gpu_iforest.backends import cpu
from gpu_iforest.detectors import Settings, fit
from gpu_iforest.forest import Scaling
from gpu_iforest.forest.networks import Layer, Networks
from tests.backends.cpu.test_parity import LAYOUTS, assert_parity
from tests.forests import awkward_rows, random_forest

METHODS = ["window", "functional", "deep"]


def fitted(method, features, trees=7, **options):
    rows = np.random.default_rng(0).normal(size=(600, features))
    return fit(rows, Settings(method, n_estimators=trees, random_state=0, options=options), backend="numpy")


def hard_rows(count, features):
    """Clean rows, then gaps of every density, empty rows and extremes."""
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(count, features)) * rng.choice([1, 1, 9], (count, 1))
    later = rows[count // 3 :]
    later[rng.random(later.shape) < rng.choice([0, 0.1, 0.6, 0.9, 1], (len(later), 1))] = np.nan
    later.ravel()[rng.integers(later.size, size=6)] = np.inf, -np.inf, 3e38, -3e38, 1e-40, -0.0
    return rows


def assert_same(detector, rows, starts=None):
    for output in ("score", "path"):
        ours, expected = (detector.evaluate(rows, output, name, starts=starts) for name in ("cpu", "numpy"))
        assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("features", [1, 2, 17, 70])
def test_any_width(method, features):
    assert_same(fitted(method, features), hard_rows(1500, features))


@pytest.mark.parametrize("method", METHODS)
def test_any_number_of_rows_and_any_layout(method):
    detector, rows = fitted(method, 5), hard_rows(300, 5)
    for count in (0, 1, 7, 8, 9, 31, 32, 33, 129):
        assert_same(detector, rows[300 - count :])
    for layout in LAYOUTS.values():
        assert_same(detector, layout(rows))
        assert_same(detector, layout(rows.astype(np.float32)))
    whole = np.random.default_rng(0).integers(-2, 3, (200, 5))
    for given in (whole, sparse.csr_matrix(whole)):
        assert_array_equal(
            detector.evaluate(given, backend="cpu"), detector.evaluate(1.0 * whole, backend="numpy")
        )


@pytest.mark.parametrize("length", [4, 5, 7, 32, 45, 127])
def test_any_window_and_runs_shorter_than_it(length):
    assert_same(fitted("window", 40, window=length), hard_rows(1200, 40), np.array([1, 3, 130, 131, 900]))


@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("points", [1, 9])
def test_any_mix_of_values_and_slopes(alpha, points):
    assert_same(fitted("functional", points, alpha=alpha), hard_rows(200, points))


def test_layers_of_any_size():
    rng, detector, layers = np.random.default_rng(0), fitted("deep", 3, trees=1), []
    for inputs, units in ((3, 1), (1, 1023), (1023, 6), (6, 2), (2, 8)):
        weights = rng.integers(-127, 128, (1, units, inputs), np.int8)
        layers.append(
            Layer(weights, np.full((1, units, 1), 1e-7 / inputs), rng.normal(0, 0.1, (1, units, 1)))
        )
    networks = Networks(Scaling(np.zeros(3), np.ones(3)), layers)
    assert_same(replace(detector, column_map=networks), hard_rows(200, 3))


@pytest.mark.parametrize("features", [1, 7, 8, 16, 33])
def test_a_normal_at_each_node(monkeypatch, features):
    monkeypatch.setattr(cpu, "follows_own_paths", lambda forest: True)
    forest = random_forest("node", features, terms=32, seed=features)
    for count in (1, 9, 300):
        assert_parity(forest, awkward_rows(forest)[:count])


def test_rows_follow_their_own_paths_unless_they_are_wide():
    forests = [fitted("generalized", features, trees=3).forest for features in (16, 600)]
    assert list(map(cpu.follows_own_paths, forests)) == [True, False]
