"""Why one row of a file scores as it does."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpu_iforest.detectors import Model
from gpu_iforest.errors import InputError
from gpu_iforest.pipeline.inputs import Progress, expand_inputs
from gpu_iforest.pipeline.readings import LEFT_OUT_BY, UNSEEN
from gpu_iforest.pipeline.scorer import Scored, Scorer
from gpu_iforest.review.readings import NOTABLE_SHARE, Reading, readings
from gpu_iforest.review.tracing import Trace, trace
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tables.cells.arrays import trimmed
from gpu_iforest.tables.names import group_codes
from gpu_iforest.tasks.last import opened
from gpu_iforest.wording import aligned, counted


@dataclass(frozen=True)
class Explained:
    """`sensors` has the largest share first. `path` is None where the trees don't split on readings."""

    row: int
    time: str | None
    group: str | None
    anomaly_score: float
    threshold: float
    is_anomaly: bool
    sensors: list[Reading]
    path: Trace | None

    def to_dict(self) -> dict[str, Any]:
        """JSON has no NaN or infinity: the one becomes null, and the other text."""
        spelled = {"Infinity": "inf", "-Infinity": "-inf"}
        return json.loads(json.dumps(asdict(self)), parse_constant=spelled.get)

    def lines(self) -> Iterator[str]:
        about = ", ".join(filter(None, (self.time, self.group)))
        verdict = "an alert, above" if self.is_anomaly else "no alert, as it is not above"
        row = f"Row {self.row}{about and f' ({about})'}"
        yield f"{row} scores {self.anomaly_score:.3f}: {verdict} the threshold of {self.threshold:.3f}."
        top = [each for each in self.sensors if each.share >= NOTABLE_SHARE] or self.sensors[:1]
        named = (f"{each.sensor} {each.share:.0%}{f' ({each.view})' * bool(each.view)}" for each in top)
        yield f"Top sensors: {', '.join(named)}."
        yield ""
        rows = [(one.sensor, f"{one.share:.0%}", one.shown, one.usual, one.verdict) for one in self.sensors]
        yield from aligned([("Sensor", "Share", "Reading", "Usual range", ""), *rows], "<>><<")
        if self.path is not None:
            whose = " of the level's forest" * any(each.view for each in self.sensors)
            yield from ("", f"Shortest path, in tree {self.path.tree}{whose}:", *str(self.path).split("\n"))
            if self.path.divisor > 1:
                yield f"Lying outside the usual ranges divides the mean path by {self.path.divisor:.3g}."


def explain_row(
    model: str, names: Sequence[str], row: int, reading: ReadOptions, progress: Progress
) -> Explained:
    """`row` counts the last input's rows of readings from 1, as source_row and peak_row do."""
    scorer, last, passed = Scorer(Model.load(model), reading), 0, 0
    name, *others = expand_inputs(names[-1:])[0]
    if others:
        raise InputError(f"{names[-1]} holds {len(others) + 1:,} tables; name the one with the row after it")
    with opened([name, *names[:-1]], reading, scorer.schema, progress) as inputs:
        for block in scorer.series(inputs, "Reading").blocks():
            numbers = block.gathered(lambda batch: batch.rows) * (block.inputs == inputs.names.index(name))
            if len(rows := np.flatnonzero(numbers == row)):
                if not names[1:] and passed + rows[0] < sum(each.history for each in scorer.detectors):
                    progress.say("If this file follows another, name that first: the row needs its past.")
                return _explained(scorer, scorer.score(block), rows, row)
            scorer.preparer.prepare(block)
            last, passed = int(numbers.max(initial=last)), passed + len(block)
    name = inputs.source.name if inputs.source and not names[1:] else name
    if scorer.schema.fill(inputs.options).pivot:
        raise InputError(f"no pivoted row of {name} starts at row {row}; give a source_row or peak_row")
    period = inputs.options.since or inputs.options.until
    has = "no such row between --since and --until" if period else counted(last, "row")
    raise InputError(f"--row is {row}, but {name} has {has}")


def _explained(scorer: Scorer, block: Scored, rows: np.ndarray, row: int) -> Explained:
    """With --pivot, several groups' `rows` share one number. The highest score among them is explained."""
    model, scores = scorer.model, np.nan_to_num(block.in_order(block.scores, np.nan)[rows], nan=-1)
    chosen = int(rows[scores.argmax()])
    _, batch, span = next(each for each in block.readings.spans() if chosen < each[2].stop)
    batch = batch.take(np.array([chosen - span.start]))
    if (group := int(block.readings.groups[chosen])) == UNSEEN:
        name = group_codes(batch.table, batch.source.by_columns)[1][0]
        raise InputError(f"row {row} has no score: the model has no forest for {model.by} {name!r}")
    (at,) = np.flatnonzero(block.rows == chosen)
    if block.skipped[at]:
        raise InputError(f"row {row} has no score: {LEFT_OUT_BY} leaves it out")
    if np.isnan(score := float(block.scores[at])):
        raise InputError(f"row {row} has no score: every reading is missing")
    detector, values = scorer.detectors[group], block.features[block.own][at]
    shares, views = scorer.shares(np.array([group]), scorer.standalone(block, np.array([at])))
    sensors = readings(scorer.schema, detector, block.measured[at], shares[0], views[0])
    names = list(scorer.schema.features)
    for follower in detector.context.followers if detector.context else ():
        names[follower] += " (spreads from expected)"
    return Explained(
        row,
        trimmed(batch.written_times())[0].as_py() if batch.source.time_columns else None,
        list(model.detectors)[group] or None,
        score,
        detector.threshold,
        bool(block.alerts[at]),
        sorted(sensors, key=lambda each: -each.share),
        trace(detector.alone, values, names=names) if detector.splits_readings else None,
    )
