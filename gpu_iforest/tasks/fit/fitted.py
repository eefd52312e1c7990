"""What a fit did, for people and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_iforest.detectors import METHODS, Detector, Model
from gpu_iforest.pipeline.inputs import bad_cell_lines
from gpu_iforest.pipeline.readings import LEFT_OUT_BY
from gpu_iforest.pipeline.schema import column_facts, schema_of
from gpu_iforest.tables.names import listing
from gpu_iforest.wording import counted, percent


@dataclass(frozen=True)
class Fitted:
    """A model, and how many rows were read and sampled for it.

    `reason` is why "auto" chose its method. The sensors in `daily` clearly follow the clock.
    """

    model: Model
    rows: int
    sampled: int
    bad_cells: dict[str, int]
    labels: dict[str, int] | None = None
    steered: bool = False
    reason: str | None = None
    left_out: int = 0
    daily: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        calibrations = [detector.calibration for detector in self.model.detectors.values()]
        schema = schema_of(self.model)
        weights = [calibration.rows for calibration in calibrations]
        return {
            "method": next(iter(self.model.detectors.values())).settings.method,
            "method_reason": self.reason,
            "rows": self.rows,
            "left_out_rows": self.left_out,
            "sampled_rows": self.sampled,
            "threshold_rows": sum(weights),
            "threshold": None if self.model.by else calibrations[0].threshold,
            "flagged_share": float(np.average([each.flagged for each in calibrations], weights=weights)),
            "expected_share": float(np.average([each.expected for each in calibrations], weights=weights)),
            "columns": list(schema.sensors),
            **column_facts(schema),
            "groups": len(calibrations) if self.model.by else None,
            "bad_cells": self.bad_cells,
            "labels": self.labels,
            "steered": self.steered,
            "extension_levels": sorted({*map(chosen_level, self.model.detectors.values())} - {None}),
        }

    def lines(self) -> list[str]:
        facts, settings = self.to_dict(), next(iter(self.model.detectors.values())).settings
        forests = counted(len(self.model.detectors), f"{facts['method']} forest")
        each = f", one for each {self.model.by}," if self.model.by else ""
        aside, rows = self.labels["anomalies"] if self.labels else 0, self.rows - self.left_out
        part = f"an even sample of {self.sampled:,} of " if self.sampled + aside < rows else ""
        without = f", leaving out the {aside:,} labelled anomaly" if aside else ""
        what = "thresholds" if self.model.by else f"threshold, {facts['threshold']:.4f}"
        why = f" It is {facts['method']} because {self.reason}." if self.reason else ""
        return [
            f"Fitted {forests}{each} on {part}{counted(rows, 'row')}{without}.{why}",
            f"{counted(facts['threshold_rows'], 'row')} set the {what}: {percent(facts['flagged_share'])} "
            f"of them are flagged, and {percent(facts['expected_share'])} of healthy rows should be.",
            *self._context_lines(),
            *self._choice_lines(facts["extension_levels"]),
            *METHODS[settings.method].describe(settings),
            *bad_cell_lines(self.bad_cells),
        ]

    def _context_lines(self) -> Iterator[str]:
        if self.left_out:
            yield f"Not learnt: {counted(self.left_out, 'row')} left out by {LEFT_OUT_BY}."
        if contexts := [each.context for each in self.model.detectors.values() if each.context]:
            names = schema_of(self.model).features
            followers = sorted({place for each in contexts for place in each.followers.tolist()})
            judged = listing([names[at] for at in followers]) or "no sensor, as none follows it"
            yield f"Judged against the context: {judged}."
        if self.daily:
            yield (
                f"{listing(self.daily, 5)} follows the time of day: "
                "with --context time, a day without its usual peak alerts."
            )

    def _choice_lines(self, levels: list[int]) -> Iterator[str]:
        if levels:
            span = f"levels {levels[0]} to {levels[-1]}" if levels[1:] else f"level {levels[0]}"
            yield f"Chose extension {span}, from the columns' number and correlations."
        if self.labels and self.steered:
            anomalies, normal = self.labels["anomalies"], self.labels["normal"]
            yield f"Steered by {counted(anomalies, 'row')} labelled anomaly and {normal:,} labelled normal."


def chosen_level(detector: Detector) -> Any:
    """The extension level, where it was left to the data; otherwise None."""
    chosen = detector.settings.options.get("extension_level") == "auto"
    return detector.forest.extension_level if chosen else None
