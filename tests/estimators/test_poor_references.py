"""Training rows that are few, full of gaps or marked with codes, and fits that fail."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpu_iforest
from gpu_iforest import DataWarning, ExtendedIsolationForest, IsolationForest, RobustIsolationForest
from tests.detectors.kinds.test_robust import fitted, flagged, having, twins


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def gapped(rng, x, share):
    return np.where(rng.random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("rows, features, share", [(200, 20, 0.3), (1000, 8, 0.6), (5000, 20, 0.3)])
def test_whole_rows_after_a_reference_full_of_gaps_raise_no_flood(rng, rows, features, share):
    model = fitted(gapped(rng, rng.normal(size=(rows, features)), share))
    fresh = rng.normal(size=(3000, features))
    assert flagged(model, fresh) < 0.01
    assert flagged(model, gapped(rng, fresh, share)) < 0.01
    assert flagged(model, having(fresh, 0, 10)) == 1


@pytest.mark.parametrize("rows, readings", [(50, 1), (500, 100), (5000, 150)])
def test_a_sensor_that_starts_late_raises_no_flood(rng, rows, readings):
    x = rng.normal(size=(rows, 6))
    x[:-readings, 0] = np.nan
    assert flagged(fitted(x), rng.normal(size=(3000, 6))) < 0.01


def test_a_tight_correlation_is_learned_through_many_gaps(rng):
    x, sigma = twins(rng, 3000, 5)
    model, fresh = fitted(gapped(rng, x[:2000], 0.3)), x[2000:]
    assert flagged(model, fresh) < 0.01
    assert flagged(model, having(fresh, -1, fresh[:, 0] + 10 * sigma)) == 1


def test_a_spike_in_a_row_with_gaps_is_an_alert_among_its_own_rows(rng):
    x = gapped(rng, rng.normal(size=(500, 6)), 0.2)
    x[7] = 9, np.nan, np.nan, np.nan, 0, 0
    assert fitted(x).predict(x)[7] == -1


@pytest.mark.parametrize("forest", [IsolationForest, ExtendedIsolationForest, RobustIsolationForest])
def test_a_sensor_never_read_in_training_changes_no_score(rng, forest):
    x = having(rng.normal(size=(500, 4)), 0, np.nan)
    model = forest(random_state=0).fit(x)
    assert_array_equal(model.anomaly_score(having(x, 0, 1e9)), model.anomaly_score(x))


@pytest.mark.parametrize("seed", range(3))
def test_few_wide_rows_that_seem_to_drift_raise_no_flood(seed):
    x = np.random.default_rng(50 + seed).normal(size=(1050, 200))
    assert flagged(fitted(x[:50]), x[50:]) <= 0.02


@pytest.mark.parametrize("rows, share", [(50, 0.5), (200, 0.1), (200, 0.9), (500, 0.03)])
def test_a_mode_of_few_rows_is_fenced(rng, rows, share):
    x = rng.normal(size=(rows + 2000, 4))
    x[:, 0] = (rng.random(len(x)) < share) * (3000 + x[:, 0])
    model, fresh = fitted(x[:rows]), x[rows:]
    assert flagged(model, having(fresh, 0, 2900)) == flagged(model, having(fresh, 0, 1500)) == 1
    assert flagged(model, fresh) < 0.01


@pytest.mark.parametrize("rows, code", [(100, -9999), (200, -7777), (2000, -9999), (2000, 1e30)])
def test_a_sentinel_a_few_ranges_away(rng, rows, code):
    x = rng.normal(1000, 150, (rows, 4))
    x[::100, 0] = code
    with pytest.warns(DataWarning, match="in feature 0") as caught:
        model = fitted(x)
    assert caught[0].filename == fitted.__code__.co_filename
    assert flagged(model, x[::100]) == flagged(model, having(x, 0, -2000)) == 1


@pytest.mark.parametrize("code", [-9999, 1e30])
@pytest.mark.parametrize("levels", [[0], [1000], [0] * 49 + [1], range(600, 1400, 50)])
def test_a_code_in_a_sensor_of_few_levels(rng, levels, code):
    fresh = having(rng.normal(size=(2000, 4)), 0, rng.choice(levels, 2000))
    x = fresh.copy()
    x[::100, 0] = code
    with pytest.warns(DataWarning, match="in feature 0"):
        model = fitted(x)
    assert flagged(model, x[::100]) == flagged(model, having(x, 0, -2000)) == 1
    assert flagged(model, fresh) < 0.005


@pytest.mark.parametrize("forest", [IsolationForest, ExtendedIsolationForest, RobustIsolationForest])
def test_a_failed_fit_leaves_the_earlier_one_whole(rng, forest):
    frame = pd.DataFrame(rng.normal(size=(100, 3)), columns=list("abc"))
    model = forest(random_state=0).fit(frame)
    scores = model.anomaly_score(frame)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(np.ones((9, 2)), sample_weight=[1])
    assert model.n_features_in_ == 3
    assert_array_equal(model.anomaly_score(frame), scores)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("cba")])


def test_the_rows_of_loaded_trees_are_not_mistaken_for_those_of_added_ones(rng, tmp_path):
    x = rng.normal(size=(100, 3))
    IsolationForest(n_estimators=5).fit(x).save(tmp_path / "model.npz")
    model = gpu_iforest.load(tmp_path / "model.npz").set_params(warm_start=True, n_estimators=8).fit(x)
    with pytest.raises(AttributeError, match="loaded or imported"):
        _ = model.estimators_samples_
