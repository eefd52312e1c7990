"""Forests that split the columns of a map, in place of the readings."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import CHUNK_CELLS, dense, is_sparse
from gpu_iforest.backends import Output
from gpu_iforest.backends.cpu.threads import serial_blas, share
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.detectors.threshold import calibration
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.forest.maps import LEAST_ROWS, MAX_INPUTS, ColumnMap, chunks_of
from gpu_iforest.growing.sampling import Subsamples
from gpu_iforest.growing.statistics import Statistics

DEVICE_CELLS = 1 << 24  # of readings and columns in one chunk


@dataclass(frozen=True, eq=False)
class MappedDetector(Detector):
    """`usual` is of the readings, and `forest` is over `column_map`'s columns."""

    column_map: ColumnMap

    splits_readings = False
    map_kind: ClassVar[type[ColumnMap]]
    host_cells: ClassVar[int] = 1 << 18
    effort: ClassVar[int] = 4  # the work of a row, in rows of the forest alone

    def __post_init__(self) -> None:
        self.require_kind("column_map", self.map_kind)
        super().__post_init__()
        self.require(self.forest.features == self.column_map.columns, "the forest must fit the map's columns")

    @property
    def features(self) -> int:
        return self.column_map.features

    @property
    def history(self) -> int:
        return self.column_map.history

    def evaluate(
        self,
        rows: Any,
        output: Output = "score",
        backend: str = "auto",
        threads: int | None = None,
        starts: Any = None,
    ) -> Any:
        """Map and score a bounded chunk at a time: on the GPU for the cuda backend, else on the host."""
        self.require_rows(rows)
        column_map, forest = self.column_map, self.forest
        count, resident = rows.shape[0], backends.on_device(rows)
        backend = backends.choose(backend, forest, count * self.effort, resident)
        if backends.has_kernels(backend, column_map) and output != "trees":
            found = self._by_kernels(rows, output, backend, threads, starts)
            return self.evaluate(rows, output, backend, threads, starts) if found is None else found
        if backend == "cuda":
            try:
                with rows.device if resident else nullcontext():
                    self._prove(output)
            except backends.WrongCardError as error:
                backends.distrust(backend, error)
                backend = backends.choose(backend, forest, count * self.effort, resident)
        cupy = import_module("cupy") if resident or backend == "cuda" else None
        xp: Any = cupy if backend == "cuda" else np
        cells = self.host_cells if xp is np else DEVICE_CELLS
        step = max(LEAST_ROWS, 4 * column_map.history, cells // (column_map.features + column_map.columns))
        chunks = chunks_of(count, step, column_map.history, starts)
        with rows.device if resident else nullcontext():
            home: Any = xp if resident else np
            results = home.empty((count, len(forest.trees)) if output == "trees" else count)
            mapper, scorer = column_map.on(xp), self.scorer(xp, output, backend)

            def work(numbers: Iterator[int]) -> None:
                for number in numbers:
                    past, start, stop = chunks[number]
                    chunk = rows[past:stop]
                    chunk = chunk if home is cupy else xp.asarray(_native(dense(chunk)))
                    with np.errstate(over="ignore", invalid="ignore"):
                        found = scorer(mapper(_widened(chunk, xp))[start - past :])
                    results[start:stop] = found if home is xp else found.get()

            parallel = backend == "cpu" and not resident
            workers = min(threads or backends.cores(), backends.cores()) if parallel else 1
            with serial_blas() if workers > 1 and count > step else nullcontext():
                share(work, range(len(chunks)), workers)
            return cupy.asarray(results) if cupy and resident and xp is np else results

    def _by_kernels(self, rows: Any, output: Output, backend: str, threads: int | None, starts: Any) -> Any:
        """Rows that kernels can't read as they are, such as sparse ones, are converted a chunk at a time."""
        score = partial(backends.score_mapped, self.forest, self.column_map, output, backend, threads)
        if not is_sparse(rows) and rows.dtype in (np.float32, np.float64):
            return score(rows, starts)
        if backends.on_device(rows):
            return score(rows.astype(np.float64), starts)
        results, step = (
            np.empty(rows.shape[0]),
            max(LEAST_ROWS, 4 * self.history, CHUNK_CELLS // self.features),
        )
        for past, start, stop in chunks_of(len(results), step, self.history, starts):
            if (found := score(dense(rows[past:stop]).astype(np.float64))) is None:
                return None
            results[start:stop] = found[start - past :]
        return results

    def _prove(self, output: Output) -> None:
        """Have the current device prove the map and the forest together, once."""
        cupy, column_map, forest = import_module("cupy"), self.column_map, self.forest
        if (key := ("proved", cupy.cuda.Device().id, output)) in forest.cache:
            return

        def results(xp: Any, backend: str, rows: Any) -> Any:
            return self.scorer(xp, output, backend)(column_map.on(xp)(_widened(rows, xp)))

        what = f"the map of the rows through {type(column_map).__name__.lower()}"
        rows = probe_rows(column_map.features, getattr(column_map, "scaling", None))
        prove(what, partial(results, cupy, "cuda"), partial(results, np, "numpy"), rows)
        forest.cache[key] = True

    def scorer(self, xp: Any, output: Output, backend: str) -> Callable[[Any], Any]:
        """From a chunk's columns to its results, both in `xp`."""
        return partial(backends.score_rows, self.forest, output=output, backend=backend, threads=1)


@dataclass
class MappedFit(Fit):
    """Draws a column map from the training rows, then grows trees on its columns."""

    column_map: Any = None
    detector_type: ClassVar[type[MappedDetector]]

    def draw_map(self, sample: Subsamples, stats: Statistics) -> ColumnMap:
        raise NotImplementedError

    def run(self) -> Detector:
        if (features := self.rows.shape[1]) > MAX_INPUTS:
            raise InputError(
                f"the {self.settings.method} forest takes at most {MAX_INPUTS:,} features; got {features:,}"
            )
        sample = self.draw(self.settings.n_estimators)
        stats = self.statistics(sample)
        self.column_map = self.draw_map(sample, stats)
        return self.calibrated(self.grown(sample, stats), sample, stats, column_map=self.column_map)

    def score(self, forest: Forest, rows: Any, output: Output = "score") -> np.ndarray:
        unset = calibration(np.zeros(1), 0.0), np.zeros((3, self.rows.shape[1]))  # scoring needs neither
        draft = self.detector_type(self.settings, forest, *unset, self.column_map)
        return dense(draft.evaluate(rows, output, self.backend, self.threads))


def _widened(rows: Any, xp: Any) -> Any:
    """Float64. CuPy's cast leaves only the sign of a float32 subnormal, so those are read from their bits."""
    wide = rows.astype(np.float64, copy=False)
    if xp is np or rows.dtype != np.float32:
        return wide
    return xp.where(wide == 0, xp.copysign((rows.view(np.int32) & 0x7FFFFF) * 2.0**-149, wide), wide)


def _native(rows: np.ndarray) -> np.ndarray:
    """Floats in this machine's byte order, which is all that a GPU takes."""
    return rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)
