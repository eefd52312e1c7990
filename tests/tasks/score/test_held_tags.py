"""Held tags and --settle give the rows of one long file, however that is cut into files, runs or pieces."""

import numpy as np
import pandas as pd
import pytest
from distributed import Client

from gpu_iforest import InputError
from gpu_iforest.detectors import Model, Settings
from gpu_iforest.jobs import Cluster, ScoreOptions, score_files
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.score import cluster as clusters
from tests.plant import frame, load, save
from tests.tasks.score.nights import Nights, fitted, messages

pytestmark = pytest.mark.filterwarnings("ignore:.*too short")
TEMPORAL = Settings("temporal", 12, random_state=0)
START, DAY = pd.Timestamp("2025-01-01"), 400  # A file has so many seconds, and a row for each.
STATUS = {0: "RUN", 380: "STOP", 1190: "RUN", 1990: "TRIP", 2410: "RUN"}
CONDITIONS = [("status == RUN",), ("Status != STOP", "valve > 1")]


def at(second):
    return START + pd.Timedelta(seconds=second)


def long(seed, rows=7 * DAY):
    """Two pumps. A status and a valve are logged on change, and pump B's changes come a little later."""
    valve = {0: 2.5, 1500: 0.5, 1595: 3.5}
    tables = []
    for pump, delay in (("A", 0), ("B", 3)):
        changes = [
            (at(second + delay * bool(second)), tag, value)
            for tag, values in (("status", STATUS), ("valve", valve))
            for second, value in values.items()
        ]
        readings = frame(rows, 2 * seed + delay).melt("time", var_name="tag").astype({"value": object})
        tables.append(
            pd.concat([readings, pd.DataFrame(changes, columns=readings.columns)]).assign(pump=pump)
        )
    return pd.concat(tables).sort_values("time", kind="stable", ignore_index=True)


def days_of(table, folder):
    return [
        save(day, folder / f"{n}.csv") for n, day in table.groupby((table.time - START).dt.seconds // DAY)
    ]


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """A model, one long file, and the same readings as a file a day."""
    folder, table = tmp_path_factory.mktemp("held"), long(1)
    model = fitted(folder / "m.npz", long(0, 4000), TEMPORAL, pivot="tag,value", by="pump", every="1s")
    return model, save(table, folder / "whole.csv"), days_of(table, folder / "days")


@pytest.fixture(scope="module")
def client():
    with clusters.local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def scored(folder, model, paths, reading, cluster=None, **options):
    options = ScoreOptions(str(folder / "out.csv"), "numpy", **options)
    summary = score_files(model, paths, options, reading, cluster=cluster)
    rows = load(folder / "out.csv")
    return rows[sorted(rows)], [finding.message for finding in summary.findings]


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found[0], expected[0])
    assert found[1] == expected[1]


@pytest.mark.parametrize("where", CONDITIONS, ids=str)
@pytest.mark.parametrize("since", [None, 1200, 1600, 2100])
def test_daily_files_give_one_long_files_rows(tmp_path, plant, client, where, since):
    model, whole, days = plant
    reading = ReadOptions(where=where, settle="30s", since=since and str(at(since)))
    every_row = scored(tmp_path, model, [whole], ReadOptions(where=where, settle="30s"))[0]
    expected = scored(tmp_path, model, [whole], reading, limit="status == TRIP")
    later = every_row[every_row.time >= str(at(since or 0))]
    assert expected[0].anomaly_score.isna().tolist() == later.anomaly_score.isna().tolist()
    assert any("TRIP" in message for message in expected[1]) == (where[0] != "status == RUN")
    for cluster in (None, Cluster(client)):
        assert_same(scored(tmp_path, model, days, reading, cluster, limit="status == TRIP"), expected)


@pytest.mark.parametrize("flags", [{}, {"since": str(at(1200))}], ids=["all", "since"])
def test_nights_give_one_long_files_rows(tmp_path, plant, any_batches, flags):
    model, whole, days = plant
    reading = ReadOptions(where=CONDITIONS[0], settle="30s", **flags)
    nights, once = Nights(tmp_path, model), Nights(tmp_path / "whole", model)
    once(whole, reading=reading, state=None)
    for day in days:
        nights(day, reading=reading)
    pd.testing.assert_frame_equal(nights.written("output"), once.written("output"), check_like=True)


def test_files_that_are_read_again_as_since_moves_on_bring_back_no_old_value(tmp_path, plant):
    model, whole, days = plant
    nights, once = Nights(tmp_path, model), Nights(tmp_path / "whole", model)
    once(whole, reading=ReadOptions(where=CONDITIONS[0], settle="30s"), state=None)
    for night in range(len(days)):
        nights(*days[: night + 1], reading=ReadOptions(where=CONDITIONS[0], settle="30s", last="800s"))
    pd.testing.assert_frame_equal(nights.written("output"), once.written("output"), check_like=True)


def test_late_files_hold_values_of_their_own(tmp_path, plant):
    model, whole, days = plant
    nights, once = Nights(tmp_path, model), Nights(tmp_path / "whole", model)
    once(whole, reading=(reading := ReadOptions(where=CONDITIONS[1])), state=None)
    for day in (2, 3, 0, 1, 4):
        nights(days[day], reading=reading)
    found, expected = (each.written("output").set_index(["time", "pump"]) for each in (nights, once))
    for rows in (found[-4 * DAY : -2 * DAY], found[-2 * DAY :]):
        pd.testing.assert_frame_equal(rows, expected.loc[rows.index], check_like=True)


def test_a_resumed_job_holds_values_from_before_the_inputs_that_it_skips(tmp_path, plant):
    model, _, days = plant
    options = ScoreOptions(f"{tmp_path}/out/", "numpy", resume=True)
    score_files(model, days, options, reading := ReadOptions(where=CONDITIONS[0]))
    expected = {day: (tmp_path / f"out/{day}.csv").read_bytes() for day in (2, 4)}
    for day in expected:
        (tmp_path / f"out/{day}.csv").unlink()
    score_files(model, days, options, reading)
    assert {day: (tmp_path / f"out/{day}.csv").read_bytes() for day in expected} == expected


def test_a_limit_on_a_tag_that_nothing_has_is_refused(tmp_path, plant):
    model, _, days = plant
    with pytest.raises(InputError, match="no column 'stauts'"):
        Nights(tmp_path, model)(days[1], limit="stauts == TRIP")


def test_a_tag_is_held_in_any_case(tmp_path, plant):
    model, _, days = plant
    nights, reading = Nights(tmp_path, model), ReadOptions(where=CONDITIONS[0])
    nights(load(days[2]).replace("status", "STATUS"), reading=reading)
    nights(days[3], reading=reading)
    assert nights.written("output").anomaly_score[-2 * DAY :].notna().all()


def test_a_numbered_status_is_held_in_its_own_type(tmp_path):
    table = long(1).replace({"value": {"RUN": "1", "STOP": "0", "TRIP": "2"}}).astype({"value": "float32"})
    flags = {"pivot": "tag,value", "by": "pump", "every": "1s", "exclude": "status"}
    nights = Nights(tmp_path, fitted(tmp_path / "m.npz", table, **flags), limit="status > 1")
    for day in (4, 5):
        rows = table[table.time.between(at(day * DAY), at(day * DAY + DAY - 1))]
        summary = nights(save(rows, tmp_path / f"{day}.parquet"), output=str(tmp_path / "out.parquet"))
        assert day == 5 or any("status" in message for message in messages(summary))
    status = load(tmp_path / "out.parquet").status
    assert status.dtype == np.float32 and (status == 2).all()


def stopping(seed):
    """Wide layout. Pump C has no row after the first file's."""
    table = frame(3 * DAY, seed, ["A", "B", "C"])
    table.loc[DAY - 30 : DAY - 10, "flow"] = 0
    return table[(table.machine != "C") | (table.index < DAY)]


@pytest.mark.parametrize("layout", ["one file", "newest first", "by machine", "days", "workers"])
def test_a_stop_before_since_is_still_settled(tmp_path, client, any_batches, layout):
    model = fitted(tmp_path / "m.npz", stopping(0), by="machine", where="flow > 1", settle="60s")
    table, reading = stopping(1), ReadOptions(since=str(at(DAY)))
    every_row = scored(tmp_path, model, [save(table, tmp_path / "all.csv")], None)[0]
    other = {"newest first": table[::-1], "by machine": table.sort_values(["machine", "time"])}
    paths = [save(other.get(layout, table), tmp_path / "in.csv")]
    paths = days_of(table, tmp_path / "days") if layout in ("days", "workers") else paths
    rows = scored(tmp_path, model, paths, reading, Cluster(client) if layout == "workers" else None)[0]
    expected = every_row[every_row.time >= str(at(DAY))].reset_index(drop=True)
    assert expected.anomaly_score[expected.time < str(at(DAY + 30))].isna().all()
    pd.testing.assert_frame_equal(rows.sort_values("time", ignore_index=True), expected)


def test_a_fit_learns_no_settling_row_after_since(tmp_path):
    table, flags = stopping(0), {"by": "machine", "where": "flow > 1", "settle": "60s", "since": str(at(DAY))}
    table.loc[DAY : DAY + 30, "heat"] = 1e6
    detectors = Model.load(fitted(tmp_path / "m.npz", table, **flags)).detectors
    assert sorted(detectors) == ["A", "B"]
    assert all(np.max(each.limits.trusted) < 1e3 for each in detectors.values())
