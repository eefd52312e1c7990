"""A detector whose forest splits the columns of a map, in place of the readings."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from gpu_iforest import backends
from gpu_iforest.arrays import dense
from gpu_iforest.backends import Output
from gpu_iforest.backends.cpu.threads import serial_blas, share
from gpu_iforest.backends.proof import probe_rows, prove
from gpu_iforest.detectors.detector import Detector
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest
from gpu_iforest.maps import ColumnMap
from gpu_iforest.maps.base import MAX_FEATURES

DEVICE_CELLS = 1 << 24  # of readings and columns in one chunk
LEAST_ROWS = 16


@dataclass(frozen=True, eq=False)
class MappedDetector(Detector):
    """`usual` is of the readings, and `forest` is over `column_map`'s columns."""

    column_map: ColumnMap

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

    def evaluate(
        self, rows: Any, output: Output = "score", backend: str = "auto", threads: int | None = None
    ) -> Any:
        self.require_rows(rows)
        return self.through(self.column_map, self.forest, rows, output, backend, threads)

    @classmethod
    def through(
        cls, column_map: ColumnMap, forest: Forest, rows: Any, output: Output, backend: str, threads: Any
    ) -> Any:
        """Map and score a bounded chunk at a time: on the GPU for the cuda backend, else on the host."""
        count, resident = rows.shape[0], backends.on_device(rows)
        backend = backends.choose(backend, forest, count * cls.effort, resident)
        if backend == "cuda":
            try:
                with rows.device if resident else nullcontext():
                    cls._prove(column_map, forest, output)
            except backends.WrongCardError as error:
                backends.distrust(backend, error)
                backend = backends.choose(backend, forest, count * cls.effort, resident)
        cupy = import_module("cupy") if resident or backend == "cuda" else None
        xp: Any = cupy if backend == "cuda" else np
        cells = cls.host_cells if xp is np else DEVICE_CELLS
        step = max(LEAST_ROWS, 4 * column_map.history, cells // (column_map.features + column_map.columns))
        with rows.device if resident else nullcontext():
            home: Any = xp if resident else np
            results = home.empty((count, len(forest.trees)) if output == "trees" else count)
            mapper, scorer = column_map.on(xp), cls.scorer(forest, xp, output, backend)

            def work(starts: Iterator[int]) -> None:
                for start in starts:
                    earlier = min(start, column_map.history)
                    chunk = rows[start - earlier : start + step]
                    chunk = chunk if home is cupy else xp.asarray(_native(dense(chunk)))
                    with np.errstate(over="ignore", invalid="ignore"):
                        found = scorer(mapper(_widened(chunk, xp))[earlier:])
                    results[start : start + step] = found if home is xp else found.get()

            abreast = backend == "cpu" and not resident
            workers = min(threads or backends.cores(), backends.cores()) if abreast else 1
            with serial_blas() if workers > 1 and count > step else nullcontext():
                share(work, range(0, count, step), workers)
            return cupy.asarray(results) if cupy and resident and xp is np else results

    @classmethod
    def _prove(cls, column_map: ColumnMap, forest: Forest, output: Output) -> None:
        """Have the current device prove the map and the forest together, once."""
        cupy = import_module("cupy")
        if (key := ("proved", cupy.cuda.Device().id, output)) in forest.cache:
            return

        def results(xp: Any, backend: str, rows: Any) -> Any:
            return cls.scorer(forest, xp, output, backend)(column_map.on(xp)(_widened(rows, xp)))

        what = f"the map of the rows through {type(column_map).__name__.lower()}"
        rows = probe_rows(column_map.features, getattr(column_map, "scaling", None))
        prove(what, partial(results, cupy, "cuda"), partial(results, np, "numpy"), rows)
        forest.cache[key] = True

    @staticmethod
    def scorer(forest: Forest, xp: Any, output: Output, backend: str) -> Callable[[Any], Any]:
        """From a chunk's columns to its results, both in `xp`."""
        return partial(backends.evaluate, forest, output=output, backend=backend, threads=1)

    @classmethod
    def fitted(cls, run: Fit, draw: Callable[..., ColumnMap]) -> Detector:
        """`draw(sample, stats, rng)` makes the map, which the method's `grow` takes after the same three."""
        if (features := run.rows.shape[1]) > MAX_FEATURES:
            raise InputError(
                f"the {run.settings.method} forest takes at most {MAX_FEATURES:,} features; got {features:,}"
            )
        sample, grow = run.draw(run.settings.n_estimators), run.method.grow
        stats = run.method.stats(sample)
        column_map = draw(sample, stats, run.rng)
        run.method = replace(run.method, grow=lambda *inputs, **options: grow(*inputs, column_map))
        run.evaluate = partial(cls.through, column_map)
        return run.detector(run.grow(sample, stats), sample, stats, partial(cls, column_map=column_map))


def _widened(rows: Any, xp: Any) -> Any:
    """Float64. CuPy's cast leaves only the sign of a float32 subnormal, so those are read from their bits."""
    wide = rows.astype(np.float64, copy=False)
    if xp is np or rows.dtype != np.float32:
        return wide
    return xp.where(wide == 0, xp.copysign((rows.view(np.int32) & 0x7FFFFF) * 2.0**-149, wide), wide)


def _native(rows: np.ndarray) -> np.ndarray:
    """Floats in this machine's byte order, which is all that a GPU takes."""
    return rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)
