"""What is counted as rows are scored: for each group, each input, and each sensor beside its reference."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa

from gpu_iforest.health.attribution import measured_range
from gpu_iforest.pipeline.readings import UNSEEN, Readings
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.tables import texts, to_arrow
from gpu_iforest.tables.names import group_codes
from gpu_iforest.ticks import DAY, NO_TIME

NAMED_UNSEEN = 100  # A wrong --by column could have as many names as rows.
ROWS = ("rows", "scored", "alerts", "left_out", "without_past", "unknown_context")
"""Of the rows that have a group: all, those with a score, and so on."""
_OF_PART = ("input", "group", "places", "watched", "last")  # the fields of counts that have no total


class Tally:
    """`total` has a record for each group. With `ranges`, each sensor is set beside its reference.

    by_input   each input's rows and alerts
    unseen     the rows under each name that the model lacks
    strangers  by such a name and a date: the rows, the first time and the last
    """

    def __init__(self, scorer: Scorer, ranges: bool = False) -> None:
        self._scorer, features = scorer, scorer.model.features
        ranged = [("outside", np.int64), ("low", float), ("high", float)] * ranges
        totals: list[tuple] = [(name, np.int64) for name in ROWS]
        totals += [(name, kind, (features,)) for name, kind in [("missing", np.int64), *ranged]]
        self._type = np.dtype([*((name, np.int64) for name in _OF_PART), *totals])
        self.total = np.zeros(len(scorer.detectors), totals)
        self._ranges = np.stack([*map(measured_range, scorer.detectors)]) if ranges else None
        if ranges:
            self.total["low"] = self.total["high"] = np.nan
        self.by_input = {"rows": Counter[int](), "alerts": Counter[int]()}
        self.bad_cells, self.unseen = Counter[str](), Counter[str]()
        self.strangers: dict[tuple[str, int], tuple[int, int, int]] = {}

    def observe(self, block: Scored, missing: np.ndarray, masks: dict) -> dict[str, np.ndarray]:
        """`missing` is (features, places). The `masks` are those of the ROWS that a block doesn't hold."""
        bounds = block.parts.bounds
        counts = block.table(self._type, bounds[:-1])
        counts["rows"], counts["last"] = np.diff(bounds), block.times[bounds[1:] - 1]
        for name, mask in (masks | {"alerts": block.alerts, "left_out": block.skipped}).items():
            counts[name] = _counted(mask, bounds)
        counts["scored"] = counts["rows"] - _counted(np.isnan(block.scores), bounds)
        for feature in np.flatnonzero(missing.any(axis=1)):
            counts["missing"][:, feature] = _counted(missing[feature] & ~block.skipped, bounds)
        if self._ranges is not None and len(counts):
            counts["low"] = np.fmin.reduceat(block.measured.T, bounds[:-1], axis=1).T
            counts["high"] = np.fmax.reduceat(block.measured.T, bounds[:-1], axis=1).T
            low, high = self._ranges[counts["group"]].swapaxes(0, 1)
            for part in np.flatnonzero(((counts["low"] < low) | (counts["high"] > high)).any(axis=1)):
                readings = block.measured[bounds[part] : bounds[part + 1]]
                counts["outside"][part] = ((readings < low[part]) | (readings > high[part])).sum(axis=0)
        bad = [(at, *each) for at, batch in block.readings.batches for each in batch.bad_cells.items()]
        return {"counts": counts, "bad_cells": _named(bad, "cells"), "unseen": _unseen(block.readings)}

    def update(self, tables: dict[str, np.ndarray]) -> None:
        counts, total = tables["counts"], self.total
        for name in total.dtype.names or ():
            {"low": np.fmin, "high": np.fmax}.get(name, np.add).at(total[name], counts["group"], counts[name])
        numbers, owners = np.unique(counts["input"], return_inverse=True)
        for name, counter in self.by_input.items():
            sums = np.bincount(owners, counts[name]).astype(int)
            counter.update(dict(zip(numbers.tolist(), sums.tolist(), strict=True)))
        for _, name, cells in tables["bad_cells"].tolist():
            self.bad_cells[name] += cells
        for number, name, rows, first, last in tables["unseen"].tolist():
            self.by_input["rows"][number] += rows
            if name in self.unseen or len(self.unseen) < NAMED_UNSEEN:
                self.unseen[name] += rows
                before, start, end = self.strangers.get((name, first // DAY), (0, first, last))
                self.strangers[name, first // DAY] = before + rows, min(start, first), max(end, last)

    @property
    def missing(self) -> np.ndarray:
        """(groups, features): the readings missing from rows that aren't left out, but for muted ones."""
        return self.total["missing"] * ~self._scorer.muted

    def sensors(self, led: np.ndarray) -> pa.Table:
        """A row for each sensor of each group. What isn't known is null, as are the ranges of states."""
        assert self._ranges is not None
        model, schema, total = self._scorer.model, self._scorer.schema, self.total
        watched = total["rows"] - total["left_out"]
        ranges = np.stack([*self._ranges.swapaxes(0, 1), total["low"], total["high"]])
        ranges[..., list(schema.state_features.known)] = np.nan
        figures = dict(zip(("reference_low", "reference_high", "low", "high"), ranges, strict=True))
        with np.errstate(invalid="ignore"):
            read = np.where(self._scorer.muted, np.nan, watched[:, None])
            figures["outside_share"] = (total["outside"] / (read - total["missing"])).round(6)
            figures["missing_share"] = (total["missing"] / read).round(6)
            figures["alert_share"] = (led / led.sum(axis=1)[:, None]).round(6)
        group, sensor = np.indices(led.shape).reshape(2, -1)
        columns = {"group": texts(model.detectors).take(to_arrow(group))} if model.by else {}
        columns |= {"sensor": texts(schema.sensors).take(to_arrow(sensor)), "rows": to_arrow(watched[group])}
        for name, each in figures.items():
            columns[name] = to_arrow(each[group, sensor], np.isnan(each[group, sensor]))
        return pa.Table.from_arrays(list(columns.values()), list(columns))


def _counted(mask: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many are set between each pair of bounds."""
    if len(bounds) == 2:
        return np.array([np.count_nonzero(mask)])
    return np.diff(np.searchsorted(np.flatnonzero(mask), bounds))


def _named(records: list[tuple], *numbers: str) -> np.ndarray:
    """A table of an input's number, a name, and some whole `numbers`."""
    name = "name", f"U{max((len(record[1]) for record in records), default=0) + 1}"
    return np.array(records, [("input", np.int64), name, *((each, np.int64) for each in numbers)])


def _unseen(readings: Readings) -> np.ndarray:
    """The rows of each name that the model lacks, on each date."""
    records = []
    for number, batch, span in readings.spans():
        if len(at := np.flatnonzero(readings.groups[span] == UNSEEN)):
            indices, names = group_codes(batch.take(at).table, batch.source.by_columns)
            indices, times = np.minimum(indices, NAMED_UNSEEN), readings.ticks[span][at]
            times[times == NO_TIME] = max(times.max(), 0)
            order = np.lexsort((times, indices))
            indices, times = indices[order], times[order]
            starts = np.flatnonzero(np.r_[True, (np.diff(indices) > 0) | (np.diff(times // DAY) != 0), True])
            for start, end in pairwise(starts):
                records.append((number, names[indices[start]][:200], end - start, *times[[start, end - 1]]))
    return _named(records, "rows", "first", "last")
