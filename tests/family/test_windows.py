"""Sliding windows, from Python and from the command line."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gpu_iforest
from gpu_iforest import InputError, WindowIsolationForest
from gpu_iforest.detectors import Settings
from gpu_iforest.detectors.kinds.window import Windows, windows_for
from gpu_iforest.features.steps import Steps
from gpu_iforest.jobs.history import History
from gpu_iforest.tables import Batch

NAMES = ["flow", "shake", "heat"]
STUCK, SHAKEN = slice(1000, 1200), slice(2000, 2200)


def series(rows, seed, faulty=False):
    rng, time = np.random.default_rng(seed), np.arange(rows)
    x = rng.normal(size=(rows, 3))
    x[:, 1] = np.sin(time / 3.1) + 0.1 * x[:, 1]
    if faulty:
        x[STUCK, 0] = 0.1
        x[SHAKEN, 1] = np.sin(time[SHAKEN] / 1.7) + 0.1 * rng.normal(size=200)
    return x


def settled(fault, window=32):
    return slice(fault.start + window, fault.stop)


@pytest.mark.parametrize("window", [16, 32, 100])
def test_faults_of_normal_readings_are_found_and_named(window):
    model, x = (
        WindowIsolationForest(window=window, random_state=0).fit(series(5000, 0)),
        series(3000, 1, True),
    )
    alerts, sensors = model.predict(x) == -1, model.explain(x[:2200]).argmax(axis=1)
    for sensor, fault in enumerate((STUCK, SHAKEN)):
        assert alerts[settled(fault, window)].mean() > 0.95
        assert (sensors[settled(fault, window)] == sensor).mean() > 0.95
    assert (model.predict(series(20_000, 2)) == -1).mean() < 0.01


def test_columns_do_not_depend_on_batches_or_on_other_groups():
    x, windows, rng = series(600, 0), Windows(3, 21), np.random.default_rng(0)
    x[rng.random(x.shape) < 0.02] = np.nan
    groups, history = rng.integers(2, size=600).astype(np.int16), History(Steps(), windows)
    parts = np.split(np.arange(600), [1, 5, 30, 31, 400])
    source = SimpleNamespace(is_newest_first=False)
    batches = [Batch(source, x[part], None, part, {}, None) for part in parts]
    columns = np.concatenate([history.advance(batch, groups[batch.rows])[1] for batch in batches])
    for group in (0, 1):
        np.testing.assert_array_equal(columns[groups == group], windows.on()(x[groups == group]))
    np.testing.assert_allclose(windows.on()(x)[20, 3:6], np.nanmean(x[:21], axis=0))


def test_too_few_rows_name_the_window():
    with pytest.raises(InputError, match="window of 32"):
        WindowIsolationForest().fit(series(40, 0))


def test_options_of_other_forests_are_refused():
    with pytest.raises(InputError, match="alpha"):
        windows_for(Settings("window", options={"alpha": 1}), 3)


@pytest.mark.parametrize("by", [[], ["--by", "pump"]])
def test_the_command_line_remembers_the_window(tmp_path, by):
    def run(*words):
        done = subprocess.run(
            [sys.executable, "-m", "gpu_iforest", *words], cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    x = series(3000, 1, True)
    for name, rows in (("train", series(4000, 0)), ("new", x)):
        pd.DataFrame(rows, columns=NAMES).assign(pump="a").to_parquet(tmp_path / f"{name}.parquet")
    run("fit", "train.parquet", "-o", "m.npz", "--window", "32", *by)
    extras = ("--explain", "1", "--events", "events.csv", "--report", "report.html")
    run("score", "m.npz", "new.parquet", "-o", "out.parquet", *extras)
    found, model = pd.read_parquet(tmp_path / "out.parquet"), gpu_iforest.load(tmp_path / "m.npz")
    expected = (model["a"] if by else model).anomaly_score(pd.DataFrame(x, columns=NAMES))
    np.testing.assert_array_equal(found["anomaly_score"], expected)
    assert set(found["top_sensor_1"][settled(STUCK)]) == {"flow"}
    assert {"flow", "shake"} <= set(pd.read_csv(tmp_path / "events.csv")["top_sensor_1"])
    assert "Top sensors: shake" in run("explain", "m.npz", "new.parquet", "--row", "2100")
