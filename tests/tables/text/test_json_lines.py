import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError
from gpu_iforest.tables import result_name
from gpu_iforest.tables.text import json_lines

X = np.random.default_rng(0).normal(size=(3000, 2))
TIMES = [f"2024-03-05T00:{i // 60:02}:{i % 60:02}+01:00" for i in range(3000)]


def lines(**changed):
    rows = (
        json.dumps({"ts": time, "temp": a, "air": {"hum": b}, "tags": ["x", i] if i == 7 else []})
        for i, (time, (a, b)) in enumerate(zip(TIMES, X.tolist(), strict=True))
    )
    return "".join(changed.get(f"r{i}", row) + "\n" for i, row in enumerate(rows))


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch, small_blocks):
    monkeypatch.setattr(json_lines, "BLOCK_BYTES", 9000)


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: text.replace("\n", "\r\n\r\n").strip().encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_keys_are_columns_and_times_stay_as_written(read, saved):
    result = read(saved(lines()))
    assert result.names == ["temp", "air.hum"] and result.source.time_columns == ("ts",)
    assert_array_equal(result.X, X)
    assert result.other["ts"] == TIMES and result.rows == list(range(1, 3001))


def test_a_key_may_come_late_and_a_value_may_change_its_type(read):
    result = read(lines(r2000='{"temp": "Bad Input", "air": null}', r2999='{"temp": "2.5", "late": 7}'))
    assert result.names == ["temp", "air.hum", "late"]
    assert_array_equal(result.X[:2000, :2], X[:2000])
    assert_array_equal(result.X[[2000, 2999]], [[np.nan] * 3, [2.5, np.nan, 7]])


def test_whole_numbers_may_turn_decimal_late(read):
    content = "".join(f'{{"a": {i * 7 % 13}}}\n' for i in range(20_000)) + '{"a": 2.5}\n'
    assert read(content).X[-2:, 0].tolist() == [19_999 * 7 % 13, 2.5]


@pytest.mark.parametrize("bad", ['{"ts": "2024-03-05", "te', "[1, 2]", "reconnecting", "12", "null"])
def test_a_bad_line_is_named_or_left_unscored(read, bad):
    with pytest.raises(InputError, match=r"line 2501, .*--bad-cells missing"):
        read(lines(r2500=bad))
    result = read(lines(r2500=bad), bad_cells="missing")
    assert len(result.X) == 3000 and np.flatnonzero(np.isnan(result.X[:, 0])).tolist() == [2500]


def test_a_recording_may_begin_in_mid_line(read):
    with pytest.raises(InputError, match="line 1, "):
        read(lines()[9:])
    assert_array_equal(read(lines()[9:], bad_cells="missing").X[1:], X[1:])


def test_its_result_is_named_as_csv():
    assert {result_name(name) for name in ("a.jsonl", "a.ndjson", "a.jsonl.gz")} == {"a.csv"}


@pytest.mark.parametrize("first", ["null", " null", "\nnull"])
def test_a_first_line_of_null_is_named(read, first):
    with pytest.raises(InputError, match=r"line [12], which starts ' ?null'"):
        read(lines(r0=first))
