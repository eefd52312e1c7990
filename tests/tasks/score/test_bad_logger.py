"""A logger that does everything wrong loses no row, no score and no gross fault.

BAD_LOGGER_SEEDS and BAD_LOGGER_NIGHTS make the run longer.
"""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_iforest import Monitor
from gpu_iforest.pipeline.inputs import Progress
from tests.plant import SENSORS, frame

SEEDS, NIGHTS = int(os.getenv("BAD_LOGGER_SEEDS", "5")), int(os.getenv("BAD_LOGGER_NIGHTS", "20"))
ROWS, START = 96, pd.Timestamp("2025-03-01")
APART = pd.Timedelta("7h")  # One sensor's spikes within six hours are one fault, with one page.
HEADER = "time,pump,serial," + ",".join(SENSORS) + "\n"
HABITS = ["daily", "late", "doubled", "overlapping", "interleaved", "growing", "torn", "dated", "backwards"]


def day(number, rng):
    """Each row has a serial number, which is text and so no sensor."""
    rows = frame(2 * ROWS, int(rng.integers(1 << 30)))
    times = pd.date_range(START + pd.Timedelta(days=number), periods=ROWS, freq="15min").repeat(2)
    serials = [f"n{number}r{row}" for row in range(2 * ROWS)]
    return rows.assign(time=times, pump=["A", "B"] * ROWS, serial=serials)[HEADER.strip().split(",")]


class Logger:
    def __init__(self, rng):
        self.rng, self.due, self.serials, self.faults = rng, {}, [], Counter()
        self._unwritten, self._yesterday, self._spiked = "", "", {}
        self.write("log.csv", "")

    def write(self, name, text):
        (path := Path("readings", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + text)

    def append(self, text, kept_back=0):
        text = self._unwritten + text
        with Path("readings/log.csv").open("a") as log:
            log.write(text[: len(text) - kept_back])
        self._unwritten = text[len(text) - kept_back :]

    def night(self, number):
        rng, rows = self.rng, day(number, self.rng)
        if rng.random() < 0.6:
            at, sensor = int(rng.integers(2, len(rows) - 2)), rng.choice(SENSORS)
            key = rows.pump[at], sensor
            if rows.time[at] - self._spiked.get(key, START - APART) > APART:
                rows.loc[at, sensor], self._spiked[key] = 1000.0 + number, rows.time[at]
                self.faults[*key, 1000.0 + number] += 1
        if rng.random() < 0.3:
            rows.loc[rng.choice(len(rows), 2), "time"] += pd.Timedelta(days=rng.choice([-20_000, 900, 3000]))
        if number % 6 == 2:  # A reboot, after which the clock starts at the same time as last time.
            rows.loc[100:103, "time"] = pd.Timestamp("2000-01-01")
        self.serials += rows.serial.tolist()
        lines = rows.to_csv(header=False, index=False, date_format="%F %T").splitlines(keepends=True)
        text, habit = "".join(lines), rng.choice(HABITS)
        self.append(text * (habit in ("growing", "torn")), int(rng.integers(2, 30)) * (habit == "torn"))
        later = self.due.setdefault(number + int(rng.integers(1, 6)), {})
        match habit:
            case "daily" | "doubled":
                self.write(f"{number}.csv", text)
                later |= {f"{number} copy.csv": text} if habit == "doubled" else {}
            case "late":
                later[f"{number}.csv"] = text
            case "overlapping":
                self.write(f"{number}.csv", self._yesterday + text)
            case "interleaved":
                self.write(f"{number}a.csv", "".join(lines[::3]))
                later[f"{number}b.csv"] = "".join(line for at, line in enumerate(lines) if at % 3)
            case "dated":
                self.write(f"{number}/data.csv", text)
            case "backwards":
                self.write(f"{number}.csv", "".join(lines[::-1]))
        if rng.random() < 0.3:
            Path(f"readings/empty{number}.csv").write_text(HEADER * (rng.random() < 0.5))
        self._yesterday = text
        self.deliver(number)

    def deliver(self, number):
        for name, text in self.due.pop(number, {}).items():
            self.write(name, text)


class Killed(BaseException):
    pass


class Pager(Progress):
    """Like the command, it has told of a page only once the run has ended."""

    def when_told(self, action):
        self.acknowledge = action


def killing(monkeypatch, steps):
    """Stop at the n-th step that syncs or renames a file, and at every one after, as a kill would."""
    left = [steps]

    def dying(act):
        def step(*arguments, **flags):
            left[0] -= act is not os.unlink
            if left[0] < 0:
                raise Killed
            return act(*arguments, **flags)

        return step

    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, dying(getattr(os, name)))


@pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")
@pytest.mark.parametrize("seed", sorted({*range(SEEDS), 29}))  # 29 tears a line where it looks whole
def test_each_row_is_scored_once_and_kept_and_each_gross_fault_pages(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(seed)
    logger, pages = Logger(rng), []

    def fit():
        history = pd.concat([day(number, rng) for number in range(-12, 0)])
        Monitor(by="pump", trees=8, method=rng.choice(["auto", "robust"])).fit(history).save("model.npz")

    def run():
        monitor = Monitor.load("model.npz", progress=(pager := Pager()))
        result = monitor.score("readings", state="state.npz", output="scores/", incidents="incidents.csv")
        assert not result.summary.with_status("failed")
        pages.extend(result.findings)
        pager.acknowledge()

    fit()
    for number in range(NIGHTS):
        logger.night(number)
        if rng.random() < 0.1:
            fit()
        with monkeypatch.context() as patch, suppress(Killed):
            if rng.random() < 0.35:
                killing(patch, int(rng.integers(12)))
            run()
        if number % 4 == 3:  # by hand, before the logger has written more
            run()
    for number in sorted(logger.due):
        logger.deliver(number)
    logger.append("")
    run()

    scores = pd.concat(map(pd.read_csv, Path("scores").rglob("[!.]*.csv")))
    assert Counter(scores.serial[scores.anomaly_score.notna()]) == Counter(logger.serials)
    told = "\n".join(page.message for page in pages)
    missed = [fault for fault in logger.faults if f"at {fault[2]:.0f} where" not in told]
    assert logger.faults and not missed, (missed, told)
