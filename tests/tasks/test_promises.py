"""The promises of docs/fitting.md that are about jobs, and what `fit` and `info` say of a reference."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gpu_iforest
from gpu_iforest import DataWarning
from gpu_iforest.detectors import METHODS, Settings
from gpu_iforest.jobs import ScoreOptions, detect_files, fit_files
from gpu_iforest.tasks.fit import sample as sampling
from gpu_iforest.tasks.info import fact_lines, model_facts
from tests.estimators.test_promises import SIGNALS, Plant
from tests.plant import SETTINGS, save

AUTO = replace(SETTINGS, method="auto")


@pytest.fixture(params=range(3))
def plant(request):
    return Plant(request.param)


def table(plant, first):
    x = plant.read(np.c_[first, plant.rng.normal(size=(len(first), 2))])
    return pd.DataFrame(x, columns=["heat", "flow", "load"])


def timed(rows, method="auto"):
    """For "auto", with the times that make it the temporal forest."""
    return rows.assign(time=pd.date_range("2026", periods=len(rows), freq="s")) if method == "auto" else rows


def ordered(plant, rows):
    # Up and down again, since a column that only rises is watched by its steps.
    rising = rows.sort_values("heat").iloc[np.r_[0 : len(rows) : 2, len(rows) - 1 : 0 : -2]]
    return (rows, rising, rows.sample(frac=1, random_state=0))[plant.order]


@pytest.fixture
def fit(tmp_path):
    def fit(rows, settings=SETTINGS):
        """The model's path, and the warnings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            fit_files([save(rows, tmp_path / "reference.parquet")], tmp_path / "m.npz", settings)
        return tmp_path / "m.npz", " ".join(str(each.message) for each in caught)

    return fit


def anomalies(summary):
    return [finding.message for finding in summary.findings if finding.kind == "anomaly"]


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_no_method_passes_a_reading_a_whole_range_out(fit, score, method):
    for seed, signal in enumerate(["cycle", "long tail", "coarse"]):
        plant = Plant(seed)
        heat = SIGNALS[signal](plant.rng, 600)
        model, _ = fit(
            timed(ordered(plant, table(plant, heat)), method),
            Settings(method, n_estimators=8, random_state=0),
        )
        heat[300] = heat.max() + np.ptp(heat) if seed % 2 else heat.min() - np.ptp(heat)
        summary = score(timed(table(plant, heat), method), model)
        alerts = pd.read_parquet(model.with_name("out.parquet")).is_anomaly
        assert alerts[300] or any(message.startswith("heat ") for message in anomalies(summary))


@pytest.mark.parametrize("signal", ["bell", "coarse", "cycle"])
@pytest.mark.parametrize("rising", [True, False])
def test_a_sensor_that_the_reference_is_sorted_by_is_no_meter(plant, fit, score, signal, rising):
    heat = SIGNALS[signal](plant.rng, 1000)
    rows = timed(table(plant, heat)).sort_values("heat", ascending=rising, kind="stable")
    model, _ = fit(rows, AUTO)
    score(timed(table(plant, np.full(50, heat.max() + np.ptp(heat)))), model)
    assert pd.read_parquet(model.with_name("out.parquet")).is_anomaly.all()


@pytest.mark.parametrize("reading", [1e4, 500])
def test_a_gross_reading_is_not_laid_to_the_sensor_behind_other_alerts(fit, score, reading):
    plant = Plant(0)
    heat = plant.rng.normal(size=4000) + 1000 * plant.rng.integers(2, size=4000)
    model, _ = fit(table(plant, heat))
    heat[7] = reading
    rows = table(plant, heat)
    rows.loc[500::400, "flow"] = 5
    (message,) = anomalies(score(rows, model))
    assert message.startswith("heat read") and "flow" not in message


@pytest.mark.parametrize("method", ["robust", "standard", "auto"])
@pytest.mark.parametrize("rare", ["flag", "spikes", "between levels", "slow swing"])
def test_a_model_finds_nothing_in_its_own_reference(plant, fit, score, method, rare, monkeypatch):
    rng, count = plant.rng, 200_000
    few = rng.choice(count, 3, replace=False)
    heat = np.zeros(count) if rare == "flag" else rng.normal(size=count)
    if rare == "between levels":
        heat += 1000 * rng.integers(2, size=count)
    elif rare == "slow swing":
        heat = 1e-3 * heat + 40 * np.exp(-((np.linspace(-50, 50, count)) ** 2) / 20)
        few = []
    else:
        monkeypatch.setattr(sampling, "MOST_ROWS", 10_000)  # extremes are kept from every row that is read
    heat[few] = {"flag": 1, "spikes": 25}.get(rare, 400)
    rows = timed(ordered(plant, table(plant, heat)), method)
    model, _ = fit(rows, Settings(method, n_estimators=25, random_state=0))
    assert not anomalies(score(rows, model, backend="cpu"))


@pytest.mark.parametrize(
    "share, visits, ramp", [(0.04, 1, 0), (0.19, 1, 0), (0.04, 1, 9), (0.04, 3, 0), (0.3, 1, 0)]
)
@pytest.mark.parametrize("method", ["auto", "temporal"])
def test_detect_flags_a_far_level_that_is_visited_once(plant, tmp_path, share, visits, ramp, method):
    away, length = np.zeros(6000), round(6000 * share / visits)
    for visit in range(visits):
        start = (
            2000 * visit + plant.rng.integers(10, 1000)
            if visits > 1
            else (10, 3000, 6000 - length)[plant.order]
        )
        away[start - ramp : start], away[start : start + length] = np.arange(ramp) / max(ramp, 1), 1
    path = save(timed(table(plant, plant.rng.normal(size=6000) + 100 * away)), tmp_path / "in.parquet")
    summary = detect_files(
        [path], replace(SETTINGS, method=method), ScoreOptions(str(tmp_path / "out.parquet"))
    )
    alerts = pd.read_parquet(tmp_path / "out.parquet").is_anomaly
    fault = visits == 1 and share < 0.2
    assert bool(anomalies(summary)) == fault and alerts[away == 0].mean() < (
        0.01 if method == "auto" else 0.03
    )
    mode = 0.05 if method == "auto" else 0.5  # In time, the jump to a mode is a surprise.
    assert alerts[away == 1].all() if fault else alerts[away == 1].mean() < mode


def test_detect_flags_each_of_several_far_levels(plant, tmp_path):
    away = np.repeat([0, 1, 0, -1, 0], [500, 450, 800, 450, 800])
    rows = table(plant, plant.rng.normal(size=3000) + 100 * away)
    rows["load"] += 100 * (np.arange(3000) // 300 * 7 % 10)  # ten settings, each used once
    summary = detect_files(
        [save(rows, tmp_path / "in.parquet")], AUTO, ScoreOptions(str(tmp_path / "out.csv"))
    )
    alerts = pd.read_csv(tmp_path / "out.csv").is_anomaly
    assert anomalies(summary) and alerts[away != 0].all() and alerts[away == 0].mean() < 0.01


def test_info_shows_the_limits_that_the_model_keeps(fit):
    rng = np.random.default_rng(0)
    speed = 1000.0 * rng.integers(3, size=3000) + rng.uniform(-3, 3, 3000)
    times = pd.date_range("2026-03-01", periods=3000, freq="min")
    rows = pd.DataFrame({"time": times, "speed": speed, "heat": rng.normal(20, 1, 3000)})
    path, said = fit(rows.sample(frac=1, random_state=0))
    facts, model = json.loads(json.dumps(model_facts(path), allow_nan=False)), gpu_iforest.load(path)
    assert not said and facts["reference"] == model.reference_
    assert "reference: 3,000 rows from 2026-03-01 00:00:00 to 2026-03-03 01:59:00" in fact_lines(facts)
    assert np.allclose(facts["sensors"]["speed"]["levels"], [[-3, 3], [997, 1003], [1997, 2003]], atol=0.1)
    assert model.limits_["heat"].items() <= facts["sensors"]["heat"].items()
    low, high = model.limits_["heat"]["alert_limits"]
    edges = pd.DataFrame({"speed": 0.0, "heat": [low - 0.01, low + 0.5, high - 0.5, high + 0.01]})
    paths = model.path_length(edges)
    assert paths[0] < paths[1] / 10 and paths[3] < paths[2] / 10


@pytest.mark.parametrize(
    "signal, rows, settings, warning",
    [
        ("bell", 200, SETTINGS, "too short for its threshold"),
        (
            "bell",
            500,
            Settings("window", n_estimators=8, options={"window": 32}),
            "too short for a window of 32",
        ),
        ("ramp", 2000, SETTINGS, "heat was still drifting"),
        ("bell", 500, AUTO, "too short for its threshold"),
        ("ramp", 2000, AUTO, "heat was still drifting"),
        ("cycle", 2000, AUTO, ""),
        ("cycle", 2000, SETTINGS, ""),
        ("on and off", 2000, SETTINGS, ""),
    ],
)
def test_fit_warns_of_a_poor_reference(fit, signal, rows, settings, warning):
    plant = Plant(0)
    _, said = fit(timed(table(plant, SIGNALS[signal](plant.rng, rows)), settings.method), settings)
    assert warning in said and bool(said) == bool(warning)
