import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.tables import sorting
from tests.plant import save

pytestmark = pytest.mark.filterwarnings("ignore:The tags seldom share")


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


@pytest.fixture
def single(long):
    """One machine, and no tag twice at one time."""
    return long.drop(columns="unit").drop_duplicates(["time", "tag"], keep="last").reset_index(drop=True)


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", 20_000)
    monkeypatch.setattr(sorting, "PIECE_READINGS", 50)
    monkeypatch.setattr(sorting, "BATCH_READINGS", 300)


def blocks(offset=0, rows=100, names=("what", "when", "x")):
    """Three series, one after another."""
    start, levels = pd.Timestamp("2024-03-05"), {"temp": 20, "pressure": 1000, "current": 60}
    noise = iter(np.random.default_rng(0).normal(size=3 * rows).round(2))
    cells = [
        (tag, start + pd.Timedelta(seconds=60 * row + offset * i), level + next(noise))
        for i, (tag, level) in enumerate(levels.items())
        for row in range(rows)
    ]
    return pd.DataFrame(cells, columns=names)


def test_one_row_per_time(read, single, small_blocks):
    long = single
    result = read(long.to_csv(index=False), pivot="tag,value")
    wide = long.pivot_table("value", "time", "tag", "last")
    assert sorted(result.names) == ["a", "b", "c", "late"]
    assert_array_equal(result.X, wide[result.names])
    assert result.other["time"] == wide.index.astype(str).tolist()
    assert result.rows == (long.drop_duplicates("time").index + 1).tolist()


def test_every_carries_last_values_forward(read, long, small_blocks, tmp_path):
    long = long.drop(columns="unit")
    long.to_parquet(tmp_path / "long.parquet", row_group_size=500)
    lost = len(long) - len(long.assign(time=long.time.dt.floor("10s")).drop_duplicates(["time", "tag"]))
    with pytest.warns(DataWarning, match=f"leaves out {lost:,} of 6,000 readings"):
        result = read(long.to_csv(index=False), pivot="tag,value", every="10s")
    wide = long.pivot_table("value", "time", "tag", "last").resample("10s").last().ffill()
    assert_array_equal(result.X, wide[result.names])
    assert result.other["time"] == wide.index.tolist()
    with pytest.warns(DataWarning, match="leaves out"):
        assert_array_equal(read(tmp_path / "long.parquet", result.source.schema).X, result.X)


def test_groups_are_pivoted_apart(read, long, small_blocks):
    long = long.drop_duplicates(["time", "unit", "tag"])
    result = read(long.to_csv(index=False), pivot="tag,value", by="unit")
    assert_array_equal(result.X, long.pivot_table("value", ["time", "unit"], "tag", "last")[result.names])


def test_tags_have_roles_like_columns(read):
    rows = [f"2024-01-0{d},{t}" for d in (1, 2, 3) for t in (f"p,{d % 2}.5", "state,RUN")]
    assert read("\n".join(["time,tag,value", *rows]), pivot="tag,value").names == ["p"]


def test_long_layout_gets_a_hint(read, long):
    with pytest.raises(InputError, match="--pivot 'tag,value'"):
        read(long.to_csv(index=False))
    assert read(long.drop(columns="unit").to_csv(index=False), by="tag").names == ["value"]


@pytest.mark.filterwarnings("ignore:--every keeps")
@pytest.mark.parametrize("every", [None, "10s"])
@pytest.mark.parametrize("order", ["by tag", "newest first", "shuffled"])
def test_readings_may_come_in_any_order(read, single, small_blocks, order, every):
    other = {
        "by tag": single.sort_values("tag", kind="stable"),
        "newest first": single[::-1],
        "shuffled": single.sample(frac=1, random_state=0),
    }[order]
    expected, result = (read(t.to_csv(index=False), pivot="tag,value", every=every) for t in (single, other))
    assert_array_equal(result.X[:, [result.names.index(name) for name in expected.names]], expected.X)
    assert (result.rows, result.other) == (expected.rows, expected.other)


def test_few_readings_are_held_while_series_are_merged(read, small_blocks, monkeypatch):
    sizes, merged = [], sorting.SortedRows.__iter__
    monkeypatch.setattr(
        sorting.SortedRows, "__iter__", lambda s: (sizes.append(len(b)) or b for b in merged(s))
    )
    assert read(blocks(rows=2000).to_csv(index=False), pivot="what,x").X.shape == (2000, 3)
    assert max(sizes) < 600


def test_readings_that_share_a_stamp_each_get_a_row(read, small_blocks):
    values = np.random.default_rng(0).normal(size=(1000, 2)).round(3)
    lines = [f"{1_700_000_000 + i // 10},{'Pp'[tag]},{value}" for (i, tag), value in np.ndenumerate(values)]
    with pytest.warns(DataWarning, match="different sensors: P, p"):
        result = read("\n".join(["time,tag,value", *lines]), pivot="tag,value")
    assert (result.names, result.rows) == (["P", "p"], list(range(1, 2000, 2)))
    assert_array_equal(result.X, values)


@pytest.mark.parametrize("offset", ["0s", "7s"])
def test_a_second_machine_is_not_mixed_in(read, offset):
    first = blocks().assign(host="m1")
    second = first.assign(host="m2", when=first["when"] + pd.Timedelta(offset))
    content = pd.concat([first, second]).sort_values("when").to_csv(index=False)
    with pytest.raises(InputError, match="--by 'host'"):
        read(content, pivot="what,x")
    assert read(content, pivot="what,x", by="host").X.shape == (200, 3)
    assert read(content, pivot="what,x", exclude=("host",)).X.shape == (200, 3)
    with pytest.warns(DataWarning, match="a series for every host"):
        read(content, read(first.to_csv(index=False), pivot="what,x").source.schema)


@pytest.mark.parametrize("offset", [0, 7])
@pytest.mark.parametrize("order", ["what", "when"])
def test_the_hints_flags_give_full_rows_whatever_the_names(read, offset, order):
    table = blocks(offset).sort_values(order, kind="stable")
    content = table.assign(table=pd.factorize(table["what"])[0], site="north").to_csv(index=False)
    with pytest.raises(InputError, match="long layout") as error:
        read(content)
    flags = shlex.split(str(error.value).partition("Give ")[2].partition(" for one row")[0])
    result = read(content, **{flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)})
    assert result.X.shape == (100, 3)
    assert not np.isnan(result.X).any()


def test_series_with_times_of_their_own_are_pointed_to_every(read):
    with pytest.warns(DataWarning, match="--every 60s"):
        assert len(read(blocks(7).to_csv(index=False), pivot="what,x").X) == 300


def test_columns_of_bytes_and_lists_name_no_series(read, tmp_path):
    blocks().assign(raw=[b"\xff"] * 300, codes=[[1]] * 300).to_parquet(tmp_path / "long.parquet")
    assert read(tmp_path / "long.parquet", pivot="what,x").X.shape == (100, 3)


def test_a_status_beside_one_sensor_is_no_tag(read):
    table = blocks()[:100]
    random = np.random.default_rng(0)
    lots = random.choice([f"lot {i}" for i in range(25)], 100)
    for status in (np.repeat(["RUN", "STOP"] * 2, 25), random.choice(["ok", "warn"], 100), lots):
        assert read(table.assign(what=status).to_csv(index=False)).names == ["x"]


def test_rows_of_no_sensor_are_left_out_aloud(read):
    lines = blocks().to_csv(index=False).splitlines()
    lines[50:50] = ["$RT_OFF$,2024-03-05 00:48:09,0", ",2024-03-05 00:48:10,1"]
    with pytest.warns(DataWarning, match=r"3 rows of no sensor: \$RT_OFF\$, no tag, \$RT_COUNT\$"):
        assert read("\n".join([*lines, "$RT_COUNT$,302,"]), pivot="what,x").X.shape == (100, 3)
    with pytest.raises(InputError, match="row 303, column when: 'soon'"):
        read("\n".join([*lines, "temp,soon,1"]), pivot="what,x")


def test_a_row_is_faulty_if_any_of_its_readings_is(read):
    table = blocks().assign(fault=(np.arange(300) == 4) * 1)
    labels = read(table.to_csv(index=False), pivot="what,x", label="fault").other["fault"]
    assert labels == ["0"] * 4 + ["1"] + ["0"] * 95


def test_a_label_is_not_held_with_a_slow_tag(read):
    table = blocks().assign(fault=(np.arange(300) % 100 == 4) * 1)
    table = table[(table.what != "temp") | (table.index % 50 == 4)]
    labels = read(table.to_csv(index=False), pivot="what,x", every="1min", label="fault").other["fault"]
    assert labels == ["0"] * 4 + ["1"] + ["0"] * 95


def autumn(zone="Europe/Berlin", day="2025-10-25"):
    """Two days of two machines in wide layout, in which the clocks go back; and the same in long layout."""
    times = pd.date_range(day, periods=288, freq="10min", tz=zone).repeat(2)
    values = np.random.default_rng(0).normal(size=(2, 576)).round(3)
    wide = pd.DataFrame({"time": times, "unit": ["A", "B"] * 288, "a": values[0], "b": values[1]})
    long = wide.melt(["time", "unit"], var_name="tag", ignore_index=False).sort_index(kind="stable")
    return wide, long.reset_index(drop=True)


def local_times(result):
    return np.concatenate([batch.parsed_times.local for batch in result.batches])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [("Europe/London", "2025-10-25"), ("America/St_Johns", "2025-11-01"), ("Asia/Kolkata", "2025-01-01")],
)
def test_intervals_keep_the_inputs_own_clock(read, tmp_path, small_blocks, zone, day, suffix):
    flags = {"by": "unit", "context": "time", "since": f"{day} 12:00"}
    wide, long = (Path(save(t, tmp_path / f"{n}{suffix}")) for n, t in enumerate(autumn(zone, day)))
    expected, result = read(wide, **flags), read(long, pivot="tag,value", every="10min", **flags)
    assert_array_equal(result.X, expected.X)
    assert_array_equal(local_times(result), local_times(expected))
    assert (result.other, result.source.schema.zone) == (expected.other, expected.source.schema.zone)


def test_a_model_that_learnt_hours_in_utc_still_reads_them_so(read):
    flags = {"by": "unit", "context": "time", "pivot": "tag,value", "every": "10min"}
    long = autumn()[1]
    stamps = long.time.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    in_utc = read(long.assign(time=stamps).to_csv(index=False), **flags)
    assert in_utc.source.schema.zone is None
    result = read(long.to_csv(index=False), replace(in_utc.source.schema, zone="UTC"))
    assert_array_equal(result.X, in_utc.X)


@pytest.mark.parametrize("every", [None, "10min"])
@pytest.mark.parametrize("order", ["time", "tag", "unit", "newest first"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [("Europe/Berlin", "2025-10-25"), ("America/Chicago", "2025-11-01"), ("Australia/Sydney", "2025-04-05")],
)
def test_an_hour_that_the_clocks_repeat_is_read_twice_over(read, monkeypatch, zone, day, order, every):
    monkeypatch.setattr(sorting, "PIECE_READINGS", 7)
    monkeypatch.setattr(sorting, "BATCH_READINGS", 7)
    wide, long = autumn(zone, day)
    long = long[::-1] if order == "newest first" else long.sort_values(order, kind="stable")
    wide, long = (t.assign(time=t.time.dt.tz_localize(None)).to_csv(index=False) for t in (wide, long))
    expected, result = read(wide, by="unit"), read(long, by="unit", pivot="tag,value", every=every)
    assert_array_equal(result.X[:, [result.names.index(name) for name in expected.names]], expected.X)
    assert_array_equal(local_times(result), local_times(expected))
    assert result.rows == sorted(result.rows)


def test_a_slow_tag_changes_in_its_own_pass_of_a_repeated_hour(read):
    wide, long = (t.assign(time=t.time.dt.tz_localize(None)).query("unit == 'A'") for t in autumn())
    second = wide.index[wide.time == "2025-10-26 02:20"][1]
    long = long[(long.tag == "a") | long.value.isin(wide.b[[0, second]])]
    result = read(long.to_csv(index=False), pivot="tag,value", every="10min")
    assert_array_equal(result.X[:, 1], wide.b.where(wide.b.isin(wide.b[[0, second]])).ffill())


def test_intervals_keep_an_offset_however_the_times_are_written(read):
    long = autumn()[1]
    flags = {"pivot": "tag,value", "by": "unit", "every": "10min", "since": "2025-10-26"}
    expected = read(long.to_csv(index=False), **flags)
    content = long.assign(time=long.time.dt.strftime("%d/%m/%Y %H:%M:%S%z")).to_csv(index=False)
    for written in ({}, {"time_format": "%d/%m/%Y %H:%M:%S%z"}):
        assert read(content, **flags | written).other == expected.other


@pytest.mark.parametrize("step", [1, 2])
def test_disorder_on_such_a_night_is_no_repeated_hour(read, step):
    wide, long = (t[t.time.dt.minute % (10 * step) == 0] for t in autumn(None))
    late = long.index[(long.time == "2025-10-26 02:00") & (long.tag == "a")][:1]
    delayed = pd.concat(
        [long.drop(late)[: late[0] // step + 8], long.loc[late], long.drop(late)[late[0] // step + 8 :]]
    )
    for table in (delayed, *(long.sample(frac=1, random_state=seed) for seed in range(10))):
        result = read(table.to_csv(index=False), by="unit", pivot="tag,value")
        assert_array_equal(result.X, wide[result.names])


def test_a_reading_split_by_a_separator_is_not_cut_short(read, single):
    lines = single.to_csv(index=False).splitlines()
    lines[3000] += ",5"
    with pytest.raises(InputError, match=r"line 3001.*4 cells"):
        read("\n".join(lines), pivot="tag,value")


def test_a_fleets_model_gives_the_hint_too(read, long):
    schema = read(long.to_csv(index=False), pivot="tag,value", by="unit").source.schema
    with pytest.raises(InputError, match="--pivot 'tag,value'"):
        read(long.to_csv(index=False), replace(schema, pivot=None))


def test_series_that_never_overlap_in_time_get_the_hint(read):
    table = blocks(offset=6000)[:220]
    with pytest.raises(InputError, match="--by 'what'"):
        read(table.to_csv(index=False))
    drifting = table.assign(x=table.x % 1 + np.arange(220) / 5)
    assert read(drifting.to_csv(index=False)).names == ["x"]


def test_uneven_unix_times_need_no_telling_name(read, single):
    content = single.assign(time=(single.time - pd.Timestamp(0)).dt.total_seconds())
    content = content.set_axis(["at", "tag", "x"], axis=1).to_csv(index=False)
    with pytest.raises(InputError, match="--pivot 'tag,x'"):
        read(content)
    assert len(read(content, pivot="tag,x").X) == single.time.nunique()


@pytest.mark.parametrize("order", ["what", "when"])
def test_numbered_channels_with_a_quality_get_the_hint(read, order):
    table = blocks().sort_values(order, kind="stable")
    table = table.assign(what=pd.factorize(table["what"])[0] * 7, q=np.where(np.arange(300) % 41, 192, 0))
    with pytest.raises(InputError, match="--pivot 'what,x'"):
        read(table.to_csv(index=False))
    fast = table.assign(what=np.random.default_rng(0).integers(0, 40, 300))
    assert read(fast.to_csv(index=False)).names == ["what", "x", "q"]


def on_change(*readings):
    lines = (f"{time if len(time) > 5 else f'2025-01-13 {time}'},{rest}" for time, rest in readings)
    return "\n".join(["time,unit,tag,value", *lines, ""])


@pytest.fixture
def model(read):
    content = on_change(*((f"10:0{i}", f"A,{tag},{i % 3}.5") for i in range(9) for tag in ("flow", "valve")))
    return read(content, pivot="tag,value", every="1min", by="unit", where=("valve > 0",)).source.schema


def test_an_absent_tag_is_missing_until_it_is_heard(read, model):
    readings = [("10:00", "A,flow,1"), ("10:01", "A,flow,2"), ("10:02", "A,flow,NA")]
    (batch,) = read(on_change(*readings), model).batches
    assert_array_equal(batch.features, [[1, np.nan], [2, np.nan], [np.nan, np.nan]])
    assert batch.unheard.tolist() == [[False, True, True]] * 3  # flow, valve, and what --where tests
    (batch,) = read(on_change(*readings, ("10:01", "A,valve,0")), model).batches
    assert batch.take(np.array([1, 0])).unheard.tolist() == [[False] * 3, [False, True, True]]
    held = batch.holding(np.array([7.0, 40.0]))
    assert_array_equal(held.features, [[1, 40], [2, 0], [np.nan, 0]])
    assert (batch.left_out.tolist(), held.left_out.tolist()) == ([True] * 3, [False, True, True])
    with pytest.raises(InputError, match="no column 'flow'"):
        read(on_change(("10:00", "A,other,1")), model)


@pytest.mark.parametrize("wrong", ["2031-01-13 10:00", "1970-01-01 00:00"])
def test_a_wrong_clock_gives_one_row(read, model, wrong):
    readings = [(time, f"{unit},flow,1") for time in ("10:00", "10:05") for unit in "AB"]
    result = read(on_change(*readings, (wrong, "A,flow,9")), model)
    rows = list(zip(result.other["time"], result.other["unit"], result.X[:, 0], strict=True))
    rows.remove((pd.Timestamp(wrong), "A", 9))
    assert rows == [
        (t, unit, 1) for t in pd.date_range("2025-01-13 10:00", periods=6, freq="min") for unit in "AB"
    ]


@pytest.mark.parametrize("every", [None, "1min"])
def test_a_reading_with_a_garbled_time_can_be_passed_over(read, every):
    table = blocks().astype({"when": str})
    table.loc[150, "when"] = "2024-03-05 0#:10"
    result = read(table.to_csv(index=False), pivot="what,x", every=every, bad_cells="missing")
    assert len(result.X) == 100 and [b.bad_cells for b in result.batches if b.bad_cells] == [{"when": 1}]
