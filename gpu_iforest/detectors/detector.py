"""A fitted forest with its settings and threshold: what estimators and jobs both wrap."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import CHUNK_CELLS, dense, empty_rows, is_sparse
from gpu_iforest.backends import Output
from gpu_iforest.errors import InputError
from gpu_iforest.features.context import Context
from gpu_iforest.forest import Forest, Limits, Record
from gpu_iforest.forest.record import Array, Within
from gpu_iforest.pieces import in_chunks

AUTO_SAMPLES = 256

FLOATS = (np.float32, np.float64)
Probe = Callable[["Detector", Any], np.ndarray]  # finds the (rows, features) shares of rows that stand alone


def is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not (is_number(value, Integral) and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}; got {value!r}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def share_or_count(name: str, value: Any, whole: int) -> int:
    """An int as it is, or a float as a share of `whole`, rounded down."""
    if is_number(value, Integral) and value >= 1:
        return int(value)
    if is_number(value) and 0 < value <= 1:
        return int(value * whole)
    raise InputError(f"{name} must be a whole number of at least 1, or a share in (0, 1]; got {value!r}")


@dataclass(frozen=True, eq=False)
class Settings(Record):
    """Named as in scikit-learn. `options` are the method's own, such as `extension_level`.

    `random_state` is a seed, or None for a fresh one.
    """

    method: str = "robust"
    n_estimators: int = 100
    max_samples: int | float | str = "auto"
    contamination: float | str = "auto"
    bootstrap: bool = False
    random_state: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.require_kind("method", str)
        self.require_kind("options", dict)
        require_count("n_estimators", self.n_estimators)
        if self.max_samples != "auto":
            share_or_count("max_samples", self.max_samples, 1)
        share: Any = self.contamination
        if share != "auto" and not (is_number(share) and 0 < share <= 0.5):
            raise InputError(f'contamination must be "auto" or a share in (0, 0.5]; got {share!r}')
        if not isinstance(self.bootstrap, bool | np.bool_):
            raise InputError(f"bootstrap must be True or False; got {self.bootstrap!r}")
        if self.random_state is not None:
            require_count("random_state", self.random_state, 0)

    def samples(self, rows: int) -> int:
        """How many of `rows` rows each tree takes."""
        if self.max_samples == "auto":
            return min(AUTO_SAMPLES, rows)
        samples = share_or_count("max_samples", self.max_samples, rows)
        if samples == 0:
            raise InputError(f"max_samples={self.max_samples} of {rows} rows leaves no row for a tree")
        if samples > rows:
            warnings.warn(
                f"max_samples ({samples}) is more than the {rows} rows: "
                "max_samples will be set to n_samples for estimation.",
                stacklevel=2,
            )
        return min(samples, rows)


@dataclass(frozen=True, eq=False)
class Calibration(Record):
    """The alert threshold, fixed at fit. A row is an alert when its score is above it.

    expected  the share of healthy rows that should be alerts
    flagged   the share of the reference rows that are, which ties can make lower
    rows      how many reference rows were scored
    scores    their scores at evenly spaced ranks, lowest to highest
    run       the most alerts in a row that the reference itself may hold; 0 for too few to matter
    """

    threshold: Annotated[float, Within(0, 1)]
    expected: Annotated[float, Within(0, 1)]
    flagged: Annotated[float, Within(0, 1)]
    rows: Annotated[int, Within(0, 1 << 62)]
    scores: Annotated[np.ndarray, Array(np.float64, "quantiles"), Within(0, 1)]
    run: int = 0


@dataclass(frozen=True, eq=False)
class Detector(Record):
    """What scores rows. A kind of forest that needs more than this subclasses it.

    `usual` is (3, features) float64: each feature's 1st, 50th and 99th percentile in training.
    `limits` is None where the reference's readings are not known, as for an imported forest.
    With a `context`, rows must be its `residuals`, and `usual` and `limits` are those of the residuals.
    """

    settings: Settings
    forest: Forest
    calibration: Calibration
    usual: np.ndarray
    limits: Limits | None = field(default=None, kw_only=True)
    context: Context | None = field(default=None, kw_only=True)

    splits_readings: ClassVar[bool] = True  # False where the trees split columns made from the readings
    views: ClassVar[tuple[str, ...]] = ()  # the ways of looking at a sensor that `shares` tells apart, if any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_array("usual", np.float64, 3, self.features)
        self.require(self.limits is None or self.limits.features == self.features, "each feature has limits")
        self.require(not self.context or self.context.features == self.features, "its context is as wide")

    @property
    def features(self) -> int:
        return self.forest.features

    @property
    def history(self) -> int:
        """How many rows before its own a row's result depends on."""
        return 0

    @property
    def warm_up(self) -> int:
        """How many rows at the start of a run are judged on their own readings alone."""
        return self.history

    @property
    def forests(self) -> list[Forest]:
        return [self.forest]

    @property
    def tree_count(self) -> int:
        return sum(len(forest.trees) for forest in self.forests)

    @property
    def threshold(self) -> float:
        return self.calibration.threshold

    @property
    def stand_ins(self) -> np.ndarray:
        """(features,) float64: what hides a reading. NaN where gaps are filled well, else the median."""
        return self.usual[1] if self.forest.relations is None else np.full(self.features, np.nan)

    def with_threshold(self, threshold: float) -> Self:
        """The same detector alerting above `threshold`, its shares read off the reference's scores."""
        if threshold == self.threshold:
            return self
        if not 0 <= threshold <= 1:
            raise InputError(f"a threshold lies between 0 and 1, as scores do; got {threshold}")
        share = float(np.mean(self.calibration.scores > threshold))
        moved = replace(self.calibration, threshold=float(threshold), expected=share, flagged=share)
        return replace(self, calibration=moved)

    def evaluate(
        self,
        rows: Any,
        output: Output = "score",
        backend: str = "auto",
        threads: int | None = None,
        starts: Any = None,
    ) -> Any:
        """As `backends.score_rows`, for rows of any numeric type, dense or CSR.

        With `history` the rows are consecutive, and the past begins afresh at row 0 and at the sorted
        row numbers `starts`.
        """
        self.require_rows(rows)
        starts, floats = None if starts is None else np.asarray(starts, np.int64), rows.dtype in FLOATS
        if backends.on_device(rows) or (floats and isinstance(rows, np.ndarray)):
            return self.of_floats(rows if floats else rows.astype(float), output, backend, threads, starts)
        if is_sparse(rows) and self.splits_readings and self.forest.normals is None:
            return _of_sparse(self.forest, rows, output, backend, threads)
        how = output, backends.choose(backend, self.forest, rows.shape[0]), threads
        trees = self.tree_count * (output == "trees")
        return as_floats(lambda chunk, at: self.of_floats(chunk, *how, at), rows, starts, self.history, trees)

    def of_floats(self, rows: Any, output: Output, backend: str, threads: int | None, starts: Any) -> Any:
        """`evaluate`, for a NumPy or CuPy array of floats. A kind that scores in another way has its own."""
        return backends.score_rows(self.forest, rows, output, backend, threads)

    def standalone(self, rows: Any, at: Any = None, starts: Any = None) -> Any:
        """The rows at the sorted row numbers `at` (None is all), each holding what it needs of its past."""
        return rows if at is None else rows[at]

    @property
    def alone(self) -> "Detector":
        """A detector that scores the leading columns of `standalone` rows, in any order."""
        return self

    @property
    def standalone_width(self) -> int:
        return self.alone.features

    def shares(self, standalone: Any, probe: Probe) -> np.ndarray:
        """(rows, views, features): the shares in some `standalone` rows' scores, parted among the `views`."""
        return probe(self, standalone)[:, None]

    def require_rows(self, rows: Any) -> None:
        if rows.ndim != 2 or rows.shape[1] != self.features:
            raise InputError(f"the model takes rows of {self.features} features; got shape {rows.shape}")


def as_floats(score: Callable, rows: Any, starts: Any = None, history: int = 0, trees: int = 0) -> Any:
    """`score(floats, starts)` for any rows, converted a few at a time. `trees` is for a result per tree."""

    def converted(chunk: Any, within: Any) -> Any:
        chunk = dense(chunk)
        return score(chunk if chunk.dtype in FLOATS else chunk.astype(float), within)

    step = max(1, 8 * history, CHUNK_CELLS // rows.shape[1])
    return in_chunks(converted, rows, starts, history, step, shape=(trees,) if trees else ())


def _of_sparse(forest: Forest, rows: Any, output: Output, backend: str, threads: int | None) -> np.ndarray:
    """An axis-parallel forest's results, for which only the features that it tests are made dense."""
    used, narrow = forest.narrowed
    backend = backends.choose(backend, narrow, rows.shape[0])

    def score(chunk: np.ndarray, _: Any) -> np.ndarray:
        chunk[:, -1] = 0  # The row may have readings that are not tested.
        return backends.score_rows(narrow, chunk, output, backend, threads)

    results = as_floats(score, rows[:, used], trees=len(forest.trees) * (output == "trees"))
    results[empty_rows(rows)] = np.nan
    return results
