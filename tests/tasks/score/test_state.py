"""With a state, many runs give what one would."""

import errno
import fcntl
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.detectors import METHODS, Model, Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs import fit_files
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.score.state import file
from tests.plant import SETTINGS, frame, load, save
from tests.tasks.score.nights import Nights, assert_alike, fitted, messages, silent

pytestmark = pytest.mark.filterwarnings("ignore:.*too short")


def metered(rows, seed, machines=None):
    table = frame(rows, seed, machines)
    return table.assign(energy=np.random.default_rng(seed).uniform(1, 2, rows).cumsum().round(3))


@pytest.mark.parametrize(
    ("method", "machines"),
    [*((method, None) for method in METHODS), ("temporal", [7, 8]), ("robust", [7, 8])],
)
def test_five_files_give_the_scores_and_events_of_one(tmp_path, method, machines):
    settings = Settings(method, 12, random_state=0, options={"window": 8} if method == "window" else {})
    reading = {"by": "machine"} if machines else {}
    model = fitted(tmp_path / "model.npz", metered(6000, 0, machines), settings, **reading)
    table = metered(1500, 1, machines)
    table.loc[280:640, ["flow", "heat"]] += 9  # through all of the second file
    table.loc[[897, 903], "pressure"] += 12
    whole, nights, folder = (Nights(tmp_path / name, model) for name in ("whole", "nights", "folder"))
    whole(table, state=None)
    days = [table[start : start + 300] for start in range(0, 1500, 300)]
    for day in days:
        last = nights(day)
    assert not last.open_events and len(whole.written("events"))
    assert_alike(nights, whole)
    folder(days[3], days[0][::-1], days[4], days[2][::-1], days[1])
    assert_alike(folder, whole)


@pytest.mark.parametrize("method", ["robust", "temporal"])
def test_settling_and_context_go_on_into_the_next_run(tmp_path, method):
    settings, reading = Settings(method, 12, random_state=0), ReadOptions(where="flow > 0", settle="40s")
    model, table = fitted(tmp_path / "model.npz", frame(4000), settings, context="heat"), frame(900, 1)
    table.loc[[*range(270, 290), 597], "flow"] = 0
    table.loc[700, "pressure"] = 99
    whole, nights = Nights(tmp_path / "whole", model), Nights(tmp_path / "nights", model)
    whole(table, reading=reading, state=None)
    for start in range(0, 900, 300):
        nights(table[start : start + 300], reading=reading)
    assert nights.written("output").anomaly_score[300:329].isna().all()
    assert_alike(nights, whole)


def test_an_open_event_is_in_the_summary_until_it_closes(tmp_path, model):
    table, nights = frame(600, 1), Nights(tmp_path, model, min_run=5)
    table.loc[280:319, "flow"] += 20
    first = nights(table[:300], report=str(tmp_path / "first.html"))
    (event,) = json.loads(json.dumps(first.to_dict()))["open_events"]
    assert (event["start_time"], event["alerts"]) == (str(table.time[280]), 20)
    assert "flow has read high" in first.pages()[0]
    assert not nights(table[300:], report=str(tmp_path / "second.html")).open_events
    assert nights.written("events").alerts.tolist() == [40]
    assert all(
        str(table.time[280]) in (tmp_path / f"{name}.html").read_text() for name in ("first", "second")
    )


def test_a_hole_between_runs_and_a_silent_machine_are_findings_once(tmp_path, fleet):
    table, nights = frame(4200, 1, [7, 8, 9]), Nights(tmp_path, fleet)
    days = [table[start : start + 600] for start in range(0, 4200, 600)]
    assert not messages(nights(days[0]))
    assert silent(nights(days[2])) == ["7", "8", "9"]
    assert silent(nights(days[3].query("machine != 8"))) == ["8"]
    assert not messages(nights(days[4]))
    assert silent(nights(days[5].query("machine != 8"))) == ["8"]
    late = nights(days[5].query("machine == 8"))
    assert late.to_dict()["rows"] and not messages(late) and not messages(nights(days[6]))


def test_an_export_that_has_stopped_is_a_finding_the_next_night(tmp_path, model, monkeypatch):
    nights, path = Nights(tmp_path, model), save(frame(300, 1), tmp_path / "tonight.csv")
    assert not messages(nights(path)) and not messages(nights(path))
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert messages(nights(path)) == ["there has been no row since 2025-01-01 00:04:59"]


def test_history_before_the_period_is_no_finding_on_a_repeat(tmp_path, model):
    table, nights = frame(600, 1), Nights(tmp_path, model, output=str(tmp_path / "out.csv"))
    paths = save(table[300:], tmp_path / "in" / "a.csv"), save(table[:300], tmp_path / "in" / "b.csv")
    for _ in range(2):
        assert not messages(nights(*paths, reading=ReadOptions(since=str(table.time[300]))))
        assert len(load(tmp_path / "out.csv")) == 300


def test_a_second_run_at_once_is_refused(tmp_path, model):
    nights = Nights(tmp_path, model)
    with file.locked(str(nights.state)), pytest.raises(InputError, match="another run is using"):
        nights(frame(100, 1))
    assert not list(tmp_path.glob("output*")) and nights(frame(100, 1)).to_dict()["rows"] == 100


def test_a_new_model_keeps_what_still_applies(tmp_path):
    healthy, table = metered(9000, 0, [7, 8, 9]), metered(1200, 1, [7, 8, 9])
    settings = Settings("temporal", 12, random_state=0)
    old = fitted(tmp_path / "old.npz", healthy.query("machine != 9"), settings, by="machine")
    columns = ["time", "machine", "energy", "heat", "flow"]
    new = fitted(tmp_path / "new.npz", healthy.query("machine != 7")[columns], settings, by="machine")
    table.loc[table.index[550:650][table.machine[550:650] == 8], "flow"] += 30
    nights, whole = Nights(tmp_path / "nights", old, min_run=10), Nights(tmp_path / "whole", new)
    nights(table[:600])
    nights.model = new
    nights(table[500:].query("machine == 8"))
    whole(table.query("machine == 8"))
    later = load(tmp_path / "nights" / "output002.csv").anomaly_score.tolist()
    assert later == whole.written("output").anomaly_score.tolist()[-(table.machine[600:] == 8).sum() :]
    (start,) = nights.written("events").start_time
    assert start < str(table.time[600])


def test_a_file_that_is_no_state_is_left_alone(tmp_path, model):
    nights = Nights(tmp_path, model)
    nights(frame(100, 1))
    good, other = nights.state.read_bytes(), Path(save(frame(9), tmp_path / "other.csv"))
    for content in (b"", good[:-40], good[:90] + b"??" + good[92:], model.read_bytes(), other.read_bytes()):
        nights.state.write_bytes(content)
        with pytest.raises(InputError, match="is damaged, or is no state"):
            nights(frame(100, 1))
        assert nights.state.read_bytes() == content
    file.write(str(nights.state), {"version": file.VERSION + 1}, {})
    with pytest.raises(InputError, match="newer release"):
        nights(frame(100, 1))
    with pytest.raises(InputError, match="would replace"):
        nights(frame(100, 1), state=str(tmp_path / "same.csv"), output=str(tmp_path / "same.csv"))


@pytest.mark.parametrize("stamps", [["2099-01-01"], ["2099-01-01", "2099-01-01 00:00:01"], ["1970-01-01"]])
def test_a_wrong_clock_moves_nothing(tmp_path, fleet, stamps):
    table, nights = frame(1200, 1, [7, 8, 9]), Nights(tmp_path, fleet)
    table.loc[table.index[:600][table.machine[:600] == 8][-len(stamps) :], "time"] = list(
        map(pd.Timestamp, stamps)
    )
    for night in (nights(table[:600]), nights(table[600:])):
        assert night.to_dict()["scored_rows"] == 600 and not night.findings


def test_a_wrong_clock_in_the_reference_sets_no_window_and_no_pace(tmp_path, monkeypatch):
    healthy = frame(4000)
    healthy.loc[[5, 3000], "time"] = pd.Timestamp("1970-01-01"), pd.Timestamp("2099-01-01")
    model = fitted(tmp_path / "model.npz", healthy, last="30min")
    assert 1800 <= Model.load(model).detector.limits.rows <= 1802
    nights = Nights(tmp_path / "nights", fitted(model, healthy))
    assert not messages(nights(frame(300, 1))) and silent(nights(frame(900, 1)[600:])) == [None]


def test_a_day_dated_in_the_future_sets_no_window(tmp_path):
    healthy = frame(4000)
    healthy.loc[1000:1199, "time"] += pd.Timedelta(days=36500)
    assert Model.load(fitted(tmp_path / "model.npz", healthy, last="30min")).detector.limits.rows == 2000


@pytest.mark.parametrize("last", [None, "1d"])
@pytest.mark.parametrize("cut", [12, 30, 40])
def test_a_fit_passes_over_a_line_that_is_being_written(tmp_path, cut, last):
    (log := tmp_path / "log.csv").write_text(frame(2000).to_csv(index=False)[:-cut])
    with pytest.warns(DataWarning, match="the last line of .*log.csv is cut short"):
        assert fit_files([log], tmp_path / "model.npz", SETTINGS, ReadOptions(last=last)).rows == 1999


def test_a_stopped_export_is_heard_beside_a_file_that_goes_bad_partway(
    tmp_path, model, monkeypatch, any_batches
):
    nights = Nights(tmp_path, model)
    nights(save(frame(300, 1), tmp_path / "in" / "0.csv"))
    (tmp_path / "in" / "1.csv").write_text(frame(50_000, 2).to_csv(index=False) + "1,2,3,4,5,6\n")
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    summary = nights(tmp_path / "in")
    assert len(summary.with_status("failed")) == 1 and silent(summary) == [None]


def test_a_file_system_without_locks_is_not_another_run(tmp_path, model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(DataWarning, match="can't be locked"):
        assert Nights(tmp_path, model)(frame(100, 1)).to_dict()["rows"] == 100


def test_a_tag_that_is_logged_on_change_holds_across_nights_and_an_absent_one_is_missing(tmp_path):
    def long(rows, seed):
        table = frame(rows, seed).assign(valve=np.arange(rows) // 700 % 2 + 1.0)
        table["valve"] = table.valve.where(table.valve.diff() != 0)
        return table.melt("time", var_name="tag").dropna().sort_values("time", kind="stable")

    model, rows = fitted(tmp_path / "model.npz", long(6000, 0), pivot="tag,value", every="1s"), long(900, 1)
    whole, nights = Nights(tmp_path / "whole", model), Nights(tmp_path / "nights", model)
    whole(rows, state=None)
    for _, night in rows.groupby(rows.time.dt.floor("5min")):
        assert not nights(night).findings
    pd.testing.assert_frame_equal(nights.written("output"), whole.written("output"))
    (finding,) = whole(rows[rows.tag != "heat"], state=None).findings
    assert finding.message.startswith("heat has been missing")


@pytest.mark.parametrize("method", ["temporal", "robust"])
def test_a_state_of_format_1_carries_on(tmp_path, method):
    """Never regenerate these files. The state had the first 200 rows, which end in an event and a stop."""
    saved, reading = Path(__file__).with_name("saved") / "v1", ReadOptions(where="heat > 0", settle="9s")
    rows, model = load(saved / "rows.csv"), saved / f"{method}.npz"
    whole, nights = Nights(tmp_path / "whole", model), Nights(tmp_path / "nights", model)
    shutil.copy(saved / f"{method}-state.npz", nights.state)
    whole(rows, reading=reading)
    assert nights(rows, reading=reading).to_dict()["seen_rows"] == 200
    pd.testing.assert_frame_equal(
        nights.written("output"), whole.written("output")[200:].reset_index(drop=True)
    )
    columns = ["group", "start_time", "end_time", "alerts", "peak_time", "span_sensor_1"]
    longest = [
        each.written("events").nlargest(1, "alerts")[columns].to_numpy().tolist() for each in (nights, whole)
    ]
    assert longest[0] == longest[1] and longest[0][0][1] < rows.time[200] < longest[0][0][2]


def test_a_state_of_format_2_carries_on(tmp_path):
    """Never regenerate these files. The state had the first 340 rows, which end in faults and silences."""
    saved, place = Path(__file__).with_name("saved") / "v2", tmp_path / "incidents.csv"
    rows, found = load(saved / "rows.csv"), []
    whole, nights = (Nights(tmp_path / name, saved / "model.npz") for name in ("whole", "nights"))
    shutil.copy(saved / "state.npz", nights.state)
    for run, seen_rows in ((whole, 0), (nights, 340)):
        assert run(rows, incidents=str(place)).to_dict()["seen_rows"] == seen_rows
        events = run.written("events").query("end_time >= @rows.time[340]")
        found.append([run.written("output")[340 - seen_rows :], events, load(place)])
    for one, other in zip(*found, strict=True):
        pd.testing.assert_frame_equal(one.reset_index(drop=True), other.reset_index(drop=True))
    assert {"limit", "high", "missing", "frozen", "no rows"} <= set(load(place).trouble)
    assert events.start_time.min() < rows.time[340]
