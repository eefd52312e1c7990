"""The generalized forest, and the extended forest with a normal per node."""

import numpy as np
import pytest
from scipy import sparse

import gpu_iforest
from gpu_iforest import DataWarning, ExtendedIsolationForest, GeneralizedIsolationForest, InputError
from gpu_iforest.backends.matmul import MatmulWalk
from gpu_iforest.growing import grower

KINDS = [
    (ExtendedIsolationForest, {"normals": "node"}),
    (ExtendedIsolationForest, {"normals": "node", "extension_level": 1}),
    *((GeneralizedIsolationForest, {"directions": rule}) for rule in ("mixed", "top", "any", "random")),
]


def readings(rows=600, features=6):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, features)) @ rng.normal(size=(features, features))


def leaves_reached(forest, x):
    *_, (_, _, node) = MatmulWalk(forest).steps(forest.prepare(x)[0])
    return node


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_backends_files_and_explanations_agree(kind, options, tmp_path):
    x = readings()
    x[::17, 2] = np.nan
    model = kind(n_estimators=20, random_state=0, backend="cpu", **options).fit(x)
    model.save(tmp_path / "model.npz")
    loaded = gpu_iforest.load(tmp_path / "model.npz", backend="numpy")
    assert type(loaded) is kind
    assert loaded.get_params() == model.get_params() | {"backend": "numpy"}
    assert np.array_equal(loaded.anomaly_score(x), model.anomaly_score(x))
    spike = x[1:2] + np.eye(6)[4] * 100
    assert model.anomaly_score(spike) > np.quantile(model.anomaly_score(x), 0.95)
    assert model.explain(spike).argmax() == 4


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_training_rows_reach_their_own_leaves_across_batches(kind, options, monkeypatch):
    monkeypatch.setattr(grower, "BATCH_CELLS", 4000)
    x = readings(100)
    forest = kind(n_estimators=7, random_state=0, **options).fit(x).detector_.forest
    counts = np.bincount(leaves_reached(forest, x).ravel(), minlength=forest.trees.sizes.size)
    assert np.array_equal(counts, forest.trees.sizes.ravel())
    assert np.array_equal(np.sort(forest.trees.columns[forest.trees.splits()]), np.arange(forest.columns))


@pytest.mark.parametrize("features", [6, 30])
@pytest.mark.parametrize(("directions", "highest"), [("top", 3), ("any", 30)])
def test_a_normal_is_a_principal_component_of_its_own_node(features, directions, highest):
    x = readings(64, features)
    model = GeneralizedIsolationForest(directions=directions, n_estimators=30, random_state=0).fit(x)
    forest = model.detector_.forest
    rows, normals = forest.prepare(x)[0], forest.normals.dense(features)
    heap, ranks = leaves_reached(forest, x) % 64 + 64, []
    for tree, node in zip(*np.nonzero(forest.trees.splits()), strict=True):
        own = rows[heap[tree] >> (7 - int(node).bit_length()) == node].astype(float)
        normal = normals[forest.trees.columns[tree, node]]
        cosines = np.abs(np.linalg.svd(own - own.mean(axis=0), full_matrices=False)[2] @ normal)
        assert cosines.max() > 0.98 * np.linalg.norm(normal)
        ranks.append(cosines.argmax())
    assert max(ranks) < highest
    assert set(ranks) >= set(range(min(highest, 6)))


def test_mixed_trees_take_the_rules_in_turn():
    x = readings(200, 8)
    forest = (
        GeneralizedIsolationForest(directions="mixed", n_estimators=90, random_state=0)
        .fit(x)
        .detector_.forest
    )
    rows, roots = forest.prepare(x)[0], forest.normals.dense(8)[forest.trees.columns[:, 1]]
    components = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[2]
    matches = np.abs(roots @ components.T) > 0.99 * np.linalg.norm(roots, axis=1, keepdims=True)
    assert matches[0::3, :3].any(axis=1).all()
    assert matches[1::3].any(axis=1).all() and matches[1::3, 3:].any()
    assert not matches[2::3].any()


def test_a_normal_per_node_gives_the_paths_of_a_normal_per_level():
    x = readings()
    level, node = (
        ExtendedIsolationForest(normals=normals, n_estimators=400, random_state=0).fit(x).path_length(x)
        for normals in ("level", "node")
    )
    assert np.corrcoef(level, node)[0, 1] > 0.98
    assert np.mean(node) == pytest.approx(np.mean(level), rel=0.02)


def test_identical_rows_raise_no_alert():
    with pytest.warns(DataWarning, match="nothing varies"):
        model = ExtendedIsolationForest(normals="node").fit(np.ones((9, 3)))
    assert model.predict(np.ones((1, 3))) == 1


def test_bad_options_are_named():
    with pytest.raises(InputError, match="normals must be one of level, node"):
        ExtendedIsolationForest(normals="tree").fit(readings())
    with pytest.raises(InputError, match="directions must be one of any, top, random, mixed"):
        GeneralizedIsolationForest(directions=3).fit(readings())
    with pytest.raises(InputError, match="lower max_samples or n_estimators"):
        GeneralizedIsolationForest(n_estimators=5000).fit(sparse.eye_array(256, 1000, format="csr"))
