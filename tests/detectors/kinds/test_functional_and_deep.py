"""The functional and deep forests, and what all mapped forests share."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import gpu_iforest
from gpu_iforest import DeepIsolationForest, FunctionalIsolationForest, InputError, WindowIsolationForest
from gpu_iforest.forest.atoms import bridged

MAPPED = [FunctionalIsolationForest, DeepIsolationForest, WindowIsolationForest]
TIME = np.linspace(0, 1, 64)


def curves(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(1, 0.05, (count, 1)) * np.sin(4 * np.pi * TIME) + rng.normal(0, 0.03, (count, 64))


def gapped():
    x = curves(200)[:, ::11]
    x[3, 2], x[4], x[5, 0] = np.nan, np.nan, np.inf
    return x


@pytest.mark.parametrize("dictionary", ["fourier", "wavelet", "brownian"])
@pytest.mark.parametrize("fault", [lambda x: np.roll(x, 2, axis=1), lambda x: 1.6 * x], ids=["late", "large"])
def test_odd_curves_rank_high(dictionary, fault):
    model = FunctionalIsolationForest(dictionary=dictionary, random_state=0).fit(curves(300))
    scores = model.anomaly_score(np.r_[curves(100, 1), fault(curves(20, 2))])
    assert roc_auc_score(np.arange(120) >= 100, scores) > 0.9


def test_slopes_alone_ignore_a_level():
    model, x = FunctionalIsolationForest(alpha=0, random_state=0).fit(curves(200)), curves(20, 1)
    np.testing.assert_allclose(model.anomaly_score(x + 3), model.anomaly_score(x), atol=0.005)


def test_gaps_are_bridged_within_their_own_curve():
    x = np.array([[np.nan, 1, np.nan, 3], [np.nan] * 4, [4, np.nan, np.nan, np.nan]])
    np.testing.assert_array_equal(bridged(x), [[1, 1, 2, 3], [np.nan] * 4, [4] * 4])


def test_a_deep_score_grows_with_distance():
    model = DeepIsolationForest(random_state=0).fit(np.random.default_rng(0).normal(size=(500, 3)))
    assert (np.diff(model.anomaly_score(np.outer([0, 3, 10, 30], [1, 0, 0]))) > 0).all()
    assert model.explain([[0.1, 9, -0.3]]).argmax() == 1


@pytest.mark.parametrize("forest", MAPPED)
def test_a_saved_model_scores_and_explains_alike(forest, tmp_path):
    x = np.tile(gapped(), (2, 1))
    model = forest(n_estimators=20, random_state=0).fit(x)
    model.save(tmp_path / "model.npz")
    loaded = gpu_iforest.load(tmp_path / "model.npz")
    assert type(loaded) is forest
    np.testing.assert_array_equal(loaded.anomaly_score(x), model.anomaly_score(x))
    np.testing.assert_allclose(loaded.explain(x[:40]).sum(axis=1), 1)
    assert loaded.feature_importances_.sum() == pytest.approx(1)
    assert loaded.trace(x[:50] if forest is WindowIsolationForest else x[0]).splits


@pytest.mark.parametrize(
    "forest, name, value",
    [
        (MAPPED[0], "alpha", 2),
        (MAPPED[0], "dictionary", "haar"),
        (MAPPED[1], "n_networks", 0),
        (MAPPED[2], "window", 1),
    ],
)
def test_bad_options_are_named(forest, name, value):
    with pytest.raises(InputError, match=name):
        forest(**{name: value}).fit(curves(200))
