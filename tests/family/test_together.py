"""Where the kinds of forest meet explanations, comparisons and ensembles."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import gpu_iforest as gi
from gpu_iforest.jobs.fit import sample as sampling
from tests.cli.conftest import invoke

QUICK = {"n_estimators": 20, "random_state": 0}


def rows(count, features=4, seed=0):
    return np.random.default_rng(seed).normal(size=(count, features))


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(rows(2500).round(3), columns=list("abcd"))
    frame.to_csv("rows.csv", index=False)
    return frame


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


def test_windows_are_not_compared_on_a_sample(table, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_CELLS", 1)
    assert "consecutive rows" in invoke("compare", "rows.csv", "--method", "window", code=1).stderr


def test_fit_says_what_its_window_means(table):
    fit = ("fit", "rows.csv", "-o", "model.npz", "--trees", 10, "--window", 120)
    assert "with the 119 before it" in invoke(*fit).stderr
    assert "forgets a row after 120 more" in invoke(*fit, "--method", "streaming").stderr
    assert gi.load("model.npz").window == 120


def test_the_explain_command_follows_the_shortest_path_of_any_generation(table):
    forest = gi.StreamingIsolationForest(window=1500, **QUICK).partial_fit(table)
    forest.save("model.npz")
    shortest = forest.path_length(table, per_tree=True).argmin(axis=1)
    for row in (np.argmax(shortest < 10), np.argmax(shortest >= 10)):
        path = json.loads(invoke("explain", "model.npz", "rows.csv", "--row", row + 1, "--json").stdout)[
            "path"
        ]
        assert path["tree"] == shortest[row]
        assert len(path["splits"]) + path["correction"] == forest.path_length(table, per_tree=True)[row].min()
