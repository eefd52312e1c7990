import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from gpu_iforest import DataWarning, InputError
from gpu_iforest.jobs import ScoreOptions, detect_files, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.plant import SETTINGS, frame, load, save


@pytest.fixture
def job(tmp_path, model, monkeypatch):
    """Score the folder in/, of three files, into out/."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.csv", "b.csv", "c.parquet"], 1):
        save(frame(200, seed).replace({"flow": {frame(200, seed).flow[7]: 99.0}}), Path("in", name))
    Path("model.npz").write_bytes(model.read_bytes())

    def job(reading=None, **options):
        return score_files("model.npz", ["in"], ScoreOptions(**{"output": "out/"} | options), reading)

    return job


def statuses(summary):
    return [file["status"] for file in summary.files]


def spoil(path):
    with Path(path).open("a") as file:
        file.write("2025-02-01 00:00:00,1,oops,3\n")


def test_a_bad_file_is_reported_and_the_rest_finish(job):
    spoil("in/b.csv")
    summary = job()
    assert statuses(summary) == ["scored", "failed", "scored"] and summary.to_dict()["rows"] == 400
    assert "in/b.csv: line 202, column 'pressure': 'oops'" in summary.files[1]["error"]
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["a.csv", "c.parquet"]
    assert job(ReadOptions(bad_cells="missing")).to_dict()["bad_cells"] == {"pressure": 1}


@pytest.mark.parametrize(
    ("name", "output"), [("b.csv", "jan/"), ("c.parquet", "jan/"), ("a.csv", "jan/a.csv")]
)
def test_other_readings_are_never_replaced(job, name, output):
    readings = Path(save(frame(50, 9), Path("jan", name)))
    before = readings.read_bytes()
    with pytest.raises(InputError, match=f"{name} would replace readings"):
        job(output=output)
    assert readings.read_bytes() == before and list(Path("jan").iterdir()) == [readings]


@pytest.mark.parametrize("flag", ["output", "events"])
@pytest.mark.parametrize("name", ["1.csv", "1.csv.gz", "1.parquet", "1.log"])
def test_no_output_replaces_readings_of_any_shape(job, flag, name):
    readings = Path(save(frame(50, 9).rename(columns={"flow": "anomaly_score"}), Path("k", name)))
    before = readings.read_bytes()
    with pytest.raises(InputError, match="would replace readings"):
        job(**{flag: str(readings)})
    assert readings.read_bytes() == before


def test_a_result_of_standard_input_replaces_neither_readings_nor_a_model(job, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in/a.csv").read_bytes())))
    Path("other.model").write_bytes(Path("model.npz").read_bytes())
    Path("cut.parquet").write_bytes(Path("in/c.parquet").read_bytes()[:-9])
    for name, loss in [
        ("in/b.csv", "readings"),
        ("other.model", "a model"),
        ("cut.parquet", "a damaged file"),
    ]:
        with pytest.raises(InputError, match=f"would replace {loss}"):
            score_files("model.npz", ["-"], ScoreOptions(output=name))


def test_a_model_does_not_replace_saved_arrays(job):
    np.savez("readings.npz", flow=np.arange(9))
    with pytest.raises(InputError, match="would replace readings"):
        fit_files(["in/a.csv"], "readings.npz", SETTINGS)


@pytest.mark.parametrize("output", ["out/", "all.csv"])
def test_a_bad_input_leaves_the_earlier_events(job, output):
    options = {"output": output, "events": "events.csv", "report": "report.html"}
    job(**options)
    before = Path("events.csv").read_bytes()
    spoil("in/b.csv")
    with pytest.warns(DataWarning, match="is kept"):
        job(**options)
    assert Path("events.csv").read_bytes() == before
    assert set(load("events.partial.csv").file) == {"in/a.csv", "in/c.parquet"}
    assert Path("report.partial.html").exists() == (output == "all.csv")


def test_one_output_is_never_replaced_by_part_of_its_inputs(job):
    job(output="all.csv")
    spoil("in/b.csv")
    with pytest.warns(DataWarning, match="all.partial.csv"):
        summary = job(output="all.csv")
    assert statuses(summary) == ["scored", "failed", "scored"] and summary.to_dict()["rows"] == 400
    assert len(load("all.csv")) == 600 and len(load("all.partial.csv")) == 400


def test_one_new_output_holds_the_good_files_and_nothing_of_a_bad_one(job, any_batches):
    spoil("in/a.csv")
    spoil("in/b.csv")
    assert statuses(job(output="all.csv")) == ["failed", "failed", "scored"]
    assert load("all.csv").shape == (200, 3)


@pytest.mark.filterwarnings("ignore:sentinels")
@pytest.mark.parametrize("output", ["out/", "all.csv"])
def test_detect_goes_on_without_a_bad_file(job, output):
    spoil("in/a.csv")
    summary = detect_files(["in"], SETTINGS, ScoreOptions(output=output))
    assert statuses(summary) == ["failed", "scored", "scored"]
    assert summary.fitted.rows == summary.to_dict()["rows"] == 400


def test_no_model_is_made_from_part_of_its_inputs(job):
    spoil("in/a.csv")
    spoil("in/b.csv")
    with pytest.raises(InputError, match="would lack 2 of the 3 inputs"):
        fit_files(["in"], "new.npz", SETTINGS)
    assert not Path("new.npz").exists()


@pytest.mark.parametrize("top", [None, 5])
@pytest.mark.parametrize("output", ["all.csv", "all.parquet"])
@pytest.mark.parametrize("order", [1, -1])
def test_text_and_typed_inputs_share_one_output(job, order, output, top):
    save(load("in/c.parquet").rename(columns=str.upper), Path("in/c.parquet"))
    score_files("model.npz", ["in/a.csv", "in/c.parquet"][::order], ScoreOptions(output=output, top=top))
    result = load(output).rename(columns=str.lower)
    assert len(result) == (top or 400) and result.columns.is_unique
    assert sum(str(time).startswith("2025-01-01 00:00:07") for time in result.time) == 2


def test_resuming_gives_the_summary_and_events_of_a_whole_run(job):
    whole, events = job(events="events.csv"), Path("events.csv").read_bytes()
    Path("out/b.csv").unlink()
    resumed = job(events="events.csv", resume=True)
    assert statuses(resumed) == ["skipped", "scored", "skipped"]
    assert resumed.findings == whole.findings != [] and resumed.lines()[1:] == whole.lines()[1:]
    assert Path("events.csv").read_bytes() == events


def test_a_shared_output_is_resumed_whole_or_not_at_all(job):
    whole = job(output="all.csv", resume=True)
    resumed = job(output="all.csv", resume=True)
    assert set(statuses(resumed)) == {"skipped"} and resumed.lines()[-2:] == whole.lines()[-2:]
    assert [file["alerts"] for file in resumed.files] == [file["alerts"] for file in whole.files]
    Path("in/c.parquet").touch()
    assert set(statuses(job(output="all.csv", resume=True))) == {"scored"} and len(load("all.csv")) == 600


def test_resume_notices_an_edit_that_keeps_the_size_and_the_date(job):
    job()
    path = Path("in/a.csv")
    before = path.stat()
    path.write_text(path.read_text().replace("99.0", "98.0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("out/c.parquet").write_text("cut")
    assert statuses(job(resume=True)) == ["scored", "skipped", "scored"]


@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_receipt_is_not_trusted(job, cut):
    job()
    receipt = Path("out/.gpu-iforest/b.csv")
    held = bytearray(receipt.read_bytes())
    held[len(held) // 2] ^= 1
    receipt.write_bytes(receipt.read_bytes()[:-20] if cut else held)
    assert statuses(job(resume=True)) == ["skipped", "scored", "skipped"]


def test_resume_notices_another_model_or_other_options(job):
    job()
    assert set(statuses(job(resume=True, backend="numpy"))) == {"skipped"}
    assert set(statuses(job(resume=True, top=3))) == {"scored"}
    assert set(statuses(job(ReadOptions(missing=("99",)), resume=True, top=3))) == {"scored"}
    job()
    fit_files(["in"], "model.npz", SETTINGS, ReadOptions(missing=("99",)), force=True)
    assert set(statuses(job(resume=True))) == {"scored"}


def test_results_inside_the_input_folder_are_not_read_back(job):
    assert statuses(job(output="in/scores/")) == statuses(job(output="in/scores/")) == ["scored"] * 3


def test_inputs_of_one_name_keep_their_folders_or_else_are_refused_first(job):
    save(frame(9), Path("in/deeper/a.csv"))
    job(output="apart/")
    assert [len(load(f"apart/{name}")) for name in ("a.csv", "deeper/a.csv")] == [200, 9]
    save(frame(9), Path("in/A.csv"))
    with pytest.raises(InputError, match="would both be written"):
        job()
    assert not Path("out").exists()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("victim", ["in/a.csv", "model.npz"])
@pytest.mark.parametrize("flag", ["output", "events"])
def test_an_output_never_replaces_an_input_or_the_model(job, flag, victim, link):
    before = Path(victim).read_bytes()
    if link:
        link(victim, "alias.csv")
    with pytest.raises(InputError, match="would replace"):
        job(**{flag: "alias.csv" if link else victim})
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize("options", [{"output": "in/"}, {"output": "x.csv", "events": "./x.csv"}])
def test_outputs_that_collide_are_refused(job, options):
    with pytest.raises(InputError, match="would replace"):
        job(**options)


@pytest.mark.parametrize("output", ["in/a.csv", "in/b.csv", "in", "nowhere/model.npz"])
def test_a_model_is_never_written_over_a_table(job, output):
    with pytest.raises(InputError):
        fit_files(["in/a.csv"], output, SETTINGS)
    assert len(load("in/a.csv")) == len(load("in/b.csv")) == 200


@pytest.mark.parametrize("name", ["a.csv", "c.parquet"])
def test_readings_in_an_output_folder_inside_the_input_are_not_replaced(job, name):
    before = Path(save(frame(50), Path("in/old", name))).read_bytes()
    with pytest.raises(InputError, match=f"in/old/{name}"):
        job(output="in/old/")
    assert Path("in/old", name).read_bytes() == before


def test_earlier_events_and_empty_results_in_the_input_folder_are_passed_over(job):
    for _ in range(2):
        summary = job(output="in/out/", events="in/out/events.csv.gz", only_anomalies=True, threshold=1.0)
        assert statuses(summary) == ["scored"] * 3


def test_files_outside_the_period_are_no_finding_unless_all_are(job):
    save(frame(1000, 4)[500:], Path("in/d.csv"))
    summary = job(ReadOptions(since="2025-01-01 00:05"))
    assert summary.to_dict()["rows"] == 500 and not summary.findings
    assert "No row in the period: in/a.csv, in/b.csv, in/c.parquet." in summary.lines()
    assert [finding.kind for finding in job(ReadOptions(since="2026-01-01")).findings] == ["blind"]


def test_a_fit_to_a_small_share_of_the_rows_replaces_no_model_unasked(job):
    before = Path("model.npz").read_bytes()
    with pytest.raises(InputError, match=r"fitted on 10,000 rows.*--force"):
        fit_files(["in"], "model.npz", SETTINGS)
    assert Path("model.npz").read_bytes() == before


def test_files_whose_times_follow_on_are_one_series(job, tmp_path):
    table = frame(900, 1)
    table.loc[280:320, "heat"] += 20
    days = [
        save(table[start : start + 300], Path("days", f"{9 - start // 300}.csv")) for start in (0, 300, 600)
    ]
    for inputs in (days, ["days"]):
        score_files("model.npz", inputs, ScoreOptions("days.csv", events="events.csv", min_run=5))
        assert load("events.csv").alerts.tolist() == [41]
