"""Which of a fleet's groups each row belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.tables import Batch
from gpu_iforest.tables.names import group_codes

MAX_GROUPS = 5000
UNSEEN = -1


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


@dataclass(frozen=True)
class Runs:
    """Rows laid out group after group, each group in row order. Those of no group are left out.

    order    the row at each place, or None where no row has moved
    groups   the groups that have rows
    bounds   (groups + 1,): where each one starts, and the last one ends
    """

    order: np.ndarray | None
    groups: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray) -> "Runs":
        if not len(groups):
            return cls(None, groups, np.zeros(1, np.intp))
        if groups.min() == groups.max() != UNSEEN:
            return cls(None, groups[:1], np.array([0, len(groups)]))
        counts = np.bincount(groups + 1)
        present = np.flatnonzero(counts[1:])
        order = np.argsort(groups, kind="stable")[counts[0] :]
        return cls(order, present, np.concatenate([[0], np.cumsum(counts[1:][present])]))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def gathered(self, values: np.ndarray) -> np.ndarray:
        """(rows,) or column-major (rows, features) values in this layout."""
        return values if self.order is None else np.take(values.T, self.order, axis=-1, mode="clip").T

    def scattered(self, values: np.ndarray, rows: int, fill: float) -> np.ndarray:
        """(places,) values back in the order of `rows` rows, with `fill` for those of no group."""
        if self.order is None:
            return values
        result = np.full(rows, fill, values.dtype)
        result[self.order] = values
        return result

    def slices(self) -> list[tuple[int, slice]]:
        """Each group and its places."""
        spans = (slice(*ends) for ends in pairwise(self.bounds.tolist()))
        return list(zip(self.groups.tolist(), spans, strict=True))

    def run_at(self, places: np.ndarray) -> np.ndarray:
        """The index among `groups` of each of some places."""
        return np.searchsorted(self.bounds, places, "right") - 1

    def each(self, by_group: np.ndarray) -> Any:
        """From a value for every group, one for every place. A lone group's is left to broadcast."""
        own = by_group[self.groups]
        return own if len(own) == 1 else np.repeat(own, self.sizes, axis=0)
