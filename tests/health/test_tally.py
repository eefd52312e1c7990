"""The table of sensors."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.health.test_events import fitted, pump
from tests.plant import SETTINGS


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
    assert finding.sensor == "power" and "power has read low" in finding.message
    power = pd.read_csv(outputs["sensors"]).set_index("sensor").loc["power"]
    assert [power.low, power.high] == pytest.approx([table.power.min(), table.power.max()])
    assert power.outside_share == pytest.approx(1 - table.power.between(*power[1:3]).mean(), abs=1e-6)
    assert 12 < power.reference_low < 14 and "power has read low" in (tmp_path / "report.html").read_text()


def test_rows_left_out_and_muted_sensors_count_for_nothing(tmp_path):
    fitted(tmp_path)
    table = shifted(0).assign(running=np.arange(6000) // 100 % 2 == 0).astype({"running": int})
    table.to_parquet(tmp_path / "in.parquet")
    options = ScoreOptions(str(tmp_path / "out.csv"), sensors=str(tmp_path / "sensors.csv"))
    reading = ReadOptions(where=("running > 0",), mute=("hum",))
    (finding,) = score_files(tmp_path / "model.npz", [tmp_path / "in.parquet"], options, reading).findings
    assert finding.sensors == ("heat",)
    sensors = pd.read_csv(options.sensors).set_index("sensor")
    assert sensors.loc["heat", ["rows", "outside_share", "missing_share"]].tolist() == [3000, 1, 0]
    assert sensors.loc["hum", ["low", "outside_share", "missing_share"]].isna().all()
