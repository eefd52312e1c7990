"""Sliding windows."""

import numpy as np
import pytest

from gpu_iforest import InputError, WindowIsolationForest
from gpu_iforest.detectors import Settings, fit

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


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_the_past_begins_afresh_at_each_start(backend):
    detector, x = fit(series(2000, 0), Settings("window", 10, random_state=0)), series(60_000, 1)
    starts, at = np.array([5, 100, 110]), np.array([0, 5, 35, 36, 99, 100, 141, 50_000, 59_999])
    apart = np.concatenate([detector.evaluate(part, "score", backend) for part in np.split(x, starts)])
    assert detector.history == 31
    np.testing.assert_array_equal(detector.evaluate(x, "score", backend, starts=starts), apart)
    standalone = detector.standalone(x, at, starts)
    np.testing.assert_array_equal(detector.alone.evaluate(standalone, "score", backend), apart[at])


def test_too_few_rows_name_the_window():
    with pytest.raises(InputError, match="window of 32"):
        fit(series(40, 0), "window")
    with pytest.warns(UserWarning, match="judged alone, as a window of 200"):
        WindowIsolationForest(window=200).fit(series(400, 0))


def test_options_of_other_forests_are_refused():
    with pytest.raises(InputError, match="alpha"):
        fit(series(500, 0), Settings("window", options={"alpha": 1}))
