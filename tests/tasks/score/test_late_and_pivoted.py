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
