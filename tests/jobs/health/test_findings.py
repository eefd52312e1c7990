from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest

from gpu_iforest import from_sklearn
from gpu_iforest.detectors import Model, Settings
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.jobs.groups import Runs
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.findings import FindingRules
from gpu_iforest.jobs.health.silence import Silences
from tests.jobs.plant import SENSORS, SETTINGS, frame, save


def kinds(summary):
    return {finding.kind for finding in summary.findings}


@pytest.mark.parametrize("method", ["robust", "extended", "standard"])
def test_a_clean_million_rows_pass_and_one_gross_reading_does_not(score, tmp_path, method):
    settings = Settings(method, n_estimators=25, random_state=0)
    fit_files([save(frame(10_000), tmp_path / "healthy.parquet")], tmp_path / "m.npz", settings)
    table = frame(1_000_000, 1)
    clean = score(table, tmp_path / "m.npz", backend="cpu")
    assert clean.total.alerts.sum() > 100 and not clean.findings
    table.loc[123_456, "heat"] = 40
    assert kinds(score(table, tmp_path / "m.npz", backend="cpu")) == {"anomaly"}


def test_a_reading_between_off_and_on_is_gross(score, tmp_path):
    healthy, later = (t.assign(heat=t.heat + 3000 * (t.flow > 10)) for t in (frame(9000), frame(200_000, 1)))
    fit_files([save(healthy, tmp_path / "a.parquet")], tmp_path / "m.npz", SETTINGS)
    assert not score(later, tmp_path / "m.npz", backend="cpu").findings
    later.loc[77, "heat"] = 2900
    assert kinds(score(later, tmp_path / "m.npz", backend="cpu")) == {"anomaly"}


@pytest.mark.parametrize("method", ["robust", "standard"])
def test_a_skewed_sensors_long_tail_is_not_gross(score, tmp_path, method):
    healthy, later = (
        table.assign(heat=np.exp(table.heat - 10)) for table in (frame(9000), frame(200_000, 1))
    )
    if method == "standard":  # a whole range out, its trees may raise no alert, and that is a finding
        later["heat"] = later.heat.clip(upper=1.8 * healthy.heat.max())
    fit_files([save(healthy, tmp_path / "a.parquet")], tmp_path / "m.npz", replace(SETTINGS, method=method))
    assert not score(later, tmp_path / "m.npz", backend="cpu").findings


@pytest.mark.parametrize(
    ("rows", "alerts", "found"),
    [(10**6, 3000, False), (10**8, 300_000, False), (10**6, 5000, True), (100, 2, False), (100, 15, True)],
)
def test_the_share_of_alerts_allows_for_a_thresholds_own_noise(model, rows, alerts, found):
    counts = Counts.empty(1, 3)
    counts.scored[:], counts.alerts[:] = rows, alerts
    assert bool(list(FindingRules(Model.load(model)).too_many(counts))) == found


def test_a_lasting_mild_fault_is_found_though_its_share_is_small(score):
    table = frame(200_000, 1)
    table.loc[5000:5199, SENSORS] = 13.3
    (finding,) = score(table, backend="cpu").findings
    assert finding.message.startswith("200 rows in a row are alerts")


@pytest.mark.parametrize(
    ("rows", "columns", "value", "message"),
    [
        (slice(None), "heat", np.nan, "readings of heat are missing"),
        (slice(200, None), "heat", np.nan, "readings of heat are missing"),
        (slice(None), "heat", 10.0, "heat never changes"),
        (slice(50, None), "heat", 10.0, "heat had no new reading"),
        (slice(100, 300), "heat", 10.0, "heat had no new reading"),
        (slice(350, None), "heat", np.nan, "heat had no new reading"),
        (slice(None), SENSORS, np.nan, "no row could be scored"),
    ],
)
def test_a_dead_sensor_does_not_pass_for_healthy(score, rows, columns, value, message, any_batches):
    table = frame(500, 1)
    table.loc[rows, columns] = value
    (finding,) = score(table).findings
    assert finding.kind == "blind" and message in finding.message


@pytest.mark.parametrize("batch", [7, 100, 3000])
def test_silences_are_those_of_a_plain_count_however_rows_are_batched(batch):
    rng = np.random.default_rng(batch)
    groups = rng.choice([-1, 0, 1, 2], 3000, p=[0.1, 0.6, 0.28, 0.02]).astype(np.int16)
    readings = rng.choice([np.nan, 1, 2], (3000, 2), p=[0.2, 0.7, 0.1])
    silences = Silences(3, 2, step=3)
    for start in range(0, 3000, batch):
        runs = Runs.of(groups[start : start + batch])
        silences.add(runs.gathered(readings[start : start + batch]), runs)
    for group, sensor in np.ndindex(3, 2):
        probes = readings[groups == group, sensor][::3]
        silent = np.isnan(probes) | (np.diff(probes, prepend=np.nan) == 0)
        assert silences.longest[group, sensor] == 3 * max(sum(run) for _, run in groupby(silent))


def test_a_short_dropout_is_no_dead_sensor(score):
    table = frame(20_000, 1)
    table.loc[5000:5300, "heat"] = np.nan
    assert not score(table).findings


def test_one_machines_sensor_that_freezes_is_found(score, fleet, any_batches):
    table = frame(3000, 1, machines=[7, 8, 9])
    table.loc[(table.machine == 8) & (table.index > 600), "flow"] = 110.0
    (finding,) = score(table, fleet).findings
    assert finding.message.startswith("flow in machine 8 had no new reading")


def test_no_rows_do_not_pass_for_healthy(score):
    assert kinds(score(frame(0))) == {"blind"}


def test_one_machines_dead_sensor_is_found(score, fleet):
    table = frame(900, 1, machines=[7, 8, 9])
    table.loc[table.machine == 9, "flow"] = np.nan
    assert "flow in machine 9" in score(table, fleet).findings[0].message


def test_sensors_that_were_always_sparse_or_steady_are_not_dead(score, tmp_path):
    def plant(seed):
        table = frame(5000, seed)
        return table.assign(
            heat=table.heat.where(table.index % 10 == 0),
            valve=1.5,
            flow=table.flow.round(1).where(table.index % 400 < 250).ffill(),
        )

    fit_files([save(plant(0), tmp_path / "a.parquet")], tmp_path / "m.npz", SETTINGS)
    assert not score(plant(1), tmp_path / "m.npz").findings


@pytest.mark.parametrize("noise", [0.2, 1, 100])
def test_an_imported_forest_expects_about_the_share_that_it_flags(tmp_path, noise):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 1)) + noise * rng.normal(size=(3000, 8))
    from_sklearn(IsolationForest(n_estimators=50, random_state=0).fit(rows)).save(tmp_path / "m.npz")
    np.save(tmp_path / "healthy.npy", rows)
    np.save(tmp_path / "noisy.npy", rows * 1.6)
    healthy, noisy = (
        score_files(tmp_path / "m.npz", [tmp_path / name], ScoreOptions(f"{tmp_path}/out.csv")).to_dict()
        for name in ("healthy.npy", "noisy.npy")
    )
    assert abs(healthy["expected_share"] - healthy["flagged_share"]) < 0.12 and not healthy["findings"]
    assert any("of rows are alerts" in finding["message"] for finding in noisy["findings"])
