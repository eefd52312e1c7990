import tracemalloc
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpu_iforest import ExtendedIsolationForest, InputError, IsolationForest, RobustIsolationForest, load
from gpu_iforest.detectors import Detector, Settings, fit
from gpu_iforest.forest.forest import expected_depth
from gpu_iforest.review.shares import explain

OBLIQUE = [RobustIsolationForest, ExtendedIsolationForest]
KINDS = [*OBLIQUE, IsolationForest]


def plant(rows, seed=0, features=10):
    """Sensors in different units; the first two move together."""
    values = np.random.default_rng(seed).normal(size=(rows, features))
    values[:, 1] = 0.99 * values[:, 0] + 0.14 * values[:, 1]
    return values * 10.0 ** (np.arange(features) % 4) + 300


@pytest.fixture(scope="module", params=KINDS)
def forest(request):
    return request.param(random_state=0).fit(plant(3000))


@pytest.fixture(scope="module", params=OBLIQUE)
def oblique(request):
    return request.param(random_state=0).fit(plant(3000))


def pushed(rows, count):
    culprits = np.random.default_rng(2).random(rows.shape).argsort(axis=1)[:, :count]
    faulty = rows.copy()
    faulty[np.arange(len(rows))[:, None], culprits] += 7 * rows.std(axis=0)[culprits]
    return faulty, culprits


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_sensors_that_are_off_come_first(oblique, count):
    rows, culprits = pushed(plant(200, 1), count)
    first = np.argsort(-oblique.explain(rows), axis=1)[:, :count]
    assert np.mean((np.sort(first) == np.sort(culprits)).all(axis=1)) >= 0.95


def test_a_broken_correlation_names_the_pair_even_beside_an_infinity():
    forest, rows = RobustIsolationForest(random_state=0).fit(plant(3000)), plant(100, 1)
    rows[:, :2] = 301, 290
    assert (forest.explain(rows).argmax(axis=1) < 2).all()
    rows[:, 5] = np.inf
    order = np.argsort(-forest.explain(rows), axis=1)
    assert (order[:, 0] == 5).all() and (order[:, 1] < 2).all()


def test_a_sensor_that_strays_is_named_though_a_heavy_load_takes_the_others_further():
    rng = np.random.default_rng(0)
    forest = RobustIsolationForest(random_state=0).fit(
        rng.normal(size=(3000, 1)) + rng.normal(0, 0.1, (3000, 8))
    )
    rows = rng.normal(2.4, 0.1, (50, 8))
    rows[:, 3] -= 1.2
    assert forest.explain(rows)[:, 3].min() > 0.4


def test_two_infinities_do_not_mask_each_other(oblique):
    rows = plant(20, 1)
    rows[:, [3, 6]] = np.inf, -np.inf
    assert oblique.explain(rows)[:, [3, 6]].min() > 0.25


def test_a_constant_sensor_that_moves_is_named():
    rows = plant(1000)
    rows[:, 4] = 5
    forest = RobustIsolationForest(random_state=0).fit(rows)
    assert not forest.explain(rows[:20])[:, 4].any()
    rows[:, 4] = 5.01
    assert (forest.explain(rows[:20]).argmax(axis=1) == 4).all()


def test_two_sensors_between_off_and_on_are_both_named():
    rng, rows = np.random.default_rng(0), plant(3000)
    rows[:, [3, 6]] = rng.integers(2, size=(3000, 2)) * rng.normal(3000, 1, (3000, 2))
    forest = RobustIsolationForest(random_state=0).fit(rows)
    rows[:, [3, 6]] = 1500, 2000
    assert forest.explain(rows[:50])[:, [3, 6]].min() > 0.25


def test_shares_sum_to_one_and_gaps_have_none(forest):
    rows = plant(200, 1)
    rows[np.random.default_rng(0).random(rows.shape) < 0.3] = np.nan
    rows[0], rows[1], rows[2, 1:], rows[2, 0] = np.nan, forest.detector_.usual[1], np.nan, 300
    shares = forest.explain(rows)
    assert shares.min() >= 0
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert (shares[0] == 0.1).all() and not shares[1:][np.isnan(rows[1:])].any()


def test_shares_are_the_same_on_every_backend_batch_and_layout(forest):
    rows = pushed(plant(40, 1), 1)[0].astype(np.float32)
    rows[::3, 2], rows[::4, 5] = np.nan, 0
    expected = explain(forest.detector_, rows, "numpy")
    for same in (rows, np.asfortranarray(rows), rows.astype(np.float64), sparse.csr_array(rows)):
        np.testing.assert_array_equal(explain(forest.detector_, same, "cpu"), expected)
    np.testing.assert_array_equal(np.vstack([forest.explain(row[None]) for row in rows]), expected)


def test_wide_rows_take_bounded_memory():
    forest = RobustIsolationForest(n_estimators=20, random_state=0, backend="cpu").fit(plant(600, 0, 300))
    rows, culprits = pushed(plant(100, 1, 300), 1)
    tracemalloc.start()
    shares = forest.explain(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and np.mean(shares.argmax(axis=1) == culprits[:, 0]) >= 0.95


@dataclass(frozen=True, eq=False)
class Mirrored(Detector):
    def evaluate(self, rows, *arguments):
        return super().evaluate(rows[:, ::-1], *arguments)


def test_a_detector_with_a_column_map_explains_its_own_features():
    inner = fit(plant(1000)[:, ::-1], Settings(random_state=0))
    mapped = Mirrored(inner.settings, inner.forest, inner.calibration, inner.usual[:, ::-1])
    rows, culprits = pushed(plant(50, 1), 1)
    np.testing.assert_array_equal(explain(mapped, rows).argmax(axis=1), culprits[:, 0])


def test_a_trace_adds_up_to_its_trees_path_length(forest):
    rows = pushed(plant(6, 1), 1)[0]
    rows[0, 3], rows[1, 2] = np.nan, np.inf
    for row, lengths in zip(rows, forest.path_length(rows, per_tree=True), strict=True):
        assert forest.trace(row).path_length == lengths.min()
        for tree in (0, 17, 99):
            trace = forest.trace(row, tree)
            assert len(trace.splits) + trace.correction == lengths[tree]
            assert trace.correction - trace.density == pytest.approx(
                expected_depth(trace.leaf_size), abs=1e-5
            )
            assert trace.density == 0 or isinstance(forest, RobustIsolationForest)
            assert trace.splits[-1].rows == trace.leaf_size


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_speaks_in_the_sensors_names_and_units(kind):
    table = pd.DataFrame(plant(500, features=3), columns=["flow", "speed", "pressure"])
    forest, row = kind(n_estimators=10, random_state=0).fit(table), table.iloc[7]
    for step in [step for tree in range(10) for step in forest.trace(row, tree).splits]:
        total = sum(weight * row[name] for name, weight in step.terms.items())
        assert total == pytest.approx(step.value, abs=0.05)
        assert step.above == (step.value > step.cut) and next(iter(step.terms)) in str(step)
    assert forest.trace(row, 3) == forest.trace(table[7:8], 3) == forest.trace(list(row), 3)


def test_a_trace_refuses_what_it_cannot_follow(forest):
    for row, tree, cause in [
        (plant(1), 100, "0 to 99"),
        (plant(2), 0, "one row"),
        (np.full(10, np.nan), 0, "missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            forest.trace(row, tree)


@pytest.mark.parametrize("kind", KINDS)
def test_importances_name_the_feature_with_the_anomalies_and_survive_saving(kind, tmp_path):
    rows = plant(4000, features=7)[:, 1:]
    rows[::100, 3] += 10 * rows[:, 3].std()
    rows[:, 5] = 2
    forest = kind(random_state=0).fit(rows)
    importances = forest.feature_importances_
    assert importances.argmax() == 3 and importances[5] == 0 and importances.sum() == pytest.approx(1)
    forest.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").feature_importances_, importances)
