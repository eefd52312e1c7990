"""What --method auto chooses, and why: the temporal forest where the reference allows, else the robust.

In a fleet, a short group needs only 64 rows with a past, if the long groups hold most of the rows. A group
with fewer, or out of order, makes the fleet robust, as do over 16,384 sensors in all, to bound the memory.
The forecast and the threshold come from up to 16,384 rows, in about 32 unbroken stretches.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpu_iforest.detectors.kinds.temporal import ENOUGH_ROWS, FEWEST_ROWS
from gpu_iforest.forest.temporal import MAX_SENSORS
from gpu_iforest.pipeline.pace import NO_TIME
from gpu_iforest.tables import Source
from gpu_iforest.tables.names import listing
from gpu_iforest.tasks.fit.stretches import TimedStretches

FORWARDS = 0.9  # In time order, at least this share of rows are later than the one before.


class Choice(NamedTuple):
    """`reason` follows "because". It is None where the user named the method."""

    method: str
    reason: str | None = None


TEMPORAL = Choice("temporal", "the rows run in time order")
CROWDED = Choice("robust", "there are too many groups to hold a stretch of each one's rows")


def at_first_sight(source: Source, healthy: bool) -> Choice:
    """From the first input's columns. TEMPORAL still depends on the rows."""
    if not healthy:  # The temporal forest sets its limits by the rows' worst spells, faults included.
        return Choice("robust", "the rows may hold lasting faults, which the temporal forest would learn")
    if not source.time_columns:
        return Choice("robust", "there is no time column")
    if len(source.features) > MAX_SENSORS:
        return Choice("robust", f"the temporal forest takes at most {MAX_SENSORS:,} sensors")
    return TEMPORAL


def from_rows(groups: Iterable[tuple[str, TimedStretches]], by: str | None) -> Choice:
    """One kind for a whole fleet. Some groups may be short, if they can be fitted at all."""
    faults: dict[str, list[str]] = {}
    usable = {}
    for name, timed in groups:
        if timed.stretches is None:
            return CROWDED
        usable[name] = int(np.count_nonzero(timed.stretches.with_past))
        if (timed.ticks == NO_TIME).all():
            faults.setdefault("no time can be read", []).append(name)
        elif timed.forwards < FORWARDS:
            faults.setdefault("the rows are not in time order, or repeat their times", []).append(name)
    short = [name for name, rows in usable.items() if rows < ENOUGH_ROWS]
    if 2 * sum(usable[name] for name in short) >= sum(usable.values()):
        faults[f"fewer than {ENOUGH_ROWS} rows follow others without a gap"] = short
    elif tiny := [name for name in short if usable[name] < FEWEST_ROWS]:
        faults[f"fewer than {FEWEST_ROWS} rows follow others without a gap"] = tiny
    for fault, names in faults.items():
        where = f" in {by} {listing(names, 5)}, and a fleet has one kind" if len(names) < len(usable) else ""
        return Choice("robust", fault + where)
    return TEMPORAL
