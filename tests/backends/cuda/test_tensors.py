"""Other libraries' tensors go in through DLPack, and those on a GPU stay there."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import BackendError, InputError, IsolationForest, StreamingIsolationForest
from gpu_iforest.backends import devices
from tests.backends.cuda import stand_in
from tests.estimators.kinds import FORESTS

X = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)
X[7] = X[::9, 2] = np.nan


class Tensor:
    """Offers DLPack and nothing else. Like PyTorch's, it won't while it is tracking gradients."""

    def __init__(self, array, memory, requires_grad=False):
        self.array, self.memory, self.requires_grad = array, memory, requires_grad

    def detach(self):
        return Tensor(self.array, self.memory)

    def __dlpack_device__(self):
        return self.memory, 0

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("detach first")
        return self.array.__dlpack__(**options)


def small(forest=IsolationForest, **options):
    return forest(n_estimators=8, random_state=0, **options)


def test_host_tensors_fit_and_score():
    tensor = Tensor(X, 1, requires_grad=True)
    assert_array_equal(small().fit(tensor).anomaly_score(tensor), small().fit(X).anomaly_score(X))


@pytest.mark.parametrize("forest", FORESTS)
@pytest.mark.parametrize("contamination", ["auto", 0.1])
def test_device_arrays_fit_to_the_same_model(cupy, forest, contamination):
    weights, model = np.arange(300.0) % 3, small(forest, contamination=contamination, backend="numpy")
    margins = model.fit(X, sample_weight=weights).decision_function(X)
    model.fit(Tensor(cupy.asarray(X), 2), sample_weight=cupy.asarray(weights))
    assert_array_equal(model.decision_function(X), margins)


@pytest.mark.parametrize("method", ["decision_function", "predict"])
@pytest.mark.parametrize("rows", [X, np.nan_to_num(X * 9).astype(np.int16)], ids=["float32", "int16"])
def test_results_stay_on_the_tensors_device(cupy, method, rows):
    score, last = getattr(small().fit(rows), method), cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        there = cupy.asarray(rows)
    results = score(there)
    assert results.device.id == last
    assert_array_equal(results.get(), score(rows))
    assert_array_equal(score(Tensor(cupy.asarray(rows), 2)).get(), score(rows))


def test_an_array_may_offer_only_the_cuda_array_interface(cupy):
    model, there = small().fit(X), cupy.asarray(X)
    offered = SimpleNamespace(__cuda_array_interface__=there.__cuda_array_interface__)
    assert_array_equal(model.anomaly_score(offered).get(), model.anomaly_score(X))


def test_only_another_librarys_tensor_is_waited_for(host, monkeypatch):
    model, there = small().fit(X), stand_in.asarray(X)
    model.predict(there)
    with stand_in.Stream() as stream:
        monkeypatch.setattr(stream, "synchronize", lambda: host.launches.append("wait"))
        model.predict(there)
        model.predict(Tensor(there, 2))
    assert host.launches[-3:] == [("axis_walk", 0, stream), ("axis_walk", 0, stream), "wait"]


def test_devices_that_cannot_be_used_are_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(BackendError, match="rows are on a GPU"):
        small().fit(Tensor(X, 2))
    with pytest.raises(InputError, match="move them to the CPU"):
        small().fit(Tensor(X, 8))


@pytest.mark.gpu
def test_pytorch_work_on_a_side_stream_is_waited_for():
    if reason := devices.unusable("cuda"):
        pytest.skip(reason)
    torch, model = pytest.importorskip("torch"), small().fit(X)
    source, rows = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        scores = model.anomaly_score(rows.copy_(source))
        rows.zero_()
        assert_array_equal(torch.from_dlpack(scores).cpu().numpy(), model.anomaly_score(X))


@pytest.mark.gpu
def test_jax_arrays():
    if reason := devices.unusable("cuda"):
        pytest.skip(reason)
    jax, model = pytest.importorskip("jax"), small().fit(X)
    assert_array_equal(
        model.anomaly_score(jax.device_put(X, jax.devices("gpu")[0])).get(), model.anomaly_score(X)
    )


def test_a_stream_learns_and_scores_alike_on_the_device(cupy):
    here, there = (small(StreamingIsolationForest, window=300, backend=name) for name in ("numpy", "cuda"))
    assert_array_equal(there.score_and_learn(cupy.asarray(X)), here.score_and_learn(X))
    assert_array_equal(there.anomaly_score(cupy.asarray(X)).get(), here.anomaly_score(X))
    per_tree = there.path_length(cupy.asarray(X), per_tree=True).get()
    assert_array_equal(per_tree, here.path_length(X, per_tree=True))


def test_explanations_are_the_same_on_the_device(cupy):
    forest = FORESTS[0](n_estimators=5, random_state=0).fit(X)
    assert_array_equal(forest.explain(cupy.asarray(X[:9])).get(), forest.explain(X[:9]))
    assert forest.trace(cupy.asarray(X[1])) == forest.trace(X[1])
