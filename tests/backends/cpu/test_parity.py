"""The CPU backend gives the oracle's bits. test_processors.py runs this file for other processors too."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_iforest.backends import cpu
from gpu_iforest.backends import numpy as oracle
from gpu_iforest.backends.cpu.estimates import GRAINS
from gpu_iforest.backends.cpu.packing import packed
from gpu_iforest.forest import LEAF_ONE, Forest, Normals, Scaling, Trees
from gpu_iforest.forest.columns import snapped
from gpu_iforest.forest.forest import MAX_LEAF, to_cuts
from gpu_iforest.forest.temporal import THRESHOLD
from tests.forests import KINDS, RUN_STARTS, awkward_rows, awkward_series, random_forest, random_series

every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_parity(forest, rows, threads=None):
    scorer, reference = cpu.scorer(forest), oracle.scorer(forest)
    for output in ("path", "score"):
        np.testing.assert_array_equal(scorer(rows, output, threads), reference(rows, output), strict=True)


def with_trees(forest, **arrays):
    return replace(forest, trees=replace(forest.trees, **arrays))


@every_kind
@pytest.mark.parametrize("features", [1, 2, 7, 16, 32, 33, 130])
def test_any_width(kind, features):
    forest = random_forest(kind, features, terms=127, seed=features)
    assert_parity(forest, awkward_rows(forest))


@pytest.mark.parametrize("kind", ["axis", "envelope"])
def test_very_wide_rows(kind):
    forest = random_forest(kind, 1500, trees=3)
    assert_parity(forest, awkward_rows(forest, 40))


@every_kind
@pytest.mark.parametrize(("depth", "features"), [(1, 3), (2, 3), (5, 3), (10, 90), (14, 3)])
def test_any_depth(kind, depth, features):
    forest = random_forest(kind, features, trees=5, depth=depth, seed=depth)
    rows = awkward_rows(forest)
    assert_parity(forest, rows)
    assert_parity(forest, rows[:7])


@every_kind
@pytest.mark.parametrize("trees", [1, 32, 33, 200])
def test_any_number_of_trees(kind, trees):
    forest = random_forest(kind, trees=trees, depth=4)
    assert_parity(forest, awkward_rows(forest))


@every_kind
@pytest.mark.parametrize("count", [0, 1, 4, 5, 8, 9, 15, 16, 17, 32, 33, 127, 128, 129, 160, 161])
def test_any_number_of_rows(kind, count):
    forest = random_forest(kind)
    assert_parity(forest, awkward_rows(forest)[:count])


def unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


LAYOUTS = {
    "by row": np.ascontiguousarray,
    "by column": np.asfortranarray,
    "reversed": lambda rows: np.ascontiguousarray(rows[:, ::-1])[::-1, ::-1],
    "spaced": lambda rows: np.repeat(rows, 3, axis=1)[::2, ::3],
    "part of columns": lambda rows: np.asfortranarray(rows)[3:-5],
    "broadcast": lambda rows: np.broadcast_to(rows[0], rows.shape),
    "unaligned and read-only": unaligned,
}


@pytest.mark.parametrize("kind", ["axis", "envelope"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_the_rows_are_left_alone(kind, dtype, layout):
    forest = random_forest(kind)
    rows = LAYOUTS[layout](awkward_rows(forest, dtype=dtype))
    before = rows.tobytes()
    assert_parity(forest, rows)
    assert rows.tobytes() == before


@pytest.mark.parametrize("strides", [(2**28, 8), (8, 2**30)])
def test_rows_that_lie_gigabytes_apart_in_a_mapped_file(tmp_path, strides):
    forest = random_forest("axis")
    sparse = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=5 * 2**30)
    rows = np.ndarray((20, forest.features), np.float64, sparse, strides=strides)
    rows[:] = awkward_rows(forest)[:20]
    assert_parity(forest, rows)
    del rows, sparse
    (tmp_path / "rows").unlink()


@pytest.mark.parametrize("threads", [None, 1, 2, 7])
def test_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(cpu, "cores", lambda: 5)
    forest = random_forest("envelope", trees=100)
    assert_parity(forest, awkward_rows(forest, 9001), threads)


def test_leaves_whose_sum_passes_32_bits():
    forest = random_forest("axis", trees=5000, depth=1)
    forest = with_trees(forest, leaves=np.full_like(forest.trees.leaves, MAX_LEAF))
    rows = np.zeros((3, forest.features))
    assert_parity(forest, rows)
    assert cpu.scorer(forest)(rows, "path").tolist() == [MAX_LEAF / LEAF_ONE] * 3


@pytest.mark.parametrize("splitting", [0.3, 0.9, 0.98, 1])
def test_trees_from_sparse_to_full_whose_every_leaf_is_reached(splitting):
    forest, rng = random_forest("level", features=8), np.random.default_rng(0)
    # Level l tests the sign of feature l.
    normals = Normals(np.tile(np.arange(8, dtype=np.int32), 11)[:, None], np.ones((88, 1), np.int8))
    cuts = to_cuts(np.where(rng.random(forest.trees.cuts.shape) < splitting, 0, np.inf))
    forest = replace(with_trees(forest, cuts=cuts), normals=normals, scaling=Scaling(np.zeros(8), np.ones(8)))
    assert_parity(forest, np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) - 0.5)


@every_kind
def test_trees_that_never_split(kind):
    forest = random_forest(kind)
    forest = with_trees(forest, cuts=np.full_like(forest.trees.cuts, np.inf))
    assert_parity(forest, awkward_rows(forest))  # Some axis nodes still send NaN right.
    if kind == "axis":
        forest = with_trees(forest, missing_left=np.ones_like(forest.trees.missing_left))
        assert_parity(forest, awkward_rows(forest))


def test_normals_that_are_zero_or_repeat_a_feature():
    forest = random_forest("level")
    weights = forest.normals.weights.copy()
    weights[::3] = 0
    forest = replace(forest, normals=Normals(forest.normals.features // 2, weights))
    assert_parity(forest, awkward_rows(forest))


def test_every_number_of_gaps_in_a_full_block():
    forest = random_forest("envelope", 32)
    rows = np.nan_to_num(awkward_rows(forest, 33 * 20))
    ranks = np.random.default_rng(0).random(rows.shape).argsort(axis=1)
    rows[ranks < np.arange(len(rows))[:, None] // 20] = np.nan
    assert_parity(forest, rows)


@every_kind
@pytest.mark.parametrize("count", [1, 40, 130])
def test_what_the_work_area_held_before_is_ignored(monkeypatch, kind, count):
    forest = random_forest(kind, 70, terms=70)
    rows, scorer = awkward_rows(forest)[:count], cpu.scorer(forest)
    expected = oracle.scorer(forest)(rows, "score")
    for byte in (0xFF, 0x7F):
        monkeypatch.setattr(np, "empty", lambda size, dtype=float, byte=byte: np.full(size, byte, dtype))
        scores = scorer(rows, "score")
        monkeypatch.undo()
        np.testing.assert_array_equal(scores, expected)


@pytest.mark.parametrize(("sensors", "terms"), [(1, 3), (6, 18), (70, 31)])
@pytest.mark.parametrize("byte", [0, 0xFF, 0x7F])
def test_a_temporal_forest_whatever_its_work_area_held(monkeypatch, sensors, terms, byte):
    forest = random_series(sensors, terms)
    rows, scorer = awkward_series(forest, 1001), cpu.scorer(forest)
    expected = oracle.scorer(forest)(rows, "score", 1, RUN_STARTS)
    assert 0.02 < np.mean(expected > THRESHOLD) < 0.98
    monkeypatch.setattr(np, "empty", lambda size, dtype=float: np.full(size, byte, dtype))
    scores = scorer(rows, "score", 1, RUN_STARTS)
    monkeypatch.undo()
    np.testing.assert_array_equal(scores, expected)


def dense_forest(kind, features, **shape):
    """A forest with normals long enough to be estimated, over rows that need no scaling."""
    forest = random_forest(kind, features, terms=127, **shape)
    assert "pair_weights" in packed(forest).given
    return replace(forest, scaling=Scaling(np.zeros(features), np.ones(features)))


def plain_rows(forest, count=512):
    return np.random.default_rng(0).normal(size=(count, forest.features))


@pytest.mark.parametrize("kind", ["level", "envelope", "node"])
@pytest.mark.parametrize(("features", "depth"), [(51, 8), (64, 12), (301, 8)])
@pytest.mark.parametrize("size", [1e-30, 1e-3, 1, 1e30])
def test_long_normals_on_rows_of_any_size(kind, features, depth, size):
    forest = dense_forest(kind, features, depth=depth)
    forest = with_trees(forest, cuts=to_cuts(forest.trees.cuts.astype(float) * np.clip(size, 1e-17, 1e18)))
    assert_parity(forest, plain_rows(forest) * size)


@pytest.mark.parametrize("below", [False, True])
def test_long_normals_with_cuts_at_and_just_below_projections(below):
    forest = dense_forest("level", 64, trees=4)
    rows = plain_rows(forest)
    projections = forest.normals.dense(64) @ forest.prepare(rows)[0].T
    picks = np.random.default_rng(0).integers(len(rows), size=forest.trees.cuts.shape)
    cuts = projections[forest.trees.node_columns(), picks]
    assert_parity(with_trees(forest, cuts=to_cuts(np.nextafter(cuts, -np.inf) if below else cuts)), rows)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("peak", [1, 1.37, 1.9999])
def test_long_normals_whose_roundings_all_err_one_way(sign, peak):
    forest = dense_forest("level", 200, trees=1, depth=1)
    normal = forest.normals.dense(200)[0]
    # Each reading that counts is rounded by almost half a grain, in the direction of its weight.
    peak = snapped(np.float32([peak]))[0]
    choices = snapped(np.linspace(-peak, peak, 100_001, dtype=np.float32))
    grains = choices.astype(float) * GRAINS / peak
    worst = choices[np.argmax(np.where(grains % 1 < 0.499, grains % 1, 0))]
    row = np.where(normal == 0, peak, sign * np.sign(normal) * worst)
    exact = np.float32(normal @ row)
    cuts = np.full((1, 2), np.nextafter(exact, -np.inf) if sign > 0 else exact)
    assert_parity(with_trees(forest, cuts=cuts), np.tile(row, (128, 1)))


def test_long_normals_beside_wild_readings():
    forest = dense_forest("level", 90, trees=40)
    rows = plain_rows(forest)
    rows[:256:9, 3] = -9999
    assert_parity(forest, rows)


def test_long_normals_among_short_and_empty_ones():
    forest = dense_forest("level", 127)
    weights = forest.normals.weights.copy()
    weights[::7], weights[1::7, 1:], weights[-1] = 0, 0, 0
    forest = replace(forest, normals=Normals(forest.normals.features // 2, weights))
    assert "pair_weights" in packed(forest).given
    assert_parity(forest, plain_rows(forest))


def test_known_paths():
    cuts = np.array([[np.inf, 10, 1.5, np.inf, 0.5, 2.5, np.inf, np.inf]], np.float32)
    leaves = np.array([[3, 3, 3, 3, 1, 0, 0, 0]], np.uint32) * np.uint32(LEAF_ONE)
    trees = Trees(cuts, leaves, leaves, np.zeros((1, 8), np.int32), np.ones((1, 8), bool))
    scorer = cpu.scorer(Forest(Scaling(np.zeros(1), np.ones(1)), trees, 5))
    assert scorer(np.array([[0.0], [1], [2], [3], [20]]), "path").tolist() == [3, 3, 3, 3, 1]
