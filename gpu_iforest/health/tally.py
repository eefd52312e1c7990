"""What is counted as rows are scored: for each group, each input, and each sensor beside its reference."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gpu_iforest.pipeline.pace import DAY, NO_TIME
from gpu_iforest.pipeline.readings import UNSEEN, Clock, Readings
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.severity import reference_range
from gpu_iforest.tables import ReadOptions, texts, to_arrow
from gpu_iforest.tables.names import group_codes
from gpu_iforest.tables.options import muted_places

NAMED_UNSEEN = 100  # A wrong --by column could have as many names as rows.
ROWS = ("rows", "scored", "alerts", "left_out", "without_past", "unknown_context")
"""Of the rows that have a group: all, those with a score, and so on."""


class Tally:
    """`total` has a record for each group. With `ranges`, each sensor is set beside its reference.

    by_input   each input's rows and alerts
    unseen     the rows under each name that the model lacks
    strangers  by such a name and a date: the rows, the first time and the last
    """

    def __init__(self, scorer: Scorer, reading: ReadOptions, ranges: bool = False) -> None:
        self._scorer, features = scorer, scorer.model.features
        ranged = [("outside", np.int64), ("low", float), ("high", float)]
        self._type = np.dtype(
            [(name, np.int64) for name in ("input", "group", "places", "watched", "last", *ROWS)]
            + [(name, kind, (features,)) for name, kind in [("missing", np.int64), *ranged * ranges]]
        )
        self.total = np.zeros(len(scorer.detectors), self._type)
        self._ranges = None
        if ranges:
            self.total["low"] = self.total["high"] = np.nan
            self._ranges = np.stack(
                [
                    each.context.extremes if each.context else reference_range(each)
                    for each in scorer.detectors
                ]
            )
        self._muted = np.zeros((len(scorer.detectors), features), bool)
        for name, places in muted_places(reading, scorer.schema).items():
            self._muted[scorer.groups.numbers[name] if name else slice(None), places] = True
        self.by_input = {"rows": Counter[int](), "alerts": Counter[int]()}
        self.bad_cells, self.unseen = Counter[str](), Counter[str]()
        self.strangers: dict[tuple[str, int], tuple[int, int, int]] = {}

    def observe(self, block: Scored, missing: np.ndarray, **masks: np.ndarray) -> dict[str, np.ndarray]:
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
            counts["low"], counts["high"] = (
                end.reduceat(block.measured.T, bounds[:-1], axis=1).T for end in (np.fmin, np.fmax)
            )
            low, high = self._ranges[counts["group"]].swapaxes(0, 1)
            for part in np.flatnonzero(((counts["low"] < low) | (counts["high"] > high)).any(axis=1)):
                readings = block.measured[bounds[part] : bounds[part + 1]]
                counts["outside"][part] = np.count_nonzero(
                    (readings < low[part]) | (readings > high[part]), axis=0
                )
        bad = [
            (number, name, count)
            for number, batch in block.readings.batches
            for name, count in batch.bad_cells.items()
        ]
        return {"counts": counts, "bad_cells": _named(bad, "cells"), "unseen": _unseen(block.readings)}

    def update(self, tables: dict[str, np.ndarray]) -> None:
        counts, total = tables["counts"], self.total
        for name in total.dtype.names[5:] if total.dtype.names else ():
            {"low": np.fmin, "high": np.fmax}.get(name, np.add).at(total[name], counts["group"], counts[name])
        for name, counter in self.by_input.items():
            numbers, owners = np.unique(counts["input"], return_inverse=True)
            counter.update(
                dict(
                    zip(numbers.tolist(), np.bincount(owners, counts[name]).astype(int).tolist(), strict=True)
                )
            )
        for _, name, cells in tables["bad_cells"].tolist():
            self.bad_cells[name] += cells
        for number, name, rows, first, last in tables["unseen"].tolist():
            self.by_input["rows"][number] += rows
            if name in self.unseen or len(self.unseen) < NAMED_UNSEEN:
                self.unseen[name] += rows
                before = self.strangers.get((name, first // DAY), (0, first, last))
                self.strangers[name, first // DAY] = (
                    before[0] + rows,
                    min(before[1], first),
                    max(before[2], last),
                )

    @property
    def missing(self) -> np.ndarray:
        """(groups, features): the readings missing from rows that aren't left out, but for muted ones."""
        return self.total["missing"] * ~self._muted

    def sensors(self, led: np.ndarray) -> pa.Table:
        """A row for each sensor of each group. What isn't known is null, as are the ranges of states."""
        assert self._ranges is not None
        scorer, total = self._scorer, self.total
        names, groups, watched = (
            scorer.schema.sensors,
            list(scorer.model.detectors),
            total["rows"] - total["left_out"],
        )
        ranges = np.stack([*self._ranges.swapaxes(0, 1), total["low"], total["high"]])
        ranges[..., list(scorer.schema.state_features.known)] = np.nan
        figures = dict(zip(("reference_low", "reference_high", "low", "high"), ranges, strict=True))
        with np.errstate(invalid="ignore"):
            read = np.where(self._muted, np.nan, watched[:, None])
            shares = (
                total["outside"] / (read - total["missing"]),
                total["missing"] / read,
                led / led.sum(axis=1)[:, None],
            )
        figures |= {
            f"{name}_share": each.round(6)
            for name, each in zip(("outside", "missing", "alert"), shares, strict=True)
        }
        group, sensor = np.divmod(np.arange(len(groups) * len(names)), len(names))
        columns = {"group": texts(groups).take(to_arrow(group))} if scorer.model.by else {}
        columns |= {"sensor": texts(names).take(to_arrow(sensor)), "rows": to_arrow(watched[group])}
        columns |= {
            name: to_arrow(each[group, sensor], np.isnan(each[group, sensor]))
            for name, each in figures.items()
        }
        return pa.Table.from_arrays(list(columns.values()), list(columns))


def _counted(mask: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many are set between each pair of bounds."""
    if len(bounds) == 2:
        return np.array([np.count_nonzero(mask)])
    return np.diff(np.searchsorted(np.flatnonzero(mask), bounds))


def _named(records: Iterable[tuple], *numbers: str) -> np.ndarray:
    """A table of an input's number, a name, and some whole `numbers`."""
    records = list(records)
    width = max((len(record[1]) for record in records), default=0) + 1
    return np.array(
        records, [("input", np.int64), ("name", f"U{width}"), *((each, np.int64) for each in numbers)]
    )


def _unseen(readings: Readings) -> np.ndarray:
    """The rows of each name that the model lacks, on each date."""
    records = []
    for number, batch, span in readings.spans():
        if len(at := np.flatnonzero(readings.groups[span] == UNSEEN)):
            indices, names = group_codes(batch.take(at).table, batch.source.by_columns)
            times = (
                readings.ticks[span][at] if readings.clock is not Clock.NONE else np.zeros(len(at), np.int64)
            )
            indices, times = (
                np.minimum(indices, NAMED_UNSEEN),
                np.where(times == NO_TIME, max(times.max(), 0), times),
            )
            order = np.lexsort((times, indices))
            indices, times = indices[order], times[order]
            starts = np.flatnonzero(np.r_[True, (np.diff(indices) > 0) | (np.diff(times // DAY) != 0)])
            ends = np.append(starts[1:], len(at))
            records += [
                (number, names[indices[a]][:200], b - a, times[a], times[b - 1])
                for a, b in zip(starts, ends, strict=True)
            ]
    return _named(records, "rows", "first", "last")
