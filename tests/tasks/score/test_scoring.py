import numpy as np
import pandas as pd
import pytest

from gpu_iforest import InputError, RobustIsolationForest
from gpu_iforest.detectors import Model
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.plant import SENSORS, SETTINGS, frame, load, save


def spiked(rows, spikes, **how):
    table = frame(rows, 1, **how)
    table.loc[spikes, "flow"] += 20 * 2.0 ** np.arange(len(spikes))
    return table


def test_every_row_is_written_in_order_and_an_empty_one_has_no_score(score, model, tmp_path, any_batches):
    table = frame(1000, 1)
    table.loc[5, SENSORS] = table.loc[6:14, "heat"] = np.nan
    facts = score(table).to_dict()
    result, detector = load(tmp_path / "out.parquet"), Model.load(model).detector
    assert list(result) == ["time", "anomaly_score", "is_anomaly"] and result.time.equals(table.time)
    np.testing.assert_array_equal(result.anomaly_score, detector.evaluate(table[SENSORS].to_numpy()))
    assert result.is_anomaly.isna().tolist() == [row == 5 for row in range(1000)]
    assert (facts["scored_rows"], facts["alerts"]) == (999, (result.anomaly_score > detector.threshold).sum())
    assert facts["missing_share"] == {"flow": 0.001, "pressure": 0.001, "heat": 0.01}


def test_only_anomalies_says_where_each_came_from(score, tmp_path, any_batches):
    table = spiked(1000, [3, 700])
    score(table, only_anomalies=True, keep_features=True, threshold=0.9)
    result = load(tmp_path / "out.parquet")
    assert result.source_row.tolist() == [4, 701] and result.flow.tolist() == table.flow[[3, 700]].tolist()
    assert set(result.source_file) == {str(tmp_path / "in.parquet")}


@pytest.mark.parametrize("top", [1, 40, 5000])
def test_top_ranks_across_inputs(model, tmp_path, top, any_batches):
    paths = [save(frame(900, seed)[SENSORS], tmp_path / f"{seed}.parquet") for seed in (1, 2)]
    score_files(model, paths, ScoreOptions(f"{tmp_path}/all.csv"))
    score_files(model, paths, ScoreOptions(f"{tmp_path}/top.csv", top=top))
    best = load(tmp_path / "all.csv").anomaly_score.sort_values(ascending=False, kind="stable")[:top]
    result = load(tmp_path / "top.csv")
    assert result.anomaly_score.tolist() == best.tolist()
    assert (result.source_row - 1 + 900 * (result.source_file == paths[1])).tolist() == best.index.tolist()


@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({}, [(109, 131, 131, 4), (143, 143, 143, 1), (1000, 1000, 1000, 1)]),
        ({"min_run": 2}, [(109, 131, 131, 4)]),
        ({"merge_gap": "0", "min_run": 2}, [(120, 121, 121, 2)]),
        ({"merge_gap": "1min"}, [(109, 143, 143, 5), (1000, 1000, 1000, 1)]),
    ],
)
def test_nearby_alerts_merge_into_events(score, tmp_path, options, spans, any_batches):
    table = spiked(1000, [108, 119, 120, 130, 142, 999])
    summary = score(table, threshold=0.9, events=str(tmp_path / "events.csv"), **options)
    events = load(tmp_path / "events.csv")
    assert list(events[["start_row", "end_row", "peak_row", "alerts"]].itertuples(False, None)) == spans
    assert summary.to_dict()["events"] == len(spans)
    for mark in ("start", "end", "peak"):
        assert (
            pd.to_datetime(events[f"{mark}_time"]).tolist() == table.time[events[f"{mark}_row"] - 1].tolist()
        )


def test_no_alert_gives_files_with_only_their_names(score, tmp_path):
    score(frame(100, 1), threshold=1.0, only_anomalies=True, events=str(tmp_path / "events.csv"))
    assert load(tmp_path / "out.parquet").shape == (0, 5) and load(tmp_path / "events.csv").shape == (0, 41)


def test_a_fleet_scores_each_row_with_its_own_forest(score, fleet, tmp_path, any_batches):
    table = frame(5000, 1, machines=[7.0, 8.0, 9.0, 10.0, np.nan])
    facts = score(table, fleet).to_dict()
    scores = load(tmp_path / "out.parquet").anomaly_score
    for name, detector in Model.load(fleet).detectors.items():
        own = table.machine == int(name)
        assert np.array_equal(scores[own], detector.evaluate(table[own][SENSORS].to_numpy()))
    assert scores.isna().equals(~(table.machine < 10)) and facts["unseen_rows"] == scores.isna().sum()
    assert facts["unseen_groups"] == {"10": (table.machine == 10).sum(), "": table.machine.isna().sum()}


def test_a_fleets_events_count_gaps_in_the_groups_own_rows(score, fleet, tmp_path, any_batches):
    table = frame(6000, 1, machines=[7, 8, 9])
    rows = table.index[table.machine == 8][900:1100]
    table.loc[rows, "heat"] += 30
    summary = score(table, fleet, merge_gap="0", min_run=3, events=str(tmp_path / "events.csv"))
    events = load(tmp_path / "events.csv")[["group", "start_row", "end_row", "alerts"]]
    assert events.to_numpy().tolist() == [[8, rows[0] + 1, rows[-1] + 1, 200]]
    assert all(finding.message.startswith("machine 8: ") for finding in summary.findings) and summary.findings


@pytest.mark.parametrize("named", [True, False])
def test_a_model_fitted_in_python_scores_files(score, tmp_path, named):
    table = frame(500)
    rows = table[SENSORS] if named else table[SENSORS].to_numpy()
    forest = RobustIsolationForest(n_estimators=10, random_state=0).fit(rows)
    forest.save(tmp_path / "python.npz")
    score(table, tmp_path / "python.npz")
    assert np.array_equal(load(tmp_path / "out.parquet").anomaly_score, forest.anomaly_score(rows))
    path = save(table.assign(extra=table.flow[::-1].to_numpy()), tmp_path / "wider.csv")
    for reading in (ReadOptions(exclude=("extra",)), ReadOptions(columns=("flow,pressure,heat",))):
        score_files(tmp_path / "python.npz", [path], ScoreOptions(f"{tmp_path}/out.csv"), reading)
        assert np.array_equal(load(tmp_path / "out.csv").anomaly_score, forest.anomaly_score(rows))


@pytest.mark.parametrize("reading", [{"exclude": ("Flow",)}, {"columns": ("flow",)}, {"by": "time"}])
def test_options_that_contradict_the_model_are_refused(model, tmp_path, reading):
    with pytest.raises(InputError, match="to fit"):
        score_files(model, [save(frame(9), tmp_path / "a.csv")], ScoreOptions(), ReadOptions(**reading))


def test_an_event_starts_before_it_ends_in_a_newest_first_file(score, tmp_path, any_batches):
    score(spiked(1000, [400, 401, 402])[::-1], events=str(tmp_path / "events.csv"), min_run=3)
    (event,) = load(tmp_path / "events.csv").itertuples()
    assert (event.start_time[11:19], event.end_time[11:19]) == ("00:06:40", "00:06:42")
    assert (event.start_row, event.end_row) == (598, 600)


def test_true_and_false_are_the_same_groups_in_text_and_in_parquet(score, tmp_path):
    table = frame(600, machines=[True, False])
    fit_files([save(table, tmp_path / "in.csv")], tmp_path / "modes.npz", SETTINGS, ReadOptions(by="machine"))
    assert score(table, using=tmp_path / "modes.npz").to_dict()["scored_rows"] == 600
