"""Holes in time and rows that are left out: what they must not raise, and what they must not hide."""

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import TemporalIsolationForest
from gpu_iforest.errors import InputError
from gpu_iforest.jobs import ScoreOptions, score_files
from gpu_iforest.tables import ReadOptions, open_source
from gpu_iforest.tables.timing import gaps
from tests.pipeline.test_context import BOTH, fit, folder, score  # noqa: F401
from tests.pipeline.test_left_out import pump
from tests.plant import SENSORS, frame


def metered(seed, rows):
    table = frame(rows, seed)
    return table.assign(energy=table.flow.cumsum())


def messages(summary):
    return [finding["message"] for finding in summary["findings"]]


@BOTH
def test_a_meter_has_no_step_across_a_hole_in_time(method):
    fit(metered(0, 4000).drop(range(900, 1000)), "--method", method)
    rows = metered(1, 900).drop([*range(300, 320), 321, 322, *range(600, 640)])
    rows.loc[640:642, "energy"] = np.nan
    whole, summary = score(rows)
    assert not messages(summary)
    assert score(rows[::-1])[0].anomaly_score.tolist()[::-1] == whole.anomaly_score.tolist()
    nights = [
        score(part, "--state", "state.npz")[0] for part in (rows.loc[:299], rows.loc[300:641], rows.loc[642:])
    ]
    assert pd.concat(nights).anomaly_score.tolist() == whole.anomaly_score.tolist()
    rows.loc[700:, "energy"] += 200  # The hole in the reference has not taught it that meters leap.
    assert "energy read high" in messages(score(rows)[1])[0]


@BOTH
def test_a_meter_has_no_step_across_rows_that_an_earlier_run_left_out(method):
    fit(pump(0), "--method", method, "--where", "power > 0", "--settle", "10min")
    rows, flags = pump(1, 1500), ("--state", "state.npz", "--where", "power > 0", "--settle", "10min")
    assert not [messages(score(part, *flags)[1]) for part in (rows[:1010], rows[1010:])][-1]


def test_a_newest_first_reference_keeps_each_step_on_its_row():
    fit(metered(0, 2000)[::-1], "--method", "robust")
    assert not messages(score(metered(1, 500))[1])


def test_an_uneven_clock_has_few_holes_and_a_long_one_is_still_found():
    steps = np.random.default_rng(0).exponential(1e6, 20_000).astype(np.int64)
    steps[5000] = 600e6
    holes = np.flatnonzero(gaps(steps, None))
    assert 5000 in holes
    assert len(holes) < 60


def test_a_model_from_python_starts_afresh_after_a_hole():
    TemporalIsolationForest(random_state=0).fit(frame(3000)[SENSORS]).save("model.npz")
    rows = frame(900, 1).drop(range(300, 500))
    whole, later = score(rows)[0], score(rows.loc[500:])[0]
    assert whole.anomaly_score[300:].tolist() == later.anomaly_score.tolist()


def test_results_are_no_sensors_but_a_plants_own_severity_is():
    fit(frame(3000))
    score(frame(500, 1), "--keep-features", "--severity", "--explain", 2)
    frame(500).rename(columns={"heat": "severity"}).to_parquet("own.parquet")
    for name, last in (("out.parquet", "heat"), ("own.parquet", "severity")):
        with open_source(name) as source:
            assert source.schema.sensors == ("flow", "pressure", last)


@pytest.mark.parametrize("kept", ["1 > 2", "second < 5", "second > 55"])
@pytest.mark.parametrize("end", ["2025-01-02", "2025-01-01 00:01"])
def test_a_machine_is_not_missed_while_it_is_skipped(kept, end):
    fit(frame(2000, machines=["A", "B"]), "--by", "machine", "--method", "robust")
    rows = frame(3600, 1, ["A", "B"])
    rows = rows[(rows.machine == "A") | pd.eval(kept, resolvers=[{"second": rows.index // 60}])]
    pd.DataFrame({"start": ["2025-01-01"], "end": [end], "machine": ["B"]}).to_csv("skip.csv", index=False)
    missed = [each for each in messages(score(rows, "--skip-periods", "skip.csv")[1]) if "no row" in each]
    assert bool(missed) == (end != "2025-01-02")


def test_a_finding_says_when_its_times_are_in_utc():
    fit(frame(2000), "--method", "robust")
    rows = frame(900, 1).drop(range(300, 600))
    assert messages(score(rows)[1])[0].endswith("to 2025-01-01 00:10")
    zoned = rows.assign(time=rows.time.dt.tz_localize("Etc/GMT+2"))
    assert messages(score(zoned)[1])[0].endswith("to 2025-01-01 02:10 UTC")


def test_a_short_run_does_not_miss_a_machine_that_the_state_has_just_heard():
    fit(frame(2000, machines=["A", "B"]), "--by", "machine", "--method", "robust")
    rows = frame(600, 1, ["A", "B"])
    own = rows[300:][lambda later: later.machine == "A"]
    found = [messages(score(part, "--state", "state.npz")[1]) for part in (rows[:300], own[:3], own[3:])]
    assert found == [[], [], ["machine B: there has been no row since 2025-01-01 00:04:59"]]


def test_a_stuck_sensor_is_said_to_be_frozen():
    fit(frame(3000))
    rows = frame(900, 1)
    rows.loc[300:, "flow"] = 11.5
    assert "flow has been frozen at 11.5 since 2025-01-01 00:05:01" in messages(score(rows)[1])


@BOTH
def test_a_sensor_muted_in_one_machine_is_still_watched_in_the_others(method):
    fit(frame(4000, machines=["A", "B"]), "--by", "machine", "--method", method)
    rows = frame(900, 1, ["A", "B"])
    rows.loc[rows.machine == "B", "flow"] = 9999
    summary = score(rows, "--mute", "Flow@B")[1]
    assert (messages(summary), summary["muted"]) == ([], ["flow@B"])
    rows.loc[rows.index[rows.machine == "A"][200], "flow"] = 9999
    assert "machine A: flow read high" in messages(score(rows, "--mute", "flow@B")[1])[0]
    with pytest.raises(InputError, match="--mute names machine 'b', but the model has only"):
        score_files("model.npz", ["rows.parquet"], ScoreOptions("x.csv"), ReadOptions(mute=("flow@b",)))


def test_a_coarser_export_is_no_fault_of_a_meter():
    fit(metered(0, 3000))
    assert score(metered(1, 900)[::3])[0].is_anomaly.mean() < 0.02


@pytest.mark.parametrize("power", [0.0, np.nan])
def test_a_dead_sensor_does_not_silence_the_job_through_where(power):
    fit(pump(0), "--where", "power > 0")
    assert not messages(score(pump(1, 250).assign(power=power))[1])  # The reference stops for 200 rows.
    (found,) = messages(score(pump(1, 350).assign(power=power))[1])
    assert found.startswith("every row has been left out by --where")
