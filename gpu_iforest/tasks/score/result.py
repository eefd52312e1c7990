"""What `Monitor.score` gives back."""

from dataclasses import replace
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.health.pages import Finding
from gpu_iforest.options import ScoreOptions
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.writers import joined
from gpu_iforest.tasks.score.run import Job
from gpu_iforest.tasks.score.steps import ALERT, FILE, ROW
from gpu_iforest.tasks.score.summary import Summary

_OF_EVENTS = ("backend", "threshold", "explain", "min_run", "merge_gap", "limit", "remind")


class Result:
    """Its tables are frames of the kind that went in; for files, pandas frames if pandas is installed.

    In a notebook it shows itself as the report.
    """

    summary: Summary
    """The counts: `to_dict()` gives what `score --json` prints."""

    def __init__(self, job: Job, frames: list[Any], levels: list[str]) -> None:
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
        return self._frame(*self._detailed.tables("events"))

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

        return sensor_plot(self._job, str(sensor), None if group is None else str(group), ax)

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
    def _detailed(self) -> Job:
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
