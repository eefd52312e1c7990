"""A card that computes wrongly is found out before any of its results is used."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import BackendError
from gpu_iforest.backends import choice, choose, score_rows
from gpu_iforest.backends.proof import ORDINARY_ROWS, probe_rows, prove
from gpu_iforest.detectors import Settings, fit
from gpu_iforest.errors import BackendWarning
from gpu_iforest.review.shares import explain
from gpu_iforest.sample import write_sample
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle
from tests.cli.conftest import invoke
from tests.detectors.kinds.test_functional_and_deep import curves
from tests.forests import awkward_rows, random_forest

FAULTS = [
    ("axis", 16, "axis_walk"),
    ("envelope", 16, "project_walk"),
    ("level", 100, "sparse_walk"),
    ("node", 16, "prepare"),
    ("node", 16, "matmul"),
    ("node", 16, "gather_walk"),
]


@pytest.fixture
def eager(host, monkeypatch):
    """A machine on which "auto" takes the GPU for any job."""
    monkeypatch.setattr(choice, "CUDA_CALL_SECONDS", -10)
    return host


def test_the_probe_is_fixed_and_has_every_kind_of_row():
    scaling = random_forest("axis").scaling
    rows = probe_rows(5, scaling)
    assert_array_equal(rows, probe_rows(5, scaling))
    assert np.abs(scaling.apply(rows[:ORDINARY_ROWS])).max() < 6
    assert {0, 1, 5} <= set(np.isnan(rows).sum(axis=1)) and np.isinf(rows).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_difference_in_either_dtype_fails(machine, dtype):
    prove("a copy", lambda rows: rows, np.copy, probe_rows(3))
    with pytest.raises(BackendError, match="a copy"):
        prove("a copy", lambda rows: -rows if rows.dtype == dtype else rows, np.copy, probe_rows(3))


@pytest.mark.parametrize(("kind", "features", "fault"), FAULTS)
def test_cuda_refuses_a_wrong_card_every_time(host, kind, features, fault):
    forest, host.faults = random_forest(kind, features, terms=4), (fault,)
    for _ in range(2):
        with pytest.raises(BackendError, match=rf"GPU 0 \(Stand-in\).*{fault}"):
            score_rows(forest, awkward_rows(forest), backend="cuda")


def test_a_card_that_cannot_run_a_forest_fails_too(eager, monkeypatch):
    def missing(*_):
        raise ImportError("libcublas.so.13: cannot open shared object file")

    monkeypatch.setattr(stand_in.ndarray, "__matmul__", missing)
    forest = random_forest("node", 16, terms=4)
    rows = awkward_rows(forest)
    with pytest.raises(BackendError, match=r"Stand-in.*libcublas"):
        score_rows(forest, rows, backend="cuda")
    with pytest.warns(BackendWarning, match="libcublas"):
        assert_array_equal(score_rows(forest, rows), score_rows(forest, rows, backend="numpy"))


def test_each_device_proves_a_forest_once(host):
    forest = random_forest("axis", 16)
    for device in (0, 1, 0, 1):
        with stand_in.Device(device):
            assert_matches_oracle(forest, awkward_rows(forest))
    assert [device for _, device, _ in host.launches] == [0, 0, 0, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("resident", [False, True])
def test_auto_warns_once_and_is_right(eager, resident):
    forest, eager.faults = random_forest("axis", 16), ("axis_walk",)
    rows = awkward_rows(forest)
    with pytest.warns(BackendWarning, match="Stand-in.*axis_walk") as caught:
        results = [score_rows(forest, stand_in.asarray(rows) if resident else rows) for _ in range(3)]
    assert len(caught) == 1
    for scores in results:
        assert_array_equal(scores.get() if resident else scores, score_rows(forest, rows, backend="numpy"))


def test_a_choice_made_for_one_forest_gives_way_when_another_fails(eager):
    sound, other, eager.faults = random_forest("axis", 16), random_forest("node", 16), ("matmul",)
    chosen, rows = choose("auto", sound, 1), awkward_rows(other)
    score_rows(sound, rows, backend=chosen)
    with pytest.warns(BackendWarning, match="matmul"):
        assert_array_equal(score_rows(other, rows, backend=chosen), score_rows(other, rows, backend="numpy"))
    assert (chosen, choose(chosen, sound, 1)) == ("cuda", "cpu")


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        *[("deep", fault) for fault in ("feed", "matmul", "layers", "gather_walk")],
        *[("functional", fault) for fault in ("feed", "matmul", "mix", "gather_walk")],
        ("window", "windows"),
    ],
)
def test_every_launch_of_a_map_is_proved(eager, method, fault):
    x, eager.faults = curves(200)[:, ::11], (fault,)
    detector = fit(x, Settings(method, n_estimators=8, random_state=0), backend="numpy")
    with pytest.raises(BackendError, match=f"Stand-in.*map.*{fault}"):
        detector.evaluate(x, backend="cuda")
    with pytest.warns(BackendWarning, match="map"):
        assert_array_equal(detector.evaluate(x), detector.evaluate(x, backend="numpy"))


def test_an_explanations_copies_are_proved(eager):
    x, eager.faults = curves(100)[:, ::11], ("take",)
    detector = fit(x, Settings("standard", n_estimators=8, random_state=0), backend="numpy")
    with pytest.raises(BackendError, match="explanation"):
        explain(detector, x[:5], "cuda")
    with pytest.warns(BackendWarning, match="explanation"):
        assert_array_equal(explain(detector, x[:5]), explain(detector, x[:5], "numpy"))


def test_a_job_writes_nothing_on_cuda_and_the_right_file_on_auto(eager, tmp_path):
    def score(backend, code=0):
        return invoke(
            "score", model, faulty, "-o", out / f"{backend}.csv", "--backend", backend, "--json", code=code
        )

    (healthy, faulty), model, out = write_sample(tmp_path, 400), tmp_path / "model.npz", tmp_path / "out"
    out.mkdir()
    eager.faults = ("axis_walk",)
    invoke("fit", healthy, "-o", model, "--method", "standard", "--trees", 8, "--backend", "numpy")
    refused = score("cuda", code=1)
    assert "axis_walk" in refused.stderr and not list(out.iterdir())
    assert "cuda   GPU 0 (Stand-in) failed" in invoke("parity", model, faulty, code=3).stdout
    assert json.loads(score("auto").stdout)["backend"] == "cpu"
    score("numpy")
    assert (out / "auto.csv").read_bytes() == (out / "numpy.csv").read_bytes()
