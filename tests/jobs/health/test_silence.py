"""Holes in time, machines with no rows, and rows of unseen groups."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.jobs.plant import SETTINGS, frame, save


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
    assert blind(summary) == [
        f"there is no row for 3.8 days, from {table.time[row - 1]} to {table.time[row]}"
    ]
    assert "Missing: all rows for 3.8 days." in summary.lines()


def test_a_dropout_and_shuffled_rows_are_no_hole(score, any_batches):
    assert not blind(score(with_hole(frame(2000, 1), 700, "45s")))
    assert not blind(score(frame(2000, 1).sample(frac=1, random_state=0)))


def test_the_hour_skipped_for_summer_time_is_no_hole(score):
    table = frame(2000, 1).assign(time=pd.date_range("2025-03-30 01:50", periods=2000, freq="s"))
    assert not blind(score(with_hole(table, 600, "1h")))
    assert blind(score(with_hole(table.assign(time=table.time + pd.Timedelta("1D")), 600, "1h")))


def test_holes_like_the_references_own_are_no_finding(tmp_path, score):
    healthy = with_hole(frame(6000), 2000, "16h")
    model = fitted(tmp_path, [healthy[:2000], healthy[4000:], healthy[2000:4000]])
    assert not blind(score(with_hole(frame(2000, 1), 500, "40h"), model))
    assert blind(score(with_hole(frame(2000, 1), 500, "50h"), model))


def test_a_machine_with_no_rows_is_found_across_all_inputs(tmp_path, score, fleet):
    table = frame(3000, 1, [7, 8, 9])
    assert blind(score(table[table.machine != 8], fleet)) == ["there is no row in machine 8"]
    paths = [save(rows, tmp_path / f"{machine}.csv") for machine, rows in table.groupby("machine")]
    assert not blind(score_files(fleet, paths, ScoreOptions(output=str(tmp_path / "all.csv"))))


def test_a_machine_that_stops_or_starts_partway_is_found(score, fleet):
    table = frame(3000, 1, [7, 8, 9])
    own = table.machine == 8
    stops, starts = table[~own | (table.index < 1500)], table[~own | (table.index > 1500)]
    assert blind(score(stops, fleet)) == [f"there is no row in machine 8 after {stops.time[own].max()}"]
    assert blind(score(starts, fleet)) == [f"there is no row in machine 8 before {starts.time[own].min()}"]


def test_a_mode_that_comes_and_goes_may_be_absent(tmp_path, score):
    healthy = frame(8000).assign(mode=np.where(np.arange(8000) % 2000 < 1000, "fill", "drain"))
    model = fitted(tmp_path, [healthy], by="mode")
    assert not blind(score(frame(900, 1).assign(mode="fill"), model))
    assert blind(score(frame(9000, 1).assign(mode="fill"), model)) == ["there is no row in mode drain"]


def test_unseen_rows_are_a_finding_unless_a_handful_and_a_misspelling_is_named(tmp_path, score):
    model, table = fitted(tmp_path, [frame(3000, 0, list("ABC"))], by="machine"), frame(3000, 1, list("ABC"))
    own = table.index[table.machine == "C"][::20]
    table.loc[own[:10], "machine"] = "c"
    assert not blind(score(table, model))
    table.loc[own[:30], "machine"] = "c"
    assert blind(score(table, model)) == [
        "the model has no forest for 30 rows of 3,000, in machine c; "
        "the likely cause is that 'C' is written as 'c'"
    ]


def test_a_fault_in_a_skipped_input_is_listed_but_is_not_new(tmp_path, model):
    faulty, options = frame(500, 1), ScoreOptions(output=f"{tmp_path}/out/", resume=True)
    faulty.loc[100, "flow"] = 1e3
    save(faulty, tmp_path / "in" / "1.csv")
    assert score_files(model, [tmp_path / "in"], options).new_findings
    save(frame(500, 2), tmp_path / "in" / "2.csv")
    later = score_files(model, [tmp_path / "in"], options)
    assert later.has("anomaly") and not later.new_findings
