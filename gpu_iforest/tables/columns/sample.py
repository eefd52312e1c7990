"""The view of an input from which its columns are worked out. Looking changes nothing in its reader."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_iforest.tables.cells.arrays import codes, flat
from gpu_iforest.tables.cells.numbers import NumberFormat
from gpu_iforest.tables.names import Names
from gpu_iforest.tables.reader import Reader

_BARE = re.compile(r" *[-+]?[0.,]*[1-9][\d.,]* *")
"""A number with no unit after it. Zero is often written so in any column."""
Opener = Callable[[], AbstractContextManager["Sample"]]
"""Opens another of a job's inputs."""


class Sample:
    """An input's first rows, its `head`; and, read only when asked for, a `table` spread through it."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.head, self.names = reader, reader.head, Names(reader.names)
        self.named = any(reader.header)
        self._values: dict[tuple[str, bool], np.ndarray] = {}

    @cached_property
    def table(self) -> pa.Table:
        return self.reader.sample()

    @cached_property
    def numbers(self) -> NumberFormat:
        """How the `table` writes its numbers."""
        return self.reader.numbers.settled_by(self.table.columns)

    def values(self, name: str, first: bool = False) -> np.ndarray:
        """A column of the `table`, or its `first` rows, as float64: NaN where a cell is no plain number."""
        if (name, first) not in self._values:
            numbers = self.reader.numbers if first else self.numbers
            self._values[name, first] = numbers.sampled(self.head[name][:200] if first else self.table[name])
        return self._values[name, first]

    def holds(self, name: str, low: int, high: int, whole: bool = True) -> bool:
        """Whether a column has numbers in a range, but for a garbled few. The first rows give a quick no."""
        for first in (True, False):
            values = (values := self.values(name, first))[np.isfinite(values)]
            if ((values >= low) & (values <= high) & ~(whole & (values % 1 > 0))).sum() <= 0.98 * len(values):
                return False
        return True

    def all_rows(self) -> Iterator[pa.Table]:
        """Every row as it is written; of a stream, only the `table`."""
        if self.reader.complete or not self.reader.rereadable:
            yield self.table
            return
        with closing(self.reader.batches((), self.reader.numbers)) as batches:
            yield from (batch.table for batch in batches)

    def units(self, sensors: Sequence[str], known: Sequence[str] = ()) -> dict[str, str]:
        """Each sensor's unit, if it has one: that which is `known` from a model, or that of its own cells."""
        numbers, units = self.reader.numbers, dict(zip(sensors, known, strict=False))
        for name in sensors if len(self.head) else ():
            # Patterns are slow, so a column whose first cell is a bare number is skipped.
            cells = self.head[name]
            if not (units.get(name) or _BARE.fullmatch(str(cells[0]))) and flat(cells).type == pa.string():
                found = numbers.unit_of(cells)
                units[name] = (numbers.unit_of(self.table[name]) if found is None else found) or ""
        return {name: unit for name, unit in units.items() if unit}


def runs_one_way(values: np.ndarray, strays: float = 0.05, changes: int = 3) -> bool:
    """Whether numbers rise, or fall, but for a share of `strays`; and do so in a few `changes`, or in all."""
    steps = np.diff(values[np.isfinite(values)])
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    enough = rises + falls >= min(max(len(steps), 1), changes)
    return enough and min(rises, falls) <= strays * max(rises, falls)


def state_cells(table: pa.Table, name: str, missing: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """`codes` for a column of states. Only --missing words are gaps, as Offline may be a state."""
    indices, written = codes(table[name])
    blank = {word.strip().casefold() for word in missing}
    return indices, ["" if cell.casefold() in blank else cell for cell in written]
