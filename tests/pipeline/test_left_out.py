"""Choosing rows: --where, --skip-periods, --settle and --last."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.detectors import Model
from gpu_iforest.errors import InputError
from gpu_iforest.jobs import ScoreOptions, score_files
from gpu_iforest.tables import ReadOptions, open_source
from tests.pipeline.test_context import BOTH, fit, folder, run, score, wandering  # noqa: F401

RUNNING = ("--where", "power > 0", "--settle", "10min")


def pump(seed, rows=6000):
    """A row a minute. It stops for the last 200 of every 1,000 rows, and then takes 8 to warm up."""
    rng, cycle = np.random.default_rng(seed), np.arange(rows) % 1000
    on, cold = cycle < 800, (cycle < 8) & (np.arange(rows) > 8)
    power = on * (50 + wandering(rng, rows, 10))
    columns = {"power": power, "oil": np.where(on & ~cold, 60 + wandering(rng, rows, 10), 20)}
    columns |= {"energy": np.cumsum(power / 60), "state": np.where(on, "Run", "Stop")}
    return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=rows, freq="min"), **columns})


def left_out(rows):
    return (rows.index % 1000 >= 800) | ((rows.index % 1000 < 10) & (rows.index > 10))


@BOTH
def test_stops_are_neither_learnt_nor_scored_nor_silence(method):
    fitted = json.loads(fit(pump(1), *RUNNING, "--method", method, "--json"))
    results, summary = score(rows := pump(2), *RUNNING)
    assert fitted["left_out_rows"] == summary["left_out_rows"] == 1250
    np.testing.assert_array_equal(results.anomaly_score.isna(), left_out(rows))
    assert results.is_anomaly.mean() < 0.01 and not summary["findings"]
    assert not any(summary["missing_share"].values())
    assert score(rows, "--where", "")[0].is_anomaly[left_out(rows)].mean() > 0.95
    np.testing.assert_array_equal(score(rows[::-1], *RUNNING)[0].anomaly_score[::-1].isna(), left_out(rows))


def test_a_model_remembers_which_rows_to_leave_out():
    fit(pump(1), *RUNNING)
    assert score(pump(2))[0].equals(score(pump(2), *RUNNING)[0])


def test_muting_the_sensor_of_where_leaves_the_others_watched():
    fit(pump(1), *RUNNING)
    rows = pump(2, 700).assign(power=0.0)
    rows.loc[300, "oil"] = 200
    assert [each["sensor"] for each in score(rows, "--mute", "power")[1]["findings"]] == ["oil"]


def test_a_night_with_the_machine_stopped_is_no_finding():
    fit(pump(1), *RUNNING)
    _, summary = score(pump(2)[800:1000], *RUNNING)
    assert (summary["scored_rows"], summary["left_out_rows"], summary["findings"]) == (0, 200, [])


@pytest.mark.parametrize("columns", [["time", "power", "oil"], ["power", "oil"]])
def test_the_past_begins_afresh_after_rows_that_are_left_out(columns):
    fit(pump(1)[columns], "--where", "oil > 30", "--method", "temporal")
    rows = pump(2)[columns][:800].copy()
    rows.loc[400, "oil"] = 0
    whole = score(rows, "--where", "oil > 30")[0].anomaly_score
    np.testing.assert_array_equal(whole[401:], score(rows[401:])[0].anomaly_score)


def test_a_refit_skips_the_events_that_scoring_found():
    fit(pump(1), *RUNNING)
    rows = pump(2)
    rows.loc[2100:2500, "oil"] += 25
    score(rows, *RUNNING, "--events", "events.csv")
    fit(rows, *RUNNING, "--skip-periods", "events.csv")
    assert score(rows, *RUNNING)[0].is_anomaly[2100:2500].mean() > 0.95
    assert json.loads(run("info", "model.npz", "--json"))["sensors"]["oil"]["range"][1] < 66


def test_settling_follows_a_period_that_has_no_rows():
    fit(pump(1)[:800])
    Path("outage.csv").write_text("start,end\n2024-01-01 02:00,2024-01-01 07:59\n")
    pump(2)[:800].drop(range(120, 480)).to_csv("rows.csv", index=False)
    reading = ReadOptions(skip_periods=(Path("outage.csv"),), settle="5min")
    summary = score_files("model.npz", ["rows.csv"], ScoreOptions("out.csv"), reading).to_dict()
    assert np.flatnonzero(pd.read_csv("out.csv").anomaly_score.isna()).tolist() == [120, 121, 122, 123, 124]
    assert not summary["findings"]


@pytest.mark.parametrize(
    "clock", [lambda t: t, lambda t: t.dt.tz_localize("Asia/Tokyo"), lambda t: t.index * 60]
)
def test_last_takes_the_latest_period_of_all_inputs(clock):
    rows = pump(1).assign(time=lambda rows: clock(rows.time))
    rows[:5500].to_csv("b.csv", index=False)
    rows[5500:].to_csv("a.csv", index=False)
    assert (
        json.loads(run("fit", "a.csv", "b.csv", "-o", "model.npz", "--last", "1d", "--json"))["rows"] == 1440
    )
    assert Model.load("model.npz").detector.limits.rows == 1440


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("flow>=2.5", [2, 4]),
        ("Flow != 1.5", [2, 4]),
        ("mode == RUN", [1, 3]),
        ("mode <> 'full stop'", [1, 3, 4]),
        ("set point = 7", [1, 2]),
        ("good == true", [1, 4]),
    ],
)
def test_conditions(condition, kept):
    lines = [
        "flow;mode;set point;good",
        "1,5;run;7,0;TRUE",
        "2,5;Full stop;7,0;FALSE",
        ";Run;;",
        "3,5;;8,5;TRUE",
    ]
    Path("rows.csv").write_text("\n".join(lines))
    with open_source("rows.csv", ReadOptions(columns=("flow",), where=(condition,))) as source:
        assert [row for batch in source.batches() for row in batch.rows[~batch.left_out]] == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ("power",)}, "a column, a comparison and a value"),
        ({"where": ("power > 0 and oil < 9",)}, "repeat the flag"),
        ({"where": ("state > Run",)}, "needs a number"),
        ({"where": ("powr > 0",)}, "Near names: power"),
        ({"settle": "10min"}, "give one"),
        ({"last": "30"}, "needs a unit"),
        ({"mute": ("oil",)}, "already fitted"),
        ({"context": ("power,oil,energy",)}, "no sensor to watch"),
    ],
)
def test_refusals(options, message):
    pump(1, 500).to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match=message), open_source("rows.csv", ReadOptions(**options)):
        pass


def test_a_skipped_outage_does_not_make_later_holes_usual():
    Path("outage.csv").write_text("start,end\n2024-01-02,2024-01-02\n")
    reference = pump(1).drop(index=range(1440, 2880), columns="energy")
    reference = reference.drop(range(3600, 4800))
    later = pump(2).drop(range(100, 700))
    fit(reference, *RUNNING)
    assert not score(later, *RUNNING)[1]["findings"]
    fit(reference, *RUNNING, "--skip-periods", "outage.csv")
    assert "there was no row for 10 hours" in score(later, *RUNNING)[1]["findings"][0]["message"]


@BOTH
def test_a_state_carries_settling_from_one_run_to_the_next(method):
    rows = pump(2, 2000).drop(columns="energy")
    fit(pump(1).drop(columns="energy"), *RUNNING, "--method", method)
    parts = [
        score(part, *RUNNING, "--state", "state")[0] for part in (rows[:1003], rows[1003:1012], rows[1012:])
    ]
    np.testing.assert_array_equal(pd.concat(parts).anomaly_score, score(rows, *RUNNING)[0].anomaly_score)
