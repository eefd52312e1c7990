from dataclasses import replace

import numpy as np
import pytest

import gpu_iforest
from gpu_iforest import DataWarning, InputError
from gpu_iforest.detectors import Model, Settings, fit
from gpu_iforest.features.steps import Steps
from gpu_iforest.jobs import ScoreOptions, detect_files, fit_files
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Readings
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.fit import sample as sampling
from tests.plant import SENSORS, SETTINGS, frame, load, save


def sampled(members, step, room=4000):
    """The row numbers that each group keeps, and the most rows ever held."""
    sample, most = sampling.Sample(1, seed=3, fleet=True), 0
    sample.room = room
    rows = np.arange(len(members), dtype=float)[:, None]
    for start in range(0, len(rows), step):
        readings = replace(
            Readings.of_array(rows[start : start + step]), groups=members[start : start + step]
        )
        sample.add(block := Preparer(Steps()).prepare(readings), block.values)
        most = max(most, sample._held)
    return {group: kept[:, 0].astype(int).tolist() for group, kept in sample.take()}, most


def test_the_sample_is_even_ordered_and_the_same_for_any_batches():
    members = np.zeros(100_000, np.int16)
    kept, most = sampled(members, 999)
    assert kept == sampled(members, 100_000)[0]
    assert len(kept[0]) == 4000 and kept[0] == sorted(set(kept[0])) and most <= 5000
    assert np.abs(np.bincount(np.array(kept[0]) // 10_000) - 400).max() < 80


def test_small_groups_keep_every_row_and_large_ones_share_the_rest():
    members = np.repeat(np.arange(4, dtype=np.int16), [80_000, 30, 20_000, 970])
    kept, most = sampled(members, 777)
    assert kept == sampled(members, 30_000)[0]
    assert [len(rows) for rows in kept.values()] == [1500, 30, 1500, 970] and most <= 5000
    assert all((members[rows] == group).all() for group, rows in kept.items())


def test_files_give_the_model_that_python_does(tmp_path, any_batches):
    table = frame(3000)
    parts = [save(table[:1000], tmp_path / "a.csv"), save(table[1000:].iloc[:, ::-1], tmp_path / "b.parquet")]
    fit_files(parts, tmp_path / "model.npz", SETTINGS)
    loaded, direct = gpu_iforest.load(tmp_path / "model.npz"), fit(table[SENSORS].to_numpy(), SETTINGS)
    assert list(loaded.feature_names_in_) == SENSORS
    assert np.array_equal(loaded.anomaly_score(table[SENSORS]), direct.evaluate(table[SENSORS].to_numpy()))
    assert Model.load(tmp_path / "model.npz").detector.threshold == direct.threshold


def test_a_numeric_contamination_is_the_exact_share(tmp_path):
    settings = Settings(n_estimators=20, contamination=0.02, random_state=0)
    summary = detect_files(
        [save(frame(5000), tmp_path / "a.csv")], settings, ScoreOptions(f"{tmp_path}/o.csv")
    )
    assert load(tmp_path / "o.csv").is_anomaly.sum() == 100
    assert "5,000 rows set the threshold" in summary.fitted.lines()[1]


def test_a_fleet_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_iforest.pipeline.readings.MAX_GROUPS", 2)
    path = save(frame(300, machines=list("abc")), tmp_path / "a.csv")
    with pytest.raises(InputError, match="limit of 2 groups"):
        fit_files([path], tmp_path / "m.npz", SETTINGS, ReadOptions(by="machine"))


def test_tiny_groups_get_one_warning_between_them(tmp_path):
    path = save(frame(60, machines=list("abc")), tmp_path / "a.csv")
    with pytest.warns(DataWarning, match=r"in group \w, \w, \w: fewer than 50 rows"):
        fit_files([path], tmp_path / "m.npz", SETTINGS, ReadOptions(by="machine"))


def test_an_empty_period_is_named(tmp_path):
    with pytest.raises(InputError, match="no row between --since"):
        path = save(frame(50), tmp_path / "a.csv")
        fit_files([path], tmp_path / "m.npz", SETTINGS, ReadOptions(since="2030-01-01"))
