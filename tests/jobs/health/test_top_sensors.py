"""A finding names the sensor that leads most alerts, and a coarser rounding where that is why."""

import numpy as np
import pytest

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.health import top_sensors
from tests.jobs.plant import SETTINGS, frame, save


def steady(seed, rows=4000):
    """The pressure moves only in its third decimal."""
    table = frame(rows, seed)
    return table.assign(pressure=2.975 + (table.pressure - 10) * 4e-4)


@pytest.fixture(scope="module")
def precise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precise")
    fit_files([save(steady(0), folder / "healthy.parquet")], folder / "model.npz", SETTINGS)
    return folder / "model.npz"


def named(summary):
    return [finding for finding in summary.to_dict()["findings"] if "sensor" in finding]


def test_the_leading_sensor_is_named_once(score, any_batches):
    table = frame(3000, 1)
    table.loc[1000:1499, "heat"] += 8
    (finding,) = named(score(table))
    assert (finding["sensor"], finding["rounding"]) == ("heat", None)
    assert finding["lead_share"] > 0.9
    assert "heat leads" in finding["message"]


def test_no_sensor_is_named_where_none_leads_most(score):
    table = frame(3000, 1)
    for place, sensor in enumerate(["flow", "pressure", "heat"]):
        table.loc[place * 500 : place * 500 + 499, sensor] += 8
    summary = score(table)
    assert summary.findings and not named(summary)
    shares = top_sensors.LeadingSensors.of(summary.scorer, summary.total.sample).shares
    assert np.allclose(shares, 1 / 3, atol=0.05)


def test_a_group_is_explained_by_its_own_forest(score, fleet):
    table = frame(3000, 1, machines=[7, 8, 9])
    table.loc[table.machine == 9, "flow"] -= 100
    assert [finding["sensor"] for finding in named(score(table, fleet))] == ["flow"]


def test_small_inputs_are_led_together(model, tmp_path):
    tables = [frame(40, seed) for seed in range(30)]
    for table in tables:
        table.loc[[5, 25], "flow"] = 14.8
    paths = [save(table, tmp_path / "in" / f"{number}.csv") for number, table in enumerate(tables)]
    options = ScoreOptions(str(tmp_path / "out") + "/", resume=True)
    first, again = (named(score_files(model, paths, options)) for _ in range(2))
    assert first == again and [(each["file"], each["sensor"]) for each in first] == [("all inputs", "flow")]


@pytest.mark.parametrize("kind", ["float64", "float32"])
def test_a_coarser_rounding_is_given_as_the_cause(score, precise, kind, tmp_path):
    table = steady(1).drop(columns="time").round(2).astype(kind)
    summary = score(table, precise, report=str(tmp_path / "report.html"))
    (finding,) = named(summary)
    assert (finding["sensor"], finding["rounding"]) == ("pressure", 0.01)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "rounded to 0.01" in page and "rounded to 0.01" in " ".join(summary.lines())
    assert "equipment now runs differently" not in page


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
    assert top_sensors.LeadingSensors.of(found.scorer, found.total.sample).rounding(1) == 0.01


def test_only_a_finding_is_explained_and_from_few_rows(score, monkeypatch):
    explained, shares = [], BatchScorer.shares
    monkeypatch.setattr(BatchScorer, "shares", lambda *args: explained.append(len(args[2])) or shares(*args))
    table = frame(20_000, 1)
    assert score(table).total.alerts.any() and not explained
    score(table.assign(flow=table.flow + 20))
    assert explained == [top_sensors.SAMPLED_ALERTS]
