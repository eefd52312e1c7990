"""The oracle against known values and plain arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_iforest.backends import score_rows
from gpu_iforest.forest import Forest, Scaling, Trees
from gpu_iforest.forest.forest import expected_depth, to_cuts, to_fixed
from gpu_iforest.forest.score import half_power
from tests.forests import awkward_rows, random_forest

quick = settings(max_examples=200, derandomize=True, deadline=None)


def one_feature_forest(cuts, leaves, samples):
    cuts = np.array(cuts, np.float32)
    nodes = np.zeros(cuts.shape, np.int32), np.ones(cuts.shape, bool)
    trees = Trees(cuts, to_fixed(leaves), np.ones(cuts.shape, np.uint32), *nodes)
    return Forest(Scaling(np.zeros(1), np.ones(1)), trees, samples)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_five_readings_under_known_cuts(backend):
    cuts = [[np.inf, 10, 1.5, np.inf, 0.5, 2.5, np.inf, np.inf]]
    forest = one_feature_forest(cuts, [[3, 3, 3, 3, 1, 0, 0, 0]], samples=5)
    readings = np.array([[0.0], [1], [2], [3], [20], [10], [np.nextafter(np.float32(10), np.float32(11))]])
    assert score_rows(forest, readings, "path", backend).tolist() == [3, 3, 3, 3, 1, 3, 1]


def test_paths_1_and_3_with_normaliser_4_score_0_707():
    forest = one_feature_forest([[np.inf, np.inf]] * 2, [[1, 0], [3, 0]], samples=2)
    path = score_rows(forest, np.zeros((1, 1)), "path", "numpy")
    assert half_power(path / 4) == pytest.approx(0.707, abs=5e-4)


def test_expected_depths():
    np.testing.assert_allclose(expected_depth([1, 2, 3, 256]), [0, 1, 1.207392, 10.244771], atol=1e-6)


@quick
@given(st.floats(0, 64))
def test_the_power_is_right_to_an_ulp_or_two(exponent):
    assert half_power(np.float64(exponent)) == pytest.approx(2**-exponent, rel=5e-16, abs=0)


@quick
@given(st.floats(-3e38, 3e38), st.floats(width=32, allow_nan=False, allow_subnormal=False))
def test_a_rounded_cut_parts_values_as_the_exact_one_does(cut, value):
    assert (value > float(to_cuts(np.array([cut]))[0])) == (value > cut)


@pytest.mark.parametrize("features", [1, 16, 200])
def test_float32_projections_are_exact(features):
    forest = random_forest("level", features, terms=127)
    rows, normals = forest.prepare(awkward_rows(forest))[0], forest.normals.dense(features)
    np.testing.assert_array_equal(rows @ normals.T, rows.astype(float) @ normals.T.astype(float))


def test_gaps_take_their_conditional_mean():
    relations = random_forest("level", features=7).relations
    precision, rng = relations.precision[0], np.random.default_rng(0)
    mean, covariance = np.linalg.solve(precision, relations.target[0]), np.linalg.inv(precision)
    rows = np.where(rng.random((50, 7)) < 0.4, np.nan, rng.normal(size=(50, 7))).astype(np.float32)
    for row, filled in zip(rows, relations.filled(rows), strict=True):
        known = ~np.isnan(row)
        pull = np.linalg.solve(covariance[known][:, known], (row - mean)[known])
        np.testing.assert_allclose(filled, mean + covariance[:, known] @ pull, atol=1e-5)
