"""`evaluate` and `compare`, from Python and from the command line."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn import metrics

from gpu_iforest import DataWarning, InputError, RobustIsolationForest, compare, evaluate, load
from gpu_iforest.cli import cli

RNG = np.random.default_rng(0)
TRUTH = np.arange(600) % 20 == 0
X = RNG.normal(size=(600, 3)) + np.outer(TRUTH, [4, 0, 0])
FRAME = pd.DataFrame(X, columns=["flow", "heat", "load"])
QUICK = {"n_estimators": 20, "runs": 2}


class Given:
    """A model whose scores are its input."""

    threshold_ = 0.5

    def anomaly_score(self, X):
        return np.array(X, float)


@pytest.fixture(scope="module")
def model():
    return RobustIsolationForest(random_state=0).fit(FRAME[~TRUTH])


@pytest.fixture
def run(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.npz")
    FRAME.assign(fault=TRUTH).to_csv("rows.csv", index=False)
    return lambda line: CliRunner().invoke(cli, line.split())


def strict_json(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("library", [pd, pl])
def test_evaluate_finds_the_models_columns_in_a_whole_table(model, library):
    whole = library.DataFrame({"note": ["a"] * 600, "fault": TRUTH, **FRAME.iloc[:, ::-1].to_dict("list")})
    assert evaluate(model, whole, "fault") == evaluate(model, FRAME, TRUTH)


def test_the_metrics_are_scikit_learns(model):
    found, scores, alerts = (
        evaluate(model, FRAME, TRUTH),
        model.anomaly_score(FRAME),
        model.predict(FRAME) == -1,
    )
    assert found.roc_auc == metrics.roc_auc_score(TRUTH, scores)
    assert found.average_precision == metrics.average_precision_score(TRUTH, scores)
    assert (found.k, found.precision_at_k) == (30, TRUTH[np.argsort(-scores)[:30]].mean())
    assert found.at_threshold.false_alarm_rate == alerts[~TRUTH].mean()
    assert found.at_threshold.miss_rate == (~alerts[TRUTH]).mean()
    assert found.cheapest is None


@pytest.mark.parametrize("miss_cost", [1e-3, 0.5, 3, 1e6])
def test_no_threshold_is_cheaper_than_the_cheapest(miss_cost):
    scores = np.clip(0.5 + X[:, 0] / 8 + X[:, 1] / 4, 0.1, 0.9).round(2)

    def cost(threshold):
        return miss_cost * np.sum(scores[TRUTH] <= threshold) + np.sum(scores[~TRUTH] > threshold)

    cheapest = evaluate(Given(), scores, TRUTH, miss_cost=miss_cost).cheapest
    assert cheapest.cost == cost(cheapest.threshold) == min(map(cost, [0, *scores]))


def test_rows_tied_at_k_share_the_places():
    found = evaluate(Given(), [0.9, 0.6, 0.6, 0.6, 0.6], [1, 1, 0, 0, 0], k=3)
    assert (found.precision_at_k, found.recall_at_k) == (0.5, 0.75)


@pytest.mark.parametrize(
    "odd, usual, told",
    [
        (1.0, 0.0, {}),
        ("TRUE", " false", {}),
        ("1", "0.0", {}),
        ("Bad", "Good", {}),
        (-1, 1, {"anomaly_label": -1}),
        (1, -1, {"normal_label": "-1"}),
        (False, True, {"anomaly_label": 0}),
        ("leak", "none", {"normal_label": "none"}),
        ("x", None, {"normal_label": ""}),
    ],
)
def test_labels_are_read_as_people_write_them(odd, usual, told):
    assert evaluate(Given(), [0.9, 0.1, 0.2], [odd, usual, usual], **told).roc_auc == 1


@pytest.mark.parametrize(
    "labels, told, message",
    [
        ([-1, 1, 1], {}, "To scikit-learn -1 is the anomaly"),
        ([-1, 0, 0], {}, "--anomaly-label"),
        ([-1, 0, 1], {"anomaly_label": -1}, "give both"),
        ([0, 1, 2], {}, "--anomaly-label"),
        ([0, 1, 1], {"anomaly_label": 2}, "no row has the label '2'"),
        ([0, 0, 0], {}, "need both anomalies and normal rows"),
        ([1, None, None], {}, "If a blank means normal"),
        ([0, 1], {}, "one for each row"),
        ([1, 0, 0], {"miss_cost": float("nan")}, "miss_cost"),
    ],
)
def test_doubtful_labels_are_never_guessed_at(labels, told, message):
    with pytest.raises(InputError, match=message):
        evaluate(Given(), [0.9, 0.1, 0.2], labels, **told)


def test_labels_that_look_inverted_get_a_warning():
    with pytest.warns(DataWarning, match="most labels"):
        evaluate(Given(), [0.9, 0.1, 0.2], [0, 1, 1])


def test_unlabelled_and_unscored_rows_are_counted():
    found = evaluate(
        Given(), [0.9, 0.1, 0.2, np.nan, np.nan], pd.array([1, 0, None, 1, None]), anomaly_label=1
    )
    assert (found.anomalies, found.normal, found.unlabelled, found.unscored) == (1, 1, 2, 1)
    assert found.unscored_anomalies == 1 and "2 without a label" in str(found)


def test_the_label_is_never_a_feature(model, run):
    both, expected = FRAME.assign(fault=TRUTH), evaluate(model, FRAME, TRUTH)
    assert evaluate("model.npz", both, "fault") == evaluate(model, both, both.fault) == expected
    assert evaluate(model, pl.read_csv("rows.csv"), "fault") == expected
    assert compare(both, "fault", **QUICK) == compare(X, TRUTH, **QUICK)
    run("fit rows.csv --columns flow,heat,fault -o leaky.npz")
    assert "fit it again with the same --label" in run("evaluate leaky.npz rows.csv --label fault").stderr
    with pytest.raises(InputError, match="as a feature"):
        evaluate(load("leaky.npz"), both, "fault")


def test_the_commands_give_what_the_functions_do(model, run):
    found = strict_json(run("evaluate model.npz rows.csv --label fault --miss-cost 9 --json"))
    assert found == evaluate(model, FRAME, TRUTH, miss_cost=9).to_dict()
    cheapest = found["cheapest"]
    again = run(
        f"evaluate model.npz rows.csv --label fault --miss-cost 9 --threshold {cheapest['threshold']} --json"
    )
    assert strict_json(again)["at_threshold"] == cheapest
    compared = strict_json(run("compare rows.csv --label fault --trees 20 --runs 2 --json"))
    assert compared == compare(X, TRUTH, **QUICK).to_dict()
    assert "ROC-AUC" in run("evaluate model.npz rows.csv --label fault").stdout
    assert run("evaluate model.npz rows.csv").exit_code == 2


def test_a_fleet_is_judged_at_each_groups_threshold(run):
    FRAME.assign(fault=TRUTH, pump=np.repeat(["a", "b"], 300)).to_parquet("fleet.parquet")
    run("fit fleet.parquet --by pump --label fault -o fleet.npz")
    found = strict_json(run("evaluate fleet.npz fleet.parquet --label fault --json"))
    assert found["at_threshold"]["threshold"] is None and found["roc_auc"] > 0.8


def test_plain_anomalies_are_stable_and_ties_are_not():
    rows = RNG.normal(size=(400, 2))
    rows[:5] = 12 * RNG.normal(size=(5, 2)) + 30
    (plain,) = compare(rows, methods="robust", k=5, runs=3).methods
    assert (plain.seed_overlap, plain.metrics) == (1, {})
    with pytest.warns(DataWarning, match="nothing varies"):
        flat = compare(np.ones((400, 2)), methods="robust", max_samples=[32, 64], **QUICK)
    assert [one.max_samples for one in flat.methods] == [32, 64]
    assert flat.methods[0].seed_overlap < 0.5 and "same top" in str(flat)
