"""Scoring a feed row by row, while learning from it."""

import sys
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest import backends
from gpu_iforest.detectors import Model, Settings
from gpu_iforest.detectors.kinds.streaming import Stream, StreamingDetector, check_limits, warm_up_rows
from gpu_iforest.errors import InputError
from gpu_iforest.pipeline.groups import Groups
from gpu_iforest.pipeline.inputs import SILENT, Inputs, Progress, bad_cell_lines
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Series, settling_time
from gpu_iforest.pipeline.schema import schema_of
from gpu_iforest.tables import STANDARD_STREAM, ReadOptions, open_writer, to_arrow, with_columns
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.source import open_feed
from gpu_iforest.tables.text.feed import Feed
from gpu_iforest.tasks.paths import check_model_path, refuse_overwriting
from gpu_iforest.tasks.score.results import verdicts
from gpu_iforest.wording import counted


@dataclass
class Streamed:
    """What a run did. Rows have no score in the warm-up, or when they have no reading."""

    rows: int = 0
    scored: int = 0
    alerts: int = 0
    threshold: float | None = None
    state: str | None = None
    bad_cells: Counter[str] = field(default_factory=Counter)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def lines(self) -> list[str]:
        line = f"Scored {self.scored:,} of {counted(self.rows, 'row')}: {counted(self.alerts, 'alert')}."
        return [
            line + " The warm-up is not over." * (self.threshold is None),
            *bad_cell_lines(self.bad_cells),
        ]


def saved_state(path: str | None) -> Model | None:
    """The model to resume from, if `path` names one that exists. It must be fit to be replaced later."""
    if path is None:
        return None
    check_model_path(path, [STANDARD_STREAM], "--state")
    refuse_overwriting([path, STANDARD_STREAM], [], of_model=True)
    if not Path(path).exists():
        tempfile.TemporaryFile(dir=Path(path).parent).close()  # better to fail now than after a month
        return None
    model = Model.load(path)
    if model.by or not isinstance(model.detector, StreamingDetector):
        raise InputError(
            f"{path} is not a single streaming forest: give --state a new name, "
            "or a model from fit --method streaming"
        )
    return model


class StreamJob:
    """Answers a feed on standard output. It starts from `saved`, or else afresh with `settings`."""

    def __init__(
        self,
        settings: Settings,
        saved: Model | None = None,
        only_anomalies: bool = False,
        backend: str = "auto",
        progress: Progress = SILENT,
    ) -> None:
        backends.require(backend)
        if saved is None:
            check_limits(settings)
        else:
            check_limits(saved.detector.settings, saved.features)
        self.summary, self._warm_up = Streamed(), warm_up_rows(settings)
        self._settings, self._saved, self._backend, self._progress = settings, saved, backend, progress
        self._only_anomalies = only_anomalies
        self._stream: Stream | None = None

    def run(self, feed: Feed, reading: ReadOptions, state: str | None = None) -> Streamed:
        """Go on until the feed ends or is stopped. Then, or if a line or the output fails, save `state`."""
        try:
            with open_writer(STANDARD_STREAM) as self._writer:
                self._answer_all(feed, reading)
        except (InputError, OSError):
            self._save(state)
            raise
        self._save(state)
        return self.summary

    def _answer_all(self, feed: Feed, reading: ReadOptions) -> None:
        saved, labels = self._saved, LabelReader.of(reading)
        schema = None if saved is None else schema_of(saved, reading)
        if schema and schema.pivot:
            raise InputError("stream needs a column for each sensor, and the model was fitted with --pivot")
        if reading.last or reading.context or (schema and schema.context):
            raise InputError("--last and --context need the whole reference, and a stream has none")
        if saved is None:
            self._progress.say(f"Warming up: the first {self._warm_up:,} rows with a reading get no score.")
        try:
            source = open_feed(feed, reading, schema, self._warm_up, partial(self._answer_unscored, reading))
        except InputError:
            if feed.stopped:  # before there was a row
                return
            raise
        for line in source.describe().splitlines():
            self._progress.say(line)
        self._schema = source.schema
        if saved is not None and isinstance(saved.detector, StreamingDetector):
            self._stream = Stream.resumed(saved.detector, source.features)
        else:
            self._stream = Stream(self._settings, len(source.features), source.features)
        shown = self.summary.rows
        series, settle = (
            Series(Inputs([STANDARD_STREAM], reading), Groups([""]), "", carried=True),
            settling_time(source.options.settle),
        )
        everything, healthy = (Preparer(source.schema.stepped_features, 0, settle) for _ in range(2))
        with closing(source.batches(keep_features=True)) as batches:
            for batch in batches:
                rows = series.piece(0, batch)
                readings, faulty = everything.prepare(rows).measured, None
                if source.label:  # A row whose step is from a faulty one is not learnt either.
                    taught = healthy.prepare(rows, labels.read(batch) == 1).measured
                    faulty = (np.isnan(taught) & ~np.isnan(readings)).any(axis=1)
                scores, alerts = self._stream.score_and_learn(readings, self._backend, faulty=faulty)
                self.summary.bad_cells.update(batch.bad_cells)
                new = int(np.searchsorted(batch.rows, shown, "right"))
                self._answer(batch.table[new:], scores[new:], alerts[new:])
                if self._stream.detector is not None and self._stream.ready:
                    self.summary.threshold = self._stream.detector.threshold

    def _answer_unscored(self, reading: ReadOptions, table: pa.Table) -> None:
        if not self.summary.rows:  # The warm-up may take hours to tell which columns are sensors.
            chosen = Names(table.column_names).find_all(reading.columns, "--columns")
            check_limits(self._settings, len(chosen) or table.num_columns)
        self._answer(table, np.full(len(table), np.nan), np.zeros(len(table), bool))

    def _answer(self, table: pa.Table, scores: np.ndarray, alerts: np.ndarray) -> None:
        self.summary.rows += len(table)
        self.summary.scored += int(np.sum(~np.isnan(scores)))
        self.summary.alerts += int(alerts.sum())
        table = with_columns(table, verdicts(scores, alerts))
        self._writer.write(table.filter(to_arrow(alerts)) if self._only_anomalies else table)
        self._writer.finish()
        sys.stdout.buffer.flush()

    def _save(self, path: str | None) -> None:
        if path is None or self._stream is None or self._stream.empty:
            return
        schema = self._schema
        names = list(schema.features) if schema.named else None
        fresh = Model({"": self._stream.state()}, names, None, {"schema": schema.to_dict()})
        (replace(self._saved, detectors=fresh.detectors) if self._saved else fresh).save(path)
        self.summary.state = path
        self._progress.say(f"Saved the state to {path}.")
