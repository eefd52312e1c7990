"""What a job's options come to, before any row is read: its trackers, and its outputs."""

from pathlib import Path

import numpy as np

from gpu_iforest import extras
from gpu_iforest.errors import InputError
from gpu_iforest.health.events import EVENT_SENSORS, Events
from gpu_iforest.health.watch import Watch
from gpu_iforest.options import ReadOptions, ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.pipeline.scorer import Scorer
from gpu_iforest.tables import STANDARD_STREAM, parse_interval
from gpu_iforest.tables.inputs import check_result_name
from gpu_iforest.tasks import paths


def watch_for(scorer: Scorer, reading: ReadOptions, options: ScoreOptions, detailed: bool = False) -> Watch:
    """The trackers that some options need. With `detailed`, they keep all that any could."""
    ranges = detailed or bool(options.sensors or options.report)
    named = max(options.explain or 0, EVENT_SENSORS) * bool(ranges or options.events)
    text = options.merge_gap.strip()
    gap = int(text) if text.isdecimal() else parse_interval(text, "--merge-gap")
    remind = int(parse_interval(options.remind, "--remind").astype(np.int64)) if options.remind else 0
    events = Events(scorer, gap, options.min_run, named)
    return Watch(scorer, reading, events, options.limit, remind, ranges, detailed or bool(options.report))


def check_outputs(
    inputs: Inputs, options: ScoreOptions, model: str | None, keeps_rows: bool = False
) -> dict[str, str]:
    """Each input's output. Whatever could not be written, or would destroy something, is refused now."""
    places = paths.plan(inputs.given, options.output, keeps=bool(options.state))
    places = {name: places[name] for name in (*inputs.names, *inputs.faults)}
    own = () if keeps_rows else places.values() if paths.is_folder(options.output) else [options.output]
    tables = [*own, *filter(None, (options.events, options.sensors, options.incidents))]
    paths.refuse_overwriting(
        [*tables, *filter(None, [options.report])], [*inputs.paths, *filter(None, [options.state])], model
    )
    if options.report is not None:
        for module in ("matplotlib", "jinja2"):
            extras.require(module, "report")
        if not options.report.lower().endswith((".html", ".htm")):
            raise InputError(f"--report names the page to write, such as report.html; got {options.report}")
    if options.resume and (options.output == STANDARD_STREAM or inputs.frames):
        raise InputError("--resume needs files as inputs, and a file or a folder as the output; give -o")
    for folder in (
        {Path(place).parent for place in own} | {Path(options.output)}
        if paths.is_folder(options.output)
        else ()
    ):
        folder.mkdir(parents=True, exist_ok=True)
    for table in tables:
        check_result_name(table)
    for path in (*tables, *filter(None, (options.report, options.state))):
        paths.require_place(path)
    return places
