"""From scored blocks to the rows of a result, and those rows to their outputs in the order that is due."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_iforest.health.attribution import SEVERITY, sensor_columns, severities
from gpu_iforest.options import ScoreOptions
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.pipeline.spool import Spool
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import texts, to_arrow, to_numpy, with_columns
from gpu_iforest.tables.writers import joined
from gpu_iforest.tasks.paths import is_folder

SCORE, ALERT, FILE, ROW = "anomaly_score", "is_anomaly", "source_file", "source_row"


def verdicts(scores: np.ndarray, alerts: np.ndarray) -> dict[str, pa.Array]:
    """The two columns of every result, empty where a row has no score."""
    unscored = np.isnan(scores)
    return {SCORE: to_arrow(scores, unscored), ALERT: to_arrow(alerts, unscored)}


def result_tables(
    scorer: Scorer, block: Scored, options: ScoreOptions, numbered: bool = False
) -> Iterator[tuple[int, pa.Table, bool]]:
    """For each batch of a block: its input's number, the rows asked for, and whether it was turned round.

    If only some rows are written, or they are to be `numbered`, they say where they came from.
    """
    scores, alerts = block.in_order(block.scores, np.nan), block.in_order(block.alerts, False)
    rows = np.flatnonzero(alerts) if options.only_anomalies else None
    if options.top is not None:
        rows = np.flatnonzero(~np.isnan(scores)) if rows is None else rows
        owners = block.readings.inputs[rows] * is_folder(options.output)
        best = rows[np.lexsort((-scores[rows], owners))]
        rows = np.sort(best[np.arange(len(rows)) - np.searchsorted(owners, owners) < options.top])
    chosen = slice(None) if rows is None else rows
    columns = verdicts(scores[chosen], alerts[chosen]) | _explanations(scorer, block, options, rows)
    for number, batch, span in block.readings.spans():
        start, stop = (
            (span.start, span.stop) if rows is None else np.searchsorted(rows, [span.start, span.stop])
        )
        own = batch if rows is None else batch.take(rows[start:stop] - span.start)
        added = {name: column[start:stop] for name, column in columns.items()}
        if rows is not None or numbered:
            name = texts([batch.source.name])
            files = (
                pa.DictionaryArray.from_arrays(to_arrow(np.zeros(len(own), np.int8)), name)
                if rows is None
                else pa.repeat(name[0], len(own))
            )
            added = {FILE: files, ROW: to_arrow(own.rows)} | added
        table = with_columns(own.table, added)
        if is_folder(options.output):  # Its partitions are folders. Readers refuse a column that is both.
            table = table.drop_columns(
                [name for name in batch.source.partitions if name in table.column_names]
            )
        yield number, table, batch.source.is_newest_first


def _explanations(
    scorer: Scorer, block: Scored, options: ScoreOptions, rows: np.ndarray | None
) -> dict[str, pa.Array]:
    """The columns of --severity and --explain, for some rows, or for all with only alerts explained."""
    chosen, columns = slice(None) if rows is None else rows, {}
    if not (options.severity or options.explain):
        return {}
    at = None if rows is None else np.flatnonzero(np.isin(block.rows, rows))

    def spread(values: np.ndarray, places: np.ndarray, fill: float) -> np.ndarray:
        found = np.full(len(block.readings), fill, values.dtype)
        found[block.rows[places]] = values
        return found[chosen]

    if options.severity:
        places = np.arange(len(block.scores)) if at is None else at
        found = spread(severities(scorer, block, places), places, np.nan)
        columns[SEVERITY] = to_arrow(found, np.isnan(found))
    if options.explain:
        places = block.alerting if at is None else at
        shares, views = scorer.shares(
            block.runs.groups[block.runs.run_at(places)], scorer.standalone(block, places)
        )
        sensors, shares = leaders(shares, options.explain)
        for rank, figures in enumerate(
            zip(sensors.T, shares.T, np.take_along_axis(views, sensors, 1).T, strict=True), 1
        ):
            columns |= sensor_columns(scorer, "top", rank, *(spread(each, places, 0) for each in figures))
    return columns


class Outputs(ExitStack):
    """Takes each input's tables in the series' order, and writes them in the order of the numbers `due`.

    `places` has each input's output, for which `opened` gives a writer. It closes after its last input.
    With `restores`, an input that was turned round is turned back. With `top`, only so many rows are written.
    """

    def __init__(
        self,
        places: Mapping[int, str],
        due: Sequence[int],
        opened: Callable[[str], AbstractContextManager[Any]],
        top: int | None = None,
        restores: bool = True,
    ) -> None:
        super().__init__()
        self._places, self._due, self._opened = places, deque(due), opened
        self._top, self._restores = top, restores
        self._spool, self._waiting = Spool(), dict[int, deque[int]]()
        self._writer: Any = None
        self._best: list[pa.Table] = []
        self.written: set[str] = set()

    def add(self, number: int, table: pa.Table, turned: bool) -> None:
        self.reach(number)
        if turned and self._restores:
            self._waiting.setdefault(number, deque()).appendleft(len(self._spool))
            self._spool.append(table.take(to_arrow(np.arange(len(table))[::-1].copy())))
        elif number == self._due[0]:
            self._write(table)
        else:
            self._waiting.setdefault(number, deque()).append(len(self._spool))
            self._spool.append(table)

    def reach(self, number: float) -> None:
        """The inputs before this one have ended."""
        while self._due and self._due[0] < number:
            for index in self._waiting.pop(self._due[0], ()):
                self._write(self._spool[index])
            place = self._places[self._due.popleft()]
            if self._writer is not None and not (self._due and self._places[self._due[0]] == place):
                if self._best:
                    self._writer.write(self._ranked())
                self._writer, self._best = None, []
                self.close()

    def _write(self, table: pa.Table) -> None:
        if self._writer is None:
            self._writer = self.enter_context(self._opened(place := self._places[self._due[0]]))
            self.written.add(place)
        if self._top is None:
            self._writer.write(table)
        else:
            self._best = (
                [*self._best, table] if sum(map(len, self._best)) < 2 * self._top else [self._ranked(), table]
            )

    def _ranked(self) -> pa.Table:
        """The best rows so far, highest first. Of equals, the earlier comes first."""
        table = joined(self._best)
        return table.take(to_arrow(np.argsort(-to_numpy(table[SCORE]), kind="stable")[: self._top]))
