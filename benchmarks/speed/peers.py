"""The libraries that we are timed against, each set up to be as quick as it can."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import joblib
import numpy as np
from sklearn.ensemble import IsolationForest

from benchmarks.common import seconds

Score = Callable[[Any], Any]

LAYOUTS, CHUNK_SIZES = ("depth_first", "breadth_first", "layered"), (1, 2, 4, 8, 16, 32)  # nvForest's
TRIAL_CELLS = 1 << 26  # of the rows that those are tried on: many times any card's cache


def coniferest(*shape: int, **settings: Any) -> Any:
    """Imported here, so that timing a GPU needs only nvForest."""
    from coniferest.isoforest import IsolationForest

    return IsolationForest(*shape, **settings)


def cpu_peers(fitted: IsolationForest, train: np.ndarray, threads: int, gaps: bool) -> dict[str, Score]:
    """`fitted` and coniferest's like of it. Coniferest has no rule for missing values."""

    def scikit_learn(rows: np.ndarray) -> np.ndarray:
        # Its threads cost more than they save on a few rows.
        with joblib.parallel_config("threading", n_jobs=threads if len(rows) > 10_000 else 1):
            return fitted.score_samples(rows)

    if gaps:
        return {"scikit-learn": scikit_learn}
    forest = coniferest(fitted.n_estimators, fitted.max_samples_, n_jobs=threads, random_seed=0)
    return {"scikit-learn": scikit_learn, "coniferest": forest.fit(np.ascontiguousarray(train)).score_samples}


def finished(score: Score) -> Score:
    """`score`, waiting for the GPU before it returns."""
    import cupy

    def waiting(rows: Any) -> Any:
        result = score(rows)
        cupy.cuda.runtime.deviceSynchronize()
        return result

    return waiting


def nvforest_obstacle() -> str | None:
    try:
        import_module("nvforest")
    except (ImportError, OSError) as error:
        return f'nvForest can\'t be imported ({error}): run pip install ".[bench-cuda13]"'
    return None


def gpu_peers(fitted: IsolationForest, rows: Any) -> dict[str, Score]:
    """nvForest at its best layout and chunk size for rows like these, which are in its name; or nothing."""
    if nvforest_obstacle():
        return {}
    import cupy
    import nvforest

    warnings.filterwarnings("ignore", ".*from a newer Treelite version")  # at every load, and harmless
    trial = cupy.asarray(rows[: TRIAL_CELLS // rows.shape[1]], np.float32, "C")  # as it would convert them
    tried, failure = {}, None
    for layout in LAYOUTS:
        for chunk in CHUNK_SIZES:
            try:
                if chunk == CHUNK_SIZES[0]:
                    forest = nvforest.load_from_sklearn(
                        fitted, device="gpu", layout=layout, precision="single"
                    )
                predict = finished(partial(forest.predict, chunk_size=chunk))
                tried[f"nvForest ({layout}, {chunk})"] = seconds(partial(predict, trial), 0.01), predict
            except Exception as error:  # Of many classes. A larger chunk would need yet more memory.
                failure = error
                break
    if not tried:
        print(f"nvForest failed: {failure}", file=sys.stderr)
        return {}
    name = min(tried, key=lambda name: tried[name][0])
    predict = tried[name][1]  # It takes rows from anywhere, and leaves its results on the device.
    return {name: (lambda given: predict(given).get()) if isinstance(rows, np.ndarray) else predict}
