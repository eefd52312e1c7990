"""scikit-learn's own checks and tests, run from the installed package on our classes."""

import inspect
import itertools

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.ensemble.tests import test_iforest
from sklearn.utils import fixes
from sklearn.utils._test_common.instance_generator import _get_expected_failed_checks
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from gpu_iforest import IsolationForest, TemporalIsolationForest, WindowIsolationForest
from tests.estimators.kinds import FORESTS

pytestmark = pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")

SERIES = TemporalIsolationForest, WindowIsolationForest

# These read scikit-learn's private attributes or patch its private functions.
PRIVATE = ("chunks_works", "max_samples_consistency", "average_path_length")
ARGUMENTS = {
    "global_random_seed": [0, 42],
    "contamination": [0.25, "auto"],
    "n_jobs": [1, 2],
    "sparse_container": fixes.CSC_CONTAINERS + fixes.CSR_CONTAINERS,
    "csc_container": fixes.CSC_CONTAINERS[:1],
}
THEIR_TESTS = [
    name for name in vars(test_iforest) if name.startswith("test_") and not any(p in name for p in PRIVATE)
]


@pytest.mark.parametrize("name", THEIR_TESTS)
def test_their_public_tests_pass_with_our_class(name, monkeypatch):
    monkeypatch.setattr(test_iforest, "IsolationForest", IsolationForest)
    test = getattr(test_iforest, name)
    wanted = inspect.signature(test).parameters
    for arguments in itertools.product(*(ARGUMENTS[argument] for argument in wanted)):
        test(*arguments)


@parametrize_with_checks(
    [forest(n_estimators=10) for forest in (*FORESTS, *SERIES)],
    expected_failed_checks=lambda _: _get_expected_failed_checks(ensemble.IsolationForest()),
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("forest", [*FORESTS, *SERIES])
def test_column_names_are_checked(forest):
    check_dataframe_column_names_consistency(forest.__name__, forest(n_estimators=5))


def test_parameters_and_defaults_are_theirs():
    assert IsolationForest().get_params() == ensemble.IsolationForest().get_params() | {"backend": "auto"}


@pytest.mark.parametrize("missing", [0, 0.1])
def test_scores_follow_theirs(missing):
    if missing:
        pytest.importorskip("sklearn", "1.9", "an earlier IsolationForest routes gaps differently")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5)) ** 3
    x[rng.random(x.shape) < missing] = np.nan
    ours, theirs = (
        forest(n_estimators=600, random_state=0).fit(x).score_samples(x)
        for forest in (IsolationForest, ensemble.IsolationForest)
    )
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99
    assert abs(np.mean(ours - theirs)) < 0.01
