"""The commands and options that reach other tools: export, completion, --workers, and imported models."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from sklearn.ensemble import IsolationForest

from gpu_iforest import from_sklearn
from gpu_iforest.cli import cli


def invoke(line, **how):
    return CliRunner().invoke(cli, line.split(), prog_name="gpu-iforest", **how)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """model.npz from scikit-learn, rows.csv with its columns in another order, and its alerts for them."""
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["flow", "heat"])
    theirs = IsolationForest(n_estimators=10, contamination=0.1, random_state=0).fit(frame)
    from_sklearn(theirs).save("model.npz")
    frame[["heat", "flow"]].to_csv("rows.csv", index=False)
    return frame, theirs.predict(frame) == -1


def test_an_imported_model_scores_files_on_workers(imported):
    line = "score model.npz rows.csv --workers 1"
    done = subprocess.run(
        [sys.executable, "-m", "gpu_iforest", *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == invoke("score model.npz rows.csv").stdout
    assert_array_equal([row.endswith("true") for row in done.stdout.lower().splitlines()[1:]], imported[1])
    assert "distributed" not in done.stderr


def test_export_writes_a_model_that_onnxruntime_runs(imported):
    assert "flow, heat" in invoke("export model.npz -o model.onnx --dtype float64").stderr
    alerts = onnxruntime.InferenceSession("model.onnx").run(
        ["is_anomaly"], {"readings": imported[0].to_numpy()}
    )
    assert_array_equal(alerts[0], imported[1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.npz", "would replace"), ("rows.csv", "would replace readings"), ("new.txt", "model.onnx")],
)
def test_export_replaces_neither_the_model_nor_a_table(imported, tmp_path, name, message):
    (tmp_path / name).touch()
    before, result = (tmp_path / name).read_bytes(), invoke(f"export model.npz -o {name}")
    assert result.exit_code == 1 and message in result.stderr
    assert (tmp_path / name).read_bytes() == before


def test_commands_and_choices_complete():
    assert "_GPU_IFOREST_COMPLETE=zsh_complete" in invoke("completion zsh").stdout
    typed = {"COMP_WORDS": "gpu-iforest score --backend cu", "COMP_CWORD": "3"}
    assert invoke("", env=typed | {"_GPU_IFOREST_COMPLETE": "bash_complete"}).stdout == "plain,cuda\n"
