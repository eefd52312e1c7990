"""--context and --mute, on a made turbine and a made house."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gpu_iforest
from gpu_iforest.cli import cli
from gpu_iforest.methods import METHOD_NAMES
from tests.cli.conftest import invoke
from tests.plant import save

BOTH = pytest.mark.parametrize("method", ["robust", "temporal"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    result = CliRunner().invoke(cli, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def fit(rows, *flags):
    rows.to_parquet("reference.parquet")
    return run("fit", "reference.parquet", "-o", "model.npz", *flags)


def score(rows, *flags):
    """The results, and the summary."""
    rows.to_parquet("rows.parquet")
    summary = json.loads(run("score", "model.npz", "rows.parquet", "-o", "out.parquet", "--json", *flags))
    results = pd.read_parquet("out.parquet")
    return results.assign(is_anomaly=results.is_anomaly.eq(True)), summary


def wandering(rng, rows, memory):
    """Unit noise that forgets in about `memory` rows."""
    kept = np.exp(-np.arange(8 * memory) / memory)
    return np.convolve(rng.normal(size=rows + len(kept) - 1), kept / np.linalg.norm(kept), "valid")


def power_curve(wind):
    return 2000 * np.clip((wind**3 - 3**3) / (12**3 - 3**3), 0, 1)


def turbine(seed, rows=12_000):
    """Rayleigh wind. Power is read to within 3%, and half a kilowatt."""
    rng = np.random.default_rng(seed)
    wind = 6 * np.hypot(wandering(rng, rows, 20), wandering(rng, rows, 20))
    power = power_curve(wind) * rng.normal(1, 0.03, rows) + rng.normal(0, 0.5, rows)
    times = pd.date_range("2024-01-01", periods=rows, freq="10min")
    return pd.DataFrame({"time": times, "wind": wind, "power": power, "oil": rng.normal(55, 1, rows)})


def house(seed, start, outside, rows=4032):
    """Four weeks around an `outside` temperature. The heating stops at 16 degrees."""
    rng = np.random.default_rng(seed)
    out = outside + 3 * np.sin(np.arange(rows) * 2 * np.pi / 144) + 2 * wandering(rng, rows, 150)
    columns = {
        "outside": out,
        "hall": 18 + 0.3 * out + rng.normal(0, 0.15, rows),
        "attic": 6 + 0.8 * out + 0.4 * wandering(rng, rows, 5),
        "heating": 0.2 * np.maximum(16 - out, 0) + rng.normal(0, 0.08, rows),
        "fridge": rng.normal(4, 0.3, rows),
    }
    return pd.DataFrame({"time": pd.date_range(start, periods=rows, freq="10min"), **columns})


@BOTH
def test_a_fifth_under_the_power_curve_is_found(method):
    fit(turbine(1), "--context", "wind", "--method", method)
    rows = turbine(2)
    assert score(rows)[0].is_anomaly.mean() <= 0.005
    for under in (rows.index % 97 == 0, rows.index % 1000 < 100):  # single rows, and spells
        under &= rows.wind.between(3, 12)
        results, _ = score(rows.assign(power=rows.power - under * 0.2 * power_curve(rows.wind)))
        assert results.is_anomaly[under].mean() >= 0.9


@BOTH
def test_a_house_fitted_in_february_is_quiet_in_may_and_still_watched(method):
    february, may = house(1, "2024-02-01", 3), house(2, "2024-05-01", 15)
    fit(february, "--method", method)
    assert score(may)[0].is_anomaly.mean() > 0.5
    fit(february, "--method", method, "--context", "outside")
    results, summary = score(may)
    assert results.is_anomaly.mean() < 0.01 and results.anomaly_score.notna().all()
    assert [each["message"][:12] for each in summary["findings"]] == ["the context "]
    assert summary["unknown_context_rows"] > len(may) / 2
    may.loc[1000:1019, "hall"] += 6
    may.loc[3000:3019, "fridge"] += 3
    assert score(may)[0].is_anomaly[np.r_[1000:1020, 3000:3020]].mean() > 0.9


@BOTH
def test_missing_or_wild_context_raises_no_alert(method):
    fit(turbine(1), "--context", "wind", "--method", method)
    rows = turbine(2)
    rows.loc[rows.index % 500 < 60, "wind"] = np.nan
    rows.loc[rows.index % 700 == 90, "wind"] = np.inf
    rows.loc[rows.index % 700 == 95, "wind"] = -999
    rows.loc[10, "power"] = 9000
    results, summary = score(rows)
    assert results.is_anomaly.mean() <= 0.005 and results.is_anomaly[10]
    assert summary["missing_share"] == {"wind": pytest.approx(0.12, abs=0.005), "power": 0, "oil": 0}


@BOTH
def test_all_that_is_said_is_in_the_sensors_own_units(method):
    fit(turbine(1), "--context", "wind", "--method", method)
    rows = turbine(2, 2000)
    rows.loc[500, ["wind", "power"]] = 10, 400
    expected = pytest.approx(power_curve(10), rel=0.03)
    _, summary = score(rows, "--events", "events.csv", "--report", "page.html")
    assert re.search(r"power read low .* at 400 where 11\d\d was", summary["findings"][0]["message"])
    event = pd.read_csv("events.csv").query("start_row <= 501 <= end_row").iloc[0]
    assert (event.span_sensor_1, event.span_reading_1, event.span_expected_1) == ("power", 400, expected)
    sensors = json.loads(run("explain", "model.npz", "rows.parquet", "--row", 501, "--json"))["sensors"]
    assert (sensors[0]["sensor"], sensors[0]["value"], sensors[0]["expected"]) == ("power", 400, expected)
    assert 1000 < sensors[0]["low"] < sensors[0]["high"] < 1300
    assert [(each["value"], each["share"]) for each in sensors if each["context"]] == [(10, 0)]
    facts = json.loads(run("info", "model.npz", "--json"))["sensors"]
    curve = facts["power"]["expected"]["wind"]
    assert np.interp(10, curve["at"], curve["reading"]) == expected
    assert facts["power"]["usual"][1] > 2000 and facts["wind"]["context"] and "expected" not in facts["oil"]
    assert "expected by wind" in run("info", "model.npz")


def test_a_sensor_that_has_moved_says_how_far_in_its_own_units():
    fit(house(1, "2024-02-01", 3), "--context", "outside")
    _, summary = score(house(2, "2024-03-01", 3, 1000).eval("hall = hall + 2"), "--incidents", "i.csv")
    (incident,) = pd.read_csv("i.csv").itertuples()
    assert (incident.sensor, incident.reading - incident.expected) == ("hall", pytest.approx(2, abs=0.5))
    assert incident.message == summary["findings"][0]["message"]


def test_a_stuck_sensor_is_a_finding_though_its_residual_moves():
    fit(turbine(1), "--context", "wind")
    _, summary = score(turbine(2, 500).assign(power=700.0))
    assert "power has been frozen at 700" in str(summary["findings"])


@pytest.mark.parametrize("method", ["robust", "temporal", "standard"])
def test_python_and_every_backend_give_a_fleets_scores(method):
    def fleet(seed):
        small = turbine(seed + 1, 2000).assign(unit="b").eval("power = power / 2")
        return pd.concat([turbine(seed, 2000).assign(unit="a"), small]).sort_values("time", ignore_index=True)

    fit(fleet(1), "--context", "wind", "--by", "unit", "--method", method)
    results, _ = score(rows := fleet(3))
    assert results.is_anomaly.mean() < 0.02
    assert results.equals(score(rows, "--backend", "numpy")[0])
    for unit, forest in gpu_iforest.load("model.npz").items():
        own = rows.unit == unit
        found = forest.anomaly_score(rows.loc[own, ["wind", "power", "oil"]])
        np.testing.assert_array_equal(found, results.anomaly_score[own])


def test_a_mode_in_words_is_context():
    def pump(seed):
        rng = np.random.default_rng(seed)
        mode = rng.integers(3, size=3000)
        flow = np.array([10, 50, 30])[mode] + rng.normal(size=3000)
        return pd.DataFrame({"mode": np.array(["low", "high", "mid"])[mode], "flow": flow})

    fit(pump(1), "--context", "mode")
    rows = pump(2)
    rows.loc[:1] = [["low", 30.0], ["flush", 30.0]]
    alerts = score(rows)[0].is_anomaly
    assert alerts[0] and not alerts[1] and alerts.mean() < 0.005


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "deep"])
def test_a_muted_sensor_raises_nothing_and_the_others_are_still_watched(method):
    fit(house(1, "2024-02-01", 3), "--method", method, *["--window", 8] * (method == "window"))
    rows = house(1, "2024-02-01", 3)[:2000]
    healthy = score(rows)[0].is_anomaly.mean()
    for broken in (999.0, "ERR"):
        results, summary = score(rows.assign(attic=broken), "--mute", "Attic")
        assert results.is_anomaly.mean() <= healthy + 0.005
        assert not summary["findings"] and summary["muted"] == ["attic"]
    rows.loc[1000:1200, "fridge"] = 40
    _, summary = score(rows.assign(attic=999.0), "--mute", "attic")
    assert "fridge" in str(summary["findings"]) and "attic" not in str(summary["findings"])


def test_the_clock_as_context_finds_a_day_without_its_usual_peak():
    times = pd.date_range("2024-01-01", periods=144 * 24, freq="10min")
    sun = np.clip(np.sin((times.hour + times.minute / 60 - 6) * np.pi / 12), 0, None)
    noise = np.random.default_rng(0).normal(size=(2, len(times)))
    rows = pd.DataFrame({"time": times, "demand": 20 + 30 * sun + noise[0], "oil": noise[1]})
    assert (
        "--context time" in invoke("fit", save(rows[: 144 * 20], Path("days.csv")), "-o", "model.npz").stderr
    )
    fit(rows[: 144 * 20], "--context", "time")
    later = rows[144 * 20 :].copy()
    assert not score(later)[1]["findings"]
    later.loc[144 * 22 : 144 * 23, "demand"] -= 30 * sun[144 * 22 : 144 * 23 + 1]
    (finding,) = score(later)[1]["findings"]
    assert finding["message"].startswith("demand read low from 2024-01-23 0")
