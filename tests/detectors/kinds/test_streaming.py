"""The streaming forest follows lasting changes, ignores brief ones, and resumes exactly."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import InputError, ModelFileError, StreamingIsolationForest, load

WINDOW = 3000
SHIFT = np.array([10.0, 0, 0, 0])


def forest(**settings):
    return StreamingIsolationForest(**{"window": WINDOW, "random_state": 0, **settings})


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 4))


def flagged(model, rows):
    return np.mean(model.predict(rows) == -1)


def streamed(model, rows, batch):
    results = [model.score_and_learn(rows[at : at + batch]) for at in range(0, len(rows), batch)]
    return [np.concatenate(part) for part in zip(*results, strict=True)]


@pytest.mark.parametrize("window", [600, WINDOW])
@pytest.mark.parametrize("phase", [0, 0.16, 0.18, 0.32])
def test_a_lasting_shift_becomes_normal_within_a_window(window, phase):
    model, probes = forest(window=window).partial_fit(noise(int((1 + phase) * window))), noise(1000, 9)
    assert flagged(model, probes + SHIFT) > 0.99
    model.partial_fit(noise(window, 1) + SHIFT)
    assert flagged(model, probes + SHIFT) < 0.02
    assert flagged(model, probes) > 0.99


@pytest.mark.parametrize("length", [1, 30, 450])
@pytest.mark.parametrize("start", [3300, 3990])
def test_a_brief_fault_is_not_learnt(start, length):
    rows, probes = noise(7000), noise(500, 9)
    rows[start : start + length] += SHIFT
    model = forest()
    for at in range(0, len(rows), 1000):
        model.partial_fit(rows[at : at + 1000])
        assert model.anomaly_score(probes + SHIFT).min() > 0.9
        assert flagged(model, probes) < 0.02


@pytest.mark.parametrize("contamination, low, high", [("auto", 0.0002, 0.003), (0.05, 0.03, 0.07)])
def test_false_alarms_hold_steady_over_many_windows(contamination, low, high):
    _, alerts = forest(contamination=contamination).score_and_learn(noise(40_000))
    assert low < alerts[20_000:].mean() < high


def test_batch_size_and_backend_change_nothing():
    rows = noise(3200)
    rows[::50], rows[1::7, 2] = np.nan, np.nan
    rows[2000:] += SHIFT
    expected = streamed(forest(backend="numpy"), rows, len(rows))
    for batch in (1, 100, 777):
        assert_array_equal(streamed(forest(backend="cpu"), rows, batch), expected)


def test_each_row_is_scored_before_it_is_learnt_and_the_warm_up_not_at_all():
    rows, learner = noise(2100), forest()
    scores, alerts = forest().score_and_learn(rows)
    assert np.isnan(scores[:512]).all() and not alerts[:512].any()
    for start, end in [(0, 3), (3, 100), (100, 512), (512, 1000), (1000, 2000), (2000, 2100)]:
        if start >= 512:
            assert_array_equal(learner.anomaly_score(rows[start:end]), scores[start:end])
        learner.partial_fit(rows[start:end])


def test_only_the_oldest_trees_are_replaced():
    model, probes = forest().fit(noise(2000)), noise(50, 9)
    before = model.path_length(probes, per_tree=True)
    assert_array_equal(model.partial_fit(noise(999, 1)).path_length(probes, per_tree=True), before)
    after = model.partial_fit(noise(1, 2)).path_length(probes, per_tree=True)
    assert_array_equal(after[:, :25], before[:, 25:])
    assert after.shape == before.shape and not np.array_equal(after[:, 25:], before[:, :25])


@pytest.mark.parametrize("stop", [100, 700, 2345])
@pytest.mark.parametrize("start", ["partial_fit", "score_and_learn", "fit"])
def test_a_file_and_a_pickle_resume_exactly(tmp_path, start, stop):
    rows, model = noise(4200), forest(random_state=None, n_estimators=9)
    getattr(model, start)(rows[:stop])
    copies = [pickle.loads(pickle.dumps(model))]
    model.save(tmp_path / "state.npz")
    copies.append(load(tmp_path / "state.npz"))
    expected = model.score_and_learn(rows[stop:])
    for copy in copies:
        assert_array_equal(copy.score_and_learn(rows[stop:]), expected)
        assert copy.threshold_ == model.threshold_


def test_memory_is_constant_and_the_callers_rows_are_not_kept():
    model, buffer, sizes = forest(window=600), np.empty((300, 4)), []
    for seed in range(8):
        buffer[:] = noise(300, seed)
        sizes.append(len(pickle.dumps(model.partial_fit(buffer))))
    assert max(sizes[4:]) < 1.05 * max(sizes[:4])
    whole = forest(window=600).partial_fit(np.vstack([noise(300, seed) for seed in range(8)]))
    assert_array_equal(model.anomaly_score(buffer), whole.anomaly_score(buffer))


def test_a_threshold_set_by_hand_lasts_until_the_next_renewal():
    model = forest().partial_fit(noise(1000))
    model.threshold_ = 0.1
    assert model.score_and_learn(noise(1001, 1))[1].tolist() == [True] * 1000 + [False]
    assert model.threshold_ > 0.5


def test_fit_starts_afresh():
    used, probes = forest().partial_fit(noise(1500) + SHIFT), noise(1500, 9)
    assert_array_equal(*(one.fit(noise(600)).score_and_learn(probes) for one in (used, forest())))


def test_it_explains_and_traces_by_name():
    frame = pd.DataFrame(noise(2000), columns=list("abcd"))
    model, odd = forest().partial_fit(frame), frame[:5] + SHIFT[::-1]
    assert (model.explain(odd).argmax(axis=1) == 3).all()
    trace = model.trace(odd[:1], tree=40)
    assert trace.tree == 40
    assert trace.path_length == pytest.approx(model.path_length(odd, per_tree=True)[0, 40])
    assert model.feature_importances_.sum() == pytest.approx(1)
    with pytest.raises(InputError, match="0 to 49"):
        model.trace(odd[:1], tree=50)
    with pytest.raises(ValueError, match="feature names"):
        model.partial_fit(frame[list("dcba")])


@pytest.mark.parametrize("window", [10, 1000.0, None, 10**12])
def test_a_bad_window_is_named(window):
    with pytest.raises(InputError, match="window"):
        forest(window=window).partial_fit(noise(10))


def test_a_state_that_contradicts_itself_is_refused():
    detector = forest().fit(noise(100)).detector_
    for damage in ({"held": noise(1000)}, {"held": np.zeros((1, 3))}, {"generations": []}, {"grown": -1}):
        with pytest.raises(ModelFileError):
            replace(detector, **damage)


def test_the_default_window_holds_a_daily_cycle_and_follows_a_step():
    minutes = np.arange(16_000)[:, None]
    rows = (
        0.3 * noise(len(minutes))
        + np.sin(2 * np.pi * minutes / 1440 + np.arange(4))
        + SHIFT * (minutes >= 8000)
    )
    _, alerts = StreamingIsolationForest(random_state=0).score_and_learn(rows)
    assert alerts[4500:8000].mean() < 0.01 and alerts[8000:8700].all() and alerts[12_500:].mean() < 0.01
