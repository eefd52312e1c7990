"""The earlier rows that a series needs in order to start partway, on a worker or after skipped inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.readings import Part, Readings, Series
from gpu_iforest.pipeline.scorer import Scorer

STREAK = 128  # alerts in a row. No rule tells a longer run from this.


def lead_in(scorer: Scorer, inputs: Inputs, parts: Sequence[Part]) -> Readings | None:
    """The rows of some `parts` that later ones depend on. They are read from the end, as far as need be."""
    options, found, count = scorer.schema.fill(inputs.options), None, 1
    while parts:
        blocks = Series(inputs, scorer.groups, "Finding the past").blocks(parts[-count:])
        earlier = chained(scorer, blocks)
        found = chained(scorer, filter(None, (earlier, found)), bool(options.every))
        parts, count = parts[:-count], 2 * count
        if found and (found.opens or _suffices(scorer, found, bool(options.settle), bool(options.every))):
            break
    return found


def _suffices(scorer: Scorer, rows: Readings, settles: bool, holds: bool) -> bool:
    counts = np.bincount(rows.groups, minlength=len(scorer.detectors))
    stopped = len(np.unique(rows.groups[rows.failed])) == len(counts)
    complete = not (holds and np.isnan(rows.values).any())
    return bool(counts.min() >= scorer.preparer.reach + STREAK) and (stopped or not settles) and complete


def chained(scorer: Scorer, blocks: Iterable[Readings], holds: bool = False) -> Readings | None:
    """Each group's latest rows among consecutive `blocks`, after its latest that failed --where.

    If tags hold their values, a block's first gaps are filled from the one before.
    """
    found = None
    for block in blocks:
        if found and not block.opens:
            block = Readings.joined([found, _filled(block, found) if holds else block])
        runs = Runs.of(block.groups)
        kept = (
            np.repeat(runs.bounds[1:], runs.sizes) - np.arange(runs.bounds[-1])
            <= scorer.preparer.reach + STREAK
        )
        failed = np.flatnonzero(runs.gathered(block.failed))
        kept[failed[np.diff(runs.run_at(failed), append=-1) != 0]] = True
        found = block.take(np.sort(runs.gathered(np.arange(len(block)))[kept]))
    return found


def _filled(block: Readings, earlier: Readings) -> Readings:
    values = block.values.copy(order="F")
    for group in np.intersect1d(block.groups, earlier.groups):
        own = values[block.groups == group]
        unheard = np.logical_and.accumulate(np.isnan(own))
        values[block.groups == group] = np.where(unheard, earlier.values[earlier.groups == group][-1], own)
    return replace(block, values=values)


def go_on_from(scorer: Scorer, rows: Readings | None) -> None:
    """Make a lead-in the scorer's past."""
    if rows:
        scorer.score(rows)
        scorer.preparer.past["held"].update(scorer.preparer.past["values"])
