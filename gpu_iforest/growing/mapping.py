"""Passing rows on the host through a column map."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_iforest.arrays import dense
from gpu_iforest.maps.base import Mapper

CHUNK_CELLS = 1 << 17


def mapped_chunks(
    mapper: Mapper, rows: Any, history: int = 0, first: int = 0
) -> Iterator[tuple[int, np.ndarray]]:
    """From row `first`, each bounded chunk's first row number and its columns. `history` is the map's."""
    step = max(16, 4 * history, CHUNK_CELLS // rows.shape[1])
    for start in range(first, rows.shape[0], step):
        earlier = min(start, history)
        with np.errstate(over="ignore", invalid="ignore"):
            columns = mapper(dense(rows[start - earlier : start + step]).astype(np.float64))
        yield start, columns[earlier:]


def mapped(mapper: Mapper, rows: Any, history: int = 0) -> np.ndarray:
    return np.concatenate([columns for _, columns in mapped_chunks(mapper, rows, history)])
