"""Which alerts are blamed on a sensor, and which are chance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.ensemble import IsolationForest

from gpu_iforest import Monitor, from_sklearn
from gpu_iforest.detectors import METHODS, Settings
from gpu_iforest.health import charts
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from tests.plant import SENSORS, SETTINGS, frame, save


def kinds(summary):
    return {finding.kind for finding in summary.findings}


@pytest.mark.parametrize("method", ["robust", "extended", "standard"])
def test_a_clean_million_rows_pass_and_one_gross_reading_does_not(score, tmp_path, method):
    settings = Settings(method, n_estimators=25, random_state=0)
    fit_files([save(frame(10_000), tmp_path / "healthy.parquet")], tmp_path / "m.npz", settings)
    table = frame(1_000_000, 1)
    clean = score(table, tmp_path / "m.npz", backend="cpu")
    assert clean.to_dict()["alerts"] > 100 and not clean.findings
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


def test_a_lasting_mild_fault_is_found_though_its_share_is_small(score):
    table = frame(200_000, 1)
    table.loc[5000:5199, SENSORS] += 3.3
    (finding,) = score(table, backend="cpu").findings
    assert finding.kind == "anomaly" and set(finding.sensors) == set(SENSORS)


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
    assert noisy["flagged_share"] > 1.5 * healthy["flagged_share"]


def test_the_charts_are_plain_rolling_figures():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32))
    found = charts.drawn(*[rows.to_numpy().T] * 2, np.zeros(300, bool))
    recent = rows.rolling(32).mean()
    plain = {0: rows, 1: rows.rolling(8).mean(), 2: recent, charts.JUMP: rows - recent.shift()}
    plain[charts.MOVEMENT] = rows.diff().abs().rolling(32).mean().shift() ** 0.5
    for chart, expected in plain.items():
        np.testing.assert_allclose(found[chart].T[40:], expected[40:], atol=1e-5)


@pytest.mark.parametrize("method", list(METHODS))
def test_every_kind_of_forest_has_incidents(score, tmp_path, method):
    settings = Settings(method, 20, random_state=0, options={"window": 8} if method == "window" else {})
    fit_files([save(frame(4000), tmp_path / "healthy.parquet")], tmp_path / "m.npz", settings)
    table = frame(3000, 1)
    assert not score(table, tmp_path / "m.npz").findings
    table.loc[1000:1400, "heat"] += 9
    table.loc[2500, "flow"] = -50
    assert {each.sensor for each in score(table, tmp_path / "m.npz").findings} == {"heat", "flow"}


def test_a_sensor_without_a_reading_is_not_blamed_for_anothers_fault():
    rows = frame(5000).assign(pressure=lambda rows: rows.flow + rows.pressure / 10)
    monitor, later = Monitor(trees=20).fit(rows[:4000]), rows[4000:].copy()
    later.loc[4500:, "flow"] += 20
    assert monitor.score(later, mute="pressure").incidents.sensor.tolist() == ["flow"]


def related(rows, seed):
    """Four sensors that follow one load. Each one's own noise is about a fifth of its spread."""
    load = np.random.default_rng(seed + 100).normal(size=(rows, 1))
    table = frame(rows, seed).assign(time=pd.date_range("2025-01-01", periods=rows, freq="10min"))
    table["power"] = frame(rows, seed + 50).flow
    table[[*SENSORS, "power"]] += 5 * load
    return table


@pytest.fixture(scope="module")
def driven():
    return Monitor(trees=30).fit(related(6000, 0))


@pytest.mark.parametrize("drift", [20, -9999, 1e30, np.inf])
@pytest.mark.parametrize(("size", "rows"), [(16, 3), (6, 100)])
def test_a_related_sensors_trouble_neither_hides_a_fault_nor_moves_its_blame(driven, drift, size, rows):
    table = related(900, 1)
    table.loc[100:, "flow"] += drift
    table.loc[410 : 409 + rows, "heat"] += size
    found = driven.score(table).incidents.query("kind == 'anomaly'")
    assert found.sensor.tolist() == ["flow", "heat"]
    assert table.time[410] <= found.first_page.iloc[1] <= table.time[420]


@pytest.mark.parametrize("wild", [-9999, 1e30, -np.inf])
def test_a_wild_reading_is_told_alone_with_what_was_expected_and_its_whole_severity(driven, wild):
    table = related(400, 1)
    true, table.loc[200, "flow"] = table.flow[200], wild
    (incident,) = driven.score(table).incidents.itertuples()
    assert incident.sensor == "flow" and incident.expected == pytest.approx(true, abs=4)
    assert incident.severity > min(abs(wild) / 2, 1e8)


def test_a_heavy_tail_seldom_pages_in_a_year_after_a_short_reference():
    pages = 0
    for seed in range(4):
        table = frame(10_000, seed).assign(time=pd.date_range("2025-01-01", periods=10_000, freq="h"))
        table["heat"] = np.random.default_rng(seed + 101).standard_t(5, len(table))
        pages += Monitor(trees=30).fit(table[:1344]).score(table[1344:]).incidents.pages.sum()
    assert pages <= 4


@pytest.mark.parametrize("seed", range(3))
def test_the_alerts_that_follow_a_recovery_are_blamed_on_no_other_sensor(seed):
    rng, times = np.random.default_rng(seed), pd.date_range("2025-01-01", periods=14_000, freq="10min")
    values = lfilter([1], [1, -0.9], rng.normal(size=(len(times), 22)), axis=0)
    table = pd.DataFrame(values[:, :2] @ rng.normal(size=(2, 20)) + 0.3 * values[:, 2:], times).add_prefix(
        "s"
    )
    monitor, later = Monitor(trees=30).fit(table[:6000]), table[6000:].copy()
    later["s0"] += 40 * (np.arange(len(later)) % 400 < 150)
    found = monitor.score(later).incidents.query("sensor != 's0'")
    assert not (later.index.get_indexer(found.first_page) % 400 < 182).any()


def test_one_reading_seven_deviations_out_pages_where_the_reference_shows_no_long_tail():
    monitor, table = Monitor(trees=30).fit(related(6000, 0).assign(heat=frame(6000, 7).heat)), related(400, 1)
    table["heat"] = frame(400, 8).heat.mask(table.index == 200, 17)
    assert monitor.score(table).incidents.sensor.tolist() == ["heat"]


@pytest.mark.parametrize("drift", [8, -9999])
def test_a_muted_sensor_passes_a_related_ones_fault_to_no_other(driven, drift):
    table = related(900, 1)
    table.loc[100:, "flow"] += drift
    assert driven.score(table, mute="pressure").incidents.sensor.tolist() == ["flow"]


def test_rows_that_come_further_apart_show_no_jump_in_a_smooth_sensor():
    table = frame(40_000).assign(heat=lambda rows: np.sin(rows.index / 100) + rows.heat / 500)
    table.loc[9000:, "flow"] += 7
    found = Monitor(trees=20).fit(table[:6000]).score(table[6000::10]).incidents
    assert found.query("kind == 'anomaly'").sensor.tolist() == ["flow"]
