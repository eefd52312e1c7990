from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.utils.validation import has_fit_parameter

import gpu_iforest
from gpu_iforest import DataWarning, TemporalIsolationForest, WindowIsolationForest
from gpu_iforest.forest.temporal import HISTORY, RECENT


def readings(rows, sensors=6, seed=0, memory=0.0):
    noise = np.random.default_rng(seed).normal(size=(rows + 200, sensors))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)[200:]


@cache
def fitted(memory=0.0, sensors=6):
    return TemporalIsolationForest(random_state=0).fit(readings(6000, sensors, memory=memory))


def awkward(rows, sensors=6):
    """With gaps, an empty row, lone and lasting wild readings, and a small lasting fault."""
    x = readings(rows, sensors, seed=1, memory=0.9)
    x[np.random.default_rng(2).random(x.shape) < 0.1 / sensors] = np.nan
    x[100], x[126:131, -1], x[200, 0], x[255, 0], x[300, -1] = np.nan, 50, np.inf, -3e38, 1e-40
    x[350:500, 0] += 2
    return x


def events(alerts):
    return np.count_nonzero(np.diff(np.flatnonzero(alerts), prepend=-99) > 10)


@pytest.mark.parametrize("memory", [0.0, 0.9])
def test_steady_readings_give_about_one_false_event_in_a_thousand_rows(memory):
    alerts = fitted(memory).predict(readings(60_000, seed=3, memory=memory)) == -1
    assert 0.2 < events(alerts) / 60 <= 1.5
    assert alerts.mean() < 2 * fitted(memory).detector_.calibration.expected


FAULTS = {
    "stuck": (lambda x, t: x[0] + 0 * t, 12, "movement"),
    "vibration": (lambda x, t: x + 2 * np.sin(2.1 * t), 40, "movement"),
    "shift": (lambda x, t: x + 1, 128, "surprise"),
    "ramp": (lambda x, t: x + t / 200, 220, "surprise"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_is_found_and_named(fault):
    change, delay, view = FAULTS[fault]
    x = readings(500, seed=4)
    x[100:, 2] = change(x[100:, 2], np.arange(400))
    alerts = fitted().predict(x) == -1
    assert alerts[100 : 100 + delay].any() and alerts[-100:].mean() > 0.9
    shares = {name: each[alerts].mean(axis=0) for name, each in fitted().explain_views(x).items()}
    assert max(shares, key=lambda name: shares[name][2]) == view
    assert sum(shares.values()).argmax() == 2
    np.testing.assert_allclose(sum(shares.values()), fitted().explain(x)[alerts].mean(axis=0))


def test_a_spike_within_the_range_alerts_on_its_own_row():
    x = readings(300, seed=5, memory=0.99)
    x[200, 4] -= 2 * np.sign(x[200, 4])
    assert abs(x[200, 4]) < 2
    assert fitted(0.99).predict(x)[[199, 200]].tolist() == [1, -1]
    assert fitted(0.99).explain_views(x)["surprise"][200, 4] > 0.5


def test_a_lone_wild_reading_leaves_the_rows_after_it_alone():
    x = readings(300, seed=5, memory=0.9)
    x[200, 1] = -9999
    scores = fitted(0.9).anomaly_score(x)
    assert scores.argmax() == 200 and (scores[205:260] <= fitted(0.9).threshold_).all()
    assert fitted(0.9).explain_views(x)["level"][200, 1] > 0.5


@pytest.mark.parametrize("sensors", [1, 6, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_cpu_gives_the_oracles_bits(sensors, dtype):
    detector, starts = fitted(0.9, sensors).detector_, [122, 128, 500, 503, 1000]
    x = awkward(60_000 // max(sensors, 6) + 400, sensors).astype(dtype)
    for output in ("score", "path"):
        expected = detector.evaluate(x, output, "numpy", starts=starts)
        for rows in (x, np.asfortranarray(x)):
            np.testing.assert_array_equal(detector.evaluate(rows, output, "cpu", starts=starts), expected)
    assert np.array_equal(np.isnan(expected), np.isnan(x).all(axis=1))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_result_depends_on_a_bounded_past(backend):
    detector, x = fitted(0.9).detector_, awkward(800)
    whole = detector.evaluate(x, backend=backend)
    for row in range(HISTORY, 800, 7):
        last = detector.evaluate(x[row - HISTORY : row + 1], backend=backend)[-1]
        np.testing.assert_array_equal(last, whole[row])
    apart = [detector.evaluate(part, backend=backend) for part in np.split(x, [3, 400])]
    np.testing.assert_array_equal(
        detector.evaluate(x, backend=backend, starts=[3, 400]), np.concatenate(apart)
    )


def test_a_fresh_start_causes_no_alert_and_its_rows_are_judged_on_their_level():
    detector, x = fitted(0.99).detector_, readings(80_000, seed=6, memory=0.99)
    x = x.reshape(200, 400, -1)[:, :40].reshape(8000, -1)
    alerts = detector.evaluate(x, starts=np.arange(0, 8000, 40)) > detector.threshold
    assert alerts.mean() < 0.02 and (detector.evaluate(x) > detector.threshold).mean() > 0.1
    x[2, 3] = 30
    level = detector.alone.evaluate(x[:RECENT])
    assert np.array_equal(np.argsort(detector.evaluate(x[:RECENT])), np.argsort(level))
    assert (detector.evaluate(x[:RECENT]) > detector.threshold).tolist() == [
        row == 2 for row in range(RECENT)
    ]


def test_missing_readings_cause_no_alert_and_hide_no_other_fault():
    x = readings(16_000, seed=7, memory=0.9)
    x[1:, 1] = x[:-1, 0] + 0.05 * x[1:, 1]  # One sensor follows another, which then fails.
    model, later = TemporalIsolationForest(random_state=0).fit(x[:6000]), x[6000:]
    later[:, 0] = np.nan
    later[np.random.default_rng(0).random(later.shape) < 0.05] = np.nan
    assert events(model.predict(later) == -1) <= 15
    later[5000:, 4] = 0.3
    assert (model.predict(later)[5050:] == -1).mean() > 0.8


def test_a_reference_full_of_gaps_gives_a_quiet_model():
    x = readings(16_000, seed=8, memory=0.9)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    x[:, 5], x[np.arange(len(x)) % 10 > 0, 4] = np.nan, np.nan
    assert events(TemporalIsolationForest(random_state=0).fit(x[:6000]).predict(x[6000:]) == -1) <= 15


def test_labelled_faults_are_not_learnt_and_steer():
    x, labels = readings(8000, seed=9), np.zeros(8000, int)
    for start in range(500, 8000, 1000):
        x[start : start + 100, 3], labels[start : start + 100] = 0.2, -1
    model = TemporalIsolationForest(random_state=0).fit(x[:6000], labels=labels[:6000])
    alerts = model.predict(x[6000:]) == -1
    assert alerts[labels[6000:] == -1].mean() > 0.85 and alerts[:500].mean() < 0.02


def test_contamination_flags_that_share_of_the_training_rows():
    x = readings(3000)
    assert (TemporalIsolationForest(contamination=0.05, random_state=0).fit_predict(x) == -1).sum() == 150


def test_it_saves_and_counts_its_trees(tmp_path):
    fitted().save(tmp_path / "model.npz")
    loaded, x = gpu_iforest.load(tmp_path / "model.npz"), awkward(600)
    np.testing.assert_array_equal(loaded.anomaly_score(x), fitted().anomaly_score(x))
    assert loaded.path_length(x, per_tree=True).shape == (600, 100)


@pytest.mark.parametrize("sensors", [6, 70])
def test_onnx_gives_the_same_bits(sensors):
    runtime = pytest.importorskip("onnxruntime")
    model = fitted(0.9, sensors)
    session = runtime.InferenceSession(model.to_onnx(dtype="float64").SerializeToString())
    for x in (awkward(700, sensors), awkward(700, sensors)[:3]):
        scores, alerts = session.run(None, {"readings": x})
        np.testing.assert_array_equal(scores, model.anomaly_score(x))
        np.testing.assert_array_equal(alerts, model.predict(x) == -1)


@pytest.mark.parametrize("forest", [TemporalIsolationForest, WindowIsolationForest])
def test_too_few_rows_are_judged_alone_with_a_warning(forest):
    with pytest.warns(DataWarning, match="judged alone, as .* needs"):
        model = forest(random_state=0).fit(x := readings(50))
    np.testing.assert_array_equal(model.anomaly_score(x[::-1])[::-1], model.anomaly_score(x))
    assert (model.predict(x + 20) == -1).all() and not has_fit_parameter(model, "sample_weight")
    assert model.feature_importances_.sum() == pytest.approx(1) and model.trace(x[:1])


def test_rows_that_are_judged_alone_are_explained_by_their_level():
    with pytest.warns(DataWarning, match="judged alone"):
        model = TemporalIsolationForest(n_estimators=5, random_state=0).fit(x := readings(50))
    np.testing.assert_equal(model.explain_views(x), {"level": model.explain(x)})


def flagged(model, x):
    return np.mean(model.predict(x) == -1)


@pytest.mark.parametrize("rows, share", [(1000, 0.6), (5000, 0.15), (5000, 0.3)])
def test_whole_rows_after_a_reference_full_of_gaps_raise_no_flood(rows, share):
    x = readings(rows + 4000, 8, memory=0.5)
    x[:rows][np.random.default_rng(0).random((rows, 8)) < share] = np.nan
    assert flagged(TemporalIsolationForest(random_state=0).fit(x[:rows]), x[rows:]) < 0.01


def test_a_short_gappy_reference_gives_about_a_false_event_in_as_many_rows():
    """A fresh period outdoes the oddest of 600 rows about once in 600, as the manual says of short ones.

    One such reference may be lucky or not, so the bound is on the mean of several.
    """
    alerts = []
    for seed in range(8):
        x = readings(4600, 8, seed, memory=0.5)
        x[:600][np.random.default_rng(seed).random((600, 8)) < 0.3] = np.nan
        alerts.append(TemporalIsolationForest(random_state=seed).fit(x[:600]).predict(x[600:]) == -1)
    assert np.mean([events(each) for each in alerts]) <= 4000 / 600
    assert np.mean(alerts) < 0.01


@pytest.mark.parametrize("rows, read", [(500, 100), (5000, 150), (5000, 2000)])
def test_a_sensor_that_starts_late_raises_no_flood(rows, read):
    x = readings(rows + 4000, memory=0.5)
    x[: rows - read, 0] = np.nan
    assert flagged(TemporalIsolationForest(random_state=0).fit(x[:rows]), x[rows:]) < 0.01


@pytest.mark.parametrize("flicker", [0.002, 0.02, 0.3])
def test_a_last_digit_is_no_evidence(flicker):
    x = readings(6000)
    x[:, 0] = 21.61 - 0.01 * (np.random.default_rng(0).random(6000) < flicker)
    model, later = TemporalIsolationForest(random_state=0).fit(x[:4000]), x[4000:]
    for reading in (21.60, 21.61, 21.62, 21.60 + 0.01 * (np.arange(2000) % 2)):
        later[:, 0] = reading
        assert flagged(model, later) < 0.05
    later[:, 0] = 21.70
    assert flagged(model, later) == 1


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
@pytest.mark.parametrize("sentinel", [-9999, 1e30])
def test_sentinels_in_the_reference_hide_no_fault(sentinel):
    x = readings(5000)
    x[:3000:100, 1] = sentinel
    model = TemporalIsolationForest(random_state=0).fit(x[:3000])
    assert (model.predict(x[:3000])[::100] == -1).all() and flagged(model, x[3000:]) < 0.01
    assert flagged(model, x[3000:] + 20 * (np.arange(6) == 1)) == 1


@pytest.mark.parametrize("unit, zero", [(1, 0), (-1e-9, 0), (1e6, 1e12)])
def test_a_reading_a_range_out_or_between_levels_alerts_on_its_row(unit, zero):
    x = readings(4000, memory=0.9)
    x[:, 0] = np.array([0, 900, 1500, 3000])[np.arange(4000) // 100 % 4] + x[:, 0]
    x[:, 1] += np.linspace(0, 30, 4000)
    model = TemporalIsolationForest(random_state=0).fit(x * unit + zero)
    beyond = x[:, 1].max() + np.ptp(x[:, 1]) * np.array([1, 2, 30, 1e6])
    for sensor, values in ((0, [450, 1200, 2000]), (1, beyond)):
        scores = []
        for value in values:
            probe = x[:250].copy()
            probe[[0, -1], sensor] = value
            scores.append(model.anomaly_score(probe * unit + zero)[[0, -1]])
        assert np.min(scores) > model.threshold_
    assert np.diff(scores, axis=0).min() > -0.005


@pytest.mark.parametrize("tail", ["student", "lognormal", "mostly zero"])
def test_long_tails_do_not_flood(tail):
    rng, shape = np.random.default_rng(0), (25_000, 64)
    x = {
        "student": lambda: rng.standard_t(3, shape),
        "lognormal": lambda: rng.lognormal(size=shape),
        "mostly zero": lambda: (rng.random(shape) < 0.05) * rng.exponential(size=shape),
    }[tail]()
    assert flagged(TemporalIsolationForest(random_state=0).fit(x[:5000]), x[5000:]) <= 0.003


def test_a_flag_that_is_seldom_set_is_no_more_than_chance():
    rng = np.random.default_rng(0)
    x = np.c_[rng.random(25_000) < 0.003, rng.normal(size=(25_000, 5))]
    assert events(TemporalIsolationForest(random_state=0).fit(x[:5000]).predict(x[5000:]) == -1) / 20 <= 1.5


@pytest.mark.parametrize("reading", [400, -9999])
def test_a_lasting_wild_reading_is_not_blamed_on_the_forecasts_that_it_upsets(reading):
    x = readings(600, seed=5, memory=0.9)
    x[:, 1], x[300:, 4] = reading, 0.2
    shares = fitted(0.9).explain(x)
    assert shares[:300, 1].min() > 0.5
    assert np.delete(shares[400:].mean(axis=0), [1, 4]).sum() < 0.05 < shares[400:, 4].mean()
