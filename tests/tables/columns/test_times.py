import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError
from gpu_iforest.tables.timing import AS_GIVEN, TURNED


def table(**columns):
    rows = len(next(iter(columns.values())))
    noise = np.random.default_rng(0).normal(size=rows).round(3)
    return pd.DataFrame({**columns, "a": noise}).to_csv(index=False)


def times_of(result):
    return np.concatenate([batch.parsed_times.sure().instants for batch in result.batches])


QUARTER_DAYS = pd.date_range("2024-07-20", periods=240, freq="6h")


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    "spelling",
    [
        "%y/%m/%d %H:%M:%S",
        "%y.%m.%d %H:%M",
        "%d/%m/%y %H:%M",
        "%m/%d/%y %H",
        "%m-%d-%y %I %p",
        "%d %m %Y %H:%M",
        "%Y %m %d %H:%M",
        "%d.%m.%Y %H.%M.%S",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %I:%M:%S %p",
        "%Y/%m/%d_%H:%M:%S,000",
    ],
)
def test_the_rows_settle_the_order_of_a_date(read, spelling, newest_first):
    times = QUARTER_DAYS[::-1] if newest_first else QUARTER_DAYS
    result = read(table(time=times.strftime(spelling)), since="2024-09-01")
    assert result.names == ["a"]
    assert_array_equal(times_of(result), times[times >= "2024-09-01"])


def test_a_date_that_the_rows_leave_open_is_asked_about_and_remembered(read):
    content = table(time=QUARTER_DAYS[:4].strftime("%y/%m/%d %H:%M"))
    assert len(read(content).X) == 4
    with pytest.raises(InputError, match="--date-order dmy for 2020-07-24 or ymd for 2024-07-20"):
        read(content, since="2024-01-01")
    schema = read(content, date_order="ymd").source.schema
    assert_array_equal(times_of(read(content, schema)), QUARTER_DAYS[:4])


@pytest.mark.parametrize("spelling", ["%y/%m/%d %H:%M", "%d/%m/%y %H:%M"])
def test_times_of_day_do_not_step_by_years(read, spelling):
    assert_array_equal(times_of(read(table(time=QUARTER_DAYS[:9].strftime(spelling)))), QUARTER_DAYS[:9])


@pytest.mark.parametrize(
    ("cell", "instant"),
    [
        ("31/01/2024 24:00", "2024-02-01T00:00"),
        ("31/01/2024 12:05 AM", "2024-01-31T00:05"),
        ("31/01/2024 13:05 PM", "2024-01-31T13:05"),
        ("31/01/2024 10:00:01.25 -0330", "2024-01-31T13:30:01.25"),
        ("31/01/2024 10:00:01:250", "2024-01-31T10:00:01.25"),
        ("31 Sept 2024", None),
        ("30 Sept 2024", "2024-09-30"),
        ("30/02/2024 10:00", None),
        ("31/01/2024 10:61", None),
        ("01.02.2024", "2024-02-01"),
        ("9:30:00.5", "1970-01-01T09:30:00.5"),
    ],
)
def test_odd_times_are_read_or_refused(read, cell, instant):
    result = read(table(time=[cell] * 3))
    if instant:
        assert times_of(result)[0] == np.datetime64(instant)
    else:
        with pytest.raises(InputError, match="can't be read as a time"):
            times_of(result)


@pytest.mark.parametrize("pattern", ["%y%m%d%H", "day %j of %Y, %Hh", "%d|%m|%Y %H%M%S.%f%z"])
def test_a_pattern_finds_its_column_and_is_remembered(read, pattern):
    times = QUARTER_DAYS + pd.Timedelta("250ms" if "%f" in pattern else "0s")
    content = table(at=times.tz_localize("UTC").strftime(pattern))
    result = read(content, time_format=pattern, since="2024-09-01")
    assert result.names == ["a"]
    assert_array_equal(times_of(result), times[-68:])
    assert_array_equal(times_of(read(content, result.source.schema)), times)
    assert_array_equal(times_of(read(table(at=times), result.source.schema)), times)


def test_a_pattern_that_fits_nothing_is_refused(read):
    with pytest.raises(InputError, match="no column fits --time-format"):
        read(table(time=QUARTER_DAYS), time_format="%d/%m/%Y")
    with pytest.raises(InputError, match="--time-format takes"):
        read(table(time=QUARTER_DAYS), time_format="dd/MM/yyyy")


@pytest.mark.parametrize("step", [0.25, 1, 1 / 1440])
def test_day_numbers_and_seconds_are_not_guessed(read, step):
    content = table(time=45_322 + step * np.arange(9))
    assert read(content, since=str(45_322 + 6.5 * step)).rows == [8, 9]
    with pytest.raises(InputError, match="--time-format days or --time-format seconds"):
        read(content, since="2024-01-01")
    assert times_of(read(content, time_format="seconds"))[0] == np.datetime64("1970-01-01T12:35:22")
    schema = read(content, time_format="days").source.schema
    assert times_of(read(content, schema))[0] == np.datetime64("2024-01-31")


@pytest.mark.parametrize(
    ("name", "first", "instant"),
    [
        ("Date", 45_322, "2024-01-31"),
        ("time_s", 45_000, "1970-01-01T12:30"),
        ("date", 20240111, "2024-01-11"),
    ],
)
def test_a_name_may_say_what_numbers_count(read, name, first, instant):
    assert times_of(read(table(**{name: first + np.arange(9)})))[0] == np.datetime64(instant)


def test_the_clock_is_the_column_that_advances(read):
    content = table(
        start=["2024-01-01T00:00:00Z"] * 240, serviced=QUARTER_DAYS[:2].repeat(120), at=QUARTER_DAYS
    )
    result = read(content, until="2024-07-21")
    assert (result.source.time_columns, result.rows) == (("at",), [1, 2, 3, 4])


@pytest.mark.parametrize(
    "parts",
    [
        {"#YY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H", "mm": "%M"},
        {"Day": "%-d", "Month": "%-m", "Year": "%y", "Hour": "%-H"},
        {"year": "%Y.0", "month": "%-m.0", "day": "%-d.0", "time": "%H:%M"},
        {"date": "%d/%m/%Y", "hour": "%-H"},
    ],
)
def test_the_parts_of_a_date_give_the_time(read, parts):
    columns = {name: QUARTER_DAYS.strftime(pattern) for name, pattern in parts.items()}
    result = read(table(**columns, HR=np.arange(240) * 7 % 40 + 30))
    assert result.names == ["HR", "a"]
    assert_array_equal(times_of(result), QUARTER_DAYS)


def test_a_meter_of_time_beside_a_clock_is_no_time(read):
    hours = np.random.default_rng(0).random(240).cumsum()
    assert read(table(time=QUARTER_DAYS, pump_time=hours)).source.roles["pump_time"] != "time"
    assert "log_time" in read(table(log_time=hours)).names
    assert read(table(log_time=hours), time="log_time").source.time_columns == ("log_time",)


def test_a_date_beside_small_numbers_is_no_hour(read):
    result = read("2024-01-01 15\n2024-01-02 12\n2024-01-03 17\n")
    assert_array_equal(result.X[:, 0], [15, 12, 17])


@pytest.mark.parametrize(("step", "counts"), [(60, "days"), (1 / 1440, "seconds")])
def test_the_models_pace_settles_days_or_seconds(read, step, counts):
    schema = read(table(time=pd.Timestamp("2024") + pd.to_timedelta(np.arange(9) * step, "s"))).source.schema
    content = table(time=45_322 + np.arange(9) / 1440)
    assert_array_equal(times_of(read(content, schema)), times_of(read(content, time_format=counts)))


SPELLINGS = {
    "iso": QUARTER_DAYS.astype(str),
    "day first": QUARTER_DAYS.strftime("%-d/%-m/%Y %-H:%M"),
    "packed": QUARTER_DAYS.strftime("%Y%m%d%H%M"),
    "unix": (QUARTER_DAYS - pd.Timestamp(0)).total_seconds().astype(int).astype(str),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_garbled_time_spoils_no_other_however_rows_are_cut(read, spelling):
    cells, expected = SPELLINGS[spelling].tolist(), QUARTER_DAYS.to_numpy().copy()
    cells[100:103], expected[100:103] = ["1.2025 04:59", "", "04:59"], np.datetime64("NaT")
    content = table(time=cells)
    (batch,) = read(content).batches
    assert batch.parsed_times.doubt.partition(": ")[2].startswith("row 101, column time: '1.2025 04:59'")
    assert_array_equal(batch.parsed_times.instants, expected)
    alone = [batch.source.clock.times(batch.table[row : row + 1]).ticks for row in range(len(cells))]
    assert_array_equal(np.concatenate(alone), batch.parsed_times.ticks)
    with pytest.raises(InputError, match=r"row 101, .*--bad-cells missing"):
        read(content, since="2024-01-01")
    (batch,) = read(content, since="2024-01-01", bad_cells="missing").batches
    assert (len(batch), batch.bad_cells) == (237, {"time": 2})


TEN_MINUTES = pd.date_range("2025-01-06", periods=600, freq="10min")


@pytest.mark.parametrize(
    "parts",
    [
        {"年": "%Y", "月": "%-m", "日": "%-d", "時": "%-H", "分": "%-M"},
        {"jour": "%d", "mois": "%m", "année": "%Y", "heure": "%H", "min.": "%M"},
        {"luna": "%m", "zi": "%d", "an": "%Y", "ora": "%H:%M"},
        {"год": "%y", "месяц": "%m", "день": "%d", "час": "%H", "минута": "%M"},
        {"Datum": "%d.%m.%Y", "Std": "%-H", "Minuten": "%-M"},
        {"jour": "%Y%m%d", "heure": "%H:%M"},
    ],
)
def test_parts_are_told_by_their_values_and_remembered(read, parts):
    def content(times):
        columns = {name: times.strftime(pattern) for name, pattern in parts.items()}
        return table(**columns, trip=0, rpm=2000, gear=np.arange(len(times)) * 7 % 5 + 1)

    result = read(content(TEN_MINUTES), date_order="ymd" if "год" in parts else None)
    assert result.names == ["trip", "rpm", "gear", "a"]
    assert_array_equal(times_of(result), TEN_MINUTES)
    assert_array_equal(times_of(read(content(TEN_MINUTES[7:8]), result.source.schema)), TEN_MINUTES[7:8])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Stunde", (TEN_MINUTES.hour + 2) % 24),
        ("jour de la semaine", TEN_MINUTES.strftime("%u")),
        ("año", TEN_MINUTES.year),
        ("month", TEN_MINUTES.month),
        ("hhmm", TEN_MINUTES.strftime("%H%M")),
        ("Millitm", np.arange(600) * 371 % 1000),
        ("horodatage", 1_736_121_600_000 + 600_000 * np.arange(600)),
        ("série", 45_663 + np.arange(600) / 144),
        ("durée", 600 * np.arange(600)),
    ],
)
def test_a_column_that_repeats_the_clock_is_no_sensor(read, name, values):
    result = read(table(at=TEN_MINUTES, **{name: values}))
    assert (result.names, result.source.time_columns) == (["a"], ("at",))


@pytest.mark.parametrize("name", ["year", "second", "hour", "day", "time", "label", "time_on"])
@pytest.mark.parametrize("digits", [0, 2])
def test_a_sensor_is_not_dropped_for_its_name(read, name, digits):
    values = np.random.default_rng(1).normal(12, 2, 600).round(digits)
    assert read(table(at=TEN_MINUTES, **{name: values})).names == [name, "a"]


def test_each_channel_may_have_its_own_times(read):
    content = table(x=np.arange(50) / 100, force=np.arange(50) * 7 % 11, x_2=np.arange(50) / 40)
    result = read(content.replace("x_2", "x").replace("x", "Temps"))
    assert (result.names, result.source.time_columns) == (["force", "a"], ("Temps",))


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [("13:59:0.895", 50_340.895), ("126:00:01", 453_601), ("1 day, 2:00:00", 93_600), ("1:05 p.m.", 47_100)],
)
def test_unpadded_and_elapsed_times_are_a_clock(read, cell, seconds):
    result = read(table(at=["0:0:0", cell]))
    assert result.batches[0].parsed_times.ticks.tolist() == [0, round(seconds * 1e6)]


@pytest.mark.parametrize("spelling", ["%Hh%M", "%H時%M分"])
def test_an_unread_time_of_day_does_not_leave_the_date_as_the_clock(read, spelling):
    content = table(day=TEN_MINUTES.strftime("%Y-%m-%d"), at=TEN_MINUTES.strftime(spelling))
    assert len(read(content, until="2025-01-07").X) == 144
    with pytest.raises(InputError, match="--time 'day,at' with their --time-format"):
        read(content, until="2025-01-06 10:00")
    flags = {"time": "day,at", "time_format": f"%Y-%m-%d {spelling}"}
    assert len(read(content, until="2025-01-06 10:00", **flags).X) == 60


def test_later_files_settle_the_order_of_the_first_ones_dates(read, tmp_path):
    first, later = (
        table(time=pd.date_range(day, periods=9, freq="h").strftime("%m/%d/%Y %H:%M"))
        for day in ("2025-01-02", "2025-01-13")
    )
    (tmp_path / "later.csv").write_text(later)
    assert times_of(read(first, others=[str(tmp_path / "later.csv")]))[0] == np.datetime64("2025-01-02")


def test_a_large_fleet_may_be_newest_first(read):
    times = TEN_MINUTES[:20].repeat(700)
    assert [read(table(time=each)).source.order for each in (times, times[::-1])] == [AS_GIVEN, TURNED]


@pytest.mark.parametrize("clock", [{}, {"at": TEN_MINUTES}])
@pytest.mark.parametrize(
    "settings",
    [
        {"rpm": 2000, "mode": 1, "step": 1 + np.arange(600) // 40},
        {
            "batch": 1 + np.arange(600) // 200,
            "phase": 1 + np.arange(600) // 50 % 4,
            "step": 1 + np.arange(600) // 10 % 5,
        },
        {"setpoint": 20 + np.arange(600) / 10, "second": 0},
    ],
)
def test_settings_that_count_up_are_no_time(read, settings, clock):
    content = pd.DataFrame({**settings, **clock}).to_csv(index=False)
    assert read(content).names == list(settings)


@pytest.mark.parametrize("spelling", ["%H%M", "%-H%M", "%H%M%S", "%H.%M.%S.000", "%H:%M:%SZ", "%H:%M CET"])
@pytest.mark.parametrize("date", [{"Data": "%Y-%m-%d"}, {"Ano": "%Y", "Mês": "%m", "Dia": "%d"}])
def test_a_time_of_day_beside_a_date_is_read(read, date, spelling):
    def content(times):
        return table(**{name: times.strftime(each) for name, each in {**date, "Hora": spelling}.items()})

    result = read(content(TEN_MINUTES), until="2025-01-09 10:00")
    assert result.names == ["a"]
    assert_array_equal(times_of(result), TEN_MINUTES[:492])
    assert_array_equal(times_of(read(content(TEN_MINUTES[7:8]), result.source.schema)), TEN_MINUTES[7:8])


@pytest.mark.parametrize("at", [TEN_MINUTES.strftime("%H %M %S"), np.arange(600) % 144 / 144])
def test_rows_that_share_a_bare_date_are_not_cut_at_a_time_of_day(read, at):
    with pytest.raises(InputError, match="--time 'day,TIME'"):
        read(table(day=TEN_MINUTES.date, heure=at, b=np.sin(np.arange(600))), until="2025-01-06 10:00")


def test_a_fleets_daily_rows_may_be_cut_at_any_time(read):
    content = table(day=QUARTER_DAYS.date, pump=[*"ABCD"] * 60)
    assert len(read(content, by="pump", until="2024-07-21 10:00").X) == 8


def test_a_time_of_day_whose_date_is_blank_is_no_gap(read):
    days = np.where(np.arange(600) % 144, "", TEN_MINUTES.strftime("%Y-%m-%d"))
    with pytest.raises(InputError, match="row 2, column day, at: '00:10' can't be read"):
        read(table(day=days, at=TEN_MINUTES.strftime("%H:%M")), since="2025-01-07")


@pytest.mark.parametrize("rows", [20, 600])
def test_an_elapsed_time_is_not_the_dates_time_of_day(read, rows):
    times, elapsed = TEN_MINUTES[6:][:rows], [f"{i // 6}:{i % 6}0:00" for i in range(min(rows, 594))]
    assert_array_equal(times_of(read(table(run=elapsed, day=times.date, at=times.time))), times)
    if rows > 144:
        assert read(table(day=times.date, run=elapsed)).source.time_columns == ("run",)


@pytest.mark.parametrize(("cell", "seconds"), [("1d 02:00:00", 93_600), ("59:30.5", 3570.5)])
def test_elapsed_times_may_have_days_or_no_hours(read, cell, seconds):
    assert read(table(at=[cell] * 3)).batches[0].parsed_times.ticks[0] == seconds * 1e6


@pytest.mark.parametrize(("origin", "step"), [(2_460_681.5, 1 / 144), (6, 1 / 144), (3_818_966_400, 600)])
def test_a_second_time_may_count_from_any_epoch(read, origin, step):
    assert read(table(at=TEN_MINUTES, tempo=origin + step * np.arange(600))).names == ["a"]


def test_running_hours_and_a_daily_record_number_are_no_time(read):
    roles = read(table(at=pd.date_range("2025", periods=60), n=range(60), run=500.5 + 24 * np.arange(60)))
    assert [roles.source.roles[name] for name in ("n", "run")] == ["row counter", "feature"]


@pytest.mark.parametrize(("step", "finer"), [("MS", ["%m"]), ("6h", ["%j", "%H%M"]), ("3h", ["%j", "%H"])])
def test_parts_after_a_year_are_no_sensors_without_a_full_date(read, step, finer):
    times = pd.date_range("2001", periods=200, freq=step)
    assert read(table(**{f"p{i}": times.strftime(each) for i, each in enumerate(["%Y", *finer])})).names == [
        "a"
    ]


def test_a_minimum_after_the_hour_is_no_minute(read):
    parts = {name: getattr(QUARTER_DAYS, name) for name in ("year", "month", "day", "hour")}
    assert read(table(**parts, min=np.random.default_rng(1).integers(8, 20, 240))).names == ["min", "a"]


@pytest.mark.parametrize("first", [{}, {"pump": ["A"] * 600}])
def test_day_numbers_are_the_clock_under_any_name(read, first):
    schema = read(table(**first, Zeitstempel=TEN_MINUTES)).source.schema
    content = table(**first, Zeitstempel=45_663 + np.arange(600) / 144)
    assert_array_equal(times_of(read(content, schema)), TEN_MINUTES)
    if not first:
        assert_array_equal(times_of(read(content, time_format="days")), TEN_MINUTES)


@pytest.mark.parametrize("days", [45_663 + np.arange(600) // 144, 45_663 + np.arange(600) / 144])
def test_a_day_number_beside_a_time_of_day_is_its_date(read, days):
    result = read(table(Date=days, Time=TEN_MINUTES.time), since="2025-01-07 10:00")
    assert result.names == ["a"]
    assert_array_equal(times_of(result), TEN_MINUTES[204:])
