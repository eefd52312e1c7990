"""Consecutive rows of an input, as jobs receive them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpu_iforest.tables.cells.arrays import to_arrow
from gpu_iforest.tables.cells.dates import Times

if TYPE_CHECKING:
    from gpu_iforest.tables.source import Source


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a source. There may be none, as when --since skips a whole block."""

    source: "Source"
    features: np.ndarray
    """(rows, features), column-major, NaN where missing. float32 if every column is, else float64."""
    table: pa.Table
    """The other columns as written, in the input's order; with `keep_features`, all columns."""
    rows: np.ndarray
    """int64 (rows,): each row's number among the input's rows of readings, from 1."""
    bad_cells: dict[str, int]
    """By column, the cells that --bad-cells missing let through."""
    progress: float | None
    """The share of the input that has been read, where its size is known."""
    left_out: np.ndarray | None = None
    """bool (rows,): those that are neither learnt nor scored, as by --where. None if no option asks that."""
    parsed_times: Times | None = None
    """Each row's time. None if the input has no clock."""
    unheard: np.ndarray | None = None
    """bool (rows, features), with --every: the cells before their tag's first reading. None if none is."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray) -> "Batch":
        """The rows at some places, from 0."""
        by_row = {name: getattr(self, name) for name in ("rows", "left_out", "parsed_times", "unheard")}
        taken: Any = {name: values[places] for name, values in by_row.items() if values is not None}
        table = self.table.take(to_arrow(places)) if self.table.num_columns else self.table
        return replace(self, features=self.features.T.take(places, axis=1).T, table=table, **taken)

    def holding(self, earlier: np.ndarray) -> "Batch":
        """The batch with its `unheard` cells taken from `earlier` features, and --where applied to them."""
        if self.unheard is None:
            return self
        features = np.asfortranarray(np.where(self.unheard, earlier, self.features), self.features.dtype)
        held = replace(self, features=features, unheard=self.unheard & np.isnan(features))
        return held if self.left_out is None else replace(held, left_out=self.source.failing(held))

    def written_times(self) -> pa.Array:
        """Each row's time as the input has it. The source must have `time_columns`."""
        return self.source.clock.written(self.table)
