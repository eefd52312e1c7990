"""Columns that never fell in training, when they stop behaving as a meter does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.features import steps as steps_module
from gpu_iforest.features.steps import Steps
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


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_steps_need_no_more_rows_than_they_say(monkeypatch, seed, backwards):
    monkeypatch.setattr(steps_module, "REACH", 90)
    random = np.random.default_rng(seed)
    moves = random.choice(
        [0, 1, -1, 300, -300], (600, 1), p=[0.1 + seed / 4, 0.81 - seed / 4, 0.05, 0.02, 0.02]
    )
    levels = np.where(random.random((600, 1)) < 0.1, np.nan, 50.0 + moves.cumsum(axis=0))
    steps = Steps((0,), ranges={0: (40, 60, 1)})
    whole, tail = steps.of(levels, backwards), levels[:0]
    for row, expected in zip(levels, whole, strict=True):
        tail = np.vstack([tail, row])
        assert_array_equal(steps.of(tail, backwards)[-1], expected)
        tail = tail[-steps.needed(tail) :]
