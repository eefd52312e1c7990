"""What each forest asks of the device for one chunk: our kernels by name, and CuPy's own operations."""

import numpy as np
import pytest

from gpu_iforest.backends import score_rows
from gpu_iforest.detectors import Settings, fit
from gpu_iforest.review.shares import explain
from tests.backends.cuda import stand_in
from tests.forests import awkward_rows, random_forest

PER_NODE = ["prepare", "astype", "matmul", "gather_walk"]


def fitted(method, features=6, **options):
    x = np.random.default_rng(0).normal(size=(400, features))
    detector = fit(x, Settings(method, n_estimators=8, random_state=0, options=options), backend="numpy")
    x[40, 1], x[50] = np.nan, np.nan
    return detector, x[:70]


def work_of(host, call):
    """A second call's, since the first includes the self-check."""
    call()
    host.work, host.uploaded = [], 0
    call()
    return host.work


@pytest.mark.parametrize(
    ("method", "options", "launches"),
    [
        ("robust", {}, ["project_walk"]),
        ("standard", {}, ["axis_walk"]),
        ("generalized", {}, PER_NODE),
        ("extended", {"normals": "node"}, PER_NODE),
        ("deep", {}, ["feed", "matmul", "layers", "gather_walk"]),
        ("functional", {}, ["feed", "matmul", "mix", "gather_walk"]),
        ("window", {}, ["windows", "project_walk"]),
        ("streaming", {}, ["project_walk", "project_walk", "add", "multiply"]),
    ],
)
def test_a_chunk_takes_a_few_launches(host, method, options, launches):
    detector, x = fitted(method, **options)
    assert work_of(host, lambda: detector.evaluate(stand_in.asarray(x))) == launches


@pytest.mark.parametrize("kind", ["axis", "envelope"])
@pytest.mark.parametrize(("features", "output"), [(1900, "score"), (16, "trees")])
def test_what_no_single_kernel_covers_takes_two_launches(host, kind, features, output):
    forest = random_forest(kind, features, depth=3)
    rows = stand_in.asarray(awkward_rows(forest, 40))
    assert work_of(host, lambda: score_rows(forest, rows, output)) == ["prepare", "gather_walk"]


def test_an_explanation_uploads_its_rows_and_not_their_copies(host):
    detector, x = fitted("standard", features=40)
    rows = x[:10]
    assert set(work_of(host, lambda: explain(detector, rows, "cuda"))) == {"take", "put", "axis_walk"}
    copies = rows.nbytes * rows.shape[1]
    assert host.uploaded < copies / 2


def test_a_fleets_second_machine_repeats_no_self_check(host):
    (first, x), (second, _) = fitted("robust"), fitted("robust")
    usual = work_of(host, lambda: explain(first, x[:5], "cuda"))
    host.work = []
    explain(second, x[:5], "cuda")
    assert host.work == usual
