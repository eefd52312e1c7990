"""`Monitor` with frames and paths, and that every way of scoring gives the same bits."""

import inspect
import json
from itertools import pairwise
from pathlib import Path

import dask.dataframe as dd
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

import gpu_iforest
from gpu_iforest import DataWarning, InputError, Monitor, TemporalIsolationForest
from gpu_iforest.cli import cli
from gpu_iforest.tables import reader
from gpu_iforest.tasks.score.cluster import local_cluster
from tests.cli.conftest import invoke
from tests.plant import SENSORS, frame, load, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def awkward(rng, rows, machines, faulty):
    """With a meter, stops, failure codes, missing readings and gaps in time."""
    each = []
    for machine in machines or [None]:
        own = frame(rows, int(rng.integers(1 << 30))).assign(
            time=pd.date_range("2025", periods=rows, freq="min")
        )
        own[SENSORS] = own[SENSORS].ewm(alpha=0.3).mean().round(3)
        own["energy"] = own.flow.cumsum().round(2)
        for start, length in rng.integers([0, 1], [rows, 40], (3, 2)):
            own.loc[start : start + length, "flow"] = 0
        for start, length in rng.integers([0, 1], [rows, 60], (4 * faulty, 2)):
            own.loc[start : start + length, rng.choice(SENSORS[1:])] += rng.normal(0, 6)
        own.loc[rng.choice(rows, 9), "heat"], own.loc[rng.choice(rows, 9), "pressure"] = -9999, np.nan
        lost = np.concatenate(
            [np.arange(*ends) for ends in rng.integers([0, 1], [rows, 90], (4, 2)).cumsum(axis=1)]
        )
        each.append(own.drop(lost, errors="ignore").assign(**{"pump": machine} if machine else {}))
    return pd.concat(each).sort_values("time", kind="stable", ignore_index=True)


@pytest.mark.parametrize("seed", range(8))
def test_every_way_of_scoring_gives_the_same_bits(seed, folder, client, monkeypatch):
    rng = np.random.default_rng(seed)
    machines, way = ["A", "B", "C"] * (seed % 2), -1 if seed % 4 > 1 else 1
    flags = {"missing": -9999, "trees": 9, "by": "pump" if machines else None}
    flags |= {"where": "flow > 0", "settle": "5min"} if seed % 3 else {}
    flags |= [{}, {"context": "pressure"}, {"window": 8}, {}, {"method": "robust"}][seed % 5]
    history, rows = awkward(rng, 2500, machines, False), awkward(rng, 1200, machines, True)[::way]
    words = [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    invoke("fit", save(history, folder / "history.csv"), "-o", "model.npz", *words)
    outputs = "-o", "out.parquet", "--events", "events.parquet", "--incidents", "incidents.parquet"
    invoke("score", "model.npz", save(rows, folder / "rows.csv"), *outputs)
    scores, incidents = (
        load("out.parquet").anomaly_score.to_numpy(),
        load("incidents.parquet").message.tolist(),
    )
    assert np.isfinite(scores).mean() > 0.7 and incidents

    def check(result, found=None):
        assert_array_equal(result.rows["anomaly_score"] if found is None else found, scores)
        assert list(result.incidents["message"]) == incidents

    monitor = Monitor(**flags).fit(history)
    check(result := monitor.score(rows.set_index("time")))
    assert result.events.peak_score.tolist() == load("events.parquet").peak_score.tolist()
    check(monitor.score(pl.from_pandas(rows)))

    loaded = gpu_iforest.load("model.npz")
    for name, estimator in loaded.items() if machines else [(None, loaded)]:
        own = (rows.pump == name).to_numpy() if machines else slice(None)
        assert_array_equal(estimator.anomaly_score(rows[own].set_index("time")), scores[own])

    parts = [
        rows[a:b] for a, b in pairwise([0, *np.sort(rng.choice(len(rows), 4, replace=False)), len(rows)])
    ]
    paths = [save(part, folder / f"{at}.parquet") for at, part in enumerate(parts)]
    check(monitor.score(paths))
    monkeypatch.setattr("gpu_iforest.tasks.score.cluster.PIECE_BYTES", 5000)
    check(monitor.score(paths, scheduler=client, backend="numpy"))
    nights = [monitor.score(part, state="state.npz") for part in parts[::way]]
    check(nights[-1], np.concatenate([night.rows.anomaly_score for night in nights[::way]]))
    monkeypatch.setattr(reader, "CHUNK_CELLS", int(rng.integers(300, 2000)))
    monkeypatch.setattr("gpu_iforest.pipeline.readings.FLEET_ROWS_EACH", 1)
    check(monitor.score(rows, backend="numpy"))


@pytest.mark.parametrize("way", [1, -1])
def test_an_estimator_fitted_on_a_frame_with_a_clock_honours_its_order_and_gaps(way):
    rng = np.random.default_rng(0)
    history, rows = (
        awkward(rng, 2500, None, False)[["time", *SENSORS[:2]]].set_index("time") for _ in range(2)
    )
    forest = TemporalIsolationForest(n_estimators=12, random_state=0).fit(history[::way])
    expected = Monitor(trees=12).fit(history).score(rows).rows.anomaly_score
    assert_array_equal(forest.anomaly_score(rows[::way])[::way], expected)
    assert_array_equal(forest.anomaly_score(rows.reset_index()), expected)
    assert forest.anomaly_score(rows[:0]).shape == (0,)


@pytest.fixture(scope="module")
def monitor():
    return Monitor(trees=12, by="machine").fit(frame(3000, 0, ["a", "b"]))


@pytest.fixture
def rows():
    rows = frame(900, 1, ["a", "b"])
    rows.loc[500:560, "heat"] += 20
    return rows


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_frames_come_back_as_the_kind_that_went_in(monitor, rows, make):
    result = monitor.score(given := make(rows))
    tables = result.rows, result.events, result.incidents, result.sensors
    assert {type(each) for each in tables} == {type(given)}
    assert [len(each) for each in (result.rows, result.incidents, result.sensors)] == [900, 2, 6]


def test_rows_keep_their_order_and_index_and_the_frame_is_untouched(monitor, rows):
    expected = monitor.score(rows).rows.anomaly_score
    for given in (rows.set_index("time"), rows.set_index(["machine", "time"]), rows.set_axis(rows.index * 7)):
        for way in (1, -1):
            before, found = given.copy(), monitor.score(given[::way]).rows
            assert found.index.equals(given.index[::way]) and given.equals(before)
            assert_array_equal(found.anomaly_score[::way], expected)
    alerts = monitor.score(rows.set_index("time"), only_anomalies=True).rows
    assert alerts.index.tolist() == rows.time[monitor.score(rows).rows.is_anomaly].tolist()


def test_a_result_plots_a_sensor_and_shows_itself_as_the_report(monitor, rows):
    result = monitor.score(rows)
    (axes,) = result.plot("heat", group="b").axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    own = rows[rows.machine == "b"]
    assert np.nanmax(lines["reading"]) == own.heat.max() and np.nanmax(lines["expected"]) < 112
    assert len(lines["alert"]) == result.rows.is_anomaly[own.index].sum()
    assert len(result.plot("heat").axes) == 2
    assert "machine b: heat read high" in result._repr_html_() and repr(result).startswith("Finding: machine")
    with pytest.raises(InputError, match="Near names: heat"):
        result.plot("haet")


@pytest.mark.parametrize(
    ("zone", "label", "tick"), [("Asia/Tokyo", "Time in UTC", "15:05"), (None, "", "00:05")]
)
def test_a_plot_says_when_its_times_are_in_utc(monitor, rows, zone, label, tick):
    with matplotlib.rc_context({"timezone": "America/Lima"}):
        figure = monitor.score(rows.assign(time=rows.time.dt.tz_localize(zone))).plot("heat", group="b")
        figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_xlabel() == label and tick in [each.get_text() for each in axes.get_xticklabels()]


def test_frames_in_an_output_folder_are_csv_files(monitor, rows):
    monitor.score(rows, output="one/")
    monitor.score([rows[:400], rows[400:]], output="two/")
    for part in (rows[:400], rows[400:]):
        monitor.score(part, output="nights/", state="state.npz")
    assert {path.as_posix(): len(load(path)) for path in Path().glob("*/[!.]*")} == {
        "one/frame.csv": 900,
        "two/frame-1.csv": 400,
        "two/frame-2.csv": 500,
        "nights/frame.csv": 400,
        "nights/frame.2.csv": 500,
    }


def test_a_saved_monitor_is_a_model_for_the_commands(monitor, rows, folder):
    monitor.save("model.npz")
    printed = json.loads(
        invoke("score", "model.npz", save(rows, Path("in.csv")), "-o", "o.csv", "--json").stdout
    )
    assert printed["findings"] == Monitor.load("model.npz").score("in.csv").summary.to_dict()["findings"]


@pytest.mark.parametrize(
    "indexed",
    [
        lambda rows: rows.astype({"time": str}).set_index("time"),
        lambda rows: rows.astype({"time": object}).set_index("time"),
        lambda rows: rows.assign(time=rows.time.dt.as_unit("s").astype(int)).set_index("time"),
        lambda rows: pa.Table.from_pandas(rows.set_index("time").rename_axis(None)),
    ],
)
def test_an_index_is_the_clock_however_its_times_are_written(indexed):
    rng = np.random.default_rng(0)
    history, rows = (awkward(rng, 1500, None, False)[["time", *SENSORS[:2]]][::-1] for _ in range(2))
    expected = Monitor(trees=6).fit(history, output="model.npz").score(rows).rows.anomaly_score
    assert_array_equal(gpu_iforest.load("model.npz").anomaly_score(indexed(rows)), expected)
    found = Monitor(trees=6).fit(indexed(history)).score(indexed(rows)).rows
    assert_array_equal(found["anomaly_score"], expected)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names", "ignore::gpu_iforest.DataWarning")
@pytest.mark.parametrize("where", ["flow > 0", "mode == run"])
@pytest.mark.parametrize("flags", [{"method": "temporal"}, {"window": 8, "context": "pressure"}, {}])
def test_a_loaded_estimator_leaves_out_the_stops_of_rows_with_no_clock(flags, where):
    rng = np.random.default_rng(0)
    history, rows = (
        each.drop(columns="time").assign(mode=np.where(each.flow > 0, "run", "stop"))
        for each in (awkward(rng, 1500, None, False) for _ in range(2))
    )
    monitor = Monitor(trees=6, where=where, missing=-9999, **flags).fit(history, output="model.npz")
    expected, forest = monitor.score(rows).rows.anomaly_score, gpu_iforest.load("model.npz")
    assert_array_equal(expected.isna()[1:], rows.flow[1:] == 0)
    assert_array_equal(forest.anomaly_score(rows), expected)
    if "flow" in where:
        assert_array_equal(forest.anomaly_score(rows.drop(columns="mode").to_numpy()), expected)


def test_a_flag_of_a_fit_outranks_the_monitors_as_it_does_in_the_saved_model(rows):
    monitor = Monitor(trees=6, where="flow > 0", by="heat", limit="flow > 0", threshold=0.6)
    monitor.fit(frame(2000, 0, ["a", "b"]), where="flow > 9", by="machine", limit="", output="model.npz")
    live, saved = monitor.score(rows), Monitor.load("model.npz", threshold=0.6).score(rows)
    assert live.rows.equals(saved.rows) and live.findings == saved.findings
    assert_array_equal(live.rows.anomaly_score.isna(), rows.flow <= 9)


def test_a_loaded_monitors_flags_choose_the_rows_to_score(monitor, rows):
    monitor.save("model.npz")
    Path("stops.csv").write_text("start,end\n2025-01-01 00:01:40,2025-01-01 00:01:49\n")
    result = Monitor.load("model.npz", since=rows.time[50], skip_periods="stops.csv").score(rows)
    Path("stops.csv").write_text("start,end\n2025-01-01,2025-01-01\n")
    assert len(result.rows) == 850 and result.rows.anomaly_score.isna().sum() == 10
    assert result.events.alerts.sum() == result.rows.is_anomaly.sum() > 0


@pytest.mark.parametrize("settle", ["", 0, "0min", pd.Timedelta(0)])
def test_no_settling_time_replaces_a_models(settle):
    rows = frame(1200)
    monitor = Monitor(trees=6, where="flow > 7.5", settle="5s").fit(rows)
    assert_array_equal(monitor.score(rows, settle=settle).rows.anomaly_score.isna(), rows.flow <= 7.5)


def test_detect_takes_a_context(rows):
    flags = {"trees": 6, "by": "machine", "context": "flow"}
    result = Monitor(**flags).detect(rows)
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    invoke("detect", save(rows, Path("in.csv")), "-o", "out.parquet", "--report", "out.html", *words)
    assert_array_equal(result.rows.anomaly_score, load("out.parquet").anomaly_score)
    assert result.summary.to_dict()["context"] == ["flow"] and len(result.events)


def test_a_bad_input_among_several_is_not_dropped_in_silence(monitor, rows):
    with pytest.warns(DataWarning, match="left out: frame 1: there is no column 'heat'"):
        result = monitor.score(iter([rows[:100].drop(columns="heat"), rows[100:]]))
    assert result.rows.index.equals(rows.index[100:])


def test_a_fitted_monitor_says_what_it_watches(monitor):
    assert "Using 3 columns: flow, pressure, heat.\nLeft out: time (time)" in repr(monitor)


def test_a_series_is_a_frame_of_one_sensor():
    readings = frame(600).set_index("time").flow.rename(None)
    result = Monitor(trees=6).fit(readings).score(readings, state="state.npz", output="out.csv")
    assert result.plot(0).axes[0].get_ylabel() == "0" and result._repr_html_() is None


def test_each_flag_is_a_parameter_of_the_same_name():
    flags = {parameter.name for name in ("fit", "score") for parameter in cli.commands[name].params}
    own = {"inputs", "model", "force", "as_json", "quiet", "fail_on_anomaly"}
    assert flags - own == set(inspect.signature(Monitor).parameters)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rows: Monitor(contxt="heat"), TypeError, "did you mean 'context'"),
        (lambda rows: Monitor().score(rows), InputError, "no model yet"),
        (lambda rows: Monitor().fit(rows[SENSORS].to_numpy()), InputError, "frame, or a path"),
        (lambda rows: Monitor().fit(pl.from_pandas(rows).lazy()), InputError, "collect"),
        (lambda rows: Monitor().fit(dd.from_pandas(rows)), InputError, "compute"),
        (lambda rows: Monitor(by="pump").fit(rows), InputError, "pump"),
        (lambda rows: Monitor().fit(rows, threshold=0.6), InputError, "give it to Monitor or to score"),
        (lambda rows: Monitor(threshold="0.6"), InputError, "takes a number"),
        (lambda rows: Monitor(skip_periods=rows), InputError, "write it to a file"),
        (lambda rows: Monitor().fit(rows[:0]), InputError, "no row"),
    ],
)
def test_mistakes_are_named(rows, call, error, message):
    with pytest.raises(error, match=message):
        call(rows)


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
def test_no_window_of_an_estimators_fit_spans_a_gap_in_time():
    table = frame(3000).set_index("time")[SENSORS]
    table = table[np.arange(3000) % 300 < 200]
    table.index = pd.Timestamp("2025-01-01") + (table.index - table.index[0]) * 600
    model = gpu_iforest.WindowIsolationForest(window=8, random_state=0).fit(table)
    assert_array_equal(
        model.anomaly_score(table), Monitor(window=8).fit(table).score(table).rows.anomaly_score
    )
