"""What the user asks of a scoring job."""

from dataclasses import dataclass

import numpy as np

from gpu_iforest.detectors.settings import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.tables import STANDARD_STREAM, parse_interval


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is the flag of the same name."""

    output: str = STANDARD_STREAM
    backend: str = "auto"
    threshold: float | None = None
    keep_features: bool = False
    only_anomalies: bool = False
    top: int | None = None
    explain: int | None = None
    events: str | None = None
    report: str | None = None
    min_run: int = 1
    merge_gap: str = "10"
    resume: bool = False
    severity: bool = False
    sensors: str | None = None
    state: str | None = None

    def __post_init__(self) -> None:
        require_count("--min-run", self.min_run)
        if self.top is not None:
            require_count("--top", self.top)
        if self.explain is not None:
            require_count("--explain", self.explain)
        if self.output == self.events == STANDARD_STREAM:
            raise InputError("results and events can't share standard output; give -o or --events a file")
        if self.state in ("", STANDARD_STREAM):
            raise InputError("--state names the file to keep between runs, such as state.npz")
        if self.sensors == STANDARD_STREAM:
            raise InputError("--sensors names the file to write, such as sensors.csv")
        self.gap()

    def gap(self) -> int | np.timedelta64:
        """`merge_gap` as a number of rows, or as an interval if it has a unit."""
        text = self.merge_gap.strip()
        if text.isdecimal():
            return int(text)
        if not text[-1:].isalpha():
            raise InputError(
                f"--merge-gap takes whole rows, or a time with a unit such as 5min, not {text!r}"
            )
        return parse_interval(text, "--merge-gap")
