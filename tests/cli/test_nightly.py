"""Sixty made days at a plant, run as docs/nightly.md says."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner

from gpu_iforest.cli import cli
from tests.cli.conftest import invoke

START, DAY = pd.Timestamp("2025-03-01"), pd.Timedelta("1D")
FIT = ("fit", "readings/", "-o", "model.npz", "--by", "pump", "--context", "ambient", "--context", "speed")
FIT += ("--where", "power > 0", "--settle", "30min", "--limit", "bearing > 90")
FIT += ("--skip-periods", "faults.csv", "--last", "365d")
SCORE = ("score", "model.npz", "readings/", "--state", "state.npz", "--skip-periods", "faults.csv")
SCORE += ("--fail-on-anomaly", "--incidents", "incidents.csv", "--json")
OUTAGE, REPLACED, REFIT = (40, 41, 42), 12, 30


def plant(seed=0):
    """A year and 60 days of two pumps, every ten minutes, from winter into spring at the end."""
    rng, pumps = np.random.default_rng(seed), []
    times = pd.date_range(START - 365 * DAY, START + 60 * DAY, freq="10min", inclusive="left")
    days = np.asarray((times - START) / DAY)

    def during(start, end):
        return (days >= start) & (days < end)

    def noise(size):
        return rng.normal(0, size, len(days))

    ambient = 11 + 12 * np.sin(2 * np.pi * (days - 45) / 365) - 4 * np.cos(2 * np.pi * days) + noise(0.3)
    for pump in "AB":
        speed = 80 + 12 * np.sin(2 * np.pi * days + rng.uniform(0, 6)) + noise(2)
        table = pd.DataFrame({"time": times, "pump": pump, "ambient": ambient, "speed": speed})
        table["flow"] = 1.5 * speed + noise(1)
        table["pressure"] = 6 * (speed / 100) ** 2 + noise(0.03)
        table["power"] = 40 * (speed / 100) ** 3 + noise(0.3)
        table["bearing"] = 20 + ambient + 0.3 * speed + noise(0.4)
        stopped = (days % 7 < 0.25) | (during(23, 25) & (pump == "A"))  # weekly, and for an overhaul
        table.loc[stopped, ["speed", "flow", "pressure", "power"]] = 0
        table.loc[np.roll(stopped, 2), "bearing"] -= 15  # still cold after the start
        if pump == "A":
            table.loc[during(-200, -197), "flow"] *= 0.7  # a fault in the history
            table.loc[during(5.75, 6.25), "bearing"] += 8  # through midnight
        else:
            table.loc[days >= REPLACED + 0.25, "pressure"] += 0.4
            table.loc[during(52.4, 52.7), "pressure"] -= (
                0.5  # seen only if the refit has learnt the new level
            )
        pumps.append(table[~during(OUTAGE[0], OUTAGE[-1] + 1)])
    return pd.concat(pumps).sort_values("time", kind="stable").round({name: 3 for name in table.columns[2:]})


def note(start, end, pump):
    with Path("faults.csv").open("a") as faults:
        faults.write(f"{START + start * DAY},{START + end * DAY},{pump}\n")


def test_sixty_nights_page_exactly_when_they_should(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("readings", "events"):
        Path(folder).mkdir()
    table, began = plant(), time.time()
    table[table.time < START].to_parquet("readings/history.parquet", index=False)
    Path("faults.csv").write_text("start,end,pump\n")
    note(-200, -197, "A")
    invoke(*FIT)
    note(23, 25, "A")  # the overhaul is planned
    pages, sizes = {}, []
    for day in range(60):
        monkeypatch.setattr(time, "time", lambda day=day: began + day * 86400)
        if len(rows := table[(table.time - START) // DAY == day]):
            rows.to_csv(f"readings/{rows.time.iloc[0]:%F}.csv", index=False)
        if day == REFIT:
            invoke(*FIT)
        outputs = ("--since", str(START), "-o", "scores/", "--events", f"events/{day:02}.csv")
        result = CliRunner().invoke(cli, [*SCORE, *outputs], catch_exceptions=False)
        summary = json.loads(result.stdout)
        assert summary["rows"] == len(rows)
        if result.exit_code:
            pages[day] = result.exit_code, " ".join(each["message"] for each in summary["new_findings"])
        sizes.append(Path("state.npz").stat().st_size)
        if day == 7:  # What the engineer does about the pages:
            note(5.75, 6.25, "A")
        if "context" in pages.get(day, (0, ""))[1]:
            invoke(*FIT)
        if day == REPLACED + 1:
            note(-365, REPLACED + 0.25, "B")

    due = {5: (3, "pump A: bearing has read high since 2025-03-06 18:00")}
    due |= {REPLACED: (3, "pump B: pressure has read high since 2025-03-13 06:00")}
    due |= {REFIT: (3, "the new model has learnt that as normal")}
    due |= {52: (3, "pump B: pressure read low from 2025-04-22 09:40 to 2025-04-22 16:40")}
    due |= dict.fromkeys(OUTAGE, (4, "pump A, B: there has been no row since 2025-04-09 23:50"))
    due |= dict.fromkeys((43, 51), (4, "pump B: the context was"))  # warmer than any day since the repair
    assert pages.keys() == due.keys(), "\n".join(map(str, pages.items()))
    assert all(pages[day][0] == code and words in pages[day][1] for day, (code, words) in due.items()), pages

    events = pd.concat([each for each in map(pd.read_csv, sorted(Path("events").iterdir())) if len(each)])
    long = events[events.alerts >= 30]
    assert long[["group", "start_time", "span_sensor_1"]].to_numpy().tolist() == [
        ["A", "2025-03-06 18:00:00", "bearing"],
        ["B", "2025-03-13 06:00:00", "pressure"],
        *(["B", f"2025-03-{day} 06:30:00", "pressure"] for day in (15, 22, 29)),  # after each weekly stop
        ["B", "2025-04-22 09:40:00", "pressure"],
    ]
    assert sum(len(pd.read_csv(path)) for path in Path("scores").glob("*.csv")) == (table.time >= START).sum()
    assert max(sizes[REFIT:]) < 1.2 * max(sizes[:REFIT])
