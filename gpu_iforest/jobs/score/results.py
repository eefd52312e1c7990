"""From scored batches to the rows and columns of a result."""

import numpy as np
import pyarrow as pa

from gpu_iforest.jobs.batches import BatchScorer, ScoredBatch
from gpu_iforest.jobs.health.causes import SEVERITY, Causes
from gpu_iforest.jobs.health.top_sensors import TopSensors
from gpu_iforest.jobs.outputs import is_folder
from gpu_iforest.jobs.score.options import ScoreOptions
from gpu_iforest.tables import TableWriter, texts, to_arrow, to_numpy, with_columns
from gpu_iforest.tables.writers import joined

SCORE, ALERT = "anomaly_score", "is_anomaly"


def verdicts(scores: np.ndarray, alerts: np.ndarray) -> dict[str, pa.Array]:
    """The two columns of every result, empty where a row has no score."""
    unscored = np.isnan(scores)
    return {SCORE: to_arrow(scores, unscored), ALERT: to_arrow(alerts, unscored)}


def result_table(
    scored: ScoredBatch,
    rows: np.ndarray | None = None,
    top_sensors: TopSensors | None = None,
    causes: Causes | None = None,
) -> pa.Table:
    """The result for a whole batch, or for some of its `rows`, which then say where they came from.

    `top_sensors` adds the top sensors of a whole batch's alerts, or of all the `rows`. `causes` adds
    each row's severity.
    """
    table, scores, alerts = scored.batch.table, scored.scores, scored.alerts
    columns = {}
    if rows is not None:
        table, scores, alerts = scored.batch.take(rows).table, scores[rows], alerts[rows]
        columns["source_file"] = pa.repeat(texts([scored.batch.source.name])[0], len(rows))
        columns["source_row"] = to_arrow(scored.batch.rows[rows])
    columns |= verdicts(scores, alerts)
    if causes is not None:
        severities = causes.severities(scored, np.arange(len(scores)) if rows is None else rows)
        columns[SEVERITY] = to_arrow(severities, np.isnan(severities))
    if top_sensors is not None:
        at = np.flatnonzero(alerts) if rows is None else rows
        columns |= top_sensors.columns(
            scored.standalone(at), scored.groups[at], alerts if rows is None else None
        )
    return with_columns(table, columns)


class Results:
    """Writes the rows that the options ask for. With --top, they wait for `finish`."""

    def __init__(self, writer: TableWriter, options: ScoreOptions, scorer: BatchScorer) -> None:
        self._top_sensors = TopSensors(scorer, options.explain) if options.explain else None
        self._writer, self._top, self._only_anomalies = writer, options.top, options.only_anomalies
        self._causes = Causes(scorer) if options.severity else None
        self._in_folder = is_folder(options.output)
        self._best: list[pa.Table] = []
        self._held, self._floor = 0, -np.inf

    def add(self, scored: ScoredBatch) -> None:
        if self._top is None:
            chosen = np.flatnonzero(scored.alerts) if self._only_anomalies else None
            self._writer.write(self._table(scored, chosen))
            return
        rows = np.flatnonzero((scored.scores > self._floor) & (scored.alerts | (not self._only_anomalies)))
        if len(rows) or not self._best:
            self._best.append(self._table(scored, rows[_highest(scored.scores[rows], self._top)]))
            self._held += len(self._best[-1])
        if self._held >= 2 * self._top:
            self._floor = to_numpy(self._ranked(self._top)[SCORE])[-1]

    def _table(self, scored: ScoredBatch, rows: np.ndarray | None) -> pa.Table:
        """In an output folder, partitions are folders again: readers refuse a column that is both."""
        table = result_table(scored, rows, self._top_sensors, self._causes)
        folders = scored.batch.source.partitions if self._in_folder else ()
        return table.drop_columns([name for name in folders if name in table.column_names])

    def absorb(self, table: pa.Table) -> None:
        """Take a table that other `Results` wrote, with the same options, for the rows that come next."""
        if self._top is None:
            self._writer.write(table)
        else:
            self._best.append(table)
            self._ranked(self._top)

    def _ranked(self, top: int) -> pa.Table:
        """Keep only the best rows, highest first."""
        table = joined(self._best)
        self._best = [table.take(to_arrow(_highest(to_numpy(table[SCORE]), top)))]
        self._held = len(self._best[0])
        return self._best[0]

    def finish(self) -> None:
        if self._top is not None:
            self._writer.write(self._ranked(self._top))


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores, in falling order; of equals, the earlier comes first."""
    return np.argsort(-scores, kind="stable")[:count]
