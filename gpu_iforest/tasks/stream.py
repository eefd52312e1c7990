"""Scoring a feed row by row, while learning from it."""

import sys
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest import backends
from gpu_iforest.detectors import Model
from gpu_iforest.detectors.detector import AUTO_SAMPLES
from gpu_iforest.detectors.kinds.streaming import Stream, StreamingDetector, check_limits, warm_up_rows
from gpu_iforest.errors import InputError
from gpu_iforest.options import FitOptions, ReadOptions, ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs, Progress, bad_cell_lines
from gpu_iforest.pipeline.prepare import Preparer
from gpu_iforest.pipeline.readings import Groups, Series, settling_time
from gpu_iforest.pipeline.scorer import schema_of
from gpu_iforest.tables import STANDARD_STREAM, open_writer, to_arrow, with_columns
from gpu_iforest.tables.columns.labels import LabelReader
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.source import open_feed
from gpu_iforest.tables.text.feed import Feed
from gpu_iforest.tasks.fit.training import settings_of
from gpu_iforest.tasks.paths import check_model_path, refuse_overwriting
from gpu_iforest.tasks.score.steps import verdicts
from gpu_iforest.wording import counted


def _saved_state(path: str) -> Model | None:
    """The model to resume from, if `path` names one that exists. It must be fit to be replaced later."""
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
        line += " The warm-up is not over." * (self.threshold is None)
        return [line, *bad_cell_lines(self.bad_cells)]


class StreamJob:
    """Answers a feed on standard output. It goes on from `options.state`, or else grows a fresh `forest`."""

    def __init__(
        self, forest: FitOptions, options: ScoreOptions, reading: ReadOptions, progress: Progress
    ) -> None:
        self._options, self._reading, self._progress = options, reading, progress
        self._saved = saved = _saved_state(options.state) if options.state else None
        self._settings = (
            saved.detector.settings if saved else settings_of(replace(forest, method="streaming"))
        )
        self._stream: Stream | None = None
        self.summary = Streamed()
        backends.require(options.backend)
        check_limits(self._settings, *[saved.features] if saved else [])

    def refuse_changes(self, typed: dict[str, Any]) -> None:
        """A state goes on as it began, so a flag that says otherwise must not be ignored in silence."""
        begun, state = self._settings, self._options.state
        kept = {"window": begun.options["window"], "trees": begun.n_estimators, "seed": begun.random_state}
        kept["samples"] = AUTO_SAMPLES if begun.max_samples == "auto" else begun.max_samples
        for name, value in (kept | {"contamination": begun.contamination}).items():
            if typed.get(name, value) != value:
                raise InputError(f"{state} was begun with --{name} {value}: keep to it, or use a new --state")

    def run(self, feed: Feed) -> None:
        """Go on until the feed ends or is stopped. Then, or if a line or the output fails, save the state."""
        try:
            with open_writer(STANDARD_STREAM) as self._writer:
                self._answer_all(feed)
        except (InputError, OSError):
            self._save()
            raise
        self._save()

    def _answer_all(self, feed: Feed) -> None:
        saved, reading, warm_up = self._saved, self._reading, warm_up_rows(self._settings)
        labels = LabelReader.of(reading)
        schema = None if saved is None else schema_of(saved, reading)
        if schema and schema.pivot:
            raise InputError("stream needs a column for each sensor, and the model was fitted with --pivot")
        if reading.last or (schema and schema.context):
            raise InputError("--last and --context need the whole reference, and a stream has none")
        if saved is None:
            self._progress.say(f"Warming up: the first {warm_up:,} rows with a reading get no score.")
        try:
            source = open_feed(feed, reading, schema, warm_up, self._answer_unscored)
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
        shown, settle = self.summary.rows, settling_time(source.options.settle)
        series = Series(Inputs([STANDARD_STREAM], reading), Groups([""]), "")
        everything, healthy = (Preparer(source.schema.stepped_features, 0, settle) for _ in range(2))
        with closing(source.batches(keep_features=True, early=True)) as batches:
            for read in batches:
                [(_, batch)] = (rows := series.piece(0, read)).batches
                readings, faulty = everything.prepare(rows).measured, None
                if source.label:  # A row whose step is from a faulty one is not learnt either.
                    taught = healthy.prepare(rows, labels.read(batch) == 1).measured
                    faulty = (np.isnan(taught) & ~np.isnan(readings)).any(axis=1)
                scores, alerts = self._stream.score_and_learn(readings, self._options.backend, faulty=faulty)
                self.summary.bad_cells.update(batch.bad_cells)
                new = int(np.searchsorted(batch.rows, shown, "right"))
                self._answer(batch.table[new:], scores[new:], alerts[new:])
                if self._stream.detector is not None and self._stream.ready:
                    self.summary.threshold = self._stream.detector.threshold

    def _answer_unscored(self, table: pa.Table) -> None:
        if not self.summary.rows:  # The warm-up may take hours to tell which columns are sensors.
            chosen = Names(table.column_names).find_all(self._reading.columns, "--columns")
            check_limits(self._settings, len(chosen) or table.num_columns)
        self._answer(table, np.full(len(table), np.nan), np.zeros(len(table), bool))

    def _answer(self, table: pa.Table, scores: np.ndarray, alerts: np.ndarray) -> None:
        self.summary.rows += len(table)
        self.summary.scored += int(np.sum(~np.isnan(scores)))
        self.summary.alerts += int(alerts.sum())
        table = with_columns(table, verdicts(scores, alerts))
        self._writer.write(table.filter(to_arrow(alerts)) if self._options.only_anomalies else table)
        self._writer.finish()
        sys.stdout.buffer.flush()

    def _save(self) -> None:
        if (path := self._options.state) is None or self._stream is None or self._stream.empty:
            return
        schema = self._schema
        names = list(schema.features) if schema.named else None
        fresh = Model({"": self._stream.state()}, names, None, {"schema": schema.to_dict()})
        (replace(self._saved, detectors=fresh.detectors) if self._saved else fresh).save(path)
        self.summary.state = path
        self._progress.say(f"Saved the state to {path}.")
