"""The ensemble copes with members whose scale, sign and tail differ."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.cluster import DBSCAN
from sklearn.compose import make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpu_iforest import (
    DataWarning,
    DetectorEnsemble,
    InputError,
    IsolationForest,
    RobustIsolationForest,
    load,
)

X, FRESH = (np.random.default_rng(seed).normal(size=(3000, 3)) for seed in (0, 1))


class Distance(BaseEstimator):
    """scikit-learn's convention: lower is odder."""

    def __init__(self, scale=1.0, offset=0.0, power=1):
        self.scale, self.offset, self.power = scale, offset, power

    def fit(self, X, y=None):
        self.center_ = np.mean(X, axis=0)
        return self

    def score_samples(self, X):
        return self.offset - self.scale * np.linalg.norm(X - self.center_, axis=1) ** self.power


class LikePyOD(Distance):
    def fit(self, X, y=None):
        self.decision_scores_ = super().fit(X).decision_function(X)
        return self

    def decision_function(self, X):
        return -self.score_samples(X)


class ByBatch(Distance):
    def score_samples(self, X):
        return super().score_samples(X) - len(X)


def fitted(*detectors, rows=X, **settings):
    return DetectorEnsemble(list(detectors), random_state=0, **settings).fit(rows)


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
@parametrize_with_checks(
    [DetectorEnsemble([RobustIsolationForest(n_estimators=5), IsolationForest(n_estimators=5)])]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "twin",
    [
        Distance(1e-30),
        Distance(1e9, -5e9),
        LikePyOD(),
        make_pipeline("passthrough", LikePyOD(7)),
        ("a", Distance()),
    ],
)
def test_scale_and_sign_do_not_matter(twin):
    rows = np.r_[FRESH, 10 * FRESH[:20]]
    expected = fitted(IsolationForest(), Distance()).anomaly_score(rows)
    assert_allclose(fitted(IsolationForest(), twin).anomaly_score(rows), expected, atol=1e-9)


@pytest.mark.parametrize("combine", ["mean", "max"])
def test_a_gross_reading_outranks_a_mild_one(combine):
    model = fitted(IsolationForest(), Distance(), Distance(power=8), combine=combine)
    rows = np.outer([0, 2, 10, 20, 1e3, 1e9, np.inf], [1, 1, 1])
    scores = model.anomaly_score(rows)
    assert (np.diff(scores) > 0).all() and scores[-1] < 1
    assert (model.predict(rows)[2:] == -1).all()


def test_a_long_tail_does_not_outvote_the_others():
    plain, long = (fitted(RobustIsolationForest(), Distance(power=power)) for power in (1, 12))
    assert np.quantile(np.abs(plain.anomaly_score(FRESH) - long.anomaly_score(FRESH)), 0.995) < 0.005


def test_members_that_flatter_their_training_rows_do_not_flood_new_rows_with_alerts():
    model = fitted(LocalOutlierFactor(n_neighbors=3), EllipticEnvelope(), RobustIsolationForest())
    assert np.mean(model.predict(FRESH) == -1) < 0.005
    assert np.mean(fitted(LocalOutlierFactor(), contamination=0.1).predict(X) == -1) == 0.1


def test_a_row_does_not_depend_on_its_batch_even_if_a_member_does():
    with pytest.warns(DataWarning, match="one row at a time"):
        model = fitted(ByBatch(), RobustIsolationForest())
    assert [model.anomaly_score(row[None])[0] for row in FRESH[:9]] == list(model.anomaly_score(FRESH)[:9])


def test_members_with_nothing_to_say_do_no_harm():
    rows = np.array([[np.nan] * 3, [np.nan, 30, 0], [0, 0, 0]])
    model = fitted(Distance(), Distance(scale=0), RobustIsolationForest(), combine="max")
    assert np.isnan(model.anomaly_score(rows)).tolist() == [True, False, False]
    assert model.predict(rows).tolist() == [1, -1, 1]


@pytest.mark.filterwarnings("error")
def test_pipelines_pick_columns_by_name_and_frozen_members_stay_as_they_are():
    frame = pd.DataFrame(X, columns=list("abc"))
    picking = make_pipeline(make_column_transformer((StandardScaler(), ["a", "b"])), LocalOutlierFactor())
    forest = RobustIsolationForest().fit(frame)
    detector, model = forest.detector_, fitted(picking, FrozenEstimator(forest), rows=frame)
    assert forest.detector_ is detector
    assert model.explain(frame[:5] + np.array([0, 12, 0])).argmax(axis=1).tolist() == [1] * 5


def test_our_forests_have_a_file_and_the_others_pickle(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    ours, mixed = fitted(RobustIsolationForest(), IsolationForest(), rows=frame), fitted(LocalOutlierFactor())
    ours.threshold_ = 0.7
    ours.save(tmp_path / "ours.npz")
    assert_array_equal(load(tmp_path / "ours.npz").decision_function(frame), ours.decision_function(frame))
    assert_array_equal(pickle.loads(pickle.dumps(mixed)).anomaly_score(FRESH), mixed.anomaly_score(FRESH))
    with pytest.raises(InputError, match="LocalOutlierFactor: pickle"):
        mixed.save(tmp_path / "mixed.npz")


def test_mistakes_are_named():
    for detectors, settings, message in [
        ([], {}, "at least one"),
        ([IsolationForest], {}, "must be estimators"),
        ([DBSCAN()], {}, "DBSCAN can't score new rows"),
        ([Distance()], {"combine": "vote"}, "combine"),
    ]:
        with pytest.raises(InputError, match=message):
            fitted(*detectors, **settings)
