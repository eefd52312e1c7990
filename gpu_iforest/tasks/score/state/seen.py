"""Which rows have been scored before.

A row is known by its machine, its time and its readings. After two weeks, or a million later rows, only the
stretches of time that such rows filled are kept. A row without a date is known by its file and
all the rows up to it.
"""

import zlib
from typing import Any

import numpy as np

from gpu_iforest.health.silence import SPAN, united
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.pace import NO_TIME, WEEK
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import Batch
from gpu_iforest.tables.names import group_codes
from gpu_iforest.tasks.score.state.file import Arrays

RECENT, MOST_ROWS, MOST_STRETCHES = 2 * WEEK, 1 << 20, 1 << 16
ROW = np.dtype([("time", np.int64), ("owner", np.uint32), ("digest", np.uint32)])
"""Without a date, `time` is UNDATED plus the row's number. A `digest` of 0 stands for any readings."""
UNDATED = NO_TIME + 1
_ODD = np.uint64(0x9E3779B97F4A7C15)


def owner_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogateescape"))


class Seen:
    """`digested` says which readings the saved digests are of. `rows_passed` counts the known rows."""

    def __init__(self, scorer: Scorer, inputs: Inputs, digested: Any, saved: Arrays) -> None:
        self._inputs, self._reach, reading = (
            inputs,
            int(scorer.paces.longest.max()),
            scorer.schema.fill(inputs.options),
        )
        self._digested = [sorted(scorer.schema.features), sorted(reading.mute), sorted(reading.missing)]
        self._order = np.argsort(scorer.schema.features)
        rows = saved.get("rows", np.empty(0, ROW)).copy()
        if digested != self._digested:
            rows["digest"] = 0
        self._earlier, self._own = [_Rows(rows)], list[np.ndarray]()
        self._stretches = self._known_stretches = saved.get("stretches", np.empty(0, SPAN))
        self._number, self._chain, self.rows_passed = -1, np.zeros(1, np.uint64), 0

    def new_rows(self, number: int, batch: Batch) -> Batch:
        """A batch without the rows that an earlier input or run has had."""
        if number != self._number:
            self._end_input()
            self._number, self._chain = number, np.zeros(1, np.uint64)
        name, dated = batch.source.name, Clock.of(batch).dated
        if not len(batch) or not (dated or name in self._inputs.growing):
            return batch
        rows = self._rows(batch, dated)
        known = self._known(_Rows(rows))
        self._own.append(rows[~known] if known.any() else rows)
        if sum(map(len, self._own)) > 2 * MOST_ROWS:
            self._own = [self._recent(np.concatenate(self._own), NO_TIME)]
        self.rows_passed += int(known.sum())
        return batch.take(np.flatnonzero(~known)) if known.any() else batch

    def _end_input(self) -> None:
        if self._own:
            self._earlier, self._own = [*self._earlier, _Rows(np.concatenate(self._own))], []
        if sum(len(each.rows) for each in self._earlier) > 2 * MOST_ROWS:
            self._earlier = [
                _Rows(self._recent(np.concatenate([each.rows for each in self._earlier]), NO_TIME))
            ]
        self._known_stretches = self._stretches

    def _rows(self, batch: Batch, dated: bool) -> np.ndarray:
        rows, source, digests = np.empty(len(batch), ROW), batch.source, np.zeros(len(batch), np.uint64)
        for column in self._order:
            digests ^= batch.features[:, column].astype(np.float64, copy=False).view(np.uint64)
            digests *= _ODD
            digests ^= digests >> np.uint64(29)
        if dated and batch.parsed_times:
            indices, names = group_codes(batch.table, source.by_columns) if source.by else (0, [""])
            rows["owner"], ticks = (
                np.array(list(map(owner_of, names)), np.uint32)[indices],
                batch.parsed_times.ticks,
            )
            rows["time"] = np.where(ticks == NO_TIME, UNDATED + batch.rows, ticks)
        else:
            digests = self._chain = np.cumsum(digests) + self._chain[-1]
            rows["owner"], rows["time"] = owner_of(source.name), UNDATED + batch.rows
        rows["digest"] = (digests * _ODD >> np.uint64(32)) | np.uint64(1)
        return rows

    def _known(self, new: "_Rows") -> np.ndarray:
        known, times = np.zeros(len(new.rows), bool), new.rows["time"]
        if near := [each.within(new.first, new.last) for each in self._earlier if each.may_hold(new)]:
            keys = _keys(np.concatenate(near))
            known = np.isin(_keys(new.rows), keys) | np.isin(_keys(new.rows, with_readings=False), keys)
        stretches = self._known_stretches[self._known_stretches["end"] >= new.first]
        for owner in new.owners & set(stretches["group"].tolist()):
            own, at = stretches[stretches["group"] == owner], np.flatnonzero(new.rows["owner"] == owner)
            known[at] |= np.searchsorted(own["start"], times[at], "right") > np.searchsorted(
                own["end"], times[at]
            )
        return known

    def _recent(self, rows: np.ndarray, since: int) -> np.ndarray:
        """The latest of some rows. The others, and those before `since`, join the stretches."""
        dated = rows["time"] > NO_TIME // 2
        old = (dated & (rows["time"] < since)) | (np.arange(len(rows)) < len(rows) - MOST_ROWS)
        owners, times = rows["owner"][old & dated], rows["time"][old & dated]
        order = np.argsort(owners, kind="stable")
        owners, times = owners[order], times[order]
        steps = np.diff(times)
        edges = np.flatnonzero(
            np.r_[True, (steps < 0) | (steps > self._reach) | (np.diff(owners) > 0), len(times) > 0]
        )
        spans = np.zeros(len(edges) - 1, SPAN)
        spans["group"], spans["start"], spans["end"] = (
            owners[edges[:-1]],
            times[edges[:-1]],
            times[edges[1:] - 1],
        )
        spans = np.concatenate([self._stretches, spans])
        spans, firsts, ends = united(spans, spans["group"], self._reach)
        self._stretches = spans[firsts]
        self._stretches["end"] = ends
        self._stretches = self._stretches[np.sort(np.argsort(ends, kind="stable")[-MOST_STRETCHES:])]
        return rows[~old]

    def saved(self, newest: int | None) -> tuple[Any, Arrays]:
        """The arguments for the next run's, whose rows have reached the time `newest`."""
        self._end_input()
        rows = self._recent(
            np.concatenate([each.rows for each in self._earlier]),
            NO_TIME if newest is None else newest - RECENT,
        )
        return self._digested, {"rows": rows, "stretches": self._stretches}


class _Rows:
    """Some rows, with what tells at a glance that others are not among them."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, times, owners = rows, rows["time"], rows["owner"]
        self.first, self.last = int(times.min(initial=1 << 62)), int(times.max(initial=NO_TIME))
        self.owners = set(owners[:1].tolist() if (owners == owners[:1]).all() else np.unique(owners).tolist())

    def may_hold(self, other: "_Rows") -> bool:
        return (
            self.first <= other.last and other.first <= self.last and not self.owners.isdisjoint(other.owners)
        )

    def within(self, first: int, last: int) -> np.ndarray:
        return self.rows[(self.rows["time"] >= first) & (self.rows["time"] <= last)]


def _keys(rows: np.ndarray, with_readings: bool = True) -> np.ndarray:
    keys = rows["time"].view(np.uint64) * _ODD
    return (keys ^ keys >> np.uint64(29)) * _ODD ^ (
        rows["owner"].astype(np.uint64) << np.uint64(32) | rows["digest"] * with_readings
    )
