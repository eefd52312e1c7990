"""Every sensor is watched: meters by their steps, flags and states as they are."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import gpu_iforest
from gpu_iforest import RobustIsolationForest
from gpu_iforest.errors import InputError
from gpu_iforest.features.states import known_states
from gpu_iforest.features.steps import REACH, Steps
from gpu_iforest.tables import reader
from gpu_iforest.tables.text import records
from tests.cli.conftest import invoke

ROWS = 1200


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plant(period=0):
    """A period that goes on from the one before."""
    rng, row = np.random.default_rng(period), np.arange(ROWS) + period * ROWS
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(row, "s"),
            "oil_temp": 40 + 20 * row / ROWS,
            "energy": (5000 * period + rng.uniform(2, 4, ROWS).cumsum()).round(2),
            "Id": rng.integers(90, 110, ROWS),
            "Iq": rng.normal(size=ROWS),
            "count": [f"{count:04}" for count in rng.integers(10, 60, ROWS)],
            "trip": False,
        }
    )


def pump(seed=0):
    rng = np.random.default_rng(seed)
    status = np.repeat(rng.choice(["RUN", "STOP", "IDLE", "TRIP"], ROWS // 10), 10)
    level = pd.Series(status).map({"RUN": 50, "STOP": 0, "IDLE": 20, "TRIP": 35})
    return pd.DataFrame(
        {"flow": level + rng.normal(0, 0.5, ROWS), "status": status, "t": rng.normal(size=ROWS)}
    )


def spoiled(frame):
    """Row 100 has an unseen state, row 200 another state's flow, and rows 600 to 800 no state."""
    frame.loc[100, "status"] = "PURGE"
    frame.loc[200, ["status", "flow"]] = "STOP", 20.0
    frame.loc[600:800, "status"] = None
    return frame


def fit(frame, *flags):
    frame.to_csv("train.csv", index=False)
    return json.loads(invoke("fit", "train.csv", "-o", "m.npz", "--json", *flags).stdout)


def score(frame, *flags, name="new.csv"):
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_parquet(name, row_group_size=100)
    invoke("score", "m.npz", name, "-o", "out.parquet", "--explain", 1, *flags)
    return pd.read_parquet("out.parquet")


def test_no_sensor_is_dropped_for_its_name_or_its_trend():
    facts = fit(plant())
    assert facts["columns"] == ["oil_temp", "energy", "Id", "Iq", "count", "trip"]
    assert (facts["steps"], facts["left_out"]) == (["oil_temp", "energy"], {"time": "time"})
    assert json.loads(invoke("info", "m.npz", "--json").stdout)["left_out"] == {"time": "time"}
    later = plant(1)
    assert score(later).is_anomaly.mean() < 0.01
    later.loc[100:, "oil_temp"] += 5
    later.loc[200:, "energy"] += 50
    later.loc[300, "Id"], later.loc[400, "count"], later.loc[500, "trip"] = 400, "0900", True
    found = score(later, "--report", "page.html")[100:501:100]
    assert found.is_anomaly.all()
    assert found.top_sensor_1.tolist() == ["oil_temp", "energy", "Id", "count", "trip"]
    said = json.loads(invoke("explain", "m.npz", "new.csv", "--row", 201, "--json").stdout)
    assert said["anomaly_score"] == found.anomaly_score[200]
    assert (said["sensors"][0]["step"], said["sensors"][0]["value"]) == (True, pytest.approx(53, abs=1))


def test_a_first_reading_is_not_missing():
    fit(plant())
    facts = json.loads(invoke("score", "m.npz", "train.csv", "-o", "out.csv", "--json").stdout)
    assert not any(facts["missing_share"].values())


@pytest.mark.parametrize("flags", [(), ("--window", 8)])
def test_steps_are_per_group_whatever_the_batches(monkeypatch, flags):
    fleet = pd.concat([plant(0).assign(unit="a"), plant(3).assign(unit="b")]).sort_index(kind="stable")
    fleet.loc[fleet.index % 7 > 2, "energy"] = np.nan
    assert fit(fleet, "--by", "unit", *flags)["steps"] == ["oil_temp", "energy"]
    whole = score(fleet).anomaly_score
    assert_array_equal(score(fleet[fleet.unit == "b"]).anomaly_score, whole[1::2])
    monkeypatch.setattr(records, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 1)
    monkeypatch.setattr("gpu_iforest.pipeline.readings.FLEET_ROWS_EACH", 1)
    for name in ("new.csv", "new.parquet"):
        assert_array_equal(score(fleet, name=name).anomaly_score, whole)


def test_a_cluster_keeps_the_steps(monkeypatch):
    fit(plant())
    alone = score(plant(1), name="new.parquet")
    monkeypatch.setattr("gpu_iforest.tasks.score.cluster.PIECE_BYTES", 1000)
    assert_array_equal(score(plant(1), "--workers", 1, name="new.parquet").anomaly_score, alone.anomaly_score)


def test_a_step_reaches_over_a_bounded_gap():
    levels = np.full((2 * REACH + 5, 1), np.nan)
    levels[[0, 2, 2 + REACH, 3 + 2 * REACH], 0] = 1, 5, 5 + REACH, 9000
    assert_array_equal(Steps((0,)).of(levels)[~np.isnan(levels)], [np.nan, 2, 1, np.nan])


def test_a_meter_may_be_reset_whether_or_not_the_reference_was():
    def restarted(frame):
        frame.loc[600:, "energy"] -= frame.energy[599]
        return frame

    fit(plant())
    assert not score(restarted(plant(1))).is_anomaly[600]
    fit(restarted(plant()))
    assert not score(restarted(plant(1))).is_anomaly[600]


def test_float32_rounding_is_no_change_of_step():
    early, later = (plant(period)[["Iq", "oil_temp"]].astype("float32") for period in (0, 9))
    early.to_parquet("train.parquet")
    invoke("fit", "train.parquet", "-o", "m.npz")
    later.loc[100:, "oil_temp"] += 0.125
    alerts = score(later, name="new.parquet").is_anomaly
    assert alerts[100]
    assert alerts.mean() < 0.01


def test_newest_first_rows_have_the_same_steps():
    fit(plant())
    assert score(plant(1)[::-1]).is_anomaly.mean() < 0.01


def test_a_labelled_fault_teaches_no_step():
    taught = plant().assign(bad=0)
    taught.loc[500, ["energy", "bad"]] = taught.energy[500] + 30, 1
    fit(taught, "--label", "bad")
    later = plant(1)
    later.loc[200:, "energy"] -= 20
    assert score(later).is_anomaly[200]


def test_a_stream_watches_steps():
    feed = plant(0).drop(columns="time")
    feed.loc[1000:, "energy"] += 50
    lines = invoke("stream", "--only-anomalies", input=feed.to_csv()).stdout.splitlines()
    assert any(line.startswith("1000,") for line in lines)
    assert len(lines) < 12


def test_a_loaded_model_takes_steps_as_the_command_does():
    fit(plant())
    later, model = plant(1), gpu_iforest.load("m.npz")
    scores = model.anomaly_score(later.drop(columns="time").astype(float))
    assert_array_equal(scores, score(later).anomaly_score)
    with pytest.raises(InputError, match="the steps of oil_temp, energy"):
        model.to_onnx()


def test_all_inputs_say_what_a_column_is(tmp_path):
    (tmp_path / "days").mkdir()
    for day in range(20):
        frame = plant(day)[:60][["Iq", "oil_temp", "energy"]].assign(vibration=np.nan, spare=np.nan)
        if day == 0:
            frame["energy"] = 0.0
        else:
            frame["oil_temp"] += frame.Iq
        if day == 5:
            frame["vibration"] = frame.Iq**2
        frame.to_parquet(f"days/{day}.parquet")
    facts = json.loads(invoke("fit", "days", "-o", "m.npz", "--json").stdout)
    assert facts["columns"] == ["Iq", "oil_temp", "energy", "vibration"]
    assert (facts["steps"], facts["left_out"]) == (["energy"], {"spare": "empty"})


@pytest.mark.parametrize("values", [(0, 1), (0.0, 1.0), (False, True)])
def test_answers_are_no_sensors_unless_included(values):
    marks = np.take(values, np.arange(ROWS) > 1100)
    frame = plant()[["Iq"]].assign(anomaly=marks, changepoint=marks, is_fault=marks, fault=marks)
    assert fit(frame)["columns"] == ["Iq", "fault"]
    assert fit(frame, "--include", "anomaly")["columns"] == ["Iq", "anomaly", "fault"]


def test_states_alert_when_unseen_or_out_of_keeping():
    assert fit(pump())["left_out"] == {"status": "text"}
    facts = fit(pump(), "--include", "status")
    assert facts["columns"] == ["flow", "status", "t"]
    assert facts["states"] == {"status": ["IDLE", "RUN", "STOP", "TRIP"]}
    found = score(spoiled(pump(1)), "--report", "page.html", "--events", "events.csv")
    assert found.is_anomaly[[100, 200]].all()
    assert found.is_anomaly.mean() < 0.02
    assert found.top_sensor_1[100] == "status"
    assert found.top_sensor_1[200] in ("status", "flow")
    assert "never showed" in invoke("explain", "m.npz", "new.csv", "--row", 101).stdout
    invoke("parity", "m.npz", "new.csv")
    assert_array_equal(gpu_iforest.load("m.npz").anomaly_score(spoiled(pump(1))), found.anomaly_score)


def test_a_state_from_after_the_period_is_unseen():
    frame = pump().assign(time=plant().time)
    frame.loc[1100:, "status"] = "PURGE"
    assert "PURGE" not in fit(frame, "--include", "status", "--until", frame.time[1000])["states"]["status"]


def test_spellings_of_a_state_are_one_state():
    written = ["RUN", " run\0", "Arr\u00eat", "Arre\u0302t", "Offline", "N/A", "", None]
    assert known_states("status", written) == ["Arr\u00eat", "Offline", "RUN"]


def test_too_many_states_are_refused():
    pump().assign(note=[f"n{row}" for row in range(ROWS)]).to_csv("train.csv")
    assert "limit of 64 states" in invoke("detect", "train.csv", "--include", "note", code=1).stderr


FRAMES = {
    "pandas": lambda frame: frame.astype({"status": "category"}),
    "polars": lambda frame: pl.from_pandas(frame).cast({"status": pl.Categorical}),
    "enum": lambda frame: pl.from_pandas(frame).cast(
        {"status": pl.Enum(frame.status.dropna().unique().tolist())}
    ),
    "arrow": lambda frame: pa.table(frame.astype({"status": "category"})),
}


@pytest.mark.parametrize("library", FRAMES)
def test_estimators_take_categories_and_booleans(library):
    healthy, later = pump().assign(trip=False), spoiled(pump(1)).assign(trip=np.arange(ROWS) == 400)
    model = RobustIsolationForest(random_state=0).fit(FRAMES[library](healthy))
    assert model.feature_names_in_.tolist() == ["flow", "status", "t", "trip"]
    rows = FRAMES[library](later)
    assert model.predict(rows)[[100, 200, 400]].tolist() == [-1, -1, -1]
    assert (model.predict(rows)[600:800] == -1).mean() < 0.03
    shares = model.explain(rows)
    assert shares.shape == (ROWS, 4) == (ROWS, len(model.feature_importances_))
    assert shares[[100, 400]].argmax(axis=1).tolist() == [1, 3]
    model.save("m.npz")
    assert_array_equal(score(later).anomaly_score, model.anomaly_score(rows))


def test_ensembles_streams_and_dask_take_categories():
    import dask.dataframe as dd

    healthy, later = (FRAMES["pandas"](frame) for frame in (pump(), spoiled(pump(1))))
    ensemble = gpu_iforest.DetectorEnsemble([RobustIsolationForest(n_estimators=20)], random_state=0)
    ensemble.fit(healthy).save("m.npz")
    assert_array_equal(gpu_iforest.load("m.npz").anomaly_score(later), ensemble.anomaly_score(later))
    assert ensemble.explain(later[100:101]).argmax() == 1
    assert gpu_iforest.StreamingIsolationForest(random_state=0).partial_fit(healthy).predict(later)[100] == -1
    model = RobustIsolationForest(random_state=0).fit(dd.from_pandas(healthy, 2))
    assert_array_equal(model.predict(dd.from_pandas(later, 2)).compute(), model.predict(later))
    assert model.predict(later)[100] == -1


def test_several_columns_make_the_groups():
    frame = plant()[["Iq"]].assign(site=np.tile(["north", "a/b"], ROWS // 2), unit=np.arange(ROWS) // 600)
    frame["Iq"] += 20 * frame.unit + 100 * (frame.site == "north")
    assert fit(frame, "--by", "site", "--by", "unit")["columns"] == ["Iq"]
    assert list(gpu_iforest.load("m.npz")) == ["north/0", "a\\/b/0", "north/1", "a\\/b/1"]
    frame.loc[0, "site"], frame.loc[1, "unit"], frame.loc[2, "site"] = "a/b", 1, None
    found = score(frame)
    assert found.is_anomaly[:2].all()
    assert np.isnan(found.anomaly_score[2])
