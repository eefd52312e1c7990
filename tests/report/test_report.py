import base64
import json
import pickle
import re
import sys
from html import unescape
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from gpu_iforest.detectors import Model
from gpu_iforest.jobs.score import report as reporting
from gpu_iforest.report import timeline
from gpu_iforest.review.readings import Reading
from gpu_iforest.review.shares import explain
from gpu_iforest.tables import reader
from tests.cli.conftest import invoke
from tests.jobs.plant import SENSORS, frame, load, save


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


def test_the_page_of_a_temporal_forest_has_its_real_scores_and_the_sensors_table(score, page, monkeypatch):
    drawn, table = [], faulty()
    table.loc[2500:2700, "pressure"] = 10  # stuck, which the level alone finds ordinary
    monkeypatch.setattr(reporting, "DRAWN", 3)
    monkeypatch.setattr(
        "gpu_iforest.report.charts.event_chart", lambda excerpt, *_: drawn.append(excerpt) or "x"
    )
    score(table, "--report", "r.html", method="temporal")
    text, scores = text_of(page()), load("out.csv").anomaly_score
    assert len(drawn) >= 3 and "at its worst, expected" in text
    for excerpt in drawn:
        assert np.nanmax(excerpt.high[:, -1]) == pytest.approx(scores[excerpt.first - 1 : excerpt.last].max())
    assert re.search(r"Alerts led heat [\d.]+ to [\d.]+ [\d.]+ to 2[\d.]+ 1\.\d+% 0% ", text)


def test_the_page_ranks_events_and_stands_alone(score, page):
    score(faulty(), "--report", "r.html")
    text = text_of(page())
    assert text.index("1. flow low") < text.index("2. heat high")
    assert "no diagnosis" in text and "no longer fits" not in text and "2025-01-01 00:16:40" in text
    assert "://" not in page() and "<script" not in page()
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page())
    assert len(images) == page().count("src=") >= 4
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)


def test_names_and_cells_stay_text(score, page):
    names, machines = {"flow": r"<b>$\x$ & {{7*7}}"}, ["<i>", "&amp;"]
    healthy, table = (make(3000, machines=machines).rename(columns=names) for make in (frame, faulty))
    score(table, "--report", "r.html", healthy=healthy, fitting=["--by", "machine"])
    assert all(name in text_of(page()) for name in [names["flow"], *machines])
    assert "<b>$" not in page() and "<i>" not in page()


def test_the_page_says_when_the_reference_no_longer_fits(score, page):
    table = frame(1000, 1).drop(columns="time")
    table.loc[200:, "heat"] += 30
    table.loc[300:302, "flow"] = np.inf, np.nan, -1e308
    score(table, "--report", "r.html")
    assert "reference probably no longer fits" in text_of(page()) and "row 201" in text_of(page())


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
    assert re.search(r"Not scored: in.c\.csv.* 1\. flow low[a-z; ]* in.b\.csv", text_of(page()))
    invoke(*command, code=1)
    assert "2 inputs scored earlier" in text_of(page())


def test_standard_input_and_detect_give_pages(score, page):
    score(faulty())
    for command in (("score", "m.npz"), ("detect", "--trees", 20)):
        invoke(*command, "-", "-o", "out.csv", "--report", "r.html", input=faulty().to_csv(index=False))
        assert "1. flow low" in text_of(page()) and ("same rows" in page()) == (command[0] == "detect")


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


def test_a_timeline_is_bounded_and_hides_no_peak(monkeypatch):
    monkeypatch.setattr(timeline, "dates", lambda batch, places: timeline.NO_TIME)
    scores = np.random.default_rng(0).uniform(0.3, 0.6, 1_000_000)
    spikes = np.arange(7, len(scores), 9973)
    scores[::5], scores[spikes] = np.nan, np.linspace(0.7, 0.9, len(spikes))
    whole = timeline.Timeline()
    for file in np.array_split(scores, 3):
        part = timeline.Timeline()
        for batch in np.array_split(file, 37):
            part.add(SimpleNamespace(rows=np.arange(len(batch))), batch, batch > 0.65)
        whole.extend(part)
    alerts = whole.points[whole.points["alert"]]
    assert np.array_equal(alerts["place"], spikes) and np.array_equal(alerts["score"], scores[spikes])
    assert whole.points["low"].min() == np.nanmin(scores) and whole.counts.sum() == np.isfinite(scores).sum()
    assert len(pickle.dumps(whole)) < 100_000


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
    assert "2025-01-01 00:16:40 to 2025-01-01 00:17:19 " in text_of(page())
