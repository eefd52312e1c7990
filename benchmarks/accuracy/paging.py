"""Fit once, score night by night with a state, and count the nights on which someone is woken.

    python -m benchmarks paging DATA [--write]

A fault is paged if a night that it overlaps is. A night is quiet if no fault overlaps it or has only just
ended. The margin is the share of faults paged less the share of quiet nights paged, so always paging earns 0.
Each plant counts once in a mean. With --write, the tables replace those in docs/figures.md.
"""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy.series import RECOVERY_ROWS, fault_spans, mahalanobis, stored_cases
from benchmarks.common import Case, accuracy_parser, markdown, show
from gpu_iforest import Monitor

ROWS_A_NIGHT = {"water": 1440, "smd": 1440, "asd": 288, "services": 288, "batadal": 24, "tep": 160}
IN_A_ROW = 5  # rows past a baseline's limit, which page
FIGURES = ("Faults paged", "Quiet nights paged", "Of those, for blindness alone", "Margin")
ANOMALY, BLIND = 2, 1

Pager = Callable[[Case, int], np.ndarray]  # for each night of so many rows: ANOMALY, BLIND or 0


def product(case: Case, night: int) -> np.ndarray:
    frame = pd.DataFrame(np.r_[case.train, case.test]).add_prefix("s")
    frame.index = pd.date_range("2024-01-01", periods=len(frame), freq=pd.Timedelta(days=1) / night)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        monitor, paged = Monitor().fit(frame[: len(case.train)]), []
        for start in range(len(case.train), len(frame), night):
            rows = frame[start : start + night]
            result = monitor.score(rows, state=f"{folder}/state.npz", output=f"{folder}/scores.parquet")
            paged.append(
                max((BLIND if each.kind == "blind" else ANOMALY for each in result.findings), default=0)
            )
    return np.array(paged)


def nights_over(over: np.ndarray, night: int) -> np.ndarray:
    lasting = pd.Series(over).rolling(IN_A_ROW).min().to_numpy() > 0
    return ANOMALY * np.logical_or.reduceat(lasting, np.arange(0, len(over), night))


def fixed_limits(case: Case, night: int) -> np.ndarray:
    """A sensor lies outside its reference's range."""
    outside = (case.test < case.train.min(axis=0)) | (case.test > case.train.max(axis=0))
    return nights_over(outside.any(axis=1), night)


def rolling_median(case: Case, night: int) -> np.ndarray:
    """A sensor lies five standard deviations from the median of its last 240 rows."""
    rows = pd.DataFrame(np.r_[case.train, case.test])
    change = (rows - rows.rolling(240, min_periods=60).median().shift()).to_numpy()
    before, after = np.split(change, [len(case.train)])
    return nights_over((np.abs(after) > 5 * np.nanstd(before, axis=0) + 1e-9).any(axis=1), night)


PAGERS: dict[str, Pager] = {
    "Fixed limits": fixed_limits,
    "Mahalanobis distance": lambda case, night: nights_over(mahalanobis(case)[1], night),
    "Rolling median": rolling_median,
    "The default": product,
}


def measure(pager: Pager, every: list[tuple[str, Case]]) -> dict[str, np.ndarray]:
    """Each plant's FIGURES."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(5))
    for plant, case in every:
        paged, faults = pager(case, night := ROWS_A_NIGHT[plant]), fault_spans(case.labels)
        quiet = np.ones(len(paged), bool)
        for start, end in faults:
            quiet[start // night : (end + RECOVERY_ROWS) // night + 1] = False
        found = sum(paged[start // night : (end - 1) // night + 1].any() for start, end in faults)
        counts[plant] += found, len(faults), sum(paged[quiet] > 0), sum(paged[quiet] == BLIND), quiet.sum()
    return {
        plant: 100 * np.array([found / faults, false / quiet, blind / quiet, found / faults - false / quiet])
        for plant, (found, faults, false, blind, quiet) in counts.items()
    }


def cells(figures: np.ndarray) -> Iterator[str]:
    return map(str.format, ("{:.0f}%", "{:.1f}%", "{:.1f}%", "{:.0f}"), figures)


def main() -> None:
    parser = accuracy_parser(__doc__)
    options = parser.parse_args()
    data: Path = options.data
    if not (every := [*stored_cases(data / "series"), *stored_cases(data / "nights")]):
        parser.error(f"{data} has no series/ or nights/; see docs/figures.md")
    found = {title: measure(pager, every) for title, pager in PAGERS.items()}
    ours = found["The default"]
    rows = [[title, *cells(np.mean(list(each.values()), axis=0))] for title, each in found.items()]
    rows += [[f"The default on {plant}", *cells(figures)] for plant, figures in ours.items()]
    show("paging", markdown([f"Mean of {len(ours)} plants", *FIGURES], rows), options.write)
