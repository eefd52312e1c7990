"""When incidents open, page and close, however the rows are cut."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.errors import InputError
from gpu_iforest.tables import reader
from tests.plant import SENSORS, frame, save

DAY, STEP, WEEK = 144, pd.Timedelta("10min"), pd.Timedelta("7D")


def plant(days, seed=1, start="2025-03-01", machines=None):
    rows = frame(days * DAY, seed).assign(time=pd.date_range(start, periods=days * DAY, freq=STEP))
    if machines:
        each = [plant(days, seed + 50 * at, start).assign(pump=name) for at, name in enumerate(machines, 1)]
        return pd.concat(each).sort_values("time", kind="stable", ignore_index=True)
    return rows


@pytest.fixture(scope="module")
def monitor():
    return Monitor(trees=30).fit(plant(40, 0, "2025-01-01"))


def nights_paged(monitor, rows, state, **flags):
    """By sensor."""
    paged = {}
    for night in range(len(rows) // DAY):
        for finding in monitor.score(rows[night * DAY :][:DAY], state=state, **flags).findings:
            for sensor in finding.sensors:
                paged.setdefault(sensor, []).append(night)
    return paged


def test_a_drift_is_told_once_and_hides_no_other_fault(monitor, tmp_path):
    rows = plant(12)
    rows.loc[DAY:, "heat"] += 6
    rows.loc[5 * DAY + 20 : 5 * DAY + 24, "flow"] -= 9
    rows.loc[8 * DAY + 30 :, "pressure"] += 4
    assert nights_paged(monitor, rows, tmp_path / "state.npz") == {"heat": [1], "flow": [5], "pressure": [8]}
    result = monitor.score(plant(1, 2, "2025-03-13"), state=tmp_path / "state.npz")
    assert not result.findings and "Still open: heat" in str(result)
    assert dict(result.incidents[["sensor", "status"]].to_numpy()) == {
        "heat": "open",
        "flow": "closed",
        "pressure": "open",
    }


def test_slow_wear_is_told_each_time_it_doubles(monitor):
    rows = plant(60)
    rows["heat"] += np.linspace(0, 70, len(rows))
    (incident,) = monitor.score(rows).incidents.itertuples()
    assert 4 <= incident.pages <= 6 and incident.severity > 60 and incident.status == "open"


def test_a_new_jump_pages_in_an_open_incident(monitor, tmp_path):
    rows = plant(6)
    rows.loc[DAY:, "heat"] += 30
    rows.loc[4 * DAY + 50 : 4 * DAY + 52, "heat"] += 12
    assert nights_paged(monitor, rows, tmp_path / "state.npz") == {"heat": [1, 4]}


def test_a_reminder_repeats_an_open_incident(monitor, tmp_path):
    rows = plant(7)
    rows.loc[DAY + 5 :, "heat"] += 12
    assert nights_paged(monitor, rows, tmp_path / "state.npz", remind="2d") == {"heat": [1, 3, 5]}


@pytest.mark.parametrize("given", ["fit", "score"])
def test_a_limit_opens_an_incident_whatever_the_forest_thinks(given, tmp_path):
    flags, rows = (
        {given: {"limit": "heat > 11.5"}},
        plant(2).assign(heat=lambda rows: rows.heat.clip(upper=11)),
    )
    Monitor(trees=10).fit(plant(10, 0), **flags.get("fit", {})).save(tmp_path / "model.npz")
    rows.loc[100, "heat"] = 11.6
    result = Monitor.load(tmp_path / "model.npz").score(rows, **flags.get("score", {}))
    assert not result.rows.is_anomaly[100]
    (finding,) = result.findings
    assert finding.message == 'heat passed its limit "heat > 11.5" at 2025-03-01 16:40, at 11.6'


def plain_incidents(rows):
    """Row by row, for a plant whose only troubles are gross spikes, dead spells and holes."""
    found, dead = [], {}

    def add(sensor, trouble, start):
        found.append({"sensor": sensor, "trouble": trouble, "start": start, "pages": 0})
        return found[-1]

    def dates(first, last):
        return (last.normalize() - first.normalize()).days + 1

    spikes = {}
    for before, row in pairwise(rows.itertuples()):
        if row.time - before.time > 36 * STEP:
            add("", "no rows", before.time)["pages"] = dates(before.time + 36 * STEP, row.time - STEP / 9)
        for sensor in SENSORS:
            value = getattr(row, sensor)
            if abs(value - 10) > 25:
                incident, last = spikes.get(sensor, (None, None))
                if incident is None or row.time - last > WEEK:
                    incident = add(sensor, "high", row.time)
                incident["pages"] += 1
                spikes[sensor] = incident, row.time
            if np.isnan(value):
                dead.setdefault(sensor, []).append(row.time)
            elif len(times := dead.pop(sensor, [])) > 36:
                add(sensor, "missing", times[0])["pages"] = dates(times[36], times[-1])
    return sorted(tuple(each.values()) for each in found)


def troubled(seed):
    rng, rows = np.random.default_rng(seed), plant(30, seed)
    for start in rng.choice(np.arange(100, len(rows) - 300, 300), 9, replace=False):
        sensor, length = rng.choice(SENSORS), rng.integers(10, 200)
        match rng.integers(3):
            case 0:
                rows.loc[start, sensor] = 60
            case 1:
                rows.loc[start : start + length, sensor] = np.nan
            case 2:
                rows = rows.drop(range(start, start + length))
    return rows


def cut(rows, rng, pieces):
    edges = [0, *np.sort(rng.choice(np.arange(1, len(rows)), pieces, replace=False)), len(rows)]
    return [rows[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize("seed", range(4))
def test_incidents_are_those_of_a_plain_implementation(monitor, tmp_path, seed):
    rows = troubled(seed)
    for part in cut(rows, np.random.default_rng(seed), 4 * seed):
        incidents = monitor.score(part, state=tmp_path / "state.npz").incidents
    found = incidents.fillna({"sensor": ""})[["sensor", "trouble", "start", "pages"]]
    assert sorted(found.itertuples(index=False, name=None)) == plain_incidents(rows)


def worn(rng, machines):
    rows = plant(14, int(rng.integers(99)), machines=machines)
    for fault in rng.permutation(9):
        start, length = rng.integers(len(rows) - 50), rng.integers(1, 600)
        at, sensor = rows.index[start : start + length], rng.choice(SENSORS)
        at = at[rows.pump[at] == rng.choice(machines)] if machines else at
        old, size = rows.loc[at, sensor], rng.choice([-1, 1]) * rng.uniform(2, 15)
        changes = [old + size, old + np.linspace(0, 3 * size, len(at)), 10 + (old - 10) * size, np.nan, 10.0]
        rows = (
            rows.drop(at)
            if fault == 8
            else rows.assign(**{sensor: rows[sensor].mask(rows.index.isin(at), changes[fault % 5])})
        )
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_incidents_do_not_depend_on_how_rows_are_cut(tmp_path, monkeypatch, seed):
    rng, machines = np.random.default_rng(seed), ["A", "B"] if seed % 2 else None
    flags = {"method": "robust" if seed % 3 == 2 else "auto", "by": machines and "pump", "limit": "flow > 19"}
    monitor = Monitor(trees=12, remind="3d", **flags).fit(plant(12, 0, "2025-01-01", machines))
    rows = worn(rng, machines)
    whole = monitor.score(rows).incidents
    assert len(whole) > 3
    files = [save(part, tmp_path / f"{at}.parquet") for at, part in enumerate(cut(rows, rng, 9))]
    pd.testing.assert_frame_equal(monitor.score(files[::-1]).incidents, whole, check_exact=True)
    for part in cut(rows, rng, 9):
        nights = monitor.score(part, state=tmp_path / "state.npz").incidents
    pd.testing.assert_frame_equal(nights, whole, check_exact=True)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 200)
    monkeypatch.setattr("gpu_iforest.pipeline.readings.FLEET_ROWS_EACH", 1)
    pd.testing.assert_frame_equal(monitor.score(rows).incidents, whole, check_exact=True)


def test_a_new_fit_that_learns_a_fault_pages_once_and_the_incidents_keep_it_out(tmp_path):
    rows, state, incidents = plant(34), tmp_path / "state.npz", tmp_path / "incidents.csv"
    rows.loc[25 * DAY :, "heat"] += 9
    past, days = rows[: 30 * DAY], [rows[day * DAY :][:DAY] for day in range(30, 34)]
    assert (
        Monitor(trees=20)
        .fit(rows[: 20 * DAY])
        .score(past[20 * DAY :], state=state, incidents=incidents)
        .findings
    )
    careful = Monitor(trees=20).fit(past, skip_periods=incidents).score(days[0], state=state)
    assert not careful.findings and careful.incidents.status.tolist() == ["open"]
    assert careful.rows.is_anomaly.all()
    careless = Monitor(trees=20).fit(past)
    (finding,), later = (careless.score(day, state=state).findings for day in days[1:3])
    assert finding.sensor == "heat" and "learnt that as normal" in finding.message and not later


def test_a_silence_ends_at_the_time_of_its_last_row(monitor):
    rows = plant(2)
    rows.loc[20:100, "heat"] = np.nan
    assert monitor.score(rows).incidents.end.tolist() == [rows.time[100]]


def test_a_misspelt_limit_is_told_the_sensors(monitor):
    with pytest.raises(InputError, match=r"'haet'.*heat"):
        monitor.score(plant(1), limit="haet > 3")


@pytest.mark.parametrize(("row", "days"), [(100, -3), (286, 3), (287, 1), (287, -3)])
def test_one_row_that_is_days_out_pages_no_machine(tmp_path, row, days):
    fleet = Monitor(trees=8, by="pump").fit(plant(10, 0, "2025-01-01", ["A", "B"]))
    rows = plant(3, machines=["A", "B"])
    rows.loc[row, "time"] += pd.Timedelta(days=days)
    for night in range(3):
        assert not fleet.score(rows[night * 2 * DAY :][: 2 * DAY], state=tmp_path / "state.npz").findings


def test_one_row_that_is_days_ahead_hides_no_later_hole(monitor, tmp_path):
    rows = plant(2)
    rows.loc[DAY - 1, "time"] += pd.Timedelta(days=3)
    monitor.score(rows[:DAY], state=tmp_path / "state.npz")
    (finding,) = monitor.score(rows[DAY:].drop(range(150, 210)), state=tmp_path / "state.npz").findings
    assert "no row for 10.2 hours" in finding.message


def test_a_sensor_that_turns_is_told_both_ways_with_their_own_times(monitor):
    rows = plant(3)
    rows.loc[100:130, "heat"] -= 10
    rows.loc[131:, "heat"] += 14
    (finding,) = monitor.score(rows).findings
    assert "heat has read high since 2025-03-01 21:50" in finding.message
    assert "heat read low from 2025-03-01 16:40 to 2025-03-01 21:40" in finding.message


def test_a_spike_is_new_after_hours_however_few_rows_they_had(monitor):
    rows = plant(2)[::3].copy()
    rows.loc[[150, 228], "heat"] = 900, 800
    assert monitor.score(rows).incidents.query("sensor == 'heat'").pages.tolist() == [2]


def test_a_reference_whose_rows_seldom_have_a_time_fits(tmp_path):
    rows = plant(14)
    rows["time"] = rows.time.where(rows.index % 24 == 0)
    result = Monitor(trees=8).fit(path := save(rows, tmp_path / "sparse.csv")).score(path)
    assert result.summary.to_dict()["scored_rows"] == len(rows)


@pytest.mark.parametrize("hours", [8, 24, 32])
def test_a_spike_is_new_while_the_charts_still_hold_the_last(hours):
    rows = frame(1500).assign(time=pd.date_range("2025-01-01", periods=1500, freq="h"))
    monitor = Monitor(trees=20).fit(rows[:1300])
    rows.loc[[1400, 1400 + hours], "heat"] = 900, 800
    assert monitor.score(rows[1300:]).incidents.pages.tolist() == [2]


@pytest.mark.parametrize(("rows_hit", "reading"), [((4 * DAY, 4 * DAY), 9999), ((10, 80), -90)])
def test_a_glitch_that_is_over_hides_no_later_wear(monitor, tmp_path, rows_hit, reading):
    rows = plant(24)
    rows.loc[2 * DAY :, "heat"] += np.linspace(0, 66, 22 * DAY)
    rows.loc[slice(*rows_hit), "heat"] = reading + rows.flow / 9
    paged = nights_paged(monitor, rows, tmp_path / "state.npz")["heat"]
    later = [night for night in paged if night > 4]
    assert len(later) >= 2 and later[0] <= 10  # From night 4 to night 10, the wear triples.


def test_a_trouble_that_comes_back_is_told_from_its_return(monitor, tmp_path):
    rows = plant(5)
    rows.loc[20, "heat"] += 20
    rows.loc[4 * DAY + 20 :, "heat"] += 6
    monitor.score(rows[: 4 * DAY], state=tmp_path / "state.npz")
    (finding,) = monitor.score(rows[4 * DAY :], state=tmp_path / "state.npz").findings
    assert "has read high since 2025-03-05 03:" in finding.message


def test_a_short_trouble_is_soon_told_as_over(monitor):
    rows = plant(1)
    rows.loc[120:122, "heat"] += 20
    assert (
        "heat read high from 2025-03-01 20:00 to 2025-03-01 20:20" in monitor.score(rows).findings[0].message
    )


@pytest.mark.parametrize("given", ["fit", "score"])
def test_a_malformed_limit_is_called_one(monitor, given):
    with pytest.raises(InputError, match="--limit takes"):
        getattr(Monitor() if given == "fit" else monitor, given)(plant(1), limit="heat >> 3")


@pytest.mark.parametrize("seed", range(3))
def test_a_drift_hides_no_step_in_a_related_sensor_that_goes_the_same_way(seed):
    rows = plant(46, seed)
    load = np.random.default_rng(9 + seed).normal(size=len(rows))
    rows[SENSORS] = rows[SENSORS] * [0.1, 0.1, 0.5] + load[:, None]
    monitor = Monitor(trees=30).fit(rows[: 40 * DAY])
    rows.loc[41 * DAY :, "flow"] += 2.5
    rows.loc[(began := 44 * DAY + 20) :, "pressure"] += 2.5
    found = monitor.score(rows[40 * DAY :]).incidents.set_index("sensor")
    assert (found.trouble["pressure"], found.first_page["pressure"]) == ("high", rows.time[began])


def test_a_step_is_dated_from_its_first_row_even_if_it_takes_two_to_be_sure():
    def seasonal(rows):
        return rows.assign(**{name: rows[name] + 15 * np.sin(rows.index / 200) for name in SENSORS})

    rows = seasonal(plant(5))
    rows.loc[601:602, "heat"] -= 6.25
    incidents = Monitor(trees=30).fit(seasonal(plant(40, 0, "2025-01-01"))).score(rows).incidents
    assert [*incidents.start, *incidents.first_page] == [rows.time[601], rows.time[602]]


def test_a_new_fit_on_rows_without_a_clock_is_known_to_have_learnt_a_fault_by_its_range(tmp_path):
    rows, state = plant(32).drop(columns="time"), tmp_path / "state.npz"
    rows.loc[25 * DAY :, "heat"] += 9
    Monitor(trees=20).fit(rows[: 20 * DAY]).score(rows[20 * DAY : 30 * DAY], state=state)
    (finding,) = Monitor(trees=20).fit(rows[: 30 * DAY]).score(rows[30 * DAY :], state=state).findings
    assert "learnt that as normal" in finding.message
