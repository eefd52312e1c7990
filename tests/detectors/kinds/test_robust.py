"""The faults that the default forest must flag, and the healthy rows that it must not."""

import numpy as np
import pytest

from gpu_iforest import DataWarning, ExtendedIsolationForest, RobustIsolationForest


@pytest.fixture(params=[0, 1])
def rng(request):
    return np.random.default_rng(request.param)


def fitted(x, **settings):
    return RobustIsolationForest(random_state=0, **settings).fit(x)


def flagged(model, x):
    return np.mean(model.predict(x) == -1)


def having(x, column, value):
    x = x.copy()
    x[:, column] = value
    return x


def test_one_wild_sensor_of_twenty(rng):
    model, x = fitted(rng.normal(size=(2000, 20))), rng.normal(size=(200, 20))
    x[np.arange(200), np.arange(200) % 20] = 1e6
    assert flagged(model, x) == 1


@pytest.mark.parametrize("unit", [1e-12, 0.1, 1, 1e9])
def test_a_constant_sensor_that_moves(rng, unit):
    x = having(rng.normal(size=(3000, 4)), 2, 5.0 * unit)
    model, fresh = fitted(x[:2000]), x[2000:]
    assert flagged(model, having(fresh, 2, 6.0 * unit)) == 1
    assert flagged(model, having(fresh, 2, 5.001 * unit)) == 1
    assert flagged(model, fresh.astype(np.float32)) < 0.01


def test_a_sensor_that_was_always_zero_moves(rng):
    x = having(rng.normal(size=(1000, 3)), 0, 0)
    assert flagged(fitted(x), having(x, 0, 1e-9)) == 1


@pytest.mark.parametrize("center, sigma", [(20, 1), (1000, 150)])
@pytest.mark.parametrize("sentinel", [-9999, 1e30, np.inf])
def test_sentinels_in_training(rng, sentinel, center, sigma):
    x, fresh = center + sigma * rng.normal(size=(2, 3000, 5))
    x[::100, 1] = sentinel
    with pytest.warns(DataWarning, match=f"{sentinel:g} in feature 1 .1% of rows".replace("+", ".")):
        model = fitted(x)
    assert flagged(model, x[::100]) == 1
    assert flagged(model, having(fresh, 1, center + 20 * sigma)) == 1
    assert flagged(model, fresh) < 0.005


@pytest.mark.parametrize("forest", [RobustIsolationForest, ExtendedIsolationForest])
@pytest.mark.parametrize("rows, features", [(2000, 3), (20_000, 16), (3000, 80)])
def test_about_a_thousandth_of_clean_rows_is_flagged(rng, forest, rows, features):
    model = forest(random_state=0).fit(rng.normal(size=(rows, features)))
    assert 0.0001 < flagged(model, rng.normal(size=(50_000, features))) < 0.004


@pytest.mark.parametrize("features", [1, 2, 8, 50])
def test_fifty_training_rows_flag_few(rng, features):
    assert flagged(fitted(rng.normal(size=(50, features))), rng.normal(size=(5000, features))) <= 0.02


@pytest.mark.parametrize("contamination", ["auto", 0.05])
def test_rows_tied_at_the_threshold_are_not_flagged(rng, contamination):
    x = (rng.random((3000, 1)) < 0.2) * 5.0
    model = fitted(x, contamination=contamination)
    assert flagged(model, x) == model.detector_.calibration.flagged == 0


def test_a_number_is_the_share_of_the_training_rows(rng):
    x = rng.normal(size=(4000, 5))
    model = fitted(x, contamination=0.02)
    assert flagged(model, x) == model.detector_.calibration.flagged == 0.02


@pytest.mark.parametrize("kind", ["flag", "lognormal", "mostly zero", "cauchy"])
def test_a_heavy_tailed_column_does_not_take_every_alert(rng, kind):
    columns = {
        "flag": rng.random(8000) < 0.003,
        "lognormal": rng.lognormal(0, 2, 8000),
        "mostly zero": (rng.random(8000) < 0.03) * rng.exponential(size=8000),
        "cauchy": rng.standard_cauchy(8000),
    }
    x = having(rng.normal(size=(8000, 6)), 0, columns[kind])
    model = fitted(x[:4000])
    assert flagged(model, having(x[4000:], 3, 8)) == 1
    assert flagged(model, x[4000:]) < 0.01


@pytest.mark.parametrize("on", ["at random", "in the second half", "nearly always"])
def test_an_on_off_sensor_between_its_modes(rng, on):
    running = {"at random": rng.random(4000) < 0.5, "in the second half": np.arange(4000) >= 2000}
    running = running.get(on, rng.random(4000) < 0.97)
    x, fresh = (having(rng.normal(size=(4000, 4)), 0, running * rng.normal(3000, 1, 4000)) for _ in range(2))
    model = fitted(x)
    for reading in (2900, 1500, 3100):
        assert flagged(model, having(fresh, 0, reading)) == 1
    assert flagged(model, fresh) < 0.005
    assert flagged(model, having(fresh, 0, np.nan)) < 0.01


def twins(rng, rows, features, correlation=0.99999):
    """Rows whose first and last sensors are correlated, and the deviation of one given the other."""
    x, sigma = rng.normal(size=(rows, features)), np.sqrt(1 - correlation**2)
    x[:, -1] = correlation * x[:, 0] + sigma * x[:, -1]
    return x, sigma


@pytest.mark.parametrize("features", [2, 8, 100])
def test_a_tight_correlation_breaks(rng, features):
    x, sigma = twins(rng, 4000, features)
    model, fresh = fitted(x[:3000]), x[3000:]
    assert flagged(model, having(fresh, -1, fresh[:, 0] + 10 * sigma)) == 1
    assert flagged(model, fresh) < 0.01


def test_one_of_200_sensors_strays_from_five_factors(rng):
    clean = rng.normal(size=(4000, 5)) @ rng.normal(size=(5, 200))
    x = clean + 0.1 * rng.normal(size=clean.shape)
    model, fresh = fitted(x[:3000]), x[3000:]
    assert flagged(model, fresh) < 0.01
    strays = np.arange(1000), np.arange(1000) % 200
    fresh[strays] = clean[3000:][strays] + 1
    assert flagged(model, fresh) > 0.99


@pytest.mark.parametrize("missing_in_training", [0, 0.1])
def test_a_gap_raises_no_alert_and_hides_no_fault(rng, missing_in_training):
    x, sigma = twins(rng, 6000, 6, 0.9999)
    train, fresh = np.where(rng.random((3000, 6)) < missing_in_training, np.nan, x[:3000]), x[3000:]
    model, gapped = fitted(train), having(fresh, 0, np.nan)
    assert flagged(model, gapped) < 0.005
    assert flagged(model, having(gapped, -1, np.nan)) < 0.005
    assert flagged(model, having(gapped, 2, 8)) == 1
    assert flagged(model, having(fresh, -1, fresh[:, 0] + 10 * sigma)) > 0.99


def test_the_envelope_shortens_the_mean_path_but_not_each_trees(rng):
    model, x = fitted(rng.normal(size=(1000, 3))), [[0, 0, 0], [0, 30, 0]]
    paths, per_tree = model.path_length(x), model.path_length(x, per_tree=True).mean(axis=1)
    assert paths[0] == pytest.approx(per_tree[0])
    assert paths[1] < per_tree[1] / 16
