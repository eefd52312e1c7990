"""Jobs whose model has a window."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gpu_iforest
import gpu_iforest as gi
from gpu_iforest.arrays import ROOM, rows_at, with_room
from gpu_iforest.features.steps import Steps
from gpu_iforest.forest.windows import Windows
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Readings
from gpu_iforest.tasks.fit import sample as sampling
from tests.cli.conftest import invoke
from tests.detectors.kinds.test_window import NAMES, STUCK, series, settled
from tests.estimators.test_kinds_together import rows

QUICK = {"n_estimators": 20, "random_state": 0}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(rows(2500).round(3), columns=list("abcd"))
    frame.to_csv("rows.csv", index=False)
    return frame


def test_columns_do_not_depend_on_batches_or_on_other_groups():
    x, windows, rng = series(600, 0), Windows(3, 21), np.random.default_rng(0)
    x[rng.random(x.shape) < 0.02] = np.nan
    groups = rng.integers(-1, 2, size=600).astype(np.int16)
    preparer = Preparer(Steps(), windows.history)
    expected = np.full((600, windows.columns), np.nan)
    for group in (0, 1):
        expected[groups == group] = windows(x[groups == group])
    for part in np.split(np.arange(600), [1, 5, 30, 31, 400]):
        block = preparer.prepare(replace(Readings.of_array(x[part]), groups=groups[part]))
        for run in block.series(windows.history):
            found = windows.of(run.rows, np.arange(run.first, len(run.rows)), run.starts)
            np.testing.assert_array_equal(found, expected[part[block.rows[run.span]]])
    np.testing.assert_allclose(windows(x)[20, 3:6], np.nanmean(x[:21], axis=0))


@pytest.mark.parametrize("by", [[], ["--by", "pump"]])
def test_the_command_line_remembers_the_window(tmp_path, by):
    def run(*words):
        done = subprocess.run(
            [sys.executable, "-m", "gpu_iforest", *words], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    x = series(3000, 1, True)
    for name, part in (("train", series(4000, 0)), ("new", x)):
        pd.DataFrame(part, columns=NAMES).assign(pump="a").to_parquet(tmp_path / f"{name}.parquet")
    run("fit", "train.parquet", "-o", "m.npz", "--window", "32", *by)
    extras = ("--explain", "1", "--events", "events.csv", "--report", "report.html")
    run("score", "m.npz", "new.parquet", "-o", "out.parquet", *extras)
    found, model = pd.read_parquet(tmp_path / "out.parquet"), gpu_iforest.load(tmp_path / "m.npz")
    expected = (model["a"] if by else model).anomaly_score(pd.DataFrame(x, columns=NAMES))
    np.testing.assert_array_equal(found["anomaly_score"], expected)
    assert set(found["top_sensor_1"][settled(STUCK)]) == {"flow"}
    assert {"flow", "shake"} <= set(pd.read_csv(tmp_path / "events.csv")["top_sensor_1"])
    assert "Top sensors: shake" in run("explain", "m.npz", "new.parquet", "--row", "2100")


def test_windows_are_not_compared_on_a_sample(table, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_CELLS", 1)
    assert "consecutive rows" in invoke("compare", "rows.csv", "--method", "window", code=1).stderr


def test_fit_says_what_its_window_means(table):
    fit = ("fit", "rows.csv", "-o", "model.npz", "--trees", 10, "--window", 120)
    assert "with the 119 before it" in invoke(*fit).stderr
    assert "forgets a row after 120 more" in invoke(*fit, "--method", "streaming").stderr
    assert gi.load("model.npz").window == 120


def test_the_explain_command_follows_the_shortest_path_of_any_generation(table):
    forest = gi.StreamingIsolationForest(window=1500, **QUICK).partial_fit(table)
    forest.save("model.npz")
    shortest = forest.path_length(table, per_tree=True).argmin(axis=1)
    for row in (np.argmax(shortest < 10), np.argmax(shortest >= 10)):
        path = json.loads(invoke("explain", "model.npz", "rows.csv", "--row", row + 1, "--json").stdout)[
            "path"
        ]
        assert path["tree"] == shortest[row]
        assert len(path["splits"]) + path["correction"] == forest.path_length(table, per_tree=True)[row].min()


@pytest.mark.parametrize("history", [10, ROOM + 1])
def test_a_long_block_goes_below_its_past_with_no_copy_and_only_once(history):
    rows = np.random.default_rng(0).normal(size=(20_000, 30))
    (block := with_room(10_000, 30, np.float64))[:] = rows[10_000:]
    found = []
    for sign in (1, -1):
        preparer = Preparer(Steps(), history)
        preparer.prepare(Readings.of_array(sign * rows[:10_000]))
        found.append(preparer.prepare(Readings.of_array(block)).features)
    for sign, features in zip((1, -1), found, strict=True):
        expected = np.r_[sign * rows[10_000 - preparer.kept : 10_000], rows[10_000:]]
        assert np.array_equal(features, expected)
        assert np.array_equal(rows_at(features, np.array([7, -1, 0])), expected[[7, -1, 0]])
    assert [np.shares_memory(features, block) for features in found] == [history == 10, False]
