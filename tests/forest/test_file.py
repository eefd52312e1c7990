"""Model files open whole, or are refused before a kernel could see them."""

import io
import json
import pickle
import threading
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import gpu_iforest
from gpu_iforest import ModelFileError
from gpu_iforest.detectors import Model
from gpu_iforest.forest.record import MAX_BYTES, VERSION, read_record, write_record
from tests.estimators.kinds import FORESTS
from tests.forests import random_forest

X = np.random.default_rng(0).normal(size=(100, 3))


@pytest.fixture
def path(tmp_path):
    gpu_iforest.RobustIsolationForest(n_estimators=3, random_state=0).fit(X).save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, change):
    with np.load(path) as stored:
        arrays = dict(stored)
    metadata = json.loads(arrays["metadata"].tobytes())
    change(arrays, metadata)
    with path.open("wb") as stream:
        np.savez(stream, **arrays | {"metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})


@pytest.mark.parametrize("forest", FORESTS)
def test_a_model_comes_back_whole(forest, tmp_path):
    import pandas as pd

    frame = pd.DataFrame(X, columns=["flow", "record", "°C"])
    model = forest(n_estimators=np.int64(7), max_samples=0.5, random_state=3).fit(frame)
    model.offset_ = -0.55
    model.save(tmp_path / "model.npz")
    loaded = gpu_iforest.load(tmp_path / "model.npz")
    assert type(loaded) is forest
    assert loaded.get_params() == model.get_params()
    assert list(loaded.feature_names_in_) == list(frame)
    np.testing.assert_array_equal(loaded.decision_function(frame), model.decision_function(frame))


def test_the_backend_is_not_saved(tmp_path):
    model = gpu_iforest.IsolationForest(n_estimators=3).fit(X).set_params(backend="cuda")
    model.save(tmp_path / "model")
    assert gpu_iforest.load(tmp_path / "model").predict(X).shape == (100,)


def test_every_cut_is_refused(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="damaged"):
            Model.load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(path):
    whole, expected = path.read_bytes(), pickle.dumps(Model.load(path))
    for at in range(0, len(whole), 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            model = Model.load(path)
        except ModelFileError:
            continue
        assert pickle.dumps(model) == expected


def test_a_rewritten_value_is_refused(path):
    rewrite(path, lambda arrays, _: arrays["arrays"].put(0, 1))
    with pytest.raises(ModelFileError, match="altered"):
        Model.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda _, metadata: metadata.update(version=VERSION + 1))
    with pytest.raises(ModelFileError, match=r"newer.*upgrade"):
        Model.load(path)


def test_a_pickle_is_refused(path):
    rewrite(path, lambda arrays, _: arrays.update({"arrays": np.array([print], object)}))
    with pytest.raises(ModelFileError, match="not the bytes"):
        Model.load(path)


def test_an_array_that_claims_terabytes_is_refused(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.npy", header.getvalue())
    with pytest.raises(ModelFileError, match="claims"):
        Model.load(path)


def test_a_file_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setitem(MAX_BYTES, "arrays", 1000)
    with pytest.raises(ModelFileError, match="too large"):
        Model.load(path)


@pytest.mark.parametrize(
    "kind, part, name, value",
    [
        ("axis", "trees", "columns", 5),
        ("axis", "trees", "columns", -1),
        ("axis", "trees", "cuts", np.nan),
        ("axis", "trees", "cuts", -0.0),
        ("axis", "trees", "leaves", 2**31),
        ("axis", "scaling", "scale", 0),
        ("node", "trees", "columns", 10**6),
        ("level", "normals", "features", 5),
        ("level", "normals", "weights", -128),
        ("level", "relations", "members", 9),
        ("level", "relations", "precision", -1),
        ("envelope", "envelope", "reach", np.inf),
    ],
)
def test_an_unsafe_value_is_refused_even_with_a_good_checksum(kind, part, name, value, tmp_path):
    forest = random_forest(kind)
    getattr(getattr(forest, part), name).flat[0] = value
    write_record(forest, tmp_path / "forest")
    with pytest.raises(ModelFileError, match="invalid"):
        read_record(tmp_path / "forest")


@pytest.mark.parametrize("part", ["scaling", "trees", "normals", "relations", "envelope"])
def test_parts_of_another_shape_are_refused(part):
    with pytest.raises(ModelFileError, match="invalid"):
        replace(random_forest("envelope"), **{part: getattr(random_forest("envelope", 4, trees=3), part)})


def test_a_model_loads_where_no_thread_can_start(path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Model.load(path).detector.forest.features == 3
