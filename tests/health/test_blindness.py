"""What a job can't see pages: holes in time, silent machines, dead sensors and unknown groups."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.plant import SENSORS, SETTINGS, frame, save


def blind(summary):
    return [finding.message for finding in summary.findings if finding.kind == "blind"]


def with_hole(table, row, length):
    return table.assign(time=table.time + (np.arange(len(table)) >= row).astype(int) * pd.Timedelta(length))


def fitted(tmp_path, tables, **reading):
    paths = [save(table, tmp_path / f"healthy{number}.csv") for number, table in enumerate(tables)]
    fit_files(paths, tmp_path / "model.npz", SETTINGS, ReadOptions(**reading))
    return tmp_path / "model.npz"


@pytest.mark.parametrize("row", [1, 100, 1013, 1999])
@pytest.mark.parametrize("order", ["oldest first", "newest first"])
def test_a_hole_is_found_to_the_second(score, any_batches, row, order):
    table = with_hole(frame(2000, 1), row, "3.8D")
    summary = score(table if order == "oldest first" else table[::-1])
    start, end = (str(table.time[each]).removesuffix(":00") for each in (row - 1, row))
    assert blind(summary) == [f"there was no row for 3.8 days, from {start} to {end}"]


def test_a_dropout_and_shuffled_rows_are_no_hole(score, any_batches):
    assert not blind(score(with_hole(frame(2000, 1), 700, "45s")))
    assert not blind(score(frame(2000, 1).sample(frac=1, random_state=0)))


def test_the_hour_skipped_for_summer_time_is_no_hole(score):
    table = frame(2000, 1).assign(time=pd.date_range("2025-03-30 01:50", periods=2000, freq="s"))
    assert not blind(score(with_hole(table, 600, "1h")))
    assert blind(score(with_hole(table.assign(time=table.time + pd.Timedelta("1D")), 600, "1h")))


def test_a_fault_in_a_skipped_input_is_listed_but_is_not_new(tmp_path, model):
    faulty, options = frame(500, 1), ScoreOptions(output=f"{tmp_path}/out/", resume=True)
    faulty.loc[100, "flow"] = 1e3
    save(faulty, tmp_path / "in" / "1.csv")
    assert score_files(model, [tmp_path / "in"], options).new_findings
    save(frame(500, 2), tmp_path / "in" / "2.csv")
    later = score_files(model, [tmp_path / "in"], options)
    assert "anomaly" in {finding.kind for finding in later.findings} and not later.new_findings


def test_a_hole_that_recurs_in_the_reference_is_usual_and_one_shutdown_excuses_none(tmp_path, score):
    once = with_hole(frame(6000), 2000, "16h")
    assert blind(score(with_hole(frame(2000, 1), 500, "8h"), fitted(tmp_path, [once])))
    twice = with_hole(once, 4000, "16h")
    model = fitted(tmp_path, [twice[:2000], twice[4000:], twice[2000:4000]])
    assert not blind(score(with_hole(frame(2000, 1), 500, "23h"), model))
    assert blind(score(with_hole(frame(2000, 1), 500, "25h"), model))


def test_many_holes_make_one_line(score):
    table = frame(2000, 1)
    (line,) = blind(score(table[table.index % 200 < 100]))
    assert line.endswith("after 8 such spells")


def test_a_machine_with_no_rows_is_found_across_all_inputs(tmp_path, score, fleet):
    table = frame(3000, 1, [7, 8, 9])
    (line,) = blind(score(table[table.machine != 8], fleet))
    assert line.startswith("machine 8: there has been no row since 2025-01-01 00:00")
    paths = [save(rows, tmp_path / f"{machine}.csv") for machine, rows in table.groupby("machine")]
    assert not blind(score_files(fleet, paths, ScoreOptions(output=str(tmp_path / "all.csv"))))


def test_a_machine_that_stops_or_starts_partway_is_found(score, fleet):
    table = frame(3000, 1, [7, 8, 9])
    own = table.machine == 8
    stops, starts = table[~own | (table.index < 1500)], table[~own | (table.index > 1501)]
    assert blind(score(stops, fleet)) == [f"machine 8: there has been no row since {stops.time[own].max()}"]
    (line,) = blind(score(starts, fleet))
    assert line.startswith("machine 8: there was no row") and line.endswith(f"to {starts.time[own].min()}")


def test_a_mode_that_comes_and_goes_may_be_absent(tmp_path, score):
    healthy = frame(8000).assign(mode=np.where(np.arange(8000) % 2000 < 1000, "fill", "drain"))
    model = fitted(tmp_path, [healthy], by="mode")
    assert not blind(score(frame(900, 1).assign(mode="fill"), model))
    found = blind(score(frame(9000, 1).assign(mode="fill"), model))
    assert found == ["mode drain: there has been no row since 2025-01-01 00:00"]


def test_unseen_rows_are_a_finding_unless_a_handful_and_a_misspelling_is_named(tmp_path, score):
    model, table = fitted(tmp_path, [frame(3000, 0, list("ABC"))], by="machine"), frame(3000, 1, list("ABC"))
    own = table.index[table.machine == "C"][::20]
    table.loc[own[:10], "machine"] = "c"
    assert not blind(score(table, model))
    table.loc[own[:30], "machine"] = "c"
    (line,) = blind(score(table, model))
    assert line.startswith("machine c: the model has no forest") and line.endswith("'C' is written as 'c'")


@pytest.mark.parametrize(
    ("rows", "columns", "value", "message"),
    [
        (slice(None), "heat", np.nan, "heat has been missing since 2025-01-01 00:00"),
        (slice(350, None), "heat", np.nan, "heat has been missing since 2025-01-01 00:05:50"),
        (slice(None), "heat", 10.0, "heat has been frozen at 10 since 2025-01-01 00:00:01"),
        (slice(100, 300), "heat", 10.0, "heat was frozen at 10 for 3.3 minutes"),
        (slice(None), SENSORS, np.nan, "every row has been without a reading"),
    ],
)
def test_a_dead_sensor_does_not_pass_for_healthy(score, rows, columns, value, message, any_batches):
    table = frame(500, 1)
    table.loc[rows, columns] = value
    (finding,) = score(table).findings
    assert finding.kind == "blind" and finding.message.startswith(message)


def test_a_short_dropout_is_no_dead_sensor_and_a_longer_one_is_however_long_the_input(score):
    table = frame(20_000, 1)
    table.loc[5000:5050, "heat"] = np.nan
    assert not score(table).findings
    table.loc[5000:5070, "heat"] = np.nan
    assert blind(score(table))


@pytest.mark.parametrize(("value", "trouble"), [(110.0, "frozen"), (np.nan, "missing")])
def test_one_machines_dead_sensor_is_found(score, fleet, any_batches, value, trouble):
    table = frame(3000, 1, machines=[7, 8, 9])
    table.loc[(table.machine == 8) & (table.index > 600), "flow"] = value
    (finding,) = score(table, fleet).findings
    assert finding.message.startswith(f"machine 8: flow has been {trouble}")


def test_no_rows_do_not_pass_for_healthy(score):
    assert blind(score(frame(0))) == ["there is no row to score"]


def test_sensors_that_were_always_sparse_or_steady_are_not_dead(score, tmp_path):
    def plant(seed):
        table = frame(5000, seed)
        return table.assign(
            heat=table.heat.where(table.index % 10 == 0),
            valve=1.5,
            flow=table.flow.round(1).where(table.index % 400 < 250).ffill(),
        )

    assert not score(plant(1), fitted(tmp_path, [plant(0)])).findings


def hourly(days, seed=0):
    return frame(24 * days, seed).assign(time=pd.date_range("2025-01-06", periods=24 * days, freq="h"))


def test_a_frozen_day_of_hourly_rows_pages_on_every_night_that_it_lasts(tmp_path):
    rows = hourly(66)
    rows.loc[24 * 61 : 24 * 64 - 1, "flow"] = 10.0
    monitor = Monitor(trees=20).fit(rows[: 24 * 60])
    nights = [monitor.score(rows[24 * day :][:24], state=tmp_path / "state.npz") for day in range(60, 66)]
    paged = [any("flow has been frozen" in each.message for each in night.findings) for night in nights]
    assert paged == [False, True, True, True, False, False]


@pytest.mark.parametrize("idle", ["reads 0", "blank", "no rows", "meter"])
def test_usual_weekends_are_quiet_for_a_year(idle):
    rows = hourly(56 + 365)
    weekend = rows.time.dt.day_of_week >= 5
    rows = {
        "reads 0": rows.assign(flow=rows.flow.mask(weekend, 0)),
        "blank": rows.assign(flow=rows.flow.mask(weekend)),
        "no rows": rows[~weekend],
        "meter": rows.assign(energy=(rows.flow * ~weekend).cumsum()),
    }[idle]
    assert Monitor().fit(rows.loc[: 56 * 24]).score(rows.loc[56 * 24 + 1 :]).incidents.pages.sum() <= 2


def test_a_change_of_sampling_rate_is_told():
    rows = frame(9000)
    (finding,) = Monitor(trees=20).fit(rows[:3000]).score(rows[3000::5]).findings
    assert finding.kind == "blind" and "the reference's rows were 1 second apart" in finding.message
