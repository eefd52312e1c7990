"""The earlier rows that a series needs in order to start partway, on a worker or after skipped inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.readings import UNSEEN, Part, Readings, Series, last_rows
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import Batch

STREAK = 128  # alerts in a row. No rule tells a longer run from this.


@dataclass(frozen=True, kw_only=True)
class LeadIn(Readings):
    """Rows that may still take held values from earlier ones, and so pass or fail --where.

    fails    (rows, conditions): which of --where each row fails, as far as is known
    unheard  as in a batch: (rows, features and then tested columns)
    early    whether it lies before --since
    tags     by group, the last text of each tested tag that is no sensor
    """

    fails: np.ndarray
    unheard: np.ndarray
    early: np.ndarray
    tags: dict[int, dict[str, str]]

    @classmethod
    def of(cls, block: Readings) -> "LeadIn":
        source, tags = block.batches[0][1].source, dict[int, dict[str, str]]()
        unheard = np.zeros((len(block), block.values.shape[1] + len(source.tested)), bool, order="F")
        early = np.zeros(len(block), bool)
        for _, batch, span in block.spans():
            unheard[span] = False if batch.unheard is None else batch.unheard
            early[span] = False if batch.early is None else batch.early
            for group, row in last_rows(block.groups[span]).items() if batch.source.tags else ():
                tags.setdefault(group, {}).update(batch.heard_tags(row))
        fails = block.gathered(lambda batch: batch.source.failing(batch).T)
        return cls(**vars(block), fails=fails, unheard=unheard, early=early, tags=tags)

    def after(self, earlier: "LeadIn") -> "LeadIn":
        """Both as one."""
        both, groups = LeadIn.joined([earlier, self]), earlier.tags.keys() | self.tags.keys()
        return replace(both, tags={g: earlier.tags.get(g, {}) | self.tags.get(g, {}) for g in groups})

    def filled(self) -> "LeadIn":
        """With each unheard cell taken from its group's last row that has it."""
        if not self.unheard.any():
            return self
        runs, rows = Runs.of(self.groups), self.take(np.arange(len(self)))
        order, firsts = runs.gathered(np.arange(len(self))), np.repeat(runs.bounds[:-1], runs.sizes)
        columns = [*rows.values.T, *rows.fails.T]
        for column in np.flatnonzero(self.unheard.any(axis=0)):
            unheard = self.unheard[order, column]
            heard = np.maximum.accumulate(np.where(unheard, -1, np.arange(len(order))))
            at = np.flatnonzero(unheard & (heard >= firsts))
            rows.unheard[order[at], column] = False
            for cells in columns[column : column + 1]:  # There are none for --limit.
                cells[order[at]] = cells[order[heard[at]]]
        return replace(rows, failed=np.logical_or.reduce(rows.fails, axis=1))


class _AsRead(Series):
    """It keeps the rows before --since, and holds nothing from one input to the next."""

    def _following(self, number: int, batch: Batch) -> tuple[Batch, dict[int, np.ndarray]]:
        return batch, {}


def lead_in(scorer: Scorer, inputs: Inputs, parts: Sequence[Part]) -> LeadIn | None:
    """The rows of some `parts` that later ones depend on. They are read from the end, as far as need be."""
    options, found, count = scorer.schema.fill(inputs.options), None, 1
    while parts:
        blocks = _AsRead(inputs, scorer.groups, "Finding the past").blocks(parts[-count:])
        found = chained(scorer, filter(None, (chained(scorer, map(LeadIn.of, blocks)), found)))
        parts, count = parts[:-count], 2 * count
        if found and (found.opens or _suffices(scorer, found, bool(options.settle))):
            break
    return found


def _suffices(scorer: Scorer, rows: LeadIn, settles: bool) -> bool:
    counts = np.bincount(rows.groups[~rows.early], minlength=len(scorer.detectors))
    stopped = len(np.unique(rows.groups[rows.failed])) == len(counts)
    complete = not rows.unheard.any()
    return bool(counts.min() >= scorer.preparer.reach + STREAK) and (stopped or not settles) and complete


def chained(scorer: Scorer, blocks: Iterable[LeadIn]) -> LeadIn | None:
    """Each group's latest rows among consecutive `blocks`, after the last that failed --where or yet may."""
    found = None
    for block in blocks:
        block = (block.after(found) if found and not block.opens else block).filled()
        runs, kept = Runs.of(np.where(block.early, UNSEEN, block.groups)), np.zeros(len(block), bool)
        ages = np.repeat(runs.bounds[1:], runs.sizes) - np.arange(runs.bounds[-1])
        kept[runs.gathered(np.arange(len(block)))[ages <= scorer.preparer.reach + STREAK]] = True
        unsure = block.unheard[:, block.values.shape[1] :][:, : block.fails.shape[1]]
        for among in ((block.fails & ~unsure).any(axis=1) & ~kept, *(unsure.T & ~kept), block.early):
            kept[list(last_rows(block.groups, among).values())] = True
        found = block.take(np.flatnonzero(kept))
    return found


def go_on_from(scorer: Scorer, rows: LeadIn | None) -> None:
    """Make a lead-in the scorer's past."""
    scorer.restart()
    if rows:
        past, stops = scorer.preparer.past, last_rows(rows.groups, rows.early & rows.failed)
        past["failed"].update((group, rows.ticks[[row]]) for group, row in stops.items())
        scorer.score(rows.take(np.flatnonzero(~rows.early)))
        past["held"].update((group, rows.values[[row]]) for group, row in last_rows(rows.groups).items())
        past["tags"].update((group, np.array([*each.items()], str)) for group, each in rows.tags.items())
