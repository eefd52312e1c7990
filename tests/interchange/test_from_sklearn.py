"""A forest moved from scikit-learn scores and alerts as it did there."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import gpu_iforest
from gpu_iforest import InputError, from_sklearn


def readings(rows=600, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6)) * [1, 1e3, 1e-3, 1, 1, 1] + [0, 0, 0, 1e6, 0, 0]
    x[:, 1:][rng.random((rows, 5)) < missing] = np.nan
    return x


def fitted(x, weights=None, **options):
    return ensemble.IsolationForest(**{"n_estimators": 15, "random_state": 0} | options).fit(x, None, weights)


def assert_same(theirs, x, backend="numpy"):
    ours = from_sklearn(theirs, backend)
    assert ours.offset_ == theirs.offset_
    assert_allclose(ours.score_samples(x), theirs.score_samples(x), rtol=0, atol=1e-6)
    assert_array_equal(ours.predict(x), theirs.predict(x))
    assert_array_equal(ours.decision_function(x) < 0, theirs.predict(x) < 0)


@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_features": 2},
        {"max_features": 0.9, "bootstrap": True},
        {"contamination": 0.05},
        {"weights": np.arange(600) % 4},
        *({"max_samples": samples} for samples in (1, 2, 3, 100, 1.0)),
    ],
    ids=lambda options: ",".join(options),
)
def test_scores_and_alerts_are_theirs(options, missing):
    x = readings(missing=missing)
    assert_same(fitted(x, **options), np.vstack([x, readings(missing=0.2, seed=1)]))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_values_on_and_beside_a_cut_go_their_way(backend):
    theirs, rows = fitted(readings()), []
    for tree in (estimator.tree_ for estimator in theirs.estimators_):
        cut, single = tree.threshold[0], np.float32(tree.threshold[0])
        for value in (cut, single, *np.nextafter(single, np.float32([-np.inf, np.inf])), np.inf, -np.inf):
            rows.append(readings(1)[0])
            rows[-1][tree.feature[0]] = value
    assert_same(theirs, np.array(rows), backend)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinite_training_readings():
    x = readings(200, missing=0.2)
    x[::7, 1], x[::9, 2], x[::11, 2] = -np.inf, np.inf, -np.inf
    assert_same(fitted(x), x)


@pytest.mark.parametrize("seed", range(6))
def test_rows_tied_with_the_threshold_are_no_alerts(seed):
    x = np.random.default_rng(seed).integers(3, size=(500, 2)).astype(float)
    theirs = fitted(x, contamination=0.2, random_state=seed)
    assert (theirs.decision_function(x) == 0).any()
    assert_same(theirs, x)


def test_sparse_rows_and_added_trees():
    x = sparse.csr_array(sparse.random_array((300, 40), density=0.1, random_state=0).toarray())
    assert_same(fitted(x, warm_start=True).set_params(n_estimators=20, max_samples=20).fit(x), x)


def test_an_empty_row_has_no_score():
    assert np.isnan(from_sklearn(fitted(readings())).anomaly_score(np.full((1, 6), np.nan))).all()


def test_it_saves_with_its_names_and_parameters(tmp_path):
    frame = pd.DataFrame(readings(), columns=list("abcdef"))
    theirs = fitted(frame, contamination=0.1, max_features=3)
    from_sklearn(theirs).save(tmp_path / "model.npz")
    ours = gpu_iforest.load(tmp_path / "model.npz")
    assert ours.get_params() == theirs.get_params() | {"backend": "auto"}
    assert list(ours.feature_names_in_) == list("abcdef")
    assert_array_equal(ours.predict(frame), theirs.predict(frame))


def test_usual_ranges_and_scores_are_estimated_from_the_trees():
    x = readings(5000)
    x[:, 4], x[:, 5] = np.exp(x[:, 4]), 7
    theirs = fitted(x, n_estimators=100)
    detector = from_sklearn(theirs).detector_
    ranks = (x[:, None, :5] < detector.usual[:, :5]).mean(axis=0)
    assert_allclose(ranks[1], 0.5, atol=0.06)
    assert_allclose(ranks[[0, 2]].T, [[0.01, 0.99]] * 5, atol=0.015)
    assert np.isnan(detector.usual[:, 5]).all()
    assert detector.calibration.rows == 0
    assert abs(np.median(detector.calibration.scores) + np.median(theirs.score_samples(x))) < 0.01


def test_other_things_are_refused():
    with pytest.raises(NotFittedError):
        from_sklearn(ensemble.IsolationForest())
    with pytest.raises(InputError, match="last step"):
        from_sklearn(make_pipeline(fitted(readings())))
