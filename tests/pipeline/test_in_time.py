"""Jobs whose forest sees time, and how --method auto comes to it."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter

from gpu_iforest.detectors import Model
from gpu_iforest.tables import reader
from gpu_iforest.tasks.fit import stretches
from tests.cli.conftest import invoke

SENSORS = ["flow", "heat", "shake"]


def steady(rows, seed=0, machines=0):
    """A row a minute for each machine, with a meter."""
    if machines:
        each = [steady(rows, seed + 10 * at).assign(pump=f"p{at}") for at in range(machines)]
        return pd.concat(each).sort_values("time", kind="stable", ignore_index=True)
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(lfilter([0.3], [1, -0.95], rng.normal(size=(rows, 3)), axis=0), columns=SENSORS)
    frame["energy"] = np.cumsum(rng.uniform(2, 4, rows))
    return frame.round(5).assign(time=pd.date_range("2025-01-01", periods=rows, freq="min"))


def fit(frame, *flags, model="m.npz"):
    frame.to_parquet("old.parquet", index=False, row_group_size=500)
    return json.loads(invoke("fit", "old.parquet", "-o", model, "--trees", 30, "--json", *flags).stdout)


def score(frame, *flags, model="m.npz", code=0):
    frame.to_parquet("new.parquet", index=False, row_group_size=500)
    done = invoke("score", model, "new.parquet", "-o", "out.parquet", "--json", *flags, code=code)
    return pd.read_parquet("out.parquet"), json.loads(done.stdout)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_batches(monkeypatch):
    return lambda: monkeypatch.setattr(reader, "CHUNK_CELLS", 1100)


@pytest.mark.parametrize(
    "change, method, reason",
    [
        (lambda rows: rows, "temporal", "in time order"),
        (lambda rows: rows[::-1], "temporal", "in time order"),
        (lambda rows: rows.drop(columns="time"), "robust", "no time column"),
        (lambda rows: rows.sample(frac=1, random_state=0), "robust", "not in time order"),
        (lambda rows: rows.assign(time=rows.time.dt.floor("h")), "robust", "repeat their times"),
        (lambda rows: rows[:250], "robust", "fewer than 300 rows"),
    ],
)
def test_auto_says_which_forest_and_why(change, method, reason):
    facts = fit(change(steady(1200)))
    assert facts["method"] == method and reason in facts["method_reason"]
    assert facts["method_reason"] in invoke("fit", "old.parquet", "-o", "m.npz", "--trees", 9).stderr


def test_a_short_group_is_fitted_or_named():
    rows = steady(1000, machines=3)
    assert fit(rows[(rows.pump != "p2") | (rows.index < 400)], "--by", "pump")["method"] == "temporal"
    facts = fit(rows[(rows.pump != "p2") | (rows.index < 90)], "--by", "pump")
    assert facts["method"] == "robust" and "in pump p2" in facts["method_reason"]


def test_too_many_groups_for_their_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "CELLS", 2 * 4 * stretches.LEAST_ROOM)
    assert "too many groups" in fit(steady(1500, machines=3), "--by", "pump")["method_reason"]
    assert fit(steady(1500, machines=3), "--by", "pump", "--method", "temporal")["method_reason"] is None


def test_detect_stays_robust_and_options_keep_their_kind():
    fit(steady(1200))
    assert "robust because" in invoke("detect", "old.parquet", "-o", "out.csv", "--trees", 9).stderr
    assert fit(steady(1200), "--window", 8)["method"] == "window"
    assert "only to the" in invoke("fit", "old.parquet", "-o", "m.npz", "--alpha", 1, code=1).stderr


@pytest.mark.parametrize("flags", [[], ["--by", "pump"], ["--by", "pump", "--window", 16]])
def test_no_result_depends_on_batches_backends_or_the_way_a_file_runs(flags, small_batches, monkeypatch):
    monkeypatch.setattr(stretches, "CELLS", 4 * 4 * stretches.LEAST_ROOM)  # so that stretches are left out
    old, new = (steady(rows, seed, 2 * bool(flags)) for rows, seed in ((4500, 0), (1200, 1)))
    new = new.drop(index=range(700, 760))
    new.loc[1000:1040, "flow"] = 0.5
    fit(old, *flags)
    expected, facts = score(new, "--explain", 2)
    small_batches()
    for way in (1, -1):
        fit(old[::way], *flags)
        found, said = score(new[::way], "--explain", 2, "--backend", "numpy")
        pd.testing.assert_frame_equal(found[::way].reset_index(drop=True), expected, check_exact=True)
        assert (said["events"], said["rows_without_past"]) == (facts["events"], facts["rows_without_past"])
    said = json.loads(invoke("explain", "m.npz", "new.parquet", "--row", 170, "--json").stdout)
    assert said["anomaly_score"] == found.anomaly_score[169]
    assert "0 differ" in invoke("parity", "m.npz", "new.parquet").stdout


def test_a_gap_starts_afresh_and_raises_no_alert():
    fit(steady(3000)[[*SENSORS, "time"]])
    warm_up, new = Model.load("m.npz").detector.warm_up, steady(2000, 1)
    new = new[new.index % 200 < 100]
    found, facts = score(new)
    assert facts["rows_without_past"] == 10 * warm_up and not found.is_anomaly[::100].any()
    assert_array_equal(found.anomaly_score[300:400], score(new[300:400])[0].anomaly_score)
    assert score(new.assign(time=steady(1000).time.to_numpy()))[0].is_anomaly[::100].sum() >= 4


@pytest.mark.parametrize("case", ["shuffled", "no times", "quicker"])
def test_rows_that_may_not_follow_one_another_are_judged_on_their_level(case):
    fit(steady(3000)[[*SENSORS, "time"]])
    new = steady(1000, 1).sample(frac=1, random_state=0, ignore_index=True)
    new.loc[500, "heat"] = 30
    if case == "quicker":
        new["time"] = pd.date_range("2025-02-01", periods=1000, freq="s")
    found, facts = score(new.drop(columns="time") if case == "no times" else new)
    assert facts["rows_without_past"] == 1000 and found.is_anomaly[500] and found.is_anomaly.mean() < 0.01
    assert "1,000 rows with no usable past" in invoke("score", "m.npz", "new.parquet").stderr


def test_a_time_that_cannot_be_read_costs_only_the_next_rows_their_past():
    fit(steady(1200))
    new = steady(600, 1).astype({"time": str})
    new.loc[300, "time"] = "Bad"
    assert score(new)[1]["rows_without_past"] == 2 * Model.load("m.npz").detector.warm_up + 1


def test_explanations_name_the_view():
    fit(steady(4000))
    new = steady(1500, 1)
    new.loc[200:300, "flow"] = new.flow[200]
    new.loc[600, "heat"] -= 2.5 * np.sign(new.heat[600])
    new.loc[1000:1200, "shake"] += 12
    found, _ = score(new, "--explain", 1)
    named = found.loc[[280, 600, 1190], ["top_sensor_1", "top_view_1"]].to_numpy().tolist()
    assert named == [["flow", "movement"], ["heat", "surprise"], ["shake", "level"]]
    said = invoke("explain", "m.npz", "new.parquet", "--row", 281).stdout
    assert "(movement)" in said and "in range, moving more or less than usual" in said


def test_steady_rows_raise_no_finding_and_rounding_is_named():
    old = steady(5000)[[*SENSORS, "time"]]
    fit(old)
    assert not score(old)[1]["findings"]
    for seed, rows in enumerate([100, 300, 1000, 3000, 40_000], 1):
        _, facts = score(steady(rows, seed))
        assert not facts["findings"]
    assert 0.25 < facts["flagged_share"] / facts["expected_share"] < 2.5
    (finding, *_) = score(steady(5000, 1).round({"heat": 0}))[1]["findings"][::-1]
    assert (finding["sensor"], finding["rounding"]) == ("heat", 1)


def test_labels_contamination_and_export():
    old = steady(3000)[[*SENSORS, "time"]].assign(bad=False)
    assert fit(old, "--contamination", "5%")["flagged_share"] == pytest.approx(0.05, abs=0.002)
    old.loc[1000:1200, ["heat", "bad"]] = 9.0, True
    new = steady(600, 1)
    new.loc[300:400, "heat"] = 9.0
    for flags in ([], ["--steer"]):
        assert fit(old, "--label", "bad", *flags)["method"] == "temporal"
        alerts = score(new)[0].is_anomaly
        assert alerts[300:400].all() and alerts[:300].mean() < 0.05
    invoke("export", "m.npz", "-o", "m.onnx")
