"""What the trees are grown from, and what they split on."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from gpu_iforest import ExtendedIsolationForest, InputError, IsolationForest, RobustIsolationForest
from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.growing.statistics import Statistics


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def split_features(model):
    trees = model.detector_.forest.trees
    return [columns[splits] for columns, splits in zip(trees.columns, trees.splits(), strict=True)]


@pytest.mark.parametrize("kind", [IsolationForest, ExtendedIsolationForest, RobustIsolationForest])
def test_training_rows_are_scored_into_the_leaves_that_they_grew(kind, rng):
    gaps = 0 if kind is RobustIsolationForest else 0.05  # it grows on drawn gaps, and scores expected ones
    x = np.where(rng.random((200, 4)) < gaps, np.nan, np.round(rng.normal(size=(200, 4)), 1))
    forest = kind(random_state=0).fit(x).detector_.forest
    *_, (_, _, leaves) = MatmulWalk(forest).steps(forest.prepare(x)[0])
    sizes = forest.trees.sizes.ravel()
    np.testing.assert_array_equal(np.bincount(leaves.ravel(), minlength=len(sizes)), sizes)


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
def test_only_varying_features_are_split_and_evenly(rng, container):
    x = np.zeros((500, 300))
    x[:, [7, 8]] = rng.normal(size=(500, 2))
    counts = np.bincount(np.concatenate(split_features(IsolationForest(random_state=0).fit(container(x)))))
    assert counts[7] + counts[8] == counts.sum()
    assert counts[7] == pytest.approx(counts[8], rel=0.1)


def test_sparse_rows_grow_the_forest_that_dense_ones_do(rng):
    x = rng.normal(size=(400, 30)) * (rng.random((400, 30)) < 0.1)
    for kind in (IsolationForest, ExtendedIsolationForest, RobustIsolationForest):
        one, other = (kind(n_estimators=20, random_state=0).fit(rows) for rows in (x, sparse.coo_matrix(x)))
        np.testing.assert_array_equal(one.decision_function(x), other.decision_function(sparse.csr_array(x)))


def test_wide_sparse_rows_stay_sparse(rng):
    cells = np.repeat(np.arange(5000), 10), rng.integers(200_000, size=50_000)
    x = sparse.csr_array((rng.random(50_000), cells), shape=(5000, 200_000))  # 8 GB if dense
    tracemalloc.start()
    scores = IsolationForest(contamination=0.01, random_state=0).fit(x).anomaly_score(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6
    assert len(np.unique(scores)) > 10
    with pytest.raises(InputError, match="16,384 features"):
        RobustIsolationForest().fit(x)


def test_max_features_limits_each_tree(rng):
    x = rng.integers(2, size=(300, 10))
    model = IsolationForest(max_features=3, random_state=0).fit(x)
    for used, allowed in zip(split_features(model), model.estimators_features_, strict=True):
        assert set(used) == set(allowed)


@pytest.mark.parametrize("level", [0, 2])
def test_the_extension_level_limits_each_normal(rng, level):
    model = ExtendedIsolationForest(extension_level=level, random_state=0).fit(rng.normal(size=(300, 6)))
    assert np.count_nonzero(model.detector_.forest.normals.dense(6), axis=1).max() == level + 1
    with pytest.raises(InputError, match="0 to 5"):
        model.set_params(extension_level=6).fit(rng.normal(size=(300, 6)))


@pytest.mark.parametrize("bootstrap", [False, True])
def test_rows_are_drawn_by_weight(rng, bootstrap):
    weights = np.repeat([0, 1, 3], 2000)
    model = IsolationForest(bootstrap=bootstrap, random_state=0).fit(
        rng.normal(size=(6000, 2)), None, weights
    )
    drawn = np.array(model.estimators_samples_)
    np.testing.assert_allclose(np.bincount(drawn.ravel() // 2000) / drawn.size, [0, 0.25, 0.75], atol=0.02)
    assert any(len(set(rows)) < 256 for rows in drawn) == bootstrap


def test_a_warm_start_keeps_its_trees_and_adds_others(rng):
    x = rng.normal(size=(400, 3))
    model = IsolationForest(n_estimators=5, warm_start=True, random_state=0).fit(x[:50])
    before = model.path_length(x, per_tree=True)
    after = model.set_params(n_estimators=10).fit(x).path_length(x, per_tree=True)
    np.testing.assert_array_equal(after[:, :5], before)
    assert len(np.unique(after, axis=1).T) == len(model.estimators_samples_) == 10
    with pytest.raises(InputError, match="n_estimators"):
        model.set_params(n_estimators=3).fit(x)


@pytest.mark.parametrize("kind", [IsolationForest, ExtendedIsolationForest, RobustIsolationForest])
def test_a_fit_reads_only_its_samples(kind):
    # Ten billion overlapping rows: any pass over them, or any copy, would not finish.
    x = np.lib.stride_tricks.as_strided(np.array([1.0, 2.0]), (10**10, 2), (0, 8))
    with pytest.warns(UserWarning, match="nothing varies"):
        assert kind(random_state=0).fit(x).max_samples_ == 256


@pytest.mark.parametrize(
    "column, sentinels",
    [
        (lambda rng: np.r_[rng.normal(size=990), [-9999] * 5, [-999] * 3, [1e30] * 2], 10),
        (lambda rng: np.r_[np.full(990, 5.0), [-9999] * 10], 10),
        (lambda rng: np.r_[np.zeros(990), np.ones(10)], 0),
        (lambda rng: np.r_[np.zeros(970), rng.lognormal(size=30)], 0),
        (lambda rng: np.r_[rng.normal(0, 0.01, 960), rng.normal(3000, 1, 40)], 0),
        (lambda rng: rng.lognormal(0, 1.5, 1000), 0),
        (lambda rng: np.r_[rng.normal(size=200), [-9.9e37, 9.9e37] * 400], 800),
        (lambda rng: np.repeat([0, 32767.0], 500), 0),
        (lambda rng: np.r_[np.zeros(500), rng.integers(997, 1000, 500)], 0),
    ],
)
def test_sentinels_are_told_from_flags_modes_and_tails(rng, column, sentinels):
    rows = column(rng)[:, None]
    assert Statistics.of(rows).sentinels(rows).sum() == sentinels


@pytest.mark.parametrize("code", [-999.9, 6553.5, -327.68, -7999, 99999.99])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_usual_code_is_a_sentinel_wherever_its_decimal_point_is(code, dtype, rng):
    x = np.where(np.arange(500) < 200, code, rng.normal(20, 1, 500)).astype(dtype)[:, None]
    assert Statistics.of(x).sentinels(x).sum() == 200


@pytest.mark.parametrize(
    ("values", "levels"), [([512.3, 431.8, 603.1, 470.2, 561.9], 1), ([50, 20, 80, 35, 10], 5)]
)
def test_values_that_are_held_once_are_set_points_only_if_round(values, levels):
    assert len(Statistics.of(np.repeat(values, 48)[:, None] * 1.0, levels=True).limits.sensors) == levels


def test_readings_that_pass_through_the_usual_codes_hide_none():
    x = np.r_[np.arange(100_001) / 10, np.full(20_000, -9.9e37)][:, None]
    assert Statistics.of(x).sentinels(x).sum() == 20_000
