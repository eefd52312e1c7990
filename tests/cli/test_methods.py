"""--steer, --method generalized, --normals and --extension-level auto."""

import json

import numpy as np
import pandas as pd
import pytest

import gpu_iforest
from gpu_iforest import options
from gpu_iforest.detectors.kinds.generalized import DIRECTIONS
from gpu_iforest.tasks.fit import sample as sampling
from tests.cli.conftest import invoke
from tests.detectors.test_labels import faults, labelled, precision

SENSORS = [f"s{number}" for number in range(12)]
STEER = ["--label", "verdict", "--steer"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows=400, spelling=(1, "", 0)):
    x, labels = labelled(rows)
    return pd.DataFrame(x, columns=SENSORS).assign(verdict=[spelling[label + 1] for label in labels])


def fit(frame, *flags, name="rows.csv", code=0):
    (frame.to_csv if name.endswith("csv") else frame.to_parquet)(name, index=False)
    return invoke("fit", name, "-o", "model.npz", "--trees", 30, *flags, code=code)


def scores(frame):
    return gpu_iforest.load("model.npz").anomaly_score(frame[SENSORS])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("method", ["robust", "extended", "generalized"])
def test_labelled_rows_survive_the_sampling(method, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_CELLS", 1)
    result = fit(table(100_000, (1, np.nan, 0)), *STEER, "--method", method, "--json", name="rows.parquet")
    facts = json.loads(result.stdout)
    assert (facts["sampled_rows"], facts["columns"]) == (2048, SENSORS)
    assert facts["labels"] == {"anomalies": 10, "normal": 10}
    assert precision(gpu_iforest.load("model.npz"), faults(60, 2)) > 0.8


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
@pytest.mark.parametrize(
    ("spelling", "flags"),
    [
        ((" Anomaly", "", "NORMAL"), ""),
        ((1.0, np.nan, 0.0), ""),
        ((True, None, False), ""),
        (("leak", "unknown", "ok"), "--normal-label ok"),
        (("-1", "0", "+1"), "--anomaly-label -1 --normal-label 1"),
    ],
)
def test_every_spelling_gives_the_same_model(spelling, flags, name):
    assert "10 rows labelled anomaly and 10 labelled normal" in fit(table(), *STEER).stderr
    expected = scores(table())
    fit(table(spelling=spelling), *STEER, *flags.split(), name=name)
    assert np.allclose(scores(table()), expected)


@pytest.mark.parametrize(
    ("spelling", "flags", "message"),
    [
        ((-1, 0, 1), STEER, "give both --anomaly-label and --normal-label"),
        ((-1, 1, 1), STEER[:2], "To scikit-learn -1 is the anomaly"),
        (("leak", "", ""), STEER[:2], "rows.csv: in column 'verdict', the labels are 'leak'"),
        (("leak", "ok", "ok"), [*STEER[:2], "--anomaly-label", "laek"], "no row has the label 'laek'"),
        ((1, 1, 1), STEER[:2], "except those that --label calls anomalies"),
        ((1, 0, 0), [*STEER, "--method", "standard"], "takes no labels"),
        ((1, 0, 0), ["--steer"], "give --label"),
        ((1, 0, 0), ["--anomaly-label", "1"], "give --label"),
    ],
)
def test_a_column_that_could_be_misread_is_refused(spelling, flags, message, tmp_path):
    result = fit(table(spelling=spelling), *flags, code=1)
    assert message in " ".join(result.stderr.split())
    assert not (tmp_path / "model.npz").exists()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_column_with_every_row_labelled_steers_too():
    fit(table(spelling=(1, 0, 0)), *STEER)
    assert precision(gpu_iforest.load("model.npz"), faults(60, 2)) > 0.8


def test_each_group_is_steered_by_its_own_labels():
    fleet = pd.concat([table().assign(pump="a"), table().assign(pump="b", verdict="")])
    fit(fleet, *STEER, "--by", "pump")
    models, odd = gpu_iforest.load("model.npz"), pd.DataFrame(faults(50, 2), columns=SENSORS)
    assert np.mean(models["a"].predict(odd) == -1) > 0.5 > np.mean(models["b"].predict(odd) == -1)


def test_detect_flags_the_known_anomalies_and_keeps_the_labels():
    table().to_csv("rows.csv", index=False)
    invoke("detect", "rows.csv", *STEER, "-o", "out.csv")
    out = pd.read_csv("out.csv")
    assert out.is_anomaly[out.verdict == 1].all() and not out.is_anomaly[out.verdict == 0].any()


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        ("--method generalized --directions top", {"directions": "top"}),
        ("--method extended --normals node --extension-level 2", {"normals": "node", "extension_level": 2}),
    ],
)
def test_a_normal_per_node_fits_and_scores(flags, parameters):
    frame = table()[SENSORS]
    fit(frame, *flags.split())
    assert gpu_iforest.load("model.npz").get_params().items() >= parameters.items()
    invoke("score", "model.npz", "rows.csv", "-o", "out.parquet", "--explain", 2)
    assert np.allclose(pd.read_parquet("out.parquet").anomaly_score, scores(frame))
    assert tuple(DIRECTIONS) == options.DIRECTIONS


def test_the_chosen_level_is_reported():
    flags = ["--method", "extended", "--extension-level"]
    assert "Chose extension level 2" in fit(table()[SENSORS[3:]], *flags, "auto").stderr
    assert "chosen extension level: 2" in invoke("info", "model.npz").stdout
    assert "neither auto nor" in fit(table(), *flags, "most", code=2).stderr
