"""A trouble waits out the rows that can't show it, and only calm rows make it new."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.tables import reader
from tests.health.test_incidents import DAY, cut, plant
from tests.pipeline.test_context import house
from tests.plant import SENSORS, save

STOPS = {
    "left out": lambda rows, off: rows.assign(flow=rows.flow.mask(off, 0)),
    "no rows": lambda rows, off: rows[~off],
    "blank": lambda rows, off: rows.assign(**{name: rows[name].mask(off) for name in SENSORS}),
}


@pytest.fixture(scope="module")
def pump():
    return Monitor(trees=30, where="flow > 1", limit="heat > 20").fit(plant(40, 0, "2025-01-01"))


@pytest.fixture(scope="module")
def winter():
    return Monitor(trees=30, context="outside").fit(house(1, "2024-02-01", 3))


def anomalies(monitor, rows):
    return monitor.score(rows).incidents.query("kind == 'anomaly'")


def pages(monitor, rows):
    """By sensor and trouble."""
    return anomalies(monitor, rows).groupby(["sensor", "trouble"]).pages.sum().to_dict()


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(("running", "told"), [(24, 2), (100, 1)])
def test_a_broken_limit_and_a_lasting_trouble_wait_out_every_stop(pump, stop, running, told):
    """Six rows before the first stop could be a blip, so the trouble is told once more after that one."""
    rows = plant(6)
    rows.loc[18:, "heat"] += 20
    rows = STOPS[stop](rows, rows.index % DAY >= running)
    assert pages(pump, rows) == {("heat", "high"): told, ("heat", "limit"): 1}


@pytest.mark.parametrize("stop", STOPS)
def test_a_trouble_that_was_over_before_a_stop_is_new_after_it(pump, stop):
    rows = plant(4)
    rows.loc[np.r_[18:90, 3 * DAY : 4 * DAY], "heat"] += 20
    rows = STOPS[stop](rows, rows.index % DAY >= 100)
    assert pages(pump, rows) == {("heat", "high"): 2, ("heat", "limit"): 2}


@pytest.mark.parametrize(("calm", "times"), [(31, 1), (32, 2)])
def test_a_limits_calm_rows_count_on_both_sides_of_a_stop(pump, calm, times):
    rows = plant(2)
    rows.loc[[79, DAY + calm - 20], "heat"] = 21
    assert pages(pump, STOPS["left out"](rows, rows.index % DAY >= 100))["heat", "limit"] == times


@pytest.mark.parametrize("gap", [4, 12, 44])
@pytest.mark.parametrize("drift", [20, -200])
def test_a_faulty_sensors_gaps_neither_page_nor_move_its_blame(pump, gap, drift):
    rows = plant(8)
    rows.loc[40:, "heat"] += drift
    rows.loc[rows.index % DAY >= DAY - gap, "heat"] = np.nan
    found = anomalies(pump, rows).query("trouble != 'limit'")
    assert found[["sensor", "pages"]].to_numpy().tolist() == [["heat", 1]]


def test_a_jump_pages_in_a_faulty_sensor_that_has_gaps(pump):
    rows = plant(4)
    rows.loc[40:, "heat"] += 30
    rows.loc[401, "heat"] += 14
    rows.loc[rows.index % 10 == 0, "heat"] = np.nan
    found = anomalies(pump, rows).set_index("trouble")
    assert (found.pages["high"], found.last_page["high"]) == (2, rows.time[401])


def spring(outside, drift):
    """At 8 degrees, a third of the rows are warmer than any in the `winter`; at 15, nearly all."""
    rows = house(2, "2024-05-01", outside)
    rows.loc[200:, "hall"] += drift
    return rows


@pytest.mark.parametrize("outside", [8, 15])
@pytest.mark.parametrize("drift", [-3, 6])
def test_a_trouble_pages_once_however_often_the_context_leaves_the_reference(winter, outside, drift):
    assert anomalies(winter, spring(outside, drift)).query("sensor == 'hall'").pages.tolist() == [1]


def test_with_the_context_unknown_a_trouble_still_pages_when_it_doubles(winter):
    rows = spring(15, 6)
    rows.loc[3000:, "hall"] += 30
    assert anomalies(winter, rows).set_index("sensor").last_page["hall"] == rows.time[3000]


def test_with_the_context_unknown_each_spike_pages_and_so_does_a_sensor_that_ignores_it(winter):
    rows = spring(15, 0)
    rows.loc[[1000, 1300], "hall"] = 90, 80
    rows.loc[np.r_[2000:2100, 2400:2500], "fridge"] += 6
    assert pages(winter, rows) == {("hall", "high"): 2, ("fridge", "high"): 2}


def test_a_context_with_dropouts_hides_no_jump_in_an_open_incident(winter):
    rows = spring(3, 1.5)
    rows.loc[[1001, 1801, 2601], "hall"] += 2.5
    rows.loc[::10, "outside"] = np.nan
    assert pages(winter, rows) == {("hall", "high"): 4}


def test_a_frozen_sensor_pages_early_for_its_trouble_and_then_as_blindness(pump, tmp_path):
    rows = plant(3)
    rows.loc[DAY - 35 :, "heat"] = 10.0  # Six hours, of 36 rows, end in the second night.
    nights = [pump.score(rows[day * DAY :][:DAY], state=tmp_path / "state.npz") for day in range(3)]
    assert [[each.kind for each in night.findings] for night in nights] == [["anomaly"], ["blind"], ["blind"]]


def frozen():
    rows = house(2, "2024-03-01", 3)
    return rows.assign(hall=rows.hall.mask(rows.index > 200, rows.hall[200]))


def test_a_frozen_sensor_does_not_jump_when_its_context_does(winter):
    assert anomalies(winter, frozen()).pages.sum() <= 3  # It opens, and doubles twice.


@pytest.mark.parametrize("case", ["stops", "context", "frozen"])
def test_waiting_does_not_depend_on_how_rows_are_cut(pump, winter, tmp_path, monkeypatch, case):
    rng, rows = np.random.default_rng(0), plant(12)
    rows["heat"] += 20 * np.repeat(rng.random(len(rows) // 48) < 0.5, 48)
    rows["heat"] = rows.heat.mask(rng.random(len(rows)) < 0.1)
    monitor, rows = {
        "stops": (pump, STOPS["left out"](rows, rows.index % DAY >= 100)),
        "context": (winter, spring(11, 1.5)),
        "frozen": (winter, frozen()),
    }[case]
    whole = monitor.score(rows).incidents
    files = [save(part, tmp_path / f"{at}.parquet") for at, part in enumerate(cut(rows, rng, 20))]
    pd.testing.assert_frame_equal(monitor.score(files).incidents, whole, check_exact=True)
    for part in cut(rows, rng, 40):
        nights = monitor.score(part, state=tmp_path / "state.npz").incidents
    pd.testing.assert_frame_equal(nights, whole, check_exact=True)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 200)
    pd.testing.assert_frame_equal(monitor.score(rows).incidents, whole, check_exact=True)


@pytest.mark.parametrize("after", [0, 5, 10])
def test_a_lesser_trouble_the_other_way_pages_after_a_stop(pump, after):
    rows = plant(8)
    rows.loc[180:279, "pressure"] += 12
    rows.loc[500 + after :, "pressure"] -= 7
    rows = STOPS["left out"](rows, (rows.index >= 300) & (rows.index < 500))
    [incident] = anomalies(pump, rows).query("sensor == 'pressure'").itertuples()
    assert incident.trouble == "low" and incident.last_page >= rows.time[500]


@pytest.mark.parametrize("stop", STOPS)
def test_a_blip_before_a_stop_hides_no_fault_after_it(pump, stop):
    rows = plant(6)
    rows.loc[np.r_[274:280, 505:565], "pressure"] += 9
    rows = STOPS[stop](rows, (rows.index >= 300) & (rows.index < 500))
    assert anomalies(pump, rows).set_index("sensor").last_page["pressure"] >= rows.time[505]
