"""The table of sensors, and the finding for one that has moved for good."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.jobs.health.moved import MovedFinding
from gpu_iforest.tables import ReadOptions
from tests.jobs.health.test_events import fitted, pump
from tests.jobs.plant import SETTINGS


def findings(folder, *tables, **options):
    paths = [folder / f"in{number}.parquet" for number in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        table.to_parquet(path)
    return score_files(
        folder / "model.npz", paths, ScoreOptions(str(folder / "out.parquet"), **options)
    ).findings


def shifted(first, last=None, sensor="heat", by=15, rows=6000, **how):
    table = pump(rows, **how)
    table.loc[first:last, sensor] += by
    return table


@pytest.mark.parametrize("method", ["robust", "temporal"])
def test_a_sensor_that_has_moved_for_good_is_one_finding_that_says_what_to_do(tmp_path, method):
    fitted(tmp_path, method)
    for table in (shifted(4000), shifted(4000)[::-1]):
        (finding,) = findings(tmp_path, table)
        assert (finding.kind, finding.sensor) == ("anomaly", "heat")
        assert finding.offset == pytest.approx(15, abs=1)
        assert "heat has moved for good" in finding.message and "about 15 more" in finding.message
        assert "fit again" in finding.message and "--mute" in finding.message
    table = shifted(0)
    assert len(findings(tmp_path, table[:3000], table[3000:])) == 1


def test_a_fault_that_has_ended_or_only_begun_or_is_noise_has_not_moved(tmp_path):
    fitted(tmp_path)
    noise = np.random.default_rng(0).normal(0, 20, 5000)
    for table in (shifted(1000, 5500), shifted(1000, 5500)[::-1], shifted(5500), shifted(1000, by=noise)):
        found = findings(tmp_path, table)
        assert found and not any(isinstance(finding, MovedFinding) for finding in found)


def test_a_moved_sensor_hides_no_other_fault(tmp_path):
    fitted(tmp_path, machines=["a", "b"])
    table = pump(6000, machines=["a", "b"])
    table.loc[table.machine == "a", "heat"] -= 15
    table.loc[100, "hum"] = 99
    table.loc[table.index[1001:1801:2], "flow"] += 40
    moved, *others = (finding.message for finding in findings(tmp_path, table))
    assert moved.startswith("heat has moved for good in machine a") and "15 less" in moved
    assert "a reading of flow, hum in machine a, b is far" in others[0]
    assert all("in machine b" in message for message in others[1:]) and len(others) == 3


def test_the_table_has_each_sensor_and_group_beside_its_reference(tmp_path, any_batches):
    fitted(tmp_path, machines=["a", "b"])
    table, reference = pump(4000, machines=["a", "b"]), pd.read_parquet(tmp_path / "healthy.parquet")
    table.loc[table.index[1:1200:2], "heat"] += 15
    table.loc[table.index[2001:2400:2], "hum"] += 2
    table.loc[table.index[:400:2], "flow"] = np.nan
    for _ in range(2):  # The second run replaces the first one's table.
        findings(tmp_path, table[:2000], table[2000:], sensors=str(tmp_path / "sensors.csv"))
    sensors = pd.read_csv(tmp_path / "sensors.csv").set_index(["group", "sensor"])
    assert len(sensors) == 8 and (sensors.rows == 2000).all()
    for (group, sensor), row in sensors.iterrows():
        then, now = (each.loc[each.machine == group, sensor].dropna() for each in (reference, table))
        ranges = [then.min(), then.max(), now.min(), now.max()]
        assert [row.reference_low, row.reference_high, row.low, row.high] == pytest.approx(ranges)
        assert row.outside_share == pytest.approx(1 - now.between(*ranges[:2]).mean(), abs=1e-6)
        assert row.missing_share == pytest.approx(1 - len(now) / 2000)
    assert sensors.alert_share["b"][["heat", "hum"]].tolist() == pytest.approx([0.75, 0.25], abs=0.01)


def test_with_a_context_the_table_and_the_report_are_in_the_sensors_own_units(tmp_path):
    pump(4000, 0).to_parquet(tmp_path / "healthy.parquet")
    fit_files(
        [tmp_path / "healthy.parquet"], tmp_path / "model.npz", SETTINGS, ReadOptions(context=("flow",))
    )
    table = shifted(2000, sensor="power", by=-6, rows=4000)
    outputs = {"sensors": str(tmp_path / "sensors.csv"), "report": str(tmp_path / "report.html")}
    (finding,) = findings(tmp_path, table, **outputs)
    assert finding.sensor == "power" and finding.offset == pytest.approx(-6, abs=0.5)
    power = pd.read_csv(outputs["sensors"]).set_index("sensor").loc["power"]
    assert [power.low, power.high] == pytest.approx([table.power.min(), table.power.max()])
    assert power.outside_share == pytest.approx(1 - table.power.between(*power[1:3]).mean(), abs=1e-6)
    assert 12 < power.reference_low < 14 and "1. power low" in (tmp_path / "report.html").read_text()


def test_rows_left_out_and_muted_sensors_count_for_nothing(tmp_path):
    fitted(tmp_path)
    table = shifted(0).assign(running=np.arange(6000) // 100 % 2 == 0).astype({"running": int})
    table.to_parquet(tmp_path / "in.parquet")
    options = ScoreOptions(str(tmp_path / "out.csv"), sensors=str(tmp_path / "sensors.csv"))
    reading = ReadOptions(where=("running > 0",), mute=("hum",))
    (finding,) = score_files(tmp_path / "model.npz", [tmp_path / "in.parquet"], options, reading).findings
    assert "heat has moved for good: for the last 3,000 rows" in finding.message
    sensors = pd.read_csv(options.sensors).set_index("sensor")
    assert sensors.loc["heat", ["rows", "outside_share", "missing_share"]].tolist() == [3000, 1, 0]
    assert sensors.loc["hum", ["low", "outside_share", "missing_share"]].isna().all()
