"""The GPU's tables and the report that gathers them: their logic, on tiny sizes. No time is judged."""

import json
import os
import re
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gpu_iforest.methods import METHOD_NAMES
from tests.backends.cuda import stand_in

ROOT = Path(__file__).parents[3]
OPTIONAL = ("pandas", "polars", "dask", "distributed", "onnx", "onnxruntime", "hypothesis", "matplotlib")
FACTS = {"card": "0: Card, 8 GiB", "processor": "Chip, 2 cores", "commit": "abc123", "nvforest-cu13": "26.10"}
MODULES = {"speed": "speed.sections", "candidates": "gpu.candidates", "gpu_report": "gpu.report"}
PAGE = "Before\n<!-- device -->\nNot measured yet.\n<!-- /device -->\nAfter\n"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the scripts need a POSIX system")


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Import a benchmark, with a page of its own to write to."""
    (tmp_path / "figures.md").write_text(PAGE)
    monkeypatch.setattr(import_module("benchmarks.common"), "DOCS", tmp_path)
    monkeypatch.setitem(sys.modules, "nvforest", None)
    with mock.patch.dict(os.environ):
        yield lambda name: import_module(f"benchmarks.{MODULES.get(name, name)}")
    sys.modules.pop("benchmarks.gpu.candidates", None)  # which holds this test's CuPy


@pytest.fixture
def timed(load, host, tmp_path):
    def lines(section):
        load("speed").main([section, "--quick", "--lines", str(tmp_path / section)])
        return [json.loads(line) for line in (tmp_path / section).read_text().splitlines()]

    return lines


def test_a_gpu_section_without_a_gpu_fails_and_says_why(load):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES"):
        load("speed").main(["device", "host"])
    with pytest.raises(SystemExit, match="no section gpu"):
        load("speed").main(["gpu"])


def test_without_nvforest_there_is_no_ratio(timed):
    (line,) = timed("device")
    assert line["cells"]["Fastest peer"] == "none ran" and line["cells"]["robust"].endswith(" M/s")


@pytest.mark.parametrize("place", ["device", "host", "gpu-default"])
def test_nvforest_races_at_its_best_setting(load, timed, monkeypatch, place):
    clock = SimpleNamespace(now=0.0)

    def load_from_sklearn(fitted, *, device, layout, precision):
        def predict(rows, *, chunk_size):
            if chunk_size > 16:
                raise RuntimeError("too little shared memory")
            clock.now += 1 + abs(chunk_size - 8) + (layout != "layered")
            return stand_in.empty(len(rows))

        assert (device, precision) == ("gpu", "single")
        return SimpleNamespace(predict=predict)

    def perf_counter():
        clock.now += 0.25
        return clock.now

    monkeypatch.setitem(sys.modules, "nvforest", SimpleNamespace(load_from_sklearn=load_from_sklearn))
    monkeypatch.setattr(load("common"), "time", SimpleNamespace(perf_counter=perf_counter))
    # The default forest races on the device, host to host, and as a fleet of two, whose set-up has no peer.
    ratios = ["5.0x", "5.0x", "4.5x", "M/s"] if place == "gpu-default" else ["5.0x"]
    lines = timed(place)
    assert [[*line["cells"].values()][2].split()[-1].strip("*") for line in lines] == ratios
    assert {line["numbers"]["peer"] for line in lines[:3]} == {"nvForest (layered, 8)"}


def test_every_method_is_timed_on_the_gpu(timed):
    assert [line["cells"]["Forest"] for line in timed("gpu-forests")] == list(METHOD_NAMES)


def test_every_candidate_is_right_and_one_is_chosen(load, timed, monkeypatch):
    monkeypatch.setattr(load("candidates"), "CORE", ("robust", "standard"))
    found = [line["numbers"] for line in timed("kernels")]
    assert all(each["right"] for each in found)
    assert {each["plan"]["name"] for each in found} == {"axis_walk", "project_walk", "sparse_walk", "prepare"}
    assert [each["plan"]["name"] for each in found if each["chosen"]] == ["project_walk", "axis_walk"]


def test_a_wrong_candidate_gets_no_rate(load, timed, host, monkeypatch, tmp_path):
    monkeypatch.setattr(load("candidates"), "CORE", ("standard",))
    host.faults = ("prepare",)
    with pytest.raises(SystemExit, match="differ from NumPy"):
        timed("kernels")
    assert json.loads((tmp_path / "kernels").read_text().splitlines()[-1])["cells"]["Rate"] == "WRONG"


def test_stages_go_on_after_a_failure_and_keep_what_they_finished(load, tmp_path, monkeypatch):
    """The clock is the test's own, and jumps past the second stage's limit once that has written a line."""
    script, line = load("gpu_report"), json.dumps({"cells": {"Rate": "7 M/s"}, "numbers": {}})
    table = tmp_path / "hangs.lines"

    def monotonic():
        return 250 if table.exists() and table.read_text().endswith("{") else 0

    monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=monotonic))
    hang = f"sleep 600 & echo $! > {tmp_path}/child; printf '%s\\n{{' '{line}' > {table}; wait"
    plan = [
        script.Stage("fails", 1, [["sh", "-c", "echo the cause; exit 1"], ["touch", tmp_path / "reached"]]),
        script.Stage("hangs", 1, [["sh", "-c", hang]]),
        script.Stage("lacks", 1, [["false"]], needs="no-such-program"),
        script.Stage("reads", 1, [["grep", "7 M/s", tmp_path / "report.md"]]),
    ]
    script.run(plan, {"quick": False, "error": None, "facts": FACTS, "stages": {}}, tmp_path, tmp_path, 400)
    stages = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert [stage["status"] for stage in stages.values()] == ["failed", "out of time", "skipped", "passed"]
    assert stages["hangs"]["lines"] == [json.loads(line)] and not (tmp_path / "reached").exists()
    assert all(text in (tmp_path / "report.md").read_text() for text in ("the cause", "abc123", "Card"))
    state = Path("/proc", (tmp_path / "child").read_text().strip(), "cmdline")
    for _ in range(100):
        if not state.exists() or not state.read_text():
            return
        time.sleep(0.1)
    pytest.fail("the stage's child lives on")


def test_the_tests_have_twice_the_time_that_they_take_in_one_process(load, tmp_path):
    script, setting_up, testing = load("gpu_report"), 20, 105
    first, *others = script.stages(SimpleNamespace(quick=False), tmp_path)
    part = first.share / sum(stage.share for stage in (first, *others))
    assert first.name == "tests" and part * (60 * script.MINUTES - setting_up) >= 2 * testing


def test_one_command_lists_and_finds_every_benchmark():
    for module, _ in import_module("benchmarks.__main__").BENCHMARKS.values():
        assert "def main(" in ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text()
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "sped"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 1 and "gpu-report" in done.stdout and "no benchmark sped" in done.stderr


def test_with_no_gpu_the_report_fails_and_says_why(tmp_path):
    env = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/gpu_report.sh", "out", "--quick"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "CUDA_VISIBLE_DEVICES" in done.stderr
    assert "CUDA_VISIBLE_DEVICES" in (tmp_path / "out/report.md").read_text()


def test_the_gpu_tests_and_benchmarks_need_no_optional_library():
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}));"
        "import benchmarks.speed.sections, benchmarks.gpu.report, pytest;"
        "sys.exit(pytest.main('--co -q -m gpu --confcutdir tests/backends tests/backends/cuda'.split()))"
    )
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gpu_script_names_only_tests_that_exist():
    named = re.findall(r"tests/[\w/.]+", (ROOT / "scripts/test_gpu.sh").read_text())
    assert named and all((ROOT / name).exists() for name in named)


def publish(load, folder, peer="nvForest", quick=False, **statuses):
    names = ["tests", "parity", "sanitizer", *load("speed").GPU_SECTIONS]
    stages = {name: {"status": statuses.get(name, "passed"), "lines": []} for name in names}
    for name in names[3:]:
        stages[name]["lines"].append({"cells": {"Rate": f"rate of {name}"}, "numbers": {"peer": peer}})
    report = {"quick": quick, "error": None, "facts": FACTS, "stages": stages}
    (folder / "report.json").write_text(json.dumps(report))
    load("speed").main(["--report", str(folder / "report.json")])


@pytest.mark.parametrize("peer", ["nvForest", None])
def test_a_report_fills_the_docs_on_a_machine_with_no_gpu(load, tmp_path, peer):
    publish(load, tmp_path, peer, host="out of time", limits="failed")
    page = (tmp_path / "figures.md").read_text()
    filled = [name for name in load("speed").GPU_SECTIONS if f"| rate of {name} |" in page]
    assert filled == ["gpu-default", "device", "host", "file-job", "gpu-forests"]
    assert "Card, 8 GiB; Chip, 2 cores; nvForest 26.10; commit abc123.\n<!-- /device -->\nAfter" in page


@pytest.mark.parametrize(
    ("flaw", "why"),
    [
        ({"tests": "out of time"}, "tests"),
        ({"quick": True}, "quick"),
        ({"parity": "failed"}, "parity"),
        ({"sanitizer": "failed"}, "sanitizer"),
    ],
)
def test_an_unsound_report_is_not_published(load, tmp_path, flaw, why):
    with pytest.raises(SystemExit, match=why):
        publish(load, tmp_path, **flaw)
    assert (tmp_path / "figures.md").read_text() == PAGE
