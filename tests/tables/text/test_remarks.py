"""Totals, remarks and device names among a table's rows are left out, and no reading goes with them."""

import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import DataWarning
from tests.tables.text.exports import NAMES, ROWS, X, text


def test_a_total_row_is_left_out_aloud(read):
    with pytest.warns(DataWarning, match="Total"):
        assert_array_equal(read(text() + "Total,240,15600,1\n").X, X)


@pytest.mark.parametrize("closing", ["Average,1,2,3\nStd Dev,1,2,3\n", "*** End of report ***\n", "\0" * 99])
def test_remarks_below_timed_rows_are_left_out_aloud(read, closing):
    with pytest.warns(DataWarning, match="closing line"):
        assert_array_equal(read(text() + closing).X, X)


def test_statistics_around_counted_rows_are_no_readings(read):
    rows = [[str(i), *row[1:]] for i, row in enumerate(ROWS)]
    content = text(names=["No", *NAMES], below=["Min,1,2,3"], rows=rows) + "Average,1,2,3\nStd Dev,1,2,3\n"
    with pytest.warns(DataWarning, match="closing line"):
        assert_array_equal(read(content).X, X)


def fleet(last, row="{name},2024-01-13 10:00:{i:02},{a},{b}", header="machine,time,a,b"):
    names = ["Anna"] * 20 + last
    rows = [row.format(name=name, i=i, a=i * 7 % 13 + 0.5, b=i * 5 % 11) for i, name in enumerate(names)]
    return "\n".join([header, *rows, ""])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("last", [["Max"], ["Max"] * 5, ["Mean", "Min 2"], ["Total"] * 3])
@pytest.mark.parametrize("form", [(), ("{name},{a},{b}", "machine,a,b")])
def test_a_machine_with_a_statistics_name_keeps_its_rows(read, last, form):
    assert read(fleet(last, *form), by="machine").other["machine"][20:] == last


@pytest.mark.parametrize(
    "content",
    [
        fleet(["Max"]) + "Max,,12.5,10\n",
        fleet(["Max"], "{name},{a},{b}", "m,a,b") + "Total,99,99\nMean,5,5\n",
    ],
)
def test_closing_lines_are_told_from_such_a_machine(read, content):
    with pytest.warns(DataWarning, match="closing line"):
        assert len(read(content).X) == 21


@pytest.mark.parametrize("line", ["Total,240,15600,1", "Subtotal,240"])
def test_a_total_between_timed_rows_is_left_out_aloud(read, line):
    with pytest.warns(DataWarning, match="otal"):
        assert_array_equal(read(text(rows=[*ROWS[:4], [line], *ROWS[4:]])).X, X)


def test_a_name_that_repeats_among_numbered_machines_is_a_machine(read):
    content = fleet(["Max", "Max"], "{name},{a},{b}", "machine,a,b").replace("Anna", "7")
    assert len(read(content, by="machine").X) == 22


@pytest.mark.filterwarnings("error")
def test_a_last_row_named_max_among_numbered_groups_is_kept(read):
    content = fleet(["Max"], "{name},{a},{b}", "machine,a,b").replace("Anna", "7")
    assert read(content, by="machine").other["machine"][20:] == ["Max"]


@pytest.mark.parametrize("devices", [",Chip: X1,Board: A,Chip: X1", ",Chip: X1,Board: A, rev 2,Chip: X1"])
def test_a_line_of_words_among_timed_rows_is_left_out_aloud(read, devices):
    closing = f"time,{','.join(NAMES)}\n{devices}\n"
    with pytest.warns(DataWarning, match="Left out"):
        assert_array_equal(read(text(rows=ROWS[:5]) + closing + text(rows=ROWS[5:]) + closing).X, X)


@pytest.mark.parametrize("closing", ["a,b\nBoard A,Board B\n", ",Board B\n"])
def test_device_names_may_close_a_table_with_no_times(read, closing):
    with pytest.warns(DataWarning, match="closing line"):
        assert read("a,b\n1.5,2\n0.5,1\n" + closing).X.tolist() == [[1.5, 2], [0.5, 1]]


@pytest.mark.parametrize("first", ["", "pump,"])
def test_a_remark_may_close_a_table_with_no_times(read, first):
    content = f"{'m,' * bool(first)}a,b\n{first}1.5,2\n{first}0.5,1\n*** End of report ***\n"
    with pytest.warns(DataWarning, match="closing line"):
        assert read(content).X.tolist() == [[1.5, 2], [0.5, 1]]


@pytest.mark.parametrize("closing", ["PT100,DHT22", "温度計1,温度計2"])
def test_device_names_close_a_table_without_times(read, closing):
    with pytest.warns(UserWarning, match="closing line"):
        assert len(read("a,b\n" + "1.5,2.5\n3.5,1.5\n" * 10 + closing).X) == 20
