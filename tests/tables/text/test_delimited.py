"""Delimited text gives the clean table, or an error that names the cause."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest import pieces
from gpu_iforest.errors import InputError
from gpu_iforest.tables import Schema, open_source
from gpu_iforest.tables.text import layout
from tests.tables.text.exports import NAMES, ROWS, X, text


def comma(cell):
    return cell.replace(".", ",")


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.csv", data)
    return buffer.getvalue()


def long_file(n=12_000, row=lambda i: f"r{i},{i * 7 % 13},{i * 5 % 11}", **changed):
    return "note,a,b\n" + "".join(changed.get(f"r{i}", row(i)) + "\n" for i in range(n))


FORMS = {
    "semicolons": text(";"),
    "tabs": text("\t"),
    "pipes": text("|"),
    "single spaces": text(" "),
    "aligned": text("", names=[f"{n:>22}" for n in ("time", *NAMES)], cell="{:>22}".format),
    "decimal commas": text(";", cell=comma),
    "aligned decimal commas": text("   ", cell=comma),
    "quoted decimal commas": text(cell=lambda cell: f'"{comma(cell)}"'),
    "thousands": text(cell=lambda c: c if ":" in c else f'"{float(c):,}"'),
    "thousands points": text(
        ";", cell=lambda c: c if ":" in c else f"{float(c):,}".translate({44: 46, 46: 44})
    ),
    "minus signs": text(cell=lambda c: c if ":" in c else c.replace("-", "−")),
    "titles": text(above=["Pump report", "Site,North,,", "Serial,1234", "2024-01-13,,,", ""]),
    "comments": text(above=["# made by a logger, version 2", "# rate: 1"]),
    "commented names": text(names=["# time", *NAMES]),
    "excel hint": text(";", above=["sep=;"]),
    "units": text(below=["UTC,°C,kPa,mm"]),
    "descriptions": text(below=["Time taken,Oil temp,Line pressure,Shaft offset", ",degC,bar,mm"]),
    "dashes for units": text(below=[",-,-,-"]),
    "logger header": text(above=['"TOA5","A","CR6"'], below=["TS,Deg C,kPa,mm", ",Avg,Avg,Smp"]),
    "header block": text("\t", above=["Channels\t3\t\t", "Samples\t12\t12\t12", "X0\t0\t0\t0", "***End***"]),
    "two-row header": text(above=["Details,Values,,"]),
    "empty rows": text(end="\n,,,\n\n  \n"),
    "trailing separators": text(end=",\n"),
    "trailing separators on rows": text(rows=[[*row, ""] for row in ROWS]),
    "some trailing separators": text(rows=[row + [""] * (i % 3) for i, row in enumerate(ROWS)]),
    "spaces around cells": text(" , "),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "no final newline": text().rstrip(),
    "repeated header": text(rows=ROWS[:5]) + "# restarted\n" + text(rows=ROWS[5:]),
    "limits under the names": text(below=["Low limit,0,0,0", "High limit,100,5000,10"]),
    "repeated units": text(below=["TS,C,kPa,mm"], rows=ROWS[:5]) + text(below=["TS,C,kPa,mm"], rows=ROWS[5:]),
    "a header block for each segment": "".join(
        text(above=["Samples,6,6,6", "X0,0,0,0", "***End***"], rows=rows) for rows in (ROWS[:6], ROWS[6:])
    ),
    "a table of channels above": text(
        above=["Channel,Name,Kind,Low,High,Gain,Offset", "101,T,K,0,9,1,0", ""]
    ),
    "zone names": text(cell=lambda c: f"{c} CET" if ":" in c else c),
    "padded signs": text(cell=lambda c: c if ":" in c else f"{float(c):=+9}"),
    "milliseconds after a colon": text(cell=lambda c: f"{c}:250" if ":" in c else c),
    "bom": text().encode("utf-8-sig"),
    "utf-16": text("\t").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + text()).encode("utf-16-be"),
    "gzip": gzip.compress(text().encode()),
    "bz2": bz2.compress(text().encode()),
    "xz": lzma.compress(text().encode()),
    "zstd": pa.compress(text().encode(), "zstd", asbytes=True),
    "zip": zipped(text()),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_clean_table(read, form):
    result = read(FORMS[form])
    assert result.names == NAMES
    assert_array_equal(result.X, X)
    assert result.rows == list(range(1, 13))
    assert result.source.time_columns == ("time",)


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("first", [0, 1, 3])
def test_a_file_without_names_keeps_its_first_row(read, separator, first):
    result = read(text(separator, names=(), rows=[row[first:] for row in ROWS]))
    assert_array_equal(result.X, X[:, max(first - 1, 0) :])
    assert not result.source.schema.named


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("temp\n1,5\n0,25\n", [[1.5], [0.25]]),
        ("1,5;2,5\n0,5;1,25\n", [[1.5, 2.5], [0.5, 1.25]]),
        ("a,b\n1,5\n0,25\n", [[1, 5], [0, 25]]),
        ("a,b\n1.5,2\n", [[1.5, 2]]),
        ("0,1\n1.5,2.5\n0.5,2\n", [[1.5, 2.5], [0.5, 2]]),
        ("a b\n1 1.5 2\n2 0.5 1\n3 1 1\n4 0 0\n", [[1.5, 2], [0.5, 1], [1, 1], [0, 0]]),
        ("Oil temp   Air temp\n  1.5   2\n  0.5   1\n", [[1.5, 2], [0.5, 1]]),
        ("a,b\nNA,NA\n,\n1.5,2\n", [[np.nan, np.nan], [1.5, 2]]),
        ("a,b,comment\n1.5,2\n0.5,3,oiled\n2.5,1\n", [[1.5, 2], [0.5, 3], [2.5, 1]]),
        ("a,b\n1e50,inf\n1.5, bad input \n", [[1e50, np.inf], [1.5, np.nan]]),
    ],
)
def test_small_and_odd_tables(read, content, expected):
    assert_array_equal(read(content).X, expected)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Temp °C", "cp1252"),
        ("Débit m³/h", "cp1252"),
        ("µg/m³", "cp1252"),
        ("Größe Öl", "cp1252"),
        ("pressão", "cp1252"),
        ("Température °C", "cp1252"),
        ("CO₂ µg/m³", "utf-8"),
        ("Δp Ω", "utf-8"),
        ("温度", "utf-8"),
    ],
)
def test_names_survive_their_encoding(read, name, encoding):
    for rows in (ROWS, ROWS * 200):
        assert read(text(names=["time", name, "b", "c"], rows=rows).encode(encoding)).names[0] == name


@pytest.mark.parametrize(
    ("name", "encoding"), [("Otáčky šťávy", "cp1250"), ("Температура", "cp1251"), ("温度、モーター", "cp932")]
)
def test_names_in_other_code_pages_match_each_other_or_name_the_flag(read, name, encoding):
    short, long = (text(names=["time", name, "b", "c"], rows=rows) for rows in (ROWS, ROWS * 200))
    assert_array_equal(read(short.encode(encoding), read(long.encode(encoding)).source.schema).X, X)
    schema = read(long).source.schema
    with pytest.raises(InputError, match="--encoding"):
        read(short.encode(encoding), schema)
    assert_array_equal(read(short.encode(encoding), schema, encoding=encoding).X, X)


def test_settings_beside_the_first_readings_take_none_away(read):
    beside = ["Record Length,6.0e+01,", "Sample Interval,1.0e-03,", ",,", "Source,CH1,"] + [",,"] * 56
    volts = np.random.default_rng(0).normal(size=60).round(3)
    result = read("".join(f"{cells},{i / 1000},{volts[i]},\n" for i, cells in enumerate(beside)))
    assert_array_equal(result.X, volts[:, None])
    assert result.source.time_columns == ("column_4",)


def test_flags_override_the_guesses(read):
    content = "温度~b\n1~1\n1,234~5\n2,000~3\n".encode("cp932")
    result = read(content, separator="~", decimal=",", encoding="cp932", header_line=1, data_line=3)
    assert result.names == ["温度", "b"]
    assert_array_equal(result.X, [[1.234, 5], [2, 3]])


def test_an_ambiguous_comma_names_the_flag_even_when_lenient(read):
    content = "a;b\n1,234;5\n2,500;3\n"
    for bad_cells in ("error", "missing"):
        with pytest.raises(InputError, match=r"line 2, column 'a': '1,234'.*--decimal"):
            read(content, bad_cells=bad_cells)
    fitted = read(content, decimal=".")
    assert_array_equal(read(content, fitted.source.schema).X, [[1234, 5], [2500, 3]])


def test_sentinels_and_words_can_be_added(read):
    result = read("a;b\n-200,0;1,5\n2,5;-200\nkaputt;0,5\n", missing=("-200", "Kaputt"))
    assert_array_equal(result.X, [[np.nan, 1.5], [2.5, np.nan], [np.nan, 0.5]])


@pytest.mark.usefixtures("small_blocks")
class TestManyBlocks:
    def test_quoted_line_ends_and_stray_quotes_survive(self, read):
        cells = ['"two\nlines, ""x""\n"', '5" pipe', "007"]
        result = read(long_file(row=lambda i: f"{cells[i % 3]},{i * 7 % 13},{i * 5 % 11}"))
        assert len(result.batches) > 10
        assert result.other["note"] == ['two\nlines, "x"\n', '5" pipe', "007"] * 4000
        assert_array_equal(result.X[:, 0], np.arange(12_000) * 7 % 13)
        assert all(batch.features.flags.f_contiguous for batch in result.batches)
        assert result.batches[-1].progress == 1

    @pytest.mark.parametrize("late", ["2.5", "2,5"])
    def test_whole_numbers_may_turn_decimal_late(self, read, late):
        assert read(long_file(r11000="x,@,1").replace(",", ";").replace("@", late)).X[11_000, 0] == 2.5

    def test_a_code_page_may_show_late(self, read):
        assert read(long_file(r11000="90 °C,1,1").encode("cp1252")).other["note"][11_000] == "90 °C"

    @pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
    def test_a_bad_cell_is_located(self, read, end):
        content = ("Title\n\n" + long_file(r9='"a\nb",1,1', r10990="", r11000="x,1,oops")).replace("\n", end)
        with pytest.raises(InputError, match=r"input\.csv: line 11005, column 'b': 'oops'.*--bad-cells"):
            read(content)

    def test_bad_cells_and_rows_can_be_counted_instead(self, read):
        content = long_file(r5="x,ERR,1", r7000="x,1,2,3", r11999="x,1")
        with pytest.raises(InputError, match=r"line 7002.*4 cells"):
            read(content, missing=("ERR",))
        result = read(content, bad_cells="missing")
        assert np.argwhere(np.isnan(result.X)).tolist() == [
            [5, 0],
            [7000, 0],
            [7000, 1],
            [11999, 0],
            [11999, 1],
        ]
        assert sum(sum(batch.bad_cells.values()) for batch in result.batches) == 5

    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    def test_standard_input_is_read_without_seeking(self, read, monkeypatch, pack):
        class Pipe(io.BytesIO):
            def seek(self, *_):
                raise OSError("a pipe can't seek")

        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(Pipe(pack(long_file().encode()))))
        )
        result = read(None)
        assert_array_equal(result.X, read(long_file()).X)
        with pytest.raises(InputError, match="only once"):
            next(result.source.batches())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ('a,b,c\n1.5,2,x\n0.5,1,"y\n2.5,3,z\n', "line 3, a quote opens"),
        ("a,b\n1,5,2,5\n0,5,1,5\n", "2 names but line 2 has 4 cells"),
        ("a,b\n1.5,2.5 kg\n0.5,3.5 kg\n1,4 lb\n", "'4 lb' is not in kg"),
        ("id,a,b\n0,ERR,ERR\n1,1.5,2\n2,0.5,1\n", "line 2, column 'a'"),
        ('[{"a": 1, "b": 2}]\n', "JSON"),
        (",".join(["1.5"] * 10_001), "limit of 10,000"),
        ("a,b\n1," + "2" * 9_000_000, "limit of 4 MiB"),
        (gzip.compress(long_file().encode())[:-100], "cut short"),
        (np.random.default_rng(0).bytes(5000), "input.csv"),
        (text().encode("utf-16-le"), "--encoding"),
    ],
    ids=range(12),
)
def test_bad_input_names_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("first", [10, 6000, 11_990])
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(read, small_blocks, first):
    content = long_file(**{f"r{first}": '"5 pipe,1,1', f"r{first + 3}": '6" pipe,1,1'})
    with pytest.raises(InputError, match=f"line {first + 2}, a quote opens"):
        read(content)


@pytest.mark.parametrize("mark", [",", ";", "\t"])
def test_a_table_may_hold_only_true_and_false(read, mark):
    result = read("run,trip\nTrue,False\nfalse,FALSE\nTrue,True\n".replace(",", mark))
    assert (result.names, result.X.tolist()) == (["run", "trip"], [[1, 0], [0, 0], [1, 1]])


def test_a_space_inside_a_time_is_no_separator(read):
    content = "time,a\n" + "".join(f"240131 22{minute:02},{minute % 7}.5\n" for minute in range(60))
    assert read(content, time_format="%y%m%d %H%M", since="2024-01-31 22:58").X.tolist() == [[2.5], [3.5]]


@pytest.mark.parametrize("form", FORMS)
def test_a_models_names_find_the_same_table_quickly_or_slowly(read, monkeypatch, form):
    quick = read(FORMS[form], Schema(tuple(NAMES)))
    monkeypatch.setattr(layout, "_glanced_layout", lambda *_: None)
    slow = read(FORMS[form], Schema(tuple(NAMES)))
    assert (quick.other, quick.rows, quick.X.tolist()) == (slow.other, slow.rows, X.tolist())


def test_a_small_file_is_read_without_threads_or_a_search(read, monkeypatch):
    monkeypatch.setattr(pieces, "ThreadPoolExecutor", None)
    monkeypatch.setattr(layout, "_likeliest_layout", None)
    assert len(read(text(rows=ROWS * 100, below=["UTC,°C,kPa,mm"]), Schema(tuple(NAMES))).X) == 1200


@pytest.mark.parametrize(
    ("above", "names", "below"),
    [
        (
            [",1,2,3", "S/N,101,101,101", "Type,Mk2,Mk2,derived", "Place,Store room,Store room,Store room"],
            NAMES,
            [],
        ),
        ([",north,north,north"], ["temp", "temp", "pressure"], [",,quality,"]),
    ],
)
def test_names_come_from_the_row_that_names_most_columns(read, above, names, below):
    result = read(text(above=above, names=["time", *names], below=below))
    assert ([name.removesuffix("_2") for name in result.names], result.X.tolist()) == (names, X.tolist())


def test_a_model_that_took_its_names_from_another_row_still_finds_them(read):
    assert_array_equal(read(text(above=["Type,Mk2,Mk2,derived"]), Schema(("Mk2_2", "derived"))).X, X[:, 1:])


@pytest.mark.parametrize("columns", [(), ("temp",)])
@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_a_short_row_is_not_read_shifted(read, columns, end):
    content = text(rows=[*ROWS[:4], [ROWS[4][0], *ROWS[4][2:]], *ROWS[5:]], end=end)
    with pytest.raises(InputError, match=r"line 6, .*has 3 cells"):
        read(content, columns=columns)
    assert np.isnan(read(content, columns=columns, bad_cells="missing").X[4]).all()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("row", [5, 11_000])
def test_a_garbled_byte_is_one_bad_cell(read, small_blocks, encoding, row):
    content = long_file(**{f"r{row}": "x,1,@"}).replace(",a,", ",°C,").encode(encoding).replace(b"@", b"\x81")
    with pytest.raises(InputError, match="--bad-cells missing"):
        read(content)
    result = read(content, bad_cells="missing")
    assert (result.names, np.argwhere(np.isnan(result.X)).tolist()) == (["°C", "b"], [[row, 1]])


def test_a_small_file_that_grows_once_it_is_open_is_read_as_it_was(tmp_path):
    (path := tmp_path / "live.csv").write_text("a,b\n1.5,2\n0.5,1")
    with open_source(path, growing="stopped") as source:
        with path.open("a") as file:
            file.write("7\n2.5,3\n")
        assert [batch.features.tolist() for batch in source.batches()] == [[[1.5, 2], [0.5, 1]]]


@pytest.mark.parametrize(("header", "end"), [("n,a,b,,", ",,"), ("n,a,b,Comment", ",")])
def test_a_short_row_is_not_filled_by_separators_at_its_end(read, header, end):
    rows = [f"{i},{i % 7}.5,{i % 5}.25{end}\n" for i in range(60)]
    rows[30] = f"30,4.25{end}\n"
    with pytest.raises(InputError, match=r"line 32, .* has 2 cells"):
        read(f"{header}\n{''.join(rows)}")


def test_the_row_that_names_the_time_names_the_sensors(read):
    header = "Serial,A123,B456,C789\nDate Time,Flow rate,Water temp,Line pressure\n"
    rows = "".join(f"2025-01-06 10:{i:02},{i % 7},{i % 5},{i % 3}\n" for i in range(40))
    assert read(header + rows).names == ["Flow rate", "Water temp", "Line pressure"]


def test_a_flag_with_one_stray_word_stays_a_sensor(read):
    content = "a,pump\n" + "1.5,On\n2.5,Off\n" * 100 + "2,Err\n1.5,On\n"
    with pytest.raises(InputError, match="line 202, column 'pump': 'Err'"):
        read(content)
    assert read(content, bad_cells="missing").X[:2, 1].tolist() == [1, 0]


def test_infinity_may_have_a_unit(read):
    assert read("a,r\n" + "1,5 Ω\n2,7 Ω\n" * 5 + "3,∞ Ω\n").X[-1, 1] == float("inf")
