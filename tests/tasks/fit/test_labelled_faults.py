"""Rows that a label calls faulty are never learnt as normal, whatever fits."""

import io

import numpy as np
import pandas as pd
import pytest

from tests.cli.conftest import invoke

SENSORS, ROWS = list("abcd"), 1200
METHODS = ["robust", "extended", "generalized", "standard", "streaming", "functional", "window"]
FITS = [*(f"--method {method}" for method in METHODS), "--method deep --networks 2", "--by pump"]
FITS += ["--by pump --window 8", "--contamination 0.01"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plant(seed, shift):
    """Healthy rows that depend on the seed alone. A stretch and some lone rows are faulty, by `shift`."""
    rng = np.random.default_rng(seed)
    readings, fault = rng.normal(size=(ROWS, 4)), rng.random(ROWS) < 0.02
    start = rng.integers(ROWS // 2)
    fault[start : start + rng.integers(100, 400)] = True
    readings[fault, 0] += shift
    return pd.DataFrame(readings, columns=SENSORS).assign(pump=rng.choice(["p", "q"], ROWS), fault=fault * 1)


def results(*words, **how):
    return pd.read_csv(io.StringIO(invoke(*words, **how).stdout))


@pytest.mark.parametrize(("seed", "flags"), [*enumerate(FITS)])
def test_the_model_does_not_depend_on_faulty_readings(seed, flags):
    plant(seed, 12).to_csv("later.csv", index=False)
    found = []
    for shift in (12, -1e4):
        plant(seed, shift).to_csv("rows.csv", index=False)
        invoke("fit", "rows.csv", "-o", "model.npz", "--label", "fault", "--trees", 10, *flags.split())
        found.append(results("score", "model.npz", "later.csv"))
    pd.testing.assert_frame_equal(*found)


@pytest.mark.parametrize("flags", ["", "--steer", "--by pump", "--window 8", "--method streaming"])
def test_detect_alerts_on_them_however_many_they_are(flags):
    rows = plant(1, 30)
    rows.to_csv("rows.csv", index=False)
    result = invoke("detect", "rows.csv", "--label", "fault", "--trees", 30, *flags.split())
    assert pd.read_csv(io.StringIO(result.stdout)).is_anomaly[rows.fault == 1].all()
    assert f"leaving out the {rows.fault.sum()} labelled anomaly" in " ".join(result.stderr.split())


def test_a_stream_scores_them_and_learns_as_if_they_were_not_there():
    rows = plant(0, 30)
    rows.loc[600:1000, ["a", "fault"]] = 30, 1
    command = ["stream", "--label", "fault", "--window", 96, "--trees", 4]
    whole = results(*command, input=rows.to_csv(index=False))
    healthy = results(*command, input=rows[rows.fault == 0].to_csv(index=False))
    np.testing.assert_array_equal(whole.anomaly_score[rows.fault == 0], healthy.anomaly_score)
    assert whole.is_anomaly[600:1000].all()


def test_a_stream_learns_no_step_to_or_from_a_faulty_reading():
    found = []
    for jump in (0, 1e6):
        rows = plant(0, 0).assign(meter=lambda rows: (rows.b + 10).cumsum(), fault=0)
        rows.loc[700::7, "fault"] = 1
        rows.loc[700:1000:7, "meter"] += jump
        command = ["stream", "--label", "fault", "--window", 900, "--trees", 4]
        found.append(results(*command, input=rows.to_csv(index=False)).anomaly_score[1010:])
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    "flags", ["--label fault", "--skip-periods p.csv --exclude fault", "--where fault==0"]
)
def test_a_meter_is_one_whatever_it_read_in_rows_that_are_not_learnt(tmp_path, flags):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(2300, 4)), columns=SENSORS).assign(
        time=pd.date_range("2025", periods=2300, freq="10min"), kwh=rng.uniform(5, 15, 2300).cumsum(), fault=0
    )
    rows.loc[500:560, ["kwh", "fault"]] = np.c_[rng.uniform(1000, 9000, 61), np.ones(61)]
    rows[:2000].to_csv("reference.csv", index=False)
    rows[2000:].to_csv("later.csv", index=False)
    (tmp_path / "p.csv").write_text(f"start,end\n{rows.time[500]},{rows.time[560]}\n")
    assert "as meters: kwh." in invoke("fit", "reference.csv", "-o", "m.npz", *flags.split()).stderr
    assert results("score", "m.npz", "later.csv").is_anomaly.mean() < 0.05


def test_a_sensor_that_falls_only_in_rows_that_are_left_out_is_no_meter():
    minute = np.arange(4000) % 200
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 4)), columns=SENSORS).assign(
        time=pd.date_range("2025", periods=4000, freq="min"),
        heater=(minute < 100) * 1,
        vessel=20 + 0.7 * np.minimum(minute, 200 - minute),
    )
    rows.to_csv("reference.csv", index=False)
    assert "meters" not in invoke("fit", "reference.csv", "-o", "m.npz", "--where", "heater > 0").stderr
