"""The sensors and the severity of events and rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from gpu_iforest.detectors import Settings
from gpu_iforest.health.events import SAMPLED
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import ReadOptions, reader


def pump(rows, seed=1, machines=None):
    rng = np.random.default_rng(seed)
    load, noise = np.sin(np.arange(rows) / 40) + rng.normal(0, 0.2, rows), rng.normal(size=(4, rows))
    table = pd.DataFrame({"time": pd.date_range("2026-01-01", periods=rows, freq="min")})
    if machines:
        table["machine"] = np.resize(machines, rows)
    return table.assign(
        flow=50 + 10 * load + noise[0],
        power=20 + 4 * load + noise[1] / 2,
        heat=70 + noise[2],
        hum=3 + noise[3] / 10,
    )


def fitted(folder, method="robust", machines=None):
    pump(4000, 0, machines).to_parquet(folder / "healthy.parquet")
    settings, by = (
        Settings(method=method, n_estimators=30, random_state=0),
        ReadOptions(by=machines and "machine"),
    )
    fit_files([folder / "healthy.parquet"], folder / "model.npz", settings, by)
    return folder / "model.npz"


def scored(folder, table, **options):
    table.to_parquet(folder / "in.parquet")
    outputs = {"output": str(folder / "out.parquet"), "events": str(folder / "events.parquet")}
    score_files(folder / "model.npz", [folder / "in.parquet"], ScoreOptions(**outputs | options))
    return pd.read_parquet(outputs["output"]), pd.read_parquet(outputs["events"])


def three_faults(machines=None):
    """Hum starts it, heat fills it, and power has its worst row."""
    table = pump(3000, machines=machines)
    table.loc[1000:1019, "hum"] += 2
    table.loc[1020:1999, "heat"] += 15
    table.loc[1501, "power"] += 90
    return table


@pytest.mark.parametrize("method", ["robust", "temporal"])
def test_an_event_names_the_sensors_of_its_onset_its_span_and_its_peak(tmp_path, method):
    fitted(tmp_path, method)
    table = three_faults()
    rows, events = scored(tmp_path, table, severity=True, explain=1)
    event = events.loc[events.alerts.idxmax()]
    assert (event.onset_sensor_1, event.span_sensor_1) == ("hum", "heat")
    assert event.severity_sensor == "power" and event.top_sensor_1 == rows.top_sensor_1[event.peak_row - 1]
    assert method == "robust" or event.onset_view_1 == rows.top_view_1[1000]
    assert event.onset_reading_1 == table.hum[1000] and event.onset_expected_1 == pytest.approx(3, abs=0.1)
    assert event.span_reading_1 > 85 and event.span_expected_1 == pytest.approx(70, abs=1)
    assert event.severity == rows.severity[event.start_row - 1 : event.end_row].max() > 100


def test_the_expected_reading_is_what_the_other_sensors_predict(tmp_path):
    fitted(tmp_path)
    table = pump(500)
    at = table.flow.idxmax()
    true, table.loc[at, "power"] = table.power[at], 20
    _, events = scored(tmp_path, table)
    event = events[events.peak_row == at + 1].iloc[0]
    rank = 1 if event.span_sensor_1 == "power" else 2
    assert event[f"span_reading_{rank}"] == 20
    assert event[f"span_expected_{rank}"] == pytest.approx(true, abs=1.5)


@pytest.mark.parametrize(
    "method", ["robust", "temporal", "standard", "extended", "generalized", "deep", "functional", "window"]
)
def test_severity_counts_standard_deviations_where_the_score_has_saturated(tmp_path, method):
    fitted(tmp_path, method)
    table, at, sizes = pump(1500), [300, 600, 900, 1200], np.array([10, 100, 1000, 10_000])
    table.loc[at, "heat"] = 70 + sizes
    table.loc[50, ["flow", "power", "heat", "hum"]] = np.nan
    rows, _ = scored(tmp_path, table, severity=True)
    np.testing.assert_allclose(rows.severity[at], sizes, rtol=0.15)
    assert 1 < rows.severity.median() < 2
    assert (rows.severity.isna() == rows.anomaly_score.isna()).all()


@pytest.mark.parametrize("method", ["robust", "temporal"])
def test_batches_change_neither_events_nor_their_order(tmp_path, monkeypatch, method):
    fitted(tmp_path, method, ["a", "b", "c"])
    table = three_faults(["a", "b", "c"])
    table.loc[7::91, "hum"] += 3
    _, whole = scored(tmp_path, table, merge_gap="3")
    monkeypatch.setattr(reader, "CHUNK_CELLS", 300)
    monkeypatch.setattr("gpu_iforest.pipeline.readings.FLEET_ROWS_EACH", 1)
    pd.testing.assert_frame_equal(scored(tmp_path, table, merge_gap="3")[1], whole, check_exact=True)
    assert whole.start_row.is_monotonic_increasing and len(whole) > 10


def test_a_long_event_costs_a_few_explanations(tmp_path, monkeypatch):
    fitted(tmp_path)
    table, explained, shares = pump(5000), [], Scorer.shares
    monkeypatch.setattr(Scorer, "shares", lambda *args: explained.append(len(args[2])) or shares(*args))
    assert len(scored(tmp_path, table.assign(heat=table.heat + 20))[1]) == 1
    assert SAMPLED / 2 < sum(explained) <= SAMPLED + 4


@pytest.mark.parametrize("gap", ["10", "30min"])
def test_events_across_runs_with_a_state_are_those_of_one_file(tmp_path, gap):
    fitted(tmp_path, machines=["a", "b"])
    table, options = three_faults(["a", "b"]), {"merge_gap": gap}
    table.loc[2900:, ["flow", "power", "heat", "hum"]] = 50, 20, 70, 3
    whole = scored(tmp_path, table, **options)[1]
    options["state"] = str(tmp_path / "state.npz")
    nights = [scored(tmp_path, table[at : at + 600], **options)[1] for at in range(0, 3000, 600)]
    whole, nights = (
        each.drop(columns=["start_row", "end_row", "peak_row"]).sort_values("start_time", ignore_index=True)
        for each in (whole, pd.concat(each for each in nights if len(each)))
    )
    pd.testing.assert_frame_equal(nights, whole, check_exact=True)
    assert (whole.alerts >= 500).sum() == 2


def test_a_recovery_is_not_an_events_worst_reading(tmp_path):
    table = pump(9000).assign(heat=lambda rows: 755 + lfilter([0.4], [1, -0.99], rows.heat - 70))
    table[:8000].to_parquet(tmp_path / "healthy.parquet")
    fit_files(
        [tmp_path / "healthy.parquet"], tmp_path / "model.npz", Settings("temporal", 30, random_state=0)
    )
    table.loc[8500:8519, "heat"] -= np.linspace(0, 50, 20)
    event = scored(tmp_path, table[8000:])[1].nlargest(1, "alerts").iloc[0]
    assert event.span_reading_1 == table.heat.min()
