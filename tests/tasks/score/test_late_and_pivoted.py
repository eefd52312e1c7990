"""Late files, and files in long layout, leave the other rows the scores of one long file."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.detectors import Settings
from tests.plant import frame
from tests.tasks.score.nights import Nights, fitted

pytestmark = pytest.mark.filterwarnings("ignore:.*too short", "ignore:.*--every keeps")
TEMPORAL = Settings("temporal", 12, random_state=0)


def pumps(rows, seed):
    """Two of them, each with a meter and a row a second."""
    energy = np.random.default_rng(seed).uniform(1, 2, rows).cumsum().round(3)
    both = (frame(rows, 2 * seed + pump).assign(pump="AB"[pump], energy=energy) for pump in (0, 1))
    return pd.concat(both).sort_values("time", kind="stable", ignore_index=True)


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("plant") / "model.npz", pumps(3000, 0), TEMPORAL, by="pump")


def days_of(table):
    return [table[start : start + 400] for start in range(0, len(table), 400)]


def scores(nights, rows):
    """Those that were written for some rows."""
    return (
        rows.astype({"time": str}).merge(nights.written("output"), on=["time", "pump"]).anomaly_score.tolist()
    )


@pytest.mark.parametrize("runs", ["03 4 1 2 5", "03 4 12 5", "03 4 125", "03 4 1 25"])
def test_late_files_have_a_past_of_their_own(tmp_path, plant, any_batches, runs):
    table, nights, whole = pumps(1200, 1), Nights(tmp_path, plant), Nights(tmp_path / "whole", plant)
    days = days_of(table)
    whole(table, state=None)
    for run in runs.split():
        nights(*(days[int(day)] for day in run))
    assert len(nights.written("output")) == len(table)
    for day in (2, 5):
        assert scores(nights, days[day]) == scores(whole, days[day])


@pytest.mark.parametrize("order", ["time", "pump"])
def test_an_export_that_fills_a_hole_goes_on_from_the_night_before(plant, tmp_path, order):
    table, monitor, state = pumps(600, 1), Monitor.load(plant), tmp_path / "state.npz"
    hole = table.index[100:140]
    monitor.score(table[:800].drop(hole), state=state)
    export = table.sort_values(order, kind="stable")
    rows = monitor.score(export, state=state).rows
    assert rows.index.tolist() == [row for row in export.index if row in hole or row >= 800]
    expected = monitor.score(table).rows.anomaly_score[800:]
    pd.testing.assert_series_equal(
        rows.anomaly_score.sort_index().loc[800:], expected, check_index_type=False
    )


def test_one_machines_rows_may_be_late_beside_anothers_that_are_not(tmp_path, plant):
    table, nights, whole = pumps(800, 1), Nights(tmp_path, plant), Nights(tmp_path / "whole", plant)
    days = days_of(table)
    whole(table, state=None)
    for night in (days[0], days[2].query("pump == 'A'"), days[1], days[2].query("pump == 'B'"), days[3]):
        nights(night)
    assert scores(nights, days[3]) == scores(whole, days[3])


def test_no_event_joins_late_rows_to_the_others(tmp_path, plant):
    table, nights = pumps(1000, 1), Nights(tmp_path, plant, min_run=3)
    for start in (380, 400, 780, 1580, 1600):
        table.loc[start : start + 19, "flow"] += 30
    days = days_of(table)
    for day in (0, 2, 3, 1, 4):
        nights(days[day])
    events = nights.written("events")
    lengths = pd.to_datetime(events.end_time) - pd.to_datetime(events.start_time)
    assert lengths.between(pd.Timedelta(0), pd.Timedelta("200s")).all()


def long(rows, seed, sparse=False):
    """With a meter. If `sparse`, half the other readings are left out, and a valve is logged on change."""
    table = pumps(rows, seed).melt(["time", "pump"], var_name="tag")
    if sparse:
        heard = (np.random.default_rng(seed).random(len(table)) < 0.5) | (table.tag == "energy")
        valve = table.query("tag == 'flow'").groupby("pump").nth(slice(None, None, 700))
        table = pd.concat(
            [table[heard], valve.assign(tag="valve", value=np.arange(len(valve)) // 2 % 3 + 0.5)]
        )
    return table.sort_values("time", kind="stable", ignore_index=True)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "model.npz"
    return fitted(path, long(6000, 0, True), TEMPORAL, pivot="tag,value", by="pump", every="5s")


def test_overlapping_exports_of_tags_that_are_held_give_each_row_once(tmp_path, sparse, any_batches):
    table, nights, whole = long(1200, 1, True), Nights(tmp_path, sparse), Nights(tmp_path / "whole", sparse)
    whole(table, state=None)
    day = (table.time - table.time[0]) // pd.Timedelta("300s")
    for night in range(4):
        nights(table[day.between(night - 1, night)])
    assert nights(table).to_dict()["rows"] == 0
    pd.testing.assert_frame_equal(nights.written("output"), whole.written("output"))


def test_readings_that_come_after_their_intervals_were_filled_are_scored(tmp_path, sparse):
    table, nights = long(600, 1, True), Nights(tmp_path, sparse)
    delayed = (table.pump == "B") & (table.time >= "2025-01-01 00:08")
    table.loc[delayed & (table.tag == "heat"), "value"] += 50
    nights(table[~delayed])
    summary = nights(table)
    assert summary.to_dict()["rows"] == 24 and ("B", "heat") in [
        (f.group, f.sensor) for f in summary.findings
    ]
