"""A page says which sensor, since when, what it reads and what was expected."""

import re

import numpy as np
import pytest

from gpu_iforest.health.pages import figure, length_of
from gpu_iforest.jobs import fit_files
from tests.plant import SETTINGS, frame, load, save


def steady(seed, rows=4000):
    """The pressure moves only in its third decimal."""
    table = frame(rows, seed)
    return table.assign(pressure=2.975 + (table.pressure - 10) * 4e-4)


def named(summary):
    return [each for each in summary.to_dict()["findings"] if each["kind"] == "anomaly"]


@pytest.fixture(scope="module")
def precise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precise")
    fit_files([save(steady(0), folder / "healthy.parquet")], folder / "model.npz", SETTINGS)
    return folder / "model.npz"


def test_a_group_is_explained_by_its_own_forest(score, fleet):
    table = frame(3000, 1, machines=[7, 8, 9])
    table.loc[table.machine == 9, "flow"] -= 100
    assert [finding["sensor"] for finding in named(score(table, fleet))] == ["flow"]


@pytest.mark.parametrize("kind", ["float64", "float32"])
def test_a_coarser_rounding_is_given_as_the_cause(score, precise, kind, tmp_path):
    table = steady(1).drop(columns="time").round(2).astype(kind)
    summary = score(table, precise, report=str(tmp_path / "report.html"))
    (finding,) = named(summary)
    assert (finding["sensor"], finding["rounding"]) == ("pressure", 0.01)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "rounded to 0.01" in page and "rounded to 0.01" in summary.pages()[0]


@pytest.mark.parametrize("fault", [lambda p: (p + 0.1).round(2), lambda p: p * 0 + 3, lambda p: p + 0.004])
def test_a_fault_is_not_put_down_to_rounding(score, precise, fault):
    table = steady(1)
    (finding,) = named(score(table.assign(pressure=fault(table.pressure)), precise))
    assert (finding["sensor"], finding["rounding"]) == ("pressure", None)


def test_rounding_that_only_breaks_a_close_relation_is_found(score, tmp_path):
    def related(seed):
        table = frame(4000, seed)
        return table.assign(pressure=3 + (table.flow - 10) / 20 + (table.pressure - 10) * 1e-5)

    fit_files([save(related(0), tmp_path / "healthy.parquet")], tmp_path / "model.npz", SETTINGS)
    found = score(related(1).round({"pressure": 2}), tmp_path / "model.npz")
    assert [each["rounding"] for each in named(found)] == [0.01]


def test_a_page_is_one_line_to_act_on(score, fleet, any_batches):
    table = frame(3000, 1, machines=[7, 8, 9])
    since = table.time[(table.machine == 8) & (table.index >= 2000)].iloc[0]
    table.loc[(table.machine == 8) & (table.index >= 2000), "heat"] += 20
    (page,) = score(table, fleet).pages()
    told = re.fullmatch(
        rf"Finding: machine 8: heat has read high since {since}, at (.*) where (.*) was expected\.", page
    )
    assert list(map(float, told.groups())) == pytest.approx([130, 110], abs=3)


def test_a_fault_that_is_over_has_its_end_and_its_worst_reading(score):
    table = frame(3000, 1)
    table.loc[1000:1019, "heat"] = 10 - np.linspace(10, 50, 20)
    (finding,) = score(table).findings
    assert finding.message.startswith(
        "heat read low from 2025-01-01 00:16:40 to 2025-01-01 00:16:59, at -40.0 "
    )


def test_sensors_that_open_together_make_one_page(score):
    table = frame(3000, 1)
    table.loc[1000:, "flow"] += 30
    table.loc[1003:, "heat"] -= 15
    table.loc[2000:, "pressure"] += 15
    assert [each.sensors for each in score(table).findings] == [("flow", "heat"), ("pressure",)]


def test_a_step_from_nothing_is_not_put_down_to_rounding(score, tmp_path):
    healthy, later = frame(4000).assign(heat=0.0), frame(500, 1).assign(heat=10.0)
    fit_files([save(healthy, tmp_path / "healthy.parquet")], tmp_path / "model.npz", SETTINGS)
    (finding,) = named(score(later, tmp_path / "model.npz"))
    assert finding["message"].endswith("at 10.0 where 0.0 was expected")


@pytest.mark.parametrize(
    ("value", "difference", "shown"),
    [
        (0.3, 9999.3, "0.300"),
        (61.234, 12.2, "61.2"),
        (2.97512, 0.004, "2.97512"),
        (2.6e-7, 0.43, "0.000"),
        (np.inf, np.inf, "inf"),
    ],
)
def test_figures_show_the_digits_that_differ(value, difference, shown):
    assert figure(value, difference) == shown


def test_lengths_of_time_are_in_the_largest_unit():
    assert [length_of(each * 10**6) for each in (1, 90, 3600, 328_320)] == [
        "1 second",
        "1.5 minutes",
        "1 hour",
        "3.8 days",
    ]


def test_a_later_jump_of_the_same_sensor_hides_no_earlier_one(score):
    table = frame(3000, 1)
    table.loc[[600, 1800], "heat"] = 900, 30
    assert [each.message[:45] for each in score(table).findings] == [
        "heat read high at 2025-01-01 00:10, at 900 wh",
        "heat read high at 2025-01-01 00:30, at 30.0 w",
    ]


def test_a_second_spike_soon_after_the_first_pages_too(score):
    table = frame(3000, 1)
    table.loc[[600, 640], "heat"] = 900, 800
    assert [each.message.split(", ")[1][:6] for each in score(table).findings] == ["at 900", "at 800"]


@pytest.mark.parametrize("wander", [0, 1])
def test_a_spike_in_a_smooth_sensor_pages_once_as_a_spike(score, tmp_path, wander):
    table = frame(5000).assign(heat=lambda rows: 10 + wander * np.sin(rows.index / 300))
    fit_files([save(table[:4000], tmp_path / "healthy.parquet")], tmp_path / "model.npz", SETTINGS)
    table.loc[4500, "heat"] = 40
    score(table[4000:], tmp_path / "model.npz", incidents=str(tmp_path / "incidents.csv"))
    found = load(tmp_path / "incidents.csv")
    assert found[["sensor", "trouble", "pages", "reading"]].to_numpy().tolist() == [["heat", "high", 1, 40]]


def test_a_relation_that_breaks_again_pages_again(score, tmp_path):
    """The flow never leaves its range, nor moves faster than it does with the pressure."""
    table = frame(7000).assign(flow=lambda rows: 10 * rows.pressure + rows.flow / 10)
    fit_files([save(table[:4000], tmp_path / "healthy.parquet")], tmp_path / "model.npz", SETTINGS)
    table.loc[np.r_[4500:4540, 6000:6040], "flow"] -= 2
    told = sorted(each.message for each in score(table[4000:], tmp_path / "model.npz").findings)
    assert len(told) == 2 and "01:15 to" in told[0] + told[1] and "01:40 to" in told[0] + told[1]


@pytest.mark.parametrize("rows", [1, 100])
def test_a_fault_is_not_told_past_its_last_bad_reading_though_another_goes_on(score, rows):
    table = frame(3000, 1)
    table.loc[100:, "flow"] += 9
    table.loc[1200 : 1199 + rows, "heat"] -= 9999
    (told,) = (each.message for each in score(table).findings if each.sensor == "heat")
    end = np.datetime64(re.search(r"(2025[^,t]*), at -", told)[1])
    assert table.time[max(1168 + rows, 1200)] <= end <= table.time[1199 + rows]


@pytest.mark.parametrize("drift", [-7, 7])
def test_a_spike_in_a_drifting_sensor_is_not_said_to_last(score, drift):
    table = frame(3000, 1)
    table.loc[300:, "heat"] += drift
    table.loc[1200, "heat"] = 200
    assert score(table).findings[0].message.startswith("heat read high at 2025-01-01 00:20, at 200 ")


@pytest.mark.parametrize("seed", [6, 7, 9])
def test_a_rounding_that_begins_partway_is_given_as_the_cause(score, precise, seed):
    table = steady(seed, 1200)
    table.loc[1000:, "pressure"] = table.pressure.round(2)
    assert [each["rounding"] for each in named(score(table, precise))] == [0.01]
