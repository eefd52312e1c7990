from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError


@pytest.fixture
def long():
    random, n = np.random.default_rng(0), 6000
    seconds = random.choice([0, 0, 0, 1, 25], n).cumsum()
    table = pd.DataFrame(
        {
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"),
            "unit": random.choice(["m1", "m2"], n),
            "tag": random.choice(["a", "b", "c"], n),
            "value": random.normal(size=n).round(3),
        }
    )
    table.loc[[5500, 5600], "tag"] = "late"
    return table


def test_one_row_per_time(read, long, small_blocks):
    result = read(long.to_csv(index=False), pivot="tag,value")
    wide = long.pivot_table("value", "time", "tag", "last")
    assert sorted(result.names) == ["a", "b", "c", "late"]
    assert_array_equal(result.X, wide[result.names])
    assert result.other["time"] == wide.index.astype(str).tolist()
    assert result.rows == (long.drop_duplicates("time").index + 1).tolist()


def test_every_carries_last_values_forward(read, long, small_blocks, tmp_path):
    long.to_parquet(tmp_path / "long.parquet", row_group_size=500)
    result = read(long.to_csv(index=False), pivot="tag,value", every="10s")
    wide = long.pivot_table("value", "time", "tag", "last").resample("10s").last().ffill()
    assert_array_equal(result.X, wide[result.names])
    assert result.other["time"] == wide.index.tolist()
    assert_array_equal(read(tmp_path / "long.parquet", result.source.schema).X, result.X)


def test_groups_are_pivoted_apart(read, long, small_blocks):
    result = read(long.to_csv(index=False), pivot="tag,value", by="unit")
    assert_array_equal(result.X, long.pivot_table("value", ["time", "unit"], "tag", "last")[result.names])


def test_tags_have_roles_like_columns(read):
    rows = [f"2024-01-0{d},{t}" for d in (1, 2, 3) for t in (f"p,{d % 2}.5", "state,RUN", f"run_hours,{d}0")]
    assert read("\n".join(["time,tag,value", *rows]), pivot="tag,value").names == ["p"]


def test_long_layout_gets_a_hint(read, long):
    with pytest.raises(InputError, match="--pivot 'tag,value'"):
        read(long.to_csv(index=False))
    assert read(long.to_csv(index=False), by="tag").names == ["value"]


def test_unsorted_readings_are_refused(read, long):
    with pytest.raises(InputError, match="sorted by time"):
        read(long.sort_values("tag").to_csv(index=False), pivot="tag,value")


def test_a_reading_split_by_a_separator_is_not_cut_short(read, long):
    lines = long.to_csv(index=False).splitlines()
    lines[3000] += ",5"
    with pytest.raises(InputError, match=r"line 3001.*5 cells"):
        read("\n".join(lines), pivot="tag,value")


def test_a_fleets_model_gives_the_hint_too(read, long):
    schema = read(long.to_csv(index=False), pivot="tag,value", by="unit").source.schema
    with pytest.raises(InputError, match="--pivot 'tag,value'"):
        read(long.to_csv(index=False), replace(schema, pivot=None))
