"""extension_level="auto"."""

import numpy as np
import pytest
from scipy import sparse

import gpu_iforest
from gpu_iforest import ExtendedIsolationForest


def grouped(groups, size, rows=1500):
    rng = np.random.default_rng(0)
    return np.repeat(rng.normal(size=(rows, groups)), size, 1) + 0.05 * rng.normal(size=(rows, groups * size))


def fitted(x, level="auto", **options):
    return ExtendedIsolationForest(extension_level=level, n_estimators=10, random_state=0, **options).fit(x)


@pytest.mark.parametrize(
    ("groups", "size", "level"), [(1, 1, 0), (16, 1, 3), (4, 4, 7), (1, 16, 15), (100, 1, 9), (1, 200, 126)]
)
def test_the_level_rises_with_width_and_correlation(groups, size, level):
    assert fitted(grouped(groups, size)).extension_level_ == level


def test_chance_correlations_of_few_rows_do_not_count():
    assert fitted(grouped(100, 1, rows=30)).extension_level_ == 9


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
def test_units_outliers_gaps_constants_and_sparsity_change_nothing():
    x = grouped(4, 4)
    x[:, 0] = x[:, 0] * 1e-9 + 273
    x[5], x[7, 3], x[::50, 9] = 1e30, np.inf, np.nan
    x = np.hstack([x, np.zeros((len(x), 30)), np.full((len(x), 1), np.nan)])
    assert fitted(x).extension_level_ == fitted(sparse.csr_array(x)).extension_level_ == 7


@pytest.mark.parametrize("normals", ["level", "node"])
def test_it_grows_the_forest_of_the_level_that_it_reports(normals, tmp_path):
    x = grouped(4, 4)
    fitted(x, normals=normals).save(tmp_path / "model.npz")
    loaded = gpu_iforest.load(tmp_path / "model.npz")
    assert (loaded.extension_level, loaded.extension_level_) == ("auto", 7)
    assert np.array_equal(loaded.anomaly_score(x), fitted(x, 7, normals=normals).anomaly_score(x))
