import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_iforest.errors import InputError


def timed(*cells, mark=","):
    return f"time{mark}power\n" + "".join(
        f"2024-01-01 00:00:{i % 60:02}{mark}{c}\n" for i, c in enumerate(cells)
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["907 W", "1.02 kW", "unavailable", "0", "850 W"], [907, 1020, np.nan, 0, 850]),
        (["19,5 °C", "-3,25 °C", "7 °C"], [19.5, -3.25, 7]),
        (["45%", "47.5%", "41 %"], [45, 47.5, 41]),
        (["1.5 m³/h", "2 m³/h", "1 m³/h"], [1.5, 2, 1]),
        (["1447rpm", "1454rpm", "1436rpm"], [1447, 1454, 1436]),
        (["1.5mm/s", "0.002m/s", "1.0mm/s"], [1.5, 2, 1]),
    ],
)
def test_numbers_with_a_unit_are_readings(read, cells, values):
    assert_allclose(read(timed(*cells, mark=";")).X[:, 0], values)


def test_units_need_no_clock_and_names_may_look_like_them(read):
    result = read("temp,power\n19.5 °C,907 W\n19.4 °C,925 W\n21.1 °C,895 W\n")
    assert (result.names, result.X.tolist()) == (["temp", "power"], [[19.5, 907], [19.4, 925], [21.1, 895]])
    assert read("5V,12V\n4.9,12.1\n5.1,11.9\n").names == ["5V", "12V"]


def test_a_column_keeps_one_unit_through_blocks_and_later_files(read, small_blocks):
    result = read(timed(*["907 W", "850 W"] * 1000, *["1.5 kW"] * 2000))
    assert_array_equal(result.X[1999:, 0], [850] + [1500] * 2000)
    assert_array_equal(read(timed("2 kW", "3 kW"), result.source.schema).X[:, 0], [2000, 3000])


@pytest.mark.parametrize(("usual", "odd"), [("20 °C", "68 °F"), ("5 min", "5 in"), ("2 bar", "29 psi")])
def test_another_unit_stops_the_job_by_name(read, usual, odd):
    with pytest.raises(InputError, match=f"line 4, column 'power': '{odd}' is not in {usual.split()[1]}"):
        read(timed(usual, usual, odd))


def test_a_stray_unit_among_plain_numbers_is_a_bad_cell(read):
    with pytest.raises(InputError, match=r"'1\.2k' is not a number"):
        read(timed(950, 980, "1.2k"))


@pytest.mark.parametrize("word", ["unavailable", "unknown", "undefined", "MM"])
def test_words_for_no_reading_are_gaps(read, word):
    assert_array_equal(read(timed(word, 1.5, word, 0.5)).X[:, 0], [np.nan, 1.5, np.nan, 0.5])


def test_a_list_of_codes_is_no_number_with_thousands(read):
    content = "a,status\n1.5,\n" + '0.5,"202,201,201,202,200"\n2.5,"201,201,200,202,200"\n'
    assert read(content).names == ["a"]


@pytest.mark.parametrize(("yes", "no"), [("Yes", "No"), ("ON", "off")])
def test_yes_and_no_are_a_flag(read, yes, no):
    schema = read(timed(no, no, "", no)).source.schema
    assert_array_equal(read(timed(no, yes, "", 1), schema).X[:, 0], [0, 1, np.nan, 1])
    assert read(timed(no, yes), schema, where=(f"power == {yes}",)).batches[0].left_out.tolist() == [
        True,
        False,
    ]
    assert read(timed(no, yes), include=("power",)).source.schema.states
    with pytest.raises(InputError, match=f"'{no}' is not a number"):
        read(timed(1.5, 2.5, no))


def test_the_sign_for_infinity_is_a_number(read):
    assert read(timed(1.5, "∞", "-∞")).X[:, 0].tolist() == [1.5, np.inf, -np.inf]
