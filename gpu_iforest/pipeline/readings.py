"""All of a job's inputs as one series: oldest first, and in blocks that are worth a call to the forests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_iforest.arrays import rows_at
from gpu_iforest.errors import InputError
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.tables import Batch, Source, parse_interval, reader
from gpu_iforest.tables.names import fold, group_codes
from gpu_iforest.tables.periods import Periods, Spans
from gpu_iforest.tables.timing import oldest_first
from gpu_iforest.ticks import NO_TIME, YEAR

MAX_GROUPS = 5000
UNSEEN = -1
LATE = MAX_GROUPS  # added to a group's number, for the past of its late rows
LEFT_OUT_BY = "--where, --skip-periods or --settle"
FLEET_ROWS_EACH = 2048  # rows that make a call to one group's forest worth its overhead
JOINED_BYTES = 128 << 20  # of the other columns, which may hold long text
Picker = Callable[[int, Batch], Batch]


class Clock(StrEnum):
    """What an input's times are."""

    NONE = "none"
    ELAPSED = "elapsed"
    LOCAL = "local"
    UTC = "utc"

    @classmethod
    def of(cls, batch: Batch) -> "Clock":
        if (times := batch.parsed_times) is None:
            return cls.NONE
        return cls.ELAPSED if not times.dated else cls.LOCAL if times.utc is None else cls.UTC

    @property
    def dated(self) -> bool:
        return self in (Clock.LOCAL, Clock.UTC)


class Groups:
    """Numbers the groups from 0. While `learning`, a new name gets the next number; a blank never does."""

    def __init__(self, names: Iterable[str] = (), learning: bool = False) -> None:
        self.numbers = {name: number for number, name in enumerate(names)}
        self._learning = learning

    def of(self, batch: Batch) -> np.ndarray:
        """(rows,) int16: each row's group, or UNSEEN."""
        if batch.source.by is None:
            return np.zeros(len(batch), np.int16)
        indices, names = group_codes(batch.table, batch.source.by_columns)
        if self._learning:
            self._learn(names, batch)
        return np.array([self.numbers.get(name, UNSEEN) for name in names], np.int16)[indices]

    def _learn(self, names: list[str], batch: Batch) -> None:
        for name in filter(None, names):
            self.numbers.setdefault(name, len(self.numbers))
        if len(self.numbers) > MAX_GROUPS:
            raise InputError(
                f"{batch.source.name}: column {batch.source.by!r} has more than the limit of {MAX_GROUPS:,} "
                "groups; --by takes the column that names each machine or mode"
            )


class Part(NamedTuple):
    """An input, or some of its row groups. `number` is the input's place in the series."""

    number: int
    name: str
    row_groups: range | None = None


@dataclass(frozen=True)
class Readings:
    """Consecutive rows of the series, from one input or several. Each array has an entry for each row.

    values   (rows, features), column-major
    ticks    its time, or NO_TIME
    groups   its group's number, or UNSEEN
    inputs   its input's number, which never falls
    failed   whether it fails --where
    planned  whether it lies in a period of --skip-periods
    opens    whether nothing before these rows is their past, as at the start of an input with no clock
    late     the groups whose rows are older than those of earlier runs, and so have a past of their own
    stops    by group, the time of the last row before --since that failed --where, if it was just read
    batches  the same rows as they were read, each with its input's number
    """

    values: np.ndarray
    ticks: np.ndarray
    groups: np.ndarray
    inputs: np.ndarray
    failed: np.ndarray
    planned: np.ndarray
    clock: Clock
    opens: bool = False
    late: frozenset[int] = frozenset()
    stops: dict[int, np.ndarray] = field(default_factory=dict)
    batches: list[tuple[int, Batch]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ticks)

    @classmethod
    def of_array(cls, values: np.ndarray) -> "Readings":
        """One machine's consecutive rows, with no clock."""
        zeros, never = np.zeros(len(values), np.int16), np.zeros(len(values), bool)
        return cls(values, np.full(len(values), NO_TIME), zeros, zeros, never, never, Clock.NONE)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        arrays: Any = {
            name: np.concatenate([getattr(each, name).T for each in parts], -1).T for name in parts[0]._arrays
        }
        stops = {group: time for each in parts for group, time in each.stops.items()}
        batches = [pair for each in parts for pair in each.batches]
        return replace(parts[0], **arrays, stops=stops, batches=batches)

    @property
    def _arrays(self) -> list[str]:
        return [name for name, each in vars(self).items() if isinstance(each, np.ndarray)]

    def take(self, rows: np.ndarray) -> Self:
        """Some rows, without their batches."""
        arrays: Any = {name: rows_at(getattr(self, name), rows) for name in self._arrays}
        return replace(self, **arrays, batches=[])

    def spans(self) -> Iterator[tuple[int, Batch, slice]]:
        """Each batch, with its input's number and its rows."""
        start = 0
        for number, batch in self.batches:
            yield number, batch, slice(start, start := start + len(batch))

    def gathered(self, of_batch: Callable[[Batch], np.ndarray]) -> np.ndarray:
        """Something that each batch gives for its rows."""
        return np.concatenate([of_batch(batch) for _, batch in self.batches])


def last_rows(groups: np.ndarray, among: np.ndarray | bool = True) -> dict[int, int]:
    """Each group's last row, `among` those of a mask."""
    rows = np.flatnonzero(among & (groups != UNSEEN))[::-1]
    present, at = np.unique(groups[rows], return_index=True)
    return dict(zip(present.tolist(), rows[at].tolist(), strict=True))


class Series:
    """Reads inputs as one series.

    With the `clocks` that the groups reached in earlier runs, even inputs without a clock go on from those
    before. `new` picks the rows of a batch to keep, given its input's number. `past` carries what --every
    holds from one input to the next. Rows before --since count only for that, and for --settle.
    """

    def __init__(
        self,
        inputs: Inputs,
        groups: Groups,
        stage: str,
        clocks: np.ndarray | None = None,
        new: Picker | None = None,
        past: dict[str, dict[int, np.ndarray]] | None = None,
    ) -> None:
        self._inputs, self._groups, self._stage = inputs, groups, stage
        self._clocks, self._new = clocks, new
        past = defaultdict(dict) if past is None else past
        self._held, self._tags = past["held"], past["tags"]
        self._periods = [Periods.read(path) for path in inputs.options.skip_periods]
        self._spans: tuple[Source | None, list[Spans]] = None, []
        self._rows = 0

    def blocks(self, parts: Iterable[Part] | None = None) -> Iterator[Readings]:
        """Those of some `parts`, or of every input. Small batches are joined, across inputs too."""
        parts = [Part(*pair) for pair in enumerate(self._inputs.names)] if parts is None else list(parts)
        waiting: list[Readings] = []
        cells = size = 0
        for piece in self._pieces(parts):
            opens = piece.opens or (piece.stops and cells)
            if waiting and (opens or piece.clock != waiting[0].clock or piece.late != waiting[0].late):
                yield Readings.joined(waiting)
                waiting, cells, size = [], 0, 0
            waiting.append(piece)
            cells, size = cells + piece.values.size, size + piece.batches[0][1].table.nbytes
            wanted = FLEET_ROWS_EACH * (len(self._groups.numbers) - 1) * piece.values.shape[1]
            enough = np.clip(wanted, reader.CHUNK_CELLS // 4, 3 * reader.CHUNK_CELLS)
            if cells >= enough or size > JOINED_BYTES:
                piece, waiting, cells, size = Readings.joined(waiting), [], 0, 0
                yield piece
        if waiting:
            yield Readings.joined(waiting)

    def _pieces(self, parts: list[Part]) -> Iterator[Readings]:
        sizes = [self._inputs.size(part.name) for part in parts]
        before, total = 0, sum(sizes)
        for part, size in zip(parts, sizes, strict=True):
            first = not (part.row_groups and part.row_groups.start)
            with closing(self._inputs.batches(part.name, part.row_groups)) as batches:
                for batch in oldest_first(batches):
                    self._rows += len(batch)
                    share = None if batch.progress is None else (before + batch.progress * size) / total
                    self._inputs.progress.advance(self._stage, self._rows, share)
                    yield from self._late_apart(self.piece(part.number, batch, first))
                    first = False
            before += size

    def piece(self, number: int, batch: Batch, first: bool = False) -> Readings:
        """The next batch in time, which may be the `first` of its input."""
        batch, stops = self._following(number, batch)
        groups, clock, count = self._groups.of(batch), Clock.of(batch), len(batch)
        self._inputs.doubt = self._inputs.doubt or (batch.parsed_times.doubt if batch.parsed_times else None)
        if clock is Clock.NONE and batch.source.options.settle:
            raise InputError(f"{batch.source.name}: --settle needs times; name their column with --time")
        planned = np.zeros(count, bool)
        for spans in self._periods_of(batch.source):
            planned |= spans.holds(batch)
        return Readings(
            batch.features,
            batch.parsed_times.ticks if batch.parsed_times else np.full(count, NO_TIME),
            groups,
            np.full(count, number, np.int32),
            np.zeros(count, bool) if batch.left_out is None else batch.left_out,
            planned,
            clock,
            first and clock is Clock.NONE and self._clocks is None,
            stops=stops,
            batches=[(number, batch)],
        )

    def _late_apart(self, piece: Readings) -> Iterator[Readings]:
        """A piece, cut where a group's late rows end. A time that is a year off says nothing."""
        while self._clocks is not None and piece.clock.dated and (piece.ticks < self._clocks.max()).any():
            behind = _behind(self._clocks, piece.groups, piece.ticks)
            groups, firsts = np.unique(piece.groups, return_index=True)
            is_late = (behind[firsts] > 0) & (behind[firsts] < YEAR)
            late = np.setdiff1d(groups[is_late], piece.groups[behind == 0])  # These redo the newest rows.
            due = np.flatnonzero((behind <= 0) & (behind > -YEAR) & np.isin(piece.groups, late))
            marked = replace(piece, late=frozenset(late.tolist()))
            if not len(due):
                piece = marked
                break
            [(number, batch)], (head, rest) = piece.batches, np.split(np.arange(len(piece)), due[:1])
            yield replace(marked.take(head), batches=[(number, batch.take(head))])
            batch = replace(batch.take(rest), bad_cells={})
            piece = replace(piece.take(rest), stops={}, batches=[(number, batch)])
        yield piece

    def _following(self, number: int, batch: Batch) -> tuple[Batch, dict[int, np.ndarray]]:
        """A batch's rows that are to be kept, with their held values; and the `stops` before them."""
        stops, every = {}, batch.source.options.every
        counts = batch.early if batch.early is None or every else batch.early & batch.left_out
        if counts is not None and counts.any():
            early = self._holding(batch if counts.all() else batch.take(np.flatnonzero(counts)))
            if batch.source.options.settle and early.left_out is not None and (times := early.parsed_times):
                lasts = last_rows(self._keys(early), early.left_out)
                stops = {key: times.ticks[[row]] for key, row in lasts.items()}
        batch = batch.without_early()
        return self._holding(self._new(number, batch) if self._new else batch), stops

    def _keys(self, batch: Batch) -> np.ndarray:
        """Each row's group, plus LATE if earlier runs have passed its time."""
        groups, times = self._groups.of(batch), batch.parsed_times
        if self._clocks is None or not (times and times.dated):
            return groups
        behind = _behind(self._clocks, groups, times.ticks)
        return groups + LATE * ((behind > 0) & ((behind < YEAR) | (batch.early is not None)))

    def _holding(self, batch: Batch) -> Batch:
        """A tag keeps its value from the end of the input before. Late rows start from the newest ones'."""
        if not (batch.source.options.every and len(batch)):
            return batch
        keys, held, tags, names = self._keys(batch), self._held, self._tags, map(fold, batch.source.tags)
        lasts = last_rows(keys)
        origins = {key: key if key in held else key - LATE for key in lasts}
        words = {key: dict(tags[at].tolist() if at in tags else ()) for key, at in origins.items()}
        if batch.unheard is not None and held:
            none, places = np.full((1, batch.features.shape[1]), np.nan), np.searchsorted(list(lasts), keys)
            places[keys == UNSEEN] = -1
            earlier = np.concatenate([*(held.get(at, none) for at in origins.values()), none])
            cells = (np.array([each.get(tag, "") for each in (*words.values(), {})]) for tag in names)
            batch = batch.holding(earlier[places], [each[places] for each in cells])
        for key, row in lasts.items():
            held[key] = batch.features[[row]]
            tags[key] = np.array([*(words[key] | batch.heard_tags(row)).items()], str).reshape(-1, 2)
            held.pop(key + LATE, None)
        return batch

    def _periods_of(self, source: Source) -> list[Spans]:
        """Those of --skip-periods as they apply to an input, each prolonged by --settle."""
        if self._periods and self._spans[0] is not source:
            settle = settling_time(source.options.settle)
            self._spans = source, [each.of(source).prolonged(settle) for each in self._periods]
        return self._spans[1]

    def planned_times(self) -> list[np.ndarray]:
        """Each group's (periods, 2) int64 times of those, on the clock of the latest input with rows.

        Every group is known by now, so this also warns of periods that are of none.
        """
        inputs, found = self._inputs, [np.empty((0, 2), np.int64)] * len(self._groups.numbers)
        for name in reversed(inputs.given if self._periods else ()):
            with suppress(InputError), closing(inputs.batches(name)) as batches:
                if name in inputs.faults or (batch := next(batches, None)) is None:
                    continue
                for spans in self._periods_of(batch.source):
                    spans.check_groups(list(self._groups.numbers))
                    if not spans.timed:
                        continue
                    ends = np.column_stack([spans.starts, np.minimum(spans.ends, 1 << 60)])
                    if len(batch):
                        local, utc = spans.positions(batch)[0].tolist()
                        ends[~spans.zoned] += utc - local
                    for group, number in self._groups.numbers.items():
                        found[number] = np.r_[found[number], ends[spans.of_group(group)]]
                break
        return found


def _behind(clocks: np.ndarray, groups: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """How long before its group's clock each row is. As floats, since either may be NO_TIME."""
    return np.append(clocks, NO_TIME)[groups].astype(float) - ticks


def settling_time(interval: str | None) -> int:
    """--settle, in microseconds."""
    return int(parse_interval(interval, "--settle").astype(np.int64)) if interval else 0
