"""Datasets that other programs wrote in parts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.jobs import ScoreOptions, detect_files, fit_files, score_files
from gpu_iforest.pipeline.inputs import Progress
from gpu_iforest.tables import ReadOptions, open_source
from tests.plant import SENSORS, SETTINGS, frame, load, save


@pytest.fixture(autouse=True)
def hive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = frame(600, machines=[7, 8])
    table.to_parquet("hive", partition_cols=["machine"], basename_template="part-{i}.parquet", index=False)
    return table


def test_folders_give_groups_and_keep_their_shape(hive):
    summary = detect_files(["hive"], SETTINGS, ScoreOptions(output="out/"), ReadOptions(by="machine"))
    assert list(summary.fitted.model.detectors) == ["7", "8"]
    assert [Path(file["output"]) for file in summary.files] == [
        Path(f"out/machine={machine}/part-0.parquet") for machine in (7, 8)
    ]
    scores = pd.read_parquet("out").sort_values("time")
    assert scores.machine.tolist() == hive.machine.tolist() and scores.anomaly_score.notna().all()


def test_a_part_scores_as_its_rows_do_in_a_whole_table(hive, fleet):
    score_files(fleet, ["hive/machine=8/part-0.parquet"], ScoreOptions(output="part.csv"))
    score_files(fleet, [save(hive[hive.machine == 8], Path("8.parquet"))], ScoreOptions(output="whole.csv"))
    pd.testing.assert_frame_equal(load("part.csv"), load("whole.csv"))


def test_a_folders_column_is_a_sensor_only_when_asked_for():
    assert fit_files(["hive"], "m.npz", SETTINGS).model.names == SENSORS
    with open_source("hive/machine=8/part-0.parquet", ReadOptions(columns=("machine", "flow"))) as source:
        assert set(next(source.batches()).features[:, 0]) == {8}


def test_values_are_unescaped_and_a_files_own_column_wins():
    path = Path("run=1/data/site=North%2FEast/line=__HIVE_DEFAULT_PARTITION__/time=noon/a.csv")
    path.parent.mkdir(parents=True)
    with open_source(save(frame(9), path)) as source:
        row = next(source.batches()).table.to_pylist()[0]
    assert row == {"time": "2025-01-01 00:00:00", "site": "North/East", "line": None}


@pytest.mark.parametrize(
    ("first", "later"), [(None, "ok"), (None, True), (np.nan, "ok"), (3, 2.5), (None, pd.Timestamp("2025"))]
)
def test_parts_whose_types_differ_share_one_output(model, first, later):
    for i, note in enumerate([first, later]):
        save(frame(20, i).assign(note=note), Path(f"parts/{i}.parquet"))
    score_files(model, ["parts"], ScoreOptions(output="out.parquet"))
    notes = load("out.parquet").note
    assert notes[20:].tolist() == [later] * 20 and (pd.isna(first) == notes[:20].isna()).all()


def test_a_job_says_which_files_it_passed_over(model):
    class Listener(Progress):
        def say(self, line):
            said.append(line)

    said = []
    for name in ("_2024.csv", ".hidden.csv", "pump.log"):
        save(frame(9), Path("hive", name))
    summary = score_files(model, ["hive"], ScoreOptions(output="out.csv"), monitor=Listener())
    expected = [str(Path("hive", name)) for name in ("_2024.csv", "pump.log")]
    assert summary.to_dict()["passed_over"] == expected
    assert said[0] == f"Passed over 2 files: {', '.join(expected)}."
