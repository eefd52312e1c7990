"""Whether rows run newest first, and turning those that do. Only the outputs turn them back."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from gpu_iforest.tables.cells.times import Clock
from gpu_iforest.tables.pieces import Spool
from gpu_iforest.tables.reader import Batch, Sample

AS_GIVEN, TURNED = slice(None), slice(None, None, -1)
GLANCE = 500  # rows, which nearly always show the order


def time_order(openings: Iterable[np.ndarray]) -> slice:
    """What puts rows oldest first, from ever longer `openings` of their times: the first may all be equal."""
    for times in openings:
        falls, rises = np.count_nonzero(times[1:] < times[:-1]), np.count_nonzero(times[1:] > times[:-1])
        if falls + rises > 11 or (rises > 1 and not falls):
            break
    return TURNED if falls > 10 * rises else AS_GIVEN


def order_of(sample: Sample, clock: Clock | None) -> slice:
    """The `time_order` of an input."""
    openings = (sample.head[:rows] if rows else sample.table for rows in (GLANCE, len(sample.head), None))
    return time_order(clock.times(each).instants for each in openings) if clock else AS_GIVEN


def oldest_first(batches: Iterator[Batch]) -> Iterator[Batch]:
    """An input's batches. Those of a newest-first one are turned round, by way of a temporary file."""
    for first in batches:
        if first.source.order == AS_GIVEN:
            yield from chain([first], batches)
            return
        for batch in reversed(Spool(vars(each) | {"source": None} for each in chain([first], batches))):
            turned = Batch(**batch | {"source": first.source, "progress": None})
            yield turned.take(np.arange(len(turned))[TURNED].copy())
