"""Files of periods, as people type them and as --events writes them."""

from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.review.metrics import Goals
from gpu_iforest.tables import ReadOptions, open_source
from gpu_iforest.tables.periods import Periods
from gpu_iforest.tasks.evaluate import evaluate_files
from tests.plant import frame

pytestmark = pytest.mark.filterwarnings("ignore:.*the reference is too short")


@pytest.fixture
def inside(tmp_path):
    """The rows, from 1, of four days at 0:00 and 12:00 that lie in the periods.

    Pumps A and B take turns. The first two days are at the site north, and the others at s/e.
    """

    def rows(periods, by=None, written="%Y-%m-%d %H:%M", **options):
        times = pd.date_range("2024-01-13", periods=8, freq="12h").strftime(written)
        table = {"time": times, "site": ["north"] * 4 + ["s/e"] * 4, "pump": [*"AB"] * 4}
        table["flow"] = np.arange(8) * 7 % 5 + 0.5
        pd.DataFrame(table).to_csv(data := tmp_path / "data.csv", index=False)
        if isinstance(file := periods, str):
            (file := tmp_path / "periods.csv").write_text(periods.replace("DATA", str(data)))
        with open_source(data, ReadOptions(by=by, **options)) as source:
            spans = Periods.read(file).of(source)
            return np.concatenate([b.rows[spans.holds(b)] for b in source.batches()]).tolist()

    return rows


@pytest.mark.parametrize(
    ("periods", "rows"),
    [
        ("start,end\n2024-01-13 12:00,2024-01-14 00:00\n", [2, 3]),
        ("Start;End;why\n14/01/2024;14/01/2024;seal, leaking\n", [3, 4]),
        ("start,end\n2024-01-16,\n2024-01-13,2024-01-13 06:00\n", [1, 7, 8]),
        ("start,end\n2024-01-13,2024-01-15\n2024-01-14 00:00,2024-01-14 01:00\n", [1, 2, 3, 4, 5, 6]),
        ("start,end\n", []),
        ("start,end\n20240113,20240113\n", [1, 2]),
        ("start,end\n202401131200,20240114\n", [2, 3, 4]),
        ("start,end\r2024-01-13,2024-01-13\r", [1, 2]),
        ("file,start_time,end_time,start_row,end_row\nDATA,,,2,4\nother.csv,,,6,7\n", [2, 3, 4]),
    ],
)
def test_rows_in_periods(inside, periods, rows):
    assert inside(periods) == rows


@pytest.mark.parametrize("column", ["group", "Pump"])
def test_a_period_is_of_its_group_or_of_all(inside, column):
    periods = f"start,end,{column}\n2024-01-13,2024-01-14,B\n2024-01-16,2024-01-16,\n"
    assert inside(periods, by="pump") == [2, 4, 7, 8]


@pytest.mark.parametrize(
    ("periods", "message"),
    [
        ("a,b\n2024-01-13,2024-01-14\n", "need the columns start and end"),
        ("start,end\n2024-01-15,2024-01-13\n", "period 1 ends at 2024-01-13, before"),
        ("start,end\n2024-01-13,soon\n", "'soon' can't be read as a time"),
        ("start,end\n45304.25,45304.6\n", "have dates and the periods don't"),
        ("start,end\n,2024-01-13\n", "period 1 has no start"),
        ("start,end\nNA,2024-01-13\n", "'NA' can't be read as a time"),
        ("start,end\n2024-01-13,-\n", "'-' can't be read as a time"),
        ("start,end\n06:00,2024-01-13\n", "only some of its times have dates"),
        ("start,end\n2024-01-13 12:00+08:00,\n", "its times have no zone, but a period of .* has"),
        ("start,end\n2024-01-13 12:00Z,2024-01-14\n", "period 1 has a time zone at only one end"),
    ],
)
def test_bad_periods_are_refused(inside, periods, message):
    with pytest.raises(InputError, match=message):
        inside(periods)


@pytest.mark.parametrize(
    ("columns", "cells", "rows"),
    [
        ("site,pump", "north,A", [1, 3]),
        ("site,pump", "north,", [1, 2, 3, 4]),
        ("site,pump", ",B", [2, 4, 6, 8]),
        ("site,pump", ",", [1, 2, 3, 4, 5, 6, 7, 8]),
        ("Site", "s/e", [5, 6, 7, 8]),
        ("pump", "A", [1, 3, 5, 7]),
        ("group", r"s\/e/B", [6, 8]),
        ("group,site", "north/B,", [2, 4]),
        ("group,site,sensor,first_page", "north/B,not the site of --by,flow,", [2, 4]),
    ],
)
def test_each_filled_cell_narrows_the_groups(inside, columns, cells, rows):
    assert inside(f"start,end,{columns}\n2024-01-13,,{cells}\n", by="site,pump") == rows


def test_a_slash_does_not_part_the_name_from_one_column(inside):
    assert inside("start,end,site\n2024-01-13,,s\n2024-01-16,,s/e\n", by="site") == [7, 8]


def test_each_period_is_on_its_own_clock(inside):
    periods = "start,end\n2024-01-13 12:00,2024-01-13 13:00\n2024-01-14 04:00Z,2024-01-14 05:00Z\n"
    periods += "2024-01-15,2024-01-15\n2024-01-16 06:00+02:00,\n"
    assert inside(periods, written="%Y-%m-%dT%H:%M+08:00") == [2, 4, 5, 6, 8]


def test_one_date_settles_the_order_of_those_in_another_spelling(inside):
    assert inside("start,end\n01/02/2023 10:00,13/01/2024\n") == [1, 2]


@pytest.mark.parametrize(
    ("pattern", "start"),
    [("%y%m%d %H%M", "240113 1200"), ("%Y-%m-%d %Hh%M", "2024-01-13 12h00")],
)
def test_the_inputs_own_spelling_goes_with_a_usual_one(inside, pattern, start):
    assert inside(f"start,end\n{start},2024-01-14\n", written=pattern, time_format=pattern) == [2, 3, 4]


def test_a_workbooks_date_takes_in_its_day_among_times(inside, tmp_path):
    book = openpyxl.Workbook()
    for row in (["start", "end"], [datetime(2024, 1, 13, 1), datetime(2024, 1, 13, 12)]):
        book.active.append(row)
    book.active.append([date(2024, 1, 15)] * 2)
    book.save(tmp_path / "periods.xlsx")
    assert inside(tmp_path / "periods.xlsx") == [2, 5, 6]


@pytest.mark.parametrize(
    ("written", "time_format"),
    [("%Y-%d-%m %H:%M:%S", "%Y-%d-%m %H:%M:%S"), ("%Y-%m-%dT%H:%M:%S+08:00", None)],
)
def test_typed_dates_incidents_and_events_name_the_same_rows(tmp_path, written, time_format):
    rows = frame(2000).assign(time=pd.date_range("2025-02-01", periods=2000, freq="10min").strftime(written))
    rows.loc[1000:1011, "heat"] += 500
    rows[:800].to_csv(past := tmp_path / "past.csv", index=False)
    rows[800:].to_csv(new := tmp_path / "new.csv", index=False)
    (typed := tmp_path / "typed.csv").write_text("start,end\n2025-02-07 22:40:00,2025-02-08 00:30:00\n")
    files = {name: tmp_path / f"{name}.csv" for name in ("incidents", "events")}
    monitor = Monitor(trees=20, method="robust", time_format=time_format).fit(past)
    monitor.score(new, **files)
    for file in (typed, *files.values()):
        skipped = monitor.score(new, skip_periods=file).rows.anomaly_score.isna()
        assert skipped[200:212].all() and not skipped[190:200].any(), file


def test_incidents_without_times_are_refused(tmp_path):
    rows = frame(800).drop(columns="time")
    monitor = Monitor(trees=8).fit(rows)
    monitor.score(rows.assign(heat=900.0), incidents=tmp_path / "incidents.csv")
    with pytest.raises(InputError, match="incidents without times can't be periods; use --events"):
        monitor.score(rows, skip_periods=tmp_path / "incidents.csv")


def test_a_fleets_jobs_go_by_the_site_and_tell_of_a_period_of_no_group(tmp_path):
    rows = pd.concat(frame(400).assign(site=site, pump=pump) for site in ("north", "south") for pump in "AB")
    rows.sort_values("time").to_csv(data := tmp_path / "data.csv", index=False)
    (file := tmp_path / "periods.csv").write_text(
        "start,end,site,pump\n2025-01-01 00:01,2025-01-01 00:01:09,north,\n2025-01-01,,South,b\n"
    )
    monitor, stray = Monitor(trees=8, by="site,pump"), "no group is South/b. The groups are .*south/B"
    with pytest.warns(DataWarning, match=stray):
        monitor.fit(data, skip_periods=file).save(model := tmp_path / "model.npz")
    with pytest.warns(DataWarning, match=stray):
        scored = monitor.score(data, skip_periods=file).rows
    assert scored[scored.anomaly_score.isna()].site.tolist() == ["north"] * 20
    with pytest.warns(DataWarning, match="1 fault of"), pytest.warns(DataWarning, match=stray):
        found = evaluate_files(model, [data], ReadOptions(), Goals(), faults=file)
    assert [fault.rows for fault in found.faults] == [20]
