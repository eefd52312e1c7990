"""What `Monitor.score` gives back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.health.events import published
from gpu_iforest.health.pages import Finding
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.spool import Spool
from gpu_iforest.tables import texts, to_arrow, to_numpy
from gpu_iforest.tables.writers import joined
from gpu_iforest.tasks.score.results import ALERT, FILE, ROW
from gpu_iforest.tasks.score.run import Run
from gpu_iforest.tasks.score.summary import Summary


class KeptRows:
    """Stands in for an output. Rows of files wait on disk, and those of frames in memory."""

    def __init__(self, inputs: Inputs) -> None:
        self._kind: Any = Spool if inputs.paths else list
        self.tables: Any = self._kind()

    @contextmanager
    def opened(self, place: str) -> Iterator["KeptRows"]:
        self.tables = self._kind()
        yield self

    def write(self, table: pa.Table) -> None:
        self.tables.append(table)


class Result:
    """Its tables are frames of the kind that went in; for files, pandas frames if pandas is installed.

    In a notebook it shows itself as the report.
    """

    summary: Summary
    """The counts: `to_dict()` gives what `score --json` prints."""

    def __init__(self, run: Run, kept: KeptRows | None, frames: list[tuple[Any, list[str]]]) -> None:
        self._run, self._kept, self.summary = run, kept, run.summary
        # Under copy on write, a shallow copy shields the scored rows from later edits of a pandas frame.
        self._frames = [
            (frame.copy(deep=False) if hasattr(frame, "iloc") else frame, levels) for frame, levels in frames
        ]

    @property
    def findings(self) -> list[Finding]:
        """What would page, each with its `message`."""
        return self.summary.new_findings

    @cached_property
    def rows(self) -> Any:
        """A row for each of the input's, in its order and with its index. One with no score is no alert."""
        if self._kept is None:
            raise InputError(
                f"the rows were written to {self._run.options.output}; leave out output to have them here"
            )
        table = joined(list(self._kept.tables))
        table = table.set_column(
            table.column_names.index(ALERT), ALERT, to_arrow(to_numpy(table[ALERT], np.bool_))
        )
        options, frames = self._run.options, self._frames
        hidden = (
            []
            if options.only_anomalies or options.top
            else [name for name in (FILE, ROW) if name in table.column_names]
        )
        indexed = frames and all(hasattr(frame, "iloc") for frame, _ in frames) and not self._run.inputs.paths
        if not indexed or self._run.watch.reading.pivot or ROW not in table.column_names:
            return self._frame(table.drop_columns(hidden))
        index, places = (
            frames[0][0].index.append([frame.index for frame, _ in frames[1:]]),
            to_numpy(table[ROW], np.int64) - 1,
        )
        if frames[1:]:
            owners = to_numpy(pc.index_in(table[FILE], texts(self._run.inputs.frames)), np.int64)
            places += np.cumsum([0, *(len(frame) for frame, _ in frames)])[owners]
        rows = self._frame(
            table.drop_columns([name for name in (*hidden, *frames[0][1]) if name in table.column_names])
        )
        rows.index = index if len(places) == len(index) and hidden else index[places]
        return rows

    @cached_property
    def events(self) -> Any:
        """As `--events` writes them. Those that a state holds open are in `summary.open_events`."""
        return self._frame(pa.concat_tables(map(published, self._detailed.watch.events.tables())))

    @cached_property
    def incidents(self) -> Any:
        """As `--incidents` writes them, the open ones included."""
        watch = self._run.watch
        return self._frame(watch.wording.table(watch.incidents.listed()))

    @cached_property
    def sensors(self) -> Any:
        """Each sensor's range beside its reference, as `--sensors` writes them."""
        watch = self._detailed.watch
        return self._frame(watch.tally.sensors(watch.events.led))

    def plot(self, sensor: str, group: object = None, ax: Any = None) -> Any:
        """A Matplotlib figure of a sensor's readings, what was expected, and the alerts.

        In a fleet, each machine has a panel unless `group` names one. `ax` is an Axes of your own to draw on.
        """
        extras.require("matplotlib", "report")
        from gpu_iforest.tasks.score.report import sensor_plot

        return sensor_plot(self._run, str(sensor), None if group is None else str(group), ax)

    def to_html(self) -> str:
        """The page that `--report` writes."""
        for module in ("matplotlib", "jinja2"):
            extras.require(module, "report")
        from gpu_iforest.tasks.score.report import report_page

        return report_page(self._detailed, self.summary)

    def _repr_html_(self) -> str | None:
        from html import escape

        try:  # In a frame of its own, the page's styles don't reach the notebook.
            page, style = escape(self.to_html()), "width:100%;height:48em;border:0"
        except (ImportError, InputError):
            return None
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'

    def __repr__(self) -> str:
        return "\n".join([*self.summary.pages(), *self.summary.lines()])

    @cached_property
    def _detailed(self) -> Run:
        """Explaining events is slower than scoring, so it waits to be asked for, and reads the rows again."""
        job = self._run.job
        if job.detailed or job.options.report:
            return self._run
        if job.options.state:
            raise InputError(
                "with a state and an output, name the files for events, sensors or report when scoring"
            )
        asked: Any = {
            name: getattr(job.options, name)
            for name in ("backend", "threshold", "explain", "min_run", "merge_gap", "limit", "remind")
        }
        quiet = job.options.of(asked | {"only_anomalies": True})
        return replace(
            job, options=quiet, keep=KeptRows(job.inputs).opened, detailed=True, cluster=None
        ).run()

    def _frame(self, table: pa.Table) -> Any:
        from gpu_iforest.pipeline.frames import like

        return like(self._frames[0][0] if self._frames else None, table)
