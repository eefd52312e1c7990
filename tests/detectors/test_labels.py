"""fit(X, labels=...)."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline

import gpu_iforest
from gpu_iforest import (
    DataWarning,
    ExtendedIsolationForest,
    GeneralizedIsolationForest,
    InputError,
    RobustIsolationForest,
)

KINDS = [
    RobustIsolationForest,
    ExtendedIsolationForest,
    partial(ExtendedIsolationForest, normals="node", n_estimators=30),
    partial(GeneralizedIsolationForest, n_estimators=30),
]
every_kind = pytest.mark.parametrize("kind", KINDS)


def noise(rows, seed, features=12):
    return np.random.default_rng(seed).normal(size=(rows, features))


def faults(rows, seed):
    """No odder than healthy rows often are, but all odd in the same way."""
    x = noise(rows, seed)
    x[:, :3] = [2.2, -2.2, 2.2] + 0.3 * x[:, :3]
    return x


def labelled(rows=3000):
    x, labels = noise(rows, 0), np.zeros(rows, int)
    x[-10:], labels[-10:], labels[:10] = faults(10, 1), -1, 1
    return x, labels


def precision(model, odd):
    x = np.vstack([odd, noise(3000, 9)])
    return average_precision_score(np.arange(len(x)) < len(odd), model.anomaly_score(x))


@every_kind
@pytest.mark.parametrize("rows", [200, 300_000])
def test_ten_known_anomalies_find_their_kind_among_any_number_of_rows(kind, rows):
    x, labels = labelled(rows)
    plain, steered = kind(random_state=0).fit(x), kind(random_state=0).fit(x, labels=labels)
    assert precision(plain, faults(60, 2)) < 0.5 < 0.8 < precision(steered, faults(60, 2))
    assert steered.path_length(x[-10:]).max() < 0.3 * np.median(steered.path_length(x[:100]))
    assert np.array_equal(steered.predict(x[labels != 0]), labels[labels != 0])
    assert np.mean(steered.predict(noise(5000, 3)) == -1) < 0.01


def test_the_robust_forest_still_flags_other_kinds_of_fault():
    x, labels = labelled()
    model = RobustIsolationForest(random_state=0).fit(x, labels=labels)
    assert (model.predict(noise(50, 2) + 12 * np.eye(12)[7]) == -1).all()


@every_kind
def test_unlabelled_faults_do_not_lift_the_threshold_over_the_known_ones(kind):
    x, labels = labelled()
    x[100:3000:50] = faults(58, 4)
    model = kind(random_state=0).fit(x, labels=labels)
    assert np.mean(model.predict(x[-10:]) == -1) >= 0.9
    assert np.mean(model.predict(noise(5000, 3)) == -1) < 0.005
    assert model.detector_.calibration.flagged == pytest.approx(np.mean(model.predict(x[:-10]) == -1))


@every_kind
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("distance", [6, 1000])
def test_known_normal_rows_and_their_like_do_not_isolate_early(kind, distance):
    x, labels = labelled(100_000)
    mode = 0.3 * noise(30, 5) + distance * np.eye(12)[5:8].sum(axis=0)
    x[:10] = mode[:10]
    steered = kind(random_state=0).fit(x, labels=labels)
    assert np.mean(kind(random_state=0).fit(x[10:]).predict(mode) == -1) > 0.9
    assert (steered.predict(mode) == 1).all()
    assert steered.path_length(mode[:10]).min() > np.quantile(steered.path_length(x[10:2000]), 0.25)


@pytest.mark.parametrize("code", [-9999, 1e30, np.inf])
def test_a_far_known_normal_reading_does_not_blind_its_sensor(code):
    x, labels = labelled()
    x[:3, 7] = code
    model = RobustIsolationForest(random_state=0).fit(x, labels=labels)
    assert (model.predict(x[:3]) == 1).all()
    for fault in (-20, 20):
        assert (model.predict(noise(20, 2) + fault * np.eye(12)[7]) == -1).all()


def test_a_known_normal_reading_between_off_and_on_is_no_alert():
    x, labels = noise(50_000, 0, 3), np.zeros(50_000)
    x[::2, 0] += 3000
    x[1, 0], x[3], labels[1], labels[3] = 1500, 9, 1, -1
    assert list(RobustIsolationForest(random_state=0).fit(x, labels=labels).predict(x[[1, 3]])) == [1, -1]


@pytest.mark.parametrize("contamination", ["auto", 0.01])
def test_known_anomalies_stay_out_of_the_scaling_envelope_and_threshold(contamination):
    x, labels = noise(2000, 0), np.repeat([0, -1], [1800, 200])
    x[1800:, 0] += 9
    model = RobustIsolationForest(contamination=contamination, random_state=0).fit(x, labels=labels)
    clean = RobustIsolationForest(random_state=0).fit(x[:1800]).detector_.forest
    forest = model.detector_.forest
    assert np.array_equal(forest.scaling.scale, clean.scaling.scale)
    assert np.array_equal(forest.envelope.high, clean.envelope.high)
    assert (model.predict(x[1800:]) == -1).all()
    assert np.sum(model.predict(x[:1800]) == -1) == (1 if contamination == "auto" else 18)


@every_kind
@pytest.mark.filterwarnings("error")
def test_a_steered_model_has_the_same_bits_everywhere(kind, tmp_path):
    x, labels = labelled(500)
    x[-1, 4], x[-2, 5], x[-3], x[0, 1], x[1, 2] = np.nan, np.inf, np.nan, np.nan, -np.inf
    model = kind(random_state=0, backend="cpu").fit(x, labels=labels)
    model.save(tmp_path / "model.npz")
    again = kind(random_state=0, backend="numpy").fit(sparse.csr_array(x), labels=pd.Series(labels))
    for other in (gpu_iforest.load(tmp_path / "model.npz", "numpy"), again):
        assert np.array_equal(other.anomaly_score(x), model.anomaly_score(x), equal_nan=True)
        assert other.threshold_ == model.threshold_
    assert model.explain(faults(20, 2)).mean(axis=0)[:3].sum() > 0.5


@every_kind
def test_y_and_unknown_labels_change_nothing(kind):
    x, labels = labelled(30)
    plain = kind(random_state=0).fit(x).anomaly_score(x)
    for how in ({"y": labels}, {"labels": np.zeros(30)}, {"labels": [None, np.nan, 0] * 10}):
        assert np.array_equal(kind(random_state=0).fit(x, **how).anomaly_score(x), plain)


@every_kind
@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
@pytest.mark.parametrize("shape", [(2, 1), (5, 2), (9, 40), (60, 1)])
def test_tiny_and_fully_labelled_inputs_fit(kind, shape):
    x, labels = noise(shape[0], 0, shape[1]), np.where(np.arange(shape[0]), 1, -1)
    x[0] += 20
    scores = kind(random_state=0).fit(x, labels=labels).anomaly_score(x)
    assert scores[0] == scores.max()


def test_steered_normals_keep_to_the_extension_level():
    x, labels = labelled()
    model = ExtendedIsolationForest(extension_level=0, random_state=0).fit(x, labels=labels)
    assert model.extension_level_ == 0
    assert precision(model, faults(60, 2)) > 0.8


def test_labels_pass_through_pipelines_and_fit_predict():
    x, labels = labelled(500)
    direct = RobustIsolationForest(random_state=0).fit_predict(x, labels=labels)
    piped = make_pipeline(RobustIsolationForest(random_state=0)).fit(x, robustisolationforest__labels=labels)
    assert np.array_equal(piped.predict(x), direct)
    assert (direct[-10:] == -1).all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, -1], r"shape \(4,\)"),
        ([0, 2, -1, 0], "got 2"),
        ([0, 0.5, -1, 0], "got 0.5"),
        ([True, False, False, False], "must be numbers"),
        (pd.Series([True, None, False, False]), "must be numbers"),
        (["fault", "", "", ""], "must be numbers"),
        ([-1, -1, -1, 1], "at most half"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        RobustIsolationForest().fit(noise(4, 0), labels=labels)


def test_labels_that_could_be_fault_flags_are_queried():
    with pytest.warns(DataWarning, match="If 1 means a fault"):
        RobustIsolationForest().fit(noise(50, 0), labels=np.arange(50) // 45)
