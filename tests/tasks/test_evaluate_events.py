"""Judging a model by faults and events."""

import json

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.jobs import ScoreOptions
from gpu_iforest.review.metrics import Goals
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.evaluate import evaluate_files
from tests.cli.conftest import invoke
from tests.plant import frame, save

WILD = 0.9  # Only the made faults score more.


def labelled():
    """Two days: a fault that shows after 5 minutes, one that never does, and two false events."""
    table = frame(2880, 3).assign(time=pd.date_range("2025-01-01", periods=2880, freq="min"), fault=0)
    table.loc[[*range(1430, 1470), *range(2000, 2020)], "fault"] = 1
    table.loc[[100, 600, 605, *range(1435, 1470)], "heat"] += 500
    return table


def periods(folder, *rows):
    (folder / "faults.csv").write_text("\n".join(["start,end,group", *rows]) + "\n")
    return folder / "faults.csv"


@pytest.mark.parametrize("way", [1, -1], ids=["oldest first", "newest first"])
def test_faults_delays_and_false_events_come_from_labels(tmp_path, model, way):
    path, reading = save(labelled()[::way], tmp_path / "in.csv"), ReadOptions(label="fault")
    found = evaluate_files(model, [path], reading, Goals(), ScoreOptions(threshold=WILD))
    facts = json.loads(json.dumps(found.to_dict()))
    delays = [(each["found"], each["delay_rows"], each["delay_seconds"]) for each in facts["faults"]]
    assert delays == [(True, 5, 300), (False, None, None)]
    assert (facts["faults_found"], facts["events"], facts["false_events"]) == (1, 3, 2)
    assert facts["false_events_per_day"] == pytest.approx(2 / (2820 / 1440))
    assert facts["at_threshold"]["caught"] == 35  # Finding a fault earns its other rows nothing.
    assert "found after 5 rows (0:05:00)" in str(found) and "1 of 2" in str(found)
    assert (
        evaluate_files(model, [path], reading, Goals(), ScoreOptions(threshold=WILD, min_run=2)).to_dict()[
            "false_events"
        ]
        == 1
    )
    assert (
        evaluate_files(
            model, [path], reading, Goals(), ScoreOptions(threshold=WILD, merge_gap="2min")
        ).to_dict()["false_events"]
        == 3
    )


def test_a_period_is_one_fault_in_all_the_files_that_it_meets(tmp_path, model):
    table = labelled().drop(columns="fault")
    table.loc[1435:1444, "heat"] -= 500
    days = [save(table[at : at + 1440], tmp_path / f"{at}.csv") for at in (0, 1440)]
    faults = periods(tmp_path, "2025-01-01 23:50,2025-01-02 00:29,", "2031-01-01,2031-01-02,")
    with pytest.warns(DataWarning, match="1 fault of .* with no row"):
        found = evaluate_files(
            model, days, ReadOptions(), Goals(), ScoreOptions(threshold=WILD), faults=faults
        )
    (fault,) = found.faults
    assert (fault.rows, fault.delay_rows, fault.delay_seconds, found.anomalies) == (40, 15, 900, 40)
    assert [(part.rows, part.faults_found, part.false_events) for part in found.parts] == [
        (1440, 0, 2),
        (1440, 1, 0),
    ]
    with pytest.raises(InputError, match="no row of the inputs lies in a period"):
        evaluate_files(model, days, ReadOptions(), Goals(), faults=periods(tmp_path, "2031-01-01,,"))


def test_the_command_judges_each_group_by_its_own_periods(tmp_path, fleet):
    table = frame(900, 3, [7, 8, 9])
    table.loc[np.flatnonzero(table.machine == 8)[100:], "heat"] += 500
    faults = periods(tmp_path, "2025-01-01 00:04:00,,8", "2025-01-01 00:10:00,,9")
    words = ("evaluate", fleet, save(table, tmp_path / "in.csv"), "--faults", faults, "--threshold", WILD)
    facts = json.loads(invoke(*words, "--json").stdout)
    assert [(each["group"], each["found"]) for each in facts["faults"]] == [("8", True), ("9", False)]
    assert {part["group"]: part["faults"] for part in facts["parts"]} == {"7": 0, "8": 1, "9": 1}
    assert "0 of 1 fault found" in invoke(*words).stdout


def test_pages_are_judged_and_a_fault_is_not_credited_to_an_earlier_page(tmp_path, model):
    table = frame(9000, 3).assign(fault=0)
    table.loc[1000:, "flow"] += 12  # It pages here, and is called a fault only later.
    table.loc[[*range(3000, 3100), *range(6000, 6100)], "fault"] = 1
    table.loc[6010:6099, "heat"] += 30
    path = save(table, tmp_path / "in.csv")
    facts = evaluate_files(model, [path], ReadOptions(label="fault"), Goals()).to_dict()
    told = [(each["found"], each["paged"], each["page_delay_seconds"]) for each in facts["faults"]]
    assert told == [(True, False, None), (True, True, 10)]
    assert facts["false_pages_per_month"] == pytest.approx(30 * 86400 / 8800)
