"""`gpu-iforest stream`, on whole inputs and on a live pipe."""

import io
import json
import queue
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from pyarrow import csv

from gpu_iforest import RobustIsolationForest, StreamingIsolationForest, load
from gpu_iforest.cli import cli

ROWS = np.random.default_rng(0).normal(size=(1000, 2)).round(4)
ROWS[900, 0] = 30
HEADER = "id,flow,heat\n"
LINES = [f"{at},{flow},{heat}\n" for at, (flow, heat) in enumerate(ROWS)]
SMALL = ["stream", "--window", "600", "--backend", "numpy"]


def run(text, *arguments):
    return CliRunner().invoke(cli, [*SMALL, *map(str, arguments)], input=text)


def table(result):
    return csv.read_csv(io.BytesIO(result.stdout_bytes)).to_pandas()


@contextmanager
def live(*arguments):
    """The command as a process, and a function that sends it text and waits for some lines."""
    command = [sys.executable, "-m", "gpu_iforest", *SMALL, *map(str, arguments)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, text=True) as process:
        answers = queue.Queue()
        threading.Thread(target=lambda: [*map(answers.put, process.stdout)], daemon=True).start()

        def send(text, count):
            process.stdin.write(text)
            process.stdin.flush()
            return [answers.get(timeout=60) for _ in range(count)]

        try:
            yield process, send
        finally:
            process.kill()


def test_it_gives_the_estimators_results_and_writes_cells_back_as_they_were():
    result = run(HEADER + "".join(LINES), "--json")
    scores, alerts = StreamingIsolationForest(window=600, random_state=0).score_and_learn(ROWS)
    assert_array_equal(table(result).anomaly_score, scores)
    assert alerts[900] and table(result).is_anomaly[900]
    assert result.stdout.splitlines()[1] == LINES[0].strip() + ",,"
    facts = json.loads(result.stderr.splitlines()[-1])
    assert (facts["rows"], facts["scored"], facts["alerts"]) == (1000, 800, alerts.sum())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_export_scores_alike(encoding):
    text = "Pump 7\nid;flow;heat °C\n" + "".join(LINES).replace(",", ";").replace(".", ",")
    result = run(text.replace("\n", "\r\n").strip().encode(encoding))
    assert_array_equal(table(result).anomaly_score, table(run(HEADER + "".join(LINES))).anomaly_score)


@pytest.mark.parametrize("stop, header", [(50, HEADER), (555, HEADER), (555, "")])
def test_a_state_resumes_exactly(tmp_path, stop, header):
    state = tmp_path / "state.npz"
    first = run(HEADER + "".join(LINES[:stop]), "--state", state)
    second = run(header + "".join(LINES[stop:]), "--state", state)
    resumed = first.stdout.splitlines() + second.stdout.splitlines()[1:]
    assert resumed == run(HEADER + "".join(LINES)).stdout.splitlines()


def test_a_bad_line_is_named_and_what_came_before_is_answered_and_saved(tmp_path):
    result = run(HEADER + "".join(LINES[:250]) + "250,oops,1\n" + LINES[251], "--state", tmp_path / "s.npz")
    assert result.exit_code == 1 and "line 252" in result.stderr and "--bad-cells" in result.stderr
    assert len(table(result)) == 250
    assert len(load(tmp_path / "s.npz").detector_.held) == 50


@pytest.mark.parametrize("at", [3, 250, 999])
@pytest.mark.parametrize("flags", [[], ["--bad-cells", "missing"]])
def test_a_stray_quote_stops_the_feed_by_name(at, flags):
    result = run(HEADER + "".join([*LINES[:at], '"', *LINES[at:]]), *flags)
    assert result.exit_code == 1 and f"line {at + 2}, a quote opens" in result.stderr
    assert len(table(result)) == at


def test_a_live_feed_stops_one_line_after_a_stray_quote():
    with live() as (process, send):
        send(HEADER + "".join(LINES[:9]), 10)
        send('9,"1.5,2\n' + LINES[10], 0)
        assert process.wait(60) == 1


def test_a_quoted_note_may_have_several_lines():
    rows = [
        line.strip() + (',"oiled,\nchecked"\n' if at == 300 else ",ok\n") for at, line in enumerate(LINES)
    ]
    assert len(table(run("id,flow,heat,note\n" + "".join(rows)))) == 1000


def test_a_closing_line_is_left_out_aloud():
    result = run(HEADER + "".join(LINES) + "Total,5000,5000\n")
    assert result.stdout == run(HEADER + "".join(LINES)).stdout and "closing line" in result.stderr


def test_only_alerts_may_be_asked_for():
    found = table(run(HEADER + "".join(LINES), "--only-anomalies"))
    assert found.is_anomaly.all() and 900 in found.id.values


def test_a_state_is_never_replaced_by_something_else(tmp_path):
    other, state = tmp_path / "other.npz", tmp_path / "state.npz"
    RobustIsolationForest(n_estimators=5).fit(ROWS).save(other)
    run(HEADER + "".join(LINES[:300]), "--state", state)
    saved = other.read_bytes(), state.read_bytes()
    assert "not a single streaming forest" in run(HEADER + LINES[0], "--state", other).stderr
    assert "--trees 50" in run(HEADER + LINES[0], "--state", state, "--trees", 7).stderr
    assert "heat" in run("id,flow\n1,2.5\n", "--state", state).stderr
    assert (other.read_bytes(), state.read_bytes()) == saved


def test_a_fitted_model_skips_the_warm_up(tmp_path):
    (tmp_path / "healthy.csv").write_text(HEADER + "".join(LINES[:800]))
    state = str(tmp_path / "state.npz")
    CliRunner().invoke(cli, ["fit", str(tmp_path / "healthy.csv"), "--method", "streaming", "-o", state])
    result = CliRunner().invoke(cli, ["stream", "--state", state], input=HEADER + LINES[900])
    assert table(result).is_anomaly.tolist() == [True]


@pytest.mark.parametrize("number, sent", [(signal.SIGINT, 40), (signal.SIGTERM, 230)])
def test_a_slow_feed_is_answered_line_by_line_and_saved_on_a_signal(tmp_path, number, sent):
    state, expected = tmp_path / "state.npz", run(HEADER + "".join(LINES)).stdout.splitlines(keepends=True)
    with live("--state", state) as (process, send):
        answers = send(HEADER, 0) + send(LINES[0], 2)
        for line in LINES[1:sent]:
            answers += send(line[:5], 0) + send(line[5:], 1)
        send("999,1.", 0)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    answers += run(HEADER + "".join(LINES[sent:]), "--state", state).stdout.splitlines(keepends=True)[1:]
    assert answers == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--window 1000000000", "the limit for window is"),
        ("--window 500000000", "columns, the limit for window"),
        ("--trees 10000000", "padded leaves"),
        ("--window 30000000 --samples 5000000", "padded leaves"),
    ],
)
def test_limits_are_checked_before_any_row_is_answered_or_fitted(flags, message, tmp_path):
    result = run(HEADER + "".join(LINES[:3]), *flags.split())
    assert (result.exit_code, result.stdout) == (1, "") and message in " ".join(result.stderr.split())
    (rows := tmp_path / "rows.csv").write_text(HEADER + "".join(LINES))
    command = ["fit", str(rows), "-o", str(tmp_path / "model.npz"), "--method", "streaming", *flags.split()]
    result = CliRunner().invoke(cli, command)
    assert result.exit_code == 1 and message in " ".join(result.stderr.split())


def test_only_the_chosen_columns_count_towards_the_limit():
    assert run(HEADER + "".join(LINES[:3]), "--window", 500_000_000, "--columns", "flow").exit_code == 0


def test_the_default_window_is_the_estimators(tmp_path):
    CliRunner().invoke(cli, ["stream", "--state", str(tmp_path / "state.npz")], input=HEADER + "".join(LINES))
    assert load(tmp_path / "state.npz").window == StreamingIsolationForest().window
