"""Nightly runs that share a state, for the tests of what it remembers."""

from pathlib import Path

import pandas as pd

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from tests.plant import SETTINGS, load, save


class Nights:
    """Scores one table after another, each into outputs of its own."""

    def __init__(self, folder, model, **options):
        self.folder, self.model, self.options, self.count = folder, model, options, 0
        folder.mkdir(exist_ok=True)
        self.state = folder / "state.npz"

    def __call__(self, *tables, reading=None, **options):
        self.count += 1
        paths = [
            each if isinstance(each, str | Path) else save(each, self.folder / f"in{self.count}-{at}.csv")
            for at, each in enumerate(tables)
        ]
        names = {name: str(self.folder / f"{name}{self.count:03}.csv") for name in ("output", "events")}
        options = ScoreOptions(**names | {"state": str(self.state)} | self.options | options)
        return score_files(self.model, paths, options, reading)

    def written(self, name):
        tables = [load(path) for path in sorted(self.folder.glob(f"{name}*.csv"))]
        table = pd.concat([each for each in tables if len(each)], ignore_index=True)
        if name == "events":  # Files and rows are each night's own.
            table = table.drop(columns=["file", "start_row", "end_row", "peak_row"])
            table = table.sort_values("start_time", ignore_index=True)
        return table


def messages(summary):
    return [finding.message for finding in summary.new_findings]


def silent(summary):
    return sorted(finding.group for finding in summary.new_findings if "no row" in finding.message)


def fitted(path, table, settings=SETTINGS, **reading):
    fit_files([save(table, path.with_suffix(".csv"))], path, settings, ReadOptions(**reading))
    return path


def assert_alike(nights, whole):
    for name in ("output", "events"):
        pd.testing.assert_frame_equal(nights.written(name), whole.written(name), check_dtype=False)
