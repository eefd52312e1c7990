"""Which columns are meters, what a meter may do, and what happens when one stops counting."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.features import steps as steps_module
from gpu_iforest.features.meters import meter_fields
from gpu_iforest.features.steps import Steps
from gpu_iforest.tables import Schema
from tests.cli.conftest import invoke

ROW = np.arange(1000)
NOISE = np.random.default_rng(0).normal(0, 0.03, 1000)
WARMING = (40 + ROW / 50).round(1)


@pytest.fixture
def alerts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def alerts(reference, later):
        for name, values in (("reference.csv", reference), ("later.csv", later)):
            pd.DataFrame({"x": values}).to_csv(name, index=False)
        invoke("fit", "reference.csv", "-o", "m.npz")
        assert "no new reading" not in invoke("score", "m.npz", "later.csv", "-o", "out.csv").stderr
        return pd.read_csv("out.csv").is_anomaly[1:].astype(bool)

    return alerts


@pytest.mark.parametrize("noise", [0, NOISE])
def test_a_gross_value_alerts_while_it_stays(alerts, noise):
    found = alerts(WARMING, np.where(ROW < 900, WARMING + 20, 500 + noise))
    assert found.loc[900:].mean() > 0.95
    assert not found.loc[:899].any()


@pytest.mark.parametrize("reference", [WARMING, 40 + 0.3 * ROW[:60] + NOISE[:60]])
def test_a_bearing_may_settle_and_cool(alerts, reference):
    later = 30 + 28 * np.exp(-np.maximum(ROW - 300, 0) / 100) + NOISE
    assert alerts(reference.round(2), later.round(2)).sum() < 10


def test_an_idle_meter_is_quiet_again_after_a_dropout():
    levels = np.array([[900.0, 901, 0, 0, 901, 901, 901]]).T
    assert Steps((0,), ranges={0: (0, 100, 1)}).of(levels)[-2:, 0].tolist() == [0, 0]


KWH = 1000 + np.random.default_rng(1).uniform(2, 3, 1000).cumsum()


def fitted(reference):
    return Schema(("x",), **meter_fields({"x": [reference]})).stepped_features


@pytest.mark.parametrize(
    ("readings", "is_meter"),
    [
        (KWH, True),
        (KWH % 15, True),
        (1200 + ROW // 400, True),
        (np.where(ROW % 300 > 295, 0, KWH), True),
        (np.linspace(0.2, 0.35, 1000).round(2), False),
        (np.repeat([50, 52, 55, 57], 250), False),
        (np.repeat([1450, 1452, 1455, 1457], 250), False),
        (np.where(ROW % 20 < 10, 0, KWH[ROW // 20]), False),
        (ROW // 10 % 24, False),
        (ROW[:2], False),
    ],
)
def test_a_meter_is_a_column_that_counts(readings, is_meter):
    assert bool(fitted(readings).places) == is_meter


@pytest.mark.parametrize("later", [9.99, -9999, 0.55])
def test_a_sensor_that_merely_rose_keeps_its_range(alerts, later):
    assert alerts(np.linspace(0.2, 0.35, 1000).round(2), np.full(50, later)).all()


@pytest.mark.parametrize(
    "rows",
    [
        np.delete(ROW, 500),
        np.insert(ROW, 500, 500),
        np.r_[:510, 500:1000],
        np.r_[:500, 501, 500, 502:1000],
        ROW[::7],
    ],
    ids=["lost", "repeated", "overlapping", "swapped", "coarser"],
)
@pytest.mark.parametrize("modulus", [np.inf, 5000, 100])
def test_a_meter_takes_no_odd_step_for_its_rows_or_a_wrap(rows, modulus):
    levels = (KWH[rows, None] + 2500) % modulus
    steps = fitted(KWH).of(levels, elapsed=np.diff(rows, prepend=np.nan))
    assert not ((steps < 2) | (steps > 3)).any()
    assert np.isnan(steps).mean() < 0.03 or len(rows) < 200


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("modulus", [np.inf, 250])
def test_ten_times_the_rate_shows_however_often_a_meter_wraps(modulus, every):
    levels = 10 * KWH[::every, None] % modulus
    steps = fitted(KWH % modulus).of(levels, elapsed=np.full(len(levels), float(every)))
    assert (steps > 6).mean() > 0.9 and not (steps <= 6).any()


def test_counting_excuses_no_reading_below_zero_or_past_a_wrap():
    assert (fitted(KWH).of(np.full((3, 1), -9999.0)) < -9999).all()
    assert (fitted(KWH % 250).of(KWH[:, None]) > 250).all()
    assert (fitted(KWH).of(1e6 + KWH[:, None])[1:] <= 3).all()


@pytest.mark.parametrize("seed", range(4))
def test_steps_need_no_more_rows_than_they_say(monkeypatch, seed):
    monkeypatch.setattr(steps_module, "REACH", 90)
    random = np.random.default_rng(seed)
    moves = random.choice([0, 1, -1, 300, -300], 600, p=[0.1 + seed / 4, 0.81 - seed / 4, 0.05, 0.03, 0.01])
    levels = np.where(random.random(600) < 0.1, np.nan, 50.0 + moves.cumsum())[:, None]
    elapsed = random.choice([1, 1, 1, 1, 0, 1.3, 2.7, -1, np.nan], 600)
    steps, first = Steps((0,), ranges={0: (40, 60, 1)}), 0
    for end, expected in enumerate(steps.of(levels, elapsed=elapsed), 1):
        assert_array_equal(steps.of(levels[first:end], elapsed=elapsed[first:end])[-1], expected)
        first = end - steps.needed(levels[first:end])
