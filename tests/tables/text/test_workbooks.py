from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import DataWarning, InputError

X = np.random.default_rng(0).normal([20, 1300], [2, 50], (30, 2)).round(3)
TIMES = [datetime(2024, 3, 5, 20) + timedelta(hours=i) for i in range(30)]
ROWS = [
    ["time", "pump", "Oil\ntemp °C", "speed"],
    *([t, 7, *x] for t, x in zip(TIMES, X.tolist(), strict=True)),
]


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return workbook


def test_a_sheet_is_read_below_its_title_and_above_its_total(read, workbook):
    rows = [
        [],
        ["Pump report"],
        [],
        ROWS[0],
        [None, None, "degC", "rpm"],
        *ROWS[1:],
        ["Total", None, 600, 39e3],
    ]
    with pytest.warns(DataWarning, match="Total"):
        result = read(
            workbook(Notes=[["Exported on Monday"]], Data=[[None, *row] for row in rows]), by="pump"
        )
    assert result.names == ["Oil temp °C", "speed"]
    assert_array_equal(result.X, X)
    assert result.batches[0].parsed_times.sure().instants.tolist() == TIMES and set(result.other["pump"]) == {
        "7"
    }


def test_several_sheets_of_numbers_are_asked_about(read, workbook):
    path = workbook(March=ROWS[:11], April=[ROWS[0], *ROWS[11:]])
    with pytest.raises(InputError, match=r"March, April.*--sheet 'March'"):
        read(path)
    assert_array_equal(read(path, sheet="april", by="pump").X, X[10:])
    with pytest.raises(InputError, match="no sheet 'May'"):
        read(path, sheet="May")


def test_a_bad_cell_is_named_by_its_row_in_the_sheet(read, workbook):
    with pytest.raises(InputError, match="line 34, column 'speed': 'oops'"):
        read(workbook(Data=[[], [], *ROWS, [TIMES[-1], 7, 20, "oops"]]))


def test_an_empty_or_damaged_workbook_is_refused(read, workbook):
    with pytest.raises(InputError, match="empty"):
        read(workbook())
    with pytest.raises(InputError, match="damaged"):
        read(workbook(Data=ROWS).read_bytes()[:-500])


def test_a_merged_cell_holds_for_all_its_rows(read, workbook):
    book = openpyxl.load_workbook(path := workbook(Data=[[], *([None, *row] for row in ROWS)]))
    book["Data"]["C23"] = 8
    for cells in ("C3:C22", "C23:C32"):
        book["Data"].merge_cells(cells)
    book.save(path)
    assert read(path, by="pump").other["pump"] == ["7"] * 20 + ["8"] * 10


@pytest.mark.parametrize("shown", ["hh:mm:ss", "[h]:mm:ss"])
def test_times_may_run_past_midnight(read, workbook, shown):
    book = openpyxl.load_workbook(
        path := workbook(Data=[["at", "a", "b"], *([i / 8, *x] for i, x in enumerate(X))])
    )
    for cell in book["Data"]["A"]:
        cell.number_format = shown
    book.save(path)
    assert (read(path).batches[0].parsed_times.ticks / 3600e6).tolist() == list(range(0, 90, 3))
