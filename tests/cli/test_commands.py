import json
from dataclasses import fields
from pathlib import Path

import click
import numpy as np
import pytest

from gpu_iforest import __version__, backends, detectors, sample
from gpu_iforest.backends import cpu
from gpu_iforest.cli import cli
from gpu_iforest.cli.console import Exit
from gpu_iforest.jobs import ScoreOptions
from gpu_iforest.options import BACKENDS
from gpu_iforest.tables import ReadOptions
from tests.plant import load, save

MANUAL = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_and_option_is_documented(name):
    command = cli.commands[name]
    assert command.help
    for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
        assert option.help, option.opts


def test_every_exit_code_is_documented():
    assert all(f"| {code.value} |" in MANUAL for code in Exit)


def test_the_choices_and_flags_are_the_librarys():
    assert BACKENDS == backends.BACKENDS
    flags = {parameter.name for name in ("fit", "score") for parameter in cli.commands[name].params}
    assert {field.name for record in (ReadOptions, ScoreOptions) for field in fields(record)} <= flags


def test_the_sample_faults_are_found_and_its_labels_are_not_sensors(run):
    result = run("score", "model.npz", "faulty.csv", "-o", "out.csv", "--json", "--fail-on-anomaly", code=3)
    facts, scores = json.loads(result.stdout), load("out.csv")
    recovering = scores.is_fault.rolling(40, 1).max() > scores.is_fault
    recall = scores[~recovering].groupby("fault").is_anomaly.mean()
    assert recall.pop("healthy") < 0.01 and recall.min() > 0.9 and set(recall.index) == set(sample.FAULTS)
    assert list(facts["missing_share"]) == list(sample.SENSORS)
    assert facts["flagged_share"] == scores.is_anomaly.mean() and 0.001 < facts["expected_share"] < 0.005
    assert "--force" in run("sample", code=1).stderr


def test_exit_codes_tell_healthy_from_blind(run):
    check = ("score", "model.npz", "healthy.csv", "-o", "out.csv", "--fail-on-anomaly")
    run(*check)
    run(*check, "--since", "2030-01-01", code=4)
    run(*check, "--top", 0, code=2)


@pytest.mark.parametrize("method", detectors.METHODS)
def test_detect_is_fit_then_score_and_reruns_agree(run, method):
    how = ("--method", method, "--trees", 10, "--samples", 64, "--contamination", "1%")
    run("fit", "faulty.csv", "-o", "m.npz", *how)
    piped = run("detect", "-", *how, input=Path("faulty.csv").read_bytes())
    assert piped.stdout == run("score", "m.npz", "faulty.csv").stdout
    alerts = piped.stdout.count(",true\n")  # Rows tied at the threshold are not flagged.
    assert 30 < alerts <= 40 and f"{alerts} alerts" in piped.stderr
    facts = json.loads(run("info", "m.npz", "--json").stdout)
    assert (facts["method"], facts["trees"], facts["samples"]) == (method, 10, 64)


def test_json_stays_out_of_results_on_standard_output(run):
    result = run("score", "model.npz", "faulty.csv", "--json", "-q", "--top", 2)
    assert len(result.stdout.splitlines()) == 3 and json.loads(result.stderr)["rows"] == 4000


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("score model.npz absent.csv", "absent.csv: no such file"),
        ("score absent.npz faulty.csv", "absent.npz: No such file"),
        ("score healthy.csv faulty.csv", "not a gpu_iforest model; the first argument"),
        ("score model.npz faulty.csv -o model.onnx", ".csv or .parquet"),
        ("score model.npz faulty.csv --merge-gap 1.5", "whole rows, or a time with a unit"),
        ("fit healthy.csv -o model.onnx", "export"),
        ("stream --state state.csv", "--state names"),
        ("score model.npz faulty.csv --since 2025-01-06 --until 06:10", "so give a date"),
        ("stream --window 50", "--window must"),
        (
            "detect faulty.csv --alpha 1",
            "--alpha does not apply to the robust forest, only to the functional",
        ),
        ("detect faulty.csv --trees 1000000", "lower --samples or --trees"),
        ("compare faulty.csv -k 5000", "--top must"),
        ("score model.npz faulty.csv -o out.xlsx", ".csv or .parquet"),
        ("score model.npz faulty.csv --threshold 7", "between 0 and 1"),
        ("score model.npz faulty.csv --merge-gap soon", "--merge-gap"),
        ("score model.npz faulty.csv --resume", "give -o"),
        ("score model.npz faulty.csv --events -", "standard output"),
        ("detect faulty.csv --exclude flow", "Near names: flow_m3h"),
        ("detect faulty.csv --extension-level 1", "--extension-level"),
        ("detect faulty.csv --contamination 0.9", "--contamination"),
    ],
)
def test_a_mistake_gets_one_line(run, words, cause):
    result = run(*words.split(), "-q", code=1)
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ") and cause in line and not result.stdout


@pytest.mark.parametrize("name", ["a.csv.gz", "a.npy", "a.feather", "a.log", "a.xlsx"])
def test_a_model_replaces_only_a_model(run, name):
    with Path(name).open("wb") as file:
        np.savez(file, readings=np.ones(3))
    before = Path(name).read_bytes()
    assert "-o names the model file" in run("fit", "-o", name, "healthy.csv", code=1).stderr
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("kept", [0, 100, None], ids=["empty", "cut", "whole"])
def test_an_earlier_model_is_replaced(run, kept):
    Path("pump.model").write_bytes(Path("model.npz").read_bytes()[:kept])
    run("fit", "healthy.csv", "-o", "pump.model", "--trees", 3)
    assert "trees: 3" in run("info", "pump.model").stdout


def test_a_resumed_job_does_not_claim_earlier_rows(run):
    job = ("score", "model.npz", "healthy.csv", "-o", "out/", "--resume")
    run(*job)
    assert "Scored 0 rows, and counted 4,000 that were scored earlier." in run(*job).stderr
    assert "Scored 4,000 rows in" in run(*job, "faulty.csv").stderr


def test_names_are_never_terminal_escapes_and_warnings_are_plain(run):
    name = "[red]\x1b[2J.csv"
    Path(name).write_text("a\x1b[31m,[/b]\n" + "1.5,2.5\n" * 20)
    printed = run("fit", name, "-o", "m.npz").stderr + run("info", "m.npz").stdout
    printed += run("score", "model.npz", name, code=1).stderr
    assert "\x1b" not in printed and "[red]\\x1b[2J.csv" in printed and "[/b]" in printed
    assert "\nWarning: nothing varies" in printed and "DataWarning" not in printed


def test_parity_passes_and_catches_one_wrong_bit(run, monkeypatch):
    assert "0 differ" in run("parity", "model.npz", "faulty.csv", "--require", "cpu").stdout
    run("fit", "healthy.csv", "-o", "model.npz", "--method", "robust")
    right = cpu.Scorer.__call__

    def wrong(self, *arguments):
        results = right(self, *arguments)
        results[17] = np.nextafter(results[17], 99)
        return results

    monkeypatch.setattr(cpu.Scorer, "__call__", wrong)
    printed = run("parity", "model.npz", "faulty.csv", code=3).stdout
    assert " 0 differ" not in printed and "faulty.csv, row 18:" in printed


def test_a_backend_that_cannot_run_is_an_error(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--require cuda" in run("parity", "model.npz", "faulty.csv", "--require", "cuda", code=1).stderr
    for command in (("score", "model.npz"), ("detect",)):
        assert "can't run" in run(*command, "faulty.csv", "--backend", "cuda", "-q", code=1).stderr
    assert "cuda: unusable" in run("info").stdout and __version__ in run("--version").stdout


def test_explain_finds_the_alerting_machine_of_a_pivoted_row(run):
    def save(name, values):
        lines = (
            f"{1_700_000_000 + time},{'AB'[machine]},{'xy'[tag]},{value}\n"
            for (time, machine, tag), value in np.ndenumerate(values)
        )
        Path(name).write_text("time,machine,tag,value\n" + "".join(lines))

    values = np.random.default_rng(0).normal(size=(300, 2, 2))
    save("long.csv", values)
    run("fit", "long.csv", "--pivot", "tag,value", "--by", "machine", "--trees", 10, "-o", "m.npz")
    values[7, 1, 1] = 50
    save("long.csv", values)
    run("score", "m.npz", "long.csv", "--top", 1, "-o", "top.csv")
    row = load("top.csv").source_row[0]
    facts = json.loads(run("explain", "m.npz", "long.csv", "--row", row, "--json").stdout)
    assert (facts["group"], facts["is_anomaly"], facts["sensors"][0]["sensor"]) == ("B", True, "y")
    assert "no pivoted row" in run("explain", "m.npz", "long.csv", "--row", row + 1, code=1).stderr
    assert "the model's --by needs" in run("score", "m.npz", "faulty.csv", code=1).stderr


def test_explain_gives_a_row_the_score_that_it_had_in_its_folder(run):
    rows = load("faulty.csv")
    for name, part in ("b", rows[:2410]), ("a", rows[2410:3000]), ("c", rows[3000:]):
        save(part, Path(f"days/{name}.csv"))
    run("score", "model.npz", "faulty.csv", "-o", "out.parquet")
    for earlier in ("days", "days/b.csv"):
        said = run("explain", "model.npz", earlier, "days/a.csv", "--row", 40, "--json")
        assert json.loads(said.stdout)["anomaly_score"] == load("out.parquet").anomaly_score[2449]
    assert "needs its past" in run("explain", "model.npz", "days/a.csv", "--row", 40).stderr
    assert "needs its past" not in run("explain", "model.npz", "days/a.csv", "--row", 400).stderr
    assert (
        "a.csv has 590 rows" in run("explain", "model.npz", "days", "days/a.csv", "--row", 591, code=1).stderr
    )
