"""Files of periods, as people type them and as --events writes them."""

import numpy as np
import pytest

from gpu_iforest.errors import InputError
from gpu_iforest.tables import ReadOptions, open_source
from gpu_iforest.tables.periods import Periods


@pytest.fixture
def inside(tmp_path):
    """The rows, from 1, of four days at 0:00 and 12:00 that lie in the periods. Pumps A and B take turns."""

    def rows(periods, by=None):
        lines = [f"2024-01-{13 + i // 2} {i % 2 * 12:02}:00,{'AB'[i % 2]},{i * 7 % 5}.5" for i in range(8)]
        (data := tmp_path / "data.csv").write_text("\n".join(["time,pump,flow", *lines]))
        (file := tmp_path / "periods.csv").write_text(periods.replace("DATA", str(data)))
        with open_source(data, ReadOptions(by=by)) as source:
            spans = Periods.read(file).of(source)
            return np.concatenate([b.rows[spans.holds(b)] for b in source.batches()]).tolist()

    return rows


@pytest.mark.parametrize(
    ("periods", "rows"),
    [
        ("start,end\n2024-01-13 12:00,2024-01-14 00:00\n", [2, 3]),
        ("Start;End;why\n14/01/2024;14/01/2024;seal, leaking\n", [3, 4]),
        ("start,end\n2024-01-16,\n2024-01-13,2024-01-13 06:00\n", [1, 7, 8]),
        ("start,end\n2024-01-13,2024-01-15\n2024-01-14 00:00,2024-01-14 01:00\n", [1, 2, 3, 4, 5, 6]),
        ("start,end\n", []),
        ("start,end\r2024-01-13,2024-01-13\r", [1, 2]),
        ("file,start_time,end_time,start_row,end_row\nDATA,,,2,4\nother.csv,,,6,7\n", [2, 3, 4]),
    ],
)
def test_rows_in_periods(inside, periods, rows):
    assert inside(periods) == rows


@pytest.mark.parametrize("column", ["group", "Pump"])
def test_a_period_is_of_its_group_or_of_all(inside, column):
    periods = f"start,end,{column}\n2024-01-13,2024-01-14,B\n2024-01-16,2024-01-16,\n"
    assert inside(periods, by="pump") == [2, 4, 7, 8]


@pytest.mark.parametrize(
    ("periods", "message"),
    [
        ("a,b\n2024-01-13,2024-01-14\n", "need the columns start and end"),
        ("start,end\n2024-01-15,2024-01-13\n", "period 1 ends at 2024-01-13, before"),
        ("start,end\n2024-01-13,soon\n", "'soon' can't be read as a time"),
        ("start,end\n45304.25,45304.6\n", "have dates and the periods don't"),
        ("start,end\n,2024-01-13\n", "period 1 has no start"),
    ],
)
def test_bad_periods_are_refused(inside, periods, message):
    with pytest.raises(InputError, match=message):
        inside(periods)
