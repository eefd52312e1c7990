"""Frames as people really hold them give what their files give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpu_iforest
from gpu_iforest import DataWarning, InputError, Monitor, StreamingIsolationForest, TemporalIsolationForest
from tests.plant import SENSORS, frame, load


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plant(rows=2000, seed=0, start="2025-06-01", step="10min", zone=None):
    times = pd.date_range(start, periods=rows, freq=step, tz=zone, name="time")
    return frame(rows, seed)[SENSORS].ewm(alpha=0.3).mean().round(3).set_axis(times)


def halves(readings):
    """The later rows have a fault."""
    later = readings[1500:].copy()
    later.iloc[300:340, 2] += 8
    return readings[:1500], later


def monitor(**flags):
    return Monitor(trees=20, **flags)


def scores(result):
    return np.asarray(result.rows["anomaly_score"], float)


def test_an_unnamed_index_of_written_times_is_the_clock():
    healthy, later = halves(plant().rename_axis(None))
    healthy.to_csv("healthy.csv")
    later.drop(later.index[100:130])[::-1].to_csv("later.csv")
    read = {name: pd.read_csv(f"{name}.csv", index_col=0) for name in ("healthy", "later")}
    expected = scores(monitor().fit("healthy.csv").score("later.csv"))
    (fitted := monitor().fit(read["healthy"])).save("m.npz")
    assert_array_equal(scores(fitted.score(read["later"])), expected)
    assert_array_equal(gpu_iforest.load("m.npz").anomaly_score(read["later"]), expected)


@pytest.mark.parametrize("form", ["periods", "date and time"])
def test_pandas_own_times_are_a_clock(form):
    def formed(rows):
        if form == "periods":
            return rows.to_period("min").reset_index()
        days = rows.index.normalize()
        return rows.assign(date=days, time=rows.index - days).reset_index(drop=True)

    healthy, later = halves(plant())
    later = later.drop(later.index[100:130])
    found = monitor(time="time" if form == "periods" else ["date", "time"]).fit(formed(healthy))
    assert_array_equal(scores(found.score(formed(later))), scores(monitor().fit(healthy).score(later)))


def test_the_time_of_day_is_read_on_the_clock_of_the_reference():
    readings = plant(4000, zone="Europe/Berlin")
    readings["heat"] += 5 * ((readings.index.hour >= 8) & (readings.index.hour < 17))
    fitted, later = monitor(context="time").fit(readings[:3000]), readings[3000:]
    assert_array_equal(scores(fitted.score(later.tz_convert("UTC"))), scores(fitted.score(later)))


@pytest.mark.filterwarnings("ignore:.*reference is too short")
def test_a_fleet_may_list_each_machine_newest_first():
    pumps = [plant(408, seed, step="3h").assign(pump=f"p{seed}") for seed in range(8)]
    fitted = monitor(by="pump", method="temporal").fit([each[:400] for each in pumps])
    rising, falling = (fitted.score(pd.concat(each[400:][::way] for each in pumps)) for way in (1, -1))
    assert_array_equal(scores(falling).reshape(8, 8)[:, ::-1], scores(rising).reshape(8, 8))


def test_columns_named_by_numbers_must_keep_their_order():
    healthy, later = halves(plant().set_axis([101, 7, 3], axis=1))
    (fitted := monitor().fit(healthy)).save("m.npz")
    loaded = gpu_iforest.load("m.npz")
    assert_array_equal(loaded.anomaly_score(later), scores(fitted.score(later.sort_index(axis=1))))
    for model in (loaded, TemporalIsolationForest(n_estimators=5).fit(healthy)):
        with pytest.raises(ValueError, match="order"):
            model.predict(later.sort_index(axis=1))


def test_a_loaded_estimator_says_when_it_cannot_leave_rows_out():
    readings = plant().assign(status=np.where(np.arange(2000) % 300 > 270, "STOP", "RUN"))
    monitor(where="status == RUN").fit(readings).save("m.npz")
    model = gpu_iforest.load("m.npz")
    assert_array_equal(np.isnan(model.anomaly_score(readings)), readings.status == "STOP")
    with pytest.warns(DataWarning, match="leaves out rows by 'status'"):
        model.predict(readings[SENSORS])


def test_a_streaming_estimator_learns_in_time_order():
    readings = plant(1500)
    readings.iloc[900:] += 5
    rising, falling = (StreamingIsolationForest(n_estimators=10, window=600, random_state=0) for _ in "ab")
    assert_array_equal(falling.score_and_learn(readings[::-1])[0][::-1], rising.score_and_learn(readings)[0])


@pytest.mark.parametrize(
    "flags", [{"threshold": 0.95}, {"limit": "flow > 10.5"}, {"where": "flow < 10.5", "settle": "30min"}]
)
@pytest.mark.parametrize("given_to", ["fit", "load"])
def test_a_saved_monitor_scores_as_it_did(flags, given_to):
    healthy, later = halves(plant())
    (plain := monitor().fit(healthy)).save("plain.npz")
    live = monitor(**flags).fit(healthy) if given_to == "fit" else Monitor.load("plain.npz", **flags)
    live.save("m.npz")
    before, after, other = (each.score(later) for each in (live, Monitor.load("m.npz"), plain))
    assert after.rows.equals(before.rows) and after.incidents.equals(before.incidents)
    assert not (other.rows.equals(before.rows) and other.incidents.equals(before.incidents))


def test_settle_that_followed_skipped_periods_ends_with_the_fit(tmp_path):
    healthy, later = halves(plant())
    (tmp_path / "faults.csv").write_text("start,end\n2025-06-05 23:00,2025-06-06 15:00\n")
    assert np.isfinite(
        scores(monitor(skip_periods="faults.csv", settle="30min").fit(healthy).score(later))
    ).all()


def test_paths_and_frames_keep_the_order_that_they_were_given_in():
    healthy, later = halves(plant())
    later[:200].to_csv("first.csv")
    fitted = monitor().fit(healthy)
    assert_array_equal(scores(fitted.score(["first.csv", later[200:]])), scores(fitted.score(later)))


def test_a_receipt_is_for_the_model_that_scored_whatever_its_file_now_holds():
    healthy, later = halves(plant())
    later.to_csv("later.csv")
    old, new = monitor().fit(healthy), monitor().fit(healthy + 5)
    old.save("m.npz")
    new.save("m.npz")
    old.score("later.csv", output="out/")
    Monitor.load("m.npz").score("later.csv", output="out/", resume=True)
    assert_array_equal(load("out/later.csv").anomaly_score, scores(new.score(later)))


def test_results_keep_the_types_that_pandas_gave():
    healthy, later = halves(plant())
    serials = pd.array([2**60 + 1, None] * 250, "Int64")
    result = monitor().fit(healthy).score(later.assign(serial=serials, band=pd.cut(later.flow, 3)))
    assert int(result.rows.serial.iloc[0]) == 2**60 + 1
    assert result.rows.band.iloc[0] == str(pd.cut(later.flow, 3).iloc[0])
    assert later.index[300] in set(result.events.start_time)


def test_a_flag_may_name_a_level_of_the_index():
    readings = plant().assign(pump=np.arange(2000) // 1000).set_index("pump", append=True)
    result = monitor(where="pump == 1").fit(readings).score(readings)
    assert_array_equal(np.isnan(scores(result)), np.arange(2000) < 1000)


def test_a_dict_is_no_flag():
    with pytest.raises(InputError, match="missing takes a value or a list"):
        Monitor(missing={"flow": -9999})


@pytest.mark.parametrize("name", ["logtime", "timestamps", "ts"])
def test_an_index_of_unix_times_is_the_clock(name):
    readings = plant().set_axis(pd.Index(1_750_000_000 + 600 * np.arange(2000), name=name))
    assert "Fitted 1 temporal forest" in repr(monitor().fit(readings))
