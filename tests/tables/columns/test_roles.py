import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.tables import Schema

RANDOM = np.random.default_rng(1)
STEP = np.arange(300)
GROWING = RANDOM.random(300).cumsum().round(3)


def csv(**columns):
    return (
        "\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]) + "\n"
    )


def noise(n):
    return np.random.default_rng(n).normal(size=n).round(3)


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("x", RANDOM.integers(0, 5, 300), "feature"),
        ("x", [5] * 300, "feature"),
        ("x", STEP > 200, "feature"),
        ("x", (STEP > 200) * 1, "feature"),
        ("x", STEP % 7, "feature"),
        ("x", 20 + STEP[:10], "feature"),
        ("x", GROWING[:40], "steps"),
        ("oil_temp", GROWING, "steps"),
        ("T", 20 + STEP[:10] / 2, "feature"),
        ("x", 1.7e9 + noise(300), "feature"),
        ("cycle_time", 30 + noise(300), "feature"),
        ("total_flow", 30 + noise(300), "feature"),
        ("Rain_Tot", [0] * 300, "feature"),
        ("wind_dir", ["007", "270", "090"], "feature"),
        ("x", ["Bad Input"] * 290 + [1.5, 0.5] * 5, "feature"),
        ("x", ["warming up"] * 280 + noise(20).tolist(), "feature"),
        ("x", STEP[:10], "row counter"),
        ("parts", (1 + (STEP % 20 == 0)).cumsum(), "steps"),
        ("x", 500 + STEP, "row counter"),
        ("cycle", STEP % 50, "row counter"),
        ("x", 1_700_000_000 + 60 * STEP[:10], "time"),
        ("x", 1_700_000_000_000 + STEP // 3, "time"),
        ("Time (s)", STEP[:10] / 10, "time"),
        ("x", GROWING, "steps"),
        ("x", np.repeat(GROWING[:40], 15), "steps"),
        ("energy_kWh", GROWING[:10], "feature"),
        ("RunHours", [1200] * 299 + [1201], "feature"),
        ("flow_total", np.concatenate([GROWING, GROWING]), "steps"),
        ("x", np.repeat([*GROWING[:40], *GROWING[:10]], 10), "steps"),
        ("x", np.tile(GROWING[:50], 6), "steps"),
        ("x", np.where(STEP % 97 == 50, 0, 5000 + GROWING), "steps"),
        ("flow_m3", GROWING, "steps"),
        ("RUNHRS", 1200 + STEP // 60, "steps"),
        ("Betriebsstunden", 1200 + STEP // 60, "steps"),
        ("x", 500 + np.tile(GROWING[:50], 6), "feature"),
        ("TI101", GROWING, "steps"),
        ("ID fan", RANDOM.integers(900, 999, 300), "feature"),
        ("HR", RANDOM.integers(30, 60, 300), "feature"),
        ("x", ["Sensor fault"] * 295 + noise(5).tolist(), "feature"),
        ("ms", RANDOM.integers(0, 999, 300), "feature"),
        ("batch", ["007", "012", "100"], "feature"),
        ("machine_id", [3, 1, 7, 3], "feature"),
        ("x", ["ok", "7", "fine", "ok"], "text"),
        ("x", ["", "", ""], "empty"),
        ("anomaly_score", noise(9), "earlier result"),
    ],
)
def test_roles(read, name, values, role):
    source = read(csv(sensor=noise(len(values)), **{name: values}), bad_cells="missing").source
    assert ("steps" if name in source.schema.steps else source.roles[name]) == role
    assert (f"{name} ({role})" in source.describe()) == (role not in ("feature", "steps"))


@pytest.mark.parametrize("odd", ["true", "1", " tRue ", "1.0"])
def test_true_and_false_are_one_and_zero(read, small_blocks, odd):
    trip = ["False", "TRUE", ""] * 1000
    trip[2002] = odd
    result = read(csv(time=1_700_000_000 + np.arange(3000), trip=trip))
    assert_array_equal(result.X[:, 0], [0, 1, np.nan] * 1000)
    assert result.source.describe() == "Using 1 column: trip.\nLeft out: time (time)."


def test_totals_are_found_within_groups_and_newest_first(read):
    machine = STEP % 2
    assert read(csv(m=machine, a=noise(300), x=GROWING + 1000 * machine), by="m").source.schema.steps == (
        "x",
    )
    assert read(csv(time=1_700_000_000 - STEP, a=noise(300), x=GROWING[::-1])).source.schema.steps == ("x",)


@pytest.mark.parametrize("gap", ["", "Bad Input"])
def test_a_sensor_that_reads_only_briefly_is_a_sensor(read, small_blocks, gap):
    late = [gap] * 20_000
    late[15_003:15_006] = [1.5, 0.5, 2.5]
    result = read(csv(a=noise(20_000), late=late, comment=[""] * 20_000))
    assert result.names == ["a", "late"]
    assert np.nansum(result.X[:, 1]) == 4.5


def test_columns_can_be_chosen_and_others_stay_as_written(read):
    content = csv(n=STEP[:4], a=["1.50", "007", "2", "1"], b=noise(4), m=[" 7", 8, 7, 8], y=[0, "true", 0, 1])
    assert read(content, columns=("B, n",)).names == ["b", "n"]
    result = read(content, exclude=("A",), by="M", label="y")
    assert result.names == ["b"]
    assert result.other["a"] == ["1.50", "007", "2", "1"]
    assert (result.source.by, result.source.label) == ("m", "y")
    with pytest.raises(InputError, match="no column 'label', which --exclude"):
        read(content, exclude=("label",))


def test_a_schema_matches_by_name_and_remembers_options(read):
    schema = read("temp,flow\n1.5,-200\n0.5,3\n0,1\n", missing=("-200",)).source.schema
    schema = Schema.from_dict(json.loads(json.dumps(schema.to_dict())))
    result = read("extra; FLOW ;Temp\n9,5;-200;1,5\n", schema)
    assert_array_equal(result.X, [[1.5, np.nan]])
    assert result.other == {"extra": ["9,5"]}
    with pytest.raises(InputError, match=r"no column 'flow'.*Near names: flow_1"):
        read("temp,flow_1\n1.5,2\n", schema)
    with pytest.raises(ModelFileError):
        Schema.from_dict({"features": ["a"], "positions": [4], "width": 2})


def test_unnamed_columns_match_by_position(read):
    schema = read("id,a,b\n1,1.5,2\n2,0.5,1\n3,1,1\n4,2,0\n").source.schema
    assert_array_equal(read("9,3.5,4\n", schema).X, [[3.5, 4]])
    assert_array_equal(read("3.5,4\n", schema).X, [[3.5, 4]])
    assert_array_equal(read("time,p,q\n2024-01-01,3.5,4\n", Schema.unnamed(2)).X, [[3.5, 4]])
    with pytest.raises(InputError, match="2 features and the file 4"):
        read("1.5,2.5,3.5,4.5\n", schema)


@pytest.mark.parametrize(
    "columns",
    [
        {"TagIndex": np.arange(3000) % 3, "Val": noise(3000)},
        {"VarName": ["a", "b", "c"] * 1000, "VarValue": noise(3000), "Validity": [1] * 3000},
        {"tag": np.repeat(["a", "b", "c"], 1000), "value": noise(3000)},
    ],
    ids=["numbered tags", "with quality", "sorted by tag"],
)
def test_historians_long_layouts_get_the_hint(read, small_blocks, columns):
    with pytest.raises(InputError, match="--pivot"):
        read(csv(time=1_700_000_000 + np.arange(3000), **columns))


def test_repeated_names_stay_apart(read):
    assert read("a,a,,A\n1.5,2.5,3.5,4.5\n").names == ["a", "a_2", "column_3", "A"]


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-01-{d} 15:00:00",
        "2024-01-{d}T15:00:00+05:30",
        "{d}/01/2024 15:00",
        "2024-01-{d} 15:00:00 CET",
        "01/{d}/2024 15:00:00:000",
        "1/{d}/2024 3:00:00 PM",
        "{d}.01.24 15:00:00.000",
        "{d}-Jan-2024 15:00",
    ],
)
def test_a_period_includes_its_start_but_not_its_end(read, spelling):
    content = csv(time=[spelling.format(d=d) for d in range(10, 16)], a=noise(6))
    result = read(content, since="2024-01-11 15:00", until="2024-01-14 15:00")
    assert result.rows == [2, 3, 4]
    assert_array_equal(result.X[:, 0], noise(6)[1:4])
    assert str(result.batches[0].parsed_times.sure().instants[0]).startswith(
        "2024-01-11T09:30" if "+" in spelling else "2024-01-11T15"
    )


def test_periods_work_on_epochs_seconds_and_pairs(read):
    assert read(
        csv(ts=1_704_067_200_000 + 1000 * STEP[:4], a=noise(4)), since="2024-01-01 00:00:02"
    ).rows == [3, 4]
    assert read(csv(clock=[0, 0.5, 1], a=noise(3)), time="clock", until="1").rows == [1, 2]
    pair = csv(Date=["13/03/2004"] * 3, Time=["18.00.00", "19.00.00", "20.00.00"], a=noise(3))
    assert read(pair, since="2004-03-13 19:00").rows == [2, 3]


def test_unclear_times_name_the_flag(read):
    content = csv(time=["01/02/2024", "01/03/2024"], a=noise(2))
    assert len(read(content).X) == 2
    with pytest.raises(InputError, match="--date-order"):
        read(content, since="2024-02-15")
    assert read(content, since="2024-02-15", date_order="dmy").rows == [2]
    with pytest.raises(InputError, match="--time"):
        read("a\n1.5\n", since="2024-01-01")
    with pytest.raises(InputError, match="--since takes a time"):
        read(content, since="yesterday")


SAVERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "read back": lambda frame, path: frame.rename_axis("Unnamed: 0").to_csv(path),
    "reset": lambda frame, path: frame.reset_index().to_feather(path),
    "joined": lambda frame, path: pd.concat([frame] * 5).to_csv(path),
    "seconds": lambda frame, path: frame.set_axis(frame.index / 10).to_parquet(path),
    "R": lambda frame, path: frame.rename(index=str).to_csv(path, quoting=2),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_shuffled_frames_index_is_no_sensor(read, tmp_path, saver):
    frame = pd.DataFrame({"a": noise(300), "b": STEP % 7}).sample(frac=0.8, random_state=0)
    SAVERS[saver](frame, tmp_path / "frame")
    assert read(tmp_path / "frame").names == ["a", "b"]


def test_sensors_that_resemble_an_index_are_kept(read):
    counts = RANDOM.permutation(300)
    assert read(csv(index=counts % 50, a=noise(300))).names == ["index", "a"]
    assert read(csv(**{"": noise(300), "a": counts})).names == ["column_1", "a"]
    assert read(csv(**{"": 1480 + counts % 40, "a": noise(300)})).names == ["column_1", "a"]
    assert read(csv(column_1=counts, a=noise(300))).names == ["column_1", "a"]
    assert read(csv(b=counts, a=noise(300)).partition("\n")[2]).names == ["column_1", "column_2"]


@pytest.mark.parametrize("typed", ["-200,-999", "-200, 999", "-200;-999.9", "-200 -999", "1,2,3"])
def test_a_list_of_sentinels_is_not_taken_for_a_word(read, typed):
    content = csv(a=[-200, -999.9, 1.5])
    with pytest.raises(InputError, match="repeat the flag"):
        read(content, missing=(typed,))
    assert_array_equal(read(content, missing=("-200", "-999,9")).X[:, 0], [np.nan, np.nan, 1.5])


@pytest.mark.parametrize("sentinel", ["9,9e+37", "9,9E+37", "-9.999,00", "-9,999.0", "-9 999"])
def test_one_sentinel_with_commas_or_spaces_is_no_list(read, sentinel):
    result = read(f"a;b\n{sentinel};1\n15;2\n17;7\n", missing=(sentinel,), columns=("a",))
    assert_array_equal(result.X[:, 0], [np.nan, 15, 17])


def test_no_column_of_an_earlier_result_is_a_sensor(read):
    added = dict.fromkeys(["source_row", "anomaly_score", "top_share_1", "input_top_share_2"], noise(50))
    assert read(csv(a=noise(50), **added)).names == ["a"]


@pytest.mark.parametrize(
    ("name", "step"), [("time", "10s"), ("time", "min"), ("Timestamp", "h"), ("Date", "D")]
)
@pytest.mark.parametrize("typed", [False, True])
def test_a_spreadsheets_day_numbers_are_dates(read, tmp_path, name, step, typed):
    times = pd.date_range("2024-01-31", periods=9, freq=step)
    days = ((times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).to_numpy().round(10)
    (path := tmp_path / "t").write_text(csv(**{name: days}, a=noise(9)))
    if typed:
        pd.read_csv(path).to_parquet(path)
    for since in (str(times[1]), str(days[1])):
        assert_array_equal(
            read(path, since=since, time_format="days").batches[0].parsed_times.sure().instants,
            times[1:].to_numpy(),
        )


@pytest.mark.parametrize("spelling", ["%Y%m%d%H%M%S", "%Y%m%d%H%M", "%Y%m%dT%H%M%SZ", "%Y%m%d %H%M%S"])
@pytest.mark.parametrize("typed", [False, True])
def test_times_without_separators_are_times(read, tmp_path, spelling, typed):
    times = pd.date_range("2024-01-31 23:58", periods=5, freq="min")
    (path := tmp_path / "t").write_text(csv(time=times.strftime(spelling), a=noise(5)))
    if typed:
        pd.read_csv(path).to_parquet(path)
    assert_array_equal(
        read(path, since="2024-01-31 23:59").batches[0].parsed_times.sure().instants, times[1:].to_numpy()
    )


@pytest.mark.parametrize("axis", [range(400, 460, 10), np.linspace(3999.6, 3990, 6).round(1)])
def test_a_spectrums_axis_is_its_header(read, axis):
    columns = {str(point): RANDOM.random(20).round(3) for point in axis}
    assert read(csv(**columns)).names == [*columns]
    assert read(csv(sample=[f"s{i}" for i in range(20)], **columns)).names == [*columns]


def test_a_first_reading_that_steps_evenly_is_no_header(read):
    warming = 20 + np.arange(6) / 10 + np.arange(30)[:, None] * RANDOM.uniform(1, 2, 6)
    assert len(read("\n".join(",".join(map(str, row)) for row in warming.round(2))).X) == 30


def test_a_meter_as_large_as_a_unix_time_is_a_sensor(read):
    content = csv(a=noise(300), x=10**9 + np.random.default_rng(0).integers(20, 40, 300).cumsum())
    assert read(content).source.schema.steps == ("x",)
    assert read(content, time="x").source.time_columns == ("x",)
    assert read(content, Schema(("a",))).source.time_columns == ("x",)


@pytest.mark.parametrize(("values", "steps"), [(1200 + STEP // 200, ("x",)), (50 + STEP // 200 * 5, ())])
def test_one_tick_shows_a_meter_but_not_a_setting(read, values, steps):
    assert read(csv(a=noise(300), x=values)).source.schema.steps == steps


def test_a_duration_is_not_dropped_for_being_called_time(read):
    assert read(csv(timestamp=1_700_000_000 + STEP, Time=30 + noise(300))).names == ["Time"]
    assert read(csv(a=noise(300), run_time=GROWING)).names == ["a", "run_time"]
