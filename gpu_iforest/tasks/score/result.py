"""What a scoring job gives back: its summary, for people and as JSON, and its tables as frames."""

from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.health.events import published
from gpu_iforest.health.pages import Finding
from gpu_iforest.health.tally import ROWS
from gpu_iforest.options import ScoreOptions
from gpu_iforest.pipeline.inputs import bad_cell_lines
from gpu_iforest.pipeline.readings import LEFT_OUT_BY
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.names import group_name, listing
from gpu_iforest.tables.options import column_facts, muted_places
from gpu_iforest.tables.writers import joined
from gpu_iforest.tasks.score.steps import ALERT, FILE, ROW
from gpu_iforest.wording import counted, percent

if TYPE_CHECKING:
    from gpu_iforest.tasks.score.run import Job

_OF_EVENTS = ("backend", "threshold", "explain", "min_run", "merge_gap", "limit", "remind")
_TIMES = ("start_time", "end_time", "peak_time")
SHOWN = 10  # of the findings that don't page
_GAPS = {
    "unseen_rows": "Not scored: {} of groups unseen in training: {}.",
    "left_out_rows": f"Not scored: {{}} left out by {LEFT_OUT_BY}.",
    "empty_rows": "Not scored: {} without any reading.",
    "unknown_context_rows": "Judged against wide limits: {} "
    "whose context is missing or beyond the reference's.",
    "rows_without_past": "Judged on their level alone: {} "
    "with no usable past (the first ones, or after a gap in time).",
}


class Summary:
    """`new_findings` are what pages. `findings` has those, and the incidents that were told before.

    `files` has a record of each input, whose status is "scored", "skipped" or "failed".
    """

    def __init__(self, job: "Job", seconds: float) -> None:
        watch, inputs, state = job.watch, job.inputs, job.state
        self._watch, self._inputs, self._state = watch, inputs, state
        self.fitted, self.seconds = job.fitted, seconds
        pages, findings = watch.incidents.pages, watch.wording.findings
        paged = {id(page.incident): page.incident for page in pages if page.new}
        told = {id(page.incident): page.incident for page in pages}
        told |= {id(each): each for each in watch.incidents.listed() if each.is_open}
        earlier = [each for key, each in told.items() if key not in paged]
        self.new_findings: list[Finding] = findings([*paged.values(), *watch.incidents.superseded()])
        if state:
            self.new_findings += [each for each in state.untold if each not in self.new_findings]
        self._open = findings(each for each in earlier if each.is_open)
        self._closed = findings(each for each in earlier if not each.is_open)
        self.findings = [*self.new_findings, *self._open, *self._closed]
        counts, outcomes = watch.tally.by_input | {"events": watch.events.counts}, {}
        for number, name in enumerate(inputs.names):
            status = {"status": "skipped" if number in job.skipped else "scored"}
            outcomes[name] = status | {figure: each.get(number, 0) for figure, each in counts.items()}
        outcomes |= {name: {"status": "failed", "error": error} for name, error in inputs.faults.items()}
        self.files: list[dict[str, Any]] = [
            {"input": name, "output": job.planned[name], **outcomes[name]}
            for name in (outcomes if state else inputs.given)
        ]
        self.open_events: list[Any] = published(watch.events.still_open()).to_pylist() if state else []
        """Those that a state keeps for the next run."""

    def with_status(self, status: str) -> list[dict[str, Any]]:
        return [file for file in self.files if file["status"] == status]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints.

        - Rows: `rows`, `scored_rows`, `unscored_rows`, `left_out_rows`, `unknown_context_rows`,
          `rows_without_past`, `unseen_rows`, and the first 100 `unseen_groups`.
        - Alerts: `alerts`, `events`, `flagged_share`, `expected_share` and `threshold`.
        - Incidents: `new_findings` and `findings`. Each has a `kind`, `file`, `message`, `group`, its
          `sensors`, the worst `sensor`, and its `rounding` if that is the cause.
        - Columns: `missing_share`, `bad_cells`, `steps`, `states`, `left_out` and `muted`.
        - The job: `backend`, `seconds`, `rows_per_second`, `files` and `passed_over`. `detect` adds `fit`.
        - With `--state`: `seen_rows` and `seen_files`, which were scored before, and `open_events`.
        """
        watch, scorer, tally = self._watch, self._watch.scorer, self._watch.tally
        rows, sensors = tally.by_input["rows"].total(), scorer.schema.sensors
        grouped, scored, alerts, left_out, young, unknown = (int(tally.total[name].sum()) for name in ROWS)
        expected, state = [each.calibration.expected for each in scorer.detectors], self._state
        muted = muted_places(watch.reading, scorer.schema).items()
        missing = tally.missing.sum(axis=0) / max(grouped - left_out, 1)
        new_rows = sum(file["rows"] for file in self.with_status("scored"))
        return {
            "rows": rows,
            "scored_rows": scored,
            "unscored_rows": rows - scored,
            "left_out_rows": left_out,
            "unknown_context_rows": unknown,
            "muted": [
                sensors[at] + (group and f"@{group}")
                for group, places in muted
                for at in places
                if at < len(sensors)
            ],
            "rows_without_past": young,
            "seen_rows": state.seen.rows_passed if state else 0,
            "seen_files": state.known_files if state else 0,
            "alerts": alerts,
            "events": sum(watch.events.counts.values()),
            "open_events": self.open_events,
            "flagged_share": alerts / scored if scored else None,
            "expected_share": float(np.average(expected, weights=tally.total["scored"] if scored else None)),
            "threshold": None if scorer.model.by else scorer.model.detector.threshold,
            "missing_share": dict(zip(sensors, missing.tolist(), strict=False)),
            **column_facts(scorer.schema),
            "bad_cells": dict(tally.bad_cells),
            "unseen_rows": rows - grouped,
            "unseen_groups": dict(tally.unseen),
            "backend": None if scorer.backend == "auto" else scorer.backend,
            "seconds": self.seconds,
            "rows_per_second": new_rows / max(self.seconds, 1e-9),
            "findings": [asdict(each) | {"sensors": list(each.sensors)} for each in self.findings],
            "new_findings": [asdict(each) | {"sensors": list(each.sensors)} for each in self.new_findings],
            "files": self.files,
            "passed_over": self._inputs.passed_over,
            **({"fit": self.fitted.to_dict()} if self.fitted else {}),
        }

    def pages(self) -> list[str]:
        """The lines that should wake someone."""
        return [f"Finding: {finding.message}." for finding in self.new_findings]

    def lines(self) -> list[str]:
        """All but the `pages`."""
        facts, lines = self.to_dict(), []
        for heading, findings in (("Still open", self._open), ("Raised by an earlier run", self._closed)):
            lines += [f"{heading}: {finding.message}." for finding in findings[:SHOWN]]
            lines += [f"--json lists {len(findings) - SHOWN:,} more."] * (len(findings) > SHOWN)
        lines.append(self._work_line(facts))
        if facts["scored_rows"]:
            events = counted(facts["events"] + len(self.open_events), "event")
            flagged, expected = percent(facts["flagged_share"]), percent(facts["expected_share"])
            alerts = counted(facts["alerts"], "alert")
            lines.append(f"{alerts} in {events}: {flagged} of rows flagged, {expected} expected.")
        return lines + self.gap_lines()

    def gap_lines(self) -> list[str]:
        """What was missing, and what could not be scored."""
        facts = self.to_dict()
        gaps = sorted((-share, name) for name, share in facts["missing_share"].items() if share)
        lines = [f"Missing: {listing([f'{name} {percent(-share)}' for share, name in gaps], 30) or 'none'}."]
        lines += bad_cell_lines(facts["bad_cells"])
        unseen = listing([name or "(blank)" for name in facts["unseen_groups"]])
        facts["empty_rows"] = facts["unscored_rows"] - facts["unseen_rows"] - facts["left_out_rows"]
        lines += [_GAPS[key].format(counted(facts[key], "row"), unseen) for key in _GAPS if facts[key]]
        old = [counted(facts[f"seen_{noun}s"], noun) for noun in ("file", "row") if facts[f"seen_{noun}s"]]
        empty = [file["input"] for file in self.files if file.get("rows") == 0]
        if old:
            lines.append(f"Left out, as they were scored before: {' and '.join(old)}.")
        elif empty and len(self.files) > 1:
            period = " in the period" * bool(self._inputs.options.since or self._inputs.options.until)
            lines.append(f"No row{period}: {listing(empty, 5)}.")
        if waiting := [name for name in self._inputs.given if name in self._inputs.unfinished]:
            lines.append(f"Not read, as it isn't finished: the last line of {listing(waiting, 5)}.")
        return lines

    def _work_line(self, facts: dict[str, Any]) -> str:
        earlier = sum(file["rows"] for file in self.with_status("skipped"))
        line = f"Scored {counted(max(facts['scored_rows'] - earlier, 0), 'row')}"
        if facts["backend"] and self.with_status("scored"):
            line += f" in {self.seconds:.2f} s on {facts['backend']} ({facts['rows_per_second']:,.0f} rows/s)"
        if earlier:
            line += f", and counted {earlier:,} that were scored earlier"
        if len(self.files) > 1 or self.with_status("skipped"):
            counts = ((len(self.with_status(status)), status) for status in ("scored", "skipped", "failed"))
            line += ". Files: " + ", ".join(f"{count:,} {status}" for count, status in counts if count)
        return f"{line}."


class Result:
    """Its tables are frames of the kind that went in; for files, pandas frames if pandas is installed.

    In a notebook it shows itself as the report.
    """

    summary: Summary
    """The counts: `to_dict()` gives what `score --json` prints."""

    def __init__(self, job: "Job", frames: list[Any], levels: list[str]) -> None:
        self._job, self._levels, self.summary = job, levels, job.summary
        # Under copy on write, a shallow copy shields the scored rows from later edits of a pandas frame.
        self._frames = [frame.copy(deep=False) if hasattr(frame, "iloc") else frame for frame in frames]

    @property
    def findings(self) -> list[Finding]:
        """What would page, each with its `message`."""
        return self.summary.new_findings

    @cached_property
    def rows(self) -> Any:
        """A row for each of the input's, in its order and with its index. One with no score is no alert."""
        job, options = self._job, self._job.options
        if not job.keeps_rows:
            raise InputError(f"the rows were written to {options.output}; leave out output to have them here")
        table = joined(list(job.kept))
        if table[ALERT].null_count:
            alerts = to_arrow(to_numpy(table[ALERT], np.bool_))
            table = table.set_column(table.column_names.index(ALERT), ALERT, alerts)
        hidden = [] if options.only_anomalies or options.top else [FILE, ROW]
        index = self._index(table, in_order=bool(hidden))
        hidden += [] if index is None else self._levels
        rows = self._frame(table.drop_columns([name for name in hidden if name in table.column_names]))
        if index is not None:
            rows.index = index
        return rows

    def _index(self, table: pa.Table, in_order: bool) -> Any:
        """The pandas index of some rows, or None if they don't all have one."""
        job, frames = self._job, self._frames
        indexed = not job.inputs.paths and all(hasattr(frame, "iloc") for frame in frames)
        if not indexed or job.watch.reading.pivot or ROW not in table.column_names:
            return None
        index = frames[0].index.append([each.index for each in frames[1:]]) if frames[1:] else frames[0].index
        if in_order and len(table) == len(index):
            return index
        owners = to_numpy(pc.index_in(table[FILE], texts(job.inputs.frames)), np.int64)
        return index[np.cumsum([-1, *map(len, frames)])[owners] + to_numpy(table[ROW], np.int64)]

    @cached_property
    def events(self) -> Any:
        """As `--events` writes them. Those that a state holds open are in `summary.open_events`."""
        table, source = pa.concat_tables(self._detailed.tables("events")), self._job.inputs.source
        if kind := source and source.clock and source.clock.stored:  # Timestamps come back as timestamps.
            with suppress(pa.ArrowInvalid):  # Another input had text.
                typed = [field.with_type(kind) if field.name in _TIMES else field for field in table.schema]
                table = table.cast(pa.schema(typed))
        return self._frame(table)

    @cached_property
    def incidents(self) -> Any:
        """As `--incidents` writes them, the open ones included."""
        return self._frame(*self._job.tables("incidents"))

    @cached_property
    def sensors(self) -> Any:
        """Each sensor's range beside its reference, as `--sensors` writes them."""
        return self._frame(*self._detailed.tables("sensors"))

    def plot(self, sensor: str, group: object = None, ax: Any = None) -> Any:
        """A Matplotlib figure of a sensor's readings, what was expected, and the alerts.

        In a fleet, each machine has a panel unless `group` names one. `ax` is an Axes of your own to draw on.
        Times are in UTC if the input has zones.
        """
        extras.require_report()
        from gpu_iforest.report.page import sensor_plot

        return sensor_plot(self._job, str(sensor), None if group is None else group_name(str(group)), ax)

    def to_html(self) -> str:
        """The page that `--report` writes."""
        extras.require_report()
        from gpu_iforest.report.page import report_page

        return report_page(self._detailed, self.summary)

    def _repr_html_(self) -> str | None:
        try:  # In a frame of its own, the page's styles don't reach the notebook.
            page, style = escape(self.to_html()), "width:100%;height:48em;border:0"
        except (ImportError, InputError):
            return None
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'

    def __repr__(self) -> str:
        return "\n".join([*self.summary.pages(), *self.summary.lines()])

    @cached_property
    def _detailed(self) -> "Job":
        """Explaining events is slower than scoring, so it waits to be asked for, and reads the rows again."""
        job = self._job
        if job.detailed or job.options.report:
            return job
        if job.options.state:
            raise InputError("with a state and an output, give events, sensors or report a file when scoring")
        options = ScoreOptions(only_anomalies=True, **{name: vars(job.options)[name] for name in _OF_EVENTS})
        return replace(job, options=options, keeps_rows=True, detailed=True, cluster=None).run()

    def _frame(self, *tables: pa.Table) -> Any:
        from gpu_iforest.pipeline.frames import like

        return like(self._frames[0] if self._frames else None, pa.concat_tables(tables))
