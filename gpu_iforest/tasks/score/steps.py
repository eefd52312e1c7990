"""What a job, or a worker, makes of each scored block, and how its rows reach their outputs in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_iforest.health.attribution import SEVERITY, sensor_columns, severities
from gpu_iforest.health.events import EVENT_SENSORS, Events
from gpu_iforest.health.watch import Observation, Watch
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pieces import Spool
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.shares import leaders
from gpu_iforest.tables import parse_interval, texts, to_arrow, to_numpy, with_columns
from gpu_iforest.tables.timing import TURNED
from gpu_iforest.tables.writers import joined
from gpu_iforest.tasks.paths import is_folder

SCORE, ALERT, FILE, ROW = "anomaly_score", "is_anomaly", "source_file", "source_row"


class Rows(NamedTuple):
    """A batch's results, the number of its input, and whether that was turned round to be scored."""

    number: int
    table: pa.Table
    turned: bool


Step = tuple[list[Rows], Observation]
"""A block's results, and what they say."""


def watch_for(scorer: Scorer, reading: ReadOptions, options: ScoreOptions, detailed: bool = False) -> Watch:
    """The trackers that some options need. With `detailed`, they keep all that any could."""
    ranges = detailed or bool(options.sensors or options.report)
    named = max(options.explain or 0, EVENT_SENSORS) * bool(ranges or options.events)
    text = options.merge_gap.strip()
    gap = int(text) if text.isdecimal() else parse_interval(text, "--merge-gap")
    remind = int(parse_interval(options.remind, "--remind").astype(np.int64)) if options.remind else 0
    events = Events(scorer, gap, options.min_run, named)
    return Watch(scorer, reading, events, options.limit, remind, ranges, detailed or bool(options.report))


def steps(watch: Watch, blocks: Iterable[Scored], options: ScoreOptions, numbered: bool) -> Iterator[Step]:
    """A thread looks at each block while the next is read and scored."""

    def step(block: Scored) -> Step:
        return list(_rows(watch.scorer, block, options, numbered)), watch.observe(block)

    waiting: deque[Future[Step]] = deque()
    with ThreadPoolExecutor(1) as observer:
        for block in blocks:
            waiting.append(observer.submit(step, block))
            del block  # A fleet's block is large, so it is freed as soon as it has been looked at.
            if len(waiting) > 1:
                yield waiting.popleft().result()
        yield from (last.result() for last in waiting)


def verdicts(scores: np.ndarray, alerts: np.ndarray) -> dict[str, pa.Array]:
    """The two columns of every result, empty where a row has no score."""
    unscored = np.isnan(scores)
    return {SCORE: to_arrow(scores, unscored), ALERT: to_arrow(alerts, unscored)}


def _rows(scorer: Scorer, block: Scored, options: ScoreOptions, numbered: bool) -> Iterator[Rows]:
    """If only some rows are written, or they are to be `numbered`, they say where they came from."""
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
        source, own = batch.source, span
        if rows is not None:
            own = slice(*np.searchsorted(rows, [span.start, span.stop]))
            batch = batch.take(rows[own] - span.start)
        added = {name: column[own] for name, column in columns.items()}
        if rows is not None or numbered:
            name, zeros = texts([source.name]), to_arrow(np.zeros(len(batch), np.int8))
            files = pa.DictionaryArray.from_arrays(zeros, name) if rows is None else name.take(zeros)
            added = {FILE: files, ROW: to_arrow(batch.rows)} | added
        table = with_columns(batch.table, added)
        if is_folder(options.output):  # Its partitions are folders. Readers refuse a column that is both.
            table = table.drop_columns([name for name in source.partitions if name in table.column_names])
        yield Rows(number, table, source.order == TURNED)


def _explanations(
    scorer: Scorer, block: Scored, options: ScoreOptions, rows: np.ndarray | None
) -> dict[str, pa.Array]:
    """The columns of --severity and --explain, for some `rows`, or for all with only alerts explained."""
    if not (options.severity or options.explain):
        return {}
    at, columns = np.flatnonzero(np.isin(block.rows, rows)) if rows is not None else None, {}

    def spread(values: np.ndarray, places: np.ndarray, fill: float) -> np.ndarray:
        found = np.full(len(block.readings), fill, values.dtype)
        found[block.rows[places]] = values
        return found if rows is None else found[rows]

    if options.severity:
        places = np.arange(len(block.scores)) if at is None else at
        found = spread(severities(scorer, block, places), places, np.nan)
        columns[SEVERITY] = to_arrow(found, np.isnan(found))
    if options.explain:
        places = block.alerting if at is None else at
        groups = block.runs.groups[block.runs.run_at(places)]
        shares, views = scorer.shares(groups, scorer.standalone(block, places))
        sensors, shares = leaders(shares, options.explain)
        ranks = zip(sensors.T, shares.T, np.take_along_axis(views, sensors, 1).T, strict=True)
        for rank, figures in enumerate(ranks, 1):
            columns |= sensor_columns(scorer, "top", rank, *(spread(each, places, 0) for each in figures))
    return columns


class Outputs(ExitStack):
    """Takes each input's tables in the series' order, and writes them in the order of the numbers `due`.

    `places` has each input's output, for which `opened` gives a writer. It is `finished` after its last.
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
        self.finished: set[str] = set()

    def add(self, rows: Rows) -> None:
        number, table, turned = rows
        self.reach(number)
        if turned and self._restores:
            self._waiting.setdefault(number, deque()).appendleft(len(self._spool))
            self._spool.append(table.take(to_arrow(np.arange(len(table))[TURNED].copy())))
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
                self.finished.add(place)

    def _write(self, table: pa.Table) -> None:
        if self._writer is None:
            self._writer = self.enter_context(self._opened(self._places[self._due[0]]))
        if self._top is None:
            self._writer.write(table)
        elif sum(map(len, self._best)) < 2 * self._top:
            self._best.append(table)
        else:
            self._best = [self._ranked(), table]

    def _ranked(self) -> pa.Table:
        """The best rows so far, highest first. Of equals, the earlier comes first."""
        table = joined(self._best)
        return table.take(to_arrow(np.argsort(-to_numpy(table[SCORE]), kind="stable")[: self._top]))
