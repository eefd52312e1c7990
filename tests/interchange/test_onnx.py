"""onnxruntime gives an exported model's scores and alerts, bit for bit."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import InputError, IsolationForest, Monitor, RobustIsolationForest, load
from gpu_iforest.detectors import Calibration, Detector, Model, Settings, fit
from gpu_iforest.interchange import to_onnx
from tests.estimators.kinds import FORESTS
from tests.forests import KINDS, awkward_rows, random_forest


def run(graph, rows):
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(["anomaly_score", "is_anomaly"], {"readings": rows})


def detector_of(forest):
    calibration = Calibration(0.5, 0.1, 0.1, 1, np.zeros(1))
    return Detector(Settings(), forest, calibration, np.zeros((3, forest.features)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("features", "dtype"), [(1, "float32"), (5, "float64"), (40, "float32")])
def test_awkward_rows_get_the_oracles_bits(kind, features, dtype):
    detector = detector_of(random_forest(kind, features, depth=5))
    rows = awkward_rows(detector.forest, dtype=dtype)
    scores, alerts = run(to_onnx(Model({"": detector}), dtype=dtype), rows)
    assert_array_equal(scores, detector.evaluate(rows, backend="numpy"))
    assert_array_equal(alerts, scores > 0.5)


def test_thousands_of_trees_sum_exactly():
    detector = detector_of(random_forest("axis", trees=3000, depth=1))
    rows = awkward_rows(detector.forest, dtype=np.float32)
    assert_array_equal(run(to_onnx(Model({"": detector})), rows)[0], detector.evaluate(rows, backend="numpy"))


@pytest.mark.parametrize(
    "forest", [f for f in FORESTS if f.method not in ("streaming", "functional", "deep")]
)
@pytest.mark.parametrize("count", [0, 1, 400])
def test_fitted_forests_keep_a_threshold_that_rows_tie_with(forest, count):
    x = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
    x[5::7, 2] = np.nan
    model = forest(n_estimators=10, random_state=0).fit(x)
    model.threshold_ = model.anomaly_score(x)[0]
    scores, alerts = run(model.to_onnx(), x[:count])
    assert_array_equal(scores, model.anomaly_score(x)[:count])
    assert_array_equal(alerts, model.predict(x)[:count] == -1)


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
def test_trees_with_no_split():
    x = np.ones((5, 2), np.float32)
    assert_array_equal(run(IsolationForest(n_estimators=3).fit(x).to_onnx(), x)[0], 0.5)


def test_the_file_names_its_features_and_uses_standard_operators(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(99, 2)), columns=["flow", "°C"])
    RobustIsolationForest(n_estimators=3).fit(frame).to_onnx(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in graph.graph.node} == {"", "ai.onnx.ml"}
    assert [given.type.tensor_type.elem_type for given in graph.graph.input] == [onnx.TensorProto.FLOAT]
    assert json.loads({entry.key: entry.value for entry in graph.metadata_props}["features"]) == [
        "flow",
        "°C",
    ]


def test_what_cannot_be_exported_is_refused_by_name(monkeypatch):
    detector = detector_of(random_forest("axis"))
    with pytest.raises(InputError, match=r"fleet.*'pump'"):
        to_onnx(Model({"a": detector}, by="pump"))

    monkeypatch.setattr(Detector.__mro__[1], "kinds", {})
    other = fit(np.eye(8), Settings("deep", 2))
    with pytest.raises(InputError, match="the deep forest"):
        to_onnx(Model({"": other}))


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install ".\[onnx\]"'):
        to_onnx(Model({"": detector_of(random_forest("axis"))}))


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
@pytest.mark.parametrize("sign", ["<", "<=", ">", ">=", "==", "!=", None])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_models_codes_for_missing_and_its_conditions_go_with_it(sign, dtype, tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(3000, 3)), columns=["mode", "flow", "heat"])
    rows["mode"] = np.repeat(rng.permutation([0.1, 0.2, 0.3] * 2), 500)
    rows.iloc[5::97, 0], rows.iloc[7::89, 0], rows.iloc[9::83, 2] = np.nan, -99.9, -99.9
    flags = {"where": f"Mode {sign} 0.2"} if sign else {"method": "temporal"}
    monitor = Monitor(trees=6, missing=[-99.9, "off"], **flags).fit(rows)
    monitor.save(tmp_path / "model.npz")
    scores, _ = run(load(tmp_path / "model.npz").to_onnx(dtype=dtype), rows.to_numpy(dtype))
    assert_array_equal(scores, monitor.score(rows.astype(dtype)).rows.anomaly_score)
    assert (0.2 < np.isnan(scores).mean() < 0.8) == bool(sign)
