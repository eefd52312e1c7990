import base64
import json
import re
import sys
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest

from gpu_iforest.detectors import Model
from gpu_iforest.health import timeline
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.report import charts
from gpu_iforest.report import page as reporting
from gpu_iforest.review.readings import Reading
from gpu_iforest.review.shares import explain
from gpu_iforest.tables import reader
from tests.cli.conftest import invoke
from tests.plant import SENSORS, frame, load, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporting, "DRAWN", 2)  # drawing is the slow part
    return tmp_path


@pytest.fixture
def score(folder):
    """Fit to `healthy` and score `table`, which are left in m.npz and in.parquet."""

    def score(table, *words, healthy=None, fitting=(), method="robust", **how):
        healthy = save(frame(3000) if healthy is None else healthy, folder / "healthy.parquet")
        invoke("fit", healthy, "-o", "m.npz", "--trees", 20, "--method", method, *fitting)
        return invoke("score", "m.npz", save(table, folder / "in.parquet"), "-o", "out.csv", *words, **how)

    return score


@pytest.fixture
def page(folder):
    return lambda: (folder / "r.html").read_text("utf-8")


def faulty(rows=3000, **how):
    table = frame(rows, 1, **how)
    table.loc[1000:1039, "heat"] += 12
    table.loc[2000, "flow"] -= 60
    return table


def text_of(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_explain_names_the_sensors_of_alerts_alone(score):
    score(faulty(), "--explain", 9)
    out = load("out.csv")
    assert list(out.columns[-2:]) == ["top_sensor_3", "top_share_3"]
    assert out.top_sensor_1.notna().equals(out.is_anomaly)
    assert set(out.top_sensor_1[1000:1040]) == {"heat"} and out.top_sensor_1[2000] == "flow"
    shares = explain(Model.load("m.npz").detector, faulty()[SENSORS].to_numpy()[out.is_anomaly])
    np.testing.assert_allclose(out.top_share_1[out.is_anomaly], shares.max(axis=1), atol=1e-4)
    score(faulty(), "--explain", 1, "--top", 100)
    assert load("out.csv").top_sensor_1.notna().all() and load("out.csv").top_sensor_1[0] == "flow"


def test_an_event_has_its_peaks_sensors_in_any_batches_and_group(score, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CELLS", 60)
    fleet = {"healthy": frame(3000, machines=["a", "b"]), "fitting": ["--by", "machine"]}
    score(faulty(machines=["a", "b"]), "--events", "events.csv", "--explain", 3, **fleet)
    events, columns = load("events.csv"), ["top_sensor_1", "top_share_1", "top_sensor_2"]
    assert events[columns].equals(load("out.csv").loc[events.peak_row - 1, columns].reset_index(drop=True))
    assert list(events[events.alerts > 9].top_sensor_1) == ["heat", "heat"]


def test_the_explain_command_shows_a_row(score):
    table = faulty()
    table.loc[2000, "heat"], table.loc[5, SENSORS] = np.nan, np.nan
    score(table)
    command = ("explain", "m.npz", "in.parquet", "--row")
    printed = invoke(*command, 2001).stdout
    assert "an alert" in printed and "Top sensors: flow" in printed and "Shortest path" in printed
    assert re.search(r"flow .* to .* low", printed) and re.search("heat .* missing", printed)
    facts = json.loads(invoke(*command, 2001, "--json").stdout, parse_constant=pytest.fail)
    assert facts["anomaly_score"] == pytest.approx(load("out.csv").anomaly_score[2000], abs=1e-12)
    assert facts["sensors"][0]["value"] == table.flow[2000]
    assert "has 3,000 rows" in invoke(*command, 3001, code=1).stderr
    assert "every reading is missing" in invoke(*command, 6, code=1).stderr


def test_the_page_ranks_events_and_stands_alone(score, page):
    score(faulty(), "--report", "r.html")
    text = text_of(page())
    assert (
        text.index("Incidents")
        < text.index("flow read low")
        < text.index("heat read high")
        < text.index("Events")
    )
    assert "no diagnosis" in text and "2025-01-01 00:16:40" in text
    assert "://" not in page() and "<script" not in page()
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page())
    assert len(images) == page().count("src=") == 3
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)


def test_names_and_cells_stay_text(score, page):
    names, machines = {"flow": r"<b>$\x$ & {{7*7}}"}, ["<i>", "&amp;"]
    healthy, table = (make(3000, machines=machines).rename(columns=names) for make in (frame, faulty))
    score(table, "--report", "r.html", healthy=healthy, fitting=["--by", "machine"])
    assert all(name in text_of(page()) for name in [names["flow"], *machines])
    assert "<b>$" not in page() and "<i>" not in page()


@pytest.mark.parametrize(("rows", "said"), [(0, "no row to score"), (1, "No alerts"), (50, "No alerts")])
def test_a_page_without_alerts_says_so(score, page, rows, said):
    score(frame(rows, 1), "--report", "r.html", "--threshold", 0.99)
    assert said in text_of(page()) and "<section" not in page()


def test_several_inputs_share_a_page_that_owns_up_to_those_it_lacks(score, page, folder):
    score(faulty())
    for name, table in (("a.csv", frame(500, 2)), ("b.csv", faulty()), ("c.csv", frame(9)[["flow"]])):
        save(table, folder / "in" / name)
    command = ("score", "m.npz", "in", "-o", "out/", "--resume", "--report", "r.html")
    invoke(*command, code=1)
    assert re.search(r"Not scored: in.c\.csv", text_of(page())) and "flow read low" in text_of(page())
    invoke(*command, code=1)
    assert "2 inputs scored earlier" in text_of(page())


def test_standard_input_and_detect_give_pages(score, page):
    score(faulty())
    for command in (("score", "m.npz"), ("detect", "--trees", 20)):
        invoke(*command, "-", "-o", "out.csv", "--report", "r.html", input=faulty().to_csv(index=False))
        assert "flow" in text_of(page()).split("Top sensors")[1][:70] and ("same rows" in page()) == (
            command[0] == "detect"
        )


def test_a_page_that_cannot_be_made_is_refused_before_any_work(score, folder, monkeypatch):
    for name, cause in [
        ("in.parquet", "would replace"),
        ("no/r.html", "no folder"),
        ("r.csv", "report.html"),
    ]:
        assert cause in score(frame(9), "--report", name, code=1).stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[report]"' in score(frame(9), "--report", "r.html", code=1).stderr
    assert not (folder / "out.csv").exists()


@pytest.mark.parametrize(
    ("value", "low", "high", "shown", "usual"),
    [
        (1.7e9 + 50.123, 1.7e9 - 2, 1.7e9 + 2, "1700000050.12", "1699999998 to 1700000002"),
        (5.0001, 5, 5, "5.0001", "5"),
        (np.inf, -1.23456e-9, 2e-9, "inf", "-1.235e-09 to 2e-09"),
    ],
)
def test_readings_show_the_digits_that_matter(value, low, high, shown, usual):
    reading = Reading("flow", value, 1.0, low, high)
    assert (reading.shown, reading.usual, reading.verdict) == (shown, usual, "high")


def test_whole_seconds_are_shown_without_a_fraction(score, page):
    score(faulty(), "--report", "r.html")
    assert "from 2025-01-01 00:16:40 to 2025-01-01 00:17:19," in text_of(page())


def test_the_charts_of_a_temporal_forest_have_its_real_scores_and_the_page_a_table_of_sensors(
    score, page, monkeypatch
):
    drawn, table = [], faulty()
    monkeypatch.setattr(charts, "card", lambda axis, points, *_: drawn.append(points) or "x")
    score(table, "--report", "r.html", method="temporal")
    scores = load("out.csv").anomaly_score.set_axis(table.time.to_numpy("M8[us]").view(np.int64))
    assert len(drawn) == 2
    for points in drawn:
        assert np.nanmax(points["high"][:, -2]) == pytest.approx(
            scores.loc[points["time"][0] : points["time"][-1]].max()
        )
    assert re.search(r"heat [\d.]+ to [\d.]+ [\d.]+ to 2[\d.]+ 1\.\d+% 0% ", text_of(page()))


def test_rows_without_a_clock_and_readings_too_large_to_draw_make_a_page(score, page):
    table = frame(1000, 1).drop(columns="time")
    table.loc[200:, "heat"] += 30
    table.loc[300:302, "flow"] = np.inf, np.nan, -1e308
    score(table, "--report", "r.html")
    assert "heat has read high since row 201" in text_of(page())


def test_a_timeline_is_bounded_and_hides_no_peak():
    scores = np.random.default_rng(0).uniform(0.3, 0.6, 1_000_000)
    spikes = np.arange(7, len(scores), 9973)
    scores[::5], scores[spikes] = np.nan, np.linspace(0.7, 0.9, len(spikes))
    points = np.empty(0, timeline.point_type(1))
    for rows in np.array_split(np.arange(len(scores)), 111):
        points = timeline.thinned(np.concatenate([points, timeline.binned(rows, scores[None, rows])]))
    assert np.array_equal(points["high"][points["high"] > 0.65], scores[spikes])
    assert points["low"].min() == np.nanmin(scores) and len(points) <= timeline.POINTS


def test_no_line_crosses_an_outage():
    times = np.r_[0:50, 500:550] * 10**6
    _, heights = charts.TimeAxis(Clock.ELAPSED, 1, 60 * 10**6).line(times, np.ones(100))
    assert np.flatnonzero(np.isnan(heights)).tolist() == [50]
