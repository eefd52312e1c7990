"""The object that Python users hold, and that the commands call."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Self

from gpu_iforest.detectors import Model, Settings
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.options import FLAGS, Cluster, FitOptions, ReadOptions, ScoreOptions
from gpu_iforest.pipeline.inputs import Inputs, PathName, Progress
from gpu_iforest.pipeline.scorer import Scorer, schema_of
from gpu_iforest.tables import Schema
from gpu_iforest.tables.columns.time_columns import TIME_WORDS
from gpu_iforest.tables.conditions import Condition
from gpu_iforest.tables.names import Names, fold, listing, words
from gpu_iforest.tasks.last import apply_last
from gpu_iforest.tasks.paths import check_model_path, checked_outputs
from gpu_iforest.tasks.score.result import Result
from gpu_iforest.tasks.score.run import Job

if TYPE_CHECKING:
    from gpu_iforest.tasks.fit.training import Fitted

_FIT_ONLY = {each.name for each in fields(FitOptions)}
_SCORE_ONLY = {each.name for each in fields(ScoreOptions) + fields(Cluster)} - {"backend", "limit"}
_CHOOSE_COLUMNS = {"columns", "include", "exclude", "context", "label"}
_CHOOSE_ROWS = {"since", "until", "last", "skip_periods", "settle", "anomaly_label", "normal_label", "steer"}


class _Warning(Progress):
    def failed(self, problem: str) -> None:
        warnings.warn(f"an input was left out: {problem}", DataWarning, stacklevel=2)


class Monitor:
    """Learns what a machine's sensors read when it is healthy, and tells of trouble in later readings.

    Each flag of the commands `fit` and `score` is a parameter of the same name, here or to either method.
    A list stands for a repeated flag. Flags given here that choose the reference's rows or columns, such as
    `until` or `exclude`, apply only to `fit`. Print a fitted monitor to see which columns it watches.

    Data is a pandas, polars or Arrow frame, the path of a file or a folder, or a list of those.
    A DatetimeIndex is the clock. A bad input among several is left out of a result, with a warning.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from gpu_iforest import Monitor
    >>> times = pd.date_range("2025-01-01", periods=3000, freq="10min")
    >>> rows = pd.DataFrame(np.random.default_rng(0).normal(50, 1, (3000, 2)), times, ["flow", "bearing"])
    >>> rows.iloc[2900:, 1] += 12
    >>> result = Monitor().fit(rows[:2800]).score(rows[2800:])
    >>> result.incidents[["sensor", "trouble", "status"]]
        sensor trouble status
    0  bearing    high   open
    """

    model: Model
    """The forests, once fitted or loaded."""
    fitted: "Fitted"
    """What `fit` did: `to_dict()` gives what `fit --json` prints."""

    def __init__(self, *, progress: Progress | None = None, **flags: Any) -> None:
        self._flags, self._progress = _checked(flags), progress or _Warning()
        self._file: str | None = None
        self._scoring: dict[str, Any] = {}
        self._described: list[str] = []
        for record in (ReadOptions, FitOptions, ScoreOptions):
            record.of(flags)

    def __repr__(self) -> str:
        call = f"Monitor({', '.join(f'{name}={value!r}' for name, value in self._flags.items())})"
        return "\n".join([call, *self._described])

    def fit(
        self,
        data: Any,
        *,
        settings: Settings | None = None,
        output: PathName | None = None,
        force: bool = False,
        **flags: Any,
    ) -> Self:
        """Learn from a healthy period. `settings` stand in for the flags that choose the forest.

        With `output` the model is saved there. Only `force` replaces one that had ten times the rows.
        """
        from gpu_iforest.tasks.fit.training import fit_inputs

        if wrong := _SCORE_ONLY & flags.keys():
            raise InputError(f"{min(wrong)} is no part of a model: give it to Monitor or to score")
        flags, mute = self._flags | _checked(flags), flags.get("mute")
        reading, options = ReadOptions.of(flags | {"mute": mute}), ScoreOptions.of(flags)
        file = None if output is None else os.fspath(output)
        with Inputs(_tables(data, reading)[0], reading, progress=self._progress) as inputs:
            if file is not None:
                check_model_path(file, inputs.paths)
            if reading.last:
                apply_last(inputs)
            fitted = fit_inputs(inputs, settings or FitOptions.of(flags), options.backend, options.limit)
        if file is not None:
            fitted.save(file, force)
        self._adopt(fitted, inputs, flags)
        self._file = file
        return self

    def _adopt(self, fitted: "Fitted", inputs: Inputs, flags: Mapping[str, Any]) -> None:
        """Where a fit had its own value for one of the monitor's flags, scoring goes by that one."""
        self.fitted, self.model, self._file = fitted, fitted.model, None
        self._described = [inputs.source.describe(), *fitted.lines()] if inputs.source else []
        self._scoring = {name: flags[name] for name in self._flags.keys() - _CHOOSE_COLUMNS - _CHOOSE_ROWS}

    def score(self, data: Any, **flags: Any) -> Result:
        """Score later readings. With `output`, their rows are written there and not kept in the result."""
        self._require_model()
        if wrong := _FIT_ONLY & flags.keys():
            raise InputError(f"{min(wrong)} chooses the forest: give it to Monitor or to fit")
        return self._scored(data, self._scoring | _checked(flags), None)

    def detect(self, data: Any, *, settings: Settings | None = None, **flags: Any) -> Result:
        """Fit to some rows and score the same rows, which ranks them against one another."""
        flags = self._flags | _checked(flags)
        if flags.get("state"):
            raise InputError("--state needs a model that stays the same: use fit, and then score")
        return self._scored(data, flags, settings or FitOptions.of(flags))

    def _scored(self, data: Any, flags: Mapping[str, Any], forest: Settings | FitOptions | None) -> Result:
        """With a `forest`, a model is first fitted to the same rows."""
        reading, options, keeps = ReadOptions.of(flags), ScoreOptions.of(flags), flags.get("output") is None
        spread = any(flags.get(each.name) is not None for each in fields(Cluster))
        cluster, fitted = Cluster.of(flags) if spread else None, None
        schema = None if forest else schema_of(self.model, reading)
        given, frames, levels = _tables(data, reading, schema)
        twice = bool(forest or options.report)
        inputs = Inputs(given, reading, schema, self._progress, twice, options.output, options.keep_features)
        with inputs:
            if reading.last:
                apply_last(inputs)
            if forest:
                from gpu_iforest.tasks.fit.training import fit_inputs

                checked_outputs(inputs, options, None, keeps)
                fitted = fit_inputs(inputs, forest, options.backend, healthy=False)
                self._adopt(fitted, inputs, flags)
                inputs.options = replace(inputs.options, context=())  # The model has it now.
                for line in fitted.lines()[:2]:
                    self._progress.say(line)
            detailed = keeps and bool(inputs.paths or options.state or reading.skip_periods)
            job = Job(self.model, inputs, options, self._file, cluster, fitted, keeps, detailed)
            return Result(job.run(), frames, levels)

    def _require_model(self) -> None:
        if not hasattr(self, "model"):
            raise InputError("this Monitor has no model yet: call fit, or Monitor.load")

    def save(self, path: PathName) -> None:
        """Write a model file, which the commands and `gpu_iforest.load` open too.

        It keeps the monitor's `threshold`, `limit`, `where`, `settle` and `missing`, but not its `mute`.
        """
        self._require_model()
        check_model_path(os.fspath(path), [], "path")
        options, reading = ScoreOptions.of(self._scoring), ReadOptions.of(self._scoring)
        scorer = Scorer(self.model, reading, threshold=options.threshold)
        kept, limits = scorer.schema.fill(reading), list(filter(None, options.limit or self.model.limits))
        where = tuple(filter(None, kept.where))
        schema = replace(scorer.schema, where=where, settle=kept.settle or None, missing=kept.missing)
        replace(scorer.model, reading={"schema": schema.to_dict()}, limits=limits).save(path)
        self._file = os.fspath(path)

    @classmethod
    def load(cls, path: PathName, **flags: Any) -> Self:
        """The monitor of a model file from `save`, from the command `fit`, or from an estimator.

        All `flags` apply to `score`. Another `fit` starts afresh from them, and not from the model's.
        """
        monitor = cls(**flags)
        monitor.model, monitor._file, monitor._scoring = Model.load(path), os.fspath(path), flags
        monitor._described = [f"Using: {listing(schema_of(monitor.model).sensors)}."]
        return monitor


def _tables(data: Any, reading: ReadOptions, schema: Schema | None = None) -> tuple[list[Any], ...]:
    """The paths and tables of some data, the frames among it, and the columns that the first's index gave."""
    given = list(data) if isinstance(data, list | tuple | Iterator) else [data]
    frames, levels = list[Any](), list[str]()
    for at, each in enumerate(given):
        if not isinstance(each, str | os.PathLike):
            from gpu_iforest.pipeline.frames import as_table, is_frame

            if hasattr(each, "__dask_graph__"):
                raise InputError("a Dask collection has no rows yet: call compute(), or give its files")
            if not is_frame(each := each.to_frame() if hasattr(each, "to_frame") else each):
                kind = type(each).__name__
                raise InputError(f"data must be a pandas, polars or Arrow frame, or a path; got {kind}")
            given[at], own = as_table(each, _wanted_levels(each, reading, schema))
            frames, levels = [*frames, each], levels if frames else own
    return given, frames, levels


def _wanted_levels(frame: Any, reading: ReadOptions, schema: Schema | None) -> tuple[str, ...]:
    """Numbers in a pandas index are left out, unless they are the clock, or a flag or the model uses them."""
    flags = schema.fill(reading) if schema else reading
    used = [flags.by, flags.time, flags.label, flags.pivot, *flags.columns, *flags.include, *flags.context]
    used += [Condition.of(text).column for text in flags.where if text]
    used += [schema.time, *schema.sensors, *schema.left_out] if schema else []
    names = Names(",".join(filter(None, used)).split(","))
    levels = map(str, frame.index.names if hasattr(frame, "iloc") else ())
    return tuple(
        name for name in levels if names.get(name) or "time" in fold(name) or words(name) & TIME_WORDS
    )


def _checked(flags: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(flags.keys() - FLAGS.keys()):
        from difflib import get_close_matches

        near = "".join(f"; did you mean {name!r}?" for name in get_close_matches(unknown[0], FLAGS, 1))
        raise TypeError(f"there is no parameter {unknown[0]!r}{near}")
    return flags


_DEFAULTS = {name: flag.default for name, flag in FLAGS.items()} | {"output": None}
Monitor.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=own) for name, own in _DEFAULTS.items()]
)
