"""The kernels give the oracle's bits: on the stand-in, and under the `gpu` marker on a device."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.backends import score_rows
from gpu_iforest.forest import Normals, Scaling
from gpu_iforest.forest.forest import MAX_LEAF
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle, launched
from tests.forests import KINDS, awkward_rows, random_forest

MAP_NORESERVE = 0x4000  # Linux


def unscaled(forest, scale=1.0):
    return replace(forest, scaling=Scaling(np.zeros(forest.features), np.ones(forest.features) * scale))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_output_matches(cupy, kind, dtype):
    forest = random_forest(kind, features=16, trees=19)
    assert_matches_oracle(forest, awkward_rows(forest, 600, dtype), ("path", "score", "trees"))


@pytest.mark.parametrize(
    ("kind", "features", "depth"),
    [
        *[("axis", *shape) for shape in [(1, 1), (7, 3), (5, 10), (3, 13), (130, 8), (700, 4), (1900, 4)]],
        *[("level", *shape) for shape in [(1, 1), (8, 3), (9, 3), (17, 4), (24, 2), (33, 9), (200, 5)]],
        *[("envelope", *shape) for shape in [(1, 2), (5, 10), (3, 13), (26, 8), (27, 4), (32, 4), (51, 8)]],
        *[("envelope", *shape) for shape in [(65, 3), (200, 2), (1900, 3)]],
    ],
)
def test_any_width_and_depth_matches(cupy, kind, features, depth):
    forest = random_forest(kind, features, trees=17 if features < 100 else 9, depth=depth)
    assert_matches_oracle(forest, awkward_rows(forest, 530 if features < 20 else 140), ("score",))


@pytest.mark.parametrize(
    ("kind", "features", "trees", "depth", "terms"),
    [
        ("level", 100, 1, 1, 1),
        ("level", 70, 150, 3, 2),
        ("level", 400, 9, 5, 127),
        ("envelope", 129, 19, 8, 8),
        ("envelope", 384, 9, 2, 127),
        ("envelope", 500, 137, 2, 9),
        ("envelope", 1000, 9, 10, 3),
    ],
)
def test_normals_of_any_length_match_on_wide_rows(cupy, kind, features, trees, depth, terms):
    forest = random_forest(kind, features, trees, depth, terms)
    assert_matches_oracle(forest, awkward_rows(forest, 140, np.float32), ("score",))


def test_normals_may_repeat_a_feature_skip_a_term_or_weigh_nothing(cupy):
    forest, rng = random_forest("level", features=100), np.random.default_rng(3)
    shape = (len(forest.normals), 12)
    weights = rng.integers(-10, 11, shape) * (rng.random(shape) < rng.choice([0, 0.2, 1], (shape[0], 1)))
    normals = Normals(rng.choice(np.int32([0, 1, 99]), shape), weights.astype(np.int8))
    assert_matches_oracle(replace(forest, normals=normals), awkward_rows(forest, 70))


@pytest.mark.parametrize("features", [16, 100])
def test_a_projection_that_equals_its_cut_goes_left(cupy, features):
    forest, rng = unscaled(random_forest("level", features, terms=1)), np.random.default_rng(4)
    cuts = rng.choice(np.float32([-127, 0, 127]), forest.trees.cuts.shape)
    forest = replace(forest, trees=replace(forest.trees, cuts=cuts))
    assert_matches_oracle(forest, rng.choice([-1, -0.0, 0, 1], (64, features)))


@pytest.mark.parametrize("features", [3, 70])
@pytest.mark.parametrize("count", [0, 1, 63, 64])
def test_ranks_keep_the_order_of_equal_cuts_and_values(cupy, features, count):
    """Every cut is on one feature, so 63 fill its search tree and 64 need another level."""
    forest, rng = unscaled(random_forest("axis", features, trees=75, depth=2)), np.random.default_rng(5)
    cuts, values = np.full((75, 4), np.inf, np.float32), np.float32([-1, 0, 0.5, 2])
    cuts[:count, 1] = rng.choice(values, count)
    trees = replace(forest.trees, cuts=cuts, columns=np.full(cuts.shape, 2, np.int32))
    rows = rng.choice(np.r_[values, values + 0.1, -np.inf, np.inf, np.nan], (70, features))
    assert_matches_oracle(replace(forest, trees=trees), rows)


@pytest.mark.parametrize(("trees", "kernel"), [(16, "axis_walk"), (17, "gather_walk")])
def test_a_feature_may_have_more_cuts_than_a_node_can_rank(host, trees, kernel):
    """At this width a node has 16 bits for a rank."""
    forest = random_forest("axis", features=400, trees=trees, depth=12)
    cuts = np.random.default_rng(6).normal(size=forest.trees.cuts.shape).astype(np.float32)
    cuts[:, 0], columns = np.inf, np.full_like(forest.trees.columns, 399)
    forest = replace(forest, trees=replace(forest.trees, cuts=cuts, columns=columns))
    assert_matches_oracle(forest, awkward_rows(forest, 40))
    assert launched(host) - {"prepare"} == {kernel}


@pytest.mark.parametrize("kind", ["axis", "level", "envelope"])
def test_rows_without_gaps_or_infinities_match(cupy, kind):
    forest = random_forest(kind, features=16)
    rows = awkward_rows(forest, 1500)
    assert_matches_oracle(forest, rows[np.isfinite(forest.scaling.apply(rows)).all(axis=1)])


@pytest.mark.parametrize("features", [16, 32])
def test_every_number_of_gaps_is_filled_alike(cupy, features):
    forest, rng = (
        random_forest("envelope", features, depth=8 if features == 16 else 4),
        np.random.default_rng(1),
    )
    rows = rng.normal(size=(4 * (features + 1), features)) * 5 / forest.scaling.scale + forest.scaling.center
    counts = np.arange(len(rows))[:, None] % (features + 1)
    rows[rng.random(rows.shape).argsort(axis=1) < counts] = np.nan
    assert_matches_oracle(forest, rows)


@pytest.mark.parametrize("kind", ["axis", "level"])
@pytest.mark.parametrize(("features", "trees"), [(1, 1), (1, 256), (1, 520), (70, 520)])
def test_sums_of_the_largest_leaves_do_not_overflow(cupy, kind, features, trees):
    forest = random_forest(kind, features, trees, depth=1, terms=1)
    forest = replace(forest, trees=replace(forest.trees, leaves=MAX_LEAF - forest.trees.leaves % 2))
    assert_matches_oracle(forest, awkward_rows(forest, 40), ("path", "score"))


@pytest.mark.parametrize("kind", ["axis", "envelope"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e40), (np.float32, 1), (np.float64, 1)])
def test_subnormal_readings_count_until_they_are_standardised(cupy, kind, dtype, scale):
    forest = unscaled(random_forest(kind, features=16), scale)
    if scale == 1:
        cuts = np.random.default_rng(0).choice(np.float32([0, 2**-126, -(2**-126)]), forest.trees.cuts.shape)
        forest = replace(forest, trees=replace(forest.trees, cuts=cuts))
    rows = np.random.default_rng(1).normal(size=(64, 16)) * (1e-38 if scale == 1 else 1e-40)
    assert_matches_oracle(forest, rows.astype(dtype), ("path", "trees"))


def test_a_subnormal_residual_can_breach_a_fence(cupy):
    forest = unscaled(random_forest("envelope", features=16))
    high = forest.envelope.high.copy()
    high[1, 0] = 1e-41
    envelope = replace(forest.envelope, weights=forest.envelope.weights * np.float32(1e-30), high=high)
    forest, rows = replace(forest, envelope=envelope), np.random.default_rng(1).normal(size=(64, 16)) * 1e-10
    assert set(forest.prepare(rows)[1]) == {1, envelope.breach}
    assert_matches_oracle(forest, rows)


def test_an_infinite_cut_sends_infinity_left_and_a_gap_either_way(cupy):
    forest, rng = unscaled(random_forest("axis", features=16)), np.random.default_rng(2)
    largest, shape = np.finfo(np.float32).max, forest.trees.cuts.shape
    cuts = rng.choice(np.float32([np.inf, largest, -largest]), shape)
    forest = replace(forest, trees=replace(forest.trees, cuts=cuts, missing_left=rng.random(shape) < 0.5))
    for special in (np.nan, np.inf, -np.inf, 0):
        assert_matches_oracle(forest, rng.choice(np.float32([special, largest, -largest]), (64, 16)))


@pytest.mark.parametrize("kind", ["axis", "envelope", "node"])
@pytest.mark.parametrize("order", "CF")
def test_device_arrays_of_any_strides_match(cupy, kind, order):
    forest = random_forest(kind, features=16)
    rows = np.asarray(np.tile(awkward_rows(forest, 70, np.float32), 2), order=order)
    for view in (np.s_[:, :16], np.s_[::-3, ::-2], np.s_[5:6, 3:19], np.s_[:0, :16]):
        scores = score_rows(forest, cupy.asarray(rows)[view])
        assert isinstance(scores, cupy.ndarray)
        assert_array_equal(scores.get(), score_rows(forest, rows[view], backend="numpy"), strict=True)


@pytest.mark.parametrize(
    ("capability", "shared_memory", "kind", "features", "kernel"),
    [
        (90, 232_448, "envelope", 16, "project_walk"),
        (90, 232_448, "node", 16, "gather_walk"),
        (90, 232_448, "level", 300, "sparse_walk"),
        (86, 101_376, "envelope", 200, "project_walk"),
        (86, 101_376, "level", 700, "sparse_walk"),
        (86, 101_376, "level", 800, "gather_walk"),
        (86, 101_376, "axis", 64, "axis_walk"),
        (75, 65_536, "envelope", 16, "sparse_walk"),
        (75, 65_536, "axis", 16, "axis_walk"),
        (75, 65_536, "axis", 500, "axis_walk"),
        (75, 65_536, "axis", 512, "gather_walk"),
    ],
)
def test_each_device_gets_a_kernel_that_fits(host, capability, shared_memory, kind, features, kernel):
    host.capability, host.shared_memory = capability, shared_memory
    forest = random_forest(kind, features)
    assert_matches_oracle(forest, awkward_rows(forest, 70))
    assert launched(host) - {"prepare"} == {kernel}


def test_the_matmul_is_exact_though_cublas_may_round_float32(host):
    forest = random_forest("node", features=16)
    assert_matches_oracle(forest, awkward_rows(forest))
    ones = stand_in.asarray(np.full((1, 1), 1 + 2**-12, np.float32))
    assert (ones @ ones).get() == 1, "the stand-in must round"


@pytest.mark.parametrize("kind", ["axis", "envelope"])
@pytest.mark.parametrize("strides", [(2**26, 8), (8, 2**28 + 2**25)])
def test_strides_that_reach_past_32_bits_match(host, kind, strides):
    forest = random_forest(kind, features=16)
    untouched = mmap.mmap(-1, 5 << 30, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    rows = np.ndarray((70, 16), np.float64, untouched, strides=strides)
    rows[:] = awkward_rows(forest, 70)
    assert_array_equal(
        score_rows(forest, stand_in.ndarray(rows)).get(), score_rows(forest, rows, backend="numpy")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["device"], indirect=True)
@pytest.mark.parametrize("kind", ["axis", "envelope"])
def test_offsets_past_32_bits_match(cupy, kind):
    if cupy.cuda.runtime.memGetInfo()[0] < 11 << 30:
        pytest.skip("needs 11 GiB of free device memory")
    forest = random_forest(kind, features=16)
    rows = awkward_rows(forest, 1000, np.float32)
    many = cupy.zeros((2**27 + len(rows), 16), np.float32)
    many[2**27 :] = cupy.asarray(rows)
    assert_array_equal(score_rows(forest, many)[2**27 :].get(), score_rows(forest, rows, backend="numpy"))
