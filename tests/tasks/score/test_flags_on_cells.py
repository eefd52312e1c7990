"""--where, --limit, --missing and --resume, on cells and folders as plants write them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import DataWarning, InputError, Monitor
from gpu_iforest.interchange import to_onnx
from tests.plant import frame, load, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plant(rows=1500, seed=0, start="2025-01-01"):
    return frame(rows, seed).assign(time=pd.date_range(start, periods=rows, freq="10min"))


@pytest.fixture(scope="module")
def plain():
    return Monitor(trees=20).fit(plant())


def later(rows=200, **columns):
    return plant(rows, 1, "2025-03-01").assign(**columns)


def limits_passed(result):
    return list(result.incidents[result.incidents.trouble == "limit"].reading)


def test_a_column_that_is_no_sensor_is_compared_in_the_unit_of_the_reference():
    fitted = Monitor(trees=20, exclude="power", limit="power > 1200").fit(plant().assign(power="900W"))
    tonight = later(power=["0.4kW"] * 50 + ["0.9kW"] * 100 + ["1.5kW"] * 50)
    result = fitted.score(tonight, where="power > 500")
    assert limits_passed(result) == [1500]
    assert_array_equal(result.rows.anomaly_score.isna(), np.arange(200) < 50)


@pytest.mark.parametrize("cell", ["95,5", "95 C"])
@pytest.mark.parametrize("flag", ["limit", "where"])
def test_a_number_that_a_condition_cannot_read_is_an_error(plain, flag, cell):
    tonight = later(x=["50.5"] * 150 + [cell] * 50)
    with pytest.raises(InputError, match=f"^the frame: column 'x', which --{flag} needs: '{cell}'"):
        plain.score(tonight, **{flag: "x > 10"})
    assert plain.score(tonight, where="x > 10", bad_cells="missing").rows.anomaly_score.isna().sum() == 50


@pytest.mark.parametrize("word", ["OFF", "30A"])
def test_a_word_among_numbers_only_fails(plain, word):
    result = plain.score(later(x=["50"] * 150 + [word] * 50), where="x > 10")
    assert result.rows.anomaly_score.isna().sum() == 50


@pytest.mark.parametrize("cells", [(0, 1), (0.0, 1.0), (False, True), ("no", "Yes"), ("OFF", "ON")])
@pytest.mark.parametrize("word", ["on", "yes", "true", "1"])
def test_on_yes_true_and_1_are_one_word(plain, cells, word):
    result = plain.score(later(x=[cells[0]] * 150 + [cells[1]] * 50), where=f"x == {word}")
    assert_array_equal(result.rows.anomaly_score.isna(), np.arange(200) < 150)


def test_a_fit_refuses_a_limit_that_could_never_be_judged():
    with pytest.raises(InputError, match="holds numbers, with 'hot'"):
        Monitor(limit="heat == hot").fit(plant())


@pytest.mark.parametrize(("column", "code"), [("status", "-9999.0"), ("power", "-9999.0kW")])
def test_a_code_for_missing_is_one_however_it_is_written(column, code):
    def written(rows):
        status = np.where(rows.index // 50 % 2, "RUN", "IDLE")
        return rows.assign(status=status, power=[f"{90 * flow:.1f}W" for flow in rows.flow])

    fitted = Monitor(trees=20, include="status", missing=-9999).fit(written(plant()))
    coded, blank = written(later()), written(later())
    coded.loc[60:70, column], blank.loc[60:70, column] = code, ""
    assert_array_equal(fitted.score(coded).rows.anomaly_score, fitted.score(blank).rows.anomaly_score)


def test_an_export_says_which_rows_it_cannot_leave_out():
    pytest.importorskip("onnx")
    fitted = Monitor(trees=5, where="status == RUN").fit(plant().assign(status="RUN"))
    with pytest.warns(DataWarning, match="leaves out rows by 'status'"):
        to_onnx(fitted.model, "m.onnx")


def days(rows, folder, pattern="%Y-%m-%d %H:%M"):
    folder.mkdir(parents=True, exist_ok=True)
    for day, own in rows.groupby(rows.time.dt.day):
        own.to_csv(folder / f"{day}.csv", index=False, date_format=pattern)


@pytest.mark.parametrize("pattern", ["%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M"])
def test_the_dates_of_one_input_settle_those_of_the_others(plain, tmp_path, pattern):
    tonight = later(144 * 13)
    tonight.loc[200:210, "heat"] += 20
    days(tonight, tmp_path / "all", pattern)
    found, expected = plain.score("all"), plain.score(tonight)
    assert_array_equal(found.rows.anomaly_score, expected.rows.anomaly_score)
    assert found.incidents.start.equals(expected.incidents.start)
    with pytest.raises(InputError, match="could be several dates; give --date-order"):
        plain.score(["all/1.csv", "all/2.csv"])
    with pytest.warns(DataWarning, match="could be several dates"):
        plain.score("all/2.csv")


def test_resuming_scores_again_what_follows_a_changed_file_of_the_same_machine(tmp_path):
    fleet = pd.concat(plant(seed=seed).assign(pump=pump) for seed, pump in enumerate("AB"))
    fitted = Monitor(trees=20, by="pump", where="flow > 5", settle="30min").fit(fleet)
    for pump in "AB":
        days(later(432), tmp_path / "in" / f"pump={pump}")
    fitted.score("in", output="out/", resume=True)
    save(later(144, flow=0), tmp_path / "in" / "pump=A" / "1.csv")
    fitted.score("in", output="out/", resume=True)
    fitted.score("in", output="fresh/")
    assert load("out/pump=A/2.csv").anomaly_score.isna().sum() == 3
    assert load("out/pump=A/2.csv").equals(load("fresh/pump=A/2.csv"))


def test_files_of_earlier_nights_settle_the_order_of_dates(plain, tmp_path):
    days(plant(432, 1, "2025-03-29"), tmp_path / "in", "%m/%d/%Y %H:%M")
    plain.score("in", state="state.npz")
    days(plant(288, 2, "2025-04-01"), tmp_path / "in", "%m/%d/%Y %H:%M")
    result = plain.score("in", state="state.npz")
    assert len(result.rows) == 288 and not result.findings


def test_a_column_called_group_gives_way_to_those_of_by(tmp_path):
    fleet = pd.concat(plant(seed=seed).assign(pump=pump) for seed, pump in enumerate("AB"))
    (tmp_path / "p.csv").write_text("start,end,pump,group\n2025-01-02,2025-01-02,A,mechanical\n")
    rows = Monitor(trees=5, by="pump").fit(fleet).score(fleet, skip_periods="p.csv").rows
    assert list(rows[rows.anomaly_score.isna()].pump) == ["A"] * 144
