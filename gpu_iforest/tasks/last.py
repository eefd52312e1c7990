"""Opening inputs with --last, which counts back from the latest row of them all."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.health.silence import Coverage, spans_of
from gpu_iforest.pipeline.inputs import Inputs, PathName, Progress
from gpu_iforest.pipeline.prepare import Runs
from gpu_iforest.pipeline.readings import Clock, Groups, Series
from gpu_iforest.tables import ReadOptions, Schema, parse_interval
from gpu_iforest.tables.timing import Pace
from gpu_iforest.ticks import DAY, NO_TIME, SECOND

_OF_CLOCK = ("time", "time_format", "date_order", "encoding", "step")
_OF_ROWS = ("where", "settle", "skip_periods", "mute", "pivot", "every", "last")


@contextmanager
def opened(
    names: Iterable[PathName], reading: ReadOptions, schema: Schema | None, progress: Progress
) -> Iterator[Inputs]:
    """Inputs in time order and with --last applied, for a task that stops at a bad one."""
    with Inputs(names, reading, schema, progress) as inputs:
        if reading.last:
            apply_last(inputs)
        inputs.survey(strict=True)
        yield inputs


def apply_last(inputs: Inputs) -> None:
    """Turn --last into the --since that it stands for. That takes a reading of the times alone."""
    options = inputs.options
    if options.since:
        raise InputError("--last and --since both say where to start; give one of them")
    if any(map(inputs.is_stream, inputs.names)):
        raise InputError("--last needs files, as the latest row of a stream is unknown; give --since")
    length = parse_interval(str(options.last), "--last")
    filled = (inputs.schema or Schema(())).fill(options)
    plain = ReadOptions.of(vars(filled) | dict.fromkeys(_OF_ROWS))
    groups, coverage = Groups([] if plain.by else [""], learning=True), Coverage()
    known = {name: getattr(inputs.schema, name) for name in _OF_CLOCK if inputs.schema}
    pace, clock = None, Clock.NONE
    with Inputs(map(inputs.located, inputs.names), plain, Schema((), **known)) as timed:
        timed.growing = dict.fromkeys(timed.paths, "stopped")
        timed.survey()
        for readings in Series(timed, groups, "Finding the latest row").blocks():
            for _, batch in readings.batches:
                if batch.parsed_times is None:
                    raise InputError(f"{batch.source.name}: no column holds times; name one with --time")
                batch.parsed_times.sure()
            runs, clock = Runs.of(readings.groups), readings.clock
            ticks = runs.gathered(readings.ticks)
            pace = pace or Pace.of(np.abs(np.diff(ticks[ticks != NO_TIME][:256])))
            reach = np.full(len(groups.numbers), (pace or Pace()).dropout)
            spans = spans_of(runs, np.zeros(len(runs.groups), np.int64), ticks, ticks != NO_TIME, reach)
            coverage.add(spans, reach)
    trusted = (coverage.trusted(group, pace or Pace()) for group in groups.numbers.values())
    ends = [int(end) for own in trusted for end in own["end"]]
    if not ends:
        raise InputError(next(iter(timed.faults.values()), "--last finds no row with a time"))
    past = [end for end in ends if end < time.time() * SECOND + DAY]  # The others' clock is wrong.
    start = max(past or ends) - int(length.astype(np.int64)) + 1
    zone = "Z" * (clock is Clock.UTC)
    since = f"{np.datetime64(start, 'us')}{zone}" if clock.dated else f"{start / SECOND:.6f}"
    inputs.reread(replace(options, last=None, since=since))
