"""What a scoring job did, for people and as JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.fit.run import Fitted
from gpu_iforest.jobs.health.counts import Counts
from gpu_iforest.jobs.health.findings import ANOMALY, Finding, FindingRules, with_leading_sensor
from gpu_iforest.jobs.health.holes import FROM, TO, length_of
from gpu_iforest.jobs.health.moved import moved_sensors, unexplained
from gpu_iforest.jobs.inputs import Inputs, bad_cell_lines
from gpu_iforest.jobs.left_out import LEFT_OUT_BY
from gpu_iforest.jobs.schema import column_facts
from gpu_iforest.tables.names import listing
from gpu_iforest.tables.source import muted_places
from gpu_iforest.wording import counted, percent

SHOWN_FINDINGS = 10


class Summary:
    """`files` has a record of each input, whose status is "scored", "skipped" or "failed"."""

    def __init__(self, scorer: BatchScorer, inputs: Inputs, fitted: Fitted | None = None) -> None:
        self.scorer, self.fitted, self.passed_over = scorer, fitted, inputs.passed_over
        self.rules = FindingRules(scorer.model, len(inputs.paths))
        self.total = Counts.empty(len(scorer.detectors), scorer.model.features)
        self.files: list[dict[str, Any]] = []
        self.findings: list[Finding] = []
        self.new_findings: list[Finding] = []
        """The findings in this run's own rows, and not in inputs that it skipped."""
        self.open_events: list[dict[str, Any]] = []
        """Those that a state keeps for the next run."""
        self.seconds = 0.0
        # Where --since or --until picks the rows of several inputs, some may well have none.
        self.in_period = bool(inputs.options.since or inputs.options.until) and len(inputs.paths) > 1
        self._fresh = Counts.empty(len(scorer.detectors), scorer.model.features)  # of this run's own inputs
        sensors = scorer.schema.sensors
        self._muted = [
            sensors[at] + (group and f"@{group}")
            for group, places in muted_places(inputs.options, scorer.schema).items()
            for at in places
            if at < len(sensors)
        ]
        self._longest_hole = 0.0
        self._moved: set[tuple[str, str, str]] = set()
        self._earlier = 0  # scored rows of skipped inputs

    def add(self, path: str, output: str, status: str, counts: Counts) -> None:
        self.total.merge(counts)
        if status == "skipped":
            self._earlier += int(counts.scored.sum())
        else:
            self._fresh.merge(counts)
        holes = counts.spans[self.rules.rhythm.holes(counts.unplanned)]
        self._longest_hole = np.max(holes[:, TO] - holes[:, FROM], initial=self._longest_hole)
        if counts.rows or not (self.in_period or counts.is_old):
            self.note(self._findings(counts, path, status), new=status != "skipped")
        figures = {"rows": counts.rows, "alerts": int(counts.alerts.sum()), "events": counts.events}
        self.files.append({"input": path, "output": output, "status": status, **figures})

    def _findings(self, counts: Counts, path: str, status: str) -> list[Finding]:
        """A sensor that has moved is one finding for all inputs, in place of those that it causes."""
        moved = moved_sensors(counts, self.scorer, path)
        left = unexplained(counts, moved, self.scorer)
        first = [each for each in moved if (status, each.group, each.sensor) not in self._moved]
        self._moved |= {(status, each.group, each.sensor) for each in moved}
        return [*first, *with_leading_sensor(self.rules.findings(left, path), left, self.scorer)]

    def fail(self, path: str, output: str, error: str) -> None:
        self.files.append({"input": path, "output": output, "status": "failed", "error": error})

    def finish(self, seconds: float) -> None:
        """Small inputs can have too many alerts between them, though each alone could be chance."""
        self.seconds = seconds
        if self.in_period and not (self.total.rows or self.total.is_old):
            self.note(self.rules.findings(self.total, "all inputs"))
        if len(self.files) > 1 and not any(finding.kind == ANOMALY for finding in self.new_findings):
            self.note(self.too_many(self._fresh))
        if self._earlier and not self.has(ANOMALY):
            self.note(self.too_many(self.total), new=False)
        if not self.with_status("failed"):  # A bad input may hold the rows that are lacking.
            where = self.files[0]["input"] if len(self.files) == 1 else "all inputs"
            self.note(list(self.rules.of_fleet(self.total, where)), new=bool(self.with_status("scored")))

    def too_many(self, counts: Counts, where: str = "all inputs") -> list[Finding]:
        found = [Finding(ANOMALY, where, text) for text in self.rules.too_many(counts)]
        return with_leading_sensor(found, counts, self.scorer)

    def note(self, findings: list[Finding], new: bool = True) -> None:
        self.findings += findings
        self.new_findings += findings if new else []

    def has(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self.findings)

    def with_status(self, status: str) -> list[dict[str, Any]]:
        return [file for file in self.files if file["status"] == status]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints.

        - Rows: `rows`, `scored_rows`, `unscored_rows`, `left_out_rows`, `unknown_context_rows`,
          `rows_without_past`, `unseen_rows`, and the first 100 `unseen_groups`.
        - Alerts: `alerts`, `events`, `flagged_share`, `expected_share`, `threshold`, `findings`, and
          `new_findings`, which leaves out those of inputs that `--resume` skipped. A finding about a
          leading sensor has `sensor`, `lead_share` and `rounding`.
        - Columns: `missing_share`, `bad_cells`, `steps`, `states`, `left_out` and `muted`.
        - The job: `backend`, `seconds`, `rows_per_second`, `files` and `passed_over`. `detect` adds `fit`.
        - With `--state`: `seen_rows` and `seen_files`, which were left out as old, and `open_events`.
        """
        total, model = self.total, self.scorer.model
        scored, alerts, grouped = (
            int(counts.sum()) for counts in (total.scored, total.alerts, total.grouped)
        )
        missing = (total.missing.sum(axis=0) / max(total.watched.sum(), 1)).tolist()
        fresh = sum(file["rows"] for file in self.with_status("scored"))
        return {
            "rows": total.rows,
            "scored_rows": scored,
            "unscored_rows": total.rows - scored,
            "left_out_rows": int(total.left_out.sum()),
            "unknown_context_rows": total.unknown_context,
            "muted": self._muted,
            "rows_without_past": total.without_past,
            "seen_rows": total.seen,
            "seen_files": total.seen_files,
            "alerts": alerts,
            "events": total.events,
            "open_events": self.open_events,
            "flagged_share": alerts / scored if scored else None,
            "expected_share": float(
                np.average(self.rules.expected, weights=total.scored if scored else None)
            ),
            "threshold": None if model.by else model.detector.threshold,
            "missing_share": dict(zip(self.scorer.schema.sensors, missing, strict=False)),
            **column_facts(self.scorer.schema),
            "bad_cells": dict(total.bad_cells),
            "unseen_rows": total.rows - grouped,
            "unseen_groups": dict(total.unseen),
            "backend": None if self.scorer.backend == "auto" else self.scorer.backend,
            "seconds": self.seconds,
            "rows_per_second": fresh / max(self.seconds, 1e-9),
            "findings": [asdict(finding) for finding in self.findings],
            "new_findings": [asdict(finding) for finding in self.new_findings],
            "files": self.files,
            "passed_over": self.passed_over,
            **({"fit": self.fitted.to_dict()} if self.fitted else {}),
        }

    def lines(self) -> list[str]:
        facts = self.to_dict()
        lines = [self._work_line(facts)]
        if facts["scored_rows"]:
            lines.append(
                f"{counted(facts['alerts'], 'alert')} in {counted(facts['events'], 'event')}: "
                f"{percent(facts['flagged_share'])} of rows flagged, "
                f"{percent(facts['expected_share'])} expected."
            )
        lines += self.gap_lines()
        for finding in self.findings[:SHOWN_FINDINGS]:
            lines.append(f"Finding: {f'{finding.file}: ' * (len(self.files) > 1)}{finding.message}.")
        if more := self.findings[SHOWN_FINDINGS:]:
            lines.append(f"--json lists {counted(len(more), 'more finding')}.")
        return lines

    def gap_lines(self) -> list[str]:
        """What was missing, and what could not be scored."""
        facts, lines = self.to_dict(), []
        gaps = sorted((-share, name) for name, share in facts["missing_share"].items() if share)
        missing = [f"{name} {percent(-share)}" for share, name in gaps]
        if self._longest_hole:
            missing.insert(0, f"all rows for {length_of(self._longest_hole)}")
        lines.append(f"Missing: {listing(missing, 30) or 'none'}.")
        lines += bad_cell_lines(facts["bad_cells"])
        if unseen := facts["unseen_rows"]:
            names = listing([name or "(blank)" for name in facts["unseen_groups"]])
            lines.append(f"Not scored: {counted(unseen, 'row')} of groups unseen in training: {names}.")
        if left_out := facts["left_out_rows"]:
            lines.append(f"Not scored: {counted(left_out, 'row')} left out by {LEFT_OUT_BY}.")
        if unknown := facts["unknown_context_rows"]:
            lines.append(
                f"Judged against wide limits: {counted(unknown, 'row')} whose context is missing or beyond "
                "the reference's. If that lasts, fit again with such rows."
            )
        if empty := facts["unscored_rows"] - unseen - left_out:
            lines.append(f"Not scored: {counted(empty, 'row')} without any reading.")
        if young := facts["rows_without_past"]:
            lines.append(
                f"Judged on their level alone: {counted(young, 'row')} with no usable past "
                "(the first of a file, or after a gap in time)."
            )
        old = [counted(facts[f"seen_{noun}s"], noun) for noun in ("file", "row") if facts[f"seen_{noun}s"]]
        if old:
            lines.append(f"Left out, as the state is already past them: {' and '.join(old)}.")
        if self.open_events:
            lines.append(f"Still open: {listing([*map(self._open_event, self.open_events)], 5)}.")
        if (
            self.in_period
            and not old
            and (outside := [file["input"] for file in self.files if file.get("rows") == 0])
        ):
            lines.append(f"No row in the period: {listing(outside, 5)}.")
        return lines

    def _open_event(self, event: dict[str, Any]) -> str:
        words = {
            "group": f"in {self.scorer.model.by}",
            "start_time": "since",
            "span_sensor_1": "led by",
        }
        known = (f" {word} {event[column]}" for column, word in words.items() if event.get(column))
        return f"an event of {counted(event['alerts'], 'alert')}{''.join(known)}"

    def _work_line(self, facts: dict[str, Any]) -> str:
        line = f"Scored {counted(facts['scored_rows'] - self._earlier, 'row')}"
        if facts["backend"] and self.with_status("scored"):
            line += f" in {self.seconds:.2f} s on {facts['backend']} ({facts['rows_per_second']:,.0f} rows/s)"
        if self._earlier:
            line += f", and counted {self._earlier:,} that were scored earlier"
        if len(self.files) > 1 or self.with_status("skipped"):
            counts = ((len(self.with_status(status)), status) for status in ("scored", "skipped", "failed"))
            line += ". Files: " + ", ".join(f"{count:,} {status}" for count, status in counts if count)
        if old := len(self.findings) - len(self.new_findings):
            line += f". Raised by an earlier run: {counted(old, 'finding')}"
        return f"{line}."
