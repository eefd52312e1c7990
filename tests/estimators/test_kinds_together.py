"""Where the kinds of forest meet explanations, comparisons and ensembles."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import gpu_iforest as gi

QUICK = {"n_estimators": 20, "random_state": 0}


def rows(count, features=4, seed=0):
    return np.random.default_rng(seed).normal(size=(count, features))


@pytest.mark.parametrize(
    ("kind", "features"),
    [(gi.ExtendedIsolationForest, 20), (gi.ExtendedIsolationForest, 40), (gi.GeneralizedIsolationForest, 20)],
)
def test_a_forest_without_an_envelope_names_a_broken_pair_in_any_batch(kind, features):
    healthy, faulty = rows(3000, features), rows(100, features, seed=1)
    healthy[:, 7] = 0.95 * healthy[:, 3] + 0.3 * healthy[:, 7]
    faulty[:, [3, 7]] = 2, -2
    faulty[::5, 0] = np.nan
    forest = kind(random_state=0).fit(healthy)
    shares = forest.explain(faulty)
    assert np.isin(shares.argmax(axis=1), [3, 7]).mean() >= 0.9
    assert np.array_equal(forest.explain(faulty[5:6]), shares[5:6])


def test_a_huge_curves_trace_has_its_divisor():
    forest, curve = gi.FunctionalIsolationForest(**QUICK).fit(rows(300, 30)), 50 * rows(1, 30)
    divisor = forest.trace(curve[0]).divisor
    assert divisor > 10
    assert forest.path_length(curve, per_tree=True).mean() / divisor == pytest.approx(
        forest.path_length(curve)
    )


def test_a_window_forest_traces_a_row_only_with_those_before_it():
    series = rows(2000)
    forest = gi.WindowIsolationForest(window=8, **QUICK).fit(series)
    assert forest.trace(series[:51], 3).path_length == forest.path_length(series, per_tree=True)[50, 3]
    with pytest.raises(gi.InputError, match="last of the rows"):
        forest.trace(series[50])


def test_a_window_forests_warning_names_the_sensor_not_a_columns_number():
    series = rows(4000)
    series[2000:2004, 1] = 1e9
    with pytest.warns(gi.DataWarning, match=r"mean\(feature 1\)"):
        gi.WindowIsolationForest(window=8, **QUICK).fit(series)


@pytest.mark.parametrize("member", [gi.WindowIsolationForest(), make_pipeline(gi.WindowIsolationForest())])
def test_an_ensemble_refuses_windows(member):
    with pytest.raises(gi.InputError, match="WindowIsolationForest"):
        gi.DetectorEnsemble([member]).fit(rows(500))


def test_windows_are_compared_on_unbroken_halves(recwarn):
    wave = np.sin(np.arange(8000) / 5)[:, None] + 0.01 * rows(8000, 2)
    wave[4000:4012] = wave[4000:4012] * 0.5 + 0.4 * rows(12, 2)
    (found,) = gi.compare(wave, methods=["window"], runs=2, k=40, n_estimators=30).methods
    assert found.reference_overlap > 0.7
    assert not recwarn
