"""With a state, each row is scored once and each score is kept, however the files come."""

import os
import time

import pandas as pd
import pytest

from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.score.state import file, seen
from tests.plant import SENSORS, frame, load, save
from tests.tasks.score.nights import Nights, assert_alike, fitted, messages

pytestmark = pytest.mark.filterwarnings("ignore:.*too short")


def test_rows_already_seen_raise_nothing_twice(tmp_path, fleet, any_batches):
    table, nights, whole = frame(1200, 1, [7, 8, 9]), Nights(tmp_path, fleet), Nights(tmp_path / "one", fleet)
    table.loc[300, "flow"] = 1e4
    assert messages(nights(table[:600]))
    again, overlapping = nights(table[:600]), nights(table[200:])
    assert not messages(again) and not messages(overlapping)
    assert (again.to_dict()["rows"], overlapping.to_dict()["seen_rows"], overlapping.to_dict()["rows"]) == (
        0,
        400,
        600,
    )
    whole(table)
    assert_alike(nights, whole)


@pytest.mark.parametrize("timed", [True, False])
def test_a_folder_that_grows_is_read_once_and_keeps_its_outputs(tmp_path, model, timed):
    table = frame(900, 1) if timed else frame(900, 1).drop(columns="time")
    table.loc[100, "flow"] = 1e4
    nights = Nights(tmp_path, model, output=f"{tmp_path}/out/", events=str(tmp_path / "events.csv"))
    for day in range(3):
        save(table[300 * day :][:300], tmp_path / "in" / f"{day}.csv")
        summary = nights(tmp_path / "in")
        assert (summary.to_dict()["rows"], summary.to_dict()["seen_files"], bool(messages(summary))) == (
            300,
            day,
            day == 0,
        )
    if timed:
        os.utime(tmp_path / "in" / "0.csv")
    events = (tmp_path / "events.csv").stat().st_mtime_ns
    assert not messages(nights(tmp_path / "in"))
    assert [len(load(path)) for path in (tmp_path / "out").glob("*.csv")] == [300] * 3
    assert (tmp_path / "events.csv").stat().st_mtime_ns == events


def test_rows_of_a_time_already_seen_are_new_unless_they_are_the_very_same(tmp_path, model):
    nights, first = Nights(tmp_path, model), frame(600, 1)
    again = frame(600, 2)[300:]  # as in the hour that repeats in autumn
    again.loc[400, "flow"] = 1e4
    nights(first[::2])
    assert nights(first).to_dict()["rows"] == 300
    repeated = nights(pd.concat([first, again]))
    assert repeated.to_dict()["rows"] == 300 and repeated.new_findings[0].sensor == "flow"


@pytest.mark.parametrize("remembered", [100, seen.MOST_ROWS])
def test_a_clock_that_restarts_again_and_again_loses_no_row(tmp_path, model, monkeypatch, remembered):
    monkeypatch.setattr(seen, "MOST_ROWS", remembered)
    table, nights = frame(900, 1), Nights(tmp_path, model)
    for start in range(0, 900, 300):
        table.loc[start + 50 : start + 52, "time"] = pd.date_range("2000-01-01", periods=3, freq="s")
        assert nights(table[start : start + 300]).to_dict()["scored_rows"] == 300


@pytest.mark.parametrize("clock", ["dates", "seconds", "none"])
def test_a_file_that_outgrows_the_state_is_scored_once(tmp_path, monkeypatch, any_batches, clock):
    def clocked(table):
        times = {"dates": table.time, "seconds": table.index}
        return table.assign(time=times[clock]) if clock in times else table.drop(columns="time")

    monkeypatch.setattr(seen, "MOST_ROWS", 100)
    nights, table = Nights(tmp_path, fitted(tmp_path / "model.npz", clocked(frame(2000)))), frame(900, 1)
    for end in (300, 600, 900):
        assert nights(save(clocked(table[:end]), tmp_path / "log.csv")).to_dict()["rows"] == 300
    assert len(file.read(str(nights.state))[1]["seen"]["rows"]) == 100


def test_a_mute_hides_no_row_of_a_file_without_dates(tmp_path, model):
    nights = Nights(tmp_path, model)
    for seed, mute in enumerate([(), ("flow",), ("flow",)]):
        path = save(frame(100, seed).drop(columns="time"), tmp_path / "tonight.csv")
        assert nights(path, reading=ReadOptions(mute=mute)).to_dict()["rows"] == 100


def test_a_row_without_a_time_is_known_wherever_it_stands(tmp_path, model):
    table, nights = frame(600, 1), Nights(tmp_path, model)
    table.loc[250, "time"] = pd.NaT
    assert [nights(rows).to_dict()["rows"] for rows in (table[:300], table[200:])] == [300, 300]


def test_an_export_that_never_ends_its_last_line_loses_no_row(tmp_path, model):
    table, nights, path = frame(300, 1), Nights(tmp_path, model), tmp_path / "tonight.csv"
    for night in range(3):
        path.write_text(table[100 * night :][:100].to_csv(index=False, float_format="%.4e").rstrip())
        assert nights(path).to_dict()["rows"] == 100


def test_a_last_line_that_lacks_only_needless_digits_is_scored_once(tmp_path, model):
    nights, path, table = Nights(tmp_path, model), tmp_path / "log.csv", frame(100, 1)[["time", *SENSORS]]
    text = table[:90].to_csv(index=False, float_format="%.12f")
    text += table[90:].to_csv(index=False, header=False, float_format="%.15f")
    counts = []
    for written in (text[:-3], None, text):
        if written:
            path.write_text(written)
        counts.append(nights(path).to_dict()["rows"])
    assert counts == [99, 1, 0]


@pytest.mark.parametrize("clock", ["seconds", "minutes", "none"])
@pytest.mark.parametrize("cut", [0, 2])
def test_a_last_line_that_looked_whole_is_scored_once_and_hides_no_other(tmp_path, model, clock, cut):
    nights, path, table = Nights(tmp_path, model), tmp_path / "log.csv", frame(200, 1)
    table = table.assign(time=table.time.dt.floor("min")) if clock == "minutes" else table
    table = table.drop(columns=["time"] * (clock == "none"))
    lines = table.to_csv(index=False, float_format="%.4e").splitlines()
    lines[100] = lines[100].rpartition(",")[0] + ",0000010.1234"
    counts, first = [], "\n".join(lines[:101])
    for text in (first[: len(first) - cut], "\n".join([*lines[:151], ""]), "\n".join([*lines, ""])):
        path.write_text(text)
        counts.append(nights(path).to_dict()["rows"])
    assert counts == [100, 50, 50]


def test_a_last_line_waits_for_a_day_however_often_the_job_runs(tmp_path, model, monkeypatch):
    nights, path = Nights(tmp_path, model), tmp_path / "log.csv"
    path.write_text(frame(100, 1)[["time", *SENSORS]].to_csv(index=False, float_format="%.6f")[:-5])
    assert [nights(path).to_dict()["rows"] for _ in range(2)] == [99, 0]
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert [nights(path).to_dict()["rows"] for _ in range(2)] == [1, 0]


def test_inputs_whose_outputs_would_share_a_name_are_all_kept(tmp_path, model):
    table, nights = frame(600, 1), Nights(tmp_path, model, output=f"{tmp_path}/out/")
    for night, names in enumerate(
        [["log.csv"], ["log.csv", "log.2.csv"], ["LOG.csv", "log.csv", "log.2.csv"]]
    ):
        for at, name in enumerate(names, night * (night + 1) // 2):
            save(table[100 * at :][:100], tmp_path / "in" / name)
        nights(tmp_path / "in")
    assert [len(load(path)) for path in (tmp_path / "out").iterdir()] == [100] * 6


def test_a_bad_input_hides_no_page_and_is_scored_once_it_is_mended(tmp_path, model):
    table, nights = frame(900, 1), Nights(tmp_path, model, output=f"{tmp_path}/out/")
    table.loc[[400, 700], ["flow", "heat"]] = [[1e4, 10], [10, 1e4]]
    for day in range(3):
        save(table[300 * day :][:300].drop(columns=["heat"] * (day == 1)), tmp_path / "in" / f"{day}.csv")
    first = nights(tmp_path / "in")
    assert len(first.with_status("failed")) == 1 and first.new_findings[0].sensor == "heat"
    save(table[300:600], tmp_path / "in" / "1.csv")
    assert [finding.sensor for finding in nights(tmp_path / "in").new_findings] == ["flow"]
    assert [len(load(path)) for path in (tmp_path / "out").glob("*.csv")] == [300] * 3
