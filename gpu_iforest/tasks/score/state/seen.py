"""Which rows have been scored before.

A row is known by its machine, its time and seven digits of each reading but those that --every holds over.
After two weeks, or a million later rows, only the stretches of time that such rows filled are kept. In a file
without dates, a row is known by the file and all the rows up to it. A line that had no line end is also
known by its number, as it may grow.
"""

import zlib
from typing import Any

import numpy as np

from gpu_iforest.health.silence import SPAN, united
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.readings import Clock
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import Batch
from gpu_iforest.tables.names import group_codes
from gpu_iforest.tasks.score.state.file import Arrays
from gpu_iforest.ticks import NO_TIME, WEEK, YEAR

RECENT, MOST_ROWS, MOST_STRETCHES = 2 * WEEK, 1 << 20, 1 << 16
ROW = np.dtype([("time", np.int64), ("owner", np.uint32), ("digest", np.uint32)])
"""In a file without dates, `time` is NO_TIME + 1 + the row's number. A `digest` of 0 is any readings."""
CLOCK_SET = 31 * YEAR
"""Clocks restart at 1970, 1980 or 2000, so a time before 2001 never tells a row by itself."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


def owner_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogateescape"))


class Seen:
    """`digested` says which readings the saved digests are of. `rows_passed` counts the known rows."""

    def __init__(self, scorer: Scorer, inputs: Inputs, digested: Any, saved: Arrays) -> None:
        schema, reading = scorer.schema, scorer.schema.fill(inputs.options)
        self._inputs, self._reach = inputs, int(scorer.paces.longest.max())
        self._digested = [sorted(schema.features), sorted(reading.mute), sorted(reading.missing)]
        self._digested += [[reading.every]] if reading.every else []
        self._order = np.argsort(schema.features)
        rows = saved.get("rows", np.empty(0, ROW))
        if digested != self._digested:
            rows = rows[rows["time"] > CLOCK_SET]
            rows["digest"] = 0
        self._earlier, self._own, self._is_full = [_Rows(rows)], list[np.ndarray](), len(rows) >= MOST_ROWS
        self._stretches = self._known_stretches = saved.get("stretches", np.empty(0, SPAN))
        self._number, self._known_until, self._chain, self.rows_passed = -1, 0, np.zeros(1, np.uint64), 0

    def new_rows(self, number: int, batch: Batch) -> Batch:
        """A batch without the rows that an earlier input or run has had."""
        name, dated = batch.source.name, Clock.of(batch).dated
        if not len(batch) or not (dated or name in self._inputs.growing):
            return batch
        if number != self._number:
            self._end_input()
            self._known_until = self._last_known(name) if self._is_full and not dated else 0
            self._number, self._chain = number, np.zeros(1, np.uint64)
        rows = self._rows(batch, dated)
        known = self._known(rows) | (batch.rows <= self._known_until)
        self._own.append(rows[~known] if known.any() else rows)
        after_known = np.flatnonzero(known[:-1] > known[1:]) + 1
        by_number = rows[at := np.append(after_known, batch.rows.argmax())]
        by_number["digest"] = 2 * batch.rows[at]  # Those of readings are odd.
        known[after_known] = self._known(by_number[:-1])
        self._own += [by_number[-1:]] if batch.ends_open else []
        if sum(map(len, self._own)) > 2 * MOST_ROWS:
            self._own = [self._latest(self._own)]
        self.rows_passed += int(known.sum())
        return batch.take(np.flatnonzero(~known)) if known.any() else batch

    def _last_known(self, name: str) -> int:
        """The number of the last known row of a file without dates. It vouches for those now forgotten."""
        batches = map(Batch.without_early, self._inputs.batches(name))
        known = (each.rows[self._known(self._rows(each, False))] for each in batches)
        return max(int(numbers.max(initial=0)) for numbers in known)

    def _end_input(self) -> None:
        if self._own:
            self._earlier, self._own = [*self._earlier, _Rows(np.concatenate(self._own))], []
        if sum(len(each.rows) for each in self._earlier) > 2 * MOST_ROWS:
            self._earlier = [_Rows(self._latest([each.rows for each in self._earlier]))]
        self._known_stretches, self._chain = self._stretches, np.zeros(1, np.uint64)

    def _rows(self, batch: Batch, dated: bool) -> np.ndarray:
        rows, source, digests = np.empty(len(batch), ROW), batch.source, np.zeros(len(batch), np.uint64)
        stale = batch.stale
        own = batch.features if stale is None else np.where(source.by_feature(stale), np.nan, batch.features)
        for column in self._order:
            with np.errstate(over="ignore"):
                digests ^= own[:, column].astype(np.float32).view(np.uint32)
            digests *= _ODD
            digests ^= digests >> np.uint64(29)
        if dated and batch.parsed_times:
            indices, names = group_codes(batch.table, source.by_columns) if source.by else (0, [""])
            rows["owner"] = np.array(list(map(owner_of, names)), np.uint32)[indices]
            rows["time"] = batch.parsed_times.ticks
        elif len(batch):
            digests = self._chain = np.cumsum(digests) + self._chain[-1]
            rows["owner"], rows["time"] = owner_of(source.name), NO_TIME + 1 + batch.rows
        rows["digest"] = (digests * _ODD >> np.uint64(32)) | np.uint64(1)
        return rows

    def _known(self, rows: np.ndarray) -> np.ndarray:
        new, known = _Rows(rows), np.zeros(len(rows), bool)
        if near := [each.within(new.first, new.last) for each in self._earlier if each.may_hold(new)]:
            keys = _keys(np.concatenate(near))
            # NumPy 2.0's other way, by a table, overflows on keys above 2**63.
            known |= np.isin([_keys(rows), _keys(rows, with_readings=False)], keys, kind="sort").any(axis=0)
        stretches = self._known_stretches[self._known_stretches["end"] >= new.first]
        for owner in new.owners & set(stretches["group"].tolist()):
            own, at = stretches[stretches["group"] == owner], np.flatnonzero(rows["owner"] == owner)
            times = rows["time"][at]
            known[at] |= np.searchsorted(own["start"], times, "right") > np.searchsorted(own["end"], times)
        return known

    def _latest(self, parts: list[np.ndarray], since: int = NO_TIME) -> np.ndarray:
        """The latest of some rows. The others, and those before `since`, join the stretches."""
        rows = np.concatenate(parts)
        dated = rows["time"] > CLOCK_SET
        gone = (dated & (rows["time"] < since)) | (np.arange(len(rows)) < len(rows) - MOST_ROWS)
        old = rows[gone & dated]
        order = np.argsort(old["owner"], kind="stable")
        owners, times = old["owner"][order], old["time"][order]
        steps = np.diff(times)
        breaks = (steps < 0) | (steps > self._reach) | (np.diff(owners) > 0)
        edges = np.flatnonzero(np.r_[True, breaks, len(times) > 0])
        spans = np.zeros(len(edges) - 1, SPAN)
        spans["group"] = owners[edges[:-1]]
        spans["start"], spans["end"] = times[edges[:-1]], times[edges[1:] - 1]
        spans = np.concatenate([self._stretches, spans])
        spans = united(spans, spans["group"], self._reach)
        self._stretches = spans[np.sort(np.argsort(spans["end"], kind="stable")[-MOST_STRETCHES:])]
        return rows[~gone]

    def saved(self, newest: int | None) -> tuple[Any, Arrays]:
        """The arguments for the next run's, whose rows have reached the time `newest`."""
        rows = self._latest([*(each.rows for each in self._earlier), *self._own], (newest or 0) - RECENT)
        return self._digested, {"rows": rows, "stretches": self._stretches}


class _Rows:
    """Some rows, with what tells at a glance that others are not among them."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, times, owners = rows, rows["time"], rows["owner"]
        self.first, self.last = int(times.min(initial=1 << 62)), int(times.max(initial=NO_TIME))
        self.owners = set(owners[:1].tolist() if (owners == owners[:1]).all() else np.unique(owners).tolist())

    def may_hold(self, other: "_Rows") -> bool:
        return self.first <= other.last and other.first <= self.last and bool(self.owners & other.owners)

    def within(self, first: int, last: int) -> np.ndarray:
        return self.rows[(self.rows["time"] >= first) & (self.rows["time"] <= last)]


def _keys(rows: np.ndarray, with_readings: bool = True) -> np.ndarray:
    keys = rows["time"].view(np.uint64) * _ODD
    owners = rows["owner"].astype(np.uint64) << np.uint64(32)
    return (keys ^ keys >> np.uint64(29)) * _ODD ^ (owners | rows["digest"] * with_readings)
